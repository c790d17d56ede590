"""The C core's stress tests, in the folder `stress`, under the compilers' sanitizers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="the stress test needs POSIX threads"),
]

STRESS = Path(__file__).parent / "stress"
CORE = Path(__file__).parents[2] / "ext" / "queue"
FLAGS = ["-std=c11", "-O1", "-g", "-pthread", "-D_GNU_SOURCE=", "-fno-sanitize-recover=all"]
WARNINGS = ["-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Werror"]
SEED, MESSAGES = 1, 1500


def run(*command):
    environment = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=240, env=environment
    )


def compiler_with(sanitize, folder):
    """The command of a compiler whose sanitizer runtime is installed, and starts on this kernel."""
    source, probe = folder / "probe.c", folder / "probe"
    source.write_text("int main(void) { return 0; }\n")
    for compiler in filter(shutil.which, ["gcc", "clang"]):
        command = [compiler, *FLAGS, f"-fsanitize={sanitize}"]
        if run(*command, source, "-o", probe).returncode == 0 and run(probe).returncode == 0:
            return command
    verdict = pytest.fail if os.environ.get("CI") else pytest.skip
    raise verdict.Exception(f"neither gcc nor clang can build and run with -fsanitize={sanitize}")


@pytest.mark.parametrize("sanitize", ["thread", "address,undefined"])
@pytest.mark.parametrize("name", ["stress", "moving", "copying"])
def test_the_core_passes_the_stress_test(name, sanitize, tmp_path):
    program = tmp_path / "stress"
    options = [*WARNINGS, "-I", CORE, "-include", STRESS / "mortal.h", "-o", program]
    built = run(
        *compiler_with(sanitize, tmp_path),
        *options,
        *CORE.parent.glob("*/*.c"),
        STRESS / "audit.c",
        STRESS / f"{name}.c",
    )
    assert built.returncode == 0, built.stderr

    done = run(program, SEED, MESSAGES)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr


def test_the_lz4_decoder_stays_within_its_buffers(tmp_path):
    program, compiler = tmp_path / "decode", compiler_with("address,undefined", tmp_path)
    built = run(*compiler, *WARNINGS, STRESS / "lz4_decode.c", "-o", program)
    assert built.returncode == 0, built.stderr
    done = run(program, SEED, MESSAGES)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
