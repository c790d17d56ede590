"""The channel in an event loop."""

import asyncio
import contextlib
import gc
import random
import time
import weakref

import numpy as np
import pytest
import ray
from support import MiB, eventually

import obswire as ow


def test_an_async_actor_answers_calls_while_it_waits(channel):
    @ray.remote(num_cpus=0)
    class Learner:
        async def run(self, channel):
            return [batch.copy() async for batch in channel]

        async def echo(self, channel, value):
            await channel.send_async(value)

    learner = Learner.remote()
    running = learner.run.remote(channel)
    for number in range(3):
        ray.get(learner.echo.remote(channel, number))
    channel.close()
    assert ray.get(running) == [0, 1, 2]


def test_many_coroutines_wait_on_both_ends(cluster):
    async def main(channel):
        with pytest.raises(ow.Empty):
            await channel.receive_async(timeout=0.02)
        receivers = [asyncio.create_task(channel.receive_async()) for _ in range(300)]
        await asyncio.gather(*(channel.send_async(number) for number in range(302)))
        with pytest.raises(ow.Full):
            await channel.send_async(None, timeout=0.02)
        batches = [*await asyncio.gather(*receivers), channel.receive(), channel.receive()]
        assert sorted(batch.value for batch in batches) == list(range(302))

    with ow.Channel(4 * MiB, maxsize=2) as channel:
        asyncio.run(main(channel))


def test_first_uses_at_once_take_one_place_and_leave_no_loop_behind(cluster):
    async def main(channel):
        await asyncio.gather(*(channel.send_async(number) for number in range(100)))
        for _ in range(100):
            await channel.receive_async()
        with pytest.raises(ow.Empty):
            await channel.receive_async(timeout=0.01)
        return weakref.ref(asyncio.get_running_loop())

    with ow.Channel("512KiB") as channel:  # with places for 64 processes
        loop = asyncio.run(main(channel))
        assert len(channel.stats().processes) == 1
        eventually(lambda: gc.collect() is not None and loop() is None)


def test_calls_that_start_together_act_in_their_order(channel):
    async def main():
        await channel.send_async(None)  # Calls that wait to join the channel have no order.
        (await channel.receive_async()).release()
        await asyncio.gather(*map(channel.send_async, range(300)))
        batches = await asyncio.gather(*(channel.receive_async() for _ in range(300)))
        return [batch.value for batch in batches]

    assert asyncio.run(main()) == list(range(300))


def test_a_channel_that_is_always_ready_does_not_starve_the_loop(channel):
    async def main():
        other = asyncio.create_task(asyncio.sleep(0))
        for _ in range(5):
            await channel.receive_async()
            time.sleep(0.001)  # the program's own work, for which the loop must not wait twice
        assert other.done()

    for number in range(5):
        channel.send(number)
    asyncio.run(main())


@pytest.mark.filterwarnings("ignore::obswire.RetentionWarning")
def test_cancelled_calls_lose_nothing(channel):
    chance = random.Random(0)
    cancelled = {"send": 0, "receive": 0}

    async def despite_cancelling(name, call):
        for _ in range(5):
            task = asyncio.create_task(call())
            for _ in range(chance.choice([1, 2, 3, 50])):
                await asyncio.sleep(chance.choice([0, 0, 0, 0.0002]))
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                return await task
            cancelled[name] += 1
        return await call()  # on a busy machine, no attempt above lasts as long as a Ray call

    async def send():
        for number in range(100):
            value = [np.full(2 * MiB, number, "u1"), ray.put(number) if number % 5 == 0 else None]
            await despite_cancelling("send", lambda value=value: channel.send_async(value))

    async def receive():
        # Kept, so that most are copied out, which is one more place to be cancelled.
        return [await despite_cancelling("receive", channel.receive_async) for _ in range(100)]

    async def main():
        return (await asyncio.gather(send(), receive()))[1]

    channel.send(None)
    channel.receive()
    batches = asyncio.run(main())
    assert [(b[0][0], b[0][-1]) for b in batches] == [(n, n) for n in range(100)]
    assert ray.get([batch[1] for batch in batches[::5]]) == list(range(0, 100, 5))
    stats = channel.stats()
    assert (stats.sent, stats.received, stats.busy_bytes) == (101, 101, 0)
    assert min(cancelled.values()) > 10
