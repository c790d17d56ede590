"""A service whose callers or servers are on another node."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray
from arenas import no_server_after
from service.tags import (
    assert_nothing_is_left,
    call_with_prompts,
    check,
    continue_prompts,
    make_calls,
    next_group,
    replies_to,
    request,
    serve,
)
from support import MiB, eventually

import obswire as ow
from keepers.clusters import MARKS, agent_on, paused
from keepers.internals import (
    delay_replies,
    has_left,
    idle_times,
    queued_at_owner,
    record_frames,
    replica_pid,
    sabotaged,
    use_the_proxy,
    withdrawn_on_the_way,
)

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


def test_far_calls_are_served_once_whenever_the_link_fails(keepers, far):
    with (
        sabotaged(keepers[1], 3, "fetch"),
        sabotaged(keepers[0], 5, "fetch"),
        ow.Service(compress=True) as service,
    ):
        service.close_after(calling := far(call_in_every_way, service))
        assert sum(serve(service, 64)) == ray.get(calling)
        assert_nothing_is_left(service)


def test_a_far_server_serves_once_whenever_the_link_fails(keepers, far):
    with sabotaged(keepers[0], 4, "take answer"), ow.Service() as service:
        serving = far(serve, service)
        count = call_in_every_way(service)
        service.close()
        assert sum(ray.get(serving)) == count
        assert_nothing_is_left(service)


def test_a_process_without_a_replica_calls_through_the_owner(service, far):
    def call(service):
        use_the_proxy(service)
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


def test_a_call_that_dies_with_its_replica_gets_no_later_calls_reply(service, far):
    def submit(service):
        pytest.pending = service, service.submit(request(1))
        return replica_pid(service)

    def call_again(service):
        eventually(lambda: has_left(service), within=60)
        second = service.submit(request(2))
        with pytest.raises(ow.Unanswered, match="keeper"):
            vars(pytest).pop("pending")[1].result()
        check(second.result(), 2)

    replica = ray.get(far(submit, service))
    late = next_group(service)
    psutil.Process(replica).kill()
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


def test_an_idle_replica_ends_and_the_next_call_gets_another(service, far):
    with idle_times(service, 0.4):
        for tag in range(2):
            calling = far(make_calls, service, tag, 1)
            group = next_group(service)
            group.reply(replies_to(group.value))
            ray.get(calling)
            eventually(lambda: ray.get(far(has_left, service)), within=60)
    assert service.stats().lost_nodes == ()


def test_large_far_calls_cross_in_few_frames(nodes):
    def call(service):
        calls = [service.submit(np.full(200_000, tag, np.uint8)) for tag in range(64)]
        return [call.result() for call in calls]

    with ow.Service(24 * MiB, compress=False) as service:
        (agent,) = nodes.agents(1)
        ray.get(agent.do.remote(lambda service: service.submit(0) and None, service))
        assert_nothing_is_left(service)
        frames = record_frames(service)
        service.close_after(calling := agent.do.remote(call, service))
        for group in service.requests(64):
            group.reply(group.value[:, 0])
        assert ray.get(calling) == list(range(64))
        assert sum(frames()) < 1.01 * 64 * 200_000 and sum(map(bool, frames())) <= 32


def test_far_callers_of_two_shapes_fill_their_groups(service, nodes):
    def submit(service, words):
        vars(pytest).setdefault("calls", []).append(service.submit(request(0, words)))

    agents = nodes.agents(2)
    for _ in range(8):
        for agent, words in zip(agents, (4, 5), strict=True):
            ray.get(agent.do.remote(submit, service, words))
    eventually(lambda: queued_at_owner(service) == 16)
    assert [len(next_group(service)) for _ in agents] == [8, 8]
    ray.get([agent.do.remote(lambda: vars(pytest).pop("calls") and None) for agent in agents])


def test_a_far_call_that_times_out_while_the_owner_is_full_is_withdrawn(far):
    def call(service):
        pytest.kept = service.submit(request(2, 30_000))
        with pytest.raises(ow.Empty):
            service.call(request(3, 30_000), timeout=0.3)

    with ow.Service("1MiB", compress=False) as service:
        _filling = [service.submit(request(tag, 30_000)) for tag in range(2)]
        ray.get(far(call, service))
        eventually(lambda: withdrawn_on_the_way(service) or service.stats().dropped)
        service.close()
        served = []
        for group in service.requests(1):
            served += group.value["tag"].tolist()
            group.reply(replies_to(group.value))
        assert served == [0, 1, 2]
        ray.get(far(lambda: check(vars(pytest).pop("kept").result(), 2, 30_000)))
        assert service.stats().dropped == 1
        assert_nothing_is_left(service)


def test_a_far_server_that_is_busy_between_groups_is_waited_for(service, far):
    def serve_slowly(service):
        for group in service.requests(1):
            group.reply(group.value)
            time.sleep(2.5 * (group.value[0] == 0))

    with no_server_after(service, 1.6):
        calls = [service.submit(number) for number in range(2)]
        serving = far(serve_slowly, service)
        assert calls[0].result() == 0
        service.close()
        assert calls[1].result() == 1
    ray.get(serving)


def test_far_prompts_of_any_length_share_groups(service, far):
    service.close_after(far(call_with_prompts, service))
    assert np.mean(continue_prompts(service)) > 24


def test_a_far_server_that_keeps_cancelling_its_wait_strands_no_call(service, far):
    async def poll(service):
        for _ in range(4):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(anext(service.requests(1)), 0.1)

    ray.get(
        far(lambda service: setattr(pytest, "kept", service) or asyncio.run(poll(service)), service)
    )
    call = service.submit(request(0))
    group = next_group(service)
    group.reply(replies_to(group.value))
    check(call.result(timeout=30), 0)
    ray.get(far(lambda: delattr(pytest, "kept")))


def test_a_reply_that_is_slow_to_cross_is_not_overtaken_by_the_close(service, far):
    calling = far(make_calls, service, 0, 1)
    group = next_group(service)
    with no_server_after(service, 0.3):
        delay_replies(service, 1.5)
        service.close()
        group.reply(replies_to(group.value))
        assert ray.get(calling) == 1


def test_far_calls_end_when_a_closed_service_has_no_server(service, far):
    calling = far(make_calls, service, 0, 1)
    assert ow.wait([service])
    with no_server_after(service, 0.3), pytest.raises(ow.Closed, match="no server"):
        service.close()
        ray.get(calling)
