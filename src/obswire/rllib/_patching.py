"""Replacing the methods of one object for a while."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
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


def inherits(target: Any, owner: type, *methods: str) -> bool:
    """Whether `target` has `methods` as `owner` defines them, with no override."""
    # In an actor, Ray has wrapped each method of the class.
    return isinstance(target, owner) and all(
        name not in vars(target)
        and inspect.unwrap(getattr(type(target), name)) is inspect.unwrap(getattr(owner, name))
        for name in methods
    )
