"""Stacking values and messages gives what a plain model does, and `Unstacker` undoes it."""

import collections
import importlib.util
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import RECORDS, Colour, Point, Record, assert_same, frame, step

import obswire as ow
from obswire._batch.collectors import Gathered
from obswire._memory.native import private_buffer
from obswire._tree.optional import key_tree
from obswire._tree.tree import leaves, map_leaves, node_of
from obswire._wire import native as wire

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


def model(parts, axis):
    """`ow.stack` of these parts, or `ow.concat` if `axis` is None, as numpy and torch do it."""
    first = parts[0]
    if axis is not None and any(part is None for part in parts):
        return np.fromiter(parts, object)
    if type(first) is dict:
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: model([part.get(key) for part in parts], axis) for key in keys}
    if (node := node_of(first)) is not None:
        columns = zip(*map(node.parts, parts), strict=True)
        return node.build([model(column, axis) for column in columns])
    wrap = tensor if type(first).__name__ == "Tensor" else np.asarray
    if axis is None:
        return wrap(np.concatenate(parts))
    if isinstance(first, range):
        return np.fromiter(parts, object)
    return wrap(np.ascontiguousarray(np.stack(parts, axis if np.ndim(first) else 0)))


def stacker_of(values, limit=1000, **options):
    stacker = wire.MessageStacker(limit, **options)
    for value in values:
        assert stacker.add_buffer(wire.encode(value))
    return stacker


def consumed_before_an_error(join, items, **options):
    def and_then_an_error():
        yield from items
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        join(and_then_an_error(), **options)
    return caught.value.consumed


@pytest.mark.parametrize("examples", [100, pytest.param(2000, marks=pytest.mark.exhaustive)])
def test_it_equals_stack(examples):
    cases = makers, st.integers(1, 5), st.integers(0, 2), st.sampled_from([0, 0, 1, 2, -1, -2])
    settings(max_examples=examples)(given(*cases)(check_against_stack))()


def check_against_stack(make, count, spare, axis):
    chance = np.random.default_rng(0)
    values = [make(chance) for _ in range(count + spare)]
    messages = [wire.encode(value) for value in values[:count]]
    try:
        expected = model(values[:count], axis)
    except np.exceptions.AxisError:
        with pytest.raises(ow.ShapeError, match="axis"):
            stacker_of(values[:1], axis=axis).result()
        return
    assert_same(consumed_before_an_error(ow.stack, values[:count], axis=axis), values[:count])
    assert_same(ow.stack(iter(values[:count]), axis=axis), expected)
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


# With these a column is not dense from the start, or falls back at a later message.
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
        assert_same(channel.receive_stacked(count, axis=axis), model(values, axis))

    check()


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_columns_grow_and_keep_their_rows(axis):
    values = [{"obs": frame(number), "axis": axis, f"axis {axis}": 0.5} for number in range(40)]
    result = stacker_of(values, 2**60, axis=axis).result()
    assert_same(result, ow.stack(values, axis=axis))
    assert result["obs"].flags.c_contiguous and result["obs"].flags.writeable


@settings(max_examples=150)
@given(makers, st.lists(st.integers(1, 4), min_size=1, max_size=4), st.sampled_from([list, iter]))
def test_concat_equals_the_model(make, lengths, container):
    chance = np.random.default_rng(0)
    batches = [model([make(chance) for _ in range(rows)], 0) for rows in lengths]
    try:
        assert_same(ow.concat(container(batches)), model(batches, None))
    except ow.ShapeError as error:
        assert "two readings" in str(error) and set(lengths) <= {1, 2}
    assert_same(consumed_before_an_error(ow.concat, batches), batches)


@pytest.mark.parametrize("container", [list, iter, lambda items: (item for item in items)])
@pytest.mark.parametrize("count", [40, 3, 25])
def test_items_and_batches_from_lists_and_iterators(container, count):
    values = [{"obs": frame(n)[: 100 + n], "state": (np.ones((1, 2)),) * 2} for n in range(count)]
    for axis, items in [(None, values), (0, [step(n) | {"task": "lift"} for n in range(count)])]:
        for wrap in (lambda item: item, lambda item: ow.Batch.from_buffer(wire.encode(item))):
            join = ow.concat if axis is None else ow.stack
            assert_same(join(container(list(map(wrap, items)))), model(items, axis))


def test_a_large_result_is_not_overwritten_by_the_next():
    results = [ow.stack([frame(number)] * 4) for number in range(4)]
    assert_same([result[3] for result in results], [frame(number) for number in range(4)])


@pytest.mark.parametrize("axis", [0, None])
def test_large_items_of_a_list_are_all_there_when_an_unusual_one_comes(axis):
    join, items = ow.concat if axis is None else ow.stack, [frame(number) for number in range(30)]
    batches = [ow.Batch.from_buffer(wire.encode(item)) for item in items]
    with pytest.raises(ow.ShapeError, match="item 30") as refusal:
        join([*batches, "odd"])
    assert_same(refusal.value.consumed, [*items, "odd"])
    wider = frame(30).astype("i2")
    assert_same(join([*batches, wider]), model([*items, wider], axis))


def test_a_column_falls_back_alone(monkeypatch):
    taken = []
    monkeypatch.setattr(Gathered, "add", lambda self, part: taken.append((self.path, part)))
    monkeypatch.setattr(Gathered, "result", lambda self: None)
    values = [{"obs": frame(number), "reward": reward} for number, reward in enumerate([1, 2, 0.5])]
    assert_same(ow.stack(iter(values))["obs"], model(values, 0)["obs"])
    assert taken == [(("reward",), 1), (("reward",), 2), (("reward",), 0.5)]


def test_a_change_to_the_value_of_a_batch_is_stacked():
    batches = [ow.Batch.from_buffer(wire.encode(step(number))) for number in range(3)]
    batches[1].value["reward"] = 9.0
    assert ow.stack(batches)["reward"].tolist() == [0, 9, 2]


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_first_message_with_more_keys_than_the_rest(is_allowed):
    values = [step(0) | {"episode": {"r": 1.0}}, step(1), step(2)]
    messages = [wire.encode(value) for value in values]
    stacker = wire.MessageStacker(3, optional=key_tree("episode" if is_allowed else "other"))
    assert list(map(stacker.add_buffer, messages)) == [True, True, is_allowed]
    assert list(map(bytes, stacker.messages())) == list(map(bytes, messages[: 2 + is_allowed]))
    if is_allowed:
        assert_same(stacker.result(), model(values, 0))
    else:
        with pytest.raises(ow.ShapeError, match=r"item 1: .*optional=\['episode'\]"):
            stacker.result()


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
def test_optional_keys_that_come_and_go(seed):
    chance = np.random.default_rng(seed)
    values = [uneven_step(chance, seed % 2) for _ in range(5)]
    expected = by_sorted_keys(model(values, 0))
    stacker = stacker_of(values, optional=key_tree("info"))
    assert list(map(bytes, stacker.messages())) == [bytes(wire.encode(each)) for each in values]
    assert_same(by_sorted_keys(stacker.result()), expected)
    assert_same(by_sorted_keys(ow.stack(iter(values), optional="info")), expected)
    consumed = consumed_before_an_error(ow.stack, values, optional="info")
    assert_same(list(map(by_sorted_keys, consumed)), list(map(by_sorted_keys, values)))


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
    "other", [step() | {"obs": np.zeros(18, "f4")}, step() | {"extra": 1}, step() | {"done": "no"}]
)
def test_a_message_that_does_not_fit_is_the_last_that_it_takes(other):
    stacker = stacker_of([step(1), other])
    assert not stacker.add_buffer(wire.encode(step(2)))
    with pytest.raises(ow.ShapeError, match="item 1") as refusal:
        stacker.result()
    assert_same(refusal.value.consumed, [step(1), other])


def test_messages_come_back_as_they_were_after_a_column_has_fallen_back():
    values = [step(number) | {"reward": reward} for number, reward in enumerate([1, 2, 0.1, 3])]
    for out in (None, map_leaves(lambda leaf: leaf.astype("f4"), ow.stack(values))):
        messages = stacker_of(values, out=out).messages()
        assert list(map(bytes, messages)) == [bytes(wire.encode(value)) for value in values]


@pytest.mark.parametrize("keys", [(1, 2), (b"a", b"b")])
def test_keys_that_are_data_must_agree(keys):
    with pytest.raises(ow.ShapeError, match="lacks the keys"):
        stacker_of([{key: 0.5} for key in keys]).result()


def test_a_value_that_contains_itself_is_refused():
    loop = [1]
    loop.append(loop)
    with pytest.raises(ow.TooLarge, match="levels deep"):
        ow.stack([loop])


def test_it_stops_at_the_limit_and_at_the_end_of_out():
    assert not stacker_of([step(), step()], 2).add_buffer(wire.encode(step()))
    with pytest.raises(ow.ShapeError, match="makes 3 rows") as refusal:
        stacker_of([1.0, 2.0, 3.0], out=np.empty(2)).result()
    assert refusal.value.consumed == [1, 2, 3]


def test_messages_keep_their_senders():
    messages = []
    before = ow.Batch.from_buffer(wire.encode(1)).sender
    try:
        for pid in (1, 2):
            wire.set_sender(pid, bytes([pid]) * 28)
            messages.append(wire.encode(step(pid)))
    finally:
        wire.set_sender(before.pid, bytes.fromhex(before.node_id or ""))
    stacker = wire.MessageStacker(2)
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


def test_an_out_that_does_not_fit_is_refused():
    frozen = np.broadcast_to(0.0, (2, 3))
    for out in (frozen, np.zeros((2, 4)), np.zeros((0, 3)), np.zeros(2), [np.zeros((2, 3))], 1):
        with pytest.raises((ValueError, TypeError), match="out"):
            stacker_of([np.ones(3)], out=out).result()


def rows_of(columns, count):
    unstacker = wire.Unstacker(columns, count)
    for index in range(count):
        draft = unstacker.row(index)
        message = private_buffer(draft.size)
        draft.write(message)
        pa.ipc.open_stream(memoryview(message)).read_all().validate(full=True)
        yield wire.decode(message)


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
    unstacker = wire.Unstacker(columns, 3)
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
        wire.Unstacker({"a": np.ones(2), "b": (leaf,)}, 2)
