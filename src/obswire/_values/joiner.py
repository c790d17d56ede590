"""The general path of `stack` and `concat`, which takes any values, one at a time."""

import operator
import traceback
from typing import Any

from obswire._errors import NoItems, ShapeError
from obswire._values.arrays import describe
from obswire._values.branches import plan_new, plan_out
from obswire._values.chained import Context, context_of
from obswire._values.collectors import Collector, Options
from obswire._values.optional import KeyTree
from obswire._values.tree import private_tree

_NO_CONTEXT = Context()


def checked_axis(axis: Any) -> int:
    """The `axis=` of a call that stacks, as an int."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"axis={axis!r} is {describe(axis)}: give an int")
    return operator.index(axis)


class Joiner:
    """Stacks any values along `axis`, or concatenates them if `axis` is None.

    Each value is copied as it is added, unless `borrow` promises that all stay as they are until
    `finish`. An `out` that cannot be filled is refused at once. After an error it is of no use.

        joiner = Joiner(axis=0)
        for batch in batches:
            joiner.add(batch.value)
        columns = joiner.finish()
    """

    def __init__(
        self,
        *,
        axis: int | None,
        out: Any = None,
        optional: KeyTree = None,
        borrow: bool = False,
        only_columns: bool = False,
    ) -> None:
        self.count = 0
        self._options = Options(axis, borrow, optional, only_columns)
        self._root: Collector | None = None if out is None else plan_out((), self._options, out)

    def add(self, value: Any) -> None:
        """Take the next value.

        Raises:
            ShapeError: It does not fit the earlier values or `out`. Like any other error from
                here, this has copies of those values and of this one in `consumed`.
        """
        try:
            context = context_of(value) if self._options.axis is None else _NO_CONTEXT
            self._root = self._root or plan_new((), self._options, value)
            self._root = self._root.add(value, context) or self._root
            self.count += 1
        except BaseException as error:
            if isinstance(error, ShapeError):
                error.args = (f"item {self.count}: {error}",)
            self.attach_consumed(error, value)
            value = None  # The error may live long, and must not keep a view alive.
            raise

    def finish(self) -> Any:
        """The values, joined. Raises `NoItems` if there are none."""
        try:
            if self._root is None or self.count == 0:
                raise NoItems(
                    "there are no items to join: at least one is needed. If they come from a "
                    "channel, it is closed and all its messages were received."
                )
            return self._root.result()
        except BaseException as error:
            self.attach_consumed(error)
            raise

    def attach_consumed(self, error: BaseException, *pending: Any) -> None:
        """Give `error` copies of the values so far and of `pending`, so that none is lost."""
        taken = [] if self._root is None else map(self._root.taken, range(self.count))
        vars(error)["consumed"] = [_copy_if_possible(value) for value in (*taken, *pending)]
        traceback.clear_frames(error.__traceback__)  # Frames that have ended may hold views.


def _copy_if_possible(value: Any) -> Any:
    """A value that was refused because it cannot be copied is handed back itself."""
    try:
        return private_tree(value)
    except Exception:
        return value
