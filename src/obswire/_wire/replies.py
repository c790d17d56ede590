"""Replies that are not simply the rows of some arrays, which `Unstacker` leaves to Python."""

from typing import Any

from obswire._batch import lists
from obswire._batch.sequences import Sequences, replace_sequences
from obswire._errors import ShapeError
from obswire._tree.arrays import is_tensor, object_array
from obswire._tree.tree import KeyPath, children, format_path, leaves, map_leaves

_MOST_PATHS = 4096  # Keys may be ids that never come again.


class ReplyHistory:
    """How the lists of a server's replies were read, which settles a list that has two readings."""

    def __init__(self) -> None:
        self.held_rows: dict[KeyPath, bool | None] = {}
        """Whether the list at each path held rows. It is None if both readings were seen."""
        self.schema: object = None
        """The schema of the last reply on the compiled path. Another like it shows nothing new."""

    def record(self, part: Any, row_lists: dict[KeyPath, Any], path: KeyPath = ()) -> None:
        holds_rows = path in row_lists
        if isinstance(part, list) and part:
            if path not in self.held_rows and len(self.held_rows) >= _MOST_PATHS:
                self.held_rows, self.schema = {}, None
            if self.held_rows.setdefault(path, holds_rows) != holds_rows:
                self.held_rows[path] = None
        if not holds_rows:
            for key, child in children(part) or ():
                self.record(child, row_lists, (*path, key))


def split_reply(columns: Any, rows: int, history: ReplyHistory | None) -> list[Any]:
    """The value for each row of `columns`. A `Sequences` has a row for each of its sequences."""

    def one_by_one(path: KeyPath, sequences: Sequences) -> Any:
        if len(sequences.seq_lens) != rows:
            raise ShapeError(
                f"{format_path(path)} has {len(sequences.seq_lens)} sequences, but {rows} rows "
                "are needed: give it one sequence for each request"
            )
        return object_array(sequences._one_by_one())

    history = history or ReplyHistory()
    columns = replace_sequences(one_by_one, columns)
    reading = lists.read_batch(columns, rows, shown=history.held_rows)
    values = lists.split_rows(columns, reading, "value")
    history.record(columns, reading.row_lists)
    if not any(is_tensor(leaf) for value in values[:1] for _, leaf in leaves(value)):
        return values
    # Pickle would store all of a tensor's memory for each row, unless the row has its own.
    return [map_leaves(lambda x: x.clone() if is_tensor(x) else x, value) for value in values]
