"""A replay buffer in plain Python, and the comparison of a real one with it."""

import uuid

import numpy as np
import pytest

import obswire as ow

ENDS = ("terminated", "truncated")
LAST = ("next_obs", *ENDS)


def same(got, expected):
    """Whether two steps have equal values. A key that one lacks counts as None."""
    if isinstance(expected, dict):
        keys = isinstance(got, dict) and got.keys() | expected.keys()
        return keys is not False and all(same(got.get(key), expected.get(key)) for key in keys)
    if got is None or expected is None:
        return got is expected
    return np.array_equal(got, expected)


def row(value, at):
    """One step of a batch of dicts."""
    if isinstance(value, dict):
        return {key: row(part, at) for key, part in value.items()}
    return None if value is None else value[at]


def is_padding(step):
    """Whether each leaf is zeros, or None where it may be."""
    if isinstance(step, dict):
        return all(map(is_padding, step.values()))
    if isinstance(step, str | uuid.UUID):
        return step in ("", uuid.UUID(int=0))
    return step is None or not np.any(step)


def as_stored(step, options):
    """`step` as a buffer with `options` gives it back."""
    step = dict(step)
    for key, fill in (options.get("fill") or {}).items():
        if step[key] is None:
            step[key] = np.full_like(step["obs"], fill) if key == "next_obs" else fill
    if "reward" in (options.get("dtypes") or ()) and step["reward"] is not None:
        step["reward"] = np.float32(step["reward"])
    return step


def transition(window, gamma):
    reward = sum(gamma**k * float(step["reward"] or 0) for k, step in enumerate(window))
    return window[0] | {key: window[-1][key] for key in LAST} | {"reward": reward}


def assert_is_step(got, expected, is_summed):
    if is_summed:
        assert got["reward"] == pytest.approx(expected["reward"], abs=1e-6)
        got = got | {"reward": expected["reward"]}
    if expected["next_obs"] is not None and np.ndim(got["next_obs"]) == 0:
        # While every step has had None there, nothing shows the shape of a fill.
        got = got | {"next_obs": np.full_like(got["obs"], got["next_obs"])}
    assert same(got, expected), (got, expected)


class Model:
    """The steps and priorities that a buffer should hold, by id."""

    def __init__(self, options, first_id=0):
        self.options, self.alpha = options, options["alpha"]
        self.steps, self.priorities, self.added, self.highest = {}, {}, first_id, None

    def add(self, step, priority):
        self.steps[self.added] = as_stored(step, self.options)
        self.priorities[self.added] = self.highest or 1
        if priority is not None:
            self.update(self.added, priority)
        self.added += 1

    def update(self, id_, priority):
        if id_ in self.steps:
            self.priorities[id_] = priority
            self.highest = max(priority, self.highest or 0)

    def keep(self, count):
        self.steps = dict(list(self.steps.items())[len(self.steps) - count :])

    def mass(self, id_):
        if self.alpha is None:
            return 1
        return self.priorities[id_] ** self.alpha if self.priorities[id_] else 0

    def windows(self, most):
        """For each id, the ids of up to `most` steps in a row."""

        def key(step, later):
            return step["run"], step["episode"], int(step["t"]) + later

        by_key = {key(step, 0): id_ for id_, step in self.steps.items()}
        windows = {id_: [id_] for id_ in self.steps}
        for window in windows.values():
            while len(window) < most:
                last = self.steps[window[-1]]
                if any(last[end] for end in ENDS) or key(last, 1) not in by_key:
                    break
                window.append(by_key[key(last, 1)])
        return windows

    def check_steps(self, replay):
        for got, expected in zip(replay, self.steps.values(), strict=True):
            assert_is_step(got, expected, False)

    def check_draw(self, replay, count, n_step=None, length=None, pad=False):
        sequences, least = self.windows(length or 1), 1 if pad else length or 1
        starts = {i for i, ids in sequences.items() if len(ids) >= least and self.mass(i)}
        if not starts:
            with pytest.raises(ow.Empty):
                replay.draw(1, n_step=n_step, length=length, pad=pad)
            return
        drawn = replay.draw(count, beta=0.4, n_step=n_step, length=length, pad=pad)
        assert pad or drawn.mask is None
        ids, rows = np.unique(drawn.ids, return_index=True)
        assert set(ids) <= starts
        assert set(ids) == starts or 32 * len(starts) > count
        masses = [mass for mass in map(self.mass, self.steps) if mass]
        windows = self.windows(n_step.n if n_step else 1)
        for start, index in zip(ids, rows, strict=True):
            weight, largest = (
                (len(self.steps) * mass / sum(masses)) ** -0.4
                for mass in (self.mass(start), min(masses))
            )
            assert drawn.weights[index] == pytest.approx(weight / largest)
            if pad:
                real = len(sequences[start])
                assert drawn.mask[index].tolist() == [place < real for place in range(length)]
                for place in range(real, length):
                    assert is_padding(row(drawn.value, (index, place)))
                    assert not n_step or drawn.discounts[index, place] == 0
            for place, id_ in enumerate(sequences[start]):
                at, expected = index if length is None else (index, place), self.steps[id_]
                if n_step:
                    expected = transition([self.steps[i] for i in windows[id_]], n_step.gamma)
                    assert drawn.discounts[at] == n_step.gamma ** len(windows[id_])
                assert_is_step(row(drawn.value, at), expected, bool(n_step))
