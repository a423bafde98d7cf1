"""Entries by id, which any number of threads, processes and hosts share.

An entry exists once its index row is written, and rows and entries both carry checksums. Each host writes a
segment of its own, because a lock on a network file system may not reach other hosts. So whatever happens to
a writer or to the files, a reader gets either the right bytes or a miss.
"""

from __future__ import annotations

import errno
import logging
import os
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from flash_data.cache.entries import Entry
from flash_data.io.local import map_file, open_binary, read_at, write_at
from flash_data.support import locks
from flash_data.support.randomness import hashed

COLUMNS = 6
ID, OFFSET, SIZE, LAYOUT, CRC, CHECK = range(COLUMNS)
ROW_BYTES = 8 * COLUMNS
UNCHECKED, GOOD, DAMAGED = range(3)
NOT_A_SAMPLE = np.uint64(1 << 63)  # this bit of an id marks a note, such as a shard's table of contents
_MERGE_FROM = 1024
_BATCH_ALIGNMENT = 64
_LOCK_SECONDS = 10.0  # a stopped job must not stop this one
_OFFSET_BITS = np.uint64(48)  # in memory, the bits above hold the segment's number
_OTHERS_SECONDS = 1.0
_MOST_UNASKED_BYTES = 64 << 20

logger = logging.getLogger("flash_data")
_stores: weakref.WeakValueDictionary[Any, Store] = weakref.WeakValueDictionary()
_opening = locks.Lock()


def row_checks(rows: np.ndarray) -> np.ndarray:
    check = hashed(0, rows[:, ID])
    for column in (OFFSET, SIZE, LAYOUT, CRC):
        check = hashed(check, rows[:, column])
    return check


class Index:
    """Most ids are in a sorted array, for batched look-ups; the newest wait in a dict. Not thread-safe."""

    def __init__(self) -> None:
        self.rows = np.zeros((1, COLUMNS), "<u8")  # row 0 stands for every missing id
        self.states = np.full(1, DAMAGED, np.uint8)
        self._used = 1
        self._ids = np.full(1, 2**64 - 1, np.uint64)
        self._numbers = np.zeros(1, np.int64)
        self._recent: dict[int, int] = {}

    def __len__(self) -> int:
        """The number of samples."""
        recent = np.fromiter(self._recent, np.uint64)
        return int(self._ids.searchsorted(NOT_A_SAMPLE) + (recent < NOT_A_SAMPLE).sum())

    def add(self, rows: np.ndarray, state: int) -> None:
        first, end = self._used, self._used + len(rows)
        if end > len(self.rows):
            spare = end + end // 2 - len(self.rows)
            self.rows = np.concatenate([self.rows, np.zeros((spare, COLUMNS), "<u8")])
            self.states = np.concatenate([self.states, np.zeros(spare, np.uint8)])
        self.rows[first:end] = rows
        self.states[first:end] = state
        self._used = end
        ids, numbers = rows[:, ID], np.arange(first, end)
        places = self._ids.searchsorted(ids)
        known = self._ids[places] == ids
        self._numbers[places[known]] = numbers[known]
        ids, numbers = ids[~known], numbers[~known]
        if len(self._recent) + len(ids) < max(_MERGE_FROM, len(self._ids) // 8):
            self._recent.update(zip(ids.tolist(), numbers.tolist(), strict=True))
        else:
            self._merge(ids, numbers)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Row numbers; 0 where the id is missing."""
        places = self._ids.searchsorted(ids)
        numbers = self._numbers[places] * (self._ids[places] == ids)
        if self._recent and not numbers.all():
            missing = np.flatnonzero(numbers == 0)
            numbers[missing] = [self._recent.get(wanted, 0) for wanted in ids[missing].tolist()]
        return numbers

    def distrust(self) -> None:
        """Have every entry checked again before its next use."""
        self.states[1:] = UNCHECKED

    def _merge(self, ids: np.ndarray, numbers: np.ndarray) -> None:
        ids = np.concatenate([self._ids, np.fromiter(self._recent, np.uint64), ids])
        numbers = np.concatenate([self._numbers, np.fromiter(self._recent.values(), np.int64), numbers])
        order = np.argsort(ids, kind="stable")
        ids = ids[order]
        last = np.append(ids[1:] != ids[:-1], True)
        self._ids, self._numbers = ids[last], numbers[order][last]
        self._recent = {}


class Segment:
    """One host's files. It keeps none open, so that a Mix can have a cache for each of many sources.

    Attributes:
        bytes: The entries, as far as they were mapped.
        index_bytes: How much of the index has been read.
    """

    def __init__(self, entries: str, index: str, lock: str) -> None:
        self._entries, self._index, self._lock = entries, index, lock
        self.bytes = np.empty(0, np.uint8)
        self.index_bytes = 0
        self._seen = (0, 0)  # the entries' size and time
        self._inode: int | None = None

    def locked(self) -> AbstractContextManager[None]:
        """Keeps out this host's other processes."""
        return locks.claimed(self._lock, _LOCK_SECONDS)

    def new_rows(self) -> np.ndarray:
        """The sound rows that were written since the last look."""
        raw = b""
        with suppress(OSError):  # a cache that was cleared has nothing new
            size = os.stat(self._index).st_size // ROW_BYTES * ROW_BYTES
            self.index_bytes = min(self.index_bytes, size)
            if size > self.index_bytes:
                with self._opened(self._index) as index:
                    raw = read_at(index, size - self.index_bytes, self.index_bytes)
        rows = np.frombuffer(raw, "<u8", len(raw) // ROW_BYTES * COLUMNS).reshape(-1, COLUMNS)
        self.index_bytes += rows.nbytes
        return rows[row_checks(rows) == rows[:, CHECK]] if len(rows) else rows

    def remap(self) -> bool:
        """Follow the entries' file. True if it has changed, and not by appending."""
        before = self._seen
        with suppress(OSError):
            status = self._entries_status()
            if status.st_size != len(self.bytes):
                with self._opened(self._entries) as entries:
                    self.bytes = map_file(entries, status.st_size, private=True)
            self._seen = status.st_size, status.st_mtime_ns
        return self._seen != before and self._seen[0] <= before[0]

    def append_entries(self, rows: np.ndarray, entries: Sequence[Entry]) -> None:
        """Under the lock. Completes the rows, which make the entries exist once they are appended too."""
        with self._opened(self._entries, write=True) as file:
            end = os.fstat(file).st_size
            padding = bytes(-end % _BATCH_ALIGNMENT)
            rows[:, OFFSET] = np.cumsum(rows[:, SIZE]) - rows[:, SIZE] + np.uint64(end + len(padding))
            rows[:, CHECK] = row_checks(rows)
            try:
                write_at(file, [padding, *(part for entry in entries for part in entry.parts)], end)
            except OSError:
                with suppress(OSError):
                    os.ftruncate(file, end)
                raise

    def append_rows(self, rows: np.ndarray) -> None:
        with self._opened(self._index, write=True) as file:
            write_at(file, [rows.tobytes()], self.index_bytes)
        self.index_bytes += rows.nbytes

    @contextmanager
    def _opened(self, path: str, write: bool = False) -> Iterator[int]:
        descriptor = open_binary(path, write)
        try:
            if self._inode is not None:
                self._entries_status()
            yield descriptor
        finally:
            os.close(descriptor)

    def _entries_status(self) -> os.stat_result:
        """Raises if another file has taken their place."""
        status = os.stat(self._entries)
        if status.st_size:  # once it is mapped, no other file can get its inode
            self._inode = self._inode or status.st_ino
        if self._inode not in (None, status.st_ino):
            raise FileNotFoundError(errno.ENOENT, "it has been cleared")
        return status


class Found(NamedTuple):
    """Where `present`, an entry is at its offset in `data[segment]`."""

    data: list[np.ndarray]
    segments: np.ndarray
    offsets: np.ndarray
    layouts: np.ndarray
    present: np.ndarray


class Store:
    """Get one through `shared`.

    Args:
        own: The segment that this host writes.
        has_room: Says whether a cache of so many bytes is reasonable, where there is no budget.
        others: For files on a disk, where they can be damaged: gives the segments that are new to it.
    """

    def __init__(
        self,
        name: str,
        own: Segment,
        has_room: Callable[[int], bool],
        others: Callable[[], Iterable[Segment]] | None = None,
    ) -> None:
        self.name = name
        self._segments = [own]
        self._has_room = has_room
        self._others = others
        self._durable = others is not None
        self._others_due = 0.0
        self._allowed = 0  # the size up to which `has_room` need not be asked
        self._writing = locks.Lock()
        # Its own, as it is held over system calls: threads that fill many stores would queue for one lock.
        self._reading = locks.Lock(during_forks=True)
        self._index = Index()
        self._said: set[str] = set()

    def __len__(self) -> int:
        with self._reading:
            self._refresh()
            return len(self._index)

    def find(self, ids: np.ndarray) -> Found:
        with self._reading:
            numbers = self._numbers(ids)
            rows = self._index.rows[numbers]
            segments = (rows[:, OFFSET] >> _OFFSET_BITS).astype(np.int64)
            offsets = rows[:, OFFSET].astype(np.int64) - (segments << int(_OFFSET_BITS))
            for number in set(segments.tolist()) if self._durable else ():
                self._remap(self._segments[number])
            data = [segment.bytes for segment in self._segments]
            states = self._index.states[numbers]
        present = states == GOOD
        if not present.all() and (unchecked := np.flatnonzero(states == UNCHECKED)).size:
            columns = segments, offsets, rows[:, SIZE], rows[:, CRC]
            places = zip(*(column[unchecked].tolist() for column in columns), strict=True)
            present[unchecked] = [_is_sound(data[segment], *place) for segment, *place in places]
            with self._reading:
                self._index.states[numbers[unchecked]] = np.where(present[unchecked], GOOD, DAMAGED)
            if not present[unchecked].all():
                self.warn("has damaged entries, which are loaded afresh")
        return Found(data, segments, offsets, rows[:, LAYOUT], present)

    def has(self, ids: np.ndarray) -> np.ndarray:
        """Which ids have an entry that is not known to be damaged. Reads no entry."""
        with self._reading:
            numbers = self._numbers(ids)
            return self._index.states[numbers] != DAMAGED

    def ids_with(self, layout: int) -> np.ndarray:
        """The ids of all entries that have this layout, and are no samples."""
        with self._reading:
            self._refresh()
            rows = self._index.rows
            return np.unique(rows[(rows[:, LAYOUT] == layout) & (rows[:, ID] >= NOT_A_SAMPLE), ID])

    def put(self, ids: np.ndarray, entries: Sequence[Entry], max_bytes: int | None) -> bool:
        """Store what is new. False means that there is no point in trying again."""
        own = self._segments[0]
        rows = np.zeros((len(ids), COLUMNS), "<u8")
        rows[:, ID] = ids
        rows[:, SIZE:CHECK] = [(e.size, e.layout, e.checksum() if self._durable else 0) for e in entries]
        try:
            with self._writing, own.locked():
                with self._reading:
                    self._refresh()
                    self._remap(own)
                new = np.flatnonzero(~self.has(ids))
                used = sum(len(segment.bytes) + segment.index_bytes for segment in self._segments)
                needed = used + np.cumsum(rows[new, SIZE].astype(np.int64) + ROW_BYTES) + _BATCH_ALIGNMENT
                if max_bytes is not None:
                    fitting = new[needed <= max_bytes]
                else:
                    fitting = new if new.size and self._fits(int(needed[-1])) else new[:0]
                if fitting.size:
                    rows = rows[fitting]
                    own.append_entries(rows, [entries[at] for at in fitting.tolist()])
                    with self._reading:
                        own.append_rows(rows)
                        self._remap(own)
                        self._index.add(rows, GOOD)
        except OSError as error:
            self.warn(f"cannot be written ({error.strerror}): samples not in it are loaded afresh each time")
            return False
        if len(fitting) < len(new):
            self.warn("has used its size budget: samples not in it are loaded afresh each time")
        return len(fitting) == len(new)

    def _fits(self, size: int) -> bool:
        """Asking the system takes milliseconds, so an answer holds until the cache has grown a little."""
        if size > self._allowed and self._has_room(size):
            self._allowed = size + min(size // 8, _MOST_UNASKED_BYTES)
        return size <= self._allowed

    def warn(self, problem: str) -> None:
        if problem not in self._said:
            self._said.add(problem)
            logger.warning("The cache in %s %s.", self.name, problem)

    def _numbers(self, ids: np.ndarray) -> np.ndarray:
        numbers = self._index.find(ids)
        if (self._index.states[numbers] == DAMAGED).any() and self._refresh():
            numbers = self._index.find(ids)
        return numbers

    def _refresh(self) -> bool:
        """Take in the rows written since the last look. This host's come last, and so count."""
        news = []
        if self._others is not None and time.monotonic() >= self._others_due:
            self._segments += self._others()
            news = [self._take_in(number, UNCHECKED) for number in range(1, len(self._segments))]
            self._others_due = time.monotonic() + _OTHERS_SECONDS
        return self._take_in(0, UNCHECKED if self._durable else GOOD) or any(news)

    def _take_in(self, number: int, state: int) -> bool:
        rows = self._segments[number].new_rows()
        if len(rows):
            self._remap(self._segments[number])
            rows[:, OFFSET] |= np.uint64(number) << _OFFSET_BITS
            self._index.add(rows, state)
        return bool(len(rows))

    def _remap(self, segment: Segment) -> None:
        if segment.remap() and self._durable:
            self._index.distrust()


def _is_sound(data: np.ndarray, start: int, size: int, crc: int) -> bool:
    return start + size <= len(data) and zlib.crc32(data.data[start : start + size]) == crc


def shared(key: Any, open_store: Callable[[], Store]) -> Store:
    """This process's Store for `key`, which lasts as long as something uses it."""
    with _opening:
        store = _stores.get(key)
        if store is None:
            store = _stores[key] = open_store()
        return store
