#include "audit.h"

static uint64_t end_of(const ow_block *block) { return block->offset + ow_padded(block->size); }

static uint64_t gap_after(const ow_arena *arena, const ow_block *block) {
    return arena->blocks[block->after].offset - end_of(block);
}

static uint32_t blocks_with_bytes(const ow_header *header) {
    const uint32_t *count = header->count;
    return count[OW_WRITING] + count[OW_QUEUED] + count[OW_READING] + count[OW_HELD];
}

static void audit_tallies(const ow_arena *arena) {
    const ow_header *header = arena->header;
    uint64_t count[OW_STATES] = {0}, bytes[OW_STATES] = {0};
    CHECK(header->descriptors_touched <= arena->descriptor_count);
    for (uint32_t index = OW_FIRST_BLOCK; index < header->descriptors_touched; index++) {
        const ow_block *block = &arena->blocks[index];
        ow_state state = ow_state_of(block);
        count[state]++, bytes[state] += ow_padded(block->size);
        CHECK(state != OW_HELD || !ow_in_reserve(arena, block));
    }
    for (ow_state state = OW_WAITING; state < OW_STATES; state++)
        CHECK(count[state] == header->count[state] && bytes[state] == header->bytes[state]);
    for (uint32_t index = header->spare; index; index = arena->blocks[index].link)
        CHECK(ow_state_of(&arena->blocks[index]) == OW_FREE && count[OW_FREE]-- > 0);
    CHECK(count[OW_FREE] == 0);
    CHECK(blocks_with_bytes(header) <= arena->block_limit);
    CHECK(header->lost <= header->sent);
    CHECK(header->sent == header->received + header->dropped + header->lost + count[OW_QUEUED]);
}

static void audit_list(const ow_arena *arena, const ow_list *list, ow_state state) {
    uint32_t length = 0, last = OW_NONE;
    for (uint32_t index = list->head; index; last = index, index = arena->blocks[index].link) {
        CHECK(ow_state_of(&arena->blocks[index]) == state);
        CHECK(arena->blocks[index].order > arena->blocks[last].order);
        length++;
    }
    CHECK(last == list->tail && length == arena->header->count[state]);
}

/* Blocks are aligned and do not overlap, nor cross an edge. Returns how many gaps there are. */
static uint32_t audit_addresses(const ow_arena *arena) {
    uint32_t length = 0, gaps = 0;
    for (uint32_t index = OW_MAIN_EDGE; index != OW_END_EDGE; index = arena->blocks[index].after) {
        const ow_block *block = &arena->blocks[index], *next = &arena->blocks[block->after];
        CHECK(next->before == index && end_of(block) <= next->offset);
        CHECK(block->offset % OW_LINE == 0);
        CHECK(index < OW_FIRST_BLOCK || ow_state_of(block) > OW_WAITING);
        length++, gaps += gap_after(arena, block) > 0;
    }
    CHECK(length == OW_ZONES + blocks_with_bytes(arena->header));
    CHECK(arena->blocks[OW_END_EDGE].offset <= arena->header->capacity);
    return gaps;
}

/* Each gap is in the bin of its zone and size, so no free byte is out of the allocator's sight. */
static void audit_bins(const ow_arena *arena, uint32_t gaps) {
    for (unsigned zone = 0; zone < OW_ZONES; zone++) {
        for (unsigned size_class = 0; size_class < 64; size_class++) {
            uint32_t index = arena->header->bins[zone][size_class], last = OW_NONE;
            CHECK((index != OW_NONE) == (arena->header->filled_bins[zone] >> size_class & 1));
            for (; index; last = index, index = arena->blocks[index].bin_next) {
                const ow_block *block = &arena->blocks[index];
                CHECK(block->bin_prev == last && ow_in_reserve(arena, block) == zone);
                CHECK(gap_after(arena, block) >> size_class == 1 && gaps-- > 0);
            }
        }
    }
    CHECK(gaps == 0);
}

void audit(const ow_arena *arena) {
    const ow_header *header = arena->header;
    audit_tallies(arena);
    audit_list(arena, &header->queue, OW_QUEUED);
    audit_list(arena, &header->line, OW_WAITING);
    CHECK(!header->line.head == !ow_load32(&header->front_bell));
    audit_bins(arena, audit_addresses(arena));
}
