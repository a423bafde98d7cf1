"""`read` and `Recordings`: the recordings that some paths stand for, and their labels."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from flash_data.core.columns import offsets_of
from flash_data.core.info import Info
from flash_data.core.reader import IndexedReader, Location, Reader, ShardedReader, closing_chunks
from flash_data.errors import DataError
from flash_data.events.columns import Events
from flash_data.events.formats import BOXES_SUFFIX, READ_AS, SUFFIXES, Format, arrays
from flash_data.events.formats.annotations import parse_boxes, parse_intervals
from flash_data.events.formats.base import SORT_FILES, ReadOptions, Sensor, TimeUnit, as_sensor
from flash_data.events.formats.decoders import read_bin_files
from flash_data.events.formats.recording import NO_LABEL, Recording
from flash_data.events.sources.files import LabelFiles, are_shards, find_recordings
from flash_data.events.sources.samples import (
    LabelledRecording,
    as_recording,
    read_samples,
    samples_of,
    sensor_facts,
    sensor_size_of,
)
from flash_data.events.step import SensorSize
from flash_data.io import patterns, remote
from flash_data.io.urls import basename, identity, redact, split_tail
from flash_data.sources.base import BackedSource, checked_classes
from flash_data.sources.derived.wrapper import ShardedWrapper
from flash_data.sources.shards.webdataset import WebDataset
from flash_data.support.randomness import key_of

Label = int | str
Labels = Callable[[str], Label] | Mapping[str, Label]
_SMALL_FILE = 1 << 20
_LARGEST_NUMBERED_CLASS = 99_999
_LOOKED_AT = 8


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
        format: Read every file as this, whatever its name, but for notes, configs and label files.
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
        paths = patterns.as_list(path)
        options = ReadOptions(as_sensor(sensor_size), sort, columns, time_unit, format)
        labelling = None if labels is None else Labelling(labels)
        kind = TarRecordings if are_shards(paths, format) else FileRecordings
        super().__init__(kind(paths, options, checked_classes(classes), labelling))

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_paths" in state:  # pickled by the first release
            state = {"paths": state["_paths"], "options": state["_options"], "_classes": state["_classes"]}
        vars(self).update(state)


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
        raw += ["bbox.npy", "labels.csv"]
        return WebDataset(self.paths, classes=self._classes, raw=raw).make_reader()

    @property
    def info(self) -> Info:  # type: ignore[override]
        return Info(classes=self._classes, facts=sensor_facts(self._sensor))

    @cached_property
    def _sensor(self) -> Sensor | None:
        if self.options.sensor is not None:
            return self.options.sensor
        with contextlib.suppress(DataError), closing_chunks(self.chunks(0, None)) as chunks:
            for record in (record for chunk in chunks for record in chunk.records):
                content = None if isinstance(record, DataError) else self.recordings_at([record])[0].content
                if isinstance(content, Recording):
                    return content.sensor()
        return None

    def recordings_at(self, refs: Any) -> list[LabelledRecording]:
        recordings = []
        for sample in self.inner.load(refs):
            recording = as_recording(sample, self.options)
            recordings.append(recording)
            folder = sample["__key__"].rpartition("/")[0].rpartition("/")[2]
            if self._labelling is not None:
                # Without a pass, the names of all classes cannot be found.
                (recording.given_label,), _ = self._labelling.numbered(
                    [sample["__key__"]], self._classes or []
                )
                recording.overrides_label = True
            elif "cls" not in sample and not recording.fields.keys() & {"boxes", "intervals"}:
                if self._classes is not None and folder in self._classes:
                    recording.given_label = self._classes.index(folder)
                elif self._classes is None and folder.isascii() and folder.isdigit():
                    recording.given_label = int(folder)
        return recordings

    def load(self, refs: Any) -> Sequence[Any]:
        return read_samples(self.recordings_at(refs))

    def cache_key(self) -> Any:
        labels = None if self._labelling is None else self._labelling.given
        return "Recordings", self.inner.cache_key(), repr(self.options), labels, self._classes


class Listing:
    """One recording per file.

    Attributes:
        labels: Each recording's class, or -1.
    """

    labels: np.ndarray
    classes: Sequence[str] | None
    labelled_by_user = False

    def __init__(self, urls: list[str], options: ReadOptions, listed: set[str] | None) -> None:
        self.urls, self.options = urls, options
        self._listed = listed  # all files beside the recordings, where folders were listed

    def __len__(self) -> int:
        return len(self.urls)

    def place(self, index: int) -> tuple[str, str]:
        """The file, and a name that stays the same when the data is moved."""
        return self.names[index], self.names[index][self._root :]

    def recordings_at(self, indices: Sequence[int]) -> list[LabelledRecording]:
        return [
            LabelledRecording(
                Recording(self.urls[i], self.options),
                int(self.labels[i]),
                self._annotations(i),
                self.options,
                self.labelled_by_user,
            )
            for i in indices
        ]

    def samples(self, indices: Sequence[int]) -> Sequence[dict[str, Any]]:
        if (events := self.small_batch(indices)) is not None:
            return samples_of(events, {"label": self.labels[indices].tolist()})
        return read_samples(self.recordings_at(indices))

    def small_batch(self, indices: Sequence[int]) -> Events | None:
        """Small local `.bin` files at once; None for other files, and where one of them is faulty."""
        if not self._all_small_bins:
            return None
        paths = [self.urls[index] for index in indices]
        found = read_bin_files(paths, self.usual_bytes)
        if found is None:
            return None
        batch = Events(*found)
        batch = batch.sorted() if self.options.sort else batch
        fits = self.options.sensor is None or batch.survey().fits(self.options.sensor)
        return batch if fits and batch.survey().ordered else None

    @cached_property
    def sensor(self) -> Sensor | None:
        """That of the first file that can be opened. The others report their faults when they are read."""
        for url in self.urls[:_LOOKED_AT]:
            with contextlib.suppress(DataError):
                return Recording(url, self.options).sensor()
        return None

    @cached_property
    def usual_bytes(self) -> int:
        some = range(0, len(self.urls), -(-len(self.urls) // _LOOKED_AT))
        return sum(self.size(index) or 0 for index in some) // len(some) + 1

    def size(self, index: int) -> int | None:
        with contextlib.suppress(DataError):
            return remote.stat(self.urls[index]).size
        return None

    def fingerprint(self) -> str:
        return f"{len(self)} recordings {key_of(*(name[self._root :] for name in self.names)):016x}"

    def state(self) -> str:
        """Changes when any file does."""
        files = self.urls + [url for i in range(len(self.urls)) for url in self.sidecars(i).values()]
        versions = (f"{identity(url)} {_version(url)}" for url in files)
        settings = f"{self.options!r} {self.labelled_by_user}"
        return f"{key_of(settings, self.labels.tobytes().hex(), *versions):016x}"

    def sidecars(self, index: int) -> dict[str, str]:
        """The recording's label files, by their suffixes."""
        return self._label_files.of(self.urls[index])

    @cached_property
    def _label_files(self) -> LabelFiles:
        return LabelFiles(self.urls, self._listed)

    def _annotations(self, index: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for suffix, url in self.sidecars(index).items():
            parse = parse_boxes if suffix == BOXES_SUFFIX else parse_intervals
            fields |= parse(remote.read_bytes(url), remote.redact(url))
        return fields

    @cached_property
    def names(self) -> list[str]:
        return [url if url.startswith("/") else remote.redact(url) for url in self.urls]

    @cached_property
    def _root(self) -> int:
        return os.path.commonprefix(self.names).rfind("/") + 1  # noqa: RUF071 (these may be URLs)

    @cached_property
    def _all_small_bins(self) -> bool:
        if not all(url.startswith("/") for url in self.urls):
            return False
        if self._label_files.listed and any(map(self._label_files.of, self.urls)):
            return False
        named = self.options.format is None and all(url.endswith(".bin") for url in self.urls)
        return (named or READ_AS.get(self.options.format or "") == "bin") and self.usual_bytes <= _SMALL_FILE


def _version(url: str) -> Any:
    try:
        return tuple(remote.stat(url))
    except DataError:
        return "missing"


class SpikeListing(Listing):
    """HDF5 files in the SHD layout, each with many recordings."""

    def __init__(self, urls: list[str], options: ReadOptions) -> None:
        super().__init__(urls, options, set())
        labels = []
        for url in urls:
            with arrays.hdf5_file(url) as file:
                count = arrays.spike_count(file)
                if count is None:
                    raise DataError("The file has no group `spikes`, as the first has", fix="Leave it out.")
                own, self.classes = arrays.spike_labels(file)
                labels.append(np.full(count, NO_LABEL) if own is None else own)
        self.labels = np.concatenate(labels)
        self._starts = offsets_of([len(own) for own in labels])
        self.sensor = options.sensor or arrays.SPIKE_SENSOR
        self.usual_bytes = 1 << 16

    def __len__(self) -> int:
        return len(self.labels)

    def place(self, index: int) -> tuple[str, str]:
        file = int(np.searchsorted(self._starts, index, "right")) - 1
        name, key = super().place(file)
        return name, f"{key}:{index - self._starts[file]}"

    def recordings_at(self, indices: Sequence[int]) -> list[LabelledRecording]:
        files = np.searchsorted(self._starts, indices, "right") - 1
        recordings = {}
        for file in np.unique(files).tolist():
            wanted = np.asarray(indices)[files == file]
            with arrays.hdf5_file(self.urls[file]) as opened:
                parts = arrays.read_spikes(opened, (wanted - self._starts[file]).tolist(), self.options)
                Events.of(parts).check(self.sensor, ordered=not self.options.sort, fix=SORT_FILES)
            for index, events in zip(wanted.tolist(), parts, strict=True):
                recordings[index] = LabelledRecording(events, int(self.labels[index]), {}, self.options)
        return [recordings[index] for index in indices]

    def size(self, index: int) -> int | None:
        return None


def list_recordings(
    paths: list[str], options: ReadOptions, classes: Sequence[str] | None, labelling: Labelling | None
) -> Listing:
    urls, listed, nested = find_recordings(paths, options.format)
    is_hdf5 = options.format == "hdf5" or basename(urls[0]).lower().endswith((".h5", ".hdf5"))
    listing = (
        SpikeListing(urls, options) if is_hdf5 and _holds_spikes(urls[0]) else Listing(urls, options, listed)
    )
    if labelling is not None:
        places = map(listing.place, range(len(listing)))
        names = [os.path.join(os.path.dirname(file), os.path.basename(name)) for file, name in places]
        numbers, listing.classes = labelling.numbered(names, classes)
        listing.labels = np.array(numbers, np.int64)
        listing.labelled_by_user = True
        return listing
    if isinstance(listing, SpikeListing):
        listing.classes = classes or listing.classes
        return listing
    listing.labels = np.full(len(urls), NO_LABEL)
    listing.classes = classes
    folders = [split_tail(name)[0].rsplit("/", 2)[-2] for name in listing.names]
    by_folder = nested or len(set(folders)) > 1 or (classes is not None and folders[0] in classes)
    if by_folder and not listing.sidecars(0):
        listing.classes = _class_names(folders) if classes is None else classes
        labels = {name: label for label, name in enumerate(listing.classes)}
        if classes is None and _are_numbers(set(folders)):
            labels = {name: int(name) for name in set(folders)}
        if unknown := sorted(set(folders) - set(labels)):
            raise DataError(
                f"The folders {unknown[:5]} are not among the classes", fix="Add them to classes=."
            )
        listing.labels = np.array([labels[folder] for folder in folders], np.int64)
    return listing


def _holds_spikes(url: str) -> bool:
    with contextlib.suppress(DataError), arrays.hdf5_file(url) as file:
        return arrays.spike_count(file) is not None
    return False  # a damaged file is reported when it is read, where it can be skipped


def _are_numbers(names: set[str]) -> bool:
    return all(name.isascii() and name.isdigit() and int(name) <= _LARGEST_NUMBERED_CLASS for name in names)


def _class_names(folders: list[str]) -> list[str]:
    names = set(folders)
    return list(map(str, range(max(map(int, names)) + 1))) if _are_numbers(names) else sorted(names)


class Labelling:
    """A mapping may know a recording by any end of its path, with or without the suffix."""

    def __init__(self, labels: Labels) -> None:
        if isinstance(labels, Mapping):
            labels = {
                os.fspath(name) if isinstance(name, os.PathLike) else str(name): label
                for name, label in labels.items()
            }
        elif not callable(labels):
            raise TypeError(
                f"labels must be a function of a path, or a mapping from names, not {labels!r:.60}."
            )
        self.given = labels

    def label_of(self, path: str) -> Label:
        label = self._looked_up(self.given, path) if isinstance(self.given, Mapping) else self.given(path)
        if not isinstance(label, int | np.integer | str):
            raise TypeError(
                f"labels= gives {label!r:.60} for {path}. A label is a whole number or a class name."
            )
        return label if isinstance(label, str) else int(label)

    def numbered(
        self, paths: Sequence[str], classes: Sequence[str] | None
    ) -> tuple[list[int], Sequence[str] | None]:
        """The recordings' labels, and the classes: as given, or else the sorted names among the labels."""
        labels = list(map(self.label_of, paths))
        names = sorted({label for label in labels if isinstance(label, str)})
        if classes is None and names and not all(isinstance(label, str) or label < 0 for label in labels):
            raise ValueError("labels= gives both numbers and names. Give one kind, or pass classes=.")
        classes = (names or None) if classes is None else classes
        numbers = {name: number for number, name in enumerate(classes or ())}
        for path, label in zip(paths, labels, strict=True):
            if isinstance(label, str) and label not in numbers:
                raise DataError(
                    f"The label {label!r} is not among the classes", file=path, fix="Add it to classes=."
                )
        return [numbers[label] if isinstance(label, str) else label for label in labels], classes

    @staticmethod
    def _looked_up(labels: Mapping[str, Label], path: str) -> Label:
        parts = path.split("/")
        for name in ("/".join(parts[first:]) for first in range(len(parts))):
            for key in (name, os.path.splitext(name)[0]):
                if key in labels:
                    return labels[key]
        raise DataError(
            "labels= has no entry for this recording", file=path, fix="Add one. -1 means no label."
        )
