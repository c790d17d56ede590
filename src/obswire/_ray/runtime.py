"""What Ray knows of this process, its cluster and its actors."""

import atexit
import functools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
import ray._private.ray_constants
import ray._private.services
import ray._private.state
import ray._private.worker
import ray.util.client
from ray._private.node import Node

_TERMINATE = getattr(signal, "SIGBREAK", signal.SIGTERM)  # Ray uses SIGBREAK on Windows
_PRESTART = "RAY_enable_worker_prestart"


def ensure_started(*, lean: bool = False) -> None:
    """Start or join Ray if this process has not, as `ray.put` would.

    Ray takes over the signal that asks a program to end. A program's own handler is put back.
    A `lean` Ray has no dashboard, and starts no worker before one is needed.
    """
    # Private, but it is what `ray.put` goes through, so this honours the same settings.
    from ray._private import auto_init_hook

    if ray.is_initialized():
        return
    handler = signal.getsignal(_TERMINATE)
    try:
        if lean and auto_init_hook.enable_auto_connect and "RAY_ADDRESS" not in os.environ:
            with auto_init_hook.auto_init_lock:
                _start_lean()
        auto_init_hook.auto_init_ray()
    finally:
        # Ray's handler is only there if this is the main thread, the one that may set handlers.
        if handler not in (signal.SIG_DFL, None, signal.getsignal(_TERMINATE)):
            signal.signal(_TERMINATE, handler)


def _start_lean() -> None:
    """Private: even with no dashboard, Ray starts a server that reports usage, and waits for it."""
    if ray.is_initialized():
        return
    # A variable, unlike `_system_config`, does no harm if Ray finds a cluster to join.
    is_ours = _PRESTART not in os.environ
    os.environ.setdefault(_PRESTART, "0")
    start_api_server, Node.start_api_server = Node.start_api_server, lambda *_, **__: None
    try:
        ray.init(include_dashboard=False)
    finally:
        Node.start_api_server = start_api_server
        if is_ours:
            del os.environ[_PRESTART]
    # Ray's own exit handler, which runs after this one, would wait a second for its autoscaler.
    atexit.register(ray._private.worker._global_node.kill_monitor, check_alive=False)


def is_client() -> bool:
    """Whether this process drives Ray through Ray Client, and so is on no node."""
    client = sys.modules.get("ray.util.client")
    return client is not None and bool(client.ray.is_connected())


def node_id() -> str | None:
    """The node that this process is on; None on Ray Client."""
    return None if is_client() else str(ray.get_runtime_context().get_node_id())


def holds_task_cpu() -> bool:
    """Whether this thread would give up a CPU by blocking in `ray.get`.

    Ray does that only for the main thread of a plain task: actors keep their resources.
    """
    return threading.current_thread() is threading.main_thread() and is_task_worker()


def offer_task_cpu() -> None:
    """If this thread holds a task's CPU, give that up for a moment, so that another task starts."""
    if holds_task_cpu():
        ray.wait([_nothing().remote()], timeout=5)  # Only the first waits, for a worker to start.


@functools.cache
def _nothing() -> Any:
    return ray.remote(num_cpus=0)(lambda: None)


def is_worker() -> bool:
    """Whether this process runs tasks or an actor, rather than being a driver."""
    # Private: the public `get_task_id` logs a warning when a driver calls it.
    return not is_client() and bool(ray._private.worker.global_worker.mode == ray.WORKER_MODE)


def is_task_worker() -> bool:
    """Whether this process runs plain tasks, rather than being a driver or an actor."""
    return is_worker() and bool(ray._private.worker.global_worker.actor_id.is_nil())


def actor_node(actor_id: str) -> tuple[str, str]:
    """An actor's state, such as "ALIVE" or "DEAD", and the node it is on.

    Private: asking the actor would wait behind its running calls, and the public state API
    needs the dashboard.
    """
    info = ray._private.state.actors(actor_id)
    return (info["State"], info["Address"]["NodeID"]) if info else ("PENDING_CREATION", "")


def is_actor(value: object) -> bool:
    """Whether `value` is an actor handle, of a cluster or of Ray Client."""
    client = sys.modules.get("ray.util.client.common")
    on_client = () if client is None else (client.ClientActorHandle,)
    return isinstance(value, (ray.actor.ActorHandle, *on_client))


def actor_id(actor: Any) -> str:
    """The id behind an actor handle. Private: handles do not show it otherwise."""
    return str(actor._actor_id.hex())


def session_dir() -> Path:
    """The folder that all jobs on this node share. Private: no public call names it."""
    return Path(ray._private.worker._global_node.get_session_dir_path())


def running_clusters() -> list[str]:
    """The addresses of the clusters that have a node on this machine.

    Private: `ray.init("auto")` also believes the file that a cluster long dead left behind.
    """
    return sorted(ray._private.services.find_gcs_addresses())


def before_disconnect(callback: Callable[[], None]) -> None:
    """Run `callback` whenever this process is about to leave its cluster.

    Private: Ray has no shutdown hook, and afterwards the store may reuse memory that this
    process still maps. `ray.shutdown`, and Ray's own exit handler, look this name up each time.
    Ray Client has a `disconnect` of its own.
    """

    def notifying(disconnect: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(disconnect)
        def notify_then_disconnect(*args: Any, **kwargs: Any) -> Any:
            callback()
            return disconnect(*args, **kwargs)

        return notify_then_disconnect

    for holder in (ray._private.worker, ray.util.client._ClientContext):
        holder.disconnect = notifying(holder.disconnect)


def allow_remote_nodes(allow: bool) -> bool:
    """Choose whether a node started here binds an outward address; return the old choice.

    Private: the public switch is an environment variable that Ray reads once, on import.
    """
    before = bool(ray._private.ray_constants.ENABLE_RAY_CLUSTER)
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = allow
    return before


def shut_down_without_console() -> None:
    """Have `ray.shutdown` end Ray's processes outright. This changes nothing but on Windows.

    Private: there Ray sends them Ctrl+Break, and raises where that cannot be done, as under Wine.
    """
    ray._private.services.ConsolePopen.terminate = subprocess.Popen.terminate


def error_of(ref: ray.ObjectRef) -> BaseException | None:
    """The error of a task that has ended, or None. A result is fetched, but never unpickled.

    Private: `ray.get` would unpickle the result, and so import whatever that needs.
    """
    ((_, metadata, *_),) = ray._private.worker.global_worker.core_worker.get_objects([ref])
    # The metadata of an error is the number of its kind, and that of a value is a word.
    error: BaseException | None = ref.future().exception() if (metadata or b"").isdigit() else None
    return error
