"""TensorDicts stay whole: their batch size, the names of their axes, and their non-tensors."""

import numpy as np
import pytest

import obswire as ow
from obswire._batch.tensors import to_tensors

torch = pytest.importorskip("torch")
tensordict = pytest.importorskip("tensordict")


def rollout(start=0, rows=4):
    obs = torch.arange(start, start + rows * 2.0).reshape(rows, 2)
    made = tensordict.TensorDict(
        {"obs": obs, "next": {"obs": obs + 1}, "empty": {}}, [rows], names=["time"]
    )
    made["prompt"] = tensordict.NonTensorStack(*[f"p{start + row}" for row in range(rows)])
    made["task"] = "lift"
    made["next", "info"] = tensordict.NonTensorStack(
        *[tensordict.NonTensorData([start] * row) for row in range(rows)]
    )
    return made


def assert_same(found, expected):
    assert type(found) is type(expected)
    assert (found.batch_size, found.names) == (expected.batch_size, expected.names)
    assert set(found.keys()) == set(expected.keys())
    for key, entry in expected.items():
        if isinstance(entry, tensordict.TensorDict):
            assert_same(found.get(key), entry)
        else:
            assert (found.get(key).shape, found.get(key).tolist()) == (entry.shape, entry.tolist())


@pytest.mark.parametrize("container", [list, iter])
def test_they_join_as_torch_joins_them(container):
    items = [rollout(start) for start in (0, 10, 20)]
    assert_same(ow.stack(container(items)), torch.stack(items))
    assert_same(ow.stack(container(items), axis=1), torch.stack(items, 1))
    joined = ow.concat(container(items))
    assert_same(joined, torch.cat(items))
    assert (list(joined.batch_size), joined["task"]) == ([12], "lift")
    steps = [items[0][row] for row in range(4)]
    assert ow.stack(container(steps))["prompt"] == ["p0", "p1", "p2", "p3"]


def test_a_string_that_differs_between_items_is_kept_for_each_row():
    items = [rollout(rows=1), rollout(rows=2).set("task", "push")]
    assert ow.concat(items)["task"] == ["lift", "push", "push"]


def test_one_with_no_leaves_has_its_batch_size():
    items = [tensordict.TensorDict({}, [4])] * 3
    assert (ow.stack(items).batch_size, ow.concat(items).batch_size) == ((3, 4), (12,))


def test_out_takes_the_strings_too():
    items = [rollout(100), rollout(200)]
    out = rollout(rows=8)
    assert ow.concat(items, out=out) is out
    assert_same(out, torch.cat(items))
    assert_same(ow.concat(items[:1], out=out), items[0])
    assert_same(ow.stack([items[0][row] for row in range(4)], out=rollout()), items[0])


def test_an_error_hands_them_back_whole():
    items = [rollout(rows=1), rollout(rows=2), rollout().exclude("task")]
    with pytest.raises(ow.ShapeError, match=r"item 2: value lacks the keys \['task'\]") as caught:
        ow.concat(items)
    for found, expected in zip(caught.value.consumed, items, strict=True):
        assert_same(found, expected)
    with pytest.raises(ow.ShapeError, match=r"batch size \[4\].*from 0 to 1"):
        ow.stack([rollout()], axis=2)


def test_they_convert_whole(channel):
    channel.send({"data": rollout()})
    batch = channel.receive()
    assert_same(batch.to_torch()["data"], rollout())
    assert batch.to_torch("meta")["data"]["obs"].is_meta
    row = ow.to_arrow(batch["data"]).to_pylist()[1]
    assert row == {
        "obs": [2, 3],
        "next": {"obs": [3, 4], "info": [0]},
        "prompt": "p1",
        "task": "lift",
    }


def test_they_are_the_steps_of_sequences():
    sequences = ow.Sequences(rollout(), None, [3, 1])
    assert_same(sequences.split(2)[0].steps, rollout()[:3])
    padded, _ = sequences.padded()
    assert padded.batch_size == (2, 3)
    assert padded["prompt"] == [["p0", "p1", "p2"], ["p3", "", ""]]


def test_a_tensorclass_keeps_its_class():
    @tensordict.tensorclass
    class Step:
        obs: torch.Tensor
        task: str
        goal: torch.Tensor = None

    items = [Step(torch.ones(2), task, batch_size=[2]) for task in "ab"]
    joined = to_tensors(ow.concat(items))
    assert (type(joined), joined.batch_size, joined.goal) == (Step, (4,), None)
    assert (joined.obs.tolist(), joined.task) == ([1] * 4, ["a", "a", "b", "b"])


def test_a_lazy_stack_never_loses_a_key():
    even = tensordict.lazy_stack([rollout(), rollout(10)])
    assert ow.concat([even, even])["prompt"][3] == ["p10", "p11", "p12", "p13"]
    uneven = tensordict.lazy_stack([rollout(), rollout().set("extra", np.ones(4))])
    with pytest.raises(ow.ShapeError, match="lazy stack"):
        ow.concat([uneven, uneven])


@pytest.mark.parametrize(("join", "names"), [(ow.stack, [None] * 3), (ow.concat, [None] * 2)])
def test_axes_that_the_items_name_differently_get_no_names(join, names):
    items = [
        tensordict.TensorDict({"obs": torch.ones(2, 2)}, [2, 2], names=order)
        for order in (["env", "time"], ["time", "env"])
    ]
    assert join(items).names == names
