/* Clearing up after processes that died, perhaps halfway through a step and holding the lock. */
#include <stddef.h>

#include "internal.h"

const char *ow_fatal_step;

static uint64_t field_of(const ow_arena *arena, uint32_t index, size_t field) {
    return *(const uint64_t *)((const char *)&arena->blocks[index] + field);
}

/* Merge-sort the next `count` blocks off the chain at `*rest`, by one of their fields. */
static uint32_t sort(ow_arena *arena, uint32_t *rest, uint32_t count, size_t field) {
    if (count == 0) return OW_NONE;
    uint32_t head = *rest, *link = &head;
    if (count == 1) {
        *rest = arena->blocks[head].link;
        arena->blocks[head].link = OW_NONE;
        return head;
    }
    uint32_t left = sort(arena, rest, count / 2, field);
    uint32_t right = sort(arena, rest, count - count / 2, field);
    while (left && right) {
        bool in_order = field_of(arena, left, field) < field_of(arena, right, field);
        uint32_t *less = in_order ? &left : &right;
        *link = *less;
        link = &arena->blocks[*less].link;
        *less = *link;
    }
    *link = left ? left : right;
    return head;
}

/* The blocks whose state is from `first` to `last`, as a list sorted by `field`. */
static ow_list gather(ow_arena *arena, ow_state first, ow_state last, size_t field) {
    ow_list list = {OW_NONE, OW_NONE};
    uint32_t count = 0;
    for (uint32_t index = OW_FIRST_BLOCK; index < arena->header->descriptors_touched; index++) {
        ow_state state = ow_state_of(&arena->blocks[index]);
        if (first <= state && state <= last) ow_append(arena, &list, index), count++;
    }
    uint32_t rest = list.head;
    list.head = sort(arena, &rest, count, field);
    for (uint32_t index = list.head; index; index = arena->blocks[index].link) list.tail = index;
    return list;
}

static bool is_reaped(const ow_arena *arena, uint32_t row) {
    return ow_load32(&arena->peers[row].presence) == OW_REAPED;
}

/* Free what has no owner any more, and count what is left. */
static void sweep(ow_arena *arena) {
    ow_header *header = arena->header;
    memset(header->count, 0, sizeof header->count);
    memset(header->bytes, 0, sizeof header->bytes);
    header->spare = OW_NONE;
    for (uint32_t index = header->descriptors_touched - 1; index >= OW_FIRST_BLOCK; index--) {
        ow_block *block = &arena->blocks[index];
        uint32_t tag = ow_tag(block), state = tag & OW_STATE_MASK;
        bool orphaned = state != OW_QUEUED && is_reaped(arena, tag >> OW_OWNER_SHIFT);
        if (state == OW_FREE || (tag & OW_RELEASED) || orphaned) {
            ow_store32(&block->tag, OW_FREE);
            block->link = header->spare;
            header->spare = index;
        } else {
            header->count[state]++;
            header->bytes[state] += ow_padded(block->size);
        }
    }
}

static void rebuild(ow_arena *arena) {
    ow_header *header = arena->header;
    sweep(arena);

    ow_reset_space(arena);
    uint32_t last[OW_ZONES] = {OW_MAIN_EDGE, OW_RESERVE_EDGE};
    uint32_t index = gather(arena, OW_WRITING, OW_HELD, offsetof(ow_block, offset)).head;
    for (; index; index = arena->blocks[index].link) {
        uint32_t *before = &last[ow_in_reserve(arena, &arena->blocks[index])];
        ow_place(arena, index, *before);
        *before = index;
    }

    header->queue = gather(arena, OW_QUEUED, OW_QUEUED, offsetof(ow_block, order));
    header->line = gather(arena, OW_WAITING, OW_WAITING, offsetof(ow_block, order));
    ow_line_announce_front(arena);

    /* A process that died between a step and its counter left the counter one short. */
    if (header->queue.tail && arena->blocks[header->queue.tail].order > header->sent)
        header->sent = arena->blocks[header->queue.tail].order;
    header->lost = header->sent - header->received - header->dropped - header->count[OW_QUEUED];
}

static bool mark_the_dead(ow_arena *arena) {
    bool any = false;
    for (uint32_t row = 0; row < arena->peer_count; row++) {
        ow_peer *peer = &arena->peers[row];
        uint32_t pid = ow_load32(&peer->pid); /* [row] */
        if (!pid || row == arena->me) continue;
        if (ow_load32(&peer->presence) == OW_PRESENT && /* [presence] */
            ow_os_alive(pid, ow_load64(&peer->start_time)))
            continue;
        ow_store32(&peer->presence, OW_REAPED);
        any = true;
    }
    return any;
}

ow_status ow_reap(ow_arena *arena, ow_wait *wait) {
    if (!mark_the_dead(arena)) return OW_OK;
    uint32_t holder = ow_load32(&arena->header->lock);
    if (holder && is_reaped(arena, holder - 1)) ow_swap32(&arena->header->lock, arena->me + 1);
    else if (!ow_lock(arena, wait)) return OW_BUSY;

    rebuild(arena);
    for (uint32_t row = 0; row < arena->peer_count; row++) {
        ow_peer *peer = &arena->peers[row];
        if (!is_reaped(arena, row)) continue;
        peer->sent = peer->received = peer->blocked_time = 0;
        ow_store64(&peer->start_time, 0);
        ow_store32(&peer->presence, OW_PRESENT);
        ow_store32(&peer->pid, 0); /* [row] */
    }
    ow_unlock(arena);
    ow_wake_all(arena); /* the dead may have owed a ring */
    return OW_OK;
}
