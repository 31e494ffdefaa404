/* A solver's calls. With an argument it calls LAPACK alone, and exits with that status. */
#include <stddef.h>
#include <stdlib.h>

void dgemm_(char *, char *, int *, int *, int *, double *, double *, int *, double *, int *,
            double *, double *, int *, size_t, size_t);
void dtrsm_(char *, char *, char *, char *, int *, int *, double *, double *, int *, double *,
            int *, size_t, size_t, size_t, size_t);
void dpotrf_(char *, int *, double *, int *, int *, size_t);

static double a[64 * 64], b[64 * 64], c[64 * 64];

int main(int count, char **words) {
    int ld = 64, info;
    double one = 1;
    for (int i = 0; i < ld; i++)
        a[i * (ld + 1)] = 1;
    for (int n = 8; n <= ld; n += 4) {
        dpotrf_("L", &n, a, &ld, &info, 1);
        if (count == 1) {
            dtrsm_("R", "L", "T", "N", &ld, &n, &one, a, &ld, b, &ld, 1, 1, 1, 1);
            dgemm_("N", "T", &ld, &n, &n, &one, b, &ld, b, &ld, &one, c, &ld, 1, 1);
        }
    }
    return count == 1 ? 0 : atoi(words[1]);
}
