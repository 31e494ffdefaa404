/* Two fixed loops whose times tell how fast the machine runs. Each returns its seconds.
 * Saved times are compared across releases, so the work that they do must never change. */
#include <string.h>
#include <time.h>
#ifdef __aarch64__
#include <arm_neon.h>
#endif

typedef double Vector __attribute__((vector_size(32)));
enum { DEPTH = 128, PASSES = 24, LINE = 64, STREAM_BYTES = 128 * 1024 };

static Vector left[2 * DEPTH];
static double right[5 * DEPTH];
static char stream[STREAM_BYTES] __attribute__((aligned(4096)));
static volatile double sink;

__attribute__((constructor)) static void fill(void) {
    for (int i = 0; i < 2 * DEPTH; i++) left[i] = (Vector){0.1, 0.2 * i, 0.3, 0.4};
    for (int i = 0; i < 5 * DEPTH; i++) right[i] = 1e-3 * i;
    memset(stream, 1, sizeof stream);
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

/* The inner loop of a matrix product, on operands in the first-level cache. It keeps the
 * arithmetic units full, so unlike a chain of dependent operations it also slows down when
 * another hardware thread shares the core. Ten sums leave registers to spare, so that no
 * compiler has to spill any. */
#define COLUMN(ADD, j) \
    { \
        double factor = right[5 * k + j]; \
        Vector b = {factor, factor, factor, factor}; \
        ADD(a##j, x, b); \
        ADD(c##j, y, b); \
    }
#define PRODUCT(ADD) \
    Vector a0 = {0}, a1 = a0, a2 = a0, a3 = a0, a4 = a0; \
    Vector c0 = a0, c1 = a0, c2 = a0, c3 = a0, c4 = a0; \
    double start = now(); \
    for (int pass = 0; pass < PASSES; pass++) { \
        __asm__ volatile("" ::: "memory"); \
        for (int k = 0; k < DEPTH; k++) { \
            Vector x = left[2 * k], y = left[2 * k + 1]; \
            COLUMN(ADD, 0) COLUMN(ADD, 1) COLUMN(ADD, 2) COLUMN(ADD, 3) COLUMN(ADD, 4) \
        } \
    } \
    Vector sum = a0 + a1 + a2 + a3 + a4 + c0 + c1 + c2 + c3 + c4; \
    sink = sum[0] + sum[1] + sum[2] + sum[3]; \
    return now() - start;

#ifdef __aarch64__
/* The same product in NEON's 128-bit registers, since GCC keeps wider vectors in memory there.
 * The loops over the twenty sums are unrolled, so that each sum has a register. */
static double plain_product(void) {
    float64x2_t sums[20] = {0};
    double start = now();
    for (int pass = 0; pass < PASSES; pass++) {
        __asm__ volatile("" ::: "memory");
        for (int k = 0; k < DEPTH; k++) {
            const double *x = (const double *)&left[2 * k];
#pragma GCC unroll 20
            for (int i = 0; i < 20; i++)
                sums[i] = vfmaq_n_f64(sums[i], vld1q_f64(x + i % 4 * 2), right[5 * k + i / 4]);
        }
    }
    float64x2_t sum = {0};
#pragma GCC unroll 20
    for (int i = 0; i < 20; i++) sum += sums[i];
    sink = sum[0] + sum[1];
    return now() - start;
}
#else
#define PLAIN_ADD(sum, x, b) sum += x * b
static double plain_product(void) { PRODUCT(PLAIN_ADD) }
#endif

#ifdef __x86_64__
/* The instruction is spelled out, since compilers differ in whether they fuse such a sum. */
#define FUSED_ADD(sum, x, b) __asm__("vfmadd231pd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(b))
__attribute__((target("avx2,fma"))) static double fused_product(void) { PRODUCT(FUSED_ADD) }
#endif

static double product(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return fused_product();
#endif
    return plain_product();
}

/* The quicker of two runs, since the first loads the cache and wakes the vector units. */
double perfcal_arithmetic(void) {
    double first = product(), second = product();
    return first < second ? first : second;
}

/* Reads one byte of each line of a buffer that has been flushed from every cache. */
double perfcal_memory(void) {
    for (int i = 0; i < STREAM_BYTES; i += LINE) {
#if defined(__x86_64__)
        __builtin_ia32_clflush(stream + i);
#elif defined(__aarch64__)
        __asm__ volatile("dc civac, %0" ::"r"(stream + i) : "memory");
#endif
    }
#if defined(__x86_64__)
    __builtin_ia32_mfence();
#elif defined(__aarch64__)
    __asm__ volatile("dsb sy" ::: "memory");
#endif
    int sum = 0;
    double start = now();
    for (int i = 0; i < STREAM_BYTES; i += LINE) sum += ((volatile char *)stream)[i];
    sink = sum;
    return now() - start;
}
