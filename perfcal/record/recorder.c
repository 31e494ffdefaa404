/* The recorder: an LD_AUDIT library that counts and times a program's BLAS and LAPACK calls.
 *
 * When the dynamic linker has mapped a library, and before it binds anything to it, we point each
 * BLAS symbol in that library's own symbol table at a stub. So we see every kind of binding: the
 * PLT, dlsym, and the tables of function pointers that f2py builds, of which la_symbind is not told.
 *
 *     caller -> stub i -> enter -> before_call, targets[i], after_call -> the store
 *                           '-> straight to targets[i], inside another call
 *
 * `store.py` generates forms.h, with the limits and the signatures.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sched.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* One interface of a routine. `Form` in routines.py explains the fields. */
struct form {
    const char *symbol, *letters;
    uint16_t routine;
    uint8_t words, lengths, is_c, is_double, group_count_at, returns_complex;
};
#include "forms.h" /* FORMS, sorted by symbol */
#include "loader.h"
#include "store.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define TEXT(value) #value
#define NUMBER(macro) TEXT(macro)
#define FOR_ASSEMBLY __attribute__((used, visibility("hidden")))

/* ---- Libraries ---- */

enum query { THREADS, VERSION, VERSION_INTO, CORE_TYPE, CORE_NUMBER, INITIALISE, IS_THREADED, QUERIES };
static const struct {
    const char *symbol, *vendor;
    enum query query;
} QUERY_SYMBOLS[] = {
    {"openblas_get_num_threads", "openblas", THREADS},
    {"openblas_get_config", "openblas", VERSION},
    {"openblas_get_corename", "openblas", CORE_TYPE},
    {"bli_thread_get_num_threads", "blis", THREADS},
    {"bli_info_get_version_str", "blis", VERSION},
    {"bli_arch_string", "blis", CORE_TYPE},
    {"bli_arch_query_id", "blis", CORE_NUMBER},
    {"bli_init", "blis", INITIALISE},
    {"bli_info_get_enable_threading", "blis", IS_THREADED},
    {"MKL_Get_Max_Threads", "mkl", THREADS},
    {"MKL_Get_Version_String", "mkl", VERSION_INTO},
};
#define ASK(library, query, Result, ...) ((Result(*)(__VA_ARGS__))(library)->queries[query])

static struct library {
    struct link_map *map; /* null if the place is free */
    /* Itself, or the library that it leaves its threads to: Debian's libblas.so.3 and
     * liblapack.so.3 need libopenblas. Null if there is none. */
    struct library *engine;
    void *queries[QUERIES];
    const char *vendor;
    uint64_t ready_at; /* when its first call ended, or 0 */
    uint16_t number;   /* in the store */
    char is_identified, is_serial, has_dgemm, is_from_start;
    char path[PATH_BYTES];
} libraries[MAX_LIBRARIES];
static int has_started; /* whether the libraries that the program starts with are all loaded */

/* The BLAS that a LAPACK or a CBLAS calls: the program's first, or else one that it needs. */
static const struct library *blas_of(const struct library *library) {
    for (int i = 0; i < MAX_LIBRARIES && !library->has_dgemm; i++) {
        const struct library *each = &libraries[i];
        if (each->map && each->has_dgemm && (each->is_from_start || depends_on(library->map, each->map)))
            return each;
    }
    return library;
}

/* A library that states no version of its own may be one that forwards to another. */
static int states_version(const struct library *library) {
    return library->queries[VERSION] || library->queries[VERSION_INTO];
}

static void describe_engine(struct library *engine, struct identity *identity) {
    if (engine->queries[INITIALISE]) /* with BLIS_ARCH_TYPE set, BLIS aborts if asked before this */
        ASK(engine, INITIALISE, void, void)();
    engine->is_serial = engine->queries[IS_THREADED] && !ASK(engine, IS_THREADED, int, void)();
    copy_text(identity->vendor, engine->vendor, TEXT_BYTES);
    if (engine->queries[VERSION])
        copy_text(identity->version, ASK(engine, VERSION, char *, void)(), TEXT_BYTES);
    if (engine->queries[VERSION_INTO])
        ASK(engine, VERSION_INTO, void, char *, int)(identity->version, TEXT_BYTES - 1);
    int core = engine->queries[CORE_NUMBER] ? ASK(engine, CORE_NUMBER, int, void)() : 0;
    if (engine->queries[CORE_TYPE])
        copy_text(identity->core_type, ASK(engine, CORE_TYPE, char *, int)(core), TEXT_BYTES);
}

/* Enter a library in the store, after a call has made it ready. The libraries answer in static
 * buffers, so one thread asks at a time. The wait has a limit, as a fork may copy a held lock. */
static void identify(struct library *library) {
    static char is_locked;
    static struct identity identity;
    uint64_t deadline = now() + 1000000000;
    while (__atomic_exchange_n(&is_locked, 1, __ATOMIC_ACQUIRE) && now() < deadline)
        sched_yield();
    if (!library->is_identified) {
        memset(&identity, 0, sizeof identity);
        copy_text(identity.path, library->path, PATH_BYTES);
        copy_text(identity.blas_path, blas_of(library)->path, PATH_BYTES);
        if (library->engine)
            describe_engine(library->engine, &identity);
        library->number = library_number(&identity);
        __atomic_store_n(&library->is_identified, 1, __ATOMIC_RELEASE);
    }
    __atomic_store_n(&is_locked, 0, __ATOMIC_RELEASE);
}

/* Mark the libraries if this process has now used the thread pools of two. */
static void note_thread_pool(const struct library *library) {
    static const struct library *first;
    if (!first || !first->map)
        first = library;
    if (first->engine != library->engine && !store->libraries[library->number].has_rival_pool) {
        store->libraries[first->number].has_rival_pool = 1;
        store->libraries[library->number].has_rival_pool = 1;
    }
}

/* Fill in the library that served a call, and its count of threads. */
static void attribute(struct call *call, struct library *library) {
    if (!__atomic_load_n(&library->is_identified, __ATOMIC_ACQUIRE))
        identify(library);
    call->library = library->number;
    if (!library->engine)
        return;
    int threads = library->engine->is_serial ? 1 : ASK(library->engine, THREADS, int, void)();
    call->threads = threads < 0 ? 1 : threads; /* BLIS's -1 is its default */
    if (threads > 1)
        note_thread_pool(library);
}

/* Whether a call began before any other had ended. All such threads wait for the library to start. */
static int is_first_call(struct library *library, uint64_t start, uint64_t end) {
    uint64_t ready_at = __atomic_load_n(&library->ready_at, __ATOMIC_RELAXED);
    return (!ready_at && CLAIM(library->ready_at, ready_at, end)) || start < ready_at;
}

/* ---- Reading a call's arguments ---- */

#define MAX_HOOKS 65536 /* MKL takes about 9,000 in each of two libraries */

static struct hook {
    struct library *library;
    const struct form *form;
    const char *symbol;
    uintptr_t resolver; /* of an IFUNC symbol */
    char is_used, is_64_bit;
    signed char hidden_result; /* whether a complex result is the first argument; -1 if unknown */
} hooks[MAX_HOOKS];
FOR_ASSEMBLY uintptr_t targets[MAX_HOOKS]; /* 0 for an IFUNC symbol that is not yet resolved */

/* How one call's integers are read. In a grouped batch each argument is an array, by group. */
struct reading {
    char by_value, is_wide;
    int64_t group;
};

/* The low half of a 64-bit integer reads as a 32-bit one, so a library's width need not be known. */
static inline int64_t integer(struct reading how, uintptr_t word) {
    if (how.by_value)
        return how.is_wide ? (int64_t)word : (int32_t)word;
    return how.is_wide ? ((int64_t *)word)[how.group] : ((int32_t *)word)[how.group];
}

/* By its bits, since comparing a signalling NaN would raise the program's exception flag. */
static inline int is_zero(const void *reals, int64_t at, int is_double) {
    return is_double ? !(((const uint64_t *)reals)[at] << 1) : !(((const uint32_t *)reals)[at] << 1);
}

static inline uint32_t greater(uint32_t so_far, int64_t stride) {
    return (uint32_t)llabs(stride) > so_far ? (uint32_t)llabs(stride) : so_far;
}

/* Describe a call from its arguments. Returns 0 for a workspace query or an invalid size. */
static inline __attribute__((always_inline)) int
describe(const struct form *form, struct reading how, const uintptr_t *word, const uint64_t *reals,
         struct call *call, struct strides *strides, const int32_t **found_count) {
    uint8_t *flag = call->flags;
    int64_t *size = call->sizes;
    struct strides found = {0};
    *call = (struct call){.form = form - FORMS};
    for (const char *letter = form->letters; *letter; letter++, word++) {
        if (*letter == '.') {
            continue;
        } else if (*letter == 'n') {
            if ((*size++ = integer(how, *word)) < 0)
                return 0;
        } else if (*letter == 'l') {
            found.ld = greater(found.ld, integer(how, *word));
        } else if (*letter == 'f') {
            /* An array of CBLAS constants has four bytes for each. */
            *flag++ = how.by_value ? *word : ((uint8_t *)*word)[how.group * (form->is_c ? 4 : 1)];
        } else if (*letter == 'v') {
            found.inc = greater(found.inc ?: 1, integer(how, *word));
        } else if (*letter == 'o') {
            call->row_major = (int32_t)*word == 101;
        } else if (*letter == 'e') {
            *found_count = (int32_t *)*word;
        } else if (*letter == 'w') {
            if (integer(how, *word) < 0)
                return 0;
        } else if (*letter == 'b') {
            call->zero_beta = is_zero((void *)*word, how.group, form->is_double);
        } else if (*letter == 'z') {
            call->zero_beta = is_zero((void *)*word, 2 * how.group, form->is_double) &&
                              is_zero((void *)*word, 2 * how.group + 1, form->is_double);
        } else { /* beta is in a floating-point register, and takes no word */
            call->zero_beta = is_zero(&reals[*letter - '0'], 0, form->is_double);
            word--;
        }
    }
    call->strided = found.inc > 1;
    *strides = found;
    return 1;
}

/* Whether a grouped batch's integers are wide. Their second 32 bits then are the high half of the
 * first group's, which is 0. Otherwise they are the second group's, and no leading dimension is 0. */
static int has_wide_groups(const struct form *form, const uintptr_t *word) {
    for (const char *letter = form->letters; *letter; letter++, word++)
        if ((*letter == 'l' || *letter == 'n') && ((int32_t *)*word)[1])
            return 0;
    return 1;
}

static uint64_t group_work(const struct call *call) {
    uint64_t work = 1;
    for (int i = 0; i < MAX_SIZES; i++)
        work *= call->sizes[i] ?: 1;
    return work;
}

/* Each group of a batch counts as a call, with a share of the time by the product of its sizes. */
static void count_groups(const struct hook *hook, struct library *server, const uintptr_t *word,
                         uint64_t start, uint64_t end, int is_first) {
    const struct form *form = hook->form;
    int64_t groups = integer((struct reading){.by_value = form->is_c}, word[form->group_count_at]);
    struct reading how = {.is_wide = hook->is_64_bit || (groups > 1 && has_wide_groups(form, word))};
    struct call call;
    struct strides strides;
    const int32_t *unused;
    uint64_t left = 0;
    for (how.group = 0; how.group < groups; how.group++) {
        if (!describe(form, how, word, NULL, &call, &strides, &unused))
            return;
        left += group_work(&call);
    }
    for (how.group = 0; how.group < groups; how.group++) {
        describe(form, how, word, NULL, &call, &strides, &unused);
        uint64_t share = (unsigned __int128)(end - start) * group_work(&call) / (left ?: 1);
        left -= group_work(&call);
        attribute(&call, server);
        count_call(&call, strides, start, start + share, is_first);
        start += share;
    }
}

/* Intel's Fortran and f2c return a complex number through a hidden first argument, and MKL chooses
 * at run time. So we ask for an empty dot product with arguments that are valid either way. The
 * first reads as a length of 0 or less, and is overwritten if it takes the result. */
static int probe_hidden_result(uintptr_t target) {
    uint64_t first[2] = {0xffffffff00000000, 0}, zero[2] = {0, 0};
    ((void (*)(void *, void *, void *, void *, void *, void *))target)(first, zero, zero, zero, zero, zero);
    return first[0] != 0xffffffff00000000;
}

/* ---- Passing a call on ---- */

/* The call that is in progress on this thread. Any that lies deeper in the stack is an inner one. */
FOR_ASSEMBLY __thread __attribute__((tls_model("initial-exec"))) struct {
    uintptr_t ignored_below; /* `depth`, or 0 while inner calls may show who serves this one */
    uintptr_t depth;
    const struct hook *server;
} outer;

static void end_outer_call(void) {
    outer.ignored_below = outer.depth = 0;
}

/* What `enter` keeps on the stack. It pops the first words into registers, which leaves the others
 * where the target expects them. The caller's own lie two words above the frame. */
#define MAX_REALS 8
#define REALS_AT (8 * MAX_WORDS)
#define FRAME_BYTES (REALS_AT + 8 * MAX_REALS + 8 * MAX_GROUPED_WORDS + 96)
struct frame {
    uintptr_t words[MAX_WORDS];
    uint64_t reals[MAX_REALS];
    uintptr_t grouped[MAX_GROUPED_WORDS]; /* a copy, as the target may overwrite its arguments */
    const struct hook *hook;              /* null for an inner call */
    const int32_t *found_count;           /* where an eigensolver leaves its size k */
    uint64_t start, is_counted;
    struct call call;
    struct strides strides;
};
_Static_assert(sizeof(struct frame) <= FRAME_BYTES && FRAME_BYTES % 16 == 0, "the frame's size");

#if defined(__x86_64__)
#define REGISTER_WORDS 6
#elif defined(__aarch64__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define REGISTER_WORDS 8
#else
#error "the recorder runs on x86-64 and AArch64 only"
#endif
#define SMALLEST_PAGE 4096

/* Read only the words that the routine has, since the caller may be at the very top of its stack.
 * C callers often leave out the lengths of the flags, so those are not read from a further page. */
static void copy_stack_words(struct frame *frame, const struct form *form) {
    const volatile uintptr_t *word = (uintptr_t *)((char *)frame + FRAME_BYTES) + 2;
    int at = REGISTER_WORDS;
    for (; at < form->words; at++)
        frame->words[at] = *word++;
    for (; at < form->words + form->lengths; at++)
        frame->words[at] = (uintptr_t)word % SMALLEST_PAGE ? *word++ : 1;
}

/* A library that calls the same routine in another one, as Julia's does, only forwards the call. */
static void follow(const struct hook *hook) {
    int is_forwarded = hook->form->routine == outer.server->form->routine;
    if (is_forwarded)
        outer.server = hook;
    if (!is_forwarded || states_version(hook->library))
        outer.ignored_below = outer.depth;
}

/* Returns the routine to call. */
FOR_ASSEMBLY uintptr_t before_call(struct frame *frame, uint32_t number) {
    struct hook *hook = &hooks[number];
    const struct form *form = hook->form;
    uintptr_t depth = (uintptr_t)frame + FRAME_BYTES;
    copy_stack_words(frame, form);
    if (!targets[number]) /* a resolver cannot run when its library is hooked, before relocation */
        targets[number] = ((uintptr_t(*)(uint64_t))hook->resolver)(getauxval(AT_HWCAP));
    if (depth < outer.depth) {
        if (!outer.ignored_below)
            follow(hook);
        frame->hook = NULL;
        return targets[number];
    }
    frame->hook = hook;
    outer.depth = depth;
    if (hook->hidden_result < 0) {
        outer.ignored_below = depth;
        hook->hidden_result = probe_hidden_result(targets[number]);
    }
    outer.server = hook;
    outer.ignored_below = states_version(hook->library) ? depth : 0;
    if (form->group_count_at) {
        memcpy(frame->grouped, frame->words, sizeof frame->grouped);
    } else {
        struct reading how = {.by_value = form->is_c, .is_wide = hook->is_64_bit};
        const uintptr_t *words = frame->words + hook->hidden_result;
        frame->found_count = NULL;
        frame->is_counted = describe(form, how, words, frame->reals, &frame->call, &frame->strides,
                                     &frame->found_count);
    }
    frame->start = now();
    return targets[number];
}

FOR_ASSEMBLY void after_call(struct frame *frame) {
    if (!frame->hook)
        return;
    uint64_t end = now();
    struct library *server = (outer.server ?: frame->hook)->library;
    end_outer_call();
    int is_first = is_first_call(server, frame->start, end);
    if (frame->hook->form->group_count_at) {
        count_groups(frame->hook, server, frame->grouped, frame->start, end, is_first);
    } else if (frame->is_counted) {
        /* The one size before it is n. A call that failed may have left anything there. */
        if (frame->found_count && (uint32_t)*frame->found_count <= frame->call.sizes[0])
            frame->call.sizes[1] = *frame->found_count;
        attribute(&frame->call, server);
        count_call(&frame->call, frame->strides, frame->start, end, is_first);
    }
}

/* The personality routine of `enter`: an exception, as Octave's xerbla throws, ends the call. */
FOR_ASSEMBLY int unwind_call(int version, int actions) {
    enum { CLEANUP_PHASE = 2, CONTINUE_UNWINDING = 8 };
    (void)version;
    if (actions & CLEANUP_PHASE)
        end_outer_call();
    return CONTINUE_UNWINDING;
}

/* `enter` passes on every register that may hold an argument or a result, whatever its type. */
#define STUB_BYTES 16
#if defined(__x86_64__)
#define STUB "endbr64\n mov $stub_number, %r11d\n jmp enter\n"
#define ENTER                                                                                     \
    "mov outer@gottpoff(%rip), %r10\n cmp %fs:(%r10), %rsp\n jae 1f\n"                            \
    "lea targets(%rip), %r10\n mov (%r10,%r11,8), %r10\n test %r10, %r10\n jz 1f\n jmp *%r10\n"   \
    "1: push %rbp\n .cfi_def_cfa_offset 16\n .cfi_offset %rbp, -16\n"                             \
    "mov %rsp, %rbp\n .cfi_def_cfa_register %rbp\n"                                               \
    "sub $frame_bytes - 48, %rsp\n .irp r, r9, r8, rcx, rdx, rsi, rdi\n push %\\r\n .endr\n"      \
    ".irp i, 0, 1, 2, 3, 4, 5, 6, 7\n movq %xmm\\i, reals_at + 8 * \\i(%rsp)\n .endr\n"           \
    "mov %rsp, %rdi\n mov %r11d, %esi\n call before_call\n"                                       \
    ".irp i, 0, 1, 2, 3, 4, 5, 6, 7\n movq reals_at + 8 * \\i(%rsp), %xmm\\i\n .endr\n"           \
    ".irp r, rdi, rsi, rdx, rcx, r8, r9\n pop %\\r\n .endr\n call *%rax\n"                        \
    "sub $48, %rsp\n mov %rax, (%rsp)\n mov %rdx, 8(%rsp)\n"                                      \
    "movq %xmm0, 16(%rsp)\n movq %xmm1, 24(%rsp)\n mov %rsp, %rdi\n call after_call\n"            \
    "mov (%rsp), %rax\n mov 8(%rsp), %rdx\n movq 16(%rsp), %xmm0\n movq 24(%rsp), %xmm1\n"        \
    "leave\n .cfi_def_cfa %rsp, 8\n ret\n"
#else
#define STUB "hint 34\n movz x16, #stub_number\n b enter\n"
#define REALS(move)                                                                               \
    move " d0, d1, [sp, #reals_at]\n" move " d2, d3, [sp, #reals_at + 16]\n"                      \
    move " d4, d5, [sp, #reals_at + 32]\n" move " d6, d7, [sp, #reals_at + 48]\n"
#define ENTER                                                                                     \
    "mrs x17, tpidr_el0\n adrp x9, :gottprel:outer\n ldr x9, [x9, #:gottprel_lo12:outer]\n"       \
    "ldr x9, [x17, x9]\n cmp sp, x9\n b.hs 1f\n adrp x17, targets\n add x17, x17, :lo12:targets\n" \
    "ldr x17, [x17, x16, lsl #3]\n cbz x17, 1f\n br x17\n"                                        \
    "1: stp x29, x30, [sp, #-16]!\n .cfi_def_cfa_offset 16\n .cfi_offset 29, -16\n"               \
    ".cfi_offset 30, -8\n mov x29, sp\n .cfi_def_cfa_register 29\n sub sp, sp, #frame_bytes\n"    \
    "stp x0, x1, [sp]\n stp x2, x3, [sp, #16]\n stp x4, x5, [sp, #32]\n stp x6, x7, [sp, #48]\n"  \
    REALS("stp") "mov x0, sp\n mov x1, x16\n bl before_call\n mov x17, x0\n" REALS("ldp")         \
    "ldp x0, x1, [sp], #16\n ldp x2, x3, [sp], #16\n ldp x4, x5, [sp], #16\n"                     \
    "ldp x6, x7, [sp], #16\n blr x17\n"                                                           \
    "stp x0, x1, [sp, #-64]!\n stp d0, d1, [sp, #16]\n mov x0, sp\n bl after_call\n"              \
    "ldp x0, x1, [sp]\n ldp d0, d1, [sp, #16]\n mov sp, x29\n ldp x29, x30, [sp], #16\n"          \
    ".cfi_def_cfa 31, 0\n .cfi_restore 29\n .cfi_restore 30\n ret\n"
#endif
__asm__(".pushsection .text\n"
        ".set frame_bytes, " NUMBER(FRAME_BYTES) "\n .set reals_at, " NUMBER(REALS_AT) "\n"
        ".balign 16\n enter: .cfi_startproc\n .cfi_personality 0x1b, unwind_call\n" ENTER
        ".cfi_endproc\n .balign 16\n stubs: .cfi_startproc\n .set stub_number, 0\n"
        ".rept " NUMBER(MAX_HOOKS) "\n" STUB ".balign 16\n .set stub_number, stub_number + 1\n .endr\n"
        ".cfi_endproc\n .popsection");
extern __attribute__((visibility("hidden"))) const char stubs[];

/* ---- Functions of the C library that must know of the recorder ---- */

static void (*real_longjmp)(void *, int), (*real_longjmp_chk)(void *, int);
static int (*real_setcontext)(const void *);
static int (*real_dladdr)(const void *, Dl_info *);
static int (*real_dladdr1)(const void *, Dl_info *, void **, int);

/* An error handler that jumps, as R's and Julia's do, ends the call in progress. */
static void our_longjmp(void *place, int value) {
    end_outer_call();
    real_longjmp(place, value);
}

static void our_longjmp_chk(void *place, int value) {
    end_outer_call();
    real_longjmp_chk(place, value);
}

static int our_setcontext(const void *place) {
    end_outer_call();
    return real_setcontext(place);
}

/* A stub's address stands for its routine, so that a program finds the BLAS that it uses. */
static const void *routine_at(const void *address) {
    uintptr_t number = ((uintptr_t)address - (uintptr_t)stubs) / STUB_BYTES;
    return number < MAX_HOOKS ? (void *)(targets[number] ?: hooks[number].resolver) : address;
}

static int with_name(int found, const void *address, Dl_info *info) {
    if (found && routine_at(address) != address) {
        uintptr_t number = ((const char *)address - stubs) / STUB_BYTES;
        info->dli_sname = hooks[number].symbol;
        info->dli_saddr = (void *)(stubs + number * STUB_BYTES);
    }
    return found;
}

static int our_dladdr(const void *address, Dl_info *info) {
    return with_name(real_dladdr(routine_at(address), info), address, info);
}

static int our_dladdr1(const void *address, Dl_info *info, void **more, int wanted) {
    return with_name(real_dladdr1(routine_at(address), info, more, wanted), address, info);
}

static const struct {
    const char *symbol;
    void *ours, *real;
} REPLACED[] = {
    {"longjmp", our_longjmp, &real_longjmp},
    {"_longjmp", our_longjmp, &real_longjmp},
    {"siglongjmp", our_longjmp, &real_longjmp},
    {"__longjmp_chk", our_longjmp_chk, &real_longjmp_chk},
    {"setcontext", our_setcontext, &real_setcontext},
    {"dladdr", our_dladdr, &real_dladdr},
    {"dladdr1", our_dladdr1, &real_dladdr1},
};

static int is_defined(const ElfW(Sym) *symbol, int type) {
    return symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == type;
}

static void hook_c_library(const struct link_map *map) {
    ElfW(Sym) *symbols = dynamic_table(map, DT_SYMTAB), *end = symbols + symbol_count(map);
    const char *names = dynamic_table(map, DT_STRTAB);
    if (protect_symbols(map, 1))
        return;
    for (ElfW(Sym) *each = symbols; each < end; each++)
        for (size_t i = 0; i < LENGTH(REPLACED) && is_defined(each, STT_FUNC); i++) {
            uintptr_t *real = REPLACED[i].real, address = map->l_addr + each->st_value;
            if (!compare_texts(names + each->st_name, REPLACED[i].symbol) && (!*real || *real == address)) {
                *real = address;
                each->st_value = (uintptr_t)REPLACED[i].ours - map->l_addr;
            }
        }
    protect_symbols(map, 0);
}

/* ---- Hooking a library ---- */

static int strip_suffix(char *name, size_t *length, const char *suffix) {
    size_t cut = strlen(suffix);
    int found = *length > cut && !compare_texts(name + *length - cut, suffix);
    name[*length -= found ? cut : 0] = 0;
    return found;
}

static int by_symbol(const void *name, const void *form) {
    return compare_texts(name, ((const struct form *)form)->symbol);
}

struct symbol {
    const struct form *form; /* null unless it is a routine */
    int query;               /* its place in QUERY_SYMBOLS, or -1 */
    char is_64_bit;
    char is_bare; /* as `dcopy` and `DCOPY` are, which may be unrelated functions */
};

/* Read a name such as dgemm_, DGEMM, cblas_dgemm or scipy_dgemm_64_. */
static struct symbol parse_symbol(const ElfW(Sym) *symbol, const char *names) {
    struct symbol found = {.query = -1};
    if (!is_defined(symbol, STT_FUNC) && !is_defined(symbol, STT_GNU_IFUNC))
        return found;
    const char *text = names + symbol->st_name;
    char name[48];
    size_t length = copy_text(name, after_prefix(text, "scipy_") ?: text, sizeof name);
    found.is_64_bit = strip_suffix(name, &length, "64_") || strip_suffix(name, &length, "_64");
    for (size_t i = 0; i < LENGTH(QUERY_SYMBOLS) && is_defined(symbol, STT_FUNC); i++)
        if (!compare_texts(name, QUERY_SYMBOLS[i].symbol))
            found.query = i;
    int is_c = after_prefix(name, "cblas_") || after_prefix(name, "LAPACKE_");
    if (!is_c) {
        found.is_bare = !strip_suffix(name, &length, "_") && !found.is_64_bit;
        for (char *each = name; *each; each++)
            if (*each >= 'A' && *each <= 'Z')
                *each += 'a' - 'A', found.is_bare = 1;
    }
    if (is_c || name[0] == 's' || name[0] == 'd' || name[0] == 'c' || name[0] == 'z' || name[0] == 'i')
        found.form = bsearch(name, FORMS, LENGTH(FORMS), sizeof *FORMS, by_symbol);
    if (found.form && found.form->is_c != is_c)
        found.form = NULL;
    return found;
}

static int hooks_made; /* the hooks past this number have never been used */

/* The number of a new hook, or -1 if none is free. Freed ones come last, for late callers. */
static int add_hook(struct hook hook, const ElfW(Sym) *symbol, uintptr_t address) {
    static int reused;
    int number = hooks_made < MAX_HOOKS ? hooks_made++ : -1;
    for (int tried = 0; number < 0 && tried < MAX_HOOKS; tried++, reused = (reused + 1) % MAX_HOOKS)
        number = hooks[reused].is_used ? -1 : reused;
    if (number >= 0) {
        hook.resolver = is_defined(symbol, STT_GNU_IFUNC) ? address : 0;
        targets[number] = hook.resolver ? 0 : address;
        hooks[number] = hook;
    }
    return number;
}

/* Bare names are hooked in a second pass, where the library has the routine by its usual name. */
static void hook_routines(struct library *library) {
    static int latest[LENGTH(FORMS)][2]; /* one more than the number of a form's hook, by width */
    const struct link_map *map = library->map;
    ElfW(Sym) *symbols = dynamic_table(map, DT_SYMTAB), *end = symbols + symbol_count(map);
    const char *names = dynamic_table(map, DT_STRTAB);
    memset(latest, 0, sizeof latest);
    for (int bare = 0, has_bare = 0; bare <= has_bare; bare++)
        for (ElfW(Sym) *each = symbols; each < end; each++) {
            struct symbol found = parse_symbol(each, names);
            has_bare |= found.form && found.is_bare;
            if (!found.form || found.is_bare != bare)
                continue;
            int *known = &latest[found.form - FORMS][(int)found.is_64_bit], number = *known - 1;
            uintptr_t address = map->l_addr + each->st_value;
            if (bare && !*known)
                continue;
            struct hook hook = {library, found.form, names + each->st_name, .is_used = 1,
                                .is_64_bit = found.is_64_bit,
                                .hidden_result = -found.form->returns_complex};
            if (!*known || targets[number] != address) /* aliases share a hook */
                number = add_hook(hook, each, address);
            if (number < 0) {
                ADD(store->unhooked, 1);
                continue;
            }
            *known = number + 1;
            each->st_value = (uintptr_t)stubs + number * STUB_BYTES - map->l_addr;
            each->st_info = ELF64_ST_INFO(ELF64_ST_BIND(each->st_info), STT_FUNC);
        }
}

static void find_engines(void) {
    for (int has_changed = 1; has_changed--;)
        for (struct library *each = libraries; each < libraries + MAX_LIBRARIES; each++)
            for (int i = 0; i < MAX_LIBRARIES && each->map && !each->engine; i++)
                if (libraries[i].map && libraries[i].engine && depends_on(each->map, libraries[i].map)) {
                    each->engine = libraries[i].engine;
                    has_changed = 1;
                }
}

static void hook_library(struct link_map *map) {
    static struct library found;
    const ElfW(Sym) *symbols = dynamic_table(map, DT_SYMTAB), *end = symbols + symbol_count(map);
    const char *names = dynamic_table(map, DT_STRTAB);
    size_t routines = 0;
    found = (struct library){.map = map, .is_from_start = !has_started};
    for (const ElfW(Sym) *each = symbols; each < end; each++) {
        struct symbol symbol = parse_symbol(each, names);
        routines += symbol.form && !symbol.is_bare;
        found.has_dgemm |= symbol.form && !symbol.is_bare && !compare_texts(symbol.form->symbol, "dgemm");
        /* A library that imitates several vendors is asked in the words of one. */
        if (symbol.query >= 0 && (!found.vendor || !compare_texts(found.vendor, QUERY_SYMBOLS[symbol.query].vendor))) {
            found.vendor = QUERY_SYMBOLS[symbol.query].vendor;
            found.queries[QUERY_SYMBOLS[symbol.query].query] = (void *)(map->l_addr + each->st_value);
        }
    }
    if (!routines && !found.queries[THREADS])
        return;
    struct library *library = libraries;
    while (library < libraries + MAX_LIBRARIES && library->map)
        library++;
    if (library == libraries + MAX_LIBRARIES || protect_symbols(map, 1)) {
        ADD(store->unhooked, routines);
        return;
    }
    /* Through the kernel, since `realpath` uses the string functions that valgrind would report. */
    char link[32];
    int file = open(map->l_name, O_PATH | O_CLOEXEC);
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, found.path, PATH_BYTES - 1) < 0)
        copy_text(found.path, map->l_name, PATH_BYTES);
    close(file);
    *library = found;
    library->engine = found.queries[THREADS] ? library : NULL;
    hook_routines(library);
    protect_symbols(map, 0);
    find_engines();
}

/* ---- What the dynamic linker calls, under its lock ---- */

static uintptr_t *program_cookie;

unsigned la_version(unsigned version) {
    take_back_tunables();
    open_store();
    return version < LAV_CURRENT ? version : LAV_CURRENT;
}

unsigned la_objopen(struct link_map *map, Lmid_t namespace, uintptr_t *cookie) {
    *cookie = (uintptr_t)map;
    if (namespace == LM_ID_BASE && !program_cookie)
        program_cookie = cookie;
    if (!map->l_addr || !map->l_ld || !map->l_name[0])
        return 0;
    if (namespace == LM_ID_BASE && !has_started)
        reserve_static_tls(map);
    if (!store)
        return 0;
    const char *file = file_name(map);
    if (namespace == LM_ID_BASE && (after_prefix(file, "libc.so.") || after_prefix(file, "libdl.so.")))
        hook_c_library(map);
    else
        hook_library(map);
    return 0;
}

void la_activity(uintptr_t *cookie, unsigned activity) {
    has_started |= cookie == program_cookie && activity == LA_ACT_CONSISTENT;
}

unsigned la_objclose(uintptr_t *cookie) {
    for (struct library *each = libraries; each < libraries + MAX_LIBRARIES; each++)
        if ((uintptr_t)each->map == *cookie) {
            each->map = NULL;
            for (int i = 0; i < hooks_made; i++)
                hooks[i].is_used &= hooks[i].library != each;
        }
    return 0;
}
