/* A BLAS whose dgemm takes 1 + SLOWDOWN times as long as that of the library that it links. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

typedef void Gemm(void *, void *, void *, void *, void *, void *, void *, void *, void *, void *,
                  void *, void *, void *);
static Gemm *linked;

__attribute__((constructor)) static void find_linked(void) {
    linked = (Gemm *)dlsym(RTLD_NEXT, "dgemm_");
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

void dgemm_(void *transa, void *transb, void *m, void *n, void *k, void *alpha, void *a, void *lda,
            void *b, void *ldb, void *beta, void *c, void *ldc) {
    double began = now();
    linked(transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    double ended = now();
    while (now() < ended + SLOWDOWN * (ended - began)) {
    }
}
