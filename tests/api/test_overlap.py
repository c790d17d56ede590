"""Draws and stacks let other threads run while they copy, which is what `prefetch` relies on."""

import contextvars
import sys
import threading

import numpy as np
import pytest

import obswire as ow
from obswire import _prefetching


def lets_another_thread_run(work, prepare=lambda: None, tries=20):
    """With so long a switch interval, the other thread gets the GIL only if `work` gives it up."""
    turns, interval, stop = [0], sys.getswitchinterval(), threading.Event()

    def count():
        while not stop.wait(1e-4):
            turns[0] += 1

    def attempt():
        prepare()
        sum(range(20_000))  # The other thread is waiting for the GIL by now.
        before = turns[0]
        work()
        return turns[0] > before

    other = threading.Thread(target=count)
    other.start()
    sys.setswitchinterval(10)
    try:
        return any(attempt() for _ in range(tries))
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        other.join()


@pytest.mark.parametrize("options", [{}, {"frames": {"obs": 0}}, {"compress": True}])
def test_a_draw_of_atari_steps_releases_the_gil(options):
    replay = ow.ReplayBuffer(steps=16, **options)
    replay.extend({"obs": (np.arange(16 * 4 * 84 * 84) // 997).astype("u1").reshape(16, 4, 84, 84)})
    assert lets_another_thread_run(lambda: replay.draw(32), tries=2000)
    assert not lets_another_thread_run(lambda: replay.draw(1))  # That would not be worth it.


def test_a_stack_releases_the_gil():
    frames = [np.ones((4, 84, 84), np.uint8)] * 32
    assert lets_another_thread_run(lambda: ow.stack(frames), tries=2000)


def test_a_prefetched_stack_of_messages_releases_the_gil(cluster):
    def send():
        for number in range(32):
            channel.send(np.full((4, 84, 84), number, np.uint8))

    def receive():
        stacks.append(context.run(channel.receive_stacked, 32))

    stacks, context = [], contextvars.copy_context()
    context.run(_prefetching.consumer.set, _prefetching.Consumer())
    with ow.Channel("4MiB") as channel:
        send()
        receive()  # The first one joins the arena.
        assert lets_another_thread_run(receive, send, tries=200)
    assert (stacks[-1] == np.arange(32).reshape(-1, 1, 1, 1)).all()
