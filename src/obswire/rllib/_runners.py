"""Rounds of sampling. In each, every healthy runner samples once, with the newest weights.

RLlib makes two Ray calls to each remote runner for each round. Here one call lasts for a whole
training iteration: in it the runner takes orders from a `Latest`, and reports over a `Channel`.
"""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ray import cloudpickle
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.execution import rollout_ops

from obswire import Broken, Channel, Empty, Latest
from obswire._ray import unpickling
from obswire.rllib import _shortcuts
from obswire.rllib._fragments import fragments_of
from obswire.rllib._learning import weights_of
from obswire.rllib._metrics import Results
from obswire.rllib._verification import Part, Parts

Log = Callable[[Sequence[Results]], None]
_PATIENCE = 0.05  # The seconds of silence after which we ask Ray whether a runner has died.
_COUNT_LOSSES_EVERY = 1.0  # seconds, while a round waits

logger = logging.getLogger("obswire.rllib")


class Order(NamedTuple):
    """What remote runners do next: take new weights if there are any, then sample or pause."""

    weights: dict[str, Any] | None
    is_pause: bool
    # After a loss, an order is given again: its first version, and the runners not heard from.
    repeats: int = 0
    unheard: tuple[int, ...] = ()


class RunnerReport(NamedTuple):
    """A remote runner's answer to the order that had this version."""

    version: int
    runner: int
    episodes: list[Any]  # Fragments, unless they are for RLlib's own replay.
    metrics: bytes  # Pickled, since a channel would lay out each number as a leaf.
    is_repeat: bool = False  # Sent again, in case it was lost.


def create(group: Any, log: Log, verified: Parts) -> "Runners":
    """The fastest way to run the runners of an `EnvRunnerGroup`. `log` gets their metrics."""
    if Part.RUNNERS not in verified:
        return Runners(group, log, verified)
    kind = RemoteRunners if group.num_remote_env_runners() else LocalRunner
    return kind(group, log, verified)


class Runners:
    """The runners, called as RLlib calls them."""

    def __init__(self, group: Any, log: Log, verified: Parts) -> None:
        self._group = group
        self._local = group.local_env_runner
        self._log = log
        self._verified = verified

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Rounds are run within this block."""
        with contextlib.ExitStack() as stack:
            if self._local is not None:
                stack.enter_context(_shortcuts.for_runner(self._local, self._verified))
            yield

    def sample(self, timeout: float | None) -> list[Any]:
        """Run one round, and return its episodes or fragments."""
        episodes, metrics = rollout_ops.synchronous_parallel_sample(
            worker_set=self._group,
            concat=True,
            sample_timeout_s=timeout,
            _uses_new_env_runners=True,
            _return_metrics=True,
        )
        self._log(metrics)
        return list(episodes)

    def sync_weights(self, learner_group: Any) -> None:
        """Use the learners' weights from the next round on."""
        self._group.sync_weights(
            from_worker_or_learner_group=learner_group,
            policies={DEFAULT_MODULE_ID},
            global_vars=None,
            inference_only=True,
        )

    def pause(self) -> None:
        """Leave the runners free to take other calls, until the next round."""

    def stop(self) -> None:
        """Give back the shared memory."""


class LocalRunner(Runners):
    """The runner in the algorithm's own process, when there are no remote ones."""

    def sync_weights(self, learner_group: Any) -> None:
        """RLlib would also put them in the object store."""
        self._local.set_state(weights_of(learner_group))

    def sample(self, timeout: float | None) -> list[Any]:
        episodes: list[Any] = self._local.sample()
        self._log([self._local.get_metrics()])
        return episodes


class RemoteRunners(Runners):
    """The remote runners of an `EnvRunnerGroup`, which still judges their health."""

    def __init__(self, group: Any, log: Log, verified: Parts) -> None:
        super().__init__(group, log, verified)
        self._timeout: float | None = None
        self._tags: dict[int, str] = {}  # For each runner, the name that RLlib knows our call by.
        self._unsent_weights: dict[str, Any] | None = None
        self._is_paused = True
        self._lost = 0  # The reports whose loss has been acted on.
        self._heard: dict[int, int] = {}  # For each runner, the version of its newest report.
        with contextlib.ExitStack() as handles:
            self._orders = handles.enter_context(Latest())
            self._reports = handles.enter_context(Channel())
            self._handles = handles.pop_all()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with super().running():
            try:
                yield
                self.pause()
            finally:  # After an error or an interrupt, do not wait for a runner that may be stuck.
                with contextlib.suppress(Broken):
                    self._order_pause()

    def sample(self, timeout: float | None) -> list[Any]:
        """Run one round. Late steps of an earlier round come with it."""
        self._timeout = timeout
        weights, version = self._unsent_weights, self._publish(is_pause=False)
        awaited = set(self._group.healthy_env_runner_ids())
        if self._is_paused:
            self._is_paused = False
            self._call(awaited, version)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        reports, has_lost_one, counted_at = [], False, time.monotonic()
        while awaited:
            try:
                report = self._reports.receive(timeout=_PATIENCE).value
            except Empty:
                self._collect(timeout=0)
                failed = awaited.difference(self._group.healthy_env_runner_ids())
                awaited, has_lost_one = awaited - failed, has_lost_one or bool(failed)
                self._call(awaited, version)
                if awaited and time.monotonic() > deadline:
                    self._go_on_without(awaited)
                    # A `Latest` keeps only the newest order, and they may not have read this one.
                    self._unsent_weights = weights
                    break
                if awaited and time.monotonic() > counted_at + _COUNT_LOSSES_EVERY:
                    self._repeat_after_loss(Order(weights, False, version, tuple(awaited)))
                    counted_at = time.monotonic()
            else:
                if report.is_repeat and report.version <= self._heard.get(report.runner, 0):
                    continue
                self._heard[report.runner] = report.version
                reports.append(report)
                if report.version == version:
                    awaited.discard(report.runner)
        # A fixed order of runners lets a seed repeat a run.
        reports.sort(key=lambda report: (report.version, report.runner))
        for _, of_a_round in itertools.groupby(reports, lambda report: report.version):
            self._log([unpickling.loads(report.metrics) for report in of_a_round])
        if has_lost_one:  # One that only lost its connection must be free to answer RLlib's probe.
            self.pause()
        return [episode for report in reports for episode in report.episodes]

    def sync_weights(self, learner_group: Any) -> None:
        self._unsent_weights = weights_of(learner_group)
        if self._local is not None:  # It never samples, but restored runners copy its state.
            self._local.set_state(self._unsent_weights)

    def pause(self) -> None:
        if not self._is_paused:
            self._order_pause()
            self._collect(timeout=self._timeout)

    def stop(self) -> None:
        self._handles.close()

    def _order_pause(self) -> None:
        if not self._is_paused:
            self._is_paused = True
            self._publish(is_pause=True)

    def _publish(self, *, is_pause: bool) -> int:
        version = self._orders.publish(Order(self._unsent_weights, is_pause))
        self._unsent_weights = None
        return version

    def _repeat_after_loss(self, order: Order) -> None:
        """A report that goes with its node's keeper never comes, though its runner is healthy."""
        if (lost := self._reports.stats().lost) > self._lost:
            self._lost = lost
            self._orders.publish(order)

    def _call(self, runners: set[int], version: int) -> None:
        """Have those of `runners` that are not in a call serve orders from `version` on."""
        arguments = {
            "orders": self._orders,
            "reports": self._reports,
            "seen": version - 1,
            "verified": self._verified,
        }
        for index in runners:
            tag = self._tags.setdefault(index, f"obswire-{index}")
            if not self._group.num_in_flight_async_reqs(tag):
                self._group.foreach_env_runner_async(
                    _serve, tag, kwargs=arguments, remote_worker_ids=[index]
                )

    def _collect(self, *, timeout: float | None) -> None:
        """Take the results of calls that have ended. RLlib deals with those that have failed."""
        if self._tags:
            tags = list(self._tags.values())
            self._group.fetch_ready_async_reqs(tags=tags, timeout_seconds=timeout)

    def _go_on_without(self, runners: set[int]) -> None:
        self._group._num_env_runners_dropped_lifetime += len(runners)
        logger.warning(
            "Runners %s sent no steps within sample_timeout_s=%g, so this round goes on without "
            "them. Raise `sample_timeout_s`, or lower `rollout_fragment_length`.",
            sorted(runners),
            self._timeout,
        )


class _OrderReader:
    """Loads the weights of each order into a runner, and keeps the rest of the order."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self.order = Order(None, is_pause=True)

    def load_state_dict(self, order: Order) -> None:
        if order.weights is not None:
            self._runner.set_state(order.weights)
        self.order = order._replace(weights=None)


def _serve(runner: Any, *, orders: Latest, reports: Channel, seen: int, verified: Parts) -> None:
    """Carry out orders in a remote runner until one is a pause."""
    # `Broken` means that the algorithm was stopped.
    with _shortcuts.for_runner(runner, verified), contextlib.suppress(Broken):
        report, reader = None, _OrderReader(runner)
        while True:
            seen, order = orders.load_into(reader, newer_than=seen), reader.order
            if order.is_pause:
                break
            if report is not None and report.version == order.repeats:
                if runner.worker_index in order.unheard:
                    reports.send(report._replace(is_repeat=True))
                continue
            episodes = runner.sample()
            if Part.REPLAY in verified:
                episodes = fragments_of(episodes)
            metrics = cloudpickle.dumps(runner.get_metrics())
            report = RunnerReport(order.repeats or seen, runner.worker_index, episodes, metrics)
            reports.send(report)
