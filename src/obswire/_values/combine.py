"""`stack` and `concat`: one private value from many messages."""

from collections.abc import Iterable
from typing import Any

from obswire._values.arrays import describe
from obswire._values.joiner import Joiner, checked_axis
from obswire._values.lent import Lent
from obswire._values.nodes import Form
from obswire._values.sequences import Sequences
from obswire._values.tree import node_class


def stack(items: Iterable[Any], *, axis: int = 0, out: Any = None) -> Any:
    """One value whose every leaf has a new axis, with an entry for each item.

    Items are batches or plain values with the same keys and shapes. Each is copied before the
    next is asked for, so `stack(islice(channel, 32))` is safe and holds nothing afterwards.
    Dtypes promote as in numpy, unless a value would change. The result shares no memory with the
    items.

    Example:
        >>> ow.stack([{"obs": np.zeros(4), "reward": 1.0}] * 32)["obs"].shape
        (32, 4)
        >>> ow.stack([np.zeros((100, 4))] * 8, axis=1).shape  # 8 rollouts, time-major
        (100, 8, 4)

    Args:
        axis: Where the new axis goes, as in `np.stack`. Scalars give a 1-d array whatever it is.
        out: Arrays or tensors to fill, nested like an item; each byte is then copied once. The
            result is `out`, or views of its first rows if the items end before it is full.

    Raises:
        ShapeError: The items do not fit each other or `out`. This error, and any that the
            iterable raises, has private copies of the items taken in `consumed`.
        Closed: There are no items, as at the end of a channel. This is a `ShapeError` too.
    """
    try:
        return _combine(items, checked_axis(axis), out)
    finally:
        del items  # A traceback must not keep a channel's iterator, and so its batch, alive.


def concat(items: Iterable[Any], *, out: Any = None) -> Any:
    """One value whose every leaf is the items' leaves, end to end along their first axis.

    `Sequences` give one `Sequences`, and lists of rewards or infos give one list. All that
    `stack` says about copies, dtypes, `out` and errors holds here too.

    Example:
        >>> ow.concat([{"reward": np.zeros(100)}, {"reward": np.zeros(28)}])["reward"].shape
        (128,)
    """
    try:
        return _combine(items, None, out)
    finally:
        del items  # See `stack`.


def _combine(items: Iterable[Any], axis: int | None, out: Any) -> Any:
    container = node_class(items.__class__)
    is_one_value = container and container.form is Form.MAPPING
    if is_one_value or isinstance(items, Lent | Sequences):
        raise TypeError(f"items is {describe(items)}: give an iterable of batches or values")
    joiner = Joiner(axis=axis, out=out, borrow=type(items) in (list, tuple))
    is_adding = False
    try:
        for item in items:
            if isinstance(item, Lent):
                item = item.value
            is_adding = True
            joiner.add(item)
            is_adding = False
            item = None  # With no view left, the channel frees the block as it moves on.
    except BaseException as error:
        if not is_adding:
            joiner.attach_consumed(error)
        item, items = None, ()  # See `stack`.
        raise
    return joiner.finish()
