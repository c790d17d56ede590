"""Values to send, and a strict way to compare what arrives."""

import collections
import dataclasses
import enum
import fractions
import struct
import sys
import typing
import uuid

import numpy as np

Point = collections.namedtuple("Point", "x y")


class Colour(enum.IntEnum):
    RED = 1


class Phase(enum.Enum):
    EXPLORE = "explore"
    EXPLOIT = 2.5


class Keys(enum.Flag):
    LEFT = enum.auto()
    FIRE = enum.auto()


class Transition(typing.NamedTuple):
    obs: object
    reward: object = 0.0


@dataclasses.dataclass
class Record:
    obs: object
    info: object = None


@dataclasses.dataclass(frozen=True)
class Frozen:
    obs: object
    info: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    obs: object
    info: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlotted:
    obs: object
    info: object = None


@dataclasses.dataclass
class Mixed(Slotted):
    """It has both slots and a `__dict__`."""

    extra: object = 1


RECORDS = (Record, Frozen, Slotted, FrozenSlotted, Mixed)


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def step(number=0):
    return {
        "obs": np.full(17, number, "f4"),
        "next_obs": np.full(17, number + 1, "f4"),
        "action": np.zeros(6, "f4"),
        "reward": float(number),
        "done": False,
    }


def frame(number=0):
    """An Atari-sized image that no other number gives."""
    image = np.full((210, 160, 3), number % 251, "u1")
    image.reshape(-1)[-8:] = np.array([number], "i8").view("u1")
    return image


def attributes(value):
    """What an instance has in its fields and in its `__dict__`."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    names = [field.name for field in fields if hasattr(value, field.name)]
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


def arrays_in(value, depth=10):
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value
    elif isinstance(value, (Holder, *RECORDS)) and depth:
        yield from arrays_in(attributes(value), depth - 1)
    elif isinstance(value, dict | list | tuple) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item, depth - 1)


def assert_same(got, sent):
    """The same types, keys, order, dtypes, shapes and bits."""
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
        # numpy 1 unpickles a time's dtype with empty metadata, where it had none.
        assert (got.dtype.metadata or None) == (sent.dtype.metadata or None)
        if sent.dtype.names:  # field by field, since the padding between them is no data
            for name in sent.dtype.names:
                assert_same(got[name], sent[name])
        elif sent.dtype.hasobject:
            assert_same(got.tolist(), sent.tolist())
        elif sent.dtype.char in "gG":  # long doubles have padding too
            np.testing.assert_array_equal(got, sent)
        else:
            assert got.tobytes() == sent.tobytes()
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, Holder) or dataclasses.is_dataclass(sent):
        assert_same(attributes(got), attributes(sent))
    elif isinstance(sent, getattr(sys.modules.get("torch"), "Tensor", ())):
        assert (got.dtype, got.requires_grad) == (sent.dtype, sent.requires_grad)
        assert_same(*(tensor.detach().cdouble().numpy() for tensor in (got, sent)))
    elif isinstance(sent, float | complex):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", sent.real, sent.imag)
    else:
        assert got == sent


_image = np.arange(2 * 3 * 4, dtype="u1").reshape(2, 3, 4)
_numbers = ["?", "f2", "c8", "c16", "g", "G", "q", "Q", "M8[ns]", "M8[D]", "m8[3ms]"]
_dtypes = [*_numbers, ">i4", ">f8", "S3", "U2", ">U2"]

# What the extension packs by itself.
COMPILED = {
    "scalars": [None, True, 0, -(2**63), 2**63, -(2**200), -0.0, float("nan"), 1 - 2j],
    "texts": ["", "héllo 🎮\0", b"", b"\0\xff\0"],
    "empty containers": [{}, [], ()],
    "bare array": _image,
    "bare none": None,
    "strides": {
        "flipped": _image[..., ::-1],
        "transposed": _image.T,
        "fortran": np.asfortranarray(_image),
        "stepped": _image[:, ::2, 1::2],
        "broadcast": np.broadcast_to(np.arange(4.0), (3, 4)),
        "unaligned": np.arange(17, dtype="u1")[1:].view("f8"),
    },
    "shapes": [np.ones(shape, "f4") for shape in [(), (0,), (0, 84, 84), (4, 0), (1,) * 32]],
    "dtypes": [np.ones((2, 3), "u1").astype(dtype) for dtype in _dtypes] + [np.zeros(2, "V5")],
    "numpy scalars": [np.ones(1, "u1").astype(dtype)[0] for dtype in _numbers],
    "odd leaf first": [np.arange(3, dtype="u1"), np.arange(5.0), "abc", np.arange(2.0)],
    "agent ids": {"b": 1, 7: 2, ("team", 0): 3, "a": 4, None: 5, 2.5: 6, np.int8(1): 7, b"k": 8},
    "long key": {"k" * 300: 1, "": 2},
    "number lists": [[0.5] * 9, [1] * 9, [True] * 9, [1] * 8 + [1.0], [2**70] * 9, [1, True] * 9],
    "namedtuples": [Point(1, _image), Transition(Point(None, "a"))],
    "dataclasses": [cls(_image[0], cls(1.5)) for cls in RECORDS],
    "enums": [Colour.RED, Phase.EXPLORE, Phase.EXPLOIT, Keys.LEFT | Keys.FIRE, {Colour.RED: 1}],
    "ordered dict": collections.OrderedDict(b=1, a=_image),
    "sets": [{1, 2}, set(), frozenset({"a", (1, 2)}), set(range(20)), {Frozen(1)}],
    "uuids": {"id": uuid.UUID(int=2**127 + 5), uuid.UUID(int=7): [uuid.UUID(int=0)] * 2},
    "many texts": [*"abcdefghijklmnopqrstuvwxyz", "z", b"z", "", "é" * 100, b"z", "long" * 100],
}

# What needs pickle.
PICKLED = {
    "a UUID that is known to be safe": uuid.UUID(int=1, is_safe=uuid.SafeUUID.safe),
    "structured": np.array([(1, 2.0), (3, 4.0)], np.dtype([("a", "u1"), ("b", ">f8")], align=True)),
    "dtype metadata": np.ones(2, np.dtype("f4", metadata={"unit": "m"})),
    "text scalars": [np.str_("ab"), np.bytes_(b"cd")],
    "surrogates": {"\ud800": "\udfff"},
    "object array": np.array([None, {"obs": _image}], object),
    "subclasses": [collections.defaultdict(list, a=_image), collections.Counter("aab")],
    "array subclasses": [np.rec.fromrecords([(1, 2.0)], names="a,b"), _image[0].view(np.matrix)],
    "odd leaf among others": {"obs": _image, "odd": range(3), "reward": 0.5, "point": Point(1, 2)},
    "others": [range(3), fractions.Fraction(1, 3), bytearray(b"x"), ...],
    "arrays in an object": Holder(strided=_image.T[::2], empty=np.ones((0, 3)), cell=np.array(1.5)),
    "huge rows": np.ones((0, 2**31), "u1"),
}
