"""No call leaves a value in a reference cycle.

The garbage collector counts objects, not bytes, so it would let gigabytes of arrays pile up.
"""

import asyncio
import collections
import gc
import weakref

import numpy as np
import pytest
from support import MiB, eventually

import obswire as ow
from obswire._shm.waiting import Copy

ROWS = 3
Pair = collections.namedtuple("Pair", "first second")
OTHER_COLUMNS = {
    "an array": lambda: np.zeros(ROWS),
    "numbers": lambda: [0.0] * ROWS,
    "a namedtuple": lambda: Pair(np.zeros(ROWS), np.zeros(ROWS)),
    "objects": lambda: np.array([{}, {"lives": 1}, None]),
    "infos": lambda: [{"lives": 1}] * ROWS,
}


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def through_a_channel(batch):
    with ow.Channel() as channel:
        channel.send(batch)
        channel.receive().release()


def as_a_reply(batch):
    with ow.Service() as service:
        calls = [service.submit(row) for row in range(ROWS)]
        next(service.requests(ROWS)).reply(batch)
        for call in calls:
            call.result()


def as_sequences(batch):
    sequences = ow.Sequences(batch, None, [1, ROWS - 1])
    return sequences[1:], sequences.padded(), ow.to_arrow({"tokens": sequences})


def into_a_replay(batch):
    replay = ow.ReplayBuffer(steps=8, optional=["other"])
    replay.extend(batch)
    return replay.draw(2)


def prefetched(batch):
    pytest.importorskip("torch")
    return list(ow.prefetch([batch]))


CALLS = [
    through_a_channel,
    as_a_reply,
    as_sequences,
    into_a_replay,
    lambda batch: ow.concat([batch, batch]),
    lambda batch: ow.from_arrow(ow.to_arrow(batch)),
    prefetched,
]


@pytest.mark.parametrize("other", OTHER_COLUMNS)
@pytest.mark.parametrize("call", CALLS)
def test_a_batch_is_freed_with_its_last_reference(cluster, call, other):
    for _ in range(2):  # The first call may import a library, which leaves cycles of its own.
        batch = {"obs": np.zeros((ROWS, 5)), "other": OTHER_COLUMNS[other]()}
        call(batch)
    obs = weakref.ref(batch["obs"])
    del batch
    eventually(lambda: obs() is None)


def test_a_cancelled_copy_frees_its_message():
    async def cancel():
        message = np.zeros(64 * MiB, np.uint8)
        task = asyncio.create_task(copy(Copy(message.copy, message.nbytes)))
        await asyncio.sleep(0)
        task.cancel()
        assert await task == "cancelled"
        return weakref.ref(message)

    async def copy(step):
        try:
            await step.wait_async()
        except asyncio.CancelledError:
            return "cancelled"

    message = asyncio.run(cancel())
    eventually(lambda: message() is None)
