"""Two nodes, and Ray Client."""

import asyncio
import os
import socket
import sys
import time

import numpy as np
import psutil
import pytest
import ray
from samples import assert_same, frame, step
from support import MiB, eventually, run_program

import obswire as ow
import obswire.queue
from keepers.clusters import (
    MARKS,
    agent_on,
    message,
    send_messages,
    send_until_full,
)
from keepers.internals import (
    admitted,
    break_relay,
    has_left,
)

pytestmark = MARKS


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_far_messages_arrive_in_order_and_before_the_close(far, far_node):
    with ow.Channel() as channel:
        channel.close_after(far(send_messages, channel, 5000))
        for number, batch in zip(range(5000), channel, strict=True):
            assert_same(batch.value, message(number))
            assert batch.sender.node_id == far_node.node_id
        stats = channel.stats()
        assert (stats.sent, stats.received, stats.queued, stats.queued_bytes) == (5000, 5000, 0, 0)
        assert {row.node_id: row.sent for row in stats.processes}[far_node.node_id] == 5000
        with pytest.raises(ow.Closed):
            ray.get(far(send_messages, channel, 1))


def test_a_full_channel_blocks_far_senders_and_a_close_waits_for_them(far):
    with ow.Channel(4 * MiB) as channel:
        count = ray.get(far(send_until_full, channel, frame()))
        stats = channel.stats()
        assert stats.queued == count and channel.capacity < stats.queued_bytes
        assert stats.queued_bytes <= 2 * channel.capacity + channel.max_message_size
        expected = [(4 * MiB, channel.max_message_size)]
        assert admitted(channel) == ray.get(far(admitted, channel)) == expected
        channel.close()
        assert [batch[0] for batch in channel] == list(range(count))
    eventually(lambda: not ray.get(far(admitted, channel)))


def test_maxsize_and_dropping_hold_across_nodes(far):
    with ow.Channel(4 * MiB, maxsize=3) as channel:
        assert ray.get(far(send_until_full, channel, None)) <= 9  # each node, and one frame
    with ow.Channel(4 * MiB, maxsize=3, on_full="drop_oldest") as channel:
        ray.get(far(send_messages, channel, 7))
        eventually(lambda: channel.stats().dropped == 4)
        channel.close()
        assert [batch[0] for batch in channel] == [4, 5, 6]


def test_a_far_receiver_gets_copies_with_their_handles(far):
    def echo(channel):
        with channel.reserve(step()) as slot:
            slot.value = step(1)
        channel.send([ray.put("far")])
        first, second, third = (channel.receive() for _ in range(3))
        with pytest.raises(ow.Empty):
            channel.receive(timeout=0)
        assert not first.zero_copy
        return first.copy(), second.copy(), ray.get(third.value)

    with ow.Channel() as channel:
        channel.send(frame(3))
        assert_same(ray.get(far(echo, channel)), (frame(3), step(1), ["far"]))
        channel.close_after(far(lambda: 1 / 0))
        with pytest.raises(ow.Broken, match="ZeroDivisionError"):
            ray.get(far(lambda channel: list(channel), channel))


def test_far_calls_that_are_cancelled_or_killed_change_nothing(far, far_node):
    def cancel_both_ways(queue):
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(queue.get_async(), 0.3))
        queue.put("first")
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(queue.put_async("cancelled"), 0.3))
        time.sleep(0.3)
        return queue.get(), len(queue)

    queue = obswire.queue.Queue(1)
    assert ray.get(far(cancel_both_ways, queue)) == ("first", 0)

    doomed = agent_on(far_node)
    process = psutil.Process(ray.get(doomed.do.remote(os.getpid)))
    doomed.do.remote(lambda queue: (queue.put("waiting"), queue.get(), queue.get()), queue)
    eventually(lambda: queue._items.stats().received == 2)
    process.kill()
    eventually(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    time.sleep(0.1)
    queue.put("for the living")
    time.sleep(0.2)
    assert queue.get_nowait() == "for the living"
    queue.shutdown()


def test_near_puts_the_memory_with_the_receiver(far, far_node):
    def is_lent(channel):
        return channel.receive(timeout=30).zero_copy

    for near in (far_node.node_id, agent_on(far_node)):
        with ow.Channel(near=near) as channel:
            channel.send(frame())
            assert ray.get(far(is_lent, channel))


def test_a_node_without_room_refuses_at_first_use(far, far_node):
    with ow.Channel(10 * MiB) as channel:
        with ow.Channel(50 * MiB, near=far_node.node_id), pytest.raises(ow.CapacityError):
            ray.get(far(send_messages, channel, 1))
        ray.get(far(send_messages, channel, 1))
        assert channel.receive(timeout=30)[0] == 0


def test_latest_reaches_other_nodes(far):
    def read(latest, newer_than):
        version, weights = latest.get(newer_than=newer_than, timeout=30)
        return version, int(weights[0].max()), ray.get(weights[1]), latest.version

    with ow.Latest() as latest:
        for number in (1, 2):
            latest.publish([np.full(MiB, number, "u1"), ray.put(number)])
        assert ray.get(far(read, latest, 0)) == (2, 2, 2, 2)
        waiting = far(read, latest, 2)
        latest.publish([np.full(10, 3), ray.put(3)])
        assert ray.get(waiting) == (3, 3, 3, 3)
        assert ray.get(far(lambda latest: latest.publish("from afar"), latest)) == 4
        assert latest.get() == (4, "from afar")
        latest.close()
        with pytest.raises(ow.Closed):
            ray.get(far(read, latest, 4))


def test_a_queue_has_one_size_and_order_for_all_nodes(far):
    def use(queue):
        queue.put(2)
        queue.put_nowait_batch([3, 4])
        with pytest.raises(obswire.queue.Full):
            queue.put_nowait_batch([5, 6])
        with pytest.raises(obswire.queue.Empty):
            queue.get_nowait_batch(5)
        return len(queue), queue.get(), queue.get_nowait_batch(2)

    queue = obswire.queue.Queue(5)
    queue.put(1)
    assert ray.get(far(use, queue)) == (4, 1, [2, 3])
    assert queue.get_nowait() == 4
    queue.shutdown()


def test_a_replica_whose_relay_fails_is_replaced(far, far_node):
    with ow.Channel() as channel:
        ray.get(far(send_messages, channel, 1))
        channel.receive(timeout=30)
        break_relay(channel)
        ray.get(far(send_messages, channel, 1))
        eventually(lambda: ray.get(far(has_left, channel)), within=30)
        ray.get(far(lambda channel: channel.send("again"), channel))
        assert channel.receive(timeout=30).value == "again"


def test_a_ray_client_driver(nodes, far_node):
    pytest.importorskip("grpc")
    port = free_port()
    command = [sys.executable, "-m", "ray.util.client.server", "--mode=legacy"]
    command += ["--host=127.0.0.1", f"--port={port}", f"--address={nodes.cluster.address}"]
    server = psutil.Popen(command)
    try:
        eventually(lambda: any(c.laddr.port == port for c in server.net_connections()), within=90)
        run_program(
            """
            import sys, pytest, ray
            import obswire as ow
            from samples import assert_same, frame
            ray.init(f"ray://127.0.0.1:{sys.argv[1]}")

            @ray.remote(num_cpus=0)
            class Actor:
                def run(self, channel, latest):
                    assert channel.receive().sender.node_id is None
                    channel.send([latest.get()[1], ray.put("a ref")])

            actor = Actor.remote()
            with ow.Channel(near=actor) as channel, ow.Latest() as latest:
                assert (latest.publish(frame(1)), latest.version) == (1, 1)
                channel.send([frame(), frame()])
                ray.get(done := actor.run.remote(channel, latest))
                channel.close_after([done])
                (got,) = [batch.copy() for batch in channel]
                assert_same([got[0], ray.get(got[1])], [frame(1), "a ref"])
                assert channel.stats().received == 2
            with pytest.raises(ow.Closed):
                channel.send(1)

            left = ow.Channel()
            ray.shutdown()
            with pytest.raises(ow.Broken, match="shutdown"):
                left.send(1)
            ray.init(f"ray://127.0.0.1:{sys.argv[1]}")
            with ow.Channel() as channel:
                channel.send("again")
                assert channel.receive(timeout=60).value == "again"
            """,
            port,
        )
    finally:
        server.kill()
        server.wait()


def test_the_channel_goes_on_when_a_node_dies(nodes):
    doomed = nodes.add()
    agent = agent_on(doomed)
    with ow.Channel(4 * MiB) as channel, ow.Channel(near=doomed.node_id) as homed_there:
        count = ray.get(agent.do.remote(send_until_full, channel, frame()))
        channel.stats()
        nodes.cluster.remove_node(doomed, allow_graceful=False)
        with pytest.raises(ow.Broken):
            homed_there.receive(timeout=60)
        eventually(lambda: channel.stats().lost_nodes == (doomed.node_id,), within=60)
        assert doomed.node_id in str(channel.stats())

        numbers = [channel.receive()[0] for _ in range(5)]
        channel.close()
        numbers += [batch[0] for batch in channel]
        stats = channel.stats()
        assert numbers == list(range(len(numbers)))
        assert (stats.sent, stats.received, stats.queued) == (count, len(numbers), 0)
        assert stats.lost == count - len(numbers) > 0


def test_what_the_other_nodes_store_cannot_take_is_refused_alone(nodes):
    def send(channel):
        channel.send("before")
        with pytest.raises(ow.TooLarge, match="receiver's node"):
            channel.send(np.zeros(25 * MiB, np.uint8))
        channel.send(np.zeros(17 * MiB, np.uint8))
        channel.send("after")

    def serve(service):
        for group in service.requests(1):
            group.reply(np.zeros((1, *group.value), np.uint8))

    def serve_by_proxy(service):
        for group in service.requests(1):
            with pytest.raises(ow.TooLarge):
                group.reply(np.zeros((1, 25 * MiB), np.uint8))
            group.reply([7])

    with nodes.another(object_store_memory=300 * MiB) as large:
        agent = agent_on(large)
        with ow.Channel() as channel:
            channel.close_after(agent.do.remote(send, channel))
            assert [len(batch.value) for batch in channel] == [6, 17 * MiB, 5]
            assert channel.stats().lost_nodes == ()
        with ow.Service() as service:
            serving = agent.do.remote(serve_by_proxy, service)
            assert service.call(0) == 7
            service.close()
            ray.get(serving)
        with ow.Service(near=large.node_id) as service:
            serving = agent.do.remote(serve, service)
            calls = [service.submit(size) for size in (1, 25 * MiB, 2)]
            with pytest.raises(ow.TooLarge, match="reply"):
                calls[1].result()
            assert (len(calls[0].result()), len(calls[2].result())) == (1, 2)
            service.close()
            ray.get(serving)
        latest = ray.get(agent.do.remote(publish_large))
        with pytest.raises(ow.TooLarge):
            latest.get()
        latest.publish("small")
        assert latest.get() == (2, "small")
        latest.destroy()


def publish_large():
    latest = ow.Latest()
    latest.publish(np.zeros(25 * MiB, np.uint8))
    return latest


def test_far_users_of_a_channel_that_was_closed_and_then_destroyed_get_closed(far):
    with ow.Channel() as channel:
        ray.get(far(lambda channel: setattr(pytest, "kept", channel) or channel.send(1), channel))
        channel.close()
        assert [batch.value for batch in channel] == [1]
    for use in (lambda: pytest.kept.send(2), lambda: vars(pytest).pop("kept").receive()):
        with pytest.raises(ow.Closed):
            ray.get(far(use))


def test_far_receives_that_are_cancelled_leave_their_messages_in_order(far):
    async def cancel_two(receive):
        tasks = [asyncio.create_task(receive()) for _ in range(2)]
        for _ in range(3):  # until both have made their RPC
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    def receive(channel, queue):
        taken = asyncio.run(cancel_two(channel.receive_async))
        values = [each.value for each in taken if isinstance(each, ow.Batch)]
        values += [batch.value for batch in channel]
        items = [each for each in asyncio.run(cancel_two(queue.get_async)) if isinstance(each, int)]
        return values, items + queue.get_nowait_batch(len(queue))

    for count in (1, 3):
        with ow.Channel() as channel:
            queue = obswire.queue.Queue()
            for number in range(count):
                channel.send(number)
                queue.put(number)
            channel.close()
            assert ray.get(far(receive, channel, queue)) == (list(range(count)),) * 2
            queue.shutdown()


def test_a_far_receiver_drains_a_channel_when_the_store_has_no_room_to_spare(far):
    with ow.Channel(58 * MiB) as channel:
        channel.send("still")
        assert ray.get(far(lambda channel: channel.receive(timeout=60).value, channel)) == "still"
