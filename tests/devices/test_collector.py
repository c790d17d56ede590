"""A collector whose learner, and perhaps whose workers, have another device."""

import pytest

import obswire as ow

torch, gym = pytest.importorskip("torch"), pytest.importorskip("gymnasium")


class Agent(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer, self.device = torch.nn.Linear(4, 2).to(device), torch.device(device)

    def forward(self, obs):
        logits = self.layer(obs) + torch.ones(2).to(self.device)
        return {"action": logits.argmax(1), "logits": logits, "on": [obs.device.type] * len(obs)}


@pytest.mark.parametrize("is_there", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_the_policy_goes_to_the_workers_device_and_rollouts_to_the_learners(on_device, is_there):
    def make_env(device):
        if device == "sim":
            from devices import simulated

            simulated.install()
        return gym.make("CartPole-v1")

    def learn(device):
        from obswire.envs import Collector

        agent, theirs = Agent(device), device if is_there else "cpu"
        with Collector([lambda: make_env(theirs)], agent, 3, device=theirs) as collector:
            for _, rollout in zip(range(3), ow.prefetch(collector, device), strict=False):
                steps = rollout.steps
                assert steps["obs"].device.type == device and (steps["on"] == theirs).all()
                with torch.no_grad():
                    expected = agent(steps["obs"][:, 0])["logits"]
                    torch.testing.assert_close(steps["logits"][:, 0].cpu(), expected.cpu())
                    agent.layer.weight.add_(1)

    on_device(learn)
