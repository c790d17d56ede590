/* The lock, and the bells that processes sleep on. */
#include "internal.h"

#define LOCK_SPINS 200                     /* far longer than a running holder keeps the lock */
#define SPIN_TIME (5 * OW_MICROSECOND)     /* without letting another thread have the CPU */
#define YIELD_TIME (50 * OW_MICROSECOND)   /* about what falling asleep and waking cost */
#define LOCK_NAP (100 * OW_MICROSECOND)    /* the first; a paused holder gets longer ones */
#define ONE_SLEEPER (1ull << 32)

bool ow_lock(ow_arena *arena, ow_wait *wait) {
    uint32_t *lock = &arena->header->lock;
    if (ow_cas32(lock, 0, arena->me + 1)) return true; /* [lock] */
    for (int spin = 0; spin < LOCK_SPINS; spin++) {
        ow_pause();
        if (!ow_load32(lock) && ow_cas32(lock, 0, arena->me + 1)) return true; /* [lock] */
    }
    *wait = (ow_wait){.bell = OW_LOCK_BELL, .spin = true};
    return false;
}

void ow_ring(const ow_arena *arena, uint32_t bell) {
    uint64_t *word = &arena->header->bells[bell].word, old;
    do old = ow_load64(word);
    while (!ow_cas64(word, old, (uint32_t)(old + 1))); /* [bell] */
    if (old >= ONE_SLEEPER) ow_os_gate_wake(&arena->gates[bell], (uint32_t)(old >> 32));
}

void ow_wake_all(const ow_arena *arena) {
    for (uint32_t bell = 0; bell < OW_BELLS; bell++) ow_ring(arena, bell);
}

static bool is_over(const ow_arena *arena, const ow_wait *wait) {
    if (wait->bell != OW_LOCK_BELL) return ow_rings(arena, wait->bell) != wait->seen;
    return !ow_load32(&arena->header->lock) || (ow_flags(arena) & OW_DESTROYED);
}

/* Add to a bell's sleepers, unless it has rung: a ring takes them all off. */
static bool add_sleepers(const ow_arena *arena, const ow_wait *wait, uint64_t change) {
    uint64_t *word = &arena->header->bells[wait->bell].word;
    for (;;) {
        uint64_t old = ow_load64(word);
        if ((uint32_t)old != wait->seen) return false;
        if (ow_cas64(word, old, old + change)) return true;
    }
}

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

void ow_sleep(const ow_arena *arena, const ow_wait *wait, uint64_t nanoseconds) {
    if (wait->limit) nanoseconds = least(nanoseconds, wait->limit);
    uint64_t start = ow_os_now(), spent = 0;
    for (; wait->spin && spent < least(nanoseconds, YIELD_TIME); spent = ow_os_now() - start) {
        for (int spin = 0; spin < 8; spin++) {
            if (is_over(arena, wait)) return;
            ow_pause();
        }
        if (spent > SPIN_TIME) ow_os_yield();
    }
    if (wait->bell == OW_LOCK_BELL) {
        for (; spent < nanoseconds && !is_over(arena, wait); spent = ow_os_now() - start)
            ow_os_nap(least(nanoseconds - spent, LOCK_NAP + spent / 4));
    } else if (spent < nanoseconds && add_sleepers(arena, wait, ONE_SLEEPER)) {
        OW_STEP("wait: asleep");
        ow_os_gate_wait(&arena->gates[wait->bell], wait->seen, nanoseconds - spent);
        add_sleepers(arena, wait, 0 - ONE_SLEEPER);
    }
}
