"""Waiting for the tasks that were given to `close_after`."""

import ray

from obswire import _ray
from obswire._shm.background import in_thread

_SLICE = 1.0  # so that the thread soon ends when the channel does


async def wait_for_all(refs: list[ray.ObjectRef], stop_at_failure: bool) -> BaseException | None:
    """Wait until all the tasks have ended, or until one has failed, and return its error."""
    running = list(set(refs))
    while running:
        ended, running = await in_thread(_next_ended, running)
        for ref in ended if stop_at_failure else ():
            if (error := await in_thread(_ray.error_of, ref)) is not None:
                return error
    return None


def _next_ended(refs: list[ray.ObjectRef]) -> tuple[list[ray.ObjectRef], list[ray.ObjectRef]]:
    first, rest = ray.wait(refs, timeout=_SLICE, fetch_local=False)
    if not first or not rest:
        return first, rest
    more, rest = ray.wait(rest, num_returns=len(rest), timeout=0, fetch_local=False)
    return first + more, rest
