"""`read` and `Recordings`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from flash_data.errors import DataError
from flash_data.events.formats.layout import as_sensor
from flash_data.events.formats.names import SUFFIXES, is_tar_name
from flash_data.events.formats.reader import ReadOptions
from flash_data.events.formats.recording import NO_LABEL, Recording
from flash_data.events.listing import Listing, list_recordings
from flash_data.events.samples import EventSamples, RecordingPart, take_of
from flash_data.events.step import SensorSize, sensor_setting
from flash_data.io import patterns
from flash_data.io.urls import redact
from flash_data.sources.base import IndexedSource, Source, take_shape
from flash_data.sources.derived.wrapper import ShardedWrapper
from flash_data.sources.shards.webdataset import WebDataset
from flash_data.support.built_in import built_in

if TYPE_CHECKING:
    from flash_data.core.task import Task

TimeUnit = Literal["s", "ms", "us", "ns"]


def read(
    path: str | Path,
    *,
    sensor_size: SensorSize | None = None,
    sort: bool = False,
    columns: str | None = None,
    time_unit: TimeUnit | None = None,
) -> np.ndarray:
    """A whole recording as a structured array: `x` and `y` (int16), `t` (int64 microseconds), `p` (0 or 1).

    Args:
        path: A path or URL. The format is told by content; N-MNIST's by the suffix `.bin`.
        sensor_size: As in `Recordings`, as are `sort`, `columns` and `time_unit`.
    """
    return Recording(os.fspath(path), ReadOptions(as_sensor(sensor_size), sort, columns, time_unit)).read()


class Recordings(Source):
    """Whole recordings, as dicts of `events` and `label`. Files have `len()` and `[i]`; tar shards stream.

    The label is the class of the folder that a file is in, or else -1. `NAME_bbox.npy` beside a recording
    adds `boxes` (xyxy), `labels` and `box_times`. `NAME_labels.csv` adds `intervals`: rows of label, start
    and end.

    Args:
        path: A file, a folder (with its subfolders), a glob, a brace pattern, a URL, or a list of those.
        sensor_size: (width, height, polarities). By default the first file's header gives it.
        sort: Sort events by time, instead of refusing unsorted ones. Each recording is then read whole.
        classes: Class names by label. By default the folders' names, sorted; a number is its own label.
        columns: The order of a plain [n, 4] array's columns, such as "xytp", where it is not evident.
        time_unit: The unit of times in NumPy and HDF5 files, where it is not whole microseconds.

    Attributes:
        sensor_size: As given or read; None where no header states it.
    """

    sensor_size: tuple[int, int, int] | None

    def __init__(
        self,
        path: str | Path | Sequence[str | Path],
        *,
        sensor_size: SensorSize | None = None,
        sort: bool = False,
        classes: Sequence[str] | None = None,
        columns: str | None = None,
        time_unit: TimeUnit | None = None,
    ) -> None:
        if isinstance(classes, str):
            raise TypeError("classes must be a list of names, not one string.")
        self._paths = patterns.as_list(path)
        self._options = ReadOptions(as_sensor(sensor_size), sort, columns, time_unit)
        self._classes = None if classes is None else list(classes)
        take_shape(self, Recordings, TarRecordings if _are_shards(self._paths) else FileRecordings)

    def __repr__(self) -> str:
        more = f" and {len(self._paths) - 1} more" if len(self._paths) > 1 else ""
        return f"Recordings({''.join(repr(redact(path)) for path in self._paths[:1])}{more})"

    def _adapt_task(self, task: Task) -> Task:
        return tell_sensor(task, self.sensor_size)


def tell_sensor(task: Task, sensor_size: Sequence[int] | None) -> Task:
    if sensor_size is not None and hasattr(task, "_source_sensors"):
        task._source_sensors = task._source_sensors | {as_sensor(sensor_size)}
    return task


def _are_shards(paths: list[str]) -> bool:
    if len(paths) == 1 and os.path.isdir(paths[0]):
        with os.scandir(paths[0]) as entries:
            names = [entry.name + "/" * entry.is_dir() for entry in entries if entry.name[0] != "."]
        # An archive that lies beside its unpacked contents is not the data.
        return any(map(is_tar_name, names)) and not any(name.endswith(("/", *SUFFIXES)) for name in names)
    return bool(paths) and (is_tar_name(paths[0]) or paths[0].startswith("pipe:"))


@built_in
class FileRecordings(Recordings, IndexedSource):
    @cached_property
    def _listing(self) -> Listing:
        return list_recordings(self._paths, self._options, self._classes)

    @property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._listing.classes

    @property
    def sensor_size(self) -> tuple[int, int, int] | None:  # type: ignore[override]
        return sensor_setting(self._listing.sensor)

    def __len__(self) -> int:
        return len(self._listing)

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
        return self._listing.samples(np.asarray(indices).tolist()) if len(indices) else []

    def _locate(self, ref: Any) -> tuple[str | None, str | int | None]:
        return self._listing.place(int(ref))

    def _labels(self) -> np.ndarray | None:
        return None if (self._listing.labels == NO_LABEL).any() else self._listing.labels

    def _fingerprint(self) -> str:
        return self._listing.fingerprint()

    def _cache_key(self) -> Any:
        return "Recordings", self._listing.state()


@built_in
class TarRecordings(Recordings, ShardedWrapper):
    @cached_property
    def _inner(self) -> WebDataset:  # type: ignore[override]
        raw = [f"{prefix}{suffix[1:]}" for prefix in ("", "events.") for suffix in SUFFIXES]
        return WebDataset(self._paths, classes=self._classes, raw=[*raw, "bbox.npy", "labels.csv"])

    @cached_property
    def sensor_size(self) -> tuple[int, int, int] | None:  # type: ignore[override]
        if self._options.sensor is not None:
            return sensor_setting(self._options.sensor)
        with contextlib.suppress(DataError), contextlib.closing(self._chunks(0, None)) as chunks:  # type: ignore[type-var]
            for record in (record for chunk in chunks for record in chunk.records):
                content = None if isinstance(record, DataError) else self._takes([record])[0].content
                if isinstance(content, Recording):
                    return sensor_setting(content.sensor())
        return None

    def _takes(self, refs: Any) -> list[RecordingPart]:
        takes = []
        for sample in self._inner._load(refs):
            takes.append(take := take_of(sample, self._options))
            folder = sample["__key__"].rpartition("/")[0].rpartition("/")[2]
            if "cls" not in sample and not take.fields.keys() & {"boxes", "intervals"}:
                if self._classes is not None and folder in self._classes:
                    take.given_label = self._classes.index(folder)
                elif self._classes is None and folder.isascii() and folder.isdigit():
                    take.given_label = int(folder)
        return takes

    def _load(self, refs: Any) -> Sequence[Any]:
        return EventSamples.of(self._takes(refs))

    def _cache_key(self) -> Any:
        return "Recordings", self._inner._cache_key(), repr(self._options)
