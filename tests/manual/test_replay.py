import numpy as np

from manual.blocks import fill, run, with_block


@with_block("replay", "update_priorities")
def test_prioritized_replay(block, channel):
    def step(t):
        frames = [np.full((84, 84), t + age, np.uint8) for age in range(5)]
        stacks = {"obs": np.stack(frames[:4]), "next_obs": np.stack(frames[1:])}
        return stacks | {"reward": 1.0, "terminated": False, "episode": 0, "t": t}

    fill(channel, map(step, range(100)))
    names = run(block, channel=channel, learn=lambda value, weights, discounts: value["reward"])
    assert len(names["replay"]) == 100 and names["drawn"].value["obs"].shape == (32, 4, 84, 84)


@with_block("replay", 'optional="info"')
def test_uneven_steps(block):
    steps = run(block, obs=np.ones(4, np.float32))["steps"]
    for next_obs, episode in zip(steps["next_obs"], steps["info"]["episode"], strict=True):
        assert (next_obs.tolist(), episode) in [([1] * 4, None), ([0] * 4, {"r": 21})]
