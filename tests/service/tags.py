"""Requests that carry a tag, and replies from which the tag can be checked."""

import numpy as np
from arenas import assert_adds_up
from support import eventually


def request(tag, words=4):
    return {"tag": tag, "obs": np.arange(tag, tag + words, dtype=np.int64)}


def replies_to(value):
    return {"tag": value["tag"], "echo": -value["obs"]}


def check(reply, tag, words=4):
    assert reply["tag"] == tag, "this is another call's reply"
    assert np.array_equal(reply["echo"], -request(tag, words)["obs"]), "a reply is torn"


def serve(service, n=8, wait=0.0):
    """Answer calls until the service is closed, and return the size of each group."""
    sizes = []
    for group in service.requests(n, wait=wait):
        sizes.append(len(group))
        group.reply(replies_to(group.value))
    return sizes


def make_calls(service, first, count, words=4):
    for tag in range(first, first + count):
        check(service.call(request(tag, words), timeout=120), tag, words)
    return count


def next_group(service, n=64, wait=0.0):
    return next(service.requests(n, wait=wait))


def assert_nothing_is_left(service):
    def is_empty():
        stats = service.stats()
        return stats.queued == stats.busy_bytes == 0

    eventually(is_empty, within=30)
    assert_adds_up(service.stats())
