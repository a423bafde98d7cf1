"""`Packed`: samples from a pack or a .beton file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flash_data.codecs import images
from flash_data.codecs.stored import ENCODED, Stored
from flash_data.core.batch import Batch
from flash_data.core.fields import names_of
from flash_data.core.reader import Location, Ref
from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.urls import basename, folder_of
from flash_data.pack import arrow_store
from flash_data.pack.arrow_store import PackReader
from flash_data.pack.beton import BetonReader
from flash_data.pack.fields import Field, field_for
from flash_data.sources.base import IndexedSource, IndexedSourceReader, Source
from flash_data.sources.convert import Mix
from flash_data.sources.dataset import run_starts, scattered_names
from flash_data.support.optional import built_in

_BLOCKS_IN_A_WINDOW = 128
_LABELS_AT_ONCE = 1 << 16
_VERIFIED_AT_ONCE = 32


@built_in
class Packed(IndexedSource):
    """A pack, or FFCV's .beton file. Samples are dicts by field name.

    Local files are memory-mapped. Remote ones are read by range, without a copy on disk.

    Args:
        path: The pack's folder or the .beton file, as a path or URL.
        fields: The names of the fields to read. By default all.
        block_shuffle: Shuffle blocks of neighbouring samples, then mix the samples of a window of blocks.
            It makes reads sequential, for data that is remote or larger than memory. It changes the order.
        window_bytes: About how much data such a window holds.
        checksums: Check each value of a pack when it is first read.
        storage_options: `timeout` and `retries`; for HTTP `headers`; otherwise what the URL's fsspec file
            system takes.

    Attributes:
        fields: The fields that are read, by name.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        fields: Sequence[str] | None = None,
        block_shuffle: bool = False,
        window_bytes: int = 512 << 20,
        checksums: bool = True,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if window_bytes < 1:
            raise ValueError(f"window_bytes must be positive, not {window_bytes}.")
        path = os.fspath(path)
        self._path = os.path.abspath(remote.local_path(path)) if remote.is_local(path) else path
        self._window = int(window_bytes) if block_shuffle else None
        self._checksums, self._options = checksums, storage_options
        self._reader = reader = self._open()
        self._identity = reader.identity
        self.classes = reader.classes
        if fields is None:
            fields = list(reader.specs)
        names = [fields] if isinstance(fields, str) else list(fields)
        if not names or not set(names) <= set(reader.specs):
            raise ValueError(f"{self!r} has the fields {list(reader.specs)}, so it cannot give {names}.")
        self.fields = {name: self._field(name) for name in names}

    def __repr__(self) -> str:
        return f"Packed({remote.redact(self._path)!r})"

    def __len__(self) -> int:
        return self._reader.count

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reader = self._open()
        if self._reader.identity != self._identity:
            raise DataError(
                "it was written again while in use", file=remote.redact(self._path), fix="start again"
            )

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Batch:
        """The samples at these indices, gathered a field at a time."""
        rows, count = np.asarray(indices, np.int64), len(self)
        if not len(rows):
            return Batch({name: [] for name in self.fields}, 0)
        if rows.view(np.uint64).max() >= count:  # negative ones too
            if rows.min() < -count or rows.max() >= count:
                raise IndexError(f"Indices {rows.min()} to {rows.max()} are not all among {count} samples.")
            rows = rows % count
        stored = self._reader.take(rows, tuple(self.fields))
        return Batch({name: self._decoded(name, column, rows) for name, column in stored.items()}, len(rows))

    def verify(self) -> None:
        """Read all the files and every sample. Raises `DataError` at the first damage."""
        for start in range(0, len(self), _VERIFIED_AT_ONCE):
            self.get_batch(np.arange(start, min(len(self), start + _VERIFIED_AT_ONCE)))
        self._reader.verify()

    def _open(self) -> PackReader | BetonReader:
        path, options = self._path, self._options
        if remote.is_local(path):
            is_file = not os.path.isdir(path)
            if not os.path.exists(path) and os.path.isdir(f"{path}.{arrow_store.DRAFT}"):
                raise arrow_store.unfinished(path)
        else:
            is_file = path.partition("?")[0].endswith(".beton") or not _is_remote_folder(path, options)
        if is_file:
            return BetonReader(path, options, self._window)
        return PackReader(
            path, arrow_store.read_manifest(path, options), options, self._window, self._checksums
        )

    def _field(self, name: str) -> Field:
        try:
            return field_for(self._reader.specs[name])
        except (ValueError, TypeError) as error:
            file = remote.redact(self._path)
            raise DataError(
                f"field {name!r} cannot be read: {error}", file=file, fix="write it again"
            ) from None

    def _decoded(self, name: str, stored: Stored, rows: np.ndarray) -> Any:
        try:
            if stored.integers is not None and isinstance(self._reader, BetonReader):
                _check_sizes(stored.integers, stored.data)
            return self.fields[name].from_stored(stored)
        except DataError as error:
            if len(rows) > 1:
                for row in rows[:, None]:  # to name the sample
                    self._decoded(name, self._reader.take(row, (name,))[name], row)
            file, sample = self.make_reader().locate(rows[0])
            cause = f"field {name!r} is damaged: {error.cause}"
            raise DataError(cause, file=file, sample=sample, fix="copy or write the data again") from None

    def make_reader(self) -> PackedReader:
        return PackedReader(self)


class PackedReader(IndexedSourceReader[Packed]):
    def verify_files(self) -> None:
        self.source._reader.verify()

    def locate(self, ref: Ref) -> Location:
        return self.source._reader.file_of(int(ref)), int(ref)

    def fingerprint(self) -> str:
        window = self.source._window
        blocks = "" if window is None else f", block shuffled in {window} bytes"
        return f"{len(self)} samples {self.source._identity}{blocks}"

    def cache_key(self) -> object:
        pack = self.source
        # A pack's identity covers all its bytes. A .beton file's does not.
        is_beton = isinstance(pack._reader, BetonReader)
        state = tuple(remote.stat(pack._path, options=pack._options)) if is_beton else None
        own = None if type(pack) is Packed else Packed.__getstate__(pack)
        return type(pack), pack._identity, len(self), state, tuple(pack.fields), own

    def groups(self) -> np.ndarray | None:
        if (groups := self.source._reader.groups) is not None:
            return np.array(groups.starts, np.int64)
        episodes = self._whole_numbers("episode_index")
        return None if episodes is None else run_starts(episodes)

    def group_keys(self) -> Sequence[str] | None:
        if (groups := self.source._reader.groups) is not None:
            return groups.names
        episodes = self._whole_numbers("episode_index")
        return None if episodes is None else scattered_names(episodes)

    def blocks(self) -> tuple[np.ndarray, int] | None:
        window, files = self.source._window, self.source._reader
        if window is None or not len(self):
            return None
        samples_in_window = max(1, len(self) * window // files.data_bytes)
        return files.block_starts(window // _BLOCKS_IN_A_WINDOW), samples_in_window

    def labels(self) -> np.ndarray | None:
        return self._whole_numbers(*names_of("label"))

    def _whole_numbers(self, *names: str) -> np.ndarray | None:
        """All values of the first of these fields that holds integers."""
        files = self.source._reader
        name = next((n for n in names if n in files.specs and files.specs[n].kind == "int"), None)
        if name is None or not len(self):
            return None
        pieces = np.array_split(np.arange(len(self)), -(-len(self) // _LABELS_AT_ONCE))
        return np.concatenate([files.take(rows, (name,))[name].data.view("<i8")[:, 0] for rows in pieces])


def _is_remote_folder(url: str, options: dict[str, Any] | None) -> bool:
    has_manifest = remote.exists(remote.join(url, arrow_store.MANIFEST), options=options)
    return has_manifest or patterns.is_folder(url, options)  # a web server may list no folders


def _check_sizes(integers: np.ndarray, data: list[memoryview]) -> None:
    """With no checksum to rely on, this keeps a damaged JPEG header from asking for gigabytes."""
    encoded = np.flatnonzero(integers[:, 0] == ENCODED)
    found = images.sizes([data[at] for at in encoded.tolist()])
    if (found != integers[encoded, :0:-1]).any():
        raise DataError("the JPEG's size is not the recorded one")


def open_packs(files: str | list[str]) -> Source:
    """Several packs or .beton files end to end. A file that is no part of a pack is refused, not left out."""
    if isinstance(files, str):
        return Packed(files)
    folders = [folder_of(file) for file in files if basename(file) == arrow_store.MANIFEST]
    packs = [Packed(path) for path in folders + [file for file in files if folder_of(file) not in folders]]
    return packs[0] if len(packs) == 1 else Mix(packs)
