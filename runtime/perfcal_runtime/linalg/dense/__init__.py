"""Dense tile algorithms, each in a module named after its BLAS or LAPACK routine."""
