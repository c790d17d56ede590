"""Looking behind a channel, for the tests of recovery and fairness."""

import contextlib
import gc
import mmap
import multiprocessing
import os
import re
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import ray

from obswire._client.keeper_calls import OwnerCalls
from obswire._keepers import owner
from obswire._keepers.attachments import Attachments
from obswire._keepers.hosted_channel import OwnProvider
from obswire._shm import native, session
from obswire._shm.local_calls import LocalServicePort
from obswire._shm.states import Outcome
from obswire._shm.waiting import Deadline, run

CAN_FORK = "fork" in multiprocessing.get_all_start_methods()

# The names that `native.die_at` takes. Only a keeper reaches those of a move.
_ALL_STEPS = sorted(
    {
        step
        for source in (Path(__file__).parents[1] / "ext").glob("*/*.c")
        for step in re.findall(r'OW_STEP\("(.*?)"\)', source.read_text())
    }
)
MOVE_STEPS = [step for step in _ALL_STEPS if step.startswith("move")]
CALL_STEPS = [step for step in _ALL_STEPS if step.startswith(("call", "serve"))]
PIN_STEPS = [step for step in _ALL_STEPS if step.startswith("pin")]
STEPS = [step for step in _ALL_STEPS if step not in MOVE_STEPS + CALL_STEPS + PIN_STEPS]


def message(sender, number, nbytes):
    """A value in which every word depends on who sent it, and when."""
    first = (sender << 44) + (number << 22)
    return sender, number, np.arange(first, first + max(nbytes // 8, 1), dtype=np.int64)


def identify(value):
    """The sender and number of a `message`, which must be whole."""
    sender, number, words = value
    assert np.array_equal(words, message(sender, number, words.nbytes)[2]), "a message is torn"
    return sender, number


def drain(channel):
    """The sender and number of each queued `message`."""
    return [identify(channel.receive(timeout=10).value) for _ in range(channel.stats().queued)]


def assert_adds_up(stats):
    assert stats.sent == stats.received + stats.dropped + stats.lost + stats.queued


def joined_to(channel):
    """This process's place in a channel, which it joins if it has not."""
    run(channel._connection.join(Deadline(None)))
    return channel._connection.joined


def memory_of(channel):
    """The Ray object that is the channel's present arena on its own node."""
    return ray.get(run(channel._owner.ask(OwnerCalls.arena_ref).result()).memory)


def keeper_actor(channel):
    return channel._owner.actor


def in_keeper(channel, work):
    """The result of `work(hosted)` in the keeper, where `hosted` serves this channel."""
    hosted = channel._owner.name
    return ray.get(
        keeper_actor(channel).__ray_call__.remote(lambda keeper: work(keeper._hosted[hosted]))
    )


@contextlib.contextmanager
def no_server_after(service, seconds):
    """Shorten how long a closed service waits for a server."""

    def set_time(_, seconds):
        owner.NO_SERVER_AFTER = seconds

    actor = keeper_actor(service)
    ray.get(actor.__ray_call__.remote(set_time, seconds))
    try:
        yield
    finally:
        ray.get(actor.__ray_call__.remote(set_time, owner.NO_SERVER_AFTER))


def keeper_of(channel):
    return psutil.Process(in_keeper(channel, lambda _: os.getpid()))


def assert_every_byte_is_free(channel):
    """Only an arena with nothing at all in it has room for three of the largest blocks."""
    arena = joined_to(channel).arena
    leases = [native.Lease(arena) for _ in range(3)]
    try:
        for lease in leases:
            assert lease.acquire(arena.max_message_size, 0, False, False) is Outcome.DONE, (
                "bytes leaked"
            )
            assert (
                not lease.lendable or lease.keep() is Outcome.DONE
            )  # which opens the reserve zone
    finally:
        for lease in leases:
            lease.free()


def shared_counters(count):
    """Zeros that forked processes share."""
    return np.frombuffer(mmap.mmap(-1, 8 * count), np.int64)


class Forks:
    """Processes that use a channel, and start in milliseconds where a Ray worker takes a second.

    A forked child cannot call Ray, but it inherits the arena's mapping, and joins as itself. All
    else is as in a worker. Those still running at the end of the `with` block are killed.
    """

    def __init__(self, channel):
        self._channel, self._processes = channel, []
        self._memory = memory_of(channel)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        while self._processes:
            self.end(self._processes[-1], patience=0)

    def start(self, work, *args):
        """Run `work(channel, *args)` in a new process."""
        process = multiprocessing.get_context("fork").Process(target=self._live, args=(work, args))
        # A child that freed one of our Ray objects would crash in Ray. Its garbage collector
        # could, and from Python 3.13 so could its dropping of our `atexit` handlers.
        _kept_alive = gc.get_objects()
        # The child is to share all of the arena, so it must not copy the pages of our views.
        with mock.patch.object(session.Session, "joined_arenas", lambda _: []):
            process.start()
        self._processes.append(process)
        return process

    def end(self, process, patience):
        """Kill a process unless it ends in time, and return its exit code."""
        process.join(patience)
        process.kill()
        process.join()
        self._processes.remove(process)
        code = process.exitcode
        process.close()
        return code

    def _live(self, work, args):
        port = LocalServicePort(FixedProvider(native.Arena(self._memory)))

        def own_port(deadline, *, writing):
            yield from ()
            return port

        self._channel._connection.port = own_port
        self._channel._local, self._channel._unreleased = port, port.unreleased  # for a service
        work(self._channel, *args)


class FixedProvider(OwnProvider):
    """The host of one arena that never moves, for a process that cannot call a keeper."""

    arena = None

    def __init__(self, arena):
        self.arena, self.leftovers, self.attachments = arena, [], Attachments()
        self.unreleased, self.unattended = [], set()
