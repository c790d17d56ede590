"""`Latest.load_into` and `publish(version=)`."""

import copy
import gc
import sys
from functools import partial

import numpy as np
import pytest
from support import MiB

import obswire as ow


@pytest.fixture
def latest(cluster):
    with ow.Latest(3 * MiB) as opened:
        yield opened


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def network(torch):
    layers = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers)


def same_state(first, second):
    return list(first) == list(second) and all(first[k].equal(second[k]) for k in first)


class Loader:
    def __init__(self, load):
        self.load_state_dict = load


def test_versions_of_ones_own_must_rise(latest):
    assert latest.publish("a", version=1000) == latest.version == 1000
    assert latest.get() == (1000, "a")
    for stale in (1000, 7):
        with pytest.raises(ValueError, match=f"version={stale} is not above the newest, 1000"):
            latest.publish("stale", version=stale)
    for bad, error in [(0, ValueError), (-1, ValueError), (2**63, ValueError), (2e3, TypeError)]:
        with pytest.raises(error):
            latest.publish("bad", version=bad)
    assert latest.publish("b") == 1001 and latest.publish("c", version=np.int64(1010)) == 1010
    stats = latest.stats()
    assert (stats.sent, stats.busy_bytes, stats.processes[0].lag) == (3, 0, 10)
    assert latest.get(newer_than=1001) == (1010, "c")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_module_loads_from_shared_memory(latest, torch, dtype):
    source, target = network(torch).to(getattr(torch, dtype)), network(torch).double()
    expected, seen = copy.deepcopy(target), []
    expected.load_state_dict(source.state_dict())
    target.register_load_state_dict_pre_hook(
        lambda _, state, *rest: seen.append((state._metadata, state["0.weight"].data_ptr()))
    )
    with pytest.raises(ow.Empty):
        latest.load_into(target, timeout=0)
    latest.publish(source.state_dict(), version=5)
    assert latest.load_into(target) == 5
    assert same_state(target.state_dict(), expected.state_dict())
    assert target[0].weight is target[2].weight and latest.stats().held == 0
    ((metadata, address),) = seen
    assert metadata == source.state_dict()._metadata
    memory = np.frombuffer(latest.receive().buffer, np.uint8)
    assert 0 < address - memory.ctypes.data < memory.size


def test_large_weights_are_loaded_as_torch_would(cluster, torch, request):
    def layers():
        return torch.nn.ParameterList(torch.rand(512, 512) for _ in range(3))

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as in a Ray worker
    source, target = layers(), layers()
    target[1], target[2] = target[1].detach().t(), target[2].detach().double()
    loss = target[0].square().sum()
    with ow.Latest() as latest:
        latest.publish(source.state_dict())
        latest.load_into(target)
    assert all(new.float().equal(old) for new, old in zip(target, source, strict=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_errors_are_those_of_load_state_dict(latest, torch):
    state = network(torch).state_dict()
    state["extra"], state["0.bias"] = state.pop("2.bias"), torch.zeros(3)
    with pytest.raises(RuntimeError) as expected:
        network(torch).load_state_dict(state)
    latest.publish(state)
    with pytest.raises(RuntimeError) as raised:
        latest.load_into(network(torch))
    assert str(raised.value) == str(expected.value) and latest.stats().held <= 1
    with pytest.raises(AttributeError, match="load_state_dict"):
        latest.load_into(state, newer_than=1)


@pytest.mark.parametrize("plain", [False, True])
def test_a_hook_that_writes_changes_nothing_for_other_readers(latest, torch, plain):
    state, target = network(torch).state_dict(), network(torch)

    def hook(module, given, *rest):
        given["0.bias"].mul_(2)
        given["1.bias"].numpy()[:] = 3
        given["1.weight"].copy_(given["0.bias"])
        torch.add(given["0.bias"], 1, out=given["2.bias"])

    target.register_load_state_dict_pre_hook(hook)
    latest.publish(dict(state) if plain else state)
    latest.load_into(target)
    assert target[1].weight.equal(2 * state["0.bias"]) and (target[1].bias == 3).all()
    assert same_state(latest.get()[1], state)


def test_an_optimizer_gets_a_state_of_its_own(latest, torch):
    def step(optimizer):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()

    source, target = (torch.optim.Adam(network(torch).parameters()) for _ in range(2))
    step(source)
    latest.publish(source.state_dict())
    latest.load_into(target)
    assert latest.stats().held == 0
    step(target)
    assert same_state(latest.get()[1]["state"][0], source.state_dict()["state"][0])
    step(source)
    state = target.state_dict()["state"][0]
    assert same_state(state, source.state_dict()["state"][0])
    assert {type(part) for part in state.values()} == {torch.Tensor}


def test_a_parameter_that_adopts_the_memory_gets_its_own(latest, torch):
    parameter = torch.nn.Parameter(torch.zeros(4))
    latest.publish(torch.ones(4))
    latest.load_into(Loader(lambda state: setattr(parameter, "data", state)))
    parameter.data.add_(1)
    assert parameter.tolist() == [2] * 4 and latest.get()[1].tolist() == [1] * 4


def test_any_object_loads_without_torch_and_may_keep_its_state(latest, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    latest.publish({"code": b"abc", "w": np.arange(5000.0)})
    calls, kept = [], {}
    latest.load_into(Loader(lambda state: calls.append(state["w"].flags.writeable)))
    assert calls == [False]
    assert latest.load_into(Loader(kept.update)) == 1 and latest.stats().held == 0
    kept["w"] += 1
    assert kept["code"] == b"abc" and latest.get()[1]["w"][0] == 0


def test_many_versions_leave_nothing_behind(latest, torch):
    source, target = network(torch), network(torch)

    def objects_after(count):
        for _ in range(count):
            latest.publish(source.state_dict())
            latest.load_into(target)
        return sys.getallocatedblocks()

    gc.disable()  # A cycle would keep each version's memory until the next collection.
    try:
        before = objects_after(100)
        assert objects_after(300) - before < 150
    finally:
        gc.enable()
    assert latest.stats().held == 0
