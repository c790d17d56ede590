import pickle
import sys
import threading
import tracemalloc
import weakref
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy.testing import assert_array_equal, assert_equal
from support import MiB

import obswire as ow

Pair = namedtuple("Pair", "left right")
Swapped = namedtuple("Swapped", "right left")
both = pytest.mark.parametrize("join", [ow.stack, ow.concat])
# A list is read in place, while any other iterable is copied as it goes.
containers = pytest.mark.parametrize("container", [list, iter])


@dataclass
class Transition:
    obs: np.ndarray
    reward: float


def step(index):
    return {"obs": np.full((2, 3), index, np.uint8), "reward": index / 2, "done": index == 2}


def steps(count):
    return {
        "obs": np.arange(count, dtype=np.uint8).repeat(6).reshape(count, 2, 3),
        "reward": np.arange(count) / 2,
        "done": np.arange(count) == 2,
    }


def room(rows):
    return {key: np.zeros_like(leaf) for key, leaf in steps(rows).items()}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for key, leaf in expected.items():
        assert_array_equal(found[key], leaf, strict=True)


@containers
def test_stack_gives_each_leaf_a_row_per_item(container):
    assert_same(ow.stack(container([step(index) for index in range(4)])), steps(4))


@containers
def test_concat_joins_batches_of_any_length(container):
    whole = steps(5)
    cuts = [slice(0, 2), slice(2, 2), slice(2, 5)]
    items = [{key: leaf[cut] for key, leaf in whole.items()} for cut in cuts]
    assert_same(ow.concat(container(items)), whole)


def test_containers_keep_their_types_and_the_first_items_key_order():
    first = OrderedDict(b=Pair(1, [2.0, (True,)]), a=Transition(np.ones(2), 0.5), info={})
    stacked = ow.stack([first, dict(reversed(first.items()))])
    assert (type(stacked), list(stacked)) == (OrderedDict, ["b", "a", "info"])
    assert_equal(stacked["b"], Pair([1, 1], [[2.0, 2.0], ([True, True],)]))
    assert type(stacked["b"]) is Pair
    assert_equal(vars(stacked["a"]), {"obs": np.ones((2, 2)), "reward": [0.5, 0.5]})


@given(st.data(), npst.array_shapes(min_dims=1, min_side=0), st.sampled_from([list, iter]))
def test_values_and_dtypes_are_those_of_numpy(data, shape, container):
    dtypes = st.sampled_from(["?", "u1", "i1", ">i4", "u8", "f2", "f4", ">f8", "c8"])
    items = data.draw(st.lists(npst.arrays(dtypes, shape), min_size=1, max_size=4))
    # Integers of 53 bits are exact as floats.
    items = [item >> np.uint64(11) if item.dtype == "u8" else item for item in items]
    for join, model in [(ow.stack, np.stack), (ow.concat, np.concatenate)]:
        with np.errstate(invalid="ignore"):
            has_no_rows = join is ow.concat and shape[0] == 0  # Then the first dtype stays.
            expected, found = items[0] if has_no_rows else model(items), join(container(items))
            filled = join(container(items), out=np.empty_like(expected))
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert_array_equal(found, expected)
        assert_array_equal(filled, expected)


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([0, 0.5, np.array(2)], np.array([0, 0.5, 2])),
        ([np.float32(1), np.float32(2)], np.float32([1, 2])),
        (["a", "bcd"], np.array(["a", "bcd"])),
        (["a", "b\0"], np.array(["a", "b\0"], object)),
        ([1, 2**63], np.array([1.0, 2.0**63])),
        ([1, 2**70], np.array([1, 2**70], object)),
        ([b"a\0", b"b"], np.array([b"a\0", b"b"], object)),
        ([None, 1], np.array([None, 1], object)),
        ([np.datetime64(1, "s"), np.datetime64(1, "ms")], np.array([1000, 1], "M8[ms]")),
        (list(np.ones(2, "i4,f8")), np.ones(2, "i4,f8")),
    ],
)
def test_scalars_promote(items, expected):
    assert_array_equal(ow.stack(items), expected, strict=True)


@both
@pytest.mark.parametrize("use_out", [False, True])
def test_each_item_is_copied_before_the_next_is_taken(join, use_out):
    def reusing():
        buffer = np.empty(1, int)
        for index in range(3):
            buffer[0] = index
            yield buffer

    out = np.empty((3, 1) if join is ow.stack else 3, int) if use_out else None
    assert join(reusing(), out=out).ravel().tolist() == [0, 1, 2]


@both
def test_the_result_is_private_even_for_one_item_and_inside_objects(join):
    obs = np.zeros(2)
    obs.flags.writeable = False
    joined = join([{"obs": obs, "final": np.array([None, {"obs": obs}])}])
    for leaf in joined["obs"], joined["final"].ravel()[1]["obs"]:
        assert leaf.flags.writeable and not np.shares_memory(leaf, obs)


def test_concat_chains_lists_of_steps_and_keeps_none():
    mask = np.ones(2)
    first = {"rewards": [], "infos": [{"lives": 3, "mask": mask}], "state": (mask,), "edges": None}
    joined = ow.concat([first, first | {"rewards": [1.0], "infos": [{}, {}]}])
    infos = [{"lives": 3, "mask": mask}, {}, {}]
    assert_equal(joined, {"rewards": [1.0], "infos": infos, "state": (np.ones(4),), "edges": None})
    assert not np.shares_memory(joined["infos"][0]["mask"], mask)


def test_rllib_sample_batches_join_into_one():
    sample_batch = pytest.importorskip("ray.rllib.policy.sample_batch")
    joined = ow.concat(sample_batch.SampleBatch(steps(rows)) for rows in (2, 5))
    assert (type(joined), joined.count) == (sample_batch.SampleBatch, 7)


@containers
def test_tensors_give_tensors(container):
    torch = pytest.importorskip("torch")
    item = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    stacked = ow.stack(container([item, item]))
    assert (stacked.dtype, stacked.shape, stacked.requires_grad) == (torch.bfloat16, (2, 2), False)
    assert ow.concat(container([np.zeros(1), item])).tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("join", "first", "odd", "message"),
    [
        (ow.stack, np.ones(3), np.ones(4), r"shape \(4,\), but item 0 has .* \(3,\)"),
        (ow.stack, np.ones(3), 1.0, r"is a float, but item 0 has .* \(3,\)"),
        (ow.stack, 1.0, np.ones(1), r"shape \(1,\), but item 0 has a float"),
        (ow.stack, 1.0, {"a": 1}, "is a dict, but item 0 has a float"),
        (ow.stack, 1.0, "text", "has dtype <U4, but earlier items have float64"),
        (ow.stack, 1.0, np.datetime64(1, "s"), "no dtype holds both"),
        (ow.stack, {"a": 1}, {"b": 1}, r"lacks the keys \['a'\] and has the extra keys \['b'\]"),
        (ow.stack, {"a": 1}, [1], "is a list of length 1, but item 0 has a dict"),
        (ow.stack, (1, 2), (1,), "tuple of length 1, but item 0 has a tuple of length 2"),
        (ow.stack, Pair(1, 2), Swapped(2, 1), r"has the fields \('right', 'left'\), but item 0"),
        (ow.concat, (np.ones(3),) * 2, (np.ones((3, 1)),) * 2, "only the first axis may vary"),
        (ow.concat, np.ones((1, 3)), np.ones((2, 4)), "only the first axis may vary"),
        (ow.concat, np.ones(1), 1.0, "use stack for single steps"),
        (ow.concat, None, np.ones(1), "where None is expected"),
        (ow.concat, [1.0], np.ones(1), "but a list in item 0"),
    ],
)
def test_a_mismatch_is_named_and_nothing_is_lost(join, first, odd, message):
    items = [{"id": np.array([index]), "x": x} for index, x in enumerate([first, first, odd, odd])]
    remaining = iter(items)
    with pytest.raises(ow.ShapeError, match=r"^item 2: value\['x'\].*" + message) as caught:
        join(remaining)
    assert_equal([*caught.value.consumed, *remaining], items)


@both
def test_no_items_is_an_error(join):
    with pytest.raises(ow.ShapeError, match="no items") as caught:
        join([])
    assert isinstance(caught.value, ow.Closed)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), ow.Closed)
    assert caught.value.consumed == []


@both
def test_one_value_is_not_taken_for_an_iterable_of_its_keys(join):
    with pytest.raises(TypeError, match="give an iterable of batches or values"):
        join(steps(2))


def test_an_error_of_the_iterable_carries_what_was_consumed():
    def failing():
        yield step(1)
        raise ow.Broken("gone")

    with pytest.raises(ow.Broken, match=r"^gone$") as caught:
        ow.stack(failing())
    assert_equal(caught.value.consumed, [step(1)])


def test_an_error_keeps_no_item_alive():
    alive = weakref.WeakValueDictionary()
    with pytest.raises(ow.ShapeError) as caught:
        ow.stack({"obs": alive.setdefault(size, np.ones(size))} for size in (1, 2))
    assert len(caught.value.consumed) == 2
    assert not alive


def test_a_full_out_is_the_result():
    out = room(4)
    assert ow.stack(map(step, range(4)), out=out) is out
    assert_same(out, steps(4))


def test_too_few_items_give_views_of_the_first_rows():
    out = room(8)
    stacked = ow.stack(map(step, range(3)), out=out)
    assert_same(stacked, steps(3))
    assert np.shares_memory(stacked["obs"], out["obs"])


def test_too_many_items_are_handed_back_as_copies():
    out = room(2)
    with pytest.raises(ow.ShapeError, match=r"makes 3 rows, but out\['obs'\] has 2") as caught:
        ow.stack(map(step, range(9)), out=out)
    out["obs"][:] = 99
    assert_equal(caught.value.consumed, [step(0), step(1), step(2)])


@pytest.mark.parametrize(
    ("item", "dtype"), [(255, "u1"), (3, "f4"), (0.1, "f4"), (True, "i1"), ("ab", "U3")]
)
def test_out_takes_values_that_its_dtype_holds(item, dtype):
    assert_array_equal(ow.stack([item], out=np.zeros(1, dtype)), np.array([item], dtype))


@pytest.mark.parametrize(
    ("item", "dtype"),
    [(256, "u1"), (-1, "u8"), (0.5, "i8"), (2, "?"), (1j, "f8"), ("abcd", "U3"), (None, "f8")],
)
def test_out_refuses_values_that_it_would_change(item, dtype):
    with pytest.raises(ow.ShapeError, match="cannot hold: give it a wider dtype"):
        ow.stack([item], out=np.zeros(1, dtype))


def test_out_never_broadcasts():
    with pytest.raises(ow.ShapeError, match=r"\(1,\), but the rows of out have shape \(3,\)"):
        ow.stack([np.ones(1)], out=np.zeros((1, 3)))


def test_an_unusable_out_is_refused_before_an_item_is_taken():
    items = iter([step(0)])
    with pytest.raises(ValueError, match=r"out\['reward'\] is read-only"):
        ow.stack(items, out=room(1) | {"reward": np.broadcast_to(0.0, 1)})
    with pytest.raises(TypeError, match=r"out\['reward'\] is a float"):
        ow.stack(items, out=room(1) | {"reward": 0.0})
    assert len(list(items)) == 1


def test_an_object_array_in_out_takes_infos_whose_keys_vary():
    infos = [{}, {"episode": {"r": 1.0}}, None]
    assert ow.stack(infos, out=np.empty(3, object)).tolist() == infos
    assert ow.concat([infos[:2], infos[2:]], out=np.empty(3, object)).tolist() == infos


def test_concat_writes_lists_of_steps_into_out():
    assert ow.concat([[1.0, 2.0], [], [3]], out=np.zeros(3)).tolist() == [1, 2, 3]
    with pytest.raises(ow.ShapeError, match="uneven entries"):
        ow.concat([[[1], [2, 3]]], out=np.zeros((2, 1)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_out_may_hold_tensors(dtype):
    torch = pytest.importorskip("torch")
    out = torch.zeros(2, 2, dtype=getattr(torch, dtype))
    assert ow.stack([np.float32([1, 2]), torch.tensor([3, 4])], out=out) is out
    assert out.tolist() == [[1, 2], [3, 4]]


@both
def test_out_is_filled_with_no_copy_in_between(join):
    item = np.ones((1024, 1024), np.uint8).T
    out = np.empty((2, 1024, 1024) if join is ow.stack else (2048, 1024), np.float32)
    tracemalloc.start()
    try:
        join(iter([item, item]), out=out)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < item.nbytes / 4
    assert out.all()


def test_other_threads_run_during_a_large_copy():
    item, out = np.ones(8 * MiB, np.uint8), np.empty((1, 8 * MiB), np.uint8)
    go, ran = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The thread now runs only if this one gives up the GIL.
    try:
        thread.start()
        go.set()
        assert any(ow.stack([item], out=out) is out and ran.is_set() for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_stacking_from_a_channel_takes_what_it_needs_and_holds_nothing(channel):
    for out in None, room(4):
        for index in range(5):
            channel.send(step(index))
        assert_same(ow.stack(islice(channel, 4), out=out), steps(4))
        assert channel.stats().held_bytes == 0
        assert channel.receive(timeout=0)["reward"] == 2


def test_concat_drains_a_closed_channel(channel):
    for rows in 2, 3:
        channel.send(steps(rows))
    channel.close()
    assert ow.concat(channel)["reward"].tolist() == [0, 0.5, 0, 0.5, 1]
    assert channel.stats().held_bytes == 0


def test_batches_that_the_caller_holds_stay_usable(channel):
    channel.send(step(0))
    batch = channel.receive()
    assert_same(ow.stack([batch, step(1)]), steps(2))
    assert batch["reward"] == 0


def test_an_error_holds_no_block_of_the_channel(channel):
    sent = [step(0), step(1) | {"obs": np.ones(7)}]
    for value in sent:
        channel.send(value)
    with pytest.raises(ow.ShapeError) as caught:
        ow.stack(islice(channel, 2))
    assert_equal(caught.value.consumed, sent)
    assert channel.stats().held_bytes == 0


def test_the_end_of_a_channel_is_closed(channel):
    channel.send(step(0))
    channel.close()
    assert_same(ow.stack(islice(channel, 32)), steps(1))
    with pytest.raises(ow.Closed):
        ow.stack(islice(channel, 32))


@containers
@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
@pytest.mark.parametrize("shape", [(2, 3), (2, 1024), (0, 3)])
@pytest.mark.parametrize("last_dtype", ["i4", "f4"])
def test_the_new_axis_goes_where_numpy_puts_it(container, axis, shape, last_dtype):
    arrays = list(np.random.default_rng(0).integers(100, size=(4, *shape), dtype="i4"))
    arrays[-1] = arrays[-1].astype(last_dtype)
    items = [{"obs": array, "version": index} for index, array in enumerate(arrays)]
    expected = {"obs": np.stack(arrays, axis), "version": np.array([0, 1, 2, 3])}
    stacked = ow.stack(container(items), axis=axis)
    assert_same(stacked, expected)
    assert stacked["obs"].flags.c_contiguous

    out = {key: np.zeros_like(leaf) for key, leaf in expected.items()}
    assert_array_equal(ow.stack(items[:3], axis=axis, out=out)["obs"], np.stack(arrays[:3], axis))
    assert ow.stack(container(items), axis=axis, out=out) is out
    assert_same(out, expected)
    with pytest.raises(ow.ShapeError, match="makes 5 rows") as caught:
        ow.stack(items * 2, axis=axis, out=out)
    assert_equal(caught.value.consumed, [*items, items[0]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_stack_along_any_axis(dtype):
    torch = pytest.importorskip("torch")
    items = list(torch.arange(6, dtype=getattr(torch, dtype)).reshape(2, 3))
    expected = torch.stack(items, 1)
    assert torch.equal(ow.stack(items, axis=1), expected)
    assert torch.equal(ow.stack(items, axis=1, out=torch.empty_like(expected)), expected)


def test_an_axis_that_a_leaf_lacks_is_named():
    with pytest.raises(ow.ShapeError, match=r"value\['x'\] is 1-d.*axis 2.*from -2 to 1") as caught:
        ow.stack([{"x": np.ones(3)}], axis=2)
    assert_equal(caught.value.consumed, [{"x": np.ones(3)}])
    with pytest.raises(TypeError, match="axis=None is None: give an int"):
        ow.stack([np.ones(3)], axis=None)


@pytest.mark.parametrize("present", [1.5, np.ones(2), {"pixels": np.ones(2)}])
@pytest.mark.parametrize("missing", [0, 1, 2])
def test_a_part_that_is_sometimes_none_gives_an_object_array(present, missing):
    parts = [None if index == missing else present for index in range(3)]
    stacked = ow.stack({"next_obs": part} for part in parts)["next_obs"]
    assert (stacked.shape, stacked.dtype) == ((3,), object)
    assert_equal(list(stacked), parts)


@both
def test_masks_are_kept(join):
    masked = np.ma.array([1, 2], mask=[False, True])
    assert join([np.array([3, 4]), masked]).ravel().tolist() == [3, 4, 1, None]
    with pytest.raises(ow.ShapeError, match="has masked values, but out has no mask"):
        join([masked], out=np.zeros_like(join([masked.data])))


def test_an_interrupt_carries_what_was_consumed():
    def interrupted():
        yield step(1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        ow.stack(interrupted())
    assert_equal(caught.value.consumed, [step(1)])
