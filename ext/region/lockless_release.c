/* Giving blocks back without the lock.
 *
 * The owner marks its descriptor, and then leaves a hint that says where to look. Only the mark is
 * believed, so a hint that is stale, or that was lost with a process, does no harm.
 */
#include "region.h"

static uint32_t summary_words(const ow_region *region) {
    return (region->header->descriptors_touched + 4095) / 4096;
}

void ow_hint(ow_region *region, uint32_t index) {
    ow_or64(&region->hints[index / 64], 1ull << (index % 64));                       /* [hint] */
    ow_or64(&region->header->hint_summary[index / 4096], 1ull << (index / 64 % 64)); /* [hint] */
}

void ow_mark_released(ow_region *region, uint32_t index) {
    ow_block *block = &region->blocks[index];
    OW_STEP("release: begun");
    ow_store32(&block->tag, ow_tag(block) | OW_RELEASED); /* [tag] */
    OW_STEP("release: marked");
    ow_hint(region, index);
    OW_STEP("release: hinted");
}

bool ow_has_hints(const ow_region *region) {
    for (uint32_t group = 0; group < summary_words(region); group++)
        if (ow_load64(&region->header->hint_summary[group])) return true;
    return false;
}

static void free_hinted(ow_region *region, uint32_t word, ow_unlist unlist) {
    for (uint64_t bits = ow_swap64(&region->hints[word], 0); bits; bits &= bits - 1) { /* [hint] */
        uint32_t index = word * 64 + ow_lowest_bit(bits), tag = ow_tag(&region->blocks[index]);
        if (!(tag & OW_RELEASED)) continue;
        if ((tag & OW_STATE_MASK) == OW_WAITING) unlist(region, index);
        ow_free(region, index);
    }
}

void ow_free_released(ow_region *region, ow_unlist unlist) {
    for (uint32_t group = 0; group < summary_words(region); group++) {
        uint64_t *summary = &region->header->hint_summary[group];
        if (!ow_load64(summary)) continue;
        for (uint64_t bits = ow_swap64(summary, 0); bits; bits &= bits - 1) /* [hint] */
            free_hinted(region, group * 64 + ow_lowest_bit(bits), unlist);
    }
}
