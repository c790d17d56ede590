import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from support import run_program

import obswire as ow
from obswire._batch.tensors import to_tensors
from obswire._tree.tree import leaves

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("error")


@dataclass
class Transition:
    obs: np.ndarray


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("dtype", [*"?BbhiqQLefdFD"])
@pytest.mark.parametrize("order", "CF")
def test_a_read_only_array_is_shared_without_a_warning(dtype, order):
    array = read_only(np.ones((2, 3), dtype, order))
    tensor = to_tensors({"x": array})["x"]
    assert tensor.data_ptr() == array.ctypes.data
    assert (tensor.numpy().dtype, tensor.tolist()) == (array.dtype, array.tolist())
    assert not array.flags.writeable


@pytest.mark.parametrize(
    "array",
    [
        np.array(1.5),
        np.ones((0, 3)),
        np.arange(3)[::-1],
        np.arange(1)[::-1],
        np.ones((0, 3))[:, ::-1],
        np.arange(3, dtype=">i4"),
        np.broadcast_to(1.0, (2, 2)),
        np.ones(2, "u1,f4")["f1"],
    ],
)
def test_any_shape_stride_and_byte_order_converts(array):
    for tensor in to_tensors(read_only(array)), *to_tensors([array]):
        assert (tensor.shape, tensor.tolist()) == (array.shape, array.tolist())


def test_a_tensor_keeps_its_array_alive():
    array = read_only(np.ones(3))
    alive, tensor = weakref.ref(array), to_tensors(array)[1:]
    del array
    assert alive() is not None
    del tensor
    assert alive() is None


def test_the_nesting_is_kept_and_so_is_what_torch_cannot_hold():
    kept = [1.0, "text", None, np.array(["a"]), np.array([{}]), np.zeros(1, "M8[s]")]
    kept += [read_only(np.array(["a"])), read_only(np.zeros(1, "M8[s]"))]
    converted = to_tensors({"kept": kept, "step": (Transition(np.ones(2)), np.float32(2))})
    assert list(map(id, converted["kept"])) == list(map(id, kept))
    transition, scalar = converted["step"]
    assert torch.equal(transition.obs, torch.ones(2, dtype=torch.float64))
    assert (scalar.dtype, scalar.item()) == (torch.float32, 2)


def test_everything_but_seq_lens_goes_to_the_device():
    moved = to_tensors(ow.Sequences(np.ones(3), torch.ones(2, 4), [1, 2]), "meta")
    assert moved.steps.is_meta and moved.state.is_meta
    assert moved.seq_lens.is_cpu and moved.seq_lens.tolist() == [1, 2]


def test_torch_is_imported_only_for_tensors():
    program = """
        import sys, numpy, obswire
        obswire.Sequences(obswire.stack([numpy.ones(2)]), None, [1]).padded()
        print("torch" in sys.modules)
    """
    assert run_program(program).strip() == "False"


def test_the_lease_lasts_as_long_as_a_tensor(channel):
    channel.send({"obs": np.arange(1024)})
    batch = channel.receive()
    tail = batch.to_torch()["obs"][-2:]
    assert tail.data_ptr() == batch["obs"][-2:].ctypes.data
    assert not batch.release()
    for _ in range(20):
        channel.send({"obs": np.zeros(1024, int)})
        channel.receive().release()
    assert tail.tolist() == [1022, 1023]
    del tail
    assert channel.stats().held_bytes == 0


def test_a_masked_array_keeps_its_mask():
    masked = np.ma.array([1, 2], mask=[False, True])
    assert to_tensors({"x": masked})["x"] is masked


def test_to_torch_shares_writable_arrays_and_keeps_object_columns():
    steps = [{"obs": np.ones(3), "info": info, "name": "a"} for info in (None, {"x": np.ones(2)})]
    columns = ow.stack(steps)
    tensors = ow.to_torch(columns)
    tensors["obs"] += 1
    assert columns["obs"].tolist() == [[2] * 3] * 2
    assert tensors["info"] is columns["info"] and tensors["name"] is columns["name"]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_to_torch_never_writes_to_a_read_only_array(device):
    data = np.frombuffer(bytes([1, 1]), np.uint8)
    lengths = np.frombuffer(np.array([2]).tobytes(), np.int64)
    value = {
        "obs": data,
        "more": (np.broadcast_to(data, (2, 2)), ow.Sequences(data, None, lengths)),
    }
    for _, tensor in leaves(ow.to_torch(value, device)):
        if tensor is not None:
            tensor.add_(1)
    assert data.tolist() == [1, 1] and lengths.tolist() == [2]
    assert ow.to_torch(data, "meta").is_meta
