"""Windows of steps: what `LeRobot` and `Windows` share, and `Windows` itself, which reads any table."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from flash_data.cache import CacheSettings, CachesInside
from flash_data.codecs import images
from flash_data.core.batch import Batch
from flash_data.core.info import Info
from flash_data.core.reader import IndexedReader, Location, Reader, Ref, Traits
from flash_data.episodes.schema import DATASET_INDEX, DataSet, Feature
from flash_data.episodes.sources import (
    KeyNames,
    arrow,
    check_count,
    choose,
    known,
    offsets_of,
    parquet,
    size_of,
)
from flash_data.episodes.sources import cameras as camera_module
from flash_data.episodes.sources.arrow import ColumnType, MappedRows, Rows, pa, pc
from flash_data.episodes.sources.cameras import FRAME, Camera, ImageCamera
from flash_data.episodes.sources.folder import DatasetFile, refuse_pointer, states_of
from flash_data.episodes.sources.parquet import ParquetRows
from flash_data.episodes.statistics import Stats, summarized
from flash_data.episodes.statistics.measure import EpisodeReader, Stored, stats_of_derived
from flash_data.errors import DataError
from flash_data.io import patterns, remote
from flash_data.io.transports import Options
from flash_data.sources.base import IndexedSource, IndexedSourceReader, Source, loads_by_item
from flash_data.sources.tables import files as table_files
from flash_data.sources.tables.files import TableFile
from flash_data.sources.tables.indexed import FileTable, HuggingFaceTable
from flash_data.sources.tables.streamed import StreamedTable
from flash_data.sources.tables.table import Table
from flash_data.support.optional import built_in
from flash_data.support.randomness import key_of


class Windowed(IndexedSource):
    """A sample for each anchor row. Rows are numbered over the whole data set, whichever episodes are chosen.

    Args:
        name: The data set, for messages.
        ids, starts: Every episode's id and first row; `starts` ends with the number of rows.
        chosen: Which episodes to use.
    """

    _rows: Rows
    _cameras: dict[str, Camera]
    _frames: dict[str, IndexedSource]  # the cameras, or caches of them
    _offsets: dict[str, tuple[int, ...]]
    _renamed: Mapping[str, str] = {}  # only samples and public attributes have the new names

    def __init__(
        self,
        name: str,
        ids: np.ndarray,
        starts: np.ndarray,
        chosen: np.ndarray,
        drop_last_frames: int,
        block_shuffle: int | None,
    ) -> None:
        check_count("drop_last_frames", drop_last_frames, 0)
        if block_shuffle is not None:
            check_count("block_shuffle", block_shuffle, 1)
        anchors = np.diff(starts) - drop_last_frames
        self._used = np.flatnonzero(chosen & (anchors > 0))
        if not len(self._used):
            cause = f"no episode is longer than the {drop_last_frames} frames to drop"
            raise DataError(cause, file=name, fix="lower drop_last_frames")
        self._name, self._ids, self._starts, self._block = name, ids, starts, block_shuffle
        self._anchor_starts = np.concatenate([[0], np.cumsum(anchors[self._used])])
        self._firsts, self._lasts = starts[self._used], starts[self._used + 1] - 1

    def _rename(self, names: KeyNames, *made: str) -> None:
        """Called last. `made` are the samples' keys that are not stored."""
        if names.rename:
            pads = [f"{name}_is_pad" for name in self._offsets]
            self._renamed = names.of_samples([*self._rows.fields, *self._cameras, *pads, *made])

    def _with_new_names(self, by_key: dict[str, Any]) -> dict[str, Any]:
        names = self._renamed
        if not names:
            return by_key
        # A key that was left out may have had to give up its name.
        taken = set(names.values()) - names.keys()
        return {names.get(key, key): value for key, value in by_key.items() if key not in taken}

    @property
    def episodes(self) -> list[Any]:
        """The episodes that give samples, in stored order."""
        return self._ids[self._used].tolist()

    @property
    def cameras(self) -> list[str]:
        """The keys that hold frames."""
        return list(self._with_new_names(self._cameras))

    @cached_property
    def stats(self) -> Stats:
        """Feature -> "mean", "std", "min", "max" and perhaps quantiles such as "q01", as float32 arrays.

        They describe the whole data set, whichever episodes were chosen.
        """
        return self._with_new_names(self._read_stats())

    def _read_stats(self) -> Stats:
        return summarized(self._rows.scan())

    def __len__(self) -> int:
        return int(self._anchor_starts[-1])

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Batch:
        indices = np.asarray(indices, np.int64)
        if len(indices) and indices.view(np.uint64).max() >= len(self):  # negative ones too
            raise IndexError(f"Indices {indices.min()} to {indices.max()} are not all below {len(self)}.")
        places = self._anchor_starts.searchsorted(indices, "right") - 1
        firsts = self._firsts[places]
        steps = indices - self._anchor_starts[places]
        anchors = firsts + steps
        windows, pads = {}, {}
        for offsets in set(self._offsets.values()):
            # With the batch along the last axis, since NumPy is slow along a short one.
            unclamped = np.array(offsets)[:, None] + anchors
            clamped = np.minimum(np.maximum(unclamped, firsts), self._lasts[places])
            windows[offsets] = clamped.T.copy()
            pads[offsets] = (clamped != unclamped).T
        rows = {name: windows[offsets] for name, offsets in self._offsets.items()}
        columns = self._gather(rows, anchors, steps, self._used[places])
        for name, frames in self._frames.items():
            wanted = rows.get(name, anchors)
            decoded = _stacked(frames.get_batch(wanted.ravel()))
            columns[name] = decoded.reshape(len(indices), *self._frame_shape(name))
        for name, offsets in self._offsets.items():
            columns[f"{name}_is_pad"] = pads[offsets].copy()
        return Batch(self._with_new_names(columns), len(indices))

    def _gather(
        self, rows: Mapping[str, np.ndarray], anchors: np.ndarray, steps: np.ndarray, episodes: np.ndarray
    ) -> dict[str, Any]:
        """All columns but the cameras'. `rows` has the rows of those that have a window."""
        return self._rows.take({name: rows.get(name, anchors) for name in self._rows.fields})

    def _frame_shape(self, camera: str) -> tuple[int, ...]:
        """Of one sample."""
        shape = 3, *self._cameras[camera].size
        return (len(self._offsets[camera]), *shape) if camera in self._offsets else shape

    def _identity(self) -> Any:
        """Names the stored rows and their state."""
        raise NotImplementedError

    def _origin_name(self) -> str:
        return self._name

    def make_info(self) -> Info:
        facts = {"place_field": DATASET_INDEX, "attribute stats": stats_of_derived}
        return Info(classes=self.classes, facts=facts)

    def make_reader(self) -> IndexedReader:
        return WindowReader(self)


class WindowReader(IndexedSourceReader[Windowed], EpisodeReader, CachesInside):
    def stored(self) -> Stored:
        source = self.source
        cameras = {}
        for name in source._cameras:
            shape = source._frame_shape(name)
            cameras[name] = Feature(shape, "uint8", () if len(shape) == 4 else None)
        resized = {name: camera for name, camera in source._cameras.items() if camera.is_resized}
        cameras, resized = source._with_new_names(cameras), source._with_new_names(resized)
        return Stored(
            name=source._name,
            schema=DataSet(source._origin_name(), cameras, dict(source._renamed), list(resized)),
            offsets=source._with_new_names(source._offsets),
            is_whole=len(source._used) == len(source._ids),
            is_subclassed=type(source).get_batch is not Windowed.get_batch or loads_by_item(type(source)),
        )

    def stored_stats(self) -> Stats:
        return self.source.stats

    def without_cameras(self) -> Reader:
        source = copy.copy(self.source)
        source._frames = {}
        return WindowReader(source)

    def groups(self) -> np.ndarray:
        return self.source._anchor_starts[:-1]

    def blocks(self) -> tuple[np.ndarray, int] | None:
        source = self.source
        starts = source._anchor_starts
        if source._block is None:
            return None
        # Blocks are not mixed further: every rank and worker would then decode every block.
        spacing = max((camera.key_spacing for camera in source._cameras.values()), default=1)
        length = math.ceil(source._block / spacing) * spacing
        counts = -(-np.diff(starts) // length)
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        return np.repeat(starts[:-1], counts) + within * length, 1

    def locate(self, ref: Ref) -> Location:
        source = self.source
        place = int(source._anchor_starts.searchsorted(ref, "right")) - 1
        step = int(ref - source._anchor_starts[place])
        file = source._rows.file_of(int(source._firsts[place]) + step)
        return file and remote.redact(file), f"episode {source._ids[source._used[place]]}, step {step}"

    def fingerprint(self) -> str:
        source = self.source
        layout = key_of(*map(str, source.episodes), *source._anchor_starts.tolist(), str(source._block))
        return f"{len(self)} windows {layout:016x}"

    def cache_key(self) -> object:
        source = self.source
        cameras = [camera.make_reader().cache_key() for camera in source._cameras.values()]
        key = source._identity(), self.fingerprint(), source._offsets, list(source._rows.fields), cameras
        return *key, source._renamed

    def cache_inside(self, settings: CacheSettings) -> Reader:
        """Only frames are worth keeping: the other columns are gathered from decoded rows anyway."""
        path, key, max_bytes = settings
        cached: Any = copy.copy(self.source)
        pixels = {name: math.prod(camera.size) for name, camera in cached._cameras.items()}
        cached._frames = {
            name: camera.cache(
                path,
                key=None if key is None else f"{key}/{cached._name}/{name}/{camera.size}",
                max_bytes=None if max_bytes is None else max_bytes * pixels[name] // sum(pixels.values()),
            )
            for name, camera in cached._cameras.items()
        }
        return cached.make_reader()

    def traits(self) -> Traits:
        for frames in self.source._frames.values():
            frames.make_reader().traits()  # at which a memory cache finds the other ranks'
        return replace(super().traits(), keeps_much=True)

    def close(self) -> None:
        for frames in self.source._frames.values():
            frames.make_reader().close()
        camera_module.release()


def _stacked(samples: Sequence[Any]) -> np.ndarray:
    column = samples.columns[FRAME] if isinstance(samples, Batch) else [sample[FRAME] for sample in samples]
    return np.asarray(column, np.uint8)


@built_in
class Windows(Windowed):
    """Windows of past and future steps over a table in which each episode is a run of consecutive rows.

    Samples are like those of `LeRobot`: every column at the anchor row, or at the offsets listed for it,
    clamped to the episode, and `<key>_is_pad` for each listed key. Floats become float32, and the fields of
    a struct keys such as "observation.state". Encoded images and uint8 RGB arrays are cameras, whose frames
    are uint8 `[3, H, W]`.

    Args:
        table: Parquet or Arrow files (a path, folder, glob, URL or a list of them), an `fd.Table`, a
            `pyarrow.Table`, a data frame or a Hugging Face `Dataset`.
        delta_timestamps: For some keys, the offsets from the anchor in seconds: multiples of 1 / fps.
        fps: Rows per second, which `delta_timestamps` needs.
        delta_steps: Offsets in rows, in place of seconds.
        rename: Column -> the key that samples and `stats` get. The arguments that list keys take either.
        episode_column: Changes where one episode ends and the next begins. It is read whole at the start.
        episodes: Values of that column, or a half-open range as text: "0:40", ":90%" or "90%:".
        cameras: The cameras to decode. By default all.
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
        name, fields = stored.name, stored.fields
        self._state = stored.state
        known("episode_column", [episode_column], fields, name)
        ids, starts = _episodes_in(stored.pieces(episode_column), episode_column, name)
        super().__init__(name, ids, starts, choose(ids, episodes, name), drop_last_frames, block_shuffle)
        names = KeyNames(rename, fields, name)
        self._offsets = offsets_of(delta_timestamps, delta_steps, self.fps, fields, names)
        kept = {*names.stored("columns", columns, fields), *self._offsets}
        pictures = [key for key, field in fields.items() if _holds_frames(stored, key, field)]
        others = [key for key in fields if key in kept and key not in pictures]
        self._rows = stored.select({key: fields[key] for key in others})
        asked = {*names.stored("cameras", cameras, pictures), *self._offsets}
        length, first = int(starts[-1]), int(self._firsts[0])
        size = size_of("image_size", image_size)
        self._cameras = {}
        for key in (key for key in pictures if key in asked):
            rows = stored.select({key: fields[key]})
            self._cameras[key] = ImageCamera(key, rows, length, first, size, self._state, storage_options)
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
        self.name = remote.redact(files[0].url)
        self.state = states_of(files)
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
        self.name = file or f"the table of {table.num_rows} rows"
        self.state, self._order, self._file = state, order, file
        self._columns = arrow.flattened(table)
        self.fields = {
            name: arrow.describe(column.slice(0, arrow.DESCRIBED_ROWS))
            for name, column in self._columns.items()
        }

    def pieces(self, name: str) -> Iterable[Any]:
        column = self._columns[name]
        return (column if self._order is None else column.take(self._order)).chunks

    def select(self, fields: dict[str, ColumnType]) -> Rows:
        return MappedRows(self._columns, fields, self._order, self._file)


def _holds_frames(stored: _ParquetFiles | _ArrowTable, name: str, field: ColumnType) -> bool:
    if field.kind == "numbers":
        return field.dtype == np.uint8 and len(field.shape) == 3 and 3 in (field.shape[0], field.shape[-1])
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
    return _ArrowTable(whole.make_reader().columns.table, found[0].name, states_of(files))


def _episodes_in(pieces: Iterable[Any], column: str, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's id, and its first row followed by the number of rows."""
    ids: list[Any] = []
    starts, total = [], 0
    for piece in filter(len, pieces):
        piece = arrow.plain(piece)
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
            fix = f"sort the rows by {column!r} and time, or number the episodes through"
            raise DataError(cause, file=name, fix=fix)
        seen.add(value)
    return np.array(ids), np.array([*starts, total])
