"""The keepers that this process has started: one on each node, for all its channels there."""

import functools
import math
import secrets
from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from obswire import _ray
from obswire._client.rpc import Rpc
from obswire._errors import Broken
from obswire._shm import session
from obswire._shm.waiting import Steps
from obswire._stats.stats import Stats

T = TypeVar("T")

# Keepers are named, in this Ray namespace, so that `named` and `obswire doctor` can find them.
NAMESPACE = "obswire"
# Seconds that a keeper without channels waits for another. Any actor keeps its node from being
# idle, and so from being removed by the autoscaler.
LINGER = 20.0


class KeeperPool:
    def __init__(self, keeper_class: type) -> None:
        self._keeper_class = keeper_class

    @functools.cached_property
    def _actor_class(self) -> Any:
        """Made once, since Ray keeps each decorated class for good."""
        # Ray repeats a call whose connection broke, until the actor answers or is known to be dead.
        options = {"max_task_retries": -1, "max_restarts": 0, "max_concurrency": 2**20}
        return ray.remote(num_cpus=0, **options)(self._keeper_class)

    def open(self, node: str | None, ask: Callable[[Any], Rpc[T]]) -> Steps[tuple[Any, T]]:
        """Ask that node's keeper to host a channel, and return the keeper with its response.

        A keeper that has died or retired since its last use is replaced.
        """
        current = session.current()
        while True:
            with current.lock:
                is_new = node not in current.keepers
                if is_new:
                    current.keepers[node] = self._start(node, is_near=node == current.node)
                keeper = current.keepers[node]
            try:
                return keeper, (yield from ask(keeper).result())
            except Broken:
                with current.lock:
                    if current.keepers.get(node) is keeper:
                        del current.keepers[node]
                if is_new:
                    raise

    def _start(self, node: str | None, is_near: bool) -> Any:
        # A driver or an actor keeps its own node busy anyway, so its keeper there can stay.
        linger = math.inf if is_near and not _ray.is_task_worker() else LINGER
        name = f"keeper-{secrets.token_hex(6)}"
        options: dict[str, Any] = {"name": name, "namespace": NAMESPACE}
        # Naming a strategy also keeps it out of the creator's placement group.
        options["scheduling_strategy"] = (
            "DEFAULT" if node is None else NodeAffinitySchedulingStrategy(node, soft=False)
        )
        return self._actor_class.options(**options).remote(name, linger)


def find(name: str) -> Any | None:
    """The living keeper of this name, if there is one."""
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None


def keepers() -> list[Any]:
    """The living keepers of the whole cluster."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    found = [find(actor["name"]) for actor in actors if actor["namespace"] == NAMESPACE]
    return [keeper for keeper in found if keeper is not None]


def live_channels(timeout: float = 5.0) -> dict[str, Stats]:
    """The figures of every channel on the cluster whose keeper answers in time."""
    asked = [keeper.all_stats.remote() for keeper in keepers()]
    found: dict[str, Stats] = {}
    for ref in ray.wait(asked, num_returns=len(asked), timeout=timeout)[0] if asked else ():
        if ref.future().exception() is None:
            found |= ray.get(ref)
    return found
