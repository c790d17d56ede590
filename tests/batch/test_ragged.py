"""`ragged=` lays parts of several lengths end to end, and `concat` joins along any axis."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_same

import obswire as ow


def response(length):
    return {"tokens": np.arange(length, dtype="i4"), "reward": length / 2}


def expected(*lengths):
    tokens = np.concatenate([response(length)["tokens"] for length in lengths])
    return {"tokens": ow.Sequences(tokens, None, list(lengths)), "reward": np.array(lengths) / 2}


@pytest.mark.parametrize("lengths", [(2, 0, 3), (0, 1), (2, 2), (0, 0), (1,)])
@pytest.mark.parametrize("give", [list, iter])
def test_a_ragged_part_is_sequences_at_every_size(lengths, give):
    assert_same(ow.stack(give(list(map(response, lengths))), ragged="tokens"), expected(*lengths))


def test_each_item_is_copied_before_the_next_is_taken():
    def items(memory):
        for length in 1, 3, 2:
            memory[:] = length
            yield memory[:length]

    assert ow.stack(items(np.zeros(3)), ragged=()).steps.tolist() == [1, 3, 3, 3, 2, 2]


def test_lists_containers_and_paths_are_ragged_too():
    items = [{"a": {"b": {"ids": [7] * n, "x": (np.ones((n, 2)),)}}, "c": [n]} for n in (0, 2, 1)]
    steps = {"ids": np.int64([7, 7, 7]), "x": (np.ones((3, 2)),)}
    found = ow.stack(items, ragged=[("a", "b"), "c"], axis=1)
    assert_same(found["a"], {"b": ow.Sequences(steps, None, [0, 2, 1])})
    assert found["c"].steps.tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (None, "is None, but ragged= names it"),
        (1.0, "is a float, but ragged= names it"),
        ({"a": np.ones(1), "b": np.ones(2)}, "is a dict, but ragged= names it"),
        (np.ones((2, 2)), "is an array of shape .* only the first axis may vary"),
    ],
)
def test_a_bad_part_is_named_and_nothing_is_lost(tokens, message):
    items = [response(2), response(0), response(1) | {"tokens": tokens}]
    with pytest.raises(ow.ShapeError, match=rf"item 2: value\['tokens'\] {message}") as caught:
        ow.stack(iter(items), ragged="tokens")
    assert_same(caught.value.consumed, items)


def test_a_ragged_key_must_be_in_every_item():
    with pytest.raises(ow.ShapeError, match="none of the keys that ragged= names"):
        ow.stack([response(1)], ragged="token")
    for items in [{"a": [1], "b": [1]}, {"a": [1]}], [{"a": [1]}, {"a": [1], "b": [1]}]:
        with pytest.raises(ow.ShapeError, match="'b'"):
            ow.stack(items, ragged=["a", "b"], optional="b")


def test_out_has_none_for_a_ragged_part():
    out = {"tokens": None, "reward": np.zeros(2)}
    found = ow.stack([response(2), response(1)], ragged="tokens", out=out)
    assert_same(found, expected(2, 1))
    assert found["reward"] is out["reward"]
    with pytest.raises(TypeError, match=r"out\['tokens'\] .* give None there"):
        ow.stack([response(2)], ragged="tokens", out=out | {"tokens": np.zeros(9)})


def test_a_channel_stacks_ragged_messages(channel):
    for length in 2, 2, 0, 3, 1:
        channel.send(response(length))
    channel.close()
    assert_same(channel.receive_stacked(2, ragged="tokens"), expected(2, 2))
    assert_same(list(channel.stacked(2, ragged="tokens")), [expected(0, 3), expected(1)])


@given(
    shape=st.lists(st.integers(0, 3), min_size=1, max_size=3),
    parts=st.lists(
        st.tuples(st.integers(0, 3), st.sampled_from(["f4", "f4", "f4", "u1", "i8"])),
        min_size=1,
        max_size=12,
    ),
    scale=st.sampled_from([1, 3000]),
    way=st.sampled_from(["list", "iterator", "out", "strided out"]),
    data=st.data(),
)
def test_concat_along_any_axis_equals_numpy(shape, parts, scale, way, data):
    axis, arrays = data.draw(st.integers(-len(shape), len(shape) - 1).filter(bool)), []
    for index, (length, dtype) in enumerate(parts):
        shape[axis] = length * scale
        arrays.append(((np.arange(np.prod(shape)) + index) % 251).astype(dtype).reshape(shape))
    whole, items = np.concatenate(arrays, axis), [{"x": [array], "none": None} for array in arrays]
    out = None
    if "out" in way:
        shape[axis] = whole.shape[axis] + 1
        out = {"x": [np.zeros(shape, whole.dtype, "C" if way == "out" else "F")], "none": None}
    found = ow.concat(items if way == "list" else iter(items), axis=axis, out=out)
    assert_same(found, {"x": [whole], "none": None})
    assert out or found["x"][0].flags.c_contiguous


def test_concat_along_an_axis_takes_tensors_and_tensordicts():
    torch, tensordict = pytest.importorskip("torch"), pytest.importorskip("tensordict")
    parts = [torch.rand(2, n, 3) for n in (1, 2)]
    found = ow.concat([tensordict.TensorDict({"x": x}, x.shape[:2]) for x in parts], axis=1)
    assert found.batch_size == (2, 3) and torch.equal(found["x"], torch.cat(parts, 1))
    mixed = [parts[0], parts[1].double()]
    assert torch.equal(ow.concat(mixed, 1), torch.cat(mixed, 1))
    assert torch.equal(ow.concat(mixed, 1, out=torch.zeros(2, 3, 3)), torch.cat(parts, 1))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": np.ones((3, 1))}, r"\['x'\] is an array of shape \(3, 1\).* only axis 1 may vary"),
        ({"x": np.ones(2)}, r"\['x'\] is 1-d, so it cannot be concatenated along axis 1"),
        ({"x": [1.0, 2.0]}, r"\['x'\] is a list"),
    ],
)
def test_what_does_not_join_along_an_axis_is_named(second, message):
    items = [{"x": np.ones((2, 2))}, {"x": np.zeros((2, 1))}, second]
    with pytest.raises(ow.ShapeError, match=message) as caught:
        ow.concat(iter(items), axis=1)
    assert_same(caught.value.consumed, items)
    with pytest.raises(ow.ShapeError, match="along axis 0"):
        ow.concat([ow.Sequences(np.ones((1, 1)), None, [1])], axis=1)
