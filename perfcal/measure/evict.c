/* Removes an operand from every cache of the CPU, by the instruction that flushes one line. */
#include <stddef.h>
#include <stdint.h>

enum { LINE = 64 };

#if defined(__x86_64__)
#include <cpuid.h>

/* Intel's processors run one clflush at a time, but many clflushopt. */
static int has_clflushopt;

__attribute__((constructor)) static void detect(void) {
    unsigned a, b, c, d;
    has_clflushopt = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_CLFLUSHOPT);
}

static void flush(uintptr_t line) {
    if (has_clflushopt) __asm__ volatile("clflushopt (%0)" ::"r"(line) : "memory");
    else __asm__ volatile("clflush (%0)" ::"r"(line) : "memory");
}
static void fence(void) { __asm__ volatile("mfence" ::: "memory"); }
#elif defined(__aarch64__)
static void flush(uintptr_t line) { __asm__ volatile("dc civac, %0" ::"r"(line) : "memory"); }
static void fence(void) { __asm__ volatile("dsb sy" ::: "memory"); }
#else
#error "no instruction that flushes a cache line is known for this architecture"
#endif

/* The operand is `runs` runs of `length` bytes, which start `pitch` bytes apart. */
void perfcal_evict(uintptr_t start, size_t length, size_t runs, size_t pitch) {
    for (size_t run = 0; run < runs; run++, start += pitch)
        for (uintptr_t line = start - start % LINE; line < start + length; line += LINE) flush(line);
    fence();
}
