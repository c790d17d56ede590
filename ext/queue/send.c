/* Finding room for a message, and queueing it once it is written. */
#include "internal.h"

#define SMALL_MESSAGE 16384u
#define COLLECT_EVERY 16u

static ow_status refusal(const ow_region *region, const ow_claim *claim) {
    uint32_t flags = ow_flags(region);
    if (ow_end_status(flags) != OW_OK) return ow_end_status(flags);
    return flags & (claim->relayed ? OW_NO_MORE_MESSAGES : OW_NO_SENDERS) ? OW_CLOSED : OW_OK;
}

static bool is_at_maxsize(const ow_region *region, uint32_t queued) {
    uint64_t maxsize = ow_queue_in(region)->maxsize;
    return maxsize && ow_load32(&region->header->count[OW_WRITING]) + queued >= maxsize;
}

bool ow_growth_would_help(const ow_region *region) {
    return ow_may_grow(region) && !is_at_maxsize(region, ow_queued(region));
}

/* Whether one more block is allowed, if `queued` messages were queued. */
static bool within_counts(const ow_region *region, uint32_t queued) {
    const ow_header *header = region->header;
    uint32_t blocks = ow_blocks_with_bytes(header) - header->count[OW_QUEUED] + queued;
    /* Only half of the descriptors can be lent. A queue that may grow stays within that half, so
     * that it grows before its receivers are handed copies. A service leaves half for replies. */
    bool halved = ow_may_grow(region) || ow_queue_in(region)->pattern == OW_SERVICE;
    uint32_t limit = halved ? region->block_limit / 2 : region->block_limit;
    return blocks < limit && !is_at_maxsize(region, queued);
}

/* A message in the reserve zone costs its receiver a copy. So it goes there only when the queue
 * cannot grow, and kept blocks leave senders less than one largest message's worth of room. */
static bool may_use_reserve(const ow_region *region, uint64_t passing, uint64_t size) {
    return region->header->count[OW_HELD] && passing + size <= region->max_message &&
           !ow_may_grow(region);
}

/* The block after which `size` bytes can go, or OW_NONE. */
static uint32_t find_room(const ow_region *region, uint64_t size) {
    if (!within_counts(region, region->header->count[OW_QUEUED])) return OW_NONE;
    uint32_t before = ow_find_gap(region, OW_MAIN, size);
    if (before || !may_use_reserve(region, ow_passing_bytes(region->header), size)) return before;
    return ow_find_gap(region, OW_RESERVE, size);
}

void ow_drop(ow_region *region, uint32_t index) {
    ow_queue *queue = ow_queue_in(region);
    ow_remove(region, &queue->messages, index);
    ow_free(region, index);
    queue->dropped++;
}

static bool dropping_would_help(const ow_region *region, uint64_t size) {
    const ow_header *header = region->header;
    uint64_t staying = ow_passing_bytes(header) - header->bytes[OW_QUEUED];
    if (!within_counts(region, 0)) return false;
    if (!staying) return true; /* the whole reserve zone would be free */
    if (may_use_reserve(region, staying, size) && ow_gap_behind_queue(region, OW_RESERVE, size))
        return true;
    return ow_gap_behind_queue(region, OW_MAIN, size);
}

static uint32_t drop_oldest_for_room(ow_region *region, uint64_t size) {
    const ow_list *messages = &ow_queue_in(region)->messages;
    uint32_t before = find_room(region, size);
    if (before || !dropping_would_help(region, size)) return before;
    while (!before && messages->head && !ow_growth_would_help(region)) {
        ow_drop(region, messages->head);
        before = find_room(region, size);
    }
    return before;
}

static uint32_t make_room(ow_region *region, ow_claim *claim) {
    const ow_queue *queue = ow_queue_in(region);
    if (queue->pattern == OW_LATEST) return ow_make_room_for_version(region, claim);
    if (queue->on_full == OW_DROP_OLDEST) return drop_oldest_for_room(region, claim->size);
    return find_room(region, claim->size);
}

/* Whether a sender that found no room should ask for more, rather than wait. A stream whose
 * receivers keep up stays small, and so stays in the CPU's cache. */
static bool should_grow(const ow_region *region, uint32_t place) {
    const ow_header *header = region->header;
    if (!ow_growth_would_help(region)) return false;
    if (ow_queue_in(region)->pattern == OW_SERVICE) return true; /* a group needs all its calls */
    bool only_kept_blocks = !ow_passing_bytes(header) && !header->count[OW_WAITING];
    return ow_queue_in(region)->on_full == OW_DROP_OLDEST || only_kept_blocks ||
           ow_line_has_stalled(region, place);
}

static void allocate(ow_region *region, ow_claim *claim, uint32_t before) {
    const ow_header *header = region->header;
    ow_queue *queue = ow_queue_in(region);
    if (claim->block) {
        ow_line_leave(region, claim->block);
        ow_free(region, claim->block);
    }
    if (queue->pattern != OW_LATEST) claim->offset = ow_end_of(&region->blocks[before]);
    claim->block = ow_allocate_at(region, before, claim->offset, claim->size, claim->token);
    const ow_block *block = &region->blocks[claim->block];
    claim->backlog = header->bytes[OW_QUEUED];
    /* Receivers may keep half of the descriptors, so senders must be able to keep only fewer. */
    claim->lendable = !ow_in_reserve(region, block) &&
                      header->count[OW_HELD] + header->count[OW_WRITING] < region->block_limit / 2;
    if (claim->size > queue->largest) queue->largest = claim->size;
}

/* Collecting reads cache lines that receivers have just written, and asking the line of senders
 * reads the clock. Each costs as much as copying a small message. So while there is room, only
 * every so many small messages do it; and if the line refuses that one, none can follow it. */
static uint32_t estimate_room_unlocked(const ow_region *region, const ow_claim *claim) {
    const ow_header *header = region->header;
    const ow_queue *queue = ow_queue_in(region);
    uint64_t number = queue->sent + header->count[OW_WRITING];
    if (claim->size > SMALL_MESSAGE || number % COLLECT_EVERY == 0 || claim->block ||
        queue->pattern != OW_STREAM || ow_blocks_with_bytes(header) >= region->block_limit / 2 ||
        is_at_maxsize(region, header->count[OW_QUEUED]))
        return OW_NONE;
    return ow_find_gap(region, OW_MAIN, claim->size);
}

ow_status ow_acquire(ow_region *region, ow_claim *claim, ow_wait *wait) {
    const ow_header *header = region->header;
    const ow_list *line = &ow_queue_in(region)->line;
    ow_status status = refusal(region, claim);
    if (status != OW_OK || (status = ow_enter(region, wait)) != OW_OK) return status;
    OW_STEP("send: locked");
    uint32_t before = estimate_room_unlocked(region, claim);
    if (before) {
        allocate(region, claim, before);
        ow_unlock(region);
        OW_STEP("send: writing");
        return OW_OK;
    }

    uint32_t front = line->head;
    uint64_t used = ow_passing_bytes(header) + header->bytes[OW_HELD];
    ow_collect(region);
    bool freed = used != ow_passing_bytes(header) + header->bytes[OW_HELD];

    bool admitted = ow_line_admits(region, claim->block);
    before = admitted ? make_room(region, claim) : OW_NONE;
    if (before) {
        allocate(region, claim, before);
    } else if (admitted && should_grow(region, claim->block)) {
        status = OW_MUST_GROW;
    } else {
        claim->block = ow_line_wait(region, claim->block, wait);
        status = OW_WAIT;
    }

    /* Wake a sender that has just become the front, or the front if we freed room and left it. */
    bool news = line->head != claim->block && (line->head != front || (freed && !before));
    ow_unlock(region);
    if (news) ow_ring_front(region);
    if (status == OW_OK) {
        OW_STEP("send: writing");
        return OW_OK;
    }
    /* Look again, since a close may have rung the bell before we began to listen. */
    ow_status refused = refusal(region, claim);
    return refused == OW_OK ? status : refused;
}

ow_status ow_enqueue(ow_region *region, ow_claim *claim) {
    ow_queue *queue = ow_queue_in(region);
    /* This is checked under the lock, so no receiver can have seen the end of the stream yet. */
    ow_status status = refusal(region, claim);
    if (status != OW_OK) return status;
    ow_block *block = &region->blocks[claim->block];
    if (claim->order <= queue->sent) {
        if (queue->pattern == OW_LATEST && claim->order && !claim->relayed) return OW_STALE;
        claim->order = queue->sent + 1;
    } else {
        queue->history.skipped += claim->order - queue->sent - 1;
    }
    block->order = claim->order;
    ow_set_state(region, block, OW_QUEUED);
    OW_STEP("send: committed");
    ow_append(region, &queue->messages, claim->block);
    queue->sent = claim->order;
    if (claim->pickled) queue->pickled++;
    region->peers[region->me].sent++;
    claim->block = OW_NONE;
    return OW_OK;
}

ow_status ow_commit(ow_region *region, ow_claim *claim, ow_wait *wait) {
    OW_STEP("send: written");
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    status = ow_enqueue(region, claim);
    ow_unlock(region);
    if (status != OW_OK) return status;
    OW_STEP("send: queued");
    ow_ring_arrival(region);
    return OW_OK;
}

ow_status ow_keep(ow_region *region, ow_claim *claim, ow_wait *wait) {
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    region->blocks[claim->block].since = ow_os_now();
    ow_set_state(region, &region->blocks[claim->block], OW_HELD);
    ow_unlock(region);
    ow_ring_front(region);
    return OW_OK;
}
