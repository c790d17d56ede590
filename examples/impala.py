"""IMPALA (Espeholt et al., 2018), on CartPole or an Atari game.

By default a Collector runs the policy beside the environments, a rollout ahead of the learner.
With `--inference central`, as in SEED RL, actors only step environments. One thread of the driver
picks all their actions through a Service, and their rollouts come through a Channel.

    python examples/impala.py                        # CartPole, until the mean return is 400
    python examples/impala.py --lstm --inference central
    python examples/impala.py --atari Pong --steps 10_000_000 --target 18
"""

import argparse
import contextlib
import copy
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
from obswire.envs import Collector

GAMMA, BASELINE_COST, ENTROPY_COST = 0.99, 0.5, 0.01


def make_env(atari):
    if atari is None:
        return gym.make("CartPole-v1")
    env = gym.make(f"ale_py:ALE/{atari}-v5", frameskip=1)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


class Network(nn.Module):
    """Without an LSTM the recurrent state has no entries."""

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
        self.initial_state = np.zeros(2 * width if lstm else 0, np.float32)
        self.policy = nn.Linear(width, env.action_space.n)
        self.baseline = nn.Linear(width, 1)

    def forward(self, obs, state):
        """One step, as an actor takes it."""
        log_probs, _, state = self.unroll(obs[None], [None], state)
        action = torch.multinomial(log_probs[0].exp(), 1)
        log_prob = log_probs[0].gather(1, action)
        return {"action": action[:, 0], "log_prob": log_prob[:, 0], "state": state}

    def unroll(self, obs, resets, state):
        """Time-major. For each step, `resets` marks the rows whose state begins anew, if any."""
        flat = obs.flatten(0, 1).float()
        features = self.torso(flat / 255 if self.is_visual else flat).unflatten(0, obs.shape[:2])
        if self.core is not None:
            outputs = []
            for step, reset in zip(features, resets, strict=True):
                state = state if reset is None else state * ~reset[:, None]
                hidden, cell = self.core(step, state.chunk(2, 1))
                state = torch.cat([hidden, cell], 1)
                outputs.append(hidden)
            features = features + torch.stack(outputs)
        return self.policy(features).log_softmax(-1), self.baseline(features)[..., 0], state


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
        self.network = Network(make_env(options.atari), options.lstm).to(options.device)
        self._optimizer = torch.optim.Adam(
            self.network.parameters(), 3e-4 if options.atari else 2e-3
        )
        self._options, self._returns = options, deque(maxlen=20)
        self._updates, self._steps, self._start = 0, 0, None

    def learn(self, steps, last_obs, first_state, returns):
        """One update from time-major steps. Returns whether the run is over."""
        self._start = self._start or time.monotonic()
        self._update(*ow.to_torch((steps, last_obs, first_state), self._options.device))
        self._updates, self._steps = self._updates + 1, self._steps + steps["action"].size
        self._returns.extend(returns)
        mean = np.mean(self._returns) if self._returns else np.nan
        has_won = len(self._returns) == self._returns.maxlen and mean >= self._options.target
        is_done = has_won or self._steps >= self._options.steps
        if is_done or self._updates % 100 == 0:
            rate = self._steps / (time.monotonic() - self._start)
            print(f"{self._steps:,} steps ({rate:,.0f} a second), mean return {mean:.1f}")
        return is_done

    def evaluate(self, steps, last_obs, state):
        """The log-probabilities of all actions and of those taken, and the values."""
        obs, ended = (
            torch.cat([steps["obs"], last_obs[None]]),
            steps["terminated"] | steps["truncated"],
        )
        log_probs, values, _ = self.network.unroll(obs, [None, *ended], state)
        return log_probs, log_probs[:-1].gather(2, steps["action"][..., None])[..., 0], values

    def _update(self, steps, last_obs, state):
        log_probs, taken, values = self.evaluate(steps, last_obs, state)
        with torch.no_grad():
            # CartPole's rewards are scaled down, so that its values are near 1 too.
            rewards = (
                steps["reward"].sign() if self._options.atari else steps["reward"] / 50
            ).float()
            # An episode that was only cut off would have gone on, worth about its last value.
            rewards += GAMMA * (steps["truncated"] & ~steps["terminated"]) * values[:-1]
            discounts = GAMMA * ~(steps["terminated"] | steps["truncated"])
            ratios = (taken - steps["log_prob"]).exp()
            targets, advantages = vtrace(ratios, rewards, discounts, values)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        error = (values[:-1] - targets).square()
        loss = -(taken * advantages).mean() + BASELINE_COST * error.mean()
        self._optimizer.zero_grad()
        (loss - ENTROPY_COST * entropy.mean()).backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 0.5)
        self._optimizer.step()


def with_local_inference(options, learner):
    env_fns, network = [lambda: make_env(options.atari)] * options.envs, learner.network
    settings = {"lag": 1, "seed": options.seed, "initial_state": network.initial_state}
    with Collector(env_fns, network, options.unroll, **settings) as collector:
        for rollout in collector:
            if learner.learn(rollout.steps, rollout.last_obs, rollout.first_state, rollout.returns):
                break


def play(options, index, initial_state, policy):
    """One environment's rollouts, without end. `policy` answers an observation and a state."""
    env, state, score = make_env(options.atari), initial_state, 0.0
    obs, _ = env.reset(seed=options.seed + index)
    while True:
        steps, first_state = [], state
        for _ in range(options.unroll):
            step = policy((obs, state)) | {"obs": obs}
            obs, reward, terminated, truncated, _ = env.step(step["action"])
            state, score = step.pop("state"), score + reward
            step |= {"reward": reward, "terminated": terminated, "truncated": truncated}
            steps.append(step | {"score": score})
            if terminated or truncated:
                obs, state, score = env.reset()[0], initial_state, 0.0
        yield ow.stack(steps), obs[None], first_state[None]


@ray.remote(num_cpus=0)
def act(options, index, initial_state, policy, rollouts):
    with contextlib.suppress(ow.Closed):
        for rollout in play(options, index, initial_state, policy.call):
            rollouts.send(rollout)


def with_central_inference(options, learner):
    acting, lock = copy.deepcopy(learner.network), threading.Lock()

    @torch.inference_mode()
    def infer():
        for requests in policy.requests(options.envs, wait=0.001):
            with lock:
                reply = acting(*ow.to_torch(requests.value, options.device))
            requests.reply({key: column.numpy(force=True) for key, column in reply.items()})

    # A short queue of rollouts keeps them close to the policy that is being learned.
    rollouts = ow.Channel(maxsize=options.envs)
    with ThreadPoolExecutor(1) as thread, ow.Service() as policy, rollouts:
        shared = acting.initial_state, policy, rollouts
        playing = [act.remote(options, index, *shared) for index in range(options.envs)]
        rollouts.close_after(playing)
        serving = thread.submit(infer)
        serving.add_done_callback(lambda _: policy.close())  # so that an error ends the run
        for steps, last_obs, state in rollouts.stacked(options.envs, axis=1):
            returns = steps["score"][steps["terminated"] | steps["truncated"]]
            if learner.learn(steps, last_obs[0], state[0], returns):
                break
            with lock:
                acting.load_state_dict(learner.network.state_dict())
        rollouts.close()
        policy.close()
        serving.result()
        ray.get(playing)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--inference", choices=["local", "central"], default="local")
    parser.add_argument("--atari", metavar="GAME", help="play this game instead of CartPole")
    parser.add_argument("--lstm", action="store_true")
    parser.add_argument("--envs", type=int, default=8, help="environments")
    parser.add_argument("--unroll", type=int, default=32, help="steps in a rollout")
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--target", type=float, default=400, help="mean return of 20 episodes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="of the learner, such as cuda")
    options = parser.parse_args()

    ray.init("local", object_store_memory=400 * 2**20)
    torch.set_num_threads(1)  # the cores are the actors'
    run = with_local_inference if options.inference == "local" else with_central_inference
    run(options, Learner(options))


if __name__ == "__main__":
    main()
