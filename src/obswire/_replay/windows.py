"""`NStep`, and which columns of a layout it sums, takes from the last step, or stops at."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from obswire._errors import ShapeError
from obswire._replay.layout import TableLayout
from obswire._replay.native import Structure
from obswire._replay.options import checked_int, checked_real
from obswire._replay.structure import Found, find, look_up, walk
from obswire._tree.narrow_floats import widen

_PLURAL_ENDS = ("terminateds", "truncateds", "terminations", "truncations", "dones")
ENDS = ("terminated", "truncated", "done", *_PLURAL_ENDS)
_OTHER_ENDS = ("terminal", "terminals", "is_terminal", "is_last", "TimeLimit.truncated")
_TELL_OF_THE_END = frozenset([*ENDS, *_OTHER_ENDS, "timeout", "timeouts"])


@dataclass(frozen=True)
class NStep:
    """Asks `ReplayBuffer.draw` for n-step transitions.

    A drawn step's window is that step and its successors: `n` steps in a row, or fewer where the
    episode ends or the next step is not held.

    Example:
        >>> drawn = replay.draw(32, n_step=NStep(3, gamma=0.99))
        >>> step = drawn.value
        >>> target = step["reward"] + drawn.discounts * ~step["terminated"] * v(step["next_obs"])

    Attributes:
        n: The most steps in a window.
        gamma: The discount of one step, from 0 to 1.
        reward: The key that becomes the discounted sum over the window. None counts as 0.
        last: The keys that come from the window's last step. All others come from its first. By
            default they are those of `ends` and of `next_of`, those named `next`, `next_*` or
            `next.*`, and other flags of the end, such as `is_terminal` and `timeouts`.
        ends: A window stops after a step in which one of these keys is true. The steps may lack
            the default ones.
    """

    n: int
    gamma: float
    reward: Any = "reward"
    last: Sequence[Any] | None = None
    ends: Sequence[Any] = ENDS

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", checked_int(self.n, "n", least=1))
        object.__setattr__(self, "gamma", checked_real(self.gamma, "gamma"))
        object.__setattr__(self, "last", None if self.last is None else _as_keys(self.last))
        object.__setattr__(self, "ends", _as_keys(self.ends))
        if self.gamma > 1:
            raise ValueError(f"gamma={self.gamma!r} must be at most 1")
        if self.reward in (self.last or ()):
            raise ValueError(f"{self.reward!r} is summed as the reward, so it cannot be in last")


def _as_keys(given: Any) -> tuple[Any, ...]:
    if isinstance(given, tuple | list | set):
        return tuple(given)
    return () if given is None else (given,)


@dataclass(frozen=True)
class NStepPlan:
    """What an `NStep` does with the columns of one layout.

    Attributes:
        summed: The reward's part, and each part in it.
        extra_axes: How many axes of length 1 the discounts need to line up with the reward.
    """

    rewards: Sequence[int]
    summed: frozenset[Structure]
    lasts: frozenset[int]
    extra_axes: int


def end_columns(layout: TableLayout, ends: Sequence[Any]) -> list[int]:
    """The columns of `ends` that a window stops at."""
    if ends not in layout.ends:
        layout.ends[ends] = [index for key in ends for index in _end_columns(layout, key)]
    return layout.ends[ends]


def plan(layout: TableLayout, n_step: NStep) -> NStepPlan:
    key = n_step.reward, n_step.last, n_step.ends
    if key not in layout.plans:
        layout.plans[key] = _plan(layout, n_step)
    found: NStepPlan = layout.plans[key]
    return found


def _end_columns(layout: TableLayout, key: Any) -> list[int]:
    structure = layout.structure
    found = look_up(structure, key) if key in ENDS else find(structure, key, "NStep(ends=)")
    columns = [] if found is None else found.leaf_columns
    for index in columns:
        field = layout.fields[index]
        if widen(field.dtype).kind not in "biuf" or layout.cells[index] != field:
            raise ShapeError(
                f"{field.name} has dtype {field.dtype} and shape {field.shape}, so it cannot say "
                "where a window ends: make it a bool, or leave it out of NStep(ends=)"
            )
    return columns


def _plan(layout: TableLayout, n_step: NStep) -> NStepPlan:
    reward = _find_whole(layout, n_step.reward, "NStep(reward=)")
    for field in (layout.fields[index] for index in reward.leaf_columns):
        if widen(field.dtype).kind not in "biuf":
            raise ShapeError(
                f"NStep cannot sum {field.name}, of dtype {field.dtype}: name a reward"
            )
    if n_step.last is None:
        lasts = _default_lasts(layout, n_step)
    else:
        lasts = [_find_whole(layout, key, "NStep(last=)") for key in n_step.last]
    # The discounts are multiplied by the first flag of the end, and then added to the reward.
    factors = reward.leaf_columns + end_columns(layout, n_step.ends)[:1]
    return NStepPlan(
        rewards=reward.leaf_columns,
        summed=frozenset(part for _, part in walk(reward.part)),
        lasts=frozenset(index for found in lasts for index in found.columns),
        extra_axes=min((len(layout.fields[index].shape) for index in factors), default=0),
    )


def _find_whole(layout: TableLayout, key: Any, option: str) -> Found:
    """The part at `key`, if it can come from other steps than the rest of its container does."""
    found = find(layout.structure, key, option)
    if any(parent.is_nullable for parent in found.parents):
        raise ShapeError(
            f"NStep needs {key!r} of each step, but it lies in a part that some have None for: "
            f"name that whole part in {option}, or give it a value with fill="
        )
    return found


def _default_lasts(layout: TableLayout, n_step: NStep) -> list[Found]:
    named = list(_named_parts(Found(layout.structure, 0)))
    nexts = [found for name, found in named if re.match(r"next($|[_.])", name)]
    nexts += [_find_whole(layout, key, "NStep(last=)") for key in layout.options.next_of]
    ends = [found for name, found in named if name in _TELL_OF_THE_END]
    ends += [_find_whole(layout, key, "NStep(last=)") for key in n_step.ends if key not in ENDS]
    if not nexts:
        _check_no_next_state(layout, [*ends, find(layout.structure, n_step.reward, "reward")])
    return nexts + ends


def _named_parts(found: Found) -> Iterator[tuple[str, Found]]:
    """The parts below `found` that have a name, and lie in no nullable one."""
    if found.part.node is not None and not found.part.is_nullable:
        for index, name in enumerate(found.part.node.names):
            if isinstance(name, str):
                yield name, found.child(index)
            yield from _named_parts(found.child(index))


def _check_no_next_state(layout: TableLayout, known: Sequence[Found]) -> None:
    """Raise if two parts look like a state and the next one, such as `obs` and `new_obs`."""
    step = Found(layout.structure, 0)
    taken = {*(layout.order or ()), *(index for found in known for index in found.columns)}
    shapes = {}
    for index, name in enumerate(step.part.node.names if step.part.node else ()):
        if (columns := step.child(index).leaf_columns) and taken.isdisjoint(columns):
            shapes[name] = [layout.fields[column].shape for column in columns]
    for one, other in combinations(shapes, 2):
        are_named_alike = str(one) in str(other) or str(other) in str(one)
        are_arrays = any(shape not in ((), (1,)) for shape in shapes[one])
        if shapes[one] == shapes[other] and (are_named_alike or are_arrays or type(one) is int):
            raise ShapeError(
                f"NStep cannot tell whether {one!r} or {other!r} is the next state: name the keys "
                "that come from a window's last step in NStep(last=)"
            )
