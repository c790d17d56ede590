"""How observations are stored, and whether the machine has the memory for them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import lz4.block
import numpy as np
from numpy.typing import NDArray

from obswire import CapacityError, ReplayBuffer
from obswire._memory import machine
from obswire._tree.tree import leaves
from obswire._units import exact_size

_LEAST_IMAGE_BYTES = 1024  # A `ReplayBuffer` compresses nothing smaller.
_MOST_FRAMES = 16
# Of the available memory, for a replay of images. Ray kills workers when a node is 95% full.
_SHARE = 0.8


def create(observations: Any, **options: Any) -> ReplayBuffer:
    """A buffer for steps with such rows of observations. Images are compressed, frame by frame.

    What they will take is unknown, so the buffer gets a budget. Beyond it, the oldest steps leave.
    """
    images = {path: rows[0] for path, rows in leaves(observations) if _is_image(rows[0])}
    frames = {
        (column, *path): axis
        for path, image in images.items()
        if (axis := _frame_axis(image)) is not None
        for column in ("obs", "new_obs")
    }
    if images:
        budget = int(_SHARE * machine.available_memory())
        options |= {"frames": frames, "compress": True, "max_bytes": budget}
    return ReplayBuffer(next_of={"new_obs": "obs"}, **options)


def check_images(observations: Any, steps: int) -> None:
    """Refuse `steps` steps that compress like the last of these real ones, if they cannot fit.

    A buffer takes the memory for compressed images as it fills, so it cannot refuse them in time.
    """
    each = sum(_new_bytes(*rows[-2:]) for _, rows in leaves(observations) if _is_image(rows[0]))
    if each * steps > (available := machine.available_memory()):
        raise CapacityError(
            f"the images of a step compress to about {exact_size(each)}, which makes "
            f"{exact_size(each * steps)} in all, but this machine or container has "
            f"{exact_size(available)} available, which is enough for {available // each:,} steps"
        )


@contextlib.contextmanager
def naming_the_setting(steps: int) -> Iterator[None]:
    """Make a `CapacityError` say which setting of RLlib to change."""
    try:
        yield
    except CapacityError as error:
        raise CapacityError(
            f'A replay of {steps:,} steps does not fit. Lower replay_buffer_config["capacity"] '
            f"in `config.training`. In detail: {error}"
        ) from None


def _is_image(leaf: NDArray[Any]) -> bool:
    return leaf.ndim >= 2 and leaf.nbytes >= _LEAST_IMAGE_BYTES


def _frame_axis(image: NDArray[Any]) -> int | None:
    """The axis along which `image` is likely a stack. A wrong guess only costs memory."""
    is_last = image.ndim == 3 and image.shape[2] < image.shape[0]
    axis = 2 if is_last else 0
    return axis if image.ndim >= 3 and 1 < image.shape[axis] <= _MOST_FRAMES else None


def _new_bytes(before: NDArray[Any], after: NDArray[Any]) -> int:
    """The compressed size of the frames that a step adds, which is at least one."""
    axis = _frame_axis(after)
    old, new = (
        [frame.tobytes() for frame in ([image] if axis is None else np.moveaxis(image, axis, 0))]
        for image in (before, after)
    )
    added = set(new) - set(old) or new[-1:]
    return sum(min(len(each), len(lz4.block.compress(each, store_size=False))) for each in added)
