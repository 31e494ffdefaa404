/* An independent timer for the accuracy benchmark. It shares no code with perfcal's engine.
 *
 * Warm: packed operands, one uncounted call, then the mean of a short loop.
 * Cold: tiles cut in turn from one large matrix, after one uncounted call on other tiles.
 */
#include <stddef.h>
#include <time.h>

enum family { GEMM, TRSM, SYRK, POTRF };
typedef void routine();

struct timer {
    routine *call;
    int family, item_bytes, cold, ld;
    char *pool;
    long columns; /* of the pool, which is `ld` rows high */
    long row, column, width; /* where the next cold tile is cut */
};

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

static void store(const struct timer *t, char *at, double value) {
    if (t->item_bytes == 4) *(float *)at = (float)value;
    else *(double *)at = value;
}

static char *cut(struct timer *t, int rows, int columns) {
    if (t->row + rows > t->ld || t->column + columns > t->columns) {
        t->column += t->width;
        t->row = t->width = 0;
        if (t->column + columns > t->columns) t->column = 0;
    }
    char *tile = t->pool + (t->column * t->ld + t->row) * t->item_bytes;
    t->row += (rows + 63) / 32 * 32;
    if (columns > t->width) t->width = columns;
    return tile;
}

/* Gives the seconds of `calls` calls. The pool's entries are small, so a unit diagonal keeps
 * trsm and potrf near the identity however often they are repeated. */
static double run(struct timer *t, int m, int n, int k, int calls) {
    int f = t->family, rows[3] = {m, n, m}, columns[3] = {k, k, n}, ld[3];
    int count = f == GEMM ? 3 : f == POTRF ? 1 : 2, info;
    if (f == TRSM) rows[0] = columns[0] = columns[1] = n, rows[1] = m;
    if (f == SYRK) rows[0] = columns[1] = n;
    if (f == POTRF) rows[0] = columns[0] = n;
    char *p[3], *next = t->pool, one[8];
    for (int i = 0; i < count; i++) {
        ld[i] = t->cold ? t->ld : rows[i];
        p[i] = t->cold ? cut(t, rows[i], columns[i]) : next;
        next += ((size_t)rows[i] * columns[i] * t->item_bytes + 1023) / 1024 * 1024;
    }
    store(t, one, 1);
    size_t step = (size_t)(ld[0] + 1) * t->item_bytes;
    int triangular = f == TRSM || f == POTRF;
    for (int i = 0; triangular && i < n; i++) store(t, p[0] + i * step, 1);
#ifdef __x86_64__
    for (int i = 0; triangular && t->cold && i < n; i++) __builtin_ia32_clflush(p[0] + i * step);
    __builtin_ia32_mfence();
#endif
    double start = now();
    for (int i = 0; i < calls; i++) {
        if (f == GEMM) t->call("N", "T", &m, &n, &k, one, p[0], ld, p[1], ld + 1, one, p[2], ld + 2);
        if (f == TRSM) t->call("R", "L", "T", "N", &m, &n, one, p[0], ld, p[1], ld + 1);
        if (f == SYRK) t->call("L", "N", &n, &k, one, p[0], ld, one, p[1], ld + 1);
        if (f == POTRF) t->call("L", &n, p[0], ld, &info);
    }
    double seconds = now() - start;
    for (int i = 0; triangular && i < n; i++) store(t, p[0] + i * step, 1e-5);
    return seconds;
}

void time_round(routine *call, int family, int item_bytes, int cold, char *pool, int ld,
                long columns, const int *shapes, int count, double *seconds) {
    struct timer t = {call, family, item_bytes, cold, ld, pool, columns, 0, 0, 0};
    for (int i = 0; i < count; i++, shapes += 3) {
        double first = run(&t, shapes[0], shapes[1], shapes[2], 1);
        int calls = cold || first > 5e-5 ? 1 : 1 + (int)(5e-5 / (first + 1e-6));
        seconds[i] = run(&t, shapes[0], shapes[1], shapes[2], calls) / calls;
    }
}
