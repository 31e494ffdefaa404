/* The solves and updates of a tiled and of a supernodal Cholesky factorisation. It times each call
 * itself, and prints its kind, kernel, m, n, k and seconds. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

void dgemm_(char *, char *, int *, int *, int *, double *, double *, int *, double *, int *,
            double *, double *, int *, size_t, size_t);
void dtrsm_(char *, char *, char *, char *, int *, int *, double *, double *, int *, double *,
            int *, size_t, size_t, size_t, size_t);

static int ld = 2100;
static double one = 1, minus_one = -1, *matrix;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double *at(int row, int column) { return matrix + row + (size_t)column * ld; }

/* Solve for m rows below the diagonal block of order k at `first`, and update n columns with them. */
static void step(const char *kind, int first, int m, int n, int k) {
    double *below = at(first + k, first), start = now();
    dtrsm_("R", "L", "T", "N", &m, &k, &one, at(first, first), &ld, below, &ld, 1, 1, 1, 1);
    double solved = now();
    dgemm_("N", "T", &m, &n, &k, &minus_one, below, &ld, below, &ld, &one, at(first + k, first + k),
           &ld, 1, 1);
    double updated = now();
    printf("%s trsm %d %d 1 %g\n", kind, m, k, solved - start);
    printf("%s gemm %d %d %d %g\n", kind, m, n, k, updated - solved);
}

int main(void) {
    matrix = malloc(sizeof *matrix * ld * ld);
    for (int i = 0; i < ld * ld; i++)
        matrix[i] = i % (ld + 1) ? 1e-5 * (1 + rand() % 100) : 1;
    for (int tile = 128; tile <= 512; tile += 64)
        for (int first = 0; first < 3 * 256; first += 256)
            step("tiles", first, tile, tile, tile);
    for (int panel = 0; panel < 60; panel++) {
        int n = 32 + rand() % 225, k = 32 + rand() % 225, m = 256 + rand() % 1300;
        step("panels", rand() % (ld - m - k), m, n, k);
    }
}
