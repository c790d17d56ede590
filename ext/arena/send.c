/* Finding room for a message, and queueing it once it is written. */
#include "internal.h"

/* A reader that began longer ago than this is taken to have stopped. */
#define READER_GRACE (2 * OW_SECOND)

static ow_status refusal(const ow_arena *arena, const ow_claim *claim) {
    uint32_t flags = ow_flags(arena);
    if (flags & OW_DESTROYED) return OW_BROKEN;
    return flags & (claim->relayed ? OW_SEALED : OW_SHUT) ? OW_CLOSED : OW_OK;
}

static bool within_counts(const ow_arena *arena, uint32_t queued) {
    const ow_header *header = arena->header;
    uint32_t coming = header->count[OW_WRITING] + queued;
    return (!header->maxsize || coming < header->maxsize) &&
           coming + header->count[OW_READING] + header->count[OW_HELD] < arena->block_limit;
}

/* A message in the reserve zone costs its receiver a copy. So it goes there only when kept
 * blocks would otherwise leave senders less than one largest message's worth of room. */
static bool may_use_reserve(const ow_arena *arena, uint64_t passing, uint64_t size) {
    const ow_header *header = arena->header;
    return header->on_full == OW_KEEP_NEWEST ||
           (header->count[OW_HELD] && passing + size <= arena->max_message);
}

/* The block after which `size` bytes can go, or OW_NONE. */
static uint32_t find_room(const ow_arena *arena, uint64_t size) {
    if (!within_counts(arena, arena->header->count[OW_QUEUED])) return OW_NONE;
    uint32_t before = ow_find_gap(arena, OW_MAIN, size);
    if (before || !may_use_reserve(arena, ow_passing_bytes(arena->header), size)) return before;
    return ow_find_gap(arena, OW_RESERVE, size);
}

static void drop(ow_arena *arena, uint32_t index) {
    ow_remove(arena, &arena->header->queue, index);
    ow_free(arena, index);
    arena->header->dropped++;
}

static bool dropping_would_help(const ow_arena *arena, uint64_t size) {
    const ow_header *header = arena->header;
    uint64_t staying = ow_passing_bytes(header) - header->bytes[OW_QUEUED];
    if (!within_counts(arena, 0)) return false;
    if (!staying) return true; /* the whole reserve zone would be free */
    if (may_use_reserve(arena, staying, size) && ow_gap_behind_queue(arena, OW_RESERVE, size))
        return true;
    return ow_gap_behind_queue(arena, OW_MAIN, size);
}

static uint32_t drop_oldest_for_room(ow_arena *arena, uint64_t size) {
    uint32_t before = find_room(arena, size);
    if (before || !dropping_would_help(arena, size)) return before;
    while (!before && arena->header->queue.head) {
        drop(arena, arena->header->queue.head);
        before = find_room(arena, size);
    }
    return before;
}

/* Drop all but the newest message, sparing those being read for as long as there is room.
 * The oldest of them goes last, so that one slow reader always finishes. */
static uint32_t drop_superseded_for_room(ow_arena *arena, uint64_t size) {
    const ow_list *queue = &arena->header->queue;
    uint64_t now = ow_os_now();
    for (;;) {
        uint32_t youngest = OW_NONE;
        for (uint32_t index = queue->head, next; index != queue->tail; index = next) {
            const ow_block *block = &arena->blocks[index];
            next = block->link;
            if (block->since && block->since + READER_GRACE > now) youngest = index;
            else drop(arena, index);
        }
        uint32_t before = find_room(arena, size);
        if (before || !youngest) return before;
        drop(arena, youngest);
    }
}

static uint32_t make_room(ow_arena *arena, uint64_t size) {
    switch (arena->header->on_full) {
    case OW_DROP_OLDEST: return drop_oldest_for_room(arena, size);
    case OW_KEEP_NEWEST: return drop_superseded_for_room(arena, size);
    default: return find_room(arena, size);
    }
}

static void allocate(ow_arena *arena, ow_claim *claim, uint32_t before) {
    ow_header *header = arena->header;
    if (claim->block) {
        ow_line_leave(arena, claim->block);
        ow_free(arena, claim->block);
    }
    claim->block = ow_new_descriptor(arena);
    claim->offset = arena->blocks[before].offset + ow_padded(arena->blocks[before].size);
    ow_block *block = &arena->blocks[claim->block];
    block->offset = claim->offset;
    block->size = claim->size;
    block->token = claim->token;
    block->since = 0;
    ow_set_state(arena, block, OW_WRITING);
    OW_STEP("send: allocated");
    ow_place(arena, claim->block, before);
    claim->backlog = header->bytes[OW_QUEUED];
    /* Receivers may keep half of the descriptors, so senders must be able to keep only fewer. */
    claim->lendable = !ow_in_reserve(arena, block) &&
                      header->count[OW_HELD] + header->count[OW_WRITING] < arena->block_limit / 2;
}

ow_status ow_acquire(ow_arena *arena, ow_claim *claim, ow_wait *wait) {
    ow_header *header = arena->header;
    ow_status status = refusal(arena, claim);
    if (status != OW_OK) return status;
    if (!ow_lock(arena, wait)) return OW_BUSY;
    OW_STEP("send: locked");
    uint32_t front = header->line.head;
    uint64_t passing = ow_passing_bytes(header) + header->bytes[OW_HELD];
    ow_collect(arena);
    bool freed = passing != ow_passing_bytes(header) + header->bytes[OW_HELD];

    uint32_t before = ow_line_admits(arena, claim->block) ? make_room(arena, claim->size) : OW_NONE;
    if (before) allocate(arena, claim, before);
    else claim->block = ow_line_wait(arena, claim->block, wait);

    /* Tell a new front that it is one, and the old one of room that we collected but left. */
    bool news = header->line.head != claim->block &&
                (header->line.head != front || (freed && !before));
    ow_unlock(arena);
    if (news) ow_ring_front(arena);
    if (before) {
        OW_STEP("send: writing");
        return OW_OK;
    }
    status = refusal(arena, claim); /* again, since a close may have rung before we listened */
    return status == OW_OK ? OW_WAIT : status;
}

ow_status ow_commit(ow_arena *arena, ow_claim *claim, ow_wait *wait) {
    ow_header *header = arena->header;
    OW_STEP("send: written");
    if (!ow_lock(arena, wait)) return ow_flags(arena) & OW_DESTROYED ? OW_BROKEN : OW_BUSY;
    ow_status status = refusal(arena, claim); /* under the lock, so no receiver has seen the end */
    if (status == OW_OK) {
        ow_block *block = &arena->blocks[claim->block];
        if (claim->order <= header->sent) claim->order = header->sent + 1;
        block->order = claim->order;
        ow_set_state(arena, block, OW_QUEUED);
        OW_STEP("send: committed");
        ow_append(arena, &header->queue, claim->block);
        header->sent = claim->order;
        if (claim->pickled) header->pickled++;
        arena->peers[arena->me].sent++;
        claim->block = OW_NONE;
    }
    ow_unlock(arena);
    if (status != OW_OK) return status;
    OW_STEP("send: queued");
    ow_ring_arrival(arena);
    return OW_OK;
}

ow_status ow_keep(ow_arena *arena, ow_claim *claim, ow_wait *wait) {
    if (!ow_lock(arena, wait)) return ow_flags(arena) & OW_DESTROYED ? OW_BROKEN : OW_BUSY;
    arena->blocks[claim->block].since = ow_os_now();
    ow_set_state(arena, &arena->blocks[claim->block], OW_HELD);
    ow_unlock(arena);
    ow_ring_front(arena);
    return OW_OK;
}
