"""Tensors on devices other than the CPU. Importing this module does not import torch."""

import sys
from collections.abc import Hashable
from typing import Any

_uses_devices = True


def keep_tensors_on_cpu() -> None:
    """Have this process receive every tensor on the CPU, so that it never initializes a GPU."""
    global _uses_devices
    _uses_devices = False


def receiving_device(kind: str) -> str:
    """Where a tensor arrives that was sent from this kind of device, such as "cuda"."""
    if kind == "cpu" or not _uses_devices:
        return "cpu"
    import torch

    backend = getattr(torch, kind, None)
    return kind if backend is not None and backend.is_available() else "cpu"


def view_key(tensor: Any) -> Hashable:
    """Equal for dense tensors that are the same view of one storage, as tied weights are."""
    if not sys.modules["torch"]._C._has_storage(tensor):  # as on XLA
        return id(tensor)
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return *place, tensor.dtype, tensor.is_conj(), tensor.is_neg()
