/* The layout of a region. Any change here needs a new OW_LAYOUT_VERSION.
 *
 *   | header | peers | hints | descriptors | main zone: two thirds | reserve zone: one third |
 *
 * Each block of memory has a descriptor, and each step in a block's life takes effect with one
 * store to the descriptor's tag. Every list and count is derived from the descriptors, so it can
 * be rebuilt after a process has died halfway through a step.
 *
 *   FREE -> (WAITING) -> WRITING -> QUEUED -> HELD, READING or PARKED -> FREE
 *
 * A descriptor whose size is 0 has no bytes, and no place among the blocks.
 * A stream never lends from the reserve zone, so that comes free whatever receivers keep.
 * A new region is all zeros, except for what ow_format writes.
 */
#ifndef OW_REGION_LAYOUT_H
#define OW_REGION_LAYOUT_H

#include <stdint.h>

#define OW_MAGIC 0x0065726977736f62ull
#define OW_LAYOUT_VERSION 5u
#define OW_LINE 64u /* a cache line, and the alignment of every block */
#define OW_MAX_DESCRIPTORS (1u << 18)
#define OW_BELLS 18u
#define OW_TENANT_WORDS 29

#ifdef _MSC_VER
#define OW_OWN_LINE __declspec(align(64))
#else
#define OW_OWN_LINE __attribute__((aligned(64)))
#endif

typedef enum {
    OW_FREE,
    OW_WAITING, /* a descriptor without bytes, such as a blocked sender's place in line */
    OW_WRITING,
    OW_QUEUED,  /* it has no owner, so it outlives its sender */
    OW_PARKED,  /* it has no owner and is on no list; the tenant says when it is freed */
    OW_READING, /* being copied out */
    OW_HELD,    /* lent, for as long as its owner likes */
    OW_STATES
} ow_state;

#define OW_STATE_MASK 0x7fu
#define OW_RELEASED 0x80u /* the owner is done, and the next process to collect frees the block */
#define OW_OWNER_SHIFT 8

/* Descriptor 0 stands for "none". The next three are empty blocks at the edges of the zones. */
enum { OW_NONE, OW_MAIN_EDGE, OW_RESERVE_EDGE, OW_END_EDGE, OW_FIRST_BLOCK };
enum { OW_MAIN, OW_RESERVE, OW_ZONES };

typedef struct {
    uint32_t tag;                /* atomic: state | OW_RELEASED | owner << OW_OWNER_SHIFT */
    uint32_t link;               /* the next block in the list that this one is on */
    uint32_t before, after;      /* neighbours by address; free space is the gaps between them */
    uint32_t bin_prev, bin_next; /* blocks that are followed by a gap of the same size class */
    uint64_t offset, size;
    /* These three are the tenant's. The queue uses them as follows. */
    uint64_t order; /* the place in the queue, or in the line of senders */
    uint64_t since; /* HELD: when it was lent. WAITING: the last attempt. QUEUED: the last read */
    uint64_t token; /* names what the keeper holds for this message, or is 0 */
} ow_block;

/* OW_INVITED is a row that is kept for a process which has yet to follow a move. */
typedef enum { OW_PRESENT, OW_INVITED, OW_LEFT, OW_REAPED } ow_presence;

/* One process that has joined the region. */
typedef struct {
    OW_OWN_LINE uint32_t pid; /* atomic; 0 in a free row */
    uint32_t presence;        /* atomic */
    uint64_t start_time;      /* atomic */
    uint64_t sent, received, blocked_time;
    uint64_t starved_time; /* atomic: its process adds to it without the lock */
    /* Of a caller: the calls that it waits for, the most that it has, and when that last was. */
    uint32_t awaited, expected;
    union {
        uint64_t last_seen;
        uint64_t version; /* of a reader of OW_LATEST: the last that it read */
    };
} ow_peer;

_Static_assert(sizeof(ow_peer) == OW_LINE, "a row is one cache line");

/* Something to sleep on. The low half counts rings, and is the word that the system waits on.
 * The high half counts sleepers, so that a ring with none makes no system call. */
typedef struct {
    OW_OWN_LINE uint64_t word;
} ow_bell;

typedef struct {
    uint32_t head, tail;
} ow_list;

enum {
    OW_DESTROYED = 1,
    OW_MOVED = 2,       /* the contents are now in another region, of another size */
    OW_TENANT_FLAG = 4, /* this bit and those above it are the tenant's */
};

typedef struct {
    /* This group never changes, and its first two fields keep their place in every version. */
    uint64_t magic;
    uint32_t version, most_blocks;
    uint64_t capacity, name;

    OW_OWN_LINE uint32_t flags; /* atomic; bits are set, and never cleared */

    /* Atomic. One bit for each word of hints, which has one for each block just released. */
    OW_OWN_LINE uint64_t hint_summary[OW_MAX_DESCRIPTORS / 64 / 64];
    ow_bell bells[OW_BELLS];

    /* The lock guards all that follows. */
    OW_OWN_LINE uint32_t spare; /* the first descriptor that has been freed */
    uint32_t descriptors_touched; /* atomic: those from here on have never been used */
    uint64_t rebuilds;
    uint64_t filled_bins[OW_ZONES];
    uint32_t bins[OW_ZONES][64];
    OW_OWN_LINE uint64_t bytes[OW_STATES];

    OW_OWN_LINE uint32_t lock; /* atomic: 1 + the holder's row, or 0 */
    uint32_t count[OW_STATES]; /* atomic, so that it can be read without the lock */
    /* The header of the tenant: the structure that is placed in this region. Its first four words
     * share the lock's cache line, so whoever takes the lock has fetched them too. */
    uint64_t tenant[OW_TENANT_WORDS];
} ow_header;

#endif
