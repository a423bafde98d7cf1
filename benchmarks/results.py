"""benchmarks/results.json: the latest figures of each case and study, with what they were measured on."""

from __future__ import annotations

import datetime
import json
import os
import platform
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from benchmarks import environments
from benchmarks.runner import Runner

PATH = environments.ROOT / "benchmarks" / "results.json"


def load(path: Path = PATH) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {"cases": {}, "studies": {}}


def merge(kind: str, name: str, entry: dict[str, Any], path: Path = PATH) -> None:
    """Replace one entry of "cases" or "studies", and keep the others."""
    results = load(path)
    results[kind][name] = _rounded(entry)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(path)


def conditions(runner: Runner, names: Iterable[str]) -> dict[str, Any]:
    """The date, hardware, settings and versions of a measurement that used these environments."""
    versions = {"python": platform.python_version()}
    for name in dict.fromkeys([environments.MAIN, *names]):
        versions |= _versions(name)
    return {
        "date": datetime.date.today().isoformat(),
        "hardware": _hardware(len(runner.cpus)),
        "runs": runner.runs,
        "seconds": runner.seconds,
        "versions": versions,
    }


@cache
def _versions(name: str) -> dict[str, str]:
    environment = environments.find(name)
    return {} if environment.missing else environments.versions(environment)


@cache
def _hardware(cores: int) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    gpus = []
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True)
        gpus = answer.stdout.splitlines() if answer.returncode == 0 else []
    return (
        f"{cores} of {os.cpu_count()} cores ({models[0] if models else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, {gpus[0] if gpus else 'no GPU'}"
    )


def _rounded(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.5g}")
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    return [_rounded(item) for item in value] if isinstance(value, list | tuple) else value
