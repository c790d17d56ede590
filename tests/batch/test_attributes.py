"""A container keeps its attributes through every helper."""

import pickle
from collections import OrderedDict, UserDict, defaultdict, namedtuple

import numpy as np
import pytest

import obswire as ow
from obswire._memory.native import private_buffer
from obswire._tree.tree import leaves
from obswire._wire import native as wire


class Slotted(dict):
    __slots__ = ("tag",)


class Named(dict):
    def __init__(self, name, **contents):
        super().__init__(contents)
        self.name = name


class Defaults(defaultdict):
    pass


class Listed(list):
    pass


class Pair(namedtuple("Pair", "left right")):
    pass


class Mirrored(dict):
    """It has an attribute for each key, and one that it works out from them."""

    def __init__(self, contents, tag=None):
        super().__init__(contents)
        vars(self).update(contents, rows=np.shape(contents["x"]), tag=tag)


KINDS = [
    lambda x: OrderedDict(x=x),
    lambda x: UserDict(x=x),
    lambda x: Slotted(x=x),
    lambda x: Named("agent", x=x),
    lambda x: Defaults(list, x=x),
    lambda x: Listed([x]),
    lambda x: Pair(x, None),
    lambda x: Mirrored({"x": x}),
]


def through_to_torch(make):
    pytest.importorskip("torch")
    return ow.to_torch(make(np.ones(3)))


def through_reply(make):
    draft = wire.Unstacker(make(np.ones((2, 3))), 2).row(1)
    draft.write(message := private_buffer(draft.size))
    return wire.decode(message)


def through_replay(make):
    replay = ow.ReplayBuffer(steps=4)
    for _ in range(2):
        replay.append(make(np.ones(())))
    return pickle.loads(pickle.dumps(replay)).sample(3)


HELPERS = [
    lambda make: ow.stack([make(np.ones(())) for _ in range(3)]),
    lambda make: ow.concat([{"t": np.ones(n), "v": make(np.ones(n))} for n in (3, 0)])["v"],
    lambda make: ow.Batch.from_buffer(wire.encode(make(np.ones(3)))).copy(),
    lambda make: ow.Sequences(make(np.ones(6)), None, [3, 3]).split(2)[1].steps,
    through_to_torch,
    through_reply,
    through_replay,
]


def tagged(kind, x, tag):
    container = kind(x)
    container.tag = tag
    return container


@pytest.mark.parametrize("helper", HELPERS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_class_and_the_attributes_are_kept(helper, kind):
    tag, model = {"version": [2]}, kind(np.ones(3))
    found = helper(lambda x: tagged(kind, x, tag))
    assert type(found) is type(model)
    if not (isinstance(model, defaultdict) and helper in (HELPERS[2], *HELPERS[-2:])):
        assert found.tag == tag  # Python's own pickle of a defaultdict has no attributes.
        assert found.tag["version"] is not tag["version"]
    assert next(leaves(found))[1].tolist() == [1, 1, 1]
    for name in "name", "rows", "default_factory":
        assert getattr(found, name, None) == getattr(model, name, None)


@pytest.mark.parametrize("kind", KINDS)
def test_items_that_differ_in_an_attribute_are_refused(kind):
    first, same, other = (tagged(kind, 1.0, np.arange(n)) for n in (2, 2, 3))
    assert ow.stack([first, same]).tag.tolist() == [0, 1]
    with pytest.raises(ow.ShapeError, match=r"item 2: .* attributes \['tag'\]"):
        ow.stack([first, same, other])
    replay = ow.ReplayBuffer(steps=4)
    replay.append(first)
    with pytest.raises(ow.ShapeError, match=r"attributes \['tag'\]"):
        replay.append(other)


def test_out_keeps_its_own_attributes():
    out = OrderedDict(x=np.zeros(1))
    assert ow.stack([tagged(KINDS[0], 1.0, "a")], out=out) is out
    assert (out["x"].tolist(), vars(out)) == ([1], {})


def test_a_module_that_converts_old_versions_loads_its_own_state():
    torch = pytest.importorskip("torch")

    class Scale(torch.nn.Module):
        _version = 2

        def __init__(self, scale):
            super().__init__()
            self.register_buffer("scale", torch.tensor(scale))

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata.get("version", 1) < 2:
                state[prefix + "scale"] = state[prefix + "scale"].exp()
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    state = Scale(2.0).state_dict()
    for found in ow.to_torch(state), ow.Batch.from_buffer(wire.encode(state)).to_torch():
        (module := Scale(0.0)).load_state_dict(found)
        assert module.scale == 2
