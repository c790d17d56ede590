"""How a buffer's steps are nested: learning that from steps, and finding a key's part."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from obswire._errors import ShapeError
from obswire._replay.native import Structure, is_object_column
from obswire._replay.settings import PartSettings
from obswire._tree.arrays import describe
from obswire._tree.nodes import KeyedNode, MappingNode
from obswire._tree.optional import readings
from obswire._tree.tree import Attribute, Form, KeyPath, Node, format_path, node_class, node_of

FLAG = Attribute("<has data>")
"""The last key in the path of a nullable part's column of flags."""


class Merger(NamedTuple):
    """Extends structures so that they take one more value, which errors call `name`.

    Attributes:
        on_leaf: Is given the path and settings of each leaf, the leaf, and whether it has rows.
        on_rows: Is given the path and length of each object array that is taken apart.
    """

    name: str
    on_leaf: Callable[[KeyPath, PartSettings, Any, bool], None] = lambda *_: None
    on_rows: Callable[[KeyPath, int], None] = lambda *_: None

    def merge(
        self,
        part: Structure | None,
        settings: PartSettings,
        value: Any,
        path: KeyPath,
        batched: bool,
    ) -> Structure:
        """`part` itself if it takes `value`. With None for `part`, this is the first value."""
        if batched and is_object_column(value):
            self.on_rows(path, len(value))
            for entry in value:
                part = self.merge(part, settings, entry, path, False)
            return part or Structure(settings, is_null=True)
        if value is None:
            if part is None:
                return Structure(settings, is_null=True)
            return part if part.takes_none else as_nullable(part)
        known = None if part is None or part.is_null else part
        if known is not None and known.node is not None:
            node, children = self._children(known, known.node, value, path)
        elif node_class(value.__class__) is None:
            self.on_leaf(path, settings, value, batched)
            node, children = None, []
        elif known is None and (node := node_of(value)) is not None:
            children = [child for _, child in node.pairs(value)]
        else:
            raise ShapeError(
                f"{format_path(path, self.name)} is {describe(value)}, but earlier steps have an "
                "array or a number: nest every step in one way"
            )
        earlier = () if known is None else known.parts
        parts = []
        for index, child in enumerate(children):
            assert node is not None
            old = earlier[index] if index < len(earlier) else None
            below = settings.child(node, index) if old is None else old.settings
            if old is None and known is not None:  # Earlier steps lacked this key.
                old = Structure(below, is_null=True)
            parts.append(self.merge(old, below, child, (*path, node.keys[index]), batched))
        if known is not None and tuple(parts) == earlier:
            return known
        had_none = part is not None and (part.is_null or part.is_nullable)
        return Structure(settings, node, parts, is_nullable=had_none and settings.fill is None)

    def _children(
        self, part: Structure, node: Node, value: Any, path: KeyPath
    ) -> tuple[Node, Sequence[Any]]:
        """`node` with any optional keys that `value` adds, and the child at each key or None."""
        if (children := node.parts(value)) is not None:
            return node, children
        fix = "nest every step in one way"
        contents = node.contents(value) if isinstance(node, MappingNode) else None
        if contents is not None and (uneven := contents.keys() ^ set(node.keys)):
            if all(map(part.settings.may_lack, uneven)):
                node = _with_keys(node, [key for key in contents if key not in node.keys])
                return node, [contents.get(key) for key in node.keys]
            keys = [option_key((*path, key)) for key in uneven]
            fix += f", or make the buffer with optional={option_key(path) if path else keys!r}"
        difference = node.difference(value, "the first step")
        raise ShapeError(f"{format_path(path, self.name)} {difference}: {fix}")


def _with_keys(node: Node, more: Sequence[Any]) -> Node:
    if not more:
        return node
    like = node.build([None] * len(node.keys)) if type(node) is MappingNode else None
    like = like if isinstance(like, dict) else {}  # Other kinds of mapping give way to a dict.
    like.update(dict.fromkeys([*node.keys, *more]))
    return MappingNode(like)


def as_nullable(part: Structure) -> Structure:
    return Structure(part.settings, part.node, part.parts, is_nullable=True)


def option_key(path: KeyPath) -> Any:
    """The key by which an option names the part at `path`."""
    return path[0] if len(path) == 1 else path


def walk(part: Structure, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Structure]]:
    """`part` and every part in it with its path, depth first."""
    yield path, part
    for key, child in zip(part.keys or (), part.parts, strict=True):
        yield from walk(child, (*path, key))


def is_leaf(part: Structure) -> bool:
    return part.node is None and not part.is_null


def column_parts(structure: Structure) -> dict[KeyPath, Structure]:
    """The path of each column in order, with the part whose flags or leaves it has."""
    columns = {}
    for path, part in walk(structure):
        if part.is_nullable:
            columns[*path, FLAG] = part
        if is_leaf(part):
            columns[path] = part
    return columns


def leaves_at(part: Structure, value: Any, path: KeyPath, batched: bool) -> Iterator[Any]:
    """What `value` has at `path`, which may be None; or what each entry of an object array has."""
    if batched and is_object_column(value):
        for entry in value:
            yield from leaves_at(part, entry, path, False)
    elif value is None or not path or part.node is None:
        yield value
    else:
        index = part.node.keys.index(path[0])
        if isinstance(part.node, KeyedNode):
            child = (part.node.contents(value) or {}).get(path[0])
        else:
            child = value[index]
        yield from leaves_at(part.parts[index], child, path[1:], batched)


class Found(NamedTuple):
    """A part of a step, with the index of its first column and the parts that lead to it."""

    part: Structure
    first: int
    parents: tuple[Structure, ...] = ()

    @property
    def columns(self) -> range:
        return range(self.first, self.first + self.part.size)

    def child(self, index: int) -> "Found":
        part = self.part
        first = self.first + part.is_nullable + sum(earlier.size for earlier in part.parts[:index])
        return Found(part.parts[index], first, (*self.parents, part))

    def leaves(self) -> dict[KeyPath, int | None]:
        """The column of each leaf by its path from here. A null part has None."""
        found: dict[KeyPath, int | None] = {}
        index = self.first
        for path, part in walk(self.part):
            index += part.is_nullable
            if part.node is None:
                found[path] = None if part.is_null else index
            index += is_leaf(part)
        return found

    @property
    def leaf_columns(self) -> list[int]:
        return [index for index in self.leaves().values() if index is not None]


def look_up(structure: Structure, key: Any) -> Found | None:
    """The part that `key` names, or None. A part that may yet come is found as a null one.

    `key` is a key, a field's name or a position, or a tuple of those that leads further down.
    """
    for names in readings(key):
        found = Found(structure, 0)
        for name in names:
            part, node = found.part, found.part.node
            if node is not None and (index := node.index(name)) is not None:
                found = found.child(index)
            elif node is not None and node.form is Form.MAPPING and part.settings.may_lack(name):
                found = found._replace(part=Structure(PartSettings(optional=True), is_null=True))
            elif not part.is_null:
                break
        else:
            is_made_up = found.part.is_null and len(names) == 1 and isinstance(key, tuple)
            if not is_made_up or (structure.node and structure.node.index(key) is not None):
                return found
    return None


def find(structure: Structure, key: Any, option: str) -> Found:
    """`look_up`, with an error that blames `option` if there is no such part."""
    if (found := look_up(structure, key)) is None:
        known = [] if structure.node is None else list(structure.node.names)
        raise ShapeError(
            f"{option} names {key!r}, but a step has data under {known}: name one of those"
        )
    return found


def by_column(structure: Structure, settings: Mapping[Any, Any], option: str) -> dict[int, Any]:
    """The setting of each leaf that is below a key of `settings`. The nearest key decides."""
    found = [(find(structure, key, option), setting) for key, setting in settings.items()]
    found.sort(key=lambda pair: len(pair[0].parents))
    return {index: setting for part, setting in found for index in part.leaf_columns}
