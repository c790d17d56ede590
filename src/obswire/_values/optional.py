"""The `optional=` of the calls that stack: the keys under which a missing key counts as None."""

from typing import Any, Literal, TypeAlias

from obswire._values.tree import Node

KeyTree: TypeAlias = "dict[Any, KeyTree] | Literal[True] | None"
"""Which parts of a value were named: all of it, none of it, or some under each of these keys."""


def key_tree(keys: Any, option: str = "optional") -> KeyTree:
    """The tree for a key or a list of keys. A tuple is a path, or else a key that is a tuple."""
    if keys is None:
        return None
    tree: KeyTree = None
    for key in keys if isinstance(keys, list | set | frozenset) else [keys]:
        try:
            hash(key)
        except TypeError:
            raise TypeError(
                f"{option}={keys!r} must be a key, a tuple that leads to one, or a list of those"
            ) from None
        tree = _with_path(tree, (key,))
        if isinstance(key, tuple):
            tree = _with_path(tree, key)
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
