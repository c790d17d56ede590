"""Walking a nested value once, where there is no `TreeSpec` to keep; and writing key paths.

containers.py says which classes are containers. Everything else is a leaf.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from obswire._tree.arrays import SCALARS, private_copy
from obswire._tree.containers import node_class as node_class
from obswire._tree.containers import node_of as node_of
from obswire._tree.nodes import Attribute as Attribute
from obswire._tree.nodes import Form as Form
from obswire._tree.nodes import Node as Node
from obswire._tree.nodes import key_difference as key_difference

KeyPath = tuple[object, ...]


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The `(key, child)` pairs of a container, in order, or None for a leaf."""
    make = node_class(value.__class__)
    return None if make is None else make.pairs(value)


def is_flat(value: Any) -> bool:
    """Whether `value` is a list or a dict of Python's scalars, which a walk need not enter."""
    kind = type(value)
    if kind is not dict and kind is not list:
        return False
    return SCALARS.issuperset(map(type, value.values() if kind is dict else value))


def leaves(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every leaf with its key path, depth first."""
    pairs = children(value)
    if pairs is None:
        yield path, value
    else:
        for key, child in pairs:
            yield from leaves(child, (*path, key))


def map_children(change: Callable[[Any, Any], Any], value: Any) -> Any:
    """A new container like `value`, around `change(key, child)` for each of its children."""
    node = node_of(value)
    assert node is not None
    return node.build([change(key, child) for key, child in node.pairs(value)])


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """The same nesting in new containers, around `change(leaf)` for each leaf."""
    if type(value) is dict:
        return {key: map_leaves(change, child) for key, child in value.items()}
    if node_class(value.__class__) is None:
        return change(value)
    return map_children(lambda _, child: map_leaves(change, child), value)


def private_tree(value: Any) -> Any:
    """A copy of `value` that shares no container and no memory with it."""
    if is_flat(value):
        return value.copy()
    if type(value) is list:
        return list(map(private_tree, value))
    if type(value) is dict:
        return {key: private_tree(child) for key, child in value.items()}
    if node_class(value.__class__) is None:
        return private_copy(value)
    return map_children(lambda _, child: private_tree(child), value)


def format_path(path: Sequence[object], root: str = "value") -> str:
    """The expression that reaches a leaf, such as `value['obs'][0]`."""
    return root + "".join(f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in path)
