"""Rows of Parquet files by number.

Parquet can only be decoded a row group at a time, so each is decoded when first needed and then kept: in
memory if the whole table is small, else in a nameless temporary file that is mapped, and that the system
pages out as it needs. The mappings are shared, so forked workers fill one copy between them.
"""

from __future__ import annotations

import logging
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from flash_data.codecs.parquet import open_parquet
from flash_data.episodes.sources import arrow
from flash_data.episodes.sources.arrow import ColumnType, pa
from flash_data.episodes.sources.folder import DatasetFile, refuse_pointer
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.local import read_at, write_at
from flash_data.support import locks
from flash_data.support.buffers import Recent

PART_BYTES = 256 << 10  # small row groups are decoded together, up to this much
_PIECE_BYTES = 16 << 20  # and large ones in pieces
_TRUSTED_ROWS = 1 << 24  # a file that is said to have more is asked before room is made for them
_FOOTER_BYTES = 128 << 20
MEMORY_BYTES = 256 << 20
RESERVED_DISK_BYTES = 2 << 30
ABSENT, KEPT, FAULTY = 0, 1, 2
_SPAN = ColumnType("numbers", np.dtype(np.int64), (2,))  # where a blob starts, and its length


class _Footer(NamedTuple):
    metadata: Any
    starts: np.ndarray  # of the row groups, and the end of the last


def _weight(footer: _Footer) -> int:
    return 8 * footer.metadata.serialized_size  # parsed, it takes several times its size in the file


_footers = Recent[_Footer](_FOOTER_BYTES, _weight)
_part_locks = [locks.Lock() for _ in range(61)]
_append_lock = locks.Lock()


@contextmanager
def opened(file: DatasetFile, metadata: Any = None) -> Iterator[Any]:
    """The ParquetFile. Faults inside the block get this file's name."""
    name = remote.redact(file.url)
    try:
        with open_parquet(file.url, file.options, metadata) as parquet:
            yield parquet
    except DataError as error:
        error.file = error.file or name
        raise
    except FileNotFoundError as error:
        raise DataError("the file is missing", file=name, fix="restore it") from error
    except (pa.ArrowException, OSError, UnicodeDecodeError, MemoryError) as error:
        refuse_pointer(file)
        raise DataError(f"it cannot be read as Parquet ({error})", file=name, fix="fetch it again") from error


def _footer(file: DatasetFile) -> _Footer:
    def read() -> _Footer:
        with opened(file) as parquet:
            metadata = parquet.metadata
        sizes = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
        return _Footer(metadata, np.cumsum([0, *sizes]))

    return _footers.get(file, read)


def count_rows(file: DatasetFile) -> int:
    return int(_footer(file).starts[-1])


def read_column(file: DatasetFile, name: str, stored: str) -> Iterator[Any]:
    """One column, piece by piece. `stored` is its name, or that of the struct it is in."""
    with opened(file, _footer(file).metadata) as parquet:
        for batch in parquet.iter_batches(1 << 18, columns=[stored], use_threads=False):
            yield _column(arrow.flattened(batch), name)


def describe(first: DatasetFile, *others: DatasetFile) -> tuple[dict[str, ColumnType], dict[str, str]]:
    """What each of the first file's columns holds, and the stored column that it is or is part of."""
    fields, homes = _describe(first)
    seen = [_footer(first).metadata.schema]
    for file in others:
        if (schema := _footer(file).metadata.schema) not in seen:
            seen.append(schema)
            for name, field in _describe(file)[0].items():
                if name in fields:
                    fields[name] = arrow.wider(fields[name], field)
    return fields, homes


def _describe(file: DatasetFile) -> tuple[dict[str, ColumnType], dict[str, str]]:
    fields, homes = {}, {}
    with opened(file, _footer(file).metadata) as parquet:
        for stored in parquet.schema_arrow:
            batch = pa.table([pa.nulls(0, stored.type)], [stored.name])
            if any(arrow.has_shape(column.type) for column in arrow.flattened(batch).values()):
                batches = parquet.iter_batches(arrow.DESCRIBED_ROWS, columns=[stored.name], use_threads=False)
                batch = next(batches, batch).select([stored.name])
            for name, column in arrow.flattened(batch).items():
                fields[name], homes[name] = arrow.describe(column), stored.name
    return fields, homes


def _column(columns: Mapping[str, Any], name: str) -> Any:
    if name not in columns:
        raise DataError(
            f"it lacks the column {name!r}, which other files have",
            fix="repair the file, or leave the column out with columns=[...]",
        )
    return columns[name]


class ParquetRows:
    """Some columns of files that are numbered through as one table.

    Args:
        starts: Each file's first row, and the end of the last.
        homes: The stored column that each field is or is part of.
        episodes, ids: The episodes' first rows and numbers, to hold against the column `episode_index`.
    """

    _ids: np.ndarray | None = None  # which a source in an older checkpoint lacks

    def __init__(
        self,
        files: Sequence[DatasetFile],
        starts: np.ndarray,
        fields: Mapping[str, ColumnType],
        homes: Mapping[str, str],
        episodes: np.ndarray | None = None,
        ids: np.ndarray | None = None,
    ) -> None:
        self.fields = dict(fields)
        self._files, self._starts, self._episodes, self._ids = files, starts, episodes, ids
        self._stored = list(dict.fromkeys(homes[name] for name in fields))
        if episodes is not None and "episode_index" not in self._stored:
            self._stored.append("episode_index")
        for number in np.flatnonzero(np.diff(starts) > _TRUSTED_ROWS).tolist():
            if remote.exists(files[number].url, options=files[number].options):
                self._checked_footer(number)
        try:
            self._scratch = Scratch(self.fields, int(starts[-1]))
        except (OSError, OverflowError, MemoryError) as error:
            raise DataError(
                f"there is no room for the {starts[-1]} rows that the files are said to have ({error})",
                file=remote.redact(files[0].url),
                fix="correct the lengths in meta/, or allow more virtual memory and a larger TMPDIR",
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scratch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _scratch=Scratch(state["fields"], int(state["_starts"][-1])))

    def file_of(self, row: int) -> str:
        return self._files[int(self._starts.searchsorted(row, "right")) - 1].url

    def take(self, wanted: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if not wanted:
            return {}
        scratch = self._scratch
        distinct = {id(rows): rows.ravel() for rows in wanted.values()}  # columns often share a window
        needed = np.concatenate(list(distinct.values()))
        kept = scratch.state.take(needed) == KEPT
        if kept.all():
            return {name: scratch.take(name, rows) for name, rows in wanted.items()}
        taken = {
            name: np.empty(rows.shape + self.fields[name].shape, self.fields[name].dtype)
            for name, rows in wanted.items()
        }
        done = {name: np.zeros(rows.shape, bool) for name, rows in wanted.items()}
        missing = np.unique(needed[~kept])
        while len(missing):
            end = self._load_part(missing, wanted, taken, done)
            missing = missing[missing.searchsorted(end) :]
        for name, rows in wanted.items():
            taken[name][~done[name]] = scratch.take(name, rows[~done[name]])
        return taken

    def scan(self) -> Iterator[dict[str, np.ndarray]]:
        for number, file in enumerate(self._files):
            if file.exists:
                for _, columns, faults in self._pieces(number, range(len(_footer(file).starts) - 1)):
                    yield {
                        name: values[~faults[name]] if name in faults else values
                        for name, values in columns.items()
                        if self.fields[name].kind == "numbers"
                    }

    def _load_part(
        self,
        missing: np.ndarray,
        wanted: Mapping[str, np.ndarray],
        taken: dict[str, np.ndarray],
        done: dict[str, np.ndarray],
    ) -> int:
        """Decode the part that holds `missing[0]` and return its end. What cannot be kept goes to `taken`."""
        state = self._scratch.state
        number = int(self._starts.searchsorted(missing[0], "right")) - 1
        groups, first, end = self._part(number, int(missing[0]))
        with _part_locks[first % len(_part_locks)]:
            if (state[missing[: missing.searchsorted(end)]] == KEPT).all():
                return end  # another worker was quicker
            for start, columns, faults in self._pieces(number, groups):
                size = len(next(iter(columns.values())))
                if (state[start : start + size] == ABSENT).any():
                    is_faulty = np.any([np.zeros(size, bool), *faults.values()], 0)
                    self._scratch.keep(start, columns, is_faulty)
                if (state[start : start + size] == KEPT).all():
                    continue
                for name, rows in wanted.items():
                    inside = (rows >= start) & (rows < start + size)
                    places = rows[inside] - start
                    if name in faults and faults[name][places].any():
                        raise arrow.misfit(name, self.fields[name], remote.redact(self._files[number].url))
                    if self.fields[name].kind == "numbers":
                        taken[name][inside] = columns[name][places]
                    else:
                        taken[name][inside] = _objects([columns[name][place] for place in places.tolist()])
                    done[name] |= inside
        return end

    def _part(self, number: int, row: int) -> tuple[range, int, int]:
        """The row groups that are decoded together with this row's, and their range of rows."""
        footer = self._checked_footer(number)
        origin = int(self._starts[number])
        size = PART_BYTES
        if len(self._files) * _weight(footer) > _FOOTER_BYTES:  # it may be parsed again for every part
            size = max(size, 2 * footer.metadata.serialized_size)
        parts = footer.starts[:-1] // max(1, size // self._row_bytes(footer))
        part = parts[footer.starts.searchsorted(row - origin, "right") - 1]
        groups = range(parts.searchsorted(part), parts.searchsorted(part, "right"))
        return groups, origin + int(footer.starts[groups.start]), origin + int(footer.starts[groups.stop])

    def _checked_footer(self, number: int) -> _Footer:
        file = self._files[number]
        footer = _footer(file)
        expected = self._starts[number + 1] - self._starts[number]
        if footer.starts[-1] != expected:
            raise DataError(
                f"it has {footer.starts[-1]} rows, but its episodes' lengths add up to {expected}",
                file=remote.redact(file.url),
                fix="correct the lengths in meta/, or leave these episodes out with episodes=[...]",
            )
        return footer

    def _row_bytes(self, footer: _Footer) -> int:
        group = footer.metadata.row_group(int(footer.starts.searchsorted(0, "right")) - 1)
        total = sum(field.row_bytes for field in self.fields.values())
        if any(field.kind != "numbers" for field in self.fields.values()):
            chunks = (group.column(number) for number in range(group.num_columns))
            ours = (chunk for chunk in chunks if chunk.path_in_schema.startswith(tuple(self._stored)))
            total += sum(chunk.total_uncompressed_size for chunk in ours) // group.num_rows
        return total

    def _pieces(
        self, number: int, groups: range
    ) -> Iterator[tuple[int, dict[str, Any], dict[str, np.ndarray]]]:
        """Each piece's first row, its columns, and the faulty rows of those that have any."""
        footer = self._checked_footer(number)
        start = int(self._starts[number] + footer.starts[groups.start])
        with opened(self._files[number], footer.metadata) as parquet:
            size = max(1, _PIECE_BYTES // self._row_bytes(footer))
            for batch in parquet.iter_batches(size, list(groups), self._stored, use_threads=False):
                stored = arrow.flattened(batch)
                columns: dict[str, Any] = {}
                faults = {}
                for name, field in self.fields.items():
                    try:
                        if field.kind != "numbers":
                            columns[name] = arrow.blobs(_column(stored, name), field)
                            continue
                        columns[name], bad = arrow.numbers(_column(stored, name), field)
                    except (ValueError, TypeError) as error:
                        raise DataError(f"column {name!r}: {error}", fix="give it one type") from error
                    if bad is not None:
                        faults[name] = bad
                if self._episodes is not None:
                    _check_boundaries(_column(stored, "episode_index"), self._episodes, self._ids, start)
                yield start, columns, faults
                start += batch.num_rows
            if start != self._starts[number] + footer.starts[groups.stop]:
                raise DataError("it holds fewer rows than its footer says", fix="fetch it again")


def _objects(blobs: list[bytes]) -> np.ndarray:
    return np.fromiter(map(arrow.from_blob, blobs), object, len(blobs))


def _check_boundaries(column: Any, episodes: np.ndarray, numbers: np.ndarray | None, start: int) -> None:
    ids = arrow.numbers(column, ColumnType("numbers", np.dtype(np.float64)))[0]
    listed = episodes[episodes.searchsorted(start, "right") : episodes.searchsorted(start + len(ids))]
    if not np.array_equal(np.flatnonzero(ids[1:] != ids[:-1]) + 1 + start, listed):
        raise DataError(
            "its column 'episode_index' does not change where the lengths in meta/ say that episodes end",
            fix="correct the lengths, or put the rows in the order of the episodes",
        )
    expected = None if numbers is None else numbers[episodes.searchsorted(start, "right") - 1]
    if expected is not None and ids[0] != expected:
        raise DataError(
            f"it holds the rows of episode {ids[0]:.0f}, where meta/ puts those of episode {expected}",
            fix="correct data/file_index in meta/episodes, or the column 'episode_index'",
        )


class Scratch:
    """Room for `size` rows. `state` says of each row whether it is here."""

    def __init__(self, fields: Mapping[str, ColumnType], size: int) -> None:
        self._blobs = {name for name, field in fields.items() if field.kind != "numbers"}
        layouts = {name: _SPAN if name in self._blobs else field for name, field in fields.items()}
        self._starts = {}
        total = 0
        for name, field in layouts.items():
            self._starts[name] = total
            total += -(-size * field.row_bytes // 64) * 64
        self._on_disk = total > MEMORY_BYTES
        self._warned = False
        self._file = self._temporary_file(total) if self._on_disk or self._blobs else -1
        if self._on_disk:
            memory = mmap.mmap(self._file, total, access=mmap.ACCESS_READ)
            if hasattr(mmap, "MADV_RANDOM"):
                memory.madvise(mmap.MADV_RANDOM)
        else:
            memory = mmap.mmap(-1, max(total, 1))
        self._arrays = {
            name: np.ndarray((size, *field.shape), field.dtype, memory, self._starts[name])
            for name, field in layouts.items()
        }
        self.state = np.ndarray((size,), np.uint8, mmap.mmap(-1, size))

    def _temporary_file(self, size: int) -> int:
        with tempfile.TemporaryFile(prefix="flash_data-") as file:
            file.truncate(size)
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def take(self, name: str, rows: np.ndarray) -> np.ndarray:
        values = self._arrays[name].take(rows, axis=0)
        if name not in self._blobs:
            return values
        spans = values.reshape(-1, 2).tolist()
        return _objects([read_at(self._file, size, start) for start, size in spans]).reshape(rows.shape)

    def keep(self, first: int, columns: Mapping[str, Any], faulty: np.ndarray) -> None:
        """Store consecutive rows, unless the disk is nearly full. Blob columns are lists of bytes."""
        try:
            if self._file >= 0 and shutil.disk_usage(tempfile.gettempdir()).free < RESERVED_DISK_BYTES:
                raise OSError(f"under {RESERVED_DISK_BYTES >> 30} GiB are free")
            for name, values in columns.items():
                self._write(name, first, self._append(values) if name in self._blobs else values)
        except OSError as error:
            if not self._warned:
                self._warned = True
                logging.getLogger("flash_data").warning(
                    "Decoded rows cannot be kept in %s (%s), so further ones are read from Parquet for "
                    "every batch, which is slow. Point TMPDIR at a larger disk.",
                    tempfile.gettempdir(),
                    error,
                )
            return
        self.state[first : first + len(faulty)] = np.where(faulty, FAULTY, KEPT)

    def _write(self, name: str, first: int, values: np.ndarray) -> None:
        array = self._arrays[name]
        if self._on_disk:  # through the mapping, a full disk would kill the process
            data = np.ascontiguousarray(values).data.cast("B")
            write_at(self._file, [data], self._starts[name] + first * array.strides[0])
        else:
            array[first : first + len(values)] = values

    def _append(self, blobs: list[bytes]) -> np.ndarray:
        sizes = np.fromiter(map(len, blobs), np.int64, len(blobs))
        with _append_lock, locks.locked_file(self._file) if locks.CAN_FORK else nullcontext():
            start = os.fstat(self._file).st_size
            os.ftruncate(self._file, start + int(sizes.sum()))
        write_at(self._file, [b"".join(blobs)], start)
        return np.stack([start + np.cumsum(sizes) - sizes, sizes], 1)
