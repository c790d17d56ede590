/* What the queue's own files share. Unless noted, the caller holds the lock. */
#ifndef OW_QUEUE_INTERNAL_H
#define OW_QUEUE_INTERNAL_H

#include "queue.h"

/* A queue this long keeps a receiver busy while a blocked sender naps. */
#define OW_LONG_QUEUE 128u

/* Bytes that will come free whatever receivers choose to keep. */
static inline uint64_t ow_passing_bytes(const ow_header *header) {
    return header->bytes[OW_WRITING] + header->bytes[OW_QUEUED] + header->bytes[OW_READING];
}

static inline uint32_t ow_blocks_with_bytes(const ow_header *header) {
    const uint32_t *count = header->count;
    return count[OW_WRITING] + count[OW_QUEUED] + count[OW_PARKED] + count[OW_READING] +
           count[OW_HELD];
}

static inline bool ow_may_grow(const ow_region *region) {
    return ow_load32(&ow_queue_in(region)->may_grow);
}

/* Wake the first sender in line. This needs no lock. */
static inline void ow_ring_front(const ow_region *region) {
    uint32_t bell = ow_load32(&ow_queue_in(region)->front_bell); /* [front] */
    if (bell) ow_ring(region, bell);
}

/* Announce a message. This needs no lock. */
static inline void ow_ring_arrival(const ow_region *region) {
    const ow_queue *queue = ow_queue_in(region);
    ow_ring_for_one(region, OW_ARRIVAL_BELL);
    /* A sender that makes room by dropping messages now has one to drop. */
    if (queue->pattern == OW_LATEST || queue->on_full == OW_DROP_OLDEST) ow_ring_front(region);
}

/* What a receiver that found nothing should do. It read `seen` and `flags` before it looked. */
static inline ow_status ow_nothing_yet(uint32_t flags, uint32_t seen, bool watching,
                                       ow_wait *wait) {
    *wait = (ow_wait){.bell = OW_ARRIVAL_BELL, .seen = seen, .spin = true, .watching = watching,
                      .starving = true};
    return flags & OW_NO_MORE_MESSAGES ? OW_CLOSED : OW_WAIT;
}

/* ---- send.c ---- */

OW_API void ow_drop(ow_region *region, uint32_t index);
/* The part of ow_commit that needs the lock. */
OW_API ow_status ow_enqueue(ow_region *region, ow_claim *claim);

/* ---- receive.c ---- */

/* Take the lock if there is a message to take, and return OW_OK. */
OW_API ow_status ow_begin_taking(ow_region *region, ow_wait *wait);
/* Return a block that this process took to its place in the queue. */
OW_API void ow_untake(ow_region *region, uint32_t index);

/* ---- move.c ---- */

/* Copy a message into a new block, which is left in the state WRITING. OW_NONE if it has no room.
 * `maxsize` does not apply, since the message has been let in once already. */
OW_API uint32_t ow_copy_in(ow_region *region, unsigned zone, const void *message, uint64_t size,
                           uint64_t token);

/* ---- call_upkeep.c ---- */

/* End the calls of dead servers, and free those of dead callers. */
OW_API void ow_reap_calls(ow_region *region);
/* Copy every call, with its reply. False if they do not fit. */
OW_API bool ow_copy_calls(const ow_region *from, ow_region *to);
OW_API void ow_free_parked(ow_region *region);
/* Add to `history` the time that the calls have been queued and served since the last tally. */
static inline void ow_add_call_times(const ow_region *region, ow_history *history, uint64_t now) {
    const ow_queue *queue = ow_queue_in(region);
    uint64_t elapsed = queue->tallied_at && now > queue->tallied_at ? now - queue->tallied_at : 0;
    history->queued_time += elapsed * ow_queued(region);
    history->served_time += elapsed * queue->serving;
}

/* ---- latest.c ---- */

/* A pin is a HELD descriptor without bytes. Its `before` is the version that it keeps in place. */
static inline bool ow_is_pin(const ow_block *block) {
    return ow_state_of(block) == OW_HELD && !block->size;
}

/* Drop the versions that have been replaced, and find room for `claim->size` bytes. Returns the
 * block after which they go, at `claim->offset`; or OW_NONE. */
OW_API uint32_t ow_make_room_for_version(ow_region *region, ow_claim *claim);

/* ---- line.c ---- */

/* Whether the sender at `place`, OW_NONE for a newcomer, may take room now. */
OW_API bool ow_line_admits(ow_region *region, uint32_t place);
/* Join the line, or stay in it, and say how to wait. Returns the place. */
OW_API uint32_t ow_line_wait(ow_region *region, uint32_t place, ow_wait *wait);
OW_API void ow_line_leave(ow_region *region, uint32_t place);
/* Send waiters that have stopped trying to the back, and say who is then at the front. */
OW_API void ow_line_announce_front(ow_region *region);
/* Whether `place` has been the front for so long that receivers cannot be keeping up. */
OW_API bool ow_line_has_stalled(const ow_region *region, uint32_t place);

/* Free the blocks that their owners have released. */
static inline void ow_collect(ow_region *region) { ow_free_released(region, ow_line_leave); }

#endif
