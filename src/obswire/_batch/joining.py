"""`stack` and `concat`: one private value from many."""

import operator
from collections.abc import Iterable
from typing import Any

from obswire._batch.lent import Lent
from obswire._batch.native import Stacker
from obswire._batch.sequences import Sequences
from obswire._tree.arrays import describe
from obswire._tree.optional import key_tree
from obswire._tree.tree import Form, node_class


def stack(
    items: Iterable[Any],
    *,
    axis: int = 0,
    out: Any = None,
    optional: Any = None,
    ragged: Any = None,
) -> Any:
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
        >>> ow.stack([{"info": {}}, {"info": {"score": 7}}], optional="info")
        {'info': {'score': array([None, 7], dtype=object)}}

    Args:
        axis: Where the new axis goes, as in `np.stack`. Scalars give a 1-d array whatever it is.
        out: Arrays or tensors to fill, nested like an item; each byte is then copied once. The
            result is `out`, or views of its first rows if the items end before it is full.
        optional: A key, a tuple that leads to one, or a list of those. At and under these, a key
            that an item lacks counts as None.
        ragged: Keys, as for `optional`, whose parts may differ in length. Each is laid end to end
            as a `Sequences`, whatever `axis` is. `out` has None for them.

    Raises:
        ShapeError: The items do not fit each other or `out`. This error, and any that the
            iterable raises, has private copies of the items taken in `consumed`.
        Closed: There are no items, as at the end of a channel. This is a `ShapeError` too.
    """
    try:
        keys = None if optional is None else key_tree(optional)
        uneven = None if ragged is None else key_tree(ragged, "ragged")
        return Stacker(checked_axis(axis), out, keys, uneven).join(_checked_items(items))
    finally:
        del items  # A traceback must not keep a channel's iterator, and so its batch, alive.


def concat(items: Iterable[Any], axis: int = 0, *, out: Any = None) -> Any:
    """One value whose every leaf is the items' leaves, end to end along `axis`.

    Along axis 0, `Sequences` give one `Sequences`, lists of rewards or infos give one list, and a
    part without rows changes no shape or dtype. Along any other, each list is a container. All
    that `stack` says about copies, dtypes, `out` and errors holds here too.

    Example:
        >>> ow.concat([{"reward": np.zeros(100)}, {"reward": np.zeros(28)}])["reward"].shape
        (128,)
        >>> ow.concat([np.zeros((100, 8, 4))] * 2, axis=1).shape  # time-major rollouts
        (100, 16, 4)
    """
    try:
        return Stacker(checked_axis(axis), out, is_concat=True).join(_checked_items(items))
    finally:
        del items  # See `stack`.


def concat_columns(items: list[Any]) -> Any:
    """`concat` for batches whose lists are known to be containers, such as a replay's draws."""
    return Stacker(0, is_concat=True, only_columns=True).join(items)


def checked_axis(axis: Any) -> int:
    """The `axis=` of a call that stacks, as an int."""
    if type(axis) is bool or not hasattr(axis, "__index__"):
        raise TypeError(f"axis={axis!r} is {describe(axis)}: give an int")
    return operator.index(axis)


def _checked_items(items: Iterable[Any]) -> Iterable[Any]:
    if type(items) is not list:
        container = node_class(items.__class__)
        if (container and container.form is Form.MAPPING) or isinstance(items, (Lent, Sequences)):
            raise TypeError(f"items is {describe(items)}: give an iterable of batches or values")
    return items
