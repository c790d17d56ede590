"""Damaged messages of every format give `ValueError`, and never a read outside the message."""

import os
import shutil
import struct
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from samples import Holder, Point, step

import obswire as ow
from obswire._wire import native as wire
from wire import damage

ROOT = Path(__file__).parents[2]
TRANSLATED = {
    name: ROOT / f"build/cython/src/obswire/{name}/native.c" for name in ("_batch", "_wire")
}


def encode(value):
    return bytes(wire.encode(value))


def test_random_damage_gives_errors_and_never_a_view_outside_the_message():
    damage.run(rounds=200)


# This loads the extensions in the folder that it is given, in place of the installed ones.
WITH_OTHER_EXTENSION = """
import importlib.util, sys

class Finder:
    def find_spec(name, path=None, target=None):
        if name in ("obswire._batch.native", "obswire._wire.native"):
            return importlib.util.spec_from_file_location(name, f"{sys.argv[1]}/{name}.so")

sys.meta_path.insert(0, Finder)
from wire import damage
assert damage.wire.__file__.startswith(sys.argv[1])
damage.run(rounds=200)
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(
    sys.platform != "linux" or not (TRANSLATED["_wire"].exists() and shutil.which("gcc")),
    reason="it needs Linux, gcc, and the C file that a build in this checkout leaves",
)
def test_the_same_under_the_sanitizers(tmp_path):
    includes = [ROOT / "ext", np.get_include(), sysconfig.get_path("include")]
    command = ["gcc", "-shared", "-fPIC", "-w"]
    command += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    command += [f"-I{folder}" for folder in includes]
    builds = [
        subprocess.Popen([*command, source, "-o", tmp_path / f"obswire.{name}.native.so"])
        for name, source in TRANSLATED.items()
    ]
    assert [build.wait() for build in builds] == [0, 0]

    # Arrow throws C++ exceptions, which the sanitizer can follow only if it finds their library.
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    settings = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
    }
    command = [sys.executable, "-c", WITH_OTHER_EXTENSION, tmp_path]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("value", [Holder(a=np.ones(3)), pa.table({"a": [1]})])
def test_a_damaged_pickle_is_not_run(value):
    whole = encode(value)
    start = whole.index(b"\x80\x05\x95")
    for at in range(start, start + 60):
        damaged = bytearray(whole)
        damaged[at] ^= 1
        with pytest.raises(ValueError, match="checksum"):
            ow.Batch.from_buffer(damaged).copy()


def test_a_class_that_is_not_defined_is_refused():
    damaged = bytearray(encode(Point(1, 2)))
    damaged[65] ^= 1
    with pytest.raises(ValueError, match="does not define"):
        ow.Batch.from_buffer(damaged).copy()


def test_text_that_is_no_unicode_is_refused_by_to_arrow():
    whole = encode({"x": np.full(2, -1, ">i4")})
    with pytest.raises(ValueError, match=r"value\['x'\]"):
        ow.Batch.from_buffer(whole.replace(b">i4", b">U1", 1)).to_arrow()


def test_every_damaged_length_of_a_leaf_is_noticed():
    for value in (step(), Holder(a=np.ones(100), b=np.ones(3))):
        whole = encode(value)
        (table_at,) = struct.unpack_from("<I", whole, 56)
        for at in range(table_at, table_at + 48, 8):
            for number in (-1, 10**6, 2**61, 2**63 - 1):
                damaged = bytearray(whole)
                struct.pack_into("<q", damaged, at, number)
                with pytest.raises(ValueError, match="damaged"):
                    ow.Batch.from_buffer(damaged).copy()


def test_a_message_cut_short_is_refused():
    whole = encode(step())
    for size in range(len(whole)):
        with pytest.raises(ValueError, match=r"damaged|not an obswire message"):
            ow.Batch.from_buffer(whole[:size]).copy()


def test_a_signature_cannot_ask_for_pointers():
    whole = encode(np.zeros(2, ">i8"))
    with pytest.raises(ValueError, match="dtype"):
        ow.Batch.from_buffer(whole.replace(b">i8", b"|O8", 1)).copy()


def test_a_later_format_is_refused_by_name():
    later = bytearray(encode(1))
    later[16] = 4
    with pytest.raises(ValueError, match=r"wire format 4.*Upgrade"):
        ow.Batch.from_buffer(later)
