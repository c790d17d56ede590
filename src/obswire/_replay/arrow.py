"""Arrow tables as what `extend` is given. Both replays read them here."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from obswire._batch.lent import Lent
from obswire._batch.tables.shortcuts import read_batch
from obswire._batch.tables.sources import is_in_memory, is_table, pieces_of
from obswire._errors import ShapeError
from obswire._replay.adding import Priorities
from obswire._tree.arrays import describe
from obswire._tree.tree import node_of


@dataclass
class ArrowSteps:
    """The steps in some tables or streams. `like` is a step that the buffer holds, or None."""

    sources: Iterable[Any]
    like: Any

    def pieces(self, priorities: Priorities) -> Iterator[tuple[list[Any], Priorities]]:
        """Batches of columns that must be stored all together or not at all, with their priorities.

        A table in memory is one piece, with a batch for each of its chunks.
        """
        done = 0
        for source in map(_value, self.sources):
            if not is_table(source):
                raise TypeError(f"steps began with a table, and then has {describe(source)}")
            for batches in pieces_of(source):
                start, done = done, done + sum(map(len, batches))
                if priorities is not None and done > len(priorities):
                    raise _miscounted(len(priorities), "more")
                if priorities is not None and done < len(priorities) and self._is_all(source):
                    raise _miscounted(len(priorities), "fewer")
                if columns := [self._columns(batch) for batch in batches if len(batch)]:
                    yield columns, None if priorities is None else priorities[start:done]
        if priorities is not None and done < len(priorities):
            raise _miscounted(len(priorities), "fewer")

    def _is_all(self, source: Any) -> bool:
        return isinstance(self.sources, list) and len(self.sources) == 1 and is_in_memory(source)

    def _columns(self, batch: Any) -> Any:
        return _nested_like(read_batch(batch), self.like)


def peek_for_tables(steps: Iterable[Any], like: Any) -> Iterable[Any] | ArrowSteps:
    """`steps` as `ArrowSteps` if its first item is a table; or else an iterable of them all."""
    for first in (rest := iter(steps)):
        whole = steps if isinstance(steps, Collection) else chain(iter([first]), rest)
        return ArrowSteps(whole, like) if is_table(_value(first)) else whole
    return []


def _value(item: Any) -> Any:
    return item.value if isinstance(item, Lent) else item


def _miscounted(count: int, relation: str) -> ShapeError:
    return ShapeError(
        f"there are {count:,} priorities, and the table has {relation} rows: give one for each"
    )


def _nested_like(value: Any, like: Any) -> Any:
    """`value` in the containers of `like`, such as dataclasses, wherever the names are the same."""
    if type(value) is not dict:
        return value
    if type(like) is dict and value.keys() == like.keys():
        if dict not in map(type, value.values()):
            return value
        return {key: _nested_like(part, like[key]) for key, part in value.items()}
    if (node := node_of(like)) is None:
        return value
    parts = {str(name): part for name, part in value.items()}
    models = dict(zip(map(str, node.names), (part for _, part in node.pairs(like)), strict=True))
    if node.is_batch or parts.keys() != models.keys():
        return {key: _nested_like(part, models.get(str(key))) for key, part in value.items()}
    return node.build([_nested_like(parts[name], model) for name, model in models.items()])
