"""What a pool and a collector share: their workers go on while the caller does something else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

from gymnasium.error import ClosedEnvironmentError

from obswire.envs import _calls
from obswire.envs._group import WorkerGroup
from obswire.envs._layout import ObservationLayout
from obswire.envs._lockstep import Lockstep
from obswire.envs._messages import Reply
from obswire.envs._process import Worker
from obswire.envs._stats import EnvStats
from obswire.envs._turns import in_turn


class BetweenSteps(ABC):
    """The calls that reach every environment, each after the work that its worker has been sent."""

    num_envs: int
    _group: WorkerGroup
    _layout: ObservationLayout

    @property
    def closed(self) -> bool:
        return self._group.is_closed

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each environment, or get an attribute. See `apply`."""
        _calls.check_name(name)
        return tuple(self.apply(partial(_calls.call_or_get, name=name, args=args, kwargs=kwargs)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """An attribute of each environment, as from `RayVectorEnv`."""
        return self.call(name)

    @in_turn
    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of each environment. A list or a tuple has a value for each."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"There are {len(values)} values for {self.num_envs} environments.")
        self._between_steps().set_attr(_calls.set_inner, name, dict(enumerate(values)))

    @in_turn
    def apply(self, function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        """`function(env, *row)` for each environment, in its worker, as `map` would call it.

        It runs after the steps that are under way. Their results are still to be received.
        """
        return self._between_steps().apply(function, columns)

    def stats(self) -> EnvStats:
        """Where the time has gone. Printed, it says whether one process would be faster."""
        return self._group.stats()

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the environments. Workers are killed after `timeout`, or at once by `terminate`."""
        self._group.close(0 if terminate else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._group.is_closed:
            raise ClosedEnvironmentError(f"This {type(self).__name__} has been closed.")

    def _between_steps(self) -> Lockstep:
        self._require_open()
        return Lockstep(self._group, self._layout, self._keep_for_later, self._resend)

    def _late(self) -> list[Worker]:
        return [worker for worker in self._group.workers if worker.owed > 0]

    def _command(self, worker: Worker, operation: int, argument: Any, replies: int = 1) -> None:
        self._group.serial += 1
        worker.send((self._group.serial, operation, argument))
        worker.owed += replies

    @abstractmethod
    def _keep_for_later(self, worker: Worker, reply: Reply) -> None:
        """Take a reply that has come during one of the calls above."""

    @abstractmethod
    def _resend(self, worker: Worker) -> None:
        """Ask a replacement for all that is still to come from the worker that it replaces."""
