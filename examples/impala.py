"""IMPALA (Espeholt et al., 2018) with central inference, as in SEED RL.

Actors only step environments. One thread of the driver picks all their actions through a Service,
and another learns from their rollouts, which come through a Channel and are stacked time-major.

    python examples/impala.py                        # CartPole, until the mean return is 400
    python examples/impala.py --lstm
    python examples/impala.py --atari Pong --steps 10_000_000 --target 18
    python examples/impala.py --transport ray-central   # plain Ray, with central inference
    python examples/impala.py --transport ray-local     # plain Ray, with a policy in each actor
"""

import argparse
import contextlib
import copy
import itertools
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import ray
import torch
from torch import nn

import obswire as ow

GAMMA, BASELINE_COST, ENTROPY_COST = 0.99, 0.5, 0.01


def make_env(atari):
    if atari is None:
        return gym.make("CartPole-v1")
    env = gym.make(f"ale_py:ALE/{atari}-v5", frameskip=1)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


class Network(nn.Module):
    """Inputs are time-major. Without an LSTM the recurrent state has no entries."""

    def __init__(self, env, lstm):
        super().__init__()
        shape = env.observation_space.shape
        self.is_visual = len(shape) == 3
        if self.is_visual:
            width = 256
            convolutions = nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
            self.torso = nn.Sequential(
                *convolutions, nn.Flatten(), nn.Linear(2592, width), nn.ReLU()
            )
        else:
            width = 64
            layers = nn.Linear(shape[0], width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
            self.torso = nn.Sequential(*layers)
        self.core = nn.LSTMCell(width, width) if lstm else None
        self.state_size = 2 * width if lstm else 0
        self.policy = nn.Linear(width, env.action_space.n)
        self.baseline = nn.Linear(width, 1)

    def forward(self, obs, first, state):
        """`first` marks the start of an episode, where the state is reset."""
        flat = obs.flatten(0, 1).float()
        features = self.torso(flat / 255 if self.is_visual else flat).unflatten(0, first.shape)
        if self.core is not None:
            outputs = []
            for step, is_first in zip(features, first, strict=True):
                hidden, cell = self.core(step, (state * ~is_first[:, None]).chunk(2, 1))
                state = torch.cat([hidden, cell], 1)
                outputs.append(hidden)
            features = features + torch.stack(outputs)
        return self.policy(features).log_softmax(-1), self.baseline(features)[..., 0], state


class Policy:
    """The copy of the network that acts. Actors carry their own recurrent state."""

    def __init__(self, network):
        self.network, self._lock = copy.deepcopy(network), threading.Lock()

    def update(self, weights):
        with self._lock:
            self.network.load_state_dict(weights)

    @torch.inference_mode()
    def __call__(self, request):
        device = self.network.baseline.weight.device
        obs, first, state = (torch.as_tensor(leaf, device=device) for leaf in request)
        with self._lock:
            log_probs, _, state = self.network(obs[None], first[None], state)
        action = torch.multinomial(log_probs[0].exp(), 1)
        reply = action[:, 0], log_probs[0].gather(1, action)[:, 0], state
        return tuple(leaf.cpu().numpy() for leaf in reply)


def vtrace(ratios, rewards, discounts, values):
    """The value targets and the policy's advantages. `values` has one more step than the rest."""
    ratios = ratios.clamp(max=1)
    deltas = ratios * (rewards + discounts * values[1:] - values[:-1])
    corrections = torch.zeros_like(values)
    for t in reversed(range(len(deltas))):
        corrections[t] = deltas[t] + discounts[t] * ratios[t] * corrections[t + 1]
    targets = values + corrections
    return targets[:-1], ratios * (rewards + discounts * targets[1:] - values[:-1])


class Learner:
    def __init__(self, options):
        torch.manual_seed(options.seed)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.network = Network(make_env(options.atari), options.lstm).to(self.device)
        self.policy = Policy(self.network)
        self._optimizer = torch.optim.Adam(
            self.network.parameters(), 3e-4 if options.atari else 2e-3
        )
        self._options, self._returns = options, deque(maxlen=20)
        self._steps, self._start = 0, None

    def learn(self, batches):
        """Learn from time-major batches until the target or the limit on steps is reached."""
        for number, batch in enumerate(batches):
            self._start = self._start or time.monotonic()
            self._update({key: torch.as_tensor(v, device=self.device) for key, v in batch.items()})
            self.policy.update(self.network.state_dict())
            self._steps += batch["action"].size
            self._returns.extend(batch["score"][~np.isnan(batch["score"])])
            mean = np.mean(self._returns) if self._returns else np.nan
            has_won = len(self._returns) == self._returns.maxlen and mean >= self._options.target
            is_done = has_won or self._steps >= self._options.steps
            if is_done or number % 100 == 99:
                rate = self._steps / (time.monotonic() - self._start)
                print(f"{self._steps:,} steps ({rate:,.0f} a second), mean return {mean:.1f}")
            if is_done:
                return

    def _update(self, batch):
        log_probs, values, _ = self.network(batch["obs"], batch["first"], batch["state"][0])
        taken = log_probs[:-1].gather(2, batch["action"][..., None])[..., 0]
        with torch.no_grad():
            # An episode that was only cut off would have gone on, worth about its last value.
            rewards = batch["reward"] + GAMMA * batch["truncated"] * values[:-1]
            discounts = GAMMA * ~batch["first"][1:]
            targets, advantages = vtrace(
                (taken - batch["log_prob"]).exp(), rewards, discounts, values
            )
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        error = (values[:-1] - targets).square()
        loss = -(taken * advantages).mean() + BASELINE_COST * error.mean()
        self._optimizer.zero_grad()
        (loss - ENTROPY_COST * entropy.mean()).backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 0.5)
        self._optimizer.step()


class Player:
    """One environment, and the rollout that it is filling."""

    def __init__(self, options, index, state_size):
        self._env, self._options = make_env(options.atari), options
        obs, _ = self._env.reset(seed=1000 * options.seed + index)
        self.request = obs, True, np.zeros(state_size, np.float32)
        self._requests, self._steps, self._score = [self.request], [], 0.0

    def step(self, reply):
        """Act on the policy's reply to `request`. Returns a rollout whenever one is full."""
        action, log_prob, state = reply
        obs, reward, terminated, truncated, _ = self._env.step(action)
        self._score += reward
        score, has_ended = np.nan, terminated or truncated
        if has_ended:
            score, self._score, obs = self._score, 0.0, self._env.reset()[0]
        self.request = obs, has_ended, state
        self._requests.append(self.request)
        self._steps.append(
            {
                "action": action,
                "log_prob": log_prob,
                # CartPole's rewards are scaled down, so that its values are near 1 too.
                "reward": np.float32(np.sign(reward) if self._options.atari else reward / 50),
                "truncated": truncated and not terminated,
                "score": score,
            }
        )
        if len(self._steps) < self._options.unroll:
            return None
        obs, first, states = ow.stack(self._requests)
        rollout = {**ow.stack(self._steps), "obs": obs, "first": first, "state": states[:1]}
        self._requests, self._steps = [self.request], []
        return rollout


# ---- On obswire ----


@ray.remote(num_cpus=0)
class Actor(Player):
    def run(self, policy, rollouts):
        with contextlib.suppress(ow.Closed):
            while True:
                if rollout := self.step(policy.call(self.request)):
                    rollouts.send(rollout)


def on_obswire(options, learner, players):
    def infer():
        for requests in policy.requests(options.actors, wait=0.001):
            requests.reply(learner.policy(requests.value))

    # A short queue of rollouts keeps them close to the policy that is being learned.
    rollouts = ow.Channel(maxsize=options.batch)
    with ThreadPoolExecutor(1) as thread, ow.Service() as policy, rollouts:
        actors = [Actor.remote(*player) for player in players]
        playing = [actor.run.remote(policy, rollouts) for actor in actors]
        rollouts.close_after(playing)
        serving = thread.submit(infer)
        serving.add_done_callback(lambda _: policy.close())  # so that an error ends the run
        learner.learn(rollouts.stacked(options.batch, axis=1))
        rollouts.close()
        policy.close()
        serving.result()
        ray.get(playing)


# ---- On plain Ray, for comparison ----


@ray.remote(num_cpus=0)
class RayPlayer(Player):
    def exchange(self, reply):
        rollout = None if reply is None else self.step(reply)
        return self.request, rollout

    def play(self, weights):
        """A rollout, by a policy of this actor's own."""
        if not hasattr(self, "_policy"):
            torch.set_num_threads(1)
            self._policy = Policy(Network(self._env, self._options.lstm))
        self._policy.update({name: torch.tensor(array) for name, array in weights.items()})
        while not (rollout := self.step([x[0] for x in self._policy(ow.stack([self.request]))])):
            pass
        return rollout


def central_rollouts(actors, learner):
    replies = [None] * len(actors)
    while True:
        results = ray.get([a.exchange.remote(r) for a, r in zip(actors, replies, strict=True)])
        requests, rollouts = zip(*results, strict=True)
        yield from filter(None, rollouts)
        replies = list(zip(*learner.policy(ow.stack(requests)), strict=True))


def local_rollouts(actors, learner):
    def start(actor):
        weights = {k: v.cpu().numpy() for k, v in learner.network.state_dict().items()}
        playing[actor.play.remote(weights)] = actor

    playing = {}
    for actor in actors:
        start(actor)
    while True:
        (done,), _ = ray.wait(list(playing))
        start(playing.pop(done))
        yield ray.get(done)


def on_plain_ray(options, learner, players):
    actors = [RayPlayer.remote(*player) for player in players]
    source = central_rollouts if options.transport == "ray-central" else local_rollouts
    rollouts = source(actors, learner)
    learner.learn(
        ow.stack(itertools.islice(rollouts, options.batch), axis=1) for _ in itertools.count()
    )
    for actor in actors:
        ray.kill(actor)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--transport", choices=["obswire", "ray-central", "ray-local"], default="obswire"
    )
    parser.add_argument("--atari", metavar="GAME", help="play this game instead of CartPole")
    parser.add_argument("--lstm", action="store_true")
    parser.add_argument("--actors", type=int, default=8)
    parser.add_argument("--unroll", type=int, default=32, help="steps in a rollout")
    parser.add_argument("--batch", type=int, default=8, help="rollouts in an update")
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--target", type=float, default=400, help="mean return of 20 episodes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    ray.init("local", object_store_memory=400 * 2**20)
    torch.set_num_threads(1)  # the cores are the actors'
    learner = Learner(options)
    players = [(options, index, learner.network.state_size) for index in range(options.actors)]
    (on_obswire if options.transport == "obswire" else on_plain_ray)(options, learner, players)


if __name__ == "__main__":
    main()
