"""Requests that carry a tag, and replies from which the tag can be checked."""

import collections

import numpy as np
from arenas import assert_adds_up
from support import eventually

import obswire as ow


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


def call_with_prompts(service, count=320):
    """Keep 32 calls under way, with prompts of 10 to 200 tokens."""
    lengths, pending = np.random.default_rng(0).integers(10, 201, count), collections.deque()
    for tag, length in enumerate(lengths):
        prompt = np.arange(tag, tag + length)
        pending.append((prompt, service.submit({"tokens": prompt, "temperature": 1.0})))
        while len(pending) == 32 or (pending and tag == count - 1):
            prompt, call = pending.popleft()
            assert np.array_equal(call.result(timeout=120)["tokens"], -prompt)


def continue_prompts(service):
    """Answer those calls until the service is closed, and return the size of each group."""
    sizes = []
    for group in service.requests(32, wait=0.2, ragged="tokens"):
        prompts = group.value["tokens"]
        group.reply({"tokens": ow.Sequences(-prompts.steps, None, prompts.seq_lens)})
        sizes.append(len(group))
    return sizes


def next_group(service, n=64, wait=0.0):
    return next(service.requests(n, wait=wait))


def assert_nothing_is_left(service):
    def is_empty():
        stats = service.stats()
        return stats.queued == stats.busy_bytes == 0

    eventually(is_empty, within=30)
    assert_adds_up(service.stats())
