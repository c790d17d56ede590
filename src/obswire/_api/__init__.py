"""The handles that users hold: their calls, their arguments and their errors."""
