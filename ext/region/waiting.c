/* The lock, and the bells that processes sleep on. */
#include "region.h"

#define LOCK_SPINS 200                     /* far longer than a running holder keeps the lock */
#define SPIN_TIME (5 * OW_MICROSECOND)     /* without letting another thread have the CPU */
#define YIELD_TIME (50 * OW_MICROSECOND)   /* about what falling asleep and waking cost */
#define LOCK_NAP (100 * OW_MICROSECOND)    /* the first; a paused holder gets longer ones */

/* In a bell's word. The count of sleepers may be too high, which costs a needless system call. */
#define ONE_SLEEPER (1ull << 32)
#define WATCHED (1ull << 63)

bool ow_lock(ow_region *region, ow_wait *wait) {
    uint32_t *lock = &region->header->lock;
    if (ow_cas32(lock, 0, region->me + 1)) return true; /* [lock] */
    /* Each look takes the lock's cache line from its holder, so the looks get further apart. */
    for (int spins = 0, gap = 4; spins < LOCK_SPINS; spins += gap++) {
        for (int spin = 0; spin < gap; spin++) ow_pause();
        if (!ow_load32(lock) && ow_cas32(lock, 0, region->me + 1)) return true; /* [lock] */
    }
    *wait = (ow_wait){.bell = OW_LOCK_BELL, .spin = true};
    return false;
}

ow_status ow_enter(ow_region *region, ow_wait *wait) {
    bool locked = ow_lock(region, wait);
    ow_status ending = ow_end_status(ow_flags(region));
    if (ending == OW_OK) return locked ? OW_OK : OW_BUSY;
    if (locked) ow_unlock(region);
    return ending;
}

static void ring(const ow_region *region, uint32_t bell, bool for_one) {
    uint64_t *word = &region->header->bells[bell].word, old, sleepers, staying;
    do {
        old = ow_load64(word);
        sleepers = (old & ~WATCHED) / ONE_SLEEPER;
        staying = for_one && sleepers && !(old & WATCHED) ? sleepers - 1 : 0;
    } while (!ow_cas64(word, old, staying * ONE_SLEEPER + (uint32_t)(old + 1))); /* [bell] */
    if (staying) ow_os_gate_wake_one(&region->gates[bell]);
    else if (sleepers) ow_os_gate_wake_all(&region->gates[bell], (uint32_t)sleepers);
}

void ow_ring(const ow_region *region, uint32_t bell) { ring(region, bell, false); }
void ow_ring_for_one(const ow_region *region, uint32_t bell) { ring(region, bell, true); }

void ow_wake_all(const ow_region *region) {
    for (uint32_t bell = 0; bell < OW_BELLS; bell++) ow_ring(region, bell);
}

static bool is_over(const ow_region *region, const ow_wait *wait) {
    if (wait->bell != OW_LOCK_BELL) return ow_rings(region, wait->bell) != wait->seen;
    return !ow_load32(&region->header->lock) || ow_end_status(ow_flags(region)) != OW_OK;
}

/* Add to a bell's sleepers, unless it has rung: the ringer takes off those that it wakes. */
static bool add_sleepers(const ow_region *region, const ow_wait *wait, uint64_t change) {
    uint64_t *word = &region->header->bells[wait->bell].word;
    for (;;) {
        uint64_t old = ow_load64(word);
        if ((uint32_t)old != wait->seen) return false;
        if (ow_cas64(word, old, (old + change) | (wait->watching ? WATCHED : 0))) return true;
    }
}

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

void ow_sleep(const ow_region *region, const ow_wait *wait, uint64_t nanoseconds) {
    if (wait->limit) nanoseconds = least(nanoseconds, wait->limit);
    uint64_t start = ow_os_now(), spent = 0;
    for (; spent < least(nanoseconds, wait->delay); spent = ow_os_now() - start) ow_os_yield();
    for (; wait->spin && spent < least(nanoseconds, YIELD_TIME); spent = ow_os_now() - start) {
        for (int spin = 0; spin < 8; spin++) {
            if (is_over(region, wait)) return;
            ow_pause();
        }
        if (spent > SPIN_TIME) ow_os_yield();
    }
    if (wait->bell == OW_LOCK_BELL) {
        for (; spent < nanoseconds && !is_over(region, wait); spent = ow_os_now() - start)
            ow_os_nap(least(nanoseconds - spent, LOCK_NAP + spent / 4));
    } else if (spent < nanoseconds && add_sleepers(region, wait, ONE_SLEEPER)) {
        OW_STEP("wait: asleep");
        ow_os_gate_wait(&region->gates[wait->bell], wait->seen, nanoseconds - spent);
        add_sleepers(region, wait, 0 - ONE_SLEEPER);
    }
}
