"""RLlib's DQN and SAC, with obswire's replay buffer and transport.

This package imports RLlib and torch. Of obswire it uses the public interface, `_memory.machine`,
`_values` and `_units`. docs/internals/rllib.md describes its parts.
"""

from obswire.rllib._algorithm import accelerate

__all__ = ["accelerate"]
