"""Calls, groups and replies on one node."""

import asyncio
import contextlib
import dataclasses
import itertools
import threading
import time

import numpy as np
import pytest
import ray
from arenas import no_server_after
from support import MiB, eventually

import obswire as ow
from obswire._shm import native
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


def submit_all(service, values):
    return [service.submit(value) for value in values]


def test_tasks_call_two_servers_until_they_end(service, threads):
    call = ray.remote(num_cpus=0)(make_calls)
    callers = [call.remote(service, 1000 * index, 300) for index in range(2)]
    service.close_after(callers)
    other = threads.submit(serve, service, 4, 0.001)
    assert sum(serve(service)) + sum(other.result()) == sum(ray.get(callers)) == 600
    stats = service.stats()
    assert stats.sent == stats.received == 600
    assert_nothing_is_left(service)


def test_a_group_is_stacked_in_order_and_each_row_goes_to_its_caller(service):
    obs = np.zeros(3, np.float32)
    calls = []
    for number in range(5):
        obs[:] = number
        calls.append(service.submit({"obs": obs, "done": number == 4}))
    first, second = next_group(service, 3), next_group(service, 3)
    assert (len(first), len(second)) == (3, 2)
    np.testing.assert_equal(second.value, {"obs": [[3] * 3, [4] * 3], "done": [False, True]})
    for group in (second, first):
        group.reply((group.value["obs"] * 2, None, [f"n{row[0]:g}" for row in group.value["obs"]]))
    for number, call in enumerate(calls):
        np.testing.assert_equal(call.result(), ([2 * number] * 3, None, f"n{number}"))
        assert call.result() is call.result()
        assert call.result()[0].flags.writeable
    assert_nothing_is_left(service)


def test_tensors(service):
    torch = pytest.importorskip("torch")
    calls = submit_all(service, [torch.ones(2), torch.zeros(2)])
    group = next_group(service)
    weight = torch.ones(2, requires_grad=True)
    group.reply({"action": group.value.sum(1).long(), "logits": group.value * weight})
    assert [int(call.result()["action"]) for call in calls] == [2, 0]
    assert calls[0].result()["logits"].tolist() == [1, 1]


def test_ray_handles_travel_both_ways(service, threads):
    calling = threads.submit(lambda: service.call({"ref": ray.put("question")}))
    group = next_group(service)
    assert ray.get(group.value["ref"][0]) == "question"
    group.reply([ray.put("answer")])
    assert ray.get(calling.result()) == "answer"
    assert_nothing_is_left(service)


def test_a_wrong_reply_names_the_key_and_can_be_retried(service):
    calls = submit_all(service, map(request, range(3)))
    group = next_group(service)
    with pytest.raises(ow.ShapeError, match="'echo'"):
        group.reply({"tag": np.arange(3), "echo": np.zeros(2)})
    with pytest.raises(TypeError):
        group.reply([threading.Lock()] * 3)
    with pytest.raises(TypeError, match="exception"):
        group.fail("no")
    group.reply(replies_to(group.value))
    with pytest.raises(RuntimeError, match="already"):
        group.reply(replies_to(group.value))
    for tag, call in enumerate(calls):
        check(call.result(), tag)


@pytest.mark.parametrize("capacity", [None, "64KiB"])
def test_no_row_is_sent_if_a_later_one_is_too_large(cluster, capacity):
    with ow.Service(capacity) as service:
        calls = submit_all(service, range(2))
        group = next_group(service)
        with pytest.raises(ow.TooLarge):
            group.reply([b"early", bytes(30 * MiB)])
        group.reply(["a", "b"])
        assert [call.result() for call in calls] == ["a", "b"]


def test_a_list_of_arrays_is_one_for_each_caller_unless_it_could_be_columns(service):
    calls = submit_all(service, np.arange(6).reshape(3, 2))
    group = next_group(service)
    with pytest.raises(ow.ShapeError, match=r"ow\.stack"):
        group.reply([group.value] * 3)
    group.reply(list(group.value))
    np.testing.assert_equal(calls[1].result(), [2, 3])


def test_prompts_of_any_length_share_a_group_and_each_gets_its_own_reply(service, threads):
    serving = threads.submit(continue_prompts, service)
    call_with_prompts(service)
    service.close()
    assert np.mean(serving.result()) > 24


def test_requests_that_differ_under_an_optional_key_share_a_group(service):
    infos = [{}, {"episode": {"r": 2.0}}, {}]
    calls = submit_all(service, [{"obs": np.full(2, n), "info": infos[n]} for n in range(3)])
    group = next(service.requests(8, optional="info"))
    assert group.value["info"]["episode"].tolist() == [None, {"r": 2.0}, None]
    group.reply(group.value["obs"][:, 0])
    assert [call.result() for call in calls] == [0, 1, 2]


@pytest.mark.parametrize("extra", [0, "text"], ids=["compiled", "general"])
@pytest.mark.parametrize("odd", [np.zeros(5, "f4"), np.zeros(4, "f8"), "words", None, {"a": 1}])
def test_an_odd_request_goes_in_a_group_of_its_own(service, extra, odd):
    usual = np.zeros(4, np.float32)
    calls = submit_all(service, [(obs, extra) for obs in (usual, usual, odd, usual)])
    for numbers in ([0, 1], [2], [3]):
        group = next_group(service)
        assert len(group) == len(numbers)
        assert numbers == [2] or group.value[0].dtype == np.float32
        group.reply(np.array(numbers))
    assert [call.result() for call in calls] == [0, 1, 2, 3]
    assert_nothing_is_left(service)


def test_another_callers_odd_request_does_not_split_a_group(service):
    first = service.submit(1)
    odd = ray.remote(num_cpus=0)(lambda: service.call("odd")).remote()
    eventually(lambda: service.stats().queued == 2, within=60)
    last = service.submit(2)
    for values in ([1, 2], ["odd"]):
        group = next_group(service)
        assert list(group.value) == values
        group.reply(values)
    assert (first.result(), ray.get(odd), last.result()) == (1, "odd", 2)


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_request_that_cannot_be_read_fails_alone(service):
    calls = submit_all(service, ["a", Unreadable(), "bc"])
    for _ in range(2):
        group = next_group(service)
        group.reply(list(group.value))
    with pytest.raises(ow.Unanswered, match="not a number"):
        calls[1].result()
    assert (calls[0].result(), calls[2].result()) == ("a", "bc")


@dataclasses.dataclass
class Step:
    obs: np.ndarray


def test_a_users_class_keeps_its_type(service):
    call = service.submit(Step(np.ones(2)))
    group = next_group(service)
    group.reply(Step(group.value.obs + 1))
    assert call.result().obs.tolist() == [2, 2]


def test_a_failed_or_dropped_group_is_unanswered_and_the_service_goes_on(service):
    failed, dropped, answered = submit_all(service, range(3))
    next_group(service, 1).fail(KeyError("no such policy"))
    next_group(service, 1)
    next_group(service, 1).reply([7])
    for _ in range(2):
        with pytest.raises(ow.Unanswered, match="no such policy") as raised:
            failed.result()
        assert isinstance(raised.value.__cause__, KeyError)
    with pytest.raises(ow.Unanswered, match="let go"):
        dropped.result()
    assert answered.result() == 7
    assert_nothing_is_left(service)


def skip_each(service, kept):
    for pair in enumerate(service.requests(1)):
        kept.append(pair[1])


def leave_early(service, kept):
    for group in service.requests(1):
        kept.append(group)
        break


def raise_in_the_loop(service, kept):
    for _, group in enumerate(service.requests(1)):
        kept.append(group)
        group.reply(np.zeros(5))  # the traceback refers to the group, and to its insides


def skip_by_next(service, kept):
    groups = service.requests(1)
    kept.append(next(groups))
    next(groups, None)


async def skip_async(service, kept):
    async for group in service.requests(1):
        kept.append(group)


async def raise_async(service, kept):
    async for group in service.requests(1):
        kept.append(group)
        raise KeyError


@pytest.mark.parametrize(
    "server", [skip_each, leave_early, raise_in_the_loop, skip_by_next, skip_async, raise_async]
)
def test_a_group_fails_when_its_loop_moves_on_or_ends(service, threads, server):
    kept = []
    serving = threads.submit(lambda: (work := server(service, kept)) and asyncio.run(work))
    with pytest.raises(ow.Unanswered, match="defer"):
        service.call(0, timeout=30)
    service.close()
    serving.exception()
    with pytest.raises(RuntimeError, match="defer"):
        kept[0].reply([0])


def test_a_deferred_group_fails_when_it_is_dropped(service):
    call = service.submit(0)
    for group in service.requests(1):
        group.defer()
        break
    with pytest.raises(ow.Empty):
        call.result(timeout=0)
    del group
    with pytest.raises(ow.Unanswered):
        call.result(timeout=0)


@pytest.mark.parametrize("extra", [0, {"text"}], ids=["compiled", "general"])
def test_calls_of_alternating_shapes_cost_the_same_however_many_wait(service, monkeypatch, extra):
    looked_at, real = [], native.Group

    def group(*args):
        looked_at.append(min(args[3], 600 - len(looked_at)))
        return real(*args)

    calls = submit_all(service, [(np.zeros(1 + n % 2), extra) for n in range(600)])
    service.close()
    monkeypatch.setattr(native, "Group", type("Group", (), {"__new__": lambda _, *a: group(*a)}))
    for number, requests in enumerate(service.requests(4096)):
        requests.reply([number])
    assert [call.result() for call in calls] == list(range(600))
    assert sum(looked_at) < 600 * 70


def test_groups_that_a_loop_defers_can_be_answered_later(service):
    calls, kept = submit_all(service, range(3)), []
    service.close()
    for group in service.requests(1):
        kept.append(group.defer())
    for group in kept:
        group.reply(group.value)
    assert [call.result() for call in calls] == [0, 1, 2]


def test_a_late_reply_reaches_nobody(service, threads):
    with pytest.raises(ow.Empty):
        service.call(request(0), timeout=0.01)
    assert service.stats().dropped == 1

    taking = threads.submit(next_group, service)
    while not taking.done():
        with pytest.raises(TimeoutError):
            service.call(request(1), timeout=0.05)
    call = service.submit(request(2))
    late = taking.result()
    late.reply(replies_to(late.value))
    with pytest.raises(ow.Empty):
        call.result(timeout=0)
    group = next_group(service)
    group.reply(replies_to(group.value))
    check(call.result(), 2)
    assert_nothing_is_left(service)


def test_dropping_a_handle_withdraws_its_call(service):
    service.submit(0)
    kept = service.submit(1)
    assert next_group(service).value.tolist() == [1]
    del kept
    assert_nothing_is_left(service)


def test_async_calls_and_cancellation(service):
    async def server():
        async for group in service.requests(16, wait=0.001):
            group.reply(replies_to(group.value))

    async def main():
        cancelled = asyncio.create_task(service.call_async(request(-1)))
        while not await asyncio.to_thread(ow.wait, [service], timeout=0.1):
            pass
        taken = await anext(service.requests(1))
        cancelled.cancel()
        await asyncio.wait([cancelled])
        taken.reply(replies_to(taken.value))

        serving = asyncio.create_task(server())
        replies = await asyncio.gather(*(service.call_async(request(tag)) for tag in range(700)))
        for tag, reply in enumerate(replies):
            check(reply, tag)
        await asyncio.to_thread(service.close)
        await serving

    asyncio.run(main())
    assert_nothing_is_left(service)


def test_the_wait_ends_when_every_known_caller_waits_and_not_before(service, threads):
    taking = threads.submit(next_group, service, 64, 3600)
    calls = [service.submit(0)]
    time.sleep(0.1)
    calls.append(service.submit(1))
    waiting = threads.submit(calls[0].result)
    group = taking.result(timeout=60)
    group.reply(group.value)
    assert (waiting.result(), calls[1].result()) == (0, 1)

    calls = submit_all(service, range(2))
    assert len(next_group(service, 2, wait=3600)) == 2
    calls = submit_all(service, range(2))
    assert len(next_group(service, 3, wait=0.01)) == 2


def test_a_caller_that_has_stopped_calling_is_not_waited_for(service, threads):
    both = [threads.submit(service.call, number) for number in range(2)]
    eventually(lambda: service.stats().queued == 2)
    next_group(service).reply([0, 0])
    assert [call.result() for call in both] == [0, 0]
    alone = threads.submit(service.call, 2)
    threads.submit(next_group, service, 2, None).result(timeout=30).reply([7])
    assert alone.result() == 7


def test_calls_in_every_stage_survive_growth(service):
    answered, failed, taken, dropped, withdrawn, queued = submit_all(
        service, map(request, range(6))
    )
    groups = [next_group(service, 1) for _ in range(5)]
    groups[0].reply(replies_to(groups[0].value))
    groups[1].fail(ValueError("why"))
    large = service.submit(request(6, MiB // 8))
    assert service.stats().capacity > 3 * MiB

    del withdrawn, groups[3]
    groups[2].reply({**replies_to(groups[2].value), "more": np.ones((1, 3 * MiB), np.uint8)})
    groups[3].reply([0])
    service.close()
    assert serve(service) == [1, 1]
    for tag, call in {0: answered, 2: taken, 5: queued}.items():
        check(call.result(), tag)
    check(large.result(), 6, MiB // 8)
    assert taken.result()["more"].sum() == 3 * MiB
    for call in (failed, dropped):
        with pytest.raises(ow.Unanswered):
            call.result()
    assert_nothing_is_left(service)


def test_a_fixed_capacity_is_a_bound_that_uncollected_replies_do_not_fill(cluster, threads):
    with ow.Service("1MiB") as service:
        with pytest.raises(ow.TooLarge):
            service.call(np.zeros(MiB, np.uint8))
        calls = submit_all(service, (request(tag, 30_000) for tag in range(2)))
        with pytest.raises(ow.Full):
            service.call(request(2, 30_000), timeout=0.01)
        group = next_group(service, 1)
        with pytest.raises(ow.TooLarge):
            group.reply(np.zeros((1, MiB), np.uint8))
        group.reply(replies_to(group.value))

        serving = threads.submit(serve, service)
        calls += submit_all(service, (request(tag, 30_000) for tag in range(2, 10)))
        for tag, call in enumerate(calls):
            check(call.result(), tag, 30_000)
        service.close()
        serving.result()
        assert service.stats().capacity == MiB


def test_closing_ends_the_calls_that_have_no_server(service):
    queued = service.submit(0)
    with no_server_after(service, 0.3):
        service.close()
        for refused in (lambda: service.call(0), queued.result, queued.result):
            with pytest.raises(ow.Closed):
                refused()
    assert serve(service) == []


def test_a_slow_server_answers_the_calls_from_before_a_close(service, threads):
    calls = submit_all(service, range(2))
    with no_server_after(service, 0.3):
        group = next_group(service, 1)
        service.close()
        results = threads.submit(lambda: [call.result() for call in calls])
        time.sleep(1)
        group.reply([7])
        next_group(service).reply([8])
        assert results.result() == [7, 8]


def test_no_error_of_a_service_or_a_latest_speaks_of_a_channel(cluster):
    def errors(kind, use):
        with kind("1MiB") as fixed, kind() as growing:
            yield lambda: kind(10**12)
            yield lambda: use(fixed, bytes(MiB))
            yield lambda: use(growing, bytes(40 * MiB))
            fixed.close()
            yield lambda: use(fixed, 0)
        yield lambda: use(growing, 0)

    for failing in itertools.chain(
        errors(ow.Service, ow.Service.submit), errors(ow.Latest, ow.Latest.publish)
    ):
        with pytest.raises(ow.ObswireError) as caught:
            failing()
        assert "channel" not in str(caught.value).lower()


def test_destroying_wakes_callers_and_servers(service, threads):
    calling = threads.submit(service.call, 0)
    group = next_group(service)
    serving = threads.submit(serve, service)
    service.destroy()
    for broken in (calling.result, serving.result, lambda: group.reply([0])):
        with pytest.raises(ow.Broken):
            broken()


def test_a_failed_task_breaks_the_servers_loop(service):
    service.close_after(ray.remote(num_cpus=0)(lambda: 1 / 0).remote())
    with pytest.raises(ow.Broken, match="ZeroDivisionError"):
        serve(service)


def test_names_and_wait(cluster, channel):
    with ow.Service(name="policy") as service:
        assert ow.wait([channel, service], timeout=0) == []
        with contextlib.closing(ow.Service.named("policy")) as found:
            _call = found.submit(0)
            assert ow.wait([channel, service]) == [service]
        with pytest.raises(ValueError, match="names a Service"):
            ow.Channel.named("policy")


def test_bad_arguments(service):
    for bad in (
        lambda: service.requests(0),
        lambda: service.requests(1, wait=-1),
        lambda: service.call(0, timeout=-1),
        lambda: service.submit(0, timeout=-1),
    ):
        with pytest.raises(ValueError):
            bad()
    with pytest.raises(TypeError):
        service.call(threading.Lock())
    assert service.stats().sent == 0
