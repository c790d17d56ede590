"""What the options of a replay buffer say about each part of a step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from obswire._errors import ShapeError
from obswire._replay.options import Options
from obswire._tree.optional import KeyTree, below, key_tree, readings
from obswire._tree.tree import Node, node_of

Names = tuple[Any, ...]


class _Rule(NamedTuple):
    """`setting` has `value` in the part that `names` lead to, and everywhere below it."""

    names: Names
    setting: str
    value: Any


@dataclass(frozen=True)
class PartSettings:
    """The settings of one part, and the `rules` for parts below it. The nearest key decides.

    Attributes:
        optional: Which keys of the part a step may lack; True if it may lack the part itself.
        is_key: Whether `order` names it.
        dtype: The dtype that `dtypes` pins it to, or None.
        fill: What to store for None, or None to keep it.
    """

    optional: KeyTree = None
    is_key: bool = False
    dtype: np.dtype[Any] | None = None
    fill: Any = None
    rules: tuple[_Rule, ...] = field(default=(), repr=False)

    @classmethod
    def of_step(cls, options: Options) -> Self:
        by_setting: dict[str, dict[Any, Any]] = {
            "is_key": dict.fromkeys(options.order_keys, True),
            "dtype": options.dtypes,
            "fill": options.fill,
        }
        rules = [
            _Rule(names, setting, value)
            for setting, values in by_setting.items()
            for key, value in values.items()
            for names in readings(key)
        ]
        return cls(key_tree(options.optional), rules=tuple(rules))

    def child(self, node: Node, index: int) -> "PartSettings":
        """The settings of one child, if this part is the container `node`."""
        own = {"is_key": self.is_key, "dtype": self.dtype}
        matches = [rule for rule in self.rules if node.index(rule.names[0]) == index]
        own |= {rule.setting: rule.value for rule in matches if len(rule.names) == 1}
        if "fill" not in own:
            own["fill"] = self._fill_of(node, index)
        deeper = [rule._replace(names=rule.names[1:]) for rule in matches if len(rule.names) > 1]
        optional = below(self.optional, node.keys[index], node)
        return PartSettings(optional, **own, rules=tuple(deeper))  # type: ignore[arg-type]

    @property
    def is_optional(self) -> bool:
        return self.optional is True

    def may_lack(self, key: Any) -> bool:
        """Whether some steps may have `key` in this part, and others not."""
        return below(self.optional, key) is True

    def _fill_of(self, node: Node, index: int) -> Any:
        """A fill is either nested like its part, or one value for every leaf in it."""
        if (given := node_of(self.fill)) is None:
            return self.fill
        fills = [fill for _, fill in given.pairs(self.fill)]
        at = given.index(node.names[index])
        at = given.index(node.keys[index]) if at is None else at
        if at is None or fills[at] is None:
            raise ShapeError(
                f"fill has {self.fill!r} for a part that has {node.names[index]!r} too: give a "
                "value for each of its keys, or one for all"
            )
        return fills[at]
