"""The accelerated algorithms. Checkpoints name the classes of this module."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from ray.rllib.algorithms import dqn, sac
from ray.rllib.algorithms.dqn import dqn as dqn_module
from ray.rllib.utils import force_list
from ray.rllib.utils import metrics as names

from obswire.rllib import _coverage, _metrics, _runners, _shortcuts
from obswire.rllib._learning import learn
from obswire.rllib._patching import patched
from obswire.rllib._replay import Replay
from obswire.rllib._runners import Runners
from obswire.rllib._stock_replay import StockReplay
from obswire.rllib._verification import Part, Parts, verified_parts

Config = TypeVar("Config")

_REPLAY = "replay_buffer"  # The buffer's folder in a checkpoint.
_STOPPED = "This algorithm was stopped, which freed its replay. Build another."
_ENV_STEPS = (names.ENV_RUNNER_RESULTS, names.NUM_ENV_STEPS_SAMPLED_LIFETIME)


def accelerate(config: Config) -> Config:
    """A copy of a DQN or SAC config whose algorithm is the same, but faster and smaller.

    Its replay is a `ReplayBuffer`. Remote runners send their steps over a `Channel`, and get their
    weights from a `Latest`. The copy can be changed further, built, or given to Tune. On a version
    of RLlib that it was not tested with, each part whose source has changed is left to RLlib.

    Example:
        >>> config = accelerate(SACConfig().environment("Pendulum-v1"))
        >>> algo = config.build_algo()
        >>> result = algo.train()
        >>> algo.stop()

    Raises:
        TypeError: `config` is not an `AlgorithmConfig`.
        ValueError: It has an algorithm or a setting that is not covered. What shows only once the
            algorithm is built, such as a recurrent model, is refused by `build_algo`.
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

    local_replay_buffer: Any  # A `Replay`, or RLlib's own if ours is not verified.
    _verified: Parts
    _runners: Runners | None = None
    _is_running = False

    def __init__(self, config: Any = None, *arguments: Any, **options: Any) -> None:
        if config is not None:  # RLlib's own check comes next, and would blame the replay's type.
            _coverage.check_api_stack(config)
        super().__init__(config, *arguments, **options)

    def setup(self, config: Any) -> None:
        _coverage.check_config(self.config)
        self._verified = verified_parts()
        super().setup(config)
        self._start()

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> Any:
        """Spare RLlib the making of a buffer that `_start` would replace."""
        if Part.REPLAY in self._verified:
            return Replay(self.config)
        return super()._create_local_replay_buffer_if_necessary(config)

    def _start(self) -> Runners:
        """Add our parts to an algorithm that RLlib has set up, unless it has them already."""
        if self.local_replay_buffer is None:
            raise RuntimeError(_STOPPED)
        if self._runners is None:
            try:
                self._start_replay()
                log = functools.partial(self._log, names.ENV_RUNNER_RESULTS)
                self._runners = _runners.create(self.env_runner_group, log, self._verified)
            except BaseException:
                self.cleanup()
                raise
        return self._runners

    def _start_replay(self) -> None:
        is_ours = Part.REPLAY in self._verified
        _coverage.check_learners(self.learner_group, skips_connectors=is_ours)
        if not is_ours:
            return
        if not isinstance(self.local_replay_buffer, Replay):
            added_by_callbacks = list(self.local_replay_buffer.episodes)
            self.local_replay_buffer = Replay(self.config)
            if added_by_callbacks:
                self.local_replay_buffer.add(added_by_callbacks)
        self.local_replay_buffer.reserve(self.spaces)

    def training_step(self) -> None:
        with self._running() as runners:
            if Part.TRAINING_STEP in self._verified:
                self._sample_and_learn(runners)
            else:
                super().training_step()

    def _sample_and_learn(self, runners: Runners) -> None:
        replay = self.local_replay_buffer
        rounds, updates = dqn_module.calculate_rr_weights(self.config)
        for _ in range(rounds):
            with self._timer(names.ENV_RUNNER_SAMPLING_TIMER):
                episodes = runners.sample(self.config.sample_timeout_s)
            with self._timer(names.REPLAY_BUFFER_ADD_DATA_TIMER):
                replay.add(episodes)
        # With one agent, RLlib's count of agent steps is its count of environment steps.
        steps = self.metrics.peek(_ENV_STEPS, default=0)
        if steps >= self.config.num_steps_sampled_before_learning_starts and len(replay):
            for _ in range(updates):
                self._update(steps)
            with self._timer(names.SYNCH_WORKER_WEIGHTS_TIMER):
                runners.sync_weights(self.learner_group)

    def _update(self, steps: int) -> None:
        replay = self.local_replay_buffer
        if Part.REPLAY not in self._verified:
            replay = StockReplay(replay, self.metrics)
        with self._timer(names.REPLAY_BUFFER_SAMPLE_TIMER):
            drawn, ids = replay.draw(self.config)
        with self._timer(names.LEARNER_UPDATE_TIMER):
            results, td_errors = learn(self.learner_group, drawn, steps)
            self._log(names.LEARNER_RESULTS, results)
        with self._timer(names.REPLAY_BUFFER_UPDATE_PRIOS_TIMER):
            replay.update_priorities(ids, td_errors)

    def _run_one_training_iteration(self) -> Any:
        """Keep running from one training step to the next, until RLlib compiles the results."""
        if Part.ITERATION not in self._verified:
            return super()._run_one_training_iteration()
        compile_results = self.metrics.compile

        def finish_and_compile() -> Any:
            stack.close()
            return compile_results()

        with contextlib.ExitStack() as stack, patched(self.metrics, compile=finish_and_compile):
            stack.enter_context(self._running())
            return super()._run_one_training_iteration()

    @contextlib.contextmanager
    def _running(self) -> Iterator[Runners]:
        """Steps run within this block, with the shortcuts in place and remote runners in a call."""
        runners = self._start()
        if self._is_running:
            yield runners
            return
        with contextlib.ExitStack() as stack, patched(self, _is_running=True), runners.running():
            if self.learner_group.is_local:
                (found,) = self.learner_group.foreach_learner(lambda learner: learner)
                stack.enter_context(_shortcuts.for_learner(found.get(), self._verified))
            yield runners
        if Part.REPLAY in self._verified:
            self._log(names.REPLAY_BUFFER_RESULTS, [self.local_replay_buffer.get_metrics()])

    def restore_env_runners(self, env_runner_group: Any) -> Any:
        restored = super().restore_env_runners(env_runner_group)
        if restored:  # The callbacks that follow may call any runner.
            self._start().pause()
        return restored

    def get_checkpointable_components(self) -> Any:
        components = super().get_checkpointable_components()
        if self._saves_replay():
            components.append((_REPLAY, self.local_replay_buffer))
        return components

    def get_state(self, components: Any = None, *, not_components: Any = None, **more: Any) -> Any:
        state = super().get_state(components, not_components=not_components, **more)
        if self._saves_replay() and self._check_component(_REPLAY, components, not_components):
            state[_REPLAY] = self.local_replay_buffer.get_state()
        return state

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        if self._saves_replay() and _REPLAY in state:
            self.local_replay_buffer.set_state(copy.deepcopy(state[_REPLAY]))

    def cleanup(self) -> None:
        if self._runners is not None:
            self._runners.stop()
        self._runners = self.local_replay_buffer = None
        super().cleanup()

    def _saves_replay(self) -> bool:
        is_wanted = self.config.store_buffer_in_checkpoints and Part.REPLAY in self._verified
        if is_wanted and self.local_replay_buffer is None:
            raise RuntimeError(_STOPPED)
        return bool(is_wanted)

    def _log(self, key: str, results: Sequence[_metrics.Results]) -> None:
        if Part.METRICS in self._verified:
            _metrics.aggregate(self.metrics, results, key=key)
        else:
            self.metrics.aggregate(results, key=key)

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
    algorithm.__class__ = _accelerated(stock_class)
    algorithm._verified = verified_parts()
    algorithm._start()
