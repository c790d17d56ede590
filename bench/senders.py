"""The far end of a benchmark: a process that holds messages and sends them in any way asked."""

import contextlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import clusters
import ray
from harness import CPUS, run_on

START_METHOD = "spawn" if sys.platform == "win32" else "forkserver"


class Sender:
    """Holds messages in its own memory, so every transport has to copy them out."""

    def open(self, source, outbox=None, inbox=None):
        self._values = source()
        self._send = outbox and outbox.sender()
        self._receive = inbox and inbox.receiver()
        self._confined = bool(outbox and outbox.one_cpu)
        if self._confined:
            run_on(CPUS[-1:])

    def close(self):
        self._values = self._send = self._receive = None
        if self._confined:
            run_on(CPUS)

    def message(self, _request=None):
        return next(self._values)

    def generate(self, count):
        for _ in range(count):
            yield next(self._values)

    def put(self, count):
        return [ray.put(value) for value in islice(self._values, count)]

    def send(self, count):
        send = self._send
        for value in islice(self._values, count):
            send(value)

    def answer(self, count):
        send, values = self._send, self._values
        self._receive(count, lambda request: send(next(values)) or request["obs"])


class Actors:
    """Senders in Ray actors."""

    @staticmethod
    @contextlib.contextmanager
    def open(number, *args):
        """Yield `number` senders, opened with `args`."""
        actors = clusters.hire(Sender, number)
        ray.get([actor.open.remote(*args) for actor in actors])
        try:
            yield actors
            ray.get([actor.close.remote() for actor in actors], timeout=30)
        except BaseException:
            clusters.dismiss()  # they may be stuck in a send
            raise

    @staticmethod
    @contextlib.contextmanager
    def running(actors, method, count):
        """Run a method of every sender during the block, and wait for them after it."""
        calls = [getattr(actor, method).remote(count) for actor in actors]
        yield
        ray.get(calls)


def child_context():
    """How to start child processes: quickly, and free of this one's threads."""
    context = multiprocessing.get_context(START_METHOD)
    context.set_forkserver_preload(["numpy", "ray", "obswire"])
    return context


class Children:
    """Senders in child processes, for a transport that has no use for Ray. Used as `Actors`."""

    _sender = Sender()  # each child has its own

    @classmethod
    def _call(cls, method, *args):
        getattr(cls._sender, method)(*args)

    @classmethod
    @contextlib.contextmanager
    def open(cls, number, *args):
        with contextlib.ExitStack() as stack:
            pool = (1, child_context(), cls._call, ("open", *args))
            children = [stack.enter_context(ProcessPoolExecutor(*pool)) for _ in range(number)]
            for started in [child.submit(os.getpid) for child in children]:
                started.result()
            yield children
            for child in children:
                child.submit(cls._call, "close").result()

    @classmethod
    @contextlib.contextmanager
    def running(cls, children, method, count):
        calls = [child.submit(cls._call, method, count) for child in children]
        yield
        for call in calls:
            call.result()
