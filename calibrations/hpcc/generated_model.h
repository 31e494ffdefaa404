/* Cost models written by perfcal. Calibrate or export again rather than editing this file.
 * It is C99 and C++. Code that calls the perfcal_* functions links with -lm. */
/* Calibrated on 2026-12-30.
 * cpu-openblas: AMD EPYC (family 25, model 1); openblas 0.3.21 (Zen); 1 thread; cache between
 * warm and cold, as recorded.
 * cpu-blis: AMD EPYC (family 25, model 1); blis 0.9.0 (zen3); 1 thread; cache between warm and
 * cold, as recorded.
 * cpu: AMD EPYC (family 25, model 1); openblas 0.3.21 (Zen); 1 thread; cache between warm and
 * cold, as recorded. */
/* Export options: {} */
#ifndef PERFCAL_GENERATED_MODEL_H
#define PERFCAL_GENERATED_MODEL_H 0xa721bbb7u

#include <math.h>

#define PERFCAL_HAS_GPU 0

/* The classic macros, in MICROSECONDS. The including code supplies the formulas:
 *   gemm(i, j, k) = A*i*j*k + B*i*j + C*j*k + D*i + E*j + F    with (i, j, k) = (m, n, k)
 *   trsm(i, j)    = A*i*i*j + B*i + C        with (i, j) = (n, m) of a right-side solve,
 *                                            which has m rows and a triangle of order n
 * A bias is the median signed error against the accurate model: + is too high. */
#define PERFCAL_TRSM_ORDER "triangle"

/* dgemm on cpu-openblas, bias -1% on your calls (p95 error 2%) against the model.
 * perfcal_dgemm_nt_cpu_openblas() is the accurate model. */
#define GEMM_CPU_A 4.390285015e-05
#define GEMM_CPU_B 2.359123254e-04
#define GEMM_CPU_C 8.003161148e-04
#define GEMM_CPU_D 6.830611849e-04
#define GEMM_CPU_E 0.000000000e+00
#define GEMM_CPU_F 2.188329243e-02
#define PERFCAL_GEMM_CPU_KERNEL "dgemm"

/* no gemm was measured on this kind of device: never chosen. */
#define GEMM_GPU_A 0.000000000e+00
#define GEMM_GPU_B 0.000000000e+00
#define GEMM_GPU_C 0.000000000e+00
#define GEMM_GPU_D 0.000000000e+00
#define GEMM_GPU_E 0.000000000e+00
#define GEMM_GPU_F 1.000000000e+30

/* no trsm was measured on this kind of device: never chosen. */
#define TRSM_GPU_A 0.000000000e+00
#define TRSM_GPU_B 0.000000000e+00
#define TRSM_GPU_C 1.000000000e+30

/* dtrsm on cpu-openblas, bias +0% on your calls (p95 error 4%) against the model.
 * perfcal_dtrsm_runu_cpu_openblas() is the accurate model. */
#define TRSM_CPU_A 4.075399337e-05
#define TRSM_CPU_B 4.703468450e-03
#define TRSM_CPU_C 2.549982820e-01
#define PERFCAL_TRSM_CPU_KERNEL "dtrsm"

/* StarPU's wrapper for PaStiX passes trsm's rows as i, so its formula squares the wrong dimension,
 * and no three constants can follow both tiles and panels. It uses these macros only where nx and
 * ny are a panel's rows and columns. So there, and only there, C is the whole model. */
#ifdef __STARPU_BLAS_WRAPPER_H__
#  undef TRSM_CPU_A
#  define TRSM_CPU_A 0.0
#  undef TRSM_CPU_B
#  define TRSM_CPU_B 0.0
#  undef TRSM_CPU_C
#  define TRSM_CPU_C (1e6 * perfcal_dtrsm_runu_cpu_openblas((double)nx - (double)ny, (double)ny))
#endif

/* Helpers of the functions below. */

static inline double perfcal_min(double x, double y) { return x < y ? x : y; }
static inline double perfcal_max(double x, double y) { return x > y ? x : y; }
static inline double perfcal_log(double x) { return log2(1 + x); }

/* The remainder of x. Whole numbers take the far quicker integer division. */
static inline double perfcal_edge(double x, double block)
{
    double whole = x >= 0 && x < 2e9 && block < 2e9 ? (double)(unsigned)x : -1;
    return whole >= 0 && whole >= x ? (double)((unsigned)x % (unsigned)block) : fmod(x, block);
}

static inline double perfcal_ragged(double x, double block) { return perfcal_edge(x, block) > 0; }
static inline double perfcal_pad(double x, double block) { return ceil(x / block) * block; }
static inline double perfcal_excess(double x, double block) { return perfcal_max(x - block, 0); }
static inline double perfcal_upto(double x, double block) { return x <= block ? 1 : 0; }
static inline double perfcal_above(double x, double block) { return x > block ? 1 : 0; }

/* How full the waves are in which a GPU computes x tiles. */
static inline double perfcal_wave(double x, double wave)
{
    return x > 0 || x < 0 ? x / perfcal_pad(x, wave) : 0;
}

/* 1 inside the measured range, and half as much for each doubling beyond it. */
static inline double perfcal_fade(double x, double low, double high)
{
    return perfcal_min(1, perfcal_min((1 + x) / (1 + low), (1 + high) / (1 + x)));
}

/* The time recorded for a shape, or 0. Each row holds a shape and its seconds. */
static inline double perfcal_lookup(const double *shape, int width, const double *row, int rows)
{
    for (; rows > 0; rows--, row += width + 1) {
        int i = 0;
        while (i < width && shape[i] <= row[i] && shape[i] >= row[i]) i++;
        if (i == width) return row[width];
    }
    return 0;
}

/* A smooth correction at a point. Each row holds a centre and its weight. */
static inline double perfcal_factor(const double *point, int width, const double *row, int rows,
                                    double fade)
{
    double total = 0;
    for (; rows > 0; rows--, row += width + 1) {
        double square = 0, distance;
        int i;
        for (i = 0; i < width; i++) square += (row[i] - point[i]) * (row[i] - point[i]);
        distance = sqrt(square);
        total += row[width] * (1 + distance) * exp(-distance);
    }
    return exp(perfcal_min(fade * total, 50));
}

/* A correction by trees. The answers to a tree's tests are the binary digits of its leaf. */
static inline double perfcal_trees(const double *features, const int *tested, const double *limits,
                                   const int *leaves, int trees, int depth, double unit)
{
    long long total = 0;
    for (; trees > 0; trees--, tested += depth, limits += depth, leaves += 1 << depth) {
        int level, leaf = 0;
#if defined(__GNUC__) && __GNUC__ >= 8 && !defined(__CUDACC__)
#pragma GCC unroll 6
#endif
        for (level = 0; level < depth; level++)
            leaf = 2 * leaf + (features[tested[level]] > limits[level]);
        total += leaves[leaf];
    }
    return exp(perfcal_min(unit * (double)total, 50));
}

/* The functions that this calibration has. */
#define PERFCAL_HAS_DGEMM_NN_CPU_OPENBLAS 1
#define PERFCAL_HAS_DGEMM_NN_CPU_OPENBLAS_POLY 1
#define PERFCAL_HAS_DGEMM_NN_CPU_OPENBLAS_IN_RANGE 1
#define PERFCAL_HAS_DGEMM_NT_CPU_OPENBLAS 1
#define PERFCAL_HAS_DGEMM_CPU_OPENBLAS 1
#define PERFCAL_HAS_DGEMM_NT_CPU_OPENBLAS_POLY 1
#define PERFCAL_HAS_DGEMM_CPU_OPENBLAS_POLY 1
#define PERFCAL_HAS_DGEMM_NT_CPU_OPENBLAS_IN_RANGE 1
#define PERFCAL_HAS_DGEMM_CPU_OPENBLAS_IN_RANGE 1
#define PERFCAL_HAS_IDAMAX_CPU_OPENBLAS 1
#define PERFCAL_HAS_IDAMAX_CPU_OPENBLAS_POLY 1
#define PERFCAL_HAS_IDAMAX_CPU_OPENBLAS_IN_RANGE 1
#define PERFCAL_HAS_DTRSM_LUTU_CPU_OPENBLAS 1
#define PERFCAL_HAS_DTRSM_LUTU_CPU_OPENBLAS_POLY 1
#define PERFCAL_HAS_DTRSM_LUTU_CPU_OPENBLAS_IN_RANGE 1
#define PERFCAL_HAS_DTRSM_RUNU_CPU_OPENBLAS 1
#define PERFCAL_HAS_DTRSM_CPU_OPENBLAS 1
#define PERFCAL_HAS_DTRSM_RUNU_CPU_OPENBLAS_POLY 1
#define PERFCAL_HAS_DTRSM_CPU_OPENBLAS_POLY 1
#define PERFCAL_HAS_DTRSM_RUNU_CPU_OPENBLAS_IN_RANGE 1
#define PERFCAL_HAS_DTRSM_CPU_OPENBLAS_IN_RANGE 1
#define PERFCAL_HAS_DGEMV_N_CPU_OPENBLAS 1
#define PERFCAL_HAS_DGEMV_CPU_OPENBLAS 1
#define PERFCAL_HAS_DGEMV_N_CPU_OPENBLAS_POLY 1
#define PERFCAL_HAS_DGEMV_CPU_OPENBLAS_POLY 1
#define PERFCAL_HAS_DGEMV_N_CPU_OPENBLAS_IN_RANGE 1
#define PERFCAL_HAS_DGEMV_CPU_OPENBLAS_IN_RANGE 1
#define PERFCAL_HAS_DGEMV_N_BETA0_CPU_OPENBLAS 1
#define PERFCAL_HAS_DGEMV_N_BETA0_CPU_OPENBLAS_POLY 1
#define PERFCAL_HAS_DGEMV_N_BETA0_CPU_OPENBLAS_IN_RANGE 1
#define PERFCAL_HAS_DAXPY_CPU_OPENBLAS 1
#define PERFCAL_HAS_DAXPY_CPU_OPENBLAS_POLY 1
#define PERFCAL_HAS_DAXPY_CPU_OPENBLAS_IN_RANGE 1
#define PERFCAL_HAS_DGEMM_NN_CPU_BLIS 1
#define PERFCAL_HAS_DGEMM_NN_CPU_BLIS_POLY 1
#define PERFCAL_HAS_DGEMM_NN_CPU_BLIS_IN_RANGE 1
#define PERFCAL_HAS_DGEMM_NT_CPU_BLIS 1
#define PERFCAL_HAS_DGEMM_CPU_BLIS 1
#define PERFCAL_HAS_DGEMM_NT_CPU_BLIS_POLY 1
#define PERFCAL_HAS_DGEMM_CPU_BLIS_POLY 1
#define PERFCAL_HAS_DGEMM_NT_CPU_BLIS_IN_RANGE 1
#define PERFCAL_HAS_DGEMM_CPU_BLIS_IN_RANGE 1
#define PERFCAL_HAS_IDAMAX_CPU_BLIS 1
#define PERFCAL_HAS_IDAMAX_CPU_BLIS_POLY 1
#define PERFCAL_HAS_IDAMAX_CPU_BLIS_IN_RANGE 1
#define PERFCAL_HAS_DTRSM_LUTU_CPU_BLIS 1
#define PERFCAL_HAS_DTRSM_LUTU_CPU_BLIS_POLY 1
#define PERFCAL_HAS_DTRSM_LUTU_CPU_BLIS_IN_RANGE 1
#define PERFCAL_HAS_DTRSM_RUNU_CPU_BLIS 1
#define PERFCAL_HAS_DTRSM_CPU_BLIS 1
#define PERFCAL_HAS_DTRSM_RUNU_CPU_BLIS_POLY 1
#define PERFCAL_HAS_DTRSM_CPU_BLIS_POLY 1
#define PERFCAL_HAS_DTRSM_RUNU_CPU_BLIS_IN_RANGE 1
#define PERFCAL_HAS_DTRSM_CPU_BLIS_IN_RANGE 1
#define PERFCAL_HAS_DGEMV_N_CPU_BLIS 1
#define PERFCAL_HAS_DGEMV_CPU_BLIS 1
#define PERFCAL_HAS_DGEMV_N_CPU_BLIS_POLY 1
#define PERFCAL_HAS_DGEMV_CPU_BLIS_POLY 1
#define PERFCAL_HAS_DGEMV_N_CPU_BLIS_IN_RANGE 1
#define PERFCAL_HAS_DGEMV_CPU_BLIS_IN_RANGE 1
#define PERFCAL_HAS_DGEMV_N_BETA0_CPU_BLIS 1
#define PERFCAL_HAS_DGEMV_N_BETA0_CPU_BLIS_POLY 1
#define PERFCAL_HAS_DGEMV_N_BETA0_CPU_BLIS_IN_RANGE 1
#define PERFCAL_HAS_DAXPY_CPU_BLIS 1
#define PERFCAL_HAS_DAXPY_CPU_BLIS_POLY 1
#define PERFCAL_HAS_DAXPY_CPU_BLIS_IN_RANGE 1
#define PERFCAL_HAS_DGEMM_NN_CPU 1
#define PERFCAL_HAS_DGEMM_NN_CPU_POLY 1
#define PERFCAL_HAS_DGEMM_NN_CPU_IN_RANGE 1
#define PERFCAL_HAS_DGEMM_NT_CPU 1
#define PERFCAL_HAS_DGEMM_CPU 1
#define PERFCAL_HAS_DGEMM_NT_CPU_POLY 1
#define PERFCAL_HAS_DGEMM_CPU_POLY 1
#define PERFCAL_HAS_DGEMM_NT_CPU_IN_RANGE 1
#define PERFCAL_HAS_DGEMM_CPU_IN_RANGE 1
#define PERFCAL_HAS_IDAMAX_CPU 1
#define PERFCAL_HAS_IDAMAX_CPU_POLY 1
#define PERFCAL_HAS_IDAMAX_CPU_IN_RANGE 1
#define PERFCAL_HAS_DTRSM_LUTU_CPU 1
#define PERFCAL_HAS_DTRSM_LUTU_CPU_POLY 1
#define PERFCAL_HAS_DTRSM_LUTU_CPU_IN_RANGE 1
#define PERFCAL_HAS_DTRSM_RUNU_CPU 1
#define PERFCAL_HAS_DTRSM_CPU 1
#define PERFCAL_HAS_DTRSM_RUNU_CPU_POLY 1
#define PERFCAL_HAS_DTRSM_CPU_POLY 1
#define PERFCAL_HAS_DTRSM_RUNU_CPU_IN_RANGE 1
#define PERFCAL_HAS_DTRSM_CPU_IN_RANGE 1
#define PERFCAL_HAS_DGEMV_N_CPU 1
#define PERFCAL_HAS_DGEMV_CPU 1
#define PERFCAL_HAS_DGEMV_N_CPU_POLY 1
#define PERFCAL_HAS_DGEMV_CPU_POLY 1
#define PERFCAL_HAS_DGEMV_N_CPU_IN_RANGE 1
#define PERFCAL_HAS_DGEMV_CPU_IN_RANGE 1
#define PERFCAL_HAS_DGEMV_N_BETA0_CPU 1
#define PERFCAL_HAS_DGEMV_N_BETA0_CPU_POLY 1
#define PERFCAL_HAS_DGEMV_N_BETA0_CPU_IN_RANGE 1
#define PERFCAL_HAS_DAXPY_CPU 1
#define PERFCAL_HAS_DAXPY_CPU_POLY 1
#define PERFCAL_HAS_DAXPY_CPU_IN_RANGE 1

/* The accurate models, in SECONDS. Prefer the names with flags: one without is the main variant of
 * this calibration, and may be another variant in the next. */

/* dgemm transa=N transb=N beta=1 on cpu-openblas (measured), for m 92..1372, n 93..1373, k
 * 128..865.
 * Error on unseen shapes: median 1.9%, 95th percentile 5.5%.
 * 90% of timings lie within 0.94 to 1.11 times the result. */
static inline double perfcal_dgemm_nn_cpu_openblas(double m, double n, double k)
{
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 5e-08;
    double perfcal_seconds = (
        4.4646793470042397e-11 * m * n * k
        + 4.225312687356861e-10 * perfcal_ragged(m, 8.0) * n * k
        + 8.528784616837683e-11 * m * perfcal_edge(n, 4.0) * k
        + 1.4025097381923016e-10 * m * k
        + 2.128187238243128e-10 * perfcal_excess(m, 64.0) * k
        + 7.586713859911466e-09 * perfcal_pad(n, 12.0)
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* The polynomial alone. */
static inline double perfcal_dgemm_nn_cpu_openblas_poly(double m, double n, double k)
{
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 5e-08;
    double perfcal_seconds = (
        4.4646793470042397e-11 * m * n * k
        + 4.225312687356861e-10 * perfcal_ragged(m, 8.0) * n * k
        + 8.528784616837683e-11 * m * perfcal_edge(n, 4.0) * k
        + 1.4025097381923016e-10 * m * k
        + 2.128187238243128e-10 * perfcal_excess(m, 64.0) * k
        + 7.586713859911466e-09 * perfcal_pad(n, 12.0)
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dgemm_nn_cpu_openblas_in_range(double m, double n, double k)
{
    return (
        m >= 92.0 && m <= 1372.0 &&
        n >= 93.0 && n <= 1373.0 &&
        k >= 128.0 && k <= 865.0
    );
}

/* dgemm transa=N transb=T beta=1 on cpu-openblas (measured), for m 4..1496, n 4..64, k 4..64.
 * Error on unseen shapes: median 2.2%, 95th percentile 10.6%.
 * 90% of timings lie within 0.937 to 1.58 times the result. */
static inline double perfcal_dgemm_nt_cpu_openblas(double m, double n, double k)
{
    static const int perfcal_tested[] = {
        9,31,28,26,12,0,28,18,31,22,9,22,26,27,22,9,
        31,24,8,20,30,16,31,22,5,28,22,23,21,7,22,28,
        24,27,8,29,16,13,26,26,28,31,19,25,20,22,27,8,
        31,31,29,19,14,17,30,31,29,16,13,0,31,29,21,31,
        27,0,0,20,29,4,22,29,11,31,8,22,31,26,20,10,
        29,13,6,18,23,28,2,27,31,12,6,9,31,16,1,29,
        31,25,20,13,14,0,0,6,10,8,14,27,8,16,25,31,
        11,12,25,31,31,21,8,7,31,16,26,7,26,21,21,14,
        29,20,31,29,21,13,26,4,8,20,27,18,25,28,10,20,
        3,25,19,17,25,29,26,0,29,15,6,31,26,4,30,2,
        22,15,9,30,11,31,0,25,21,20,8,7,31,24,6,22,
        9,31,4,11,29,0,29,18,7,0,0,26,27,8,29,29,
        20,29,0,
    };
    static const double perfcal_limits[] = {
        55.5,15296.0,1040.0,42816.0,3.5,922.0,
        1040.0,1.5,20024.0,13.5,55.5,20.5,
        1616.0,48.895,7.5,55.5,15296.0,700.5,
        45.0,2.5,32.5,41.5,15296.0,5.5,
        10.5,1040.0,3.5,12.5,8.5,24.5,
        20.5,1040.0,3143.0,20.43,2.5,0.34891,
        41.5,9.5,1616.0,976.0,1040.0,16722.0,
        3.5,36.625,3.5,20.5,249.0,52.5,
        580290.0,15296.0,0.34891,4.5,4.5,0.5,
        8.5,580290.0,1.0627,41.5,5.5,1390.0,
        16722.0,0.34891,7.5,580290.0,40.625,922.0,
        574.0,9.5,1.4053,3.5,20.5,0.34891,
        2.5,5944.0,12.5,20.5,5944.0,976.0,
        2.5,0.5,0.34891,7.5,20.5,1.5,
        10.5,1040.0,1.5,28.179,15296.0,3.5,
        2.5,43.0,255130.0,41.5,0.5,0.34891,
        5944.0,67.375,2.5,3.5,11.5,922.0,
        574.0,20.5,0.5,12.5,10.5,20.43,
        52.5,17.5,369.0,5944.0,2.5,5.5,
        67.375,5944.0,2880.0,5.5,32.5,14.5,
        580290.0,41.5,42816.0,16.5,4528.0,5.5,
        4.5,13.5,0.34891,4.5,16722.0,0.34891,
        8.5,9.5,679.0,0.5,24.5,8.5,
        20.43,0.5,369.0,1040.0,0.5,3.5,
        5.5,369.0,4.5,0.5,67.375,0.34891,
        1616.0,173.0,0.98437,4.5,1.5,5944.0,
        976.0,5.5,16.5,1.5,17.5,6.5,
        32.5,16.5,1.5,5944.0,525.5,42.625,
        5.5,4.5,12.5,10.5,96009.0,7258.5,
        10.5,17.5,32.5,351230.0,9.5,1.5,
        0.34891,922.0,1.0627,1.5,11.5,525.5,
        806.0,1616.0,40.625,32.5,0.34891,0.75595,
        2.5,4.3788,19.0,
    };
    static const int perfcal_leaves[] = {
        -17,-10,0,0,31,0,0,0,3,17,37,0,-40,-29,19,22,
        0,0,0,0,0,0,0,0,0,-13,0,0,-40,0,-37,0,
        -13,7,2,17,0,21,36,4,30,0,-17,-39,0,0,-28,0,
        12,0,7,14,0,0,-53,-24,0,0,7,-28,0,0,-33,50,
        10,-15,-35,0,8,4,2,0,0,22,0,0,0,29,0,37,
        0,0,0,0,-20,-31,0,0,0,0,0,0,0,0,0,0,
        -25,5,-5,7,24,-20,6,4,0,61,0,0,-10,6,17,2,
        0,0,0,0,0,0,0,0,0,0,0,0,-10,-26,0,-32,
        -6,-7,-22,40,7,10,-1,7,0,0,13,0,11,0,78,36,
        0,0,0,0,0,0,-20,0,0,0,0,0,0,19,-22,-24,
        0,0,0,0,11,0,-51,5,-1,6,-4,-48,11,7,12,43,
        0,0,0,0,26,0,0,0,-24,-18,38,-24,-38,0,-19,0,
        55,-3,-7,-8,5,22,5,2,0,17,0,0,13,-31,-22,6,
        0,28,0,0,0,5,0,35,0,0,0,0,0,0,0,0,
        -5,25,0,26,0,0,0,-30,0,0,0,80,0,0,0,17,
        -1,-27,0,1,12,30,0,-6,9,0,0,-12,0,0,0,4,
        -11,-15,0,0,-13,17,0,-8,-4,6,-36,0,-4,25,-1,13,
        28,0,0,0,0,0,0,0,16,-21,3,38,5,-25,0,0,
        -7,2,0,-16,11,21,0,-2,0,9,0,0,0,-7,0,0,
        6,47,0,0,0,3,0,0,0,0,0,0,0,0,0,0,
        31,0,0,0,36,24,6,20,0,0,0,0,9,-24,17,0,
        0,3,24,-34,-4,-8,-27,-7,-11,-23,7,-7,17,7,47,7,
        0,10,-6,1,23,0,37,0,8,-16,24,4,0,0,0,0,
        -27,0,-11,45,-14,11,29,5,-7,0,-21,0,-3,-27,0,0,
        18,0,0,0,-3,0,0,0,13,-7,0,0,-9,0,0,0,
        6,0,2,0,58,0,-1,0,5,9,-10,21,0,-3,-11,-24,
        -4,2,10,5,25,8,0,-20,-15,-8,-17,35,0,0,0,0,
        0,0,0,0,0,0,0,0,1,5,-12,21,0,-47,0,0,
        -5,-9,56,15,0,0,2,9,-3,-11,6,-1,0,19,-22,-19,
        0,-1,0,0,0,0,0,25,5,0,3,42,0,0,0,1,
        -23,-27,4,-9,0,0,-30,0,12,-1,-19,32,3,-11,2,-9,
        0,0,-1,5,0,0,0,0,0,0,0,18,0,0,3,29,
        0,52,32,0,0,0,0,-8,32,10,-26,5,0,0,0,0,
        -1,3,-28,-6,3,-8,13,-26,-2,-3,40,-2,29,0,0,0,
        -15,3,8,18,-19,-4,0,3,8,2,-17,26,0,1,1,25,
        26,0,-7,19,0,0,0,5,0,0,-32,-23,0,0,35,0,
        -6,21,0,0,-28,-23,0,0,19,0,0,0,-15,0,0,11,
        0,2,52,11,6,-11,5,51,-2,6,12,0,-9,-12,-9,-25,
        0,0,0,-7,0,0,0,0,27,-12,0,39,0,-1,0,2,
        -10,-36,-1,3,0,0,0,-30,3,0,-13,1,0,-8,35,0,
        1,2,-4,-7,-8,-23,13,23,0,0,0,0,3,-13,-24,2,
        15,-3,0,0,-7,-18,0,0,0,0,0,0,33,0,0,0,
        13,20,0,0,2,-22,0,0,7,-8,0,0,13,-16,0,0,
        -5,-15,36,5,-2,8,4,2,13,8,-15,-2,14,-23,0,0,
        -1,-27,-2,0,17,0,0,0,1,0,27,4,-10,1,-4,-28,
        0,0,0,0,0,0,0,0,0,22,0,0,0,0,0,0,
        30,8,-11,3,-3,-10,-16,6,-20,-29,-14,7,-11,0,0,-8,
        0,0,0,0,0,0,0,0,4,-1,0,4,1,1,-9,1,
        -3,2,7,-5,0,0,0,0,18,-12,20,34,0,0,0,0,
        0,-23,0,-9,0,0,0,26,0,-16,0,-3,0,21,0,-5,
        16,24,1,-5,0,0,0,-7,0,0,16,53,0,0,-4,0,
        0,0,0,0,0,0,0,0,-9,14,-11,-2,24,0,10,13,
        -2,20,0,0,-7,-5,0,0,8,-5,0,0,-22,2,9,0,
        0,24,0,-15,0,40,0,7,-3,1,0,16,0,-3,0,-15,
        6,0,-7,1,0,1,0,0,-7,-16,2,0,0,0,0,0,
        14,-3,2,-10,0,7,0,45,-2,-3,-1,13,0,-7,0,-40,
        -7,0,0,18,-12,6,6,2,23,-10,-4,3,-4,0,-24,-25,
        0,0,19,0,0,0,0,0,0,0,0,0,0,0,0,0,
        39,1,0,-2,6,-15,0,-8,-7,-3,0,12,8,5,0,47,
        0,0,0,17,0,0,0,0,0,0,0,0,0,0,0,0,
        -22,22,4,-14,9,11,13,4,0,0,0,0,-17,-11,-12,-23,
        0,0,13,10,0,12,0,-2,0,36,11,-8,-1,2,-3,1,
        0,0,0,0,-1,-3,0,0,-26,0,0,0,4,0,0,0,
        -20,0,15,0,14,17,0,4,1,-3,-2,0,1,13,3,-25,
        0,0,1,0,20,-12,-4,10,0,-2,6,-16,11,31,-9,11,
        21,20,30,0,0,0,0,0,1,0,33,1,0,0,-6,-16,
        8,0,-12,-5,-12,0,0,0,0,0,0,0,0,0,0,0,
        11,0,0,2,9,-3,0,15,-2,-9,2,6,0,52,-16,-4,
        -2,6,-1,0,14,-9,-2,19,19,21,0,0,-8,-8,2,1,
        -2,-18,17,9,0,0,-12,-3,1,3,3,-10,5,15,-5,0,
        0,-11,6,4,3,-9,0,21,14,27,-3,-10,-6,14,-18,0,
        11,0,0,15,47,0,0,0,0,-15,0,0,-5,0,0,0,
        35,18,4,-2,0,0,0,0,2,0,0,2,0,0,0,0,
        -7,-1,-5,0,-1,11,5,10,3,2,34,-31,15,-2,0,-20,
        5,-9,-15,2,4,1,12,13,0,0,0,0,0,0,0,0,
        0,0,0,0,-3,-14,-7,-5,0,0,0,0,0,-2,2,2,
        0,1,0,0,-4,17,0,0,0,0,0,0,0,0,0,0,
        -29,-17,0,0,-1,-4,0,0,20,4,0,-9,18,-1,-6,30,
    };
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 7.193211115434015e-08;
    double perfcal_seconds = (
        4.869937628638086e-11 * m * n * k
        + 7.722338391641837e-11 * perfcal_edge(m, 4.0) * n * k
        + 7.468841702210533e-11 * m * perfcal_edge(n, 4.0) * k
        + 9.842303521978045e-12 * m * perfcal_edge(n, 8.0) * k
        + 9.36498678483794e-11 * n * k
        + 8.954506111427318e-11 * m * k
        + 9.829743656152376e-11 * m * n
        + 2.4210269355905804e-09 * perfcal_edge(m, 2.0) * k
        + 1.2837115213189704e-10 * perfcal_excess(m, 128.0) * k
        + 3.005029508753144e-09 * n
        + 7.193211115434015e-08
    );
    const double perfcal_features[] = {1.0 * m,
        1.0 * perfcal_edge(m, 2.0),
        1.0 * perfcal_edge(m, 4.0),
        1.0 * perfcal_edge(m, 8.0),
        1.0 * perfcal_edge(m, 12.0),
        1.0 * perfcal_edge(m, 16.0),
        1.0 * perfcal_edge(m, 24.0),
        1.0 * perfcal_edge(m, 32.0),
        1.0 * perfcal_edge(m, 64.0),
        1.0 * n,
        1.0 * perfcal_edge(n, 2.0),
        1.0 * perfcal_edge(n, 4.0),
        1.0 * perfcal_edge(n, 8.0),
        1.0 * perfcal_edge(n, 12.0),
        1.0 * perfcal_edge(n, 16.0),
        1.0 * perfcal_edge(n, 32.0),
        1.0 * k,
        1.0 * perfcal_edge(k, 2.0),
        1.0 * perfcal_edge(k, 4.0),
        1.0 * perfcal_edge(k, 8.0),
        1.0 * perfcal_edge(k, 12.0),
        1.0 * perfcal_edge(k, 16.0),
        1.0 * perfcal_edge(k, 24.0),
        1.0 * perfcal_edge(k, 32.0),
        1.0 * m * n,
        0.999999999 * m / n,
        1.0 * m * k,
        0.999999999 * m / k,
        1.0 * n * k,
        0.999999999 * n / k,
        1.0 * perfcal_min(m, perfcal_min(n, k)),
        1.0 * m * n * k};
    perfcal_seconds = perfcal_seconds * perfcal_trees(perfcal_features, perfcal_tested, perfcal_limits, perfcal_leaves,
        39, 5, 0.0001 * perfcal_min(perfcal_fade(m, 4.0, 1496.0), perfcal_min(perfcal_fade(n, 4.0, 64.0), perfcal_fade(k, 4.0, 64.0))));
    return perfcal_max(perfcal_seconds, 4.746275e-08);
}

static inline double perfcal_dgemm_cpu_openblas(double m, double n, double k)
{
    return perfcal_dgemm_nt_cpu_openblas(m, n, k);
}

/* The polynomial alone. */
static inline double perfcal_dgemm_nt_cpu_openblas_poly(double m, double n, double k)
{
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 7.193211115434015e-08;
    double perfcal_seconds = (
        4.869937628638086e-11 * m * n * k
        + 7.722338391641837e-11 * perfcal_edge(m, 4.0) * n * k
        + 7.468841702210533e-11 * m * perfcal_edge(n, 4.0) * k
        + 9.842303521978045e-12 * m * perfcal_edge(n, 8.0) * k
        + 9.36498678483794e-11 * n * k
        + 8.954506111427318e-11 * m * k
        + 9.829743656152376e-11 * m * n
        + 2.4210269355905804e-09 * perfcal_edge(m, 2.0) * k
        + 1.2837115213189704e-10 * perfcal_excess(m, 128.0) * k
        + 3.005029508753144e-09 * n
        + 7.193211115434015e-08
    );
    return perfcal_max(perfcal_seconds, 4.746275e-08);
}

static inline double perfcal_dgemm_cpu_openblas_poly(double m, double n, double k)
{
    return perfcal_dgemm_nt_cpu_openblas_poly(m, n, k);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dgemm_nt_cpu_openblas_in_range(double m, double n, double k)
{
    return (
        m >= 4.0 && m <= 1496.0 &&
        n >= 4.0 && n <= 64.0 &&
        k >= 4.0 && k <= 64.0
    );
}

static inline int perfcal_dgemm_cpu_openblas_in_range(double m, double n, double k)
{
    return perfcal_dgemm_nt_cpu_openblas_in_range(m, n, k);
}

/* idamax on cpu-openblas (measured), for n 1..1500.
 * Error on unseen shapes: median 7.7%, 95th percentile 25.2%.
 * 90% of timings lie within 0.746 to 1.37 times the result. */
static inline double perfcal_idamax_cpu_openblas(double n)
{
    static const double perfcal_recorded[] = {
        750.0,1.8079e-07,
    };
    const double perfcal_shape[] = {n};
    double perfcal_seconds = perfcal_lookup(perfcal_shape, 1, perfcal_recorded, 1);
    if (perfcal_seconds > 0) return perfcal_seconds;
    if (n <= 0) return 4.5751737407405626e-08;
    perfcal_seconds = (
        7.171274933904034e-11 * n
        + 1.3988097928808296e-10 * perfcal_excess(n, 128.0)
        + 4.5751737407405626e-08
    );
    return perfcal_max(perfcal_seconds, 1.99095e-08);
}

/* The polynomial alone. */
static inline double perfcal_idamax_cpu_openblas_poly(double n)
{
    if (n <= 0) return 4.5751737407405626e-08;
    double perfcal_seconds = (
        7.171274933904034e-11 * n
        + 1.3988097928808296e-10 * perfcal_excess(n, 128.0)
        + 4.5751737407405626e-08
    );
    return perfcal_max(perfcal_seconds, 1.99095e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_idamax_cpu_openblas_in_range(double n)
{
    return (
        n >= 1.0 && n <= 1500.0
    );
}

/* dtrsm side=L uplo=U transa=T diag=U on cpu-openblas (measured), for m 92..128, n 1..1373.
 * Error on unseen shapes: median 1.7%, 95th percentile 6.0%.
 * 90% of timings lie within 0.927 to 1.15 times the result. */
static inline double perfcal_dtrsm_lutu_cpu_openblas(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        3.175142497037924e-11 * m * m * n
        + 7.384743725471613e-11 * m * perfcal_edge(m, 4.0) * n
        + 5.065605099387246e-11 * m * m * perfcal_edge(n, 4.0)
        + 2.20065330738022e-11 * m * m * perfcal_edge(n, 8.0)
        + 1.3603636145176825e-12 * m * perfcal_pad(m, 4.0) * perfcal_pad(n, 64.0)
        + 2.640238178963747e-10 * m * perfcal_edge(m, 64.0)
        + 1.2234887862207578e-07 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* The polynomial alone. */
static inline double perfcal_dtrsm_lutu_cpu_openblas_poly(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        3.175142497037924e-11 * m * m * n
        + 7.384743725471613e-11 * m * perfcal_edge(m, 4.0) * n
        + 5.065605099387246e-11 * m * m * perfcal_edge(n, 4.0)
        + 2.20065330738022e-11 * m * m * perfcal_edge(n, 8.0)
        + 1.3603636145176825e-12 * m * perfcal_pad(m, 4.0) * perfcal_pad(n, 64.0)
        + 2.640238178963747e-10 * m * perfcal_edge(m, 64.0)
        + 1.2234887862207578e-07 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dtrsm_lutu_cpu_openblas_in_range(double m, double n)
{
    return (
        m >= 92.0 && m <= 128.0 &&
        n >= 1.0 && n <= 1373.0
    );
}

/* dtrsm side=R uplo=U transa=N diag=U on cpu-openblas (measured), for m 4..64, n 4..64.
 * Error on unseen shapes: median 3.4%, 95th percentile 14.4%.
 * 90% of timings lie within 0.878 to 1.5 times the result. */
static inline double perfcal_dtrsm_runu_cpu_openblas(double m, double n)
{
    static const int perfcal_tested[] = {
        0,13,14,12,13,1,13,15,0,13,15,14,15,13,9,2,
        0,6,14,4,0,15,10,9,0,13,14,6,10,13,3,5,
        14,0,15,12,10,13,4,14,14,0,0,10,14,0,15,14,
        15,6,10,13,10,4,8,0,14,14,15,4,15,14,0,7,
        9,3,7,0,0,13,15,6,9,0,3,2,10,5,12,14,
        0,15,4,14,10,14,11,12,15,4,6,10,7,0,8,15,
        13,13,5,8,
    };
    static const double perfcal_limits[] = {
        5.5,230.5,1.245,11.5,38.0,5.5,
        230.5,27.5,5.5,230.5,27.5,1.1962,
        5.5,230.5,5.5,4.5,5.5,8.5,
        1.0079,9.5,5.5,9.5,7.5,3.5,
        5.5,210.0,1.1962,17.5,7.5,76.0,
        5.5,12.5,0.34848,5.5,12.5,12.5,
        0.5,110.0,4.5,1.0079,0.34848,5.5,
        12.5,7.5,0.34848,5.5,8.5,0.93304,
        43.0,53.5,0.5,110.0,5.5,10.5,
        0.5,43.0,0.34848,0.48545,12.5,4.5,
        43.0,1.1464,25.0,0.5,2.5,10.5,
        0.5,28.5,5.5,38.0,12.5,27.5,
        2.5,56.0,10.5,0.5,5.5,9.5,
        6.5,0.85357,5.5,8.5,9.5,1.245,
        5.5,0.89531,6.5,15.5,43.0,4.5,
        27.5,5.5,0.5,21.5,1.5,11.5,
        2929.0,230.5,4.5,1.5,
    };
    static const int perfcal_leaves[] = {
        74,0,-8,0,0,0,0,0,-4,-28,-64,16,-8,9,8,22,
        62,0,0,0,-59,0,0,0,-24,0,18,-7,1,0,16,-3,
        63,-12,0,0,0,0,0,0,-14,-44,0,0,14,20,-8,7,
        83,-9,14,40,0,0,0,0,-16,-9,0,-52,0,2,23,14,
        54,0,-11,0,0,0,0,0,8,0,-20,-77,-15,3,27,3,
        0,40,14,0,0,0,0,0,-11,-41,0,-36,4,13,-27,1,
        44,0,-13,0,0,0,0,0,-8,-10,-46,0,50,-3,6,13,
        32,0,-29,0,-1,23,-7,3,10,0,27,0,-1,-31,-22,4,
        0,0,0,0,14,20,0,25,26,0,0,0,-10,-35,-7,7,
        0,0,-35,0,14,0,24,6,46,0,12,-29,-18,23,-6,3,
        0,0,0,0,17,0,24,0,24,7,0,0,-24,-4,6,-10,
        0,0,0,0,0,0,30,0,25,8,0,0,-7,-27,-8,8,
        -31,25,2,-3,0,0,0,29,0,1,0,4,0,-2,0,-17,
        -14,-9,5,16,25,-5,2,-5,19,0,4,-33,-41,-7,-10,6,
        0,12,0,20,0,0,0,0,0,-44,0,0,37,-9,2,2,
        0,13,7,-3,-41,4,16,6,0,0,-8,-18,0,0,7,2,
        6,-2,14,-19,-38,-11,-1,0,-20,16,11,-5,21,17,6,7,
        22,0,0,0,-14,0,0,0,-39,0,0,0,-9,8,12,-3,
        8,4,-45,-3,0,-16,0,-21,9,-4,10,12,0,9,0,12,
        27,2,-16,-9,12,-24,-4,12,-10,-23,21,1,-4,-7,-4,-12,
        20,-11,0,0,0,0,0,0,-6,3,0,-46,-5,25,2,-1,
        7,-8,-23,3,0,17,6,3,-8,-15,21,1,-19,12,-14,-12,
        53,11,-17,23,2,-7,6,1,0,0,4,-26,0,0,-6,-2,
        -10,17,-31,-21,8,-1,0,11,14,0,2,21,0,-9,0,1,
        47,-9,-3,-16,-3,3,5,6,0,0,0,0,-8,11,-5,-13,
    };
    if (perfcal_min(m, n) <= 0) return 1.543186242665344e-07;
    double perfcal_seconds = (
        2.918963362693054e-11 * m * n * n
        + 1.4230768033683077e-10 * perfcal_edge(m, 2.0) * n * n
        + 7.215332808690486e-11 * m * n * perfcal_edge(n, 4.0)
        + 4.156318972336182e-09 * perfcal_edge(m, 4.0) * n
        + 2.226600061523961e-09 * m * perfcal_edge(n, 8.0)
        + 8.93614279832182e-10 * m * perfcal_excess(n, 16.0)
        + 3.60541977643465e-09 * perfcal_pad(n, 16.0)
        + 3.561768316505534e-08 * perfcal_ragged(n, 12.0)
        + 1.543186242665344e-07
    );
    const double perfcal_features[] = {1.0 * m,
        1.0 * perfcal_edge(m, 8.0),
        1.0 * perfcal_edge(m, 12.0),
        1.0 * perfcal_edge(m, 16.0),
        1.0 * perfcal_edge(m, 24.0),
        1.0 * perfcal_edge(m, 32.0),
        1.0 * n,
        1.0 * perfcal_edge(n, 2.0),
        1.0 * perfcal_edge(n, 4.0),
        1.0 * perfcal_edge(n, 8.0),
        1.0 * perfcal_edge(n, 12.0),
        1.0 * perfcal_edge(n, 16.0),
        1.0 * perfcal_edge(n, 32.0),
        1.0 * m * n,
        0.999999999 * m / n,
        1.0 * perfcal_min(m, n)};
    perfcal_seconds = perfcal_seconds * perfcal_trees(perfcal_features, perfcal_tested, perfcal_limits, perfcal_leaves,
        25, 4, 0.0001 * perfcal_min(perfcal_fade(m, 4.0, 64.0), perfcal_fade(n, 4.0, 64.0)));
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dtrsm_cpu_openblas(double m, double n)
{
    return perfcal_dtrsm_runu_cpu_openblas(m, n);
}

/* The polynomial alone. */
static inline double perfcal_dtrsm_runu_cpu_openblas_poly(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 1.543186242665344e-07;
    double perfcal_seconds = (
        2.918963362693054e-11 * m * n * n
        + 1.4230768033683077e-10 * perfcal_edge(m, 2.0) * n * n
        + 7.215332808690486e-11 * m * n * perfcal_edge(n, 4.0)
        + 4.156318972336182e-09 * perfcal_edge(m, 4.0) * n
        + 2.226600061523961e-09 * m * perfcal_edge(n, 8.0)
        + 8.93614279832182e-10 * m * perfcal_excess(n, 16.0)
        + 3.60541977643465e-09 * perfcal_pad(n, 16.0)
        + 3.561768316505534e-08 * perfcal_ragged(n, 12.0)
        + 1.543186242665344e-07
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dtrsm_cpu_openblas_poly(double m, double n)
{
    return perfcal_dtrsm_runu_cpu_openblas_poly(m, n);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dtrsm_runu_cpu_openblas_in_range(double m, double n)
{
    return (
        m >= 4.0 && m <= 64.0 &&
        n >= 4.0 && n <= 64.0
    );
}

static inline int perfcal_dtrsm_cpu_openblas_in_range(double m, double n)
{
    return perfcal_dtrsm_runu_cpu_openblas_in_range(m, n);
}

/* dgemv trans=N beta=1 on cpu-openblas (measured), for m 128..1500, n 92..1500.
 * Error on unseen shapes: median 5.0%, 95th percentile 16.0%.
 * 90% of timings lie within 0.879 to 1.28 times the result. */
static inline double perfcal_dgemv_n_cpu_openblas(double m, double n)
{
    static const int perfcal_tested[] = {
        3,17,14,16,14,0,17,11,0,17,16,5,4,6,5,11,
        0,0,6,16,0,15,13,8,6,12,8,3,6,3,16,14,
        0,9,15,13,0,0,5,17,6,3,17,11,0,9,15,13,
        0,0,11,6,0,8,5,9,6,17,12,14,0,9,8,13,
        6,0,16,7,6,14,11,10,6,14,13,1,17,14,2,11,
        0,0,10,4,16,14,16,0,14,11,0,10,17,2,11,12,
        14,17,2,0,
    };
    static const double perfcal_limits[] = {
        0.5,537.5,13.5,0.82519,13.5,1336.5,
        342.5,8.5,1426.5,342.5,1.1458,18.5,
        11.5,14.5,14.5,9.5,1287.5,256.5,
        14.5,1.1458,1287.5,314940.0,14.5,251.0,
        27.5,13.5,991.0,2.5,27.5,2.5,
        1.2166,8.5,1287.5,6.5,314940.0,18.5,
        1287.5,256.5,15.5,230.5,27.5,8.5,
        342.5,9.5,1287.5,6.5,314940.0,18.5,
        1287.5,256.5,2.5,3.5,1426.5,1237.0,
        20.5,0.5,27.5,92.5,13.5,8.5,
        1287.5,6.5,124.5,4.5,14.5,202.0,
        1.2166,29.5,27.5,8.5,2.5,2.5,
        14.5,42.0,14.5,0.5,92.5,61.5,
        0.5,2.5,980.5,495.0,10.5,6.5,
        14.392,61.5,0.61068,980.5,8.5,0.5,
        282.0,2.5,92.5,0.5,2.5,9.5,
        61.5,92.5,0.5,202.0,
    };
    static const int perfcal_leaves[] = {
        13,36,0,-56,0,-57,26,-79,-28,39,-44,-10,92,27,65,10,
        19,36,106,-7,0,0,-77,0,-30,7,30,36,0,-77,-53,-21,
        -26,-4,11,-17,44,45,-12,51,0,0,-104,0,-38,7,-97,0,
        8,47,5,5,2,-14,-16,23,-21,15,68,-22,-76,-70,-7,10,
        -11,-20,-35,0,18,31,36,-10,0,0,0,0,13,-13,-22,-95,
        22,-27,-10,-42,0,41,0,20,8,0,-77,0,0,-63,0,-19,
        27,9,2,6,-26,-12,9,69,-74,28,-30,22,-76,-55,-52,0,
        7,0,41,-8,21,6,19,-2,-73,-25,-36,-73,0,61,15,-41,
        2,-2,39,12,-55,-50,-6,0,8,-91,-59,-1,-27,8,0,7,
        -14,52,-53,-6,11,5,1,33,0,0,0,0,-53,-34,-20,15,
        -1,3,7,13,-31,52,66,14,-47,-20,-41,-22,7,3,32,0,
        2,-1,32,8,-53,-45,-7,0,7,-81,-47,1,-22,11,0,4,
        -12,0,-12,-18,20,-21,42,12,0,0,0,0,0,-50,10,-17,
        -12,2,-20,43,43,19,-4,-10,0,-59,0,0,10,-12,0,0,
        0,0,0,-36,13,4,57,-8,0,0,0,-27,-25,2,-27,-48,
        16,-7,-4,15,0,0,0,-49,0,-50,-29,-5,0,-1,0,5,
        14,-29,-23,6,-1,3,8,23,-11,-74,0,0,-7,43,-16,-18,
        -4,5,-3,71,5,-30,14,-3,0,19,0,-50,-41,-33,6,-8,
        3,7,-8,-6,34,52,3,19,-28,11,-13,0,0,18,5,-48,
        0,-1,0,-43,0,0,0,0,-2,-11,-17,18,0,0,0,-57,
        -5,-31,39,47,14,22,-31,30,0,0,0,0,0,-17,-29,6,
        -17,0,11,-6,0,0,-53,0,0,0,0,-48,0,0,0,0,
        -3,-11,0,16,-6,-47,0,29,0,0,-21,-45,40,-12,6,-3,
        0,0,0,-1,0,0,0,-38,13,-26,-9,-8,-13,-16,1,21,
        -23,21,0,-34,2,-7,-24,9,0,0,0,0,0,0,0,-50,
    };
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        2.44462892376474e-10 * m * n
        + 1.6552895185373194e-09 * perfcal_edge(m, 8.0) * n
        + 4.755273585968996e-11 * m * perfcal_excess(n, 256.0)
        + 1.9895072444586514e-08 * n
    );
    const double perfcal_features[] = {1.0 * m,
        1.0 * perfcal_edge(m, 2.0),
        1.0 * perfcal_edge(m, 4.0),
        1.0 * perfcal_edge(m, 12.0),
        1.0 * perfcal_edge(m, 16.0),
        1.0 * perfcal_edge(m, 24.0),
        1.0 * perfcal_edge(m, 32.0),
        1.0 * perfcal_edge(m, 64.0),
        1.0 * n,
        1.0 * perfcal_edge(n, 8.0),
        1.0 * perfcal_edge(n, 12.0),
        1.0 * perfcal_edge(n, 16.0),
        1.0 * perfcal_edge(n, 24.0),
        1.0 * perfcal_edge(n, 32.0),
        1.0 * perfcal_edge(n, 64.0),
        1.0 * m * n,
        0.999999999 * m / n,
        1.0 * perfcal_min(m, n)};
    perfcal_seconds = perfcal_seconds * perfcal_trees(perfcal_features, perfcal_tested, perfcal_limits, perfcal_leaves,
        25, 4, 0.0001 * perfcal_min(perfcal_fade(m, 128.0, 1500.0), perfcal_fade(n, 92.0, 1500.0)));
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dgemv_cpu_openblas(double m, double n)
{
    return perfcal_dgemv_n_cpu_openblas(m, n);
}

/* The polynomial alone. */
static inline double perfcal_dgemv_n_cpu_openblas_poly(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        2.44462892376474e-10 * m * n
        + 1.6552895185373194e-09 * perfcal_edge(m, 8.0) * n
        + 4.755273585968996e-11 * m * perfcal_excess(n, 256.0)
        + 1.9895072444586514e-08 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dgemv_cpu_openblas_poly(double m, double n)
{
    return perfcal_dgemv_n_cpu_openblas_poly(m, n);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dgemv_n_cpu_openblas_in_range(double m, double n)
{
    return (
        m >= 128.0 && m <= 1500.0 &&
        n >= 92.0 && n <= 1500.0
    );
}

static inline int perfcal_dgemv_cpu_openblas_in_range(double m, double n)
{
    return perfcal_dgemv_n_cpu_openblas_in_range(m, n);
}

/* dgemv trans=N beta=0 on cpu-openblas (measured), for m 865..865, n 865..865.
 * 90% of timings lie within 0.5 to 2 times the result. */
static inline double perfcal_dgemv_n_beta0_cpu_openblas(double m, double n)
{
    static const double perfcal_recorded[] = {
        865.0,865.0,0.00023282499999999998,
    };
    const double perfcal_shape[] = {m,
        n};
    double perfcal_seconds = perfcal_lookup(perfcal_shape, 2, perfcal_recorded, 1);
    if (perfcal_seconds > 0) return perfcal_seconds;
    if (perfcal_min(m, n) <= 0) return 5e-08;
    perfcal_seconds = (
        2.6676621933454195e-10 * m * n
        + 1.9194241043055463e-09 * perfcal_edge(m, 8.0) * n
        + 4.8508565309845153e-11 * m * perfcal_excess(n, 256.0)
        + 2.1750154674657324e-08 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* The polynomial alone. */
static inline double perfcal_dgemv_n_beta0_cpu_openblas_poly(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        2.6676621933454195e-10 * m * n
        + 1.9194241043055463e-09 * perfcal_edge(m, 8.0) * n
        + 4.8508565309845153e-11 * m * perfcal_excess(n, 256.0)
        + 2.1750154674657324e-08 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dgemv_n_beta0_cpu_openblas_in_range(double m, double n)
{
    return (
        m >= 865.0 && m <= 865.0 &&
        n >= 865.0 && n <= 865.0
    );
}

/* daxpy on cpu-openblas (measured), for n 1..1499.
 * Error on unseen shapes: median 4.6%, 95th percentile 13.4%.
 * 90% of timings lie within 0.91 to 1.35 times the result. */
static inline double perfcal_daxpy_cpu_openblas(double n)
{
    static const double perfcal_recorded[] = {
        750.0,2.131e-07,
    };
    static const int perfcal_tested[] = {
        0,0,0,8,0,0,0,0,8,0,0,0,0,8,0,0,
        0,0,0,0,0,0,0,8,0,0,0,0,8,4,0,0,
        0,7,8,0,0,0,0,7,0,0,0,8,4,0,0,0,
        0,7,0,6,8,0,0,0,6,7,0,0,0,0,0,8,
        5,0,6,7,2,6,0,8,0,4,0,0,0,0,2,8,
        0,6,8,0,4,0,5,0,3,3,0,0,8,6,4,0,
        7,3,8,0,0,6,7,3,7,0,0,5,7,6,0,6,
        8,0,4,0,5,0,4,5,0,0,8,6,5,0,7,1,
        8,4,6,0,8,0,4,0,0,0,8,5,0,8,6,7,
        8,0,0,4,2,7,0,6,8,4,4,5,4,5,0,8,
        3,7,0,0,4,0,3,8,0,0,5,4,0,0,5,0,
        5,0,6,7,3,7,6,0,3,
    };
    static const double perfcal_limits[] = {
        986.0,159.0,597.5,32.5,64.0,986.0,
        159.0,641.0,35.5,64.0,1087.5,159.0,
        641.0,18.5,270.5,986.0,159.0,597.5,
        270.5,412.0,1087.5,159.0,705.0,57.5,
        270.5,1087.5,159.0,597.5,32.5,1.5,
        986.0,159.0,1325.5,25.5,18.5,986.0,
        270.5,412.0,1325.5,25.5,1087.5,159.0,
        705.0,45.5,5.5,924.0,270.5,412.0,
        1325.5,22.5,1087.5,20.5,35.5,64.0,
        705.0,1325.5,21.5,24.5,159.0,641.0,
        924.0,270.5,412.0,45.5,11.5,1325.5,
        21.5,24.5,1.5,10.5,1325.5,18.5,
        64.0,3.5,210.0,924.0,270.5,412.0,
        2.5,26.5,1087.5,19.5,35.5,705.0,
        1.5,1325.5,11.5,1451.5,2.5,6.5,
        705.0,270.5,60.0,8.5,6.5,1208.5,
        22.5,1.5,45.5,597.5,1325.5,21.5,
        25.5,6.5,18.5,705.0,270.5,4.5,
        6.5,11.5,1087.5,19.5,30.5,64.0,
        3.5,1325.5,11.5,1451.5,1.5,2.5,
        705.0,270.5,60.0,8.5,7.5,1208.5,
        22.5,0.5,42.5,6.5,21.5,1366.5,
        21.5,64.0,3.5,641.0,270.5,412.0,
        42.5,2.5,1492.5,57.5,6.5,12.5,
        18.5,705.0,159.0,6.5,0.5,25.5,
        1484.0,21.5,28.5,6.5,4.5,2.5,
        1.5,12.5,986.0,45.5,6.5,27.5,
        111.0,23.0,3.5,1484.0,6.5,21.5,
        641.0,64.0,2.5,1.5,1366.5,986.0,
        12.5,159.0,4.5,23.0,9.5,9.5,
        6.5,27.5,20.5,159.0,5.5,
    };
    static const int perfcal_leaves[] = {
        7,-33,-139,-4,0,0,0,0,0,98,0,63,0,39,0,-1,
        0,0,0,0,0,0,0,0,0,0,0,0,0,-54,0,-63,
        2,-29,-123,-4,0,0,0,0,0,88,0,41,0,23,0,1,
        0,0,0,0,0,0,0,0,0,0,0,0,0,-47,0,-55,
        -9,0,-36,0,0,0,0,0,39,110,8,59,0,30,0,-4,
        0,0,0,0,0,0,0,0,0,0,0,0,0,-45,0,-53,
        -22,0,0,0,0,0,0,0,15,0,112,48,0,0,0,14,
        0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,-39,
        -16,0,-41,0,0,0,0,0,10,59,32,-30,0,3,0,3,
        0,0,0,0,0,0,0,0,0,0,0,0,0,-33,0,-88,
        -4,-3,13,-55,0,0,0,0,63,46,52,28,54,15,-50,-4,
        0,0,0,0,0,0,0,0,0,0,0,0,-15,-32,23,-44,
        -3,-38,0,6,0,0,0,0,41,13,0,19,0,0,0,0,
        0,0,0,0,0,0,0,0,-5,-13,0,-27,-41,-30,0,-105,
        -10,9,0,0,0,0,0,0,80,47,0,0,14,12,0,0,
        0,0,0,0,0,0,0,0,0,0,0,0,-9,-24,-32,-92,
        -15,5,-39,-28,0,0,0,0,58,26,8,-14,-6,3,3,0,
        0,0,0,0,0,0,0,0,0,0,0,0,-17,-25,-5,-48,
        -10,3,0,0,0,0,0,0,61,61,0,0,15,4,0,0,
        0,0,0,0,0,0,0,0,0,0,0,0,-5,-16,-24,-70,
        11,0,24,-5,-80,0,2,-9,8,0,19,55,0,0,59,5,
        0,0,0,-19,0,0,0,-15,0,0,0,-14,0,0,0,-53,
        -15,0,22,-1,0,0,13,-20,4,0,29,12,0,0,65,52,
        0,0,0,-21,0,0,0,-54,0,0,0,-20,0,0,0,-39,
        -13,25,-11,-12,0,0,0,0,44,45,60,0,9,36,-9,-20,
        0,0,0,0,0,0,0,0,0,0,0,0,-13,-11,-13,-9,
        4,15,3,-3,-10,2,3,-16,0,0,0,15,0,0,0,58,
        -28,-36,-28,24,27,0,-38,-57,0,0,0,-17,0,0,0,-37,
        -8,0,46,0,71,25,-41,12,-38,0,-46,0,14,2,-1,0,
        0,0,0,0,0,-13,0,-19,0,0,0,0,0,1,0,-35,
        -10,3,13,-32,0,0,0,0,33,33,27,76,11,16,9,-16,
        0,0,0,0,0,0,0,0,0,0,0,0,-10,-12,1,-14,
        16,15,37,-11,22,-16,-60,4,0,8,0,41,0,45,0,3,
        0,0,-2,-13,0,0,31,-8,0,0,0,-9,0,0,0,-50,
        6,0,-12,17,0,0,0,0,0,0,15,5,0,0,0,0,
        -23,0,5,8,-19,0,-49,-32,0,0,-54,0,0,0,0,5,
        -16,29,-3,-9,0,0,-12,36,25,36,37,2,0,-45,-33,0,
        0,0,0,0,0,0,0,0,-17,-22,4,-5,22,24,-19,-8,
        11,23,-53,-2,7,-6,-4,5,-20,-12,40,-49,22,9,-1,-12,
        0,-35,0,8,0,2,0,-9,0,0,0,25,0,-56,0,-23,
        2,-9,17,11,0,0,0,-17,11,5,22,-3,0,48,0,34,
        -17,17,38,-27,0,-44,0,-2,-33,34,-10,-17,0,-28,0,0,
        -5,-20,-31,8,-11,-57,-4,5,32,0,-12,22,-15,34,14,13,
        0,0,0,0,0,0,0,0,-8,-3,21,13,-11,-9,-19,0,
        -14,42,18,-3,-32,-58,3,-5,0,10,0,8,0,0,0,25,
        0,0,-2,-9,0,0,0,-4,0,0,0,-8,0,0,0,-41,
        -3,1,14,-6,0,0,0,0,0,37,0,6,0,0,0,0,
        0,38,-5,-2,-8,24,0,-51,0,-44,0,-29,0,15,0,1,
        -21,6,-8,-3,0,0,0,3,9,35,12,8,0,-42,0,-31,
        0,0,0,0,0,0,0,0,-1,-24,4,-6,0,30,0,-11,
        1,-1,-9,17,9,0,8,-16,11,50,3,32,-1,-1,-13,-15,
        -10,2,-9,-38,-14,8,46,-4,-22,36,-34,-23,-59,-46,33,-18,
        -9,33,17,-6,-26,-38,2,-2,0,0,11,5,0,0,-4,-20,
        0,0,0,12,0,10,0,16,0,0,0,-21,0,0,0,-13,
        7,-10,-29,3,0,0,0,0,19,22,-4,77,12,13,-21,-14,
        0,0,0,0,0,0,0,0,0,0,0,0,9,-5,10,-6,
        -1,10,-20,-4,1,-10,20,5,0,0,0,10,0,0,0,-14,
        0,0,0,-19,0,0,0,-30,0,0,0,0,0,0,0,0,
        -9,8,-27,18,-6,49,10,-22,-18,0,23,-8,94,0,-9,12,
        0,0,0,0,0,0,0,0,39,0,-4,-3,-37,0,0,-7,
        5,-17,0,10,-1,13,0,-16,0,0,0,0,0,0,0,21,
        -7,-17,0,-27,0,0,0,0,0,0,0,-9,0,0,0,0,
        4,-48,-6,31,0,0,0,0,20,1,1,1,0,0,0,0,
        -4,1,25,-8,73,0,-21,0,-4,1,-6,-6,13,-10,-6,-1,
        -5,23,-12,-40,0,0,4,-3,0,0,-7,63,0,0,2,7,
        -10,33,25,0,0,0,14,6,0,0,-3,0,0,0,-11,3,
        10,-8,0,3,-25,11,0,-7,12,34,0,8,-3,-10,0,7,
        0,0,0,-6,0,0,0,-28,0,0,0,-8,0,0,0,-12,
        -12,0,29,0,0,0,-5,0,14,0,1,0,0,0,1,0,
        -3,65,3,-33,0,0,43,14,-3,4,-3,0,0,0,-10,-9,
        -11,0,0,40,32,-43,-49,-20,30,0,0,2,22,-8,-70,0,
        0,0,0,0,9,7,-2,10,0,0,0,0,-12,-4,7,1,
        -10,-44,0,-8,22,34,3,-1,32,11,24,0,0,0,-23,20,
        0,21,0,12,0,-36,0,7,0,-3,0,-10,0,0,0,24,
    };
    const double perfcal_shape[] = {n};
    double perfcal_seconds = perfcal_lookup(perfcal_shape, 1, perfcal_recorded, 1);
    if (perfcal_seconds > 0) return perfcal_seconds;
    if (n <= 0) return 4.3366e-09;
    perfcal_seconds = (
        2.1257506335003634e-10 * n
        + 6.656472357542308e-11 * perfcal_pad(n, 128.0)
        + 2.0549544929783234e-10 * perfcal_edge(n, 16.0)
        + 1.690505091326411e-11 * perfcal_edge(n, 256.0)
    );
    const double perfcal_features[] = {1.0 * n,
        1.0 * perfcal_edge(n, 2.0),
        1.0 * perfcal_edge(n, 4.0),
        1.0 * perfcal_edge(n, 8.0),
        1.0 * perfcal_edge(n, 12.0),
        1.0 * perfcal_edge(n, 16.0),
        1.0 * perfcal_edge(n, 24.0),
        1.0 * perfcal_edge(n, 32.0),
        1.0 * perfcal_edge(n, 64.0)};
    perfcal_seconds = perfcal_seconds * perfcal_trees(perfcal_features, perfcal_tested, perfcal_limits, perfcal_leaves,
        37, 5, 0.0001 * perfcal_fade(n, 1.0, 1499.0));
    return perfcal_max(perfcal_seconds, 4.3366e-09);
}

/* The polynomial alone. */
static inline double perfcal_daxpy_cpu_openblas_poly(double n)
{
    if (n <= 0) return 4.3366e-09;
    double perfcal_seconds = (
        2.1257506335003634e-10 * n
        + 6.656472357542308e-11 * perfcal_pad(n, 128.0)
        + 2.0549544929783234e-10 * perfcal_edge(n, 16.0)
        + 1.690505091326411e-11 * perfcal_edge(n, 256.0)
    );
    return perfcal_max(perfcal_seconds, 4.3366e-09);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_daxpy_cpu_openblas_in_range(double n)
{
    return (
        n >= 1.0 && n <= 1499.0
    );
}

/* dgemm transa=N transb=N beta=1 on cpu-blis (measured), for m 92..1372, n 93..1373, k 128..865.
 * Error on unseen shapes: median 5.8%, 95th percentile 14.6%.
 * 90% of timings lie within 0.897 to 1.3 times the result. */
static inline double perfcal_dgemm_nn_cpu_blis(double m, double n, double k)
{
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 4.483903991319878e-07;
    double perfcal_seconds = (
        4.471560056751223e-11 * m * n * k
        + 3.873482557139075e-12 * perfcal_pad(m, 8.0) * n * perfcal_pad(k, 64.0)
        + 4.483903991319878e-07
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* The polynomial alone. */
static inline double perfcal_dgemm_nn_cpu_blis_poly(double m, double n, double k)
{
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 4.483903991319878e-07;
    double perfcal_seconds = (
        4.471560056751223e-11 * m * n * k
        + 3.873482557139075e-12 * perfcal_pad(m, 8.0) * n * perfcal_pad(k, 64.0)
        + 4.483903991319878e-07
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dgemm_nn_cpu_blis_in_range(double m, double n, double k)
{
    return (
        m >= 92.0 && m <= 1372.0 &&
        n >= 93.0 && n <= 1373.0 &&
        k >= 128.0 && k <= 865.0
    );
}

/* dgemm transa=N transb=T beta=1 on cpu-blis (measured), for m 4..1496, n 4..64, k 4..64.
 * Error on unseen shapes: median 2.1%, 95th percentile 17.6%.
 * 90% of timings lie within 0.921 to 1.49 times the result. */
static inline double perfcal_dgemm_nt_cpu_blis(double m, double n, double k)
{
    static const double perfcal_recorded[] = {
        1436.0,64.0,64.0,0.00032136,
    };
    const double perfcal_shape[] = {m,
        n,
        k};
    double perfcal_seconds = perfcal_lookup(perfcal_shape, 3, perfcal_recorded, 1);
    if (perfcal_seconds > 0) return perfcal_seconds;
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 4.3262318762281145e-07;
    perfcal_seconds = (
        3.379594128740012e-11 * m * n * k
        + 6.3648109853470476e-12 * m * perfcal_pad(n, 12.0) * k
        + 1.3913332971349498e-11 * m * n * perfcal_excess(k, 16.0)
        + 5.685976436082553e-09 * perfcal_ragged(m, 8.0) * n
        + 2.5025702462395967e-10 * m * perfcal_pad(n, 2.0)
        + 6.968833282110371e-09 * perfcal_ragged(m, 4.0) * k
        + 4.3262318762281145e-07
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dgemm_cpu_blis(double m, double n, double k)
{
    return perfcal_dgemm_nt_cpu_blis(m, n, k);
}

/* The polynomial alone. */
static inline double perfcal_dgemm_nt_cpu_blis_poly(double m, double n, double k)
{
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 4.3262318762281145e-07;
    double perfcal_seconds = (
        3.379594128740012e-11 * m * n * k
        + 6.3648109853470476e-12 * m * perfcal_pad(n, 12.0) * k
        + 1.3913332971349498e-11 * m * n * perfcal_excess(k, 16.0)
        + 5.685976436082553e-09 * perfcal_ragged(m, 8.0) * n
        + 2.5025702462395967e-10 * m * perfcal_pad(n, 2.0)
        + 6.968833282110371e-09 * perfcal_ragged(m, 4.0) * k
        + 4.3262318762281145e-07
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dgemm_cpu_blis_poly(double m, double n, double k)
{
    return perfcal_dgemm_nt_cpu_blis_poly(m, n, k);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dgemm_nt_cpu_blis_in_range(double m, double n, double k)
{
    return (
        m >= 4.0 && m <= 1496.0 &&
        n >= 4.0 && n <= 64.0 &&
        k >= 4.0 && k <= 64.0
    );
}

static inline int perfcal_dgemm_cpu_blis_in_range(double m, double n, double k)
{
    return perfcal_dgemm_nt_cpu_blis_in_range(m, n, k);
}

/* idamax on cpu-blis (measured), for n 1..1500.
 * Error on unseen shapes: median 2.5%, 95th percentile 7.6%.
 * 90% of timings lie within 0.947 to 1.22 times the result. */
static inline double perfcal_idamax_cpu_blis(double n)
{
    static const int perfcal_tested[] = {
        0,0,7,5,8,0,0,7,0,8,0,0,7,3,3,0,
        0,6,0,5,0,5,0,3,0,0,8,5,0,7,0,0,
        6,0,5,0,7,6,5,3,0,0,7,3,4,5,0,0,
        8,6,5,5,8,0,7,0,0,7,3,6,5,0,0,3,
        0,0,6,7,7,0,5,4,5,8,0,0,7,3,6,8,
        0,8,5,0,3,6,6,0,4,8,6,6,0,4,7,5,
        8,0,6,7,0,0,6,0,1,0,4,8,8,5,6,6,
        0,4,7,0,5,0,7,0,0,7,2,0,6,
    };
    static const double perfcal_limits[] = {
        22.5,241.0,21.5,0.5,25.5,22.5,
        241.0,21.5,773.5,25.5,22.5,241.0,
        21.5,4.5,0.5,22.5,241.0,10.5,
        812.0,8.5,22.5,0.5,1363.5,1.5,
        773.5,22.5,16.5,8.5,1107.0,10.5,
        22.5,241.0,10.5,267.5,0.5,22.5,
        19.5,22.5,0.5,0.5,22.5,241.0,
        21.5,4.5,9.5,0.5,1363.5,727.5,
        7.5,3.5,8.5,7.5,16.5,866.0,
        1.5,22.5,241.0,21.5,4.5,17.5,
        0.5,1363.5,727.5,1.5,492.0,22.5,
        20.5,6.5,8.5,1217.0,8.5,0.5,
        0.5,42.5,1107.0,22.5,20.5,5.5,
        6.5,46.5,22.5,16.5,8.5,1107.0,
        4.5,22.5,20.5,267.5,5.5,35.5,
        22.5,20.5,1166.0,3.5,25.5,0.5,
        40.5,85.5,8.5,28.5,22.5,241.0,
        10.5,267.5,0.5,866.0,1.5,40.5,
        26.5,1.5,22.5,21.5,812.0,3.5,
        25.5,1363.5,0.5,727.5,4.5,492.0,
        22.5,19.5,2.5,241.0,16.5,
    };
    static const int perfcal_leaves[] = {
        0,0,57,0,0,0,-34,0,0,0,0,0,0,0,0,0,
        -13,0,-25,-36,0,0,-33,15,41,11,-6,0,0,0,-14,3,
        50,0,0,0,-33,0,0,0,0,0,0,0,0,0,0,0,
        -21,-29,0,0,-30,14,0,0,13,9,-8,-4,-30,19,5,-9,
        0,27,0,57,0,0,0,-32,0,0,0,0,0,0,0,0,
        -20,-9,0,-53,-20,10,0,-2,15,-5,0,4,-26,11,0,-6,
        66,22,0,0,-1,23,0,0,0,0,0,0,0,0,0,0,
        -7,0,0,0,-40,-3,0,0,-9,10,-4,-6,12,13,-12,-1,
        0,0,0,0,0,0,0,0,18,0,29,0,0,0,0,0,
        13,35,0,0,0,-24,0,0,-27,-9,5,-12,0,38,0,9,
        60,0,0,0,19,19,0,0,0,-3,0,0,0,0,0,0,
        1,43,-10,2,-29,-7,11,22,-11,-13,0,-6,1,8,25,-3,
        0,52,0,0,0,4,0,0,0,0,0,0,0,0,0,0,
        -4,-3,0,0,-3,-21,0,0,0,47,9,-6,12,8,33,0,
        0,0,0,36,0,0,0,0,0,0,0,-18,0,0,0,0,
        14,0,-37,-5,0,0,0,27,0,0,-20,2,0,0,0,-6,
        14,13,40,0,0,0,0,-30,0,0,0,0,0,0,0,0,
        -8,2,-59,-5,2,0,10,-28,2,-12,2,11,3,9,-5,-7,
        17,-10,-11,21,0,13,-4,50,0,0,0,0,0,0,0,-24,
        32,28,-14,0,-30,-10,11,-10,0,0,0,0,0,-11,31,8,
        -3,31,23,-12,15,-10,1,-4,0,-15,0,-15,0,-28,0,-11,
        0,0,0,0,0,0,0,0,0,-1,0,1,0,10,0,-2,
        15,10,36,0,0,0,0,-29,0,0,0,0,0,0,0,0,
        -10,10,-53,-18,13,-31,8,-25,-2,5,7,1,6,0,-7,0,
        1,6,0,0,0,29,0,0,0,0,0,0,0,-23,0,0,
        -11,-22,-1,24,0,-8,0,-7,0,0,0,0,0,33,0,7,
        24,0,0,0,40,0,11,0,0,0,0,0,0,0,-28,0,
        3,-10,0,0,-26,-4,-1,3,-43,0,0,0,10,17,-6,13,
        10,-18,-22,0,-8,5,-29,0,26,17,1,-22,-7,-9,5,6,
        0,0,0,0,38,7,0,26,0,0,0,0,-3,15,9,-16,
        19,0,3,0,13,0,68,0,0,0,0,0,0,0,-27,0,
        1,8,-1,-13,-12,0,-5,28,-10,4,5,5,34,7,-20,-1,
        18,35,0,0,10,10,0,0,5,-26,0,0,0,0,0,0,
        11,-12,-18,11,-6,-18,13,17,-7,-8,-9,13,11,-1,-1,-1,
        3,-15,6,52,-1,4,2,-11,0,0,-36,-14,0,0,-10,3,
        0,0,0,0,0,0,0,0,0,0,-4,-1,0,0,10,25,
        -8,12,5,-1,17,-4,-7,-3,0,0,-22,-10,0,0,11,8,
        0,0,0,0,0,0,0,0,0,0,10,6,0,0,11,0,
        25,0,-5,0,4,0,28,0,-19,0,0,0,-13,0,-1,0,
        25,2,-12,0,-7,23,-1,-10,30,0,37,3,12,-17,-3,-1,
        12,38,0,0,1,-2,0,0,0,0,0,0,0,0,0,0,
        10,-10,0,0,-16,-8,0,0,47,7,-8,5,14,-3,3,1,
        1,-18,-1,23,0,0,-29,-10,3,6,26,-15,0,0,-12,15,
        -4,8,0,0,0,0,24,26,8,-7,-1,8,0,0,-24,-9,
        -8,14,5,8,5,-2,-5,-8,0,0,-15,-27,0,0,-7,-2,
        0,0,0,0,0,0,0,0,0,0,11,29,0,0,8,-19,
        5,-4,-17,9,0,22,0,17,7,45,-5,8,0,-18,0,-3,
        0,0,0,0,0,0,0,-18,0,0,0,0,0,-9,0,10,
        17,-3,0,0,35,12,0,0,0,-14,0,0,0,0,0,0,
        -14,3,1,-8,-4,-7,4,13,-2,-19,1,12,10,-4,-11,-5,
    };
    if (n <= 0) return 7.560508128065472e-08;
    double perfcal_seconds = (
        3.6082278948024627e-11 * perfcal_pad(n, 256.0)
        + 3.448436729487564e-10 * perfcal_excess(n, 64.0)
        + 7.560508128065472e-08
    );
    const double perfcal_features[] = {1.0 * n,
        1.0 * perfcal_edge(n, 2.0),
        1.0 * perfcal_edge(n, 4.0),
        1.0 * perfcal_edge(n, 8.0),
        1.0 * perfcal_edge(n, 12.0),
        1.0 * perfcal_edge(n, 16.0),
        1.0 * perfcal_edge(n, 24.0),
        1.0 * perfcal_edge(n, 32.0),
        1.0 * perfcal_edge(n, 64.0)};
    perfcal_seconds = perfcal_seconds * perfcal_trees(perfcal_features, perfcal_tested, perfcal_limits, perfcal_leaves,
        25, 5, 0.0001 * perfcal_fade(n, 1.0, 1500.0));
    return perfcal_max(perfcal_seconds, 3.92495e-08);
}

/* The polynomial alone. */
static inline double perfcal_idamax_cpu_blis_poly(double n)
{
    if (n <= 0) return 7.560508128065472e-08;
    double perfcal_seconds = (
        3.6082278948024627e-11 * perfcal_pad(n, 256.0)
        + 3.448436729487564e-10 * perfcal_excess(n, 64.0)
        + 7.560508128065472e-08
    );
    return perfcal_max(perfcal_seconds, 3.92495e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_idamax_cpu_blis_in_range(double n)
{
    return (
        n >= 1.0 && n <= 1500.0
    );
}

/* dtrsm side=L uplo=U transa=T diag=U on cpu-blis (measured), for m 92..128, n 1..1373.
 * Error on unseen shapes: median 2.6%, 95th percentile 13.7%.
 * 90% of timings lie within 0.917 to 1.27 times the result. */
static inline double perfcal_dtrsm_lutu_cpu_blis(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        2.7301128724594863e-11 * m * m * perfcal_pad(n, 8.0)
        + 2.534291316609385e-10 * m * m
        + 2.8665827387192506e-08 * perfcal_ragged(m, 6.0) * n
        + 3.783276322795319e-08 * perfcal_pad(n, 128.0)
        + 1.303219803491903e-06 * perfcal_ragged(n, 4.0)
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* The polynomial alone. */
static inline double perfcal_dtrsm_lutu_cpu_blis_poly(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        2.7301128724594863e-11 * m * m * perfcal_pad(n, 8.0)
        + 2.534291316609385e-10 * m * m
        + 2.8665827387192506e-08 * perfcal_ragged(m, 6.0) * n
        + 3.783276322795319e-08 * perfcal_pad(n, 128.0)
        + 1.303219803491903e-06 * perfcal_ragged(n, 4.0)
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dtrsm_lutu_cpu_blis_in_range(double m, double n)
{
    return (
        m >= 92.0 && m <= 128.0 &&
        n >= 1.0 && n <= 1373.0
    );
}

/* dtrsm side=R uplo=U transa=N diag=U on cpu-blis (measured), for m 4..64, n 4..64.
 * Error on unseen shapes: median 3.2%, 95th percentile 11.7%.
 * 90% of timings lie within 0.925 to 1.56 times the result. */
static inline double perfcal_dtrsm_runu_cpu_blis(double m, double n)
{
    static const int perfcal_tested[] = {
        6,8,2,3,14,16,12,1,6,17,14,12,0,17,2,8,
        6,11,17,14,7,8,3,11,15,17,14,2,15,0,11,8,
        6,9,8,6,14,5,8,17,6,11,15,15,14,5,8,6,
        14,6,7,8,16,14,5,8,4,16,1,7,16,16,7,2,
        11,15,5,3,14,6,8,6,11,7,15,2,16,16,11,5,
        16,16,1,5,14,6,15,13,4,11,7,6,14,6,10,16,
        16,16,17,7,
    };
    static const double perfcal_limits[] = {
        10.5,19.5,0.5,3.5,7.5,1.0185,
        6.5,0.5,10.5,21.0,18.5,0.5,
        8.5,16.5,0.5,47.0,15.5,8.5,
        26.5,21.5,8.5,19.5,0.5,7.5,
        97.0,16.5,20.5,0.5,97.0,21.5,
        0.5,47.0,15.5,0.5,27.5,8.5,
        7.5,13.5,47.0,27.5,14.5,8.5,
        193.5,61.5,7.5,13.5,47.0,15.5,
        27.5,8.5,21.5,19.5,5.2431,7.5,
        12.5,47.0,0.5,0.75595,0.5,22.5,
        5.2431,1.458,0.5,2.5,8.5,61.5,
        14.5,5.5,27.5,8.5,19.5,6.5,
        8.5,30.5,61.5,1.5,5.2431,3.7644,
        6.5,14.5,5.2431,1.6327,0.5,6.5,
        27.5,8.5,1212.0,6.5,0.5,8.5,
        27.5,15.5,27.5,4.5,3.5,0.71584,
        5.2431,3.7644,50.5,28.5,
    };
    static const int perfcal_leaves[] = {
        39,30,-27,23,-19,-6,24,-11,-18,-54,-37,-42,-21,-12,3,14,
        6,1,40,34,36,22,-1,-27,-32,1,-4,36,-31,-8,-6,-33,
        0,17,0,-7,8,21,0,-5,10,-39,0,-5,-11,34,0,-16,
        27,-29,9,0,0,0,0,0,-17,0,-25,29,7,-36,15,5,
        -2,0,16,-3,13,4,25,-9,-27,15,-17,-54,-10,0,42,7,
        37,29,18,-4,-21,7,-8,15,-7,-10,-27,-7,-37,-2,4,9,
        27,2,0,0,0,0,0,0,-21,-20,5,9,2,11,-25,4,
        16,0,9,0,0,0,0,0,7,0,-19,1,-9,-44,14,-6,
        6,-10,-9,18,19,-14,-4,-8,0,-12,0,-23,0,-10,0,28,
        7,20,-15,-3,-7,22,25,23,-2,29,-24,-13,-21,-28,0,0,
        13,-2,0,-3,-15,48,0,7,0,0,0,-14,0,-14,0,23,
        5,24,-2,-7,5,0,35,0,9,-9,-10,-17,-22,0,0,0,
        11,-5,11,-2,-15,3,0,18,0,21,0,-15,0,-45,0,0,
        8,-7,5,30,2,-14,-19,7,0,0,0,0,39,0,0,0,
        0,9,0,0,-21,-21,0,0,-10,-16,9,3,8,-6,-10,23,
        -9,0,0,9,29,0,-10,-36,0,0,0,0,0,0,0,41,
        18,-7,0,0,-8,1,0,8,-12,-11,0,0,11,24,0,-25,
        0,33,1,-9,0,-12,0,5,0,0,4,0,0,0,0,-29,
        16,-7,-10,0,0,0,0,27,-11,-10,10,10,0,0,0,-13,
        -4,7,5,-22,0,0,-31,0,0,0,0,0,0,0,37,0,
        -1,-5,-6,11,16,-3,-18,-25,0,0,0,0,0,0,0,36,
        3,8,-25,-4,17,-8,-10,11,0,-12,0,20,-17,0,0,-21,
        -17,0,-16,0,3,0,0,0,2,-10,14,0,4,10,-11,0,
        -25,10,21,7,-2,2,-5,-2,0,0,0,5,0,0,-25,-12,
        1,-5,-15,13,-29,0,0,0,0,0,0,0,34,0,0,0,
    };
    if (perfcal_min(m, n) <= 0) return 3.1190973575064537e-06;
    double perfcal_seconds = (
        1.13364822365851e-11 * m * n * n
        + 1.3307033718769052e-09 * m * n
        + 1.1676701207015564e-09 * n * perfcal_excess(n, 16.0)
        + 4.575141041934994e-07 * perfcal_ragged(m, 8.0)
        + 4.0991170647287546e-07 * perfcal_ragged(n, 12.0)
        + 3.1190973575064537e-06
    );
    const double perfcal_features[] = {1.0 * m,
        1.0 * perfcal_edge(m, 2.0),
        1.0 * perfcal_edge(m, 4.0),
        1.0 * perfcal_edge(m, 8.0),
        1.0 * perfcal_edge(m, 12.0),
        1.0 * perfcal_edge(m, 16.0),
        1.0 * perfcal_edge(m, 24.0),
        1.0 * perfcal_edge(m, 32.0),
        1.0 * n,
        1.0 * perfcal_edge(n, 2.0),
        1.0 * perfcal_edge(n, 8.0),
        1.0 * perfcal_edge(n, 12.0),
        1.0 * perfcal_edge(n, 16.0),
        1.0 * perfcal_edge(n, 24.0),
        1.0 * perfcal_edge(n, 32.0),
        1.0 * m * n,
        0.999999999 * m / n,
        1.0 * perfcal_min(m, n)};
    perfcal_seconds = perfcal_seconds * perfcal_trees(perfcal_features, perfcal_tested, perfcal_limits, perfcal_leaves,
        25, 4, 0.0001 * perfcal_min(perfcal_fade(m, 4.0, 64.0), perfcal_fade(n, 4.0, 64.0)));
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dtrsm_cpu_blis(double m, double n)
{
    return perfcal_dtrsm_runu_cpu_blis(m, n);
}

/* The polynomial alone. */
static inline double perfcal_dtrsm_runu_cpu_blis_poly(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 3.1190973575064537e-06;
    double perfcal_seconds = (
        1.13364822365851e-11 * m * n * n
        + 1.3307033718769052e-09 * m * n
        + 1.1676701207015564e-09 * n * perfcal_excess(n, 16.0)
        + 4.575141041934994e-07 * perfcal_ragged(m, 8.0)
        + 4.0991170647287546e-07 * perfcal_ragged(n, 12.0)
        + 3.1190973575064537e-06
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dtrsm_cpu_blis_poly(double m, double n)
{
    return perfcal_dtrsm_runu_cpu_blis_poly(m, n);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dtrsm_runu_cpu_blis_in_range(double m, double n)
{
    return (
        m >= 4.0 && m <= 64.0 &&
        n >= 4.0 && n <= 64.0
    );
}

static inline int perfcal_dtrsm_cpu_blis_in_range(double m, double n)
{
    return perfcal_dtrsm_runu_cpu_blis_in_range(m, n);
}

/* dgemv trans=N beta=1 on cpu-blis (measured), for m 128..1500, n 92..1500.
 * Error on unseen shapes: median 4.8%, 95th percentile 14.5%.
 * 90% of timings lie within 0.87 to 1.32 times the result. */
static inline double perfcal_dgemv_n_cpu_blis(double m, double n)
{
    static const double perfcal_recorded[] = {
        865.0,865.0,0.00023613,1500.0,1500.0,0.00061769,
    };
    const double perfcal_shape[] = {m,
        n};
    double perfcal_seconds = perfcal_lookup(perfcal_shape, 2, perfcal_recorded, 2);
    if (perfcal_seconds > 0) return perfcal_seconds;
    if (perfcal_min(m, n) <= 0) return 5e-08;
    perfcal_seconds = (
        2.3011345304377307e-10 * m * n
        + 5.292585597245589e-11 * m * perfcal_excess(n, 256.0)
        + 2.2227996483705395e-08 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dgemv_cpu_blis(double m, double n)
{
    return perfcal_dgemv_n_cpu_blis(m, n);
}

/* The polynomial alone. */
static inline double perfcal_dgemv_n_cpu_blis_poly(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        2.3011345304377307e-10 * m * n
        + 5.292585597245589e-11 * m * perfcal_excess(n, 256.0)
        + 2.2227996483705395e-08 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dgemv_cpu_blis_poly(double m, double n)
{
    return perfcal_dgemv_n_cpu_blis_poly(m, n);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dgemv_n_cpu_blis_in_range(double m, double n)
{
    return (
        m >= 128.0 && m <= 1500.0 &&
        n >= 92.0 && n <= 1500.0
    );
}

static inline int perfcal_dgemv_cpu_blis_in_range(double m, double n)
{
    return perfcal_dgemv_n_cpu_blis_in_range(m, n);
}

/* dgemv trans=N beta=0 on cpu-blis (measured), for m 865..865, n 865..865.
 * 90% of timings lie within 0.5 to 2 times the result. */
static inline double perfcal_dgemv_n_beta0_cpu_blis(double m, double n)
{
    static const double perfcal_recorded[] = {
        865.0,865.0,0.000214615,
    };
    const double perfcal_shape[] = {m,
        n};
    double perfcal_seconds = perfcal_lookup(perfcal_shape, 2, perfcal_recorded, 1);
    if (perfcal_seconds > 0) return perfcal_seconds;
    if (perfcal_min(m, n) <= 0) return 5e-08;
    perfcal_seconds = (
        2.374616621277448e-10 * m * n
        + 5.2335134988808466e-11 * m * perfcal_excess(n, 256.0)
        + 2.3045956949766886e-08 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* The polynomial alone. */
static inline double perfcal_dgemv_n_beta0_cpu_blis_poly(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        2.374616621277448e-10 * m * n
        + 5.2335134988808466e-11 * m * perfcal_excess(n, 256.0)
        + 2.3045956949766886e-08 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dgemv_n_beta0_cpu_blis_in_range(double m, double n)
{
    return (
        m >= 865.0 && m <= 865.0 &&
        n >= 865.0 && n <= 865.0
    );
}

/* daxpy on cpu-blis (measured), for n 1..1498.
 * Error on unseen shapes: median 4.0%, 95th percentile 13.9%.
 * 90% of timings lie within 0.909 to 1.5 times the result. */
static inline double perfcal_daxpy_cpu_blis(double n)
{
    static const double perfcal_recorded[] = {
        750.0,2.4305e-07,
    };
    static const int perfcal_tested[] = {
        0,0,0,6,5,0,0,0,7,0,0,0,0,3,6,0,
        0,0,7,5,0,0,0,7,3,0,0,0,7,5,0,0,
        0,7,6,0,7,6,0,0,0,0,0,6,6,0,0,5,
        6,7,0,7,6,5,7,0,0,5,6,7,0,7,6,5,
        2,0,0,5,2,6,0,0,7,5,3,0,7,6,5,2,
        0,0,7,5,4,0,7,6,5,7,3,4,6,0,5,3,
        4,6,0,0,3,0,4,7,3,3,2,0,0,7,3,2,
        0,5,6,0,7,3,4,1,3,2,0,6,3,3,5,4,
        0,7,3,2,0,5,6,3,7,0,0,1,3,2,3,0,
        7,6,6,0,3,0,0,7,0,6,6,3,2,0,7,3,
        6,6,0,5,7,3,5,4,0,7,0,7,4,6,3,3,
        2,0,7,4,6,6,5,0,0,
    };
    static const double perfcal_limits[] = {
        882.0,190.5,1241.5,26.5,14.5,937.0,
        190.5,1241.5,12.5,62.5,882.0,190.5,
        1241.5,3.5,26.5,882.0,130.0,1241.5,
        15.5,18.5,1106.5,130.0,838.5,3.5,
        3.5,1106.5,190.5,838.5,3.5,10.5,
        1241.5,838.5,348.5,62.5,26.5,1241.5,
        62.5,29.5,838.5,280.5,1106.5,130.0,
        20.0,30.5,29.5,882.0,348.5,8.5,
        26.5,48.5,1241.5,62.5,26.5,4.5,
        3.5,882.0,348.5,8.5,16.5,41.5,
        1241.5,62.5,26.5,4.5,5.5,882.0,
        348.5,8.5,6.5,26.5,882.0,130.0,
        20.0,14.5,3.5,1241.5,62.5,26.5,
        10.5,5.5,838.5,348.5,12.5,16.5,
        5.5,1241.5,62.5,26.5,4.5,57.5,
        0.5,2.5,3.5,838.5,10.5,0.5,
        2.5,3.5,882.0,1014.5,0.5,1241.5,
        10.5,62.5,1.5,0.5,0.5,280.5,
        838.5,30.5,0.5,0.5,280.5,13.5,
        26.5,1241.5,55.5,5.5,10.5,2.5,
        0.5,0.5,1241.5,9.5,7.5,0.5,
        10.5,9.5,1014.5,20.0,0.5,0.5,
        280.5,13.5,26.5,3.5,57.5,1485.5,
        650.5,2.5,0.5,0.5,9.5,937.0,
        3.5,2.5,3.5,1106.5,4.5,773.5,
        62.5,20.0,1485.5,14.5,12.5,0.5,
        0.5,280.5,55.5,4.5,2.5,3.5,
        937.0,8.5,9.5,0.5,10.5,9.5,
        1014.5,20.0,62.5,34.5,12.5,13.5,
        10.5,0.5,0.5,62.5,34.5,12.5,
        2.5,3.5,16.5,773.5,650.5,
    };
    static const int perfcal_leaves[] = {
        -6,-45,-87,56,0,0,0,0,30,60,42,59,0,0,0,0,
        0,0,0,0,0,0,0,0,-16,-18,-26,-28,-82,-77,23,-50,
        32,-25,-79,-6,0,0,0,0,0,34,0,33,0,0,0,0,
        0,0,0,0,0,0,0,0,0,6,0,-23,0,-44,0,-68,
        13,-2,-31,-23,0,0,0,0,33,50,30,35,0,0,0,0,
        0,0,0,0,0,0,0,0,6,-47,-23,-8,-54,76,-66,-43,
        27,-46,-61,-3,0,0,0,0,25,13,24,41,0,0,0,0,
        0,0,0,0,0,0,0,0,1,-11,-19,-12,-38,-16,-48,-71,
        48,-43,-25,-26,0,0,0,0,42,10,35,21,0,-30,-15,-2,
        0,0,0,0,0,0,0,0,0,0,0,0,6,24,-20,-49,
        43,-41,-26,-10,0,0,0,0,27,12,12,36,0,-27,-7,-3,
        0,0,0,0,0,0,0,0,0,0,0,0,-5,35,-37,-33,
        -9,-14,0,58,26,17,0,91,0,0,0,0,-7,-15,0,12,
        0,0,0,0,0,0,0,0,0,0,0,0,-42,23,0,-74,
        -11,20,0,-8,2,10,0,5,0,0,0,0,0,99,0,11,
        0,0,0,-33,0,0,0,72,0,0,0,0,0,0,0,-70,
        19,0,0,0,-39,2,0,-34,0,0,0,0,9,-5,0,65,
        0,0,0,0,0,0,0,0,0,0,0,0,-24,82,0,-34,
        12,8,-45,13,-15,-18,42,8,-9,12,41,-18,24,49,-4,43,
        0,0,0,0,0,0,0,0,-1,-37,-4,24,-23,-9,-19,-13,
        37,4,-6,2,0,-52,0,3,0,0,0,0,0,0,0,57,
        -4,-15,20,-36,0,95,0,8,0,0,0,0,0,0,0,-63,
        16,47,-44,10,-10,-51,8,-13,-11,-31,27,3,30,6,3,42,
        0,0,0,0,0,0,0,0,-7,18,3,-16,-5,-53,-24,-8,
        9,0,-1,6,-43,0,0,5,0,0,0,0,0,0,0,51,
        -11,0,-18,-36,90,0,-13,63,0,0,0,0,0,0,0,-57,
        6,-30,9,9,-16,23,8,45,-1,10,-30,15,19,2,55,46,
        0,0,0,0,0,0,0,0,-9,42,-3,-24,-12,-13,-19,-11,
        34,12,0,-12,-20,-41,-40,-8,-1,3,58,-7,10,-4,45,25,
        0,0,0,0,0,0,0,0,13,-20,-47,0,-6,-16,9,-15,
        0,-6,3,11,-21,-1,0,6,0,0,0,0,0,24,0,46,
        -31,-14,6,-34,77,0,-18,58,0,0,0,0,0,-41,0,-31,
        16,33,-31,-29,-25,-11,-11,1,2,26,7,7,1,8,18,23,
        0,0,0,0,0,0,0,0,22,-29,11,8,-20,-5,12,-13,
        3,72,1,-25,-31,0,-1,5,0,0,0,0,0,0,0,38,
        4,-37,-17,-31,56,45,3,17,0,0,0,0,0,0,0,-47,
        -1,0,23,0,0,0,0,0,0,0,0,0,20,76,11,0,
        -15,15,-47,-17,1,-25,-9,8,64,0,2,51,-2,10,-7,-7,
        -1,0,0,21,0,0,0,0,0,0,0,0,47,0,10,0,
        -8,0,-37,-28,-7,0,68,-23,16,0,2,45,4,0,-19,-5,
        13,0,0,0,71,0,0,0,20,0,0,0,0,0,0,0,
        2,4,0,0,-20,-8,0,34,10,-17,0,0,-42,12,0,-43,
        -18,0,0,0,37,0,19,9,44,0,0,0,0,43,0,0,
        17,-44,0,0,-20,-30,-38,0,-3,-13,0,0,1,15,-2,-7,
        -17,0,0,0,32,0,0,0,43,0,0,0,0,42,0,0,
        -21,0,18,0,-9,0,-48,0,0,-22,-16,29,-5,3,7,5,
        1,24,-16,-12,-2,7,3,-8,38,0,20,8,-15,0,-15,26,
        -3,-9,-38,40,-19,1,-4,8,-25,0,55,43,-25,0,2,-32,
        4,0,12,0,16,0,0,0,0,0,65,0,0,0,0,0,
        -35,-2,-9,-42,0,0,0,0,14,2,-2,-2,-26,7,6,-26,
        1,11,15,0,0,0,0,0,0,0,0,0,41,39,0,0,
        17,-12,-19,-13,-20,-6,13,20,-1,14,-6,9,-9,0,25,-20,
        -16,0,0,0,26,0,0,0,40,0,0,0,0,38,0,0,
        -19,0,17,0,-7,0,-42,0,0,-18,-15,27,-4,3,6,6,
        1,26,-4,-9,0,0,21,34,58,0,8,29,0,0,0,0,
        -2,-4,-4,5,0,0,-43,-17,-39,30,5,-12,0,0,0,0,
        2,8,13,0,0,0,0,0,0,57,0,0,0,0,0,0,
        0,-13,-31,0,0,0,0,0,7,1,14,0,-5,4,28,-23,
        -11,-53,2,-24,0,-5,0,-12,0,0,0,0,0,0,0,0,
        47,-5,-22,30,0,6,0,51,9,-6,-1,8,0,5,0,-12,
        15,-7,0,4,0,0,0,0,-40,0,0,-37,0,0,0,0,
        4,4,0,-18,0,0,0,36,4,-34,0,5,0,0,0,-36,
        -14,0,0,0,21,0,0,0,37,0,0,0,0,0,34,0,
        15,6,0,-39,-34,-6,0,0,-5,-7,64,-15,1,-1,16,3,
        1,-38,-4,6,3,-12,-7,-36,0,0,0,0,0,0,0,0,
        42,-26,-13,27,5,16,44,29,1,-4,21,3,-4,2,-12,-6,
        3,6,11,0,0,0,0,0,0,0,0,0,36,33,0,0,
        13,-10,-16,-10,-17,-4,13,19,-1,12,-4,9,-8,-1,24,-16,
        10,5,-8,-8,-6,0,-22,0,-50,0,-55,0,0,0,0,0,
        -3,19,0,-35,11,0,2,2,7,26,7,-8,-49,0,-1,3,
        -24,0,0,0,19,0,1,0,34,0,0,0,0,0,31,0,
        3,0,-36,0,-5,0,-29,0,1,-18,-55,0,-2,3,6,-8,
        -9,-12,0,-25,9,33,0,1,0,0,0,0,0,0,0,0,
        29,-11,0,20,-13,-34,0,34,3,-14,0,-2,-2,34,0,-3,
    };
    const double perfcal_shape[] = {n};
    double perfcal_seconds = perfcal_lookup(perfcal_shape, 1, perfcal_recorded, 1);
    if (perfcal_seconds > 0) return perfcal_seconds;
    if (n <= 0) return 2.593092671446486e-08;
    perfcal_seconds = (
        2.2552852249192416e-10 * n
        + 6.480263086259356e-11 * perfcal_pad(n, 128.0)
        + 2.593092671446486e-08
    );
    const double perfcal_features[] = {1.0 * n,
        1.0 * perfcal_edge(n, 4.0),
        1.0 * perfcal_edge(n, 8.0),
        1.0 * perfcal_edge(n, 12.0),
        1.0 * perfcal_edge(n, 16.0),
        1.0 * perfcal_edge(n, 24.0),
        1.0 * perfcal_edge(n, 32.0),
        1.0 * perfcal_edge(n, 64.0)};
    perfcal_seconds = perfcal_seconds * perfcal_trees(perfcal_features, perfcal_tested, perfcal_limits, perfcal_leaves,
        37, 5, 0.0001 * perfcal_fade(n, 1.0, 1498.0));
    return perfcal_max(perfcal_seconds, 1.732875e-08);
}

/* The polynomial alone. */
static inline double perfcal_daxpy_cpu_blis_poly(double n)
{
    if (n <= 0) return 2.593092671446486e-08;
    double perfcal_seconds = (
        2.2552852249192416e-10 * n
        + 6.480263086259356e-11 * perfcal_pad(n, 128.0)
        + 2.593092671446486e-08
    );
    return perfcal_max(perfcal_seconds, 1.732875e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_daxpy_cpu_blis_in_range(double n)
{
    return (
        n >= 1.0 && n <= 1498.0
    );
}

/* dgemm transa=N transb=N beta=1 on cpu (measured), for m 92..1372, n 93..1373, k 128..865.
 * Error on unseen shapes: median 1.9%, 95th percentile 5.5%.
 * 90% of timings lie within 0.94 to 1.11 times the result. */
static inline double perfcal_dgemm_nn_cpu(double m, double n, double k)
{
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 5e-08;
    double perfcal_seconds = (
        4.4646793470042397e-11 * m * n * k
        + 4.225312687356861e-10 * perfcal_ragged(m, 8.0) * n * k
        + 8.528784616837683e-11 * m * perfcal_edge(n, 4.0) * k
        + 1.4025097381923016e-10 * m * k
        + 2.128187238243128e-10 * perfcal_excess(m, 64.0) * k
        + 7.586713859911466e-09 * perfcal_pad(n, 12.0)
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* The polynomial alone. */
static inline double perfcal_dgemm_nn_cpu_poly(double m, double n, double k)
{
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 5e-08;
    double perfcal_seconds = (
        4.4646793470042397e-11 * m * n * k
        + 4.225312687356861e-10 * perfcal_ragged(m, 8.0) * n * k
        + 8.528784616837683e-11 * m * perfcal_edge(n, 4.0) * k
        + 1.4025097381923016e-10 * m * k
        + 2.128187238243128e-10 * perfcal_excess(m, 64.0) * k
        + 7.586713859911466e-09 * perfcal_pad(n, 12.0)
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dgemm_nn_cpu_in_range(double m, double n, double k)
{
    return (
        m >= 92.0 && m <= 1372.0 &&
        n >= 93.0 && n <= 1373.0 &&
        k >= 128.0 && k <= 865.0
    );
}

/* dgemm transa=N transb=T beta=1 on cpu (measured), for m 4..1496, n 4..64, k 4..64.
 * Error on unseen shapes: median 2.2%, 95th percentile 10.6%.
 * 90% of timings lie within 0.937 to 1.58 times the result. */
static inline double perfcal_dgemm_nt_cpu(double m, double n, double k)
{
    static const int perfcal_tested[] = {
        9,31,28,26,12,0,28,18,31,22,9,22,26,27,22,9,
        31,24,8,20,30,16,31,22,5,28,22,23,21,7,22,28,
        24,27,8,29,16,13,26,26,28,31,19,25,20,22,27,8,
        31,31,29,19,14,17,30,31,29,16,13,0,31,29,21,31,
        27,0,0,20,29,4,22,29,11,31,8,22,31,26,20,10,
        29,13,6,18,23,28,2,27,31,12,6,9,31,16,1,29,
        31,25,20,13,14,0,0,6,10,8,14,27,8,16,25,31,
        11,12,25,31,31,21,8,7,31,16,26,7,26,21,21,14,
        29,20,31,29,21,13,26,4,8,20,27,18,25,28,10,20,
        3,25,19,17,25,29,26,0,29,15,6,31,26,4,30,2,
        22,15,9,30,11,31,0,25,21,20,8,7,31,24,6,22,
        9,31,4,11,29,0,29,18,7,0,0,26,27,8,29,29,
        20,29,0,
    };
    static const double perfcal_limits[] = {
        55.5,15296.0,1040.0,42816.0,3.5,922.0,
        1040.0,1.5,20024.0,13.5,55.5,20.5,
        1616.0,48.895,7.5,55.5,15296.0,700.5,
        45.0,2.5,32.5,41.5,15296.0,5.5,
        10.5,1040.0,3.5,12.5,8.5,24.5,
        20.5,1040.0,3143.0,20.43,2.5,0.34891,
        41.5,9.5,1616.0,976.0,1040.0,16722.0,
        3.5,36.625,3.5,20.5,249.0,52.5,
        580290.0,15296.0,0.34891,4.5,4.5,0.5,
        8.5,580290.0,1.0627,41.5,5.5,1390.0,
        16722.0,0.34891,7.5,580290.0,40.625,922.0,
        574.0,9.5,1.4053,3.5,20.5,0.34891,
        2.5,5944.0,12.5,20.5,5944.0,976.0,
        2.5,0.5,0.34891,7.5,20.5,1.5,
        10.5,1040.0,1.5,28.179,15296.0,3.5,
        2.5,43.0,255130.0,41.5,0.5,0.34891,
        5944.0,67.375,2.5,3.5,11.5,922.0,
        574.0,20.5,0.5,12.5,10.5,20.43,
        52.5,17.5,369.0,5944.0,2.5,5.5,
        67.375,5944.0,2880.0,5.5,32.5,14.5,
        580290.0,41.5,42816.0,16.5,4528.0,5.5,
        4.5,13.5,0.34891,4.5,16722.0,0.34891,
        8.5,9.5,679.0,0.5,24.5,8.5,
        20.43,0.5,369.0,1040.0,0.5,3.5,
        5.5,369.0,4.5,0.5,67.375,0.34891,
        1616.0,173.0,0.98437,4.5,1.5,5944.0,
        976.0,5.5,16.5,1.5,17.5,6.5,
        32.5,16.5,1.5,5944.0,525.5,42.625,
        5.5,4.5,12.5,10.5,96009.0,7258.5,
        10.5,17.5,32.5,351230.0,9.5,1.5,
        0.34891,922.0,1.0627,1.5,11.5,525.5,
        806.0,1616.0,40.625,32.5,0.34891,0.75595,
        2.5,4.3788,19.0,
    };
    static const int perfcal_leaves[] = {
        -17,-10,0,0,31,0,0,0,3,17,37,0,-40,-29,19,22,
        0,0,0,0,0,0,0,0,0,-13,0,0,-40,0,-37,0,
        -13,7,2,17,0,21,36,4,30,0,-17,-39,0,0,-28,0,
        12,0,7,14,0,0,-53,-24,0,0,7,-28,0,0,-33,50,
        10,-15,-35,0,8,4,2,0,0,22,0,0,0,29,0,37,
        0,0,0,0,-20,-31,0,0,0,0,0,0,0,0,0,0,
        -25,5,-5,7,24,-20,6,4,0,61,0,0,-10,6,17,2,
        0,0,0,0,0,0,0,0,0,0,0,0,-10,-26,0,-32,
        -6,-7,-22,40,7,10,-1,7,0,0,13,0,11,0,78,36,
        0,0,0,0,0,0,-20,0,0,0,0,0,0,19,-22,-24,
        0,0,0,0,11,0,-51,5,-1,6,-4,-48,11,7,12,43,
        0,0,0,0,26,0,0,0,-24,-18,38,-24,-38,0,-19,0,
        55,-3,-7,-8,5,22,5,2,0,17,0,0,13,-31,-22,6,
        0,28,0,0,0,5,0,35,0,0,0,0,0,0,0,0,
        -5,25,0,26,0,0,0,-30,0,0,0,80,0,0,0,17,
        -1,-27,0,1,12,30,0,-6,9,0,0,-12,0,0,0,4,
        -11,-15,0,0,-13,17,0,-8,-4,6,-36,0,-4,25,-1,13,
        28,0,0,0,0,0,0,0,16,-21,3,38,5,-25,0,0,
        -7,2,0,-16,11,21,0,-2,0,9,0,0,0,-7,0,0,
        6,47,0,0,0,3,0,0,0,0,0,0,0,0,0,0,
        31,0,0,0,36,24,6,20,0,0,0,0,9,-24,17,0,
        0,3,24,-34,-4,-8,-27,-7,-11,-23,7,-7,17,7,47,7,
        0,10,-6,1,23,0,37,0,8,-16,24,4,0,0,0,0,
        -27,0,-11,45,-14,11,29,5,-7,0,-21,0,-3,-27,0,0,
        18,0,0,0,-3,0,0,0,13,-7,0,0,-9,0,0,0,
        6,0,2,0,58,0,-1,0,5,9,-10,21,0,-3,-11,-24,
        -4,2,10,5,25,8,0,-20,-15,-8,-17,35,0,0,0,0,
        0,0,0,0,0,0,0,0,1,5,-12,21,0,-47,0,0,
        -5,-9,56,15,0,0,2,9,-3,-11,6,-1,0,19,-22,-19,
        0,-1,0,0,0,0,0,25,5,0,3,42,0,0,0,1,
        -23,-27,4,-9,0,0,-30,0,12,-1,-19,32,3,-11,2,-9,
        0,0,-1,5,0,0,0,0,0,0,0,18,0,0,3,29,
        0,52,32,0,0,0,0,-8,32,10,-26,5,0,0,0,0,
        -1,3,-28,-6,3,-8,13,-26,-2,-3,40,-2,29,0,0,0,
        -15,3,8,18,-19,-4,0,3,8,2,-17,26,0,1,1,25,
        26,0,-7,19,0,0,0,5,0,0,-32,-23,0,0,35,0,
        -6,21,0,0,-28,-23,0,0,19,0,0,0,-15,0,0,11,
        0,2,52,11,6,-11,5,51,-2,6,12,0,-9,-12,-9,-25,
        0,0,0,-7,0,0,0,0,27,-12,0,39,0,-1,0,2,
        -10,-36,-1,3,0,0,0,-30,3,0,-13,1,0,-8,35,0,
        1,2,-4,-7,-8,-23,13,23,0,0,0,0,3,-13,-24,2,
        15,-3,0,0,-7,-18,0,0,0,0,0,0,33,0,0,0,
        13,20,0,0,2,-22,0,0,7,-8,0,0,13,-16,0,0,
        -5,-15,36,5,-2,8,4,2,13,8,-15,-2,14,-23,0,0,
        -1,-27,-2,0,17,0,0,0,1,0,27,4,-10,1,-4,-28,
        0,0,0,0,0,0,0,0,0,22,0,0,0,0,0,0,
        30,8,-11,3,-3,-10,-16,6,-20,-29,-14,7,-11,0,0,-8,
        0,0,0,0,0,0,0,0,4,-1,0,4,1,1,-9,1,
        -3,2,7,-5,0,0,0,0,18,-12,20,34,0,0,0,0,
        0,-23,0,-9,0,0,0,26,0,-16,0,-3,0,21,0,-5,
        16,24,1,-5,0,0,0,-7,0,0,16,53,0,0,-4,0,
        0,0,0,0,0,0,0,0,-9,14,-11,-2,24,0,10,13,
        -2,20,0,0,-7,-5,0,0,8,-5,0,0,-22,2,9,0,
        0,24,0,-15,0,40,0,7,-3,1,0,16,0,-3,0,-15,
        6,0,-7,1,0,1,0,0,-7,-16,2,0,0,0,0,0,
        14,-3,2,-10,0,7,0,45,-2,-3,-1,13,0,-7,0,-40,
        -7,0,0,18,-12,6,6,2,23,-10,-4,3,-4,0,-24,-25,
        0,0,19,0,0,0,0,0,0,0,0,0,0,0,0,0,
        39,1,0,-2,6,-15,0,-8,-7,-3,0,12,8,5,0,47,
        0,0,0,17,0,0,0,0,0,0,0,0,0,0,0,0,
        -22,22,4,-14,9,11,13,4,0,0,0,0,-17,-11,-12,-23,
        0,0,13,10,0,12,0,-2,0,36,11,-8,-1,2,-3,1,
        0,0,0,0,-1,-3,0,0,-26,0,0,0,4,0,0,0,
        -20,0,15,0,14,17,0,4,1,-3,-2,0,1,13,3,-25,
        0,0,1,0,20,-12,-4,10,0,-2,6,-16,11,31,-9,11,
        21,20,30,0,0,0,0,0,1,0,33,1,0,0,-6,-16,
        8,0,-12,-5,-12,0,0,0,0,0,0,0,0,0,0,0,
        11,0,0,2,9,-3,0,15,-2,-9,2,6,0,52,-16,-4,
        -2,6,-1,0,14,-9,-2,19,19,21,0,0,-8,-8,2,1,
        -2,-18,17,9,0,0,-12,-3,1,3,3,-10,5,15,-5,0,
        0,-11,6,4,3,-9,0,21,14,27,-3,-10,-6,14,-18,0,
        11,0,0,15,47,0,0,0,0,-15,0,0,-5,0,0,0,
        35,18,4,-2,0,0,0,0,2,0,0,2,0,0,0,0,
        -7,-1,-5,0,-1,11,5,10,3,2,34,-31,15,-2,0,-20,
        5,-9,-15,2,4,1,12,13,0,0,0,0,0,0,0,0,
        0,0,0,0,-3,-14,-7,-5,0,0,0,0,0,-2,2,2,
        0,1,0,0,-4,17,0,0,0,0,0,0,0,0,0,0,
        -29,-17,0,0,-1,-4,0,0,20,4,0,-9,18,-1,-6,30,
    };
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 7.193211115434015e-08;
    double perfcal_seconds = (
        4.869937628638086e-11 * m * n * k
        + 7.722338391641837e-11 * perfcal_edge(m, 4.0) * n * k
        + 7.468841702210533e-11 * m * perfcal_edge(n, 4.0) * k
        + 9.842303521978045e-12 * m * perfcal_edge(n, 8.0) * k
        + 9.36498678483794e-11 * n * k
        + 8.954506111427318e-11 * m * k
        + 9.829743656152376e-11 * m * n
        + 2.4210269355905804e-09 * perfcal_edge(m, 2.0) * k
        + 1.2837115213189704e-10 * perfcal_excess(m, 128.0) * k
        + 3.005029508753144e-09 * n
        + 7.193211115434015e-08
    );
    const double perfcal_features[] = {1.0 * m,
        1.0 * perfcal_edge(m, 2.0),
        1.0 * perfcal_edge(m, 4.0),
        1.0 * perfcal_edge(m, 8.0),
        1.0 * perfcal_edge(m, 12.0),
        1.0 * perfcal_edge(m, 16.0),
        1.0 * perfcal_edge(m, 24.0),
        1.0 * perfcal_edge(m, 32.0),
        1.0 * perfcal_edge(m, 64.0),
        1.0 * n,
        1.0 * perfcal_edge(n, 2.0),
        1.0 * perfcal_edge(n, 4.0),
        1.0 * perfcal_edge(n, 8.0),
        1.0 * perfcal_edge(n, 12.0),
        1.0 * perfcal_edge(n, 16.0),
        1.0 * perfcal_edge(n, 32.0),
        1.0 * k,
        1.0 * perfcal_edge(k, 2.0),
        1.0 * perfcal_edge(k, 4.0),
        1.0 * perfcal_edge(k, 8.0),
        1.0 * perfcal_edge(k, 12.0),
        1.0 * perfcal_edge(k, 16.0),
        1.0 * perfcal_edge(k, 24.0),
        1.0 * perfcal_edge(k, 32.0),
        1.0 * m * n,
        0.999999999 * m / n,
        1.0 * m * k,
        0.999999999 * m / k,
        1.0 * n * k,
        0.999999999 * n / k,
        1.0 * perfcal_min(m, perfcal_min(n, k)),
        1.0 * m * n * k};
    perfcal_seconds = perfcal_seconds * perfcal_trees(perfcal_features, perfcal_tested, perfcal_limits, perfcal_leaves,
        39, 5, 0.0001 * perfcal_min(perfcal_fade(m, 4.0, 1496.0), perfcal_min(perfcal_fade(n, 4.0, 64.0), perfcal_fade(k, 4.0, 64.0))));
    return perfcal_max(perfcal_seconds, 4.746275e-08);
}

static inline double perfcal_dgemm_cpu(double m, double n, double k)
{
    return perfcal_dgemm_nt_cpu(m, n, k);
}

/* The polynomial alone. */
static inline double perfcal_dgemm_nt_cpu_poly(double m, double n, double k)
{
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 7.193211115434015e-08;
    double perfcal_seconds = (
        4.869937628638086e-11 * m * n * k
        + 7.722338391641837e-11 * perfcal_edge(m, 4.0) * n * k
        + 7.468841702210533e-11 * m * perfcal_edge(n, 4.0) * k
        + 9.842303521978045e-12 * m * perfcal_edge(n, 8.0) * k
        + 9.36498678483794e-11 * n * k
        + 8.954506111427318e-11 * m * k
        + 9.829743656152376e-11 * m * n
        + 2.4210269355905804e-09 * perfcal_edge(m, 2.0) * k
        + 1.2837115213189704e-10 * perfcal_excess(m, 128.0) * k
        + 3.005029508753144e-09 * n
        + 7.193211115434015e-08
    );
    return perfcal_max(perfcal_seconds, 4.746275e-08);
}

static inline double perfcal_dgemm_cpu_poly(double m, double n, double k)
{
    return perfcal_dgemm_nt_cpu_poly(m, n, k);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dgemm_nt_cpu_in_range(double m, double n, double k)
{
    return (
        m >= 4.0 && m <= 1496.0 &&
        n >= 4.0 && n <= 64.0 &&
        k >= 4.0 && k <= 64.0
    );
}

static inline int perfcal_dgemm_cpu_in_range(double m, double n, double k)
{
    return perfcal_dgemm_nt_cpu_in_range(m, n, k);
}

/* idamax on cpu (measured), for n 1..1500.
 * Error on unseen shapes: median 7.7%, 95th percentile 25.2%.
 * 90% of timings lie within 0.746 to 1.37 times the result. */
static inline double perfcal_idamax_cpu(double n)
{
    static const double perfcal_recorded[] = {
        750.0,1.8079e-07,
    };
    const double perfcal_shape[] = {n};
    double perfcal_seconds = perfcal_lookup(perfcal_shape, 1, perfcal_recorded, 1);
    if (perfcal_seconds > 0) return perfcal_seconds;
    if (n <= 0) return 4.5751737407405626e-08;
    perfcal_seconds = (
        7.171274933904034e-11 * n
        + 1.3988097928808296e-10 * perfcal_excess(n, 128.0)
        + 4.5751737407405626e-08
    );
    return perfcal_max(perfcal_seconds, 1.99095e-08);
}

/* The polynomial alone. */
static inline double perfcal_idamax_cpu_poly(double n)
{
    if (n <= 0) return 4.5751737407405626e-08;
    double perfcal_seconds = (
        7.171274933904034e-11 * n
        + 1.3988097928808296e-10 * perfcal_excess(n, 128.0)
        + 4.5751737407405626e-08
    );
    return perfcal_max(perfcal_seconds, 1.99095e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_idamax_cpu_in_range(double n)
{
    return (
        n >= 1.0 && n <= 1500.0
    );
}

/* dtrsm side=L uplo=U transa=T diag=U on cpu (measured), for m 92..128, n 1..1373.
 * Error on unseen shapes: median 1.7%, 95th percentile 6.0%.
 * 90% of timings lie within 0.927 to 1.15 times the result. */
static inline double perfcal_dtrsm_lutu_cpu(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        3.175142497037924e-11 * m * m * n
        + 7.384743725471613e-11 * m * perfcal_edge(m, 4.0) * n
        + 5.065605099387246e-11 * m * m * perfcal_edge(n, 4.0)
        + 2.20065330738022e-11 * m * m * perfcal_edge(n, 8.0)
        + 1.3603636145176825e-12 * m * perfcal_pad(m, 4.0) * perfcal_pad(n, 64.0)
        + 2.640238178963747e-10 * m * perfcal_edge(m, 64.0)
        + 1.2234887862207578e-07 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* The polynomial alone. */
static inline double perfcal_dtrsm_lutu_cpu_poly(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        3.175142497037924e-11 * m * m * n
        + 7.384743725471613e-11 * m * perfcal_edge(m, 4.0) * n
        + 5.065605099387246e-11 * m * m * perfcal_edge(n, 4.0)
        + 2.20065330738022e-11 * m * m * perfcal_edge(n, 8.0)
        + 1.3603636145176825e-12 * m * perfcal_pad(m, 4.0) * perfcal_pad(n, 64.0)
        + 2.640238178963747e-10 * m * perfcal_edge(m, 64.0)
        + 1.2234887862207578e-07 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dtrsm_lutu_cpu_in_range(double m, double n)
{
    return (
        m >= 92.0 && m <= 128.0 &&
        n >= 1.0 && n <= 1373.0
    );
}

/* dtrsm side=R uplo=U transa=N diag=U on cpu (measured), for m 4..64, n 4..64.
 * Error on unseen shapes: median 3.4%, 95th percentile 14.4%.
 * 90% of timings lie within 0.878 to 1.5 times the result. */
static inline double perfcal_dtrsm_runu_cpu(double m, double n)
{
    static const int perfcal_tested[] = {
        0,13,14,12,13,1,13,15,0,13,15,14,15,13,9,2,
        0,6,14,4,0,15,10,9,0,13,14,6,10,13,3,5,
        14,0,15,12,10,13,4,14,14,0,0,10,14,0,15,14,
        15,6,10,13,10,4,8,0,14,14,15,4,15,14,0,7,
        9,3,7,0,0,13,15,6,9,0,3,2,10,5,12,14,
        0,15,4,14,10,14,11,12,15,4,6,10,7,0,8,15,
        13,13,5,8,
    };
    static const double perfcal_limits[] = {
        5.5,230.5,1.245,11.5,38.0,5.5,
        230.5,27.5,5.5,230.5,27.5,1.1962,
        5.5,230.5,5.5,4.5,5.5,8.5,
        1.0079,9.5,5.5,9.5,7.5,3.5,
        5.5,210.0,1.1962,17.5,7.5,76.0,
        5.5,12.5,0.34848,5.5,12.5,12.5,
        0.5,110.0,4.5,1.0079,0.34848,5.5,
        12.5,7.5,0.34848,5.5,8.5,0.93304,
        43.0,53.5,0.5,110.0,5.5,10.5,
        0.5,43.0,0.34848,0.48545,12.5,4.5,
        43.0,1.1464,25.0,0.5,2.5,10.5,
        0.5,28.5,5.5,38.0,12.5,27.5,
        2.5,56.0,10.5,0.5,5.5,9.5,
        6.5,0.85357,5.5,8.5,9.5,1.245,
        5.5,0.89531,6.5,15.5,43.0,4.5,
        27.5,5.5,0.5,21.5,1.5,11.5,
        2929.0,230.5,4.5,1.5,
    };
    static const int perfcal_leaves[] = {
        74,0,-8,0,0,0,0,0,-4,-28,-64,16,-8,9,8,22,
        62,0,0,0,-59,0,0,0,-24,0,18,-7,1,0,16,-3,
        63,-12,0,0,0,0,0,0,-14,-44,0,0,14,20,-8,7,
        83,-9,14,40,0,0,0,0,-16,-9,0,-52,0,2,23,14,
        54,0,-11,0,0,0,0,0,8,0,-20,-77,-15,3,27,3,
        0,40,14,0,0,0,0,0,-11,-41,0,-36,4,13,-27,1,
        44,0,-13,0,0,0,0,0,-8,-10,-46,0,50,-3,6,13,
        32,0,-29,0,-1,23,-7,3,10,0,27,0,-1,-31,-22,4,
        0,0,0,0,14,20,0,25,26,0,0,0,-10,-35,-7,7,
        0,0,-35,0,14,0,24,6,46,0,12,-29,-18,23,-6,3,
        0,0,0,0,17,0,24,0,24,7,0,0,-24,-4,6,-10,
        0,0,0,0,0,0,30,0,25,8,0,0,-7,-27,-8,8,
        -31,25,2,-3,0,0,0,29,0,1,0,4,0,-2,0,-17,
        -14,-9,5,16,25,-5,2,-5,19,0,4,-33,-41,-7,-10,6,
        0,12,0,20,0,0,0,0,0,-44,0,0,37,-9,2,2,
        0,13,7,-3,-41,4,16,6,0,0,-8,-18,0,0,7,2,
        6,-2,14,-19,-38,-11,-1,0,-20,16,11,-5,21,17,6,7,
        22,0,0,0,-14,0,0,0,-39,0,0,0,-9,8,12,-3,
        8,4,-45,-3,0,-16,0,-21,9,-4,10,12,0,9,0,12,
        27,2,-16,-9,12,-24,-4,12,-10,-23,21,1,-4,-7,-4,-12,
        20,-11,0,0,0,0,0,0,-6,3,0,-46,-5,25,2,-1,
        7,-8,-23,3,0,17,6,3,-8,-15,21,1,-19,12,-14,-12,
        53,11,-17,23,2,-7,6,1,0,0,4,-26,0,0,-6,-2,
        -10,17,-31,-21,8,-1,0,11,14,0,2,21,0,-9,0,1,
        47,-9,-3,-16,-3,3,5,6,0,0,0,0,-8,11,-5,-13,
    };
    if (perfcal_min(m, n) <= 0) return 1.543186242665344e-07;
    double perfcal_seconds = (
        2.918963362693054e-11 * m * n * n
        + 1.4230768033683077e-10 * perfcal_edge(m, 2.0) * n * n
        + 7.215332808690486e-11 * m * n * perfcal_edge(n, 4.0)
        + 4.156318972336182e-09 * perfcal_edge(m, 4.0) * n
        + 2.226600061523961e-09 * m * perfcal_edge(n, 8.0)
        + 8.93614279832182e-10 * m * perfcal_excess(n, 16.0)
        + 3.60541977643465e-09 * perfcal_pad(n, 16.0)
        + 3.561768316505534e-08 * perfcal_ragged(n, 12.0)
        + 1.543186242665344e-07
    );
    const double perfcal_features[] = {1.0 * m,
        1.0 * perfcal_edge(m, 8.0),
        1.0 * perfcal_edge(m, 12.0),
        1.0 * perfcal_edge(m, 16.0),
        1.0 * perfcal_edge(m, 24.0),
        1.0 * perfcal_edge(m, 32.0),
        1.0 * n,
        1.0 * perfcal_edge(n, 2.0),
        1.0 * perfcal_edge(n, 4.0),
        1.0 * perfcal_edge(n, 8.0),
        1.0 * perfcal_edge(n, 12.0),
        1.0 * perfcal_edge(n, 16.0),
        1.0 * perfcal_edge(n, 32.0),
        1.0 * m * n,
        0.999999999 * m / n,
        1.0 * perfcal_min(m, n)};
    perfcal_seconds = perfcal_seconds * perfcal_trees(perfcal_features, perfcal_tested, perfcal_limits, perfcal_leaves,
        25, 4, 0.0001 * perfcal_min(perfcal_fade(m, 4.0, 64.0), perfcal_fade(n, 4.0, 64.0)));
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dtrsm_cpu(double m, double n)
{
    return perfcal_dtrsm_runu_cpu(m, n);
}

/* The polynomial alone. */
static inline double perfcal_dtrsm_runu_cpu_poly(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 1.543186242665344e-07;
    double perfcal_seconds = (
        2.918963362693054e-11 * m * n * n
        + 1.4230768033683077e-10 * perfcal_edge(m, 2.0) * n * n
        + 7.215332808690486e-11 * m * n * perfcal_edge(n, 4.0)
        + 4.156318972336182e-09 * perfcal_edge(m, 4.0) * n
        + 2.226600061523961e-09 * m * perfcal_edge(n, 8.0)
        + 8.93614279832182e-10 * m * perfcal_excess(n, 16.0)
        + 3.60541977643465e-09 * perfcal_pad(n, 16.0)
        + 3.561768316505534e-08 * perfcal_ragged(n, 12.0)
        + 1.543186242665344e-07
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dtrsm_cpu_poly(double m, double n)
{
    return perfcal_dtrsm_runu_cpu_poly(m, n);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dtrsm_runu_cpu_in_range(double m, double n)
{
    return (
        m >= 4.0 && m <= 64.0 &&
        n >= 4.0 && n <= 64.0
    );
}

static inline int perfcal_dtrsm_cpu_in_range(double m, double n)
{
    return perfcal_dtrsm_runu_cpu_in_range(m, n);
}

/* dgemv trans=N beta=1 on cpu (measured), for m 128..1500, n 92..1500.
 * Error on unseen shapes: median 5.0%, 95th percentile 16.0%.
 * 90% of timings lie within 0.879 to 1.28 times the result. */
static inline double perfcal_dgemv_n_cpu(double m, double n)
{
    static const int perfcal_tested[] = {
        3,17,14,16,14,0,17,11,0,17,16,5,4,6,5,11,
        0,0,6,16,0,15,13,8,6,12,8,3,6,3,16,14,
        0,9,15,13,0,0,5,17,6,3,17,11,0,9,15,13,
        0,0,11,6,0,8,5,9,6,17,12,14,0,9,8,13,
        6,0,16,7,6,14,11,10,6,14,13,1,17,14,2,11,
        0,0,10,4,16,14,16,0,14,11,0,10,17,2,11,12,
        14,17,2,0,
    };
    static const double perfcal_limits[] = {
        0.5,537.5,13.5,0.82519,13.5,1336.5,
        342.5,8.5,1426.5,342.5,1.1458,18.5,
        11.5,14.5,14.5,9.5,1287.5,256.5,
        14.5,1.1458,1287.5,314940.0,14.5,251.0,
        27.5,13.5,991.0,2.5,27.5,2.5,
        1.2166,8.5,1287.5,6.5,314940.0,18.5,
        1287.5,256.5,15.5,230.5,27.5,8.5,
        342.5,9.5,1287.5,6.5,314940.0,18.5,
        1287.5,256.5,2.5,3.5,1426.5,1237.0,
        20.5,0.5,27.5,92.5,13.5,8.5,
        1287.5,6.5,124.5,4.5,14.5,202.0,
        1.2166,29.5,27.5,8.5,2.5,2.5,
        14.5,42.0,14.5,0.5,92.5,61.5,
        0.5,2.5,980.5,495.0,10.5,6.5,
        14.392,61.5,0.61068,980.5,8.5,0.5,
        282.0,2.5,92.5,0.5,2.5,9.5,
        61.5,92.5,0.5,202.0,
    };
    static const int perfcal_leaves[] = {
        13,36,0,-56,0,-57,26,-79,-28,39,-44,-10,92,27,65,10,
        19,36,106,-7,0,0,-77,0,-30,7,30,36,0,-77,-53,-21,
        -26,-4,11,-17,44,45,-12,51,0,0,-104,0,-38,7,-97,0,
        8,47,5,5,2,-14,-16,23,-21,15,68,-22,-76,-70,-7,10,
        -11,-20,-35,0,18,31,36,-10,0,0,0,0,13,-13,-22,-95,
        22,-27,-10,-42,0,41,0,20,8,0,-77,0,0,-63,0,-19,
        27,9,2,6,-26,-12,9,69,-74,28,-30,22,-76,-55,-52,0,
        7,0,41,-8,21,6,19,-2,-73,-25,-36,-73,0,61,15,-41,
        2,-2,39,12,-55,-50,-6,0,8,-91,-59,-1,-27,8,0,7,
        -14,52,-53,-6,11,5,1,33,0,0,0,0,-53,-34,-20,15,
        -1,3,7,13,-31,52,66,14,-47,-20,-41,-22,7,3,32,0,
        2,-1,32,8,-53,-45,-7,0,7,-81,-47,1,-22,11,0,4,
        -12,0,-12,-18,20,-21,42,12,0,0,0,0,0,-50,10,-17,
        -12,2,-20,43,43,19,-4,-10,0,-59,0,0,10,-12,0,0,
        0,0,0,-36,13,4,57,-8,0,0,0,-27,-25,2,-27,-48,
        16,-7,-4,15,0,0,0,-49,0,-50,-29,-5,0,-1,0,5,
        14,-29,-23,6,-1,3,8,23,-11,-74,0,0,-7,43,-16,-18,
        -4,5,-3,71,5,-30,14,-3,0,19,0,-50,-41,-33,6,-8,
        3,7,-8,-6,34,52,3,19,-28,11,-13,0,0,18,5,-48,
        0,-1,0,-43,0,0,0,0,-2,-11,-17,18,0,0,0,-57,
        -5,-31,39,47,14,22,-31,30,0,0,0,0,0,-17,-29,6,
        -17,0,11,-6,0,0,-53,0,0,0,0,-48,0,0,0,0,
        -3,-11,0,16,-6,-47,0,29,0,0,-21,-45,40,-12,6,-3,
        0,0,0,-1,0,0,0,-38,13,-26,-9,-8,-13,-16,1,21,
        -23,21,0,-34,2,-7,-24,9,0,0,0,0,0,0,0,-50,
    };
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        2.44462892376474e-10 * m * n
        + 1.6552895185373194e-09 * perfcal_edge(m, 8.0) * n
        + 4.755273585968996e-11 * m * perfcal_excess(n, 256.0)
        + 1.9895072444586514e-08 * n
    );
    const double perfcal_features[] = {1.0 * m,
        1.0 * perfcal_edge(m, 2.0),
        1.0 * perfcal_edge(m, 4.0),
        1.0 * perfcal_edge(m, 12.0),
        1.0 * perfcal_edge(m, 16.0),
        1.0 * perfcal_edge(m, 24.0),
        1.0 * perfcal_edge(m, 32.0),
        1.0 * perfcal_edge(m, 64.0),
        1.0 * n,
        1.0 * perfcal_edge(n, 8.0),
        1.0 * perfcal_edge(n, 12.0),
        1.0 * perfcal_edge(n, 16.0),
        1.0 * perfcal_edge(n, 24.0),
        1.0 * perfcal_edge(n, 32.0),
        1.0 * perfcal_edge(n, 64.0),
        1.0 * m * n,
        0.999999999 * m / n,
        1.0 * perfcal_min(m, n)};
    perfcal_seconds = perfcal_seconds * perfcal_trees(perfcal_features, perfcal_tested, perfcal_limits, perfcal_leaves,
        25, 4, 0.0001 * perfcal_min(perfcal_fade(m, 128.0, 1500.0), perfcal_fade(n, 92.0, 1500.0)));
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dgemv_cpu(double m, double n)
{
    return perfcal_dgemv_n_cpu(m, n);
}

/* The polynomial alone. */
static inline double perfcal_dgemv_n_cpu_poly(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        2.44462892376474e-10 * m * n
        + 1.6552895185373194e-09 * perfcal_edge(m, 8.0) * n
        + 4.755273585968996e-11 * m * perfcal_excess(n, 256.0)
        + 1.9895072444586514e-08 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dgemv_cpu_poly(double m, double n)
{
    return perfcal_dgemv_n_cpu_poly(m, n);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dgemv_n_cpu_in_range(double m, double n)
{
    return (
        m >= 128.0 && m <= 1500.0 &&
        n >= 92.0 && n <= 1500.0
    );
}

static inline int perfcal_dgemv_cpu_in_range(double m, double n)
{
    return perfcal_dgemv_n_cpu_in_range(m, n);
}

/* dgemv trans=N beta=0 on cpu (measured), for m 865..865, n 865..865.
 * 90% of timings lie within 0.5 to 2 times the result. */
static inline double perfcal_dgemv_n_beta0_cpu(double m, double n)
{
    static const double perfcal_recorded[] = {
        865.0,865.0,0.00023282499999999998,
    };
    const double perfcal_shape[] = {m,
        n};
    double perfcal_seconds = perfcal_lookup(perfcal_shape, 2, perfcal_recorded, 1);
    if (perfcal_seconds > 0) return perfcal_seconds;
    if (perfcal_min(m, n) <= 0) return 5e-08;
    perfcal_seconds = (
        2.6676621933454195e-10 * m * n
        + 1.9194241043055463e-09 * perfcal_edge(m, 8.0) * n
        + 4.8508565309845153e-11 * m * perfcal_excess(n, 256.0)
        + 2.1750154674657324e-08 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* The polynomial alone. */
static inline double perfcal_dgemv_n_beta0_cpu_poly(double m, double n)
{
    if (perfcal_min(m, n) <= 0) return 5e-08;
    double perfcal_seconds = (
        2.6676621933454195e-10 * m * n
        + 1.9194241043055463e-09 * perfcal_edge(m, 8.0) * n
        + 4.8508565309845153e-11 * m * perfcal_excess(n, 256.0)
        + 2.1750154674657324e-08 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_dgemv_n_beta0_cpu_in_range(double m, double n)
{
    return (
        m >= 865.0 && m <= 865.0 &&
        n >= 865.0 && n <= 865.0
    );
}

/* daxpy on cpu (measured), for n 1..1499.
 * Error on unseen shapes: median 4.6%, 95th percentile 13.4%.
 * 90% of timings lie within 0.91 to 1.35 times the result. */
static inline double perfcal_daxpy_cpu(double n)
{
    static const double perfcal_recorded[] = {
        750.0,2.131e-07,
    };
    static const int perfcal_tested[] = {
        0,0,0,8,0,0,0,0,8,0,0,0,0,8,0,0,
        0,0,0,0,0,0,0,8,0,0,0,0,8,4,0,0,
        0,7,8,0,0,0,0,7,0,0,0,8,4,0,0,0,
        0,7,0,6,8,0,0,0,6,7,0,0,0,0,0,8,
        5,0,6,7,2,6,0,8,0,4,0,0,0,0,2,8,
        0,6,8,0,4,0,5,0,3,3,0,0,8,6,4,0,
        7,3,8,0,0,6,7,3,7,0,0,5,7,6,0,6,
        8,0,4,0,5,0,4,5,0,0,8,6,5,0,7,1,
        8,4,6,0,8,0,4,0,0,0,8,5,0,8,6,7,
        8,0,0,4,2,7,0,6,8,4,4,5,4,5,0,8,
        3,7,0,0,4,0,3,8,0,0,5,4,0,0,5,0,
        5,0,6,7,3,7,6,0,3,
    };
    static const double perfcal_limits[] = {
        986.0,159.0,597.5,32.5,64.0,986.0,
        159.0,641.0,35.5,64.0,1087.5,159.0,
        641.0,18.5,270.5,986.0,159.0,597.5,
        270.5,412.0,1087.5,159.0,705.0,57.5,
        270.5,1087.5,159.0,597.5,32.5,1.5,
        986.0,159.0,1325.5,25.5,18.5,986.0,
        270.5,412.0,1325.5,25.5,1087.5,159.0,
        705.0,45.5,5.5,924.0,270.5,412.0,
        1325.5,22.5,1087.5,20.5,35.5,64.0,
        705.0,1325.5,21.5,24.5,159.0,641.0,
        924.0,270.5,412.0,45.5,11.5,1325.5,
        21.5,24.5,1.5,10.5,1325.5,18.5,
        64.0,3.5,210.0,924.0,270.5,412.0,
        2.5,26.5,1087.5,19.5,35.5,705.0,
        1.5,1325.5,11.5,1451.5,2.5,6.5,
        705.0,270.5,60.0,8.5,6.5,1208.5,
        22.5,1.5,45.5,597.5,1325.5,21.5,
        25.5,6.5,18.5,705.0,270.5,4.5,
        6.5,11.5,1087.5,19.5,30.5,64.0,
        3.5,1325.5,11.5,1451.5,1.5,2.5,
        705.0,270.5,60.0,8.5,7.5,1208.5,
        22.5,0.5,42.5,6.5,21.5,1366.5,
        21.5,64.0,3.5,641.0,270.5,412.0,
        42.5,2.5,1492.5,57.5,6.5,12.5,
        18.5,705.0,159.0,6.5,0.5,25.5,
        1484.0,21.5,28.5,6.5,4.5,2.5,
        1.5,12.5,986.0,45.5,6.5,27.5,
        111.0,23.0,3.5,1484.0,6.5,21.5,
        641.0,64.0,2.5,1.5,1366.5,986.0,
        12.5,159.0,4.5,23.0,9.5,9.5,
        6.5,27.5,20.5,159.0,5.5,
    };
    static const int perfcal_leaves[] = {
        7,-33,-139,-4,0,0,0,0,0,98,0,63,0,39,0,-1,
        0,0,0,0,0,0,0,0,0,0,0,0,0,-54,0,-63,
        2,-29,-123,-4,0,0,0,0,0,88,0,41,0,23,0,1,
        0,0,0,0,0,0,0,0,0,0,0,0,0,-47,0,-55,
        -9,0,-36,0,0,0,0,0,39,110,8,59,0,30,0,-4,
        0,0,0,0,0,0,0,0,0,0,0,0,0,-45,0,-53,
        -22,0,0,0,0,0,0,0,15,0,112,48,0,0,0,14,
        0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,-39,
        -16,0,-41,0,0,0,0,0,10,59,32,-30,0,3,0,3,
        0,0,0,0,0,0,0,0,0,0,0,0,0,-33,0,-88,
        -4,-3,13,-55,0,0,0,0,63,46,52,28,54,15,-50,-4,
        0,0,0,0,0,0,0,0,0,0,0,0,-15,-32,23,-44,
        -3,-38,0,6,0,0,0,0,41,13,0,19,0,0,0,0,
        0,0,0,0,0,0,0,0,-5,-13,0,-27,-41,-30,0,-105,
        -10,9,0,0,0,0,0,0,80,47,0,0,14,12,0,0,
        0,0,0,0,0,0,0,0,0,0,0,0,-9,-24,-32,-92,
        -15,5,-39,-28,0,0,0,0,58,26,8,-14,-6,3,3,0,
        0,0,0,0,0,0,0,0,0,0,0,0,-17,-25,-5,-48,
        -10,3,0,0,0,0,0,0,61,61,0,0,15,4,0,0,
        0,0,0,0,0,0,0,0,0,0,0,0,-5,-16,-24,-70,
        11,0,24,-5,-80,0,2,-9,8,0,19,55,0,0,59,5,
        0,0,0,-19,0,0,0,-15,0,0,0,-14,0,0,0,-53,
        -15,0,22,-1,0,0,13,-20,4,0,29,12,0,0,65,52,
        0,0,0,-21,0,0,0,-54,0,0,0,-20,0,0,0,-39,
        -13,25,-11,-12,0,0,0,0,44,45,60,0,9,36,-9,-20,
        0,0,0,0,0,0,0,0,0,0,0,0,-13,-11,-13,-9,
        4,15,3,-3,-10,2,3,-16,0,0,0,15,0,0,0,58,
        -28,-36,-28,24,27,0,-38,-57,0,0,0,-17,0,0,0,-37,
        -8,0,46,0,71,25,-41,12,-38,0,-46,0,14,2,-1,0,
        0,0,0,0,0,-13,0,-19,0,0,0,0,0,1,0,-35,
        -10,3,13,-32,0,0,0,0,33,33,27,76,11,16,9,-16,
        0,0,0,0,0,0,0,0,0,0,0,0,-10,-12,1,-14,
        16,15,37,-11,22,-16,-60,4,0,8,0,41,0,45,0,3,
        0,0,-2,-13,0,0,31,-8,0,0,0,-9,0,0,0,-50,
        6,0,-12,17,0,0,0,0,0,0,15,5,0,0,0,0,
        -23,0,5,8,-19,0,-49,-32,0,0,-54,0,0,0,0,5,
        -16,29,-3,-9,0,0,-12,36,25,36,37,2,0,-45,-33,0,
        0,0,0,0,0,0,0,0,-17,-22,4,-5,22,24,-19,-8,
        11,23,-53,-2,7,-6,-4,5,-20,-12,40,-49,22,9,-1,-12,
        0,-35,0,8,0,2,0,-9,0,0,0,25,0,-56,0,-23,
        2,-9,17,11,0,0,0,-17,11,5,22,-3,0,48,0,34,
        -17,17,38,-27,0,-44,0,-2,-33,34,-10,-17,0,-28,0,0,
        -5,-20,-31,8,-11,-57,-4,5,32,0,-12,22,-15,34,14,13,
        0,0,0,0,0,0,0,0,-8,-3,21,13,-11,-9,-19,0,
        -14,42,18,-3,-32,-58,3,-5,0,10,0,8,0,0,0,25,
        0,0,-2,-9,0,0,0,-4,0,0,0,-8,0,0,0,-41,
        -3,1,14,-6,0,0,0,0,0,37,0,6,0,0,0,0,
        0,38,-5,-2,-8,24,0,-51,0,-44,0,-29,0,15,0,1,
        -21,6,-8,-3,0,0,0,3,9,35,12,8,0,-42,0,-31,
        0,0,0,0,0,0,0,0,-1,-24,4,-6,0,30,0,-11,
        1,-1,-9,17,9,0,8,-16,11,50,3,32,-1,-1,-13,-15,
        -10,2,-9,-38,-14,8,46,-4,-22,36,-34,-23,-59,-46,33,-18,
        -9,33,17,-6,-26,-38,2,-2,0,0,11,5,0,0,-4,-20,
        0,0,0,12,0,10,0,16,0,0,0,-21,0,0,0,-13,
        7,-10,-29,3,0,0,0,0,19,22,-4,77,12,13,-21,-14,
        0,0,0,0,0,0,0,0,0,0,0,0,9,-5,10,-6,
        -1,10,-20,-4,1,-10,20,5,0,0,0,10,0,0,0,-14,
        0,0,0,-19,0,0,0,-30,0,0,0,0,0,0,0,0,
        -9,8,-27,18,-6,49,10,-22,-18,0,23,-8,94,0,-9,12,
        0,0,0,0,0,0,0,0,39,0,-4,-3,-37,0,0,-7,
        5,-17,0,10,-1,13,0,-16,0,0,0,0,0,0,0,21,
        -7,-17,0,-27,0,0,0,0,0,0,0,-9,0,0,0,0,
        4,-48,-6,31,0,0,0,0,20,1,1,1,0,0,0,0,
        -4,1,25,-8,73,0,-21,0,-4,1,-6,-6,13,-10,-6,-1,
        -5,23,-12,-40,0,0,4,-3,0,0,-7,63,0,0,2,7,
        -10,33,25,0,0,0,14,6,0,0,-3,0,0,0,-11,3,
        10,-8,0,3,-25,11,0,-7,12,34,0,8,-3,-10,0,7,
        0,0,0,-6,0,0,0,-28,0,0,0,-8,0,0,0,-12,
        -12,0,29,0,0,0,-5,0,14,0,1,0,0,0,1,0,
        -3,65,3,-33,0,0,43,14,-3,4,-3,0,0,0,-10,-9,
        -11,0,0,40,32,-43,-49,-20,30,0,0,2,22,-8,-70,0,
        0,0,0,0,9,7,-2,10,0,0,0,0,-12,-4,7,1,
        -10,-44,0,-8,22,34,3,-1,32,11,24,0,0,0,-23,20,
        0,21,0,12,0,-36,0,7,0,-3,0,-10,0,0,0,24,
    };
    const double perfcal_shape[] = {n};
    double perfcal_seconds = perfcal_lookup(perfcal_shape, 1, perfcal_recorded, 1);
    if (perfcal_seconds > 0) return perfcal_seconds;
    if (n <= 0) return 4.3366e-09;
    perfcal_seconds = (
        2.1257506335003634e-10 * n
        + 6.656472357542308e-11 * perfcal_pad(n, 128.0)
        + 2.0549544929783234e-10 * perfcal_edge(n, 16.0)
        + 1.690505091326411e-11 * perfcal_edge(n, 256.0)
    );
    const double perfcal_features[] = {1.0 * n,
        1.0 * perfcal_edge(n, 2.0),
        1.0 * perfcal_edge(n, 4.0),
        1.0 * perfcal_edge(n, 8.0),
        1.0 * perfcal_edge(n, 12.0),
        1.0 * perfcal_edge(n, 16.0),
        1.0 * perfcal_edge(n, 24.0),
        1.0 * perfcal_edge(n, 32.0),
        1.0 * perfcal_edge(n, 64.0)};
    perfcal_seconds = perfcal_seconds * perfcal_trees(perfcal_features, perfcal_tested, perfcal_limits, perfcal_leaves,
        37, 5, 0.0001 * perfcal_fade(n, 1.0, 1499.0));
    return perfcal_max(perfcal_seconds, 4.3366e-09);
}

/* The polynomial alone. */
static inline double perfcal_daxpy_cpu_poly(double n)
{
    if (n <= 0) return 4.3366e-09;
    double perfcal_seconds = (
        2.1257506335003634e-10 * n
        + 6.656472357542308e-11 * perfcal_pad(n, 128.0)
        + 2.0549544929783234e-10 * perfcal_edge(n, 16.0)
        + 1.690505091326411e-11 * perfcal_edge(n, 256.0)
    );
    return perfcal_max(perfcal_seconds, 4.3366e-09);
}

/* Whether such sizes, work and proportions were measured. */
static inline int perfcal_daxpy_cpu_in_range(double n)
{
    return (
        n >= 1.0 && n <= 1499.0
    );
}

#elif PERFCAL_GENERATED_MODEL_H + 0 != 0xa721bbb7u
#error "another generated_model.h is included already; write each with: perfcal export --prefix NAME"
#endif
