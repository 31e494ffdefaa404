/* Prints the nanoseconds of a tiny dgemm, as the mean of many calls at a thousand shapes. */
#include <stdio.h>
#include <time.h>

void dgemm_(const char *, const char *, int *, int *, int *, double *, double *, int *, double *,
            int *, double *, double *, int *);

int main(void) {
    static double a[100], b[100], c[100], one = 1;
    int calls = 1000000, ld = 10;
    struct timespec start, end;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    for (int i = 0; i < calls; i++) {
        int m = 1 + i % 10, n = 1 + i / 10 % 10, k = 1 + i / 100 % 10;
        dgemm_("N", "N", &m, &n, &k, &one, a, &ld, b, &ld, &one, c, &ld);
    }
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
    printf("%f\n", (1e9 * (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec)) / calls);
    return 0;
}
