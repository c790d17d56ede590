/* The pattern OW_SERVICE: each message is a call, which a server answers.
 *
 * A call is the block of its request, from the moment that is queued until its caller hangs up.
 * Taking it parks it. Its reply is another parked block, which the call points to. Neither has a
 * single owner, so a death is cleared up here rather than by the region.
 *
 *   QUEUED, PENDING -> PARKED, PENDING -> ANSWERED, FAILED, DROPPED or ORPHANED -> FREE
 *                                      -> ABANDONED -> FREE
 *
 * A call's name is never used again, so no reply can reach another call. A move takes all calls
 * along; afterwards they are found again by their names.
 */
#ifndef OW_CALL_H
#define OW_CALL_H

#include "queue.h"

typedef enum {
    OW_NO_CALL,
    OW_PENDING,   /* it is queued, or the server that the block's tag names has it */
    OW_ABANDONED, /* its caller is gone, but its server may still be reading it */
    OW_ANSWERED,
    OW_FAILED_CALL, /* its reply is the server's error */
    OW_DROPPED,     /* its server let go of it without a reply */
    OW_ORPHANED,    /* its server died */
} ow_stage;

/* How a process names a call. After a move, it sets `block` to OW_NONE. */
typedef struct {
    uint64_t name; /* its order plus the queue's name_base; never 0 */
    uint32_t block;
} ow_call;

/* The bytes of a request or of a reply. They stay until the process lets go of the call. */
typedef struct {
    uint64_t offset, size, token;
} ow_contents;

/* ---- call.c: for callers. OW_STALE means that there is no such call. ---- */

/* Queue an acquired block as a call. It is `awaited` if its caller does nothing else meanwhile. */
OW_API ow_status ow_place_call(ow_region *region, ow_claim *claim, bool awaited, ow_call *call,
                               ow_wait *wait);
/* Say that the caller has begun to wait. */
OW_API ow_status ow_await_call(ow_region *region, ow_call *call, ow_wait *wait);
/* OW_OK once the call has ended. This takes the lock only after a move. */
OW_API ow_status ow_listen(ow_region *region, ow_call *call, ow_stage *stage, ow_contents *reply,
                           ow_wait *wait);

typedef enum {
    OW_HANG_UP,     /* the caller is done, whatever the stage */
    OW_DROP_CALL,   /* the server will not reply */
    OW_ORPHAN_CALL, /* the same, since the server that this one stands for has died */
    OW_RETURN_CALL, /* the server has not looked at it, so it goes back into the queue */
} ow_release_as;

OW_API ow_status ow_release_call(ow_region *region, ow_call *call, ow_release_as how, ow_wait *wait);

/* ---- serve.c: for servers ---- */

typedef struct {
    ow_call call;
    ow_contents request;
} ow_taken;

typedef enum {
    OW_AT_ONCE,
    OW_WITH_QUORUM, /* only if there are `most`, or no more can be expected */
    OW_OVERDUE,     /* at once, and stop expecting callers that have been away for long */
} ow_when;

/* Take from 1 to `room` calls, of the `most` that the server would like. While there are some but
 * no quorum, the wait is on OW_QUORUM_BELL. */
OW_API ow_status ow_take_calls(ow_region *region, ow_taken *calls, uint32_t room, uint32_t most,
                               ow_when when, uint32_t *taken, ow_wait *wait);
/* Get `claim->size` bytes for a reply. OW_STALE, and the call is over, if nobody waits for it. */
OW_API ow_status ow_acquire_reply(ow_region *region, ow_call *call, ow_claim *claim, ow_wait *wait);
/* Hand over a reply. This adds to `bells` the bit of the bell that its caller sleeps on. */
OW_API ow_status ow_answer(ow_region *region, ow_call *call, ow_claim *claim, bool failed,
                           uint32_t *bells, ow_wait *wait);
OW_API void ow_ring_callers(const ow_region *region, uint32_t *bells);
/* Whether a taken call's caller is known to have gone. */
OW_API bool ow_is_abandoned(ow_region *region, ow_call *call);
/* Whether any call is with a server. This needs no lock. */
OW_API bool ow_is_serving(const ow_region *region);

#endif
