"""Two append-only files that one host writes and any host reads: entries, and their index."""

from __future__ import annotations

import errno
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from flash_data.cache.encoding import Entry
from flash_data.cache.index import CHECK, OFFSET, ROW_BYTES, SIZE, row_checks
from flash_data.codecs.arrow_stream import SCHEMA, batch_head
from flash_data.io.mapping import map_file
from flash_data.support import locks
from flash_data.support.descriptors import open_binary, read_at, write_at

ENTRIES, INDEX, LOCK = range(3)
_LOCK_SECONDS = 10.0  # a stopped job must not stop this one


class Segment:
    """
    Attributes:
        bytes: The entries, as far as they were mapped.
        index_bytes: How much of the index has been read.
    """

    def __init__(self) -> None:
        self.bytes = np.empty(0, np.uint8)
        self.index_bytes = 0
        self._seen = (0, 0)

    @contextmanager
    def opened(self, which: int, write: bool = False) -> Iterator[int]:
        raise NotImplementedError
        yield

    def status(self, which: int) -> os.stat_result:
        raise NotImplementedError

    def new_rows(self) -> np.ndarray:
        """The sound rows that were written since the last look."""
        raw = b""
        with suppress(OSError):  # a cache that was cleared has nothing new
            size = self.status(INDEX).st_size // ROW_BYTES * ROW_BYTES
            self.index_bytes = min(self.index_bytes, size)
            if size > self.index_bytes:
                with self.opened(INDEX) as index:
                    raw = read_at(index, size - self.index_bytes, self.index_bytes)
        rows = np.frombuffer(raw, "<u8", len(raw) // ROW_BYTES * 6).reshape(-1, 6)
        self.index_bytes += rows.nbytes
        return rows[row_checks(rows) == rows[:, CHECK]] if len(rows) else rows

    def remap(self) -> bool:
        """Follow the entries' file. True if it has changed, and not by appending."""
        before = self._seen
        with suppress(OSError):
            status = self.status(ENTRIES)
            if status.st_size != len(self.bytes):
                with self.opened(ENTRIES) as entries:
                    self.bytes = map_file(entries, status.st_size, private=True)
            self._seen = status.st_size, status.st_mtime_ns
        return self._seen != before and self._seen[0] <= before[0]

    def append_entries(self, rows: np.ndarray, entries: Sequence[Entry]) -> None:
        """Under the lock. Completes the rows, which make the entries exist once they are appended too."""
        with self.opened(ENTRIES, write=True) as file:
            end = os.fstat(file).st_size
            lead = bytes(-end % 8) if end else SCHEMA
            head = lead + batch_head(end + len(lead), rows[:, 0], [entry.size for entry in entries])
            rows[:, OFFSET] = np.cumsum(rows[:, SIZE]) - rows[:, SIZE] + np.uint64(end + len(head))
            rows[:, CHECK] = row_checks(rows)
            try:
                write_at(file, [head, *(part for entry in entries for part in entry.parts)], end)
            except OSError:
                with suppress(OSError):
                    os.ftruncate(file, end)
                raise

    def append_rows(self, rows: np.ndarray) -> None:
        with self.opened(INDEX, write=True) as file:
            write_at(file, [rows.tobytes()], self.index_bytes)
        self.index_bytes += rows.nbytes

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps out this host's other processes. POSIX locks do not keep out other threads."""
        with self.opened(LOCK, write=True) as file, locks.locked_file(file, _LOCK_SECONDS):
            yield


class MemorySegment(Segment):
    """Owns the descriptors of two files without names."""

    def __init__(self, entries: int, index: int) -> None:
        super().__init__()
        self._files = entries, index, index
        for descriptor in (entries, index):
            weakref.finalize(self, os.close, descriptor).atexit = False

    @contextmanager
    def opened(self, which: int, write: bool = False) -> Iterator[int]:
        yield self._files[which]

    def status(self, which: int) -> os.stat_result:
        return os.fstat(self._files[which])


class DiskSegment(Segment):
    """Keeps no file open, so that a Mix can have a cache for each of many sources."""

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__()
        self._paths = list(map(str, paths))
        self._inode: int | None = None

    @contextmanager
    def opened(self, which: int, write: bool = False) -> Iterator[int]:
        descriptor = open_binary(self._paths[which], write)
        try:
            if which != LOCK and self._inode is not None:
                self.status(ENTRIES)
            yield descriptor
        finally:
            os.close(descriptor)

    def status(self, which: int) -> os.stat_result:
        status = os.stat(self._paths[which])
        if which == ENTRIES and status.st_size:  # once it is mapped, no other file can get its inode
            self._inode = self._inode or status.st_ino
        if which == ENTRIES and self._inode not in (None, status.st_ino):
            raise FileNotFoundError(errno.ENOENT, "it has been cleared")
        return status
