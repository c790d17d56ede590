/* A queue of byte blocks in memory that many processes share, any of which may be killed.
 *
 * Only ow_sleep blocks. Any other call that cannot finish returns OW_WAIT or OW_BUSY and fills
 * an ow_wait: sleep on it and call again. Timeouts, signals and policy are the caller's.
 *
 * Calls on one ow_arena must not overlap, except for ow_sleep.
 */
#ifndef OW_ARENA_H
#define OW_ARENA_H

#include "layout.h"
#include "../region/os.h"

typedef enum {
    OW_OK,
    OW_WAIT,     /* no room, or nothing to take */
    OW_BUSY,     /* another process has the lock */
    OW_CLOSED,
    OW_BROKEN,
    OW_AWKWARD,  /* the next message needs more than OW_TAKE_PLAIN allows */
    OW_STALE,    /* the message was overwritten while it was read */
    OW_FOREIGN,  /* not an arena of this layout version */
    OW_CROWDED,  /* no free row for another process */
    OW_NO_GATES, /* the system refused the means to sleep */
} ow_status;

typedef enum {
    OW_BLOCK,
    OW_DROP_OLDEST,
    OW_KEEP_NEWEST, /* messages are read in place with ow_peek, and never taken */
} ow_on_full;

typedef enum {
    OW_SHUT = 1,      /* senders are refused, unless they relay for another node */
    OW_SEALED = 2,    /* nothing more will come */
    OW_FAILED = 4,    /* the end was not a good one; of no meaning to this layer */
    OW_DESTROYED = 8,
} ow_flag;

/* One process's way into an arena. */
typedef struct {
    ow_header *header;
    ow_peer *peers;
    uint64_t *hints;
    ow_block *blocks;
    uint32_t peer_count, descriptor_count, block_limit;
    uint64_t data_offset, max_message;
    uint32_t me;
    uint64_t empty_at; /* 1 + the arrival bell's count when the queue was last seen empty */
    ow_os_gate gates[OW_BELLS];
} ow_arena;

typedef struct {
    uint32_t bell, seen;
    bool spin;      /* the answer may come sooner than a sleep would end */
    uint64_t limit; /* try again after this long at the latest; 0 for no limit */
} ow_wait;

/* A block that the caller owns, and must pass to ow_commit, ow_put_back or ow_release. */
typedef struct {
    uint32_t block; /* OW_NONE when nothing is owned */
    bool lendable;  /* it may be kept for any time */
    bool crowded;   /* it may not, because several others are being kept */
    bool relayed;   /* set by the caller: the message was first sent on another node */
    bool pickled;   /* set by the caller, and only counted */
    uint64_t offset, size, order, token;
    uint64_t backlog; /* bytes that were queued at the time */
} ow_claim;

/* ---- peers.c ---- */

/* `memory` is zeroed and 64-byte aligned. `name` is random. A `maxsize` of 0 sets no limit. */
OW_API void ow_format(void *memory, uint64_t capacity, uint64_t name, ow_on_full on_full,
                      uint64_t maxsize);
OW_API ow_status ow_join(ow_arena *arena, void *memory, uint64_t capacity);
/* Give up this process's row and all its blocks. Nothing may be written afterwards. */
OW_API void ow_leave(ow_arena *arena);
/* Free what ow_join took from the system. Touches no shared memory. */
OW_API void ow_forget(ow_arena *arena);
OW_API bool ow_has_peer(const ow_arena *arena, uint32_t pid);
OW_API uint32_t ow_flags(const ow_arena *arena);
OW_API void ow_raise_flags(ow_arena *arena, uint32_t flags);

/* ---- send.c ---- */

/* Get `claim->size` bytes, at most `max_message`. After OW_WAIT the claim is a place in line. */
OW_API ow_status ow_acquire(ow_arena *arena, ow_claim *claim, ow_wait *wait);
/* Queue the block, and set `claim->order`, unless the caller has. */
OW_API ow_status ow_commit(ow_arena *arena, ow_claim *claim, ow_wait *wait);
/* Keep a lendable block that was acquired, instead of sending it. */
OW_API ow_status ow_keep(ow_arena *arena, ow_claim *claim, ow_wait *wait);

/* ---- receive.c ---- */

typedef enum {
    OW_TAKE_PLAIN, /* only a message that is lendable and has no token */
    OW_TAKE_ANY,
    OW_TAKE_BRIEFLY, /* to copy it out at once */
} ow_take_mode;

/* Take the oldest message. One over `limit` bytes is OW_AWKWARD, and the claim has its size. */
OW_API ow_status ow_take(ow_arena *arena, ow_claim *claim, ow_take_mode mode, uint64_t limit,
                         ow_wait *wait);
OW_API ow_status ow_put_back(ow_arena *arena, ow_claim *claim, ow_wait *wait);

typedef struct {
    uint32_t block;
    uint64_t offset, size, order, token, time;
} ow_glimpse;

/* Find the newest message without owning it. What was read counts only if ow_confirm agrees. */
OW_API ow_status ow_peek(ow_arena *arena, uint64_t newer_than, ow_glimpse *glimpse, ow_wait *wait);
OW_API ow_status ow_confirm(ow_arena *arena, const ow_glimpse *glimpse, ow_wait *wait);

/* ---- release.c ---- */

/* Give up a block in any state. Never waits, so a finalizer may call it. */
OW_API void ow_release(ow_arena *arena, ow_claim *claim);

/* ---- waiting.c ---- */

OW_API void ow_sleep(const ow_arena *arena, const ow_wait *wait, uint64_t nanoseconds);
OW_API void ow_wake_all(const ow_arena *arena);

/* ---- recovery.c ---- */

/* Free what dead and departed processes held. Only one process, the keeper, may call it. */
OW_API ow_status ow_reap(ow_arena *arena, ow_wait *wait);

/* For tests: the process kills itself on reaching the step of this name. */
OW_API extern const char *ow_fatal_step;

/* ---- census.c ---- */

typedef struct {
    uint32_t pid, held, waiting;
    uint64_t sent, received, held_bytes, held_time, blocked_time;
} ow_peer_census;

typedef struct {
    uint64_t sent, received, dropped, copied, lost, pickled, blocked_time;
    uint64_t count[OW_STATES], bytes[OW_STATES];
} ow_census;

/* `peers` is zeroed and has `peer_count` rows. With `force`, a busy lock is done without, and
 * the figures may disagree slightly. */
OW_API ow_status ow_count(ow_arena *arena, bool force, ow_census *census, ow_peer_census *peers,
                          ow_wait *wait);
/* List the tokens of live messages. `tokens` has room for `descriptor_count`. */
OW_API ow_status ow_tokens(ow_arena *arena, uint64_t *tokens, uint32_t *found, ow_wait *wait);

#endif
