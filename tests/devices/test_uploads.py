"""`prefetch` to a device whose copies are asynchronous."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import eventually

import obswire as ow

torch = pytest.importorskip("torch")


def step(number):
    return {"obs": np.full((64, 257), number, np.float32), "flag": np.bool_(True), "n": number}


def check(value, number, device):
    assert value["obs"].device.type == value["flag"].device.type == device
    assert (value["obs"].cpu() == number).all() and value["flag"].item() is True


def test_items_are_as_from_to_torch(on_device):
    def compare(device):
        frozen = np.arange(6.0)
        frozen.flags.writeable = False
        value = {
            "strided": np.arange(48, dtype=np.uint8).reshape(2, 4, 6)[:, ::2],
            "channels_last": np.arange(48.0).reshape(2, 2, 4, 3).transpose(0, 3, 1, 2),
            "frozen": frozen,
            "empty": np.zeros((0, 3)),
            "narrow": torch.ones(3).bfloat16(),
            "learnt": torch.ones(2, requires_grad=True),
            "there": torch.ones(2).to(device),
        }
        sequences = ow.Sequences(np.arange(5.0), None, [2, 3])
        replay = ow.ReplayBuffer(steps=4)
        replay.extend(np.arange(4.0))
        found, texts, steps, drawn = ow.prefetch([value, ["a"], sequences, replay.draw(5)], device)
        for key, expected in ow.to_torch(value, device).items():
            assert found[key].cpu().equal(expected.cpu()), key
            for name in ("device", "dtype", "requires_grad"):
                assert getattr(found[key], name) == getattr(expected, name), key
        assert found["channels_last"].is_contiguous(memory_format=torch.channels_last)
        assert texts == ["a"] and steps.seq_lens.is_cpu and steps.steps.device.type == device
        assert drawn.value.cpu().tolist() == drawn.ids.tolist() and type(drawn.ids) is np.ndarray

    on_device(compare)


def test_a_source_may_reuse_its_memory_at_once(on_device):
    def reuse(device):
        def source(value):
            for number in range(20):
                value["obs"][:] = number
                yield value

        for number, value in enumerate(list(ow.prefetch(source(step(0)), device))):
            check(value, number, device)

    on_device(reuse)


def test_blocks_are_free_once_staged_and_can_still_go_back(on_device, channel):
    def take_one(device, channel):
        with ow.prefetch(channel, device, depth=3) as batches:
            check(next(batches), 0, device)
            eventually(lambda: (stats := channel.stats()).received == 4 and stats.held == 0)

    for number in range(6):
        channel.send(step(number))
    on_device(take_one, channel)
    for number in range(1, 6):
        assert (channel.receive(timeout=0)["obs"] == number).all()
    assert channel.stats().received == 6


def test_late_copies_read_no_block_or_staging_buffer_that_was_reused(on_simulated):
    def consume(device, channel):
        from devices.simulated import GARBAGE, _on_host, counts, current_stream, recorded

        before, late = counts.blocking_copies, []
        for value in ow.prefetch(channel, device):
            assert recorded[value["obs"].data_ptr()] is current_stream()
            late.append(value)
            if len(late) == 10:  # The channel's memory has been used several times over by now.
                assert (_on_host(late[0]["obs"]).view(torch.uint8) == GARBAGE).all()
                for each in late:
                    check(each, each["n"], device)
                late.clear()
        return counts.blocking_copies - before, counts.reused_pinned

    with ow.Channel("1MiB", maxsize=1) as channel, ThreadPoolExecutor() as pool:
        consumed = pool.submit(on_simulated, consume, channel)
        for number in range(40):
            channel.send(step(number), timeout=20)
        channel.close()
        blocking_copies, reused_pinned = consumed.result()
    assert blocking_copies == 0 and reused_pinned > 0


def test_another_librarys_method_may_compute_with_its_tensors(on_device):
    class Frames:
        def to_torch(self, device):
            return ow.to_torch(np.full(1000, 255.0), device) / 255

    assert on_device(lambda device: next(ow.prefetch([Frames()], device)).sum().item()) == 1000


def test_a_busy_gpu_sees_each_item_whole(on_device, host):
    def consume(device):
        source = (np.full(2**22, number, np.float32) for number in range(40))
        extremes = []
        with torch.cuda.stream(torch.cuda.Stream()):
            for value in ow.prefetch(source, device):
                torch.eye(4096, device=device).matrix_power(4)  # The stream falls behind the loop.
                extremes.append(torch.stack(value.aminmax()))
            return torch.stack(extremes).tolist()

    if host[0] != "cuda":
        pytest.skip("it needs CUDA's own streams")
    assert on_device(consume) == [[number, number] for number in range(40)]
