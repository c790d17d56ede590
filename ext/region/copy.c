/* Streaming stores skip the cache: a loss for a reader who would have found the data there, and
 * a gain when it would have been evicted first. Large copies are shared with the helper thread.
 */
#include "copy.h"

#include <string.h>

#include "atomics.h"
#include "helper.h"

#define KIB ((size_t)1 << 10)
#define LARGE (32 * KIB) /* below this, nothing beats memcpy */
#define CHUNK (128 * KIB)
/* Waking the helper costs a tenth of a copy this large. Once it is awake, two chunks are enough. */
#define HELP_FROM (1024 * KIB)
#define BURST_GAP (20 * OW_MICROSECOND) /* copies that are closer together count as one */

typedef void (*copier)(char *target, const char *source, size_t size);

static uint64_t cache_size;
static copier into_cache;
static struct {
    uint64_t size, ended; /* atomic; threads may mix theirs up, which only changes the speed */
} burst;

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static void with_memcpy(char *target, const char *source, size_t size) {
    memcpy(target, source, size);
}

#if defined(__x86_64__) || defined(_M_X64)
#include <immintrin.h>

/* Copy up to the target's next cache line, and return how many bytes that was. */
static size_t copy_to_line(char *target, const char *source, size_t size) {
    size = least((0 - (uintptr_t)target) % 64, size);
    memcpy(target, source, size);
    return size;
}

static void past_cache(char *target, const char *source, size_t size) {
    size_t at = copy_to_line(target, source, size);
    for (; at + 64 <= size; at += 64) {
        const __m128i *from = (const __m128i *)(source + at);
        __m128i *to = (__m128i *)(target + at);
        __m128i a = _mm_loadu_si128(from), b = _mm_loadu_si128(from + 1);
        __m128i c = _mm_loadu_si128(from + 2), d = _mm_loadu_si128(from + 3);
        _mm_stream_si128(to, a), _mm_stream_si128(to + 1, b);
        _mm_stream_si128(to + 2, c), _mm_stream_si128(to + 3, d);
    }
    memcpy(target + at, source + at, size - at);
    _mm_sfence(); /* a release store does not order streaming ones */
}
#else
/* ARM cores notice a run of whole-line writes and stream it by themselves. */
#define past_cache with_memcpy
#endif

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>

__attribute__((target("avx")))
static void with_avx(char *target, const char *source, size_t size) {
    size_t at = copy_to_line(target, source, size);
    for (; at + 64 <= size; at += 64) {
        const __m256i *from = (const __m256i *)(source + at);
        __m256i *to = (__m256i *)(target + at);
        __m256i a = _mm256_loadu_si256(from), b = _mm256_loadu_si256(from + 1);
        to[0] = a, to[1] = b;
    }
    memcpy(target + at, source + at, size - at);
}

/* glibc copies these sizes with `rep movsb`, which on AMD's CPUs is slower than a loop. */
static copier best_into_cache(void) {
    enum { SAVES_AVX_REGISTERS = 6 };
    unsigned a, b, c, d, needed = bit_AVX | bit_OSXSAVE;
    __cpuid(0, a, b, c, d);
    if (b != signature_AMD_ebx) return with_memcpy;
    __cpuid(1, a, b, c, d);
    if ((c & needed) != needed) return with_memcpy;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & SAVES_AVX_REGISTERS) == SAVES_AVX_REGISTERS ? with_avx : with_memcpy;
}
#else
static copier best_into_cache(void) { return with_memcpy; }
#endif

void ow_copy_init(bool may_use_two_cpus) {
    cache_size = ow_os_cache_size();
    if (!cache_size) cache_size = 16 << 20;
    into_cache = best_into_cache();
    ow_helper_init(may_use_two_cpus);
}

/* Either `count` pieces, or one that is cut into that many chunks. */
typedef struct {
    const ow_piece *pieces;
    uint64_t count, chunk;
    copier copy;
    uint64_t begun; /* atomic */
} shared_copy;

/* The two threads work from either end until they meet, so one that is late holds nothing up. */
static void take_turns(void *argument, bool is_helper) {
    shared_copy *job = argument;
    for (uint64_t done = 0, begun; (begun = ow_load64(&job->begun)) < job->count;) {
        if (!ow_cas64(&job->begun, begun, begun + 1)) continue;
        uint64_t index = is_helper ? job->count - ++done : done++, at = index * job->chunk;
        const ow_piece *piece = &job->pieces[job->chunk ? 0 : index];
        size_t size = job->chunk ? least(job->chunk, piece->size - at) : piece->size;
        job->copy(piece->target + at, piece->source + at, size);
    }
}

/* The bytes of this copy, and of those that came right before it. */
static uint64_t burst_with(size_t size) {
    bool continues = ow_os_now() - ow_load64(&burst.ended) < BURST_GAP;
    ow_store64(&burst.size, size + (continues ? ow_load64(&burst.size) : 0));
    return ow_load64(&burst.size);
}

void ow_copy(void *target, const void *source, size_t size, uint64_t backlog) {
    if (size < LARGE) {
        memcpy(target, source, size);
        return;
    }
    /* The source passes through the cache too, so it counts as much as the target. */
    copier copy = 2 * (uint64_t)size + backlog < cache_size ? into_cache : past_cache;
    if (size < 2 * CHUNK) {
        copy(target, source, size);
        return;
    }
    ow_piece whole = {target, source, size};
    shared_copy job = {&whole, (size + CHUNK - 1) / CHUNK, CHUNK, copy};
    if (burst_with(size) < HELP_FROM) copy(target, source, size);
    else ow_run_with_helper(take_turns, &job);
    ow_store64(&burst.ended, ow_os_now());
}

void ow_copy_pieces(const ow_piece *pieces, size_t count) {
    shared_copy job = {pieces, count, 0, into_cache};
    uint64_t total = 0;
    for (size_t index = 0; index < count; index++) total += pieces[index].size;
    if (total < HELP_FROM) take_turns(&job, false);
    else ow_run_with_helper(take_turns, &job);
}
