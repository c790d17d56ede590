/* Moving a queue to a region of another size, and returning a copy of a message to a queue. */
#include "internal.h"

uint32_t ow_copy_in(ow_region *region, unsigned zone, const void *message, uint64_t size,
                    uint64_t token) {
    if (size > region->max_message || ow_blocks_with_bytes(region->header) >= region->block_limit)
        return OW_NONE;
    uint32_t before = ow_find_gap(region, zone, size);
    if (!before) return OW_NONE;
    uint32_t index = ow_allocate(region, before, size, token);
    memcpy((char *)region->header + region->blocks[index].offset, message, size);
    return index;
}

static bool copy_messages(const ow_region *from, ow_region *to, uint32_t first) {
    for (uint32_t index = first; index; index = from->blocks[index].link) {
        const ow_block *block = &from->blocks[index];
        const char *message = (const char *)from->header + block->offset;
        uint32_t copy = ow_copy_in(to, OW_MAIN, message, block->size, block->token);
        if (!copy) return false;
        to->blocks[copy].order = block->order;
        ow_set_state(to, &to->blocks[copy], OW_QUEUED);
        ow_append(to, &ow_queue_in(to)->messages, copy);
    }
    return true;
}

ow_status ow_move(ow_region *from, ow_region *to, ow_wait *wait) {
    ow_queue *old = ow_queue_in(from), *new = ow_queue_in(to);
    ow_status status = ow_enter(from, wait);
    if (status != OW_OK) return status;
    OW_STEP("move: locked");
    uint32_t first = old->pattern == OW_LATEST ? old->messages.tail : old->messages.head;
    if (!(old->pattern == OW_SERVICE ? ow_copy_calls(from, to) : copy_messages(from, to, first))) {
        ow_unlock(from);
        return OW_UNFIT;
    }
    new->sent = old->sent, new->received = old->received, new->lost = old->lost;
    new->copied = old->copied, new->pickled = old->pickled, new->history = old->history;
    new->dropped = old->dropped + ow_queued(from) - ow_queued(to);
    ow_store32(&to->header->flags, ow_flags(from));
    OW_STEP("move: copied");

    /* The flag is raised under the lock, so no message is sent or taken here after the copy. */
    ow_raise_flags(from, OW_MOVED);
    OW_STEP("move: announced");
    while (old->messages.head) ow_drop(from, old->messages.head);
    ow_free_parked(from);
    ow_unlock(from);
    return OW_OK;
}

ow_status ow_requeue(ow_region *region, const void *message, uint64_t size, ow_wait *wait) {
    ow_queue *queue = ow_queue_in(region);
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    ow_collect(region);
    uint32_t index = ow_copy_in(region, OW_MAIN, message, size, 0), head = queue->messages.head;
    if (index) {
        ow_block *block = &region->blocks[index];
        ow_peer *me = &region->peers[region->me];
        /* This message was ahead of all that are queued, so the order before theirs is unused. */
        block->order = head ? region->blocks[head].order - 1 : queue->sent;
        queue->received--;
        if (queue->copied) queue->copied--;
        me->received--;
        ow_set_state(region, block, OW_QUEUED);
        block->link = head;
        queue->messages.head = index;
        if (!head) queue->messages.tail = index;
    }
    ow_unlock(region);
    if (!index) return OW_UNFIT;
    ow_ring_arrival(region);
    return OW_OK;
}
