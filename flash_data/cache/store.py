"""Entries by id, which any number of threads, processes and hosts share.

An entry exists once its index row is written, and rows and entries both carry checksums. Each host writes a
segment of its own, because a lock on a network file system may not reach other hosts. So whatever happens to
a writer or to the files, a reader gets either the right bytes or a miss.
"""

from __future__ import annotations

import logging
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flash_data.cache.encoding import Entry
from flash_data.cache.index import (
    CHECK,
    CRC,
    DAMAGED,
    GOOD,
    ID,
    LAYOUT,
    NOT_A_SAMPLE,
    OFFSET,
    ROW_BYTES,
    SIZE,
    UNCHECKED,
    Index,
)
from flash_data.cache.segment import Segment
from flash_data.support import locks

logger = logging.getLogger("flash_data")

_OFFSET_BITS = np.uint64(48)  # in memory, the bits above hold the segment's number
_OTHERS_SECONDS = 1.0
_MOST_UNASKED_BYTES = 64 << 20
_stores: weakref.WeakValueDictionary[Any, Store] = weakref.WeakValueDictionary()
_opening = locks.Lock()
# File locks do not keep threads apart, and a process may have two Stores of one folder.
_writers: weakref.WeakValueDictionary[str, locks.Lock] = weakref.WeakValueDictionary()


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
        self._segments, self._has_room, self._others = [own], has_room, others
        self._durable = others is not None
        self._others_due, self._allowed = 0.0, 0
        with _opening:
            self._writing = _writers.setdefault(name, locks.Lock()) if self._durable else locks.Lock()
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
            data, states = [segment.bytes for segment in self._segments], self._index.states[numbers]
        present = states == GOOD
        if not present.all() and (unchecked := np.flatnonzero(states == UNCHECKED)).size:
            places = zip(segments[unchecked].tolist(), offsets[unchecked].tolist(), strict=True)
            present[unchecked] = [
                zlib.crc32(data[segment].data[start : start + size]) == crc
                and start + size <= len(data[segment])
                for (segment, start), (size, crc) in zip(
                    places, rows[unchecked][:, [SIZE, CRC]].tolist(), strict=True
                )
            ]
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
        own, rows = self._segments[0], np.zeros((len(ids), 6), "<u8")
        rows[:, 0] = ids
        rows[:, SIZE:CHECK] = [(e.size, e.layout, e.checksum() if self._durable else 0) for e in entries]
        try:
            with self._writing, own.locked():
                with self._reading:
                    self._refresh()
                    self._remap(own)
                new = np.flatnonzero(~self.has(ids))
                used = sum(len(segment.bytes) + segment.index_bytes for segment in self._segments)
                needed = used + np.cumsum(rows[new, SIZE].astype(np.int64) + 16 + ROW_BYTES) + 512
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


def shared(key: Any, open_store: Callable[[], Store]) -> Store:
    """This process's Store for `key`, which lasts as long as something uses it."""
    with _opening:
        store = _stores.get(key)
        if store is None:
            store = _stores[key] = open_store()
        return store
