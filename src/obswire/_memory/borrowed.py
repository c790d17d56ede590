"""Read-only tensors, which torch lacks: a tensor over shared memory that is copied on first use.

This is copy-on-write, done with `__torch_function__`. Torch does not say which of its functions
write or make views, so every use counts as a write, except the few that `load_state_dict` makes.

This module imports torch, so import it only where a tensor has been met.
"""

from collections.abc import Callable
from typing import Any

import torch

from obswire._memory.native import copy_memory

_STREAMED_FROM = 2**20  # bytes; for a smaller tensor, the checks cost more than they save
_PROPERTIES = "shape", "ndim", "dtype", "device", "is_meta", "requires_grad"
_INSPECTIONS = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _PROPERTIES]
    + [torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.data_ptr]
)


class BorrowedTensor(torch.Tensor):  # type: ignore[misc]
    """It may be inspected, and be the source of `copy_`. Any other use makes it a private copy."""

    backlog: int
    """The bytes of its whole message, by which a copy knows whether they all fit in the cache."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        is_copy = func is torch.Tensor.copy_ and len(args) == 2 and not kwargs
        if func not in _INSPECTIONS and not (is_copy and type(args[0]) is not cls):
            make_private([args, kwargs])
            return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            if is_copy and _is_copy_of_bytes(*args):
                return _copy_bytes(*args)
            return func(*args, **(kwargs or {}))


def _is_copy_of_bytes(target: Any, source: BorrowedTensor) -> bool:
    """Whether `target.copy_(source)` would do no more than one thread's `memcpy`."""
    return (
        source.nbytes >= _STREAMED_FROM
        and torch.get_num_threads() == 1
        and not torch.is_grad_enabled()
        and type(target) in (torch.Tensor, torch.nn.Parameter)
        and (target.is_cpu and target.layout == torch.strided and not target.is_nested)
        and (target.dtype, target.shape) == (source.dtype, source.shape)
        and (target.is_contiguous() and source.is_contiguous() and target.data_ptr() != 0)
        and not (target.is_conj() or target.is_neg() or target.is_inference())
    )


def _copy_bytes(target: Any, source: BorrowedTensor) -> Any:
    """Torch's copy fetches each line of the target before it overwrites that. Ours need not."""
    copy_memory(target.data_ptr(), source.data_ptr(), source.nbytes, source.backlog)
    torch.autograd.graph.increment_version(target)
    return target


def make_private(value: Any) -> None:
    """Turn each borrowed tensor in `value` into a plain tensor with memory of its own, in place."""
    if type(value) is BorrowedTensor:
        del value.backlog
        value.__class__ = torch.Tensor
        value.data = value.detach().clone()
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            make_private(part)
