"""Callers and servers are killed at each step of a call, and the others go on."""

import os

import psutil
import pytest
import ray
from arenas import CALL_STEPS, CAN_FORK, assert_every_byte_is_free, joined_to
from support import eventually

import obswire as ow
from obswire._shm import native
from service.soak import soak
from service.tags import assert_nothing_is_left, check, next_group, replies_to, request

pytestmark = pytest.mark.slow


@ray.remote(num_cpus=0, max_restarts=-1)
class Victim:
    @ray.method(max_task_retries=-1)  # so that it waits for a restart
    def pid(self):
        return os.getpid()

    def submit(self, service, tag):
        self.call = service.submit(request(tag))

    def withdraw(self):
        del self.call

    def result(self):
        self.call.result()

    def take(self, service):
        self.group = next_group(service)

    def serve(self, service):
        self.take(service)
        self.group.reply(replies_to(self.group.value))

    def die_at(self, step, action, *args):
        native.die_at(step)
        getattr(self, action)(*args)


@pytest.fixture(scope="module")
def victims():
    """One actor for all tests, which Ray restarts after each."""
    started = []
    yield started
    for victim in started:
        ray.kill(victim)


@pytest.fixture
def victim(cluster, victims):
    if not victims:
        victims.append(Victim.remote())
    ray.get(victims[0].pid.remote())
    return victims[0]


@pytest.fixture
def service(cluster, threads):
    """After each test, it must still answer calls, and have every byte back."""
    with ow.Service("1MiB") as opened:
        yield opened
        assert_nothing_is_left(opened)
        calling = threads.submit(opened.call, request(99))
        group = next_group(opened, wait=3600)  # a dead caller must not be waited for
        group.reply(replies_to(group.value))
        check(calling.result(), 99)
        assert_every_byte_is_free(opened)


def kill_at(step, service, victim, action, *args):
    pid = ray.get(victim.pid.remote())
    if step is None:
        psutil.Process(pid).kill()
    else:
        with pytest.raises(ray.exceptions.RayActorError):
            ray.get(victim.die_at.remote(step, action, *args), timeout=120)
    eventually(lambda: not joined_to(service).arena.has_peer(pid), within=30)


PLACING = ["send: committed", "call: placed"]
# How many of a group of two have their replies, if the server dies at this step.
SERVING = {
    "serve: taken": 0,
    "serve: reply written": 0,
    "serve: reply parked": 0,
    "serve: answered": 1,
}
ABANDONING, FREEING = "call: abandoned", "call: half freed"


def test_every_step_of_a_call_is_tested():
    assert sorted([PLACING[1], *SERVING, ABANDONING, FREEING]) == CALL_STEPS


@pytest.mark.parametrize("step", PLACING)
def test_a_caller_dies_while_it_calls(service, victim, step):
    kill_at(step, service, victim, "submit", service, 1)
    assert service.stats().dropped == 1


@pytest.mark.parametrize("step", [ABANDONING, None])
def test_a_caller_dies_while_a_server_has_its_call(service, victim, step):
    ray.get(victim.submit.remote(service, 1))
    mine = service.submit(request(2))
    group = next_group(service)
    kill_at(step, service, victim, "withdraw")
    group.reply(replies_to(group.value))
    check(mine.result(), 2)


def test_a_caller_dies_while_it_frees_its_reply(service, victim):
    ray.get(victim.submit.remote(service, 1))
    group = next_group(service)
    ray.get(victim.__ray_call__.remote(lambda _: native.die_at(FREEING)))
    group.reply(replies_to(group.value))
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(victim.result.remote(), timeout=120)


@pytest.mark.parametrize(("step", "answered"), SERVING.items())
def test_a_server_dies_at_a_step(service, victim, step, answered):
    calls = [service.submit(request(tag)) for tag in range(2)]
    kill_at(step, service, victim, "serve", service)
    if step == "serve: taken":  # it had not reached the second call
        group = next_group(service)
        group.reply(replies_to(group.value))
        check(calls.pop().result(), 1)
    for tag, call in enumerate(calls):
        if tag < answered:
            check(call.result(), tag)
        else:
            with pytest.raises(ow.Unanswered, match="died"):
                call.result()


def test_a_server_dies_without_having_followed_a_move(cluster, victim):
    with ow.Service() as service:
        held = service.submit(request(0))
        ray.get(victim.take.remote(service))
        service.submit(request(1, 100_000))
        kill_at(None, service, victim, None)
        with pytest.raises(ow.Unanswered, match="died"):
            held.result(timeout=60)
        assert_nothing_is_left(service)


@pytest.mark.skipif(not CAN_FORK, reason="the soak forks its processes")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_random_kills_break_no_promise(cluster):
    assert soak(kills=20, seed=1) > 0
