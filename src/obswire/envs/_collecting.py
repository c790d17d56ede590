"""A worker's side of a `Collector`: running the policy, and sending its rollouts in pieces."""

import contextlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

import obswire as ow
from obswire._memory.machine import usable_cpus
from obswire.envs import native
from obswire.envs._blocks import Block, Order, Tail, empty_block
from obswire.envs._failures import Failure
from obswire.envs._layout import ObservationLayout
from obswire.envs._links import WorkerEnd
from obswire.envs._messages import NO_ROWS, UNFINISHED, dumps, packed_infos
from obswire.envs._policy import PolicyCopy
from obswire.envs._rollout import RESERVED


@dataclass
class Job:
    """What all the workers of a collector are to do."""

    policies: list[ow.Latest]  # they take turns, so that no version is replaced while it is needed
    length: int
    actions: ObservationLayout
    initial_state: Any
    device: str
    entropy: Any  # of a `SeedSequence`
    workers: int
    restarts: bool

    def latest_for(self, version: int) -> ow.Latest:
        return self.policies[version % len(self.policies)]


class RolloutWorker:
    """Obeys `Order`s. After a failure it passes over them, until one resets its environments."""

    def __init__(
        self, job: Job, layout: ObservationLayout, envs: list[Any], indices: range, end: WorkerEnd
    ) -> None:
        self._job, self._layout, self._indices, self._end = job, layout, indices, end
        reserved = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
        threads = max(usable_cpus() // job.workers, int(reserved), 1)
        seeds = np.random.SeedSequence(job.entropy, spawn_key=[end.id])
        self._policy = PolicyCopy(job.device, seeds, threads)
        outputs = native.PolicyOutputs(job.actions, job.initial_state, len(envs), RESERVED)
        last = empty_block(layout, len(envs))
        # Episodes are counted up from a random number, so that no other worker or run has them.
        self._loop = native.RolloutLoop(
            envs, indices.start, layout, last, self._policy, outputs, secrets.randbits(62)
        )
        # Each worker can fill one piece while its last one waits for the learner.
        self._piece_bytes = end.replies.capacity // (2 * job.workers + 2)
        self._piece_steps = max(self._piece_bytes // sum(column.nbytes for column in last) - 1, 1)
        self._has_begun = self._has_failed = False

    def collect(self, serial: int, order: Order) -> None:
        failure = None
        try:
            if order.seeds is not None or not self._has_failed:
                return self._collect(serial, order)
        except Exception as error:
            index, self._has_failed = self._loop.take_env_at_work(), True
            if index < 0:
                failure = Failure.pickled(self._indices, error, "Raised by the policy for {}.")
            else:
                failure = Failure.pickled(self._indices[index : index + 1], error)
        return self._end.send((self._end.id, serial, NO_ROWS, None, None, failure, 0.0))

    def _collect(self, serial: int, order: Order) -> None:
        job, start = self._job, order.start
        latest = job.latest_for(order.version)
        latest.load_into(self._policy.loader, newer_than=order.version)
        self._policy.rebuild()
        if order.seeds is not None or not self._has_begun:
            self._loop.reset(order.seeds or [None] * len(self._indices))
        self._has_begun, self._has_failed = True, False
        while start < job.length:
            # If this worker dies, the learner needs a step of each episode to mark as truncated.
            is_first = job.restarts and start == 0
            steps = 1 if is_first else min(self._piece_steps, job.length - start)
            # Asking a `Latest` that the learner has destroyed raises, which ends a long rollout.
            start = self._send_piece(serial, start, steps, lambda: latest.version)

    def _send_piece(self, serial: int, start: int, steps: int, poll: Callable[[], Any]) -> int:
        """Returns the step that comes next."""
        end, loop, has_objects = self._end, self._loop, self._layout.has_objects
        first_state = native.snapshot(loop.state) if start == 0 else None
        block: Block | None = empty_block(self._layout, steps + 1, len(self._indices))
        with contextlib.ExitStack() as reservation:
            if end.is_near and not has_objects:
                like = end.id, serial, UNFINISHED, None, (block, None), None, 0.0
                slot, block = reservation.enter_context(end.replies.reserve(like)), None
            began = time.perf_counter()
            outputs, finals, *infos = loop.run(
                block or tuple(slot.value[4][0]), self._piece_bytes, packed_infos, poll
            )
            seconds, stop = time.perf_counter() - began, start + len(outputs)
        tail = Tail(
            start,
            stop,
            _stacked(outputs),
            first_state,
            loop.state if stop == self._job.length else None,
            self._layout.leaves_in(loop.batched(finals, empty_block(self._layout, len(finals)))),
            *([(start + step, self._indices, each) for step, each in part] for part in infos),
        )
        kind = NO_ROWS if stop == self._job.length else UNFINISHED
        parts = dumps(block) if has_objects else block, dumps(tail)
        end.send((end.id, serial, kind, None, parts, None, seconds))
        return stop


def _stacked(outputs: list[dict[str, Any]]) -> Any:
    for each in outputs:
        if differing := each.keys() ^ outputs[0].keys():
            raise ow.ShapeError(
                f"The policy returns {sorted(differing, key=str)} only at some steps. Return the "
                "same columns at each."
            )
    return ow.stack(outputs)
