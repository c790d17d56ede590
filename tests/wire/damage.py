"""Opens messages with random damage. The tests run this as it is, and under the sanitizers."""

import contextlib
import random
import struct
from pathlib import Path

import numpy as np
from samples import COMPILED, PICKLED, Point, arrays_in, step
from support import HAS_NUMPY_2

from obswire._memory.native import private_buffer
from obswire._wire import native as wire

DATA = Path(__file__).parents[1] / "data"
EXTREMES = [0, 1, 63, 64, 2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**63 - 1, 2**63, 2**64 - 1]


def messages():
    shared = np.ones((3, 2))
    values = [step(), [shared, shared], Point({1: shared}, None), np.array(["ab", "c"])]
    for value in (*values, *COMPILED.values(), *PICKLED.values()):
        yield bytes(wire.encode(value))
    names = ["plain-v1", "pickled-v1"]
    if HAS_NUMPY_2:
        names.append("mixed-v1")  # it holds a pickle that numpy 1 cannot read
    for name in names:
        yield (DATA / f"{name}.arrows").read_bytes()


def buffer_of(data):
    message = private_buffer(len(data))
    message.fill(data)
    return message


def damaged(whole, chance):
    """A copy with one or two wrong numbers in its preamble, its signature or its table."""
    signature_size, table_at, table_size = struct.unpack_from("<III", whole, 52)
    parts = [range(16, 20), range(52, 64), *[range(64, 64 + signature_size)] * 4]
    parts += [range(table_at, table_at + table_size, 8)] * 2 * bool(table_size)
    data = bytearray(whole)
    for _ in range(chance.randint(1, 2)):
        at, width = chance.choice(chance.choice(parts)), chance.choice([1, 1, 4, 8])
        number = chance.choice([chance.choice(EXTREMES), chance.randrange(29)])
        data[at : at + width] = number.to_bytes(8, "little")[:width]
    return data


def opens(data, intact):
    """Read a message in every way. False if it is refused."""
    message = buffer_of(data)
    for first in ([], [intact]):
        stacker = wire.MessageStacker(2)
        if all(map(stacker.add_buffer, [*first, message])):
            with contextlib.suppress(ValueError):
                stacker.result()
            stacker.messages()
    with contextlib.suppress(ValueError):
        wire.decode_slot(message)
    try:
        batch = wire.batch_of(message, None, False)
        batch.copy()
    except ValueError:
        return False
    start = np.frombuffer(message, "u1").ctypes.data
    for array in arrays_in(wire.decode(message)):
        is_view = array.size and type(array) is np.ndarray  # Format 1 copied other classes.
        assert not is_view or start <= array.ctypes.data <= start + len(data) - array.nbytes
    with contextlib.suppress(ValueError):
        batch.to_arrow()
    return True


def run(rounds):
    chance, outcomes = random.Random(0), []
    for whole in messages():
        intact = buffer_of(whole)
        assert opens(whole, intact)
        outcomes += [opens(damaged(whole, chance), intact) for _ in range(rounds)]
    assert outcomes.count(False) > len(outcomes) / 2
