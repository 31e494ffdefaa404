# perfcal speedup: 2.7 times faster (2.0 to 3.8): 979 ms becomes 356 ms, in 5 fresh runs of each.
# checksum 10aec23ad1e2: perfcal never replaces an edited script
export OPENBLAS_NUM_THREADS=1
