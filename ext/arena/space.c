/* The allocator.
 *
 * Blocks are linked by address, and free space is just the gap after each, so freeing needs no
 * merging. Gaps are binned by the highest bit of their size, newest first: the memory that was
 * freed last, and so is most likely in cache, is used first.
 */
#include "internal.h"

#define BIN_SEARCH 8 /* gaps to try in the one bin where some are too small */

static uint64_t end_of(const ow_block *block) { return block->offset + ow_padded(block->size); }

static uint64_t gap_after(const ow_arena *arena, const ow_block *block) {
    return arena->blocks[block->after].offset - end_of(block);
}

static void bin(ow_arena *arena, uint32_t index) {
    ow_block *block = &arena->blocks[index];
    uint64_t gap = gap_after(arena, block);
    if (!gap) return;
    unsigned zone = ow_in_reserve(arena, block), size_class = ow_highest_bit(gap);
    uint32_t *head = &arena->header->bins[zone][size_class];
    block->bin_prev = OW_NONE;
    block->bin_next = *head;
    if (*head) arena->blocks[*head].bin_prev = index;
    *head = index;
    arena->header->filled_bins[zone] |= 1ull << size_class;
}

static void unbin(ow_arena *arena, uint32_t index) {
    ow_block *block = &arena->blocks[index];
    uint64_t gap = gap_after(arena, block);
    if (!gap) return;
    unsigned zone = ow_in_reserve(arena, block), size_class = ow_highest_bit(gap);
    uint32_t *head = &arena->header->bins[zone][size_class];
    *(block->bin_prev ? &arena->blocks[block->bin_prev].bin_next : head) = block->bin_next;
    if (block->bin_next) arena->blocks[block->bin_next].bin_prev = block->bin_prev;
    if (!*head) arena->header->filled_bins[zone] &= ~(1ull << size_class);
}

static void make_adjacent(ow_arena *arena, uint32_t before, uint32_t after) {
    arena->blocks[before].after = after;
    arena->blocks[after].before = before;
    bin(arena, before);
}

uint32_t ow_new_descriptor(ow_arena *arena) {
    ow_header *header = arena->header;
    uint32_t index = header->spare;
    if (!index) return header->descriptors_touched++;
    header->spare = arena->blocks[index].link;
    return index;
}

uint32_t ow_find_gap(const ow_arena *arena, unsigned zone, uint64_t size) {
    const ow_header *header = arena->header;
    unsigned size_class = ow_highest_bit(ow_padded(size));
    uint32_t index = header->bins[zone][size_class];
    for (int tried = 0; index && tried < BIN_SEARCH; tried++) {
        if (gap_after(arena, &arena->blocks[index]) >= size) return index;
        index = arena->blocks[index].bin_next;
    }
    uint64_t larger = header->filled_bins[zone] & (~1ull << size_class);
    return larger ? header->bins[zone][ow_lowest_bit(larger)] : OW_NONE;
}

bool ow_gap_behind_queue(const ow_arena *arena, unsigned zone, uint64_t size) {
    const ow_block *block = &arena->blocks[OW_MAIN_EDGE + zone];
    const ow_block *edge = block + 1;
    for (uint64_t start = block->offset; block != edge;) {
        block = &arena->blocks[block->after];
        if (block->offset - start >= size) return true;
        if (ow_state_of(block) != OW_QUEUED) start = end_of(block);
    }
    return false;
}

void ow_place(ow_arena *arena, uint32_t index, uint32_t before) {
    uint32_t after = arena->blocks[before].after;
    unbin(arena, before);
    make_adjacent(arena, before, index);
    make_adjacent(arena, index, after);
}

void ow_free(ow_arena *arena, uint32_t index) {
    ow_block *block = &arena->blocks[index];
    bool has_bytes = ow_state_of(block) != OW_WAITING;
    ow_set_state(arena, block, OW_FREE);
    OW_STEP("free: committed");
    if (has_bytes) {
        unbin(arena, block->before);
        unbin(arena, index);
        make_adjacent(arena, block->before, block->after);
    }
    block->link = arena->header->spare;
    arena->header->spare = index;
}

void ow_reset_space(ow_arena *arena) {
    memset(arena->header->bins, 0, sizeof arena->header->bins);
    memset(arena->header->filled_bins, 0, sizeof arena->header->filled_bins);
    make_adjacent(arena, OW_MAIN_EDGE, OW_RESERVE_EDGE);
    make_adjacent(arena, OW_RESERVE_EDGE, OW_END_EDGE);
}
