/* Streaming stores skip the cache: a loss for a reader who would have found the data there, and
 * a gain when it would have been evicted first. The largest copies also get a second thread,
 * since one core cannot use all of the memory's bandwidth.
 */
#include "copy.h"

#include <string.h>

#include "atomics.h"

#define CHUNK ((size_t)1 << 20)
#define TWO_THREADS_FROM (8 * CHUNK)
#define STREAM_FROM ((size_t)32 << 10)

static uint64_t cache_size;
static bool has_second_cpu;

void ow_copy_init(void) {
    cache_size = ow_os_cache_size();
    if (!cache_size) cache_size = 16 << 20;
    has_second_cpu = ow_os_cpu_count() > 1;
}

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>

static void stream(char *target, const char *source, size_t size) {
    for (; size >= 64; target += 64, source += 64, size -= 64) {
        const __m128i *from = (const __m128i *)source;
        __m128i *to = (__m128i *)target;
        __m128i a = _mm_loadu_si128(from), b = _mm_loadu_si128(from + 1);
        __m128i c = _mm_loadu_si128(from + 2), d = _mm_loadu_si128(from + 3);
        _mm_stream_si128(to, a), _mm_stream_si128(to + 1, b);
        _mm_stream_si128(to + 2, c), _mm_stream_si128(to + 3, d);
    }
    memcpy(target, source, size);
    _mm_sfence(); /* a release store does not order streaming ones */
}
#else
/* ARM cores notice a run of whole-line writes and stream it by themselves. */
static void stream(char *target, const char *source, size_t size) { memcpy(target, source, size); }
#endif

typedef struct {
    char *target;
    const char *source;
    uint64_t size, next;
} shared_copy;

/* Threads take chunks as they go, so one that starts late holds nothing up. */
static void copy_chunks(void *argument) {
    shared_copy *copy = argument;
    for (uint64_t at; (at = ow_load64(&copy->next)) < copy->size;) {
        if (!ow_cas64(&copy->next, at, at + CHUNK)) continue;
        size_t left = (size_t)(copy->size - at);
        stream(copy->target + at, copy->source + at, left < CHUNK ? left : CHUNK);
    }
}

void ow_copy(void *target, const void *source, size_t size, uint64_t backlog) {
    /* The source passes through the cache too, so it counts as much as the target. */
    if (size < STREAM_FROM || 2 * (uint64_t)size + backlog < cache_size) {
        memcpy(target, source, size);
    } else if (size >= TWO_THREADS_FROM && has_second_cpu) {
        shared_copy copy = {target, source, size, 0};
        ow_os_run_twice(copy_chunks, &copy);
    } else {
        stream(target, source, size);
    }
}
