"""The two formats of a side. Each reads all of a side, or one shard's file, as Rows."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from flash_data.codecs.tar.samples import Dots
from flash_data.codecs.tar.shard import Reading, Settings, ShardReader
from flash_data.core.fields import KEY
from flash_data.core.info import Info
from flash_data.errors import DataError
from flash_data.io import patterns
from flash_data.io.transports import Options
from flash_data.io.urls import redact
from flash_data.sources.join.rows import Rows, duplicate
from flash_data.sources.shards.webdataset import WebDataset

_MEMBER_BYTES = 200
_BUFFER_BYTES = 2 << 20


class Tars:
    """A row is a shard's record, which the workers decode. A local file's large members stay in the file.

    Args:
        decoder: The user's own WebDataset, if the side is one.
    """

    def __init__(self, options: Options, dots: Dots, decoder: WebDataset | None = None) -> None:
        self.options, self._dots, self._decoder = options, dots, decoder
        self._given = decoder

    def find(self, urls: list[str]) -> list[str]:
        return urls if self._given else patterns.expand(urls, options=self.options)

    def read_all(self, urls: list[str]) -> Rows:
        return self.read_first(*self.find(urls))

    def read_first(self, *urls: str) -> Rows:
        self._decoder = self._given or WebDataset(urls[0], storage_options=dict(self.options or {}))
        return self.read_one(*urls)

    def read_one(self, *urls: str) -> Rows:
        assert self._decoder is not None
        records: list[Any] = []
        reading = Reading(buffer_bytes=_BUFFER_BYTES, by_reference=True)
        try:
            for url in urls:
                for some, _, _ in ShardReader(url, Settings(self._dots, self.options), None, reading):
                    records += map(tuple, some)
        except DataError as error:
            if "comes twice" in error.cause:  # the parser takes adjacent rows of one key for one sample
                raise duplicate(error.file, error.sample) from None
            raise
        names = list(dict.fromkeys(name for record in records for name in record[2]))
        size = sum(_MEMBER_BYTES + len(value) for record in records for value in record[1:])
        labels = Info(classes=self._decoder.classes)
        keys = [record[1] for record in records]
        return Rows(redact(urls[0]), keys, lambda numbers: [records[n] for n in numbers], names, size, labels)

    def decode(self, rows: list[Any]) -> Sequence[dict[str, Any]]:
        assert self._decoder is not None
        samples = self._decoder.make_reader().load(rows)
        return [{name: each[name] for name in each if name not in (KEY, "__url__")} for each in samples]

    def cache_key(self) -> object:
        return self._dots, self._given and self._given.make_reader().cache_key()


class Tables:
    """A row is a dict.

    Args:
        given: The reader of the user's own Table, if the side is one.
    """

    def __init__(self, options: Options, on: str, given: Any = None) -> None:
        self.options, self._on = options, on
        # The files of a Table are read anew, since it has not followed changes to them.
        self._files, self._wanted = getattr(given, "files", None), getattr(given, "wanted", None)
        self._in_memory = None if self._files else given
        self._schema: Any = None

    def find(self, urls: list[str]) -> list[str]:
        return [file.url for file in self._table_files(urls)]

    def _table_files(self, urls: list[str]) -> list[Any]:
        from flash_data.sources.tables.files import find_files

        return self._files or (find_files(urls, self.options) if urls else [])

    def read_all(self, urls: list[str]) -> Rows:
        from flash_data.sources.join.tables import table_rows
        from flash_data.sources.tables.indexed import FileTable

        if self._in_memory is not None:
            return table_rows(self._in_memory, "the side's table", self._on)
        found = self._table_files(urls)
        name = redact(urls[0]) if len(urls) == 1 else found[0].name
        return table_rows(FileTable(found, self._wanted), name, self._on)

    def read_first(self, url: str) -> Rows:
        rows, self._schema = self._read(url, None)
        return rows

    def read_one(self, url: str) -> Rows:
        return self._read(url, self._schema)[0]

    def _read(self, url: str, schema: Any) -> tuple[Rows, Any]:
        from flash_data.sources.join.tables import file_rows
        from flash_data.sources.tables.files import TableFile

        return file_rows(TableFile(url, self.options), self._on, schema)

    def decode(self, rows: list[Any]) -> Sequence[dict[str, Any]]:
        # A record is loaded again after a filter, and a map may change its values in place.
        return [{name: _own(value) for name, value in row.items()} for row in rows]

    def cache_key(self) -> object:
        return self._on, self._wanted, None if self._in_memory is None else self._in_memory.cache_key()


def _own(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, dict | list | np.ndarray) else value
