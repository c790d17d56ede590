"""How options such as `optional=` name parts of a value: by a key, a tuple that leads to one, or
a list of those."""

from typing import Any, Literal, TypeAlias

from obswire._tree.tree import KeyPath, Node

KeyTree: TypeAlias = "dict[Any, KeyTree] | Literal[True] | None"
"""Which parts of a value were named: all of it, none of it, or some under each of these keys."""


def key_list(keys: Any, option: str) -> list[Any]:
    """What was given for `option`, as a list of keys and paths."""
    found = (
        [] if keys is None else list(keys) if isinstance(keys, list | set | frozenset) else [keys]
    )
    try:
        hash(tuple(found))
    except TypeError:
        raise TypeError(
            f"{option}={keys!r} must be a key, a tuple that leads to one, or a list of those"
        ) from None
    return found


def readings(key: Any) -> list[KeyPath]:
    """The paths that `key` may stand for. A tuple is a path, or else a key that is a tuple."""
    return [(key,), key] if isinstance(key, tuple) and key else [(key,)]


def key_tree(keys: Any, option: str = "optional") -> KeyTree:
    tree: KeyTree = None
    for key in key_list(keys, option):
        for path in [()] if key == () else readings(key):  # The empty path is the whole value.
            tree = _with_path(tree, path)
    return tree


def _with_path(tree: KeyTree, path: tuple[Any, ...]) -> KeyTree:
    if tree is True or not path:
        return True
    return (tree or {}) | {path[0]: _with_path((tree or {}).get(path[0]), path[1:])}


def below(tree: KeyTree, key: Any, node: Node | None = None) -> KeyTree:
    """The tree for the child at `key`. With its `node`, a field may go by name or by position."""
    if not isinstance(tree, dict):
        return tree
    if key in tree or node is None or key not in node.keys:
        return tree.get(key)
    position = node.keys.index(key)
    return next((part for name, part in tree.items() if node.index(name) == position), None)
