"""How many workers there are, and where they run.

Workers reserve no CPU unless `actor_options` says so. They are idle whenever the caller is busy,
and if they held the CPUs, the program's own tasks and its next vector env would wait for ever.
"""

import operator
import sys
from collections import Counter
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from obswire import _ray
from obswire._memory.machine import usable_cpus
from obswire._ray.resources import free_resources

_AMOUNTS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
_OWN_CPU = "the caller's CPU"  # which its workers can use, since it waits while they step
_PLACEMENTS = ("scheduling_strategy", "placement_group", "label_selector", "accelerator_type")


def checked_count(name: str, count: Any, least: int = 1) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < least:
        raise ValueError(f"{name}={count!r} must be a whole number of at least {least}.")
    return operator.index(count)


def worker_options(count: int | None, most: int, given: dict[str, Any]) -> list[dict[str, Any]]:
    """Ray's options for each worker. Without a `count`, there is one for each free CPU here.

    A step on another node takes a round trip, which few environments are slow enough to pay for. So
    other nodes count only if this one has no CPU, or if the program names a place or resources.
    """
    asked = {name: given.get(key, 0) for key, name in _AMOUNTS.items()}
    asked |= given.get("resources") or {}
    needs = {name: amount for name, amount in asked.items() if amount}
    is_placed = any(given.get(key) for key in _PLACEMENTS)
    free, here = _free_resources(), _ray.node_id()
    nodes = []
    for node, resources in free.items():
        cpus = resources["CPU"] + resources[_OWN_CPU]
        usable = usable_cpus() if node == here else cpus
        nodes += [node] * int(min(cpus, usable, _room(resources, needs)))
    is_chosen = needs or is_placed or (here and ray.util.get_current_placement_group())
    count = min(count or (0 if is_chosen else nodes.count(str(here))) or len(nodes) or 1, most)
    if needs and not is_placed and _is_confined():
        room = sum(_room(resources, needs) for resources in free.values())
        if room < count:
            raise ValueError(
                f"Each of {count} workers asks for {needs}, and this placement group has room for "
                f"{room}. Leave that out of `actor_options`, or add a bundle for each worker."
            )
    # Every call to a worker can be repeated, so Ray may do that when a connection breaks.
    options = {"num_cpus": 0, **given, "max_restarts": 0, "max_task_retries": -1}
    options.pop("max_concurrency", None)  # environments need the main thread, for signals
    nodes = nodes or ([here] if here else [])
    if needs or is_placed or not nodes:
        return [options] * count
    options["memory"] = 1  # Ray puts an actor that needs nothing at all on a random node
    shares = Counter(nodes[index % len(nodes)] for index in range(count))
    return [
        options | {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}
        for node in shares.elements()
    ]


def starts_here(options: dict[str, Any]) -> bool:
    """Whether a worker with these options is known to go to the caller's node."""
    strategy = options.get("scheduling_strategy")
    if isinstance(strategy, NodeAffinitySchedulingStrategy):
        return bool(strategy.node_id == _ray.node_id())
    return [node["NodeID"] for node in ray.nodes() if node["Alive"]] == [_ray.node_id()]


def _free_resources() -> dict[str, Counter[str]]:
    """By node, the caller's first. A caller in a placement group looks no further than that."""
    here = _ray.node_id()
    if here is None:
        return {node: Counter(resources) for node, resources in free_resources().items()}
    own = ray.get_runtime_context().get_assigned_resources() if _ray.is_worker() else {}
    free: dict[str, Counter[str]] = {here: Counter()}
    if (group := ray.util.get_current_placement_group()) is None:
        free |= {node: Counter(resources) for node, resources in free_resources().items()}
    else:
        table = ray.util.placement_group_table(group)
        for bundle, node in table["bundles_to_node_id"].items():
            free.setdefault(node, Counter()).update(table["bundles"][bundle])
        free[here].subtract(own)
    free[here][_OWN_CPU] = own.get("CPU", 0)
    return free


def _is_confined() -> bool:
    """Whether this process's actors must fit in its placement group, as in a Tune trial."""
    return not _ray.is_client() and bool(
        ray.get_runtime_context().should_capture_child_tasks_in_placement_group
    )


def _room(free: Counter[str], needs: dict[str, float]) -> int:
    """How many workers with these needs fit on a node."""
    return min((int(free[name] / need + 1e-6) for name, need in needs.items()), default=sys.maxsize)
