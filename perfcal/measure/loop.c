/* Times a Fortran routine as C code would see it, with no Python between the clock and the call. */
#include <time.h>

typedef void *P;
#define EIGHT(a, i) a[i], a[i + 1], a[i + 2], a[i + 3], a[i + 4], a[i + 5], a[i + 6], a[i + 7]
#define P8 P, P, P, P, P, P, P, P

static double since(const struct timespec *start) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)(now.tv_sec - start->tv_sec) + 1e-9 * (double)(now.tv_nsec - start->tv_nsec);
}

/* The seconds of `calls` calls, with one reading of the clock. `arguments` has 32 entries, of
 * which `count` matter. A routine ignores those after its own. */
double perfcal_loop(P routine, P *arguments, int count, int calls) {
    P *a = arguments;
    struct timespec start;
    clock_gettime(CLOCK_MONOTONIC, &start);
    while (calls-- > 0) {
        if (count <= 8) ((void (*)(P8))routine)(EIGHT(a, 0));
        else if (count <= 16) ((void (*)(P8, P8))routine)(EIGHT(a, 0), EIGHT(a, 8));
        else ((void (*)(P8, P8, P8, P8))routine)(EIGHT(a, 0), EIGHT(a, 8), EIGHT(a, 16), EIGHT(a, 24));
    }
    return since(&start);
}
