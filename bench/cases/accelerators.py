"""Feeding a learner by `prefetch`, and loading its weights into modules.

Torch and `ow.prefetch` are looked up only when a case runs, so that this loads in any checkout.
"""

import contextlib
import hashlib
import importlib.util
import itertools
import shutil
import time
from collections import deque
from functools import partial

import numpy as np
import ray
from clusters import hire
from harness import Case, Entry, ours, repeat

import obswire as ow
from cases.replay import ALPHA, STORES, recorded_atari

READERS, LAYERS, WEIGHT_BYTES = 2, 20, 100 * 10**6
BATCH_BYTES = 30 * 10**6


# ---- A learner that draws compressed frames ----


def work_like(draws):
    """A learner's step: hashing, outside the GIL, for as long as a draw takes in a plain loop."""
    data, size = memoryview(np.ones(2**27, np.uint8)), 2**20
    next(draws).to_torch()  # This imports torch.
    for _ in range(4):
        drawing, working, start = [], [], time.process_time()
        for drawn in itertools.islice(draws, 30):
            drawn.to_torch()
            drawing.append((middle := time.process_time()) - start)
            hashlib.sha256(data[:size]).digest()
            working.append((start := time.process_time()) - middle)
        size = int(size * sum(drawing) / sum(working))
    return lambda: hashlib.sha256(data[:size]).digest()


@contextlib.contextmanager
def learning(size, is_prefetched):
    # Once glibc has freed so large a block, it keeps freed memory. Until then the plain loop alone
    # pays for new pages at each draw, which would flatter `prefetch`.
    np.empty(30 * 2**20, np.uint8)
    atari = recorded_atari()
    options = {"alpha": ALPHA, "order": ("episode", "t"), **STORES["`compress`"]}
    replay = ow.ReplayBuffer(steps=16 * len(atari), **options)
    repeat(replay.extend, atari)(len(atari))
    draws = replay.draws(size, n_step=ow.NStep(3, 0.99))
    learn = work_like(draws)

    def run(count):
        some = itertools.islice(draws, count)
        for drawn in ow.prefetch(some) if is_prefetched else (each.to_torch() for each in some):
            learn()
            assert drawn.value["obs"].shape == (size, 4, 84, 84)

    yield run


# ---- Weights ----


def network(seed):
    import torch

    torch.manual_seed(seed)
    shape = WEIGHT_BYTES // LAYERS // 2 // 1000, 1000
    return torch.nn.ParameterList(torch.rand(shape, dtype=torch.bfloat16) for _ in range(LAYERS))


def checksums(module):
    return [layer.detach()[::100].double().sum().item() for layer in module]


class Reader:
    def reset(self):
        self._module, self._version = network(seed=2), 0

    def checksums(self):
        return checksums(self._module)

    def follow(self, latest, receipts, count):
        for _ in range(count):
            self._version = latest.load_into(self._module, newer_than=self._version)
            receipts.send(self._version)

    def load_state_dict(self, bits):
        import torch

        state = {key: torch.from_dlpack(each).view(torch.bfloat16) for key, each in bits.items()}
        self._module.load_state_dict(state)

    def copy_in_place(self, bits):
        for key, own in as_int16(self._module).items():
            np.copyto(own, bits[key])


def as_int16(module):
    import torch

    return {key: each.view(torch.int16).numpy() for key, each in module.state_dict().items()}


@contextlib.contextmanager
def through_latest(readers, modules):
    # `publish` does not wait, so the readers say through a channel when they have the weights.
    with ow.Latest() as latest, ow.Channel("1MiB") as receipts:
        modules = itertools.cycle(modules)

        def run(count):
            calls = [reader.follow.remote(latest, receipts, count) for reader in readers]
            for module in itertools.islice(modules, count):
                version = latest.publish(module.state_dict())
                assert [receipts.receive().value for _ in readers] == [version] * len(readers)
            ray.get(calls)

        yield run


def through_put(method, readers, modules):
    def update(module):
        ref = ray.put(as_int16(module))
        ray.get([getattr(reader, method).remote(ref) for reader in readers])

    return contextlib.nullcontext(repeat(update, modules))


@contextlib.contextmanager
def loading(way):
    readers, modules = hire(Reader, READERS), [network(seed) for seed in range(2)]
    ray.get([reader.reset.remote() for reader in readers])
    with way(readers, modules) as run:
        run(2)
        found = ray.get([reader.checksums.remote() for reader in readers])
        assert found == [checksums(modules[1])] * READERS
        yield run


# ---- Batches to a GPU ----


class Sender:
    def __init__(self):
        self._batch = {"obs": np.ones(BATCH_BYTES, np.uint8)}

    def batch(self):
        return self._batch

    def send(self, channel, count):
        for _ in range(count):
            channel.send(self._batch)


@contextlib.contextmanager
def prefetching(senders):
    def batches(count):
        shares = [len(range(index, count, len(senders))) for index in range(len(senders))]
        calls = [each.send.remote(channel, n) for each, n in zip(senders, shares, strict=True)]
        yield from itertools.islice(ahead, count)
        ray.get(calls)

    with ow.Channel(10 * BATCH_BYTES) as channel, ow.prefetch(channel, "cuda") as ahead:
        yield batches


def getting(senders):
    import torch

    def batches(count):
        calls = (each.batch.remote() for each in itertools.islice(itertools.cycle(senders), count))
        ahead = deque(itertools.islice(calls, 2 * len(senders)))
        while ahead:
            ahead.extend(itertools.islice(calls, 1))
            yield {"obs": torch.from_dlpack(ray.get(ahead.popleft())["obs"]).to("cuda")}

    return contextlib.nullcontext(batches)


@contextlib.contextmanager
def uploading(way):
    def run(count):
        total = sum(batch["obs"][-1].long() for batch in batches(count))
        assert total.item() == count  # This waits for the GPU.

    with way(hire(Sender, 4)) as batches:
        yield run


def has_gpu():
    """Torch is slow to import, so it is asked only where a driver is installed."""
    if not (shutil.which("nvidia-smi") and importlib.util.find_spec("torch")):
        return False
    import torch

    return torch.cuda.is_available()


def cases():
    needs = {"needs": "torch ale_py", "ray": None}
    for size in (32, 256):
        entries = [
            ours(partial(learning, size, True), "`prefetch`", **needs),
            ours(partial(learning, size, False), "a plain loop", **needs),
        ]
        yield Case("prefetch", f"draws of {size}", entries, seconds=0.3, fewest=32)

    entries = [ours(partial(loading, through_latest), "`load_into`", needs="torch")]
    for setting, method in {"torch": "load_state_dict", "numpy": "copy_in_place"}.items():
        open = partial(loading, partial(through_put, method))
        entries.append(Entry("`ray.put` of int16 views", open, setting, needs="torch"))
    yield Case("modules", "100 MB of `bfloat16`, two readers", entries, seconds=0.3, fewest=4)

    if has_gpu():
        entries = [ours(partial(uploading, prefetching), "`prefetch`")]
        entries.append(Entry('`ray.get` and `.to("cuda")`', partial(uploading, getting)))
        yield Case("gpu", "batches of 30 MB", entries, seconds=0.5, fewest=32)
