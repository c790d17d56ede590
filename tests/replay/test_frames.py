"""`frames` and `compress` save memory, and never change a drawn byte."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import obswire as ow
from replay import samples

FRAMES = {"obs": 0, "next_obs": 0}
LZ4 = pa.Codec("lz4_raw")
BLOCK, PAYLOAD, LAST = 256, 252, 2**32 - 1


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def stacks(frames, depth=4, axis=0, padding="first"):
    """The stack that an agent sees at each frame of an episode."""
    pad = frames[0] if padding == "first" else np.zeros_like(frames[0])
    padded = [pad] * (depth - 1) + list(frames)
    return [np.stack(padded[t : t + depth], axis) for t in range(len(frames))]


def play(frames, actors, episode, **stacking):
    """Steps of `actors`, who take turns, each in episodes of that many frames."""
    runs = []
    for run in np.split(frames, actors):
        seen = [stacks(part, **stacking) for part in np.split(run, len(run) // episode)]
        runs.append([{"obs": s[t], "next_obs": s[t + 1]} for s in seen for t in range(episode - 1)])
    return [step for turn in zip(*runs, strict=True) for step in turn]


def stored_frames(replay):
    return sum(pool.slab.live for pool in replay._table.storage.pools)


def assert_holds_the_newest(replay, steps):
    drawn = replay.draw(300)
    assert drawn.ids.min() >= len(steps) - len(replay)
    expected = ow.stack([steps[id_] for id_ in drawn.ids])
    for key, leaves in expected.items():
        np.testing.assert_array_equal(drawn.value[key], leaves, strict=True)


def test_each_frame_of_short_episodes_is_stored_once():
    episodes = np.split(noise(7, 6, 6), [2, 3])
    steps = [{"obs": stack} for frames in episodes for stack in stacks(frames, depth=3)]
    replay = ow.ReplayBuffer(steps=10, frames={"obs": 0}, seed=0)
    replay.extend(steps)
    assert stored_frames(replay) == 7
    assert_holds_the_newest(replay, steps)


@pytest.mark.parametrize("padding", ["first", "zeros"])
@pytest.mark.parametrize(
    ("frame", "depth", "axis"),
    [((9, 7), 4, 0), ((9, 7), 4, -1), ((9, 7), 3, 2), ((9, 7), 4, 1), ((4, 5, 3), 2, -2)],
)
def test_interleaved_actors_store_about_a_frame_a_step(frame, depth, axis, padding):
    steps = play(noise(1600, *frame), 16, 50, depth=depth, axis=axis, padding=padding)
    replay = ow.ReplayBuffer(steps=1200, frames=dict.fromkeys(FRAMES, axis), seed=0)
    replay.extend(ow.stack(steps))
    assert stored_frames(replay) <= 1.1 * len(replay) == 1.1 * 1200
    assert_holds_the_newest(replay, steps)


def test_next_of_extends_frames_to_the_other_key():
    steps = play(noise(100, 8, 8).astype(np.float32), 1, 100, axis=-1)
    replay = ow.ReplayBuffer(steps=100, frames={"obs": -1}, next_of={"next_obs": "obs"}, seed=0)
    replay.extend(steps)
    assert stored_frames(replay) == 100
    assert_holds_the_newest(replay, steps)


@pytest.mark.parametrize("compress", [False, True])
def test_one_frame_may_fill_every_stack(compress):
    steps = [{"obs": np.ones((300, 1024), np.uint8)}] * 5
    replay = ow.ReplayBuffer(steps=3, frames={"obs": 0}, compress=compress)
    replay.extend(steps)
    assert stored_frames(replay) <= 5
    assert replay.sample(4)["obs"].all()


def test_leaves_of_any_size_and_dtype_are_compressed_side_by_side():
    def step(i):
        depth = np.full((2, 40, 40), i / 7, np.float32)
        return {"rgb": np.full((60, 60, 3), i % 256, "u1"), "depth": depth, "arm": noise(9, seed=i)}

    steps = list(map(step, range(500)))
    replay = ow.ReplayBuffer(steps=400, frames={"depth": 0}, compress=True, seed=0)
    replay.extend(steps)
    assert replay.nbytes < 400 * 800
    assert_holds_the_newest(replay, steps)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": {"pixels": 0}}, r"frames names 'pixels', but .* \['obs', 'next_obs'\]"),
        ({"frames": {"obs": 3}}, r"axis 3 for step\['obs'\], which has shape \(4, 5, 6\)"),
        ({"frames": {"obs": 0, "next_obs": 1}, "next_of": {"next_obs": "obs"}}, "one axis"),
    ],
)
def test_frames_must_fit_the_first_step(options, message):
    with pytest.raises(ow.ShapeError, match=message):
        ow.ReplayBuffer(steps=4, **options).append(dict.fromkeys(FRAMES, noise(4, 5, 6)))


def saved_alone(leaf):
    """The header and the blocks of a buffer of one compressed leaf. These are in a row."""
    replay = ow.ReplayBuffer(steps=1, compress=True)
    replay.append(leaf)
    np.testing.assert_array_equal(replay.sample(1)[0], leaf)
    header, data = samples.saved(replay)
    return header, np.frombuffer(data, np.uint8, offset=4).reshape(-1, BLOCK)


def load_with_record(state, body):
    """Load `state`, with `body` in the place of its leaf's stored bytes."""
    record = len(body).to_bytes(4, "little") + body
    count = -(-len(record) // PAYLOAD)
    blocks = np.zeros((count, BLOCK), np.uint8)
    blocks[:, :4] = np.array([*range(1, count), LAST], "<u4").view("u1").reshape(-1, 4)
    blocks[:, 4:] = np.frombuffer(record.ljust(count * PAYLOAD), "u1").reshape(count, -1)
    header, _ = state
    header["store"]["pools"][0]["used"] = count
    return samples.loaded(header, bytes(4) + blocks.tobytes())


# Patterns of any period, repeated to any length, beside noise, exercise each kind of copy.
PIECES = st.tuples(st.integers(1, 40) | st.integers(1, 70_000), st.integers(1, 600))
LEAVES = st.lists(PIECES, min_size=1, max_size=8).map(
    lambda pieces: np.concatenate(
        [np.resize(noise(period, seed=period), period + more) for period, more in pieces]
        + [np.zeros(1024, np.uint8)]
    )[:: 1 if len(pieces) % 2 else -1]
)


@settings(max_examples=30)
@given(LEAVES)
def test_the_stored_bytes_are_lz4_as_pyarrow_reads_and_writes_it(leaf):
    state = saved_alone(leaf)
    record = state[1][:, 4:].tobytes()
    body = record[4 : 4 + int.from_bytes(record[:4], "little")]
    theirs = LZ4.compress(leaf.tobytes(), asbytes=True)
    if len(body) < len(leaf):
        body = LZ4.decompress(body, len(leaf), asbytes=True)
    assert body == leaf.tobytes()
    if len(theirs) < len(leaf):
        np.testing.assert_array_equal(load_with_record(state, theirs).sample(1)[0], leaf)


def test_damaged_bytes_give_an_error_or_a_leaf_and_never_a_crash():
    leaf, rng = np.repeat(noise(200), np.arange(200) % 23), np.random.default_rng(0)
    state, whole, errors = saved_alone(leaf), LZ4.compress(leaf.tobytes(), asbytes=True), 0
    for _ in range(100):
        body = bytearray(whole[: len(whole) - rng.choice([0, 0, 1, 7, 300])])
        body[rng.integers(len(body))] = rng.choice([0, 15, 240, 255])
        try:
            assert load_with_record(state, bytes(body)).sample(1).shape == (1, len(leaf))
        except ValueError as error:
            errors += "damaged" in str(error)
    assert errors > 50


def test_a_broken_chain_of_blocks_is_refused():
    header, blocks = saved_alone(noise(2000))
    blocks[3, 0] = 1
    with pytest.raises(ValueError, match="damaged"):
        samples.loaded(header, bytes(4) + blocks.tobytes())


def test_a_frame_is_never_taken_for_a_longer_one_that_begins_like_it():
    """Decoded at the longer size, it would end in whatever the allocator has left there."""
    shorts = np.arange(40, dtype=np.uint8).repeat(1024).reshape(40, -1)
    steps = [{"short": short, "long": np.append(short, shorts[7])} for short in shorts]
    replay = ow.ReplayBuffer(steps=40, compress=True, seed=0)
    for step in steps:
        leftovers = [step["long"].tobytes() for _ in range(50)]
        del leftovers[::2]
        replay.append(step)
    assert stored_frames(replay) == 80
    assert_holds_the_newest(replay, steps)
