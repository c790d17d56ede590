#include "audit.h"

static uint64_t end_of(const ow_block *block) { return block->offset + ow_padded(block->size); }

static uint64_t gap_after(const ow_region *region, const ow_block *block) {
    return region->blocks[block->after].offset - end_of(block);
}

static void audit_tallies(const ow_region *region) {
    const ow_header *header = region->header;
    uint64_t count[OW_STATES] = {0}, bytes[OW_STATES] = {0};
    CHECK(header->descriptors_touched <= region->descriptor_count);
    for (uint32_t index = OW_FIRST_BLOCK; index < header->descriptors_touched; index++) {
        const ow_block *block = &region->blocks[index];
        ow_state state = ow_state_of(block);
        count[state]++, bytes[state] += ow_padded(block->size);
        CHECK(state != OW_HELD || ow_is_pin(block) || !ow_in_reserve(region, block));
    }
    for (ow_state state = OW_WAITING; state < OW_STATES; state++)
        CHECK(count[state] == header->count[state] && bytes[state] == header->bytes[state]);
    for (uint32_t index = header->spare; index; index = region->blocks[index].link)
        CHECK(ow_state_of(&region->blocks[index]) == OW_FREE && count[OW_FREE]-- > 0);
    CHECK(count[OW_FREE] == 0);
    CHECK(ow_blocks_with_bytes(header) <= region->block_limit);
    const ow_queue *queue = ow_queue_in(region);
    CHECK(queue->lost <= queue->sent);
    CHECK(queue->sent == queue->received + queue->dropped + queue->lost + count[OW_QUEUED]);
}

static void audit_list(const ow_region *region, const ow_list *list, ow_state state) {
    uint32_t length = 0, last = OW_NONE;
    for (uint32_t index = list->head; index; last = index, index = region->blocks[index].link) {
        CHECK(ow_state_of(&region->blocks[index]) == state);
        CHECK(region->blocks[index].order > region->blocks[last].order);
        length++;
    }
    CHECK(last == list->tail && length == region->header->count[state]);
}

/* Blocks are aligned and do not overlap, nor cross an edge. Returns how many gaps there are. */
static uint32_t audit_addresses(const ow_region *region, uint32_t pins) {
    uint32_t length = 0, gaps = 0;
    for (uint32_t index = OW_MAIN_EDGE; index != OW_END_EDGE; index = region->blocks[index].after) {
        const ow_block *block = &region->blocks[index], *next = &region->blocks[block->after];
        CHECK(next->before == index && end_of(block) <= next->offset);
        CHECK(block->offset % OW_LINE == 0);
        CHECK(index < OW_FIRST_BLOCK || ow_state_of(block) > OW_WAITING);
        length++, gaps += gap_after(region, block) > 0;
    }
    CHECK(length + pins == OW_ZONES + ow_blocks_with_bytes(region->header));
    CHECK(region->blocks[OW_END_EDGE].offset <= region->header->capacity);
    return gaps;
}

/* Each gap is in the bin of its zone and size, so no free byte is out of the allocator's sight. */
static void audit_bins(const ow_region *region, uint32_t gaps) {
    for (unsigned zone = 0; zone < OW_ZONES; zone++) {
        for (unsigned size_class = 0; size_class < 64; size_class++) {
            uint32_t index = region->header->bins[zone][size_class], last = OW_NONE;
            CHECK((index != OW_NONE) == (region->header->filled_bins[zone] >> size_class & 1));
            for (; index; last = index, index = region->blocks[index].bin_next) {
                const ow_block *block = &region->blocks[index];
                CHECK(block->bin_prev == last && ow_in_reserve(region, block) == zone);
                CHECK(gap_after(region, block) >> size_class == 1 && gaps-- > 0);
            }
        }
    }
    CHECK(gaps == 0);
}

/* No version straddles two thirds, and the pinned ones share one. Returns how many pins there are. */
static uint32_t audit_pins(const ow_region *region) {
    uint32_t pins = 0;
    uint64_t pinned_third = 0;
    if (ow_queue_in(region)->pattern != OW_LATEST) return 0;
    for (uint32_t index = OW_FIRST_BLOCK; index < region->header->descriptors_touched; index++) {
        const ow_block *block = &region->blocks[index];
        if (ow_state_of(block) <= OW_WAITING) continue;
        uint64_t start = block->offset - region->data_offset, third = start / region->max_message;
        CHECK(start + block->size <= (third + 1) * region->max_message);
        if (!ow_is_pin(block)) continue;
        const ow_block *version = &region->blocks[block->before];
        CHECK(ow_state_of(version) == OW_QUEUED && version->order == block->order);
        CHECK(!pins++ || third == pinned_third);
        pinned_third = third;
    }
    return pins;
}

void audit(const ow_region *region) {
    const ow_queue *queue = ow_queue_in(region);
    audit_tallies(region);
    audit_list(region, &queue->messages, OW_QUEUED);
    audit_list(region, &queue->line, OW_WAITING);
    CHECK(!queue->line.head == !ow_load32(&queue->front_bell));
    audit_bins(region, audit_addresses(region, audit_pins(region)));
}
