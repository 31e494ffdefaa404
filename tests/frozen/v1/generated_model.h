/* Cost models written by perfcal. Calibrate or export again rather than editing this file.
 * It is C99 and C++. Code that calls the perfcal_* functions links with -lm. */
/* cpu: AMD EPYC (family 25, model 17) */
#ifndef PERFCAL_GENERATED_MODEL_H
#define PERFCAL_GENERATED_MODEL_H

#include <math.h>

#define PERFCAL_HAS_GPU 1
#define PERFCAL_LAUNCH_SECONDS_CUDA 1e-05

/* The classic macros, in MICROSECONDS. The including code supplies the formulas:
 *   gemm(i, j, k) = A*i*j*k + B*i*j + C*j*k + D*i + E*j + F    with (i, j, k) = (m, n, k)
 *   trsm(i, j)    = A*i*i*j + B*i + C        with (i, j) = (m, n) of a right-side solve */

/* dgemm on cpu, fitted to the samples. Error on them: median 11.1%, 95th percentile 31.3%.
 * perfcal_dgemm_cpu() is the accurate model. */
#define GEMM_CPU_A 5.205287031e-05
#define GEMM_CPU_B 2.368493543e-04
#define GEMM_CPU_C 2.260508599e-03
#define GEMM_CPU_D 3.280803297e-02
#define GEMM_CPU_E 0.000000000e+00
#define GEMM_CPU_F 1.193684524e+00
#define PERFCAL_GEMM_CPU_KERNEL "dgemm"

/* dgemm on cuda, fitted to the model's predictions, not to samples. Error on them: median 17.1%,
 * 95th percentile 51.7%.
 * perfcal_dgemm_cuda() is the accurate model. */
#define GEMM_GPU_A 6.103555614e-05
#define GEMM_GPU_B 3.611618403e-04
#define GEMM_GPU_C 2.119813751e-03
#define GEMM_GPU_D 3.218070769e-02
#define GEMM_GPU_E 1.396369784e-02
#define GEMM_GPU_F 1.847878779e-01
#define PERFCAL_GEMM_GPU_KERNEL "dgemm"

/* No trsm was measured on this kind of device: never chosen. */
#define TRSM_GPU_A 0.000000000e+00
#define TRSM_GPU_B 0.000000000e+00
#define TRSM_GPU_C 1.000000000e+30

/* No trsm was measured on this kind of device: never chosen. */
#define TRSM_CPU_A 0.000000000e+00
#define TRSM_CPU_B 0.000000000e+00
#define TRSM_CPU_C 1.000000000e+30

/* Helpers of the functions below. */

static inline double perfcal_min(double x, double y) { return x < y ? x : y; }
static inline double perfcal_max(double x, double y) { return x > y ? x : y; }
static inline double perfcal_log(double x) { return log2(1 + x); }
static inline double perfcal_edge(double x, double block) { return fmod(x, block); }
static inline double perfcal_ragged(double x, double block) { return fmod(x, block) > 0 ? 1 : 0; }
static inline double perfcal_pad(double x, double block) { return ceil(x / block) * block; }
static inline double perfcal_excess(double x, double block) { return perfcal_max(x - block, 0); }
static inline double perfcal_upto(double x, double block) { return x <= block ? 1 : 0; }
static inline double perfcal_above(double x, double block) { return x > block ? 1 : 0; }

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

/* The accurate models, in SECONDS. A name without flags is the kernel's main variant. */

/* dpotrf uplo=L on cpu (measured), for n 8..1024.
 * Error on unseen shapes: median 3.2%, 95th percentile 19.4%.
 * 90% of timings lie within 0.779 to 1.6 times the result.
 * Warning: the speed of cpu varied by a factor of 1.9 while it was measured; the models give its
 * typical speed */
static inline double perfcal_dpotrf_l_cpu(double n)
{
    if (n <= 0) return 5e-08;
    double perfcal_seconds = (
        8.950141721688986e-12 * n * n * n
        + 2.111330977223197e-09 * n * perfcal_pad(n, 12)
        + 1.0351248936452585e-07 * n * perfcal_ragged(n, 64)
    );
    static const double perfcal_centres[] = {
        0.84584, -0.000384,
        0.8864, 0.0086022,
        0.92309, 0.0036629,
        0.95659, -0.0201287,
        0.9874, 0.0168422,
        1.01593, -0.0464273,
        1.04249, -0.0546707,
        1.06734, 0.0555892,
        1.09067, 0.0042197,
        1.11268, -0.0048884,
        1.13349, -0.004252,
        1.15324, 0.0170139,
        1.17202, 0.003639,
        1.18993, -0.0192403,
        1.20704, -0.0036781,
        1.22342, -0.0140844,
        1.23914, 0.0575793,
        1.25424, -0.0238777,
        1.26877, 0.000319,
        1.28277, 0.0106511,
        1.30933, -0.0214434,
        1.33417, 0.0273994,
        1.34602, 0.0240921,
        1.35751, -0.0369706,
        1.36867, 0.0129648,
        1.40033, 0.001881,
        1.41033, 0.0179139,
        1.42958, -0.0439283,
        1.45676, 0.0153186,
        1.46541, 0.0066681,
        1.48215, 0.0177794,
        1.5136, -0.0278335,
        1.5284, 0.0140434,
        1.55641, -0.0081649,
        1.56969, 0.0036793,
        1.58878, 0.0038278,
        1.601, -0.0004955,
        1.60697, 0.0284431,
        1.61285, -0.0662397,
        1.62434, 0.0460009,
        1.64096, 0.0003303,
        1.67219, -0.0047607,
        1.68206, -0.0198396,
        1.70108, 0.0217435,
        1.7365, -0.0242551,
        1.74071, 0.0166035,
        1.75709, 0.0119869,
        1.76108, -0.0264621,
        1.78419, 0.0259735,
        1.79885, -0.0121708,
        1.8095, -0.0398567,
        1.81643, 0.0408567,
        1.81986, -0.0165185,
        1.83325, 0.0109595,
        1.83977, -0.0073232,
        1.84299, 0.006412,
        1.85562, -0.0139671,
        1.87083, 0.0267604,
        1.87381, -0.013906,
        1.90234, 0.0090698,
        1.93652, -0.0002697,
        1.9489, 0.004221,
        1.95614, -0.0216706,
        1.97252, 0.0354339,
        1.97481, 0.0015974,
        1.98603, -0.0500627,
        1.99908, 0.0423203,
        2.0199, -0.005944,
        2.02593, 0.0277227,
        2.03382, -0.0470751,
        2.04156, 0.0242414,
        2.04537, -0.0213433,
        2.06025, 0.0258259,
        2.08155, -0.0229582,
        2.08498, -0.0071958,
        2.09344, 0.0589488,
        2.10172, -0.0671675,
        2.11619, 0.0288161,
        2.13617, -0.0025093,
        2.17598, 0.0328765,
        2.18135, -0.03129,
        2.18268, -0.0086329,
        2.22177, 0.0075172,
        2.22772, 0.0587752,
        2.2289, -0.0738842,
        2.24391, 0.0087495,
        2.25507, 0.0345799,
        2.25836, -0.0360826,
        2.26805, 0.0381846,
        2.26911, -0.0375384,
        2.28976, -0.0273189,
        2.30358, 0.0393472,
        2.31315, 0.0244489,
        2.3225, -0.0449318,
        2.34578, -0.0353559,
        2.35944, 0.0653863,
        2.37101, 0.0236231,
        2.37344, -0.0290348,
        2.37746, -0.0228801,
        2.38538, -0.0011426,
        2.40525, 0.0076561,
        2.40747, -0.0476325,
        2.41335, 0.0565519,
        2.42555, -0.0063218,
        2.44752, 0.0001576,
        2.46829, -0.0081234,
        2.47207, 0.0132885,
        2.48801, -0.0032829,
        2.49278, -0.0067682,
        2.50619, 0.013344,
        2.51131, -0.0043338,
        2.53382, -0.0024307,
        2.53806, 0.0225199,
        2.54173, -0.0165923,
        2.54898, -0.0257412,
        2.55407, 0.0084874,
        2.56651, 0.0194923,
        2.57427, -0.0098089,
        2.58887, 0.0129463,
        2.59025, 0.0017138,
        2.59755, 0.0196337,
        2.60338, -0.0454598,
        2.60912, -0.0112023,
        2.61737, 0.0233667,
        2.62163, 0.0019377,
        2.6439, -0.0162335,
        2.64867, 0.0179745,
        2.66608, 0.0030605,
        2.66721, 0.0084752,
        2.66872, -0.0159211,
    };
    const double perfcal_point[] = {0.26683404277878087 * perfcal_log(n)};
    perfcal_seconds = perfcal_seconds * perfcal_factor(perfcal_point, 1, perfcal_centres, 130,
        perfcal_fade(n, 8, 1024));
    static const double perfcal_centres1[] = {
        45.82208, 0.0, 0.24236, -0.0029027,
        48.01933, 0.92394, 0.24236, 0.0650273,
        50.00698, 0.92394, 0.24236, 0.027689,
        51.82156, 0.92394, 0.24236, -0.15216,
        53.49081, 0.0, 0.24236, 0.1273165,
        55.0363, 0.92394, 0.24236, -0.3509609,
        56.47511, 0.92394, 0.24236, -0.4132758,
        57.82103, 0.92394, 0.24236, 0.4202194,
        59.08533, 0.0, 0.24236, 0.0318981,
        60.27734, 0.92394, 0.24236, -0.0369532,
        61.40489, 0.92394, 0.24236, -0.0321425,
        62.47459, 0.92394, 0.24236, 0.1286143,
        63.49208, 0.0, 0.24236, 0.0275085,
        64.46224, 0.92394, 0.24236, -0.1454443,
        65.38926, 0.92394, 0.24236, -0.0278044,
        66.27682, 0.92394, 0.24236, -0.106469,
        67.12814, 0.0, 0.24236, 0.4352626,
        67.94607, 0.92394, 0.24236, -0.1805,
        68.73313, 0.92394, 0.24236, 0.0024112,
        69.49156, 0.92394, 0.24236, 0.0805154,
        70.93037, 0.92394, 0.24236, -0.1620985,
        72.27629, 0.92394, 0.24236, 0.207122,
        72.91802, 0.0, 0.0, 0.1821213,
        73.54059, 0.92394, 0.24236, -0.279474,
        74.14511, 0.92394, 0.24236, 0.0980059,
        75.86015, 0.92394, 0.24236, 0.0142195,
        76.40185, 0.92394, 0.24236, 0.1354175,
        77.4448, 0.0, 0.24236, -0.3320703,
        78.91749, 0.92394, 0.24236, 0.1157986,
        79.38615, 0.0, 0.24236, 0.0504068,
        80.29302, 0.92394, 0.24236, 0.1344013,
        81.99637, 0.92394, 0.24236, -0.2104036,
        82.79857, 0.0, 0.24236, 0.1061591,
        84.31593, 0.0, 0.24236, -0.0617212,
        85.03512, 0.92394, 0.24236, 0.0278134,
        86.06944, 0.92394, 0.24236, 0.0289359,
        86.73155, 0.92394, 0.24236, -0.0037458,
        87.05488, 0.0, 0.0, 0.2150118,
        87.37328, 0.92394, 0.24236, -0.5007297,
        87.99585, 0.92394, 0.24236, 0.3477374,
        88.89618, 0.92394, 0.24236, 0.0024966,
        90.58802, 0.0, 0.24236, -0.0359878,
        91.12278, 0.92394, 0.24236, -0.1499751,
        92.15284, 0.92394, 0.24236, 0.1643671,
        94.07185, 0.92394, 0.24236, -0.1833533,
        94.29977, 0.92394, 0.24236, 0.1255122,
        95.18733, 0.92394, 0.24236, 0.0906134,
        95.40344, 0.0, 0.0, -0.2000364,
        96.65509, 0.92394, 0.24236, 0.196343,
        97.44965, 0.92394, 0.24236, -0.0920037,
        98.02631, 0.92394, 0.24236, -0.3012913,
        98.40207, 0.92394, 0.24236, 0.3088506,
        98.58745, 0.0, 0.24236, -0.1248696,
        99.3129, 0.0, 0.24236, 0.0828466,
        99.66637, 0.92394, 0.24236, -0.0553591,
        99.84089, 0.92394, 0.24236, 0.0484706,
        100.5247, 0.92394, 0.24236, -0.1055827,
        101.3491, 0.0, 0.0, 0.2022918,
        101.51014, 0.92394, 0.24236, -0.1051208,
        103.05563, 0.92394, 0.24236, 0.068562,
        104.90741, 0.0, 0.24236, -0.0020391,
        105.57804, 0.92394, 0.24236, 0.0319078,
        105.9703, 0.0, 0.0, -0.1638163,
        106.85786, 0.92394, 0.24236, 0.2678577,
        106.98162, 0.0, 0.24236, 0.0120756,
        107.58967, 0.92394, 0.24236, -0.3784423,
        108.29667, 0.92394, 0.24236, 0.3199148,
        109.42422, 0.92394, 0.24236, -0.0449329,
        109.75093, 0.0, 0.0, 0.2095662,
        110.17873, 0.0, 0.24236, -0.3558575,
        110.59793, 0.0, 0.24236, 0.1832494,
        110.80441, 0.92394, 0.24236, -0.1613415,
        111.61048, 0.92394, 0.24236, 0.1952275,
        112.76402, 0.92394, 0.24236, -0.1735491,
        112.95022, 0.0, 0.0, -0.0543957,
        113.40858, 0.92394, 0.24236, 0.4456153,
        113.85709, 0.92394, 0.24236, -0.5077435,
        114.64086, 0.92394, 0.24236, 0.2178312,
        115.72337, 0.0, 0.0, -0.0189689,
        117.88, 0.0, 0.24236, 0.2485253,
        118.17066, 0.0, 0.0, -0.2365328,
        118.2427, 0.92394, 0.24236, -0.0652594,
        120.36069, 0.0, 0.0, 0.0568254,
        120.68302, 0.92394, 0.24236, 0.4443028,
        120.74689, 0.92394, 0.24236, -0.5585176,
        121.55992, 0.92394, 0.24236, 0.0661405,
        122.16444, 0.92394, 0.24236, 0.2614024,
        122.34243, 0.0, 0.0, -0.2727619,
        122.86747, 0.92394, 0.24236, 0.2886512,
        122.925, 0.92394, 0.24236, -0.2837663,
        124.04347, 0.92394, 0.24236, -0.2065137,
        124.79217, 0.0, 0.24236, 0.2974398,
        125.31097, 0.92394, 0.24236, 0.1848184,
        125.81717, 0.0, 0.0, -0.3396555,
        127.07853, 0.92394, 0.24236, -0.2672679,
        127.81846, 0.92394, 0.24236, 0.494279,
        128.44503, 0.0, 0.24236, 0.1785754,
        128.57689, 0.92394, 0.24236, -0.2194849,
        128.7948, 0.0, 0.0, -0.1729593,
        129.22393, 0.92394, 0.24236, -0.0086376,
        130.29999, 0.0, 0.24236, 0.0578756,
        130.42066, 0.92394, 0.24236, -0.3600717,
        130.73905, 0.92394, 0.24236, 0.4274965,
        131.39992, 0.0, 0.0, -0.047789,
        132.58981, 0.0, 0.0, 0.001191,
        133.71545, 0.0, 0.0, -0.0614076,
        133.91991, 0.92394, 0.24236, 0.1004527,
        134.78344, 0.0, 0.0, -0.0248165,
        135.0421, 0.0, 0.24236, -0.0511634,
        135.76837, 0.92394, 0.24236, 0.1008725,
        136.04582, 0.0, 0.24236, -0.0327606,
        137.26504, 0.92394, 0.24236, -0.0183749,
        137.49484, 0.92394, 0.24236, 0.1702363,
        137.69386, 0.0, 0.0, -0.125427,
        138.0863, 0.92394, 0.24236, -0.1945868,
        138.36216, 0.0, 0.24236, 0.0641593,
        139.03625, 0.92394, 0.24236, 0.1473494,
        139.4565, 0.92394, 0.24236, -0.0741493,
        140.24741, 0.0, 0.0, 0.0978661,
        140.32238, 0.92394, 0.24236, 0.0129553,
        140.71774, 0.92394, 0.24236, 0.1484186,
        141.03354, 0.0, 0.0, -0.3436469,
        141.34463, 0.92394, 0.24236, -0.0846824,
        141.79111, 0.0, 0.0, 0.1766373,
        142.02231, 0.92394, 0.24236, 0.0146478,
        143.22837, 0.0, 0.0, -0.122715,
        143.48717, 0.0, 0.24236, 0.1358759,
        144.43003, 0.92394, 0.24236, 0.0231355,
        144.49139, 0.0, 0.24236, 0.0640674,
        144.57294, 0.0, 0.0, -0.1203536,
    };
    const double perfcal_point1[] = {14.45525812484311 * perfcal_log(n),
        0.9239436718509269 * perfcal_ragged(n, 4),
        0.242356509161554 * perfcal_ragged(n, 32)};
    perfcal_seconds = perfcal_seconds * perfcal_factor(perfcal_point1, 3, perfcal_centres1, 130,
        perfcal_fade(n, 8, 1024));
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dpotrf_cpu(double n)
{
    return perfcal_dpotrf_l_cpu(n);
}

/* dgemm transa=N transb=T beta=1 on cpu (measured), for m 8..1024, n 8..1024, k 8..1024.
 * Error on unseen shapes: median 6.1%, 95th percentile 24.5%.
 * 90% of timings lie within 0.797 to 1.48 times the result.
 * Warning: the speed of cpu varied by a factor of 1.9 while it was measured; the models give its
 * typical speed */
static inline double perfcal_dgemm_nt_cpu(double m, double n, double k)
{
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 5e-08;
    double perfcal_seconds = (
        2.799078492625154e-11 * perfcal_edge(m, 32) * n * k * perfcal_upto(m * n * k, 1088690)
        + 1.4672227309662555e-12 * perfcal_pad(m, 128) * perfcal_pad(n, 128) * k * perfcal_upto(m * n * k, 1088690)
        + 8.379876603745376e-12 * m * perfcal_pad(n, 4) * perfcal_pad(k, 128) * perfcal_upto(m * n * k, 1088690)
        + 4.2324630825274084e-11 * m * n * k
        + 2.268114011808115e-09 * n * k * perfcal_above(m * n * k, 1088690)
        + 3.878249266966852e-10 * m * n * perfcal_above(m * n * k, 1088690)
        + 6.379444015084218e-10 * n * k
        + 8.846916127316816e-10 * m * k
        + 5.875639146921845e-10 * perfcal_edge(m, 64) * n
        + 1.4188517065063035e-08 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dgemm_cpu(double m, double n, double k)
{
    return perfcal_dgemm_nt_cpu(m, n, k);
}

/* dgemm transa=N transb=T beta=1 on cuda (starpu), for m 8..1024, n 8..1024, k 8..1024.
 * Error on unseen shapes: median 6.1%, 95th percentile 24.5%.
 * 90% of timings lie within 0.797 to 1.48 times the result.
 * Warning: the speed of cpu varied by a factor of 1.9 while it was measured; the models give its
 * typical speed */
static inline double perfcal_dgemm_nt_cuda(double m, double n, double k)
{
    static const double perfcal_recorded[] = {
        960.0, 960.0, 960.0, 0.003,
    };
    const double perfcal_shape[] = {m, n, k};
    double perfcal_seconds = perfcal_lookup(perfcal_shape, 3, perfcal_recorded, 1);
    if (perfcal_seconds > 0) return perfcal_seconds;
    if (perfcal_min(m, perfcal_min(n, k)) <= 0) return 5e-08;
    perfcal_seconds = (
        2.799078492625154e-11 * perfcal_edge(m, 32) * n * k * perfcal_upto(m * n * k, 1088690)
        + 1.4672227309662555e-12 * perfcal_pad(m, 128) * perfcal_pad(n, 128) * k * perfcal_upto(m * n * k, 1088690)
        + 8.379876603745376e-12 * m * perfcal_pad(n, 4) * perfcal_pad(k, 128) * perfcal_upto(m * n * k, 1088690)
        + 4.2324630825274084e-11 * m * n * k
        + 2.268114011808115e-09 * n * k * perfcal_above(m * n * k, 1088690)
        + 3.878249266966852e-10 * m * n * perfcal_above(m * n * k, 1088690)
        + 6.379444015084218e-10 * n * k
        + 8.846916127316816e-10 * m * k
        + 5.875639146921845e-10 * perfcal_edge(m, 64) * n
        + 1.4188517065063035e-08 * n
    );
    return perfcal_max(perfcal_seconds, 5e-08);
}

static inline double perfcal_dgemm_cuda(double m, double n, double k)
{
    return perfcal_dgemm_nt_cuda(m, n, k);
}

/* A copy from host to cuda0. */
static inline double perfcal_transfer_host_cuda0(double bytes)
{
    return 1e-05 + bytes / 10000000000.0;
}

#endif
