"""Reset connections, cut the link, pause and kill at random, while messages cross both ways.

    python tests/cluster_soak.py --address HOST:PORT [--faults 200] [--kills 50] [--link eth0]

Run it on a node of a Linux cluster that has at least two, with obswire installed on each. Every
message that was sent must be delivered or counted as lost, none twice, and nothing may hang. Each
sender also calls a service, where no call may be served twice or get another's reply. And each
writes to a shared replay and draws from it: every step that was flushed must be stored, and once.
After the faults, the far keeper is killed again until that has happened `--kills` times.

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
from shared_replay.checkpoints import steps_in

import obswire as ow
from obswire._memory.native import is_alive, this_process

SENDERS = 2
HANG = 180.0  # seconds without progress
WORKER_PORTS = "10002-19999"  # Ray's default
# The columns of a sender's record. A process takes two: its id and its start time.
SENT, SENDER, REPLICA, APPENDED, FLUSHED, DRAWS, COLUMNS = 0, 1, 3, 5, 6, 7, 8


def break_connections():
    """Break every connection on which this process is being called, but for its own raylet's.

    Connections to different places may start at the same port, so each is known by both its ends.
    """
    raylets = psutil.Process().parent().net_connections("tcp")
    spared = {(each.raddr.port, each.laddr.port) for each in raylets if each.raddr}
    connections = psutil.Process().net_connections("tcp")
    ports = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
    for each in connections:
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(each.fd)) as connection:
            # Ask the socket itself, since its number may have been given to another by now.
            here, there = connection.getsockname(), connection.getpeername()
            is_incoming = connection.family != socket.AF_UNIX and here[1] in ports
            if is_incoming and (here[1], there[1]) not in spared:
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
        self.records = np.memmap(self.file, np.int64, "w+", shape=(lives, COLUMNS))
        return self.file.name

    def read_records(self):
        return np.array(self.records)

    def signal(self, life, column, pause, kill):
        """Pause a sender or its replica for so many seconds, and then kill it or let it go on."""
        pid, started = map(int, self.records[life, column : column + 2])
        with contextlib.suppress(psutil.NoSuchProcess):
            if is_alive(pid, started):
                process = psutil.Process(pid)
                process.suspend()
                time.sleep(pause)
                process.kill() if kill else process.resume()

    def send(self, channel, service, replay, path, life):
        """Returns how many of its calls went unanswered."""
        record = np.memmap(path, np.int64, "r+").reshape(-1, COLUMNS)[life]
        record[SENDER:REPLICA] = this_process()
        pool = ThreadPoolExecutor(3)
        calling = pool.submit(self.call, service, life)
        others = [pool.submit(part, replay, life, record) for part in (self.write, self.learn)]
        with contextlib.suppress(ow.Closed):
            for number in itertools.count():
                channel.send((life, number, words_of(life, number)))
                record[SENT] = number + 1
                record[REPLICA:APPENDED] = channel._connection.joined.keeper_process
                for other in others:
                    assert not other.done() or other.result() is None
                time.sleep(0.005)
        for other in others:
            other.result()
        return calling.result()

    def write(self, replay, life, record):
        dice = random.Random(life)
        with contextlib.suppress(ow.Closed):
            while True:
                t = record[APPENDED] + np.arange(dice.choice([1, 1, 1, 7]))
                steps = {"life": np.full(len(t), life), "t": t, "sum": life + t}
                if len(t) == 1:
                    replay.append({key: column[0] for key, column in steps.items()})
                else:
                    replay.extend(steps)
                record[APPENDED] += len(t)
                if dice.random() < 0.03:
                    replay.flush()
                    record[FLUSHED] = record[APPENDED]
                time.sleep(0.005)
        replay.flush()
        record[FLUSHED] = record[APPENDED]

    def learn(self, replay, life, record):
        for drawn in replay.draws(32):
            value = drawn.value
            assert (value["sum"] == value["life"] + value["t"]).all(), "a step is torn"
            replay.update_priorities(drawn.ids, 1 + value["t"] % 3)
            record[DRAWS] += 1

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
    def __init__(self, faults, seed, link, kills=0):
        self.faults, self.link, self.random = faults, link, random.Random(seed)
        self.kills = kills
        here = ray.get_runtime_context().get_node_id()
        others = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["NodeID"] != here]
        assert others, "the cluster needs a second node"
        self.far = Far.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(others[0], soft=False),
            max_task_retries=-1,  # so that the soak's own calls survive its faults
        )
        self.channel, self.echoes, self.latest = ow.Channel(), ow.Channel(), ow.Latest()
        self.service, self.last_served = ow.Service(), {}
        steps = 10_000 * (10 + faults + kills)  # so that none leaves
        self.replay = ow.SharedReplay(steps=steps, alpha=1, samples_per_insert=1, slack=1000)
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
        handles = self.channel, self.service, self.replay
        self.senders[life] = self.start("send", *handles, self.path, life)

    def records(self):
        return ray.get(self.hand.read_records.remote(), timeout=HANG)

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
        """Wait until every sender has got more messages, calls, flushes and draws through."""
        goals = [
            (last, life, last.get(life, -1) + more)
            for last, more in ((self.last, 5), (self.last_served, 2))
            for life in self.senders
        ]
        watched = np.ix_(list(self.senders), [FLUSHED, DRAWS])
        before, deadline = self.records()[watched], time.monotonic() + HANG
        while (
            any(last.get(life, -1) < goal for last, life, goal in goals)
            or (self.records()[watched] == before).any()
        ):
            for thread in threads:
                assert not thread.done(), thread.result()
            assert time.monotonic() < deadline, self.account_of_a_hang()
            time.sleep(0.02)

    def account_of_a_hang(self):
        def error_of(part):
            return repr(part.running.exception()) if part.running.done() else "running"

        errors = ray.get([each.__ray_call__.remote(error_of) for each in self.senders.values()])
        return f"no progress: {errors}\n{self.channel.stats()}\n{self.replay.stats()}"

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

    def signal(self, column, pause, kill):
        life = self.random.choice(list(self.senders))
        ray.get(self.hand.signal.remote(life, column, pause, kill), timeout=HANG)
        return life

    def pause(self):
        self.signal(self.random.choice([SENDER, REPLICA]), self.random.uniform(0.1, 1.5), False)

    def kill_a_sender(self):
        del self.senders[self.signal(SENDER, 0, True)]
        self.start_sender()

    def kill_the_replica(self):
        """Half of the time, it has first been left to gather messages that it will lose."""
        self.signal(REPLICA, self.random.choice([0, 0.2]), True)

    # ---- The run ----

    def run(self):
        weights = {self.reset_in_the_keepers: 4, self.pause: 4}
        weights |= {self.kill_a_sender: 1, self.kill_the_replica: 1}
        weights |= {self.reset_on_the_link: 8, self.cut_the_link: 2} if self.link else {}
        deck = [fault for fault, weight in weights.items() for _ in range(weight)]
        with self.channel, self.echoes, self.latest, self.service, self.replay:
            threads = [ThreadPoolExecutor(1).submit(part) for part in (self.receive, self.serve)]
            far_receiver = self.start("receive", self.echoes, self.latest)
            for _ in range(SENDERS):
                self.start_sender()
            for index in range(self.faults):
                if index % len(deck) == 0:
                    self.random.shuffle(deck)
                    print(f"{index} faults, {self.received:,} messages", flush=True)
                self.inflict(deck[index % len(deck)], threads)
            for _ in range(self.kills - self.done["kill the replica"]):
                self.inflict(self.kill_the_replica, threads)
            self.await_progress(threads)
            self.replay.close()
            self.channel.close()
            self.service.close()
            for thread in threads:
                thread.result(HANG)
            self.echoes.close()
            return self.check(far_receiver)

    def inflict(self, fault, threads):
        self.await_progress(threads)
        fault()
        self.done[fault.__name__.replace("_", " ")] += 1

    def check(self, far_receiver):
        for sender in self.senders.values():
            assert self.result_of(sender) <= self.done["kill the replica"], "a call was lost"
        assert self.result_of(far_receiver) == self.received, "the far receiver missed some"
        stats, returned = self.channel.stats(), int(self.records()[:, SENT].sum())
        print(f"{dict(self.done)}\n{stats}\n{self.service.stats().received:,} calls were served")
        assert stats.received == self.received and stats.queued == 0
        assert stats.sent == stats.received + stats.lost
        # A sender that is killed may have sent one more than it could record.
        assert 0 <= stats.sent - returned <= self.done["kill a sender"], f"{returned:,} returned"
        assert len(stats.lost_nodes) <= self.done["kill the replica"], "one was taken for dead"
        assert stats.lost_nodes or not stats.lost
        self.check_replay()
        return stats

    def check_replay(self):
        records, stats = self.records(), self.replay.stats()
        with tempfile.TemporaryDirectory() as folder:
            self.replay.save(path := os.path.join(folder, "replay"))
            stored = Counter((step["life"], step["t"]) for step in steps_in(path))
        appended, flushed = records[:, [APPENDED, FLUSHED]].sum(axis=0)
        resent = self.replay._parts.shards[0].steps.stats().lost
        print(f"{appended:,} steps were appended, {flushed:,} flushed and {len(stored):,} stored")
        print(f"the replay's channel lost {resent:,} messages\n{stats}")
        assert max(stored.values()) == 1, "a step was stored twice"
        for life, record in enumerate(records):
            assert all((life, t) in stored for t in range(record[FLUSHED])), "a step is missing"
            assert life not in self.senders or record[FLUSHED] == record[APPENDED]
        assert stats.added == stats.held == len(stored) and stats.refused == 0
        assert stats.lost <= appended - flushed, "only a killed writer's steps may stay lost"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", required=True, help='of the cluster, or "auto"')
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--kills", type=int, default=50, help="the least, of the far keeper")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--link", help="the network interface toward the other node")
    options = parser.parse_args()
    ray.init(options.address)
    Soak(options.faults, options.seed, options.link, options.kills).run()


if __name__ == "__main__":
    main()
