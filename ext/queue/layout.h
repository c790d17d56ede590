/* The queue's part of a region's header. Any change here needs a new OW_LAYOUT_VERSION. */
#ifndef OW_QUEUE_LAYOUT_H
#define OW_QUEUE_LAYOUT_H

#include "../region/layout.h"

typedef enum {
    OW_STREAM, /* each message is taken by one receiver */
    OW_LATEST, /* the newest message is read in place by any number, and is never taken */
    OW_SERVICE, /* each message is a call, which is answered: see call.h */
} ow_pattern;

/* What a stream's sender does when there is no room. */
typedef enum { OW_BLOCK, OW_DROP_OLDEST } ow_on_full;

enum {
    OW_NO_SENDERS = OW_TENANT_FLAG,        /* senders are refused, unless they relay for another node */
    OW_NO_MORE_MESSAGES = OW_TENANT_FLAG << 1, /* nothing more will come */
    OW_FAILED = OW_TENANT_FLAG << 2, /* a failed task ended the stream; only Python reads this */
    OW_NO_SERVER = OW_TENANT_FLAG << 3, /* a closed service's servers have stopped answering */
};

enum {
    OW_ARRIVAL_BELL, /* a message was queued */
    OW_DRAIN_BELL,   /* a long queue has become short */
    OW_TURN_BELL,    /* blocked senders are spread over this bell and all those after it */
    /* A service shares these bells, since a needless wake does no harm. Its callers are spread
     * like blocked senders. */
    OW_QUORUM_BELL = OW_DRAIN_BELL,    /* there are enough calls for a server that waits for more */
    OW_ABANDONED_BELL = OW_DRAIN_BELL, /* a caller has given up a call that a server has */
};

/* A token with its top bit set marks a stub: a block that stands in for a message on the keeper's
 * heap, and whose own bytes mean nothing. The rest of it is that message's size and a serial number. */
#define OW_STUB_BIT (1ull << 63)
#define OW_STUB_SERIAL_BITS 22

/* The counters of OW_SERVICE and of OW_LATEST. A move takes them along. */
typedef struct {
    uint64_t groups, returned;         /* takes, and calls that went back to the queue after one */
    uint64_t queued_time, served_time; /* summed over calls */
    uint64_t reads, refused_pins;
    uint64_t skipped; /* the numbers that versions have passed over */
} ow_history;

typedef struct {
    /* In the lock's cache line. */
    ow_list messages, line;
    uint64_t sent, received;

    /* In a line that is written now and then. */
    uint64_t copied, dropped, lost, pickled, blocked_time;
    uint64_t tickets;     /* numbers the places in the line of senders */
    uint64_t front_since; /* when the first sender in line became the first */
    uint64_t largest;     /* the largest message since the keeper last asked */

    /* In a line that everyone reads, and that seldom changes. */
    uint32_t front_bell; /* atomic: the bell of the first sender in line, or 0 */
    uint32_t may_grow;   /* atomic: whether the keeper would move the queue to a larger region */
    uint32_t pattern, on_full;
    uint64_t maxsize;

    /* A service's. The first two are the sums of those of the peers. */
    uint32_t awaited, expected; /* `expected` is atomic */
    uint32_t wanted;            /* the calls that a sleeping server waits for, or 0 */
    uint32_t serving;           /* the calls that servers have, and have yet to answer */
    uint64_t answered;
    uint64_t name_base; /* random, and kept in a move, so that a call's name fits no other service */
    uint64_t tallied_at; /* when the calls' times in `history` were last brought up to date */

    uint64_t starved_time; /* of processes that are gone; the others have theirs in their rows */
    ow_history history;
} ow_queue;

_Static_assert(sizeof(ow_queue) <= OW_TENANT_WORDS * sizeof(uint64_t), "the queue's header fits");

#endif
