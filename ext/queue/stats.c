/* Looking at what is in a region. Counting reads descriptors only, and follows no links. */
#include "internal.h"

static void count_blocks(const ow_region *region, ow_stats *stats, ow_peer_stats *peers) {
    uint64_t now = ow_os_now();
    for (uint32_t index = OW_FIRST_BLOCK; index < region->header->descriptors_touched; index++) {
        const ow_block *block = &region->blocks[index];
        uint32_t tag = ow_tag(block), state = tag & OW_STATE_MASK;
        if (state == OW_FREE || (tag & OW_RELEASED)) continue;
        uint64_t size = ow_is_pin(block) ? region->blocks[block->before].size : block->size;
        stats->count[state]++;
        stats->bytes[state] += size;

        ow_peer_stats *owner = &peers[tag >> OW_OWNER_SHIFT];
        uint64_t age = now > block->since ? now - block->since : 0;
        if (state == OW_WAITING) {
            owner->waiting++;
            owner->blocked_time += age;
            stats->blocked_time += age;
        } else if (state == OW_HELD) {
            owner->held++;
            owner->held_bytes += size;
            if (age > owner->held_time) owner->held_time = age;
        }
    }
}

ow_status ow_count(ow_region *region, bool force, ow_stats *stats, ow_peer_stats *peers,
                   ow_wait *wait) {
    const ow_queue *queue = ow_queue_in(region);
    bool locked = ow_lock(region, wait);
    if (!locked && !force) return OW_BUSY;
    *stats = (ow_stats){.sent = queue->sent, .received = queue->received,
                          .dropped = queue->dropped, .copied = queue->copied,
                          .lost = queue->lost, .pickled = queue->pickled,
                          .blocked_time = queue->blocked_time,
                          .starved_time = queue->starved_time, .history = queue->history};
    ow_add_call_times(region, &stats->history, ow_os_now());
    for (uint32_t row = 0; row < region->peer_count; row++) {
        const ow_peer *peer = &region->peers[row];
        peers[row] = (ow_peer_stats){.pid = ow_load32(&peer->pid),
                                      .sent = peer->sent, .received = (int64_t)peer->received,
                                      .blocked_time = peer->blocked_time,
                                      .starved_time = ow_load64(&peer->starved_time),
                                      .version = queue->pattern == OW_LATEST ? peer->version : 0};
        stats->starved_time += peers[row].starved_time;
    }
    count_blocks(region, stats, peers);
    if (locked) ow_unlock(region);
    return OW_OK;
}

ow_status ow_measure_load(ow_region *region, ow_load *load, ow_wait *wait) {
    const ow_header *header = region->header;
    ow_queue *queue = ow_queue_in(region);
    if (!ow_lock(region, wait)) return OW_BUSY;
    ow_collect(region);
    uint64_t newest = region->blocks[queue->messages.tail].size;
    load->blocks = ow_blocks_with_bytes(header);
    load->bytes = ow_passing_bytes(header) + header->bytes[OW_HELD] + header->bytes[OW_PARKED];
    load->largest = queue->largest > newest ? queue->largest : newest;
    queue->largest = 0;
    ow_unlock(region);
    ow_ring_front(region); /* what was collected may be the room that it waits for */
    return OW_OK;
}

ow_status ow_tokens(ow_region *region, uint64_t *tokens, uint32_t *found, ow_wait *wait) {
    if (!ow_lock(region, wait)) return OW_BUSY;
    *found = 0;
    for (uint32_t index = OW_FIRST_BLOCK; index < region->header->descriptors_touched; index++) {
        const ow_block *block = &region->blocks[index];
        uint32_t tag = ow_tag(block);
        if ((tag & OW_STATE_MASK) != OW_FREE && !(tag & OW_RELEASED) && block->token)
            tokens[(*found)++] = block->token;
    }
    ow_unlock(region);
    return OW_OK;
}
