/* A blocked matrix product that prints its own time. Usage: blocked N BLOCK_SIZE */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static int min(int a, int b) { return a < b ? a : b; }

static void multiply(int n, int bs, const double *a, const double *b, double *restrict c)
{
    for (int ii = 0; ii < n; ii += bs)
        for (int kk = 0; kk < n; kk += bs)
            for (int jj = 0; jj < n; jj += bs)
                for (int i = ii; i < min(ii + bs, n); i++)
                    for (int k = kk; k < min(kk + bs, n); k++)
                        for (int j = jj, end = min(jj + bs, n); j < end; j++)
                            c[i * n + j] += a[i * n + k] * b[k * n + j];
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    int n = atoi(argv[1]), bs = atoi(argv[2]);
    size_t size = (size_t)n * n;
    double *a = malloc(3 * size * sizeof *a), *b = a + size, *c = b + size;
    for (size_t i = 0; i < 3 * size; i++)
        a[i] = i % 7;

    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    multiply(n, bs, a, b, c);
    clock_gettime(CLOCK_MONOTONIC, &end);

    printf("checksum=%g\n", c[size / 2]);
    printf("time_us=%.3f\n", (end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3);
    return 0;
}
