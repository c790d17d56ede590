"""The time from having new weights until eight actors all have them."""

import contextlib
import copy
import functools
from itertools import islice

import numpy as np
import pytest
import ray
from messages import weights

import obswire as ow

READERS = 8
SIZES = {"1MB": 10**6, "50MB": 5 * 10**7}


@ray.remote(num_cpus=0)
class Reader:
    def reset(self, nbytes):
        self._weights = {key: np.zeros_like(layer) for key, layer in weights(nbytes).items()}
        self._version = 0

    def check(self, nbytes):
        for key, layer in weights(nbytes).items():
            assert np.array_equal(self._weights[key], layer)

    def follow(self, latest, receipts, count):
        for _ in range(count):
            self._version, self._weights = latest.get(newer_than=self._version)
            receipts.send(self._version)

    def share(self, latest, receipts, count):
        for _ in range(count):
            batch = latest.receive(newer_than=self._version)
            self._version, self._weights = batch.version, batch.value
            receipts.send(self._version)

    def keep_views(self, new):
        self._weights = new

    def deep_copy(self, new):
        self._weights = copy.deepcopy(new)

    def copy_in_place(self, new):
        for key, layer in self._weights.items():
            np.copyto(layer, new[key])


@contextlib.contextmanager
def through_latest(method, readers, value):
    # `publish` does not wait, so the readers say through a channel when they have the weights.
    with ow.Latest() as latest, ow.Channel("1MiB") as receipts:

        def run(count):
            calls = [getattr(each, method).remote(latest, receipts, count) for each in readers]
            for _ in range(count):
                version = latest.publish(value)
                for receipt in islice(receipts, len(readers)):
                    assert receipt.value == version
            ray.get(calls)

        yield run


@contextlib.contextmanager
def through_calls(method, readers, value):
    def run(count):
        for _ in range(count):
            ref = ray.put(value)
            ray.get([getattr(reader, method).remote(ref) for reader in readers])

    yield run


PEERS = {
    "obswire": functools.partial(through_latest, "follow"),
    "obswire, views": functools.partial(through_latest, "share"),
    "ray.put, deep copy": functools.partial(through_calls, "deep_copy"),
    "ray.put, copy in place": functools.partial(through_calls, "copy_in_place"),
    "ray.put, views": functools.partial(through_calls, "keep_views"),
}


@pytest.fixture(scope="module")
def readers(cluster):
    readers = [Reader.remote() for _ in range(READERS)]
    yield readers
    for reader in readers:
        ray.kill(reader)


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("size", ["1MB", pytest.param("50MB", marks=pytest.mark.thorough)])
def test_latest(harness, readers, peer, size):
    ray.get([reader.reset.remote(SIZES[size]) for reader in readers])
    with PEERS[peer](readers, weights(SIZES[size])) as run:
        run(1)
        ray.get([reader.check.remote(SIZES[size]) for reader in readers])
        harness.time(f"latest/{size}", peer, run)
    ray.get([reader.keep_views.remote(None) for reader in readers])  # they would pin the store
