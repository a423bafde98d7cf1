"""Checks that the C gives the same bytes on 64-bit ARM as on this machine.

    python -m tests.arm [--keep FOLDER]

It writes down every call that the tests of the kernels make. Then it compiles the C for ARM, and makes those
calls again in an ARM Python under qemu. It needs micromamba, and Debian's qemu-user, gcc-aarch64-linux-gnu
and libc6-dev-arm64-cross.
"""

import argparse
import contextlib
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.arm import calls

ROOT = Path(__file__).parents[2]
COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
TESTS = [
    "vision/test_codec.py",
    "vision/test_geometry.py",
    "vision/recipes/test_pixels.py",
    "shards/test_tar.py",
]


def run(*command):
    subprocess.run(list(map(str, command)), check=True, cwd=ROOT)


def make_python(folder):
    if not (folder / "numpy").exists():
        channel = ["--override-channels", "-c", "conda-forge", "--platform", "linux-aarch64"]
        run("micromamba", "create", "-qy", "-p", folder / "python", *channel, "python=3.12")
        wheels = [
            "--platform",
            "manylinux_2_28_aarch64",
            "--python-version",
            "3.12",
            "--only-binary",
            ":all:",
        ]
        run(sys.executable, "-m", "pip", "install", "-q", *wheels, "--target", folder / "numpy", "numpy")


def compile_for_arm(folder):
    """With the sources and flags of setup.py."""
    with mock.patch("setuptools.setup") as setup, contextlib.chdir(ROOT):
        runpy.run_path("setup.py")
    for extension in setup.call_args.kwargs["ext_modules"]:
        flags = [
            *extension.extra_compile_args,
            *(f"-D{name}={value}" for name, value in extension.define_macros),
        ]
        output = folder / f"{extension.name.rpartition('.')[2]}.abi3.so"
        headers = f"-I{folder}/python/include/python3.12"
        run(COMPILER, "-shared", "-fPIC", headers, *flags, *extension.sources, "-o", output, "-lm")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the ARM Python and the calls here")
    args = parser.parse_args()
    if missing := [tool for tool in (COMPILER, QEMU, "micromamba") if not shutil.which(tool)]:
        parser.error(f"{', '.join(missing)} must be on the PATH")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        make_python(folder)
        compile_for_arm(folder)
        with (folder / "calls").open("wb", buffering=0) as file:
            calls.record(file)
            if pytest.main(["-q", *(str(ROOT / "tests" / name) for name in TESTS)]):
                sys.exit("The tests fail on this machine.")
        python = [
            QEMU,
            "-L",
            "/usr/aarch64-linux-gnu",
            "-E",
            f"PYTHONPATH={folder}/numpy",
            folder / "python/bin/python",
        ]
        run(*python, calls.__file__, folder / "calls", folder)


if __name__ == "__main__":
    main()
