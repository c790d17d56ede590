/* Many threads on one region, each with a row of its own, as processes have.
 *
 * Usage: stress SEED MESSAGES, where each sender of each scenario tries to send MESSAGES.
 */
#include <pthread.h>
#include <setjmp.h>

#include "audit.h"
#include "mortal.h"

enum { SENDERS = 8, MAX_RECEIVERS = 4, MAX_KEPT = 1024, STEPS_PER_LIFE = 400 };
enum { KiB = 1024, WORD = sizeof(uint64_t) };

typedef struct {
    const char *name;
    ow_on_full on_full;
    uint64_t capacity, maxsize;
    unsigned receivers;
    bool latest;   /* the pattern is OW_LATEST */
    bool mortal;   /* threads die at random steps, and join again */
    bool hoarding; /* some blocks are kept to the end */
    bool tiny;     /* messages are so small that descriptors run out before bytes do */
} scenario;

static const scenario SCENARIOS[] = {
    {"block", OW_BLOCK, 128 * KiB, .receivers = 4},
    {"block, putting back", OW_BLOCK, 128 * KiB, .receivers = 1},
    {"block, maxsize 2", OW_BLOCK, 128 * KiB, .maxsize = 2, .receivers = 2},
    {"block, long queue", OW_BLOCK, 8192 * KiB, .receivers = 1, .tiny = true},
    {"block, hoarding bytes", OW_BLOCK, 128 * KiB, .receivers = 3, .hoarding = true},
    {"block, hoarding descriptors", OW_BLOCK, 64 * KiB, .receivers = 3, .hoarding = true,
     .tiny = true},
    {"block, dying", OW_BLOCK, 128 * KiB, .receivers = 4, .mortal = true},
    {"block, putting back, dying", OW_BLOCK, 128 * KiB, .receivers = 1, .mortal = true},
    {"drop", OW_DROP_OLDEST, 128 * KiB, .receivers = 2},
    {"drop, putting back", OW_DROP_OLDEST, 128 * KiB, .receivers = 1},
    {"drop, maxsize 1", OW_DROP_OLDEST, 128 * KiB, .maxsize = 1, .receivers = 2},
    {"drop, hoarding", OW_DROP_OLDEST, 128 * KiB, .receivers = 2, .hoarding = true},
    {"drop, dying", OW_DROP_OLDEST, 128 * KiB, .receivers = 2, .mortal = true},
    {"newest", OW_BLOCK, 128 * KiB, .receivers = 4, .latest = true},
    {"newest, dying", OW_BLOCK, 128 * KiB, .receivers = 4, .latest = true, .mortal = true},
    {"newest, hoarding", OW_BLOCK, 128 * KiB, .receivers = 4, .latest = true, .hoarding = true},
    {"newest, hoarding descriptors", OW_BLOCK, 64 * KiB, .receivers = 4, .latest = true,
     .hoarding = true, .tiny = true},
};

typedef struct worker {
    pthread_t thread;
    void (*work)(struct worker *);
    ow_region region;
    bool is_mortal;
    jmp_buf grave;
    uint64_t random, deaths;
    uint64_t next_id, end_id;              /* a sender's messages still to send */
    uint64_t last_order, last_id[SENDERS]; /* the newest that a receiver has had */
    ow_claim kept[MAX_KEPT];
    unsigned kept_count;
} worker;

/* The scenario under way. Message ids run from 1, and each sender has `messages` in a row. */
static const scenario *plan;
static char *memory;
static uint64_t messages;
static bool *was_sent;
static uint32_t *was_received, keeper_may_stop;
static _Thread_local worker *mortal;

static uint64_t below(worker *self, uint64_t bound) {
    self->random = self->random * 6364136223846793005ull + 1442695040888963407ull;
    return (self->random >> 33) % bound;
}

static bool one_in(worker *self, uint64_t odds) { return below(self, odds) == 0; }

void maybe_die(void) {
    if (mortal && one_in(mortal, STEPS_PER_LIFE)) longjmp(mortal->grave, 1);
}

/* Whether to try again. Only a death may cost a wake-up, so otherwise a lost one is a failure. */
static bool slept(worker *self, ow_status status, const ow_wait *wait) {
    if (status != OW_WAIT && status != OW_BUSY) return false;
    uint64_t start = ow_os_now(), patience = 30 * OW_SECOND;
    ow_sleep(&self->region, wait, plan->mortal ? 10 * OW_MILLISECOND : patience);
    CHECK(ow_os_now() - start < patience);
    return true;
}

/* ---- Messages: an id, and then words that follow from it and from the size ---- */

static uint64_t *words_at(uint64_t offset) { return (uint64_t *)(memory + offset); }

static void fill(uint64_t *words, uint64_t size, uint64_t id) {
    for (uint64_t i = 0; i < size / WORD; i++) words[i] = id + i * (size << 32);
}

static uint64_t id_of_whole(const uint64_t *words, uint64_t size) {
    for (uint64_t i = 1; i < size / WORD; i++) CHECK(words[i] == words[0] + i * (size << 32));
    return words[0];
}

static uint64_t any_size(worker *self) {
    uint64_t largest = self->region.max_message / WORD;
    if (plan->tiny) return WORD * (1 + below(self, 8));
    if (one_in(self, 200)) return WORD * largest;
    return WORD * (2 + below(self, one_in(self, 10) ? largest - 1 : 64));
}

/* ---- Keeping blocks ---- */

static void release_call(worker *self, unsigned slot) {
    ow_claim claim = self->kept[slot];
    self->kept[slot] = self->kept[--self->kept_count];
    CHECK(id_of_whole(words_at(claim.offset), claim.size) == claim.token);
    ow_release(&self->region, &claim);
}

/* Keep a block for good, for a while or not at all, which leaves holes of every size. */
static void keep_or_release(worker *self, ow_claim *claim) {
    if (!claim->lendable || one_in(self, 2)) {
        ow_release(&self->region, claim);
        return;
    }
    CHECK(self->kept_count < MAX_KEPT);
    self->kept[self->kept_count++] = *claim;
    if (!plan->hoarding && self->kept_count > 3) release_call(self, below(self, self->kept_count));
}

/* ---- Senders ---- */

static void send_one(worker *self, uint64_t id) {
    ow_region *region = &self->region;
    ow_claim claim = {.size = any_size(self), .token = id};
    ow_wait wait;
    ow_status status;
    do {
        status = ow_acquire(region, &claim, &wait);
        if (status == OW_WAIT && one_in(self, 20)) { /* as when a timeout runs out */
            ow_release(region, &claim);
            return;
        }
    } while (slept(self, status, &wait));
    CHECK(status == OW_OK);
    fill(words_at(claim.offset), claim.size, id);

    if (one_in(self, 50)) {
        ow_release(region, &claim);
    } else if (claim.lendable && !plan->latest && one_in(self, 50)) {
        while (slept(self, ow_keep(region, &claim, &wait), &wait)) continue;
        keep_or_release(self, &claim);
    } else {
        while (slept(self, status = ow_commit(region, &claim, &wait), &wait)) continue;
        CHECK(status == OW_OK);
        was_sent[id] = true;
    }
}

static void send_all(worker *self) {
    while (self->next_id < self->end_id) {
        send_one(self, self->next_id++);
        if (one_in(self, 50)) ow_os_nap(OW_MICROSECOND); /* or few would escape being dropped */
    }
}

/* ---- Receivers ---- */

static void check_order(worker *self, uint64_t id, uint64_t order) {
    uint64_t *last_id = &self->last_id[(id - 1) / messages];
    CHECK(id > *last_id && order > self->last_order);
    *last_id = id, self->last_order = order;
}

static void receive_all(worker *self) {
    ow_region *region = &self->region;
    for (;;) {
        ow_take_mode mode = one_in(self, 8) ? OW_TAKE_BRIEFLY : OW_TAKE_ANY;
        uint64_t limit = one_in(self, 8) ? 256 : UINT64_MAX;
        ow_claim claim;
        ow_wait wait;
        ow_status status;
        while (slept(self, status = ow_take(region, &claim, mode, limit, &wait), &wait)) continue;
        if (status == OW_CLOSED) return;
        CHECK(status == (claim.size > limit ? OW_UNFIT : OW_OK));
        if (status == OW_UNFIT) continue;

        uint64_t id = id_of_whole(words_at(claim.offset), claim.size);
        CHECK(id == claim.token);
        /* With a second receiver, putting back would change the order that that one sees. */
        if (plan->receivers == 1 && one_in(self, 10)) {
            while (slept(self, ow_put_back(region, &claim, &wait), &wait)) continue;
            continue;
        }
        check_order(self, id, claim.order);
        CHECK(!ow_swap32(&was_received[id], true));
        keep_or_release(self, &claim);
    }
}

/* This races with senders by design: ow_confirm says afterwards whether it did. */
__attribute__((no_sanitize("thread"), noinline))
static void copy_racing(uint64_t *target, const volatile uint64_t *source, uint64_t size) {
    for (uint64_t i = 0; i < size / WORD; i++) target[i] = source[i];
}

/* Whether a version was pinned. It must stay whole for as long as it is kept. */
static bool pin_newest(worker *self) {
    ow_claim claim;
    ow_wait wait;
    ow_status status;
    do status = ow_pin(&self->region, self->last_order, &claim, &wait);
    while (slept(self, status, &wait));
    if (status != OW_OK) return false;
    CHECK(id_of_whole(words_at(claim.offset), claim.size) == claim.token);
    check_order(self, claim.token, claim.order);
    keep_or_release(self, &claim);
    return true;
}

static void read_newest(worker *self) {
    ow_region *region = &self->region;
    uint64_t copy[region->max_message / WORD];
    for (;;) {
        if (!plan->hoarding && self->kept_count && one_in(self, 4)) release_call(self, 0);
        if (!one_in(self, 3) && pin_newest(self)) continue;
        ow_glimpse seen;
        ow_wait wait;
        ow_status status;
        do status = ow_peek(region, self->last_order, &seen, &wait);
        while (slept(self, status, &wait));
        if (status == OW_CLOSED) return;
        if (one_in(self, 4)) ow_os_yield(); /* give senders the time to overwrite it */
        copy_racing(copy, words_at(seen.offset), seen.size);
        while (slept(self, status = ow_confirm(region, &seen, true, &wait), &wait)) continue;
        if (status == OW_STALE) continue;
        CHECK(id_of_whole(copy, seen.size) == seen.token);
        check_order(self, seen.token, seen.order);
    }
}

/* ---- Lives ---- */

static void join(worker *self) {
    ow_status status;
    while ((status = ow_join(&self->region, memory, plan->capacity)) == OW_NO_ROW) ow_os_yield();
    CHECK(status == OW_OK);
}

static void *live(void *argument) {
    worker *self = argument;
    if (setjmp(self->grave)) {
        ow_leave(&self->region);
        self->deaths++, self->kept_count = 0;
    }
    mortal = self->is_mortal ? self : NULL;
    join(self);
    self->work(self);
    return NULL;
}

static void *tend(void *argument) {
    ow_region *region = argument;
    ow_wait wait;
    while (!ow_load32(&keeper_may_stop)) {
        uint64_t start = ow_os_now();
        if (ow_reap(region, &wait) == OW_OK && ow_lock(region, &wait)) {
            audit(region);
            ow_unlock(region);
        }
        /* An audit of a long queue is slow, and must leave others their share of the lock. */
        ow_os_nap(200 * OW_MICROSECOND + 3 * (ow_os_now() - start));
    }
    return NULL;
}

/* ---- The end of a scenario ---- */

static void check_accounts(const ow_region *keeper, const worker *workers) {
    const ow_header *header = keeper->header;
    const ow_queue *queue = ow_queue_in(keeper);
    uint64_t sent = 0, received = 0, sender_deaths = 0, receiver_deaths = 0;
    for (uint64_t id = 1; id <= SENDERS * messages; id++)
        sent += was_sent[id], received += was_received[id];
    for (unsigned i = 0; i < SENDERS + plan->receivers; i++)
        *(i < SENDERS ? &sender_deaths : &receiver_deaths) += workers[i].deaths;

    /* A death leaves at most one message in doubt. */
    CHECK(sent <= queue->sent && queue->sent <= sent + sender_deaths);
    CHECK(received <= queue->received && queue->received <= received + receiver_deaths);
    CHECK(queue->lost <= (queue->dropped ? sender_deaths : 0) + receiver_deaths);
    CHECK(plan->on_full != OW_BLOCK || plan->latest || queue->dropped == 0);
    CHECK(plan->latest || header->count[OW_QUEUED] == 0);
    CHECK(!plan->hoarding || plan->latest || header->bytes[OW_HELD] > keeper->max_message ||
          header->count[OW_HELD] >= keeper->block_limit / 2);
    CHECK(!plan->latest || queue->history.reads >= plan->receivers);
    CHECK(plan->mortal == (sender_deaths + receiver_deaths > 0));
    if (plan->latest)
        for (unsigned i = 0; i < plan->receivers; i++)
            CHECK(workers[SENDERS + i].last_order == queue->sent);
    printf("%s: %llu sent, %llu dropped, %llu lost, %llu deaths\n", plan->name,
           (unsigned long long)queue->sent, (unsigned long long)queue->dropped,
           (unsigned long long)queue->lost, (unsigned long long)(sender_deaths + receiver_deaths));
}

static void check_all_comes_free(ow_region *keeper, worker *workers) {
    for (unsigned i = 0; i < SENDERS + plan->receivers; i++)
        while (workers[i].kept_count) release_call(&workers[i], 0);
    ow_collect(keeper);
    audit(keeper);
    const ow_header *header = keeper->header;
    CHECK(ow_passing_bytes(header) == header->bytes[OW_QUEUED]);
    CHECK(header->count[OW_HELD] == 0 && header->count[OW_WAITING] == 0);
}

static void run(uint64_t seed) {
    memory = memset(aligned_alloc(OW_LINE, plan->capacity), 0, plan->capacity);
    was_sent = calloc(SENDERS * messages + 1, sizeof *was_sent);
    was_received = calloc(SENDERS * messages + 1, sizeof *was_received);
    keeper_may_stop = false;
    worker *workers = calloc(SENDERS + MAX_RECEIVERS, sizeof *workers);

    ow_region keeper;
    ow_wait wait;
    pthread_t tender;
    ow_format_queue(memory, plan->capacity, seed, plan->latest ? OW_LATEST : OW_STREAM,
                    plan->on_full, plan->maxsize);
    CHECK(ow_join(&keeper, memory, plan->capacity) == OW_OK);
    ow_region closer = keeper; /* raising flags needs no row */
    CHECK(!pthread_create(&tender, NULL, tend, &keeper));
    for (unsigned i = 0; i < SENDERS + plan->receivers; i++) {
        worker *it = &workers[i];
        it->work = i < SENDERS ? send_all : plan->latest ? read_newest : receive_all;
        /* One receiver outlasts the rest, so that reaping its row cannot hide a leak. */
        it->is_mortal = plan->mortal && i != SENDERS + 1;
        it->random = (seed << 8 | i) * 0x9e3779b97f4a7c15ull;
        it->next_id = 1 + i * messages, it->end_id = it->next_id + messages;
        CHECK(!pthread_create(&it->thread, NULL, live, it));
    }

    for (unsigned i = 0; i < SENDERS + plan->receivers; i++) {
        if (i == SENDERS) ow_raise_flags(&closer, OW_NO_SENDERS | OW_NO_MORE_MESSAGES);
        pthread_join(workers[i].thread, NULL);
    }
    ow_store32(&keeper_may_stop, true);
    pthread_join(tender, NULL);
    CHECK(ow_reap(&keeper, &wait) == OW_OK);
    check_accounts(&keeper, workers);
    check_all_comes_free(&keeper, workers);
    free(workers), free(was_received), free(was_sent), free(memory);
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    messages = strtoull(arguments[2], NULL, 10);
    setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
    for (plan = SCENARIOS; plan < SCENARIOS + sizeof SCENARIOS / sizeof *plan; plan++)
        run(strtoull(arguments[1], NULL, 10));
    return 0;
}
