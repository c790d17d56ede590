"""Nested values: mappings, lists and tuples are containers, and everything else is a leaf."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

KeyPath = tuple[object, ...]


class Attribute(str):
    """A step of a key path that is written `.name`."""


def format_path(path: Sequence[object], root: str = "value") -> str:
    """The expression that reaches a leaf, such as `value['obs'][0]`."""
    return root + "".join(f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in path)


def children(node: object) -> Iterable[tuple[Any, Any]] | None:
    """The `(key, child)` pairs of a container, in order, or None for a leaf."""
    if isinstance(node, list | tuple):
        return enumerate(node)
    if isinstance(node, Mapping):
        return node.items()
    return None


def rebuild(kind: type, keys: Iterable[Any], values: list[Any], like: object = None) -> Any:
    """A container of type `kind`; `like` lends a `defaultdict` its factory.

    A subclass that cannot be made from its contents alone gives way to its built-in base.
    """
    contents: Any
    if issubclass(kind, Mapping):
        contents = dict(zip(keys, values, strict=True))
    else:
        contents = values if issubclass(kind, list) else tuple(values)
    if kind is type(contents):
        return contents
    if isinstance(like, defaultdict):
        return defaultdict(like.default_factory, contents)
    with suppress(TypeError, ValueError):
        made = getattr(kind, "_make", kind)(contents)
        if len(made) == len(contents):
            return made
    return contents


def leaves(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every leaf with its key path, depth first."""
    pairs = children(value)
    if pairs is None:
        yield path, value
    else:
        for key, child in pairs:
            yield from leaves(child, (*path, key))


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """New containers of the same types and key order, around `change(leaf)` for each leaf."""
    pairs = children(value)
    if pairs is None:
        return change(value)
    changed = {key: map_leaves(change, child) for key, child in pairs}
    return rebuild(type(value), changed, list(changed.values()), value)
