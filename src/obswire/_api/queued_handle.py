"""What `Channel` and `Service` have in common."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Literal, TypeVar

import ray

from obswire._api.handle import Handle
from obswire._client.keeper_calls import OwnerCalls
from obswire._errors import Broken, Closed, Empty
from obswire._shm.messages import Received
from obswire._shm.port import ServicePort
from obswire._shm.replies import unpickled_error
from obswire._shm.waiting import Deadline, Expired, Steps, run

T = TypeVar("T")


class QueuedHandle(Handle):
    """A handle to something whose messages are each taken once, and counted."""

    def close_after(
        self,
        refs: ray.ObjectRef | Iterable[ray.ObjectRef],
        *,
        on_failure: Literal["break", "ignore"] = "break",
    ) -> None:
        """Close it when these Ray tasks have all ended. It can be called once.

        At the first failure, receivers get what was sent and then `Broken`, caused by that task's
        error. With on_failure="ignore", a failed task counts as ended, and the others go on. A
        program that restarts its actors should call `close` instead.
        """
        if on_failure not in ("break", "ignore"):
            raise ValueError(f'on_failure={on_failure!r} must be "break" or "ignore".')
        is_one = isinstance(refs, ray.ObjectRef | ray.ObjectRefGenerator)
        tasks = [refs] if is_one else list(refs)
        for task in tasks:
            if not isinstance(task, ray.ObjectRef):
                raise TypeError(
                    f"`close_after` takes object refs, not a {type(task).__name__}. Give it the "
                    "results of `.remote()` calls to functions that return rather than yield."
                )
        if not run(self._owner.ask(OwnerCalls.close_after, tasks, on_failure == "ignore").result()):
            raise RuntimeError("`close_after` was already called. Give it all the tasks at once.")

    def _unreceive(self, messages: list[Received]) -> None:
        """Return messages that nobody has seen, oldest first, to the front of the queue."""

        def give_back(port: ServicePort) -> Steps[None]:
            yield from ()
            port.unreceive(messages)

        if messages:
            with contextlib.suppress(Broken):
                run(self._reading(give_back, Deadline(None)))

    def _read(self, deadline: Deadline, work: Callable[[ServicePort], Steps[T]]) -> Steps[T]:
        try:
            return (yield from self._reading(work, deadline))
        except Expired:
            raise Empty(
                f"Nothing arrived within {deadline.timeout:g} s, and {self!r} is still open. "
                "Allow a longer `timeout`, or see whether senders are running in its `stats()`."
            ) from None
        except Closed:
            failure = yield from self._reading(lambda port: port.failure(), Deadline(None))
            if not failure:
                raise
        text, cause = unpickled_error(failure)
        raise Broken(
            f"It was closed because a task given to `close_after` failed. All that "
            f"was sent before has been received. The task's error:\n{text}"
        ) from cause
