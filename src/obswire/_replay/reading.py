"""How `extend` reads what it was given: the rule for lists, and the nesting of the steps held."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from obswire._batch import lists
from obswire._batch.lent import Lent
from obswire._batch.lists import is_list
from obswire._batch.sequences import Sequences, replace_sequences
from obswire._batch.tables.sources import is_table, refuse_path
from obswire._batch.tables.writing import HasTransitions
from obswire._errors import ShapeError
from obswire._replay.arrow import ArrowSteps, peek_for_tables
from obswire._tree.arrays import has_rows, object_array, unwrap
from obswire._tree.dtypes import list_as_array
from obswire._tree.tree import Form, KeyPath, children, format_path, map_children, node_class

_MOST_PADDED = 2**14  # characters


class Steps(NamedTuple):
    """What `read_steps` found: columns with a row for each step, or else an iterable of steps."""

    value: Any
    is_columns: bool


def read_steps(steps: Any, like: Any = None) -> Steps:
    """The one reading of whatever `ReplayBuffer.extend` was given.

    The result has no list left to interpret. If `is_columns`, its leaves are arrays and its lists
    are containers. Otherwise it is `ArrowSteps`, or an iterable of what `append` takes. No array
    is copied: columns among which is a list of arrays, dicts or None are cut into steps.

    Example:
        >>> read_steps({"obs": np.zeros((2, 4)), "reward": [1.0, 0.0]}).is_columns
        True
        >>> read_steps({"obs": [np.zeros(1), None], "reward": [1.0, 0.0]}).value
        [{'obs': array([0.]), 'reward': 1.0}, {'obs': None, 'reward': 0.0}]

    Args:
        like: A step that the buffer holds, or None. Only its nesting counts, so any object that is
            no container can stand for a leaf. A None in it says nothing about that part.

    Raises:
        ShapeError: There are two readings, or a list has not as many rows as the other leaves.
            What else is wrong with the steps is left for the buffer to find.
    """
    steps = steps.value if isinstance(steps, Lent) else steps
    if isinstance(steps, HasTransitions):
        return Steps(steps.transitions(), is_columns=True)
    if is_table(steps):
        return Steps(ArrowSteps([steps], like), is_columns=False)
    if node_class(steps.__class__) is None:
        if hasattr(steps, "shape") or has_rows(steps):
            return Steps(steps, is_columns=True)
        refuse_path(steps, "steps")
        return Steps(peek_for_tables(steps, like) if isinstance(steps, Iterable) else steps, False)
    if is_list(steps) and steps and is_table(steps[0]):
        return Steps(ArrowSteps(list(steps), like), is_columns=False)
    if is_list(steps) and _are_plainly_steps(steps, like):
        return Steps(list(steps), is_columns=False)
    if not is_list(steps) or not _are_containers(steps):
        replace_sequences(_refuse_sequences, steps)
    reader = _StepReader("steps", () if lists.is_zipped(steps) else None, like=like)
    reading = reader.read(steps, None)
    is_listed = isinstance(steps, list) and _are_containers(steps) and reader.zipped_at is None
    if is_listed and reading.row_lists:  # As columns, it would pass for steps at some size.
        return Steps(list(steps), is_columns=False)
    if lists.tuples_in(steps) and tuple in map(type, reading.row_lists.values()):
        reader.zipped_at = ()  # The steps held show that it is `zip(*steps)`.
        reading = reader.read(steps, None)
    count, row_lists = reading
    if () in row_lists:
        return Steps(list(steps), is_columns=False)
    reader.refuse_doubtful_tuples(steps, reading)
    if not row_lists:
        return Steps(steps, is_columns=True)
    columns = reader.densify(steps, (), row_lists)
    if not row_lists:
        return Steps(columns, is_columns=True)
    return Steps(lists.split_rows(columns, lists.Reading(count, row_lists), "steps"), False)


@dataclass
class _StepReader(lists.Reader):
    """Where the steps held have data, their nesting says what a list or a tuple can hold."""

    like: Any = None

    def like_at(self, path: KeyPath) -> Any:
        like = self.like
        for key in path:
            like = _child(like, key)
        return like

    def may_be_rows(self, part: Any, path: KeyPath) -> bool:
        if not is_list(part) or _has_no_leaves(part, like := self.like_at(path)):
            return False
        if like is not None:
            if not (path or _can_stack(part)):
                return False
            is_mixed = any(map(lists.is_scalar, part)) and any(map(has_rows, part))
            return not is_mixed and all(_is_nested_like(entry, like) for entry in part)
        # A batch such as `[obs, rewards]` is no list of steps, which need equal shapes.
        is_possible = bool(path) or lists.is_plainly_rows(part) or _can_stack(part)
        return is_possible and super().may_be_rows(part, path)

    def may_be_columns(self, part: Any, path: KeyPath) -> bool:
        if not is_list(part) or (like := self.like_at(path)) is None:
            return super().may_be_columns(part, path)
        if self.zipped_at is not None and path and self.may_be_rows(part, path):
            return False
        is_rows = lists.is_plainly_rows(part) and path != self.zipped_at
        is_possible = not is_rows or _has_no_leaves(part, like)
        return is_possible and _is_sequence(like, len(part))

    def refuse_doubtful_tuples(self, steps: Any, reading: lists.Reading) -> None:
        """A buffer keeps the nesting of its first steps, so no tuple there may look like rows."""
        lengths = list(map(len, lists.tuples_in(steps)))
        is_like_zip = len(lengths) > 1 and len(set(lengths)) == 1
        pending: list[tuple[Any, KeyPath, bool]]
        pending = [(steps, (), is_list(steps) and _are_containers(steps))]
        for part, path, is_suspect in pending:
            if path in reading.row_lists:
                continue
            is_new_tuple = is_list(part) and isinstance(part, tuple) and self.like_at(path) is None
            if is_new_tuple and (is_suspect or len(part) == reading.rows):
                has_data = self.zipped_at is not None or lists.has_array(part)
                if has_data and _can_stack(part, with_same_keys=True):
                    raise self.two_readings(part, path)
            are_suspect = is_like_zip and not (path and is_list(part))
            pending += [(child, (*path, key), are_suspect) for key, child in children(part) or ()]

    def densify(self, part: Any, path: KeyPath, row_lists: dict[KeyPath, Any]) -> Any:
        """With arrays for the `row_lists` of numbers, which it takes out of that dict."""
        if path in row_lists:
            if not part or not _is_numbers(part, self.like_at(path)):
                return part
            del row_lists[path]
            return _as_column(part, path)
        if children(part) is None:
            return part
        return map_children(lambda key, child: self.densify(child, (*path, key), row_lists), part)

    def advice(self) -> str:
        return (
            "For rows, write ow.stack(entries). For columns, write a namedtuple or a dict. "
            "Appending one step first settles it too."
        )


def _refuse_sequences(path: KeyPath, _: Sequences) -> None:
    raise ShapeError(
        f"{format_path(path, 'steps')} is Sequences, but a replay holds steps of one shape: give "
        "it their `steps`, or what `padded(length=...)` gives"
    )


def _are_plainly_steps(items: Sequence[Any], like: Any) -> bool:
    """Whether `items` are steps whatever their lengths: a list of steps is how to write them."""
    if not items or isinstance(items[0], Lent):
        return True
    if like is not None and not _is_sequence(like, len(items)):
        return True
    if lists.is_zipped(items):
        return False
    if isinstance(items, tuple):
        return like is None and lists.has_scalar(items) and not _may_be_zipped(items)
    return _are_containers(items) and _is_nested_like(items[0], like)


def _may_be_zipped(items: Sequence[Any]) -> bool:
    """Whether `items` are tuples of one length, and each could hold the rows of a column."""
    return all(
        type(item) is tuple and len(item) == len(items[0]) and _can_stack(item, with_same_keys=True)
        for item in items
    )


def _are_containers(items: Sequence[Any]) -> bool:
    return all(children(item) is not None for item in items)


def _as_column(entries: Sequence[Any], path: KeyPath) -> Any:
    """An array of scalars. Texts stay objects if padding them all to the longest would be large."""
    if isinstance(entries[0], str):
        longest = max(len(entry) for entry in entries if isinstance(entry, str))
        if longest * len(entries) > _MOST_PADDED:
            return object_array(list(entries))
    return list_as_array(entries, format_path(path, "steps"))


def _can_stack(entries: Sequence[Any], *, with_same_keys: bool = False) -> bool:
    """Whether `entries` are nested alike and have equal shapes, as a buffer's steps must."""
    forms = {form for entry in entries for form in _forms(entry, (), with_same_keys)}
    return len(forms) == len({path for path, _ in forms})


def _forms(part: Any, path: KeyPath, with_keys: bool) -> Iterator[tuple[KeyPath, object]]:
    """The form of each container, and the shape of each leaf."""
    if (container := node_class(part.__class__)) is not None:
        pairs = dict(container.pairs(part))
        has_fixed_keys = with_keys or container.form is Form.SEQUENCE
        yield path, (container.form, frozenset(pairs) if has_fixed_keys else None)
        for key, child in pairs.items():
            yield from _forms(child, (*path, key), with_keys)
    elif part is not None:
        yield path, tuple(unwrap(part).shape) if has_rows(part) else ()


def _is_sequence(part: Any, length: int) -> bool:
    return isinstance(part, list | tuple) and len(part) == length


def _has_no_leaves(entries: Sequence[Any], like: Any) -> bool:
    """Whether `entries` are a container of None, just as the steps held have it."""
    return _is_sequence(like, len(entries)) and all(part is None for part in (*entries, *like))


def _child(like: Any, key: Any) -> Any:
    return dict(children(like) or ()).get(key)


def _is_nested_like(step: Any, like: Any) -> bool:
    """Keys may differ, since they may be optional. A list of numbers can stand for an array."""
    if step is None or like is None:
        return True
    container, model = node_class(step.__class__), node_class(like.__class__)
    if container is None or model is None:
        return container is model or (is_list(step) and _is_numbers(step, like))
    if container.form is not model.form:
        return False
    if container.form is Form.SEQUENCE and len(step) != len(like):
        return False
    return all(_is_nested_like(part, _child(like, key)) for key, part in container.pairs(step))


def _is_numbers(rows: Sequence[Any], like: Any) -> bool:
    """Whether `rows` are scalars, or lists of them, that make one array."""
    if children(like) is not None:
        return False
    nested = list if like is None else list | tuple
    return all(
        _is_numbers(row, like) and len(row) > 0 if isinstance(row, nested) else lists.is_scalar(row)
        for row in rows
    )
