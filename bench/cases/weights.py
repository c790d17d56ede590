"""The time from having new weights until eight actors all have them."""

import contextlib
import itertools
from functools import partial

import numpy as np
import ray
from clusters import hire
from harness import Case, Entry, on_one_cpu, ours, repeat

import obswire as ow

READERS = 8
LAYERS = 20


def weights(nbytes, seed):
    rng = np.random.default_rng(seed)
    return {f"layer{i}": rng.random(nbytes // LAYERS // 4, np.float32) for i in range(LAYERS)}


class Reader:
    def reset(self, nbytes):
        self._weights = {f"layer{i}": np.empty(nbytes // LAYERS // 4, "f4") for i in range(LAYERS)}
        self._version = 0

    def sums(self):
        return _sums(self._weights)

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

    def copy_in_place(self, new):
        for key, layer in self._weights.items():
            np.copyto(layer, new[key])


def _sums(layers):
    return {key: layer.sum() for key, layer in layers.items()}


@contextlib.contextmanager
def through_latest(method, readers, versions):
    # `publish` does not wait, so the readers say through a channel when they have the weights.
    with ow.Latest() as latest, ow.Channel("1MiB") as receipts:
        versions = itertools.cycle(versions)

        def run(count):
            calls = [getattr(each, method).remote(latest, receipts, count) for each in readers]
            for value in itertools.islice(versions, count):
                version = latest.publish(value)
                for receipt in itertools.islice(receipts, len(readers)):
                    assert receipt.value == version
            ray.get(calls)

        yield run


def through_calls(method, readers, versions):
    def update(value):
        ref = ray.put(value)
        ray.get([getattr(reader, method).remote(ref) for reader in readers])

    return contextlib.nullcontext(repeat(update, versions))


@contextlib.contextmanager
def updating(way, method, nbytes):
    readers, versions = hire(Reader, READERS), [weights(nbytes, seed) for seed in range(2)]
    ray.get([reader.reset.remote(nbytes) for reader in readers])
    with way(method, readers, versions) as run:
        run(2)
        assert ray.get([each.sums.remote() for each in readers]) == [_sums(versions[1])] * READERS
        yield run
    ray.get([reader.keep_views.remote(None) for reader in readers])  # they would pin the store


def cases():
    methods = {"as views": ("share", "keep_views"), "as copies": ("follow", "copy_in_place")}
    for megabytes, (how, (mine, theirs)) in itertools.product((1, 50), methods.items()):
        nbytes = megabytes * 10**6
        latest = ours(partial(updating, through_latest, mine, nbytes), "`Latest`")
        put = Entry("`ray.put` and a call each", partial(updating, through_calls, theirs, nbytes))
        entries = [latest, put, *on_one_cpu(latest) * (megabytes > 1)]
        yield Case("weights", f"{megabytes} MB, {how}", entries, seconds=0.2, fewest=4)
