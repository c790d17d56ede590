"""The containers of `stack` and `concat`, and the choice of a collector for each of their parts."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from obswire._errors import ShapeError
from obswire._values import old_lists as lists
from obswire._values.arrays import describe, is_jagged, private_copy
from obswire._values.collectors import (
    Collector,
    Gathered,
    Jagged,
    Listed,
    Nothing,
    Optional,
    Options,
)
from obswire._values.old_lists import Reading, Rows
from obswire._values.sequences import Sequences
from obswire._values.tensordicts import TensorDictNode
from obswire._values.tree import KeyPath, Node, map_leaves, node_class, node_of
from obswire._values.uniform import stacking_collector
from obswire._values.written import Written


def plan_new(path: KeyPath, options: Options, first: Any) -> Collector:
    """The collector for items that are nested like `first`."""
    is_stacking = options.axis is not None
    if first is None:
        return Optional(path, options) if is_stacking else Nothing(path, options)
    if not is_stacking and isinstance(first, list):
        return _Lists(path, options, first)
    if (node := node_of(first)) is not None:
        return _plan_branch(path, options, node, first)
    if is_stacking:
        return stacking_collector(path, options, first)
    return Jagged(path, options) if is_jagged(first) else Gathered(path, options, first)


def _plan_branch(path: KeyPath, options: Options, node: Node, first: Any) -> Collector:
    kind = _Recurrent if isinstance(first, Sequences) else _Batches if node.is_batch else _Branch
    branch = kind(path, options, node, "item 0")
    options = replace(options, in_sequences=True) if kind is _Recurrent else options
    branch.collectors = [plan_new((*path, key), options, part) for key, part in node.pairs(first)]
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
        self._node = node
        self._model = model
        self._count = 0

    def add(self, part: Any, rows: Rows) -> Collector | None:
        parts = self._node.parts(part)
        if parts is None:
            return self._take_other(part)
        index = 0
        for collector in self.collectors:
            if (wider := collector.add(parts[index], rows)) is not None:
                self.collectors[index] = wider
            index += 1  # noqa: SIM113  This loop is hot, and `enumerate` is slower.
        self._count += 1
        return None

    def _take_other(self, part: Any) -> Collector:
        if part is None and self.options.axis is not None:
            return self.hand_over(Optional(self.path, self.options), self._count, part)
        raise self._mismatch(part)

    def _mismatch(self, part: Any) -> ShapeError:
        difference = self._node.difference(part, self._model)
        return self.error(f"{difference}: nest every item in the same way")

    def taken(self, index: int) -> Any:
        return self._node.build([collector.taken(index) for collector in self.collectors])

    def result(self) -> Any:
        return self._node.build([collector.result() for collector in self.collectors])


class _Batches(_Branch):
    """TensorDicts or RLlib's batches, each of which has its own count of rows."""

    def __init__(self, path: KeyPath, options: Options, node: Node, model: str) -> None:
        super().__init__(path, options, node, model)
        self._nodes: list[Node] = []
        if isinstance(node, TensorDictNode) and not 0 <= (options.axis or 0) <= len(
            node.batch_size
        ):
            raise self.error(
                f"has batch size {list(node.batch_size)}, so it cannot be stacked along axis "
                f"{options.axis}: choose an axis from 0 to {len(node.batch_size)}"
            )

    def add(self, part: Any, rows: Rows) -> Collector | None:
        wider = super().add(part, rows)
        if (make := node_class(part.__class__)) is type(self._node):
            self._nodes.append(make(part))
        return wider

    def taken(self, index: int) -> Any:
        node = self._nodes[index] if len(self._nodes) == self._count else self._node
        parts = dict(zip(self._node.keys, self.collectors, strict=True))
        return node.build([parts[key].taken(index) for key in node.keys])

    def result(self) -> Any:
        node = self._node.joined(self._nodes, self.options.axis)
        return node.build([collector.result() for collector in self.collectors])


class _Recurrent(_Branch):
    """`Sequences`, whose steps and states have different numbers of rows."""

    def add(self, part: Any, rows: Rows) -> None:
        if (parts := self._node.parts(part)) is None:
            raise self._mismatch(part)
        steps, sequences = part._counts()
        for key, collector, each in zip(self._node.keys, self.collectors, parts, strict=True):
            collector.add(each, {steps if key == "steps" else sequences})


class _OutBranch(_Branch):
    """A container of `out`, which is its own result once it is full."""

    def __init__(self, path: KeyPath, options: Options, node: Node, out: Any) -> None:
        super().__init__(path, options, node, "`out`")
        self._out = out
        self._targets = dict(node.pairs(out))
        # What a TensorDict shows of its non-tensor entries is a copy, which is stored at the end.
        self._copies = node.non_tensors if isinstance(node, TensorDictNode) else []
        for key in self._copies:
            self._targets[key] = self._targets[key].astype(object)
        self.collectors = [
            plan_out((*path, key), options, target) for key, target in self._targets.items()
        ]

    def _take_other(self, part: Any) -> Collector:
        raise self._mismatch(part)

    def result(self) -> Any:
        parts = [collector.result() for collector in self.collectors]
        if not all(map(operator.is_, parts, self._targets.values())):
            return self._node.build(parts)
        if self._copies:
            filled = self._node.build(parts)
            self._out.update(filled.select(*self._copies))
        return self._out


class _Lists(Listed):
    """The lists of `concat`. Until the last item has come, they may be columns or containers."""

    def __init__(self, path: KeyPath, options: Options, first: list[Any]) -> None:
        super().__init__(path, options)
        self._rows: list[Rows] = []
        self._container: Collector | None = None
        """What the lists give as containers, for as long as they can be read so."""
        self._first_node = None if lists.is_plainly_column(first, path) else node_of(first)

    def add(self, part: Any, rows: Rows) -> None:
        is_container = self._first_node is not None and isinstance(part, tuple)
        if not (isinstance(part, list) or is_container):
            raise self.error(f"is {describe(part)}, but a list in item 0: make the items agree")
        part = map_leaves(private_copy, part)
        self._parts.append(part)
        self._rows.append(rows)
        if self._first_node is None:
            return
        try:
            if self._container is None:
                options = replace(self.options, borrow=True)
                self._container = _plan_branch(self.path, options, self._first_node, part)
            self._container.add(part, rows)
        except ShapeError:
            if is_container or not lists.may_be_column(self._lists(), self.path):
                raise
            self._first_node = self._container = None

    def _lists(self) -> Sequence[tuple[list[Any], Rows]]:
        return list(zip(self._parts, self._rows, strict=True))

    def result(self) -> Any:
        if self._container is not None:
            reading = Reading.CONTAINER
            if all(isinstance(part, list) for part in self._parts):
                reading = lists.read(self._lists(), self.path, strict=self.options.in_sequences)
            if reading is Reading.UNSURE:
                lists.warn_unsure(self.path)
            if reading is not Reading.COLUMN:
                return self._container.result()
        return list(chain.from_iterable(self._parts))
