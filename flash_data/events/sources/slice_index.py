"""`Sliced` as an indexed source, and its stored index: one NumPy archive of plain numbers."""

from __future__ import annotations

import array
import contextlib
import copy
import json
import logging
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.cache.key import Unkeyable, lasting_key
from flash_data.codecs.text import parse_json
from flash_data.core.reader import Epoch, IndexedReader, Location, Traits
from flash_data.errors import DataError
from flash_data.events.formats.arrays import NpyArray, check_archive
from flash_data.events.formats.base import CURSOR_LENGTH, EVENT, reading_as
from flash_data.events.formats.recording import NO_LABEL, Recording
from flash_data.events.sources.samples import LabelledRecording
from flash_data.events.sources.slice_reader import (
    Provenance,
    SliceReader,
    SliceRecord,
    is_labelled,
    read_range,
    walk_shard,
)

FORMAT_VERSION = 1
# A row's columns. From PIECE on it holds PIECE_LENGTH numbers of `Cut.piece`, then zeros.
RECORDING, NUMBER, START, END, FIRST, COUNT, LABEL, CHECK, PIECE_LENGTH, PIECE = range(10)
WIDTH = PIECE + 1 + CURSOR_LENGTH
_CHECKED_BYTES = 512
_FAULTY = -1  # the number of a row that stands for the unreadable rest of a recording
log = logging.getLogger("flash_data")


class SliceIndex(NamedTuple):
    """`rows` has one for each slice. `places` finds the recordings of a source that has no indices.

    `labelled` tells which slices have boxes or a label.
    """

    rows: np.ndarray
    places: list[Any]
    labelled: np.ndarray = np.zeros(0, bool)  # sources that the first release pickled lack it


def _check_of(data: bytes) -> int:
    """Notices, at little cost, a recording that changed in a way that no file's size or time showed."""
    return zlib.crc32(data[-_CHECKED_BYTES:], zlib.crc32(data[:_CHECKED_BYTES], len(data) & 0xFFFFFFFF))


def _load_index(path: Path) -> SliceIndex | None:
    """None where it is missing or damaged, and so has to be built."""
    try:
        with reading_as("an index"), zipfile.ZipFile(path) as archive:
            check_archive(archive)
            version = int(_array(archive, "version").item())
            if version == FORMAT_VERSION:
                places = parse_json(_array(archive, "places").tobytes().decode())
                index = SliceIndex(_array(archive, "rows"), places, _array(archive, "labelled"))
    except DataError:
        return None
    if version > FORMAT_VERSION:
        raise DataError(
            f"The slice index has format version {version}, and this flash_data reads {FORMAT_VERSION}",
            file=str(path),
            fix="Upgrade flash_data, or use another metadata_path.",
        )
    return index if version == FORMAT_VERSION and _is_sound(index) else None


def _is_sound(index: SliceIndex) -> bool:
    rows, places, labelled = index
    if rows.dtype != np.int64 or rows.shape[1:] != (WIDTH,) or not isinstance(places, list):
        return False
    numbers = rows[:, [RECORDING, NUMBER, FIRST, COUNT]]
    return labelled.dtype == bool and labelled.shape == rows.shape[:1] and bool((numbers >= 0).all())


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        return NpyArray(member)[:]


def _save_index(path: Path, index: SliceIndex) -> None:
    """Ranks may do this at once: each writes the same, and the file appears whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    places = np.frombuffer(json.dumps(index.places).encode(), np.uint8)
    with tempfile.TemporaryDirectory(prefix=".slices-", dir=path.parent) as folder:
        draft = Path(folder) / "draft.npz"
        np.savez_compressed(
            draft, version=FORMAT_VERSION, rows=index.rows, places=places, labelled=index.labelled
        )
        draft.chmod(0o600)  # it holds labels and names, which the recordings' owner may not have shared
        os.replace(draft, path)


class IndexedSlices(SliceReader, IndexedReader):
    _faults: dict[int, DataError]

    def __len__(self) -> int:
        return len(self._index.rows)

    def load(self, indices: np.ndarray) -> Sequence[Any]:
        if not len(indices):
            return []
        rows = self._index.rows[np.asarray(indices, np.int64)].tolist()
        for row in rows:
            if row[NUMBER] == _FAULTY:
                raise copy.copy(self._faults[row[RECORDING]])
        recordings = list(dict.fromkeys(row[RECORDING] for row in rows))
        opened = self._open_all(recordings)
        origins = {recording: self._provenance(recording) for recording in recordings}
        return self._samples(
            [self._read(row, opened[row[RECORDING]], origins[row[RECORDING]]) for row in rows]
        )

    def traits(self) -> Traits:
        traits = self.inner.traits()
        return Traits(user_code=traits.user_code, threads_only=traits.threads_only)

    def locate(self, ref: Any) -> Location:
        row = self._index.rows[ref]
        file, name, _ = self._provenance(int(row[RECORDING]))
        return file, f"{name}#{row[NUMBER]}"

    def _provenance(self, recording: int) -> Provenance:
        places = self._index.places
        if not places:
            return self._origin(recording)
        _, _, origin = places[recording]
        return Provenance(*origin)

    def groups(self) -> np.ndarray:
        recordings = self._index.rows[:, RECORDING]
        if self._index.places:
            names = [group for _, _, (_, _, group) in self._index.places]
            _, numbers = np.unique(names, return_inverse=True)
            recordings = numbers[recordings]
        elif self._inner_groups is not None:
            recordings = np.searchsorted(self._inner_groups, recordings, "right")
        return np.flatnonzero(np.diff(recordings, prepend=-1))

    def group_keys(self) -> Sequence[str] | None:
        recordings = self._index.rows[self.groups(), RECORDING].tolist()
        return [self._provenance(recording).group for recording in recordings]

    @property
    def group_is_recording(self) -> bool:
        return len(self.groups()) == len(np.unique(self._index.rows[:, RECORDING]))

    def label_history(self) -> tuple[np.ndarray, np.ndarray]:
        """For each slice: whether it is labelled, and how many slices of its recording come before it."""
        recordings = self._index.rows[:, RECORDING]
        return self._index.labelled, np.arange(len(recordings)) - recordings.searchsorted(recordings)

    def labels(self) -> np.ndarray | None:
        labels = self._index.rows[:, LABEL]
        return None if (labels == NO_LABEL).any() else labels.copy()

    def _open_all(self, recordings: list[int]) -> dict[int, LabelledRecording]:
        if self._files is not None:
            listing = self._files.listing
            indices = self._files.indices[recordings].tolist()
            if (batch := listing.small_batch(indices)) is not None:
                labels = listing.labels[indices].tolist()
                return {
                    recording: LabelledRecording(batch[i], labels[i])
                    for i, recording in enumerate(recordings)
                }
        return {recording: self._open(recording) for recording in recordings}

    def _open(self, recording: int) -> LabelledRecording:
        if not self._index.places:
            return self._recording_at(recording)
        shard, place, _ = self._index.places[recording]
        with contextlib.closing(walk_shard(self.inner.for_epoch(Epoch()), shard, place)) as records:  # type: ignore[type-var]
            ref = next(records, (None,))[0]
        if ref is None or isinstance(ref, DataError):
            raise ref or self._changed(self._provenance(recording))
        return self._recording_at(ref)

    def _read(self, row: list[int], opened: LabelledRecording, origin: Provenance) -> SliceRecord:
        if isinstance(opened.content, Recording):
            piece = tuple(row[PIECE : PIECE + row[PIECE_LENGTH]])
            data = read_range(opened.pieces, piece, row[FIRST], row[COUNT])
        else:
            data = opened.events()[row[FIRST] : row[FIRST] + row[COUNT]].view(np.uint8).tobytes()
        if _check_of(data) != row[CHECK]:
            raise self._changed(origin)
        return self._record(opened, data, row[START], row[END], row[NUMBER], origin)

    def _changed(self, origin: Provenance) -> DataError:
        if self._path is not None:
            with contextlib.suppress(OSError):
                self._path.unlink()
        return DataError(
            "The recording has changed since its slices were indexed",
            file=origin.file,
            fix="Run again, which builds a new index. A random transform belongs after the slicing.",
        )

    @cached_property
    def _path(self) -> Path | None:
        """None for a source whose changes cannot be told, and whose index is therefore not kept."""
        assert self._metadata_path is not None
        try:
            name = lasting_key(self)
        except Unkeyable:
            return None
        # Not ".npz": beside the recordings, it would be taken for one.
        return Path(self._metadata_path).expanduser() / f"slices-{name}.index"

    @cached_property
    def _index(self) -> SliceIndex:
        self._faults = {}
        if self._path is not None and (index := _load_index(self._path)) and self._fits(index):
            return index
        log.info("Indexing the slices of %r.", self.recordings)
        index = self._build()
        if self._path is not None and not self._faults:  # faults may pass
            try:
                _save_index(self._path, index)
            except OSError as error:
                log.warning("The slice index cannot be kept (%s), so each run builds it again.", error)
        return index

    def _fits(self, index: SliceIndex) -> bool:
        count = len(self.inner) if isinstance(self.inner, IndexedReader) else len(index.places)
        return bool((index.rows[:, RECORDING] < count).all())

    def _build(self) -> SliceIndex:
        rows = array.array("q")
        places = list[Any]()
        labelled = array.array("b")
        for recording, (ref, origin) in enumerate(self._recordings(places)):
            try:
                if isinstance(ref, DataError):
                    raise ref
                for record, one in self._records(ref, origin):
                    label = int(record[1]) if isinstance(record[1], int | np.integer) else NO_LABEL
                    events = len(one.data) // EVENT.itemsize
                    row = [recording, one.number, one.start, one.end, one.first, events]
                    row += [label, _check_of(one.data), len(one.piece), *one.piece]
                    rows.extend(row + [0] * (WIDTH - len(row)))
                    labelled.append(is_labelled(record))
            except DataError as error:
                self._faults[recording] = error.with_traceback(None)
                rows.extend([recording, _FAULTY] + [0] * (WIDTH - 2))
                labelled.append(False)
        return SliceIndex(np.array(rows, np.int64).reshape(-1, WIDTH), places, np.array(labelled, bool))

    def _recordings(self, places: list[Any]) -> Iterator[tuple[Any, Provenance]]:
        """Each recording's index or record. Where records are found again is added to `places`."""
        if isinstance(self.inner, IndexedReader):
            yield from ((index, self._origin(index)) for index in range(len(self.inner)))
            return
        view = self.inner.for_epoch(Epoch())
        for shard in range(len(view.shards())):
            for ref, place, unnamed in walk_shard(view, shard, None):
                if isinstance(ref, DataError):
                    origin = Provenance(ref.file, unnamed, unnamed)
                else:
                    origin = self._origin(ref, unnamed)
                places.append([shard, place, origin])
                yield ref, origin
