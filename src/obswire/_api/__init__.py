"""The handles that users hold: their calls, their arguments and their errors.

This package may import every package but `_cli` and `_replay`.
"""
