"""Check that two shards of unequal size give the chances and the weights of one buffer.

    python tests/shared_replay/chances.py

It joins a running cluster. If that has two nodes, each must hold a shard.
"""

import os

import numpy as np
import ray

import obswire as ow

# The steps of each episode. The long ones hash to one shard, and the short ones to the other.
LENGTHS = {2: 40, 0: 6, 3: 30, 1: 9}


def chi_squared(counts, chances):
    """The statistic, in standard deviations above its mean."""
    assert not counts[chances == 0].any()
    counts, expected = counts[chances > 0], chances[chances > 0] * counts.sum()
    freedom = len(counts) - 1
    return (((counts - expected) ** 2 / expected).sum() - freedom) / (2 * freedom) ** 0.5


def check(alpha, draws):
    options = {"steps": 200, "alpha": alpha, "order": ("episode", "t"), "seed": 1}
    keys = [(episode, t) for episode, length in LENGTHS.items() for t in range(length)]
    episode, t = np.array(keys).T
    steps = {"episode": episode, "t": t, "row": np.arange(len(t)), "reward": np.ones(len(t))}
    left = np.array([LENGTHS[each] for each in episode]) - t
    priorities = np.random.default_rng(0).uniform(0.5, 4, len(t)) * np.where(left + t < 10, 5, 1)
    plain = ow.ReplayBuffer(**options)
    plain.extend(steps)
    with ow.SharedReplay(**options, shards=2) as replay:
        replay.extend(steps)
        first = replay.draw(5000)
        ids = np.zeros(len(t), int)
        ids[first.value["row"]] = first.ids
        sizes = np.bincount(ids % 2)
        assert len(set(ids)) == len(t) and sizes.max() > 3 * sizes.min() > 0, sizes
        if alpha is not None:
            priorities[3] = 0
            for _ in range(2):  # The second time, each shard hears of the other's priorities.
                replay.update_priorities(ids, priorities)
                replay.flush()
            plain.update_priorities(steps["row"], priorities)
        masses = np.ones(len(t)) if alpha is None else priorities**alpha
        reference = plain.draw(50_000, beta=0.4)
        weights = np.zeros(len(t))
        weights[reference.ids] = reference.weights

        for length in (None, 5):
            chances = masses * (left >= (length or 1))
            loop = replay.draws(256, beta=0.4, length=length, n_step=ow.NStep(2, 0.5))
            rows = []
            for drawn in (next(loop) for _ in range(draws)):
                rows.append(drawn.value["row"].reshape(256, -1)[:, 0])
                np.testing.assert_array_equal(drawn.ids, ids[rows[-1]])
                np.testing.assert_allclose(drawn.weights, weights[rows[-1]], rtol=1e-5)
                discounts = np.where(left[drawn.value["row"]] > 1, 0.25, 0.5)
                np.testing.assert_array_equal(drawn.discounts, discounts)
            for part in (np.array(rows), np.array(rows)[:, :128]):  # Any slice of a draw is fair.
                counts = np.bincount(part.ravel(), minlength=len(t))
                deviations = chi_squared(counts, chances / chances.sum())
                assert abs(deviations) < 4, (alpha, length, deviations)

        if alpha is not None:  # A new step in either shard gets the highest priority of both.
            replay.extend({key: rows[[0, 40]] for key, rows in steps.items()} | {"t": [-1, -1]})
            drawn = replay.draw(5000)
            least = masses[masses > 0].min()
            np.testing.assert_allclose(
                drawn.weights[drawn.value["t"] < 0], least / masses.max(), 1e-5
            )
        return {
            row.node_id
            for shard in replay._parts.shards
            for row in shard.steps.stats().processes
            if row.received
        }


if __name__ == "__main__":
    ray.init(os.environ.get("RAY_ADDRESS", "local"))
    for alpha in (0.7, None):
        nodes = check(alpha, draws=400)
        assert len(nodes) == min(2, len(ray.nodes()))
    print(f"chances and weights agree, with shards on {len(nodes)} nodes")
