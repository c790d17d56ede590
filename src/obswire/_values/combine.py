"""`stack` and `concat` on the general path alone, which needs neither the codec nor Ray."""

from collections.abc import Iterable
from typing import Any

from obswire._values.joiner import Joiner
from obswire._values.lent import Lent
from obswire._values.optional import key_tree


def stack(items: Iterable[Any], *, optional: Any = None) -> Any:
    """What `ow.stack` gives."""
    borrow = type(items) in (list, tuple)
    return join_rest(Joiner(axis=0, optional=key_tree(optional), borrow=borrow), items)


def join_rest(joiner: Joiner, items: Iterable[Any]) -> Any:
    """The result of `joiner`, once it has taken `items` too. Any error gets `consumed`."""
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
        item, items = None, ()  # A traceback must not keep a channel's iterator, or its batch.
        raise
    return joiner.finish()
