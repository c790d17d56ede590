/* Threads that send, take several messages at once and die, while their queue keeps moving.
 *
 * Usage: moving SEED MESSAGES, where each sender tries to send MESSAGES.
 */
#include <pthread.h>
#include <setjmp.h>

#include "audit.h"
#include "mortal.h"

enum { SENDERS = 4, MOST_REGIONS = 200, AT_ONCE = 8, STEPS_PER_LIFE = 2000, WORDS = 24 };

typedef struct {
    pthread_t thread;
    void (*work)(void *);
    ow_region region;
    jmp_buf grave;
    uint64_t random, deaths, next_id, end_id;
} worker;

/* The keeper's way into each region so far. The last of them is the live one. They are never
 * freed, since a thread may still be on its way into an old one. */
static ow_region kept[MOST_REGIONS];
static uint32_t live, keeper_may_stop, senders_left = SENDERS;
static uint64_t messages, last_id[SENDERS], received;
static bool *was_sent, *was_received;
static _Thread_local worker *mortal;

static uint64_t below(uint64_t *random, uint64_t bound) {
    *random = *random * 6364136223846793005ull + 1442695040888963407ull;
    return (*random >> 33) % bound;
}

void maybe_die(void) {
    if (mortal && !below(&mortal->random, STEPS_PER_LIFE)) longjmp(mortal->grave, 1);
}

static void join_live(worker *self) {
    const ow_header *header = kept[ow_load32(&live)].header;
    CHECK(ow_join(&self->region, (void *)header, header->capacity) == OW_OK);
}

/* Whether to try again, after sleeping or after following a move. */
static bool again(worker *self, ow_status status, const ow_wait *wait, ow_claim *claim) {
    if (status == OW_WAIT || status == OW_BUSY) {
        ow_sleep(&self->region, wait, OW_MILLISECOND);
    } else if (status == OW_HAS_MOVED) {
        if (claim) ow_release(&self->region, claim);
        while (kept[ow_load32(&live)].header == self->region.header) ow_os_yield();
        ow_leave(&self->region);
        join_live(self);
    }
    return status == OW_WAIT || status == OW_BUSY || status == OW_HAS_MOVED;
}

static uint64_t *words_of(worker *self, const ow_claim *claim) {
    return (uint64_t *)((char *)self->region.header + claim->offset);
}

static void send_one(worker *self, uint64_t id) {
    ow_claim claim = {.size = WORDS * sizeof id};
    ow_wait wait;
    ow_status status;
    do {
        while (again(self, status = ow_acquire(&self->region, &claim, &wait), &wait, &claim)) {}
        CHECK(status == OW_OK);
        for (unsigned i = 0; i < WORDS; i++) words_of(self, &claim)[i] = id;
        do status = ow_commit(&self->region, &claim, &wait);
        while (again(self, status, &wait, &claim) && status != OW_HAS_MOVED);
    } while (status == OW_HAS_MOVED);
    CHECK(status == OW_OK);
    was_sent[id] = true;
}

static void send_all(void *argument) {
    worker *self = argument;
    while (self->next_id < self->end_id) send_one(self, self->next_id++);
    uint32_t left;
    do left = ow_load32(&senders_left);
    while (!ow_cas32(&senders_left, left, left - 1));
}

static void note(const uint64_t *words) {
    uint64_t id = words[0], *last = &last_id[(id - 1) / messages];
    for (unsigned i = 0; i < WORDS; i++) CHECK(words[i] == id);
    CHECK(id > *last);
    *last = id, was_received[id] = true, received++;
}

static void receive_all(void *argument) {
    worker *self = argument;
    ow_region *region = &self->region;
    for (;;) {
        ow_claim claims[AT_ONCE];
        uint64_t copies[AT_ONCE][WORDS];
        uint32_t count;
        ow_wait wait;
        ow_status status;
        do status = ow_take_several(region, claims, AT_ONCE, UINT64_MAX, &count, &wait);
        while (again(self, status, &wait, NULL));
        if (status == OW_CLOSED) return;
        for (uint32_t i = 0; i < count; i++)
            memcpy(copies[i], words_of(self, &claims[i]), sizeof copies[i]);
        ow_release_several(region, claims, count);

        /* Now and then, give the newest of them back, as an interrupted receiver does. */
        while (count && !below(&self->random, 4)) {
            do status = ow_requeue(region, copies[count - 1], sizeof copies[0], &wait);
            while (again(self, status, &wait, NULL));
            if (status != OW_OK) break;
            count--;
        }
        for (uint32_t i = 0; i < count; i++) note(copies[i]);
    }
}

static void *lives(void *argument) {
    worker *self = argument;
    if (setjmp(self->grave)) ow_leave(&self->region), self->deaths++;
    mortal = self;
    join_live(self);
    self->work(self);
    return NULL;
}

static void make_region(ow_region *region, uint64_t capacity) {
    void *memory = memset(aligned_alloc(OW_LINE, capacity), 0, capacity);
    ow_format_queue(memory, capacity, 0, OW_STREAM, OW_BLOCK, 0);
    CHECK(ow_join(region, memory, capacity) == OW_OK);
}

static void *tend(void *seed) {
    ow_wait wait;
    for (uint32_t now = 0; !ow_load32(&keeper_may_stop); ow_os_nap(100 * OW_MICROSECOND)) {
        for (uint32_t each = now < 3 ? 0 : now - 3; each <= now; each++)
            ow_reap(&kept[each], &wait);
        if (ow_reap(&kept[now], &wait) == OW_OK && ow_lock(&kept[now], &wait)) {
            audit(&kept[now]);
            ow_unlock(&kept[now]);
        }
        if (!ow_load32(&senders_left)) ow_raise_flags(&kept[now], OW_NO_SENDERS | OW_NO_MORE_MESSAGES);
        if (now + 1 == MOST_REGIONS) continue;
        make_region(&kept[now + 1], (64 << below(seed, 3)) * 1024);
        if (ow_move(&kept[now], &kept[now + 1], &wait) == OW_OK) ow_store32(&live, ++now);
        else free(kept[now + 1].header);
    }
    return NULL;
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    uint64_t seed = strtoull(arguments[1], NULL, 10), keeper_seed = seed, deaths = 0, missing = 0;
    messages = strtoull(arguments[2], NULL, 10);
    was_sent = calloc(SENDERS * messages + 1, 1), was_received = calloc(SENDERS * messages + 1, 1);
    static worker workers[SENDERS + 1];
    pthread_t keeper;
    make_region(&kept[0], 64 * 1024);
    CHECK(!pthread_create(&keeper, NULL, tend, &keeper_seed));
    for (unsigned i = 0; i <= SENDERS; i++) {
        workers[i] = (worker){.work = i < SENDERS ? send_all : receive_all, .random = seed << 8 | i,
                              .next_id = 1 + i * messages, .end_id = 1 + (i + 1) * messages};
        CHECK(!pthread_create(&workers[i].thread, NULL, lives, &workers[i]));
    }
    for (unsigned i = 0; i <= SENDERS; i++) pthread_join(workers[i].thread, NULL);
    ow_store32(&keeper_may_stop, true);
    pthread_join(keeper, NULL);

    /* Only the receiver's deaths lose messages: those that it had just taken. */
    for (uint64_t id = 1; id <= SENDERS * messages; id++)
        missing += was_sent[id] > was_received[id];
    for (unsigned i = 0; i <= SENDERS; i++) deaths += workers[i].deaths;
    printf("%u moves, %llu received, %llu deaths\n", live, (unsigned long long)received,
           (unsigned long long)deaths);
    CHECK(missing <= AT_ONCE * workers[SENDERS].deaths);
    CHECK(live > 0 && deaths > 0 && ow_queued(&kept[live]) == 0);
    return 0;
}
