/* Atomic operations on plain integers, since MSVC has no usable <stdatomic.h>.
 *
 * Loads acquire, stores release, and read-modify-writes are sequentially consistent.
 * Both halves of each acquire/release pair carry the same [label] where they are used.
 */
#ifndef OW_ATOMICS_H
#define OW_ATOMICS_H

#include <stdbool.h>
#include <stdint.h>

#if defined(_MSC_VER) && !defined(__clang__)

#include <intrin.h>

#if defined(_M_ARM64)
#define ow_order() __dmb(_ARM64_BARRIER_ISH)
#define ow_fence() __dmb(_ARM64_BARRIER_ISH)
#define ow_pause() __yield()
#define ow_will_write(address) __prefetch(address)
#else
#define ow_order() _ReadWriteBarrier() /* x86 keeps acquire/release order by itself */
#define ow_fence() __faststorefence()
#define ow_pause() _mm_pause()
#define ow_will_write(address) _m_prefetchw(address)
#endif
#define ow_compiler_fence() _ReadWriteBarrier()

#define OW_DEFINE_ATOMICS(bits, word, suffix)                                                 \
    static inline uint##bits##_t ow_load##bits(const uint##bits##_t *p) {                     \
        uint##bits##_t value = __iso_volatile_load##bits((const volatile __int##bits *)p);    \
        ow_order();                                                                           \
        return value;                                                                         \
    }                                                                                         \
    static inline void ow_store##bits(uint##bits##_t *p, uint##bits##_t value) {              \
        ow_order();                                                                           \
        __iso_volatile_store##bits((volatile __int##bits *)p, value);                         \
    }                                                                                         \
    static inline uint##bits##_t ow_swap##bits(uint##bits##_t *p, uint##bits##_t value) {     \
        return _InterlockedExchange##suffix((volatile word *)p, value);                       \
    }                                                                                         \
    static inline void ow_or##bits(uint##bits##_t *p, uint##bits##_t value) {                 \
        _InterlockedOr##suffix((volatile word *)p, value);                                    \
    }                                                                                         \
    static inline bool ow_cas##bits(uint##bits##_t *p, uint##bits##_t from, uint##bits##_t to) { \
        return _InterlockedCompareExchange##suffix((volatile word *)p, to, from) == (word)from;  \
    }

OW_DEFINE_ATOMICS(32, long, )
OW_DEFINE_ATOMICS(64, __int64, 64)

static inline unsigned ow_lowest_bit(uint64_t bits) {
    unsigned long index;
    _BitScanForward64(&index, bits);
    return index;
}

static inline unsigned ow_highest_bit(uint64_t bits) {
    unsigned long index;
    _BitScanReverse64(&index, bits);
    return index;
}

#else /* gcc and clang */

#define ow_compiler_fence() __atomic_signal_fence(__ATOMIC_SEQ_CST)

/* ow_fence() orders an earlier read-modify-write before a later load. */
#if defined(__x86_64__)
#define ow_fence() ow_compiler_fence() /* locked instructions are already full barriers */
#define ow_pause() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define ow_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define ow_pause() __asm__ volatile("yield")
#else
#define ow_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define ow_pause() ow_compiler_fence()
#endif

/* Start to fetch a cache line for writing. On x86, compilers would only fetch it for reading. */
#if defined(__x86_64__)
#define ow_will_write(address) __asm__("prefetchw %0" : : "m"(*(const char *)(address)))
#else
#define ow_will_write(address) __builtin_prefetch(address, 1)
#endif

#define OW_DEFINE_ATOMICS(bits)                                                               \
    static inline uint##bits##_t ow_load##bits(const uint##bits##_t *p) {                     \
        return __atomic_load_n(p, __ATOMIC_ACQUIRE);                                          \
    }                                                                                         \
    static inline void ow_store##bits(uint##bits##_t *p, uint##bits##_t value) {              \
        __atomic_store_n(p, value, __ATOMIC_RELEASE);                                         \
    }                                                                                         \
    static inline uint##bits##_t ow_swap##bits(uint##bits##_t *p, uint##bits##_t value) {     \
        return __atomic_exchange_n(p, value, __ATOMIC_SEQ_CST);                               \
    }                                                                                         \
    static inline void ow_or##bits(uint##bits##_t *p, uint##bits##_t value) {                 \
        __atomic_fetch_or(p, value, __ATOMIC_SEQ_CST);                                        \
    }                                                                                         \
    static inline bool ow_cas##bits(uint##bits##_t *p, uint##bits##_t from, uint##bits##_t to) { \
        return __atomic_compare_exchange_n(p, &from, to, 0, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED); \
    }

OW_DEFINE_ATOMICS(32)
OW_DEFINE_ATOMICS(64)

static inline unsigned ow_lowest_bit(uint64_t bits) { return (unsigned)__builtin_ctzll(bits); }
static inline unsigned ow_highest_bit(uint64_t bits) {
    return 63 - (unsigned)__builtin_clzll(bits);
}

#endif
#endif
