"""No way to write a batch is right at one size and silently different at another.

A form is a way to write some steps: what their fields hold, how each field's column is written,
and what is around the columns. Each is built with every number of steps and every length of axis
from 1 to 5. At one size, a call gives back those steps, refuses them, or gives something else.
"""

import itertools
import random
from collections import namedtuple
from functools import partial

import numpy as np
import pytest

import obswire as ow
from obswire._memory.native import private_buffer
from obswire._tree.tree import map_leaves
from obswire._wire import native as wire
from obswire._wire.replies import ReplyHistory

SIZES = list(itertools.product(range(1, 6), repeat=2))
Step = namedtuple("Step", "x y")
RIGHT, REFUSED, DIFFERENT = "right", "refused", "different"

# What a field holds in step `t`, given a maker of arrays and the length of their axes.
FIELDS = {
    "number": lambda new, n, t: new().item(),
    "vector": lambda new, n, t: new(n),
    "matrix": lambda new, n, t: new(n, n),
    "ragged": lambda new, n, t: new(n + t),
    "ragged rows": lambda new, n, t: new(n, 1 + t),
    "sometimes None": lambda new, n, t: None if t % 2 else new(n),
    "dict": lambda new, n, t: {"a": new(n)},
    "info": lambda new, n, t: {"a": new(n), "lives": new().item()},
    "list state": lambda new, n, t: [new(n), new(n)],
    "tuple state": lambda new, n, t: (new(n), new(n)),
    "list of numbers": lambda new, n, t: new(n).tolist(),
    "tuple of numbers": lambda new, n, t: tuple(new(n).tolist()),
}


def stacked(rows):
    try:
        return ow.stack(rows)
    except ow.ShapeError:
        return np.fromiter(rows, object)


COLUMNS = {"stacked": stacked, "list": list, "tuple": tuple}
AROUND = {
    "dict": lambda parts: dict(zip("xy", parts, strict=False)),
    "namedtuple": lambda parts: Step(*parts, *[None] * (2 - len(parts))),
    "tuple": tuple,
    "list": list,
}
# The second field, and how it is written. It is the evidence that a reader has.
BESIDE = [None, *itertools.product(["number", "vector"], COLUMNS)]
FORMS = list(itertools.product(FIELDS, [*COLUMNS, "steps"], BESIDE, AROUND))
random.Random(0).shuffle(FORMS)


def build(form, count, size, chance):
    """The batch, and the steps that it stands for."""
    field, style, beside, around = form
    fields = [field] if beside is None else [field, beside[0]]
    wrap = AROUND[around]

    def new(*shape):
        return chance.integers(2**30, size=shape).astype(float)

    columns = [[FIELDS[each](new, size, t) for t in range(count)] for each in fields]
    steps = [wrap(row) for row in zip(*columns, strict=True)]
    if style == "steps":
        return (tuple if beside and beside[1] == "tuple" else list)(steps), steps
    styles = [style] if beside is None else [style, beside[1]]
    return wrap([COLUMNS[s](column) for s, column in zip(styles, columns, strict=True)]), steps


def plain(part):
    if isinstance(part, dict):
        return {key: plain(child) for key, child in part.items()}
    if isinstance(part, list | tuple) or getattr(part, "dtype", None) == np.dtype(object):
        return (tuple if isinstance(part, tuple) else list)(map(plain, part))
    return None if part is None else np.asarray(part).tolist()


def steps_in(batch, form):
    """The steps of a batch that is written in `form`. This knows the form, and uses no rule."""
    _, style, beside, around = form
    if style == "steps":
        return list(batch)

    def rows(column, style):
        if style != "stacked" or isinstance(column, np.ndarray):
            return list(column)
        if isinstance(column, dict):
            parts = zip(*(rows(part, style) for part in column.values()), strict=True)
            return [dict(zip(column, row, strict=True)) for row in parts]
        return list(map(type(column), zip(*(rows(part, style) for part in column), strict=True)))

    styles = [style] if beside is None else [style, beside[1]]
    columns = batch.values() if isinstance(batch, dict) else batch
    return list(map(AROUND[around], zip(*map(rows, columns, styles), strict=True)))


def reply(make, form, history=None):
    batch, steps = make()
    unstacker, found = wire.Unstacker(batch, len(steps), history), []
    for index in range(len(steps)):
        draft = unstacker.row(index)
        draft.write(message := private_buffer(draft.size))
        found.append(wire.decode(message))
    return found, steps


def concat(make, form):
    (first, steps), (second, more) = make(), make()
    joined = ow.concat([first, second])
    try:
        return steps_in(joined, form), steps + more
    except (TypeError, ValueError):
        return None, steps


def extend(make, form, holds_a_step=False):
    batch, steps = make()
    replay = ow.ReplayBuffer(steps=8)
    held = make()[1][:holds_a_step]
    for step in held:
        replay.append(step)
    try:
        replay.extend(batch)
    except TypeError as error:  # as for an object array within a step
        raise ow.ShapeError(str(error)) from error
    return list(replay), held + steps


def sequences(make, form):
    batch, steps = make()
    padded, _ = ow.Sequences(batch, None, [len(steps)]).padded()
    columns = map_leaves(lambda leaf: None if leaf is None else leaf[0], padded)
    if isinstance(columns, np.ndarray):
        return list(columns), steps
    field, _, beside, around = form
    try:
        return steps_in(columns, (field, "stacked", beside and (None, "stacked"), around)), steps
    except (TypeError, ValueError):
        return None, steps


CALLS = {
    "reply": reply,
    "reply with a history": reply,
    "concat": concat,
    "first extend": extend,
    "later extend": partial(extend, holds_a_step=True),
    "Sequences": sequences,
}


def outcomes(name, form):
    chance, sizes = np.random.default_rng(0), random.Random(0).sample(SIZES, len(SIZES))
    call = partial(reply, history=ReplyHistory()) if "history" in name else CALLS[name]
    found = {}
    for count, size in sizes:
        if count == 1 and is_own_transpose(form):
            continue
        try:
            got, meant = call(partial(build, form, count, size, chance), form)
        except ow.ShapeError:
            found[count, size] = REFUSED
        else:
            found[count, size] = RIGHT if plain(got) == plain(meant) else DIFFERENT
    return found


def is_own_transpose(form):
    """Whether one step in this form, `[[x]]`, is also the list of that step."""
    field, style, beside, around = form
    inner = "list" if (field, style) == ("list of numbers", "stacked") else style
    return beside is None and {inner, around} <= {"list", "tuple"}


def is_dense(form):
    """Whether the manual promises that the form works at every size."""
    field, style, beside, around = form
    is_all_stacked = style == "stacked" and (beside is None or beside[1] == "stacked")
    return is_all_stacked and around in ("dict", "namedtuple") and field in ("vector", "dict")


def is_zip(form):
    """Whether it is `zip(*steps)` with a number in each step, which is promised too."""
    field, style, beside, _ = form
    has_shape = field in ("vector", "matrix", "dict", "info", "list state", "tuple state")
    return has_shape and style == "tuple" and beside == ("number", "tuple")


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "step", [3 * len(CALLS) + 1, pytest.param(1, marks=pytest.mark.exhaustive)]
)
def test_no_form_is_right_at_one_size_and_different_at_another(name, step):
    """The short run gives each call a sample of the forms, and the long one all of them."""
    faults = {}
    for form in FORMS[list(CALLS).index(name) % step :: step]:
        found = outcomes(name, form)
        kinds = set(found.values())
        is_promised = is_dense(form) or is_zip(form)
        if {RIGHT, DIFFERENT} <= kinds or (is_promised and kinds != {RIGHT}):
            faults[form] = {k: [s for s in sorted(found) if found[s] == k][:3] for k in kinds}
    assert not faults, "\n".join([str(len(faults)), *map(str, faults.items())])
