"""Nodes that share a channel: none holds up another, and each sender gets its turn."""

import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import ray
from support import MiB, eventually

import obswire as ow
import obswire.queue
from keepers.clusters import MARKS, agent_on, noise, paused, send_until_closed

pytestmark = MARKS


def senders_waiting(channel):
    return sum(row.blocked_seconds > 0 for row in channel.stats().processes)


def test_a_paused_node_holds_up_no_other(nodes, far):
    with nodes.another() as other, ow.Channel(12 * MiB) as channel:
        agent = agent_on(other)
        agent.do.remote(send_until_closed, channel, ("other", noise(3_500_000)))
        far(send_until_closed, channel, ("far", noise(3_500_000)))
        seen = set()
        while len(seen) < 2:
            seen.add(channel.receive(timeout=120)[0])
        with paused(other):
            names = [channel.receive(timeout=30)[0] for _ in range(20)]
        assert names.count("far") >= 16
        eventually(lambda: channel.receive(timeout=60)[0] == "other", 60)
        assert channel.stats().lost_nodes == ()


def test_a_sender_by_proxy_keeps_its_place_in_line(far):
    def put_all(queue, name):
        for _ in range(3):
            queue.put(name)

    queue = obswire.queue.Queue(1)
    ray.get(far(len, queue))
    queue.put("first")
    with ThreadPoolExecutor() as threads:
        threads.submit(put_all, queue, "local")
        far(put_all, queue, "far")
        names = []
        for _ in range(7):
            time.sleep(1.3)  # longer than one call of the proxy
            names.append(queue.get(timeout=60))
    assert all(one != other for one, other in itertools.pairwise(names)), names
    queue.shutdown()


def test_shares_follow_the_number_of_senders(nodes):
    with ThreadPoolExecutor() as threads, ow.Channel(MiB) as channel:
        threads.submit(send_until_closed, channel, ("local", noise(5000)))
        for agent in nodes.agents(8):
            agent.do.remote(send_until_closed, channel, ("far", noise(5000)))
        eventually(lambda: senders_waiting(channel) == 9, 180)
        time.sleep(2)  # for the owner to count them
        names = []
        for batch in itertools.islice(channel, 380):
            names.append(batch[0])
            time.sleep(0.01)
        shares = Counter(names[200:])  # the first were let in before anyone waited
        assert 4 <= shares["far"] / shares["local"] <= 16, shares
