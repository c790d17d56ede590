/* Taking messages off the queue, or reading the newest where it lies. */
#include "internal.h"

/* What a receiver that found nothing should do. `flags` were read before it looked. */
static ow_status nothing_yet(uint32_t flags, uint32_t seen, ow_wait *wait) {
    *wait = (ow_wait){.bell = OW_ARRIVAL_BELL, .seen = seen, .spin = true};
    return flags & OW_SEALED ? OW_CLOSED : OW_WAIT;
}

static bool may_lend(ow_arena *arena, ow_claim *claim, const ow_block *block) {
    const uint32_t *held = &arena->header->count[OW_HELD];
    bool in_reserve = ow_in_reserve(arena, block);
    if (!in_reserve && *held < arena->block_limit / 2) return true;
    ow_collect(arena); /* the count includes blocks that were released since the last send */
    claim->crowded = *held > 1;
    return !in_reserve && *held < arena->block_limit / 2;
}

static ow_status take_head(ow_arena *arena, ow_claim *claim, ow_take_mode mode, uint64_t limit) {
    ow_header *header = arena->header;
    uint32_t index = header->queue.head;
    ow_block *block = &arena->blocks[index];
    *claim = (ow_claim){.offset = block->offset, .size = block->size, .order = block->order,
                        .token = block->token, .backlog = header->bytes[OW_QUEUED]};
    claim->lendable = mode != OW_TAKE_BRIEFLY && may_lend(arena, claim, block);
    if (block->size > limit || (mode == OW_TAKE_PLAIN && (!claim->lendable || claim->token)))
        return OW_AWKWARD;

    block->since = ow_os_now();
    ow_set_state(arena, block, claim->lendable ? OW_HELD : OW_READING);
    OW_STEP("receive: committed");
    ow_remove(arena, &header->queue, index);
    header->received++;
    header->copied += !claim->lendable;
    arena->peers[arena->me].received++;
    claim->block = index;
    return OW_OK;
}

ow_status ow_take(ow_arena *arena, ow_claim *claim, ow_take_mode mode, uint64_t limit,
                  ow_wait *wait) {
    ow_header *header = arena->header;
    uint32_t seen = ow_rings(arena, OW_ARRIVAL_BELL), flags = ow_flags(arena);
    if (flags & OW_DESTROYED) return OW_BROKEN;
    /* If nothing has come since we emptied the queue, leave the lock to the senders. */
    if (arena->empty_at == seen + 1ull && !flags) return nothing_yet(flags, seen, wait);
    if (!ow_lock(arena, wait)) return OW_BUSY;
    OW_STEP("receive: locked");
    ow_status status = header->queue.head ? take_head(arena, claim, mode, limit)
                                          : nothing_yet(flags, seen, wait);
    arena->empty_at = header->queue.head ? 0 : seen + 1ull;
    /* Taking frees no bytes, but may satisfy `maxsize`, or open the reserve zone. */
    bool helps = header->maxsize || ow_passing_bytes(header) < arena->max_message;
    bool drained = header->count[OW_QUEUED] == OW_LONG_QUEUE / 2;
    ow_unlock(arena);
    if (status != OW_OK) return status;
    OW_STEP("receive: taken");
    if (drained) ow_ring(arena, OW_DRAIN_BELL);
    if (helps) ow_ring_front(arena);
    return OW_OK;
}

ow_status ow_put_back(ow_arena *arena, ow_claim *claim, ow_wait *wait) {
    ow_header *header = arena->header;
    if (!ow_lock(arena, wait)) return ow_flags(arena) & OW_DESTROYED ? OW_BROKEN : OW_BUSY;
    ow_block *block = &arena->blocks[claim->block];
    header->received--;
    header->copied -= !claim->lendable;
    arena->peers[arena->me].received--;
    ow_set_state(arena, block, OW_QUEUED);

    uint32_t *link = &header->queue.head;
    while (*link && arena->blocks[*link].order < block->order) link = &arena->blocks[*link].link;
    block->link = *link;
    *link = claim->block;
    if (!block->link) header->queue.tail = claim->block;
    claim->block = OW_NONE;
    ow_unlock(arena);
    ow_ring_arrival(arena);
    return OW_OK;
}

ow_status ow_peek(ow_arena *arena, uint64_t newer_than, ow_glimpse *glimpse, ow_wait *wait) {
    uint32_t seen = ow_rings(arena, OW_ARRIVAL_BELL), flags = ow_flags(arena);
    if (flags & OW_DESTROYED) return OW_BROKEN;
    if (!ow_lock(arena, wait)) return OW_BUSY;
    uint32_t index = arena->header->queue.tail;
    ow_block *block = &arena->blocks[index];
    bool found = index && block->order > newer_than;
    if (found) {
        block->since = ow_os_now(); /* asks senders to spare it */
        *glimpse = (ow_glimpse){index, block->offset, block->size, block->order, block->token,
                                block->since};
    }
    ow_unlock(arena);
    return found ? OW_OK : nothing_yet(flags, seen, wait);
}

ow_status ow_confirm(ow_arena *arena, const ow_glimpse *glimpse, ow_wait *wait) {
    if (!ow_lock(arena, wait)) return ow_flags(arena) & OW_DESTROYED ? OW_BROKEN : OW_BUSY;
    ow_block *block = &arena->blocks[glimpse->block];
    bool intact = ow_state_of(block) == OW_QUEUED && block->order == glimpse->order;
    if (intact && block->since == glimpse->time) block->since = 0; /* nobody began after us */
    ow_unlock(arena);
    return intact ? OW_OK : OW_STALE;
}
