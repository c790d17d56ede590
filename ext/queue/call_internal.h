/* What the files about calls share. Unless noted, the caller holds the lock. */
#ifndef OW_CALL_INTERNAL_H
#define OW_CALL_INTERNAL_H

#include "call.h"
#include "internal.h"

/* All about a call that changes. It is the block's `since`, so one store changes it. */
typedef union {
    uint64_t word;
    struct {
        uint32_t reply;  /* a block, or OW_NONE */
        uint16_t caller; /* a row */
        uint8_t stage;
        uint8_t bell : 7, awaited : 1;
    };
} ow_record;

_Static_assert(sizeof(ow_record) == sizeof(uint64_t), "a call's record is one word");

/* This needs no lock. */
static inline ow_record ow_record_of(const ow_block *block) {
    return (ow_record){.word = ow_load64(&block->since)}; /* [record] */
}

static inline void ow_set_record(ow_block *block, ow_record record) {
    ow_store64(&block->since, record.word); /* [record] */
}

static inline bool ow_is_call(const ow_block *block) {
    ow_state state = ow_state_of(block);
    return (state == OW_QUEUED || state == OW_PARKED) && ow_record_of(block).stage != OW_NO_CALL;
}

/* Whether a server that would like `most` calls has nothing to gain by waiting. */
static inline bool ow_has_quorum(const ow_region *region, uint32_t most) {
    const ow_queue *queue = ow_queue_in(region);
    bool is_full = region->header->count[OW_WAITING] && !ow_may_grow(region);
    return ow_queued(region) >= most || queue->awaited >= queue->expected || is_full;
}

/* Call this before changing how many calls are queued or served. Returns the time. */
static inline uint64_t ow_tally_calls(ow_region *region) {
    ow_queue *queue = ow_queue_in(region);
    uint64_t now = ow_os_now();
    ow_add_call_times(region, &queue->history, now);
    return queue->tallied_at = now;
}

/* ---- call.c ---- */

/* Take the lock and find the call. Unless this returns OW_OK, the lock is not held. */
OW_API ow_status ow_enter_call(ow_region *region, ow_call *call, ow_wait *wait);
/* Move a pending call to another stage. Returns the bell that its caller sleeps on. */
OW_API uint32_t ow_end_call(ow_region *region, uint32_t index, ow_stage stage, uint32_t reply);
OW_API void ow_hang_up(ow_region *region, uint32_t index);

#endif
