"""Windows over any table that has an episode column."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from flash_data.episodes import arrays, parquet
from flash_data.episodes.arrays import Field, pa, pc
from flash_data.episodes.cameras import ImageCamera
from flash_data.episodes.folder import File, Folder, refuse_pointer
from flash_data.episodes.mapped import MappedRows
from flash_data.episodes.parquet import ParquetRows
from flash_data.episodes.windowed import Rows, Windowed, choose, known, offsets_of, size_of
from flash_data.errors import DataError
from flash_data.formats import images, patterns, remote
from flash_data.formats.transports import Options
from flash_data.sources.base import Source

_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather", ".ipc")
_DESCRIBED_ROWS = 256


class Windows(Windowed):
    """Windows of past and future steps over a table in which each episode is a run of consecutive rows.

    Samples are like those of `LeRobot`: every column at the anchor row, or at the offsets listed for it,
    clamped to the episode, and `<key>_is_pad` for each listed key. Floats become float32, image columns
    uint8 `[3, H, W]`, and the fields of a struct keys such as "observation.state".

    Args:
        table: Parquet or Arrow files (a path, folder, glob, URL or a list of them), an `fd.Table`, a
            `pyarrow.Table` or a Hugging Face `Dataset`.
        delta_timestamps: For some keys, the offsets from the anchor in seconds: multiples of 1 / fps.
        fps: Rows per second.
        episode_column: Changes where one episode ends and the next begins. It is read whole at the start.
        episodes: Values of that column, or a half-open range as text: "0:40", ":90%" or "90%:".
        cameras: The image columns to decode. By default all.
        columns: The other columns to keep. By default all. Those in `delta_timestamps` are always kept.
        image_size: Resize frames to this side or (height, width), before they are cached.
        drop_last_frames: So many last rows of each episode are not anchors. Windows still reach them.
        block_shuffle: Shuffle blocks of so many consecutive anchors, not single ones.
        storage_options: For a URL: what its fsspec file system takes.
    """

    def __init__(
        self,
        table: str | Path | Source | list[str] | Any,
        *,
        delta_timestamps: dict[str, list[float]],
        fps: float,
        episode_column: str = "episode_index",
        episodes: list[int] | list[str] | str | None = None,
        cameras: list[str] | None = None,
        columns: list[str] | None = None,
        image_size: int | tuple[int, int] | None = None,
        drop_last_frames: int = 0,
        block_shuffle: int | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if not 0 < fps < math.inf:
            raise ValueError(f"fps must be a positive number of rows per second, not {fps!r}.")
        self.fps = float(fps)
        stored = _open(table, storage_options)
        name, fields, self._state = stored.name, stored.fields, stored.state
        known("episode_column", [episode_column], fields, name)
        ids, starts = _episodes_in(stored.pieces(episode_column), episode_column, name)
        super().__init__(name, ids, starts, choose(ids, episodes, name), drop_last_frames, block_shuffle)
        self._offsets = offsets_of(delta_timestamps, self.fps, fields, name)
        kept = {*known("columns", columns, fields, name), *self._offsets}
        first = int(self._firsts[0])
        pictures = [key for key, field in fields.items() if _holds_images(stored, key, field)]
        self._rows = stored.select(
            {key: fields[key] for key in fields if key in kept and key not in pictures}
        )
        asked = {*known("cameras", cameras, pictures, name), *self._offsets}
        self._cameras = {
            key: ImageCamera(
                key,
                stored.select({key: fields[key]}),
                int(starts[-1]),
                first,
                size_of(image_size),
                self._state,
                None,
                storage_options,
            )
            for key in pictures
            if key in asked
        }
        self._frames = dict(self._cameras)

    def _identity(self) -> Any:
        return self._state


class _ParquetFiles:
    def __init__(self, files: list[File]) -> None:
        self.name, self.state = remote.redact(files[0].url), _states(files)
        counts = [parquet.count_rows(file) for file in files]
        self._files = [file for file, count in zip(files, counts, strict=True) if count] or files[:1]
        self._starts = np.cumsum([0, *filter(None, counts)])
        self.fields, self._homes = parquet.describe(self._files[0])

    def pieces(self, name: str) -> Iterable[Any]:
        return (piece for file in self._files for piece in parquet.read_column(file, name, self._homes[name]))

    def select(self, fields: dict[str, Field]) -> Rows:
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

    def select(self, fields: dict[str, Field]) -> Rows:
        return MappedRows(self._columns, fields, self._order, self._file)


def _holds_images(stored: _ParquetFiles | _ArrowTable, name: str, field: Field) -> bool:
    if field.kind != "bytes":
        return field.kind == "image"
    value = stored.select({name: field}).take({name: np.zeros(1, np.int64)})[name][0]
    return isinstance(value, bytes) and images.looks_like_image(value)


def _open(table: Any, options: Options) -> _ParquetFiles | _ArrowTable:
    if isinstance(table, Source) and hasattr(table, "_given"):
        table = table._given
    if isinstance(table, pa.RecordBatch):
        table = pa.Table.from_batches([table])
    if isinstance(table, pa.Table):
        return _ArrowTable(table, None, table)
    if isinstance(getattr(getattr(table, "data", None), "table", None), pa.Table):  # Hugging Face
        order = None if table._indices is None else table._indices.column(0).to_numpy().astype(np.int64)
        return _ArrowTable(table.data.table, None, table._fingerprint, order)
    if not isinstance(table, str | os.PathLike | list | tuple):
        raise TypeError(
            f"Windows needs Parquet or Arrow files, or a table with random access, not {type(table).__name__}."
        )
    files = [file for url in patterns.as_list(table) for file in _files(url, options)]
    if remote.read_bytes(files[0].url, 4, options=options) == b"PAR1":
        return _ParquetFiles(files)
    try:
        joined = pa.concat_tables([_mapped(file) for file in files])
    except pa.ArrowInvalid as error:
        raise DataError("the Arrow files have different columns", file=remote.redact(files[0].url)) from error
    return _ArrowTable(joined, remote.redact(files[0].url), _states(files))


def _files(url: str, options: Options) -> list[File]:
    if patterns.is_folder(url, options):
        head, _, top = (remote.local_path(url) if remote.is_local(url) else url).rstrip("/").rpartition("/")
        folder = Folder(head or "/", options)
        if found := [name for name in folder.under(f"{top}/", "") if name.lower().endswith(_SUFFIXES)]:
            # Hugging Face keeps the results of map() beside a saved data set.
            return [folder.file(name) for name in found if not name.rpartition("/")[2].startswith("cache-")]
    return [File(file.url, *file.info, options=options) for file in patterns.find(url, options=options)]


def _mapped(file: File) -> Any:
    refuse_pointer(file)
    local = remote.is_local(file.url)
    data = (
        pa.memory_map(file.url).read_buffer()
        if local
        else pa.py_buffer(remote.read_bytes(file.url, options=file.options))
    )
    try:
        return (pa.ipc.open_file if data[:6].to_pybytes() == b"ARROW1" else pa.ipc.open_stream)(
            data
        ).read_all()
    except (pa.ArrowException, OSError) as error:
        cause = f"it cannot be read as Parquet or Arrow ({error})"
        raise DataError(
            cause, file=remote.redact(file.url), fix="give files of one of these formats"
        ) from error


def _states(files: list[File]) -> tuple[str, ...]:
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
