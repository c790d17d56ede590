"""Which memory mapping an address lies in. Nothing else shows Ray's fallback memory."""

import ctypes
import os
import struct
import sys
from pathlib import Path
from typing import NamedTuple


class Mapping(NamedTuple):
    """The whole of a mapped file, in this process's addresses."""

    start: int
    size: int


def mapping_of(address: int) -> Mapping | None:
    """The mapped file that holds `address`; None if none does, or the system will not say."""
    try:
        return _look_up(address)
    except OSError:
        return None


if sys.platform == "win32":
    _MEM_MAPPED = 0x40000

    class _Region(ctypes.Structure):
        """MEMORY_BASIC_INFORMATION."""

        _fields_ = (
            ("start", ctypes.c_size_t),
            ("allocation", ctypes.c_size_t),
            ("first_protection", ctypes.c_uint32),
            ("size", ctypes.c_size_t),
            ("state", ctypes.c_uint32),
            ("protection", ctypes.c_uint32),
            ("kind", ctypes.c_uint32),
        )

    def _region(address: int) -> _Region:
        region = _Region()  # stays zero if the call fails
        ctypes.windll.kernel32.VirtualQuery(
            ctypes.c_void_p(address), ctypes.byref(region), ctypes.c_size_t(ctypes.sizeof(region))
        )
        return region

    def _look_up(address: int) -> Mapping | None:
        region = _region(address)
        if region.kind != _MEM_MAPPED:
            return None
        start = end = region.allocation
        while (region := _region(end)).allocation == start:
            end = region.start + region.size
        return Mapping(start, end - start)

elif sys.platform == "darwin":
    _PROC_PIDREGIONPATHINFO = 8
    # Of `struct proc_regionwithpathinfo`: pri_offset, pri_address, pri_size and vst_size.
    _REGION = struct.Struct("=16xQ56xQQ88xq1080x")

    def _look_up(address: int) -> Mapping | None:
        info = ctypes.create_string_buffer(_REGION.size)
        filled = ctypes.CDLL(None).proc_pidinfo(
            os.getpid(), _PROC_PIDREGIONPATHINFO, ctypes.c_uint64(address), info, len(info)
        )
        offset, start, size, file_size = _REGION.unpack(info.raw)
        if filled != len(info) or not 0 <= address - start < min(size, file_size - offset):
            return None
        return Mapping(start - offset, file_size)

else:

    def _look_up(address: int) -> Mapping | None:
        # `madvise` and `mprotect` cut a mapping into pieces, which still agree on where it starts.
        ends: dict[tuple[bytes, bytes, int], int] = {}
        found = None
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, _, offset, device, inode = line.split()[:5]
            low, high = (int(bound, 16) for bound in span.split(b"-"))
            whole = (device, inode, low - int(offset, 16))
            ends[whole] = high
            if low <= address < high and inode != b"0":
                found = whole
        return None if found is None else Mapping(found[2], ends[found] - found[2])
