"""All that the tests of several nodes know of a keeper's insides: to watch it, and to break it."""

import asyncio
import contextlib
import random
import threading

import psutil
import ray
from arenas import in_keeper, joined_to, keeper_actor
from cluster_soak import break_connections

from obswire._keepers import links, pool
from obswire._memory.admission import measure_node
from obswire._shm import session
from obswire._wire.native import pack

WHEN = ("before", "after")


def run_in(actor, work, *args):
    return ray.get(actor.__ray_call__.remote(work, *args))


def far_keeper(handle, node):
    """The actor of the keeper that has this handle's replica on that node."""
    node_id = node.node_id
    return in_keeper(handle, lambda _: session.current().keepers[node_id])


def has_left(handle):
    """Whether this process is in none of the handle's arenas."""
    return not handle._connection.arena.is_attached


def queued_here(handle):
    return handle._connection.arena.queued


def replica_pid(handle):
    return joined_to(handle).keeper_process[0]


def use_the_proxy(handle):
    handle._connection._is_mappable = False


def admitted(handle):
    """The capacity and the in-flight bytes of each of the handle's arenas on this node."""
    arenas = measure_node().arenas
    return [(a.capacity, a.in_flight) for a in arenas if a.name == handle._settings.id]


def link_count(handle):
    return in_keeper(handle, lambda owner: len(owner._links.by_name))


def queued_at_owner(handle):
    return in_keeper(handle, lambda owner: owner._port.arena.queued)


def withdrawn_on_the_way(service):
    """The far calls that the owner knows to be withdrawn, and has yet to come to."""
    return in_keeper(
        service, lambda owner: len(owner._links.living()[0].relay.policy._withdrawn_early)
    )


def kept_responses(handle):
    return run_in(keeper_actor(handle), lambda keeper: len(keeper._responses._responses))


def record_frames(handle):
    """Returns a function that gives the bytes of each frame that reaches the owner from now on."""

    def start(owner):
        (link,) = owner._links.living()
        owner.frames, arrived = [], link.relay.policy.arrived
        link.relay.policy.arrived = lambda f: owner.frames.append(f.wire_size) or arrived(f)

    in_keeper(handle, start)
    return lambda: in_keeper(handle, lambda owner: owner.frames)


@contextlib.contextmanager
def idle_times(handle, replica, keeper=pool.LINGER):
    """Shorten how long the replicas that start in the block stay idle, and then their keepers."""

    def set_times(_, times):
        links.IDLE_TIME, pool.LINGER = times

    actor = keeper_actor(handle)
    run_in(actor, set_times, (replica, keeper))
    try:
        yield
    finally:
        run_in(actor, set_times, (links.IDLE_TIME, pool.LINGER))


# ---- Faults ----


def break_relay(handle):
    """Have the owner's end of the relay raise at its next frame."""

    def spoil(owner):
        owner._links.living()[0].relay.policy.arrived = None

    in_keeper(handle, spoil)


def delay_replies(service, seconds):
    """Hold up the delivery of each frame of replies on this node, as a slow link would."""

    def arrange(keeper, name):
        policy = keeper._hosted[name]._relay.policy
        put = policy.put

        async def slowly(frame):
            await asyncio.sleep(seconds * bool(frame.sizes))
            await put(frame)

        policy.put = slowly

    replica = in_keeper(service, lambda owner: owner._links.living()[0].replica)
    run_in(replica.actor, arrange, replica.name)


def kill_at_next_open(actor):
    run_in(actor, lambda keeper: setattr(keeper, "_open", lambda _: psutil.Process().kill()))


def send_as_the_replica_retires(handle, value):
    """Have `value` sent in this node's replica at the last moment before it first tries to end."""

    def arrange(keeper, name):
        arenas, once = keeper._hosted[name]._arenas, threading.Lock()
        end = arenas.end_if_unused

        def send_and_end():
            if once.acquire(False):
                arenas.live.arena.offer(pack(value))
            return end()

        arenas.end_if_unused = send_and_end

    replica = joined_to(handle).keeper
    run_in(replica.actor, arrange, replica.name)


def _sabotage(keeper, seed):
    if "_deliver" in vars(keeper):  # Ray repeats a call whose response was lost
        return
    keeper.faults, dice = [], random.Random(seed)

    async def failing(kind, work):
        untried = [when for when in WHEN if (kind, when) not in keeper.faults]
        when = untried[0] if untried else dice.choices([*WHEN, None], [1, 1, 25])[0]
        if when is None:
            return await work()
        keeper.faults.append((kind, when))
        try:
            if when == "before":
                raise AssertionError("this response is lost with the connection")
            return await work()
        finally:
            if "_deliver" in vars(keeper):  # a long poll may outlast the test
                break_connections()

    deliver, open_hosted = keeper._deliver, keeper._open
    keeper._deliver = lambda rpc, *rest: failing(rpc.method, lambda: deliver(rpc, *rest))
    keeper._open = lambda make: failing("open", lambda: open_hosted(make))


def _mend(keeper):
    vars(keeper).pop("_deliver", None)
    vars(keeper).pop("_open", None)
    return set(keeper.faults)  # which stay, since this call too may be repeated


@contextlib.contextmanager
def sabotaged(actor, seed, kinds):
    """Have a keeper break its connections before and after each kind of RPC, and at random."""
    run_in(actor, _sabotage, seed)
    try:
        yield
    finally:
        faults = run_in(actor, _mend)
    assert faults >= {(kind, when) for kind in kinds.split() for when in WHEN}
