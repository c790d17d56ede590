"""The accelerated algorithms. Checkpoints name the classes of this module."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from ray.rllib.algorithms import dqn, sac
from ray.rllib.algorithms.dqn.dqn import calculate_rr_weights
from ray.rllib.utils import force_list
from ray.rllib.utils import metrics as names

from obswire.rllib import _coverage, _shortcuts
from obswire.rllib._learning import learn, weights_of
from obswire.rllib._replay import Replay
from obswire.rllib._runners import RemoteRunners, Runners
from obswire.rllib._shadow import shadowing

Config = TypeVar("Config")

_REPLAY = "replay_buffer"  # The buffer's folder in a checkpoint.
_ENV_STEPS = (names.ENV_RUNNER_RESULTS, names.NUM_ENV_STEPS_SAMPLED_LIFETIME)


def accelerate(config: Config) -> Config:
    """A copy of a DQN or SAC config whose algorithm is the same, but faster and smaller.

    Its replay is a `ReplayBuffer`. Remote runners send their steps over a `Channel`, and get their
    weights from a `Latest`. The copy can be changed further, built, or given to Tune.

    Example:
        >>> config = accelerate(SACConfig().environment("Pendulum-v1"))
        >>> algo = config.build_algo()
        >>> result = algo.train()
        >>> algo.stop()

    Raises:
        TypeError: `config` is not an `AlgorithmConfig`.
        ValueError: It has an algorithm or a setting that is not covered. What shows only once the
            algorithm is built, such as a recurrent model, is refused by `build_algo`.
        RuntimeError: The installed RLlib does not work as the one that this was written for.
    """
    stock_class = _coverage.algorithm_class(config)
    changed: Any = config.copy(copy_frozen=False)  # type: ignore[attr-defined]
    _coverage.check_config(changed)
    changed.algo_class = _accelerated(stock_class)
    if _adopt not in (callbacks := force_list(changed.callbacks_on_algorithm_init)):
        changed.callbacks_on_algorithm_init = [_adopt, *callbacks]
    return changed  # type: ignore[no-any-return]


class Accelerated(dqn.DQN):  # type: ignore[misc]
    """RLlib's training step, with the same stages in the same order. SAC shares it with DQN."""

    local_replay_buffer: Replay | None
    _runners: Runners | None = None
    _is_at_work = False

    def setup(self, config: Any) -> None:
        _coverage.check_config(self.config)
        super().setup(config)

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> None:
        """Leave the buffer to `_start`, which knows the spaces."""

    def _set_up_metrics(self) -> None:
        """This is the last thing that RLlib's `setup` does before it calls the user's callbacks."""
        super()._set_up_metrics()
        self._start()

    def _start(self) -> None:
        """Add our parts to an algorithm that RLlib has set up, or give everything back."""
        try:
            _coverage.check_learners(self.learner_group)
            self.local_replay_buffer = Replay(self.config, self.spaces)
            if (group := self.env_runner_group).num_remote_env_runners():
                self._runners = RemoteRunners(group, self.metrics, self.config)
            else:
                self._runners = Runners(group, self.metrics)
        except BaseException:
            self.cleanup()
            raise

    def _training_step_new_api_stack(self) -> None:
        replay, runners = self._parts()
        rounds, updates = calculate_rr_weights(self.config)
        with contextlib.nullcontext() if self._is_at_work else self._at_work():
            for _ in range(rounds):
                with self._timer(names.ENV_RUNNER_SAMPLING_TIMER):
                    fragments = runners.sample()
                with self._timer(names.REPLAY_BUFFER_ADD_DATA_TIMER):
                    replay.add_fragments(fragments)
            # With one agent, RLlib's count of agent steps is its count of environment steps.
            steps = self.metrics.peek(_ENV_STEPS, default=0)
            if steps >= self.config.num_steps_sampled_before_learning_starts and len(replay):
                for _ in range(updates):
                    self._update(replay, steps)
                with self._timer(names.SYNCH_WORKER_WEIGHTS_TIMER):
                    runners.set_weights(weights_of(self.learner_group))

    def _update(self, replay: Replay, steps: int) -> None:
        with self._timer(names.REPLAY_BUFFER_SAMPLE_TIMER):
            batch, ids = replay.draw()
        with self._timer(names.LEARNER_UPDATE_TIMER):
            td_errors = learn(self.learner_group, batch, steps, self.metrics)
        with self._timer(names.REPLAY_BUFFER_UPDATE_PRIOS_TIMER):
            replay.update_priorities(ids, td_errors)

    def _run_one_training_iteration(self) -> Any:
        """Stay at work from one training step to the next, until RLlib compiles the results."""
        compile_results = self.metrics.compile

        def finish_and_compile() -> Any:
            work.close()
            return compile_results()

        with contextlib.ExitStack() as work, shadowing(self.metrics, compile=finish_and_compile):
            work.enter_context(self._at_work())
            return super()._run_one_training_iteration()

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[None]:
        """Steps run within this block. After it, the metrics are complete and the runners free."""
        replay, runners = self._parts()

        def log(key: str, results: dict[str, Any]) -> None:
            self.metrics.aggregate([results], key=key)

        with contextlib.ExitStack() as stack, shadowing(self, _is_at_work=True), runners.at_work():
            if self.learner_group.is_local:
                report = functools.partial(log, names.LEARNER_RESULTS)
                stack.enter_context(_shortcuts.for_learner(self.learner_group._learner, report))
            yield
        log(names.REPLAY_BUFFER_RESULTS, replay.get_metrics())

    def restore_env_runners(self, env_runner_group: Any) -> Any:
        restored = super().restore_env_runners(env_runner_group)
        if restored:  # The callbacks that follow may call any runner.
            self._parts()[1].pause()
        return restored

    def get_checkpointable_components(self) -> Any:
        components = super().get_checkpointable_components()
        if self.config.store_buffer_in_checkpoints:
            components.append((_REPLAY, self.local_replay_buffer))
        return components

    def get_state(self, components: Any = None, *, not_components: Any = None, **more: Any) -> Any:
        state = super().get_state(components, not_components=not_components, **more)
        is_wanted = self._check_component(_REPLAY, components, not_components)
        if is_wanted and self.config.store_buffer_in_checkpoints:
            state[_REPLAY] = self._parts()[0].get_state()
        return state

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        if _REPLAY in state and self.config.store_buffer_in_checkpoints:
            self._parts()[0].set_state(copy.deepcopy(state[_REPLAY]))

    def cleanup(self) -> None:
        if self._runners is not None:
            self._runners.stop()
        self._runners = self.local_replay_buffer = None
        super().cleanup()

    def _parts(self) -> tuple[Replay, Runners]:
        if self.local_replay_buffer is None or self._runners is None:
            raise RuntimeError("This algorithm was stopped, which freed its replay. Build another.")
        return self.local_replay_buffer, self._runners

    def _timer(self, name: str) -> Any:
        return self.metrics.log_time((names.TIMERS, name))


class DQN(Accelerated):
    """RLlib's DQN, accelerated."""


class SAC(Accelerated, sac.SAC):  # type: ignore[misc]
    """RLlib's SAC, accelerated."""


def _accelerated(stock_class: type) -> type:
    """The accelerated form of DQN, of SAC, or of a user's subclass of either."""
    if issubclass(stock_class, Accelerated):
        return stock_class
    ours = SAC if issubclass(stock_class, sac.SAC) else DQN
    if stock_class in (dqn.DQN, sac.SAC):
        return ours
    return type(stock_class.__name__, (stock_class, ours), {"__module__": stock_class.__module__})


def _adopt(*, algorithm: Any, **_: Any) -> None:
    """Accelerate a stock algorithm that was built from an accelerated config.

    `Tuner("SAC", param_space=config)` ignores the config's `algo_class`, but keeps its callbacks.
    """
    if isinstance(algorithm, Accelerated):
        return
    # In an actor, the object's class is a wrapper that Ray has made.
    stock_class = getattr(algorithm, "__ray_actor_class__", type(algorithm))
    _coverage.check_class(stock_class)
    _coverage.check_config(algorithm.config)
    added_by_callbacks = list(algorithm.local_replay_buffer.episodes)
    algorithm.__class__ = _accelerated(stock_class)
    algorithm._start()
    if added_by_callbacks:
        algorithm.local_replay_buffer.add(added_by_callbacks)
