"""The form in which a rollout travels: in pieces, each a block of columns and a tail.

A block is what a vector environment would return from each step, in the same columns, with time as
the first axis. Row 0 is the result that the piece starts from, so a piece of `n` steps has `n + 1`
rows, and no observation is stored twice in it. Three more columns follow those of the layout.
A block's size is known beforehand, so a worker on the learner's node writes it in shared memory.
The tail has the rest.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from obswire.envs._layout import ObservationLayout
from obswire.envs._rollout import PackedInfos

# As in rollouts.pxi. SCORES is the return up to this row's reward. EPISODES and TIMES, as the
# observation does, belong to the step that comes next.
SCORES, EPISODES, TIMES = -3, -2, -1
Block = tuple[NDArray[Any], ...]


def empty_block(layout: ObservationLayout, *shape: int) -> Block:
    """Columns whose first axes have this shape. A space without an array form gets objects."""
    row = *map(np.asarray, layout.zeros(1)), np.zeros(1), *np.zeros((2, 1), np.int64)
    return tuple(np.empty((*shape, *column.shape[1:]), column.dtype) for column in row)


class Order(NamedTuple):
    """What a worker is to collect."""

    version: int
    start: int  # the first step: 0, unless this worker takes over from a dead one
    seeds: list[Any] | None  # if the environments are to be reset first


@dataclass
class Tail:
    """The parts of a piece whose size or type only the policy and the environments know."""

    start: int
    stop: int  # the block may have rows for more steps
    columns: dict[str, Any]  # the policy's
    first_state: Any  # only at the start of a rollout
    last_state: Any  # only at its end
    final_obs: Block  # the observations' columns, with a row for each episode that has ended
    infos: list[PackedInfos]
    reset_infos: list[PackedInfos]
