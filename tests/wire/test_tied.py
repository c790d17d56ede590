"""Tensors that are the same view of one storage travel once, and arrive tied."""

import pytest
from samples import Holder

from obswire._wire import native as wire

torch = pytest.importorskip("torch")

FORMS = {
    "packed": lambda a, b: ({"a": a, "b": b}, lambda v: (v["a"], v["b"])),
    "pickled": lambda a, b: (Holder(a=a, b=b), lambda v: (v.a, v.b)),
    "one of each": lambda a, b: ([a, Holder(b=b)], lambda v: (v[0], v[1].b)),
}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_the_same_view_travels_once(form, dtype, learns, shared):
    weight = torch.rand(200, 100, dtype=dtype)[100:].requires_grad_(learns)
    value, parts = FORMS[form](weight, weight.detach())
    batch = wire.batch_of(wire.encode(value), None, False, None, shared)
    first, second = parts(batch.value)
    assert batch.nbytes < 1.2 * weight.nbytes and first.data_ptr() == second.data_ptr()
    assert first.equal(weight) and (first.requires_grad, second.requires_grad) == (learns, False)


@pytest.mark.parametrize("wrap", [list, lambda views: Holder(views=views)])
def test_other_views_that_begin_at_one_address_keep_their_values(wrap):
    base = torch.arange(16.0).view(4, 4) * (1 + 2j)
    views = [base, base.t(), base[:2], base.view(16), base.view(torch.int64), base.conj(), base.t()]
    found = wire.decode(wire.encode(wrap(views)))
    found = getattr(found, "views", found)
    assert all(a.dtype == b.dtype and a.equal(b) for a, b in zip(found, views, strict=True))
    assert len({each.data_ptr() for each in found}) == len(views) - 1
