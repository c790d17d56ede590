"""Kill senders and receivers at random, and check that the channel keeps its promises.

    python tests/soak.py [--kills 1000] [--seed 0]

No message may be torn, repeated, reordered or missing without being counted; no kept view may
change; no survivor may hang; and every byte must come back. The seed fixes who is killed and how,
and the sizes, but not what the scheduler does. It needs `fork`, so it does not run on Windows.
"""

import argparse
import itertools
import os
import random
import signal
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.process import BaseProcess

import numpy as np
import ray
from arenas import (
    STEPS,
    Forks,
    assert_adds_up,
    assert_every_byte_is_free,
    drain,
    identify,
    message,
    shared_counters,
)
from support import STORE_SIZE, eventually

import obswire as ow
from obswire._ray.offline import offline_environment
from obswire._shm import native

SENDERS, RECEIVERS = 4, 2
CAPACITY = "2MiB"
HANG = 30.0  # seconds without progress


@dataclass
class Life:
    """One process, from its start to its death."""

    id: int
    is_sender: bool
    process: BaseProcess


class Soak:
    def __init__(self, channel, forks, log, kills, seed):
        self.channel, self.forks, self.log, self.kills, self.seed = channel, forks, log, kills, seed
        self.random = random.Random(seed)
        # By life: the sends or receives that have returned, and 1 + the step at which to die.
        self.done = shared_counters(SENDERS + RECEIVERS + kills)
        self.doom = shared_counters(SENDERS + RECEIVERS + kills)
        self.lives, self.deaths_at_steps = [], 0
        self.living = [self.start(i < SENDERS) for i in range(SENDERS + RECEIVERS)]

    # ---- In the children ----

    def rounds(self, life):
        for number in itertools.count():
            self.done[life] = number
            if self.doom[life]:
                native.die_at(STEPS[self.doom[life] - 1])
            yield number

    def send(self, channel, life, dice):
        largest, kept = channel.max_message_size - 4096, []
        for number in self.rounds(life):
            value = message(life, number, min(int(2 ** dice.uniform(3, 20)), largest))
            if dice.random() < 0.9:
                channel.send(value)
                continue
            with channel.reserve(value) as slot:
                slot[2] = value[2]
                if dice.random() < 0.1:
                    kept[:] = [slot[2]]

    def receive(self, channel, life, dice):
        kept, most = [], dice.choice([0, 3, 30, 300])
        for _ in self.rounds(life):
            with channel.receive() as batch:
                sender, number = identify(batch.value)
                # 16 bytes never cross a page, so a kill cannot cut the write short.
                os.write(self.log, np.array([life, sender, number, 0], np.int32))
                if dice.random() < 0.2:
                    kept.append(batch.value)
            if len(kept) > most:
                identify(kept.pop(dice.randrange(len(kept))))

    # ---- In the driver ----

    def start(self, is_sender):
        life = len(self.lives)
        work, dice = self.send if is_sender else self.receive, random.Random(f"{self.seed} {life}")
        self.lives.append(Life(life, is_sender, self.forks.start(work, life, dice)))
        return self.lives[-1]

    def await_progress(self, life):
        before = self.done[life.id]
        eventually(lambda: self.done[life.id] > before or not life.process.is_alive(), HANG)

    def kill(self, life):
        assert self.forks.end(life.process, patience=0) == -signal.SIGKILL, "a process failed"

    def strike(self, count):
        """Kill several processes together, each at once or at a step; perhaps pause another."""
        *victims, bystander = self.random.sample(self.living, count + 1)
        for life in [*victims, bystander]:
            self.await_progress(life)
        time.sleep(self.random.uniform(0, 0.005))
        if self.random.random() < 0.2:
            os.kill(bystander.process.pid, signal.SIGSTOP)
        for life in victims:
            other = "receive" if life.is_sender else ("send", "free")
            step = self.random.choice([step for step in STEPS if not step.startswith(other)])
            if self.random.random() < 0.5:
                self.doom[life.id] = 1 + STEPS.index(step)
                life.process.join(0.1)  # it may never get there
            self.deaths_at_steps += not life.process.is_alive()
            self.kill(life)
            self.living[self.living.index(life)] = self.start(life.is_sender)
        os.kill(bystander.process.pid, signal.SIGCONT)

    def run(self):
        left = self.kills
        while left:
            self.strike(count := min(self.random.randint(1, 3), left))
            left -= count
        for life in self.living:
            self.await_progress(life)
        for life in self.living:
            self.kill(life)
        eventually(lambda: all(row.pid == os.getpid() for row in self.channel.stats().processes))
        stats = self.check(drain(self.channel))
        print(f"{self.kills:,} kills, {self.deaths_at_steps:,} of them at a named step\n{stats}\n")
        return stats

    def check(self, leftovers):
        logged = np.frombuffer(os.pread(self.log, os.fstat(self.log).st_size, 0), np.int32)
        last, seen = {}, set()
        for receiver, sender, number in [
            *logged.reshape(-1, 4)[:, :3].tolist(),
            *((None, *leftover) for leftover in leftovers),
        ]:
            assert (sender, number) not in seen, "a message came twice"
            assert number > last.get((receiver, sender), -1), "messages came out of order"
            assert number <= self.done[sender], "a message came that was never sent"
            seen.add((sender, number))
            last[receiver, sender] = number

        # Each death leaves at most one message in doubt.
        stats, senders = self.channel.stats(), [life.id for life in self.lives if life.is_sender]
        assert_adds_up(stats)
        assert 0 <= stats.sent - self.done[senders].sum() <= len(senders)
        assert 0 <= stats.received - len(seen) <= len(self.lives) - len(senders)
        assert stats.lost <= len(self.lives) - (0 if stats.dropped else len(senders))
        assert stats.queued == stats.held == stats.busy_bytes == 0
        assert_every_byte_is_free(self.channel)
        return stats


def soak(kills, seed, on_full):
    """Put a new channel through that many kills, and return its figures."""
    with (
        ow.Channel(CAPACITY, on_full=on_full) as channel,
        Forks(channel) as forks,
        tempfile.TemporaryFile("a+b") as log,
    ):
        return Soak(channel, forks, log.fileno(), kills, seed).run()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000, help="shared between the two policies")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    third = options.kills // 3
    with (
        offline_environment(),
        ray.init("local", num_cpus=1, object_store_memory=STORE_SIZE, include_dashboard=False),
    ):
        for on_full, kills in {"block": options.kills - third, "drop_oldest": third}.items():
            print(f"on_full={on_full!r}", flush=True)
            soak(kills, options.seed, on_full)


if __name__ == "__main__":
    main()
