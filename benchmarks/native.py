"""Sees that a checkout's C is built, since flash_data would else fall back on slower Python.

It needs only the standard library, and imports nothing of flash_data: a failed import of the C is final.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

_REFUSAL = "Nothing was measured, since the figures would be those of the slower Python fallback."
_LOAD = """
import importlib.machinery, importlib.util, sys
for name in sys.argv[2:]:
    spec = importlib.machinery.PathFinder.find_spec(name, [sys.argv[1]]) or sys.exit(name + " is missing")
    importlib.util.module_from_spec(spec)
"""


def why_unbuilt(checkout: Path) -> str | None:
    """None if all its extensions load. Another process tries, so that this one holds no old build."""
    codecs = checkout / "flash_data" / "codecs"
    names = sorted({f"flash_data.codecs._{file.parent.name}" for file in codecs.glob("native/*/*.c")})
    if not names:
        return "it has no C sources of flash_data"
    done = subprocess.run([sys.executable, "-c", _LOAD, codecs, *names], capture_output=True, text=True)
    if done.returncode == 0:
        return None
    return _last_lines(done.stderr, 1) or f"loading it ended with status {done.returncode}"


def require(checkout: Path) -> None:
    """Exits unless it is built."""
    if why := why_unbuilt(checkout):
        sys.exit(
            f"The C in {checkout} is not built: {why}.\n{_REFUSAL}\n"
            "Fix: run there `FLASH_DATA_NEEDS_C=1 python setup.py build_ext --inplace`."
        )


def build(checkout: Path) -> None:
    """Builds it in place unless it loads already, with no network. Exits if that fails."""
    if not why_unbuilt(checkout):
        return
    print("Building flash_data's C in place.", flush=True)
    with tempfile.TemporaryDirectory() as folder:  # so that nothing of an earlier build is used
        done = subprocess.run(
            [sys.executable, "setup.py", "build_ext", "--inplace", "-t", folder, "-b", folder],
            cwd=checkout,
            env={**os.environ, "FLASH_DATA_NEEDS_C": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    if done.returncode:
        sys.exit(
            f"{_last_lines(done.stdout, 15)}\n\nflash_data's C could not be built.\n{_REFUSAL}\n"
            "Fix: install GCC or Clang, Python's headers and setuptools 77 or newer, and run this again."
        )
    require(checkout)


def _last_lines(text: str, count: int) -> str:
    return "\n".join(text.strip().splitlines()[-count:])
