"""A lane reads a queue of shards, one after the other, a window ahead."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from flash_data.errors import DataError
from flash_data.loading.progress import Mark, Piece, Window
from flash_data.sources.base import Chunk

_ORDINAL_BITS = 40


class Quota(NamedTuple):
    """A window ends at the first of three limits, but never below `least` records."""

    least: int
    records: int
    bytes: int
    shards: int


@dataclass(slots=True)
class _Segment:
    records: list[Any]
    sizes: np.ndarray
    ordinals: np.ndarray
    cursor: Any
    cursor_ordinal: int


class Lane:
    """A window depends only on where the lane stands and on the quota: never on chunks or timing.

    `fill` runs on the lane's thread and `take` on the caller's, in turns.
    """

    def __init__(
        self,
        queue: list[int],
        start: Window,
        pieces: dict[int, Piece],
        read: Callable[[int, Any], Iterator[Chunk]],
        name_of: Callable[[int], str],
        skip: Callable[[DataError], None] | None,
        opens_ahead: int,
    ) -> None:
        self._queue, self._pieces, self._read, self._name_of, self._skip = queue, pieces, read, name_of, skip
        self._place, self._mark = start.place, start.mark
        self._buffer: deque[_Segment | None] = deque()  # None ends a shard
        self._reader = self._segments(start.place, start.mark)
        self._opens_ahead = opens_ahead
        self._opened: dict[int, Iterator[Chunk]] = {}
        self.reading = ""
        self.last_progress = time.monotonic()
        self.stopped = False

    @property
    def active(self) -> bool:
        return self._place < len(self._queue)

    def fill(self, quota: Quota) -> Window:
        if not self.active:
            return Window(self._place, None, [], True)
        self.last_progress = time.monotonic()
        count = size = seen = 0
        runs, exhausted = [0], False
        while count < quota.least or (count < quota.records and size < quota.bytes):
            if seen == len(self._buffer):
                self._buffer.append(next(self._reader))
            segment = self._buffer[seen]
            seen += 1
            if segment is None:
                exhausted = self._place + len(runs) == len(self._queue)
                if exhausted or (count >= quota.least and len(runs) >= quota.shards):
                    break
                runs.append(0)
                continue
            totals = segment.sizes.cumsum()
            fitting = int(totals.searchsorted(quota.bytes - size)) + 1
            taken = min(len(totals), max(quota.least - count, min(quota.records - count, fitting)))
            count, size = count + taken, size + int(totals[taken - 1])
            runs[-1] += taken
        return Window(self._place, self._mark, runs, exhausted)

    def take(self, count: int, window: Window) -> tuple[list[Any], list[np.ndarray]]:
        """Remove the window's first `count` records. Also gives numbers that identify them."""
        records: list[Any] = []
        ids = []
        while len(records) < count:
            segment = self._buffer[0]
            if segment is None:
                self._buffer.popleft()
                self._place, self._mark = self._place + 1, None
                continue
            cut = min(count - len(records), len(segment.records))
            records += segment.records[:cut]
            ids.append(segment.ordinals[:cut] + (self._queue[self._place] << _ORDINAL_BITS))
            self._mark = Mark(int(segment.ordinals[cut - 1]) + 1, segment.cursor, segment.cursor_ordinal)
            if cut == len(segment.records):
                self._buffer.popleft()
            else:
                segment.records = segment.records[cut:]
                segment.sizes, segment.ordinals = segment.sizes[cut:], segment.ordinals[cut:]
        if window.exhausted and count == sum(window.runs):
            self._place, self._mark = len(self._queue), None
        return records, ids

    def peek(self, number: int) -> Any:
        """The record at this place in the window."""
        for segment in filter(None, self._buffer):
            if number < len(segment.records):
                return segment.records[number]
            number -= len(segment.records)
        raise IndexError(number)

    def close(self) -> None:
        self._reader.close()
        self._buffer.clear()
        while self._opened:
            _close(self._opened.popitem()[1])

    def _segments(self, place: int, mark: Mark | None) -> Generator[_Segment | None, None, None]:
        for after, shard in enumerate(self._queue[place:], place + 1):
            piece = self._pieces.get(shard, Piece())
            self.reading = self._name_of(shard)
            try:
                with closing(self._shard_segments(shard, mark or piece.mark, piece.done)) as segments:
                    yield from islice(segments, 1)
                    self._open_early(self._queue[after : after + self._opens_ahead])
                    yield from segments
            except DataError as error:
                error.file = error.file or self.reading
                if self._skip is None:
                    raise
                self._skip(error)
            except Exception as error:
                error.add_note(f"While reading {self.reading}.")
                raise
            mark = None
            yield None

    def _open_early(self, shards: list[int]) -> None:
        """Hides the latency of remote storage. A failure will come again in the shard's own turn."""
        for shard in shards:
            if shard not in self._opened:
                with suppress(DataError):
                    self._opened[shard] = self._read(shard, self._pieces.get(shard, Piece()).mark.cursor)

    def _shard_segments(self, shard: int, mark: Mark, done: np.ndarray) -> Generator[_Segment, None, None]:
        first, cursor, cursor_ordinal = mark
        ordinal = cursor_ordinal
        chunks = self._opened.pop(shard) if shard in self._opened else self._read(shard, cursor)
        try:
            for chunk in chunks:
                self.last_progress = time.monotonic()
                if self.stopped:
                    raise CancelledError
                if chunk.cursor is not None:
                    cursor, cursor_ordinal = chunk.cursor, ordinal
                records, sizes = chunk.records, np.asarray(chunk.sizes, np.int64)
                ordinals = np.arange(ordinal, ordinal + len(records))
                if ordinal < first or len(done):
                    wanted = np.flatnonzero((ordinals >= first) & ~np.isin(ordinals, done))
                    records, sizes = [records[i] for i in wanted.tolist()], sizes[wanted]
                    ordinals = ordinals[wanted]
                ordinal += len(chunk.records)
                if records:
                    yield _Segment(records, sizes, ordinals, cursor, cursor_ordinal)
        finally:
            _close(chunks)


def _close(chunks: Iterator[Chunk]) -> None:
    if hasattr(chunks, "close"):
        chunks.close()
