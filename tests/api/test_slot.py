"""`reserve`: writing a message in place."""

import collections

import numpy as np
import pytest
from samples import assert_same, frame, step
from support import MiB

import obswire as ow


def test_what_is_written_in_place_arrives_at_the_same_address(channel):
    like = {"obs": frame(), "reward": 0.0, "info": {"lives": np.int8(0), "game": "pong"}}
    with channel.reserve(like) as slot:
        slot["obs"][:] = frame(7)
        slot["reward"] = 1
        slot["info"]["lives"][...] = 3
        address = slot["obs"].ctypes.data
    batch = channel.receive(timeout=0)
    assert batch["obs"].ctypes.data == address
    info = {"lives": np.int8(3), "game": "pong"}
    assert_same(batch.value, {"obs": frame(7), "reward": 1.0, "info": info})
    with pytest.raises(ow.Released, match="ended"):
        slot["obs"]


def test_every_way_of_assigning_is_sent(channel):
    image = np.zeros((2, 2))
    with channel.reserve({"obs": image, "next": image, "more": [0, 0.0]}) as slot:
        slot["obs"] = 1
        slot.value["next"] = np.eye(2)
        slot["more"][0] = 4
        slot["more"][1] = 0.5
        slot["obs"] += 1
    expected = {"obs": np.full((2, 2), 2.0), "next": np.eye(2), "more": [4, 0.5]}
    assert_same(channel.receive().value, expected)

    with channel.reserve(step()) as slot:
        slot.value = step(5)
    assert_same(channel.receive().value, step(5))

    reused = np.zeros((2, 2))
    with channel.reserve({"obs": {"a": image, "b": image}, "more": [image]}) as slot:
        slot["obs"]["a"] = reused
        reused += 1
        slot["obs"].update(b=reused)
        reused += 1
        slot["more"][0] = reused
        reused += 1
    got = channel.receive().value
    assert [got["obs"]["a"].max(), got["obs"]["b"].max(), got["more"][0].max()] == [0, 1, 2]

    with channel.reserve(image) as slot:
        slot[0], slot[[1], :], slot[1, 1] = 1, 2, 2
    assert channel.receive().value.tolist() == [[1, 1], [2, 2]]


def test_a_wrong_write_is_named_and_the_slot_discarded(channel):
    for key, new, error, text in [
        ("obs", np.ones(4), ow.ShapeError, r"slot\['obs'\].*\(3,\).*\(4,\)"),
        ("count", 0.5, TypeError, r"slot\['count'\] has dtype int64"),
        ("info", {"other": 1}, ow.ShapeError, "keys"),
        ("name", "b", TypeError, "fixed"),
    ]:
        like = {"obs": np.ones(3), "count": 0, "info": {"lives": 3}, "name": "a"}
        with pytest.raises(error, match=text), channel.reserve(like) as slot:
            slot[key] = new
    with pytest.raises(TypeError, match="uint8"), channel.reserve(np.zeros(2, "u1")) as slot:
        slot[:] = np.array([0.5, 300.0])
    with pytest.raises(ow.ShapeError, match="length 2"), channel.reserve([0.0]) as slot:
        slot.value.append(1.0)
    with pytest.raises(TypeError, match="use `send`"), channel.reserve(range(2)):
        pass
    with pytest.raises(ow.TooLarge), channel.reserve(np.broadcast_to(0, (10**9,))):
        pass
    stats = channel.stats()
    assert (stats.sent, stats.busy_bytes, stats.held) == (0, 0, 0)


def test_a_view_that_outlives_its_slot_cannot_reach_anyone(cluster):
    with ow.Channel(MiB, maxsize=1) as channel:
        with channel.reserve(frame()) as slot:
            sent_view = slot.value
            sent_view[:] = frame(1)
        sent_view[:] = 0
        assert_same(channel.receive().value, frame(1))

        with pytest.raises(KeyError), channel.reserve(frame()) as slot:
            discarded_view = slot.value
            raise KeyError
        for number in range(20):
            channel.send(frame(number), timeout=0)
            sent_view[:] = discarded_view[:] = 0
            assert_same(channel.receive().value, frame(number))
        assert channel.stats().held == 2


@pytest.mark.filterwarnings("ignore::obswire.RetentionWarning")
def test_keeping_every_slots_view_never_blocks(cluster):
    with ow.Channel(MiB) as channel:
        views = []
        for number in range(40):
            with channel.reserve(frame(), timeout=0) as slot:
                views.append(slot.value)
                views[-1][:] = frame(number)
            assert_same(channel.receive().value, frame(number))
        assert_same(views, [frame(number) for number in range(40)])


def test_reserve_waits_and_fails_as_send_does(cluster):
    with ow.Channel(MiB, maxsize=1) as channel:
        with pytest.raises(ow.Closed), channel.reserve(step()):
            with pytest.raises(ow.Full), channel.reserve(step(), timeout=0.01):
                pass
            channel.close()
        assert list(channel) == []


@pytest.mark.parametrize(
    ("dtype", "new"),
    [
        ("f4", [1, 2, 3]),
        ("u1", (1, 2, 255)),
        ("f4", [[0.1, 2], [3, np.float64(4)]]),
        ("i2", [np.arange(2), np.arange(2)]),
        ("U2", ["a", "bc"]),
        ("i8", []),
    ],
)
def test_a_list_is_copied_in_as_numpy_would(channel, dtype, new):
    expected = np.array(new, dtype)
    with channel.reserve({"obs": np.zeros_like(expected)}) as slot:
        slot["obs"] = new
    assert_same(channel.receive().value, {"obs": expected})


@pytest.mark.parametrize(
    ("dtype", "new", "error"),
    [
        ("u1", [1, 256], TypeError),
        ("i1", np.array([1, 200]), TypeError),
        ("i8", [1.0, 2.0], TypeError),
        ("f4", [1e300, 0], TypeError),
        ("f8", 2**53 + 1, TypeError),
        ("U1", ["a", "bc"], TypeError),
        ("f8", np.ma.array([1, 2], mask=[0, 1]), TypeError),
        ("f8", [1, 2, 3], ow.ShapeError),
        ("f8", [[1], [2, 3]], ow.ShapeError),
    ],
)
def test_nothing_is_wrapped_or_cut_to_fit(channel, dtype, new, error):
    like = {"obs": np.zeros(2, dtype)}
    with pytest.raises(error, match=r"slot\['obs'\]"), channel.reserve(like) as slot:
        slot["obs"] = new


def test_one_reservation_opens_once(channel):
    reservation = channel.reserve({"reward": 0.0})
    with reservation as slot:
        slot["reward"] = 0.5
        with pytest.raises(RuntimeError, match="`reserve` again"), reservation:
            pass
    assert channel.receive().value == {"reward": 0.5}
    assert (channel.stats().sent, channel.stats().busy_bytes) == (1, 0)


def test_fields_work_as_attributes_and_a_wrong_one_is_refused(channel):
    step = collections.namedtuple("Step", "obs reward")
    with channel.reserve(step(np.zeros(3), 0.0)) as slot:
        slot.obs = np.ones(3)
        slot.obs[0] = 5
        slot.reward = 4.0
        with pytest.raises(AttributeError, match="no field 'rewards'"):
            slot.rewards = 4.0
    np.testing.assert_equal(tuple(channel.receive().value), ([5, 1, 1], 4.0))
