"""Floats that torch has and numpy lacks keep their bits as arrays, and become tensors again."""

import itertools
import warnings

import ml_dtypes
import numpy as np
import pytest

import obswire as ow
from obswire._tree.arrays import as_array, dtype_of
from obswire._tree.dtypes import fits
from obswire._wire.native import encode

NAMES = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "complex32"]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=NAMES)
def tensor(request, torch):
    if not (hasattr(torch, request.param) and hasattr(ml_dtypes, request.param)):
        pytest.skip(f"torch or ml_dtypes is too old for {request.param}")
    return (2.0 ** torch.arange(6.0)).reshape(2, 3).to(getattr(torch, request.param))


def same(found, expected):
    return found.dtype == expected.dtype and as_array(found).tolist() == as_array(expected).tolist()


def test_array_and_tensor_share_their_bits(tensor):
    for view in (tensor, tensor.T, tensor[1, 1]):
        array = as_array(view)
        assert array.dtype == dtype_of(view)
        assert array.itemsize == view.element_size()
        back = ow.to_torch({"x": array})["x"]
        assert same(back, view)
        assert back.data_ptr() == view.data_ptr()
    assert as_array(tensor).astype(complex).tolist() == [[1, 2, 4], [8, 16, 32]]


def test_a_message_gives_the_tensor_again(tensor):
    array = as_array(tensor)
    value = {"whole": array, "strided": array.T, "scalar": array[0, 1]}
    found = ow.Batch.from_buffer(encode(value)).to_torch()
    assert same(found["whole"], tensor)
    assert same(found["strided"], tensor.T)
    assert same(found["scalar"], tensor[0, 1])


def test_joining_keeps_the_dtype(tensor):
    array = as_array(tensor)
    for parts in ([tensor, tensor], [array, array], [array, tensor]):
        assert same(ow.to_torch(ow.stack(parts))[1], tensor)
        assert same(ow.to_torch(ow.concat(parts))[2:], tensor)
        assert same(ow.stack(parts, out=tensor.new_empty((2, 2, 3)))[1], tensor)


def test_beside_another_dtype_they_promote_as_float32():
    dtypes = [BFLOAT16, ml_dtypes.float8_e5m2, np.float16, np.int8]
    for one, other in itertools.permutations(dtypes, 2):
        if {one, other} != {np.float16, np.int8}:
            parts = [np.array([3], one), np.array([5], other)]
            for joined in (ow.stack(parts)[:, 0], ow.concat(parts)):
                assert (joined.dtype, joined.tolist()) == (np.float32, [3, 5])


def test_only_rounding_may_change_a_value():
    assert fits(np.array([0.1, np.inf]), BFLOAT16)
    assert fits(np.array([256]), BFLOAT16)
    assert not fits(np.array([257]), BFLOAT16)
    assert not fits(np.array([1000.0]), np.dtype(ml_dtypes.float8_e4m3fn))
    assert not fits(np.array([1e30], BFLOAT16), np.dtype(np.float16))
    assert not fits(np.array([0.5], BFLOAT16), np.dtype(np.int64))
    assert not fits(np.array(["1"]), BFLOAT16)


def test_a_quantized_tensor_is_refused_by_its_key(torch):
    with warnings.catch_warnings(action="ignore"):
        leaf = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    for join in (ow.stack, ow.concat):
        for items in ([leaf, leaf], [torch.ones(2), leaf]):
            with pytest.raises(ow.ShapeError, match=r"value\['q'\] has dtype torch.qint8"):
                join([{"q": item} for item in items])
    with pytest.raises(ow.ShapeError, match=r"value\['q'\] has dtype torch.qint8"):
        ow.stack([{"q": leaf}], out={"q": np.zeros((1, 2))})
