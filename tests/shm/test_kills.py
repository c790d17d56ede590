"""Real processes are killed, or paused, at the worst moments, and the others go on."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil
import pytest
import ray
from arenas import (
    STEPS,
    assert_adds_up,
    assert_every_byte_is_free,
    drain,
    identify,
    in_keeper,
    joined_to,
    message,
)
from support import MiB, eventually, start_shared_ray

import obswire as ow
from obswire._client.keeper_calls import OwnerCalls
from obswire._memory.native import is_alive
from obswire._shm import native
from obswire._shm.messages import Encoded
from obswire._wire.native import pack

pytestmark = pytest.mark.slow

DRIVER, VICTIM = 1, 2
SIZE = 64 * 1024
COMES_BACK_WITHIN = 2.0


@ray.remote(num_cpus=0, max_restarts=-1)
class Victim:
    def __init__(self, channel):
        self.channel = channel

    @ray.method(max_task_retries=-1)  # so that it waits for a restart
    def pid(self):
        return os.getpid()

    def send(self, number):
        self.channel.send(message(VICTIM, number, SIZE))

    def hold(self, count=1):
        """Keep the last batch, and views of the others."""
        self.views = []
        for _ in range(count):
            self.batch = self.channel.receive()
            self.views.append(self.batch[2][:1])
        del self.views[-1]

    def die_at(self, step, action):
        native.die_at(step)
        getattr(self, action)()

    def send_another(self):
        self.send(1)

    def release(self):
        self.batch.release()

    def release_and_send(self):
        self.release()
        self.send_another()

    def overfill(self):
        large = message(VICTIM, 1, self.channel.max_message_size - 4096)
        with self.channel.reserve(large):
            self.channel.send(large)

    def churn(self, nbytes):
        """Send to ourselves until the driver sends None, and return how often."""
        values = [os.urandom(nbytes) for _ in range(7)]
        for count in itertools.count(1):
            self.channel.send(value := values[count % len(values)])
            with self.channel.receive() as batch:
                if batch.value is None:
                    break
                assert batch.value == value
        assert self.channel.receive().value == value
        return count

    def create(self):
        self.own = ow.Channel("1MiB")
        self.own.send(message(VICTIM, 0, SIZE))
        return self.own


@pytest.fixture(scope="module")
def shared():
    """One channel and one actor, since processes start slowly and each must outlast the last."""
    start_shared_ray()
    with ow.Channel(12 * MiB) as channel:
        victim = Victim.remote(channel)
        yield channel, victim
        ray.kill(victim)


@pytest.fixture
def channel(cluster, shared):
    """The channel is empty before each test, and must be after it."""
    channel = shared[0]
    yield channel
    stats = channel.stats()
    assert drain(channel) == []
    assert_adds_up(stats)
    assert_every_byte_is_free(channel)


@pytest.fixture
def victim(channel, shared):
    return shared[1]


@pytest.fixture
def process(victim):
    """The victim's process as the test begins."""
    return psutil.Process(ray.get(victim.pid.remote()))


def assert_is_cleared_away(channel, process):
    arena = joined_to(channel).arena
    eventually(lambda: not is_alive(process.pid, 0))
    eventually(lambda: not arena.has_peer(process.pid), within=COMES_BACK_WITHIN)
    stats = channel.stats()
    assert stats.held == stats.busy_bytes == 0


def send_numbers(channel, numbers):
    for number in numbers:
        channel.send(message(DRIVER, number, SIZE), timeout=10)


# ---- At each step of the C core ----


@dataclass
class Death:
    """What the victim is doing, and what comes of it."""

    action: str
    sent: int = 0
    received: int = 0
    lost: int = 0


DEATHS = {
    "send: locked": Death("send_another"),
    "send: in line": Death("overfill"),
    "wait: asleep": Death("overfill"),
    "send: allocated": Death("send_another"),
    "send: writing": Death("send_another"),
    "send: written": Death("send_another"),
    "send: committed": Death("send_another", sent=1),
    "send: queued": Death("send_another", sent=1),
    "receive: locked": Death("hold"),
    "receive: committed": Death("hold", lost=1),
    "receive: taken": Death("hold", received=1),
    "release: begun": Death("release"),
    "release: marked": Death("release"),
    "release: hinted": Death("release"),
    "free: committed": Death("release_and_send"),
}
JOINING = "join: row taken"


def test_every_step_of_the_core_is_tested():
    assert sorted([*DEATHS, JOINING]) == STEPS


@pytest.mark.parametrize("step", DEATHS)
def test_death_at_a_step(channel, victim, process, step):
    """Each victim but the first is the last one, restarted by Ray: it just sends again."""
    death = DEATHS[step]
    send_numbers(channel, range(3))
    ray.get([victim.hold.remote(), victim.send.remote(0)])
    before = channel.stats()

    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(victim.die_at.remote(step, death.action), timeout=60)
    send_numbers(channel, [3])  # which may have to wait for the lock to be taken from the dead
    assert_is_cleared_away(channel, process)

    after = channel.stats()
    assert after.sent == before.sent + death.sent + 1
    assert after.received == before.received + death.received
    assert after.lost == before.lost + death.lost
    queue = [(DRIVER, 1), (DRIVER, 2), (VICTIM, 0), *[(VICTIM, 1)] * death.sent, (DRIVER, 3)]
    assert drain(channel) == queue[death.received + death.lost :]


def test_death_while_joining(channel, victim, process):
    if joined_to(channel).arena.has_peer(process.pid):
        process.kill()
        assert_is_cleared_away(channel, process)
        process = psutil.Process(ray.get(victim.pid.remote()))
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(victim.die_at.remote(JOINING, "send_another"), timeout=60)
    assert_is_cleared_away(channel, process)


# ---- From outside ----


def is_copying(stats):
    return not isinstance(stats, native.Wait) and stats[0]["busy_bytes"] > 0


def has_the_lock(stats):
    return isinstance(stats, native.Wait)


def pause_when(is_there, channel, process):
    arena = joined_to(channel).arena

    def is_there_after(seconds):
        time.sleep(seconds)
        return is_there(native.stats(arena, False))

    def try_once():
        process.suspend()
        if is_there_after(0.002) and is_there_after(0.2):  # it may stop a moment later
            return True
        process.resume()
        return False

    eventually(try_once, within=120)


def test_a_sender_killed_in_the_middle_of_a_copy_delivers_none_of_it(channel, victim, process):
    victim.churn.remote(3 * MiB)
    pause_when(is_copying, channel, process)
    sent = channel.stats().sent
    process.kill()
    assert_is_cleared_away(channel, process)
    assert channel.stats().sent == sent


def test_a_receiver_killed_with_leases_gives_them_back(channel, victim, process):
    send_numbers(channel, range(50))
    ray.get(victim.hold.remote(49))
    (row,) = (row for row in channel.stats().processes if row.pid == process.pid)
    assert row.held == 49
    process.kill()
    assert_is_cleared_away(channel, process)
    assert drain(channel) == [(DRIVER, 49)]


@pytest.mark.parametrize(("is_there", "nbytes"), [(is_copying, 3 * MiB), (has_the_lock, 8)])
def test_a_paused_process_is_never_taken_for_dead(channel, victim, process, is_there, nbytes):
    before = channel.stats()
    churning = victim.churn.remote(nbytes)
    pause_when(is_there, channel, process)
    passed, end = 0, time.monotonic() + COMES_BACK_WITHIN + 0.5
    try:
        while time.monotonic() < end:
            if is_there is has_the_lock:
                with pytest.raises(ow.Full):
                    channel.send(None, timeout=0)
            else:  # these would overwrite its block, if that had been freed
                channel.send(message(DRIVER, passed, 3 * MiB), timeout=10)
                assert drain(channel) == [(DRIVER, passed)]
                passed += 1
        assert process.pid in [row.pid for row in channel.stats().processes]
    finally:
        process.resume()

    channel.send(None, timeout=10)
    churned = ray.get(churning, timeout=60)
    after = channel.stats()
    assert after.sent - before.sent == after.received - before.received == churned + passed + 1


# ---- The ends of a channel. These kill the keeper of the shared one too, so they come last. ----


def kill_from_outside(channel):
    psutil.Process(joined_to(channel).keeper_process[0]).kill()


def kill_with_the_lock(channel):
    in_keeper(channel, lambda _: native.die_at("send: locked"))
    channel._owner.ask(OwnerCalls.send, "", Encoded.of(pack(None)), 0, 0)


@pytest.mark.parametrize("kill", [kill_from_outside, kill_with_the_lock])
def test_the_death_of_the_keeper_wakes_everyone_and_spares_views(cluster, kill):
    with ThreadPoolExecutor() as threads, ow.Channel("1MiB", maxsize=1) as channel:
        send_numbers(channel, [0])
        kept = channel.receive().value
        with pytest.raises(ow.Broken), channel.reserve(kept):  # so it is both empty and full
            waiters = [
                threads.submit(channel.send, 1, timeout=30),
                threads.submit(channel.receive, timeout=30),
            ]
            eventually(lambda: channel.stats().blocked_seconds > 0.1)
            kill(channel)
            errors = [waiter.exception() for waiter in waiters]
        assert [type(error) for error in errors] == [ow.Broken, ow.Broken]
        with pytest.raises(ow.Broken, match="keeper"):
            channel.send(1)
    assert identify(kept) == (DRIVER, 0)


def test_the_death_of_the_creator_ends_the_channel_and_spares_views(cluster):
    victim = Victim.options(max_restarts=0).remote(None)
    process = psutil.Process(ray.get(victim.pid.remote()))
    channel = ray.get(victim.create.remote())
    kept = channel.receive().value
    keeper_process = joined_to(channel).keeper_process
    process.kill()
    with pytest.raises(ow.Broken, match="the process that created it ended"):
        channel.receive(timeout=30)
    assert not is_alive(*keeper_process)
    assert identify(kept) == (VICTIM, 0)
