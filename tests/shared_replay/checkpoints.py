"""Reading a checkpoint as docs/internals/replay-format.md describes it, without any store."""

import pickle
import struct


def read(path):
    """The header, and each shard's state."""
    with open(path, "rb") as file:
        assert file.readline() == b"obswire shared replay\n"

        def block():
            size, _ = struct.unpack("<II", file.read(8))
            return file.read(size)

        header = pickle.loads(block())
        states = [pickle.loads(b"".join(iter(block, b""))) for _ in range(header["shards"])]
        assert not file.read()
    return header, states


def steps_in(path):
    return [step for state in read(path)[1] for step in state["buffer"]]
