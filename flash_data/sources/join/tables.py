"""Sides that are tables. Only these need pyarrow."""

from __future__ import annotations

import codecs
import copy
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flash_data.core.fields import KEY, column, names_of
from flash_data.core.info import Info
from flash_data.errors import Unskippable
from flash_data.io import remote
from flash_data.io.compression import compression_of
from flash_data.io.streams import Unpacked
from flash_data.io.transports import Options
from flash_data.sources.join.rows import Rows, name_of
from flash_data.sources.tables import STARTS, SUFFIXES, files, labels_in, suffix_of
from flash_data.sources.tables.cells import pc
from flash_data.sources.tables.columns import ArrowColumns, features_of, pa
from flash_data.sources.tables.files import TableFile
from flash_data.sources.tables.indexed import FileTable, HuggingFaceTable, IndexedTable
from flash_data.sources.tables.text import parse_text, text_bytes

_KEYS_AT_ONCE = 1 << 16
_OBJECT_BYTES = 64
_MUTABLE = frozenset({dict, list, np.ndarray})


class Tables:
    """A row is a dict.

    Args:
        given: The reader of the user's own Table, if the side is one.
    """

    def __init__(self, options: Options, on: str, given: Any = None) -> None:
        # The files of a Table are read anew, since it has not followed changes to them.
        self._files, self._wanted = getattr(given, "files", None), getattr(given, "wanted", None)
        self._in_memory = None if self._files else given
        self.options, self._on = self._files[0].options if self._files else options, on
        self._schema: Any = None

    def find(self, urls: list[str]) -> list[str]:
        return [file.url for file in self._found(urls)]

    def _found(self, urls: list[str]) -> list[TableFile]:
        return self._files or (files.find_files(urls, self.options) if urls else [])

    def read_all(self, urls: list[str]) -> Rows:
        """The rows stay in Arrow's buffers, which the workers share."""
        found = self._found(urls)
        table: Any = FileTable(found, self._wanted) if found else self._in_memory
        file = name_of([each.url for each in found]) if found else "a table in memory"
        names, labels = self._fields(table.names, table.columns.table.schema, file)

        def take(numbers: list[int]) -> list[dict[str, Any]]:
            return [{name: row[name] for name in names} for row in table.load(np.array(numbers, np.int64))]

        return Rows(file, _Keys(table, self._on), take, names, 0, labels)

    def read_first(self, url: str) -> Rows:
        """Later files' columns get this one's types, as in a streamed table."""
        file = TableFile(url, self.options)
        table = _read_once(file, ())
        rows = self._rows(table, file.name)
        if len(table):  # one CSV file's keys may be text, and the next one's numbers
            self._schema = table.drop_columns(self._on).schema
        return rows

    def read_one(self, url: str) -> Rows:
        file = TableFile(url, self.options)
        table = _read_once(file, files.text_columns(self._schema))
        if len(table):
            files.check_classes(self._schema, table.schema, file.name)
            with files.reading(file):
                table = files.conformed(table, self._schema, file.name)
        return self._rows(table, file.name)

    def _rows(self, table: Any, file: str) -> Rows:
        """A shard's rows are asked for one by one, so they are taken out of Arrow's buffers all at once."""
        if not len(table):
            return Rows(file, [], list, [], 0, Info())
        names, labels = self._fields(table.schema.names, table.schema, file)
        columns = ArrowColumns(table, file=file).take(np.arange(len(table)))

        def take(numbers: list[int]) -> list[dict[str, Any]]:
            return [{name: columns[name][number] for name in names} for number in numbers]

        objects = sum(_objects_in(table[name]) for name in columns if isinstance(columns[name], list))
        return Rows(file, columns[self._on], take, names, table.nbytes + _OBJECT_BYTES * objects, labels)

    def _fields(self, columns: list[str], schema: Any, file: str) -> tuple[list[str], Info]:
        if self._on not in columns:
            fix = f"name the column that holds the samples' keys with on=, from {', '.join(columns[:50])}"
            raise Unskippable(f"the side has no column {self._on!r}", file=file, fix=fix)
        names = [name for name in columns if name not in (self._on, KEY, "__url__")]
        return names, labels_in([name for name in names if name in names_of("label")], features_of(schema))

    def decode(self, rows: list[Any]) -> Sequence[dict[str, Any]]:
        # A row is handed out again in every epoch, and a map may change its values in place.
        return [row if _MUTABLE.isdisjoint(map(type, row.values())) else copy.deepcopy(row) for row in rows]

    def cache_key(self) -> object:
        return self._on, self._wanted, None if self._in_memory is None else self._in_memory.cache_key()


@dataclass
class _Keys:
    """A table's keys, of which only a block at a time becomes Python's objects."""

    table: IndexedTable
    on: str

    def __iter__(self) -> Iterator[Any]:
        table, size = self.table, len(self.table)
        for start in range(0, size, _KEYS_AT_ONCE):
            numbers = np.arange(start, min(size, start + _KEYS_AT_ONCE))
            if isinstance(table, HuggingFaceTable):  # its rows may be a selection
                yield from column(table.load(numbers), self.on)
            else:
                yield from table.columns.take(numbers, [self.on])[self.on]


def _objects_in(values: Any) -> int:
    """About how many Python objects its values become."""
    if pa.types.is_struct(values.type):
        return 3 * len(values) + sum(map(_objects_in, values.flatten()))
    if pa.types.is_list(values.type) and not pa.types.is_primitive(values.type.value_type):
        return len(values) + _objects_in(pc.list_flatten(values))
    return len(values)


def _read_once(file: TableFile, as_text: Sequence[str]) -> Any:
    """With one request, where `Table` would first look at the file's start and end."""
    data = remote.read_bytes(file.url, options=file.options)
    if data.startswith(STARTS) or suffix_of(file.url) in SUFFIXES:
        with files.reading(file):
            if data.startswith(b"PAR1"):
                parquet = files.pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
                return parquet.read(use_threads=False)
            return (pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream)(data).read_all()
    if kind := compression_of(data):
        stored = io.BytesIO(data)
        data = text_bytes(io.BufferedReader(Unpacked(file.url, lambda _: stored, kind, len(data))), file.url)
    is_empty = not data.removeprefix(codecs.BOM_UTF8).strip()
    return pa.table({}) if is_empty else parse_text(data, file.url, None, as_text)
