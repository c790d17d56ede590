"""Stacking the requests of a service, of which only those that are alike share a group."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from obswire._batch.native import Stacker
from obswire._batch.ragged import with_rows
from obswire._tree.arrays import dtype_of
from obswire._tree.optional import KeyTree, below, key_tree
from obswire._tree.tree import Form, KeyPath, leaves, node_of

UNREADABLE = object()
"""Stands for a request that could not be decoded. It is like no other."""


class Likeness:
    """The `optional` and `ragged` of `Service.requests`, each a key, a path or a list of those.

    Requests are alike if they have the same containers, keys, dtypes and shapes, so that stacking
    changes no dtype, which could upset a model. Under an optional key, a part may also be missing
    or None. Under a ragged key, the first axis may differ.
    """

    def __init__(self, optional: Any = None, ragged: Any = None) -> None:
        self._optional, self._ragged = key_tree(optional), key_tree(ragged, "ragged")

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
        taken: list[int] = []
        passed_over = set()
        for index, request in enumerate(requests):
            caller = index if callers is None else callers[index]
            if request is not UNREADABLE and caller not in passed_over:
                try:
                    kinds = dict(_kinds(request, (), self._optional, self._ragged))
                except Exception:
                    if index == 0:
                        raise
                else:
                    if _agrees(kinds, known):
                        known |= kinds
                        taken.append(index)
                        continue
            passed_over.add(caller)
        try:
            return taken, self._stack([requests[index] for index in taken])
        except Exception:  # As for an integer that no dtype holds together with the others.
            return [0], self._stack([requests[0]])

    def _stack(self, requests: list[Any]) -> Any:
        return Stacker(0, None, self._optional, self._ragged).join(requests)


def _kinds(
    part: Any, path: KeyPath, optional: KeyTree, ragged: KeyTree
) -> Iterator[tuple[KeyPath, object]]:
    """What each part in `part` must have in common with those of other requests."""
    if ragged is True:
        rows, count = with_rows(part, path)
        found = dict(leaves(rows))
        yield path, tuple(found)
        if count:  # Without rows, a dtype and a shape say nothing.
            yield (*path, ...), tuple([_kind_of(leaf, 1) for leaf in found.values()])
        return
    if type(part) is dict:
        node, pairs = None, list(part.items())
    elif (node := node_of(part)) is not None:
        pairs = list(node.pairs(part))
    else:
        if part is not None or optional is not True or ragged is not None:
            yield path, _kind_of(part, 0)
        return
    is_mapping, required = node is None or node.form is Form.MAPPING, []
    for key, child in pairs:
        its_optional, its_ragged = below(optional, key, node), below(ragged, key, node)
        if its_ragged is not None or its_optional is not True or not is_mapping:
            required.append(key)
        yield from _kinds(child, (*path, key), its_optional, its_ragged)
    yield path, (type(part), frozenset(required))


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
