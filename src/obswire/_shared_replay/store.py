"""The Ray actor that holds one shard."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from obswire._api.channel import Channel
from obswire._errors import Broken, Closed, Empty
from obswire._replay.buffer import ReplayBuffer
from obswire._shared_replay import checkpoint
from obswire._shared_replay.client import Client
from obswire._shared_replay.coordinator import Coordinator
from obswire._shared_replay.messages import Parts, ReplyKind, opened, pickled, reply
from obswire._shared_replay.shard import ShardBuffer
from obswire._shm.waiting import threads
from obswire._tree.devices import keep_tensors_on_cpu

_TICK = 0.02  # Seconds between looks at the clock and at `closing`.
_PATIENCE = 2.0  # Seconds for the news of a death to reach every channel.
_REPORT_GAP = 0.001  # Seconds between reports that nobody is waiting for.
_LONGEST_REPORT_GAP = 0.1  # The answer to a report has the other shards' highest priority.
# A call waits this long for the thread that stores steps. Python's own interval is 5 ms.
_SWITCH_INTERVAL = 0.0002


class ReplayStore:
    """The actor, which has only to outlast its `Store`. `saved` brings its part of a checkpoint."""

    def __init__(
        self, parts: Parts, index: int, options: dict[str, Any], saved: Channel | None
    ) -> None:
        def serve() -> None:
            with contextlib.suppress(Broken):  # The replay has been destroyed.
                Store(parts, index, options, saved).run()

        sys.setswitchinterval(_SWITCH_INTERVAL)
        keep_tensors_on_cpu()
        self._serving = threads.submit(serve)

    def ended(self) -> None:
        """Ray calls this again after a broken connection, so it fails only if the store does."""
        self._serving.result()


class Store:
    """Three threads under one lock: for the channel, for the service, and for what is periodic."""

    def __init__(
        self, parts: Parts, index: int, options: dict[str, Any], saved: Channel | None
    ) -> None:
        self._parts, self._index = parts, index
        self._steps, self._calls, _ = parts.shards[index]
        self._lock, self._has_news = threading.Lock(), threading.Event()
        self._stopped = threading.Event()
        self._errors: list[BaseException] = []
        state = None if saved is None else checkpoint.receive_state(saved)
        if state is None:
            self._buffer = ShardBuffer(ReplayBuffer(**options))
        else:
            self._buffer = ShardBuffer(state["buffer"], state["added"], state["refused"])
        self._coordinator = None
        if index == 0:
            self._coordinator = Coordinator(parts, self._buffer, options["seed"])
            if state is not None:
                self._coordinator.restore(state["coordinator"])
        else:
            self._report()

    def run(self) -> None:
        periodic = self._keep_reporting if self._coordinator is None else self._keep_time
        for work in (self._take_steps, self._answer, periodic):
            self._start(work)
        self._stopped.wait()
        self._has_news.set()
        if self._errors:
            raise self._errors[0]  # Ray's report of it closes what the threads are reading.
        try:
            self._parts.deaths.receive(timeout=_PATIENCE)
        except Empty:  # No store has died: the last handle is gone, or some part was lost.
            self._parts.destroy()

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except (Broken, Closed):  # The replay was destroyed, or another store has died.
                self._stopped.set()
            except BaseException as error:
                self._errors.append(error)
                self._stopped.set()

        threading.Thread(target=run, name="obswire-store", daemon=True).start()

    def _take_steps(self) -> None:
        buffer, lock, coordinator = self._buffer, self._lock, self._coordinator
        for batch in self._steps:
            with lock:
                buffer.take(batch)
                if coordinator is None or coordinator.held or buffer.is_urgent:
                    self._pass_on_news()
        with lock:
            buffer.has_ended = buffer.has_news = True
            self._pass_on_news()

    def _pass_on_news(self) -> None:
        if self._coordinator is not None:
            self._coordinator.serve_held()
        elif self._buffer.has_news and not self._has_news.is_set():
            self._has_news.set()

    def _answer(self) -> None:
        for call in self._calls.requests(1):
            method, args = opened(call)
            with self._lock:
                if method == "hold" and self._coordinator is not None:
                    self._coordinator.hold(call, *args)
                    continue
                try:
                    reply(call, ReplyKind.DONE, self._method(method)(*args))
                except Exception as error:
                    reply(call, ReplyKind.FAILED, pickled(error))
                self._pass_on_news()
        self._stopped.set()

    def _method(self, name: str) -> Any:
        if self._coordinator is not None and hasattr(self._coordinator, name):
            self._coordinator.catch_up()
            return getattr(self._coordinator, name)
        return getattr(self if hasattr(self, name) else self._buffer, name)

    def _keep_time(self) -> None:
        coordinator, is_open = self._coordinator, True
        assert coordinator is not None
        while not self._stopped.wait(_TICK):
            with self._lock:
                coordinator.tick()
                is_closed = coordinator.is_closed()
                coordinator.serve_held()
            if is_closed and is_open:
                is_open = False
                for shard in self._parts.shards:
                    shard.steps.close()

    def _keep_reporting(self) -> None:
        while not self._stopped.is_set():
            self._has_news.clear()
            self._report()
            if not self._buffer.is_urgent:
                self._stopped.wait(_REPORT_GAP)
            self._has_news.wait(_LONGEST_REPORT_GAP)

    def _report(self) -> None:
        with self._lock:
            report = self._buffer.report(self._buffer.replay.nbytes)
        highest = Client(self._parts).call(0, "report", self._index, report)
        with self._lock:
            self._buffer.raise_highest(highest)

    def ready(self) -> None:
        """The answer shows that this store has started."""

    def save(self, pipe: Channel) -> None:
        """Send this shard's part of a checkpoint. Nothing else happens meanwhile."""
        buffer = self._buffer
        state = {"buffer": buffer.replay, "added": buffer.added, "refused": buffer.refused}
        state["coordinator"] = None if self._coordinator is None else self._coordinator.state()
        checkpoint.send_state(state, pipe)
