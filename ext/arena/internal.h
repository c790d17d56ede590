/* What the arena's own files share. Unless noted, the caller holds the lock. */
#ifndef OW_INTERNAL_H
#define OW_INTERNAL_H

#include <string.h>

#include "arena.h"
#include "../region/atomics.h"

/* A queue this long keeps a receiver busy while a blocked sender naps. */
#define OW_LONG_QUEUE 128u
#define OW_LOCK_BELL OW_BELLS /* in an ow_wait: sleep until the lock is free */

#define OW_STEP(name) \
    do { if (ow_fatal_step && !strcmp(ow_fatal_step, name)) ow_os_kill_self(); } while (0)

static inline uint64_t ow_padded(uint64_t size) { return (size + OW_LINE - 1) / OW_LINE * OW_LINE; }
static inline uint32_t ow_tag(const ow_block *block) { return ow_load32(&block->tag); /* [tag] */ }

static inline ow_state ow_state_of(const ow_block *block) {
    return (ow_state)(ow_tag(block) & OW_STATE_MASK);
}

static inline bool ow_in_reserve(const ow_arena *arena, const ow_block *block) {
    return block->offset >= arena->data_offset + 2 * arena->max_message;
}

/* Bytes that will come free whatever receivers choose to keep. */
static inline uint64_t ow_passing_bytes(const ow_header *header) {
    return header->bytes[OW_WRITING] + header->bytes[OW_QUEUED] + header->bytes[OW_READING];
}

/* The one store that commits a step. */
static inline void ow_set_state(ow_arena *arena, ow_block *block, ow_state state) {
    ow_header *header = arena->header;
    ow_state old = ow_state_of(block);
    ow_store32(&block->tag, state | arena->me << OW_OWNER_SHIFT); /* [tag] */
    ow_compiler_fence(); /* recovery counts on what follows not having happened before */
    if (old != OW_FREE) header->count[old]--, header->bytes[old] -= ow_padded(block->size);
    if (state != OW_FREE) header->count[state]++, header->bytes[state] += ow_padded(block->size);
}

static inline void ow_append(ow_arena *arena, ow_list *list, uint32_t index) {
    arena->blocks[index].link = OW_NONE;
    *(list->tail ? &arena->blocks[list->tail].link : &list->head) = index;
    list->tail = index;
}

static inline void ow_remove(ow_arena *arena, ow_list *list, uint32_t index) {
    uint32_t previous = OW_NONE, *link = &list->head;
    while (*link != index) previous = *link, link = &arena->blocks[previous].link;
    *link = arena->blocks[index].link;
    if (list->tail == index) list->tail = previous;
}

/* ---- waiting.c: none of these needs the lock ---- */

OW_API bool ow_lock(ow_arena *arena, ow_wait *wait);
OW_API void ow_ring(const ow_arena *arena, uint32_t bell);

static inline void ow_unlock(ow_arena *arena) { ow_store32(&arena->header->lock, 0); /* [lock] */ }

static inline uint32_t ow_rings(const ow_arena *arena, uint32_t bell) {
    return (uint32_t)ow_load64(&arena->header->bells[bell].word); /* [bell] */
}

static inline void ow_ring_front(const ow_arena *arena) {
    uint32_t bell = ow_load32(&arena->header->front_bell); /* [front] */
    if (bell) ow_ring(arena, bell);
}

static inline void ow_ring_arrival(const ow_arena *arena) {
    ow_ring(arena, OW_ARRIVAL_BELL);
    if (arena->header->on_full != OW_BLOCK) ow_ring_front(arena); /* there is something to drop */
}

/* ---- line.c ---- */

/* Whether the sender at `place`, OW_NONE for a newcomer, may take room now. */
OW_API bool ow_line_admits(ow_arena *arena, uint32_t place);
/* Join the line, or stay in it, and say how to wait. Returns the place. */
OW_API uint32_t ow_line_wait(ow_arena *arena, uint32_t place, ow_wait *wait);
OW_API void ow_line_leave(ow_arena *arena, uint32_t place);
/* Send waiters that have stopped trying to the back, and say who is then at the front. */
OW_API void ow_line_announce_front(ow_arena *arena);

/* ---- space.c ---- */

OW_API uint32_t ow_new_descriptor(ow_arena *arena);
/* A block in `zone` that has a gap of `size` bytes after it, or OW_NONE. */
OW_API uint32_t ow_find_gap(const ow_arena *arena, unsigned zone, uint64_t size);
/* Whether `zone` would have such a gap if nothing were queued. */
OW_API bool ow_gap_behind_queue(const ow_arena *arena, unsigned zone, uint64_t size);
/* Link a block, whose offset and size are set, into the gap after `before`. */
OW_API void ow_place(ow_arena *arena, uint32_t index, uint32_t before);
/* Free a block that is in neither the queue nor the line. */
OW_API void ow_free(ow_arena *arena, uint32_t index);
/* Make both zones one gap each. */
OW_API void ow_reset_space(ow_arena *arena);

/* ---- release.c ---- */

OW_API bool ow_has_hints(const ow_arena *arena);
/* Free the blocks that their owners have released. */
OW_API void ow_collect(ow_arena *arena);

#endif
