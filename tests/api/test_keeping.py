"""Whatever is kept of messages whose sizes rise and fall, senders go on and the store holds."""

import contextlib
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from arenas import assert_adds_up, identify, in_keeper, message
from support import STORE_SIZE, MiB, eventually

import obswire as ow
from obswire._cli.demo.store import StoreWatch
from obswire._keepers.attachments import Attachments
from obswire._memory import sizing
from obswire._memory.admission import measure_node
from obswire._shm import native

LARGEST = 18_800_000  # about the most that a channel in this store takes
OVERFLOWS = 14 * MiB  # its arena does not fit beside one for messages of 7 MiB


def on_the_heap(handle):
    return in_keeper(handle, lambda hosted: len(hosted._attachments.bodies))


@contextlib.contextmanager
def store_pinned():
    """A view of one word pins so much of the store that `OVERFLOWS` bytes can have no arena."""
    with ow.Channel() as channel:
        channel.send(message(0, 0, 7 * MiB), timeout=30)
        word = channel.receive().value[2][5:6]
        yield channel
    assert word[0] == 5


# Each of these passes one value, and returns what arrives. Nothing else runs that could make room,
# and no timeout allows for waiting, so a sender that would wait fails.


def through_channel(channel, value):
    channel.send(value, timeout=0)
    return [channel.receive(timeout=30).value]


def through_latest(latest, value):
    latest.publish(value)
    return [latest.receive(timeout=30).value]


def through_service(service, value):
    call = service.submit(value, timeout=0)
    requests = next(loop := iter(service.requests(1)))
    request = tuple(column[0] for column in requests.value)
    requests.reply(requests.value)
    del loop
    return [request, call.result(timeout=30)]


def keep_parts(handle, through, seed, count):
    dice, store, kept = random.Random(seed), StoreWatch(), []
    # Sizes climb to the largest in uneven steps, with a fall after each, and then come at random.
    peaks = sorted(dice.randrange(MiB, LARGEST) for _ in range(count // 3 - 1))
    sizes = [size for peak in [*peaks, LARGEST] for size in (peak, dice.randrange(8, peak))]
    sizes += [int(8 * (LARGEST / 8) ** dice.random() ** 0.3) for _ in range(count - len(sizes))]
    for number, size in enumerate(sizes):
        for value in through(handle, message(0, number, size)):
            assert identify(value) == (0, number) and len(value[2]) == max(size // 8, 1)
            start = dice.randrange(len(value[2]))
            part = value[2][start : start + dice.randrange(1, 100)]
            kept.append((part, part.copy()))
        if dice.random() < 0.2:
            del kept[dice.randrange(len(kept))]
        assert all(np.array_equal(*pair) for pair in kept)
        assert sizing.taken(measure_node()) <= sizing.channels_share(STORE_SIZE)
        assert on_the_heap(handle) <= 4
    assert store.overflows() == []


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 6))]
)
@pytest.mark.parametrize(
    ("kind", "through"),
    [(ow.Channel, through_channel), (ow.Latest, through_latest), (ow.Service, through_service)],
)
def test_no_sender_waits_for_what_is_kept(cluster, kind, through, seed):
    with kind() as handle, warnings.catch_warnings():
        warnings.simplefilter("ignore", ow.RetentionWarning)
        keep_parts(handle, through, seed, count=30 if seed else 9)


def test_a_loop_that_binds_a_view_gets_a_larger_message_and_then_views_again(channel):
    def send():
        for number, size in enumerate([9_800_000, *[11_800_000] * 3]):
            channel.send(message(0, number, size), timeout=60)
            eventually(lambda: len(lent) > number, 60)  # noqa: B023
        channel.close()

    lent = []
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(send)
        sending.add_done_callback(lambda _: channel.close())
        for batch in channel:
            value = batch.value
            assert identify(value) == (0, len(lent))
            lent.append(batch.zero_copy)
        sending.result()
    assert lent == [True, False, True, True]
    assert channel.stats().copied == 1
    eventually(lambda: on_the_heap(channel) == 0)


def test_every_way_in_and_out_takes_a_message_that_has_overflowed(cluster):
    values = [message(0, number, OVERFLOWS) for number in range(3)]
    with store_pinned() as channel:
        with channel.reserve(values[0][2], timeout=0) as slot:
            slot.value[:] = values[0][2]
        assert on_the_heap(channel) == 1
        assert np.array_equal(channel.receive_stacked(1)[0], values[0][2])

        channel.send([values[1], ray.put("a ref")], timeout=0)
        value, ref = channel.receive(writable=True).value
        assert (identify(value), ray.get(ref), value[2].flags.writeable) == ((0, 1), "a ref", True)

        channel.send(values[2], timeout=0)
        channel._connection._is_mappable, channel._inbox = False, native.Arena()
        assert identify(channel.receive(timeout=30).value) == (0, 2)
        assert_adds_up(channel.stats())


def test_the_views_of_another_channel_block_nobody_even_after_its_end(cluster):
    with ow.Channel() as channel, ow.Channel(on_full="drop_oldest") as dropping:
        with store_pinned() as other:
            for number in range(2):
                channel.send(message(0, number, OVERFLOWS), timeout=0)
                assert identify(channel.receive().value) == (0, number)
                other.destroy()
            for number in range(4):
                dropping.send(message(0, number, OVERFLOWS), timeout=0)
            assert dropping.stats().dropped == 2  # as in the arena that it should have had
            eventually(lambda: on_the_heap(dropping) == 2)
        channel.send(message(0, 2, OVERFLOWS), timeout=30)
        assert identify(channel.receive().value) == (0, 2)


def test_replies_that_overflow_and_are_not_asked_for_hold_up_no_others(cluster):
    def serve():
        for requests in service.requests(1):
            requests.reply(np.full((1, OVERFLOWS), requests.value[0], np.uint8))

    with store_pinned(), ThreadPoolExecutor() as threads, ow.Service() as service:
        threads.submit(serve)
        calls = [service.submit(number) for number in range(4)]
        for number in reversed(range(4)):
            reply = calls[number].result(timeout=120)
            assert len(reply) == OVERFLOWS and reply.min() == reply.max() == number


def test_only_the_oldest_replaced_version_is_spared_for_its_readers():
    attachments, tokens = Attachments(), [native.stub_token(3, serial) for serial in range(4)]
    for token in tokens:
        attachments.write_piece(token, 0, b"abc")
    assert [attachments.read_piece(token, 1) for token in tokens[1:]] == [b"bc"] * 3
    attachments.sweep(lambda: {tokens[3]})
    assert [attachments.read_piece(token, 0) for token in tokens] == [None, b"abc", None, b"abc"]


def test_an_idle_channel_gives_its_room_to_one_that_needs_it(cluster):
    def never_shrink_unasked(hosted):
        hosted._arenas._quiet_spell = 3600

    with ow.Channel() as training, ow.Channel() as evaluation:
        for number, channel in enumerate([training, evaluation] * 2):
            in_keeper(channel, never_shrink_unasked)
            channel.send(message(0, number, 11 * MiB), timeout=30)
            with channel.receive() as batch:
                assert identify(batch.value) == (0, number) and batch.zero_copy
