"""`read` and `Recordings`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from flash_data.core.info import Info
from flash_data.core.reader import IndexedReader, Location, Reader, ShardedReader, closing_chunks
from flash_data.errors import DataError
from flash_data.events.formats.layout import Sensor, as_sensor
from flash_data.events.formats.names import SUFFIXES, is_tar_name
from flash_data.events.formats.reader import Format, ReadOptions, TimeUnit
from flash_data.events.formats.recording import NO_LABEL, Recording
from flash_data.events.sources.listing import Labelling, Listing, list_recordings
from flash_data.events.sources.samples import RecordingPart, read_samples, take_of
from flash_data.events.sources.sensors import sensor_facts, sensor_size_of
from flash_data.events.step import SensorSize
from flash_data.io import patterns
from flash_data.io.urls import redact
from flash_data.sources.base import BackedSource
from flash_data.sources.derived.wrapper import ShardedWrapper
from flash_data.sources.shards.webdataset import WebDataset


def read(
    path: str | Path,
    *,
    sensor_size: SensorSize | None = None,
    sort: bool = False,
    columns: str | None = None,
    time_unit: TimeUnit | None = None,
    format: Format | None = None,
) -> np.ndarray:
    """A whole recording as a structured array: `x` and `y` (int16), `t` (int64 microseconds), `p` (0 or 1).

    Args:
        path: A path or URL. The format is told by content; N-MNIST's and text by the suffix.
        sensor_size: As in `Recordings`, as are `sort`, `columns`, `time_unit` and `format`.
    """
    options = ReadOptions(as_sensor(sensor_size), sort, columns, time_unit, format)
    return Recording(os.fspath(path), options).read()


class Recordings(BackedSource):
    """Whole recordings, as dicts of `events` and `label`. Files have `len()` and `[i]`; tar shards stream.

    The label is the class of the folder that a file is in, or else -1. `NAME_bbox.npy` beside a recording
    adds `boxes` (xyxy), `labels` and `box_times`. `NAME_labels.csv` adds `intervals`: rows of label, start
    and end.

    Args:
        path: A file, a folder (with its subfolders), a glob, a brace pattern, a URL, or a list of those.
        sensor_size: (width, height, polarities). By default the first file's header gives it.
        sort: Sort events by time, instead of refusing unsorted ones. Each recording is then read whole.
        classes: Class names by label. By default the folders' names, sorted; a number is its own label.
        columns: The order of the columns of text or a plain array, such as "xytp", where it is not evident.
        time_unit: The unit of times in text, NumPy and HDF5 files, where it is not whole microseconds.
        format: Read every file as this, whatever its name, but for hidden files, READMEs and label files.
        labels: Replaces the folders' labels: a function of a recording's path, or a mapping from its name or
            the end of its path. It gives a number or a class name. In shards, the path is the sample's key.
    """

    def __init__(
        self,
        path: str | Path | Sequence[str | Path],
        *,
        sensor_size: SensorSize | None = None,
        sort: bool = False,
        classes: Sequence[str] | None = None,
        columns: str | None = None,
        time_unit: TimeUnit | None = None,
        format: Format | None = None,
        labels: Callable[[str], int | str] | Mapping[str, int | str] | None = None,
    ) -> None:
        if isinstance(classes, str):
            raise TypeError("classes must be a list of names, not one string.")
        paths = patterns.as_list(path)
        options = ReadOptions(as_sensor(sensor_size), sort, columns, time_unit, format)
        labelling = None if labels is None else Labelling(labels)
        kind = TarRecordings if _are_shards(paths) else FileRecordings
        super().__init__(kind(paths, options, None if classes is None else list(classes), labelling))

    def __repr__(self) -> str:
        paths = self._reader.paths
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        return f"Recordings({''.join(repr(redact(path)) for path in paths[:1])}{more})"

    @property
    def sensor_size(self) -> tuple[int, int, int] | None:
        """As given or read; None where no header states it."""
        return sensor_size_of(self.make_reader())


class RecordingsReader(Reader):
    _labelling: Labelling | None = None

    def __init__(
        self, paths: list[str], options: ReadOptions, classes: list[str] | None, labelling: Labelling | None
    ) -> None:
        self.paths, self.options = paths, options
        self._classes, self._labelling = classes, labelling


def _are_shards(paths: list[str]) -> bool:
    if len(paths) == 1 and os.path.isdir(paths[0]):
        files, folders = patterns.entries(paths[0])
        # An archive that lies beside its unpacked contents is not the data.
        is_unpacked = bool(folders) or any(name.endswith(SUFFIXES) for name in files)
        return any(map(is_tar_name, files)) and not is_unpacked
    return bool(paths) and (is_tar_name(paths[0]) or paths[0].startswith("pipe:"))


class FileRecordings(RecordingsReader, IndexedReader):
    @cached_property
    def listing(self) -> Listing:
        return list_recordings(self.paths, self.options, self._classes, self._labelling)

    @property
    def info(self) -> Info:  # type: ignore[override]
        return Info(classes=self.listing.classes, facts=sensor_facts(self.listing.sensor))

    def __len__(self) -> int:
        return len(self.listing)

    def load(self, indices: np.ndarray) -> Sequence[Any]:
        return self.listing.samples(indices.tolist()) if len(indices) else []

    def locate(self, ref: Any) -> Location:
        return self.listing.place(int(ref))

    def labels(self) -> np.ndarray | None:
        return None if (self.listing.labels == NO_LABEL).any() else self.listing.labels

    def fingerprint(self) -> str:
        return self.listing.fingerprint()

    def cache_key(self) -> Any:
        return "Recordings", self.listing.state()


class TarRecordings(RecordingsReader, ShardedWrapper):
    @cached_property
    def inner(self) -> ShardedReader:  # type: ignore[override]
        raw = [f"{prefix}{suffix[1:]}" for prefix in ("", "events.") for suffix in SUFFIXES]
        return WebDataset(
            self.paths, classes=self._classes, raw=[*raw, "bbox.npy", "labels.csv"]
        ).make_reader()

    @property
    def info(self) -> Info:  # type: ignore[override]
        return Info(classes=self._classes, facts=sensor_facts(self._sensor))

    @cached_property
    def _sensor(self) -> Sensor | None:
        if self.options.sensor is not None:
            return self.options.sensor
        with contextlib.suppress(DataError), closing_chunks(self.chunks(0, None)) as chunks:
            for record in (record for chunk in chunks for record in chunk.records):
                content = None if isinstance(record, DataError) else self.takes([record])[0].content
                if isinstance(content, Recording):
                    return content.sensor()
        return None

    def takes(self, refs: Any) -> list[RecordingPart]:
        takes = []
        for sample in self.inner.load(refs):
            takes.append(take := take_of(sample, self.options))
            folder = sample["__key__"].rpartition("/")[0].rpartition("/")[2]
            if self._labelling is not None:
                # Without a pass, the names of all classes cannot be found.
                (take.given_label,), _ = self._labelling.numbered([sample["__key__"]], self._classes or [])
                take.overrides_label = True
            elif "cls" not in sample and not take.fields.keys() & {"boxes", "intervals"}:
                if self._classes is not None and folder in self._classes:
                    take.given_label = self._classes.index(folder)
                elif self._classes is None and folder.isascii() and folder.isdigit():
                    take.given_label = int(folder)
        return takes

    def load(self, refs: Any) -> Sequence[Any]:
        return read_samples(self.takes(refs))

    def cache_key(self) -> Any:
        labels = None if self._labelling is None else self._labelling.given
        return "Recordings", self.inner.cache_key(), repr(self.options), labels, self._classes
