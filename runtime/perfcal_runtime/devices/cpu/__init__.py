"""CPU workers: core topology, BLAS libraries and their threads."""
