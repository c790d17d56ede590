/* The pattern OW_LATEST: reading the newest message where it lies, and dropping older ones.
 *
 * Readers own nothing, so they can never block a sender. A reader stamps the message with the time,
 * which asks senders to spare it, and checks after its copy that the message is still there.
 */
#include "internal.h"

/* A reader that has not renewed its stamp for this long is taken to have stopped. */
#define READER_GRACE (2 * OW_SECOND)

ow_status ow_peek(ow_region *region, uint64_t newer_than, ow_glimpse *glimpse, ow_wait *wait) {
    uint32_t seen = ow_rings(region, OW_ARRIVAL_BELL), flags = ow_flags(region);
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    uint32_t index = ow_queue_in(region)->messages.tail;
    ow_block *block = &region->blocks[index];
    bool found = index && block->order > newer_than;
    if (found) {
        block->since = ow_os_now();
        *glimpse = (ow_glimpse){index, block->offset, block->size, block->order, block->token,
                                block->since};
    }
    ow_unlock(region);
    return found ? OW_OK : ow_nothing_yet(flags, seen, true, wait);
}

ow_status ow_confirm(ow_region *region, ow_glimpse *glimpse, bool finished, ow_wait *wait) {
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    ow_block *block = &region->blocks[glimpse->block];
    bool intact = ow_state_of(block) == OW_QUEUED && block->order == glimpse->order;
    if (intact && !finished) block->since = glimpse->time = ow_os_now();
    else if (intact && block->since == glimpse->time) block->since = 0; /* no later reader came */
    ow_unlock(region);
    return intact ? OW_OK : OW_STALE;
}

/* Versions that are being read are spared for as long as there is room. The oldest of them goes
 * last, so that one slow reader always finishes. */
uint32_t ow_drop_replaced_for_room(ow_region *region, uint64_t size) {
    const ow_list *messages = &ow_queue_in(region)->messages;
    uint64_t now = ow_os_now();
    for (;;) {
        uint32_t youngest = OW_NONE;
        for (uint32_t index = messages->head, next; index != messages->tail; index = next) {
            const ow_block *block = &region->blocks[index];
            next = block->link;
            if (block->since && block->since + READER_GRACE > now) youngest = index;
            else ow_drop(region, index);
        }
        uint32_t before = ow_find_room(region, size);
        if (before || !youngest) return before;
        ow_drop(region, youngest);
    }
}
