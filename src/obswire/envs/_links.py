"""How commands and replies travel as messages: in a pool, and to workers on other nodes.

Replies share one `Channel`, so the caller has one thing to wait on, and a node's replies cross the
network together. A worker on the caller's node has a `Channel` for its commands. The workers of
any other node share a `Latest`, so a step is one transfer to that node. Since a reader may miss
versions, each holds all the commands that are not yet known to have been read.

Replies from another node are lost if its keeper dies. So a far worker numbers its replies, and
keeps each until a version says that it has arrived. A caller that has waited publishes again, and
the worker then repeats what should have arrived by now.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import obswire as ow
from obswire import _ray
from obswire._memory.machine import usable_cpus
from obswire._ray import unpickling
from obswire.envs._layout import ObservationLayout
from obswire.envs._messages import Command, Reply, dumps

Send = Callable[[Command], None]

LONGEST_POLL = 0.002  # seconds
_REPEAT_AFTER = 1.0  # seconds in which a reply may still be on its way
_let_others_run = getattr(os, "sched_yield", lambda: time.sleep(0))


def _poll(channel: ow.Channel, seconds: float) -> ow.Batch | None:
    end = time.perf_counter() + min(seconds, LONGEST_POLL)
    while time.perf_counter() < end:
        _let_others_run()
        try:
            return channel.receive(timeout=0)
        except ow.Empty:
            continue
    return None


@dataclass
class WorkerEnd:
    """What a worker is given. Its commands end when the caller closes or dies."""

    id: int
    commands: ow.Channel | ow.Latest
    replies: ow.Channel
    has_own_core: bool = False
    _count: int = 0  # of the replies that have been numbered
    # The replies that are not known to have arrived, by number, with the time of their last send.
    _unconfirmed: dict[int, tuple[float, Reply]] = field(default_factory=dict)

    @property
    def is_near(self) -> bool:
        return isinstance(self.commands, ow.Channel)

    def columns(self, layout: ObservationLayout, rows: slice) -> tuple[Any, ...]:
        """Where this worker is to write its results."""
        return layout.zeros(rows.stop - rows.start)

    def send(self, reply: Reply) -> None:
        if self.is_near:
            self.replies.send(reply)
        else:
            self._send_numbered(self._count, reply)
            self._count += 1

    def _send_numbered(self, number: int, reply: Reply) -> None:
        """Its columns are kept as views. They change only once the caller has no use for them."""
        self.replies.send((*reply, number))
        self._unconfirmed[number] = time.monotonic(), reply

    def _repeat_overdue(self, arrived: int) -> None:
        kept = self._unconfirmed = {
            n: each for n, each in self._unconfirmed.items() if n >= arrived
        }
        is_overdue = kept and time.monotonic() > kept[arrived][0] + _REPEAT_AFTER
        if is_overdue and not self.replies.stats().queued:  # or they may only be slow, or unread
            for number, (_, reply) in list(kept.items()):
                self._send_numbered(number, reply)

    def __iter__(self) -> Iterator[Command]:
        """Commands in private memory, since an environment may change or keep its action."""
        if isinstance(self.commands, ow.Channel):
            return self._sent(self.commands)
        return self._posted(self.commands)

    def _sent(self, channel: ow.Channel) -> Iterator[Command]:
        """A worker that finishes first polls for as long as its step took, rather than sleep.

        Waking is slow, and the system may wake it on the core of another worker.
        """
        batches, took = iter(channel), 0.0
        while True:
            batch = _poll(channel, took) if self.has_own_core else None
            if batch is None and (batch := next(batches, None)) is None:
                return
            command, start = batch.copy(), time.perf_counter()
            batch.release()
            yield command
            took = time.perf_counter() - start

    def _posted(self, board: ow.Latest) -> Iterator[Command]:
        version = newest = 0
        while True:
            version, posts = board.get(newer_than=version)
            unread, arrived = posts.get(self.id, ((), self._count))
            self._repeat_overdue(arrived)
            for serial, command in unread:
                if serial > newest:
                    newest = serial
                    yield unpickling.loads(command)


class WorkerLinks:
    """The caller's end. A worker's commands must have rising serial numbers."""

    def __init__(self, workers: int) -> None:
        self._has_core_for_each = workers <= usable_cpus()
        self._node, self.replies = _ray.node_id(), ow.Channel()
        self._channels: dict[int, ow.Channel] = {}  # by worker
        self._boards: dict[str, ow.Latest] = {}  # by node
        self._nodes: dict[int, str] = {}  # of each far worker
        self._unread: dict[int, list[tuple[int, bytes]]] = {}  # by far worker
        self._arrived: dict[int, int] = {}  # the count of each far worker's replies
        self._changed: set[str] = set()

    def is_near(self, node: str) -> bool:
        return node == self._node

    def connect(self, worker: int, node: str) -> tuple[Send, WorkerEnd]:
        if self.is_near(node):
            channel = self._channels[worker] = ow.Channel()
            return channel.send, WorkerEnd(worker, channel, self.replies, self._has_core_for_each)

        def post(command: Command) -> None:
            self._unread[worker].append((command[0], dumps(command)))
            self._changed.add(node)

        if node not in self._boards:
            self._boards[node] = ow.Latest()
        self._nodes[worker], self._unread[worker], self._arrived[worker] = node, [], 0
        return post, WorkerEnd(worker, self._boards[node], self.replies)

    def disconnect(self, worker: int) -> None:
        self._nodes.pop(worker, None)
        if (channel := self._channels.pop(worker, None)) is not None:
            channel.destroy()

    def flush(self) -> None:
        """Set the commands for other nodes on their way."""
        while self._changed:
            node = self._changed.pop()
            workers = (worker for worker, where in self._nodes.items() if where == node)
            posts = {worker: (self._unread[worker], self._arrived[worker]) for worker in workers}
            self._boards[node].publish(posts)

    def remind(self, workers: Iterable[int]) -> None:
        """Have these workers repeat any replies that have been lost."""
        self._changed.update(self._nodes[worker] for worker in workers if worker in self._nodes)
        self.flush()

    def receive(self, timeout: float) -> Reply | None:
        """The next reply, whose arrays are views that should not be kept. None if there is none."""
        while True:
            try:
                reply = self.replies.receive(timeout=timeout).value
            except ow.Empty:
                return None
            if (worker := reply[0]) not in self._arrived:
                return reply  # type: ignore[no-any-return]
            if reply[-1] == self._arrived[worker]:  # any other is a repeat, or follows a lost one
                self._arrived[worker] += 1
                self._unread[worker] = [each for each in self._unread[worker] if each[0] > reply[1]]
                return reply[:-1]  # type: ignore[no-any-return]
            timeout = 0

    def destroy(self) -> None:
        destroy([*self._channels.values(), *self._boards.values(), self.replies])


def destroy(handles: Iterable[ow.Channel | ow.Latest]) -> None:
    """Destroy those that are not gone yet."""
    for handle in handles:
        with contextlib.suppress(ow.Broken):
            handle.destroy()
