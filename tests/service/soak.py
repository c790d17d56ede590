"""Kill a service's callers and servers at random, and check the tag of every reply.

    cd tests && python -m service.soak [--kills 1000] [--seed 0]

No reply may be torn or reach another call, no survivor may hang, and every byte must come back.
It needs `fork`, so it does not run on Windows.
"""

import argparse
import contextlib
import itertools
import random
import signal
import time

import ray
from arenas import CALL_STEPS, Forks, assert_every_byte_is_free, shared_counters
from support import STORE_SIZE, eventually

import obswire as ow
from obswire._ray.offline import offline_environment
from obswire._shm import native
from service.tags import assert_nothing_is_left, check, replies_to, request

CALLERS, SERVERS = 4, 2
HANG = 60.0  # seconds without progress
FATAL_STEPS = [*CALL_STEPS, "send: allocated", "send: committed", "free: committed"]


def call(service, dice, tags):
    words = dice.choice([4, 4, 4, 5000])
    with contextlib.suppress(ow.Unanswered, TimeoutError):
        if dice.random() < 0.2:
            pending = {
                tag: service.submit(request(tag, words)) for tag in itertools.islice(tags, 3)
            }
            pending.pop(dice.choice(list(pending)))
            for tag, handle in pending.items():
                check(handle.result(), tag, words)
        else:
            tag, timeout = next(tags), dice.choice([None, None, 0, 0.0002])
            check(service.call(request(tag, words), timeout=timeout), tag, words)
        return 1
    return 0


def serve(service, dice, tags):
    group = next(service.requests(dice.randint(1, 8), wait=dice.choice([0, 0.0005])))
    if (luck := dice.random()) < 0.9:
        group.reply(replies_to(group.value))
    elif luck < 0.95:
        group.fail(ValueError("by chance"))
    return 1


def live(service, work, life, done, doom):
    dice, tags = random.Random(life), itertools.count(life << 32)
    while True:
        if doom[life]:
            native.die_at(FATAL_STEPS[doom[life] - 1])
        done[life] += work(service, dice, tags)


def soak(kills, seed):
    """Returns how many calls and groups were finished."""
    dice, lives = random.Random(seed), itertools.count()
    done, doom = (shared_counters(CALLERS + SERVERS + kills) for _ in range(2))
    with ow.Service("1MiB") as service:
        with Forks(service) as forks:

            def start(work):
                life = next(lives)
                return work, life, forks.start(live, work, life, done, doom)

            living = [start(call if i < CALLERS else serve) for i in range(CALLERS + SERVERS)]
            for _ in range(kills):
                before = done.copy()
                for _, life, process in living:
                    eventually(
                        lambda i=life, p=process, b=before: done[i] > b[i] or not p.is_alive(), HANG
                    )
                    assert process.is_alive(), "a process failed a check"
                time.sleep(dice.uniform(0, 0.02))
                work, life, process = living.pop(dice.randrange(len(living)))
                doom[life] = step = dice.randrange(len(FATAL_STEPS) + 1)
                assert forks.end(process, patience=0.05 if step else 0) == -signal.SIGKILL
                living.append(start(work))
        assert_nothing_is_left(service)
        assert_every_byte_is_free(service)
    return int(done.sum())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    with offline_environment():
        ray.init("local", num_cpus=0, object_store_memory=STORE_SIZE, include_dashboard=False)
        print(f"{soak(**vars(parser.parse_args())):,} calls and groups were finished")
