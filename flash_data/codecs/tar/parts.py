"""Cuts a tar shard into parts that can each be read alone, with no index and no pass.

A part begins at the first ordinary sample after a byte offset, which is found by searching for a header.
Data that imitates whole samples could mislead that search. The part before is read up to the same place, and
fails unless a sample really ends there; the first part begins at byte 0, so a mistake is always found.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

from flash_data.codecs.tar import headers
from flash_data.codecs.tar.adjacency import any_apart
from flash_data.codecs.tar.blocks import Blocks
from flash_data.codecs.tar.headers import tar_compression
from flash_data.codecs.tar.names import decoded, split_name
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.io.compression import Decompressed
from flash_data.io.local import LocalFile
from flash_data.io.transfer import Download, RandomAccess
from flash_data.io.transports import Options

_HEAD_BYTES = 64 << 10
_REMOTE_BUFFER = 512 << 10
_LOCAL_BUFFER = 16 << 10
_SEARCH_BYTES = 64 << 10
_FIRST_SAMPLES = 4
_MAGIC_AT = 257


class ShardMap:
    """What a look at one state of a shard has shown. Its parts depend on its bytes alone.

    Attributes:
        info: That state.
        seeks: The storage serves ranges.
        compression: Its kind, or None.
        record_bytes: The largest member whose header was seen.
    """

    def __init__(self, url: str, options: Options, last_dot: bool) -> None:
        self._url, self._options, self._last_dot = url, options, last_dot
        self._starts: dict[tuple[int, int], int | None] = {}
        if remote.is_local(url):
            with remote.local_errors(url):
                file = LocalFile(url)
                head, self.info, self.seeks = file.read(_HEAD_BYTES), file.info, True
        else:
            download = Download(url, options, 0, _HEAD_BYTES)
            head = download.read_all()
            assert download.info is not None
            self.info, self.seeks = download.info, download.seeks
        self.compression = tar_compression(head)
        self.record_bytes = _largest_member(head, self.compression)
        self._kinds: set[frozenset[str]] | None = None

    def span(self, number: int, parts: int) -> tuple[int, int | None] | None:
        """Where a part starts and ends, the last one at None. None for a part without samples."""
        start = 0 if number == 0 else self._start(number, parts)
        if start is None:
            return None
        later = (self._start(other, parts) for other in range(number + 1, parts))
        return start, next((end for end in later if end is not None), None)

    def _start(self, number: int, parts: int) -> int | None:
        size = self.info.size
        if size is None or self.compression is not None:
            return None
        if (number, parts) not in self._starts:
            with self._open() as file:
                if self._kinds is None:
                    first = {fields for _, fields in islice(self._samples(file, 0), _FIRST_SAMPLES)}
                    self._kinds = set() if any_apart(first) else first  # half samples: reading must see all
                low, high = (headers.padded(size * bound // parts) for bound in (number, number + 1))
                self._starts[number, parts] = self._search(file, low, high) if self._kinds else None
        return self._starts[number, parts]

    @contextlib.contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        with remote.local_errors(self._url):
            if remote.is_local(self._url):
                yield io.BufferedReader(LocalFile(self._url, 0, self.info), _LOCAL_BUFFER)
            else:
                yield io.BufferedReader(RandomAccess(self._url, self._options, self.info), _REMOTE_BUFFER)

    def _search(self, file: BinaryIO, offset: int, limit: int) -> int | None:
        """The first sample before `limit` that has the fields of one of the shard's first."""
        while (header := _next_header(file, offset, limit)) is not None:
            offset = header + headers.BLOCK
            for start, fields in self._samples(file, header):
                if start >= limit:
                    return None
                if fields in (self._kinds or ()):
                    return start
                offset = start + headers.BLOCK
        return None

    def _samples(self, file: BinaryIO, offset: int) -> Iterator[tuple[int, frozenset[str]]]:
        """Where each whole sample starts, and its fields, up to an end marker or to damage."""
        key, start, fields = None, None, set[str]()
        trusted = from_start = offset == 0  # any other header may have its long name in the one before
        while True:
            file.seek(offset)
            try:
                entry = headers.peek_entry(Blocks(file, offset, buffer_bytes=headers.BLOCK))
            except DataError as error:
                if error.file is not None:  # the storage has failed, which says nothing about the bytes
                    raise
                return
            named = entry and trusted and entry.kind != headers.OTHER
            member = split_name(entry.name, self._last_dot) if entry and named else None
            if entry is None or (member and member[0] != key):
                if start is not None:
                    yield start, frozenset(fields)
                if entry is None or member is None:
                    return
                start = offset if key is not None or from_start else None
                key, fields = member[0], set()
            if member:
                fields.add(decoded(member[1]).lower())
            offset, trusted = offset + entry.headers + headers.padded(entry.size), True


class Ended(io.RawIOBase):
    """A stream that stands at `position`, with an end marker in place of whatever follows `end`."""

    MARKER = 2 * headers.BLOCK

    def __init__(self, stream: Any, position: int, end: int) -> None:
        self._stream, self._position, self._end = stream, position, end

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = self._stream.seek(offset)
        return offset

    def readinto(self, buffer: Any) -> int:
        wanted = max(0, min(len(buffer), self._end - self._position))
        count = self._stream.readinto(buffer[:wanted]) if wanted else 0
        if count == wanted and self._position + count >= self._end:
            zeros = max(0, min(len(buffer) - count, self._end + self.MARKER - self._position - count))
            buffer[count : count + zeros] = bytes(zeros)
            count += zeros
        self._position += count
        return count

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(max(0, min(size, self._end - self._position)))
        self._position += len(data)
        return data


def _next_header(file: BinaryIO, offset: int, limit: int) -> int | None:
    while offset < limit:
        file.seek(offset)
        data = file.read(min(_SEARCH_BYTES, limit - offset))
        # The same byte of each block, which in a header begins "ustar".
        letters, block = data[_MAGIC_AT :: headers.BLOCK], -1
        while (block := letters.find(b"u", block + 1)) >= 0:
            if headers.is_header(data[block * headers.BLOCK : (block + 1) * headers.BLOCK]):
                return offset + block * headers.BLOCK
        offset += _SEARCH_BYTES
    return None


def _largest_member(head: bytes, compression: str | None) -> int:
    stream = io.BytesIO(head)
    blocks, largest = (
        Blocks(Decompressed(stream, compression) if compression else stream, buffer_bytes=_HEAD_BYTES),
        0,
    )
    with contextlib.suppress(DataError):
        while blocks.offset < _HEAD_BYTES and (entry := headers.peek_entry(blocks)):
            largest = max(largest, entry.size)
            blocks.skip(min(_HEAD_BYTES, entry.headers + headers.padded(entry.size)))
    return largest
