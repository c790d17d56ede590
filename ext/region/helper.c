/* Starting a thread takes as long as copying megabytes, so the helper stays for a while: awake for
 * a moment, in case more work follows at once, and then asleep. Nobody waits for it to arrive.
 *
 *   ABSENT -> OFFERED -> WORKING -> AWAKE -> ASLEEP -> ABSENT
 *
 * Work is offered in any idle state. An offer that is not taken in time goes back to AWAKE.
 */
#include "helper.h"

#include "atomics.h"

#define AWAKE_FOR (50 * OW_MICROSECOND) /* about what falling asleep and waking cost */
#define ASLEEP_FOR OW_SECOND

enum { ABSENT, ASLEEP, AWAKE, OFFERED, WORKING };

static struct {
    uint32_t state;    /* atomic */
    uint32_t is_taken; /* atomic: the helper serves one thread at a time */
    ow_work work;
    void *argument;
} helper;

static ow_os_gate gate = {&helper.state};
static bool is_allowed;

/* Whether the state is still this one after AWAKE_FOR. Other threads may have the CPU meanwhile. */
static bool stays(uint32_t state) {
    for (uint64_t start = ow_os_now(); ow_load32(&helper.state) == state; ow_os_yield())
        if (ow_os_now() - start > AWAKE_FOR) return true;
    return false;
}

static void help(void) {
    for (;;) {
        if (ow_cas32(&helper.state, OFFERED, WORKING)) { /* [offer] */
            helper.work(helper.argument, true);
            ow_store32(&helper.state, AWAKE); /* [done] */
        }
        if (stays(AWAKE) && ow_cas32(&helper.state, AWAKE, ASLEEP)) {
            ow_os_gate_wait(&gate, ASLEEP, ASLEEP_FOR);
            if (ow_cas32(&helper.state, ASLEEP, ABSENT)) return;
        }
    }
}

static void forget_in_child(void) { helper.state = ABSENT, helper.is_taken = false; }

void ow_helper_init(bool may_use_two_cpus) {
    gate.name = (uint64_t)ow_os_pid() << 32 ^ ow_os_now();
    is_allowed = may_use_two_cpus && ow_os_gate_open(&gate);
    ow_os_on_fork(forget_in_child);
}

void ow_run_with_helper(ow_work work, void *argument) {
    /* The affinity is read each time, since a program may narrow it after the import. */
    if (!is_allowed || ow_os_cpu_count() < 2 || !ow_cas32(&helper.is_taken, false, true)) {
        work(argument, false);
        return;
    }
    helper.work = work, helper.argument = argument;
    uint32_t before = ow_swap32(&helper.state, OFFERED); /* [offer] */
    if (before == ASLEEP) ow_os_gate_wake_one(&gate);
    bool exists = before != ABSENT || ow_os_start_thread(help);
    work(argument, false);
    /* If the helper has lost its CPU halfway, a nap lets it have this one. */
    if (!ow_cas32(&helper.state, OFFERED, exists ? AWAKE : ABSENT)) /* [done] */
        while (stays(WORKING)) ow_os_nap(AWAKE_FOR);
    ow_store32(&helper.is_taken, false);
}
