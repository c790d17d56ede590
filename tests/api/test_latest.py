"""Weights going back to actors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from arenas import keeper_of
from support import MiB, eventually

import obswire as ow


@pytest.fixture
def latest(cluster):
    with ow.Latest(12 * MiB) as opened:
        yield opened


def test_versions_and_ends(latest):
    assert latest.version == 0
    with pytest.raises(ow.Empty, match="above 0"):
        latest.get(timeout=0)
    assert [latest.publish({"w": np.full(3, n)}) for n in range(3)] == [1, 2, 3]
    version, value = latest.get()
    assert (version, latest.version, value["w"].tolist()) == (3, 3, [2, 2, 2])
    value["w"][:] = 9
    assert latest.get(newer_than=2)[1]["w"].tolist() == [2, 2, 2]
    with pytest.raises(ow.TooLarge):
        latest.publish(np.zeros(MiB))

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(latest.get, newer_than=3)
        latest.publish([ray.put("by reference")])
        assert ray.get(waiting.result(10)[1]) == ["by reference"]

    latest.close()
    assert latest.get()[0] == 4
    for use in (lambda: latest.get(newer_than=4), lambda: latest.publish(1)):
        with pytest.raises(ow.Closed):
            use()
    latest.destroy()
    with pytest.raises(ow.Broken):
        latest.get()


def test_memory_is_reused_only_once_its_value_is_gone(latest):
    def next_value(number):
        latest.publish(np.full(MiB, number, "u1"))
        return latest.get()[1]

    kept = next_value(0)[:10]
    addresses = {next_value(number).ctypes.data for number in range(1, 10)}
    assert len(addresses) == 1 and not kept.any()


def test_layers_are_copied_once_and_a_kept_statistic_keeps_none_of_them(latest):
    def next_value():
        latest.publish({"mean": np.ones(4), "layers": [np.ones(MiB // 128) for _ in range(20)]})
        return latest.get()[1]

    value = next_value()
    mean, address = value["mean"], value["layers"][0].ctypes.data
    assert len({id(layer.base) for layer in value["layers"]}) == 1
    del value
    assert next_value()["layers"][0].ctypes.data == address and mean.sum() == 4


def test_asking_for_news_makes_no_ray_call(latest):
    latest.publish("weights")
    keeper = keeper_of(latest)
    keeper.suspend()
    try:
        with pytest.raises(ow.Empty):
            latest.get(newer_than=1, timeout=0)
        assert (latest.publish("newer"), latest.version, latest.get()) == (2, 2, (2, "newer"))
    finally:
        keeper.resume()


def test_readers_never_see_a_mix_and_never_hold_up_the_publisher(latest, channel):
    @ray.remote
    def read(latest, channel):
        version = 0
        try:
            while True:
                version, weights = latest.get(newer_than=version)
                assert all((layer == version).all() for layer in weights)
                channel.send(version)
        except ow.Closed:
            return version

    readers = [read.remote(latest, channel) for _ in range(2)]
    version, seen = 0, set()

    def publish_then_look():
        nonlocal version
        for _ in range(20):
            version = latest.publish([np.full(size, version + 1) for size in (10, 400_000, 10)])
        seen.update(row.pid for row in channel.stats().processes if row.sent > 20)
        return len(seen) == 2

    eventually(publish_then_look, within=120)
    latest.close()
    assert ray.get(readers) == [version] * 2


def test_a_torch_state_dict(latest):
    torch = pytest.importorskip("torch")
    source, target = (
        torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)) for _ in range(2)
    )
    latest.publish(source.state_dict())
    _, weights = latest.get()
    assert weights._metadata == source.state_dict()._metadata
    target.load_state_dict(weights)
    assert all(map(torch.equal, target.state_dict().values(), source.state_dict().values()))
