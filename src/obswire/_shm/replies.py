"""How a call to a service ended, and how an error travels as a message."""

import contextlib
import pickle
from dataclasses import dataclass
from typing import Any, Protocol

import ray.cloudpickle

from obswire._errors import TooLarge, Unanswered
from obswire._ray import unpickling
from obswire._shm.messages import Encoded, Message, Received
from obswire._shm.states import Ending
from obswire._wire.native import Draft, decode, pack

# What stands in a frame for a reply that has no message.
NO_MESSAGE = Received.copy_of(Encoded.of(pack(None)).data.data)

_NO_REPLY = {
    Ending.DROPPED: "The server let go of this call's group without `reply`, `fail` or `defer`.",
    Ending.ORPHANED: "The server that took this call died before it replied.",
    Ending.LOST: "This call was lost with this node's keeper actor. It may have been served.",
}


@dataclass(frozen=True)
class Reply:
    """How a call ended, with the server's answer or error if it sent one."""

    ending: Ending
    message: Received | None

    def value(self) -> Any:
        """The server's answer, or else the error that says why there is none."""
        if self.message is None or self.ending in _NO_REPLY:
            raise Unanswered(f"{_NO_REPLY[self.ending]} The service goes on; you may call again.")
        value = decode(self.message.buffer, self.message.handles)
        if self.ending is Ending.ANSWERED:
            return value
        if isinstance(value, str):  # from `refusal`
            raise TooLarge(f"The call was served, but its reply does not fit this node. {value}")
        text, cause = unpickled_error(value)
        raise Unanswered(f"The server failed this call: {text}") from cause


class Replies(Protocol):
    """A message for each call of a group. Each must be used before another is asked for."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Message: ...


def refusal(error: TooLarge) -> Draft:
    """What a caller gets in place of a reply that is too large for its node."""
    return pack(str(error))


def pickled_error(error: BaseException) -> bytes:
    """An error's text and its pickle. They go as bytes, since Ray raises an error that it gets."""
    try:
        return pickle.dumps((str(error), ray.cloudpickle.dumps(error)))
    except Exception:
        return pickle.dumps((str(error), b""))


def unpickled_error(failure: bytes) -> tuple[str, BaseException | None]:
    """The text of an error from another process, and the error itself if it can be had here."""
    text, pickled = unpickling.loads(failure)
    with contextlib.suppress(Exception):  # its class may be one that this process lacks
        return text, unpickling.loads(pickled)
    return text, None
