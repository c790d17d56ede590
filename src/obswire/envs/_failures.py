"""The errors of vector environments, and how an environment's exception reaches the caller."""

import contextlib
import multiprocessing
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from obswire import Broken
from obswire._ray import unpickling
from obswire.envs import native
from obswire.envs._messages import Info, dumps

T = TypeVar("T")

UNMERGED = "The info of {} cannot be merged with those before it."
_NOT_IMPORTABLE = (
    "A worker does not import your script, so it cannot hand the script's functions and classes to "
    "another process. Move them into a module, and import that."
)


class WorkerDied(Broken):
    """A worker is gone, with its environments. The cause is Ray's account of it."""

    __module__ = "obswire.envs"


class WaitTimeout(multiprocessing.TimeoutError, TimeoutError):
    """The environments did not answer in time. Gymnasium raises the first of these classes."""


class WorkerTraceback(Exception):
    """The text of a traceback in a worker, as the cause of the exception that it led to."""


def named(envs: range) -> str:
    return f"environment {envs[0]}" if len(envs) == 1 else f"environments {envs[0]} to {envs[-1]}"


class Failure(NamedTuple):
    """An exception on its way to the caller. Pickle cannot be trusted to rebuild every one."""

    envs: range
    trace: str
    summary: str
    whole: bytes
    kind: bytes
    message: str | None  # None if `str` raises
    note: str  # with `{}` for the environments

    @classmethod
    def pickled(cls, envs: range, error: Exception, note: str = "Raised by {}.") -> bytes:
        summary = _attempt(repr, error) or type(error).__name__
        trace = "".join(_attempt(traceback.format_exception, error) or [summary])
        whole, kind = _attempt(dumps, error) or b"", _attempt(dumps, type(error)) or b""
        return dumps(cls(envs, trace, summary, whole, kind, _attempt(str, error), note))

    def error(self) -> Exception:
        with contextlib.suppress(Exception):
            error: Exception = unpickling.loads(self.whole)
            # The message differs if `__init__` has formatted it a second time.
            if _attempt(str, error) == self.message:
                return self._traced(error)
        with contextlib.suppress(Exception):
            kind: type[Exception] = unpickling.loads(self.kind)
            error = kind.__new__(kind)
            error.args = (self.message,)
            str(error)  # a class may need more than that to be printed
            return self._traced(error)
        return self._traced(RuntimeError(self.summary))

    def _traced(self, error: Exception) -> Exception:
        error.__cause__ = WorkerTraceback(f"in {named(self.envs)}\n{self.trace.rstrip()}")
        if isinstance(error, pickle.PicklingError) and "__main__" in self.summary:
            error.add_note(_NOT_IMPORTABLE)
        return blamed(error, self.envs, self.note)


def error_in(failure: bytes) -> Exception:
    return Failure.error(unpickling.loads(failure))


def blamed(error: Exception, envs: range, note: str) -> Exception:
    """`error`, with these environments in `env_index` and in the `{}` of a note."""
    vars(error)["env_index"] = envs[0]
    error.add_note(note.format(named(envs)))
    return error


def loads_from(envs: range, pickled: bytes) -> Any:
    """Unpickle what these environments have given, which may need a module that only they have."""
    try:
        return unpickling.loads(pickled)
    except Exception as error:
        raise blamed(error, envs, "A result of {} cannot be unpickled in the caller.") from None


def infos_from(envs: range, packed: bytes) -> list[Info]:
    """The infos in a reply, which are a pickle unless they hold only numbers."""
    is_pickle = packed.startswith(pickle.PROTO)
    return loads_from(envs, packed) if is_pickle else native.unpack_numbers(packed)


def _attempt(function: Callable[[Any], T], value: Any) -> T | None:
    try:
        return function(value)
    except Exception:
        return None
