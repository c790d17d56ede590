"""One roomy machine for each platform, for tables to vary."""

from obswire._memory.facts import Machine, Usage
from obswire._memory.sizing import GiB, KiB


def free(nbytes):
    return Usage(total=16 * GiB, free=nbytes)


LINUX = Machine("linux", free(10 * GiB), shm=free(8 * GiB))
WINDOWS = Machine("win32", free(10 * GiB), commit=free(14 * GiB), granularity=64 * KiB)
MACOS = Machine("darwin", free(10 * GiB), granularity=16 * KiB)
