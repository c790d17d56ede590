"""`SharedReplay`: the public class."""

import contextlib
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

import ray

from obswire._api.service import Service
from obswire._batch.lent import Lent
from obswire._batch.tables.writing import Tabular
from obswire._errors import Full, ShapeError, Unanswered
from obswire._replay.draws import Draw, NStep, checked_terms
from obswire._replay.options import (
    Options,
    checked_ids,
    checked_int,
    checked_priorities,
    checked_real,
)
from obswire._shared_replay import checkpoint
from obswire._shared_replay.client import GONE, Client, NotYet
from obswire._shared_replay.draws import Draws, DrawTerms, all_steps, draw
from obswire._shared_replay.launch import launch
from obswire._shared_replay.limiter import Rate
from obswire._shared_replay.messages import Parts, ReplayStats, request, service_name
from obswire._shared_replay.writer import Writer
from obswire._shm.waiting import Deadline

_SAVED: Any = object()


class SharedReplay(Tabular):
    """One replay for many writers and learners, on any node, with a rate limiter.

    The handle can be passed to any task or actor, and shared between threads. Each process is one
    writer. The replay lives no longer than the process that created it.

    Example:
        >>> replay = SharedReplay(max_bytes="8GiB", alpha=0.6, min_steps=10_000,
        ...                       samples_per_insert=8)
        >>> replay.append(step)  # in any actor
        >>> for drawn in replay.draws(256, beta=0.4):  # in any learner
        ...     replay.update_priorities(drawn.ids, learn(drawn.value, drawn.weights))

    Args:
        min_steps: Draws wait until this many steps have been added.
        samples_per_insert: Whichever side is ahead waits, so that the steps drawn stay within
            `slack` of this many for each step added after `min_steps`. With None, neither waits.
        slack: In drawn steps. A larger call than this goes when its side is not ahead. The default
            is 64 times `samples_per_insert`, plus the larger of the two sides' latest calls. With
            the default, a thread that both adds and draws never waits for itself.
        shards: How many actors hold the steps, spread over the nodes. An episode stays in one.
        near: A node id or an actor: where the first shard is. The default is this process's node.
        name: Lets any task or driver in this Ray namespace find it with `SharedReplay.named`.
        options: Those of `ReplayBuffer`. Each shard gets an equal part of the limits.

    Raises:
        CapacityError: A node cannot hold its part of `max_bytes`.
        ValueError: The name is taken.
    """

    __module__ = "obswire"
    _is_creator = False

    def __init__(
        self,
        *,
        min_steps: int = 1,
        samples_per_insert: float | None = None,
        slack: float | None = None,
        shards: int = 1,
        near: Any = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        seed = options.pop("seed", None)
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"SharedReplay takes no option {min(unknown)!r}")
        checked, shards = Options.checked(**options), checked_int(shards, "shards", least=1)
        if checked.steps is not None and checked.steps < shards:
            raise ValueError(f"steps={checked.steps} must be at least shards={shards}")
        seed = None if seed is None else checked_int(seed, "seed", least=0)
        rate = _checked_rate(min_steps, samples_per_insert, slack)
        self._begin(launch(checked, seed, rate, shards, near, name), name)

    def _begin(self, parts: Parts, name: str | None) -> None:
        self.__setstate__(parts)
        self._is_creator = True
        self._writer.set_alone(name is None)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        min_steps: int = _SAVED,
        samples_per_insert: float | None = _SAVED,
        slack: float | None = _SAVED,
        shards: int | None = None,
        near: Any = None,
        name: str | None = None,
    ) -> Self:
        """A new replay that goes on from a checkpoint. Like a pickle, load only one you trust.

        The limiter is as it was saved, unless given other arguments. With another `min_steps` or
        `samples_per_insert`, it begins with neither side ahead.

        Raises:
            ValueError: The file is damaged or no checkpoint, or has another number of `shards`.
        """
        with Path(path).open("rb") as file:
            reader = checkpoint.CheckpointReader(file)
            header = reader.header
            if shards not in (None, count := header["shards"]):
                raise ValueError(
                    f"{path} was saved with shards={count}, and an episode stays in its shard: "
                    f"load it with that number, not {shards!r}"
                )
            saved = Rate(*(header[field] for field in Rate._fields))
            if slack is _SAVED:
                slack = None if samples_per_insert is None else saved.slack
            rate = _checked_rate(
                saved.min_steps if min_steps is _SAVED else min_steps,
                saved.samples_per_insert if samples_per_insert is _SAVED else samples_per_insert,
                slack,
            )
            options = Options.checked(**header["options"])
            parts = checkpoint.until_whole(
                lambda: launch(options, None, rate, count, near, name, reader.rewound())
            )
        replay = cls.__new__(cls)
        replay._begin(parts, name)
        if rate[:2] != saved[:2]:
            replay._client.call(0, "rebase")
        return replay

    @classmethod
    def named(cls, name: str) -> Self:
        """A handle to the living one that was given this `name` in this job's Ray namespace.

        Raises:
            ValueError: There is none.
        """
        service = Service.named(service_name(name))
        parts = None
        try:
            while parts is None:
                with contextlib.suppress(Unanswered):
                    _, parts = service.call(request("parts"))
        except GONE as error:
            raise ValueError(f"The SharedReplay named {name!r} has ended.") from error
        replay = cls.__new__(cls)
        replay.__setstate__(parts.with_first_service(service))
        return replay

    def __getstate__(self) -> Parts:
        if self._is_creator:
            self._writer.set_alone(False)
        return self._parts

    def __setstate__(self, parts: Parts) -> None:
        self._parts, self._client = parts, Client(parts)
        self._writer, self._alpha = Writer(self._client), parts.options.alpha

    # ---- Writing ----

    def append(
        self, step: Any, *, priority: float | None = None, timeout: float | None = None
    ) -> None:
        """Queue a copy of one step, as `ReplayBuffer.append` takes it.

        A refusal that only a shard can make, such as of a repeated episode and time, is raised
        by a later call of this process instead of that call's own work; at the latest by `flush`.

        Raises:
            ShapeError, TypeError, ValueError: As `ReplayBuffer.append` does.
            Full: The limiter or a full queue held it for `timeout` seconds. Nothing was added.
            Closed: The replay was closed.
            Broken: The replay is gone, or one of its shards has died.
        """
        if type(step) is not dict and isinstance(step, Lent):
            step = step.value
        given = None if priority is None else checked_priorities(priority, "priority", self._alpha)
        if given is not None and len(given) != 1:
            raise ShapeError(f"there are {len(given):,} priorities for one step: give one")
        self._writer.append(step, given, timeout)

    def extend(self, steps: Any, *, priorities: Any = None, timeout: float | None = None) -> None:
        """Queue copies of many steps, as `ReplayBuffer.extend` takes them. See `append`."""
        if priorities is not None:
            priorities = checked_priorities(priorities, "priorities", self._alpha)
        self._writer.extend(steps.value if isinstance(steps, Lent) else steps, priorities, timeout)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Queue new priorities for the steps of a draw. This works after `close` too."""
        given, ids = checked_priorities(priorities, "priorities", self._alpha), checked_ids(ids)
        if len(ids) != len(given):
            raise ShapeError(
                f"there are {len(given):,} priorities for {len(ids):,} ids: give one for each"
            )
        self._writer.update(ids, given)

    def flush(self, timeout: float | None = None) -> None:
        """Return once this process's steps and priorities have taken effect, or raise a refusal.

        Raises:
            Full: They had not within `timeout` seconds. They are still queued.
        """
        deadline = Deadline(timeout)
        try:
            self._writer.flush(deadline)
        except NotYet as reason:
            raise Full(f"It was not flushed within {timeout:g} s, for want of {reason}.") from None

    # ---- Drawing ----

    def draw(
        self,
        n: int,
        *,
        beta: float = 1.0,
        n_step: NStep | None = None,
        length: int | None = None,
        pad: bool = False,
        timeout: float | None = None,
    ) -> Draw:
        """As `ReplayBuffer.draw`, once this process's own steps and priorities have taken effect.

        It waits for `min_steps`, for the limiter, and for a step or sequence that can be drawn.
        The limiter counts each step of a sequence, and its padding.

        Raises:
            Empty: No draw could be made within `timeout` seconds.
            Closed: The replay was closed, and so the draw would wait for ever.
            Broken: The replay is gone, or a task given to `close_after` failed.
        """
        terms = self._terms(n, beta, n_step, length, pad)
        self._writer.raise_refusal()
        return draw(self._client, self._writer, terms, Deadline(timeout))

    def sample(self, n: int, *, timeout: float | None = None) -> Any:
        """`draw(n).value`."""
        return self.draw(n, timeout=timeout).value

    def draws(
        self,
        n: int,
        *,
        prefetch: int = 2,
        beta: float = 1.0,
        n_step: NStep | None = None,
        length: int | None = None,
        pad: bool = False,
        timeout: float | None = None,
    ) -> Draws:
        """Iterate over draws, `async` or not, until it is closed and the limiter allows no more.

        Args:
            prefetch: How many draws are made while the loop works. They count as drawn, and do not
                reflect the priorities that the loop gives meanwhile.
            timeout: Seconds to wait for each draw, before `Empty`.
        """
        terms = self._terms(n, beta, n_step, length, pad)
        prefetch = checked_int(prefetch, "prefetch", least=0)
        return Draws(self._client, self._writer, terms, prefetch, timeout)

    def _terms(self, *arguments: Any) -> DrawTerms:
        return DrawTerms(*checked_terms(self._parts.options, *arguments))

    # ---- Figures and checkpoints ----

    def __len__(self) -> int:
        return self.stats().held

    def stats(self) -> ReplayStats:
        """Its figures, once this process's own steps have taken effect."""
        stats: ReplayStats = self._writer.call_after_writes(Deadline(None), "stats")
        return stats

    def _as_columns(self) -> tuple[Any, dict[str, Any]]:
        self.stats()
        return all_steps(self._client), {}

    def export_metrics(self, name: str, *, interval: float = 5.0) -> None:
        """Publish `stats()` through `ray.util.metrics` every `interval` seconds, from a shard.

        Each number is a gauge `obswire_replay_<field>`, whose tag `replay` is `name`.
        """
        if not 0 < interval < math.inf:
            raise ValueError(f"interval={interval!r} must be a positive number of seconds.")
        self._client.call(0, "export_metrics", str(name), float(interval))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint to one file on this machine, replacing `path` only once it is whole.

        It has this process's steps, and all that others had flushed. Meanwhile writers go on until
        their queues are full or the limiter holds them, and draws wait. It is on the disk once this
        returns. If `path` is a symbolic link, its target is replaced.

        Raises:
            OSError: The file could not be written. If only its renaming failed, it is kept, and
                the error's `filename` says where.
        """
        self.stats()
        checkpoint.save(self._client, Path(path))

    # ---- Ending ----

    def close(self) -> None:
        """Refuse any more steps, and wake whoever waits. Those that are queued are still stored."""
        self._parts.closing.close()
        for shard in self._parts.shards:
            shard.steps.close()

    def close_after(
        self,
        refs: ray.ObjectRef | Iterable[ray.ObjectRef],
        *,
        on_failure: Literal["break", "ignore"] = "break",
    ) -> None:
        """Close it when these Ray tasks have all ended, as `Channel.close_after` does.

        After a failure, draws end in `Broken` rather than `Closed`. It can still be saved.
        """
        self._parts.closing.close_after(refs, on_failure=on_failure)

    def destroy(self) -> None:
        """End it now, for everyone, with `Broken`, and free its memory."""
        self._parts.destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_creator:
            self.destroy()

    def __repr__(self) -> str:
        count = len(self._parts.shards)
        return f"<SharedReplay {self._parts.id} in {count} shard{'s' * (count > 1)}>"


def _checked_rate(min_steps: Any, samples_per_insert: Any, slack: Any) -> Rate:
    if samples_per_insert is not None:
        if not (samples_per_insert := checked_real(samples_per_insert, "samples_per_insert")):
            raise ValueError("samples_per_insert must be above 0; None sets no limit")
    elif slack is not None:
        raise ValueError("slack limits nothing without samples_per_insert: give that too")
    slack = None if slack is None else checked_real(slack, "slack")
    return Rate(checked_int(min_steps, "min_steps", least=0), samples_per_insert, slack)
