"""Which side is slow, from figures and from real programs."""

import contextlib
import fractions
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import ray
from arenas import CAN_FORK, Forks, in_keeper, joined_to
from support import MiB, eventually

import obswire as ow
from obswire._cli import doctor


def figures(blocked=0.0, starved=0.0, **more):
    """Ten seconds of a sender and a receiver."""
    blank = ow.ProcessStats("node", 1, "name", 0, 0, 0, 0, 0.0, 0.0)
    rows = (
        replace(blank, sent=10**6, blocked_seconds=blocked),
        replace(blank, received=10**6, starved_seconds=starved),
    )
    times = {"seconds": 10.0, "blocked_seconds": blocked, "starved_seconds": starved}
    return ow.Stats(MiB, sent=10**6, received=10**6, processes=rows, **(times | more))


@pytest.mark.parametrize(
    ("stats", "side", "words"),
    [
        (figures(blocked=2, starved=3, queued=5), None, "sent 1,000,000 (100,000.0/s)"),
        (figures(starved=0.1, seconds=0.1), None, ""),
        (figures(starved=9), "senders", "wait 90% of their time: try more actors"),
        (figures(starved=9, pickled=900_000), "senders", "90% of the messages have a key that is"),
        (figures(blocked=9, queued=2), "receivers", "a faster learner"),
        (figures(blocked=1.5, starved=6, queued=48_801), "receivers", "48,801 messages are queued"),
        (
            figures(blocked=9, queued=2, stalled_seconds=8),
            "receivers",
            "Nobody has received for 8 s",
        ),
        (figures(blocked=2, starved=6, stalled_seconds=3), "receivers", "Nobody has received"),
        (replace(figures(blocked=9, stalled_seconds=3), received=2), "receivers", "are slow"),
        (figures(queued=1, stalled_seconds=8), None, ""),
        (figures(kind="service", queued_seconds=9, stalled_seconds=8), "receivers", "has served"),
        (figures(dropped=500_000), "receivers", "500,000 were dropped"),
        (figures(blocked=9, queued=900, queued_elsewhere=800), "receivers", ""),
        (figures(blocked=9, starved=9, queued=9, queued_elsewhere=9), "link", "compress=True"),
        (figures(kind="latest", starved=9), None, "published"),
        (figures(kind="service", starved=4, served_seconds=4), None, ""),
        (figures(kind="service", starved=9), "senders", "callers are slow"),
        (figures(kind="service", served_seconds=9), "receivers", "faster model"),
        (figures(kind="service", starved=9, elsewhere_seconds=9), "link", "near="),
    ],
)
def test_the_verdict_follows_from_the_figures(stats, side, words):
    assert stats.bottleneck == side and words in str(stats)


@contextlib.contextmanager
def running(handle, *loops):
    """Repeat each function in a thread, until the block ends and destroys the handle."""

    def repeat(step):
        with contextlib.suppress(ow.Broken, ow.Unanswered):
            while True:
                step()

    with ThreadPoolExecutor() as threads:
        with handle:
            futures = [threads.submit(repeat, step) for step in loops]
            yield
        for future in futures:
            future.result()


def first_verdict(handle):
    return eventually(lambda: (stats := handle.stats()).bottleneck and stats, within=30)


@pytest.mark.parametrize(("pauses", "side"), [((0.02, 0), "senders"), ((0, 0.02), "receivers")])
def test_the_slow_side_is_named(cluster, pauses, side):
    channel = ow.Channel(maxsize=4)

    def send():
        time.sleep(pauses[0])
        channel.send(fractions.Fraction(1, 3))

    def receive():
        time.sleep(pauses[1])
        channel.receive()

    with running(channel, send, receive):
        stats = first_verdict(channel)
        assert stats.bottleneck == side and f"The {side} are slow" in str(stats)
        assert "pickled, so" in str(stats)
        problems = [finding.problem for finding in doctor.examine(None, None).findings]
        assert any(f"The {side} are slow" in problem for problem in problems)


def test_a_receiver_that_has_raised_is_not_called_slow(cluster):
    @ray.remote(num_cpus=0)
    def learn(channel):
        for batch in channel:
            if batch.value == 200:
                raise ValueError("a bug in the learner")

    channel, numbers = ow.Channel(maxsize=4), itertools.count()
    with running(channel, lambda: channel.send(next(numbers))):
        with pytest.raises(ValueError, match="a bug"):
            ray.get(learn.remote(channel))
        text = eventually(
            lambda: "Nobody has received" in (now := str(channel.stats())) and now, 30
        )
        assert "4 messages are queued" in text and "has raised" in text and "slow" not in text
        channel.receive()
        assert "Nobody" not in str(channel.stats())


@pytest.mark.skipif(not CAN_FORK, reason="the process that dies is forked")
def test_a_message_that_its_receiver_dies_with_was_received_and_is_not_lost(channel):
    def die_holding(channel):
        with channel.receive():
            os.kill(os.getpid(), signal.SIGKILL)

    channel.send("taken")
    channel.send("next")
    with Forks(channel) as forks:
        forks.end(forks.start(die_holding), patience=30)
    stats = eventually(lambda: not (now := channel.stats()).held and now)
    assert (stats.sent, stats.received, stats.lost, stats.queued) == (2, 1, 0, 1)
    assert channel.receive().value == "next"


def test_a_balanced_program_gets_no_verdict(cluster):
    channel = ow.Channel(maxsize=16)
    with running(
        channel,
        lambda: (time.sleep(0.01), channel.send(1)),
        lambda: (time.sleep(0.01), channel.receive()),
    ):
        stats = eventually(lambda: (now := channel.stats()).received > 60 and now, within=30)
        assert stats.seconds > 0.5 and stats.bottleneck is None


def test_groups_that_stay_small_are_explained(cluster):
    service = ow.Service()

    def call():
        for pending in [service.submit({"tokens": np.zeros(size)}) for size in range(1, 9)]:
            pending.result()

    def serve():
        for requests in service.requests(8):
            time.sleep(0.01)
            requests.reply(np.zeros(len(requests)))

    with running(service, call, serve):
        stats = first_verdict(service)
    assert (stats.bottleneck, stats.mean_group_size) == ("receivers", 1)
    assert "ragged=" in str(stats) and "groups of 1.0" in str(stats)
    assert 0.01 * (stats.received - 1) <= stats.served_seconds <= stats.seconds
    assert stats.served_seconds < stats.queued_seconds < 8 * stats.seconds


@pytest.mark.skipif(not CAN_FORK, reason="the process that dies is forked")
def test_totals_keep_the_dead_and_are_never_less_than_a_row(cluster):
    def wait_both_ways(channel):
        with contextlib.suppress(ow.Empty):
            channel.receive(timeout=0.05)
        channel.send(1)
        with contextlib.suppress(ow.Full):
            channel.send(2, timeout=0.05)
        channel.receive()

    def die(channel):
        wait_both_ways(channel)
        os.kill(os.getpid(), signal.SIGKILL)

    with ow.Channel(maxsize=1) as channel:
        with Forks(channel) as forks:
            forks.end(forks.start(die), patience=30)
        dead = eventually(lambda: not (now := channel.stats()).processes and now)
        assert (dead.sent, dead.received) == (1, 1)
        assert dead.starved_seconds > 0 and dead.blocked_seconds > 0

        joined_to(channel)  # or joining could use up the first timeout
        wait_both_ways(channel)
        assert in_keeper(channel, lambda hosted: hosted._arenas._try_moving(2 * MiB))
        stats = channel.stats()
        (row,) = stats.processes
        for name in ("sent", "received", "starved_seconds", "blocked_seconds"):
            assert getattr(row, name) > 0
            assert getattr(stats, name) == pytest.approx(getattr(dead, name) + getattr(row, name))
