/* The line of blocked senders.
 *
 * Serving strictly in turn would cost a context switch for every small message. So a sender that
 * is already running may pass the line, until the one at the front has been there for PATIENCE.
 * Then all room goes to the front, however large its message.
 */
#include "internal.h"

#define PATIENCE OW_MILLISECOND
#define NAP (PATIENCE / 4)
#define LAPSE (2 * OW_SECOND) /* a waiter that has not tried for this long holds nobody up */

static uint32_t bell_of(uint32_t place) { return OW_TURN_BELL + place % (OW_BELLS - OW_TURN_BELL); }

static bool front_has_lapsed(const ow_arena *arena, uint64_t now) {
    uint32_t front = arena->header->line.head;
    return front && arena->blocks[front].since + LAPSE <= now;
}

static void go_to_back(ow_arena *arena, uint32_t place) {
    arena->blocks[place].order = ++arena->header->tickets;
    ow_append(arena, &arena->header->line, place);
}

void ow_line_announce_front(ow_arena *arena) {
    ow_header *header = arena->header;
    ow_list *line = &header->line;
    uint64_t now = ow_os_now();
    for (uint32_t left = header->count[OW_WAITING]; left && front_has_lapsed(arena, now); left--) {
        uint32_t lapsed = line->head;
        ow_remove(arena, line, lapsed);
        go_to_back(arena, lapsed);
    }
    header->front_since = now;
    ow_swap32(&header->front_bell, line->head ? bell_of(line->head) : 0); /* [front] */
}

void ow_line_leave(ow_arena *arena, uint32_t place) {
    bool was_front = arena->header->line.head == place;
    ow_remove(arena, &arena->header->line, place);
    if (was_front) ow_line_announce_front(arena);
}

bool ow_line_admits(ow_arena *arena, uint32_t place) {
    ow_header *header = arena->header;
    if (!header->line.head) return true;
    uint64_t now = ow_os_now();
    if (place) {
        uint64_t waited = now - arena->blocks[place].since;
        arena->blocks[place].since = now;
        arena->peers[arena->me].blocked_time += waited;
        header->blocked_time += waited;
    }
    if (front_has_lapsed(arena, now)) ow_line_announce_front(arena);
    return header->line.head == place || header->front_since + PATIENCE > now;
}

uint32_t ow_line_wait(ow_arena *arena, uint32_t place, ow_wait *wait) {
    ow_header *header = arena->header;
    uint64_t now = ow_os_now();
    if (!place && header->count[OW_WAITING] < arena->peer_count) {
        place = ow_new_descriptor(arena);
        ow_block *block = &arena->blocks[place];
        block->size = block->token = 0;
        block->since = now;
        ow_set_state(arena, block, OW_WAITING);
        OW_STEP("send: in line");
        go_to_back(arena, place);
        if (header->line.head == place || front_has_lapsed(arena, now))
            ow_line_announce_front(arena);
    }

    *wait = (ow_wait){.bell = bell_of(place)};
    if (!place) { /* the line is full: poll for a place */
        wait->limit = 10 * PATIENCE;
    } else if (place == header->line.head) {
        wait->spin = header->count[OW_QUEUED] < OW_LONG_QUEUE;
        if (!wait->spin && header->front_since + NAP > now) {
            /* Let room build up, rather than have the receiver wake us for each message. */
            wait->bell = OW_DRAIN_BELL;
            wait->limit = NAP;
        }
    }
    ow_fence();
    wait->seen = ow_rings(arena, wait->bell);
    /* A release since our attempt, of room or of a place ahead, may have rung too early for us. */
    if (wait->bell != OW_DRAIN_BELL && ow_has_hints(arena)) wait->seen--;
    return place;
}
