"""`stack` and `concat`: one private value from many messages."""

import traceback
from collections.abc import Iterable, Mapping
from typing import Any

from obswire._errors import ShapeError
from obswire._values.arrays import describe, lists_steps, private_copy
from obswire._values.collectors import Collector, Gathered, Lists, Nothing, Written
from obswire._values.lent import Lent
from obswire._values.sequences import Sequences
from obswire._values.tree import (
    KeyPath,
    children,
    default_factory,
    key_difference,
    map_leaves,
    rebuild,
)


def stack(items: Iterable[Any], *, out: Any = None) -> Any:
    """One value whose every leaf has a new first axis, with a row for each item.

    Items are batches or plain values with the same keys and shapes. Each is copied before the
    next is asked for, so `stack(islice(channel, 32))` is safe and holds nothing afterwards.
    Dtypes promote as in numpy. The result shares no memory with the items.

    Args:
        out: Arrays or tensors to fill, nested like an item; each byte is then copied once. The
            result is `out`, or views of its first rows if the items end before it is full.

    Raises:
        ShapeError: There are no items, or they do not fit each other or `out`. This error, and
            any that the iterable raises, has private copies of the items taken in `consumed`.
    """
    try:
        return _combine(items, out, stacking=True)
    finally:
        del items  # A traceback must not keep a channel's iterator, and so its batch, alive.


def concat(items: Iterable[Any], *, out: Any = None) -> Any:
    """One value whose every leaf is the items' leaves, end to end along their first axis.

    `Sequences` give one `Sequences`, and lists of rewards or infos give one list. All that
    `stack` says about copies, dtypes, `out` and errors holds here too.
    """
    try:
        return _combine(items, out, stacking=False)
    finally:
        del items  # As in `stack`.


def _combine(items: Iterable[Any], out: Any, *, stacking: bool) -> Any:
    if isinstance(items, Lent | Mapping | Sequences):
        raise TypeError(f"items is {describe(items)}: give an iterable of batches or values")
    root = None if out is None else _plan_out(out, (), stacking=stacking)
    borrow = type(items) in (list, tuple)
    count = 0
    pending: list[Any] = []  # The item that is taken but not yet copied.
    try:
        for item in items:
            pending.append(item.value if isinstance(item, Lent) else item)
            del item  # With no view left, the channel frees the block as it moves on.
            if root is None:
                root = _plan_new(pending[0], (), stacking=stacking, borrow=borrow)
            root.add(pending[0])
            pending.clear()
            count += 1
        if root is None or count == 0:
            raise ShapeError("there are no items to join: at least one is needed")
        return root.result()
    except Exception as error:
        if pending and isinstance(error, ShapeError):
            error.args = (f"item {count}: {error}",)
        taken = [] if root is None else [root.taken(index) for index in range(count)]
        vars(error)["consumed"] = map_leaves(private_copy, taken + pending)
        # The error may live long, and the frames that it refers to hold views.
        traceback.clear_frames(error.__traceback__)
        del items, root, taken, pending
        raise


def _plan_new(first: Any, path: KeyPath, *, stacking: bool, borrow: bool) -> Collector:
    """The collector for items that are nested like `first`."""
    if not stacking and first is None:
        return Nothing(path)
    if not stacking and lists_steps(first):
        return Lists(path)
    parts = _parts(first, stacking=stacking)
    if parts is None:
        return Gathered(path, first, stacking=stacking, borrow=borrow)
    collectors = {
        key: _plan_new(part, (*path, key), stacking=stacking, borrow=borrow) for key, part in parts
    }
    return _Branch(path, first, collectors, "item 0")


def _plan_out(out: Any, path: KeyPath, *, stacking: bool) -> Collector:
    """The collector that fills `out`."""
    if out is None:
        return Nothing(path)
    parts = _parts(out, stacking=stacking)
    if parts is None:
        return Written(path, out, stacking=stacking)
    collectors = {key: _plan_out(part, (*path, key), stacking=stacking) for key, part in parts}
    return _OutBranch(path, out, collectors)


def _parts(node: Any, *, stacking: bool) -> Iterable[tuple[Any, Any]] | None:
    if stacking and isinstance(node, Sequences):
        raise ShapeError("Sequences are batches already, and cannot be stacked: use concat")
    return children(node)


class _Branch(Collector):
    """A container, which hands each of its parts to a collector."""

    def __init__(
        self, path: KeyPath, like: Any, collectors: dict[Any, Collector], model: str
    ) -> None:
        """`model` says in errors where `like` came from. No reference to `like` is kept."""
        super().__init__(path)
        self._collectors = collectors
        self._model = model
        self._kind = type(like)
        self._factory = default_factory(like)
        self._family: Any = next(
            family for family in (Mapping, list | tuple, self._kind) if isinstance(like, family)
        )
        self._is_positional = isinstance(like, list | tuple)

    def add(self, part: Any) -> None:
        if type(part) is not self._kind and not isinstance(part, self._family):
            raise self._other_container(part)
        if self._is_positional:
            if len(part) != len(self._collectors):
                raise self._other_container(part)
        else:
            if type(part) is not dict:
                part = dict(children(part) or ())
            if part.keys() != self._collectors.keys():
                raise self._other_keys(part)
        for key, collector in self._collectors.items():
            collector.add(part[key])

    def taken(self, index: int) -> Any:
        return self._build({key: each.taken(index) for key, each in self._collectors.items()})

    def result(self) -> Any:
        return self._build({key: each.result() for key, each in self._collectors.items()})

    def _build(self, parts: dict[Any, Any]) -> Any:
        return rebuild(self._kind, parts, self._factory)

    def _other_container(self, part: Any) -> ShapeError:
        size = f" of length {len(self._collectors)}" if self._is_positional else ""
        return self.error(
            f"is {describe(part)}, but {self._model} has a {self._kind.__name__}{size} there: "
            "nest every item in the same way"
        )

    def _other_keys(self, part: Any) -> ShapeError:
        problem = key_difference(part, self._collectors)
        return self.error(f"{problem}, compared with {self._model}: give every item the same keys")


class _OutBranch(_Branch):
    """A container of `out`, which is its own result once it is full."""

    def __init__(self, path: KeyPath, out: Any, collectors: dict[Any, Collector]) -> None:
        super().__init__(path, out, collectors, "`out`")
        self._out = out

    def _build(self, parts: dict[Any, Any]) -> Any:
        is_full = all(parts[key] is own for key, own in children(self._out) or ())
        return self._out if is_full else super()._build(parts)
