"""Notes which files users' code reads, however it puts their paths together."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib")})
_NO_DATA = (*LIBRARIES, "/proc/", "/sys/", "/dev/null", "/dev/urandom")
_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_local = threading.local()

Versions = Mapping[str, list[int] | None]


@contextmanager
def noting_files(paths: set[str]) -> Iterator[None]:
    """Adds what this thread reads or lists to `paths`. Files that C code opens by itself are not seen."""
    _listen()
    outer = getattr(_local, "paths", None)
    _local.paths = paths
    try:
        yield
    finally:
        _local.paths = outer
        if outer is not None:
            outer |= paths


def version_of(path: str) -> list[int] | None:
    """Changes when the file does. Unlike the time of modification, that of change cannot be set back."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def versions_of(paths: Iterable[str]) -> Versions:
    return {path: version_of(path) for path in sorted(paths)}


def are_unchanged(versions: Versions) -> bool:
    return all(version_of(path) == version for path, version in versions.items())


@functools.cache
def _listen() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (paths := getattr(_local, "paths", None)) is None:
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_EXCL):
        return
    path = "." if arguments[0] is None else arguments[0]
    is_import = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
    if isinstance(path, str | bytes | os.PathLike) and not is_import:
        path = os.fsdecode(path)
        if not path.startswith(_NO_DATA):
            paths.add(path)
