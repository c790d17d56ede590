"""Which leaves of a step keep their frames together, as `next_of`, `frames` and `compress` ask."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from obswire._errors import ShapeError
from obswire._replay.fields import Field
from obswire._replay.native import Structure
from obswire._replay.options import Options
from obswire._replay.structure import by_column, find, walk
from obswire._tree.dtypes import common_dtype
from obswire._tree.tree import KeyPath, format_path

MOST_SHARERS = 255
"""A frame's uses are counted in one byte. One that has more uses is stored again."""
_LEAST_SHARED = 16  # A smaller frame costs about as much to refer to as to store again.
_COMPRESSED = range(1024, 0x7E000000)  # Blocks waste what a smaller one saves, and LZ4 ends there.


@dataclass(frozen=True)
class FrameGroup:
    """Leaves whose equal frames are stored once.

    `axes` has the index of each, with the axis of its frames. With None, the leaf is one frame.
    """

    axes: Mapping[int, int | None]
    is_compressed: bool = False

    @property
    def is_stacked(self) -> bool:
        return any(axis is not None for axis in self.axes.values())

    def frames_in(self, index: int, fields: Sequence[Field]) -> int:
        axis = self.axes[index]
        return 1 if axis is None else fields[index].shape[axis]

    def step_frames(self, fields: Sequence[Field]) -> int:
        """How many frames a step has in this group, counting equal ones too."""
        return sum(self.frames_in(index, fields) for index in self.axes)

    def frame(self, fields: Sequence[Field]) -> Field:
        """The shape of a frame, and a dtype that holds those of every leaf."""
        frame, *others = (_frame_of(fields[index], axis) for index, axis in self.axes.items())
        for other in others:
            dtype = common_dtype(frame.dtype, other.dtype)
            if dtype is None or other.shape != frame.shape:
                raise ShapeError(
                    f"next_of joins {frame.name} of dtype {frame.dtype} to {other.name} of "
                    f"{other.dtype}: give both one dtype, and one axis if they are in frames="
                )
            frame = replace(frame, dtype=dtype)
        return frame


def find_groups(
    structure: Structure, fields: Sequence[Field], options: Options, plain: Collection[int]
) -> list[FrameGroup]:
    """The groups that are worth a pool. None has a leaf whose index is in `plain`."""
    axes = {
        index: _checked_axis(axis, fields[index])
        for index, axis in by_column(structure, options.frames, "frames").items()
    }
    linked = _linked(structure, fields, options.next_of)
    alone = [[i] for i in range(len(fields)) if not any(i in members for members in linked)]
    # Stacks whose frames look alike are merged, since they may have frames in common.
    merged: dict[object, dict[int, int | None]] = {}
    for members in linked + alone:
        axis = next((axes[index] for index in members if index in axes), None)
        group = FrameGroup({index: axes.get(index, axis) for index in members})
        frame = group.frame(fields)
        if group.step_frames(fields) and not any(index in plain for index in members):
            kind = (frame.shape, frame.dtype) if group.is_stacked else members[0]
            merged.setdefault(kind, {}).update(group.axes)
    groups = []
    for members_axes in merged.values():
        group = FrameGroup(dict(sorted(members_axes.items())))
        size = group.frame(fields).nbytes
        if options.compress and size in _COMPRESSED:
            groups.append(replace(group, is_compressed=True))
        elif size >= _LEAST_SHARED and (group.is_stacked or 1 < len(group.axes) <= MOST_SHARERS):
            groups.append(group)
    return groups


def _frame_of(field: Field, axis: int | None) -> Field:
    return replace(field, shape=tuple(n for i, n in enumerate(field.shape) if i != axis))


def _checked_axis(axis: int, field: Field) -> int:
    if not -len(field.shape) <= axis < len(field.shape):
        raise ShapeError(
            f"frames gives axis {axis} for {field.name}, which has shape {field.shape}: "
            "name only stacks, each with the axis that its frames have in one step"
        )
    return axis % len(field.shape)


def _linked(
    structure: Structure, fields: Sequence[Field], next_of: Mapping[Any, Any]
) -> list[list[int]]:
    """The indices of the leaves that `next_of` joins, in lists that hold the same observations."""
    groups: dict[int, list[int]] = {}
    for keys in next_of.items():
        found = [find(structure, key, "next_of") for key in keys]
        sides = [side.leaves() for side in found]
        # Where one side has only been None or missing so far, there is nothing to join yet.
        gaps = [path for side in sides for path, index in side.items() if index is None]
        if any(part.settings.is_optional for side in found for _, part in walk(side.part)):
            gaps += sides[0].keys() ^ sides[1].keys()
        later, earlier = (
            {
                path: index
                for path, index in side.items()
                if index is not None and not any(path[: len(gap)] == gap for gap in gaps)
            }
            for side in sides
        )
        shapes = [{path: fields[i].shape for path, i in side.items()} for side in (later, earlier)]
        if shapes[0] != shapes[1]:
            raise ShapeError(
                f"next_of joins {_shapes(keys[0], shapes[0])} to {_shapes(keys[1], shapes[1])}: "
                "give both the same keys and shapes"
            )
        for path, index in earlier.items():
            groups.setdefault(index, [index]).append(later[path])
    members = [index for group in groups.values() for index in group]
    if len(members) != len(set(members)):
        raise ShapeError(f"the keys of next_of={next_of!r} overlap: name each part of a step once")
    return [sorted(group) for group in groups.values()]


def _shapes(key: Any, shapes: Mapping[KeyPath, tuple[int, ...]]) -> str:
    return ", ".join(f"{format_path(p, repr(key))} of shape {shape}" for p, shape in shapes.items())
