"""What a table needs to come back as it was, beyond Arrow's types. Stored tables have all this.

A *note* is a JSON object in the metadata of a field, or for the outermost container in that of the
schema. Other libraries may drop a note, or keep it while they change the column. So a note is
followed only where it still fits the data, and a table without any is read too.
"""

import ast
import json
from typing import Any

import numpy as np

from obswire._tree.narrow_floats import is_narrow, narrow_dtype

VERSION = 1
_KEY = b"obswire"

SEQUENCE_ID, SEQUENCE_STEP = "sequence_id", "sequence_step"
SEQUENCE_STATE, SEQUENCE_EMPTIES = "sequence_state", "sequence_empties"
SEQUENCE_COLUMNS = (SEQUENCE_ID, SEQUENCE_STEP, SEQUENCE_STATE, SEQUENCE_EMPTIES)
"""The columns that `Sequences` add to those of their steps."""
LONE_LEAF = "value"
"""The column of a value that is in no container."""

Note = dict[str, Any]


def to_metadata(note: Note) -> dict[bytes, str] | None:
    return {_KEY: json.dumps({"version": VERSION, **note})} if note else None


def from_metadata(metadata: dict[bytes, bytes] | None) -> Note:
    """The note of a field or a schema. Raises `ValueError` if it cannot be read."""
    if not metadata or _KEY not in metadata:
        return {}
    note = json.loads(metadata[_KEY])
    version = note.get("version") if isinstance(note, dict) else None
    if version != VERSION:
        raise ValueError(
            f"its obswire metadata has version {version}, and this release reads version "
            f"{VERSION}: upgrade obswire"
        )
    return dict(note)


def spell_dtype(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "T":
        return "T"
    return str(dtype) if dtype.names is not None or is_narrow(dtype) else dtype.str


def parse_dtype(text: str) -> np.dtype[Any]:
    if (narrow := narrow_dtype(text)) is not None:
        return narrow
    dtype: np.dtype[Any] = np.dtype(ast.literal_eval(text) if text[0] in "[{" else text)
    return dtype
