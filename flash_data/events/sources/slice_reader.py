"""What the shapes of `Sliced` share: reading a recording, and cutting it into records."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.columns import offsets_of
from flash_data.core.info import Info
from flash_data.core.reader import IndexedReader, Reader, ShardedReader
from flash_data.core.walk import Mark, walk_records
from flash_data.errors import DataError
from flash_data.events.columns import Events
from flash_data.events.formats.layout import EVENT, join
from flash_data.events.formats.reader import ReadOptions
from flash_data.events.formats.recording import NO_LABEL
from flash_data.events.slicers import Slicer
from flash_data.events.sources.cutting import Cut, checked_annotations, cut, follow
from flash_data.events.sources.listing import Listing
from flash_data.events.sources.recordings import FileRecordings, TarRecordings
from flash_data.events.sources.samples import RecordingPart, samples_of, take_of
from flash_data.events.sources.sensors import SENSORS, sensors_of, with_sensor_sizes
from flash_data.sources.base import Source
from flash_data.sources.derived.split import IndexedPart
from flash_data.support import locks
from flash_data.support.randomness import key_of


class Provenance(NamedTuple):
    """A recording's file and name, and the name of the group that `split` keeps whole."""

    file: str | None
    name: str
    group: str


# A slice's events, label, start, end, number, origin and other fields. A plain tuple is the quickest to make.
SliceRecord = tuple[bytes, Any, int, int, int, Provenance, dict[str, Any] | None]
_user_lock = locks.Lock()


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
        self._drop_unlabelled, self._options = drop_unlabelled, ReadOptions(sort=sort)
        self._min_events = min_events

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
    def _files(self) -> tuple[Listing, np.ndarray] | None:
        """Where the recordings are files, or a part of some: their listing, and their indices in it."""
        source, chain = self.inner, []
        while isinstance(source, IndexedPart):
            chain.append(source.indices)
            source = source.inner
        if not isinstance(source, FileRecordings) or (self._options.sort and not source.options.sort):
            return None
        indices = np.arange(len(source))
        for part in reversed(chain):
            indices = indices[part]
        return source.listing, indices

    @cached_property
    def _inner_groups(self) -> np.ndarray | None:
        return self.inner.groups() if isinstance(self.inner, IndexedReader) else None

    @cached_property
    def _sized(self) -> Reader:
        return with_sensor_sizes(self.inner)

    def _take(self, ref: Any) -> RecordingPart:
        """The recording at an index or in a record of the source."""
        if self._files is not None:
            take = self._files[0].takes([int(self._files[1][ref])])[0]
        elif isinstance(self.inner, TarRecordings):
            take = self.inner.takes([ref])[0]
        else:
            refs = np.array([ref]) if isinstance(self.inner, IndexedReader) else [ref]
            # Recordings are read on several threads, which users' data sets do not expect.
            with _user_lock if self.inner.traits().user_code else contextlib.nullcontext():
                take = take_of(self._sized.load(refs)[0], self._options)
        take.fields = checked_annotations(take.fields)
        return take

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
            take = self._take(ref)
            for one in cut(take.pieces, self.slicer.for_recording(take.fields), resume):
                record = self._record(take, one.data, one.start, one.end, one.number, origin)
                enough = len(one.data) >= self._min_events * EVENT.itemsize
                if enough and (not self._drop_unlabelled or is_labelled(record)):
                    yield record, one
        except DataError as error:
            error.file = error.file or origin.file
            error.sample = origin.name if error.sample is None else error.sample
            raise

    def _record(
        self, take: RecordingPart, data: bytes, start: int, end: int, number: int, origin: Provenance
    ) -> SliceRecord:
        if not take.fields:
            return data, take.label, start, end, number, origin, None
        label, fields = follow(take.label, take.fields, start, end, self.slicer.reset_time)
        return data, label, start, end, number, origin, fields

    def _samples(self, records: Sequence[SliceRecord]) -> Sequence[dict[str, Any]]:
        data, labels, starts, ends, _, origins, fields = zip(*records, strict=True)
        files, names, _ = zip(*origins, strict=True)
        offsets = offsets_of(list(map(len, data))) // EVENT.itemsize
        batch = Events(join(data), offsets, names=files, durations=np.subtract(ends, starts))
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
