"""`stack` and `concat`, one item at a time."""

import operator
import traceback
from typing import Any

from obswire._errors import NoItems, ShapeError
from obswire._values.arrays import describe, private_copy
from obswire._values.branches import plan_new, plan_out
from obswire._values.collectors import Collector, Options
from obswire._values.old_lists import Rows, needs_rows, rows_beside_lists
from obswire._values.tree import map_leaves

_NO_ROWS: Rows = frozenset()


def checked_axis(axis: Any) -> int:
    """The `axis=` of a call that stacks, as an int."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"axis={axis!r} is {describe(axis)}: give an int")
    return operator.index(axis)


class Joiner:
    """Stacks values along `axis`, or concatenates them if `axis` is None.

    Each value is copied as it is added, unless `borrow` promises that all stay as they are until
    `finish`. An `out` that cannot be filled is refused at once.

        joiner = Joiner(axis=0)
        for batch in batches:
            joiner.add(batch.value)
        columns = joiner.finish()
    """

    def __init__(self, *, axis: int | None, out: Any = None, borrow: bool = False) -> None:
        self.count = 0
        self._options = Options(axis, borrow)
        self._needs_rows = False
        self._out = out
        self._root: Collector | None = None if out is None else plan_out((), self._options, out)
        self._is_torn = False
        """Whether some collectors may hold a part of a value that was refused."""

    def add(self, value: Any) -> None:
        """Take the next value. After an error, all is as if it had not been offered.

        Raises:
            ShapeError: It does not fit the earlier values or `out`. Like any other error from
                here, this has copies of those values and of this one in `consumed`.
        """
        try:
            if self._is_torn:
                self._mend()
            root = self._root
            if root is None:
                root = self._root = plan_new((), self._options, value)
                self._needs_rows = self._options.axis is None and needs_rows(value)
            wider = root.add(value, rows_beside_lists(value) if self._needs_rows else _NO_ROWS)
            if wider is not None:
                self._root = wider
            self.count += 1
        except BaseException as error:
            self._is_torn = True
            if isinstance(error, ShapeError):
                error.args = (f"item {self.count}: {error}",)
            self.attach_consumed(error, value)
            value = root = None  # The error may live long, and must not keep a view alive.
            raise

    def finish(self) -> Any:
        """The values, joined. Raises `NoItems` if there are none."""
        try:
            if self._is_torn:
                self._mend()
            if self._root is None or self.count == 0:
                raise NoItems(
                    "there are no items to join: at least one is needed. If they come from a "
                    "channel, it is closed and all its messages were received."
                )
            return self._root.result()
        except BaseException as error:
            self.attach_consumed(error)
            raise

    def taken(self) -> list[Any]:
        """Private copies of the values so far."""
        return [map_leaves(private_copy, value) for value in self._values()]

    def attach_consumed(self, error: BaseException, *pending: Any) -> None:
        """Give `error` copies of the values so far and of `pending`, so that none is lost."""
        vars(error)["consumed"] = self.taken() + [_copy_if_possible(value) for value in pending]
        traceback.clear_frames(error.__traceback__)  # Frames that have ended may hold views.

    def _values(self) -> list[Any]:
        return [] if self._root is None else [self._root.taken(i) for i in range(self.count)]

    def _mend(self) -> None:
        whole = Joiner(axis=self._options.axis, out=self._out, borrow=self._options.borrow)
        for value in self._values():
            whole.add(value)
        self._root, self._is_torn = whole._root, False


def _copy_if_possible(value: Any) -> Any:
    """A value that was refused because it cannot be copied is handed back itself."""
    try:
        return map_leaves(private_copy, value)
    except Exception:
        return value
