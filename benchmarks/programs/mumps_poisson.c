/* Solves Poisson's equation on a cube with sequential MUMPS, and prints a digest of the solution. */
#include <dmumps_c.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INITIALISE = -1, SOLVE_ALL = 6, USE_COMM_WORLD = -987654, PORD = 4, RIGHT_HAND_SIDES = 8 };

int main(int count, char **words) {
    int side = count > 1 ? atoi(words[1]) : 42, n = side * side * side, stored = 0;
    int *rows = malloc(4 * n * sizeof *rows), *columns = malloc(4 * n * sizeof *columns);
    double *values = malloc(4 * n * sizeof *values), *b = malloc(RIGHT_HAND_SIDES * n * sizeof *b);
    for (int i = 0; i < n; i++) {
        rows[stored] = columns[stored] = i + 1;
        values[stored++] = 6;
        for (int step = 1; step < n; step *= side)
            if (i / step % side) {
                rows[stored] = i + 1;
                columns[stored] = i + 1 - step;
                values[stored++] = -1;
            }
    }
    for (int i = 0; i < RIGHT_HAND_SIDES * n; i++)
        b[i] = 1 + i % 7;

    DMUMPS_STRUC_C solver = {.job = INITIALISE, .par = 1, .sym = 2, .comm_fortran = USE_COMM_WORLD};
    dmumps_c(&solver);
    solver.icntl[2] = -1;   /* no statistics */
    solver.icntl[6] = PORD; /* an ordering that is the same in every run */
    solver.n = solver.lrhs = n;
    solver.nnz = stored;
    solver.irn = rows;
    solver.jcn = columns;
    solver.a = values;
    solver.rhs = b;
    solver.nrhs = RIGHT_HAND_SIDES;
    solver.job = SOLVE_ALL;
    dmumps_c(&solver);

    uint64_t digest = 0, bits;
    for (int i = 0; i < RIGHT_HAND_SIDES * n; i++) {
        memcpy(&bits, &b[i], sizeof bits);
        digest = digest * 1000003 + bits;
    }
    printf("solution %016llx\n", (unsigned long long)digest);
    return solver.infog[0] < 0;
}
