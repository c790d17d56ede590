"""The most memory that a stream of rollouts adds to an idle Ray, for each transport. Linux only.

    python bench/channel_memory.py

It is the proportional set size of all processes together, so a shared page counts once.
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import clusters
import psutil
import senders
from cases.streams import OBSWIRE, peers, stream
from harness import ours
from messages import every_byte, rollouts


def memory_in_use():
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def peak(entry):
    # A store keeps every page that was ever touched, so each entry needs a new one. With no CPUs
    # to fill, Ray starts no spare workers, which would blur the figure.
    with clusters.one_node(num_cpus=0), ThreadPoolExecutor(1) as receiver:
        time.sleep(3)  # for the helpers that Ray starts in the background
        idle = most = memory_in_use()
        with entry.open() as run:
            receiving = receiver.submit(run, 500)
            while not receiving.done():
                most = max(most, memory_in_use())
                time.sleep(0.01)
            receiving.result()
        clusters.dismiss()
    return most - idle


if __name__ == "__main__":
    senders.START_METHOD = "spawn"  # a whole process for each sender, as an actor is
    next(rollouts())  # made now, so that the receiver's copies of them count for nobody
    entries = [ours(stream(OBSWIRE, rollouts, reader=every_byte)), *peers(rollouts, every_byte)]
    for entry in entries:
        if not entry.missing:
            print(f"{entry.peer:<25}{entry.setting:<25}{peak(entry) / 2**20:4.0f} MiB", flush=True)
