"""Actors that step environments, and each way to give them actions from one policy.

Each way is a context manager that yields `run(count)`, which has every player take `count` steps.
"""

import asyncio
import contextlib
import sys
from collections import deque

import numpy as np
import ray

import obswire as ow


class CartPole:
    """With a 4-64-64-2 MLP in numpy."""

    @staticmethod
    def env():
        import gymnasium

        return gymnasium.make("CartPole-v1")

    @staticmethod
    def policy():
        random = np.random.default_rng(0)
        a, b, c = (random.normal(size=s).astype("f4") for s in [(4, 64), (64, 64), (64, 2)])
        return lambda obs: (np.tanh(np.tanh(obs @ a) @ b) @ c).argmax(1)


class Pong:
    """Stacks of four 84x84 frames, with a CNN of two layers in torch."""

    @staticmethod
    def env():
        import gymnasium
        from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

        env = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
        return FrameStackObservation(AtariPreprocessing(env), 4)

    @staticmethod
    def policy():
        import torch
        from torch import nn

        torch.set_num_threads(1)
        torch.manual_seed(0)
        torso = nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
        head = nn.Flatten(), nn.Linear(2592, 256), nn.ReLU(), nn.Linear(256, 6)
        network = nn.Sequential(*torso, *head).requires_grad_(False)
        return lambda obs: network(torch.from_numpy(obs).float() / 255).argmax(1).numpy()


class Player:
    def __init__(self):
        self._game = None

    def reset(self, game, seed):
        if game is not self._game:
            self._game, self._env, self._policy = game, game.env(), None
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


@ray.remote(num_cpus=0)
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
    # These are imported here so that the players, which import this module, start sooner.
    import pytest
    import ray.dag
    from peers.via_ray import _do_without_torch

    if sys.platform == "win32":
        pytest.skip("Compiled Graph does not run on Windows")
    policy = game.policy()
    ray.get([player.__ray_call__.remote(_do_without_torch) for player in players])
    with ray.dag.InputNode() as actions:
        outputs = ray.dag.MultiOutputNode([player.step_own.bind(actions) for player in players])
    graph = outputs.experimental_compile(_buffer_size_bytes=2**16, _submit_timeout=60)
    observations = ray.get([player.observe.remote() for player in players])

    def run(count):
        nonlocal observations
        for _ in range(count):
            refs = graph.execute(policy(np.stack(observations)).tolist())
            observations = [ref.get().copy() for ref in refs]  # a kept view would block the graph

    try:
        yield run
    finally:
        graph.teardown()


def by_own_policy(players, game):
    """No transport at all: each player has the policy, and its weights never change."""
    return contextlib.nullcontext(lambda n: ray.get([p.play_alone.remote(n) for p in players]))
