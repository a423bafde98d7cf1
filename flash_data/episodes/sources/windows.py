"""Windows over any table that has an episode column."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from flash_data.codecs import images
from flash_data.episodes.sources import arrays, parquet
from flash_data.episodes.sources.arguments import KeyNames, choose, known, offsets_of, size_of
from flash_data.episodes.sources.arrays import ColumnType, pa, pc
from flash_data.episodes.sources.cameras import ImageCamera
from flash_data.episodes.sources.folder import DatasetFile, refuse_pointer
from flash_data.episodes.sources.mapped import MappedRows
from flash_data.episodes.sources.parquet import ParquetRows
from flash_data.episodes.sources.windowed import Rows, Windowed
from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.transports import Options
from flash_data.sources.base import Source
from flash_data.sources.tables import files as table_files
from flash_data.sources.tables.files import TableFile
from flash_data.sources.tables.huggingface import HuggingFaceTable
from flash_data.sources.tables.indexed import FileTable
from flash_data.sources.tables.streamed import StreamedTable
from flash_data.sources.tables.table import Table
from flash_data.support.optional import built_in
from flash_data.support.randomness import key_of

_DESCRIBED_ROWS = 256


@built_in
class Windows(Windowed):
    """Windows of past and future steps over a table in which each episode is a run of consecutive rows.

    Samples are like those of `LeRobot`: every column at the anchor row, or at the offsets listed for it,
    clamped to the episode, and `<key>_is_pad` for each listed key. Floats become float32, image columns
    uint8 `[3, H, W]`, and the fields of a struct keys such as "observation.state".

    Args:
        table: Parquet or Arrow files (a path, folder, glob, URL or a list of them), an `fd.Table`, a
            `pyarrow.Table`, a data frame or a Hugging Face `Dataset`.
        delta_timestamps: For some keys, the offsets from the anchor in seconds: multiples of 1 / fps.
        fps: Rows per second, which `delta_timestamps` needs.
        delta_steps: Offsets in rows, in place of seconds.
        rename: Column -> the key that samples and `stats` get. The arguments that list keys take either.
        episode_column: Changes where one episode ends and the next begins. It is read whole at the start.
        episodes: Values of that column, or a half-open range as text: "0:40", ":90%" or "90%:".
        cameras: The image columns to decode. By default all.
        columns: The other columns to keep. By default all. Those that have a window are always kept.
        image_size: Resize frames to this side or (height, width), before they are cached.
        drop_last_frames: So many last rows of each episode are not anchors. Windows still reach them.
        block_shuffle: Shuffle blocks of so many consecutive anchors, not single ones.
        storage_options: For URLs: what their fsspec file system takes.
    """

    def __init__(
        self,
        table: str | Source | list[str] | Path | Any,
        *,
        delta_timestamps: dict[str, list[float]] | None = None,
        fps: float | None = None,
        delta_steps: dict[str, list[int]] | None = None,
        rename: dict[str, str] | None = None,
        episode_column: str = "episode_index",
        episodes: list[int] | list[str] | str | None = None,
        cameras: list[str] | None = None,
        columns: list[str] | None = None,
        image_size: int | tuple[int, int] | None = None,
        drop_last_frames: int = 0,
        block_shuffle: int | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if fps is not None and not 0 < fps < math.inf:
            raise ValueError(f"fps must be a positive number of rows per second, not {fps!r}.")
        self.fps = None if fps is None else float(fps)
        stored = _open(table, storage_options)
        name, fields, self._state = stored.name, stored.fields, stored.state
        known("episode_column", [episode_column], fields, name)
        ids, starts = _episodes_in(stored.pieces(episode_column), episode_column, name)
        super().__init__(name, ids, starts, choose(ids, episodes, name), drop_last_frames, block_shuffle)
        names = KeyNames(rename, fields, name)
        self._offsets = offsets_of(delta_timestamps, delta_steps, self.fps, fields, names)
        kept = {*names.stored("columns", columns, fields), *self._offsets}
        first = int(self._firsts[0])
        pictures = [key for key, field in fields.items() if _holds_images(stored, key, field)]
        self._rows = stored.select(
            {key: fields[key] for key in fields if key in kept and key not in pictures}
        )
        asked = {*names.stored("cameras", cameras, pictures), *self._offsets}
        self._cameras = {
            key: ImageCamera(
                key,
                stored.select({key: fields[key]}),
                int(starts[-1]),
                first,
                size_of(image_size),
                self._state,
                options=storage_options,
            )
            for key in pictures
            if key in asked
        }
        self._frames = dict(self._cameras)
        self._rename(names)

    def _origin_name(self) -> str:
        if isinstance(self._state, tuple):
            return self._name
        # A table in memory has no name of its own, so its first and last rows stand for it.
        ends = self._rows.take(dict.fromkeys(self._rows.fields, np.array([0, self._starts[-1] - 1])))
        return f"{self._name} {key_of(*(str(values.tolist()) for values in ends.values())):016x}"

    def _identity(self) -> Any:
        return self._state


class _ParquetFiles:
    def __init__(self, files: list[DatasetFile], columns: list[str] | None) -> None:
        self.name, self.state = remote.redact(files[0].url), _states(files)
        counts = [parquet.count_rows(file) for file in files]
        self._files = [file for file, count in zip(files, counts, strict=True) if count] or files[:1]
        self._starts = np.cumsum([0, *filter(None, counts)])
        fields, self._homes = parquet.describe(*self._files)
        self.fields = {key: fields[key] for key in fields if columns is None or self._homes[key] in columns}

    def pieces(self, name: str) -> Iterable[Any]:
        return (piece for file in self._files for piece in parquet.read_column(file, name, self._homes[name]))

    def select(self, fields: dict[str, ColumnType]) -> Rows:
        return ParquetRows(self._files, self._starts, fields, self._homes)


class _ArrowTable:
    def __init__(self, table: Any, file: str | None, state: Any, order: np.ndarray | None = None) -> None:
        self.name, self.state = file or f"the table of {table.num_rows} rows", state
        self._columns, self._order, self._file = arrays.flattened(table), order, file
        self.fields = {
            name: arrays.describe(column.slice(0, _DESCRIBED_ROWS)) for name, column in self._columns.items()
        }

    def pieces(self, name: str) -> Iterable[Any]:
        column = self._columns[name]
        return (column if self._order is None else column.take(self._order)).chunks

    def select(self, fields: dict[str, ColumnType]) -> Rows:
        return MappedRows(self._columns, fields, self._order, self._file)


def _holds_images(stored: _ParquetFiles | _ArrowTable, name: str, field: ColumnType) -> bool:
    if field.kind != "bytes":
        return field.kind == "image"
    value = stored.select({name: field}).take({name: np.zeros(1, np.int64)})[name][0]
    return isinstance(value, bytes) and images.looks_like_image(value)


def _open(table: Any, options: Options) -> _ParquetFiles | _ArrowTable:
    if isinstance(table, Source) and not isinstance(table, Table):
        raise TypeError(
            f"Windows reads columns, which a {type(table).__name__} does not have. Give it the files or "
            "the fd.Table, and call .map or .split on the Windows."
        )
    if isinstance(table, str | os.PathLike | list | tuple):
        return _from_files(table_files.find_files(patterns.as_list(table), options), None)
    given = (table if isinstance(table, Table) else Table(table)).make_reader()
    if isinstance(given, FileTable | StreamedTable):
        return _from_files(given.files, given.wanted)
    if isinstance(given, HuggingFaceTable):
        if given.format == "custom":
            raise TypeError("Windows cannot run a Hugging Face dataset's transform. Use .map on the Windows.")
        dataset = given.dataset
        return _ArrowTable(dataset.data.table.select(given.names), None, dataset._fingerprint, given.rows)
    return _ArrowTable(given.table, None, given.table)


def _from_files(found: list[TableFile], columns: list[str] | None) -> _ParquetFiles | _ArrowTable:
    options = found[0].options
    files = [
        DatasetFile(file.url, *remote.stat(file.url, options=options), options=options) for file in found
    ]
    for file in files:
        refuse_pointer(file)
    if table_files.is_parquet(found[0]):
        return _ParquetFiles(files, columns)
    urls = [file.url for file in files]
    whole = Table(urls, columns=columns, stream=False, storage_options=dict(options or {}))
    return _ArrowTable(whole.make_reader().columns.table, found[0].name, _states(files))


def _states(files: list[DatasetFile]) -> tuple[str, ...]:
    return tuple(f"{remote.redact(file.url)}:{file.size}:{file.version}" for file in files)


def _episodes_in(pieces: Iterable[Any], column: str, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's id, and its first row followed by the number of rows."""
    ids: list[Any] = []
    starts, total = [], 0
    for piece in filter(len, pieces):
        piece = arrays.plain(piece)
        if pa.types.is_nested(piece.type) or pc.any(piece.is_null(nan_is_null=True)).as_py():
            raise DataError(f"the column {column!r} must hold one value in every row", file=name)
        changes = np.flatnonzero(pc.not_equal(piece[1:], piece[:-1]).to_numpy(zero_copy_only=False)) + 1
        firsts = [0, *changes.tolist()]
        for first, value in zip(firsts, piece.take(firsts).to_pylist(), strict=True):
            if not ids or value != ids[-1]:
                ids.append(value)
                starts.append(total + first)
        total += len(piece)
    if not total:
        raise DataError("the table has no rows", file=name)
    seen = set()
    for value, start in zip(ids, starts, strict=True):
        if value in seen:
            cause = f"episode {value!r} begins a second time at row {start}"
            raise DataError(
                cause, file=name, fix=f"sort the rows by {column!r} and time, or number the episodes through"
            )
        seen.add(value)
    return np.array(ids), np.array([*starts, total])
