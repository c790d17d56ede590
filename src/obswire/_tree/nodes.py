"""One level of a nested value: how a container is taken apart, matched and made again."""

import dataclasses
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from operator import itemgetter
from typing import Any, ClassVar, Self

from obswire._tree.arrays import describe
from obswire._tree.attributes import attributes_of, copies, differing, takes_attributes
from obswire._tree.libraries import mapping_items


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
    checks_attributes = False
    """Whether `parts` refuses a container of this class that has other attributes."""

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

    def joined(self, nodes: Sequence[Self], axis: int, is_concat: bool) -> Self:
        """The node for the containers of `nodes`, stacked or concatenated along `axis`."""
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


class _Subclassed(Node):
    """A mapping, a list or a tuple, whose class may be the user's own and may have attributes.

    Its constructor makes it again from new children, and so works out again whatever it derives
    from them. Every other attribute is copied, and containers that differ in one do not match.
    """

    attributes: dict[str, Any] = {}  # noqa: RUF012  It is replaced, never changed.

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        if not self.is_batch and takes_attributes(self.kind):
            self.checks_attributes = True
            self.attributes = copies(self._given_attributes(like))

    @abstractmethod
    def _construct(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        """What the constructor makes of these children, or None if they are not enough for it."""

    def _given_attributes(self, container: Any) -> dict[str, Any]:
        found = attributes_of(container)
        if not found or (made := self._construct(self.pairs(container))) is None:
            return found
        return {
            name: found[name] for name in differing(found, attributes_of(made)) if name in found
        }

    def other_attributes(self, value: Any) -> list[str]:
        """The attributes in which `value` differs. One that was given none takes ours."""
        if not (self.checks_attributes and type(value) is self.kind):
            return []
        theirs = self._given_attributes(value)
        return differing(self.attributes, theirs) if theirs else []

    def _with_attributes(self, made: Any) -> Any:
        for name, value in copies(self.attributes).items() if self.attributes else ():
            object.__setattr__(made, name, value)
        return made

    def difference(self, value: Any, model: str) -> str:
        if names := self.other_attributes(value):
            return (
                f"differs from {model} in the attributes {names}, and only one set of them can be "
                "kept, so make them keys or fields"
            )
        return super().difference(value, model)


class MappingNode(_Subclassed, KeyedNode):
    """Any mapping. It matches every kind of mapping that has its keys."""

    form = Form.MAPPING

    def __init__(self, like: Any) -> None:
        self._factory = like.default_factory if isinstance(like, defaultdict) else None
        super().__init__(like)

    @staticmethod
    def pairs(container: Any) -> Iterable[tuple[Any, Any]]:
        pairs: Iterable[tuple[Any, Any]] = container.items()
        return pairs

    def contents(self, value: Any) -> dict[Any, Any] | None:
        if type(value) is dict:
            return value
        if type(value) is self.kind:
            return None if self.other_attributes(value) else dict(self.pairs(value))
        pairs = mapping_items(value)
        return None if pairs is None else dict(pairs)

    def with_keys(self, keys: Iterable[Any]) -> "MappingNode":
        """The node for such a mapping with other keys. A batch with gaps gives way to a dict."""
        node = MappingNode(dict.fromkeys(keys))
        if not self.is_batch:
            node.kind, node._factory = self.kind, self._factory
            node.attributes, node.checks_attributes = self.attributes, self.checks_attributes
        return node

    def build(self, parts: Sequence[Any]) -> Any:
        contents = dict(zip(self.keys, parts, strict=True))
        if self.kind is dict:
            return contents
        if (made := self._construct(contents.items())) is None:
            if not issubclass(self.kind, dict):
                return contents  # There is no other way to fill it.
            base: Any = OrderedDict if issubclass(self.kind, OrderedDict) else dict
            made = base.__new__(self.kind)  # As in unpickling, `__init__` does not run.
            for key, part in contents.items():
                base.__setitem__(made, key, part)
        if isinstance(made, defaultdict):
            made.default_factory = self._factory
        return self._with_attributes(made)

    def _construct(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        contents = dict(pairs)
        with suppress(Exception):
            made = self.kind(contents)
            if dict(made.items()).keys() == contents.keys():
                return made
        return None


class SequenceNode(_Subclassed):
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
        elif self.checks_attributes and self.other_attributes(value):
            return None
        parts: Sequence[Any] = value
        return parts if len(parts) == len(self.keys) else None

    def build(self, parts: Sequence[Any]) -> Any:
        if self.kind is list or self.kind is tuple:
            return self.kind(parts)
        if (made := self._construct(enumerate(parts))) is not None:
            return self._with_attributes(made)
        if issubclass(self.kind, list):
            list.extend(made := list.__new__(self.kind), parts)
            return self._with_attributes(made)
        try:
            return self._with_attributes(tuple.__new__(self.kind, parts))
        except TypeError:  # It is written in C, as `torch.Size` is, which holds only ints.
            return tuple(parts)

    def _construct(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        parts = [part for _, part in pairs]
        with suppress(Exception):
            made = getattr(self.kind, "_make", self.kind)(parts)
            if len(made) == len(parts):
                return made
        return None

    def difference(self, value: Any, model: str) -> str:
        if hasattr(self.kind, "_fields") and getattr(value, "_fields", self.names) != self.names:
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
