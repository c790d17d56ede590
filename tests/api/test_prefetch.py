"""`ow.prefetch` on the CPU. tests/devices has it on other devices."""

import itertools
import threading

import numpy as np
import pytest
import ray
from support import eventually

import obswire as ow

torch = pytest.importorskip("torch")


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "obswire-prefetch"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not threads()


def fill(channel, numbers, size=3):
    for number in numbers:
        channel.send({"x": np.full(size, number)})


def numbers_in(channel):
    channel.close()
    return [int(batch["x"][0]) for batch in channel]


def test_it_runs_no_further_ahead_than_its_depth():
    made = []
    source = (made.append(n) or {"x": np.array([n]), "name": "a"} for n in itertools.count())
    items = ow.prefetch(source, depth=3)
    assert not made and not threads()
    for number in range(4):
        item = next(items)
        assert item["x"].equal(torch.tensor([number])) and item["name"] == "a"
        eventually(lambda n=number: len(made) >= n + 4)
    assert [int(item["x"]) for item in items.close()] == [4, 5, 6] and len(made) == 7
    assert list(items) == items.close() == []


def test_bad_arguments_are_refused_at_once(channel):
    for source, options, error in [
        (3, {}, TypeError),
        ([], {"depth": 0}, ValueError),
        ([], {"device": "nowhere"}, RuntimeError),
        (channel.stacked(2, out=np.zeros(2)), {}, ValueError),
    ]:
        with pytest.raises(error):
            ow.prefetch(source, **options)


def test_errors_arrive_in_their_place_and_the_source_may_go_on():
    items = ow.prefetch(map(lambda n: 6 // n, [1, 2, 0, 3]), depth=4)  # noqa: C417
    assert [next(items), next(items)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(items)
    assert list(items) == [2]

    replay = ow.ReplayBuffer(steps=4)
    with ow.prefetch(replay.draws(2)) as draws:
        with pytest.raises(ow.Empty):
            next(draws)
        replay.append(1.5)
        drawn = next(draws)
    assert drawn.value.tolist() == [1.5, 1.5] and type(drawn.ids) is np.ndarray


def test_an_error_that_the_program_keeps_does_not_keep_the_thread():
    with pytest.raises(ZeroDivisionError) as kept:
        for _ in ow.prefetch(1 // n for n in [1, 0]):
            pass
    assert kept.tb is not None and not threads()


def test_a_channel_is_read_to_its_end_without_copies(channel):
    fill(channel, range(10))
    channel.close()
    kept = list(ow.prefetch(channel))
    assert [value["x"].tolist() for value in kept] == [[n] * 3 for n in range(10)]
    assert (channel.stats().held, channel.stats().copied) == (10, 0)


@pytest.mark.parametrize("closed", [False, True])
def test_messages_that_were_fetched_ahead_go_back(channel, closed):
    fill(channel, range(5))
    channel.send({"x": [5], "ref": ray.put("beside")})
    if closed:
        channel.close()
    for _ in ow.prefetch(channel, depth=8):
        eventually(lambda: channel.stats().received == 6)
        break
    assert not threads() and (channel.stats().received, channel.stats().queued) == (1, 5)
    assert [channel.receive()["x"][0] for _ in range(4)] == [1, 2, 3, 4]
    assert ray.get(channel.receive()["ref"]) == "beside"


@pytest.mark.parametrize("size", [3, 4000])
def test_stacks_that_were_fetched_ahead_go_back(channel, size):
    fill(channel, range(13), size)
    with pytest.raises(KeyError):
        for stack in ow.prefetch(channel.stacked(5)):
            assert (stack["x"] == torch.arange(5)[:, None]).all()
            eventually(lambda: channel.stats().received == 13)
            raise KeyError
    assert not threads() and channel.stats().queued == 8
    assert (channel.receive_stacked(8)["x"] == np.arange(5, 13)[:, None]).all()


def test_messages_of_an_error_that_nobody_saw_go_back(channel):
    fill(channel, range(3))
    fill(channel, [3], size=1)
    with ow.prefetch(channel.stacked(2)) as stacks:
        next(stacks)
        eventually(lambda: channel.stats().received == 4)
    assert numbers_in(channel) == [2, 3]


def test_a_full_channel_loses_nothing_over_many_loops(cluster):
    with ow.Channel(maxsize=2) as channel:
        sender = threading.Thread(target=fill, args=[channel, range(60), 4000])
        sender.start()
        seen = []
        for source in [channel, channel.stacked(1), iter(channel)] * 4:
            seen += [int(v["x"].ravel()[-1]) for v in itertools.islice(ow.prefetch(source), 4)]
        seen += [int(channel.receive()["x"][0]) for _ in range(12)]
        sender.join()
        assert seen == list(range(60)) and channel.stats().received == 60


def test_leaving_ends_a_generator_that_waits_on_a_channel(channel):
    def source():
        try:
            yield from (batch.copy() for batch in channel)
        finally:
            ended.append(channel.stats().received)

    ended = []
    fill(channel, [0])
    for _ in ow.prefetch(ow.prefetch(source())):
        break
    assert ended == [1]


def test_a_source_that_cannot_be_interrupted_does_not_hold_the_loop(monkeypatch):
    monkeypatch.setattr("obswire._api.prefetch._PATIENCE", 0.01)
    gate, calls = threading.Semaphore(1), []
    for _ in ow.prefetch(iter(lambda: calls.append(0) or gate.acquire(), None)):
        eventually(lambda: len(calls) == 2)
        break
    gate.release(5)
    eventually(lambda: not threads())
    assert len(calls) == 2


@pytest.mark.exhaustive
def test_a_task_that_waits_lets_its_sender_start(channel):
    @ray.remote(num_cpus=4)
    def learn(channel):
        ray.remote(lambda: channel.send(7)).remote()
        return next(ow.prefetch(channel))

    assert ray.get(learn.remote(channel), timeout=60) == 7


def test_draws_are_whole_while_the_loop_adds_steps():
    replay = ow.ReplayBuffer(steps=64, alpha=1, frames={"obs": 0}, compress=True)
    pattern = np.arange(4 * 4096).reshape(4, 4096) // 50

    def add(numbers):
        replay.extend({"obs": (pattern + numbers[:, None, None]).astype("u1"), "n": numbers})

    add(np.arange(8))
    for turn, drawn in enumerate(itertools.islice(ow.prefetch(replay.draws(48)), 60), 1):
        add(np.arange(8) + 8 * turn)
        replay.update_priorities(drawn.ids, drawn.weights)
        obs, numbers = drawn.value["obs"].numpy(), drawn.value["n"].numpy()
        assert (obs == (pattern + numbers[:, None, None]).astype("u1")).all()


@pytest.mark.exhaustive
def test_a_loop_that_adds_to_a_shared_replay_does_not_wait_for_itself(cluster):
    with ow.SharedReplay(steps=20_000, samples_per_insert=1) as replay:
        replay.extend(np.arange(64.0))
        for drawn in itertools.islice(ow.prefetch(replay.draws(4)), 3):
            assert drawn.value.shape == (4,)
            replay.extend(np.arange(5000.0), timeout=20)
