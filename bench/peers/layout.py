"""A schema agreed in advance, for the peers that carry only bytes."""

import numpy as np

ALIGNMENT = 64


class Layout:
    """Where each leaf of messages such as `like` lies in a buffer of `size` bytes."""

    def __init__(self, like):
        self._leaves = []
        self.size = 0
        for key, leaf in like.items():
            array = np.asarray(leaf)
            self._leaves.append((key, array.shape, array.dtype, self.size))
            self.size += -(-array.nbytes // ALIGNMENT) * ALIGNMENT

    def views(self, buffer):
        """A message whose leaves are views of `buffer`. Scalars are left as 0-d arrays."""
        return {
            key: np.ndarray(shape, dtype, buffer, offset)
            for key, shape, dtype, offset in self._leaves
        }


def fill(views, value):
    """Copy a message into the views of a buffer."""
    for key, view in views.items():
        view[...] = value[key]
