/* The recorder: an LD_AUDIT library that counts and times a program's BLAS and LAPACK calls.
 *
 * When the dynamic linker has mapped a library, and before it binds anything to it, we point each
 * BLAS symbol in that library's own symbol table at a stub. So we see every kind of binding: the
 * PLT, dlsym, and the tables of function pointers that f2py builds, of which la_symbind is not told.
 *
 *     caller -> stub i -> enter() -> hooks[i].target
 *                            '-> the store, which all threads and processes share with perfcal
 *
 * The store has no lock, so a process may die at any point.
 * `store.py` reads it, and `build.py` generates routines.h with the limits and the signatures.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* `arguments` has a letter for each Fortran argument: f a flag, n a dimension, v an increment,
 * w the length of a workspace, b beta, a another scalar, B and A those if real, . any other. */
struct routine {
    const char *name, *arguments;
    char is_double, has_layout, result; /* result: i an integer, z a complex number */
};
#include "routines.h" /* ROUTINES, sorted by name */

#define ADD(place, amount) __atomic_fetch_add(&(place), amount, __ATOMIC_RELAXED)
#define CLAIM(place, seen, value) \
    __atomic_compare_exchange_n(&(place), &(seen), value, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)

/* ---- The store ---- */

struct call {
    uint16_t routine, threads;
    uint8_t flags[4], row_major, zero_beta, strided, unused[5];
    int64_t sizes[6];
};
struct tally {
    uint64_t count, nanoseconds;
};
struct entry {
    struct call call;
    struct tally tally;
};
/* A thread. It keeps its own tallies of some entries, so that threads do not fight over them. */
struct caller {
    uint64_t first, last, nanoseconds, unused[5];
    struct {
        uint64_t entry;
        struct tally tally;
    } own[OWN_TALLIES];
};
static struct store {
    uint64_t token, entry_count, caller_count, rounded, lost, unhooked, unused[2];
    struct caller callers[MAX_CALLERS];
    uint32_t index[INDEX_SLOTS]; /* an open hash table of entry numbers, which start at 1 */
    struct entry entries[MAX_ENTRIES + 1];
} *store;

static uint64_t clock_cost;
static uint64_t *process_number; /* the kernel zeroes it in the child of a fork */
static __thread __attribute__((tls_model("initial-exec"))) struct {
    uintptr_t outer_frame; /* of the call in progress */
    uint64_t process_number;
    struct caller *caller;
} thread;

/* Both clocks give nanoseconds since the same origin. */
static uint64_t system_clock(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

#if defined(__x86_64__)
/* Reading the time-stamp counter ourselves costs a fraction of clock_gettime. */
static uint64_t first_nanosecond, first_tick;
static double tick_nanoseconds; /* 0 unless the kernel trusts the counter */

static uint64_t now(void) {
    if (!tick_nanoseconds)
        return system_clock();
    int64_t ticks = __builtin_ia32_rdtsc() - first_tick;
    return first_nanosecond + (int64_t)(ticks * tick_nanoseconds);
}

/* The clock and the counter at one moment. A reading that was interrupted is taken again. */
static uint64_t read_both(uint64_t *tick) {
    uint64_t nanosecond, tries = 0;
    do {
        *tick = __builtin_ia32_rdtsc();
        nanosecond = system_clock();
    } while (__builtin_ia32_rdtsc() - *tick > 300 + 30 * tries++);
    return nanosecond;
}

static void calibrate_clock(void) {
    char source[4] = "";
    int file = open("/sys/devices/system/clocksource/clocksource0/current_clocksource", O_RDONLY);
    int is_trusted = read(file, source, 4) == 4 && !memcmp(source, "tsc\n", 4);
    close(file);
    if (!is_trusted)
        return;
    uint64_t tick, nanosecond;
    first_nanosecond = read_both(&first_tick);
    while ((nanosecond = read_both(&tick)) < first_nanosecond + 300000)
        continue;
    tick_nanoseconds = (double)(nanosecond - first_nanosecond) / (tick - first_tick);
}
#else
#define now system_clock
static void calibrate_clock(void) {}
#endif

/* The number of the call's entry, which is made if there are fewer than `limit`; otherwise 0. */
static uint32_t find_entry(const struct call *call, uint64_t limit) {
    uint64_t words[sizeof *call / 8], hash = 0;
    memcpy(words, call, sizeof words);
    /* The products do not wait for each other. */
#pragma GCC unroll 8
    for (size_t i = 0; i < sizeof words / 8; i++)
        hash += words[i] * (0x9e3779b97f4a7c15 * (2 * i * i * i * i * i + 1) ^ i << 33);
    hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15;
    uint64_t made = 0;
    for (hash >>= 40;; hash++) {
        uint32_t *slot = &store->index[hash % INDEX_SLOTS];
        uint32_t seen = __atomic_load_n(slot, __ATOMIC_ACQUIRE);
        if (!seen) {
            if (!made && store->entry_count < limit)
                made = ADD(store->entry_count, 1) + 1;
            if (!made || made > limit)
                return 0;
            store->entries[made].call = *call;
            if (CLAIM(*slot, seen, made))
                return made;
        }
        if (!memcmp(&store->entries[seen].call, call, sizeof *call))
            return seen;
    }
}

/* To the nearest number with five significant bits. */
static int64_t rounded(int64_t size) {
    int dropped = size < 32 ? 0 : 59 - __builtin_clzll(size);
    return dropped ? (size + (1LL << (dropped - 1))) >> dropped << dropped : size;
}

static struct caller *this_caller(uint64_t start) {
    if (!thread.caller || thread.process_number != *process_number) {
        uint64_t number = ADD(store->caller_count, 1), none = 0;
        CLAIM(*process_number, none, number + 1);
        thread.process_number = *process_number;
        thread.caller = &store->callers[number % MAX_CALLERS];
        if (number < MAX_CALLERS)
            thread.caller->first = start;
    }
    return thread.caller;
}

static void count_call(struct call *call, uint64_t start, uint64_t end) {
    uint64_t nanoseconds = end > start + clock_cost ? end - start - clock_cost : 1;
    uint64_t entry = find_entry(call, EXACT_ENTRIES);
    if (!entry) {
        for (size_t i = 0; i < sizeof call->sizes / 8; i++)
            call->sizes[i] = rounded(call->sizes[i]);
        entry = find_entry(call, MAX_ENTRIES);
        ADD(*(entry ? &store->rounded : &store->lost), 1);
        if (!entry)
            return;
    }
    struct caller *caller = this_caller(start);
    caller->last = end;
    caller->nanoseconds += nanoseconds;
    uint64_t owner = caller->own[entry % OWN_TALLIES].entry;
    if (!owner && CLAIM(caller->own[entry % OWN_TALLIES].entry, owner, entry))
        owner = entry;
    struct tally *tally =
        owner == entry ? &caller->own[entry % OWN_TALLIES].tally : &store->entries[entry].tally;
    ADD(tally->nanoseconds, nanoseconds);
    ADD(tally->count, 1);
}

/* ---- A call ---- */

#define MAX_HOOKS 20480
#define INTEGER_HOOKS 4096 /* the first ones, for routines that return an integer */

typedef int (*thread_query)(void);
static struct hook {
    struct link_map *library; /* null if the hook is free */
    uintptr_t target;
    thread_query threads;
    uint16_t routine;
    char is_cblas, is_lapacke, is_64_bit;
    char lacks_workspace; /* as LAPACKE's routines do, unless their names end in _work */
    char skipped;         /* the number of arguments before the routine's own */
} hooks[MAX_HOOKS];

static int is_zero(const void *scalar, int is_double, int parts) {
    const double *d = scalar;
    const float *s = scalar;
    return is_double ? d[0] == 0 && d[parts - 1] == 0 : s[0] == 0 && s[parts - 1] == 0;
}

/* The low half of a 64-bit integer reads as a 32-bit one, so a library's width need not be known. */
static int64_t integer(const struct hook *hook, uintptr_t word) {
    if (hook->is_cblas || hook->is_lapacke)
        return hook->is_64_bit ? (int64_t)word : (int32_t)word;
    return hook->is_64_bit ? *(int64_t *)word : *(int32_t *)word;
}

/* Describe a call from its arguments. Returns 0 for a workspace query or an invalid size. */
static int describe(const struct hook *hook, const uintptr_t *word, const double *real,
                    struct call *call) {
    const struct routine *routine = &ROUTINES[hook->routine];
    int flags = 0, sizes = 0, vectors = 0, by_value = hook->is_cblas || hook->is_lapacke;
    *call = (struct call){.routine = hook->routine};
    call->row_major = hook->is_cblas && routine->has_layout && (int32_t)word[0] == 101;
    word += hook->skipped;
    for (const char *kind = routine->arguments; *kind; kind++) {
        if (*kind == '.') {
            word++;
        } else if (*kind == 'n') {
            if ((call->sizes[sizes++] = integer(hook, *word++)) < 0)
                return 0;
        } else if (*kind == 'f') {
            /* In upper case, no letter is also the value of a CBLAS constant. */
            uint8_t code = by_value ? (uint8_t)*word : *(uint8_t *)*word;
            call->flags[flags++] = hook->is_cblas ? code : code & 0x5f;
            word++;
        } else if (*kind == 'v') {
            call->strided |= (integer(hook, *word++) != 1) << vectors++;
        } else if (*kind == 'w') {
            if (!hook->lacks_workspace && integer(hook, *word++) < 0)
                return 0;
        } else {
            int is_real = *kind == 'A' || *kind == 'B';
            /* C passes a real scalar by value, in a floating-point register. */
            const void *scalar = by_value && is_real ? (const void *)real++ : (void *)*word++;
            if (*kind == 'b' || *kind == 'B')
                call->zero_beta = is_zero(scalar, routine->is_double, is_real ? 1 : 2);
        }
    }
    return 1;
}

/* One prototype passes on any routine's arguments, since integers and reals travel apart and a
 * routine ignores those that it does not have. The longest, heevr, has 26 with its hidden lengths. */
#define WORDS(T) \
    T a, T b, T c, T d, T e, T f, T g, T h, T i, T j, T k, T l, T m, T n, T o, T p, T q, T r, T s, \
        T t, T u, T v, T w, T x, T y, T z
#define REALS(T) T r0, T r1, T r2, T r3

struct two_reals {
    double first, second;
};

/* A call is an inner one if it lies deeper in the stack than one in progress. Unlike a counter of
 * depth, that recovers after an error handler has left a routine by longjmp or by an exception. */
#define DEFINE_ENTER(name, Result)                                                       \
    __attribute__((used, visibility("hidden"))) Result name(WORDS(uintptr_t), REALS(double), \
                                                            double number) {             \
        uint64_t which;                                                                  \
        memcpy(&which, &number, sizeof which);                                           \
        const struct hook *hook = &hooks[which];                                         \
        Result (*target)(WORDS(uintptr_t), REALS(double)) = (void *)hook->target;        \
        struct call call;                                                                \
        uintptr_t frame = (uintptr_t)__builtin_frame_address(0);                         \
        if (frame < thread.outer_frame)                                                  \
            return target(WORDS(), REALS());                                             \
        int counts = describe(hook, (uintptr_t[]){WORDS()}, (double[]){REALS()}, &call); \
        thread.outer_frame = frame;                                                      \
        uint64_t start = now();                                                          \
        Result result = target(WORDS(), REALS());                                        \
        uint64_t end = now();                                                            \
        thread.outer_frame = 0;                                                          \
        if (counts) {                                                                    \
            int threads = hook->threads ? hook->threads() : 0;                           \
            call.threads = threads < 0 ? 1 : threads; /* BLIS's -1 is its default */     \
            count_call(&call, start, end);                                               \
        }                                                                                \
        return result;                                                                   \
    }
DEFINE_ENTER(enter_integer, uintptr_t)
DEFINE_ENTER(enter, struct two_reals)

/* Each stub passes its number as the fifth real argument, which no routine has. */
#define STUB_BYTES 32
#if defined(__x86_64__)
#define STUB(enter) "endbr64\n mov $stub_number, %eax\n movq %rax, %xmm4\n jmp " enter "\n"
#elif defined(__aarch64__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define STUB(enter) "hint 34\n mov x16, #stub_number\n fmov d4, x16\n b " enter "\n"
#else
#error "the recorder runs on x86-64 and AArch64 only"
#endif
#define TEXT(value) #value
#define STUBS(count, enter) \
    ".rept " TEXT(count) "\n" STUB(enter) ".balign 32\n .set stub_number, stub_number + 1\n .endr\n"
__asm__(".pushsection .text\n .balign 32\n stubs:\n .set stub_number, 0\n"
        STUBS(INTEGER_HOOKS, "enter_integer") STUBS(MAX_HOOKS - INTEGER_HOOKS, "enter")
        ".popsection");
extern __attribute__((visibility("hidden"))) const char stubs[];

/* ---- Hooking a library ---- */

static int strip_prefix(const char **name, const char *prefix) {
    size_t length = strlen(prefix);
    int found = !strncmp(*name, prefix, length);
    *name += found ? length : 0;
    return found;
}

static int strip_suffix(char *name, const char *suffix) {
    size_t length = strlen(name), cut = strlen(suffix);
    int found = length > cut && !strcmp(name + length - cut, suffix);
    name[length - (found ? cut : 0)] = 0;
    return found;
}

static int by_name(const void *name, const void *routine) {
    return strcmp(name, ((const struct routine *)routine)->name);
}

/* Fill in the hook for a symbol such as dgemm_, cblas_dgemm or scipy_dgemm_64_, if it is one. */
static int parse_symbol(const char *symbol, const char *file, struct hook *hook) {
    char name[20];
    strip_prefix(&symbol, "scipy_");
    hook->is_cblas = strip_prefix(&symbol, "cblas_");
    hook->is_lapacke = strip_prefix(&symbol, "LAPACKE_");
    size_t length = strnlen(symbol, sizeof name);
    if (length == sizeof name || !strchr("sdcziSDCZI", symbol[0]))
        return 0;
    for (size_t i = 0; i <= length; i++)
        name[i] = symbol[i] >= 'A' && symbol[i] <= 'Z' ? symbol[i] + ('a' - 'A') : symbol[i];
    hook->is_64_bit = strip_suffix(name, "64_") || strip_suffix(name, "_64");
    int is_fortran = strip_suffix(name, "_") || hook->is_64_bit;
    int is_mkl = strstr(file, "libmkl_") != NULL;
    hook->lacks_workspace = 0;
    /* Elsewhere than in MKL, a plain `dcopy` may be an unrelated function. */
    if (hook->is_cblas)
        strip_suffix(name, "_sub");
    else if (hook->is_lapacke)
        hook->lacks_workspace = !strip_suffix(name, "_work");
    else if (!is_mkl && (!is_fortran || symbol[0] != name[0]))
        return 0;
    const struct routine *routine =
        bsearch(name, ROUTINES, sizeof ROUTINES / sizeof *ROUTINES, sizeof *ROUTINES, by_name);
    if (!routine)
        return 0;
    hook->routine = routine - ROUTINES;
    /* Intel's Fortran returns a complex number through a hidden first argument. */
    int hidden_result = routine->result == 'z' && is_mkl && !strstr(file, "libmkl_gf");
    hook->skipped = hook->is_cblas ? routine->has_layout : hook->is_lapacke || hidden_result;
    return 1;
}

static int is_thread_query(const char *symbol) {
    strip_prefix(&symbol, "scipy_");
    return !strcmp(symbol, "openblas_get_num_threads") ||
           !strcmp(symbol, "openblas_get_num_threads64_") ||
           !strcmp(symbol, "bli_thread_get_num_threads") || !strcmp(symbol, "MKL_Get_Max_Threads");
}

static void *dynamic_table(const struct link_map *library, ElfW(Sxword) tag) {
    for (const ElfW(Dyn) *each = library->l_ld; each->d_tag != DT_NULL; each++)
        if (each->d_tag == tag) {
            /* The linker has relocated the address, unless the section is read-only. */
            uintptr_t address = each->d_un.d_ptr;
            return (void *)(address < library->l_addr ? library->l_addr + address : address);
        }
    return NULL;
}

/* ELF states the number of symbols only through a hash table. */
static size_t symbol_count(const struct link_map *library) {
    const uint32_t *table = dynamic_table(library, DT_HASH);
    if (table)
        return table[1];
    if (!(table = dynamic_table(library, DT_GNU_HASH)))
        return 0;
    const uint32_t *buckets = table + 4 + 2 * table[2], *chains = buckets + table[0] - table[1];
    uint32_t last = 0;
    for (uint32_t i = 0; i < table[0]; i++)
        last = buckets[i] > last ? buckets[i] : last;
    while (last && !(chains[last] & 1))
        last++;
    return last + 1;
}

/* Make the symbol table writable, or give it back the protection of its segment. */
static int protect_symbols(const struct link_map *library, ElfW(Sym) *symbols, size_t count,
                           int writable) {
    const ElfW(Ehdr) *header = (void *)library->l_addr;
    if (memcmp(header->e_ident, ELFMAG, SELFMAG))
        return -1;
    const ElfW(Phdr) *segments = (void *)(library->l_addr + header->e_phoff);
    uintptr_t start = (uintptr_t)symbols & -(uintptr_t)getpagesize();
    int protection = PROT_READ | (writable ? PROT_WRITE : 0);
    for (int i = 0; i < header->e_phnum && !writable; i++)
        if (segments[i].p_type == PT_LOAD &&
            (uintptr_t)symbols - library->l_addr - segments[i].p_vaddr < segments[i].p_memsz)
            protection |= (segments[i].p_flags & PF_W ? PROT_WRITE : 0) |
                          (segments[i].p_flags & PF_X ? PROT_EXEC : 0);
    return mprotect((void *)start, (uintptr_t)(symbols + count) - start, protection);
}

/* The address of the stub of a free hook, which becomes a copy of this one; or 0. */
static uintptr_t install(const struct hook *hook) {
    static unsigned next[2];
    int is_integer = hook->is_lapacke || ROUTINES[hook->routine].result == 'i';
    int first = is_integer ? 0 : INTEGER_HOOKS;
    int count = is_integer ? INTEGER_HOOKS : MAX_HOOKS - INTEGER_HOOKS;
    for (int tried = 0; tried < count; tried++) {
        int i = first + next[is_integer]++ % count;
        if (!hooks[i].library) {
            hooks[i] = *hook;
            return (uintptr_t)stubs + i * STUB_BYTES;
        }
    }
    return 0;
}

static const char *file_name(const struct link_map *library) {
    const char *slash = strrchr(library->l_name, '/');
    return slash ? slash + 1 : library->l_name;
}

static int depends_on(const struct link_map *library, const struct link_map *other) {
    const char *names = dynamic_table(library, DT_STRTAB);
    for (const ElfW(Dyn) *each = library->l_ld; each->d_tag != DT_NULL; each++)
        if (each->d_tag == DT_NEEDED && !strcmp(names + each->d_un.d_val, file_name(other)))
            return 1;
    return 0;
}

/* Debian's libblas.so.3 and liblapack.so.3 leave their threads to the libopenblas that they need. */
static void share_thread_queries(void) {
    static struct hook *firsts[MAX_HOOKS];
    int count = 0;
    for (struct hook *hook = hooks; hook < hooks + MAX_HOOKS; hook++)
        if (hook->library && hook->threads && (!count || firsts[count - 1]->library != hook->library))
            firsts[count++] = hook;
    for (struct hook *hook = hooks; hook < hooks + MAX_HOOKS; hook++)
        for (int i = 0; i < count && hook->library && !hook->threads; i++)
            if (depends_on(hook->library, firsts[i]->library))
                hook->threads = firsts[i]->threads;
}

static int is_function(const ElfW(Sym) *symbol) {
    return symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC;
}

static void hook_library(struct link_map *library) {
    ElfW(Sym) *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB), *file = file_name(library);
    size_t count = symbol_count(library), found = 0;
    struct hook hook = {.library = library};
    for (ElfW(Sym) *each = symbols; each < symbols + count; each++)
        if (is_function(each) && is_thread_query(names + each->st_name))
            hook.threads = (thread_query)(library->l_addr + each->st_value);
        else if (is_function(each))
            found += parse_symbol(names + each->st_name, file, &hook);
    if (!found)
        return;
    if (protect_symbols(library, symbols, count, 1)) {
        ADD(store->unhooked, found);
        return;
    }
    for (ElfW(Sym) *each = symbols; each < symbols + count; each++)
        if (is_function(each) && parse_symbol(names + each->st_name, file, &hook)) {
            hook.target = library->l_addr + each->st_value;
            uintptr_t stub = install(&hook);
            if (stub)
                each->st_value = stub - library->l_addr;
            else
                ADD(store->unhooked, 1);
        }
    protect_symbols(library, symbols, count, 0);
    share_thread_queries();
}

/* ---- What the dynamic linker calls, under its lock ---- */

/* On another host, or once perfcal has ended, the path may name some other file. */
static struct store *open_store(void) {
    const char *path = getenv("PERFCAL_RECORD_STORE"), *token = getenv("PERFCAL_RECORD_TOKEN");
    struct stat file;
    if (!path || !token || stat(path, &file) || file.st_size != sizeof *store)
        return NULL;
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    struct store *mapped = mmap(NULL, sizeof *store, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    return mapped != MAP_FAILED && mapped->token == strtoull(token, NULL, 10) ? mapped : NULL;
}

unsigned la_version(unsigned version) {
    process_number = mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (process_number != MAP_FAILED) {
        madvise(process_number, 8, MADV_WIPEONFORK);
        store = open_store();
    }
    if (store)
        calibrate_clock();
    clock_cost = UINT64_MAX;
    for (int i = 0; i < 50; i++) {
        uint64_t start = now(), cost = now() - start;
        clock_cost = cost < clock_cost ? cost : clock_cost;
    }
    return version < LAV_CURRENT ? version : LAV_CURRENT;
}

unsigned la_objopen(struct link_map *library, Lmid_t namespace, uintptr_t *cookie) {
    (void)namespace;
    *cookie = (uintptr_t)library;
    if (store && library->l_addr && library->l_ld && library->l_name[0])
        hook_library(library);
    return 0;
}

unsigned la_objclose(uintptr_t *cookie) {
    for (int i = 0; i < MAX_HOOKS; i++)
        if ((uintptr_t)hooks[i].library == *cookie)
            hooks[i].library = NULL;
    return 0;
}
