"""The functions that stored messages name in their pickles. They must stay at this path."""

from obswire._codec.pickling import restore_handle, restore_table, restore_tensor

__all__ = ["restore_handle", "restore_table", "restore_tensor"]
