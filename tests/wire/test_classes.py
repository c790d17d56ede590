"""Users' classes, with no Ray running."""

import collections
import copyreg
import dataclasses
import enum
import subprocess
import sys
import threading
import types

import numpy as np
import pyarrow as pa
import pytest
from samples import RECORDS, Colour, Frozen, Holder, Point, Record, Transition, assert_same

import obswire as ow
from obswire._memory.native import private_buffer
from obswire._wire import native as wire


def batch_of(value):
    return ow.Batch.from_buffer(wire.encode(value))


def is_compiled(value):
    return not wire.pack(value).pickled


SCRIPT = """
import collections, dataclasses, enum, pathlib, sys
import numpy as np
from obswire._wire import native as wire

for version in (1, 2):
    class Phase(enum.Enum):
        ONLY = version

    Pair = collections.namedtuple("Pair", "left right"[: 5 * version].split())

    @dataclasses.dataclass(frozen=True, slots=version == 2)
    class Step:
        obs: object
        phase: Phase
        pair: Pair

        def version(self, version=version):
            return version

    value = Step(np.arange(3.0), Phase.ONLY, Pair(*range(version)))
    assert not wire.pack(value).pickled
    pathlib.Path(sys.argv[1], str(version)).write_bytes(wire.encode(value))
"""


def test_a_scripts_classes_open_elsewhere_even_when_redefined_under_one_name(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], check=True)
    first, second, again = (ow.Batch.from_buffer((tmp_path / n).read_bytes()).value for n in "121")
    assert (first.version(), first.phase.value, first.pair._asdict()) == (1, 1, {"left": 0})
    assert (second.version(), second.phase.value, second.pair.right) == (2, 2, 1)
    assert type(first) is type(again) and first.phase is again.phase
    assert_same(second.obs, np.arange(3.0))


@pytest.fixture
def define(monkeypatch):
    """Run some source in a module that can be imported, as reloading the module would."""
    module = types.ModuleType("reloaded")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def run(source):
        exec(f"import dataclasses, typing\n{source}", vars(module))
        return module.Step

    return run


def test_a_class_that_is_reloaded_is_followed(define):
    source = "class Step(typing.NamedTuple):\n obs: float"
    old = define(source)
    saved = wire.encode(old(1.0))
    for cls in (old, None):
        cls = cls or define(source)
        stacker = wire.MessageStacker(1)
        assert stacker.add_buffer(saved)
        assert type(wire.decode(saved)) is type(stacker.result()) is cls
    assert type(batch_of(old(1.0)).value) is old


def test_a_saved_message_meets_a_changed_class_as_a_pickle_would(define):
    saved = wire.encode(define("class Step(typing.NamedTuple):\n obs: int")(1))
    define("class Step(typing.NamedTuple):\n obs: int\n reward: float = 0.5")
    assert wire.decode(saved) == (1, 0.5)
    define("class Step(typing.NamedTuple):\n obs: int\n reward: float")
    with pytest.raises(ValueError, match="class Step as it is defined here"):
        wire.decode(saved)

    source = "@dataclasses.dataclass\nclass Step:\n obs: int\n"
    saved = wire.encode(define(source)(1))
    define(source + " def __setstate__(self, state): self.observation = state['obs']")
    assert vars(wire.decode(saved)) == {"observation": 1}


@dataclasses.dataclass
class Reduced:
    number: int

    def __reduce__(self):
        return Reduced, (self.number + 1,)


@dataclasses.dataclass
class Guarded:
    number: int
    lock: object = dataclasses.field(default_factory=threading.Lock)

    def __getstate__(self):
        return {"number": self.number + 1}


class Incremented(collections.namedtuple("Incremented", "number")):
    def __new__(cls, number):
        return super().__new__(cls, number + 1)


class Numbered(enum.Enum):
    ONE, TWO = 1, 2
    number = property(lambda self: self.value)

    def __reduce_ex__(self, protocol):
        return Numbered, (2,)


@pytest.mark.parametrize("value", [Reduced(1), Guarded(1), Incremented(0), Numbered.ONE])
def test_a_class_that_pickles_in_its_own_way_keeps_its_meaning(value):
    assert batch_of({"obs": np.ones(2), "own": value})["own"].number == 2


def test_a_reducer_counts_from_the_moment_it_is_registered(monkeypatch):
    assert is_compiled(Point(1, 2))
    with monkeypatch.context() as patch:
        patch.setitem(copyreg.dispatch_table, Point, lambda point: (str, ("reduced",)))
        assert batch_of([Point(1, 2)]).value == ["reduced"]
    assert is_compiled(Point(1, 2))


def test_attributes_that_were_added_later_arrive_too():
    class Open(Point):
        pass

    for value in (Record(1), Open(1, 2), collections.OrderedDict(a=1)):
        assert is_compiled(value)
        value.note = "added"
        assert batch_of(value).value.note == "added"


def test_init_does_not_run_again():
    @dataclasses.dataclass
    class Scaled:
        obs: float

        def __post_init__(self):
            self.obs /= 2

    assert batch_of(Scaled(8.0))["obs"] == 4.0


def test_an_ordered_dict_keeps_an_order_that_was_changed():
    value = collections.OrderedDict(a=1, b=2)
    value.move_to_end("a")
    assert list(batch_of(value).value) == ["b", "a"]


def test_a_class_that_cannot_be_pickled_is_named():
    @dataclasses.dataclass
    class Locked:
        lock = threading.Lock()

    with pytest.raises(TypeError, match=r"value\['step'\] is of type Locked"):
        wire.encode({"step": Locked()})


def test_instances_repeat_and_form_cycles():
    record = Record([])
    point = Point(record, {1})
    record.obs += [record, point.y]
    assert is_compiled([record, point, point])
    got, first, second = batch_of([record, point, point]).value
    assert first is second and first.x is got and got.obs[0] is got and got.obs[1] is first.y

    record.obs.append(point)
    got = batch_of(point).value
    assert got.x.obs[2] is got


def test_an_odd_leaf_is_pickled_alone():
    odd = Holder()
    batch = batch_of(Transition(np.ones(3), {"odd": odd, "again": odd, "phase": Colour.RED}))
    names = pa.ipc.open_stream(batch.buffer).schema.names
    assert names == ["obs", "reward.phase", "pickle", "sizes", "buffers"]
    assert batch["reward"]["odd"] is batch["reward"]["again"]


def test_an_odd_leaf_shares_objects_with_the_rest():
    value = {"obs": np.ones(3), "odd": Holder()}
    value["odd"].obs = value["obs"]
    got = batch_of(value).value
    assert got["odd"].obs is got["obs"]

    value["odd"] = Holder(parent=value)
    got = batch_of(value).value
    assert got["odd"].parent is got


@pytest.mark.parametrize("cls", [Transition, *RECORDS])
def test_fields_go_by_name_and_by_position(cls):
    batch = batch_of(cls(np.ones(3), 0.5))
    assert batch["obs"] is batch[0] is batch.value.obs and batch[1] == 0.5
    with pytest.raises(KeyError, match=r"no field 'count'.*'obs'"):
        batch["count"]


def test_a_slot_has_the_users_classes_around_writable_arrays():
    model = Transition(Frozen(np.zeros(2), {7: 0.0, Colour.RED: {1}}), Colour.RED)
    draft = wire.pack(model, merge_repeats=False)
    message = private_buffer(draft.size)
    draft.write(message, False)
    slot = wire.decode_slot(message)
    slot.obs.obs[:], slot.obs.info[7][()] = 3, 0.5
    expected = Transition(Frozen(np.full(2, 3.0), {7: 0.5, Colour.RED: {1}}), Colour.RED)
    assert_same(wire.decode(message), expected)


@pytest.mark.filterwarnings("error")
def test_which_tensors_need_no_pickle():
    torch = pytest.importorskip("torch")
    grid = torch.arange(6.0).reshape(2, 3)
    value = [grid, grid.T, grid[0, 0], grid > 1, grid.clone().requires_grad_(), grid]
    got = batch_of(value).value
    assert is_compiled(value) and got[0] is got[-1]
    assert_same(got, value)

    tagged = grid.clone()
    tagged.unit = "m"
    assert batch_of(tagged).value.unit == "m"
