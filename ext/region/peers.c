/* Making a region, and joining and leaving it. */
#include "region.h"

static uint64_t clamp(uint64_t value, uint64_t low, uint64_t high) {
    return value < low ? low : value > high ? high : value;
}

static uint64_t hint_bytes(const ow_region *region) {
    return ow_padded((region->descriptor_count + 63) / 64 * sizeof(uint64_t));
}

void ow_measure(ow_region *region, uint64_t capacity, uint32_t most_blocks) {
    memset(region, 0, sizeof *region);
    region->peer_count = (uint32_t)clamp(capacity / 8192, 64, 4096);
    /* Besides those for messages, there is a descriptor for each process to wait in line with. */
    uint32_t others = OW_FIRST_BLOCK + region->peer_count;
    region->block_limit = (uint32_t)clamp(capacity / 1024, 64, OW_MAX_DESCRIPTORS - others);
    if (region->block_limit > most_blocks) region->block_limit = most_blocks;
    region->descriptor_count = region->block_limit + others;
    region->data_offset = sizeof(ow_header) + region->peer_count * sizeof(ow_peer) +
                          hint_bytes(region) + region->descriptor_count * sizeof(ow_block);
    region->max_message = (capacity - region->data_offset) / 3 / OW_LINE * OW_LINE;
}

static void lay_out(ow_region *region, void *memory, uint64_t capacity, uint32_t most_blocks) {
    ow_measure(region, capacity, most_blocks);
    region->header = memory;
    region->peers = (ow_peer *)(region->header + 1);
    region->hints = (uint64_t *)(region->peers + region->peer_count);
    region->blocks = (ow_block *)((char *)region->hints + hint_bytes(region));
}

void ow_format(void *memory, uint64_t capacity, uint32_t most_blocks, uint64_t name) {
    ow_region region;
    lay_out(&region, memory, capacity, most_blocks);
    ow_header *header = region.header;
    header->magic = OW_MAGIC;
    header->version = OW_LAYOUT_VERSION;
    header->most_blocks = most_blocks;
    header->capacity = capacity;
    header->name = name;
    header->descriptors_touched = OW_FIRST_BLOCK;
    region.blocks[OW_MAIN_EDGE].offset = region.data_offset;
    region.blocks[OW_RESERVE_EDGE].offset = region.data_offset + 2 * region.max_message;
    region.blocks[OW_END_EDGE].offset = region.data_offset + 3 * region.max_message;
    ow_reset_space(&region);
}

static bool open_gates(ow_region *region) {
    for (unsigned bell = 0; bell < OW_BELLS; bell++) {
        ow_os_gate *gate = &region->gates[bell];
        /* All our platforms are little-endian, so this is the low half of the word. */
        gate->word = (uint32_t *)&region->header->bells[bell].word;
        gate->name = region->header->name + bell;
        if (!ow_os_gate_open(gate)) return false;
    }
    return true;
}

/* Taking the lock needs a row, so a row is taken without it. */
static bool take_row(ow_region *region) {
    uint64_t start_time = ow_os_start_time();
    uint32_t pid = ow_os_pid();
    for (region->me = 0; region->me < region->peer_count; region->me++) {
        ow_peer *peer = &region->peers[region->me];
        if (ow_load32(&peer->pid) == pid && ow_load64(&peer->start_time) == start_time &&
            ow_cas32(&peer->presence, OW_INVITED, OW_PRESENT))
            return true;
    }
    for (region->me = 0; region->me < region->peer_count; region->me++) {
        ow_peer *peer = &region->peers[region->me];
        if (!ow_cas32(&peer->pid, 0, pid)) continue; /* [row] */
        OW_STEP("join: row taken");
        ow_store64(&peer->start_time, start_time);
        return true;
    }
    return false;
}

ow_status ow_join(ow_region *region, void *memory, uint64_t capacity) {
    const ow_header *header = memory;
    if (capacity < sizeof *header || header->magic != OW_MAGIC ||
        header->version != OW_LAYOUT_VERSION || header->capacity != capacity)
        return OW_FOREIGN;
    lay_out(region, memory, capacity, header->most_blocks);
    ow_status status = !open_gates(region) ? OW_NO_GATES : !take_row(region) ? OW_NO_ROW : OW_OK;
    if (status != OW_OK) ow_forget(region);
    return status;
}

void ow_leave(ow_region *region) {
    ow_store32(&region->peers[region->me].presence, OW_LEFT); /* [presence] */
}

void ow_forget(ow_region *region) {
    for (unsigned bell = 0; bell < OW_BELLS; bell++) ow_os_gate_close(&region->gates[bell]);
}

uint32_t ow_keep_row_for(ow_region *region, const ow_peer *peer) {
    uint64_t start_time = ow_load64(&peer->start_time);
    uint32_t pid = ow_load32(&peer->pid), row = 0;
    for (; row < region->peer_count; row++) {
        ow_peer *kept = &region->peers[row];
        if (kept->pid == pid && row != region->me) break;
        if (kept->pid) continue;
        kept->pid = pid, kept->start_time = start_time;
        kept->presence = ow_load32(&peer->presence) < OW_LEFT ? OW_INVITED : OW_LEFT;
        break;
    }
    return row;
}

bool ow_has_peer(const ow_region *region, uint32_t pid) {
    for (uint32_t row = 0; row < region->peer_count; row++)
        if (ow_load32(&region->peers[row].pid) == pid) return true;
    return false;
}

void ow_raise_flags(ow_region *region, uint32_t flags) {
    ow_or32(&region->header->flags, flags); /* [flags] */
    ow_wake_all(region);
}
