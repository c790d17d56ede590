/* A region: memory that many processes share, any of which may be killed at any instruction.
 *
 * It provides a table of those processes, a lock, bells to sleep on, an allocator of blocks, and
 * recovery after a death. What the blocks mean is up to the tenant, such as the queue in ../queue.
 *
 * Only ow_sleep blocks. Any other call that cannot finish returns OW_WAIT or OW_BUSY and fills an
 * ow_wait: sleep on that and call again. Timeouts, signals and policy are the caller's.
 */
#ifndef OW_REGION_H
#define OW_REGION_H

#include <stddef.h>
#include <string.h>

#include "atomics.h"
#include "layout.h"
#include "os.h"

typedef enum {
    OW_OK,
    OW_WAIT,      /* there is no room, or nothing to take */
    OW_BUSY,      /* another process has the lock */
    OW_CLOSED,
    OW_BROKEN,    /* the region was destroyed */
    OW_HAS_MOVED, /* the region has moved: join its successor, and call again there */
    OW_MUST_GROW,   /* there is no room, and the caller should ask for a larger region */
    OW_UNFIT,   /* a message is not of the kind or the size that the caller allows */
    OW_STALE,     /* a message was overwritten while it was read */
    OW_FOREIGN,   /* the memory is not a region of this layout version */
    OW_NO_ROW,   /* there is no free row for another process */
    OW_NO_GATES,  /* the system refused the means to sleep */
} ow_status;

/* One process's way into a region. It does not change between ow_join and ow_forget. */
typedef struct {
    ow_header *header;
    ow_peer *peers;
    uint64_t *hints;
    ow_block *blocks;
    uint32_t peer_count, descriptor_count, block_limit;
    uint64_t data_offset, max_message;
    uint32_t me;
    ow_os_gate gates[OW_BELLS];
} ow_region;

#define OW_LOCK_BELL OW_BELLS /* in an ow_wait: sleep until the lock is free */

typedef struct {
    uint32_t bell, seen;
    bool spin;      /* the answer may come sooner than a sleep would end */
    bool watching;  /* the sleeper will take nothing, so waking it must not spare another */
    bool starving;  /* it waits for a message, so the time counts as starved */
    uint32_t delay; /* do not look at the bell for this long, so that several rings gather */
    uint64_t limit; /* try again after this long at the latest; 0 for no limit */
} ow_wait;

/* For tests: the process kills itself on reaching the OW_STEP of this name. */
OW_API extern const char *ow_fatal_step;
#define OW_STEP(name) \
    do { if (ow_fatal_step && !strcmp(ow_fatal_step, name)) ow_os_kill_self(); } while (0)

/* ---- peers.c: none of these needs the lock ---- */

/* Fill in the sizes and counts of `region`, which follow from these two alone. */
OW_API void ow_measure(ow_region *region, uint64_t capacity, uint32_t most_blocks);
/* `memory` is zeroed and 64-byte aligned. `name` is random. */
OW_API void ow_format(void *memory, uint64_t capacity, uint32_t most_blocks, uint64_t name);
OW_API ow_status ow_join(ow_region *region, void *memory, uint64_t capacity);
/* Give up this process's row and all its blocks. Nothing may be written afterwards. */
OW_API void ow_leave(ow_region *region);
/* Free what ow_join took from the system. This touches no shared memory. */
OW_API void ow_forget(ow_region *region);
/* The row that a process of another region will get on joining, or `peer_count` if none is free.
 * Nobody else may be joining yet. */
OW_API uint32_t ow_keep_row_for(ow_region *region, const ow_peer *peer);
OW_API bool ow_has_peer(const ow_region *region, uint32_t pid);
OW_API void ow_raise_flags(ow_region *region, uint32_t flags);

static inline uint32_t ow_flags(const ow_region *region) {
    return ow_load32(&region->header->flags); /* [flags] */
}

/* OW_OK, unless these flags say that the region is no longer in use. */
static inline ow_status ow_end_status(uint32_t flags) {
    return flags & OW_DESTROYED ? OW_BROKEN : flags & OW_MOVED ? OW_HAS_MOVED : OW_OK;
}

/* ---- waiting.c: none of these needs the lock ---- */

OW_API bool ow_lock(ow_region *region, ow_wait *wait);
/* Take the lock of a region that is still in use, and return OW_OK; or else say why not. */
OW_API ow_status ow_enter(ow_region *region, ow_wait *wait);

static inline void ow_unlock(ow_region *region) {
    ow_store32(&region->header->lock, 0); /* [lock] */
}

/* Start to fetch the cache lines that every holder of the lock writes, for work that comes soon. */
static inline void ow_will_lock(const ow_region *region) {
    ow_will_write(&region->header->lock);
    ow_will_write(region->header->bytes);
}

/* Wake all who sleep on a bell. */
OW_API void ow_ring(const ow_region *region, uint32_t bell);
/* Wake one sleeper, or all if one of them is only watching. */
OW_API void ow_ring_for_one(const ow_region *region, uint32_t bell);
OW_API void ow_wake_all(const ow_region *region);
OW_API void ow_sleep(const ow_region *region, const ow_wait *wait, uint64_t nanoseconds);

/* Add to the time that this process has waited for a message, from one thread at a time. */
static inline void ow_count_starved(const ow_region *region, uint64_t nanoseconds) {
    uint64_t *total = &region->peers[region->me].starved_time;
    ow_store64(total, ow_load64(total) + nanoseconds);
}

static inline uint32_t ow_rings(const ow_region *region, uint32_t bell) {
    return (uint32_t)ow_load64(&region->header->bells[bell].word); /* [bell] */
}

/* ---- Descriptors. Changing one needs the lock. ---- */

static inline uint64_t ow_padded(uint64_t size) { return (size + OW_LINE - 1) / OW_LINE * OW_LINE; }
static inline uint32_t ow_tag(const ow_block *block) { return ow_load32(&block->tag); /* [tag] */ }

static inline uint64_t ow_end_of(const ow_block *block) {
    return block->offset + ow_padded(block->size);
}

static inline ow_state ow_state_of(const ow_block *block) {
    return (ow_state)(ow_tag(block) & OW_STATE_MASK);
}

static inline bool ow_in_reserve(const ow_region *region, const ow_block *block) {
    return block->offset >= region->data_offset + 2 * region->max_message;
}

static inline void ow_recount(ow_header *header, ow_state state, int change, uint64_t size) {
    if (state == OW_FREE) return;
    ow_store32(&header->count[state], header->count[state] + change); /* [count] */
    header->bytes[state] += change * (int64_t)ow_padded(size);
}

/* The one store with which a step takes effect. */
static inline void ow_set_state(ow_region *region, ow_block *block, ow_state state) {
    ow_state old = ow_state_of(block);
    ow_store32(&block->tag, state | region->me << OW_OWNER_SHIFT); /* [tag] */
    ow_compiler_fence(); /* recovery relies on what follows not having happened earlier */
    ow_recount(region->header, old, -1, block->size);
    ow_recount(region->header, state, +1, block->size);
}

static inline void ow_append(ow_region *region, ow_list *list, uint32_t index) {
    region->blocks[index].link = OW_NONE;
    *(list->tail ? &region->blocks[list->tail].link : &list->head) = index;
    list->tail = index;
}

static inline void ow_remove(ow_region *region, ow_list *list, uint32_t index) {
    uint32_t previous = OW_NONE, *link = &list->head;
    while (*link != index) previous = *link, link = &region->blocks[previous].link;
    *link = region->blocks[index].link;
    if (list->tail == index) list->tail = previous;
}

/* ---- space.c: the caller holds the lock ---- */

OW_API uint32_t ow_new_descriptor(ow_region *region);
/* A block in `zone` that has a gap of `size` bytes after it, or OW_NONE. */
OW_API uint32_t ow_find_gap(const ow_region *region, unsigned zone, uint64_t size);
/* Whether `zone` would have such a gap if nothing were queued. */
OW_API bool ow_gap_behind_queue(const ow_region *region, unsigned zone, uint64_t size);
/* Make a block, in the state WRITING, at `offset` in the gap after the block `before`. */
OW_API uint32_t ow_allocate_at(ow_region *region, uint32_t before, uint64_t offset, uint64_t size,
                               uint64_t token);

/* The same, at the start of the gap. */
static inline uint32_t ow_allocate(ow_region *region, uint32_t before, uint64_t size,
                                   uint64_t token) {
    return ow_allocate_at(region, before, ow_end_of(&region->blocks[before]), size, token);
}

/* Link a block, whose offset and size are set, into the gap after `before`. */
OW_API void ow_place(ow_region *region, uint32_t index, uint32_t before);
/* Free a block that is on none of the tenant's lists. */
OW_API void ow_free(ow_region *region, uint32_t index);
/* Make both zones one gap each. */
OW_API void ow_reset_space(ow_region *region);

/* ---- lockless_release.c ---- */

/* Takes a released WAITING block off the tenant's lists. */
typedef void (*ow_unlist)(ow_region *region, uint32_t index);

/* Say that the owner is done with a block. This needs no lock. */
OW_API void ow_mark_released(ow_region *region, uint32_t index);
OW_API void ow_hint(ow_region *region, uint32_t index);
OW_API bool ow_has_hints(const ow_region *region);
/* Free the blocks that their owners have released. The caller holds the lock. */
OW_API void ow_free_released(ow_region *region, ow_unlist unlist);

/* ---- recovery.c ---- */

/* What recovery needs from the tenant. Each function is called with the lock held. */
typedef struct {
    ow_unlist unlist;
    void (*rebuild)(ow_region *region); /* derives the tenant's lists from the descriptors */
    void (*reap)(ow_region *region);    /* deals with the ownerless blocks that concern the dead */
} ow_tenant;

static inline bool ow_is_reaped(const ow_region *region, uint32_t row) {
    return ow_load32(&region->peers[row].presence) == OW_REAPED;
}

/* Free what dead and departed processes held. Only one thread, in the keeper, may call it. */
OW_API ow_status ow_recover(ow_region *region, const ow_tenant *tenant, ow_wait *wait);
/* The blocks whose state is from `first` to `last`, as a list sorted by the field at `field`. */
OW_API ow_list ow_gather(ow_region *region, ow_state first, ow_state last, size_t field);

#endif
