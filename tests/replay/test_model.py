"""Whatever its options, a buffer gives what a plain list of its steps would."""

import copy
import pickle
import uuid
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
from obswire._replay import layout, tables
from replay.model import Model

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
        "order": st.sampled_from([("episode", "t"), (["run", "episode"], "t"), None]),
        "next_of": st.sampled_from([None, {"next_obs": "obs"}]),
        "compress": st.booleans(),
        "dtypes": st.sampled_from([None, {"reward": "f4"}, {"obs": "u1", "next_obs": "u1"}]),
        "fill": st.sampled_from([None, {"reward": 0}, {"next_obs": 3, "reward": -1}]),
        "optional": st.sampled_from([None, "info"]),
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
    st.sampled_from(
        ["step"] * 12 + ["end", "cut", "note", "note", "vanish", "lost", "late", "late", "wide"]
    ),
    st.sampled_from([1, 0, -2, 1, None, np.int8(3), 0.1, np.float32(0.25)]),
    PRIORITIES,
)


class World:
    """Actors whose steps can be lost or come late, and whose last `next_obs` can be None.

    After a step that is cut short, the times of its episode go on.
    """

    def __init__(self, axis, name, has_notes):
        self._axis, self._name, self._has_notes = axis, name, has_notes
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
        has_note = self._has_notes and move.event == "note"
        return {
            "run": uuid.UUID(int=1),
            "episode": episode,
            "t": np.int8(t) if t < 2 else t,
            "obs": np.stack(FRAMES[frames], self._axis),
            "next_obs": {"vanish": None, "wide": next_obs.astype("i2")}.get(move.event, next_obs),
            "reward": move.reward,
            "terminated": has_ended,
            "truncated": move.event == "cut",
            "info": {move.actor: {move.frame % 2: t}} if has_note else {},
        }


def as_columns(steps):
    """Those that are uneven are object arrays."""
    uneven = ["info", "episode"]
    columns = ow.stack([{k: v for k, v in step.items() if k not in uneven} for step in steps])
    return columns | {key: np.fromiter((step[key] for step in steps), object) for key in uneven}


class Machine(RuleBasedStateMachine):
    @initialize(
        options=OPTIONS,
        limits=LIMITS,
        axis=st.sampled_from([0, -1, 1]),
        framed=st.sampled_from([("obs", "next_obs"), ("obs",), ()]),
        name=st.sampled_from(
            [
                int,
                float,
                lambda number: 2 ** (20 * number % 127) + number,
                lambda number: "e" * (number // 3) + str(number),
            ]
        ),
    )
    def make(self, options, limits, axis, framed, name):
        self.options, self.limits = options, limits
        frames = dict.fromkeys(framed, axis)
        if "max_bytes" in limits and options["compress"] and not framed:
            self.limits = limits | {"max_bytes": limits["max_bytes"] + 5000}
        self.new_replay = lambda: ow.ReplayBuffer(**options, **self.limits, frames=frames, seed=0)
        self.replay, self.model = self.new_replay(), Model(options)
        self.world = World(axis, name, options["optional"])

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
        try:
            if way == "append":
                for step, priority in each:
                    self.replay.append(step, priority=priority)
            else:
                given = {"columns": as_columns, "list": list, "iterator": iter}[way](steps)
                self.replay.extend(given, priorities=priorities)
        except ow.CapacityError as error:  # A wide step is too much for these small budgets.
            assert "drop about" in str(error) or "a buffer of one such step" in str(error)
            if not len(self.replay):
                return
            ring = self.replay._table.ring
            steps = each = each[: ring.first_id + ring.length - self.model.added]
            assert not each or way in ("append", "iterator")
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

    @rule(protocol=st.sampled_from([4, 5, None]))
    def pickle(self, protocol):
        original = self.replay
        self.replay = (
            pickle.loads(pickle.dumps(original, protocol)) if protocol else copy.deepcopy(original)
        )
        assert (len(original), original.nbytes) == (len(self.replay), self.replay.nbytes)
        if any(map(self.model.mass, self.model.steps)):
            np.testing.assert_array_equal(original.draw(20).ids, self.replay.draw(20).ids)

    @precondition(lambda self: "max_bytes" not in self.limits and self.model.alpha is None)
    @rule()
    def move_to_a_new_buffer(self):
        old, self.replay, model = self.replay, self.new_replay(), Model(self.options)
        self.replay.extend(old)
        for step in self.model.steps.values():
            model.add(step, None)
        self.model = model

    @precondition(lambda self: self.model.steps)
    @rule(
        fault=st.sampled_from(["repeat", "shape", "priority"]),
        give=st.sampled_from([list, as_columns]),
    )
    def add_a_wrong_step(self, fault, give):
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
            self.replay.extend(give(steps), priorities=priorities)

    @precondition(lambda self: self.model.steps and self.options["order"])
    @rule(n=st.none() | st.integers(1, 4), length=st.none() | st.integers(1, 5))
    def draw_windows(self, n, length):
        self.model.check_draw(self.replay, DRAWS, n and ow.NStep(n, 0.5), length)

    @precondition(lambda self: self.model.steps and self.options["order"])
    @rule(n=st.none() | st.integers(1, 4), length=st.integers(1, 5))
    def draw_padded_windows(self, n, length):
        self.model.check_draw(self.replay, DRAWS, n and ow.NStep(n, 0.5), length, pad=True)

    @invariant()
    def holds_the_steps_of_the_model(self):
        assert len(self.replay) == len(self.model.steps)
        assert self.replay.nbytes <= self.limits.get("max_bytes", np.inf)
        self.model.check_steps(self.replay)
        self.model.check_draw(self.replay, DRAWS)


@pytest.mark.filterwarnings("ignore:The replay buffer is widening")
@pytest.mark.parametrize("runs", [20, pytest.param(600, marks=pytest.mark.exhaustive)])
def test_a_buffer_equals_a_plain_model(runs, monkeypatch):
    # Small segments and chunks make these small buffers take the paths of large ones.
    monkeypatch.setattr(tables, "_SEGMENT_BYTES", 4096)
    monkeypatch.setattr(layout, "_CHUNK_BYTES", range(150_000, 150_000))
    run_state_machine_as_test(Machine, settings=settings(max_examples=runs, stateful_step_count=15))
