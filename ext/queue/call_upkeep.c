/* What the keeper does to calls: clearing up after a death, and taking them along in a move. */
#include "call_internal.h"

static uint32_t server_of(const ow_block *call) { return ow_tag(call) >> OW_OWNER_SHIFT; }

static void recount_callers(ow_region *region) {
    ow_queue *queue = ow_queue_in(region);
    for (uint32_t row = 0; row < region->peer_count; row++) region->peers[row].awaited = 0;
    queue->serving = 0;
    for (uint32_t index = OW_FIRST_BLOCK; index < region->header->descriptors_touched; index++) {
        ow_record record = ow_record_of(&region->blocks[index]);
        if (!ow_is_call(&region->blocks[index])) continue;
        if (record.awaited) region->peers[record.caller].awaited++;
        if (ow_state_of(&region->blocks[index]) == OW_PARKED && record.stage == OW_PENDING)
            queue->serving++;
    }
    uint32_t awaited = 0, expected = 0;
    for (uint32_t row = 0; row < region->peer_count; row++) {
        ow_peer *peer = &region->peers[row];
        if (ow_is_reaped(region, row) || peer->expected < peer->awaited)
            peer->expected = peer->awaited;
        awaited += peer->awaited, expected += peer->expected;
    }
    queue->awaited = awaited;
    ow_store32(&queue->expected, expected);
}

static void reap_call(ow_region *region, uint32_t index) {
    const ow_block *call = &region->blocks[index];
    ow_record record = ow_record_of(call);
    if (ow_state_of(call) == OW_QUEUED) {
        if (ow_is_reaped(region, record.caller)) ow_drop(region, index);
    } else if (record.stage == OW_ABANDONED) {
        if (ow_is_reaped(region, server_of(call))) ow_free(region, index);
    } else {
        if (record.stage == OW_PENDING && ow_is_reaped(region, server_of(call)))
            ow_end_call(region, index, OW_ORPHANED, OW_NONE);
        if (ow_is_reaped(region, record.caller)) ow_hang_up(region, index);
    }
}

void ow_reap_calls(ow_region *region) {
    if (ow_queue_in(region)->pattern != OW_SERVICE) return;
    recount_callers(region); /* a death may have left the counts that the next lines lower too low */
    ow_tally_calls(region);
    for (uint32_t index = OW_FIRST_BLOCK; index < region->header->descriptors_touched; index++) {
        const ow_block *block = &region->blocks[index];
        if (ow_is_call(block)) {
            reap_call(region, index);
        } else if (ow_state_of(block) == OW_PARKED) { /* a reply */
            const ow_block *call = &region->blocks[block->order];
            if (!ow_is_call(call) || ow_record_of(call).reply != index) ow_free(region, index);
        }
    }
    recount_callers(region);
}

/* The row in `to` that stands for a row of `from`, or `peer_count` if there is no room for one. */
static uint32_t row_in(const ow_region *from, ow_region *to, uint32_t row) {
    uint32_t kept = row == from->me ? to->me : ow_keep_row_for(to, &from->peers[row]);
    if (kept < to->peer_count) {
        to->peers[kept].expected = from->peers[row].expected;
        to->peers[kept].last_seen = from->peers[row].last_seen;
    }
    return kept;
}

static uint32_t copy_block(const ow_region *from, ow_region *to, const ow_block *block) {
    const char *bytes = (const char *)from->header + block->offset;
    bool is_reply = !ow_is_call(block);
    uint32_t copy = OW_NONE;
    if (is_reply) copy = ow_copy_in(to, OW_RESERVE, bytes, block->size, block->token);
    return copy ? copy : ow_copy_in(to, OW_MAIN, bytes, block->size, block->token);
}

static bool copy_call(const ow_region *from, ow_region *to, const ow_block *call) {
    ow_record record = ow_record_of(call);
    ow_state state = ow_state_of(call);
    bool has_server = state == OW_PARKED && record.stage <= OW_ABANDONED;
    uint32_t server = has_server ? row_in(from, to, server_of(call)) : to->me;
    uint32_t caller = record.stage == OW_ABANDONED ? to->me : row_in(from, to, record.caller);
    uint32_t copy = copy_block(from, to, call);
    if (!copy || server == to->peer_count || caller == to->peer_count) return false;
    if (record.reply) {
        if (!(record.reply = copy_block(from, to, &from->blocks[record.reply]))) return false;
        to->blocks[record.reply].order = copy;
        ow_set_state(to, &to->blocks[record.reply], OW_PARKED);
    }
    record.caller = (uint16_t)caller;
    ow_set_record(&to->blocks[copy], record);
    to->blocks[copy].order = call->order;
    ow_set_state(to, &to->blocks[copy], state);
    ow_store32(&to->blocks[copy].tag, state | server << OW_OWNER_SHIFT);
    return true;
}

bool ow_copy_calls(const ow_region *from, ow_region *to) {
    for (uint32_t index = OW_FIRST_BLOCK; index < from->header->descriptors_touched; index++)
        if (ow_is_call(&from->blocks[index]) && !copy_call(from, to, &from->blocks[index]))
            return false;
    ow_queue_in(to)->messages = ow_gather(to, OW_QUEUED, OW_QUEUED, offsetof(ow_block, order));
    ow_queue_in(to)->name_base = ow_queue_in(from)->name_base;
    ow_queue_in(to)->answered = ow_queue_in(from)->answered;
    ow_queue_in(to)->tallied_at = ow_queue_in(from)->tallied_at;
    recount_callers(to);
    return true;
}

void ow_free_parked(ow_region *region) {
    if (!region->header->count[OW_PARKED]) return;
    for (uint32_t index = OW_FIRST_BLOCK; index < region->header->descriptors_touched; index++)
        if (ow_state_of(&region->blocks[index]) == OW_PARKED) ow_free(region, index);
}
