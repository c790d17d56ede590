"""Reset connections, cut the link, pause and kill at random, while messages cross both ways.

    python tests/cluster_soak.py --address HOST:PORT [--faults 200] [--seed 0] [--link eth0]

Run it on a node of a Linux cluster that has at least two, with obswire installed on each. Every
message that was sent must be delivered or counted as lost, none twice, and nothing may hang. Each
sender also calls a service, where no call may be served twice or get another's reply.

It pauses and kills only actors that it has caused to start. With `--link`, which needs root and
nftables, it also resets and drops traffic on that network interface, for *everything* that uses it.
"""

import argparse
import contextlib
import itertools
import os
import random
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import obswire as ow
from obswire._memory.native import is_alive, this_process

SENDERS = 2
HANG = 180.0  # seconds without progress
WORKER_PORTS = "10002-19999"  # Ray's default


def break_connections():
    """Break every connection on which this process is being called, but for its own raylet's."""
    raylet = {each.laddr.port for each in psutil.Process().parent().net_connections("tcp")}
    connections = psutil.Process().net_connections("tcp")
    ports = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
    for each in connections:
        is_incoming = each.status == psutil.CONN_ESTABLISHED and each.laddr.port in ports
        if is_incoming and each.raddr.port not in raylet:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(each.fd)) as connection:
                connection.shutdown(socket.SHUT_RDWR)


def words_of(life, number):
    """From 8 bytes to 1 MiB, which depend on who sent them and when. Every other one is noise."""
    rng = np.random.default_rng([life, number])
    count = int(2 ** (17 * rng.random() ** 3))
    return rng.integers(2**63, size=count) if number % 2 else np.full(count, number + life)


@ray.remote(num_cpus=0)
class Far:
    """Each of these plays one part on the far node. A file there outlives those that are killed."""

    def open_records(self, lives):
        self.file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.records = np.memmap(self.file, np.int64, "w+", shape=(lives, 5))
        return self.file.name

    def sends_returned(self):
        return int(self.records[:, 0].sum())

    def signal(self, life, whom, pause):
        """Pause a sender or its replica for so many seconds, or kill it if `pause` is None."""
        _, sender, replica = np.split(self.records[life], [1, 3])
        pid, started = map(int, sender if whom == "sender" else replica)
        with contextlib.suppress(psutil.NoSuchProcess):
            if is_alive(pid, started):
                process = psutil.Process(pid)
                if pause is None:
                    return process.kill()
                process.suspend()
                time.sleep(pause)
                process.resume()
        return None

    def send(self, channel, service, path, life):
        """Returns how many of its calls went unanswered."""
        record = np.memmap(path, np.int64, "r+").reshape(-1, 5)[life]
        record[1:3] = this_process()
        calling = ThreadPoolExecutor(1).submit(self.call, service, life)
        with contextlib.suppress(ow.Closed):
            for number in itertools.count():
                channel.send((life, number, words_of(life, number)))
                record[0] = number + 1
                record[3:] = channel._connection.joined.keeper_process
                time.sleep(0.005)
        return calling.result()

    def call(self, service, life):
        unanswered = 0
        with contextlib.suppress(ow.Closed):
            for number in itertools.count():
                try:
                    assert service.call(np.array([life, number])).tolist() == [-life, -number]
                except ow.Unanswered:
                    unanswered += 1
                time.sleep(0.02)
        return unanswered

    def receive(self, echoes, latest):
        """Take the count of the driver's receives, by proxy, and follow its `Latest`."""
        count = version = 0
        for numbers in echoes.stacked(64, wait=0):
            assert numbers.tolist() == list(range(count, count + len(numbers))), (count, numbers)
            count += len(numbers)
            newer, value = latest.get()
            assert version <= newer == value, "a version went backward, or was torn"
            version = newer
        return count


class Soak:
    def __init__(self, faults, seed, link):
        self.faults, self.link, self.random = faults, link, random.Random(seed)
        here = ray.get_runtime_context().get_node_id()
        others = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["NodeID"] != here]
        assert others, "the cluster needs a second node"
        self.far = Far.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(others[0], soft=False),
            max_task_retries=-1,  # so that the soak's own calls survive its faults
        )
        self.channel, self.echoes, self.latest = ow.Channel(), ow.Channel(), ow.Latest()
        self.service, self.last_served = ow.Service(), {}
        self.latest.publish(1)
        self.last, self.received, self.lives = {}, 0, itertools.count()
        self.actors, self.senders, self.done = [], {}, Counter()
        self.hand = self.far.remote()
        self.path = ray.get(self.hand.open_records.remote(SENDERS + faults))

    def start(self, method, *args):
        """Run a part in a thread of a new actor, where no reset can make it run twice."""
        self.actors.append(actor := self.far.remote())

        def begin(part, *args):
            if not hasattr(part, "running"):
                part.running = ThreadPoolExecutor().submit(getattr(part, method), *args)

        ray.get(actor.__ray_call__.remote(begin, *args))
        return actor

    def result_of(self, actor):
        return ray.get(actor.__ray_call__.remote(lambda part: part.running.result()), timeout=HANG)

    def start_sender(self):
        life = next(self.lives)
        self.senders[life] = self.start("send", self.channel, self.service, self.path, life)

    def receive(self):
        for batch in self.channel:
            life, number, words = batch.value
            assert np.array_equal(words, words_of(life, number)), "a message is torn"
            assert number > self.last.get(life, -1), "a message came twice, or out of order"
            self.last[life] = number
            self.echoes.send(self.received)
            self.received += 1
            if self.received % 20 == 0:
                self.latest.publish(self.latest.version + 1)

    def serve(self):
        for requests in self.service.requests(SENDERS):
            for life, number in requests.value.tolist():
                assert number > self.last_served.get(life, -1), "a call was served twice"
                self.last_served[life] = number
            requests.reply(-requests.value)

    def await_progress(self, threads):
        """Wait until every sender has got five more messages through, and two more calls."""
        goals = [
            (last, life, last.get(life, -1) + more)
            for last, more in ((self.last, 5), (self.last_served, 2))
            for life in self.senders
        ]
        deadline = time.monotonic() + HANG
        while any(last.get(life, -1) < goal for last, life, goal in goals):
            for thread in threads:
                assert not thread.done(), thread.result()
            assert time.monotonic() < deadline, f"no progress\n{self.channel.stats()}"
            time.sleep(0.02)

    # ---- The faults ----

    def filter_link(self, verdict, seconds):
        rules = f"""table inet obswire_soak {{
            chain sent {{ type filter hook output priority 0; oifname "{self.link}" {verdict}; }}
            chain got {{ type filter hook input priority 0; iifname "{self.link}" {verdict}; }}
        }}"""
        subprocess.run(["nft", "-f", "-"], input=rules + "\n", text=True, check=True)
        try:
            time.sleep(seconds)
        finally:
            subprocess.run(["nft", "delete", "table", "inet", "obswire_soak"], check=True)

    def reset_on_the_link(self):
        self.filter_link(f"tcp dport {WORKER_PORTS} reject with tcp reset", 0.3)

    def cut_the_link(self):
        self.filter_link("drop", self.random.uniform(1, 4))

    def reset_in_the_keepers(self):
        def reset(keeper):
            for link in keeper._hosted[hosted]._links.living():
                link.replica.actor.__ray_call__.remote(later)
            later(keeper)

        def later(_keeper):  # once this call has been answered, or it would be repeated for ever
            threading.Timer(0.05, break_connections).start()

        hosted = self.channel._owner.name
        ray.get(self.channel._owner.actor.__ray_call__.remote(reset), timeout=HANG)
        time.sleep(0.1)

    def signal(self, whom, pause=None):
        life = self.random.choice(list(self.senders))
        ray.get(self.hand.signal.remote(life, whom, pause), timeout=HANG)
        return life

    def pause(self):
        self.signal(self.random.choice(["sender", "replica"]), self.random.uniform(0.1, 1.5))

    def kill_a_sender(self):
        del self.senders[self.signal("sender")]
        self.start_sender()

    def kill_the_replica(self):
        self.signal("replica")

    # ---- The run ----

    def run(self):
        weights = {self.reset_in_the_keepers: 4, self.pause: 4}
        weights |= {self.kill_a_sender: 1, self.kill_the_replica: 1}
        weights |= {self.reset_on_the_link: 8, self.cut_the_link: 2} if self.link else {}
        deck = [fault for fault, weight in weights.items() for _ in range(weight)]
        with self.channel, self.echoes, self.latest, self.service:
            threads = [ThreadPoolExecutor(1).submit(part) for part in (self.receive, self.serve)]
            far_receiver = self.start("receive", self.echoes, self.latest)
            for _ in range(SENDERS):
                self.start_sender()
            for index in range(self.faults):
                if index % len(deck) == 0:
                    self.random.shuffle(deck)
                    print(f"{index} faults, {self.received:,} messages", flush=True)
                self.await_progress(threads)
                deck[index % len(deck)]()
                self.done[deck[index % len(deck)].__name__.replace("_", " ")] += 1
            self.await_progress(threads)
            self.channel.close()
            self.service.close()
            for thread in threads:
                thread.result(HANG)
            self.echoes.close()
            return self.check(far_receiver)

    def check(self, far_receiver):
        for sender in self.senders.values():
            assert self.result_of(sender) <= self.done["kill the replica"], "a call was lost"
        assert self.result_of(far_receiver) == self.received, "the far receiver missed some"
        stats, returned = self.channel.stats(), ray.get(self.hand.sends_returned.remote())
        print(f"{dict(self.done)}\n{stats}\n{self.service.stats().received:,} calls were served")
        assert stats.received == self.received and stats.queued == 0
        assert stats.sent == stats.received + stats.lost
        # A sender that is killed may have sent one more than it could record.
        assert 0 <= stats.sent - returned <= self.done["kill a sender"], f"{returned:,} returned"
        assert len(stats.lost_nodes) <= self.done["kill the replica"], "one was taken for dead"
        assert stats.lost_nodes or not stats.lost
        return stats


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", required=True, help='of the cluster, or "auto"')
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--link", help="the network interface toward the other node")
    options = parser.parse_args()
    ray.init(options.address)
    Soak(options.faults, options.seed, options.link).run()


if __name__ == "__main__":
    main()
