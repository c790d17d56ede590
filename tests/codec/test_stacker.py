"""`Stacker` gives what `ow.stack` does, and `Unstacker` undoes it."""

import collections
import importlib.util
import itertools
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import RECORDS, Colour, Point, Record, assert_same, frame, step

import obswire as ow
from obswire._codec import native as codec
from obswire._values.combine import join_rest
from obswire._values.joiner import Joiner
from obswire._values.optional import key_tree
from obswire._values.tree import leaves, map_leaves

HAS_TORCH = importlib.util.find_spec("torch") is not None
DTYPES = ["?", "u1", "i2", "i8", "f2", "f4", "f8", "c8"]


def tensor(array):
    import torch

    return torch.from_numpy(array)


def array_maker(dtype, shape, wrap):
    return lambda chance: wrap(np.asarray(chance.integers(100, size=shape)).astype(dtype))


# A maker turns a random generator into a value, and all its values stack.
array_makers = st.builds(
    array_maker,
    st.sampled_from(DTYPES),
    st.lists(st.integers(0, 3), max_size=3).map(tuple),
    st.sampled_from([np.asarray, lambda array: array[()], *[tensor] * HAS_TORCH]),
)
scalar_makers = st.sampled_from(
    [
        lambda chance: chance.random(),
        lambda chance: int(chance.integers(-9, 9)),
        lambda chance: bool(chance.integers(2)),
        lambda chance: complex(chance.random(), 1),
        lambda chance: None,
    ]
)
CONTAINERS = [
    lambda a, b: {"a": a, "b": b},
    lambda a, b: {7: a, ("team", "red"): b},
    lambda a, b: collections.OrderedDict(z=a, y=b),
    lambda a, b: [a, b],
    lambda a, b: (a, (), b, a),
    Point,
    *RECORDS,
]


def container_maker(container, first, second):
    return lambda chance: container(first(chance), second(chance))


makers = st.recursive(
    array_makers | scalar_makers,
    lambda inner: st.builds(container_maker, st.sampled_from(CONTAINERS), inner, inner),
    max_leaves=5,
)


def in_general(values, axis, optional=None):
    return join_rest(Joiner(axis=axis, optional=key_tree(optional)), values)


def stacker_of(values, limit=1000, **options):
    stacker = codec.Stacker(limit, **options)
    for value in values:
        assert stacker.add_buffer(codec.encode(value))
    return stacker


@pytest.mark.parametrize("examples", [100, pytest.param(2000, marks=pytest.mark.exhaustive)])
def test_it_equals_stack(examples):
    cases = makers, st.integers(1, 5), st.integers(0, 2), st.sampled_from([0, 0, 1, 2, -1, -2])
    settings(max_examples=examples)(given(*cases)(check_against_stack))()


def check_against_stack(make, count, spare, axis):
    chance = np.random.default_rng(0)
    values = [make(chance) for _ in range(count + spare)]
    messages = [codec.encode(value) for value in values[:count]]
    try:
        expected = in_general(values[:count], axis)
    except ow.ShapeError:
        assert not codec.Stacker(count, axis).add_buffer(messages[0])
        return
    by_value = codec.Stacker(count, axis)
    assert by_value.add_all(iter(values[:count])) is None
    assert_same(by_value.values(), values[:count])
    assert_same(by_value.result(), expected)
    outs = [None]
    if all(leaf is not None for _, leaf in leaves(values[0])):
        outs.append(ow.stack(values[::-1], axis=axis))
    for out in outs:
        stacker = stacker_of(values[:count], count + spare, axis=axis, out=out)
        assert list(map(bytes, stacker.messages())) == list(map(bytes, messages))
        result = stacker.result()
        assert_same(result, expected)
        assert list(map(bytes, stacker.messages())) == list(map(bytes, messages))
        assert out is None or spare or result is out


# With these the compiled path refuses the first message, or gives way at a later one.
unusual_makers = st.sampled_from(
    [
        lambda chance: "abc"[: chance.integers(3)],
        lambda chance: Colour.RED,
        lambda chance: range(chance.integers(3)),
        lambda chance: [1, 0.5, None][chance.integers(3)],
        lambda chance: np.ones(2, ["f4", "f8"][chance.integers(2)]),
    ]
)


def test_receive_stacked_equals_stack(channel):
    mixed = st.builds(container_maker, st.sampled_from(CONTAINERS), makers, unusual_makers)

    @settings(max_examples=150)
    @given(makers | mixed, st.integers(1, 5), st.sampled_from([0, -1]), st.integers(0, 9))
    def check(make, count, axis, seed):
        chance = np.random.default_rng(seed)
        values = [make(chance) for _ in range(count)]
        for value in values:
            channel.send(value)
        assert_same(channel.receive_stacked(count, axis=axis), in_general(values, axis))

    check()


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_columns_grow_and_keep_their_rows(axis):
    values = [{"obs": frame(number), "axis": axis, f"axis {axis}": 0.5} for number in range(40)]
    result = stacker_of(values, 2**60, axis=axis).result()
    assert_same(result, ow.stack(values, axis=axis))
    assert result["obs"].flags.c_contiguous and result["obs"].flags.writeable


@settings(max_examples=150)
@given(makers, st.lists(st.integers(1, 4), min_size=1, max_size=4), st.sampled_from([list, iter]))
def test_concat_equals_the_general_path(make, lengths, container):
    chance = np.random.default_rng(0)
    batches = [in_general([make(chance) for _ in range(rows)], 0) for rows in lengths]
    try:
        expected = in_general(batches, None)
    except ow.ShapeError:
        assert codec.Stacker(9, None).add_all(container(batches)) is not None
        return
    assert_same(ow.concat(container(batches)), expected)
    stacker = codec.Stacker(9, None)
    stacker.add_all(container(batches))
    assert_same(stacker.values(), batches[: stacker.count])


@pytest.mark.parametrize("container", [list, iter, lambda items: (item for item in items)])
@pytest.mark.parametrize("count", [40, 3, 25])
def test_plain_items_and_batches_stay_on_the_compiled_path(container, count):
    values = [{"obs": frame(n)[: 100 + n], "state": (np.ones((1, 2)),) * 2} for n in range(count)]
    for axis, items in [(None, values), (0, [step(n) | {"task": "lift"} for n in range(count)])]:
        for wrap in (lambda item: item, lambda item: ow.Batch.from_buffer(codec.encode(item))):
            stacker = codec.Stacker(99, axis)
            assert stacker.add_all(container(list(map(wrap, items)))) is None
            assert_same(stacker.result(), in_general(items, axis))


def test_a_large_result_is_not_overwritten_by_the_next():
    results = [ow.stack([frame(number)] * 4) for number in range(4)]
    assert_same([result[3] for result in results], [frame(number) for number in range(4)])


@pytest.mark.parametrize("axis", [0, None])
def test_large_items_of_a_list_are_all_there_when_an_unusual_one_comes(axis):
    items = [frame(number) for number in range(30)]
    stacker = codec.Stacker(99, axis)
    batches = [ow.Batch.from_buffer(codec.encode(item)) for item in items]
    assert len(list(stacker.add_all([*batches, "odd"]))) + stacker.count == 31
    assert_same(stacker.values(), items[: stacker.count])


def test_a_change_to_the_value_of_a_batch_is_stacked():
    batches = [ow.Batch.from_buffer(codec.encode(step(number))) for number in range(3)]
    batches[1].value["reward"] = 9.0
    assert ow.stack(batches)["reward"].tolist() == [0, 9, 2]


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_first_message_with_more_keys_than_the_rest(is_allowed):
    values = [step(0) | {"episode": {"r": 1.0}}, step(1), step(2)]
    messages = [codec.encode(value) for value in values]
    stacker = codec.Stacker(3, optional=key_tree("episode" if is_allowed else "other"))
    assert list(map(stacker.add_buffer, messages)) == [True, is_allowed, is_allowed]
    assert list(map(bytes, stacker.messages())) == list(map(bytes, messages[: stacker.count]))
    assert_same(stacker.result(), in_general(values[: stacker.count], 0, "episode"))


def uneven_step(chance, has_text):
    info = {
        "lives": int(chance.integers(3)),
        "episode": {"r": chance.random(), "l": np.arange(2)},
        "agents": {agent: np.full(2, chance.random()) for agent in "ab" if chance.random() < 0.8},
        "note": "x" * int(chance.integers(3)) if has_text else 1.0,
    }
    info = {key: part for key, part in info.items() if chance.random() < 0.8}
    return {"obs": chance.random(3), "next": None if chance.random() < 0.2 else 1.0, "info": info}


def by_sorted_keys(value):
    if isinstance(value, dict):
        return {key: by_sorted_keys(value[key]) for key in sorted(value)}
    is_objects = isinstance(value, np.ndarray) and value.dtype == object
    return [by_sorted_keys(entry) for entry in value] if is_objects else value


@pytest.mark.parametrize("seed", range(40))
def test_optional_keys_stay_on_the_compiled_path(seed):
    chance = np.random.default_rng(seed)
    values = [uneven_step(chance, seed % 2) for _ in range(5)]
    expected = by_sorted_keys(in_general(values, 0, "info"))
    stacker = codec.Stacker(5, optional=key_tree("info"))
    messages = [codec.encode(value) for value in values]
    taken = list(itertools.takewhile(stacker.add_buffer, messages))
    assert list(map(bytes, stacker.messages())) == list(map(bytes, taken))
    assert_same(by_sorted_keys(ow.stack(iter(values), optional="info")), expected)
    assert len(taken) == 5
    assert_same(list(map(by_sorted_keys, stacker.values())), list(map(by_sorted_keys, values)))
    assert_same(by_sorted_keys(stacker.result()), expected)


def test_a_huge_limit_costs_no_memory():
    stacker_of([step()]).result()
    tracemalloc.start()
    try:
        result = stacker_of([step(), step()], 2**60).result()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(result["obs"]) == 2 and kept < 10_000 and peak < 1_000_000


@pytest.mark.parametrize(
    "other",
    [
        step() | {"obs": np.zeros(18, "f4")},
        step() | {"reward": 1},
        step() | {"extra": 1},
        step() | {"done": range(2)},
    ],
)
def test_a_message_of_another_layout_changes_nothing(other):
    stacker = stacker_of([step(1)])
    assert not stacker.add_buffer(codec.encode(other))
    assert stacker.add_buffer(codec.encode(step(2)))
    assert_same(stacker.result(), ow.stack([step(1), step(2)]))


def test_keys_that_are_data_must_agree():
    assert not stacker_of([{1: 0.5}]).add_buffer(codec.encode({2: 0.5}))
    assert not stacker_of([{b"a": 0.5}]).add_buffer(codec.encode({b"b": 0.5}))


def test_what_it_cannot_stack_is_left_to_the_general_path():
    loop = [1]
    loop.append(loop)
    for odd in ({1}, 2**70, np.ones(2, ">f4"), range(2), loop):
        stacker = codec.Stacker(4)
        assert not stacker.add_buffer(codec.encode({"obs": np.ones(2), "odd": odd}))
        assert (stacker.count, stacker.messages()) == (0, [])


def test_it_stops_at_the_limit_and_at_the_end_of_out():
    assert not stacker_of([step(), step()], 2).add_buffer(codec.encode(step()))
    assert not stacker_of([1.0, 2.0], out=np.empty(2)).add_buffer(codec.encode(3.0))


def test_messages_keep_their_senders():
    messages = []
    before = ow.Batch.from_buffer(codec.encode(1)).sender
    try:
        for pid in (1, 2):
            codec.set_sender(pid, bytes([pid]) * 28)
            messages.append(codec.encode(step(pid)))
    finally:
        codec.set_sender(before.pid, bytes.fromhex(before.node_id or ""))
    stacker = codec.Stacker(2)
    assert all(map(stacker.add_buffer, messages))
    assert list(map(bytes, stacker.messages())) == list(map(bytes, messages))


def test_an_out_of_another_dtype_or_stride_follows_the_rule_of_stack():
    def out():
        return {"obs": np.zeros((17, 4), "f8").T, "reward": np.zeros(4, "f4")}

    values = [{"obs": step(number)["obs"], "reward": number / 3} for number in range(3)]
    assert_same(stacker_of(values, out=out()).result(), ow.stack(values, out=out()))
    with pytest.raises(ow.ShapeError, match="cannot hold") as refusal:
        stacker_of([1, 300], out=np.zeros(2, "u1")).result()
    assert refusal.value.consumed == [1, 300]


def test_an_out_that_does_not_fit_is_left_to_the_general_path():
    frozen = np.broadcast_to(0.0, (2, 3))
    for out in (frozen, np.zeros((2, 4)), np.zeros((0, 3)), np.zeros(2), [np.zeros((2, 3))], 1):
        assert not codec.Stacker(2, 0, out).add_buffer(codec.encode(np.ones(3)))


def rows_of(columns, count):
    unstacker = codec.Unstacker(columns, count)
    for index in range(count):
        draft = unstacker.row(index)
        message = codec.private_buffer(draft.size)
        draft.write(message)
        pa.ipc.open_stream(memoryview(message)).read_all().validate(full=True)
        yield codec.decode(message)


@settings(max_examples=200)
@given(makers, st.integers(1, 4))
def test_each_row_is_what_indexing_gives(make, count):
    chance = np.random.default_rng(0)
    columns = ow.stack([make(chance) for _ in range(count)])
    try:
        rows = list(rows_of(columns, count))
    except ow.ShapeError as error:
        assert "two readings" in str(error) and count in (2, 4)
        return
    for index, row in enumerate(rows):
        assert_same(row, map_leaves(lambda column, index=index: column[index], columns))


def test_usual_columns_share_one_draft():
    column = np.arange(3.0)
    columns = Record([np.arange(12).reshape(4, 3).T, None], {1: column, "again": column})
    unstacker = codec.Unstacker(columns, 3)
    assert unstacker.row(0) is unstacker.row(2)
    expected = Record([np.arange(12)[2::3], None], {1: column[2], "again": column[2]})
    assert_same(list(rows_of(columns, 3))[2], expected)
    with pytest.raises(IndexError):
        unstacker.row(3)


def test_other_columns_take_the_general_path():
    columns = {
        "id": ["a", "b"],
        "info": [{}, {"x": 1}],
        "gap": [None, None],
        "u": np.array(["x", "y"]),
    }
    expected = {"id": "b", "info": {"x": 1}, "gap": None, "u": np.str_("y")}
    for key in columns:
        assert_same(list(rows_of({key: columns[key]}, 2))[1], {key: expected[key]})


def test_infos_are_a_column_even_if_their_arrays_have_as_many_rows():
    infos = [{}, {"final_obs": np.arange(2)}]
    assert_same(list(rows_of(infos, 2)), infos)


def test_a_model_output_needs_no_detaching():
    torch = pytest.importorskip("torch")
    for column in (torch.ones(2, 3, requires_grad=True) * 2, torch.ones(2, 3).bfloat16()):
        assert_same(list(rows_of(column, 2)), [column[0], column[1]])


@pytest.mark.parametrize("leaf", [np.ones(3), np.ones(()), 1.0, "ab", ["a"], {1, 2}, Colour.RED])
def test_a_wrong_number_of_rows_is_named(leaf):
    with pytest.raises(ow.ShapeError, match=r"value\['b'\]\[0\] is .*2 rows are needed"):
        codec.Unstacker({"a": np.ones(2), "b": (leaf,)}, 2)
