"""`RecordFiles`: the base of formats whose files hold one record of bytes after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from flash_data.core.reader import Shard, ShardedReader
from flash_data.errors import DataError
from flash_data.io.compression import compression_of
from flash_data.io.shard_cache import cache_for
from flash_data.io.urls import basename
from flash_data.sources.base import ShardedSource, checked_classes, checked_length
from flash_data.sources.records.reader import FilePart, Record, RecordReader
from flash_data.sources.records.storage import RecordStorage

_LARGE_BYTES = 16 << 20


class RecordFiles(ShardedSource):
    """A format whose files hold records of bytes. Define `records` and `parse`.

    It is then read as tar shards are: from any storage, compressed or not, and from many places at once.

    Args:
        files: As `Probe.shards` lists them. Stated numbers of `samples` give loaders a `len()`.
        length: The number of samples, where the files do not state theirs.
        classes: Class names by label.
        storage_options: As `WebDataset` takes them.
        shard_cache: A folder that keeps copies of remote files. The ranks of a host can share it.
        shard_cache_bytes: Its size limit. By default half of the free space.

    Attributes:
        can_cut: Set it if `records` can give any part of a file that is not compressed.
        on_threads: Set it if `parse` is quick and thread-safe, so that it needs no worker processes.
    """

    can_cut = False
    on_threads = False

    def __init__(
        self,
        files: Sequence[Shard],
        *,
        length: int | None = None,
        classes: Sequence[str] | None = None,
        storage_options: dict[str, Any] | None = None,
        shard_cache: str | Path | None = None,
        shard_cache_bytes: int | None = None,
    ) -> None:
        self.length, self.classes = checked_length(length), checked_classes(classes)
        self._storage = RecordStorage(files, storage_options, cache_for(shard_cache, shard_cache_bytes))

    def __repr__(self) -> str:
        names = self._storage.names
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return f"{type(self).__name__}({''.join(names[:1])!r}{more})"

    def records(self, file: BinaryIO, part: FilePart) -> Iterator[tuple[int, bytes]]:
        """Find the records of a part. It runs on the reading threads, so leave costly work to `parse`.

        Args:
            file: The unpacked bytes, at their start. It can seek, and is closed for you.
            part: Which records to give.

        Returns:
            Each record's position and bytes. A position is any number at which `part.start` can find it.

        Raises:
            DataError: The rest of the part cannot be read.
        """
        raise NotImplementedError(f"{type(self).__name__} must define records(file, part).")

    def parse(self, data: bytes, number: int) -> dict[str, Any]:
        """Turn a record into a sample's fields, in the workers. `__key__` and `__url__` are added to them.

        Args:
            data: As `records` gave it.
            number: Its file's place in `files`.

        Raises:
            DataError: The record is damaged. Its file and key are filled in for you.
        """
        raise NotImplementedError(f"{type(self).__name__} must define parse(data, number).")

    def compression(self, number: int, head: bytes) -> str | None:
        """How a file is compressed: "gzip", "zlib", "bzip2", "xz", "zstd", "brotli", "snappy" or None.

        Args:
            number: Its place in `files`.
            head: Its first 4 KB. By default these tell gzip, bzip2, xz and Zstandard.
        """
        return compression_of(head)

    def unpacked_size(self, number: int) -> int | None:
        """How many bytes a file has once it is unpacked, if the format states that. It bounds memory."""
        return None

    def record_sizes(self, file: BinaryIO, part: FilePart) -> Iterator[int]:
        """About how large a file's records are. The first few decide how finely the files are cut.

        By default they are read. Define this if their sizes can be told without that.
        """
        return (len(data) for _, data in self.records(file, part))

    def key(self, number: int, position: int) -> str:
        """A sample's `__key__`. By default its file's name and its position, as in "train-3:4096"."""
        return f"{basename(self._storage.names[number])}:{position}"

    def shards(self) -> Sequence[Shard]:
        return self._storage.files

    def read(self, shard: Shard) -> Iterator[Record]:
        for chunk in self.make_reader().chunks(self._storage.files.index(shard), None):
            yield from chunk.records

    def decode(self, record: Record) -> dict[str, Any]:
        number, position, data = record
        name, key = self._storage.names[number], self.key(number, position)
        try:
            return {"__key__": key, "__url__": name, **self.parse(data, number)}
        except DataError as error:
            error.file, error.sample = name, key
            raise
        except MemoryError:
            if len(data) < _LARGE_BYTES:  # then it is not this record's fault
                raise
            cause = f"there is no memory to parse a record of {len(data):,} bytes"
            raise DataError(cause, file=name, sample=key, fix="write smaller samples") from None

    def make_reader(self) -> ShardedReader:
        return RecordReader(self, self._storage)
