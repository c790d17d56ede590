"""The far end of a benchmark: a process that holds a message and sends it in any way asked."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, wait

import ray


class Sender:
    """Holds a message in its own memory, so every transport has to copy it out."""

    def open(self, make, outbox=None, inbox=None):
        self._value = make()
        self._send = outbox and outbox.sender()
        self._receive = inbox and inbox.receiver()

    def close(self):
        self._value = self._send = self._receive = None

    def message(self, _request=None):
        return self._value

    def generate(self, count):
        for _ in range(count):
            yield self._value

    def put(self, count):
        return [ray.put(self._value) for _ in range(count)]

    def send(self, count):
        send, value = self._send, self._value
        for _ in range(count):
            send(value)

    def answer(self, count):
        send, value = self._send, self._value
        self._receive(count, lambda _request: send(value))


class Actors:
    """Senders in Ray actors, which are slow to start and so are kept from case to case."""

    def __init__(self, **options):
        self._class = ray.remote(num_cpus=0, **options)(Sender)
        self._started = []

    @contextlib.contextmanager
    def open(self, number, *args):
        """Yield `number` senders, opened with `args`."""
        self._started += [self._class.remote() for _ in range(number - len(self._started))]
        actors = self._started[:number]
        ray.get([actor.open.remote(*args) for actor in actors])
        try:
            yield actors
            ray.get([actor.close.remote() for actor in actors], timeout=30)
        except BaseException:
            self.stop()  # they may be stuck in a send
            raise

    @staticmethod
    @contextlib.contextmanager
    def running(actors, method, count):
        """Run a method of every sender during the block, and wait for them after it."""
        calls = [getattr(actor, method).remote(count) for actor in actors]
        yield
        ray.get(calls)

    def stop(self):
        while self._started:
            ray.kill(self._started.pop())


class Children:
    """Senders in child processes, for a transport that can only be inherited. Used as `Actors`."""

    _sender = Sender()  # each child has its own

    @classmethod
    def _call(cls, method, *args):
        getattr(cls._sender, method)(*args)

    @classmethod
    @contextlib.contextmanager
    def open(cls, number, *args):
        spawn = multiprocessing.get_context("spawn")
        with contextlib.ExitStack() as stack:
            children = [
                stack.enter_context(ProcessPoolExecutor(1, spawn, cls._call, ("open", *args)))
                for _ in range(number)
            ]
            wait([child.submit(os.getpid) for child in children])  # the first call starts a child
            yield children

    @classmethod
    @contextlib.contextmanager
    def running(cls, children, method, count):
        calls = [child.submit(cls._call, method, count) for child in children]
        yield
        for call in calls:
            call.result()
