/* Giving blocks back without the lock.
 *
 * The owner marks its descriptor, and leaves a hint that says where to look. Only the mark is
 * believed, so a hint that is stale, or lost with a process, does no harm.
 */
#include "internal.h"

static uint32_t summary_words(const ow_arena *arena) {
    return (arena->header->descriptors_touched + 4095) / 4096;
}

bool ow_has_hints(const ow_arena *arena) {
    for (uint32_t group = 0; group < summary_words(arena); group++)
        if (ow_load64(&arena->header->hint_summary[group])) return true;
    return false;
}

static void collect_word(ow_arena *arena, uint32_t word) {
    for (uint64_t bits = ow_swap64(&arena->hints[word], 0); bits; bits &= bits - 1) { /* [hint] */
        uint32_t index = word * 64 + ow_lowest_bit(bits), tag = ow_tag(&arena->blocks[index]);
        if (!(tag & OW_RELEASED)) continue;
        if ((tag & OW_STATE_MASK) == OW_WAITING) ow_line_leave(arena, index);
        ow_free(arena, index);
    }
}

void ow_collect(ow_arena *arena) {
    for (uint32_t group = 0; group < summary_words(arena); group++) {
        uint64_t *summary = &arena->header->hint_summary[group];
        if (!ow_load64(summary)) continue;
        for (uint64_t bits = ow_swap64(summary, 0); bits; bits &= bits - 1) /* [hint] */
            collect_word(arena, group * 64 + ow_lowest_bit(bits));
    }
}

/* For a sender that has given up its place. Without the lock, it cannot tell who is next. */
static void pass_turn_on(ow_arena *arena) {
    ow_wait busy;
    if (ow_lock(arena, &busy)) {
        ow_collect(arena);
        ow_unlock(arena);
    } else {
        ow_wake_all(arena);
    }
}

void ow_release(ow_arena *arena, ow_claim *claim) {
    uint32_t index = claim->block;
    if (!index) return;
    claim->block = OW_NONE;
    uint32_t tag = ow_tag(&arena->blocks[index]);
    OW_STEP("release: begun");
    ow_store32(&arena->blocks[index].tag, tag | OW_RELEASED); /* [tag] */
    OW_STEP("release: marked");
    ow_or64(&arena->hints[index / 64], 1ull << (index % 64));                         /* [hint] */
    ow_or64(&arena->header->hint_summary[index / 4096], 1ull << (index / 64 % 64)); /* [hint] */
    OW_STEP("release: hinted");

    if ((tag & OW_STATE_MASK) == OW_WAITING) pass_turn_on(arena);
    ow_fence();
    ow_ring_front(arena);
}
