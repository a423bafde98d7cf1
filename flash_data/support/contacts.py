"""What a batch rests on outside the process: the files that we read for it, and whatever else is touched.

A batch that is made before its epoch begins is kept only if all of that is known, and is still the same.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from flash_data.support.files import version_of

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "os.fork", "socket.__new__", "subprocess.Popen"})
_local = threading.local()


class Contacts:
    """Counts a worker process's dealings with the outside. The kernel's count takes in those of C code."""

    current: Contacts | None = None

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self.others = 0  # Python's events, less the calls that are our own
        with suppress(OSError):
            self._descriptor = os.open("/proc/self/io", os.O_RDONLY) if hasattr(os, "pread") else None
        sys.addaudithook(self._note)
        Contacts.current = self

    def count(self) -> int:
        """Where the system does not tell, it is never the same twice."""
        if self._descriptor is None:
            self.others += 1
            return self.others
        figures = os.pread(self._descriptor, 256, 0).split()
        self.others -= 1
        return self.others + sum(int(figures[figures.index(name) + 1]) for name in (b"syscr:", b"syscw:"))

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            self.others += 1


@contextmanager
def own_read(path: str) -> Iterator[None]:
    """Around our own read of a file."""
    note_file(path)
    contacts = Contacts.current
    before = contacts.count() if contacts else 0
    yield
    if contacts:
        ours = contacts.count() - before
        contacts.others -= ours


def note_file(path: str) -> None:
    if (versions := getattr(_local, "versions", None)) is not None:
        versions.setdefault(path, version_of(path))


@contextmanager
def noting_versions() -> Iterator[dict[str, list[int] | None]]:
    """Gathers the state of each file before this thread reads it."""
    _local.versions = {}
    try:
        yield _local.versions
    finally:
        _local.versions = None
