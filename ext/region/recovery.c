/* Clearing up after processes that died, perhaps halfway through a step and holding the lock. */
#include "region.h"

const char *ow_fatal_step;

static uint64_t field_of(const ow_region *region, uint32_t index, size_t field) {
    return *(const uint64_t *)((const char *)&region->blocks[index] + field);
}

/* Merge-sort the next `count` blocks off the chain at `*rest`, by one of their fields. */
static uint32_t sort(ow_region *region, uint32_t *rest, uint32_t count, size_t field) {
    if (count == 0) return OW_NONE;
    uint32_t head = *rest, *link = &head;
    if (count == 1) {
        *rest = region->blocks[head].link;
        region->blocks[head].link = OW_NONE;
        return head;
    }
    uint32_t left = sort(region, rest, count / 2, field);
    uint32_t right = sort(region, rest, count - count / 2, field);
    while (left && right) {
        bool in_order = field_of(region, left, field) < field_of(region, right, field);
        uint32_t *less = in_order ? &left : &right;
        *link = *less;
        link = &region->blocks[*less].link;
        *less = *link;
    }
    *link = left ? left : right;
    return head;
}

ow_list ow_gather(ow_region *region, ow_state first, ow_state last, size_t field) {
    ow_list list = {OW_NONE, OW_NONE};
    uint32_t count = 0;
    for (uint32_t index = OW_FIRST_BLOCK; index < region->header->descriptors_touched; index++) {
        ow_state state = ow_state_of(&region->blocks[index]);
        if (first <= state && state <= last) ow_append(region, &list, index), count++;
    }
    uint32_t rest = list.head;
    list.head = sort(region, &rest, count, field);
    for (uint32_t index = list.head; index; index = region->blocks[index].link) list.tail = index;
    return list;
}

static bool is_orphaned(const ow_region *region, uint32_t tag) {
    uint32_t state = tag & OW_STATE_MASK;
    bool has_owner = state != OW_FREE && state != OW_QUEUED && state != OW_PARKED;
    return has_owner && ow_is_reaped(region, tag >> OW_OWNER_SHIFT);
}

/* Free what has no owner any more, and count what is left. */
static void sweep(ow_region *region) {
    ow_header *header = region->header;
    uint32_t count[OW_STATES] = {0};
    memset(header->bytes, 0, sizeof header->bytes);
    header->spare = OW_NONE;
    for (uint32_t index = header->descriptors_touched - 1; index >= OW_FIRST_BLOCK; index--) {
        ow_block *block = &region->blocks[index];
        uint32_t tag = ow_tag(block), state = tag & OW_STATE_MASK;
        if (state == OW_FREE || (tag & OW_RELEASED) || is_orphaned(region, tag)) {
            ow_store32(&block->tag, OW_FREE);
            block->link = header->spare;
            header->spare = index;
        } else {
            count[state]++;
            header->bytes[state] += ow_padded(block->size);
        }
    }
    for (int state = 0; state < OW_STATES; state++) ow_store32(&header->count[state], count[state]);
}

/* A process that died with the lock may have left any list or count half changed. */
static void rebuild(ow_region *region, const ow_tenant *tenant) {
    region->header->rebuilds++;
    sweep(region);

    ow_reset_space(region);
    uint32_t last[OW_ZONES] = {OW_MAIN_EDGE, OW_RESERVE_EDGE};
    uint32_t index = ow_gather(region, OW_WRITING, OW_HELD, offsetof(ow_block, offset)).head;
    for (; index; index = region->blocks[index].link) {
        if (!region->blocks[index].size) continue;
        uint32_t *before = &last[ow_in_reserve(region, &region->blocks[index])];
        ow_place(region, index, *before);
        *before = index;
    }
    tenant->rebuild(region);
}

/* A process that died without the lock left everything in order, so its blocks need only be
 * released for it. This takes no lock: nobody else changes a block until it is marked. */
static void release_orphans(ow_region *region) {
    uint32_t touched = ow_load32(&region->header->descriptors_touched);
    for (uint32_t index = OW_FIRST_BLOCK; index < touched; index++) {
        ow_block *block = &region->blocks[index];
        uint32_t tag = ow_tag(block);
        if (!is_orphaned(region, tag)) continue;
        /* A block that is marked already needs its hint too, in case the owner died before it. */
        if (ow_cas32(&block->tag, tag, tag | OW_RELEASED)) ow_hint(region, index); /* [tag] */
    }
}

static bool mark_the_dead(ow_region *region) {
    bool any = false;
    for (uint32_t row = 0; row < region->peer_count; row++) {
        ow_peer *peer = &region->peers[row];
        uint32_t pid = ow_load32(&peer->pid); /* [row] */
        if (!pid || row == region->me) continue;
        if (ow_load32(&peer->presence) < OW_LEFT && /* [presence] */
            ow_os_alive(pid, ow_load64(&peer->start_time)))
            continue;
        ow_store32(&peer->presence, OW_REAPED);
        any = true;
    }
    return any;
}

ow_status ow_recover(ow_region *region, const ow_tenant *tenant, ow_wait *wait) {
    if (!mark_the_dead(region)) return OW_OK;
    uint32_t holder = ow_load32(&region->header->lock);
    if (holder && ow_is_reaped(region, holder - 1)) {
        ow_swap32(&region->header->lock, region->me + 1);
        rebuild(region, tenant);
    } else {
        release_orphans(region);
        if (!ow_lock(region, wait)) return OW_BUSY;
        ow_free_released(region, tenant->unlist);
    }
    tenant->reap(region);

    for (uint32_t row = 0; row < region->peer_count; row++) {
        ow_peer *peer = &region->peers[row];
        if (!ow_is_reaped(region, row)) continue;
        peer->sent = peer->received = peer->blocked_time = peer->version = 0;
        ow_store64(&peer->starved_time, 0);
        ow_store64(&peer->start_time, 0);
        ow_store32(&peer->presence, OW_PRESENT);
        ow_store32(&peer->pid, 0); /* [row] */
    }
    ow_unlock(region);
    ow_wake_all(region); /* a process may have died just before it would have rung a bell */
    return OW_OK;
}
