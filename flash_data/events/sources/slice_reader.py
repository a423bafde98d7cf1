"""What the shapes of `Sliced` share: cutting a recording into slices while it is read, in bounded memory."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.columns import offsets_of
from flash_data.core.info import Info
from flash_data.core.reader import IndexedReader, Mark, Reader, ShardedReader, walk_records
from flash_data.errors import DataError
from flash_data.events import kernels
from flash_data.events.columns import Events
from flash_data.events.formats.base import EVENT, Cursor, Piece, ReadOptions, join
from flash_data.events.formats.recording import NO_LABEL
from flash_data.events.slicers import Extent, Slicer
from flash_data.events.sources.recordings import FileRecordings, Listing, TarRecordings
from flash_data.events.sources.samples import (
    SENSORS,
    LabelledRecording,
    as_recording,
    samples_of,
    sensors_of,
    with_sensor_sizes,
)
from flash_data.sources.base import Source
from flash_data.sources.convert import as_source
from flash_data.sources.derived.split import IndexedPart
from flash_data.support import locks
from flash_data.support.randomness import key_of

Pieces = Callable[[Cursor | None], Iterator[Piece]]
_HELD_EVENTS = (64 << 20) // EVENT.itemsize
_SLICES_AT_ONCE = 4096
_BOX_FIELDS = ("boxes", "labels", "box_times")


class Provenance(NamedTuple):
    """A recording's file and name, and the name of the group that `split` keeps whole."""

    file: str | None
    name: str
    group: str


# A slice's events, label, start, end, number, origin and other fields. A plain tuple is the quickest to make.
SliceRecord = tuple[bytes, Any, int, int, int, Provenance, dict[str, Any] | None]
_user_lock = locks.Lock()


class Files(NamedTuple):
    """Recordings that are files, and each one's index in their listing."""

    listing: Listing
    indices: np.ndarray


class Cut(NamedTuple):
    """A slice.

    Attributes:
        number: Its place among the recording's slices.
        data: Its events' bytes.
        start: Its window, in microseconds, up to `end`.
        first: Its first event's index in the recording.
        piece: The index of the first event of the piece that holds that event, then that piece's cursor.
        resume: With this, `cut` starts again at this slice.
    """

    number: int
    data: bytes
    start: int
    end: int
    first: int
    piece: tuple[int, ...]
    resume: tuple[int, ...]


class _Held:
    """Consecutive pieces. `bases` has each one's first index in the recording, and the index after all."""

    def __init__(self, base: int) -> None:
        self.bases = [base]
        self.events: list[np.ndarray] = []
        self.cursors: list[Cursor] = []

    def add(self, events: np.ndarray, cursor: Cursor) -> None:
        self.bases.append(self.bases[-1] + len(events))
        self.events.append(events)
        self.cursors.append(cursor)

    def drop_before(self, bound: int, by_time: bool) -> None:
        while len(self.events) > 1 and (self.events[0]["t"][-1] if by_time else self.bases[1] - 1) < bound:
            del self.bases[0], self.events[0], self.cursors[0]

    def indices(self, times: np.ndarray) -> np.ndarray:
        indices = np.full(len(times), self.bases[0])
        inside = np.empty(len(times), np.int64)
        owners = np.zeros(len(times), np.int64)
        for events in self.events:
            kernels.locate(events, np.array([0, len(events)]), owners, times, inside)
            indices += inside
        return indices

    def holder(self, index: int) -> int:
        return min(bisect.bisect_right(self.bases, index), len(self.events)) - 1

    def place(self, piece: int) -> tuple[int, ...]:
        return (self.bases[piece], *self.cursors[piece]) if self.events else (0,)

    def time(self, index: int) -> int:
        """An event's time; past the last event, the microsecond after it."""
        if index >= self.bases[-1]:
            return int(self.events[-1]["t"][-1]) + 1 if self.events else 0
        piece = self.holder(index)
        return int(self.events[piece]["t"][index - self.bases[piece]])

    def data(self, first: int, end: int) -> bytes:
        pieces = range(self.holder(first), self.holder(end - 1) + 1) if end > first else ()
        return b"".join(
            self.events[i][max(first - self.bases[i], 0) : end - self.bases[i]].view(np.uint8).data
            for i in pieces
        )


def cut(pieces: Pieces, slicer: Slicer, resume: tuple[int, ...] | None = None) -> Iterator[Cut]:
    """The slices in order. Each comes as soon as an event beyond it has been read."""
    if resume is not None:
        number, first, last, count, base, *cursor = resume
        stream = pieces(tuple(cursor) or None)
        whole = Extent(first, last, count)
    else:
        number, first, base = 0, None, 0
        stream, whole = _measured(pieces) if slicer.needs_extent else (pieces(None), Extent(0, 0, 0))
    held, seen, due = _Held(base), Extent(0, 0, 0), None  # `due` is where the next slice ends
    needed = 0
    while True:
        piece = next(stream, None)
        if piece is not None:
            held.add(*piece)
            first = int(piece[0]["t"][0]) if first is None else first
            seen = Extent(first, int(piece[0]["t"][-1]), held.bases[-1])
            if due is not None and (due > seen.last if slicer.by_time else due >= seen.events):
                held.drop_before(needed, slicer.by_time)
                continue
        extent = whole if slicer.needs_extent else seen
        due = None
        count = int(slicer.count_slices(extent))
        while number < count and due is None:
            starts, ends = slicer.bounds(np.arange(number, min(count, number + _SLICES_AT_ONCE)), extent)
            ready = len(ends)
            if piece is not None:
                waiting = ends > seen.last if slicer.by_time else ends >= seen.events
                ready = int(np.append(waiting, True).argmax())
            if ready < len(ends):
                due = int(ends[ready])
            if ready:
                yield from _slices(held, slicer.by_time, number, starts[:ready], ends[:ready], extent)
            number += ready
        if piece is None or (number >= count and slicer.count_is_fixed() and not slicer.needs_extent):
            return
        if number < count or not slicer.count_is_fixed():
            needed = slicer.needed_from(number, extent)
            held.drop_before(needed, slicer.by_time)
        else:
            held.drop_before(held.bases[-1], by_time=False)


def _slices(
    held: _Held, by_time: bool, number: int, starts: np.ndarray, ends: np.ndarray, extent: Extent
) -> Iterator[Cut]:
    if by_time:
        firsts, lasts = held.indices(np.concatenate([starts, ends])).reshape(2, -1).tolist()
    else:
        firsts, lasts = np.minimum([starts, ends], held.bases[-1]).tolist()
    state = (*extent, *held.place(0))
    for first, last, start, end in zip(firsts, lasts, starts.tolist(), ends.tolist(), strict=True):
        if not by_time:
            start, end = held.time(first), held.time(last)
        piece = held.place(held.holder(first))
        yield Cut(number, held.data(first, last), start, end, first, piece, (number, *state))
        number += 1


def _measured(pieces: Pieces) -> tuple[Iterator[Piece], Extent]:
    """Bins depend on the recording's end. A short one is kept in memory, a long one read twice."""
    kept: list[Piece] = []
    first = last = count = 0
    for events, cursor in pieces(None):
        first = first if count else int(events["t"][0])
        last = int(events["t"][-1])
        count += len(events)
        if count <= _HELD_EVENTS or len(events) == count:
            kept.append((events, cursor))
        else:
            kept.clear()
    return iter(kept) if kept or not count else pieces(None), Extent(first, last, count)


def read_range(pieces: Pieces, piece: tuple[int, ...], first: int, count: int) -> bytes:
    """A slice's events again, from its `Cut.piece`."""
    held = _Held(piece[0])
    for events, cursor in pieces(piece[1:] or None):
        held.add(events, cursor)
        if held.bases[-1] >= first + count:
            break
    return held.data(first, min(first + count, held.bases[-1]))


def checked_annotations(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A recording's fields, with intervals as an array, and boxes as arrays in order of time."""
    fields = dict(fields)
    if "intervals" in fields:
        intervals = np.asarray(fields["intervals"], np.int64)
        if intervals.size and intervals.shape[1:] != (3,):
            raise DataError(
                f"intervals has the shape {intervals.shape}", fix="Give rows of label, start, end."
            )
        fields["intervals"] = intervals.reshape(-1, 3)
    if "box_times" in fields:
        columns = {name: np.asarray(fields[name]) for name in _BOX_FIELDS if name in fields}
        if len({len(column) for column in columns.values()}) > 1:
            raise DataError("boxes, labels and box_times differ in length", fix="Give one of each per box.")
        order = np.argsort(columns["box_times"], kind="stable")
        fields |= {name: column[order] for name, column in columns.items()}
    return fields


def follow(
    label: Any, fields: dict[str, Any], start: int, end: int, reset: bool
) -> tuple[Any, dict[str, Any]]:
    """The label and fields of the slice from `start` to `end`.

    Its label is that of the interval that covers most of it, if that is at least half.
    """
    fields = dict(fields)
    origin = start if reset else 0
    if "box_times" in fields:
        inside = slice(*np.searchsorted(fields["box_times"], (start, end)))
        fields |= {name: fields[name][inside].copy() for name in _BOX_FIELDS if name in fields}
        fields["box_times"] -= origin
    if "intervals" in fields:
        whole = fields["intervals"]
        clipped = np.hstack([whole[:, :1], whole[:, 1:].clip(start, end) - origin])
        shared = clipped[:, 2] - clipped[:, 1]
        if shared.any():
            best = np.lexsort((whole[:, 2] - whole[:, 1], -shared))[0]  # at a tie, the one that fits closest
            label = int(whole[best, 0]) if 2 * shared[best] >= end - start else label
        fields["intervals"] = clipped[shared > 0]
    return label, fields


class SliceReader(Reader):
    _min_events = 0

    def __init__(
        self,
        recordings: Source,
        slicer: Slicer,
        metadata_path: str | Path | None,
        drop_unlabelled: bool,
        sort: bool,
        min_events: int,
    ) -> None:
        self.recordings, self.slicer, self._metadata_path = recordings, slicer, metadata_path
        self.inner: Any = recordings.make_reader()
        self._drop_unlabelled = drop_unlabelled
        self._options = ReadOptions(sort=sort)
        self._min_events = min_events

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_slicer" not in state:
            vars(self).update(state)
            vars(self).pop("_files", None)  # the second release kept it in another form
            return
        # The first release pickled it.
        settings = state["_metadata_path"], state["_drop_unlabelled"], state["_options"].sort, 0
        SliceReader.__init__(self, as_source(state["_inner"]), state["_slicer"], *settings)

    @property
    def info(self) -> Info:  # type: ignore[override]
        info: Info = self.inner.info
        return replace(info, facts={**info.facts, SENSORS: sensors_of(self.inner)})

    def close(self) -> None:
        self.inner.close()

    def _settings(self) -> str:
        least = f" {self._min_events}" if self._min_events else ""
        return f"{self.slicer!r} {self._drop_unlabelled} {self._options.sort}{least}"

    def fingerprint(self) -> str:
        shape = "indexed" if self._metadata_path is not None else "streamed"
        return f"{self.inner.fingerprint()}, {shape} slices {key_of(self._settings()):016x}"

    def cache_key(self) -> Any:
        return "Sliced", self.inner.cache_key(), self._settings(), self._metadata_path is None

    @cached_property
    def _files(self) -> Files | None:
        """None unless the recordings are files, or a part of some."""
        source, chain = self.inner, []
        while isinstance(source, IndexedPart):
            chain.append(source.indices)
            source = source.inner
        if not isinstance(source, FileRecordings) or (self._options.sort and not source.options.sort):
            return None
        indices = np.arange(len(source))
        for part in reversed(chain):
            indices = indices[part]
        return Files(source.listing, indices)

    @cached_property
    def _inner_groups(self) -> np.ndarray | None:
        return self.inner.groups() if isinstance(self.inner, IndexedReader) else None

    @cached_property
    def _sized(self) -> Reader:
        return with_sensor_sizes(self.inner)

    def _recording_at(self, ref: Any) -> LabelledRecording:
        """The recording at an index or in a record of the source."""
        if self._files is not None:
            recording = self._files.listing.recordings_at([int(self._files.indices[ref])])[0]
        elif isinstance(self.inner, TarRecordings):
            recording = self.inner.recordings_at([ref])[0]
        else:
            refs = np.array([ref]) if isinstance(self.inner, IndexedReader) else [ref]
            # Recordings are read on several threads, which users' data sets do not expect.
            with _user_lock if self.inner.traits().user_code else contextlib.nullcontext():
                recording = as_recording(self._sized.load(refs)[0], self._options)
        recording.fields = checked_annotations(recording.fields)
        return recording

    def _origin(self, ref: Any, unnamed: str = "") -> Provenance:
        file, key = self.inner.locate(ref)
        name = unnamed if key is None else str(key)
        if not isinstance(self.inner, IndexedReader):
            return Provenance(file, name, self.inner.group_key(ref) or name)
        if self._inner_groups is None:
            return Provenance(file, name, name)
        return Provenance(file, name, f"group {np.searchsorted(self._inner_groups, ref, 'right')}")

    def _records(self, ref: Any, origin: Provenance, resume: Any = None) -> Iterator[tuple[SliceRecord, Cut]]:
        """A recording's slices. A fault in it ends them."""
        try:
            recording = self._recording_at(ref)
            for one in cut(recording.pieces, self.slicer.for_recording(recording.fields), resume):
                record = self._record(recording, one.data, one.start, one.end, one.number, origin)
                enough = len(one.data) >= self._min_events * EVENT.itemsize
                if enough and (not self._drop_unlabelled or is_labelled(record)):
                    yield record, one
        except DataError as error:
            error.file = error.file or origin.file
            error.sample = origin.name if error.sample is None else error.sample
            raise

    def _record(
        self, recording: LabelledRecording, data: bytes, start: int, end: int, number: int, origin: Provenance
    ) -> SliceRecord:
        if not recording.fields:
            return data, recording.label, start, end, number, origin, None
        label, fields = follow(recording.label, recording.fields, start, end, self.slicer.reset_time)
        return data, label, start, end, number, origin, fields

    def _samples(self, records: Sequence[SliceRecord]) -> Sequence[dict[str, Any]]:
        data, labels, starts, ends, _, origins, fields = zip(*records, strict=True)
        names = [origin.name for origin in origins]
        offsets = offsets_of(list(map(len, data))) // EVENT.itemsize
        batch = Events(join(data), offsets, durations=np.subtract(ends, starts))
        columns = {"label": labels, "start": starts, "end": ends, "recording": names}
        batch.starts = np.array(starts, np.int64)
        if self.slicer.reset_time:
            batch.values["t"] -= batch.starts.repeat(batch.counts())
            batch.starts[:] = 0
            columns["window_start"] = (0,) * len(starts)
        return samples_of(batch, columns, fields)


def is_labelled(record: SliceRecord) -> bool:
    _, label, *_, fields = record
    if fields is not None and "boxes" in fields:
        return len(fields["boxes"]) > 0
    return not (isinstance(label, int | np.integer) and label == NO_LABEL)


def walk_shard(source: ShardedReader, index: int, place: Any) -> Iterator[tuple[Any, Any, str]]:
    """A shard's records from `place` on, each with its own place and a name in case it has none.

    A place is a cursor, the number of the record at that cursor, and the number of the record wanted.
    """
    cursor, cursor_ordinal, wanted = place or (None, 0, 0)
    shard = source.shards()[index].name.rpartition("/")[2]
    for record, mark in walk_records(source, index, Mark(wanted, cursor, cursor_ordinal)):
        yield record, [mark.cursor, mark.cursor_ordinal, mark.ordinal], f"{shard}:{mark.ordinal}"
