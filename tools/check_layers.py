"""Check the import-linter contracts in pyproject.toml, for the extensions as well as for Python.

import-linter reads only Python. So it is given a copy of the source in which each extension is a
module that holds the imports of its Cython files.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IMPORT = re.compile(r"^\s*(?:from ([\w.]+) c?import|c?import ([\w.]+))", re.MULTILINE)


def main():
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "obswire")
        shutil.copytree(ROOT / "src" / "obswire", copy, ignore=shutil.ignore_patterns("*.so"))
        for declarations in copy.rglob("*.pxd"):
            declarations.with_suffix(".py").touch()
        for extension in copy.rglob("*.pyx"):
            sources = [extension, *extension.parent.glob("*.px[di]")]
            found = [IMPORT.findall(source.read_text("utf-8")) for source in sources]
            modules = sorted({first or second for each in found for first, second in each})
            extension.with_suffix(".py").write_text("".join(f"import {m}\n" for m in modules))
        command = ["lint-imports", "--no-cache", "--no-logo"]
        return subprocess.call(command, cwd=ROOT, env={**os.environ, "PYTHONPATH": folder})


if __name__ == "__main__":
    sys.exit(main())
