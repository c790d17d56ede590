"""Values as Arrow tables with one row per step, and back.

Arrow's own types say most about a column, so that any reader can use it. What they cannot say is
in notes.py. docs/internals/tables.md has the whole format.
"""
