"""Channels as processes, and Ray itself, come and go."""

import gc
import os
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray
from arenas import keeper_of
from samples import assert_same, frame
from support import MiB, eventually, run_program

import obswire as ow
from obswire._keepers.pool import live_channels


def test_what_an_actor_sent_outlives_it(channel):
    @ray.remote(num_cpus=0)
    class Actor:
        def run(self, channel):
            for number in range(3):
                channel.send(frame(number))
            ray.actor.exit_actor()

    actor = Actor.remote()
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(actor.run.remote(channel))
    eventually(lambda: not channel.stats().processes)
    for number in range(3):
        assert_same(channel.receive(timeout=0).value, frame(number))


def test_a_channel_ends_with_its_last_handle_but_its_views_do_not(cluster):
    free = ow.safe_capacity()
    channel = ow.Channel()
    channel.close_after([])
    other = ow.Channel()
    other.send(frame(1))
    view, ids = other.receive().value, {channel._settings.id, other._settings.id}
    assert ids <= live_channels().keys()
    del channel, other
    gc.collect()
    eventually(lambda: not ids & live_channels().keys())
    assert_same(view, frame(1))
    del view
    eventually(lambda: ow.safe_capacity() >= free)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_cannot_touch_its_parents_batch(cluster):
    with ow.Channel(MiB) as channel:
        channel.send(frame(1))
        batch = channel.receive()
        gc.collect()  # or the child would free what is left of an earlier Ray, and crash in it
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.alarm(30)
                batch.release()
                with pytest.raises(ow.Broken, match="fork"):
                    channel.send(1)
                channel.__exit__(None, None, None)
                del channel, batch
                gc.collect()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        for number in range(100):
            channel.send(frame(number))
            channel.receive().release()
        assert_same(batch.value, frame(1))
        assert channel.stats().held == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_the_values_that_it_inherited(cluster):
    values = [frame(1), np.arange(3), frame(2), np.arange(5)]
    with ow.Channel(4 * MiB) as channel:
        for value in values:
            channel.send(value)
        views, unread = [channel.receive().value for _ in range(3)], channel.receive()
        reading, writing = os.pipe()
        gc.collect()
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.alarm(60)
                os.read(reading, 1)
                assert_same([*views, unread.value], values)
                status = 0
            finally:
                os._exit(status)
        del views, unread
        for number in range(3, 9):
            channel.send(frame(number))
        os.write(writing, b".")
        assert os.waitpid(child, 0)[1] == 0
        assert channel.stats().held == 0
        os.close(reading), os.close(writing)


@pytest.mark.slow
@pytest.mark.parametrize("count", [70, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_many_channels_leave_nothing_behind(cluster, count):
    def use_one(number):
        channel = ow.Channel()
        channel.send(frame())
        channel.receive().release()
        if number % 2:  # the others are merely dropped
            channel.destroy()

    def settle():
        gc.collect()
        eventually(lambda: not live_channels() and ow.safe_capacity() >= free, within=30)
        opened = (each.num_handles() if os.name == "nt" else each.num_fds() for each in processes)
        return np.array([sum(opened), *(private_bytes(each) for each in processes)])

    with ow.Channel() as first:
        processes = [psutil.Process(), keeper_of(first)]
    free, actors = ow.safe_capacity(), living_actors()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(use_one, range(50)))
        before = settle()
        list(pool.map(use_one, range(count - 50)))
    opened, *grown = settle() - before
    assert opened <= 4 and max(grown) < 12 * MiB
    assert living_actors() <= actors


def private_bytes(process):
    """Its memory, less the pages of Ray's store that it has touched."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def living_actors():
    return {key for key, actor in ray._private.state.actors().items() if actor["State"] != "DEAD"}


PRELUDE = """
import threading, time
import numpy as np, psutil, pytest, ray
import obswire as ow
from arenas import memory_of
from samples import assert_same, frame
from support import STORE_SIZE, eventually
def start(**options):
    return ray.init("local", object_store_memory=STORE_SIZE, include_dashboard=False, **options)
"""


def run(source, *args):
    return run_program(PRELUDE + textwrap.dedent(source), *args)


@pytest.mark.own_ray
@pytest.mark.slow
@pytest.mark.parametrize("rays", [2, pytest.param(5, marks=pytest.mark.exhaustive)])
def test_several_rays_in_one_process(rays):
    run(f"""
        old, views, mapped = [], [], []
        for turn in range({rays}):
            start(num_cpus=1)
            channels = [ow.Channel(), ow.Channel()]
            for channel in old:
                for use in (lambda: channel.send(1), channel.receive, channel.stats):
                    with pytest.raises(ow.Broken, match="ray.shutdown"):
                        use()
                channel.destroy()
            if old:
                with pytest.raises(ow.Broken):
                    ray.get(ray.remote(lambda channel: channel.send(1)).remote(old[0]))
            for number, channel in enumerate(channels):
                channel.send(frame(2 * turn + number))
            views = [channel.receive().value for channel in channels]
            assert_same(views, [frame(2 * turn), frame(2 * turn + 1)])

            errors = []
            def wait():
                with pytest.raises(ow.Broken) as broken:
                    channels[0].receive()
                errors.append(broken)
            waiter = threading.Thread(target=wait)
            waiter.start()
            ray.shutdown()
            waiter.join(10)
            assert errors
            assert_same(views, [frame(2 * turn), frame(2 * turn + 1)])
            old += channels
            mapped.append(sum("plasma" in m.path for m in psutil.Process().memory_maps()))
        assert mapped[-1] <= mapped[1]
        eventually(lambda: not [t for t in threading.enumerate() if t.name == "obswire-watch"])
    """)


@pytest.mark.own_ray
def test_one_cpu_is_enough_and_exit_is_clean():
    """Also that a channel starts Ray by itself."""
    output = run("""
        import contextlib, functools, sys
        sys.stderr = sys.stdout
        ray.init = functools.partial(
            ray.init, "local", num_cpus=1, object_store_memory=STORE_SIZE, include_dashboard=False
        )
        channel = ow.Channel(maxsize=1)
        assert ray.is_initialized()

        @ray.remote
        def take(channel, count):
            return [channel.receive().copy() for _ in range(count)]

        @ray.remote
        def give(channel, count):
            for number in range(count):
                channel.send(number)

        taken = take.remote(channel, 3)
        eventually(lambda: channel.stats().processes, within=60)
        give.remote(channel, 3)
        assert ray.get(taken, timeout=60) == [0, 1, 2]

        @ray.remote
        def poll(channel):
            channel.send("polling")
            channel.receive()
            while True:
                with contextlib.suppress(ow.Empty):
                    return channel.receive(timeout=0.04).copy()

        polled = poll.remote(channel)
        eventually(lambda: channel.stats().received == 4, within=60)
        give.remote(channel, 1)
        assert ray.get(polled, timeout=60) == 0

        give.remote(channel, 3)
        eventually(lambda: channel.stats().queued, within=60)
        assert ray.get(take.remote(channel, 3), timeout=60) == [0, 1, 2]

        channel.send(frame())
        view = channel.receive().value
        wait = functools.partial(pytest.raises, ow.Broken, channel.receive)
        threading.Thread(target=wait, daemon=True).start()
        print("end")
    """)
    assert output.endswith("end\n") and "Traceback" not in output and "ray.get" not in output


@pytest.mark.skipif(sys.platform != "linux", reason="attaches a second driver to the shared Ray")
def test_a_driver_that_has_left_writes_no_more(cluster):
    channel = ow.Channel(12 * MiB)

    @ray.remote(num_cpus=0)
    class Lender:
        def __init__(self, channel):
            self.channel = channel

        def lend(self):
            return self.channel

    lender = Lender.options(name="lender", namespace="tests").remote(channel)
    ray.get(lender.lend.remote())
    run(
        """
        import hashlib, sys
        ray.init(sys.argv[1], namespace="tests")
        channel = ray.get(ray.get_actor("lender").lend.remote())
        for number in range(2):
            channel.send(frame(number))
        batch, view = channel.receive(), channel.receive().value
        arena = memory_of(channel)

        def flood():
            with pytest.raises(ow.Broken):
                while True:
                    channel.send(np.ones(1_000_000, "u1"))
                    channel.receive()
        flooding = threading.Thread(target=flood)
        flooding.start()
        time.sleep(0.2)
        ray.shutdown()
        time.sleep(1)  # for the keeper to clear up after us

        before = hashlib.sha1(arena).digest()
        flooding.join()
        assert_same([batch.value, view], [frame(0), frame(1)])
        batch.release()
        del view
        with pytest.raises(ow.Broken):
            channel.send(1)
        assert hashlib.sha1(arena).digest() == before
        """,
        ray.get_runtime_context().gcs_address,
    )
    eventually(lambda: not channel.stats().processes)
    assert channel.stats().held == channel.stats().busy_bytes == 0


@pytest.mark.skipif(sys.platform != "linux", reason="attaches a second driver to the shared Ray")
def test_views_keep_their_values_after_their_driver_has_left(cluster):
    with ow.Channel(MiB, name="left") as channel, ThreadPoolExecutor() as threads:
        channel.send(frame(0))
        context = ray.get_runtime_context()
        program = """
            import sys
            ray.init(sys.argv[1], namespace=sys.argv[2])
            channel = ow.Channel.named("left")
            view, arena = channel.receive().value, memory_of(channel)
            ray.shutdown()
            eventually(lambda: b"overwritten" * 2 in arena.tobytes(), 60)
            assert_same(view, frame(0))
        """
        leaving = threads.submit(run, program, context.gcs_address, context.namespace)
        eventually(lambda: (now := channel.stats()).received and not now.processes[1:], 120)
        eventually(lambda: channel.stats().held == 0)
        for _ in range(2):  # the first takes the view's place, and the second shows in the driver
            channel.send(b"overwritten" * 20_000)
        leaving.result()
