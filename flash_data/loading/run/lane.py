"""A lane reads a queue of shards, one after the other. A rank's lanes fill their next windows on threads."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.reader import (
    Chunk,
    Epoch,
    Mark,
    ShardedReader,
    close_chunks,
    readers_in,
    walk,
)
from flash_data.errors import DataError, Unskippable, printable
from flash_data.loading.plan.shards import Check, Piece, ShardAssignment, Window, lane_shares
from flash_data.loading.run.executors import ReadWatch, Threads, join_all
from flash_data.loading.run.skips import LaneNotes
from flash_data.sources.derived.mapped import Filtered
from flash_data.support import counters
from flash_data.support.randomness import key_of

_ORDINAL_BITS = 40
_WHOLE = Piece()
_FIRST_SHARE_OF_BYTES = 8
_DOUBLINGS = 20
FEWEST_LANES = 4


class Quota(NamedTuple):
    """A window ends at the first of three limits, but never below `least` records."""

    least: int
    records: int
    bytes: int
    shards: int


@dataclass(frozen=True)
class ShardAccess:
    """The shards, as all of a rank's lanes see them.

    Attributes:
        pieces: What is left of shards that were begun before the last deal.
        notes: None where a damaged shard is not skipped.
        tag_of: A number that tells a record from others, or None. Given only for filtered sources.
        checks: By shard, what a checkpoint knew of its records' tags.
        marks_start: A shard's first cursor is saved too, as it tells whether the same records come again.
    """

    read: Callable[[int, Any], Iterator[Chunk]]
    name_of: Callable[[int], str]
    watch: ReadWatch
    pieces: dict[int, Piece] = field(default_factory=dict)
    notes: LaneNotes | None = None
    opens_ahead: int = 0
    tag_of: Callable[[Any], int | None] | None = None
    checks: dict[int, list[Check]] = field(default_factory=dict)
    marks_start: bool = False


@dataclass(slots=True)
class _Segment:
    """Consecutive records from `mark` on. Those before `start` are taken."""

    records: list[Any]
    sizes: Sequence[int]
    mark: Mark
    tags: list[int | None] | None
    start: int = 0


class Lane:
    """A window depends only on where the lane stands and on the quota: never on chunks or timing.

    `fill` runs on a reading thread and `take` on the caller's, in turns.
    """

    def __init__(self, queue: list[int], start: Window, access: ShardAccess) -> None:
        self._queue, self._access = queue, access
        self._place, self._mark = start.place, start.mark
        self._buffer: deque[_Segment | None] = deque()  # None ends a shard
        self._reader = self._segments(start.place, start.mark)
        self._opened: dict[int, Iterator[Chunk]] = {}
        self._ordinal = 0
        self.active = start.place < len(queue)
        self.reading = ""

    def fill(self, quota: Quota) -> Window:
        if not self.active:
            return Window(self._place, None, [], True)
        self._access.watch.note_progress()
        least, most, most_bytes, most_shards = quota
        buffer = self._buffer
        checks: list[Check] = []
        count = size = seen = 0
        runs, exhausted = [0], False
        while count < least or (count < most and size < most_bytes):
            if seen == len(buffer):
                buffer.append(next(self._reader))
            segment = buffer[seen]
            seen += 1
            if segment is None:
                exhausted = self._place + len(runs) == len(self._queue)
                if exhausted or (count >= least and len(runs) >= most_shards):
                    break
                runs.append(0)
                continue
            start = segment.start
            sizes = segment.sizes[start : start + max(least, most) - count]
            if size + (more := sum(sizes)) >= most_bytes:
                fitting = bisect_left(list(accumulate(sizes)), most_bytes - size) + 1
                sizes = sizes[: max(least - count, fitting)]
                more = sum(sizes)
            taken = len(sizes)
            count, size = count + taken, size + more
            runs[-1] += taken
            if segment.tags is not None:
                shard = self._queue[self._place + len(runs) - 1]
                _add_check(checks, shard, segment.mark.ordinal + start, segment.tags[start : start + taken])
        mark = self._mark
        if mark is None and self._access.marks_start and buffer and (first := buffer[0]):
            mark = first.mark.at(first.mark.ordinal + first.start)
        return Window(self._place, mark, runs, exhausted, checks)

    def take(self, count: int, window: Window, records: list[Any], runs: list[tuple[int, int]]) -> None:
        """Move the window's first `count` records to `records`, and their (first id, number) to `runs`."""
        ends_here = window.exhausted and count == sum(window.runs)
        while count:
            segment = self._buffer[0]
            if segment is None:
                self._buffer.popleft()
                self._place, self._mark = self._place + 1, None
                continue
            start = segment.start
            segment.start = stop = min(start + count, len(segment.records))
            records += segment.records[start:stop]
            ordinal = segment.mark.ordinal
            runs.append(((self._queue[self._place] << _ORDINAL_BITS) + ordinal + start, stop - start))
            self._mark = segment.mark.at(ordinal + stop)
            count -= stop - start
            if stop == len(segment.records):
                self._buffer.popleft()
        if ends_here:
            self._place = len(self._queue)
            self._mark = None
            self.active = False

    def peek(self, number: int) -> Any:
        """The record at this place in the window."""
        waiting = (islice(segment.records, segment.start, None) for segment in filter(None, self._buffer))
        return next(islice((record for records in waiting for record in records), number, None))

    def close(self) -> None:
        self._reader.close()
        self._buffer.clear()
        while self._opened:
            close_chunks(self._opened.popitem()[1])

    def _segments(self, place: int, mark: Mark | None) -> Generator[_Segment | None, None, None]:
        access = self._access
        for after, shard in enumerate(self._queue[place:], place + 1):
            piece = access.pieces.get(shard, _WHOLE)
            mark = mark or piece.mark
            first, done, checks = mark.ordinal, piece.done, access.checks.get(shard)
            self.reading, self._ordinal = access.name_of(shard), mark.cursor_ordinal
            upcoming = self._queue[after : after + access.opens_ahead]
            try:
                chunks = self._opened.pop(shard) if shard in self._opened else access.read(shard, mark.cursor)
                try:
                    for chunk, here in walk(self._checked(chunks, checks) if checks else chunks, mark):
                        access.watch.note_progress()
                        self._ordinal = here.ordinal + len(chunk.records)
                        for segment in self._wanted(chunk, here, first, done):
                            yield segment
                            while upcoming:
                                self._open_early(upcoming.pop(0))
                finally:
                    close_chunks(chunks)
                for later in upcoming:
                    self._open_early(later)
            except DataError as error:
                error.file = error.file or self.reading
                if access.notes is None or isinstance(error, Unskippable):
                    raise
                access.notes.append((error, shard, self.reading, self._ordinal))
            except Exception as error:
                error.add_note(printable(f"While reading {self.reading}."))
                raise
            else:
                if access.notes is not None:
                    access.notes.append((None, shard, self.reading, self._ordinal))
            mark = None
            yield None

    def _checked(self, chunks: Iterator[Chunk], checks: list[Check]) -> Iterator[Chunk]:
        """Hold records back until it is clear that they are numbered as they were at the checkpoint."""
        access, first = self._access, self._ordinal
        assert access.tag_of is not None
        held: list[Chunk] = []
        tags: list[Any] = []
        for _, start, stop, total in sorted(checks, key=lambda check: check.stop):
            try:
                while first + len(tags) < stop and (chunk := next(chunks, None)) is not None:
                    held.append(chunk)
                    tags += map(access.tag_of, chunk.records)
                    access.watch.note_progress()
            except DataError:
                yield from held
                raise
            if start >= first and None not in tags and sum(tags[start - first : stop - first]) != total:
                raise shards_changed(self.reading)
            yield from held[:-1]  # the last may reach into the next check
            del held[:-1]
        yield from held
        yield from chunks

    def _open_early(self, shard: int) -> None:
        """Hides the latency of remote storage. A failure will come again in the shard's own turn."""
        if shard not in self._opened:
            with suppress(DataError):
                cursor = self._access.pieces.get(shard, _WHOLE).mark.cursor
                self._opened[shard] = self._access.read(shard, cursor)

    def _wanted(self, chunk: Chunk, here: Mark, first: int, done: np.ndarray) -> list[_Segment]:
        """The runs in a chunk that lie from the ordinal `first` on and are not `done`."""
        (records, sizes, _), ordinal, tag_of = chunk, here.ordinal, self._access.tag_of
        sizes = sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
        start, stops, found = max(0, first - ordinal), [len(records)], []
        if len(done):
            low, high = done.searchsorted([ordinal, ordinal + len(records)])
            stops[:0] = (done[low:high] - ordinal).tolist()
        for stop in stops:
            if start < stop:
                some = records if stop - start == len(records) else records[start:stop]
                tags = tag_of and list(map(tag_of, some))
                mark = here.at(ordinal + start) if start else here
                found.append(_Segment(some, sizes[start:stop], mark, tags))
            start = max(start, stop + 1)
        return found


class ShardsChanged(Unskippable):
    """A saved position no longer means the same samples. Skipping would not help."""


def shards_changed(shard: str | None = None) -> ShardsChanged:
    return ShardsChanged(
        "the shards or the stream no longer give what they gave when the checkpoint was saved",
        file=shard,
        fix='restore them and their filter. A stream that augments at random needs a "__key__" string in '
        'each sample. To go on with a fresh epoch, pass on_data_change="new_epoch".',
    )


def _add_check(checks: list[Check], shard: int, start: int, tags: Sequence[Any]) -> None:
    if None in tags:
        return
    check = Check(shard, start, start + len(tags), sum(tags))
    if checks and (checks[-1].shard, checks[-1].stop) == (shard, start):
        last = checks.pop()
        check = check._replace(start=last.start, total=last.total + check.total)
    checks.append(check)


def ids_of(runs: list[tuple[int, int]]) -> np.ndarray:
    """A number for each record that was taken, which identifies it in the epoch."""
    firsts, counts = np.array(runs, np.int64).reshape(-1, 2).T
    places = counts.cumsum() - counts
    return np.arange(counts.sum()) + (firsts - places).repeat(counts)


@dataclass(frozen=True, kw_only=True)
class LaneOrders:
    """What a rank's lanes are to read. It pickles, for lanes in another process.

    Attributes:
        weights: Each lane's share of a window. Lanes with more to read get more, so that all end together.
        batch: This reader's records in a step.
        threads: How many threads share the lanes; None gives each lane its own.
        skips: Damaged shards are noted and left.
    """

    epoch: Epoch
    assignment: ShardAssignment
    queues: list[list[int]]
    starts: list[Window]
    weights: list[int]
    pieces: dict[int, Piece]
    checks: dict[int, list[Check]]
    batch: int
    shuffled: bool
    threads: int | None
    timeout: float
    skips: bool
    is_stream: bool


def tag_of(view: ShardedReader, record: Any) -> int | None:
    tag = None if isinstance(record, DataError) else view.tag(record)
    return None if tag is None else key_of(tag) >> 32


def _shards_to_open_ahead(lanes: int) -> int:
    """Many lanes hide each other's waits for remote storage."""
    if lanes == 1:
        return 2
    return 1 if lanes <= FEWEST_LANES else 0


class LaneReader:
    """A rank's lanes, and their threads.

    Args:
        around: Wraps each shard's chunks.
    """

    def __init__(
        self,
        view: ShardedReader,
        orders: LaneOrders,
        notes: LaneNotes,
        around: Callable[[Iterator[Chunk]], Iterator[Chunk]] = lambda chunks: chunks,
    ) -> None:
        shards, is_own = view.shards(), orders.assignment.shard_per_rank
        is_filtered = any(isinstance(each, Filtered) for each in readers_in(view))
        self._watch = ReadWatch(orders.timeout)
        access = ShardAccess(
            read=lambda shard, cursor: around(view.chunks(0 if is_own else shard, cursor)),
            name_of=lambda shard: shards[0 if is_own else shard].name,
            watch=self._watch,
            pieces=orders.pieces,
            notes=notes if orders.skips else None,
            opens_ahead=_shards_to_open_ahead(len(orders.queues)),
            tag_of=partial(tag_of, view) if is_filtered else None,
            checks=orders.checks,
            marks_start=orders.is_stream,
        )
        lanes = [
            Lane(queue, start, access) for queue, start in zip(orders.queues, orders.starts, strict=True)
        ]
        self._lanes, self._assignment, self._shuffled = lanes, orders.assignment, orders.shuffled
        self._weights, self._least, self._interrupt = orders.weights, 2 * orders.batch, view.close
        busy = [number for number, lane in enumerate(lanes) if lane.active]
        pools = min(len(busy), orders.threads or len(busy))
        self._groups = {Threads(1, "read"): busy[number::pools] for number in range(pools)}
        self._quotas: list[Quota] = []
        self._windows: dict[int, Window] = {}
        self._filling: list[Future[float]] = []

    def start_round(self, number: int) -> None:
        """Begin to read a round's window. The first are small, so that training starts soon."""
        growth = 1 << min(number, _DOUBLINGS)
        records = self._assignment.records
        if not self._shuffled:
            records = min(records, self._least * growth)
        size = min(self._assignment.bytes, self._assignment.bytes * growth // _FIRST_SHARE_OF_BYTES)
        shards = growth * self._assignment.first_shards
        total = sum(w for w, lane in zip(self._weights, self._lanes, strict=True) if lane.active) or 1
        by_weight = {}
        for weight in set(self._weights):
            least, most, most_bytes = (
                -(-amount * weight // total) for amount in (self._least, records, size)
            )
            by_weight[weight] = Quota(least, most, most_bytes, shards)
        self._quotas = [by_weight[weight] for weight in self._weights]
        self._start_filling()

    def windows(self, least: int = 0) -> list[Window]:
        """Wait for the window, and widen it until it has two batches, and `least` records, or all."""
        least = max(least, self._least)
        while True:
            for numbers, future in zip(self._groups.values(), self._filling, strict=True):
                counters.count("read", self._watch.result(future, partial(self._being_read, numbers)))
            windows = [self._windows[number] for number in range(len(self._lanes))]
            counts = [sum(window.runs) for window in windows if not window.exhausted]
            dry = sum(sum(window.runs) for window in windows if window.exhausted)
            if not counts or dry + sum(counts) >= least:
                return windows
            each = -(-(least - dry) // len(counts))
            self._quotas = [Quota(each, *quota[1:]) for quota in self._quotas]
            self._start_filling()

    def take(self, given: int) -> tuple[list[Any], np.ndarray]:
        """The round's records, lane after lane, and their ids."""
        records: list[Any] = []
        runs: list[tuple[int, int]] = []
        windows = [self._windows[number] for number in range(len(self._lanes))]
        for lane, share, window in zip(self._lanes, lane_shares(given, windows), windows, strict=True):
            lane.take(share, window, records, runs)
        return records, ids_of(runs)

    def spread(self, windows: list[Window], count: int) -> list[Any]:
        """Up to `count` records from all over a stream's window, with the first and the last."""
        size = sum(windows[0].runs)
        places = np.linspace(0, size - 1, min(size, count), dtype=int)
        return [self._lanes[0].peek(place) for place in places.tolist()]

    def tidy(self) -> None:
        """Served records are freed by themselves."""

    def close(self) -> None:
        closing = [threads.submit(self._close_lanes, numbers) for threads, numbers in self._groups.items()]
        self._watch.stop(closing, self._interrupt)
        join_all(self._groups)

    def _close_lanes(self, numbers: list[int]) -> None:
        for number in numbers:
            self._lanes[number].close()

    def _start_filling(self) -> None:
        self._windows = {}
        for number, lane in enumerate(self._lanes):
            if not lane.active:
                self._windows[number] = lane.fill(self._quotas[number])
        self._filling = [threads.submit(self._fill, numbers) for threads, numbers in self._groups.items()]

    def _fill(self, numbers: list[int]) -> float:
        start = time.perf_counter()
        for number in numbers:
            self._windows[number] = self._lanes[number].fill(self._quotas[number])
        return time.perf_counter() - start

    def _being_read(self, numbers: list[int]) -> str:
        return next((self._lanes[number].reading for number in numbers if number not in self._windows), "")
