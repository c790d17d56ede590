"""The errors of vector environments, and how an environment's exception reaches the caller."""

import contextlib
import multiprocessing
import traceback
from typing import NamedTuple

from obswire import Broken
from obswire._ray import unpickling
from obswire.envs._messages import dumps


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
    message: str

    @classmethod
    def pickled(cls, envs: range, error: Exception) -> bytes:
        trace, summary = "".join(traceback.format_exception(error)), repr(error)
        whole, kind = _try_dumps(error), _try_dumps(type(error))
        return dumps(cls(envs, trace, summary, whole, kind, str(error)))

    def error(self) -> Exception:
        error = self._rebuilt()
        error.__cause__ = WorkerTraceback(f"in {named(self.envs)}\n{self.trace.rstrip()}")
        vars(error)["env_index"] = self.envs[0]
        error.add_note(f"Raised by {named(self.envs)}.")
        return error

    def _rebuilt(self) -> Exception:
        with contextlib.suppress(Exception):
            error: Exception = unpickling.loads(self.whole)
            if str(error) == self.message:  # not so if `__init__` has formatted it a second time
                return error
        with contextlib.suppress(Exception):
            kind: type[Exception] = unpickling.loads(self.kind)
            error = kind.__new__(kind)
            error.args = (self.message,)
            str(error)  # a class may need more than that to be printed
            return error
        return RuntimeError(self.summary)


def error_in(failure: bytes) -> Exception:
    return Failure.error(unpickling.loads(failure))


def _try_dumps(value: object) -> bytes:
    try:
        return dumps(value)
    except Exception:
        return b""
