"""Builds the extensions. All other metadata is in pyproject.toml."""

import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# Every C file compiles on every platform; those for another system compile to nothing.
SOURCES = {
    "obswire._core": [
        "ext/_core.pyx",
        *sorted(p.as_posix() for p in Path("ext/arena").glob("*.c")),
    ],
    "obswire._replay.native": ["src/obswire/_replay/native.pyx"],
}
MACROS = [("Py_LIMITED_API", "0x030B0000"), ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")]
FLAGS = ["/std:c11"] if sys.platform == "win32" else []  # MSVC's default is older


def extensions() -> list[Extension]:
    """The extensions, with their Cython sources translated to C."""
    headers = sorted(p.as_posix() for p in Path("ext").rglob("*.h"))
    return cythonize(
        [
            Extension(
                name,
                sources,
                include_dirs=["ext", numpy.get_include()],
                define_macros=MACROS,
                extra_compile_args=FLAGS,
                depends=headers,
                py_limited_api=True,
            )
            for name, sources in SOURCES.items()
        ],
        build_dir="build/cython",
        include_path=["ext"],
    )


if __name__ == "__main__":
    setup(ext_modules=extensions(), options={"bdist_wheel": {"py_limited_api": "cp311"}})
