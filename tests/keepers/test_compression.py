"""What crosses between nodes: how many bytes, and in how many calls."""

import numpy as np
import pytest
import ray
from samples import assert_same, frame, step
from support import MiB

import obswire as ow
from keepers.clusters import MARKS, noise
from keepers.internals import (
    admitted,
    record_frames,
)
from obswire._client.compression import Compressor, Speedometer
from obswire._client.rpc import KeeperClient
from obswire._shm.messages import Encoded
from obswire._shm.states import Compression

pytestmark = MARKS

FLAT, NOISE = Encoded(np.zeros(MiB, "u1")), Encoded(noise(MiB))


def compressed(compressor, messages):
    return [bool(compressor.shrink(message).expands_to) for message in messages]


def test_auto_rests_after_noise_and_then_tries_again():
    compressor = Compressor(Compression.AUTO)
    compressor.link_speed = 1
    assert compressed(compressor, [FLAT] * 3) == [True] * 3
    assert not any(compressed(compressor, [NOISE] * 200))
    after = compressed(compressor, [FLAT] * 70)
    assert not after[0] and all(after[65:])


@pytest.mark.parametrize(
    ("compress", "least", "most"), [("auto", 1, 9), (True, 200, 200), (False, 0, 0)]
)
def test_only_auto_gives_way_to_a_link_that_is_faster_than_the_codec(compress, least, most):
    compressor = Compressor(Compression(compress))
    compressor.link_speed = 1e18
    assert least <= sum(compressed(compressor, [FLAT] * 200)) <= most


def test_transfers_that_overlap_are_timed_together():
    link = Speedometer()
    for second in range(100):
        link.note(10**9, second - 2, second + 1)
    assert link.speed == pytest.approx(1e9, rel=0.01)


@pytest.mark.parametrize("compress", ["auto", True, False])
def test_frames_cross_compressed_and_arrive_as_aligned_views(far, compress):
    with ow.Channel(compress=compress) as channel:
        ray.get(far(lambda channel: channel.send(None), channel))
        channel.receive(timeout=60)
        frames = record_frames(channel)
        channel.close_after(far(lambda c: [c.send(frame(n)) for n in range(50)], channel))
        for number, batch in zip(range(50), channel, strict=True):
            assert_same(batch.value, frame(number))
            assert batch.zero_copy and batch.value.ctypes.data % 64 == 0
        part = sum(frames()) / (50 * frame().nbytes)
        assert part < 0.5 if compress else part >= 1


def test_a_fast_stream_of_steps_fills_frames_larger_than_the_first_arena(far):
    def send_steps(channel, value):
        for _ in range(50_000):
            channel.send(value)

    with ow.Channel() as channel:
        ray.get(far(lambda channel: channel.send(None), channel))
        channel.receive(timeout=60)
        frames = record_frames(channel)
        channel.close_after(far(send_steps, channel, step()))
        assert sum(1 for _ in channel) == 50_000
        assert 50_000 / len(frames()) > 512  # the most messages that a first arena could hold


def test_a_default_channel_sets_aside_only_the_in_flight_that_it_needs(far):
    with ow.Channel() as channel:
        ray.get(far(lambda channel: channel.send(step()), channel))
        ((_, here),), ((_, there),) = admitted(channel), ray.get(far(admitted, channel))
        assert 0 < here == there < MiB // 2


def test_a_far_group_takes_one_call(far):
    def receive(channel):
        asked, ask = [], KeeperClient.ask
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(KeeperClient, "ask", lambda *args: asked.append(args) or ask(*args))
            columns = channel.receive_stacked(200)
        # Another thread may be tidying up after the channel of an earlier test.
        return columns, sum(client.name == channel._settings.id for client, *_ in asked)

    with ow.Channel() as channel:
        for number in range(201):
            channel.send(step(number))
        columns, calls = ray.get(far(receive, channel))
        assert_same(columns, ow.stack([step(number) for number in range(200)]))
        assert calls == 1
        assert_same(channel.receive(timeout=0).value, step(200))


def test_a_far_group_that_does_not_stack_loses_nothing(far):
    def receive(channel):
        with pytest.raises(ow.ShapeError) as caught:
            channel.receive_stacked(5)
        return len(caught.value.consumed), [len(batch.value) for batch in channel]

    with ow.Channel() as channel:
        for length in (1, 1, 2, 3, 4):
            channel.send(np.zeros(length))
        channel.close()
        assert ray.get(far(receive, channel)) == (3, [3, 4])


@pytest.mark.parametrize("period", [1, 2, 3, 16, 84])
@pytest.mark.parametrize("size", [200, 4097, MiB + 1])
def test_a_compressed_message_expands_to_itself_or_is_refused(size, period):
    data = np.resize(noise(period), size)
    shrunk = Compressor(Compression.ALWAYS).shrink(Encoded(data))
    assert shrunk.expands_to == size
    np.testing.assert_array_equal(shrunk.expanded().data, data)
    with pytest.raises(ValueError, match="damaged"):
        Encoded(shrunk.data[:-1], expands_to=size).expanded()
