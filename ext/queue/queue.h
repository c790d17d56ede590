/* A queue of byte blocks, placed in a region. region.h says how its calls wait.
 *
 * A queue never changes its size. To grow or shrink, its keeper moves it to another region, and
 * from then on calls here answer OW_HAS_MOVED. Blocks that were lent stay where they are.
 */
#ifndef OW_QUEUE_H
#define OW_QUEUE_H

#include "../region/region.h"
#include "layout.h"

static inline ow_queue *ow_queue_in(const ow_region *region) {
    return (ow_queue *)region->header->tenant;
}

/* How many messages are queued. This needs no lock. */
static inline uint32_t ow_queued(const ow_region *region) {
    return ow_load32(&region->header->count[OW_QUEUED]); /* [count] */
}

static inline uint64_t ow_stub_token(uint64_t size, uint64_t serial) {
    return OW_STUB_BIT | size << OW_STUB_SERIAL_BITS | serial % (1u << OW_STUB_SERIAL_BITS);
}

/* The size of the message that a stub stands for, or 0 if this is no stub's token. */
static inline uint64_t ow_overflow_size(uint64_t token) {
    return token & OW_STUB_BIT ? (token ^ OW_STUB_BIT) >> OW_STUB_SERIAL_BITS : 0;
}

/* A block that the caller owns, and must pass to ow_commit, ow_put_back or ow_release. */
typedef struct {
    uint32_t block; /* OW_NONE when nothing is owned */
    bool lendable;  /* it may be kept for any time */
    bool crowded;   /* it may not, because several others are being kept */
    bool relayed;   /* set by the caller: the message was first sent on another node */
    bool pickled;   /* set by the caller, and only counted */
    uint64_t offset, size, order, token;
    uint64_t backlog; /* the bytes that were queued at the time */
} ow_claim;

/* ---- upkeep.c: for the keeper ---- */

/* The largest message that a queue of this capacity takes. */
OW_API uint64_t ow_max_message(uint64_t capacity, ow_pattern pattern);
/* Make an empty queue of zeroed memory. A `maxsize` of 0 sets no limit. */
OW_API void ow_format_queue(void *memory, uint64_t capacity, uint64_t name, ow_pattern pattern,
                            ow_on_full on_full, uint64_t maxsize);
OW_API void ow_allow_growth(ow_region *region, bool allowed);
/* Destroy the queue, unless it has a block in any state, which is OW_UNFIT. */
OW_API ow_status ow_end_if_unused(ow_region *region, ow_wait *wait);
/* Free what dead and departed processes held. */
OW_API ow_status ow_reap(ow_region *region, ow_wait *wait);

/* ---- send.c ---- */

/* Get `claim->size` bytes, at most `max_message`. After OW_WAIT the claim is a place in line. */
OW_API ow_status ow_acquire(ow_region *region, ow_claim *claim, ow_wait *wait);
/* Queue the block, and set `claim->order`, unless the caller has. OW_STALE if the caller's is a
 * version that is not above the newest. */
OW_API ow_status ow_commit(ow_region *region, ow_claim *claim, ow_wait *wait);
/* Keep a lendable block that was acquired, instead of sending it. */
OW_API ow_status ow_keep(ow_region *region, ow_claim *claim, ow_wait *wait);
/* Whether a larger region would let in a sender that waits. This needs no lock. */
OW_API bool ow_growth_would_help(const ow_region *region);

/* ---- receive.c ---- */

typedef enum {
    OW_TAKE_PLAIN,   /* only a message that is lendable and has no token */
    OW_TAKE_ANY,
    OW_TAKE_BRIEFLY, /* any message, to copy it out at once */
} ow_take_mode;

/* Take the oldest message. One over `limit` bytes is OW_UNFIT, and the claim has its size. */
OW_API ow_status ow_take(ow_region *region, ow_claim *claim, ow_take_mode mode, uint64_t limit,
                         ow_wait *wait);
/* Take from 1 to `most` messages to copy out at once, stopping once they pass `most_bytes`. */
OW_API ow_status ow_take_several(ow_region *region, ow_claim *claims, uint32_t most,
                                 uint64_t most_bytes, uint32_t *taken, ow_wait *wait);
OW_API ow_status ow_put_back(ow_region *region, ow_claim *claim, ow_wait *wait);
/* OW_OK if a message whose order is above `order` is queued. Nothing is taken. */
OW_API ow_status ow_watch(ow_region *region, uint64_t order, ow_wait *wait);

/* ---- latest.c ---- */

typedef struct {
    uint32_t block;
    uint64_t offset, size, order, token, time;
    bool relayed; /* set by the caller after ow_peek: this is for another node, and is no read */
} ow_glimpse;

/* Find the newest message without owning it. What was read counts only if ow_confirm agrees. */
OW_API ow_status ow_peek(ow_region *region, uint64_t newer_than, ow_glimpse *glimpse,
                         ow_wait *wait);
/* OW_OK if the message is still there. Unless `finished`, ask senders to spare it for longer. */
OW_API ow_status ow_confirm(ow_region *region, ow_glimpse *glimpse, bool finished, ow_wait *wait);

/* Keep the newest message in place until ow_release, as any number may at once. OW_UNFIT if that
 * could leave a sender without room, or if it is a stub. */
OW_API ow_status ow_pin(ow_region *region, uint64_t newer_than, ow_claim *claim, ow_wait *wait);

/* ---- release.c ---- */

/* Give up a block in any state. This never waits, so a finalizer may call it. */
OW_API void ow_release(ow_region *region, ow_claim *claim);
/* The same for blocks that were taken together. */
OW_API void ow_release_several(ow_region *region, ow_claim *claims, uint32_t count);

/* ---- move.c: these copy while they hold the lock, which no common step does ---- */

/* Move the queue to a new region that nobody else has joined. OW_UNFIT if it does not fit. */
OW_API ow_status ow_move(ow_region *from, ow_region *to, ow_wait *wait);
/* Undo the receiving of a message whose block is gone: make a copy of it the oldest in the queue.
 * OW_UNFIT if there is no room. */
OW_API ow_status ow_requeue(ow_region *region, const void *message, uint64_t size, ow_wait *wait);

/* ---- stats.c ---- */

typedef struct {
    uint32_t pid, held, waiting;
    int64_t received; /* below 0 if it has put back what it took before a move */
    uint64_t sent, held_bytes, held_time, blocked_time, starved_time, version;
} ow_peer_stats;

typedef struct {
    uint64_t sent, received, dropped, copied, lost, pickled, blocked_time, starved_time;
    ow_history history;
    uint64_t count[OW_STATES], bytes[OW_STATES];
} ow_stats;

/* `peers` is zeroed and has `peer_count` rows. With `force`, a busy lock is done without, and
 * the figures may disagree slightly. */
OW_API ow_status ow_count(ow_region *region, bool force, ow_stats *stats, ow_peer_stats *peers,
                          ow_wait *wait);

typedef struct {
    uint64_t blocks, bytes; /* in use now, in any state */
    uint64_t largest;       /* the largest message that is queued, or came since the last call */
} ow_load;

/* How much of the region is needed. Unlike ow_count, this is quick however long the queue is. */
OW_API ow_status ow_measure_load(ow_region *region, ow_load *load, ow_wait *wait);
/* List the tokens of live messages. `tokens` has room for `descriptor_count`. */
OW_API ow_status ow_tokens(ow_region *region, uint64_t *tokens, uint32_t *found, ow_wait *wait);

#endif
