"""What Ray knows of a node's object store."""

import logging
import re
import threading
from typing import Any

import ray
import ray._private.state
import ray._private.worker
import ray._raylet


def unreferenced_store_bytes(node: str) -> int:
    """A node's store less the objects made there that still have a ref, as of 0.1 s ago.

    Private: the public `ray.available_resources` adds all the nodes together.
    """
    resources = ray._private.state.available_resources_per_node().get(node, {})
    return int(resources.get("object_store_memory", 0))


class _UsageReader(logging.LoggerAdapter[logging.Logger]):
    """Stands in for a logger of Ray's: keeps the store's report and passes on all else."""

    turn = threading.Lock()
    report = ""

    def warning(self, msg: object, *args: Any, **kwargs: Any) -> None:
        if str(msg).startswith("Plasma Store Usage"):
            self.report = str(msg)
        else:
            super().warning(msg, *args, **kwargs)


def store_counters() -> dict[str, int]:
    """This node's store in its own words, such as "bytes in use"; empty if Ray will not say.

    Private, and only ever logged. But nothing else counts the objects that views pin, without
    grpcio. A filter on the logger would not do: it sees nothing once warnings are turned off.
    """
    log_usage = getattr(ray._private.worker.global_worker.core_worker, "log_plasma_usage", None)
    if log_usage is None or not hasattr(ray._raylet, "logger"):
        return {}
    with _UsageReader.turn:
        reader = ray._raylet.logger = _UsageReader(ray._raylet.logger)
        try:
            log_usage()
        finally:
            ray._raylet.logger = reader.logger
    return {key: int(n) for key, n in re.findall(r"(\w[\w ]*): (\d+)$", reader.report, re.M)}
