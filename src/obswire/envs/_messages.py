"""What the caller and its workers say to each other.

Messages are plain tuples of few leaves and a steady structure, which a channel carries fastest.
Whatever varies, as infos and columns of objects do, is pickled into one leaf. So the caller knows
whose reply it has, even if it cannot unpickle that leaf.
"""

import io
import pickle
from typing import Any

import numpy as np
from ray import cloudpickle

from obswire.envs import native
from obswire.envs._actions import select

# A command's operation, and the argument that goes with it. `index` counts within the worker.
# The argument may be pickled: see `portable`.
STEP = 0  # a checked batch of actions
RESET = 1  # a list of (index, pickled keywords, whether to reset only a finished game)
CALL = 2  # a list of (index, a pickled function of the environment)
STEP_EACH = 3  # an array of indices, and their actions; there is a reply for each
RESET_EACH = 4  # as RESET; there is a reply for each
SET = 5  # as CALL, for functions that set an attribute and so need no reset before them
COLLECT = 6  # a collector's pickled Order; there are replies for each piece of the rollout

Command = tuple[int, int, Any]  # serial number, operation, argument
# The worker's id, the command's serial number, the first environment that the reply is about,
# its columns, the pickled infos or results, a pickled Failure, and the seconds that the work took.
Reply = tuple[int, int, int, Any, Any, bytes | None, float]
NO_ROWS = -1  # as the first environment, in the reply to a CALL or a SET
UNFINISHED = -2  # the same, if further replies to its command follow
# A row, its info, and under same-step autoreset the observation and info that ended its episode.
Info = tuple[int, dict[Any, Any], tuple[Any, Any] | None]

_NUMPY_NUMBERS = frozenset({np.float64, np.float32, np.int64, np.int32, np.uint8, np.bool_})


class _InfoPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) in _NUMPY_NUMBERS:  # numpy's own way takes several times as long
            return type(value), (value.item(),)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _InfoPickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def packed_infos(infos: list[Info]) -> bytes:
    """`infos_from` is the inverse."""
    return native.pack_numbers(infos) or dumps(infos)


def share_of(operation: int, argument: Any, envs: range, rows: slice | list[int]) -> Any:
    """A worker's part of what all were given: a batch of actions, or a tuple by environment."""
    if operation == STEP:
        return select(argument, rows)
    return [(index, *argument[env]) for index, env in enumerate(envs) if env in argument]


def portable(argument: Any) -> Any:
    """An argument that is sure to be sent and received: an array of numbers, or else a pickle."""
    is_plain = type(argument) is np.ndarray and argument.dtype.kind in "biuf"
    return argument if is_plain else dumps(argument)
