/* The pattern OW_LATEST: reading the newest message where it lies, and dropping older ones.
 *
 * A reader that copies owns nothing. It stamps the version with the time, which asks senders to
 * spare it, and checks after its copy that the version is still there.
 *
 * A reader that keeps views has a pin: a descriptor of its own, which is freed if it dies. A pinned
 * version is never dropped. No version straddles two thirds of the region, and all pinned ones lie
 * in the same third. The newest takes at most one more, so the last can always be cleared for the
 * next version, and no sender waits for a reader.
 */
#include "internal.h"

/* A reader that has not renewed its stamp for this long is taken to have stopped. */
#define READER_GRACE (2 * OW_SECOND)
#define PINNED (1ull << 63) /* in a version's `since`; valid only just after mark_pinned */

enum { THIRDS = 3, NO_THIRD = THIRDS };

static unsigned third_of(const ow_region *region, const ow_block *block) {
    return (unsigned)((block->offset - region->data_offset) / region->max_message);
}

/* The third that has the pinned versions, or NO_THIRD. */
static unsigned pinned_third(const ow_region *region) {
    for (uint32_t index = OW_FIRST_BLOCK; index < region->header->descriptors_touched; index++)
        if (ow_is_pin(&region->blocks[index])) return third_of(region, &region->blocks[index]);
    return NO_THIRD;
}

/* ---- Readers ---- */

/* Take the lock if the newest version is above `newer_than`, and return OW_OK. */
static ow_status begin_reading(ow_region *region, uint64_t newer_than, ow_wait *wait) {
    uint32_t seen = ow_rings(region, OW_ARRIVAL_BELL), flags = ow_flags(region);
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    uint32_t newest = ow_queue_in(region)->messages.tail;
    if (newest && region->blocks[newest].order > newer_than) return OW_OK;
    ow_unlock(region);
    return ow_nothing_yet(flags, seen, true, wait);
}

static void count_read(ow_region *region, uint64_t version) {
    ow_peer *me = &region->peers[region->me];
    ow_queue_in(region)->history.reads++;
    me->received++;
    if (version > me->version) me->version = version;
}

ow_status ow_peek(ow_region *region, uint64_t newer_than, ow_glimpse *glimpse, ow_wait *wait) {
    ow_status status = begin_reading(region, newer_than, wait);
    if (status != OW_OK) return status;
    uint32_t index = ow_queue_in(region)->messages.tail;
    ow_block *block = &region->blocks[index];
    block->since = ow_os_now();
    *glimpse = (ow_glimpse){index, block->offset, block->size, block->order, block->token,
                            block->since};
    ow_unlock(region);
    return OW_OK;
}

ow_status ow_confirm(ow_region *region, ow_glimpse *glimpse, bool finished, ow_wait *wait) {
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    ow_block *block = &region->blocks[glimpse->block];
    bool intact = ow_state_of(block) == OW_QUEUED && block->order == glimpse->order;
    if (intact && !finished) {
        block->since = glimpse->time = ow_os_now();
    } else if (intact) {
        if ((block->since & ~PINNED) == glimpse->time) block->since = 0; /* no later reader came */
        if (!glimpse->relayed) count_read(region, glimpse->order), ow_queue_in(region)->copied++;
    }
    ow_unlock(region);
    return intact ? OW_OK : OW_STALE;
}

static bool may_pin(const ow_region *region, const ow_block *version) {
    unsigned pinned = pinned_third(region);
    /* The pins and their versions then take at most half of the descriptors. */
    return region->header->count[OW_HELD] < region->block_limit / 4 &&
           ow_blocks_with_bytes(region->header) < region->block_limit &&
           (pinned == NO_THIRD || pinned == third_of(region, version));
}

ow_status ow_pin(ow_region *region, uint64_t newer_than, ow_claim *claim, ow_wait *wait) {
    ow_status status = begin_reading(region, newer_than, wait);
    if (status != OW_OK) return status;
    OW_STEP("pin: locked");
    ow_collect(region);
    ow_queue *queue = ow_queue_in(region);
    const ow_block *version = &region->blocks[queue->messages.tail];
    if (ow_overflow_size(version->token)) {
        status = OW_UNFIT;
    } else if (may_pin(region, version)) {
        uint32_t index = ow_new_descriptor(region);
        ow_block *pin = &region->blocks[index];
        pin->before = queue->messages.tail, pin->offset = version->offset, pin->size = 0;
        pin->order = version->order, pin->token = version->token, pin->since = ow_os_now();
        ow_set_state(region, pin, OW_HELD);
        OW_STEP("pin: committed");
        count_read(region, version->order);
        *claim = (ow_claim){.block = index, .lendable = true, .offset = version->offset,
                            .size = version->size, .order = pin->order, .token = pin->token};
    } else {
        queue->history.refused_pins++;
        status = OW_UNFIT;
    }
    ow_unlock(region);
    OW_STEP("pin: unlocked");
    ow_ring_front(region); /* what was collected may be the room that a sender waits for */
    return status;
}

/* ---- Senders ---- */

static void mark_pinned(ow_region *region) {
    ow_block *blocks = region->blocks;
    for (uint32_t index = ow_queue_in(region)->messages.head; index; index = blocks[index].link)
        blocks[index].since &= ~PINNED;
    for (uint32_t index = OW_FIRST_BLOCK; index < region->header->descriptors_touched; index++)
        if (ow_is_pin(&blocks[index])) blocks[blocks[index].before].since |= PINNED;
}

static uint32_t find_room_in(const ow_region *region, unsigned third, ow_claim *claim) {
    uint64_t start = region->data_offset + third * region->max_message;
    uint64_t end = start + region->max_message;
    for (uint32_t index = OW_MAIN_EDGE; region->blocks[index].offset < end;) {
        const ow_block *block = &region->blocks[index];
        claim->offset = ow_end_of(block) > start ? ow_end_of(block) : start;
        uint64_t needed = claim->offset + claim->size;
        if (needed <= end && needed <= region->blocks[block->after].offset) return index;
        index = block->after;
    }
    return OW_NONE;
}

/* The first choice is the third where the new version could be pinned beside the earlier ones. */
static uint32_t find_room(const ow_region *region, ow_claim *claim) {
    if (ow_blocks_with_bytes(region->header) >= region->block_limit) return OW_NONE;
    uint32_t newest = ow_queue_in(region)->messages.tail;
    unsigned best = pinned_third(region);
    if (best == NO_THIRD) best = newest ? third_of(region, &region->blocks[newest]) : 0;
    uint32_t before = find_room_in(region, best, claim);
    for (unsigned third = 0; third < THIRDS && !before; third++)
        if (third != best) before = find_room_in(region, third, claim);
    return before;
}

/* Versions that are being copied are spared for as long as there is room. The oldest of them goes
 * last, so that one slow reader always finishes. */
uint32_t ow_make_room_for_version(ow_region *region, ow_claim *claim) {
    const ow_list *messages = &ow_queue_in(region)->messages;
    uint64_t now = ow_os_now();
    mark_pinned(region);
    for (;;) {
        uint32_t youngest = OW_NONE;
        for (uint32_t index = messages->head, next; index != messages->tail; index = next) {
            const ow_block *block = &region->blocks[index];
            next = block->link;
            if (block->since & PINNED) continue;
            if (block->since && block->since + READER_GRACE > now) youngest = index;
            else ow_drop(region, index);
        }
        uint32_t before = find_room(region, claim);
        if (before || !youngest) return before;
        ow_drop(region, youngest);
    }
}
