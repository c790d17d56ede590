"""What the columns of containers leave to Python: errors, `out`, and the lists of `concat`."""

import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from obswire._batch import chained, lists
from obswire._batch.collectors import Joiner, JoinOptions, Listed
from obswire._batch.sequences import Sequences
from obswire._errors import ShapeError
from obswire._tree.arrays import describe
from obswire._tree.nodes import MappingNode, SequenceNode
from obswire._tree.optional import KeyTree, below
from obswire._tree.tensordicts import TensorDictNode
from obswire._tree.tree import KeyPath, Node, format_path, node_class, private_tree


def check_container(node: Node, path: KeyPath, options: JoinOptions) -> None:
    """Refuse a container that cannot be joined as `options` says."""
    if issubclass(node.kind, Sequences) and not options.is_concat:
        raise ShapeError("Sequences are batches already, and cannot be stacked: use concat")
    if issubclass(node.kind, Sequences) and options.axis:
        raise ShapeError(f"Sequences lie end to end along axis 0, and not {options.axis}")
    if isinstance(node, TensorDictNode):
        last = max(0, len(node.batch_size) - options.is_concat)
        if not 0 <= options.axis <= last:
            raise ShapeError(
                f"{format_path(path)} has batch size {list(node.batch_size)}, so it cannot be "
                f"{options.verb} along axis {options.axis}: choose an axis from 0 to {last}"
            )


def own_node(first: Node, container: Any, path: KeyPath, options: JoinOptions) -> Node:
    """The node of a container that counts its own rows, if it is of the same kind as `first`."""
    if node_class(container.__class__) is not type(first):
        return first
    node = type(first)(container)
    check_container(node, path, options)
    return node


def mismatch(
    node: Node, part: Any, path: KeyPath, options: JoinOptions, optional: KeyTree, is_out: bool
) -> ShapeError:
    """The error for a `part` that is not nested like `node`."""
    advice = ""
    contents = node.contents(part) if isinstance(node, MappingNode) else None
    if contents is not None and not options.is_concat:
        differing = [key for key in node.keys if key not in contents]
        differing += [key for key in contents if key not in node.keys]
        if required := [key for key in differing if below(optional, key) is not True]:
            keys = path[0] if path else required
            advice = f", or pass optional={keys!r} to count a missing key as None"
        elif differing:
            advice = ", and give `out` an object array for each optional key"
    difference = node.difference(part, "`out`" if is_out else "item 0")
    return ShapeError(f"{format_path(path)} {difference}: nest every item in the same way{advice}")


class OutContainer:
    """A container of `out`, which is its own result once it is full."""

    def __init__(self, node: Node, out: Any) -> None:
        node.checks_attributes = False  # `out` keeps its own.
        self._node, self._out = node, out
        # What a TensorDict shows of its non-tensor entries is a copy, which is stored at the end.
        self._copies = node.non_tensors if isinstance(node, TensorDictNode) else []
        self.targets = [
            target.astype(object) if key in self._copies else target
            for key, target in node.pairs(out)
        ]

    def result(self, parts: list[Any]) -> Any:
        if not all(map(operator.is_, parts, self.targets)):
            return self._node.build(parts)
        if self._copies:
            filled = self._node.build(parts)
            self._out.update(filled.select(*self._copies))
        return self._out


class Lists(Listed):
    """The lists and tuples of `concat`. Until the last item, they may hold rows or columns."""

    def __init__(
        self,
        path: KeyPath,
        options: JoinOptions,
        context: Callable[[], chained.Context],
        as_columns: Joiner | None,
    ) -> None:
        """`context` gives that of the item being added. `as_columns` joins them as containers."""
        super().__init__(path, options)
        self._context, self._as_columns = context, as_columns
        self._may_be = chained.Readings(rows=True, columns=as_columns is not None)

    def add(self, part: Any) -> None:
        if not isinstance(part, list | tuple):
            kind = type(self._parts[0]).__name__
            raise self.error(f"is {describe(part)}, but a {kind} in item 0: make the items agree")
        context = self._context()
        rows, columns = map(operator.and_, self._may_be, context.readings(part, self.path))
        if not (rows or columns):
            raise self.error(
                f"is {describe(part)}, and no reading of it gives the leaves of each item the same "
                f"rows. {context.reader.advice()}"
            )
        part = private_tree(part)
        if columns and self._as_columns is not None:
            try:
                self._as_columns.add(part)
            except ShapeError:
                if not rows:
                    raise
                columns = False
        self._parts.append(part)
        self._may_be = chained.Readings(rows, columns)

    def result(self) -> Any:
        first: Sequence[Any] = self._parts[0]
        if not self._may_be.columns or self._as_columns is None:
            return SequenceNode(first).build(list(chain.from_iterable(self._parts)))
        if self._may_be.rows and first:
            raise lists.Reader().two_readings(first, self.path)
        return self._as_columns.result()
