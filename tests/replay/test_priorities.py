"""Prioritized draws: their chances, their weights, and ids that outlive their steps."""

import numpy as np
import pytest

import obswire as ow


def prioritized(priorities, **options):
    """A buffer in which each step is its own id."""
    replay = ow.ReplayBuffer(**{"steps": len(priorities), "alpha": 1, "seed": 0} | options)
    replay.extend(np.arange(len(priorities)), priorities=priorities)
    return replay


def weights(replay, beta=1.0):
    """The weight of each step that can be drawn, by its id."""
    drawn = replay.draw(5000, beta=beta)
    np.testing.assert_array_equal(drawn.value, drawn.ids)
    return dict(zip(drawn.ids.tolist(), drawn.weights.tolist(), strict=True))


def test_shares_and_weights_follow_the_priorities():
    replay = prioritized([1, 2, 5])
    shares = np.bincount(replay.sample(200_000)) / 200_000
    np.testing.assert_allclose(shares, [1 / 8, 2 / 8, 5 / 8], atol=0.004)
    assert weights(replay) == pytest.approx({0: 1, 1: 0.5, 2: 0.2})


@pytest.mark.parametrize("size", [7, 8, 9, 65, 600, 5000])
def test_every_size_of_tree_draws_in_proportion(size):
    priorities = np.random.default_rng(0).integers(4, size=size + size // 3) ** 2
    replay = prioritized(priorities, steps=size, alpha=0.5)
    masses = np.sqrt(priorities) * (np.arange(len(priorities)) >= size // 3)
    counts = np.bincount(replay.draw(400_000).ids, minlength=len(masses))
    expected = masses / masses.sum() * 400_000
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()


def test_weights_are_relative_to_the_whole_buffer_and_not_to_the_draw():
    drawn = prioritized([1e-8, 4, 4], alpha=0.5).draw(4, beta=0.5)
    assert 0 not in drawn.ids
    np.testing.assert_allclose(drawn.weights, (1e-4 / 2) ** 0.5, rtol=1e-6)


def test_sums_do_not_drift():
    replay, rng = prioritized(np.ones(8), steps=1000), np.random.default_rng(0)
    for _ in range(10_000):
        replay.update_priorities(rng.integers(8, size=100), 10 ** rng.uniform(-6, 6, size=100))
    replay.update_priorities(range(8), [0, 0, 0, 0, 0, 1e-6, 0, 0])
    assert weights(replay) == {5: 1}


def test_the_default_priority_is_the_highest_given_so_far():
    replay = ow.ReplayBuffer(steps=8, alpha=1, seed=0)
    replay.append(0)
    replay.append(1, priority=0.25)
    replay.append(2)
    replay.update_priorities([1, 1], [4, 2])
    replay.extend(np.array([3]))
    assert weights(replay) == {0: 1 / 4, 1: 1 / 8, 2: 1, 3: 1 / 16}


def test_the_default_priority_is_never_0():
    replay = prioritized([0])
    replay.append(1)
    assert set(replay.sample(20)) == {1}


def test_priorities_may_be_a_list_of_losses():
    torch = pytest.importorskip("torch")
    replay = prioritized([1, 1])
    replay.update_priorities([0, 1], list(torch.tensor([1.0, 2.0], requires_grad=True) * 2))
    assert weights(replay) == {0: 1, 1: 1 / 2}


def test_the_id_of_a_step_that_has_left_is_ignored():
    replay = prioritized([1, 1])
    replay.extend(np.array([2, 3, 4]))
    replay.update_priorities([0, 1, 2, 4], [0, 100, 100, 2])
    replay.append(5)
    assert weights(replay) == {4: 1, 5: 1}


@pytest.mark.parametrize("alpha", [0, 0.6])
def test_priority_zero_is_never_drawn(alpha):
    replay = prioritized([0, 3, 0], alpha=alpha)
    assert weights(replay) == {1: 1}
    replay.update_priorities([1], [0])
    with pytest.raises(ow.Empty, match="priority 0"):
        replay.sample(1)


def test_a_power_that_underflows_keeps_its_step_drawable():
    assert weights(prioritized([1e-200, 0], alpha=2)) == {0: 1}


def test_priorities_may_be_a_tensor_that_has_gradients():
    torch = pytest.importorskip("torch")
    replay = prioritized([1, 1])
    replay.update_priorities(torch.arange(2), torch.tensor([[1.0], [4.0]], requires_grad=True))
    replay.append(2, priority=torch.tensor(2.0))
    assert weights(replay) == {1: 0.5, 2: 1}


def test_a_uniform_buffer_draws_with_ids_and_equal_weights():
    replay = ow.ReplayBuffer(steps=3, seed=0)
    replay.extend(np.arange(5))
    assert weights(replay, beta=0.4) == {2: 1, 3: 1, 4: 1}
    assert replay.draw(1).discounts is None


def test_a_seed_gives_the_steps_that_numpy_would_pick():
    replay, rng = ow.ReplayBuffer(steps=1000, seed=7), np.random.default_rng(7)
    for count in (1, 2, 997):
        replay.extend(np.arange(len(replay), len(replay) + count))
        np.testing.assert_array_equal(replay.sample(33), rng.integers(len(replay), size=33))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r.append(0.5, priority=-1), ValueError, "priority is -1.0, but"),
        (lambda r: r.append(2, priority=np.inf), ValueError, "must be finite"),
        (lambda r: r.append(2, priority=1e300), ValueError, "too large to sum"),
        (lambda r: r.append(2, priority="1"), TypeError, "give numbers"),
        (lambda r: r.append(2, priority=[1, 2]), ow.ShapeError, "2 priorities for 1 step"),
        (lambda r: r.extend(np.ones(2), priorities=[9]), ow.ShapeError, "1 priorities for 2"),
        (lambda r: r.extend([], priorities=[9]), ow.ShapeError, "1 priorities for 0"),
        (lambda r: r.extend(range(2), priorities=[9]), ow.ShapeError, "1 priorities for 2"),
        (lambda r: r.extend(np.ones(2), priorities=[9, np.nan]), ValueError, r"ties\[1\] is nan"),
        (lambda r: r.update_priorities([0, 1], [9, -1]), ValueError, r"priorities\[1\] is -1"),
        (lambda r: r.update_priorities([0, 1], [9]), ow.ShapeError, "1 priorities for 2 ids"),
        (lambda r: r.update_priorities([0, 2], [9, 9]), ValueError, "ids runs from 0 to 2"),
        (lambda r: r.update_priorities([0, -1], [9, 9]), ValueError, "ids runs from -1"),
        (lambda r: r.update_priorities([0.5], [9]), TypeError, "give the ids of a draw"),
        (lambda r: r.draw(1, beta=-1), ValueError, "beta=-1"),
    ],
)
def test_a_refusal_changes_nothing(call, error, message):
    replay = prioritized([1, 2], steps=3)
    with pytest.raises(error, match=message):
        call(replay)
    replay.append(2)
    assert weights(replay) == {0: 1, 1: 0.5, 2: 0.5}
    assert replay.sample(1).dtype == np.int64


def test_an_iterator_must_have_a_step_for_each_priority():
    for count, message in [(1, "fewer"), (3, "more")]:
        with pytest.raises(ow.ShapeError, match=f"2 priorities, and the iterator has {message}"):
            prioritized([1]).extend(iter(range(count)), priorities=[1, 2])


def test_priorities_need_alpha():
    replay = ow.ReplayBuffer(steps=2)
    for call in (lambda: replay.append(0, priority=1), lambda: replay.update_priorities([0], [1])):
        with pytest.raises(ValueError, match="make it with alpha"):
            call()
    assert len(replay) == 0
