/* An independent timer for the accuracy benchmark. It shares no code with perfcal's engine.
 *
 * Warm: packed operands, one uncounted call, then the mean of a short loop.
 * Cold: tiles cut in turn from one large matrix, after one uncounted call on other tiles.
 */
#include <stddef.h>
#include <string.h>
#include <time.h>

typedef void routine();
enum { OPERANDS = 4, SIZES = 5, ARGUMENTS = 18, RAMP_ORDER = 48, FRESH = 1 << 18 };

struct shape {
    int sizes[SIZES], rows[OPERANDS], columns[OPERANDS];
};

struct timer {
    routine *call;
    /* A character for each argument. A capital letter is a flag, 0 and 1 are scalars, i is the next
     * size, m the next matrix with its leading dimension, t likewise a triangular one, w a
     * workspace and s the status. */
    const char *arguments;
    routine *dgemm; /* if given, it runs for 2 ms before each shape */
    char *pool, *workspace;
    char *fresh; /* if given, FRESH random numbers that replace the operands after each call */
    long item_bytes, cold, ld;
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
static double run(struct timer *t, struct shape *s, int calls) {
    void *a[ARGUMENTS] = {0};
    char *p[OPERANDS], *next = t->pool, scalars[2][8];
    int ld[OPERANDS], count = 0, sizes = 0, filled = 0, order = 0, info;
    store(t, scalars[0], 0);
    store(t, scalars[1], 1);
    for (const char *c = t->arguments; *c; c++) {
        if (*c == 'm' || *c == 't') {
            int i = count++, rows = s->rows[i], columns = s->columns[i];
            ld[i] = t->cold ? t->ld : rows;
            p[i] = t->cold ? cut(t, rows, columns) : next;
            next += ((size_t)rows * columns * t->item_bytes + 1023) / 1024 * 1024;
            if (*c == 't') order = rows;
            a[filled++] = p[i];
            a[filled++] = ld + i;
        } else if (*c == '0' || *c == '1') a[filled++] = scalars[*c - '0'];
        else if (*c == 'i') a[filled++] = s->sizes + sizes++;
        else if (*c == 'w') a[filled++] = t->workspace;
        else a[filled++] = *c == 's' ? (void *)&info : (void *)c;
    }
    size_t step = (size_t)(ld[0] + 1) * t->item_bytes;
    for (int i = 0; i < order; i++) store(t, p[0] + i * step, 1);
#ifdef __x86_64__
    for (int i = 0; t->cold && i < order; i++) __builtin_ia32_clflush(p[0] + i * step);
    __builtin_ia32_mfence();
#endif
    double start = now();
    for (int i = 0; i < calls; i++)
        t->call(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12],
                a[13], a[14], a[15], a[16], a[17]);
    double seconds = now() - start;
    for (int i = 0; i < order; i++) store(t, p[0] + i * step, 1e-5);
    for (int i = 0; t->fresh && i < count; i++)
        for (long j = 0, bytes = t->item_bytes; j < s->columns[i]; j++) {
            long offset = (j + 1) * 4099 * (i + 1) % (FRESH - s->rows[i]);
            memcpy(p[i] + j * ld[i] * bytes, t->fresh + offset * bytes, s->rows[i] * bytes);
        }
    return seconds;
}

/* Some CPUs throttle their vector units after calls that mostly waited for memory. */
static void ramp_up(routine *dgemm) {
    static _Thread_local double a[RAMP_ORDER * RAMP_ORDER], c[RAMP_ORDER * RAMP_ORDER];
    int n = RAMP_ORDER;
    double one = 1;
    for (int i = 0; i < n * n; i++) a[i] = 1e-3 * i;
    for (double end = now() + 2e-3; now() < end;)
        dgemm("N", "T", &n, &n, &n, &one, a, &n, a, &n, &one, c, &n);
}

void time_round(struct timer *t, struct shape *shapes, int count, double *seconds) {
    for (int i = 0; i < count; i++) {
        if (t->dgemm) ramp_up(t->dgemm);
        double first = run(t, shapes + i, 1);
        int calls = t->cold || first > 5e-5 ? 1 : 1 + (int)(5e-5 / (first + 1e-6));
        seconds[i] = run(t, shapes + i, calls) / calls;
    }
}
