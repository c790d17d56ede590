/* What only the keeper does to a queue: making it, and repairing it after a death. */
#include "internal.h"

/* OW_LATEST has few blocks however large it is, so nearly all of its bytes can go to versions. */
static uint32_t most_blocks(ow_pattern pattern) {
    return pattern == OW_LATEST ? 8192 : OW_MAX_DESCRIPTORS;
}

uint64_t ow_max_message(uint64_t capacity, ow_pattern pattern) {
    ow_region region;
    ow_measure(&region, capacity, most_blocks(pattern));
    return region.max_message;
}

void ow_format_queue(void *memory, uint64_t capacity, uint64_t name, ow_pattern pattern,
                     ow_on_full on_full, uint64_t maxsize) {
    ow_format(memory, capacity, most_blocks(pattern), name);
    ow_queue *queue = (ow_queue *)((ow_header *)memory)->tenant;
    queue->pattern = pattern;
    queue->on_full = on_full;
    queue->maxsize = maxsize;
    queue->name_base = name;
}

void ow_allow_growth(ow_region *region, bool allowed) {
    if (ow_swap32(&ow_queue_in(region)->may_grow, allowed) != allowed) ow_ring_front(region);
}

ow_status ow_end_if_unused(ow_region *region, ow_wait *wait) {
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    ow_collect(region);
    bool is_used = ow_blocks_with_bytes(region->header) || region->header->count[OW_WAITING];
    if (!is_used) ow_raise_flags(region, OW_DESTROYED);
    ow_unlock(region);
    return is_used ? OW_UNFIT : OW_OK;
}

static void rebuild_lists(ow_region *region) {
    ow_queue *queue = ow_queue_in(region);
    queue->messages = ow_gather(region, OW_QUEUED, OW_QUEUED, offsetof(ow_block, order));
    queue->line = ow_gather(region, OW_WAITING, OW_WAITING, offsetof(ow_block, order));
    ow_line_announce_front(region);

    /* A process that died between a step and its counter left the counter one short. */
    uint32_t newest = queue->messages.tail;
    if (newest && region->blocks[newest].order > queue->sent)
        queue->sent = region->blocks[newest].order;
    queue->lost = queue->sent - queue->received - queue->dropped - ow_queued(region);
}

static void reap(ow_region *region) {
    for (uint32_t row = 0; row < region->peer_count; row++)
        if (ow_is_reaped(region, row))
            ow_queue_in(region)->starved_time += ow_load64(&region->peers[row].starved_time);
    ow_reap_calls(region);
}

ow_status ow_reap(ow_region *region, ow_wait *wait) {
    static const ow_tenant queue = {ow_line_leave, rebuild_lists, reap};
    return ow_recover(region, &queue, wait);
}
