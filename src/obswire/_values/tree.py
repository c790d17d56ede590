"""Nested values: mappings, lists, tuples and dataclasses are containers; all else is a leaf."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

KeyPath = tuple[object, ...]


class Attribute(str):
    """A step of a key path that is written `.name`."""


def format_path(path: Sequence[object], root: str = "value") -> str:
    """The expression that reaches a leaf, such as `value['obs'][0]`."""
    return root + "".join(f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in path)


def key_difference(found: Collection[Any], expected: Collection[Any]) -> str:
    """How a mapping's keys differ, as in "lacks the keys ['a'] and has the extra keys ['b']"."""
    missing = [key for key in expected if key not in found]
    extra = [key for key in found if key not in expected]
    problems = [f"lacks the keys {missing}"] if missing else []
    problems += [f"has the extra keys {extra}"] if extra else []
    return " and ".join(problems)


def children(node: object) -> Iterable[tuple[Any, Any]] | None:
    """The `(key, child)` pairs of a container, in order, or None for a leaf."""
    if isinstance(node, list | tuple):
        return enumerate(node)
    if isinstance(node, Mapping):
        return node.items()
    if dataclasses.is_dataclass(kind := type(node)):
        names = [field.name for field in dataclasses.fields(kind) if hasattr(node, field.name)]
        names += [name for name in getattr(node, "__dict__", ()) if name not in names]
        return [(Attribute(name), getattr(node, name)) for name in names]
    return None


def default_factory(node: object) -> Any:
    """What `rebuild` needs to know about `node` beside its type."""
    return node.default_factory if isinstance(node, defaultdict) else None


def rebuild(kind: type, parts: dict[Any, Any], factory: Any = None) -> Any:
    """A container of type `kind` whose `children` are `parts`; `factory` is for a `defaultdict`.

    A subclass that cannot be made from its contents alone gives way to its built-in base.
    """
    if not issubclass(kind, Mapping | list | tuple):
        record: Any = object.__new__(kind)  # As in unpickling, `__init__` does not run again.
        for name, part in parts.items():
            object.__setattr__(record, str(name), part)
        return record
    if issubclass(kind, defaultdict):
        return defaultdict(factory, parts)
    contents: Any = parts
    if not issubclass(kind, Mapping):
        contents = (list if issubclass(kind, list) else tuple)(parts.values())
    if kind is not type(contents):
        with suppress(Exception):
            make: Any = getattr(kind, "_make", kind)
            made = make(contents)
            if dict(children(made) or ()).keys() == parts.keys():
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


def map_children(change: Callable[[Any], Any], node: Any) -> Any:
    """A new container of the same type and key order, around `change(child)` for each child."""
    parts = {key: change(child) for key, child in children(node) or ()}
    return rebuild(type(node), parts, default_factory(node))


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """The same nesting in new containers, around `change(leaf)` for each leaf."""
    if children(value) is None:
        return change(value)
    return map_children(lambda child: map_leaves(change, child), value)
