"""Stacking the requests of a service, of which only those that are alike share a group."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from obswire._batch.joining import concat, stack
from obswire._batch.lists import is_list, is_plainly_rows, is_scalar
from obswire._batch.sequences import Sequences
from obswire._errors import ShapeError
from obswire._tree.arrays import count_rows, describe, dtype_of, unwrap
from obswire._tree.dtypes import list_as_array
from obswire._tree.optional import KeyTree, below, key_tree
from obswire._tree.tree import (
    Form,
    KeyPath,
    children,
    format_path,
    leaves,
    map_children,
    node_of,
)

UNREADABLE = object()
"""Stands for a request that could not be decoded. It is like no other."""


class Likeness:
    """The `optional` and `ragged` of `Service.requests`, each a key, a path or a list of those.

    Requests are alike if they have the same containers, keys, dtypes and shapes, so that stacking
    changes no dtype, which could upset a model. Under an optional key, a part may also be missing
    or None. Under a ragged key, the first axis may differ.
    """

    def __init__(self, optional: Any = None, ragged: Any = None) -> None:
        self._optional_keys = optional
        self._optional, self._ragged = key_tree(optional), key_tree(ragged, "ragged")
        self._ragged_keys = ragged

    def stack_like_first(
        self, requests: Sequence[Any], callers: Sequence[Hashable] | None = None
    ) -> tuple[list[int], Any]:
        """The indices of the requests that are like the first, and their stacked value.

        Each ragged part is a `Sequences` there, with no state. Once a request is passed over, so
        are the later ones of its caller, which keeps them in order.

        Raises:
            ShapeError: The first request cannot be stacked even alone. Others never raise.
        """
        known: dict[KeyPath, object] = {}
        taken: dict[int, tuple[Any, dict[KeyPath, Any]]] = {}
        passed_over = set()
        for index, request in enumerate(requests):
            caller = index if callers is None else callers[index]
            if request is not UNREADABLE and caller not in passed_over:
                try:
                    kinds, rest, ragged = self._inspect(request)
                except Exception:
                    if index == 0:
                        raise
                else:
                    if _agrees(kinds, known):
                        known |= kinds
                        taken[index] = rest, ragged
                        continue
            passed_over.add(caller)
        try:
            return list(taken), self._stack(list(taken.values()))
        except Exception:  # As for an integer that no dtype holds together with the others.
            return [0], self._stack([taken[0]])

    def _inspect(self, request: Any) -> tuple[dict[KeyPath, object], Any, dict[KeyPath, Any]]:
        """The kind of each part; `request` with None for its ragged parts; and those parts."""
        kinds: dict[KeyPath, object] = {}
        ragged_parts: dict[KeyPath, Any] = {}

        def visit(part: Any, path: KeyPath, optional: KeyTree, ragged: KeyTree) -> Any:
            if ragged is True:
                part = ragged_parts[path] = _with_rows(part, path)
                kinds[path] = tuple([(at, _kind_of(leaf, 1)) for at, leaf in leaves(part)])
                return None
            if type(part) is dict:
                node, pairs = None, list(part.items())
            elif (node := node_of(part)) is not None:
                pairs = list(node.pairs(part))
            else:
                if part is not None or optional is not True:
                    kinds[path] = _kind_of(part, 0)
                return part
            is_mapping = node is None or node.form is Form.MAPPING
            required, parts = [], {}
            for key, child in pairs:
                its_optional, its_ragged = below(optional, key, node), below(ragged, key, node)
                if its_ragged is not None or its_optional is not True or not is_mapping:
                    required.append(key)
                parts[key] = visit(child, (*path, key), its_optional, its_ragged)
            kinds[path] = type(part), frozenset(required)
            if ragged is None:
                return part
            return parts if node is None else node.build(list(parts.values()))

        rest = visit(request, (), self._optional, self._ragged)
        if self._ragged is not None and not ragged_parts:
            raise ShapeError(
                f"the request is {describe(request)} with none of the keys of "
                f"ragged={self._ragged_keys!r}"
            )
        return kinds, rest, ragged_parts

    def _stack(self, requests: list[tuple[Any, dict[KeyPath, Any]]]) -> Any:
        value = stack([rest for rest, _ in requests], optional=self._optional_keys)
        for path in requests[0][1]:
            parts = [ragged[path] for _, ragged in requests]
            lengths = [_count_rows(part) for part in parts]
            value = _put(value, path, Sequences(concat(parts), None, lengths))
        return value


def _agrees(kinds: dict[KeyPath, object], known: dict[KeyPath, object]) -> bool:
    return all(known.get(path, kind) == kind for path, kind in kinds.items())


def _kind_of(leaf: Any, skipped_axes: int) -> object:
    if type(leaf) is np.ndarray and leaf.dtype.kind not in "SU":
        return np.ndarray, leaf.dtype, leaf.shape[skipped_axes:]
    if not hasattr(leaf, "shape"):
        return type(leaf)
    is_text = dtype_of(leaf).kind in "SU"  # Longer texts only widen the column.
    dtype = None if is_text else str(getattr(leaf, "dtype", None))
    return type(leaf), dtype, str(getattr(leaf, "device", None)), tuple(leaf.shape)[skipped_axes:]


def _with_rows(part: Any, path: KeyPath) -> Any:
    """A ragged part, with its lists of numbers as arrays. All its leaves have the same rows."""
    part = _as_arrays(part, path)
    counts = {count_rows(leaf) for _, leaf in leaves(part) if leaf is not None}
    if len(counts) != 1 or counts & {None, 0}:
        raise ShapeError(
            f"{format_path(path, 'request')} is {describe(part)}, but ragged= names it: give it "
            "at least one row, and the same number in each of its arrays"
        )
    return part


def _as_arrays(part: Any, path: KeyPath) -> Any:
    if is_list(part) and part and (is_plainly_rows(part) or all(map(is_scalar, part))):
        return list_as_array(part, format_path(path, "request"))
    if children(part) is None:
        return unwrap(part)
    return map_children(lambda key, child: _as_arrays(child, (*path, key)), part)


def _count_rows(part: Any) -> int | None:
    return next(count_rows(leaf) for _, leaf in leaves(part) if leaf is not None)


def _put(value: Any, path: KeyPath, part: Any) -> Any:
    if not path:
        return part
    return map_children(
        lambda k, child: _put(child, path[1:], part) if k == path[0] else child, value
    )
