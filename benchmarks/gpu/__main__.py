"""Checks and measures the way to the GPU, on photos that it makes. Without one it runs small, on the CPU."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import shlex
import sys
import time
import tomllib
from typing import NoReturn

from benchmarks import native
from benchmarks.environments import ROOT

# The dependencies that this run imports, and their modules. It does without flash_data's others.
_ALIKE = ("bracex", "cachetools", "filelock", "fsspec", "numpy", "torch", "torchvision", "tqdm", "urllib3")
_MODULES = {name: name for name in _ALIKE} | {
    "lazy-loader": "lazy_loader",
    "pillow": "PIL",
    "pytorch-lightning": "pytorch_lightning",
    "pyyaml": "yaml",
}


def _refuse(problem: str, names: list[str]) -> NoReturn:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pins = {re.split(r"[^\w-]", pin)[0]: pin for pin in project["dependencies"]}
    command = shlex.join([sys.executable, "-m", "pip", "install", *(pins.get(name, name) for name in names)])
    sys.exit(
        f"{problem}\nFix: {command}\nWithout a network, fetch them elsewhere with `pip download`, "
        "and add `--no-index --find-links FOLDER`."
    )


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.parse_args()
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux, to pin processes")
    start = time.monotonic()
    if absent := [name for name, module in _MODULES.items() if not importlib.util.find_spec(module)]:
        # torch brings any filelock, and flash_data needs a recent one.
        _refuse(f"These are not installed: {', '.join(absent)}.", sorted({*absent, "filelock"}))
    native.build(ROOT)
    # If an import asked CUDA itself whether there is a GPU, no forked process could use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    try:
        from benchmarks.gpu import race
    except ImportError as error:
        _refuse(f"A dependency is too old or broken: {error}", sorted(_MODULES))
    is_sound = race.run()
    print(f"\nThis took {time.monotonic() - start:.0f} s.")
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
