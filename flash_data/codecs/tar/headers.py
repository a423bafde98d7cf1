"""Tar's blocks: a buffer over a stream, and the headers in it, of ustar, GNU and PAX."""

from __future__ import annotations

import io
import re
import zlib
from typing import Any, NamedTuple

import numpy as np

from flash_data.codecs.text import is_text
from flash_data.errors import DataError
from flash_data.io.compression import compression_of

BUFFER_BYTES = 1 << 20
_SMALLEST_READ = 16 << 10
_DIRECT_FROM = 256 << 10
_NO_BUFFER = memoryview(bytearray())
BLOCK = 512
ZEROS = bytes(BLOCK)
MAX_NAME_BYTES = 4096
MAX_HEADER_BYTES = 4 << 20
FILE, LINK, OTHER = "file", "link", "other"

_OCTAL = re.compile(rb" *([0-7]*)[ \0]*")
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]*)=")
_KINDS = {
    **dict.fromkeys(b"0\x007", FILE),
    **dict.fromkeys(b"12", LINK),
    **dict.fromkeys(b"3456DV", OTHER),  # devices, folders, FIFOs, GNU's folder dumps and volume labels
}
_WITHOUT_DATA = frozenset(b"123456")
_EXTENSIONS = frozenset(b"LKxX")
_NOT_TAR = {
    b"PK\x03\x04": ("a zip archive", "unpack it and write tar shards"),
    b"\x04\x22\x4d\x18": ("compressed with lz4", 'read it as "pipe:lz4 -dc FILE"'),
    b"PAR1": ("a Parquet file", "read it with fd.Table"),
    b"version https://git-lfs": ("a Git LFS pointer", "fetch the data with git lfs pull"),
    b"<": ("a web page or XML", "check the address, and whether it needs a login"),
}
_AGAIN = "copy or write the shard again"


class Blocks:
    """Reads `stream`, which stands at `offset`. `file_size` is given for a local file, where it can seek."""

    def __init__(
        self, stream: Any, offset: int = 0, file_size: int | None = None, *, buffer_bytes: int | None = None
    ) -> None:
        self.offset = offset
        self._stream, self._file_size = stream, file_size
        self.capacity = min(BUFFER_BYTES, buffer_bytes or BUFFER_BYTES)
        self._buffer = _NO_BUFFER
        self._start = self._end = 0
        self._read_size = self.capacity
        self._error: DataError | None = None

    def held(self) -> memoryview:
        """What has been read and not used. Valid until the next call."""
        return self._buffer[self._start : self._end]

    def advance(self, count: int) -> None:
        self._start += count
        self.offset += count

    def leave_behind(self, count: int) -> None:
        """As `advance`, also past what is held of a local file, which someone else has read."""
        if count <= self._end - self._start:
            self.advance(count)
        else:
            self._seek(self.offset + count)

    def rest(self) -> None:
        """Give up a local file's buffer. Many are read in turn, and can then share one that is warm."""
        if self._file_size is not None:
            self._stream.seek(self.offset)
            self._buffer, self._start, self._end = _NO_BUFFER, 0, 0

    def peek(self, count: int, ahead: int = 0) -> bytes:
        """Bytes from so far ahead, without using any. Fewer only at the end of the stream."""
        if self._end - self._start < ahead + count:
            self._fill(ahead + count)
        return bytes(self.held()[ahead : ahead + count])

    def take(self, count: int) -> bytes:
        """The next bytes, copied once. Fewer, or none, only if the stream has not that many."""
        if count <= self._end - self._start:
            self.advance(count)
            return bytes(self._buffer[self._start - count : self._start])
        if self._file_size is not None and count - len(self.held()) > _DIRECT_FROM:
            self._seek(self.offset)
            data = self._stream.read(count) if count <= self._file_size - self.offset else b""
            self.offset += len(data)
            return data
        # It grows as data arrives, whatever size a header claims, and hands over its memory without a copy.
        gathered = io.BytesIO()
        self._pass(count, gathered)
        return gathered.getvalue()

    def skip(self, count: int) -> int:
        """Returns how many bytes there were to skip."""
        if self._file_size is None or count - len(self.held()) <= _SMALLEST_READ:
            return self._pass(count, None)
        count = max(0, min(count, self._file_size - self.offset))
        self._seek(self.offset + count)
        return count

    def _pass(self, count: int, into: io.BytesIO | None) -> int:
        left = count
        while left and (self._start < self._end or self._fill(1)):
            piece = self.held()[:left]
            if into is not None:
                into.write(piece)
            self.advance(len(piece))
            left -= len(piece)
        return count - left

    def _seek(self, offset: int) -> None:
        self._stream.seek(offset)
        self.offset, self._start, self._end = offset, 0, 0
        self._read_size = _SMALLEST_READ  # the next member is probably big too

    def _fill(self, count: int) -> bool:
        left = self.held()
        if max(count, self.capacity) > len(self._buffer):
            self._buffer = np.empty(max(2 * count, self.capacity), np.uint8).data
        self._buffer[: len(left)] = left
        self._start, self._end = 0, len(left)
        goal = min(count + self._read_size, len(self._buffer))
        self._read_size = min(2 * self._read_size, self.capacity)
        try:
            while self._error is None and self._end < count:
                read = self._stream.readinto(self._buffer[self._end : goal])
                if not read:
                    break
                self._end += read
        except DataError as error:  # put off, so that the samples before the fault are still given
            self._error = error
        if self._end < count and self._error is not None:
            raise self._error
        return self._end >= count


class CutShort(DataError):
    """The bytes end where the archive does not."""


class TarEntry(NamedTuple):
    """`headers` is the number of bytes before its data."""

    name: bytes
    kind: str
    size: int
    headers: int


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def tar_compression(head: bytes) -> str | None:
    if not head or is_header(head[:BLOCK]):  # a member's name may be anything
        return None
    return compression_of(head)


def is_header(block: bytes) -> bool:
    if len(block) != BLOCK:
        return False
    stated, rest = _number(block[148:156]), block[:148] + block[156:]
    # Adler-32's low half is one plus the sum of the bytes, as long as that cannot wrap.
    total = (zlib.adler32(rest[:252]) & 0xFFFF) + (zlib.adler32(rest[252:]) & 0xFFFF) - 2 + 8 * ord(" ")
    return stated == total or stated == total - 256 * sum(byte > 127 for byte in rest)  # old tars add signed


def cut_short(blocks: Blocks, where: str) -> DataError:
    return CutShort(
        f"the shard is cut short {where}, at byte {blocks.offset + len(blocks.held())}", fix=_AGAIN
    )


def peek_entry(blocks: Blocks) -> TarEntry | None:
    """The next entry, without using its headers. None at an end marker."""
    at, long_name, pax = 0, b"", dict[bytes, bytes]()
    while True:
        header = blocks.peek(BLOCK, at)
        if header == ZEROS and at == 0:
            _check_end_marker(blocks)
            return None
        size = _number(header[124:136]) if is_header(header) else None
        if size is None:
            raise _bad_header(blocks, header, at)
        at += BLOCK
        if header[156] not in _EXTENSIONS:
            return _entry(header, size, at, long_name, pax)
        if at + size > MAX_HEADER_BYTES:
            raise DataError(
                f"the headers at byte {blocks.offset} are over the limit of {MAX_HEADER_BYTES >> 20} MiB",
                fix="write the shard without extended attributes",
            )
        content = blocks.peek(size, at)
        if len(content) < size:
            raise cut_short(blocks, "inside a header")
        if header[156] == ord("L"):
            long_name = content.partition(b"\0")[0]
        elif header[156] != ord("K"):
            pax.update(_pax_records(content, blocks.offset))
        at += padded(size)


def header_name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":  # GNU keeps times where POSIX has the prefix
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def shown(name: bytes) -> str:
    return name[:200].decode(errors="backslashreplace")


def _entry(header: bytes, size: int, headers: int, long_name: bytes, pax: dict[bytes, bytes]) -> TarEntry:
    name, flag = pax.get(b"path") or long_name or header_name(header), header[156]
    if len(name) > MAX_NAME_BYTES:
        raise DataError(
            f"a name is over the limit of {MAX_NAME_BYTES} bytes", sample=shown(name), fix="shorten it"
        )
    if flag == ord("S") or any(keyword.startswith(b"GNU.sparse.") for keyword in pax):
        raise DataError(
            "a member is stored sparse", sample=shown(name), fix="write the shard without --sparse"
        )
    kind = OTHER if flag == ord("g") else _KINDS.get(flag)
    if kind is None:
        raise DataError(
            f"a member has the tar type {chr(flag)!r}, which is not a file",
            sample=shown(name),
            fix="write the shard as one volume of plain files",
        )
    if stated := pax.get(b"size"):
        if not stated.isdigit() or len(stated) > 20:
            raise DataError("a PAX header has a size that is no number", sample=shown(name), fix=_AGAIN)
        size = int(stated)
    return TarEntry(name, kind, 0 if flag in _WITHOUT_DATA else size, headers)


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:  # GNU's binary form
        return int.from_bytes(field[1:], "big")
    found = _OCTAL.fullmatch(field)
    return int(found[1] or b"0", 8) if found else None


def _pax_records(content: bytes, offset: int) -> dict[bytes, bytes]:
    records, at = {}, 0
    while at < len(content) and content[at]:
        found = _PAX_RECORD.match(content, at)
        end = at + int(found[1]) if found else 0
        if not found or end <= found.end() or content[end - 1 : end] != b"\n":
            raise DataError(f"the PAX header at byte {offset} is damaged", fix=_AGAIN)
        records[found[2]] = content[found.end() : end - 1]
        at = end
    return records


def _check_end_marker(blocks: Blocks) -> None:
    second = blocks.peek(BLOCK, BLOCK)
    if len(second) < BLOCK:
        raise cut_short(blocks, "inside its end marker")
    if second != ZEROS:
        raise DataError(f"the header at byte {blocks.offset} is wiped out by zeros", fix=_AGAIN)


def _bad_header(blocks: Blocks, header: bytes, at: int) -> DataError:
    if blocks.offset + at == 0:
        if not header:
            return DataError(
                "the shard has 0 bytes, as after a failed download; even an empty tar has an end marker",
                fix=f"{_AGAIN}, or delete it",
            )
        for magic, (what, fix) in _NOT_TAR.items():
            if header.startswith(magic):
                return DataError(f"not a tar archive but {what}", fix=fix)
        if is_text(header) and (b"\n" in header or len(header) > 100):  # a cut header is only a name
            return DataError(
                f"not a tar archive but text, which begins with {header[:24]!r}",
                fix="if it lists shards, pass its lines as a list: Path(...).read_text().splitlines()",
            )
        if len(header) == BLOCK and header[257:262] != b"ustar":
            return DataError(f"not a tar archive: it begins with {header[:16]!r}", fix="check the path")
    if len(header) < BLOCK:
        return cut_short(blocks, "inside a header" if header or at else "between members, with no end marker")
    return DataError(f"the header at byte {blocks.offset + at} is damaged", fix=_AGAIN)
