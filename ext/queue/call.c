/* Making a call, waiting for its end, and letting go of it. */
#include "call_internal.h"

/* Calls that are queued between two takes share a bell, since one server will most likely answer
 * them together, and can then wake them all with one system call. A burst is spread over more. */
#define CALLS_PER_BELL 64

/* Whether each caller and the server can have a CPU, so that a caller's spinning delays nobody. */
static bool may_spin(const ow_region *region) {
    static uint32_t cpus;
    if (!ow_load32(&cpus)) ow_store32(&cpus, ow_os_cpu_count());
    return ow_load32(&ow_queue_in(region)->expected) < ow_load32(&cpus);
}

/* A process is expected to wait for as many calls at once as it has before, and at least one. */
static void count_caller(ow_region *region, bool awaited, uint64_t now) {
    ow_queue *queue = ow_queue_in(region);
    ow_peer *me = &region->peers[region->me];
    if (awaited) me->awaited++, queue->awaited++;
    if (!me->expected || me->awaited > me->expected) {
        me->expected++;
        ow_store32(&queue->expected, queue->expected + 1);
    }
    if (!awaited || me->awaited == me->expected) me->last_seen = now;
}

static void unlock_and_tell_servers(ow_region *region) {
    ow_queue *queue = ow_queue_in(region);
    bool has_quorum = queue->wanted && ow_has_quorum(region, queue->wanted);
    if (has_quorum) queue->wanted = 0;
    ow_unlock(region);
    if (has_quorum) ow_ring(region, OW_QUORUM_BELL);
}

ow_status ow_place_call(ow_region *region, ow_claim *claim, bool awaited, ow_call *call,
                        ow_wait *wait) {
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    uint32_t index = claim->block;
    uint64_t now = ow_tally_calls(region);
    uint32_t turn = (uint32_t)ow_queue_in(region)->history.groups + ow_queued(region) / CALLS_PER_BELL;
    ow_record record = {.word = 0};
    record.caller = (uint16_t)region->me, record.stage = OW_PENDING;
    record.bell = OW_TURN_BELL + turn % (OW_BELLS - OW_TURN_BELL), record.awaited = awaited;
    ow_set_record(&region->blocks[index], record);
    if ((status = ow_enqueue(region, claim)) != OW_OK) {
        ow_unlock(region);
        return status;
    }
    *call = (ow_call){claim->order + ow_queue_in(region)->name_base, index};
    count_caller(region, awaited, now);
    unlock_and_tell_servers(region);
    OW_STEP("call: placed");
    ow_ring_for_one(region, OW_ARRIVAL_BELL);
    return OW_OK;
}

ow_status ow_enter_call(ow_region *region, ow_call *call, ow_wait *wait) {
    ow_status status = ow_enter(region, wait);
    if (status != OW_OK) return status;
    uint32_t first = call->block ? call->block : OW_FIRST_BLOCK;
    uint32_t end = call->block ? first + 1 : region->header->descriptors_touched;
    uint64_t order = call->name - ow_queue_in(region)->name_base;
    for (uint32_t index = first; index < end; index++) {
        if (region->blocks[index].order != order || !ow_is_call(&region->blocks[index])) continue;
        call->block = index;
        return OW_OK;
    }
    ow_unlock(region);
    return OW_STALE;
}

ow_status ow_await_call(ow_region *region, ow_call *call, ow_wait *wait) {
    ow_status status = ow_enter_call(region, call, wait);
    if (status != OW_OK) return status;
    ow_block *block = &region->blocks[call->block];
    ow_record record = ow_record_of(block);
    if (record.stage == OW_PENDING && !record.awaited) {
        record.awaited = true;
        ow_set_record(block, record);
        count_caller(region, true, ow_os_now());
    }
    unlock_and_tell_servers(region);
    return OW_OK;
}

ow_status ow_listen(ow_region *region, ow_call *call, ow_stage *stage, ow_contents *reply,
                    ow_wait *wait) {
    if (!call->block) {
        ow_status status = ow_enter_call(region, call, wait);
        if (status != OW_OK) return status;
        ow_unlock(region);
    }
    const ow_block *block = &region->blocks[call->block];
    uint32_t bell = ow_record_of(block).bell, seen = ow_rings(region, bell);
    uint32_t flags = ow_flags(region);
    ow_record record = ow_record_of(block);
    if (record.stage == OW_PENDING) {
        *wait = (ow_wait){.bell = bell, .seen = seen, .spin = may_spin(region)};
        return ow_end_status(flags) != OW_OK ? ow_end_status(flags) : flags & OW_NO_SERVER ? OW_CLOSED : OW_WAIT;
    }
    const ow_block *answer = &region->blocks[record.reply];
    *stage = (ow_stage)record.stage;
    *reply = (ow_contents){answer->offset, answer->size, answer->token};
    return OW_OK;
}

uint32_t ow_end_call(ow_region *region, uint32_t index, ow_stage stage, uint32_t reply) {
    ow_record record = ow_record_of(&region->blocks[index]);
    ow_tally_calls(region);
    if (ow_state_of(&region->blocks[index]) == OW_PARKED) ow_queue_in(region)->serving--;
    if (record.awaited) region->peers[record.caller].awaited--, ow_queue_in(region)->awaited--;
    record.reply = reply, record.stage = stage, record.awaited = false;
    ow_set_record(&region->blocks[index], record);
    return record.bell;
}

void ow_hang_up(ow_region *region, uint32_t index) {
    ow_record record = ow_record_of(&region->blocks[index]);
    if (record.stage == OW_PENDING) {
        ow_end_call(region, index, OW_ABANDONED, OW_NONE);
        OW_STEP("call: abandoned");
        if (ow_state_of(&region->blocks[index]) == OW_QUEUED) ow_drop(region, index);
    } else if (record.stage != OW_ABANDONED) {
        ow_free(region, index);
        OW_STEP("call: half freed");
        if (record.reply) ow_free(region, record.reply);
    }
}

ow_status ow_release_call(ow_region *region, ow_call *call, ow_release_as how, ow_wait *wait) {
    ow_status status = ow_enter_call(region, call, wait);
    if (status != OW_OK) return status;
    ow_stage stage = (ow_stage)ow_record_of(&region->blocks[call->block]).stage;
    uint32_t bell = OW_BELLS;
    if (how == OW_HANG_UP) {
        if (stage == OW_PENDING) bell = OW_ABANDONED_BELL;
        ow_hang_up(region, call->block);
    } else if (stage == OW_ABANDONED) {
        ow_free(region, call->block);
    } else if (stage == OW_PENDING && how != OW_RETURN_CALL) {
        stage = how == OW_DROP_CALL ? OW_DROPPED : OW_ORPHANED;
        bell = ow_end_call(region, call->block, stage, OW_NONE);
    } else if (stage == OW_PENDING) {
        ow_tally_calls(region);
        ow_queue_in(region)->serving--, ow_queue_in(region)->history.returned++;
        ow_untake(region, call->block);
        bell = OW_ARRIVAL_BELL;
    }
    ow_unlock(region);
    if (bell != OW_BELLS) ow_ring(region, bell);
    ow_ring_front(region);
    return OW_OK;
}
