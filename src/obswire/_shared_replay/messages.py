"""What passes between the users of a shared replay and its stores."""

import contextlib
import enum
import pickle
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import ray.cloudpickle

from obswire._api.channel import Channel
from obswire._api.latest import Latest
from obswire._api.requests import Requests
from obswire._api.service import Service
from obswire._ray import unpickling
from obswire._replay.options import Options
from obswire._replay.shards import Masses
from obswire._shared_replay.limiter import Rate

# A message in a shard's channel is `(kind, writer, steps in it, value, priorities)`. The kinds:
STEP, COLUMNS, LIST = range(3)  # Steps, as `append` or `extend` takes them.
UPDATE = 3  # New priorities for the ids in `value`.
MARK = 4  # A number, which shows when all that its writer sent before has taken effect.
NUMBERED = 5  # From an `Outbox`: another message, encoded, and its place instead of priorities.
PROBE = 6  # Nothing. Its number shows whether earlier messages are missing.
# Where there are no priorities, a float is the highest that the writer has given to any shard.
Message = tuple[int, int, int, Any, Any]

MESSAGE_BYTES = 2**21  # A larger `extend` goes in pieces.
NO_MORE_STEPS = "This shared replay was closed, so it takes no more steps."
POLL = 0.25
"""The most seconds that a store holds a call. A caller that still lives then calls again."""


class ReplyKind(enum.IntEnum):
    """A reply is a pair of one of these, as an int, and a value."""

    DONE = 0
    FAILED = 1  # The value is a pickled error.
    LATER = 2  # The value says what the call is waiting for.


class Shard(NamedTuple):
    steps: Channel
    calls: Service
    node: str


@dataclass(frozen=True)
class Parts:
    """All that a handle to a shared replay has.

    Attributes:
        refusals: The writers for which the coordinator has an error.
        closing: Carries nothing. It is closed by the user's `close` or `close_after`.
        deaths: Carries nothing. It breaks, with Ray's error, when a store dies.
    """

    id: str
    options: Options
    rate: Rate
    shards: list[Shard]
    refusals: Latest
    closing: Channel
    deaths: Channel

    def with_first_service(self, calls: Service) -> "Parts":
        return replace(self, shards=[self.shards[0]._replace(calls=calls), *self.shards[1:]])

    def destroy(self) -> None:
        self.deaths.destroy()
        for shard in self.shards:
            shard.calls.destroy()
            shard.steps.destroy()
        self.refusals.destroy()
        self.closing.destroy()


class Totals(NamedTuple):
    """The figures of one shard."""

    added: int = 0
    refused: int = 0
    lost: int = 0
    held: int = 0
    nbytes: int = 0
    masses: Masses = Masses()
    has_ended: bool = False  # Its channel is closed and empty.


class Mark(NamedTuple):
    """What a call waits for: that every shard has reached the mark with this number.

    A closed channel takes no mark, so a shard that is `near` the writer may have ended instead.
    The others get theirs from an `Outbox` even then.
    """

    number: int
    near: tuple[bool, ...]


class ShardReport(NamedTuple):
    """A shard's totals, and what has come from each writer since its last report."""

    totals: Totals
    arrived: dict[int, int]
    refusals: dict[int, bytes]
    marks: list[int]


@dataclass(frozen=True)
class ReplayStats:
    """A `SharedReplay`'s figures over all shards. The first five count steps.

    Example:
        >>> stats = replay.stats()
        >>> print(stats.drawn / stats.added, stats.learners_waited_seconds)
    """

    __module__ = "obswire"

    added: int
    held: int
    drawn: int  # with each step of a sequence, and with draws that were made ahead
    refused: int  # by a store, after their call had returned
    lost: int  # with another node's keeper, and not sent again by their writer so far
    nbytes: int
    writers_waited_seconds: float  # in which the limiter held at least one writer
    learners_waited_seconds: float  # in which it held at least one draw


class Request:
    """A call with handles in it, which Ray must pickle. Other calls go as bytes, which is faster.

    A service stacks either into a column of one object, and so leaves it as it is.
    """

    def __init__(self, method: str, *args: Any) -> None:
        self.contents = method, args


def service_name(name: str) -> str:
    """That of the first store's service, so that `named` never calls some other service."""
    if not isinstance(name, str) or not name:
        raise (ValueError if name == "" else TypeError)(f"name={name!r} must be a nonempty string.")
    return f"SharedReplay {name}"


def request(method: str, *args: Any) -> bytes:
    return pickle.dumps((method, args), 5)


def opened(call: Requests) -> tuple[str, tuple[Any, ...]]:
    """The name of the method that is called, and its arguments."""
    value = call.value[0]
    method, args = value.contents if isinstance(value, Request) else unpickling.loads(value)
    return method, args


def reply(call: Requests, outcome: ReplyKind, value: Any) -> None:
    column = np.empty(1, object)
    column[0] = int(outcome), value
    call.reply(column)


def pickled(error: BaseException) -> bytes:
    with contextlib.suppress(Exception):
        return bytes(ray.cloudpickle.dumps(error))
    return pickle.dumps(RuntimeError(repr(error)))
