"""Recording the BLAS calls of a program, and reading tables of calls."""
