"""Sides that are tables. Only these need pyarrow."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.fields import KEY, names_of
from flash_data.core.info import Info
from flash_data.errors import DataError, Unskippable
from flash_data.io import remote
from flash_data.io.compression import compression_of
from flash_data.io.streams import Unpacked
from flash_data.sources.join.rows import Rows
from flash_data.sources.tables import STARTS, SUFFIXES, files, labels_in, suffix_of
from flash_data.sources.tables.columns import features_of, pa
from flash_data.sources.tables.files import TableFile
from flash_data.sources.tables.indexed import HuggingFaceTable, IndexedTable, MemoryTable
from flash_data.sources.tables.text import parse_text, text_bytes

_KEYS_AT_ONCE = 1 << 16


def table_rows(table: IndexedTable, file: str, on: str) -> Rows:
    if on not in table.names:
        fix = f"name the column that holds the samples' keys with on=, from {', '.join(table.names[:50])}"
        raise Unskippable(f"the side has no column {on!r}", file=file, fix=fix)
    names = [name for name in table.names if name not in (on, KEY, "__url__")]

    def take(numbers: np.ndarray) -> list[dict[str, Any]]:
        return [{name: row[name] for name in names} for row in table.load(numbers)]

    stored = table.columns.table
    labels = labels_in([name for name in names if name in names_of("label")], features_of(stored.schema))
    return Rows(file, _Keys(table, on), take, names, stored.get_total_buffer_size(), labels)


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
                yield from Batch.of(table.load(numbers)).columns[self.on]
            else:
                yield from table.columns.take(numbers, [self.on])[self.on]


def file_rows(file: TableFile, on: str, schema: Any) -> tuple[Rows, Any]:
    """One shard's side, and its schema. Its columns get the types of `schema`, as a streamed table's do."""
    try:
        table = _read_once(file, files.text_columns(schema) if schema else ())
        if table is None or not len(table):
            return Rows(file.name, [], list, [], 0, Info()), None
        if schema is not None:
            files.check_classes(schema, table.schema, file.name)
            with files.reading(file):
                table = files.conformed(table, schema, file.name)
        fields = [field for field in table.schema if field.name != on]  # CSV's keys may be of either type
        return table_rows(MemoryTable(table, None), file.name, on), pa.schema(fields, table.schema.metadata)
    except DataError as error:
        error.file = file.name
        raise


def _read_once(file: TableFile, as_text: Sequence[str]) -> Any:
    """With one request, where `Table` would first look at the file's start and end. None if it is empty."""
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
    return parse_text(data, file.url, None, as_text) if data.removeprefix(b"\xef\xbb\xbf").strip() else None
