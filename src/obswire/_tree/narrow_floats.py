"""The floats that torch has and numpy lacks, such as bfloat16.

An array holds them in the dtype of the same name from `ml_dtypes`, which JAX uses too. The bits are
torch's, so arrays and tensors can share memory. To numpy these are user-defined dtypes: their
`kind` and `str` say nothing useful, and `np.finfo` refuses them. So ask about `widen(dtype)`, and
store one by its `name`.
"""

from functools import cache
from typing import Any

import numpy as np

_USER_DEFINED = 2
_WIDER: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(np.float32),
    "float8_e4m3fn": np.dtype(np.float32),
    "float8_e4m3fnuz": np.dtype(np.float32),
    "float8_e5m2": np.dtype(np.float32),
    "float8_e5m2fnuz": np.dtype(np.float32),
    "float8_e8m0fnu": np.dtype(np.float32),
    "complex32": np.dtype(np.complex64),
}


def is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.isbuiltin == _USER_DEFINED and dtype.type.__name__ in _WIDER


def widen(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The numpy dtype that holds every value of a narrow float. Others stay as they are."""
    return _WIDER[dtype.type.__name__] if is_narrow(dtype) else dtype


@cache
def narrow_dtype(name: str) -> np.dtype[Any] | None:
    """The narrow float of this name, if there is one. complex32 needs a recent `ml_dtypes`."""
    if name not in _WIDER:
        return None
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name)) if hasattr(ml_dtypes, name) else None
