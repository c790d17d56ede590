"""Kill writers and learners at random, and check that each flushed step is stored exactly once.

    python tests/shared_replay/soak.py --kills 200 [--link NAME]

It joins a running cluster whose nodes share this machine's files and process ids. With `--link`,
as root and with nftables, it also resets the connections to workers on that network interface.
"""

import argparse
import collections
import os
import random
import signal
import subprocess
import tempfile
import threading
import time
import traceback
from pathlib import Path

import checkpoints
import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import obswire as ow

RATIO, SLACK = 2, 2000
HANG = 60


@ray.remote(num_cpus=0, max_task_retries=-1)
class Worker:
    """Works in a thread, where no reset can make it run twice, and notes its progress in a file."""

    def __init__(self, replay, life, role, folder):
        def work():
            with open(folder / f"{life}.log", "a", buffering=1) as log:
                print(os.getpid(), file=log)
                try:
                    for progress in role(replay, life):
                        print(progress, file=log)
                except Exception:
                    (folder / f"{life}.error").write_text(traceback.format_exc())

        threading.Thread(target=work, daemon=True).start()


def write(replay, life):
    choices, t = random.Random(life), 0
    while True:
        count = choices.choice([1, 1, 1, 7])
        steps = [{"life": life, "t": t + i, "obs": np.full(64, life + t + i)} for i in range(count)]
        replay.append(steps[0]) if count == 1 else replay.extend(ow.stack(steps))
        t += count
        if choices.random() < 0.2:
            replay.flush()
            yield t
            time.sleep(0.03)


def learn(replay, life):
    for count, drawn in enumerate(replay.draws(32)):
        value = drawn.value
        assert (value["obs"] == (value["life"] + value["t"])[:, None]).all()
        replay.update_priorities(drawn.ids, 1 + value["t"] % 3)
        yield count


def reset(link):
    verdict = "tcp dport 10002-19999 reject with tcp reset"
    rules = f"""table inet obswire_replay_soak {{
        chain sent {{ type filter hook output priority 0; oifname "{link}" {verdict}; }}
        chain got {{ type filter hook input priority 0; iifname "{link}" {verdict}; }}
    }}\n"""
    subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)
    try:
        time.sleep(0.3)
    finally:
        subprocess.run(["nft", "delete", "table", "inet", "obswire_replay_soak"], check=True)


def soak(kills, link, folder):
    choices = random.Random(0)
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    options = {"steps": 10**6, "alpha": 1, "samples_per_insert": RATIO, "slack": SLACK}
    roles, living, resets = [], {}, 0

    def start(role):
        place = NodeAffinitySchedulingStrategy(choices.choice(nodes), soft=False)
        life = len(roles)
        living[life] = Worker.options(scheduling_strategy=place).remote(replay, life, role, folder)
        roles.append(role)

    def log(life):
        file = folder / f"{life}.log"
        return [int(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def wait_until(condition):
        deadline = time.monotonic() + HANG
        while not (result := condition()):
            assert not (errors := [file.read_text() for file in folder.glob("*.error")]), errors[0]
            assert time.monotonic() < deadline, f"no progress: {replay.stats()}"
            time.sleep(0.05)
        return result

    def all_go_on():
        before = {life: max(len(log(life)), 1) for life in living}
        wait_until(lambda: all(len(log(life)) > lines for life, lines in before.items()))

    with ow.SharedReplay(**options, shards=2) as replay:
        for role in (write, write, write, learn, learn):
            start(role)
        for kill in range(kills):
            if kill % 5 == 0:
                all_go_on()
                if link:
                    reset(link)
                    resets += 1
            time.sleep(choices.random() * 0.1)
            life = choices.choice(wait_until(lambda: [x for x in living if len(log(x)) > 1]))
            os.kill(log(life)[0], signal.SIGKILL)
            del living[life]
            start(roles[life])
        all_go_on()
        flushed = {life: log(life)[-1] for life, role in enumerate(roles) if role is write}
        replay.save(folder / "replay")
        stats = replay.stats()
        assert not list(folder.glob("*.error"))
    stored = collections.Counter(
        (step["life"], step["t"]) for step in checkpoints.steps_in(folder / "replay")
    )
    assert max(stored.values()) == 1
    assert all((life, t) in stored for life, count in flushed.items() for t in range(count))
    assert stats.refused == 0 and stats.held == stats.added
    assert abs(stats.drawn - RATIO * stats.added) <= 2 * SLACK, stats
    print(f"{kills} kills, {resets} resets: {sum(flushed.values()):,} flushed steps stored once")
    print(stats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--link")
    args = parser.parse_args()
    ray.init(os.environ.get("RAY_ADDRESS", "local"), log_to_driver=False)
    with tempfile.TemporaryDirectory() as scratch:
        soak(args.kills, args.link, Path(scratch))
