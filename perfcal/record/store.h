/* The recorder's clock, and the memory in which all threads and processes count their calls.
 *
 * The store has no lock, so a process may die at any point. `store.py` reads it.
 */

#define ADD(place, amount) __atomic_fetch_add(&(place), amount, __ATOMIC_RELAXED)
#define CLAIM(place, seen, value) \
    __atomic_compare_exchange_n(&(place), &(seen), value, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)

/* What sets an entry apart from the others. */
struct call {
    uint16_t form, threads, library;
    uint8_t flags[MAX_FLAGS], row_major, zero_beta, strided, unused;
    int64_t sizes[MAX_SIZES];
};
/* A call's greatest leading dimension and increment, or 0 where it has none. */
struct strides {
    uint32_t ld, inc;
};
struct tally {
    uint64_t count, nanoseconds;
    struct strides typical; /* those of most calls, by Boyer and Moore's majority vote */
    int64_t votes;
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
/* A call that may have waited for its library to start. It is in its entry's tally too. */
struct first_call {
    uint64_t entry, caller, nanoseconds;
};
/* A library, and what it says of itself. */
struct identity {
    char path[PATH_BYTES], blas_path[PATH_BYTES]; /* the second has the dgemm that the first calls */
    char vendor[TEXT_BYTES], version[TEXT_BYTES], core_type[TEXT_BYTES];
};
static struct store {
    uint64_t token, entry_count, caller_count, rounded, lost, unhooked, first_call_count, unused;
    struct caller callers[MAX_CALLERS];
    struct first_call first_calls[MAX_CALLERS];
    struct {
        uint64_t hash, has_rival_pool;
        struct identity identity;
    } libraries[MAX_LIBRARIES];  /* an open hash table, in which 0 stands for an unknown one */
    uint32_t index[INDEX_SLOTS]; /* an open hash table of entry numbers, which start at 1 */
    struct entry entries[MAX_ENTRIES + 1];
} *store;
_Static_assert(sizeof *store == STORE_BYTES, "store.py has another layout");

static uint64_t clock_cost;
static uint64_t *process_number; /* the kernel zeroes it in the child of a fork */
static __thread __attribute__((tls_model("initial-exec"))) struct {
    uint64_t process_number;
    struct caller *caller;
} counting;

/* Both clocks give nanoseconds since the same origin. */
static uint64_t system_clock(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

#if defined(__x86_64__)
/* Reading the time-stamp counter ourselves costs a fraction of clock_gettime. */
static uint64_t first_nanosecond, first_tick;
/* In units of 2^-32, since floating-point arithmetic would raise the program's exception flags. */
static int64_t tick_nanoseconds; /* 0 unless the kernel trusts the counter */

static uint64_t now(void) {
    if (!tick_nanoseconds)
        return system_clock();
    int64_t ticks = __builtin_ia32_rdtsc() - first_tick;
    return first_nanosecond + (int64_t)((__int128)ticks * tick_nanoseconds >> 32);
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
    tick_nanoseconds = ((__int128)(nanosecond - first_nanosecond) << 32) / (tick - first_tick);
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
    if (!counting.caller || counting.process_number != *process_number) {
        uint64_t number = ADD(store->caller_count, 1), none = 0;
        CLAIM(*process_number, none, number + 1);
        counting.process_number = *process_number;
        counting.caller = &store->callers[number % MAX_CALLERS];
        if (number < MAX_CALLERS)
            counting.caller->first = start;
    }
    return counting.caller;
}

static void vote(struct tally *tally, struct strides strides) {
    if (tally->votes <= 0)
        tally->typical = strides;
    tally->votes += tally->typical.ld == strides.ld && tally->typical.inc == strides.inc ? 1 : -1;
}

static void note_first_call(uint64_t entry, const struct caller *caller, uint64_t nanoseconds) {
    uint64_t number = ADD(store->first_call_count, 1);
    if (number >= MAX_CALLERS)
        return;
    store->first_calls[number].caller = caller - store->callers;
    store->first_calls[number].nanoseconds = nanoseconds;
    __atomic_store_n(&store->first_calls[number].entry, entry, __ATOMIC_RELEASE);
}

static void count_call(struct call *call, struct strides strides, uint64_t start, uint64_t end,
                       int is_first) {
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
    vote(tally, strides);
    ADD(tally->nanoseconds, nanoseconds);
    ADD(tally->count, 1);
    if (is_first)
        note_first_call(entry, caller, nanoseconds);
}

/* The number under which the store has this library, or 0 if it has no room. */
static uint16_t library_number(const struct identity *identity) {
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
    for (size_t i = 0; i < sizeof *identity; i++)
        hash = (hash ^ ((const uint8_t *)identity)[i]) * 0x100000001b3;
    for (uint64_t tried = 0; tried < MAX_LIBRARIES - 1; tried++) {
        uint64_t number = 1 + ((hash >> 32) + tried) % (MAX_LIBRARIES - 1), seen = 0;
        /* Every process writes the same bytes, so none waits for another that may have died. */
        if (CLAIM(store->libraries[number].hash, seen, hash) || seen == hash) {
            store->libraries[number].identity = *identity;
            return number;
        }
    }
    return 0;
}

/* On another host, or once perfcal has ended, the path may name some other file. */
static struct store *map_store(void) {
    const char *path = getenv("PERFCAL_RECORD_STORE"), *token = getenv("PERFCAL_RECORD_TOKEN");
    struct stat file;
    if (!path || !token || stat(path, &file) || file.st_size != sizeof *store)
        return NULL;
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    struct store *mapped = mmap(NULL, sizeof *store, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    return mapped != MAP_FAILED && mapped->token == strtoull(token, NULL, 10) ? mapped : NULL;
}

static void open_store(void) {
    process_number = mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (process_number == MAP_FAILED || !(store = map_store()))
        return;
    madvise(process_number, 8, MADV_WIPEONFORK);
    calibrate_clock();
    clock_cost = UINT64_MAX;
    for (int i = 0; i < 50; i++) {
        uint64_t start = now(), cost = now() - start;
        clock_cost = cost < clock_cost ? cost : clock_cost;
    }
}
