"""Tensors on another device: in messages, stacks and replays."""

import itertools

import numpy as np
import pytest
import ray

import obswire as ow

torch = pytest.importorskip("torch")


class Tagged(torch.Tensor):
    pass


def samples(device):
    large = torch.arange(100_000.0).to(device).view(1000, 100)
    tagged = large[4].as_subclass(Tagged)
    tagged.tag = "kept"
    return {
        "row": large[3],
        "column": large[:, 7],
        "scalar": large[1, 1],
        "empty": large[:0],
        "narrow": large[2].bfloat16(),
        "mask": large[0] > 5,
        "learnt": torch.nn.Parameter(large[5]),
        "tagged": tagged,
    }


def check(value, device):
    for key, expected in samples("cpu").items():
        found = value[key]
        assert (type(found), found.device.type) == (type(expected), device), key
        assert (found.dtype, found.requires_grad) == (expected.dtype, expected.requires_grad), key
        assert found.cpu().equal(expected), key
    assert value["tagged"].tag == "kept"


def tied_network(device="cpu"):
    network = torch.nn.Sequential(torch.nn.Embedding(500, 64), torch.nn.Linear(64, 500)).to(device)
    network[1].weight = network[0].weight
    return network


def test_only_its_own_elements_travel_and_arrive_where_they_can(on_device, host, channel):
    def send_and_receive(device, channel):
        for _ in range(2):
            channel.send(samples(device))
        batch = channel.receive()
        check(batch.value, device)
        check(batch.copy(), device)
        return batch.nbytes

    assert on_device(send_and_receive, channel) < 12_000
    check(channel.receive().value, "cuda" if host[0] == "cuda" else "cpu")


def test_a_receiver_without_a_gpu_gets_tensors_on_the_cpu(on_device, channel):
    @ray.remote(num_cpus=0, runtime_env={"env_vars": {"CUDA_VISIBLE_DEVICES": ""}})
    def receive(channel):
        check(channel.receive().value, "cpu")
        return torch.cuda.is_initialized()

    if not torch.cuda.is_available():
        pytest.skip("without a GPU, the test above shows this")
    on_device(lambda device, channel: channel.send(samples(device)), channel)
    assert not ray.get(receive.remote(channel))


def test_tensors_of_the_cpu_never_ask_for_a_device(channel, monkeypatch):
    for name in ("is_available", "_lazy_init", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: pytest.fail("CUDA was asked"))
    network = tied_network().bfloat16()
    channel.send([network.state_dict(), np.ones(3)])
    assert next(ow.prefetch(channel))[1].is_cpu
    with ow.Latest() as latest:
        latest.publish(network.state_dict())
        latest.load_into(network)


def test_weights_go_from_any_device_to_any_other(on_device):
    def publish_and_load(device, latest, theirs):
        network, other = tied_network(device), tied_network(device)
        latest.load_into(network)
        assert network[0].weight.cpu().equal(theirs)
        latest.publish(network.bfloat16().state_dict())
        assert latest.load_into(other, newer_than=1) == 2 and latest.stats().held == 0
        assert other[1].weight.cpu().equal(theirs.bfloat16().float())
        for state in (latest.get()[1], latest.receive().value):
            assert state["0.weight"].device.type == device
            assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()

    first, second = tied_network(), tied_network()
    with ow.Latest() as latest:
        latest.publish(first.state_dict())
        on_device(publish_and_load, latest, first[0].weight.detach())
        latest.load_into(second)
        assert second[1].weight.equal(first[1].weight.bfloat16().float())
        assert latest.receive().nbytes < 1.2 * 500 * 64 * 2


@pytest.mark.exhaustive
def test_a_tensordict_says_where_it_has_arrived(on_device, host, channel):
    tensordict = pytest.importorskip("tensordict")

    def send(device, channel):
        steps = {"obs": torch.ones(2, 3), "next": {"reward": torch.zeros(2)}}
        channel.send(tensordict.TensorDict(steps, [2]).to(device))

    on_device(send, channel)
    steps = channel.receive().value
    assert steps.device.type == steps["next"].device.type == steps["obs"].device.type
    assert steps.device.type == ("cuda" if host[0] == "cuda" else "cpu") and steps["obs"].sum() == 6


def test_each_caller_gets_only_its_row(on_device):
    def serve(device, service):
        own = [service.submit(torch.full([4], number).to(device)) for number in (1.0, 2.0)]
        for group in itertools.islice(service.requests(8), 2):  # Each device has its own group.
            group.reply({"logits": (group.value.to(device) * 2).repeat(1, 250)})
        assert len(group) == 2 and group.value.device.type == device
        logits = own[1].result()["logits"]
        assert logits.device.type == device and logits.cpu().tolist() == [4] * 1000

    with ow.Service() as service:
        call = service.submit(torch.full([4], 3.0))
        on_device(serve, service)
        logits = call.result(timeout=20)["logits"]
    assert logits.tolist() == [6] * 1000 and logits.untyped_storage().nbytes() == 4000


def test_stacks_stay_on_the_device(on_device, channel):
    def stack(device, channel):
        rows = torch.arange(12.0).view(4, 3)
        steps = [{"obs": row, "narrow": row.bfloat16()} for row in rows.to(device)]
        for step in steps:
            channel.send(step)
        out = {"obs": torch.empty(4, 3).to(device), "narrow": np.empty((4, 3), np.float32)}
        joined = ow.concat(steps)
        assert ow.stack(steps, out=out)["narrow"].tolist() == rows.tolist()
        for stacked in (ow.stack(steps), channel.receive_stacked(4), joined, out):
            assert stacked["obs"].device.type == device
            assert stacked["obs"].cpu().view(4, 3).equal(rows)
        assert joined["narrow"].dtype == torch.bfloat16

    on_device(stack, channel)


def fill_and_draw(device, replay):
    rows = torch.arange(12.0).view(4, 3).to(device)
    replay.append({"obs": rows[0], "narrow": rows[0].bfloat16()}, priority=rows[0, 1])
    replay.extend({"obs": rows[1:], "narrow": rows[1:].bfloat16()}, priorities=rows[1:, 0])
    drawn = replay.draw(64).to_torch(device)
    assert drawn.value["narrow"].dtype == torch.bfloat16 and drawn.weights.device.type == device
    assert drawn.value["obs"].cpu().equal(rows.cpu()[drawn.ids])
    replay.update_priorities(drawn.ids, (drawn.value["obs"][:, 0] == 9).float().requires_grad_())
    return set(replay.draw(16).ids)


def test_a_replay_takes_them(on_device):
    assert on_device(fill_and_draw, ow.ReplayBuffer(steps=8, alpha=1, seed=0)) == {3}


def test_a_shared_replay_takes_them(on_device):
    with ow.SharedReplay(steps=8, alpha=1, seed=0) as replay:
        assert on_device(fill_and_draw, replay) == {3}
