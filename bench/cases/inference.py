"""Actors that step environments, and each way to give them actions from one policy.

Each way is a context manager that yields `run(count)`, which has every player take `count` steps.
"""

import asyncio
import contextlib
import sys
from collections import deque
from functools import partial

import numpy as np
import ray
from clusters import ACTOR, hire
from harness import Case, Entry, ours, repeat
from messages import steps, take
from peers.via_ray import compiled_graph

import obswire as ow
from cases.envs import NEEDS, make_env

CHECKED_STEPS = 12


class CartPole:
    """With a 4-64-64-2 MLP in numpy."""

    @staticmethod
    def policy():
        random = np.random.default_rng(0)
        a, b, c = (random.normal(size=s).astype("f4") for s in [(4, 64), (64, 64), (64, 2)])
        return lambda obs: (np.tanh(np.tanh(obs @ a) @ b) @ c).argmax(1)


class Pong:
    """Stacks of four 84x84 frames, with a CNN of two layers in torch."""

    @staticmethod
    def policy():
        import torch
        from torch import nn

        torch.manual_seed(0)
        torso = nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
        head = nn.Flatten(), nn.Linear(2592, 256), nn.ReLU(), nn.Linear(256, 6)
        network = nn.Sequential(*torso, *head).requires_grad_(False)

        def act(obs):
            # On one thread, as in any Ray actor, so that it leaves the other cores to the players.
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            actions = network(torch.from_numpy(obs).float() / 255).argmax(1).numpy()
            torch.set_num_threads(threads)
            return actions

        return act


class Player:
    def __init__(self):
        self._game = None

    def reset(self, game, seed):
        if game is not self._game:
            self._game, self._env, self._policy = game, make_env(game.__name__), None
        self._index, self._obs = seed, self._env.reset(seed=seed)[0]
        return self._obs

    def observe(self):
        return self._obs

    def step(self, action):
        self._obs, _, terminated, truncated, _ = self._env.step(int(action))
        if terminated or truncated:
            self._obs = self._env.reset()[0]
        return self._obs

    def step_own(self, actions):
        return self.step(actions[self._index])

    def play_by_service(self, service, count):
        for _ in range(count):
            self.step(service.call(self._obs))

    def play_by_actor(self, server, count):
        for _ in range(count):
            self.step(ray.get(server.act.remote(self._obs)))

    def play_alone(self, count):
        self._policy = self._policy or self._game.policy()
        for _ in range(count):
            self.step(self._policy(self._obs[None])[0])


@contextlib.contextmanager
def by_service(players, game):
    policy = game.policy()
    with ow.Service() as service:

        def run(count):
            playing = [player.play_by_service.remote(service, count) for player in players]
            left = count * len(players)
            for requests in service.requests(len(players), wait=0.001):
                requests.reply(policy(requests.value))
                if not (left := left - len(requests)):
                    break
            ray.get(playing)

        yield run


def _by_calls(players, game, parts):
    policy = game.policy()

    def run(count):
        teams = [players[part::parts] for part in range(parts)]
        stepping = deque((team, [player.observe.remote() for player in team]) for team in teams)
        for _ in range(count * parts):
            team, refs = stepping.popleft()
            actions = policy(np.stack(ray.get(refs))).tolist()
            stepping.append((team, [p.step.remote(a) for p, a in zip(team, actions, strict=True)]))
        ray.get([ref for _, refs in stepping for ref in refs])

    return contextlib.nullcontext(run)


def by_calls(players, game):
    """The driver calls all players, and batches their results."""
    return _by_calls(players, game, 1)


def by_calls_in_halves(players, game):
    """The same, but one half steps while the other's actions are chosen."""
    return _by_calls(players, game, 2)


@ray.remote(**ACTOR)
class BatchingActor:
    """It answers all the calls that have come by the event loop's next turn."""

    def __init__(self, game):
        self._policy, self._waiting = game.policy(), []

    async def act(self, obs):
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._answer)
        self._waiting.append((obs, answer := loop.create_future()))
        return await answer

    def _answer(self):
        (observations, answers), self._waiting = zip(*self._waiting, strict=True), []
        for answer, action in zip(answers, self._policy(np.stack(observations)), strict=True):
            answer.set_result(int(action))


@contextlib.contextmanager
def by_async_actor(players, game):
    server = BatchingActor.remote(game)
    try:
        yield lambda count: ray.get([p.play_by_actor.remote(server, count) for p in players])
    finally:
        ray.kill(server)


@contextlib.contextmanager
def by_compiled_graph(players, game):
    policy = game.policy()
    observations = ray.get([player.observe.remote() for player in players])

    def run(count):
        nonlocal observations
        for _ in range(count):
            refs = graph.execute(policy(np.stack(observations)).tolist())
            observations = [ref.get().copy() for ref in refs]  # a kept view would block the graph

    with compiled_graph(players, "step_own", _buffer_size_bytes=2**16) as graph:
        yield run


def by_own_policy(players, game):
    """No transport at all: each player has the policy, and its weights never change."""
    return contextlib.nullcontext(lambda n: ray.get([p.play_alone.remote(n) for p in players]))


@contextlib.contextmanager
def playing(way, game, count):
    players, alone = hire(Player, count), Player()
    ray.get([player.reset.remote(game, seed) for seed, player in enumerate(players)])
    alone.reset(game, count - 1)
    alone.play_alone(CHECKED_STEPS)
    with way(players, game) as run:
        run(CHECKED_STEPS)
        np.testing.assert_array_equal(ray.get(players[-1].observe.remote()), alone.observe())
        yield run


def _echo(_player, service):
    for requests in service.requests(1):
        requests.reply(requests.value)


@contextlib.contextmanager
def lone_calls():
    """A step goes to a server that has no other caller, and comes back."""
    with ow.Service() as service:
        echoing = hire(Player, 1)[0].__ray_call__.remote(_echo, service)
        np.testing.assert_equal(service.call(next(steps())), next(steps()))
        yield repeat(service.call, take(steps(), 1024))
        service.close()
        ray.get(echoing)


WAYS = [
    ("`Service`", "", by_service),
    ("Ray actor calls", "all at once", by_calls),
    ("Ray actor calls", "in halves", by_calls_in_halves),
    ("Ray actor calls", "to an async actor", by_async_actor),
    *[("Ray's Compiled Graph", "", by_compiled_graph)] * (sys.platform != "win32"),
    ("a policy in each actor", "", by_own_policy),
]


def cases():
    sizes = [("inference", CartPole, 8), ("inference", Pong, 4), ("many_callers", CartPole, 32)]
    for table, game, count in sizes:
        needs = NEEDS[game.__name__] + " torch" * (game is Pong)
        entries = [
            Entry(peer, partial(playing, way, game, count), setting, needs, ours=way is by_service)
            for peer, setting, way in WAYS
        ]
        # Longer rounds, since each begins and ends with a call to every player.
        name = f"{game.__name__}, {count} actors"
        yield Case(table, name, entries, operations=count, seconds=0.04 * max(8, count))
    yield Case("calls", "a lone `Service.call`", [ours(lone_calls)])
