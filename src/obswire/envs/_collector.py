"""Whole rollouts, from a policy that runs beside the environments."""

import contextvars
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode

import obswire as ow
from obswire._prefetching import OnDemand
from obswire._tree.arrays import as_array
from obswire._tree.dtypes import list_as_array
from obswire._tree.tree import children, map_children
from obswire.envs._assembly import Assembly
from obswire.envs._between_steps import BetweenSteps
from obswire.envs._blocks import Order
from obswire.envs._collecting import Job
from obswire.envs._failures import error_in
from obswire.envs._group import WorkerGroup
from obswire.envs._layout import ObservationLayout
from obswire.envs._messages import COLLECT, Reply, dumps
from obswire.envs._placement import checked_count
from obswire.envs._policy_state import state_of
from obswire.envs._process import Worker
from obswire.envs._recipe import EnvFn, listed
from obswire.envs._rollout import Rollout
from obswire.envs._spaces import Spaces
from obswire.envs._turns import in_turn
from obswire.envs._vector_env import RayVectorEnv, seeds_for

# A policy that is a method of the whole agent often holds these, and has no use for them.
_LEFT_BEHIND = {BetweenSteps, RayVectorEnv, ow.ReplayBuffer}


class Collector(BetweenSteps, OnDemand):
    """Runs a policy in the workers that step the environments, and yields endless `Rollout`s.

    Example:
        >>> with Collector([make_env] * 64, agent, length=128, seed=0) as collector:
        ...     for rollout in collector:  # collected by `agent` as it is at that moment
        ...         learn(agent, rollout.to_torch())

    Args:
        policy: Called with a worker's batch of observations. It returns the actions, or a dict of
            "action" and further columns. A torch module gets tensors, and anything else gets numpy.
            It is pickled whenever a rollout is asked for.
        length: The steps of each environment in a rollout.
        lag: How many rollouts the workers collect ahead, and so how many versions old one may be.
        seed: For the environments, as in `reset`, and for each worker's random numbers.
        initial_state: One environment's recurrent state at the start of an episode. The policy is
            then called with `(obs, state)`, and returns "state" too.
        device: Where the workers keep the policy's tensors.
        num_workers, actor_options, restart: As for `RayVectorEnv`.
    """

    __module__ = "obswire.envs"

    def __init__(
        self,
        env_fns: Iterable[EnvFn],
        policy: Callable[..., Any],
        length: int,
        *,
        lag: int = 0,
        seed: Any = None,
        initial_state: Any = None,
        device: Any = "cpu",
        num_workers: int | None = None,
        actor_options: dict[str, Any] | None = None,
        restart: bool = False,
    ) -> None:
        env_fns = listed(env_fns)
        self.policy, self.num_envs = policy, len(env_fns)
        self._length, self._lag = checked_count("length", length), checked_count("lag", lag, 0)
        # The seeds of the reset that the next order begins with; None while episodes go on.
        self._seeds: list[Any] | None = self._checked_seeds(seed)
        given = [operator.index(each) for each in self._seeds if each is not None]
        entropy = np.random.SeedSequence(given or None).entropy
        self._initial_state = None if initial_state is None else _as_arrays(initial_state)
        state_of(policy, _LEFT_BEHIND)  # to fail before anything has been started
        self._pending: deque[Assembly] = deque()  # those that have been ordered, oldest first
        self._requests = 0
        self._untold: set[range] = set()  # the workers whose restart the next rollout must tell of
        self._group = group = WorkerGroup(
            self, env_fns, num_workers=num_workers, actor_options=actor_options, restart=restart
        )
        with group.closing_on_error():
            if group.has_agents:
                raise TypeError("A Collector takes no PettingZoo environment. Use RayVectorEnv.")
            spaces, self.num_workers = Spaces(group), len(group.workers)
            spaces.check_observations()
            spaces.check_actions()
            self.single_observation_space = spaces.observation
            self.single_action_space = spaces.action
            self._layout = ObservationLayout(spaces.observation, has_agents=False)
            group.latests += (ow.Latest() for _ in range(self._lag + 1))
            self._job = Job(
                group.latests,
                self._length,
                ObservationLayout(spaces.action, has_agents=False),
                self._initial_state,
                str(device),
                entropy,
                self.num_workers,
                restart,
            )
            group.serve(self._layout, AutoresetMode.SAME_STEP, in_lockstep=False, job=self._job)
            self._between_steps().wait_until_served()

    def __iter__(self) -> Self:
        return self

    @in_turn
    def __next__(self) -> Rollout:
        """After an interrupt, this goes on waiting for the rollout that it had asked for.

        After an error of the policy or of an environment, it begins new episodes.
        """
        self._require_open()
        group, pending = self._group, self._pending
        if len(pending) <= self._lag:
            contextvars.Context().run(self._request)  # in which no `prefetch` can interrupt it
        oldest = pending[0]
        for until in group.waits(math.inf, self._late, self._resend):
            while not oldest.is_over() and (received := group.receive(until)):
                self._keep_for_later(*received)
                group.turns.allow_interrupt()
            if oldest.is_over():
                break
        while self._untold:
            oldest.note_restart(0, self._untold.pop())
        try:
            if oldest.error is not None:
                raise oldest.error
            rollout = oldest.rollout(self._initial_state)
        except Exception as error:
            self._seeds = oldest.seeds or [None] * self.num_envs
            pending.clear()
            if isinstance(error, StopIteration):  # which would end the caller's loop in silence
                raise RuntimeError("The policy or an environment raised StopIteration.") from error
            raise
        group.turns.undo = lambda: pending.appendleft(oldest)
        pending.popleft()
        return rollout

    @in_turn
    def reset(self, seed: Any = None) -> None:
        """Have the next rollout begin a new episode in every environment, as for an evaluation.

        Rollouts that are under way because of `lag` are dropped.
        """
        self._require_open()
        self._seeds = self._checked_seeds(seed)
        self._pending.clear()

    def _checked_seeds(self, seed: Any) -> list[Any]:
        if len(seeds := seeds_for(seed, self.num_envs)) != self.num_envs:
            raise ValueError(f"There are {len(seeds)} seeds for {self.num_envs} environments.")
        return seeds

    def _request(self) -> None:
        """Publish the policy, and order the rollouts that it is to collect."""
        group, version = self._group, self._requests
        shares = [worker.envs for worker in group.workers]
        missing = range(self._lag + 1 - len(self._pending))
        assemblies = [Assembly(self._layout, shares, self._length, version) for _ in missing]
        state = state_of(self.policy, _LEFT_BEHIND)
        self._job.latest_for(version).publish(state, version=version + 1)
        self._requests += 1
        for assembly in assemblies:
            assembly.seeds, self._seeds = self._seeds, None
            self._pending.append(assembly)
            for worker in group.workers:
                self._order(worker, assembly, assembly.seeds)
            group.steps += self._length * self.num_envs
        group.links.flush()

    def _order(self, worker: Worker, assembly: Assembly, seeds: list[Any] | None) -> None:
        own = seeds and seeds[worker.envs.start : worker.envs.stop]
        order = Order(assembly.version, assembly.filled[worker.envs], own)
        self._command(worker, COLLECT, dumps(order))
        assembly.serials.add(self._group.serial)

    def _keep_for_later(self, worker: Worker, reply: Reply) -> None:
        _, serial, _, _, parts, failure, _ = reply
        for assembly in self._pending:
            if serial in assembly.serials and assembly.error is None:
                try:
                    if failure is not None:
                        assembly.error = error_in(failure)
                    elif parts is not None:
                        worker.has_results = True
                        assembly.add(worker.envs, *parts)
                except Exception as error:  # such as a column of objects that cannot be unpickled
                    assembly.error = error

    def _resend(self, worker: Worker) -> None:
        envs = worker.envs
        begun = [each for each in self._pending if each.filled[envs]]
        unfinished = [each for each in self._pending if each.filled[envs] < self._length]
        if begun:
            begun[-1].truncate(envs)
        else:  # the learner has its last steps already
            self._untold.add(envs)
        for assembly in unfinished:
            # A replacement resets its environments even if it is not told to.
            self._order(worker, assembly, None if assembly.filled[envs] else assembly.seeds)


def _as_arrays(state: Any) -> Any:
    """A private copy of a state, with numpy arrays as its leaves. A list of numbers is one."""
    if type(state) is list and all(isinstance(each, int | float | np.number) for each in state):
        return list_as_array(state, "initial_state")
    if children(state) is None:
        return np.array(as_array(state))
    return map_children(lambda _, child: _as_arrays(child), state)
