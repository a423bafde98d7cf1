"""Tables that are read in sequence, a row group at a time.

A record is (layout, its numbers packed as bytes, its other values...). That is cheap to make, to shuffle and
to send to another rank, and a batch of them turns back into columns with one join.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.reader import Chunk, Epoch, Location, Shard, ShardedReader, Spread
from flash_data.errors import DataError, Throttled
from flash_data.io import remote
from flash_data.io.local import Watch
from flash_data.io.transfer import Outage
from flash_data.io.transports import FileInfo
from flash_data.sources.tables import TableReader, files
from flash_data.sources.tables.columns import ArrowColumns, features_of, pa
from flash_data.sources.tables.files import TableFile, check_classes, common_schema, conformed

_MOST_FOOTERS = 64  # with more files than this, each is one shard
_SAMPLED_SCHEMAS = 16  # of more files, so many decide the columns' types
_SHARD_BYTES = 4 << 20
_WHOLE_GROUP_BYTES = 128 << 20
_BLOCK_BYTES, _BLOCK_ROWS = 1 << 20, 4096
_RECORD_OVERHEAD = 100
_MOST_LANES, _ALL_LANES_BYTES = 32, 256 << 20


_Blocks = Generator[tuple[int, int, int, Any], None, None]  # group, its first row, the block's, the block


class _TablePart(NamedTuple):
    """Some row groups of a file, or with `groups` None the whole of it."""

    file: int
    groups: range | None = None
    rows: int | None = None


class StreamedTable(TableReader, ShardedReader):
    _watches: Sequence[Watch] = ()  # of Arrow files, since the start of the epoch
    _text_schema: Any = None  # of the first file, if they are text: to see another's, all of it must be read

    def __init__(self, found: list[TableFile], wanted: list[str] | None) -> None:
        self.files, self.wanted = found, wanted
        first = found[0]
        self._is_parquet = files.is_parquet(first)
        self._states: dict[int, FileInfo] = {}  # of local files, as their footers were read
        opened = files.open_parquet(first) if self._is_parquet else files.open_arrow(first, wanted)
        with files.watch_over([first]), opened as reader:
            schema = reader.schema_arrow if self._is_parquet else reader.schema
            self._describe(files.table_columns(first, schema, self.wanted), features_of(schema))
        if files.is_text_table(first):
            self._text_schema = schema

    @cached_property
    def _footers(self) -> list[Any]:
        if not self._is_parquet or len(self.files) > _MOST_FOOTERS:
            return [None] * len(self.files)
        for number, file in enumerate(self.files):
            if remote.is_local(file.url) and remote.exists(file.url):
                self._states[number] = remote.stat(file.url)
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(_sound_footer, self.files))

    @cached_property
    def _schema(self) -> Any:
        """The types that every block is given."""
        if self._text_schema is not None:
            return common_schema([(self.files[0].name, self._text_schema)], self.names)
        count = len(self.files)
        step = 1 if count <= _MOST_FOOTERS else -(-count // _SAMPLED_SCHEMAS)
        with ThreadPoolExecutor(16) as pool:
            found = list(pool.map(self._schema_of, self.files[::step], self._footers[::step]))
        return common_schema(filter(None, found), self.names)

    def _schema_of(self, file: TableFile, footer: Any) -> tuple[str, Any] | None:
        try:
            if not self._is_parquet:
                with files.open_arrow(file) as reader:
                    return file.name, reader.schema
            footer = footer or _footer(file)
            with files.reading(file):
                return file.name, files.pq.ParquetFile(pa.BufferReader(b""), metadata=footer).schema_arrow
        except (Outage, Throttled):
            raise  # or the ranks could come to different types
        except DataError:
            return None  # reported when its turn comes

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        self._schema  # noqa: B018 - read once, and before the lanes' threads start
        if self._is_parquet or len(self.files) > _MOST_FOOTERS:
            return self
        # An Arrow stream that is cut between two batches before its turn would look whole.
        view = copy.copy(self)
        view._watches = [files.watch_over([file]) for file in self.files]
        return view

    @cached_property
    def _parts(self) -> list[_TablePart]:
        parts = []
        for number, footer in enumerate(self._footers):
            if footer is None:
                parts.append(_TablePart(number))
                continue
            first = rows = size = 0
            for group in range(footer.num_row_groups):
                rows += footer.row_group(group).num_rows
                size += footer.row_group(group).total_byte_size
                if size >= _SHARD_BYTES or group + 1 == footer.num_row_groups:
                    parts.append(_TablePart(number, range(first, group + 1), rows))
                    first, rows, size = group + 1, 0, 0
        return parts

    def spread(self) -> Spread:
        if None in self._footers:
            return Spread()
        # Each lane may hold a row group.
        largest = max(max(files.group_bytes(footer, self.wanted), default=0) for footer in self._footers)
        return Spread(lanes=max(4, min(_MOST_LANES, _ALL_LANES_BYTES // max(1, largest))))

    def shards(self) -> Sequence[Shard]:
        return [Shard(self.files[part.file].name, part.rows) for part in self._parts]

    def count(self) -> int | None:
        rows: list[Any] = [part.rows for part in self._parts]
        return None if None in rows else sum(rows)

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        part = self._parts[index]
        file = self.files[part.file]
        # A cursor is [row group or record batch, the row at which that starts, the row to start at].
        group, row, wanted = cursor or (None, 0, 0)
        if self._is_parquet:
            blocks, mapped = self._parquet_blocks(part, group), []
        else:
            blocks, mapped = self._arrow_blocks(file, group, row), [file]
        watch = self._watches[part.file] if self._watches else files.watch_over(mapped)
        with contextlib.closing(blocks):
            while True:
                with watch:  # until the records are copies
                    if (found := next(blocks, None)) is None:
                        return
                    group, group_row, row, block = found
                    records, size = self._records(part.file, block, row) if row >= wanted else ([], 0)
                start = [group, group_row, row] if records else None
                yield Chunk(records, np.full(len(records), size), start)

    def _records(self, number: int, block: Any, row: int) -> tuple[list[Any], int]:
        """A block's records, and about how many bytes each takes."""
        file = self.files[number]
        with files.reading(file):
            table = conformed(pa.Table.from_batches([block]), self._schema, file.name)
            table = files.completed(table, file, self.names)
            size = block.nbytes // max(1, block.num_rows) + _RECORD_OVERHEAD
        records = _records(ArrowColumns(table, file=file.name), file.name, number, row)
        return records, size

    def _parquet_blocks(self, part: _TablePart, first: int | None) -> _Blocks:
        file = self.files[part.file]
        info = self._footers[part.file] and self._states.get(part.file)
        if info is None and remote.is_local(file.url):
            info = remote.stat(file.url)  # before the footer, which must belong to the pages
        footer = self._footers[part.file] or _footer(file)
        groups = part.groups or range(footer.num_row_groups)
        groups = range(groups.start if first is None else first, groups.stop)
        row = sum(footer.row_group(number).num_rows for number in range(groups.start))
        with files.reading(file):
            sizes = files.group_bytes(footer, self.wanted)[groups.start : groups.stop]
        whole = not remote.is_local(file.url) and max(sizes, default=0) <= _WHOLE_GROUP_BYTES
        with files.open_parquet(file, footer, info=info, whole=whole) as parquet:
            stored = self._stored_columns(file, parquet.schema_arrow)
            for group, size in zip(groups, sizes, strict=True):
                group_row = row
                rows = _block_rows(footer.row_group(group).num_rows, size)
                for block in parquet.iter_batches(rows, [group], stored, use_threads=False):
                    yield group, group_row, row, block
                    row += block.num_rows

    def _arrow_blocks(self, file: TableFile, first: int | None, row: int) -> _Blocks:
        with files.open_arrow(file, self.wanted, files.text_columns(self._schema)) as reader:
            stored = self._stored_columns(file, reader.schema)
            for number, whole in files.arrow_batches(reader, first or 0):
                whole.validate()
                batch = whole.select(stored)
                rows = _block_rows(batch.num_rows, batch.nbytes)
                for offset in range(0, batch.num_rows, rows):
                    yield number, row, row + offset, batch.slice(offset, rows)
                row += batch.num_rows

    def _stored_columns(self, file: TableFile, schema: Any) -> list[str]:
        check_classes(self._schema, schema, file.name)
        return files.stored_columns(file, schema, self.names, self.wanted is None)

    def load(self, refs: Any) -> Sequence[Any]:
        if not refs:
            return []
        layouts, packed, *others = zip(*refs, strict=False)
        if layouts.count(layouts[0]) < len(refs):  # nulls or ragged lists in some blocks only
            return [self.load([record])[0] for record in refs]
        rows = np.frombuffer(b"".join(packed), _dtype(layouts[0]))
        objects = iter(others)
        columns = {
            name: _column(next(objects)) if kind is None else rows[str(number)].copy()
            for number, (name, kind) in enumerate(zip(self.names, layouts[0], strict=True))
        }
        return Batch(columns, len(refs))

    def locate(self, ref: Any) -> Location:
        file, row = np.frombuffer(ref[1], np.int64, 2).tolist()
        return self.files[file].name, row

    def group_key(self, record: Any) -> str | None:
        file, row = np.frombuffer(record[1], np.int64, 2).tolist()
        return f"{file} {row}"  # partitions' files often share one name

    def cache_key(self) -> Any:
        return [file.state() for file in self.files], self.names


def _footer(file: TableFile) -> Any:
    with files.open_parquet(file) as parquet:
        return parquet.metadata


def _sound_footer(file: TableFile) -> Any:
    """A bad file is left to be reported when its turn comes, where it can be skipped."""
    with contextlib.suppress(DataError):
        return _footer(file)


def _block_rows(rows: int, size: int) -> int:
    return max(1, min(_BLOCK_ROWS, _BLOCK_BYTES * rows // max(1, size)))


def _records(table: ArrowColumns, name: str, file: int, first: int) -> list[Any]:
    try:
        return _packed(table.take(np.arange(len(table))), file, first, len(table))
    except DataError:
        records: list[Any] = []
    for row in range(len(table)):
        try:
            records += _packed(table.take([row]), file, first + row, 1)
        except DataError as error:
            error.file, error.sample = name, first + row
            records.append(error)
    return records


def _packed(columns: dict[str, Any], file: int, first: int, count: int) -> list[Any]:
    kinds = [
        (column.dtype.str, column.shape[1:]) if isinstance(column, np.ndarray) else None
        for column in columns.values()
    ]
    layout = _shared(tuple(kinds))
    rows = np.empty(count, _dtype(layout))
    rows["file"], rows["row"] = file, np.arange(first, first + count)
    for number, column in enumerate(columns.values()):
        if isinstance(column, np.ndarray):
            rows[str(number)] = column
    others = [column for column in columns.values() if not isinstance(column, np.ndarray)]
    return list(zip(repeat(layout), rows.view(f"V{rows.itemsize}").tolist(), *others))


@lru_cache(64)
def _shared(layout: tuple[Any, ...]) -> tuple[Any, ...]:
    """One object for equal layouts, which makes comparing and pickling them quick."""
    return layout


@lru_cache(64)
def _dtype(layout: tuple[Any, ...]) -> np.dtype:
    fields = [(str(number), *kind) for number, kind in enumerate(layout) if kind is not None]
    return np.dtype([("file", np.int64), ("row", np.int64), *fields])


def _column(values: tuple[Any, ...]) -> list[Any]:
    # Ragged rows are views of their whole block, and a sample may be changed in place.
    if isinstance(values[0], str | bytes):
        return list(values)
    return [value.copy() if isinstance(value, np.ndarray) else value for value in values]
