"""The runs that `obswire demo` compares: the same games, carried to the learner in three ways."""

import copy
import itertools
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from obswire._api.channel import Channel
from obswire._cli.demo.game import Learner, Player
from obswire._cli.demo.store import StoreWatch, wait_until_empty
from obswire._errors import RetentionWarning

_CALLS_PER_PLAYER = 8  # in flight on plain Ray, so that no player waits for the learner
_STEPS_PER_TICK = 250  # of the progress bar, when nothing is sent


@dataclass(frozen=True)
class DemoPlan:
    """What to run. `steps` is over all actors, and `step_bytes` counts a step's two frames."""

    env: str
    steps: int
    actors: int
    store_size: int
    keep: bool
    step_bytes: int


@dataclass(frozen=True)
class Result:
    """One run. `intact` counts steps, and is None if nothing was sent."""

    name: str
    seconds: float
    intact: int | None
    store_peak: int
    overflows: list[str]


class Runs:
    """The players, and a method for each run."""

    def __init__(self, plan: DemoPlan) -> None:
        self._plan = plan
        actor: Any = ray.remote(Player)
        self._players = [actor.remote(plan.env, seed) for seed in range(plan.actors)]

    def without_sending(self) -> Result:
        def play(_: Learner, bar: Any) -> None:
            starts = range(0, self._plan.steps, tick := _STEPS_PER_TICK * self._plan.actors)
            counts = [min(tick, self._plan.steps - start) for start in starts]
            for count, refs in [(count, self._play(count)) for count in counts]:
                ray.get(refs)
                bar.update(count)

        return self._measure("no sending", play, sends=False)

    def on_obswire(self) -> Result:
        def stream(learner: Learner, _: Any) -> None:
            channel.close_after(self._play(self._plan.steps, channel))
            for batch in channel:
                learner.take(batch.value)

        with Channel() as channel, warnings.catch_warnings():
            warnings.simplefilter("ignore", RetentionWarning)  # --keep asks for just that
            for player in self._players:  # attaching, like starting, is done before the clock runs
                ray.get(player.play.remote(1, channel))
                channel.receive().release()
            return self._measure("obswire", stream)

    def on_plain_ray(self) -> Result:
        # Deep copies and a bounded window keep the store from filling. A store that fills falls
        # back, and on Windows that ends with a dead raylet.
        room = max(1, self._plan.store_size // 4 // self._plan.step_bytes)
        window = min(room, _CALLS_PER_PLAYER * self._plan.actors)

        def pull(learner: Learner, _: Any) -> None:
            turns = itertools.islice(itertools.cycle(self._players), self._plan.steps)
            calls = (player.step.remote() for player in turns)
            pending = deque(itertools.islice(calls, window))
            while pending:
                learner.take(copy.deepcopy(ray.get(pending.popleft())))
                pending.extend(itertools.islice(calls, 1))

        wait_until_empty()  # a destroyed channel's memory takes a moment to come back
        return self._measure("plain Ray", pull)

    def _play(self, steps: int, channel: Channel | None = None) -> list[Any]:
        """Share `steps` among the players, as evenly as taking turns would."""
        return [
            player.play.remote(len(range(turn, steps, len(self._players))), channel)
            for turn, player in enumerate(self._players)
        ]

    def _measure(
        self, name: str, work: Callable[[Learner, Any], None], *, sends: bool = True
    ) -> Result:
        from tqdm import tqdm

        def on_step() -> None:
            bar.update()
            store.sample()

        ray.get([player.restart.remote() for player in self._players])
        learner, store = Learner(self._plan.keep, on_step), StoreWatch()
        with tqdm(desc=f"{name:<10}", total=self._plan.steps, unit=" steps", disable=None) as bar:
            start = time.perf_counter()
            work(learner, bar)
            seconds = time.perf_counter() - start
        intact = learner.count_intact() if sends else None
        return Result(name, seconds, intact, store.peak, store.overflows())
