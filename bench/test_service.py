"""Central inference through a `Service`, against each way to do it on plain Ray."""

import contextlib

import inference
import numpy as np
import pytest
import ray
from messages import step

import obswire as ow

WAYS = {
    "obswire": inference.by_service,
    "actor calls": inference.by_calls,
    "actor calls, in halves": inference.by_calls_in_halves,
    "async actor": inference.by_async_actor,
    "Compiled Graph": inference.by_compiled_graph,
    "a policy in each actor": inference.by_own_policy,
}
CHECKED_STEPS = 12


@pytest.fixture(scope="module")
def hire(cluster):
    """Players are slow to start, so they are kept from case to case."""
    hired, remote = [], ray.remote(num_cpus=0)(inference.Player)

    def players(count):
        hired.extend(remote.remote() for _ in range(count - len(hired)))
        return hired[:count]

    yield players
    for player in hired:
        ray.kill(player)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("game", "count"),
    [
        pytest.param(inference.CartPole, 8, id="CartPole-8"),
        pytest.param(inference.Pong, 4, id="Pong-4", marks=pytest.mark.thorough),
        pytest.param(inference.CartPole, 32, id="CartPole-32", marks=pytest.mark.thorough),
    ],
)
def test_environment_steps(harness, hire, game, count, way):
    for module in ("gymnasium", *(("ale_py", "cv2", "torch") if game is inference.Pong else ())):
        pytest.importorskip(module)
    players, alone = hire(count), inference.Player()
    ray.get([player.reset.remote(game, seed) for seed, player in enumerate(players)])
    alone.reset(game, count - 1)
    alone.play_alone(CHECKED_STEPS)
    with WAYS[way](players, game) as run:
        run(CHECKED_STEPS)
        np.testing.assert_array_equal(ray.get(players[-1].observe.remote()), alone.observe())
        # Longer rounds, since each begins and ends with a call to every player.
        case = f"inference/{game.__name__}, {count} actors"
        harness.time(case, way, run, senders=count, seconds=1.0)


def echo_calls(_player, service):
    for requests in service.requests(1):
        requests.reply(requests.value)


def echo_messages(_player, there, back):
    for batch in there:
        back.send(batch.value)


@contextlib.contextmanager
def by_call(player):
    with ow.Service() as service:
        echoing = player.__ray_call__.remote(echo_calls, service)
        yield service.call
        service.close()
        ray.get(echoing)


@contextlib.contextmanager
def by_channels(player):
    with ow.Channel() as there, ow.Channel() as back:
        echoing = player.__ray_call__.remote(echo_messages, there, back)

        def round_trip(value):
            there.send(value)
            return back.receive().value

        yield round_trip
        there.close()
        ray.get(echoing)


@pytest.mark.parametrize(("way", "name"), [(by_call, "obswire"), (by_channels, "two channels")])
def test_lone_call(harness, hire, way, name):
    value = step()

    def run(count):
        for _ in range(count):
            round_trip(value)

    with way(*hire(1)) as round_trip:
        np.testing.assert_equal(round_trip(value), value)
        harness.time("lone_call/step", name, run, seconds=0.2)
