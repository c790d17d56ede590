"""Joining the workers' pieces into one rollout, in the learner's own memory."""

from typing import Any

import numpy as np

import obswire as ow
from obswire._batch.joining import concat_columns
from obswire._ray import unpickling
from obswire.envs._blocks import EPISODES, SCORES, TIMES, Block, Tail, empty_block
from obswire.envs._layout import REWARDS, TERMINATED, TRUNCATED, ObservationLayout
from obswire.envs._messages import packed_infos
from obswire.envs._rollout import LazyInfos, PackedInfos, Rollout
from obswire.envs._steppers import RESTARTED

_OUTCOMES = (REWARDS, TERMINATED, TRUNCATED, SCORES)


class Assembly:
    """A rollout that has been ordered. A worker is known by the range of its environments."""

    def __init__(
        self, layout: ObservationLayout, shares: list[range], length: int, version: int
    ) -> None:
        self.version, self.length, self._layout = version, length, layout
        self.serials: set[int] = set()  # of the commands that have ordered it
        self.seeds: list[Any] | None = None  # if it begins with a reset
        self.filled = dict.fromkeys(shares, 0)  # the steps that have come from each worker
        self.error: Exception | None = None
        self._block = empty_block(layout, length + 1, shares[-1].stop)
        self._outcomes = {index % len(self._block) for index in _OUTCOMES}
        self._tails: dict[range, list[Tail]] = {envs: [] for envs in shares}
        self._finals: list[tuple[Any, Block]] = []  # flat positions of steps, and their final_obs
        self._restarts: list[PackedInfos] = []

    def is_over(self) -> bool:
        return self.error is not None or min(self.filled.values()) == self.length

    def add(self, envs: range, block: Block | bytes | None, pickled_tail: bytes | None) -> None:
        """Take a message of a worker's next piece. A block counts only once its tail has come."""
        start = self.filled[envs]
        if block is not None:
            parts = unpickling.loads(block) if isinstance(block, bytes) else block
            for index, (column, part) in enumerate(zip(self._block, parts, strict=True)):
                skip = index in self._outcomes  # the first is here already, maybe as truncated
                column[start + skip : start + len(part), envs.start : envs.stop] = part[skip:]
        if pickled_tail is not None:
            tail: Tail = unpickling.loads(pickled_tail)
            self._tails[envs].append(tail)
            self.filled[envs] = tail.stop
            step, env = self._ended(start, tail.stop, envs).nonzero()
            self._add_finals(start + step, envs.start + env, tail.final_obs)

    def truncate(self, envs: range) -> None:
        """End a dead worker's episodes at the last step that has come from it."""
        row = self.filled[envs]
        playing = envs.start + np.flatnonzero(~self._ended(row - 1, row, envs))
        self._block[TRUNCATED][row, playing] = True
        last = tuple(column[row, playing] for column in self._layout.leaves_in(self._block))
        self._add_finals(row - 1, playing, last)
        self.note_restart(row - 1, envs)

    def note_restart(self, step: int, envs: range) -> None:
        self._restarts.append((step, envs, packed_infos([(env, RESTARTED, None) for env in envs])))

    def rollout(self, initial_state: Any) -> Rollout:
        block, layout, shares = self._block, self._layout, list(self._tails.values())
        tails = [tail for share in shares for tail in share]
        columns = ow.concat([_joined([tail.columns for tail in each]) for each in shares], axis=1)
        ended = self._ended(0, self.length, range(block[TIMES].shape[1]))
        places, finals = zip(*self._finals, strict=True)
        order = np.concatenate(places).argsort()
        steps = {
            "obs": layout.spec.unflatten(leaf[:-1] for leaf in layout.leaves_in(block)),
            "action": columns.pop("action"),
            "reward": block[REWARDS][1:],
            "terminated": block[TERMINATED][1:],
            "truncated": block[TRUNCATED][1:],
            "episode": block[EPISODES][:-1],
            "t": block[TIMES][:-1],
        }
        return Rollout(
            steps | columns,
            layout.spec.unflatten(leaf[-1] for leaf in layout.leaves_in(block)),
            layout.spec.unflatten(
                np.concatenate(leaf)[order] for leaf in zip(*finals, strict=True)
            ),
            block[SCORES][1:][ended],
            block[TIMES][:-1][ended] + 1,
            self.version,
            None if initial_state is None else _joined([each[0].first_state for each in shares]),
            None if initial_state is None else _joined([each[-1].last_state for each in shares]),
            None if initial_state is None else ow.stack([initial_state]),
            LazyInfos([infos for tail in tails for infos in tail.infos] + self._restarts),
            LazyInfos([infos for tail in tails for infos in tail.reset_infos]),
        )

    def _ended(self, start: int, stop: int, envs: range) -> Any:
        part = slice(start + 1, stop + 1), slice(envs.start, envs.stop)
        return self._block[TERMINATED][part] | self._block[TRUNCATED][part]

    def _add_finals(self, step: Any, env: Any, final_obs: Block) -> None:
        self._finals.append((step * self._block[TIMES].shape[1] + env, final_obs))


def _joined(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else concat_columns(parts)
