"""One level of a nested value: how a container is taken apart, matched and made again."""

import dataclasses
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from operator import itemgetter
from typing import Any, ClassVar, Self

from obswire._values.arrays import describe
from obswire._values.libraries import mapping_items


class Form(Enum):
    """How the children of a container are named."""

    MAPPING = auto()
    SEQUENCE = auto()
    RECORD = auto()


class Attribute(str):
    """A step of a key path that is written `.name`."""


class Node(ABC):
    """A container without its children. It keeps no reference to the one it was made from."""

    form: ClassVar[Form]
    is_batch: ClassVar[bool] = False
    """Whether such a container counts its own rows, so that each one has a node of its own."""

    def __init__(self, like: Any) -> None:
        self.kind: Any = type(like)
        self.keys: tuple[Any, ...] = tuple([key for key, _ in self.pairs(like)])

    @staticmethod
    @abstractmethod
    def pairs(container: Any) -> Iterable[tuple[Any, Any]]:
        """The `(key, child)` pairs of such a container, in order."""

    @abstractmethod
    def parts(self, value: Any) -> Sequence[Any] | None:
        """The children of `value` in the order of `keys`, or None if it is nested otherwise."""

    @abstractmethod
    def build(self, parts: Sequence[Any]) -> Any:
        """Such a container around `parts`, which are in the order of `keys`."""

    @property
    def names(self) -> tuple[Any, ...]:
        """What users call the children: the keys, or the fields of a namedtuple."""
        return self.keys

    def index(self, name: Any) -> int | None:
        """Where the child with this key, field name or position is, or None if there is none."""
        if name in self.names:
            return self.names.index(name)
        has_position = self.form is not Form.MAPPING and isinstance(name, int)
        return (
            name % len(self.keys)
            if has_position and -len(self.keys) <= name < len(self.keys)
            else None
        )

    def joined(self, nodes: Sequence[Self], axis: int | None) -> Self:
        """The node for the containers of `nodes`, stacked along `axis` or else concatenated."""
        return self

    def difference(self, value: Any, model: str) -> str:
        """Why `parts(value)` is None. `model` says where this node is from, as in "item 0"."""
        size = f" of length {len(self.keys)}" if self.form is Form.SEQUENCE else ""
        return f"is {describe(value)}, but {model} has a {self.kind.__name__}{size} there"


class KeyedNode(Node):
    """A container whose children are matched by key, in any order."""

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        self._size = len(self.keys)
        # With fewer than two keys, `itemgetter` would not give a tuple.
        self._pick = itemgetter(*self.keys) if self._size > 1 else None

    @abstractmethod
    def contents(self, value: Any) -> dict[Any, Any] | None:
        """The children of `value` by key, or None if it is another kind of container."""

    def parts(self, value: Any) -> Sequence[Any] | None:
        contents = self.contents(value)
        if contents is None or len(contents) != self._size:
            return None
        try:
            return self._pick(contents) if self._pick else [contents[key] for key in self.keys]
        except KeyError:
            return None

    def difference(self, value: Any, model: str) -> str:
        if (contents := self.contents(value)) is None:
            return super().difference(value, model)
        return f"{key_difference(contents, self.keys)}, compared with {model}"


class MappingNode(KeyedNode):
    """Any mapping. It matches every kind of mapping that has its keys."""

    form = Form.MAPPING

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        self._factory = like.default_factory if isinstance(like, defaultdict) else None

    @staticmethod
    def pairs(container: Any) -> Iterable[tuple[Any, Any]]:
        pairs: Iterable[tuple[Any, Any]] = container.items()
        return pairs

    def contents(self, value: Any) -> dict[Any, Any] | None:
        if type(value) is dict:
            return value
        if type(value) is self.kind:
            return dict(self.pairs(value))
        pairs = mapping_items(value)
        return None if pairs is None else dict(pairs)

    def with_keys(self, keys: Iterable[Any]) -> "MappingNode":
        """The node for such a mapping with other keys. A batch with gaps gives way to a dict."""
        node = MappingNode(dict.fromkeys(keys))
        if not self.is_batch:
            node.kind, node._factory = self.kind, self._factory
        return node

    def build(self, parts: Sequence[Any]) -> Any:
        contents = dict(zip(self.keys, parts, strict=True))
        if self.kind is dict:
            return contents
        if issubclass(self.kind, defaultdict):
            return defaultdict(self._factory, contents)
        # A subclass that cannot be made from its contents alone gives way to a dict.
        with suppress(Exception):
            made = self.kind(contents)
            if dict(made.items()).keys() == contents.keys():
                return made
        return contents


class SequenceNode(Node):
    """A list, tuple or namedtuple. They match by length, and namedtuples by their fields too."""

    form = Form.SEQUENCE

    @staticmethod
    def pairs(container: Any) -> Iterable[tuple[Any, Any]]:
        return enumerate(container)

    @property
    def names(self) -> tuple[Any, ...]:
        return getattr(self.kind, "_fields", self.keys)

    def parts(self, value: Any) -> Sequence[Any] | None:
        if type(value) is not self.kind:
            fields = getattr(value, "_fields", None)
            differ = fields is not None and fields != getattr(self.kind, "_fields", fields)
            if differ or not isinstance(value, list | tuple):
                return None
        parts: Sequence[Any] = value
        return parts if len(parts) == len(self.keys) else None

    def build(self, parts: Sequence[Any]) -> Any:
        contents = list(parts) if issubclass(self.kind, list) else tuple(parts)
        if self.kind is not type(contents):
            # A subclass that cannot be made from its contents alone gives way to its base.
            with suppress(Exception):
                made = getattr(self.kind, "_make", self.kind)(contents)
                if len(made) == len(contents):
                    return made
        return contents

    def difference(self, value: Any, model: str) -> str:
        if hasattr(value, "_fields") and hasattr(self.kind, "_fields"):
            return f"has the fields {value._fields}, but {model} has {self.names}"
        return super().difference(value, model)


class RecordNode(KeyedNode):
    """A dataclass. Its children are its fields, and then any other attributes that it was given."""

    form = Form.RECORD

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        self._key_set = set(self.keys)

    @staticmethod
    def pairs(container: Any) -> Iterable[tuple[Any, Any]]:
        kind: type = type(container)
        fields = _fields(kind)
        pairs = [(name, getattr(container, name)) for name in fields if hasattr(container, name)]
        others = getattr(container, "__dict__", {}).items()
        return pairs + [(Attribute(name), part) for name, part in others if name not in fields]

    def contents(self, value: Any) -> dict[Any, Any] | None:
        if not isinstance(value, self.kind):
            return None
        attributes: dict[Any, Any] = getattr(value, "__dict__", {})
        is_usual = type(value) is self.kind and attributes.keys() == self._key_set
        return attributes if is_usual else dict(self.pairs(value))

    def build(self, parts: Sequence[Any]) -> Any:
        record = object.__new__(self.kind)  # As in unpickling, `__init__` does not run again.
        for name, part in zip(self.keys, parts, strict=True):
            object.__setattr__(record, str(name), part)
        return record


@lru_cache(maxsize=1024)
def _fields(kind: type) -> tuple[Attribute, ...]:
    return tuple(Attribute(field.name) for field in dataclasses.fields(kind))


def key_difference(found: Collection[Any], expected: Collection[Any]) -> str:
    """How a mapping's keys differ, as in "lacks the keys ['a'] and has the extra keys ['b']"."""
    missing = [key for key in expected if key not in found]
    extra = [key for key in found if key not in expected]
    problems = [f"lacks the keys {missing}"] if missing else []
    problems += [f"has the extra keys {extra}"] if extra else []
    return " and ".join(problems)
