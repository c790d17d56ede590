"""Remote runners: the same training, and runners that die, stall or are far away."""

import os
import time

import psutil
import pytest
import ray
import torch
from keepers.internals import replica_pid
from ray.cluster_utils import Cluster
from support import STORE_SIZE

import obswire as ow
from obswire.rllib import accelerate

from .comparison import assert_same_results, log_more, train_in_step
from .setups import STEPS, assert_same_weights, dqn, learner_weights

pytestmark = pytest.mark.slow


def assert_runners_have_the_newest_weights(algo):
    expected = learner_weights(algo)
    for state in algo.env_runner_group.foreach_env_runner(lambda r: r.module.state_dict()):
        torch.testing.assert_close(state, {key: expected[key] for key in state}, rtol=0, atol=0)


def test_runners_train_as_stock_ones_do_and_may_stall_or_die(build, tmp_path):
    """One test does both, since starting a runner takes seconds."""
    stall, die, recreated = tmp_path / "stall", tmp_path / "die", []

    def misbehave(*, env_runner, metrics_logger, **_):
        while env_runner.worker_index == 2 and stall.exists():
            time.sleep(0.01)
        if env_runner.worker_index == 2 and die.exists():
            metrics_logger.log_value("rounds_doomed", 1, reduce="sum")
            env_runner.rounds_left = getattr(env_runner, "rounds_left", 3) - 1
            if not env_runner.rounds_left:
                die.unlink()
                os._exit(1)

    def call_all(*, env_runner_group, **_):
        recreated.extend(env_runner_group.foreach_env_runner(lambda runner: runner.worker_index))

    config = log_more(dqn().env_runners(num_env_runners=2, num_envs_per_env_runner=2))
    config.training(epsilon=[(0, 1.0), (40, 0.0)], lr=0.01)
    config.callbacks(on_sample_end=misbehave, on_env_runners_recreated=call_all)
    (stock, stock_results), (algo, our_results) = train_in_step(build, config, iterations=4)
    assert_same_weights(algo, stock)
    assert_same_results(our_results, stock_results)
    assert_runners_have_the_newest_weights(algo)

    patient = algo.config
    algo.config = patient.copy(copy_frozen=False).env_runners(sample_timeout_s=0.3)
    stall.touch()
    dropped = algo.env_runner_group.num_env_runners_dropped_lifetime()
    algo.training_step()
    assert algo.env_runner_group.num_env_runners_dropped_lifetime() > dropped
    stall.unlink()
    algo.config = patient
    assert algo.train()["num_env_steps_sampled_lifetime"] == len(algo.local_replay_buffer)

    die.touch()
    before, metrics = len(algo.local_replay_buffer), algo.train()["env_runners"]
    assert metrics["rounds_doomed"] == 2  # What it logged before it died is kept.
    assert metrics["num_env_steps_sampled"] == len(algo.local_replay_buffer) - before
    while not recreated:
        algo.train()
    result = algo.train()
    assert sorted(recreated) == [0, 1, 2]
    assert result["fault_tolerance"]["num_healthy_workers"] == 2
    assert result["num_env_steps_sampled_lifetime"] == len(algo.local_replay_buffer)
    assert_runners_have_the_newest_weights(algo)

    stall.touch()
    with algo._runners.running():  # A late runner reads only the newest order.
        algo._runners.sync_weights(algo.learner_group)
        for _ in range(2):
            algo._runners.sample(timeout=0.1)
        assert algo._runners._orders.get()[1].weights is not None
        stall.unlink()

    channel, latest = algo._runners._reports, algo._runners._orders
    algo.stop()
    for use in (channel.send, latest.publish):
        with pytest.raises(ow.Broken):
            use(None)


def lose_the_next_report(reports):
    """Have this process's next `send` return, and its node's keeper die before passing it on."""
    send = ow.Channel.send

    def send_and_kill(channel, value):
        ow.Channel.send = send
        keeper = psutil.Process(replica_pid(reports))
        keeper.suspend()
        send(channel, value)
        keeper.kill()

    ow.Channel.send = send_and_kill


@pytest.mark.exhaustive
@pytest.mark.own_ray
def test_a_runner_on_another_node_outlives_its_keeper_and_trains_until_it_fails_for_good():
    ray.shutdown()
    nodes = Cluster()
    try:
        nodes.add_node(num_cpus=0, object_store_memory=STORE_SIZE, include_dashboard=False)
        nodes.add_node(num_cpus=1, object_store_memory=STORE_SIZE)
        ray.init(nodes.address)
        config = dqn().env_runners(
            num_env_runners=1, num_cpus_per_env_runner=1, create_local_env_runner=False
        )
        algo = accelerate(config.fault_tolerance(restart_failed_env_runners=False)).build_algo()
        for _ in range(2):
            algo.train()
        assert len(algo.local_replay_buffer) == 2 * STEPS
        assert_runners_have_the_newest_weights(algo)

        reports = algo._runners._reports
        algo.env_runner_group.foreach_env_runner(lambda _: lose_the_next_report(reports))
        algo.config = algo.config.copy(copy_frozen=False).env_runners(sample_timeout_s=120)
        assert algo.train()["num_env_steps_sampled_lifetime"] == 3 * STEPS
        assert (len(algo.local_replay_buffer), reports.stats().lost) == (3 * STEPS, 1)
        assert algo.env_runner_group.num_env_runners_dropped_lifetime() == 0
        assert_runners_have_the_newest_weights(algo)

        algo.env_runner_group.foreach_env_runner(lambda runner: setattr(runner, "env", None))
        with pytest.raises(ray.exceptions.RayActorError):
            algo.train()
        algo.stop()
    finally:
        ray.shutdown()
        nodes.shutdown()
