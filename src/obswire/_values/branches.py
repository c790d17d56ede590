"""The containers of `stack` and `concat`, and the choice of a collector for each of their parts."""

import operator
from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from obswire._errors import ShapeError
from obswire._values import chained, lists
from obswire._values.arrays import describe, is_jagged, private_copy
from obswire._values.chained import Context
from obswire._values.collectors import (
    Collector,
    Gathered,
    Jagged,
    Listed,
    Nothing,
    Optional,
    Options,
)
from obswire._values.nodes import MappingNode, SequenceNode
from obswire._values.optional import below
from obswire._values.sequences import Sequences
from obswire._values.tensordicts import TensorDictNode
from obswire._values.tree import KeyPath, Node, node_class, node_of, private_tree
from obswire._values.written import Written


def plan_new(path: KeyPath, options: Options, first: Any) -> Collector:
    """The collector for items that are nested like `first`."""
    return _NonEmpty(path, options) if options.axis is None else _plan_like(path, options, first)


def _plan_like(path: KeyPath, options: Options, first: Any) -> Collector:
    is_stacking = options.axis is not None
    if first is None:
        return Optional(path, options) if is_stacking else Nothing(path, options)
    if not (is_stacking or options.only_columns) and lists.is_list(first):
        return _Lists(path, options)
    if (node := node_of(first)) is not None:
        return _plan_branch(path, options, node, first)
    if is_jagged(first) and not is_stacking:
        return Jagged(path, options)
    return Gathered(path, options, first)


def _plan_branch(path: KeyPath, options: Options, node: Node, first: Any) -> Collector:
    kind = _Recurrent if isinstance(first, Sequences) else _Branch
    branch = kind(path, options, node, "item 0")
    branch.collectors = [plan_new(*branch.below(key), part) for key, part in node.pairs(first)]
    return branch


def plan_out(path: KeyPath, options: Options, out: Any) -> Collector:
    """The collector that fills `out`."""
    if out is None:
        return Nothing(path, options)
    if (node := node_of(out)) is None:
        return Written(path, options, out)
    return _OutBranch(path, options, node, out)


class _Branch(Collector):
    """A container, which hands each of its parts to a collector."""

    def __init__(self, path: KeyPath, options: Options, node: Node, model: str) -> None:
        """`model` says in errors where `node` came from."""
        super().__init__(path, options)
        if options.axis is not None and issubclass(node.kind, Sequences):
            raise ShapeError("Sequences are batches already, and cannot be stacked: use concat")
        self.collectors: list[Collector] = []
        self._node = self._checked(node)
        self._model = model
        self._nodes: list[Node] = []
        """Each item's own container, which may have its own keys or its own count of rows."""

    def below(self, key: Any) -> tuple[KeyPath, Options]:
        """The path and the options of the part at `key`."""
        if not isinstance(self.options.optional, dict):
            return (*self.path, key), self.options
        optional = below(self.options.optional, key, self._node)
        return (*self.path, key), replace(self.options, optional=optional)

    def add(self, part: Any, context: Context) -> Collector | None:
        node = self._node
        if (parts := node.parts(part)) is None:
            if part is None and self.options.axis is not None:
                return self._take_none()
            parts, node = self._with_gaps(part)
        elif node.is_batch and (make := node_class(part.__class__)) is type(node):
            node = self._checked(make(part))
        index = 0
        for collector in self.collectors:
            if (wider := collector.add(parts[index], context)) is not None:
                self.collectors[index] = wider
            index += 1  # noqa: SIM113  This loop is hot, and `enumerate` is slower.
        self._nodes.append(node)
        return None

    def _checked(self, node: Node) -> Node:
        axis = self.options.axis or 0
        if isinstance(node, TensorDictNode) and not 0 <= axis <= len(node.batch_size):
            raise self.error(
                f"has batch size {list(node.batch_size)}, so it cannot be stacked along axis "
                f"{axis}: choose an axis from 0 to {len(node.batch_size)}"
            )
        return node

    def _take_none(self) -> Collector:
        return self.hand_over(Optional(self.path, self.options), len(self._nodes), None)

    def _with_gaps(self, part: Any) -> tuple[Sequence[Any], Node]:
        """The children of a mapping whose optional keys differ from ours, and its own node."""
        node = self._node
        if not isinstance(node, MappingNode) or (contents := node.contents(part)) is None:
            raise self._mismatch(part)
        extra = [key for key in contents if key not in node.keys]
        differing = [key for key in node.keys if key not in contents] + extra
        if not differing or self.options.axis is None:
            raise self._mismatch(part)
        if required := [key for key in differing if below(self.options.optional, key) is not True]:
            keys = self.path[0] if self.path else required
            raise self._mismatch(
                part, f", or pass optional={keys!r} to count a missing key as None"
            )
        self._gain(node, extra, part)
        return [contents.get(key) for key in self._node.keys], node.with_keys(contents)

    def _gain(self, node: MappingNode, keys: list[Any], part: Any) -> None:
        for key in keys:
            self.collectors.append(collector := Optional(*self.below(key)))
            for _ in self._nodes:
                collector.add(None, Context())
        self._node = node.with_keys([*node.keys, *keys])

    def _mismatch(self, part: Any, advice: str = "") -> ShapeError:
        difference = self._node.difference(part, self._model)
        return self.error(f"{difference}: nest every item in the same way{advice}")

    def taken(self, index: int) -> Any:
        node = self._nodes[index]
        parts = dict(zip(self._node.keys, self.collectors, strict=True))
        return node.build([parts[key].taken(index) for key in node.keys])

    def result(self) -> Any:
        node = self._node.joined(self._nodes, self.options.axis)
        return node.build([collector.result() for collector in self.collectors])


class _Recurrent(_Branch):
    """`Sequences`, whose steps and states have different numbers of rows."""

    def below(self, key: Any) -> tuple[KeyPath, Options]:
        return (*self.path, key), replace(self.options, only_columns=key == "state")

    def add(self, part: Any, context: Context) -> Collector | None:
        if isinstance(part, Sequences):
            context = chained.exact_context(part.steps, part._count_steps(), (*self.path, "steps"))
        return super().add(part, context)


class _OutBranch(_Branch):
    """A container of `out`, which is its own result once it is full."""

    def __init__(self, path: KeyPath, options: Options, node: Node, out: Any) -> None:
        super().__init__(path, options, node, "`out`")
        node.checks_attributes = False  # `out` keeps its own.
        self._out = out
        self._targets = dict(node.pairs(out))
        # What a TensorDict shows of its non-tensor entries is a copy, which is stored at the end.
        self._copies = node.non_tensors if isinstance(node, TensorDictNode) else []
        for key in self._copies:
            self._targets[key] = self._targets[key].astype(object)
        self.collectors = [plan_out(*self.below(key), part) for key, part in self._targets.items()]

    def add(self, part: Any, context: Context) -> Collector | None:
        if self.options.axis is not None or not lists.is_empty(part):
            return super().add(part, context)
        for collector in self.collectors:
            collector.add(None if isinstance(collector, Nothing) else part, context)
        self._nodes.append(self._node)
        return None

    def _take_none(self) -> Collector:
        raise self._mismatch(None)

    def _gain(self, node: MappingNode, keys: list[Any], part: Any) -> None:
        if keys:
            raise self._mismatch(part, ", and give `out` an object array for each optional key")

    def result(self) -> Any:
        parts = [collector.result() for collector in self.collectors]
        if not all(map(operator.is_, parts, self._targets.values())):
            return self._node.build(parts)
        if self._copies:
            filled = self._node.build(parts)
            self._out.update(filled.select(*self._copies))
        return self._out


class _NonEmpty(Listed):
    """Any part of `concat`. Those without rows are set aside, and change no shape or dtype."""

    def __init__(self, path: KeyPath, options: Options) -> None:
        super().__init__(path, options)
        self._inner: Collector | None = None
        self._count = 0
        self._skipped: list[int] = []

    def add(self, part: Any, context: Context) -> None:
        # Beside rows, `[]` is no empty rollout, but a container without columns.
        has_rows = bool(context.counts) and 0 not in context.counts
        if lists.is_empty(part) and not (has_rows and lists.is_list(part)):
            self._parts.append(private_copy(part))
            self._skipped.append(self._count)
        else:
            self._inner = self._inner or _plan_like(self.path, self.options, part)
            self._inner.add(part, context)
        self._count += 1

    def taken(self, index: int) -> Any:
        skipped = bisect(self._skipped, index)
        if self._inner is None or (skipped and self._skipped[skipped - 1] == index):
            return self._parts[skipped - 1]
        return self._inner.taken(index - skipped)

    def result(self) -> Any:
        if self._inner is None:
            return max(self._parts, key=lambda part: getattr(part, "ndim", 0))
        return self._inner.result()


class _Lists(Listed):
    """The lists and tuples of `concat`. Until the last item, they may hold rows or columns."""

    def __init__(self, path: KeyPath, options: Options) -> None:
        super().__init__(path, options)
        self._may_be = chained.Readings(rows=True, columns=True)
        self._columns: Collector | None = None

    def add(self, part: Any, context: Context) -> None:
        if not isinstance(part, list | tuple):
            kind = type(self._parts[0]).__name__
            raise self.error(f"is {describe(part)}, but a {kind} in item 0: make the items agree")
        rows, columns = map(operator.and_, self._may_be, context.readings(part, self.path))
        if not (rows or columns):
            raise self.error(
                f"is {describe(part)}, and no reading of it gives the leaves of each item the same "
                f"rows. {context.reader.advice()}"
            )
        part = private_tree(part)
        if columns:
            try:
                self._add_columns(part, context)
            except ShapeError:
                if not rows:
                    raise
                columns = False
        self._parts.append(part)
        self._may_be = chained.Readings(rows, columns)

    def _add_columns(self, part: Sequence[Any], context: Context) -> None:
        if self._columns is None:
            options = replace(self.options, borrow=True)
            self._columns = _plan_branch(self.path, options, SequenceNode(part), part)
        self._columns.add(part, context)

    def result(self) -> Any:
        first = self._parts[0]
        if not self._may_be.columns:
            return SequenceNode(first).build(list(chain.from_iterable(self._parts)))
        if self._may_be.rows and first:
            raise lists.Reader().two_readings(first, self.path)
        assert self._columns is not None
        return self._columns.result()
