/* Looking at what is in an arena. These read descriptors only, and follow no links. */
#include "internal.h"

static void count_blocks(const ow_arena *arena, ow_census *census, ow_peer_census *peers) {
    uint64_t now = ow_os_now();
    for (uint32_t index = OW_FIRST_BLOCK; index < arena->header->descriptors_touched; index++) {
        const ow_block *block = &arena->blocks[index];
        uint32_t tag = ow_tag(block), state = tag & OW_STATE_MASK;
        if (state == OW_FREE || (tag & OW_RELEASED)) continue;
        census->count[state]++;
        census->bytes[state] += block->size;

        ow_peer_census *owner = &peers[tag >> OW_OWNER_SHIFT];
        uint64_t age = now > block->since ? now - block->since : 0;
        if (state == OW_WAITING) {
            owner->waiting++;
            owner->blocked_time += age;
            census->blocked_time += age;
        } else if (state == OW_HELD) {
            owner->held++;
            owner->held_bytes += block->size;
            if (age > owner->held_time) owner->held_time = age;
        }
    }
}

ow_status ow_count(ow_arena *arena, bool force, ow_census *census, ow_peer_census *peers,
                   ow_wait *wait) {
    const ow_header *header = arena->header;
    bool locked = ow_lock(arena, wait);
    if (!locked && !force) return OW_BUSY;
    *census = (ow_census){.sent = header->sent, .received = header->received,
                          .dropped = header->dropped, .copied = header->copied,
                          .lost = header->lost, .pickled = header->pickled,
                          .blocked_time = header->blocked_time};
    for (uint32_t row = 0; row < arena->peer_count; row++) {
        const ow_peer *peer = &arena->peers[row];
        peers[row] = (ow_peer_census){.pid = ow_load32(&peer->pid),
                                      .sent = peer->sent, .received = peer->received,
                                      .blocked_time = peer->blocked_time};
    }
    count_blocks(arena, census, peers);
    if (locked) ow_unlock(arena);
    return OW_OK;
}

ow_status ow_tokens(ow_arena *arena, uint64_t *tokens, uint32_t *found, ow_wait *wait) {
    if (!ow_lock(arena, wait)) return OW_BUSY;
    *found = 0;
    for (uint32_t index = OW_FIRST_BLOCK; index < arena->header->descriptors_touched; index++) {
        const ow_block *block = &arena->blocks[index];
        uint32_t tag = ow_tag(block);
        if ((tag & OW_STATE_MASK) != OW_FREE && !(tag & OW_RELEASED) && block->token)
            tokens[(*found)++] = block->token;
    }
    ow_unlock(arena);
    return OW_OK;
}
