"""Delivering each message to a shard on another node exactly once.

A channel loses what a far node holds when that node's keeper dies. So, as in TCP with selective
acknowledgement, the writer numbers its messages and keeps a copy of each until the store has
confirmed it. The store notices gaps and drops repeats. A thread in the writer asks for
confirmations, and sends what is missing again, by the shard's service, which outlasts `close`.
"""

import contextlib
import itertools
import threading
import time
from collections import deque
from dataclasses import dataclass, field

from obswire._errors import Broken, Closed, Full, ObswireError
from obswire._shared_replay.client import Client
from obswire._shared_replay.messages import MESSAGE_BYTES, NUMBERED, POLL, PROBE, Message
from obswire._shm.messages import bytes_of
from obswire._shm.waiting import Deadline, limit_of
from obswire._wire.native import encode

_MOST_KEPT_BYTES = 2**26  # Beyond this a writer waits, as it does for a full queue.
_COPY_OVERHEAD_BYTES = 512
_LEAST_GAP = 0.002  # Seconds between two requests for a confirmation.


@dataclass(slots=True)
class _Copy:
    """A numbered message, and the totals of all messages up to and including it."""

    message: Message | None = None
    number: int = 0
    total_steps: int = 0
    total_bytes: int = 0


class Outbox:
    """The writer's end, for one shard.

    It keeps no `Client`, since that would keep the replay alive.
    """

    def __init__(self, shard: int, writer: int) -> None:
        self._shard, self._writer = shard, writer
        self._copies = deque([_Copy()])  # The last that was confirmed, and then all that were not.
        self._sending = threading.Lock()  # So that messages leave in the order of their numbers.
        self._confirmed = threading.Condition()
        self._is_wanted = threading.Event()  # Someone is waiting for the thread.
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self._next_probe = Deadline(POLL)

    def send(self, client: Client, message: Message, timeout: float | None) -> None:
        """As `Channel.send`."""
        deadline = Deadline(timeout)
        if self._kept_bytes > _MOST_KEPT_BYTES // 4:
            self._wait_for_room(client, deadline)
        limit = limit_of(deadline.left(POLL))
        if not self._sending.acquire(timeout=-1 if limit is None else limit):
            raise Full
        try:
            self._send(client, message, max(deadline.left(), 0))
        finally:
            self._sending.release()

    def send_after_close(self, client: Client, message: Message) -> None:
        """Leave a message that has no steps for the thread to deliver."""
        self._wait_for_room(client, Deadline(None))
        with self._sending:
            self._is_closed = True
            self._keep(client, message)
        self._is_wanted.set()

    @property
    def _kept_bytes(self) -> int:
        return self._copies[-1].total_bytes - self._copies[0].total_bytes

    def _wait_for_room(self, client: Client, deadline: Deadline) -> None:
        self._is_wanted.set()
        with self._confirmed:
            while self._kept_bytes > _MOST_KEPT_BYTES:
                if deadline.left() <= 0:
                    raise Full
                if self._thread is None:
                    client.call(self._shard, "ready")  # This raises what has ended the thread.
                    self._start_thread(client)
                self._confirmed.wait(min(deadline.left(), POLL))

    def _send(self, client: Client, message: Message, timeout: float) -> None:
        """After an interrupt the message may have been sent, so its copy stays and is delivered."""
        numbered = self._keep(client, message)
        try:
            client.parts.shards[self._shard].steps.send(numbered, timeout=timeout)
        except ObswireError as error:
            self._copies.pop()
            if isinstance(error, Broken):
                client.raise_broken(error)
            raise

    def _keep(self, client: Client, message: Message) -> Message:
        data, count, last = bytes_of(encode(message)), message[2], self._copies[-1]
        number, size = last.number + 1, data.nbytes + _COPY_OVERHEAD_BYTES
        numbered = NUMBERED, self._writer, count, data, (number, last.total_steps)
        self._copies.append(
            _Copy(numbered, number, last.total_steps + count, last.total_bytes + size)
        )
        if self._thread is None:
            self._start_thread(client)
        return numbered

    def _start_thread(self, client: Client) -> None:
        with self._confirmed:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._confirm_all, args=[client], name="obswire-outbox", daemon=True
                )
                self._thread.start()

    # ---- The thread ----

    def _confirm_all(self, client: Client) -> None:
        try:
            while True:
                time.sleep(_LEAST_GAP)
                self._is_wanted.wait(POLL)
                self._is_wanted.clear()
                self._confirm(client)
                if len(self._copies) == 1:
                    with self._sending:
                        if len(self._copies) == 1:
                            self._thread = None
                            return
        except Broken:  # The writer's own next call raises it too.
            self._thread = None
        except BaseException:
            self._thread = None
            raise

    def _confirm(self, client: Client) -> None:
        before = self._copies[0].number
        last, missing = client.call(self._shard, "receipt", self._writer)
        self._forget(min(missing, default=last + 1) - 1)
        if missing or self._is_closed:
            self._send_again(client, last, set(missing))
        elif last > before:
            self._next_probe = Deadline(POLL)
        elif len(self._copies) > 1 and self._next_probe.left() <= 0:
            self._next_probe = Deadline(POLL)
            self._probe(client)

    def _forget(self, confirmed: int) -> None:
        with self._confirmed:
            while self._copies[0].number < confirmed:
                self._copies.popleft()
            self._copies[0].message = None
            self._confirmed.notify_all()

    def _probe(self, client: Client) -> None:
        """If the last messages were lost, only a further one can show the gap."""
        with self._sending, contextlib.suppress(Full):
            try:
                self._send(client, (PROBE, self._writer, 0, None, None), 0)
            except Closed:
                self._is_closed = True

    def _send_again(self, client: Client, last: int, missing: set[int]) -> None:
        """Deliver all that is kept, in order, except for steps that the store is known to have.

        Later priorities go again too, so that they still replace those that were missing.
        """
        with self._sending:
            messages, size = list[Message](), 0
            for copy in itertools.islice(self._copies, 1, None):
                assert copy.message is not None
                _, _, count, data, _ = copy.message
                if count == 0 or copy.number > last or copy.number in missing:
                    if messages and size + data.nbytes > MESSAGE_BYTES:
                        client.call(self._shard, "take_again", messages)
                        messages, size = [], 0
                    messages.append(copy.message)
                    size += data.nbytes
            client.call(self._shard, "take_again", messages)
            self._forget(self._copies[-1].number)


@dataclass(slots=True)
class Arrivals:
    """The store's end, for one writer.

    Attributes:
        last: The highest number that has come.
        missing: The numbers below it that have not.
    """

    last: int = 0
    missing: set[int] = field(default_factory=set)
    steps_sent: int = 0
    steps_arrived: int = 0

    @property
    def steps_lost(self) -> int:
        return self.steps_sent - self.steps_arrived

    def note(self, number: int, steps_before: int, count: int) -> bool:
        """Count a message of `count` steps, and return whether it has come for the first time."""
        if number > self.last:
            self.missing.update(range(self.last + 1, number))
            self.last, self.steps_sent = number, steps_before + count
        elif number in self.missing:
            self.missing.remove(number)
        else:
            return False
        self.steps_arrived += count
        return True
