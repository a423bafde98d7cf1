"""This machine: what tells it from others, its cores and memory, and how it starts worker processes."""

from __future__ import annotations

import getpass
import importlib
import math
import multiprocessing
import os
import pickle
import socket
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from flash_data.support import locks

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# A limit's file, and the figures in memory.stat that count against it: in cgroups 2, and in cgroups 1.
_MEMORY = (("memory.max", ("anon", "shmem")), ("memory.limit_in_bytes", ("total_rss", "total_shmem")))
_CPU = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_RANKS_ON_HOST = (
    "LOCAL_WORLD_SIZE",
    "SLURM_NTASKS_PER_NODE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "WORLD_SIZE",
)
FORKS = sys.platform == "linux" and locks.CAN_FORK  # on macOS, the system's libraries do not survive a fork
CONTEXT: Any = multiprocessing.get_context("fork" if FORKS else "spawn")


def name() -> str:
    """Containers on different machines may have the same host name, but not the same boot id."""
    with suppress(OSError):
        return f"{socket.gethostname()} {(PROC / 'sys/kernel/random/boot_id').read_text().strip()}"
    return socket.gethostname()


def user() -> int | str:
    return os.getuid() if hasattr(os, "getuid") else getpass.getuser()


def available_memory() -> int:
    """The bytes that this host, container or job can still give out."""
    try:
        available = _figures(PROC / "meminfo")["MemAvailable:"] * 1024
    except (OSError, KeyError):
        if not hasattr(os, "sysconf"):
            return importlib.import_module("psutil").virtual_memory().available
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    for folder in _cgroups("memory"):
        for limit, used in _MEMORY:
            with suppress(OSError, ValueError, KeyError):  # absent, or "max"
                most, figures = int((folder / limit).read_text()), _figures(folder / "memory.stat")
                available = min(available, most - sum(figures[name] for name in used))
    return available


def cores_of_rank(ranks_on_host: int | None = None) -> int:
    """This rank's share of the job's cores. A launcher may have bound it to that share already."""
    own = _cores_of(0)
    ranks = ranks_on_host or _number(*_RANKS_ON_HOST) or 1
    granted = 0
    if "LOCAL_WORLD_SIZE" in os.environ:  # torchrun, which binds its workers if asked to
        job = max(own, _cores_of(os.getppid()) if "TORCHELASTIC_RUN_ID" in os.environ else 0)
    elif "SLURM_JOB_ID" in os.environ or "SLURM_CPUS_PER_TASK" in os.environ:
        job = _number("SLURM_CPUS_ON_NODE") or own
        granted = _number("SLURM_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU") if _number("SLURM_NTASKS") != 1 else 0
    elif _number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"):
        job = os.cpu_count() or own
    else:
        job = own
    return max(1, min(own, max(granted, job // ranks), _quota() // ranks))


def _cores_of(process: int) -> int:
    with suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(process))
    return os.cpu_count() or 1


def _quota() -> int:
    cores = 1 << 20
    for folder in _cgroups("cpu"):
        for names in _CPU:
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, any of which may hold the limit."""
    groups = [("", "/"), (controller, "/")]  # a container's own group may be mounted as the root
    with suppress(OSError):
        for line in (PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups.append((controllers and controller, path))
    for mount, path in groups:
        for group in (Path(path), *Path(path).parents):
            yield CGROUPS / mount / group.relative_to("/")


def _number(*names: str) -> int:
    """The value of the first of these environment variables that holds a number, or 0."""
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdigit()), 0)


def _figures(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}


@contextmanager
def starting(otherwise: str) -> Iterator[None]:
    """Around the start of processes. `otherwise` names the argument that does without them."""
    try:
        with locks.quiet() if FORKS else nullcontext():
            yield
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        if not FORKS:
            error.add_note(
                "On this system worker processes are spawned, so the source, the Task and their functions "
                f"must pickle. Define them at the top of a module, not as lambdas, or pass {otherwise}."
            )
        raise


def pipes_and_sockets() -> dict[int, int]:
    """The inode of each that is open, by its descriptor. The standard streams are left out."""
    found = {}
    for name in os.listdir(PROC / "self/fd") if FORKS and (PROC / "self/fd").is_dir() else ():
        with suppress(OSError):
            status = os.fstat(int(name))
            if int(name) > 2 and stat.S_IFMT(status.st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                found[int(name)] = status.st_ino
    return found


def let_go_of(inherited: dict[int, int]) -> None:
    """Their numbers stay taken, since the objects that own them may yet close them."""
    still_open = inherited.items() & pipes_and_sockets().items()  # a number may have been used again since
    with open(os.devnull, "r+b") as nothing:
        for descriptor, _ in still_open:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)


def end_with_parent(parent: int, seconds: float) -> None:
    """End this worker at most so many seconds after the process `parent`."""

    def watch() -> None:
        if FORKS:  # later forks hold the parent's end of our pipe too, so that says nothing
            while os.getppid() == parent:
                time.sleep(seconds)
        elif process := multiprocessing.parent_process():
            process.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
