"""Replacing the methods of one object for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def shadowing(target: Any, **attributes: Any) -> Iterator[None]:
    """Give `target` these attributes within the block. Its class is left as it is."""
    own = vars(target)
    hidden = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(hidden)


def inherits(target: Any, owner: type, method: str) -> bool:
    """Whether `target` has `method` as `owner` defines it, with no override."""
    return getattr(type(target), method, None) is getattr(owner, method)
