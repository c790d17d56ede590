"""Read-only tensors, which torch lacks: a tensor over shared memory that is copied on first use.

This is copy-on-write, done with `__torch_function__`. Torch does not say which of its functions
write or make views, so every use counts as a write, except the few that `load_state_dict` makes.

This module imports torch, so import it only where a tensor has been met.
"""

from collections.abc import Callable
from typing import Any

import torch

_PROPERTIES = "shape", "ndim", "dtype", "device", "is_meta", "requires_grad"
_INSPECTIONS = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _PROPERTIES]
    + [torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.data_ptr]
)


class BorrowedTensor(torch.Tensor):  # type: ignore[misc]
    """It may be inspected, and be the source of `copy_`. Any other use makes it a private copy."""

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
            return func(*args, **(kwargs or {}))


def make_private(value: Any) -> None:
    """Turn each borrowed tensor in `value` into a plain tensor with memory of its own, in place."""
    if type(value) is BorrowedTensor:
        value.__class__ = torch.Tensor
        value.data = value.detach().clone()
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            make_private(part)
