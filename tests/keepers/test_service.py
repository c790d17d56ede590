"""A service whose callers or servers are on another node."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
from arenas import in_keeper, joined_to
from service.tags import (
    assert_nothing_is_left,
    check,
    make_calls,
    next_group,
    replies_to,
    request,
    serve,
)
from support import MiB, eventually

import obswire as ow
from keepers.clusters import MARKS, agent_on, has_left, paused
from keepers.test_faults import keepers, sabotaged  # noqa: F401
from obswire._keepers import branches

pytestmark = MARKS


@pytest.fixture
def service(nodes):
    with ow.Service() as opened:
        yield opened


def call_in_every_way(service):
    make_calls(service, 0, 30)
    make_calls(service, 30, 2, MiB // 4)
    pending = {tag: service.submit(request(tag)) for tag in range(100, 150)}
    for tag, call in pending.items():
        check(call.result(), tag)
    return 82


def test_far_calls_are_served_once_whenever_the_link_fails(keepers, far):  # noqa: F811
    with sabotaged(keepers[1], 3, "collect_calls deliver"), ow.Service(compress=True) as service:
        service.close_after(calling := far(call_in_every_way, service))
        assert sum(serve(service, 64)) == ray.get(calling)
        assert_nothing_is_left(service)


def test_a_far_server_serves_once_whenever_the_link_fails(keepers, far):  # noqa: F811
    with sabotaged(keepers[0], 4, "take answer"), ow.Service() as service:
        serving = far(serve, service)
        count = call_in_every_way(service)
        service.close()
        assert sum(ray.get(serving)) == count
        assert_nothing_is_left(service)


def test_a_process_without_an_outpost_calls_through_the_home(service, far):
    def call(service):
        service._connection._is_mappable = False
        with pytest.raises(ow.Empty):
            service.call(request(-1), timeout=0.1)
        assert_nothing_is_left(service)
        service.submit(request(-2))
        assert_nothing_is_left(service)

    ray.get(far(call, service))
    assert service.stats().dropped == 2
    service.close_after(calling := far(call_in_every_way, service))
    assert sum(serve(service)) == ray.get(calling)
    assert_nothing_is_left(service)


def test_far_callers_get_errors_and_ray_handles(service, far):
    def call(service):
        for phrase in ("why", "let go"):
            with pytest.raises(ow.Unanswered, match=phrase):
                service.call(0)
        assert ray.get(service.call(ray.put("question"))) == "answer"
        with pytest.raises(ow.Closed):
            service.call(0)

    calling = far(call, service)
    next_group(service).fail(ValueError("why"))
    next_group(service)
    group = next_group(service)
    assert ray.get(group.value[0]) == "question"
    group.reply([ray.put("answer")])
    assert ow.wait([service])
    service.close()
    ray.get(calling)


def test_the_dead_on_another_node_leave_nothing_and_hold_up_nobody(service, far_node):
    agent = agent_on(far_node)
    mine = service.submit(0)

    def take_and_call(service):
        _group = next_group(service)
        service.call(1)

    agent.do.remote(take_and_call, service)
    eventually(lambda: service.stats().sent == 2, within=120)
    ray.kill(agent)
    with pytest.raises(ow.Unanswered, match="died"):
        mine.result(timeout=120)
    assert_nothing_is_left(service)


def test_a_call_that_dies_with_its_outpost_gets_no_later_calls_reply(service, far):
    def submit(service):
        pytest.pending = service, service.submit(request(1))
        return joined_to(service).keeper_process[0]

    def call_again(service):
        eventually(lambda: has_left(service), within=60)
        second = service.submit(request(2))
        with pytest.raises(ow.Unanswered, match="keeper"):
            vars(pytest).pop("pending")[1].result()
        check(second.result(), 2)

    outpost = ray.get(far(submit, service))
    late = next_group(service)
    psutil.Process(outpost).kill()
    service.close_after(far(call_again, service))
    late.reply(replies_to(late.value))
    assert serve(service) == [1]


def test_a_paused_node_holds_up_no_other_caller(service, far, far_node):
    calling = far(make_calls, service, 0, 1)
    group = next_group(service)
    with ThreadPoolExecutor() as threads, contextlib.closing(service), paused(far_node):
        group.reply(replies_to(group.value))
        threads.submit(serve, service, 8, 0.001)
        make_calls(service, 1, 50)
    assert ray.get(calling) == 1


def test_an_idle_outpost_ends_and_the_next_call_gets_another(service, far):
    usual = branches.IDLE_TIME
    in_keeper(service, lambda _: setattr(branches, "IDLE_TIME", 1.0))
    try:
        for tag in range(2):
            calling = far(make_calls, service, tag, 1)
            group = next_group(service)
            group.reply(replies_to(group.value))
            ray.get(calling)
            eventually(lambda: ray.get(far(has_left, service)), within=60)
    finally:
        in_keeper(service, lambda _: setattr(branches, "IDLE_TIME", usual))
    assert service.stats().lost_nodes == ()
