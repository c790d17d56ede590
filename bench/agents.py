"""The policy of the benchmarks of environments: what CleanRL's PPO does between two steps."""

import torch
from torch import distributions, nn


def _mlp(inputs, outputs):
    first, last = nn.Linear(inputs, 64), nn.Linear(64, outputs)
    return nn.Sequential(first, nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), last)


class Agent(nn.Module):
    """A 64x64 policy and value function; or for frames, the usual convolutions and two heads."""

    def __init__(self, env):
        super().__init__()
        torch.manual_seed(0)
        seen, actions = env.observation_space.shape, env.action_space
        self.is_discrete, self.torso = not actions.shape, None
        outputs = int(actions.n) if self.is_discrete else actions.shape[0]
        if len(seen) == 3:
            self.torso = nn.Sequential(
                *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
                *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
            )
            self.actor, self.critic = nn.Linear(512, outputs), nn.Linear(512, 1)
        else:
            self.actor, self.critic = _mlp(*seen, outputs), _mlp(*seen, 1)

    def forward(self, obs):
        seen = obs.float() if self.torso is None else self.torso(obs / 255)
        head = self.actor(seen)
        if self.is_discrete:
            odds = distributions.Categorical(logits=head)
        else:
            odds = distributions.Normal(head, 1)
        drawn = odds.sample()
        action = drawn if self.is_discrete else drawn.clip(-1, 1)
        return {"action": action, "log_prob": odds.log_prob(drawn), "value": self.critic(seen)}
