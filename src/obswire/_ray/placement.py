"""Finding the node that `near=` means."""

import time
from typing import Any

import ray

from obswire._ray import runtime

_POLL = 0.05


def node_near(near: Any) -> str | None:
    """The node for a new channel. None leaves the choice to Ray."""
    if near is None:
        return runtime.node_id()
    if isinstance(near, str):
        living = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        if near not in living:
            raise ValueError(f"near={near!r} is not the id of a living node. These are: {living}.")
        return near
    if not runtime.is_actor(near):
        raise TypeError(f"near must be a node id or an actor handle, not a {type(near).__name__}.")
    if runtime.is_client():  # only a process on the cluster can look an actor up
        return str(ray.get(ray.remote(num_cpus=0)(_node_of).remote(near)))
    return _node_of(near)


def _node_of(actor: Any) -> str:
    while True:
        state, node = runtime.actor_node(runtime.actor_id(actor))
        if state == "ALIVE":
            return node
        if state == "DEAD":
            raise ValueError("The actor given as `near` is dead. Give a living one, or a node id.")
        time.sleep(_POLL)
