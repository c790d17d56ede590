"""Starting the stores of a shared replay, and the channels that lead to them."""

import contextlib
import functools
import secrets
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from obswire import _ray
from obswire._api.channel import Channel
from obswire._api.latest import Latest
from obswire._api.service import Service
from obswire._errors import Broken, Closed
from obswire._memory.sizing import MIN_CAPACITY
from obswire._ray import unpickling
from obswire._replay.options import Options
from obswire._shared_replay import checkpoint
from obswire._shared_replay.client import Client
from obswire._shared_replay.limiter import Rate
from obswire._shared_replay.messages import Parts, Shard, service_name
from obswire._shared_replay.store import ReplayStore

# Messages on each node. Priorities queue behind steps, so a longer queue would only delay them.
_MOST_QUEUED = 4096


def launch(
    options: Options,
    seed: int | None,
    rate: Rate,
    count: int,
    near: Any,
    name: str | None,
    saved: checkpoint.CheckpointReader | None = None,
) -> Parts:
    """Start `count` stores, and return once all are ready. After an error nothing is left."""
    name = None if name is None else service_name(name)
    _ray.ensure_started()
    nodes = _nodes(near, count)
    with contextlib.ExitStack() as made, contextlib.ExitStack() as pipes:
        shards = [
            Shard(
                made.enter_context(Channel(maxsize=_MOST_QUEUED, near=node)),
                made.enter_context(Service(near=node, name=None if index else name)),
                node,
            )
            for index, node in enumerate(nodes)
        ]
        refusals = made.enter_context(Latest())
        closing = made.enter_context(Channel(MIN_CAPACITY, near=nodes[0]))
        deaths = made.enter_context(Channel(MIN_CAPACITY))
        parts = Parts(secrets.token_hex(6), options, rate, shards, refusals, closing, deaths)
        # The replay ends with its users' last handle, so the stores' own must not count.
        for_stores = parts.with_first_service(_uncounted(shards[0].calls))
        stores, inlets = [], []
        for index, node in enumerate(nodes):
            inlet = None
            if saved is not None:
                inlet = pipes.enter_context(Channel(maxsize=checkpoint.PIPE_BLOCKS, near=node))
                inlets.append(inlet)
            actor = _actor_class().options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
            )
            share = _share(options, seed, index, count)
            # No handle is kept, so Ray ends the actor with this call.
            stores.append(actor.remote(for_stores, index, share, inlet).ended.remote())
        for stream in (deaths, *inlets, *(stream for shard in shards for stream in shard[:2])):
            stream.close_after(stores)
        client = Client(parts)
        try:
            if saved is not None:
                for inlet in inlets:
                    saved.send_shard(inlet)
            for index in range(count):
                client.call(index, "ready")
        except (Broken, Closed):
            _raise_failure(stores)
            raise
        made.pop_all()
    return parts


@functools.cache
def _actor_class() -> Any:
    """Made once, since Ray keeps each decorated class for good."""
    return ray.remote(num_cpus=0, max_restarts=0, max_task_retries=-1)(ReplayStore)


def _nodes(near: Any, count: int) -> list[str]:
    """The node of each shard: `near` first, and then in turn the others that run tasks."""
    living = [node for node in ray.nodes() if node["Alive"]]
    living.sort(key=lambda node: (-node["Resources"].get("memory", 0), node["NodeID"]))
    workers = [node["NodeID"] for node in living if node["Resources"].get("CPU")]
    first = _ray.node_near(near) or (workers or [living[0]["NodeID"]])[0]
    ring = [first, *(node for node in workers if node != first)]
    return [ring[index % len(ring)] for index in range(count)]


def _share(options: Options, seed: int | None, index: int, count: int) -> dict[str, Any]:
    """The arguments of one shard's `ReplayBuffer`."""
    limits = {
        name: (limit + count - 1 - index) // count
        for name in ("steps", "max_bytes")
        if (limit := getattr(options, name)) is not None
    }
    return vars(options) | limits | {"seed": None if seed is None else seed + (index << 64)}


def _uncounted(service: Service) -> Service:
    """A handle that does not keep `service` alive."""
    address, _, end_reason = service.__getstate__()
    handle = Service.__new__(Service)
    handle.__setstate__((address, None, end_reason))
    return handle


def _raise_failure(stores: list[ray.ObjectRef]) -> None:
    """Raise what kept a store from starting, such as a `CapacityError`, as it was raised there."""
    for store in ray.wait(stores, num_returns=len(stores), timeout=1)[0]:
        try:
            unpickling.get(store)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
