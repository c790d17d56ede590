"""The caller's own work for a step, with more workers than this machine has cores.

Each worker has one CartPole, and runs the real worker's loop in a thread of this process. They are
held back while the caller works, so the figure is what it would spend if each had a core to poll
on. With --asleep they wait as idle workers do, and it includes the system's work of waking them.
"""

import argparse
import contextlib
import statistics
import threading
import time
from unittest import mock

import clusters
import gymnasium as gym
import numpy as np
import ray

from obswire.envs import RayVectorEnv, _group, _process, _surroundings, _worker


class Threads:
    """Stands in for the workers' actors. After each command, a worker waits for `go`."""

    def __init__(self):
        self.go, self.done, self._workers = threading.Event(), threading.Semaphore(0), {}
        self.go.set()

    def call(self, worker, method, *args):
        if method == "make":
            self._workers[worker] = _worker.EnvWorker(worker.envs)
            return ray.put(self._workers[worker].make(*args))
        arguments = Gated(args[0], self), *args[1:]
        return threading.Thread(None, self._workers[worker].serve, None, arguments).start()


class Gated:
    """A worker's end, which takes part in that."""

    def __init__(self, end, threads):
        self._end, self._threads = end, threads

    def __getattr__(self, name):
        return getattr(self._end, name)

    def __iter__(self):
        for command in self._end:
            go = self._threads.go
            yield command
            self._threads.done.release()
            go.wait()


@contextlib.contextmanager
def simulated(count):
    threads = Threads()
    with (
        mock.patch.object(_group, "_Actor"),
        mock.patch.object(_group, "ready", lambda refs, seconds: set()),
        mock.patch.object(_surroundings.Surroundings, "adopt"),
        mock.patch.multiple(
            _process.Worker,
            call=lambda *args: threads.call(*args),
            kill=lambda _: None,
            is_alive=lambda _: False,
        ),
    ):
        envs = RayVectorEnv([lambda: gym.make("CartPole-v1")] * count, num_workers=count)
        try:
            yield envs, threads
        finally:
            threads.go.set()
            envs.close(terminate=True)


def caller_seconds(count, steps, asleep):
    """The median CPU time of the caller's thread in `step_async` and `step_wait`."""
    actions, times = np.zeros(count, int), []
    with simulated(count) as (envs, threads):
        envs.reset(seed=0)
        time.sleep(0.5)
        while threads.done.acquire(blocking=False):
            pass
        for _ in range(steps):
            held = threads.go
            if not asleep:
                threads.go = threading.Event()
            start = time.thread_time()
            envs.step_async(actions)
            starting = time.thread_time() - start
            held.set()
            for _ in range(count):
                threads.done.acquire()
            time.sleep(0.002 * asleep)  # until the last of them waits again
            start = time.thread_time()
            envs.step_wait()
            times.append(starting + time.thread_time() - start)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workers", type=int, nargs="*", default=[2, 16, 128])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--asleep", action="store_true")
    args = parser.parse_args()
    with clusters.one_node():
        for count in args.workers:
            seconds = caller_seconds(count, args.steps, args.asleep)
            print(f"{count:>4} workers: {seconds * 1e6:.1f} µs for a step", flush=True)


if __name__ == "__main__":
    main()
