/* The allocator.
 *
 * Blocks are linked by address, and free space is just the gap after each, so freeing needs no
 * merging. Gaps are binned by the highest bit of their size, newest first: the memory that was
 * freed last, and so is most likely in cache, is used first.
 */
#include "region.h"

#define BIN_SEARCH 8 /* gaps to try in the one bin where some are too small */

static uint64_t gap_after(const ow_region *region, const ow_block *block) {
    return region->blocks[block->after].offset - ow_end_of(block);
}

static void bin(ow_region *region, uint32_t index) {
    ow_block *block = &region->blocks[index];
    uint64_t gap = gap_after(region, block);
    if (!gap) return;
    unsigned zone = ow_in_reserve(region, block), size_class = ow_highest_bit(gap);
    uint32_t *head = &region->header->bins[zone][size_class];
    block->bin_prev = OW_NONE;
    block->bin_next = *head;
    if (*head) region->blocks[*head].bin_prev = index;
    *head = index;
    region->header->filled_bins[zone] |= 1ull << size_class;
}

static void unbin(ow_region *region, uint32_t index) {
    ow_block *block = &region->blocks[index];
    uint64_t gap = gap_after(region, block);
    if (!gap) return;
    unsigned zone = ow_in_reserve(region, block), size_class = ow_highest_bit(gap);
    uint32_t *head = &region->header->bins[zone][size_class];
    *(block->bin_prev ? &region->blocks[block->bin_prev].bin_next : head) = block->bin_next;
    if (block->bin_next) region->blocks[block->bin_next].bin_prev = block->bin_prev;
    if (!*head) region->header->filled_bins[zone] &= ~(1ull << size_class);
}

static void make_adjacent(ow_region *region, uint32_t before, uint32_t after) {
    region->blocks[before].after = after;
    region->blocks[after].before = before;
    bin(region, before);
}

uint32_t ow_new_descriptor(ow_region *region) {
    ow_header *header = region->header;
    uint32_t index = header->spare;
    if (index) header->spare = region->blocks[index].link;
    else ow_store32(&header->descriptors_touched, (index = header->descriptors_touched) + 1);
    return index;
}

uint32_t ow_find_gap(const ow_region *region, unsigned zone, uint64_t size) {
    const ow_header *header = region->header;
    unsigned size_class = ow_highest_bit(ow_padded(size));
    uint32_t index = header->bins[zone][size_class];
    for (int tried = 0; index && tried < BIN_SEARCH; tried++) {
        if (gap_after(region, &region->blocks[index]) >= size) return index;
        index = region->blocks[index].bin_next;
    }
    uint64_t larger = header->filled_bins[zone] & (~1ull << size_class);
    return larger ? header->bins[zone][ow_lowest_bit(larger)] : OW_NONE;
}

bool ow_gap_behind_queue(const ow_region *region, unsigned zone, uint64_t size) {
    const ow_block *block = &region->blocks[OW_MAIN_EDGE + zone];
    const ow_block *edge = block + 1;
    for (uint64_t start = block->offset; block != edge;) {
        block = &region->blocks[block->after];
        if (block->offset - start >= size) return true;
        if (ow_state_of(block) != OW_QUEUED) start = ow_end_of(block);
    }
    return false;
}

void ow_place(ow_region *region, uint32_t index, uint32_t before) {
    uint32_t after = region->blocks[before].after;
    unbin(region, before);
    make_adjacent(region, before, index);
    make_adjacent(region, index, after);
}

uint32_t ow_allocate_at(ow_region *region, uint32_t before, uint64_t offset, uint64_t size,
                        uint64_t token) {
    uint32_t index = ow_new_descriptor(region);
    ow_block *block = &region->blocks[index];
    block->offset = offset;
    block->size = size;
    block->token = token;
    block->since = 0;
    ow_set_state(region, block, OW_WRITING);
    OW_STEP("send: allocated");
    ow_place(region, index, before);
    return index;
}

void ow_free(ow_region *region, uint32_t index) {
    ow_block *block = &region->blocks[index];
    ow_set_state(region, block, OW_FREE);
    OW_STEP("free: committed");
    if (block->size) {
        unbin(region, block->before);
        unbin(region, index);
        make_adjacent(region, block->before, block->after);
    }
    block->link = region->header->spare;
    region->header->spare = index;
}

void ow_reset_space(ow_region *region) {
    memset(region->header->bins, 0, sizeof region->header->bins);
    memset(region->header->filled_bins, 0, sizeof region->header->filled_bins);
    make_adjacent(region, OW_MAIN_EDGE, OW_RESERVE_EDGE);
    make_adjacent(region, OW_RESERVE_EDGE, OW_END_EDGE);
}
