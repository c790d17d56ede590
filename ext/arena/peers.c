/* Making an arena, and joining and leaving it. */
#include "internal.h"

static uint64_t clamp(uint64_t value, uint64_t low, uint64_t high) {
    return value < low ? low : value > high ? high : value;
}

/* Where everything is follows from the capacity alone. */
static void lay_out(ow_arena *arena, void *memory, uint64_t capacity) {
    memset(arena, 0, sizeof *arena);
    arena->peer_count = (uint32_t)clamp(capacity / 8192, 64, 4096);
    /* Besides those for messages, there is a descriptor for each process to wait in line with. */
    uint32_t others = OW_FIRST_BLOCK + arena->peer_count;
    arena->block_limit = (uint32_t)clamp(capacity / 1024, 64, OW_MAX_DESCRIPTORS - others);
    arena->descriptor_count = arena->block_limit + others;

    char *at = memory;
    arena->header = (ow_header *)at, at += sizeof(ow_header);
    arena->peers = (ow_peer *)at, at += arena->peer_count * sizeof(ow_peer);
    arena->hints = (uint64_t *)at, at += ow_padded((arena->descriptor_count + 63) / 64 * 8);
    arena->blocks = (ow_block *)at, at += arena->descriptor_count * sizeof(ow_block);
    arena->data_offset = (uint64_t)(at - (char *)memory);
    arena->max_message = (capacity - arena->data_offset) / 3 / OW_LINE * OW_LINE;
}

void ow_format(void *memory, uint64_t capacity, uint64_t name, ow_on_full on_full,
               uint64_t maxsize) {
    ow_arena arena;
    lay_out(&arena, memory, capacity);
    ow_header *header = arena.header;
    header->magic = OW_MAGIC;
    header->version = OW_LAYOUT_VERSION;
    header->on_full = on_full;
    header->capacity = capacity;
    header->name = name;
    header->maxsize = maxsize;
    header->descriptors_touched = OW_FIRST_BLOCK;
    arena.blocks[OW_MAIN_EDGE].offset = arena.data_offset;
    arena.blocks[OW_RESERVE_EDGE].offset = arena.data_offset + 2 * arena.max_message;
    arena.blocks[OW_END_EDGE].offset = arena.data_offset + 3 * arena.max_message;
    ow_reset_space(&arena);
}

static bool open_gates(ow_arena *arena) {
    for (unsigned bell = 0; bell < OW_BELLS; bell++) {
        ow_os_gate *gate = &arena->gates[bell];
        gate->word = (uint32_t *)&arena->header->bells[bell].word; /* little-endian: the low half */
        gate->name = arena->header->name + bell;
        if (!ow_os_gate_open(gate)) return false;
    }
    return true;
}

/* Taking the lock needs a row, so a row is taken without it. */
static bool take_row(ow_arena *arena) {
    uint64_t start_time = ow_os_start_time();
    for (arena->me = 0; arena->me < arena->peer_count; arena->me++) {
        ow_peer *peer = &arena->peers[arena->me];
        if (!ow_cas32(&peer->pid, 0, ow_os_pid())) continue; /* [row] */
        OW_STEP("join: row taken");
        ow_store64(&peer->start_time, start_time);
        return true;
    }
    return false;
}

ow_status ow_join(ow_arena *arena, void *memory, uint64_t capacity) {
    const ow_header *header = memory;
    if (capacity < sizeof *header || header->magic != OW_MAGIC ||
        header->version != OW_LAYOUT_VERSION || header->capacity != capacity)
        return OW_FOREIGN;
    lay_out(arena, memory, capacity);
    ow_status status = !open_gates(arena) ? OW_NO_GATES : !take_row(arena) ? OW_CROWDED : OW_OK;
    if (status != OW_OK) ow_forget(arena);
    return status;
}

void ow_leave(ow_arena *arena) {
    ow_store32(&arena->peers[arena->me].presence, OW_LEFT); /* [presence] */
}

void ow_forget(ow_arena *arena) {
    for (unsigned bell = 0; bell < OW_BELLS; bell++) ow_os_gate_close(&arena->gates[bell]);
}

bool ow_has_peer(const ow_arena *arena, uint32_t pid) {
    for (uint32_t row = 0; row < arena->peer_count; row++)
        if (ow_load32(&arena->peers[row].pid) == pid) return true;
    return false;
}

uint32_t ow_flags(const ow_arena *arena) { return ow_load32(&arena->header->flags); /* [flags] */ }

void ow_raise_flags(ow_arena *arena, uint32_t flags) {
    ow_or32(&arena->header->flags, flags); /* [flags] */
    ow_wake_all(arena);
}
