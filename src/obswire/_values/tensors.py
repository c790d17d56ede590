"""Values as torch tensors. Importing this module does not import torch."""

from functools import partial
from typing import Any

import numpy as np

from obswire._values.arrays import array_as_tensor, as_tensor, is_array
from obswire._values.sequences import Sequences
from obswire._values.tree import children, map_children

__all__ = ["array_as_tensor", "to_tensors"]


def to_tensors(value: Any, device: Any = None) -> Any:
    """`value` with its arrays and numpy scalars as tensors, on `device` if one is given.

    On the CPU each tensor shares its array's memory and keeps that array alive. Python scalars,
    and leaves that torch cannot hold, stay as they are. `Sequences.seq_lens` stays on the CPU,
    where torch's recurrent layers want it.
    """
    convert = partial(to_tensors, device=device)
    if isinstance(value, Sequences):
        return type(value)(convert(value.steps), convert(value.state), as_tensor(value.seq_lens))
    if children(value) is not None:
        return map_children(lambda _, child: convert(child), value)
    if not (is_array(value) or isinstance(value, np.generic)):
        return value
    try:
        tensor = as_tensor(value)
    except TypeError:
        return value
    return tensor if device is None else tensor.to(device)
