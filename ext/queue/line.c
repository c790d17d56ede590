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
#define STALL (20 * OW_MILLISECOND) /* longer than a receiver is likely to be without a CPU */

static uint32_t bell_of(uint32_t place) { return OW_TURN_BELL + place % (OW_BELLS - OW_TURN_BELL); }

static bool front_has_lapsed(const ow_region *region, uint64_t now) {
    uint32_t front = ow_queue_in(region)->line.head;
    return front && region->blocks[front].since + LAPSE <= now;
}

static void go_to_back(ow_region *region, uint32_t place) {
    region->blocks[place].order = ++ow_queue_in(region)->tickets;
    ow_append(region, &ow_queue_in(region)->line, place);
}

void ow_line_announce_front(ow_region *region) {
    ow_queue *queue = ow_queue_in(region);
    ow_list *line = &queue->line;
    uint64_t now = ow_os_now();
    uint32_t waiting = region->header->count[OW_WAITING];
    for (uint32_t left = waiting; left && front_has_lapsed(region, now); left--) {
        uint32_t lapsed = line->head;
        ow_remove(region, line, lapsed);
        go_to_back(region, lapsed);
    }
    queue->front_since = now;
    ow_swap32(&queue->front_bell, line->head ? bell_of(line->head) : 0); /* [front] */
}

void ow_line_leave(ow_region *region, uint32_t place) {
    bool was_front = ow_queue_in(region)->line.head == place;
    ow_remove(region, &ow_queue_in(region)->line, place);
    if (was_front) ow_line_announce_front(region);
}

bool ow_line_admits(ow_region *region, uint32_t place) {
    ow_queue *queue = ow_queue_in(region);
    if (!queue->line.head) return true;
    uint64_t now = ow_os_now();
    if (place) {
        uint64_t waited = now - region->blocks[place].since;
        region->blocks[place].since = now;
        region->peers[region->me].blocked_time += waited;
        queue->blocked_time += waited;
    }
    if (front_has_lapsed(region, now)) ow_line_announce_front(region);
    return queue->line.head == place || queue->front_since + PATIENCE > now;
}

bool ow_line_has_stalled(const ow_region *region, uint32_t place) {
    const ow_queue *queue = ow_queue_in(region);
    return place && place == queue->line.head && queue->front_since + STALL <= ow_os_now();
}

uint32_t ow_line_wait(ow_region *region, uint32_t place, ow_wait *wait) {
    ow_queue *queue = ow_queue_in(region);
    uint64_t now = ow_os_now();
    if (!place && region->header->count[OW_WAITING] < region->peer_count) {
        place = ow_new_descriptor(region);
        ow_block *block = &region->blocks[place];
        block->size = block->token = 0;
        block->since = now;
        ow_set_state(region, block, OW_WAITING);
        OW_STEP("send: in line");
        go_to_back(region, place);
        if (queue->line.head == place || front_has_lapsed(region, now))
            ow_line_announce_front(region);
    }

    *wait = (ow_wait){.bell = bell_of(place)};
    if (!place) { /* the line is full: poll for a place */
        wait->limit = 10 * PATIENCE;
    } else if (place == queue->line.head) {
        wait->spin = region->header->count[OW_QUEUED] < OW_LONG_QUEUE;
        if (!wait->spin && queue->front_since + NAP > now) {
            /* Let room build up, rather than have the receiver wake us for each message. */
            wait->bell = OW_DRAIN_BELL;
            wait->limit = NAP;
        } else if (ow_growth_would_help(region)) {
            wait->limit = STALL; /* come back to see whether receivers have stalled */
        }
    }
    ow_fence();
    wait->seen = ow_rings(region, wait->bell);
    /* A block or a place that was released since our attempt may have rung before we listened. */
    if (wait->bell != OW_DRAIN_BELL && ow_has_hints(region)) wait->seen--;
    return place;
}
