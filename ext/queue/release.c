/* Giving a block back, from anywhere: nothing here waits for the lock. */
#include "internal.h"

/* A sender has given up its place in line, and only the holder of the lock can tell who is next.
 * If the lock is busy, wake everyone instead. */
static void pass_turn_on(ow_region *region) {
    ow_wait busy;
    if (ow_lock(region, &busy)) {
        ow_collect(region);
        ow_unlock(region);
    } else {
        ow_wake_all(region);
    }
}

void ow_release(ow_region *region, ow_claim *claim) {
    uint32_t index = claim->block;
    if (!index) return;
    claim->block = OW_NONE;
    bool was_in_line = ow_state_of(&region->blocks[index]) == OW_WAITING;
    ow_mark_released(region, index);
    if (was_in_line) pass_turn_on(region);
    ow_fence();
    ow_ring_front(region);
}

void ow_release_several(ow_region *region, ow_claim *claims, uint32_t count) {
    for (ow_claim *claim = claims; claim < claims + count; claim++) {
        ow_mark_released(region, claim->block);
        claim->block = OW_NONE;
    }
    ow_fence();
    ow_ring_front(region);
}
