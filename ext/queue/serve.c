/* Taking calls, and answering them. */
#include "call_internal.h"

#define ABSENCE OW_SECOND        /* a caller that has been away for this long is not waited for */
#define ROOM_POLL OW_MILLISECOND /* replies do not join the line of senders, so they poll */

static void forget_the_absent(ow_region *region) {
    ow_queue *queue = ow_queue_in(region);
    uint64_t now = ow_os_now();
    for (ow_peer *peer = region->peers; peer < region->peers + region->peer_count; peer++) {
        if (peer->expected <= peer->awaited || peer->last_seen + ABSENCE > now) continue;
        ow_store32(&queue->expected, queue->expected - (peer->expected - peer->awaited));
        peer->expected = peer->awaited;
    }
}

static ow_taken take_head(ow_region *region) {
    ow_queue *queue = ow_queue_in(region);
    uint32_t index = queue->messages.head;
    ow_block *block = &region->blocks[index];
    ow_set_state(region, block, OW_PARKED);
    OW_STEP("serve: taken");
    ow_remove(region, &queue->messages, index);
    queue->received++, queue->serving++;
    region->peers[region->me].received++;
    return (ow_taken){{block->order + queue->name_base, index},
                      {block->offset, block->size, block->token}};
}

ow_status ow_take_calls(ow_region *region, ow_taken *calls, uint32_t room, uint32_t most,
                        ow_when when, uint32_t *taken, ow_wait *wait) {
    ow_queue *queue = ow_queue_in(region);
    uint32_t seen = ow_rings(region, OW_QUORUM_BELL);
    ow_status status = ow_begin_taking(region, wait);
    if (status != OW_OK) return status;
    if (when == OW_WITH_QUORUM && !ow_has_quorum(region, most) && !(ow_flags(region) & OW_NO_SENDERS)) {
        if (!queue->wanted || most < queue->wanted) queue->wanted = most;
        *wait = (ow_wait){.bell = OW_QUORUM_BELL, .seen = seen, .spin = true, .starving = true};
        status = OW_WAIT;
    } else {
        if (when == OW_OVERDUE) forget_the_absent(region);
        ow_tally_calls(region);
        for (*taken = 0; *taken < room && queue->messages.head; ++*taken)
            calls[*taken] = take_head(region);
        queue->history.groups++;
    }
    ow_unlock(region);
    return status;
}

/* As ow_enter_call, for a call that is still pending. One that was abandoned is freed. */
static ow_status enter_pending(ow_region *region, ow_call *call, ow_wait *wait) {
    ow_status status = ow_enter_call(region, call, wait);
    if (status != OW_OK) return status;
    ow_stage stage = (ow_stage)ow_record_of(&region->blocks[call->block]).stage;
    if (stage == OW_PENDING) return OW_OK;
    if (stage == OW_ABANDONED) ow_free(region, call->block);
    ow_unlock(region);
    ow_ring_front(region);
    return OW_STALE;
}

/* Requests take only the main zone and half of the descriptors, so they cannot starve replies. */
ow_status ow_acquire_reply(ow_region *region, ow_call *call, ow_claim *claim, ow_wait *wait) {
    ow_status status = enter_pending(region, call, wait);
    if (status != OW_OK) return status;
    ow_collect(region);
    uint32_t before = ow_find_gap(region, OW_RESERVE, claim->size);
    if (!before) before = ow_find_gap(region, OW_MAIN, claim->size);
    if (before && ow_blocks_with_bytes(region->header) < region->block_limit) {
        ow_queue *queue = ow_queue_in(region);
        claim->block = ow_allocate(region, before, claim->size, claim->token);
        claim->offset = region->blocks[claim->block].offset;
        if (claim->size > queue->largest) queue->largest = claim->size;
    } else {
        *wait = (ow_wait){.bell = OW_DRAIN_BELL, .seen = ow_rings(region, OW_DRAIN_BELL),
                          .limit = ROOM_POLL};
        status = ow_may_grow(region) ? OW_MUST_GROW : OW_WAIT;
    }
    ow_unlock(region);
    return status;
}

ow_status ow_answer(ow_region *region, ow_call *call, ow_claim *claim, bool failed,
                    uint32_t *bells, ow_wait *wait) {
    OW_STEP("serve: reply written");
    ow_status status = enter_pending(region, call, wait);
    if (status != OW_OK) return status;
    ow_block *reply = &region->blocks[claim->block];
    reply->order = call->block; /* so that recovery can tell whether any call points to it */
    ow_set_state(region, reply, OW_PARKED);
    OW_STEP("serve: reply parked");
    ow_stage stage = failed ? OW_FAILED_CALL : OW_ANSWERED;
    *bells |= 1u << ow_end_call(region, call->block, stage, claim->block);
    OW_STEP("serve: answered");
    ow_queue_in(region)->answered++;
    claim->block = OW_NONE;
    ow_unlock(region);
    return OW_OK;
}

void ow_ring_callers(const ow_region *region, uint32_t *bells) {
    for (; *bells; *bells &= *bells - 1) ow_ring(region, ow_lowest_bit(*bells));
}

bool ow_is_abandoned(ow_region *region, ow_call *call) {
    ow_wait busy;
    if (ow_enter_call(region, call, &busy) != OW_OK) return false;
    bool abandoned = ow_record_of(&region->blocks[call->block]).stage == OW_ABANDONED;
    ow_unlock(region);
    return abandoned;
}

bool ow_is_serving(const ow_region *region) {
    uint32_t end = ow_load32(&region->header->descriptors_touched);
    const ow_block *block = &region->blocks[OW_FIRST_BLOCK];
    for (; block < &region->blocks[end]; block++)
        if (ow_state_of(block) == OW_PARKED && ow_record_of(block).stage == OW_PENDING) return true;
    return false;
}
