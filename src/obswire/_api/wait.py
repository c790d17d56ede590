"""Waiting on several channels at once."""

from collections.abc import Iterable
from typing import TypeVar

from obswire._api.handle import Handle
from obswire._shm.sleeping import sleep_until_any
from obswire._shm.states import Pattern
from obswire._shm.waiting import Deadline, run

H = TypeVar("H", bound=Handle)


def wait(handles: Iterable[H], *, timeout: float | None = None) -> list[H]:
    """Those of the channels and services that have a message or have ended, in the order given.

    It sleeps until there is one, and returns an empty list after `timeout` seconds. Nothing is
    taken, so where there are other receivers, follow it with `receive(timeout=0)`.

    Example:
        >>> for channel in ow.wait([rollouts, evaluations]):
        ...     learn(channel.receive().value)
    """
    deadline, waited_on = Deadline(timeout), _checked(handles)
    while waited_on:
        signs = [run(handle._watch()) for handle in waited_on]
        ready = [handle for handle, sign in zip(waited_on, signs, strict=True) if sign is None]
        if ready or deadline.left() <= 0:
            return ready
        sleep_until_any([sign for sign in signs if sign is not None], deadline.left())
    return []


def _checked(handles: Iterable[H]) -> list[H]:
    if isinstance(handles, Handle):  # iterating over it would take its messages
        raise TypeError("`wait` takes a list of channels, as in `ow.wait([channel])`.")
    listed = list(handles)
    for handle in listed:
        if not isinstance(handle, Handle):
            raise TypeError(f"`wait` takes channels and services, not a {type(handle).__name__}.")
        if handle._pattern is Pattern.LATEST:
            raise TypeError(
                "`wait` cannot tell which version of a Latest is new to you. Use "
                "`latest.get(newer_than=version)`."
            )
    return listed
