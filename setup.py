"""Builds the extensions. All other metadata is in pyproject.toml."""

import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup


def _c_files(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path("ext").glob(pattern))


# Every C file compiles on every platform; those for another system compile to nothing.
COPYING = _c_files("region/copy.c", "region/helper.c")
C_SOURCES = {
    "_tree": [],
    "_memory": [*COPYING, *_c_files("region/os_*.c")],
    "_batch": [],
    "_wire": [],
    "_shm": [file for file in _c_files("region/*.c", "queue/*.c") if file not in COPYING],
    "_replay": [],
    "envs": _c_files("region/os_*.c"),
}
MACROS = [("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")]
FLAGS = ["/std:c11"] if sys.platform == "win32" else []  # MSVC's default is older


def extensions() -> list[Extension]:
    """The extensions, with their Cython sources translated to C."""
    headers = sorted(p.as_posix() for p in Path("ext").rglob("*.h"))
    return cythonize(
        [
            Extension(
                f"obswire.{package}.native",
                [f"src/obswire/{package}/native.pyx", *sources],
                include_dirs=["ext", numpy.get_include()],
                define_macros=MACROS,
                extra_compile_args=FLAGS,
                depends=headers,
            )
            for package, sources in C_SOURCES.items()
        ],
        build_dir="build/cython",
        include_path=["src"],
    )


if __name__ == "__main__":
    setup(ext_modules=extensions())
