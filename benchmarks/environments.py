"""Installs each peer in an environment of its own, because their pins and native libraries clash.

python -m benchmarks.environments [name ...]
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / ".bench"
MAIN, BESIDE = "main", "beside"

# Peers would otherwise look for updates, report usage or ask a cloud for credentials.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "WANDB_MODE": "disabled",
}


@dataclass(frozen=True)
class Recipe:
    """How to install a peer.

    Attributes:
        check: Python code that runs without error once the peer works.
        versions: The distributions whose versions go into the results.
        pip: The arguments of each `pip install`.
        system: Debian or Ubuntu packages.
        conda: conda-forge packages, for a peer that needs another Python. Without them the environment is
            a venv that also sees the main one's packages, so that torch is not installed twice.
    """

    check: str
    versions: list[str]
    pip: list[list[str]] = field(default_factory=list)
    system: list[str] = field(default_factory=list)
    conda: list[str] = field(default_factory=list)


RECIPES = {
    "ffcv": Recipe(
        check="import ffcv.loader, ffcv.writer",
        versions=["ffcv"],
        pip=[["--no-deps", "ffcv==1.0.2", "terminaltables", "pytorch_pfn_extras", "fastargs", "assertpy"]],
        system=["pkg-config", "libopencv-dev", "libturbojpeg0-dev"],
    ),
    "events": Recipe(
        check="import tonic.transforms, evlib",
        versions=["tonic", "evlib"],
        pip=[["tonic==1.7.0", "evlib"]],
    ),
    "grain": Recipe(check="import grain", versions=["grain"], pip=[["grain==0.2.19"]]),
    "lerobot": Recipe(
        check="import lerobot.datasets.lerobot_dataset, torchcodec.decoders",
        versions=["lerobot", "torchcodec", "torch"],
        pip=[["lerobot[dataset]==0.7.1"]],
        conda=["python=3.12", "ffmpeg=7", "pip"],
    ),
    "litdata": Recipe(
        check="import litdata, torchcodec.decoders",
        versions=["litdata", "torchcodec"],
        pip=[["litdata==0.2.76", "torchcodec"]],
        system=["ffmpeg"],
    ),
    "mosaic": Recipe(
        check="import streaming",
        versions=["mosaicml-streaming"],
        # Its other dependencies are the clients of five clouds, and older releases of ours.
        pip=[
            ["--no-deps", "mosaicml-streaming==0.13.0"],
            ["brotli", "catalogue", "python-snappy", "xxhash", "zstd"],
        ],
    ),
    "spdl": Recipe(
        check="import spdl.io, spdl.pipeline; spdl.io.get_video_filter_desc(scale_width=2, scale_height=2)",
        versions=["spdl"],
        pip=[["spdl==0.8.*"]],
        system=["ffmpeg"],
    ),
    "turboloader": Recipe(
        check="from turboloader import DataLoader",
        versions=["turboloader"],
        pip=[["turboloader==2.39.0"]],
    ),
}
MAIN_VERSIONS = [
    "flash-data",
    "torch",
    "torchvision",
    "pytorch-lightning",
    "pillow",
    "timm",
    "albumentations",
    "webdataset",
    "nvidia-dali-cuda130",
    "datasets",
]


@dataclass(frozen=True)
class Environment:
    """An interpreter and the variables it needs, or else why it is `missing`."""

    name: str
    python: Path
    variables: dict[str, str] = field(default_factory=dict)
    missing: str | None = None

    def process_variables(self) -> dict[str, str]:
        """All the variables for a process that imports `benchmarks` in this environment."""
        own = {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}  # peers are installed without bytecode
        return {**os.environ, **OFFLINE, **own, **self.variables}


class _CannotInstall(Exception):
    pass


def find(name: str) -> Environment:
    """The environment as it is now. Installs nothing."""
    if name == MAIN:
        return Environment(name, Path(sys.executable))
    if name not in RECIPES:
        raise ValueError(f"No environment is called {name!r}. There are: {', '.join([MAIN, *RECIPES])}.")
    stamp = _folder(name) / "installed.json"
    ready = stamp.exists() and stamp.read_text() == _stamp(name)
    return _environment(name, None if ready else "not installed")


def beside(checkout: Path) -> Environment:
    """The main environment and these benchmarks, with another checkout's package."""
    link = WORK / BESIDE / "flash_data"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(checkout.resolve() / "flash_data")
    variables = {"PYTHONPATH": f"{link.parent}{os.pathsep}{ROOT}", "PYTHONSAFEPATH": "1"}
    return Environment(BESIDE, Path(sys.executable), variables)


def ensure(name: str) -> Environment:
    """The environment, installed first if it is absent or its recipe has changed."""
    found = find(name)
    if not found.missing:
        return found
    log_path = WORK / "envs" / f"{name}.log"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    print(f"Installing {name} (log: {log_path.relative_to(ROOT)})", flush=True)
    try:
        with log_path.open("w") as log:
            _install(name, log)
    except _CannotInstall as error:
        return _environment(name, str(error))
    (_folder(name) / "installed.json").write_text(_stamp(name))
    return _environment(name, None)


def versions(environment: Environment) -> dict[str, str]:
    """The versions of the packages that matter in an environment."""
    main = environment.name == MAIN
    code = (
        "import importlib.metadata as m, json, sys\n"
        "print(json.dumps({n: d.version for n in sys.argv[1:] for d in list(m.distributions(name=n))[:1]}))"
    )
    names = MAIN_VERSIONS if main else RECIPES[environment.name].versions
    command = [str(environment.python), "-c", code, *names]
    found = json.loads(subprocess.check_output(command, env=environment.process_variables()))
    return {
        f"{name} (for {environment.name})" if not main and name in MAIN_VERSIONS else name: version
        for name, version in found.items()
    }


def _folder(name: str) -> Path:
    return WORK / "envs" / name


def _stamp(name: str) -> str:
    recipe = RECIPES[name]
    return json.dumps({**asdict(recipe), "main": None if recipe.conda else sysconfig.get_path("purelib")})


def _environment(name: str, missing: str | None) -> Environment:
    variables = {"LD_LIBRARY_PATH": str(_folder(name) / "lib")} if RECIPES[name].conda else {}
    return Environment(name, _folder(name) / "bin" / "python", variables, missing)


def _install(name: str, log: IO[str]) -> None:
    recipe = RECIPES[name]
    environment = _environment(name, None)
    python = str(environment.python)
    _install_system(recipe.system, log)
    if not recipe.conda:
        _make_venv(_folder(name))
    elif not environment.python.exists():
        _make_conda(_folder(name), recipe.conda, log)
    for arguments in recipe.pip:
        _run("pip install", [python, "-m", "pip", "install", "--no-compile", *arguments], log)
    _run("its import", [python, "-c", recipe.check], log, environment.process_variables())


def _install_system(packages: list[str], log: IO[str]) -> None:
    if not shutil.which("dpkg-query"):
        return  # another system: the build or the import says what it lacks
    absent = [package for package in packages if not _has_system_package(package)]
    if not absent:
        return
    install = ["install", "-y", "--no-install-recommends", *absent]
    if os.geteuid() != 0:
        raise _CannotInstall(f"needs system packages: sudo apt-get {' '.join(install)}")
    print(f"  apt-get {' '.join(install)}", flush=True)
    variables = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    _run("apt-get update", ["apt-get", "update"], log, variables)
    _run("apt-get install", ["apt-get", "-o", "DPkg::Lock::Timeout=300", *install], log, variables)


def _has_system_package(package: str) -> bool:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True, text=True).stdout == "installed"


def _make_venv(folder: Path) -> None:
    venv.create(folder, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "main-environment.pth").write_text(sysconfig.get_path("purelib") + "\n")


def _make_conda(folder: Path, packages: list[str], log: IO[str]) -> None:
    if not shutil.which("micromamba"):
        raise _CannotInstall(f"needs micromamba on PATH, to install {', '.join(packages)}")
    channel = ["--override-channels", "-c", "conda-forge"]
    _run("micromamba create", ["micromamba", "create", "-y", "-p", str(folder), *channel, *packages], log)


def _run(what: str, command: list[str], log: IO[str], variables: dict[str, str] | None = None) -> None:
    print("$", *command, file=log, flush=True)
    if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables).returncode:
        raise _CannotInstall(f"{what} failed; see {Path(log.name).relative_to(ROOT)}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Install the peers that the benchmarks compare with.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(RECIPES)}; by default all")
    names = parser.parse_args().names or list(RECIPES)
    if unknown := set(names) - set(RECIPES):
        parser.error(f"no such environment: {', '.join(sorted(unknown))}")
    for name in names:
        missing = ensure(name).missing
        print(f"{name}: {'missing: ' + missing if missing else 'ready'}", flush=True)


if __name__ == "__main__":
    main()
