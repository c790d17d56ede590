"""Whatever its options, a buffer gives what a plain list of its steps would."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import obswire as ow
from obswire._replay import tables

STACK = 3
DRAWS = 400


def palette():
    """A few frames of 1 KiB, from black to pure noise, so that equal ones occur by chance."""
    frames = np.random.default_rng(0).integers(256, size=(24, 32, 32), dtype=np.uint8)
    for index, frame in enumerate(frames):
        frame[index * 3 // 2 :] = 0
    return frames


FRAMES = palette()
OPTIONS = st.fixed_dictionaries(
    {
        "alpha": st.sampled_from([0.5, None, 1.0, 0.0]),
        "order": st.sampled_from([("episode", "t"), ("episode", "t"), None]),
        "next_of": st.sampled_from([None, {"next_obs": "obs"}]),
        "compress": st.booleans(),
        "dtypes": st.sampled_from([None, {"reward": "f4"}, {"obs": "u1", "next_obs": "u1"}]),
    }
)
LIMITS = st.sampled_from(
    [{"steps": steps} for steps in (9, 1, 2, 20)]
    + [{"max_bytes": 42_000}, {"max_bytes": 60_000}, {"steps": 12, "max_bytes": 45_000}]
)
PRIORITIES = st.sampled_from([1, 2.0, 0, 3.5])


@dataclass
class Move:
    actor: int
    frame: int
    event: str
    reward: object
    priority: float


MOVES = st.builds(
    Move,
    st.integers(0, 2),
    st.integers(0, len(FRAMES) - 1),
    st.sampled_from(["step"] * 12 + ["end", "end", "vanish", "lost", "late", "late", "wide"]),
    st.sampled_from([1, 0, -2, 1, None, np.int8(3), 0.1, np.float32(0.25)]),
    PRIORITIES,
)


class World:
    """Actors whose steps can be lost or come late, and whose last `next_obs` can be None."""

    def __init__(self, axis, name):
        self._axis, self._name = axis, name
        self._episodes, self._playing, self._late = 0, {}, []

    def steps(self, moves):
        """The steps that arrive, each with its priority."""
        arrived, self._late = self._late, []
        for move in moves:
            step = self._step(move)
            if move.event == "late":
                self._late.insert(0, (step, move.priority))
            elif move.event != "lost":
                arrived.insert(0 if move.frame == 5 else len(arrived), (step, move.priority))
        return arrived

    def _step(self, move):
        if move.actor not in self._playing:
            self._episodes += 1
            self._playing[move.actor] = (self._name(self._episodes), -1, [move.actor] * STACK)
        episode, t, frames = self._playing.pop(move.actor)
        following = [*frames[1:], move.frame]
        has_ended = move.event in ("end", "vanish")
        if not has_ended:
            self._playing[move.actor] = (episode, t + 1, following)
        next_obs = np.stack(FRAMES[following], self._axis)
        return {
            "episode": episode,
            "t": np.int8(t) if t < 2 else t,
            "obs": np.stack(FRAMES[frames], self._axis),
            "next_obs": {"vanish": None, "wide": next_obs.astype("i2")}.get(move.event, next_obs),
            "reward": move.reward,
            "terminated": has_ended,
        }


class Model:
    """The steps and priorities that a buffer should hold, by id."""

    def __init__(self, alpha, rounds_rewards):
        self.alpha, self.rounds_rewards = alpha, rounds_rewards
        self.steps, self.priorities, self.added, self.highest = {}, {}, 0, None

    def add(self, step, priority):
        if self.rounds_rewards and step["reward"] is not None:
            step = step | {"reward": np.float32(step["reward"])}
        self.steps[self.added] = step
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

    def weight(self, id_, beta):
        masses = [mass for mass in map(self.mass, self.steps) if mass]
        largest = (len(self.steps) * min(masses) / sum(masses)) ** -beta
        return (len(self.steps) * self.mass(id_) / sum(masses)) ** -beta / largest

    def window(self, id_, most):
        by_key = {(step["episode"], int(step["t"])): step for step in self.steps.values()}
        window = [self.steps[id_]]
        while (
            len(window) < most
            and (key := (window[0]["episode"], int(window[-1]["t"]) + 1)) in by_key
        ):
            window.append(by_key[key])
        return window

    def n_step(self, step, n_step):
        """The transition that begins at `step`, and its discount."""
        (id_,) = (id_ for id_, held in self.steps.items() if held is step)
        window = self.window(id_, n_step.n)
        reward = sum(n_step.gamma**k * float(s["reward"] or 0) for k, s in enumerate(window))
        last = {key: window[-1][key] for key in n_step.last}
        return step | last | {"reward": reward}, n_step.gamma ** len(window)


class Machine(RuleBasedStateMachine):
    @initialize(
        options=OPTIONS,
        limits=LIMITS,
        axis=st.sampled_from([0, -1, 1]),
        framed=st.sampled_from([("obs", "next_obs"), ("obs",), ()]),
        name=st.sampled_from([int, lambda number: "e" * (number // 3) + str(number)]),
    )
    def make(self, options, limits, axis, framed, name):
        self.options, self.limits = options, limits
        frames = dict.fromkeys(framed, axis)
        if "max_bytes" in limits and options["compress"] and not framed:
            self.limits = limits | {"max_bytes": limits["max_bytes"] + 5000}
        self.replay = ow.ReplayBuffer(**options, **self.limits, frames=frames, seed=0)
        self.model = Model(options["alpha"], "reward" in (options["dtypes"] or ()))
        self.world = World(axis, name)

    @rule(
        moves=st.lists(MOVES, min_size=1, max_size=25),
        way=st.sampled_from(["columns", "append", "list", "iterator"]),
        prioritize=st.booleans(),
    )
    def add(self, moves, way, prioritize):
        arrived = self.world.steps(moves)
        if not arrived:
            return
        steps, priorities = map(list, zip(*arrived, strict=True))
        if not prioritize or self.model.alpha is None:
            priorities = None
        each = list(zip(steps, priorities or [None] * len(steps), strict=True))
        if way == "append":
            for step, priority in each:
                self.replay.append(step, priority=priority)
        else:
            given = {"columns": ow.stack, "list": list, "iterator": iter}[way](steps)
            self.replay.extend(given, priorities=priorities)
        before = len(self.model.steps)
        for step, priority in each:
            self.model.add(step, priority)
        most = min(before + len(steps), self.limits.get("steps", np.inf))
        assert 1 <= len(self.replay) <= most
        assert len(self.replay) == most or "max_bytes" in self.limits
        self.model.keep(len(self.replay))

    @precondition(lambda self: self.model.steps and self.model.alpha is not None)
    @rule(changes=st.lists(st.tuples(st.integers(1, 25), PRIORITIES), max_size=8))
    def update(self, changes):
        ids = [max(0, self.model.added - age) for age, _ in changes]
        priorities = [priority for _, priority in changes]
        self.replay.update_priorities(ids, priorities)
        for id_, priority in zip(ids, priorities, strict=True):
            self.model.update(id_, priority)

    @rule(protocol=st.sampled_from([4, 5]))
    def pickle(self, protocol):
        original, self.replay = self.replay, pickle.loads(pickle.dumps(self.replay, protocol))
        assert (len(original), original.nbytes) == (len(self.replay), self.replay.nbytes)
        if any(map(self.model.mass, self.model.steps)):
            np.testing.assert_array_equal(original.draw(20).ids, self.replay.draw(20).ids)

    @precondition(lambda self: self.model.steps)
    @rule(fault=st.sampled_from(["repeat", "shape", "priority"]), as_columns=st.booleans())
    def add_a_wrong_step(self, fault, as_columns):
        held = self.model.steps[self.model.added - 1]
        steps = [held | {"t": 1000}, held | {"t": 1001, "reward": 0.5}]
        priorities = None
        if fault == "repeat" and self.options["order"]:
            steps.append(held)
        elif fault == "priority":
            priorities = [1, -1]
        else:
            steps = [step | {"obs": held["obs"][1:]} for step in steps]
        with pytest.raises(ValueError, match=r"two steps have|priorities|has shape"):
            self.replay.extend(ow.stack(steps) if as_columns else steps, priorities=priorities)

    @precondition(lambda self: self.model.steps and self.options["order"])
    @rule(n=st.none() | st.integers(1, 4), length=st.none() | st.integers(1, 5))
    def draw_windows(self, n, length):
        self.check_draw(n and ow.NStep(n, 0.5), length)

    @invariant()
    def holds_the_steps_of_the_model(self):
        assert len(self.replay) == len(self.model.steps)
        assert self.replay.nbytes <= self.limits.get("max_bytes", np.inf)
        self.check_draw(None, None)

    def check_draw(self, n_step, length):
        windows = {id_: self.model.window(id_, length or 1) for id_ in self.model.steps}
        starts = {i for i, w in windows.items() if len(w) == (length or 1) and self.model.mass(i)}
        if not starts:
            with pytest.raises(ow.Empty):
                self.replay.draw(1, n_step=n_step, length=length)
            return
        drawn = self.replay.draw(DRAWS, beta=0.4, n_step=n_step, length=length)
        ids, rows = np.unique(drawn.ids, return_index=True)
        assert set(ids) <= starts
        assert set(ids) == starts or len(starts) > 12
        for id_, row in zip(ids, rows, strict=True):
            assert drawn.weights[row] == pytest.approx(self.model.weight(id_, 0.4))
            for place, step in enumerate(windows[id_]):
                at = row if length is None else (row, place)
                if n_step:
                    step, discount = self.model.n_step(step, n_step)
                    assert drawn.discounts[at] == discount
                for key, leaves in drawn.value.items():
                    if step[key] is None or leaves is None:
                        assert not np.any(step[key]) and (leaves is None or not leaves[at].any())
                    elif n_step and key == "reward":
                        assert leaves[at] == pytest.approx(step[key], abs=1e-6)
                    else:
                        assert np.array_equal(leaves[at], step[key]), key


@pytest.mark.filterwarnings("ignore:The replay buffer is widening")
def test_a_buffer_equals_a_plain_model(monkeypatch):
    # Small segments and chunks make these small buffers take the paths of large ones.
    monkeypatch.setattr(tables, "_SEGMENT_BYTES", 4096)
    monkeypatch.setattr(tables, "_CHUNK_BYTES", 20_000)
    run_state_machine_as_test(Machine, settings=settings(max_examples=100, stateful_step_count=15))
