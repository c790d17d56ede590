"""What obswire asks of Ray. Every use of Ray's private API is here, with its reason.

This package imports no other package of obswire.
"""

from obswire._ray.placement import node_near
from obswire._ray.runtime import (
    before_disconnect,
    ensure_started,
    error_of,
    holds_task_cpu,
    is_actor,
    is_client,
    is_task_worker,
    is_worker,
    node_id,
    offer_task_cpu,
    running_clusters,
    session_dir,
)
from obswire._ray.store import store_counters, unreferenced_store_bytes

__all__ = [
    "before_disconnect",
    "ensure_started",
    "error_of",
    "holds_task_cpu",
    "is_actor",
    "is_client",
    "is_task_worker",
    "is_worker",
    "node_id",
    "node_near",
    "offer_task_cpu",
    "running_clusters",
    "session_dir",
    "store_counters",
    "unreferenced_store_bytes",
]
