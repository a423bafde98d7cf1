"""Two append-only files that any number of threads and processes share: entries, and their index.

An entry exists once its index row is written, and rows and entries both carry checksums. So whatever
happens to a writer or to the files, a reader gets either the right bytes or a miss.
"""

from __future__ import annotations

import errno
import fcntl
import logging
import mmap
import os
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from flash_data.formats.arrow_stream import SCHEMA, batch_head
from flash_data.sources.cache.encoding import Entry
from flash_data.sources.cache.index import (
    CHECK,
    CRC,
    DAMAGED,
    GOOD,
    LAYOUT,
    OFFSET,
    ROW_BYTES,
    SIZE,
    UNCHECKED,
    Index,
    row_checks,
)

logger = logging.getLogger("flash_data")

_LOCK_SECONDS = 10.0
_MOST_PARTS = 1024  # IOV_MAX
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_stores: weakref.WeakValueDictionary[Any, Store] = weakref.WeakValueDictionary()
_opening = threading.RLock()
_reading = threading.RLock()  # guards every Index, so that a fork never copies one half-changed


class Found(NamedTuple):
    """`offsets` into `data` and `layouts` mean something only where `present`."""

    data: np.ndarray
    offsets: np.ndarray
    layouts: np.ndarray
    present: np.ndarray


class Store:
    """Owns the two descriptors. Get one through `shared`: POSIX locks need one Store a process.

    Args:
        has_room: Says whether a cache of so many bytes is reasonable, where there is no budget.
        durable: The files are on a disk, where they can be damaged.
    """

    def __init__(
        self, name: str, data: int, index: int, has_room: Callable[[int], bool], durable: bool
    ) -> None:
        self.name = name
        self.read_only = False
        self._data, self._index_file = data, index
        self._has_room, self._durable = has_room, durable
        self._writing = threading.Lock()
        self._index = Index()
        self._index_bytes = 0
        self._bytes = np.empty(0, np.uint8)
        self._seen = (0, 0)
        self._said: set[str] = set()
        weakref.finalize(self, _close_all, data, index).atexit = False

    def __len__(self) -> int:
        with _reading:
            self._refresh()
            return len(self._index)

    def find(self, ids: np.ndarray) -> Found:
        with _reading:
            if self._durable:
                self._notice_changes()
            numbers = self._numbers(ids)
            data, rows, states = self._bytes, self._index.rows[numbers], self._index.states[numbers]
        present = states == GOOD
        if not present.all() and (unchecked := np.flatnonzero(states == UNCHECKED)).size:
            present[unchecked] = [
                zlib.crc32(data.data[start : start + size]) == crc and start + size <= len(data)
                for start, size, crc in rows[unchecked][:, [OFFSET, SIZE, CRC]].tolist()
            ]
            with _reading:
                self._index.states[numbers[unchecked]] = np.where(present[unchecked], GOOD, DAMAGED)
            if not present[unchecked].all():
                self.warn("has damaged entries, which are loaded afresh")
        return Found(data, rows[:, OFFSET].astype(np.int64), rows[:, LAYOUT], present)

    def has(self, ids: np.ndarray) -> np.ndarray:
        """Which ids have an entry that is not known to be damaged. Reads no entry."""
        with _reading:
            numbers = self._numbers(ids)
            return self._index.states[numbers] != DAMAGED

    def put(self, ids: np.ndarray, entries: Sequence[Entry], max_bytes: int | None) -> bool:
        """Store what is new. False means that there is no point in trying again."""
        if self.read_only:
            return False
        rows = np.zeros((len(ids), 6), "<u8")
        rows[:, 0] = ids
        rows[:, SIZE:CHECK] = [(e.size, e.layout, e.checksum() if self._durable else 0) for e in entries]
        try:
            with self._locked():
                new = np.flatnonzero(~self.has(ids))
                end = os.fstat(self._data).st_size
                needed = end + np.cumsum(rows[new, SIZE].astype(np.int64) + 16 + ROW_BYTES) + 512
                if max_bytes is not None:
                    fitting = new[needed + self._index_bytes <= max_bytes]
                else:
                    fitting = new if new.size and self._has_room(int(needed[-1])) else new[:0]
                if fitting.size:
                    self._append(rows[fitting], [entries[at] for at in fitting.tolist()], end)
        except OSError as error:
            self.warn(f"cannot be written ({error.strerror}): samples not in it are loaded afresh each time")
            return False
        if len(fitting) < len(new):
            self.warn("has used its size budget: samples not in it are loaded afresh each time")
        return len(fitting) == len(new)

    def warn(self, problem: str) -> None:
        if problem not in self._said:
            self._said.add(problem)
            logger.warning("The cache in %s %s.", self.name, problem)

    def _numbers(self, ids: np.ndarray) -> np.ndarray:
        numbers = self._index.find(ids)
        if (self._index.states[numbers] == DAMAGED).any() and self._refresh():
            numbers = self._index.find(ids)
        return numbers

    def _refresh(self, state: int = UNCHECKED) -> bool:
        """Take in the rows written since the last look."""
        size = os.fstat(self._index_file).st_size // ROW_BYTES * ROW_BYTES
        if size <= self._index_bytes:
            self._index_bytes = size
            return False
        raw = os.pread(self._index_file, size - self._index_bytes, self._index_bytes)
        rows = np.frombuffer(raw, "<u8", len(raw) // ROW_BYTES * 6).reshape(-1, 6)
        self._index_bytes += rows.nbytes
        self._map()
        self._index.add(rows[row_checks(rows) == rows[:, CHECK]], state if self._durable else GOOD)
        return True

    def _notice_changes(self) -> None:
        status = os.fstat(self._data)
        if (status.st_size, status.st_mtime_ns) != self._seen:
            self._map()

    def _map(self) -> None:
        status = os.fstat(self._data)
        size, seen = status.st_size, self._seen
        self._seen = size, status.st_mtime_ns
        if self._durable and size <= seen[0] and self._seen != seen:  # changed, and not by appending
            self._index.distrust()
        if size != len(self._bytes):
            # Private pages look writable, as torch needs, yet no write can reach the cache.
            mapped = mmap.mmap(self._data, size, mmap.MAP_PRIVATE | _NO_RESERVE) if size else b""
            self._bytes = np.frombuffer(mapped, np.uint8)

    def _append(self, rows: np.ndarray, entries: list[Entry], end: int) -> None:
        lead = bytes(-end % 8) if end else SCHEMA
        head = lead + batch_head(end + len(lead), rows[:, 0], [entry.size for entry in entries])
        rows[:, OFFSET] = np.cumsum(rows[:, SIZE]) - rows[:, SIZE] + np.uint64(end + len(head))
        rows[:, CHECK] = row_checks(rows)
        try:
            _write(self._data, [head, *(part for entry in entries for part in entry.parts)], end)
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._data, end)
            raise
        with _reading:
            self._refresh()
            _write(self._index_file, [rows.tobytes()], self._index_bytes)
            self._refresh(GOOD)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._writing:
            deadline = time.monotonic() + _LOCK_SECONDS  # a stopped job must not stop this one
            while True:
                try:
                    fcntl.lockf(self._index_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except (BlockingIOError, PermissionError):
                    if time.monotonic() > deadline:
                        raise OSError(errno.EBUSY, "another process keeps it locked") from None
                    time.sleep(0.001)
            try:
                yield
            finally:
                fcntl.lockf(self._index_file, fcntl.LOCK_UN)


def shared(key: Any, open_store: Callable[[], Store]) -> Store:
    """This process's Store for `key`, which lasts as long as something uses it."""
    with _opening:
        store = _stores.get(key)
        if store is None:
            store = _stores[key] = open_store()
        return store


def _write(descriptor: int, parts: list[Any], position: int) -> None:
    at = 0
    while at < len(parts):
        written = os.pwritev(descriptor, parts[at : at + _MOST_PARTS], position)
        position += written
        while at < len(parts) and written >= len(parts[at]):
            written -= len(parts[at])
            at += 1
        if written:
            parts[at] = memoryview(parts[at])[written:]


def _close_all(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _after_fork() -> None:
    global _opening, _reading
    _opening, _reading = threading.RLock(), threading.RLock()
    for store in _stores.values():
        store._writing = threading.Lock()


os.register_at_fork(
    before=lambda: _reading.acquire(), after_in_parent=lambda: _reading.release(), after_in_child=_after_fork
)
