/* The shared memory of one arena. Any change here needs a new OW_LAYOUT_VERSION.
 *
 *   | header | peers | hints | descriptors | main zone: two thirds | reserve zone: one third |
 *
 * The descriptors are the truth: each step of a block's life commits with one store to its
 * tag. Every list and tally is derived from them, and is rebuilt after a process dies.
 *
 *   FREE -> (WAITING) -> WRITING -> QUEUED -> HELD, or READING -> FREE
 *
 * Blocks in the reserve zone are never lent, so whatever receivers keep, it comes free.
 * All-zero memory is an empty arena, but for what ow_format writes.
 */
#ifndef OW_LAYOUT_H
#define OW_LAYOUT_H

#include <stdint.h>

#define OW_MAGIC 0x0065726977736f62ull
#define OW_LAYOUT_VERSION 1u
#define OW_LINE 64u /* a cache line, and the alignment of every block */
#define OW_MAX_DESCRIPTORS (1u << 18)

#ifdef _MSC_VER
#define OW_OWN_LINE __declspec(align(64))
#else
#define OW_OWN_LINE __attribute__((aligned(64)))
#endif

typedef enum {
    OW_FREE,
    OW_WAITING, /* a blocked sender's place in line; it has no bytes yet */
    OW_WRITING,
    OW_QUEUED,  /* the only state without an owner, so it outlives its sender */
    OW_READING, /* being copied out */
    OW_HELD,    /* lent, for as long as its owner likes */
    OW_STATES
} ow_state;

#define OW_STATE_MASK 0x7fu
#define OW_RELEASED 0x80u /* the owner is done; the next to collect frees the block */
#define OW_OWNER_SHIFT 8

/* Descriptor 0 stands for "none". The next three are empty blocks at the edges of the zones. */
enum { OW_NONE, OW_MAIN_EDGE, OW_RESERVE_EDGE, OW_END_EDGE, OW_FIRST_BLOCK };
enum { OW_MAIN, OW_RESERVE, OW_ZONES };

typedef struct {
    uint32_t tag;                /* atomic: state | OW_RELEASED | owner << OW_OWNER_SHIFT */
    uint32_t link;               /* the next in the queue, the line or the spare list */
    uint32_t before, after;      /* neighbours by address; free space is the gaps between */
    uint32_t bin_prev, bin_next; /* blocks followed by a gap of the same size class */
    uint64_t offset, size;
    uint64_t order; /* place in the queue, or in the line */
    uint64_t since; /* HELD: when lent. WAITING: the last attempt. QUEUED: the last ow_peek */
    uint64_t token; /* names the Ray handles that the keeper holds for this message, or 0 */
} ow_block;

typedef enum { OW_PRESENT, OW_LEFT, OW_REAPED } ow_presence;

typedef struct {
    OW_OWN_LINE uint32_t pid; /* atomic; 0 in a free row */
    uint32_t presence;        /* atomic */
    uint64_t start_time;      /* atomic */
    uint64_t sent, received, blocked_time;
} ow_peer;

/* The low half counts rings, and is the word that the system waits on. The high half counts
 * sleepers, so that a ring with none makes no system call. */
typedef struct {
    OW_OWN_LINE uint64_t word;
} ow_bell;

enum {
    OW_ARRIVAL_BELL, /* a message was queued */
    OW_DRAIN_BELL,   /* a long queue has become short */
    OW_TURN_BELL,    /* the first of those that blocked senders are spread over */
    OW_BELLS = OW_TURN_BELL + 16
};

typedef struct {
    uint32_t head, tail;
} ow_list;

typedef struct {
    /* The first two fields keep their place in every version. None of this group changes. */
    uint64_t magic;
    uint32_t version;
    uint32_t on_full;
    uint64_t capacity, name, maxsize;

    OW_OWN_LINE uint32_t flags; /* atomic; bits are only ever set */
    uint32_t front_bell;        /* atomic: the bell of the first sender in line, or 0 */

    OW_OWN_LINE uint32_t lock; /* atomic: 1 + the holder's row, or 0. It guards what follows */
    uint32_t count[OW_STATES];
    ow_list queue, line;
    uint64_t sent, received;
    OW_OWN_LINE uint64_t bytes[OW_STATES];
    uint64_t copied, dropped;

    /* Mostly senders touch these. */
    OW_OWN_LINE uint32_t spare, descriptors_touched;
    uint64_t tickets, front_since, blocked_time, lost, pickled;
    uint64_t filled_bins[OW_ZONES];
    uint32_t bins[OW_ZONES][64];

    /* Atomic. One bit for each word of hints, which has one for each block just released. */
    OW_OWN_LINE uint64_t hint_summary[OW_MAX_DESCRIPTORS / 64 / 64];
    ow_bell bells[OW_BELLS];
} ow_header;

#endif
