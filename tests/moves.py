"""Kill senders and receivers at random while a default channel grows and shrinks under them.

    python tests/moves.py [--kills 200] [--seed 0]

It checks what tests/soak.py does. Its processes are Ray actors, since they must call the keeper to
follow a move, so it is slower; but it also runs on Windows.
"""

import argparse
import itertools
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import ray
from arenas import STEPS, assert_adds_up, drain, identify, in_keeper, message
from support import STORE_SIZE, MiB, eventually

import obswire as ow
from obswire._ray.offline import offline_environment
from obswire._shm import native, waiting

HANG = 90.0  # seconds without progress
ROLES = ("send", "send", "receive")


def move(channel, capacity):
    """Have the keeper move a channel to an arena of this capacity, if what is queued fits."""

    def in_a_thread(hosted):  # Ray crashes on a `ray.put` from the thread of `__ray_call__`
        waiting.threads.submit(
            hosted._arenas._adjust, hosted._arenas.live.number, capacity
        ).result()

    in_keeper(channel, in_a_thread)


def generation(channel):
    return in_keeper(channel, lambda hosted: hosted._arenas.live.number)


@ray.remote(num_cpus=0)
class Life:
    """One process. It appends what it has sent or received to a file of its own."""

    def pid(self):
        return os.getpid()

    def run(self, channel, role, life, folder, doom):
        dice, kept = random.Random(life), []
        with Path(folder, f"{life}.{role}").open("wb", buffering=0) as log:
            for number in itertools.count():
                if doom and Path(folder, f"{life}.doom").exists():
                    native.die_at(doom)
                if role == "send":
                    value = message(life, number, int(2 ** dice.uniform(3, 17)))
                    if dice.random() < 0.9:
                        channel.send(value)
                    else:
                        with channel.reserve(value) as slot:
                            slot[2] = value[2]
                    log.write(np.array([life, number], np.int32))
                    time.sleep(0.0005)
                else:
                    kept.append(channel.receive().value)
                    log.write(np.array(identify(kept[-1]), np.int32))
                    if len(kept) > 3:
                        identify(kept.pop(dice.randrange(len(kept))))


class Soak:
    def __init__(self, channel, folder, seed):
        self.channel, self.folder, self.dice = channel, Path(folder), random.Random(seed)
        self.lives = itertools.count()
        self.living = [self.start(role) for role in ROLES]

    def start(self, role):
        # Wine now and then deadlocks in a process that terminates itself.
        steps = [step for step in STEPS if step.startswith(role) and sys.platform != "win32"]
        life, actor = next(self.lives), Life.remote()
        process = psutil.Process(ray.get(actor.pid.remote()))
        doom = self.dice.choice([None, *steps])
        actor.run.remote(self.channel, role, life, self.folder, doom)
        return self.folder / f"{life}.{role}", actor, process

    def await_progress(self):
        def size(log):
            return log.stat().st_size if log.exists() else 0

        for log, _, _ in self.living:
            before = size(log)
            eventually(lambda log=log, before=before: size(log) > before, HANG)

    def shake(self):
        for _ in range(2):
            move(self.channel, self.dice.choice([1, 2, 3]) * MiB)

    def run(self, kills):
        for _ in range(kills):
            self.await_progress()
            index = self.dice.randrange(len(ROLES))
            log, _, process = self.living[index]
            self.shake()
            log.with_suffix(".doom").touch()
            self.shake()
            end(process)
            self.shake()
            self.living[index] = self.start(ROLES[index])
        self.await_progress()
        for _, _, process in self.living:
            end(process)
        eventually(lambda: not self.channel.stats().processes, HANG)
        return self.check(kills + len(ROLES))

    def read(self, role):
        logs = self.folder.glob(f"*.{role}")
        return [
            list(map(tuple, np.fromfile(log, np.int32).reshape(-1, 2).tolist())) for log in logs
        ]

    def check(self, deaths):
        logs = [*self.read("receive"), drain(self.channel)]
        for log in logs:
            by_sender = sorted(log, key=lambda entry: entry[0])
            assert by_sender == sorted(log), "messages came out of order"
        seen, sent = list(itertools.chain(*logs)), set(itertools.chain(*self.read("send")))
        assert len(set(seen)) == len(seen), "a message came twice"
        # Each death leaves at most one message in doubt.
        assert len(sent ^ set(seen)) <= deaths
        stats = self.channel.stats()
        assert_adds_up(stats)
        assert 0 <= stats.sent - len(sent) <= deaths and stats.lost <= deaths
        assert stats.queued == stats.held == stats.busy_bytes == 0
        move(self.channel, MiB)
        eventually(lambda: self.channel.stats().capacity == MiB, HANG)
        return stats


def end(process):
    try:
        process.kill()
    except psutil.NoSuchProcess:  # it has reached its fatal step
        return


def soak(kills, seed):
    """Put a new channel through that many kills. Returns its figures, and how often it moved."""
    with ow.Channel() as channel, tempfile.TemporaryDirectory() as folder:
        return Soak(channel, folder, seed).run(kills), generation(channel)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    with (
        offline_environment(),
        ray.init("local", num_cpus=1, object_store_memory=STORE_SIZE, include_dashboard=False),
    ):
        stats, moves = soak(options.kills, options.seed)
        print(f"{options.kills:,} kills and {moves:,} moves\n{stats}")


if __name__ == "__main__":
    main()
