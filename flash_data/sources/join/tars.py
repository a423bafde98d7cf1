"""Sides that are tar files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flash_data.codecs.tar.samples import Dots
from flash_data.codecs.tar.shard import Reading, Settings, ShardReader
from flash_data.core.fields import KEY
from flash_data.core.info import Info
from flash_data.errors import DataError
from flash_data.io import patterns
from flash_data.io.transports import Options
from flash_data.sources.join.rows import Rows, duplicate, name_of
from flash_data.sources.shards.webdataset import WebDataset

_MEMBER_BYTES = 200
_BUFFER_BYTES = 64 << 10  # the parser reads a local file's first buffer twice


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
        return Rows(name_of(urls), keys, lambda numbers: [records[n] for n in numbers], names, size, labels)

    def decode(self, rows: list[Any]) -> Sequence[dict[str, Any]]:
        assert self._decoder is not None
        samples = self._decoder.make_reader().load(rows)
        return [{name: each[name] for name in each if name not in (KEY, "__url__")} for each in samples]

    def cache_key(self) -> object:
        return self._dots, self._given and self._given.make_reader().cache_key()
