"""Rounds of sampling. In each, every healthy runner samples once, with the newest weights.

RLlib makes two Ray calls to each remote runner for each round. Here one call lasts for a whole
training iteration: in it the runner takes orders from a `Latest`, and reports over a `Channel`.
"""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ray.rllib.utils import metrics as names

from obswire import Broken, Channel, Empty, Latest
from obswire.rllib import _shortcuts
from obswire.rllib._fragments import Fragment, fragments_of

_PATIENCE = 0.05  # The seconds of silence after which we ask Ray whether a runner has died.

logger = logging.getLogger("obswire.rllib")


class Order(NamedTuple):
    """What remote runners do next: take new weights if there are any, then sample or pause."""

    weights: dict[str, Any] | None
    is_pause: bool


class Report(NamedTuple):
    """A remote runner's answer to the order that had this version."""

    runner: int
    version: int
    fragments: list[Fragment]
    metrics: dict[str, Any]


class Runners:
    """The runner in the algorithm's own process. It samples if there are no remote ones."""

    def __init__(self, group: Any, metrics: Any) -> None:
        self._group = group
        self._local = group.local_env_runner
        self._metrics = metrics

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        """Rounds are run within this block. At its end, all their metrics have been logged."""
        with contextlib.ExitStack() as stack:
            if self._local is not None:
                stack.enter_context(_shortcuts.for_runner(self._local, self._log))
            yield

    def sample(self) -> list[Fragment]:
        """Run one round."""
        fragments = fragments_of(self._local.sample())
        self._log(self._local.get_metrics())
        return fragments

    def set_weights(self, weights: dict[str, Any]) -> None:
        """Use these weights from the next round on."""
        if self._local is not None:  # Even if it never samples, restored runners copy its state.
            self._local.set_state(weights)

    def pause(self) -> None:
        """Leave the runners free to take other calls, until the next round."""

    def stop(self) -> None:
        """Give back the shared memory."""

    def _log(self, *results: dict[str, Any]) -> None:
        self._metrics.aggregate(results, key=names.ENV_RUNNER_RESULTS)


class RemoteRunners(Runners):
    """The remote runners of an `EnvRunnerGroup`, which still judges their health."""

    def __init__(self, group: Any, metrics: Any, config: Any) -> None:
        super().__init__(group, metrics)
        self._timeout = math.inf if config.sample_timeout_s is None else config.sample_timeout_s
        self._tags = {index: f"obswire-{index}" for index in range(1, config.num_env_runners + 1)}
        self._unsent_weights: dict[str, Any] | None = None
        self._is_paused = True
        with contextlib.ExitStack() as handles:
            self._orders = handles.enter_context(Latest())
            self._reports = handles.enter_context(Channel())
            self._handles = handles.pop_all()

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        with super().at_work():
            try:
                yield
                self.pause()
            finally:  # After an error or an interrupt, do not wait for a runner that may be stuck.
                with contextlib.suppress(Broken):
                    self._order_pause()

    def sample(self) -> list[Fragment]:
        """Run one round. Late steps of an earlier round come with it."""
        version = self._publish(is_pause=False)
        awaited = set(self._group.healthy_env_runner_ids())
        if self._is_paused:
            self._is_paused = False
            self._call(awaited, version)
        reports, deadline, has_lost_one = [], time.monotonic() + self._timeout, False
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
                    break
            else:
                reports.append(report)
                if report.version == version:
                    awaited.discard(report.runner)
        # A fixed order of runners lets a seed repeat a run.
        reports.sort(key=lambda report: report.runner)
        self._log(*(report.metrics for report in reports))
        if has_lost_one:  # One that only lost its connection must be free to answer RLlib's probe.
            self.pause()
        return [fragment for report in reports for fragment in report.fragments]

    def set_weights(self, weights: dict[str, Any]) -> None:
        super().set_weights(weights)
        self._unsent_weights = weights

    def pause(self) -> None:
        if not self._is_paused:
            self._order_pause()
            self._collect(timeout=None if self._timeout == math.inf else self._timeout)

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

    def _call(self, runners: set[int], version: int) -> None:
        """Have those of `runners` that are not in a call serve orders from `version` on."""
        arguments = {"orders": self._orders, "reports": self._reports, "seen": version - 1}
        for index in runners:
            if not self._group.num_in_flight_async_reqs(tag := self._tags[index]):
                self._group.foreach_env_runner_async(
                    _serve, tag, kwargs=arguments, remote_worker_ids=[index]
                )

    def _collect(self, *, timeout: float | None) -> None:
        """Take the results of calls that have ended. RLlib deals with those that have failed."""
        tags = list(self._tags.values())
        results = self._group.fetch_ready_async_reqs(tags=tags, timeout_seconds=timeout)
        self._log(*(held for _, held in results))

    def _go_on_without(self, runners: set[int]) -> None:
        self._group._num_env_runners_dropped_lifetime += len(runners)
        logger.warning(
            "Runners %s sent no steps within sample_timeout_s=%g, so this round goes on without "
            "them. Raise `sample_timeout_s`, or lower `rollout_fragment_length`.",
            sorted(runners),
            self._timeout,
        )


def _serve(runner: Any, *, orders: Latest, reports: Channel, seen: int) -> dict[str, Any]:
    """Carry out orders in a remote runner until one is a pause. Return the metrics held back."""
    held: dict[str, Any] = {}
    # `Broken` means that the algorithm was stopped.
    with _shortcuts.for_runner(runner, held.update), contextlib.suppress(Broken):
        while True:
            seen, order = orders.get(newer_than=seen)
            if order.weights is not None:
                runner.set_state(order.weights)
            if order.is_pause:
                break
            fragments = fragments_of(runner.sample())
            reports.send(Report(runner.worker_index, seen, fragments, runner.get_metrics()))
    return held
