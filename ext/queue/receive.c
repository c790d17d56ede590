/* Taking messages off the queue. */
#include "internal.h"

static bool may_lend(ow_region *region, ow_claim *claim, const ow_block *block) {
    const uint32_t *held = &region->header->count[OW_HELD];
    bool in_reserve = ow_in_reserve(region, block);
    if (!in_reserve && *held < region->block_limit / 2) return true;
    ow_collect(region); /* the count includes blocks that were released since the last send */
    claim->crowded = *held > 1;
    return !in_reserve && *held < region->block_limit / 2;
}

static ow_status take_head(ow_region *region, ow_claim *claim, ow_take_mode mode, uint64_t limit) {
    ow_queue *queue = ow_queue_in(region);
    uint32_t index = queue->messages.head;
    ow_block *block = &region->blocks[index];
    *claim = (ow_claim){.offset = block->offset, .size = block->size, .order = block->order,
                        .token = block->token, .backlog = region->header->bytes[OW_QUEUED]};
    uint64_t overflow = ow_overflow_size(block->token);
    if (overflow > limit) {
        claim->size = overflow;
        return OW_UNFIT;
    }
    claim->lendable = mode != OW_TAKE_BRIEFLY && !overflow && may_lend(region, claim, block);
    if (block->size > limit || (mode == OW_TAKE_PLAIN && (!claim->lendable || claim->token)))
        return OW_UNFIT;

    if (claim->lendable) block->since = ow_os_now_roughly();
    ow_set_state(region, block, claim->lendable ? OW_HELD : OW_READING);
    OW_STEP("receive: committed");
    ow_remove(region, &queue->messages, index);
    queue->received++;
    if (!claim->lendable) queue->copied++;
    region->peers[region->me].received++;
    claim->block = index;
    if (queue->messages.head) ow_will_write(&region->blocks[queue->messages.head]);
    return OW_OK;
}

ow_status ow_begin_taking(ow_region *region, ow_wait *wait) {
    /* The bell is read only if the queue seems empty, since each read takes its cache line away
     * from the senders. */
    bool seems_empty = !ow_queued(region);
    uint32_t seen = seems_empty ? ow_rings(region, OW_ARRIVAL_BELL) : 0;
    uint32_t flags = ow_flags(region);
    /* While an open queue is empty, leave the lock to the senders. */
    if (seems_empty && !flags && !ow_queued(region))
        return ow_nothing_yet(flags, seen, false, wait);
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    OW_STEP("receive: locked");
    if (ow_queue_in(region)->messages.head) return OW_OK;
    /* No message can be queued before we unlock, so its ring will come after this read. */
    seen = ow_rings(region, OW_ARRIVAL_BELL), flags = ow_flags(region);
    ow_unlock(region);
    return ow_nothing_yet(flags, seen, false, wait);
}

/* Give up the lock, and wake the senders whom the taking of `count` messages may have helped. */
static void end_taking(ow_region *region, uint32_t count) {
    const ow_header *header = region->header;
    uint32_t left = header->count[OW_QUEUED];
    /* Taking frees no bytes, but it may satisfy `maxsize`, or open the reserve zone. */
    bool helps = ow_queue_in(region)->maxsize || ow_passing_bytes(header) < region->max_message;
    ow_unlock(region);
    if (!count) return;
    OW_STEP("receive: taken");
    if (left <= OW_LONG_QUEUE / 2 && left + count > OW_LONG_QUEUE / 2)
        ow_ring(region, OW_DRAIN_BELL);
    if (helps) ow_ring_front(region);
}

ow_status ow_take(ow_region *region, ow_claim *claim, ow_take_mode mode, uint64_t limit,
                  ow_wait *wait) {
    ow_status status = ow_begin_taking(region, wait);
    if (status != OW_OK) return status;
    status = take_head(region, claim, mode, limit);
    end_taking(region, status == OW_OK);
    return status;
}

ow_status ow_take_several(ow_region *region, ow_claim *claims, uint32_t most, uint64_t most_bytes,
                          uint32_t *taken, ow_wait *wait) {
    ow_status status = ow_begin_taking(region, wait);
    if (status != OW_OK) return status;
    uint32_t count = 0;
    uint64_t bytes = 0;
    while (count < most && bytes < most_bytes && ow_queue_in(region)->messages.head) {
        take_head(region, &claims[count], OW_TAKE_BRIEFLY, UINT64_MAX);
        bytes += claims[count++].size;
    }
    end_taking(region, *taken = count);
    return OW_OK;
}

void ow_untake(ow_region *region, uint32_t index) {
    ow_queue *queue = ow_queue_in(region);
    ow_block *block = &region->blocks[index];
    ow_peer *me = &region->peers[region->me];
    queue->received--;
    me->received--;
    ow_set_state(region, block, OW_QUEUED);

    uint32_t *link = &queue->messages.head;
    while (*link && region->blocks[*link].order < block->order) link = &region->blocks[*link].link;
    block->link = *link;
    *link = index;
    if (!block->link) queue->messages.tail = index;
}

ow_status ow_put_back(ow_region *region, ow_claim *claim, ow_wait *wait) {
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    ow_queue_in(region)->copied -= !claim->lendable;
    ow_untake(region, claim->block);
    claim->block = OW_NONE;
    ow_unlock(region);
    ow_ring_arrival(region);
    return OW_OK;
}

ow_status ow_watch(ow_region *region, uint64_t order, ow_wait *wait) {
    uint32_t seen = ow_rings(region, OW_ARRIVAL_BELL), flags = ow_flags(region);
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    uint32_t newest = ow_queue_in(region)->messages.tail;
    bool found = newest && region->blocks[newest].order > order;
    ow_unlock(region);
    return found ? OW_OK : ow_nothing_yet(flags, seen, true, wait);
}
