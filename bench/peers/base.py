"""What the benchmarks ask of a peer.

`stream(actors, make, depth, senders)` is a context manager that yields `run(count, read)`. Each
call has every sender send `make()` `count` times, and passes each message to `read`. Nothing is
under way before or after a call, so timing it times all the work. `depth` bounds the messages
under way.

`round_trips(actors, make)`, where a peer has it, yields the same kind of function, which sends a
message to the other process and passes the answer to `read`, `count` times.
"""

import contextlib
import importlib.util
from dataclasses import dataclass

import pytest
from messages import bulk, frame, rollout
from senders import Children


@dataclass(frozen=True)
class Peer:
    """A transport, and the depths worth trying with small and with large messages."""

    name: str
    small: tuple[int | None, ...] = (None,)
    large: tuple[int | None, ...] = (None,)
    needs: str | None = None  # a module that may not be installed

    def depths(self, make):
        return self.large if make in (rollout, bulk) else self.small

    def param(self, *values, id="", thorough=False):
        """A pytest parameter named after this peer, and skipped if it is not installed."""
        marks = [pytest.mark.thorough] if thorough else []
        if self.needs and not importlib.util.find_spec(self.needs):
            marks.append(pytest.mark.skip(reason=f"{self.needs} is not installed"))
        name = self.name.lower().replace(",", "").replace(" ", "_").replace("/", "_")
        return pytest.param(*values, id=f"{name}-{id}".rstrip("-"), marks=marks)

    def at_each_depth(self, make):
        """The parameters `(peer, make, depth)`. The report keeps each peer's best depth."""
        repeats = make in (frame, bulk)
        return [
            self.param(
                (self, make, depth), id=f"{make.__name__}-{depth}", thorough=i > 0 or repeats
            )
            for i, depth in enumerate(self.depths(make))
        ]


class Pipe:
    """A one-way link, made by the receiver as `Pipe(like, depth, senders)` and handed on.

    `sender()` returns `send(value)` and `receiver()` returns `receive(count, read)`. Each is
    called once, in the process that uses the result.
    """

    inherited = False  # whether it can reach child processes only

    def close(self):
        """Free what garbage collection would not."""


@dataclass(frozen=True, kw_only=True)
class Pushing(Peer):
    """A peer whose senders run freely and write into a `Pipe`."""

    pipe: type[Pipe]

    @contextlib.contextmanager
    def stream(self, actors, make, depth, senders=1):
        hosts = self._hosts(actors)
        with contextlib.closing(self.pipe(make(), depth, senders)) as pipe:
            receive = pipe.receiver()
            with hosts.open(senders, make, pipe) as opened:

                def run(count, read):
                    with hosts.running(opened, "send", count):
                        receive(count * senders, read)

                yield run

    @contextlib.contextmanager
    def round_trips(self, actors, make):
        hosts, value = self._hosts(actors), make()
        depth = None if self.small == (None,) else 2  # a peer at its defaults stays at them
        with (
            contextlib.closing(self.pipe(value, depth, 1)) as there,
            contextlib.closing(self.pipe(value, depth, 1)) as back,
            hosts.open(1, make, back, there) as opened,
        ):
            send, receive = there.sender(), back.receiver()

            def run(count, read):
                def read_and_ask_again(answer):
                    read(answer)
                    send(value)

                with hosts.running(opened, "answer", count):
                    send(value)
                    receive(count - 1, read_and_ask_again)
                    receive(1, read)

            yield run

    def _hosts(self, actors):
        return Children if self.pipe.inherited else actors
