"""The options of a replay buffer, and the checks of its other arguments."""

import copy
import math
import numbers
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from obswire._replay.native import Keys, first_bad_priority
from obswire._tree.arrays import as_array, describe, is_tensor
from obswire._tree.narrow_floats import narrow_dtype, widen
from obswire._tree.optional import key_list
from obswire._units import parse_size


@dataclass(frozen=True)
class Options:
    """What `ReplayBuffer` was given, under the same names. Pickles hold these as a dict."""

    steps: int | None
    max_bytes: int | None
    next_of: dict[Any, Any]
    alpha: float | None
    order: tuple[Any, Any] | None
    frames: dict[Any, int]
    compress: bool
    dtypes: dict[Any, np.dtype[Any]]
    fill: dict[Any, Any]
    optional: list[Any]

    @property
    def order_keys(self) -> list[Any]:
        """Those of the episode, and last that of the time."""
        return [] if self.order is None else [*key_list(self.order[0], "order"), self.order[1]]

    @classmethod
    def checked(cls, **given: Any) -> Self:
        given = dict.fromkeys(cls.__annotations__) | {"compress": False} | given
        steps, max_bytes, alpha = given["steps"], given["max_bytes"], given["alpha"]
        if steps is None and max_bytes is None:
            raise ValueError(
                'a replay buffer needs a limit, such as steps=10**5 or max_bytes="2GiB"'
            )
        if not isinstance(given["compress"], bool | np.bool_):
            raise TypeError(f"compress={given['compress']!r} must be True or False")
        frames = _mapping(given["frames"], "frames", '{"obs": 0}, from each key to its axis')
        dtypes = _mapping(given["dtypes"], "dtypes", '{"reward": np.float32}')
        fill = _mapping(given["fill"], "fill", '{"next_obs": 0}')
        return cls(
            steps=None if steps is None else checked_int(steps, "steps", least=1),
            max_bytes=None if max_bytes is None else parse_size(max_bytes, "max_bytes"),
            next_of=_follow_chains(_mapping(given["next_of"], "next_of", '{"next_obs": "obs"}')),
            alpha=None if alpha is None else checked_real(alpha, "alpha"),
            order=_order(given["order"]),
            frames={key: checked_int(axis, f"frames[{key!r}]") for key, axis in frames.items()},
            compress=bool(given["compress"]),
            dtypes={key: _dtype(key, dtype) for key, dtype in dtypes.items()},
            fill={key: copy.deepcopy(value) for key, value in fill.items() if value is not None},
            optional=[key for key in key_list(given["optional"], "optional") if key != ()],
        )


def checked_int(number: Any, name: str, *, least: int | None = None) -> int:
    if type(number) is int and (least is None or number >= least):
        return number
    if isinstance(number, float | np.floating) and float(number).is_integer():
        number = int(number)
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"{name}={number!r} is {describe(number)}: give an int")
    if least is not None and number < least:
        raise ValueError(f"{name}={number!r} must be at least {least}")
    return operator.index(number)


def checked_real(number: Any, name: str) -> float:
    """`number` as a float, if it is finite and not negative."""
    if type(number) is not float and (
        isinstance(number, bool) or not isinstance(number, numbers.Real)
    ):
        raise TypeError(f"{name}={number!r} is {describe(number)}: give a number")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"{name}={number!r} must be finite and not negative")
    return float(number)


def checked_priorities(given: Any, name: str, alpha: float | None) -> NDArray[np.float64]:
    """`given` as a flat array, if each is a priority that the buffer can take."""
    if alpha is None:
        raise ValueError(
            f"this buffer draws uniformly, so it takes no {name}: make it with alpha, such as 0.6"
        )
    priorities = _numbers(given, name, "biuf", "numbers").astype(np.float64)
    if (bad := first_bad_priority(priorities, alpha)) >= 0:
        where = f"{name}[{bad}]" if len(priorities) > 1 else name
        if 0 < priorities[bad] < math.inf:
            raise ValueError(f"{where} is {priorities[bad]}, which is too large to sum: scale it")
        raise ValueError(
            f"{where} is {priorities[bad]}, but a priority must be finite and not negative, "
            "such as abs(td_error) + 1e-6"
        )
    return priorities


def checked_ids(given: Any) -> NDArray[np.int64]:
    return _numbers(given, "ids", "iu", "the ids of a draw").astype(np.int64, copy=False)


def _numbers(given: Any, name: str, kinds: str, wanted: str) -> NDArray[Any]:
    array = as_array(given) if type(given) is not np.ndarray and is_tensor(given) else given
    if isinstance(given, list | tuple) and any(map(is_tensor, given[:1])):
        array = [as_array(entry) for entry in given]
    array = np.asarray(array)
    if widen(array.dtype).kind not in kinds and array.size:
        raise TypeError(f"{name} is {describe(given)} with dtype {array.dtype}: give {wanted}")
    return array.ravel()


def _mapping(given: Any, name: str, example: str) -> dict[Any, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{name} is {describe(given)}: give a dict such as {example}")
    return dict(given or {})


def _follow_chains(next_of: dict[Any, Any]) -> dict[Any, Any]:
    """`next_of`, with each chain such as `{"c": "b", "b": "a"}` followed to its end."""
    links = dict(next_of)
    for key in links:
        chain = [key]
        while links[key] in links:
            if links[key] in chain:
                raise ValueError(
                    f"next_of={next_of!r} makes {links[key]!r} follow itself: "
                    'map each later key to an earlier one, as in {"next_obs": "obs"}'
                )
            chain.append(links[key])
            links[key] = links[links[key]]
    return links


def _order(order: Any) -> tuple[Any, Any] | None:
    if order is None:
        return None
    if not isinstance(order, tuple | list) or len(order) != 2:
        raise TypeError(
            f'order={order!r} must be the keys of the episode and the time, as in ("episode", "t")'
        )
    keys = [*key_list(order[0], "order"), order[1]]
    if not 2 <= len(keys) <= Keys.MOST:
        raise ValueError(f"order={order!r} must name an episode by 1 to {Keys.MOST - 1} keys")
    if any(keys.count(key) > 1 for key in keys):
        raise ValueError(f"order={order!r} names one key twice: give the episode's and the time's")
    return keys[:-1] if isinstance(order[0], list | set) else order[0], order[1]


def _dtype(key: Any, given: Any) -> np.dtype[Any]:
    try:
        dtype = narrow_dtype(str(given).removeprefix("torch."))
        if dtype is None and given is not None:
            dtype = np.dtype(given)
    except TypeError:
        dtype = None
    if dtype is None or dtype.hasobject or dtype.itemsize == 0 or dtype.shape:
        raise TypeError(
            f"dtypes[{key!r}] is {given!r}: give a numpy dtype of a fixed size, such as "
            'np.float32 or "U16"'
        )
    return dtype
