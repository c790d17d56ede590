"""The registry of the names that users give to channels."""

import json
import time
from typing import NamedTuple

import ray

from obswire._keepers import pool
from obswire._ray import kv

# Seconds in which a keeper notices that a channel's last handle has gone, and ends the channel.
_ENDING = 1.5


class Holder(NamedTuple):
    """The channel that has a name. Its entry stays behind if its keeper is killed."""

    keeper: str
    channel: str


def key(namespace: str, name: str) -> bytes:
    return json.dumps([namespace, name]).encode()


def holder_of(key: bytes) -> Holder | None:
    entry = kv.get(key)
    return None if entry is None else Holder(*json.loads(entry))


def claim_soon(key: bytes, claimant: Holder) -> bool:
    """`claim`, allowing for a holder that has just lost its last handle."""
    deadline = time.monotonic() + _ENDING
    while not (is_claimed := claim(key, claimant)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_claimed


def claim(key: bytes, claimant: Holder) -> bool:
    """Take a name, unless a living channel has it. Of several that try at once, one succeeds."""
    while not kv.add(key, json.dumps(claimant).encode()):
        if (holder := holder_of(key)) is None:
            continue
        # Only one claimant may remove a dead holder's entry, or a slower one could remove the
        # winner's instead. That right is itself a name, which is claimed in the same way.
        right = key + holder.channel.encode()
        if _lives(holder) or not claim(right, claimant):
            return False
        if holder_of(key) == holder:
            release(key)
        release(right)
    return True


def release(key: bytes) -> None:
    kv.delete(key)


def _lives(holder: Holder) -> bool:
    if (keeper := pool.find(holder.keeper)) is None:
        return False
    try:
        return bool(keeper.serves.remote(holder.channel).future().result())
    except ray.exceptions.RayActorError:
        return False
