"""`Sliced`, and what its shapes share."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Dataset

from flash_data.errors import DataError
from flash_data.events.batch import EventBatch, offsets_of
from flash_data.events.cutting import Cut, checked_annotations, cut, follow
from flash_data.events.formats.layout import EVENT, join
from flash_data.events.formats.reader import ReadOptions
from flash_data.events.formats.recording import NO_LABEL
from flash_data.events.listing import Listing
from flash_data.events.recordings import FileRecordings, Recordings, TarRecordings, tell_sensor
from flash_data.events.samples import EventSamples, RecordingPart, take_of
from flash_data.events.slicers import Slicer
from flash_data.events.step import sensor_setting
from flash_data.sources.base import IndexedSource, Source, take_shape
from flash_data.sources.convert import as_source
from flash_data.sources.derived.split import IndexedPart
from flash_data.support import locks
from flash_data.support.randomness import key_of

if TYPE_CHECKING:
    from flash_data.core.task import Task

Origin = tuple[str | None, str, str]  # a recording's file and name, and the name of what `split` keeps whole
# A slice's events, label, start, end, number, origin and other fields.
Record = tuple[bytes, Any, int, int, int, Origin, dict[str, Any] | None]
_user_lock = locks.Lock()


class Sliced(Source):
    """The slices of some recordings: dicts of `events`, `label`, `start`, `end` and `recording`.

    It streams: there is no pass before training, each recording is decoded once an epoch, and the slices of
    several recordings are mixed. Boxes and label intervals follow their slice. `start` and `end` are its
    window in the recording, in microseconds.

    Args:
        source: `Recordings` or its path, a Tonic data set, or any source or data set of event samples.
        slicer: Where to cut, such as `SliceByTime(50_000)`.
        metadata_path: A folder for an index of the slices, which gives `len()`, `[i]` and a full shuffle.
            It is built on first use, and again whenever the recordings or the arguments change.
        drop_unlabelled: Leave out slices that have no boxes, or where there are no boxes at all, no label.
        sort: Sort the events of a source other than `Recordings`, instead of refusing unsorted ones.

    Attributes:
        sensor_size: The source's, where it has one.
    """

    def __init__(
        self,
        source: str | Path | Source | Dataset | list[str],
        slicer: Slicer,
        *,
        metadata_path: str | Path | None = None,
        drop_unlabelled: bool = False,
        sort: bool = False,
    ) -> None:
        if not isinstance(slicer, Slicer):
            raise TypeError(f"slicer must be one of fd.events' slicers, such as SliceByTime, not {slicer!r}.")
        paths = source if isinstance(source, list) else [source]
        if paths and all(isinstance(path, str | os.PathLike) for path in paths):
            source = Recordings(paths, sort=sort)  # type: ignore[arg-type]
        elif sort and isinstance(source, Recordings) and not source._options.sort:
            raise ValueError("Pass sort=True to Recordings, which reads the files, rather than to Sliced.")
        self._inner: Any = as_source(source)
        self._slicer, self._metadata_path = slicer, metadata_path
        self._drop_unlabelled, self._options = drop_unlabelled, ReadOptions(sort=sort)
        traits = self._inner._traits()
        if traits.batched or (metadata_path is not None and traits.split != "shards"):
            raise ValueError("Finished batches cannot be sliced, and a stream's slices cannot be indexed.")
        from flash_data.events.sliced_indexed import IndexedSlices
        from flash_data.events.sliced_stream import SlicedGroups, SlicedShards

        streamed = SlicedGroups if isinstance(self._inner, IndexedSource) else SlicedShards
        take_shape(self, Sliced, streamed if metadata_path is None else IndexedSlices)

    def __repr__(self) -> str:
        return f"Sliced({self._inner!r}, {self._slicer!r})"

    @property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._inner.classes

    @property
    def sensor_size(self) -> tuple[int, int, int] | None:
        source = self._inner
        while source is not None:
            if (size := getattr(source, "sensor_size", None)) is not None:
                return sensor_setting(size)
            source = getattr(source, "dataset", None)
        return None

    def _adapt_task(self, task: Task) -> Task:
        return tell_sensor(self._inner._adapt_task(task), self.sensor_size)

    def _settings(self) -> str:
        return f"{self._slicer!r} {self._drop_unlabelled} {self._options.sort}"

    def _fingerprint(self) -> str:
        shape = "indexed" if self._metadata_path is not None else "streamed"
        return f"{self._inner._fingerprint()}, {shape} slices {key_of(self._settings()):016x}"

    def _cache_key(self) -> Any:
        return "Sliced", self._inner._cache_key(), self._settings(), self._metadata_path is None

    @cached_property
    def _files(self) -> tuple[Listing, np.ndarray] | None:
        """Where the recordings are files, or a part of some: their listing, and their indices in it."""
        source, chain = self._inner, []
        while isinstance(source, IndexedPart):
            chain.append(source._indices)
            source = source._inner
        if not isinstance(source, FileRecordings) or self._options.sort > source._options.sort:
            return None
        indices = np.arange(len(source))
        for part in reversed(chain):
            indices = indices[part]
        return source._listing, indices

    @cached_property
    def _inner_groups(self) -> np.ndarray | None:
        return self._inner._groups() if isinstance(self._inner, IndexedSource) else None

    def _take(self, ref: Any) -> RecordingPart:
        """The recording at an index or in a record of the source."""
        if self._files is not None:
            take = self._files[0].takes([int(self._files[1][ref])])[0]
        elif isinstance(self._inner, TarRecordings):
            take = self._inner._takes([ref])[0]
        else:
            refs = np.array([ref]) if isinstance(self._inner, IndexedSource) else [ref]
            # Recordings are read on several threads, which users' data sets do not expect.
            with _user_lock if self._inner._traits().user_code else contextlib.nullcontext():
                take = take_of(self._inner._load(refs)[0], self._options)
        take.fields = checked_annotations(take.fields)
        return take

    def _origin(self, ref: Any, unnamed: str = "") -> Origin:
        file, key = self._inner._locate(ref)
        name = unnamed if key is None else str(key)
        if not isinstance(self._inner, IndexedSource):
            return file, name, self._inner._group_key(ref) or name
        groups = self._inner_groups
        return file, name, name if groups is None else f"group {np.searchsorted(groups, ref, 'right')}"

    def _records(self, ref: Any, origin: Origin, resume: Any = None) -> Iterator[tuple[Record, Cut]]:
        """A recording's slices. A fault in it ends them."""
        try:
            take = self._take(ref)
            for one in cut(take.pieces, self._slicer._for_recording(take.fields), resume):
                record = self._record(take, one.data, one.start, one.end, one.number, origin)
                if not self._drop_unlabelled or _is_labelled(record):
                    yield record, one
        except DataError as error:
            error.file = error.file or origin[0]
            error.sample = origin[1] if error.sample is None else error.sample
            raise

    def _record(
        self, take: RecordingPart, data: bytes, start: int, end: int, number: int, origin: Origin
    ) -> Record:
        if not take.fields:
            return data, take.label, start, end, number, origin, None
        label, fields = follow(take.label, take.fields, start, end, self._slicer.reset_time)
        return data, label, start, end, number, origin, fields

    def _samples(self, records: Sequence[Record]) -> EventSamples:
        data, labels, starts, ends, _, origins, fields = zip(*records, strict=True)
        files, names, _ = zip(*origins, strict=True)
        offsets = offsets_of(list(map(len, data))) // EVENT.itemsize
        batch = EventBatch(join(data), offsets, names=files, durations=np.subtract(ends, starts))
        if self._slicer.reset_time:
            batch.events["t"] -= np.repeat(starts, batch.counts())
        return EventSamples(
            batch, {"label": labels, "start": starts, "end": ends, "recording": names}, fields
        )


def _is_labelled(record: Record) -> bool:
    label, fields = record[1], record[6]
    if fields is not None and "boxes" in fields:
        return len(fields["boxes"]) > 0
    return not (isinstance(label, int | np.integer) and label == NO_LABEL)
