"""RLlib's batches as containers. Their classes come from the values, so no Ray is imported."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

from obswire._tree.nodes import MappingNode


class SampleBatchNode(MappingNode):
    """A `SampleBatch`: a mapping of columns, with a few settings that describe them."""

    is_batch = True

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        self._rows = like.count
        self._updates = like.num_grad_updates
        self._settings = {
            "_time_major": like.time_major,
            "_zero_padded": like.zero_padded,
            # Unless the sequences are padded to it, the longest is worked out from `seq_lens`.
            "_max_seq_len": like.max_seq_len if like.zero_padded else None,
            "_is_training": like.is_training,
        }

    def parts(self, value: Any) -> Sequence[Any] | None:
        return None if self._other_settings(value) else super().parts(value)

    def difference(self, value: Any, model: str) -> str:
        if names := self._other_settings(value):
            return f"differs from {model} in {' and '.join(names)}"
        return super().difference(value, model)

    def _other_settings(self, value: Any) -> list[str]:
        """The settings of `value` by which its rows would mean something else than ours."""
        if not isinstance(value, self.kind):
            return []
        theirs = SampleBatchNode(value)._settings
        names = ["_time_major", "_zero_padded", "_max_seq_len"]
        return [name[1:] for name in names if (theirs[name] or 0) != (self._settings[name] or 0)]

    def joined(self, nodes: Sequence[Self], axis: int, is_concat: bool) -> Self:
        """As in RLlib, `num_grad_updates` becomes its mean over the rows."""
        node = copy.copy(self)
        known = [each for each in nodes if each._updates is not None]
        rows = sum(each._rows for each in known)
        node._updates = sum(each._updates * each._rows for each in known) / rows if rows else None
        return node

    def build(self, parts: Sequence[Any]) -> Any:
        contents = dict(zip(self.keys, parts, strict=True))
        try:
            return self.kind(contents, _num_grad_updates=self._updates, **self._settings)
        except (TypeError, ValueError, RuntimeError):
            return contents  # RLlib cannot count these rows, as when `seq_lens` was stacked.


class MultiAgentBatchNode(MappingNode):
    """A `MultiAgentBatch`: a `SampleBatch` for each policy, and a count of environment steps."""

    is_batch = True

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        self._env_steps = like.count
        self._rows = [batch.count for _, batch in self.pairs(like)]

    @staticmethod
    def pairs(container: Any) -> Iterable[tuple[Any, Any]]:
        return MappingNode.pairs(container.policy_batches)

    def joined(self, nodes: Sequence[Self], axis: int, is_concat: bool) -> Self:
        node = copy.copy(self)
        node._env_steps = sum(each._env_steps for each in nodes)
        counts = [dict(zip(each.keys, each._rows, strict=True)) for each in nodes]
        node._rows = [sum(rows[key] for rows in counts) for key in self.keys]
        return node

    def build(self, parts: Sequence[Any]) -> Any:
        contents = dict(zip(self.keys, parts, strict=True))
        if not all(hasattr(part, "env_steps") for part in parts):
            return contents
        rows = [part.count for part in parts]
        # Once rows were cut or drawn, the policy that acted most gives the best count there is.
        return self.kind(contents, self._env_steps if rows == self._rows else max(rows))
