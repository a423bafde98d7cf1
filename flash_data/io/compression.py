"""Compression, told by content."""

from __future__ import annotations

import bz2
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from flash_data.errors import DataError
from flash_data.support.optional import require

INPUT_BYTES = 256 << 10
_MOST_UNPACKED_WHOLE = 1 << 30
_XZ_MEMORY = 512 << 20
_MAGIC = {
    b"\x1f\x8b\x08": "gzip",
    **{b"BZh%d%s" % (level, block): "bzip2" for level in range(1, 10) for block in (b"1AY&SY", b"\x17rE8P")},
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # the skippable frame that pzstd writes first
}


def compression_of(head: bytes) -> str | None:
    return next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None)


def unpacking(stream: Any, kind: str | None, input_bytes: int, unpacked_size: int | None = None) -> Any:
    """The unpacked bytes of a stream, for `readinto`."""
    if kind in ("brotli", "snappy"):  # neither is unpacked piece by piece
        return Rejoined(_unpack_whole(stream.read(), kind, unpacked_size), io.BytesIO())
    return Decompressed(stream, kind, input_bytes) if kind else stream


class Rejoined:
    """A stream together with the bytes that were read to tell its kind."""

    def __init__(self, head: bytes, stream: Any) -> None:
        self._head, self._stream = head, stream

    def read(self, most: int) -> bytes:
        head, self._head = self._head[:most], self._head[most:]
        return head or self._stream.read(most)

    def readinto(self, buffer: memoryview) -> int:
        if not self._head:
            return self._stream.readinto(buffer)
        taken = self.read(len(buffer))
        buffer[: len(taken)] = taken
        return len(taken)


class Decompressed:
    """Unpacks in large steps. The standard file objects, which xopen gives too, take 8 KB at a time.

    They also set no limit on xz's memory, and silently stop at zeros between two xz streams.
    """

    def __init__(self, stream: Any, kind: str, input_bytes: int = INPUT_BYTES) -> None:
        self._stream, self._kind, self._input_bytes = stream, kind, min(input_bytes, INPUT_BYTES)
        self._new, self._failure = _codec(kind)
        self._codec: Any = None
        self._pending = b""

    def readinto(self, buffer: memoryview) -> int:
        while True:
            if self._codec is None and not self._next_stream():
                return 0
            try:
                data = self._codec.decompress(self._pending, len(buffer))
            except self._failure as error:
                raise self._damaged(f"damaged ({error})") from None
            except MemoryError:  # for the dictionary that its header asks for
                raise self._damaged("too large for the memory that is left") from None
            self._pending = getattr(self._codec, "unconsumed_tail", b"")  # only zlib hands input back
            if self._codec.eof:
                self._pending, self._codec = self._codec.unused_data, None
            elif not data and not self._pending and not self._read():
                raise self._damaged("cut short")
            if data:
                buffer[: len(data)] = data
                return len(data)

    def _next_stream(self) -> bool:
        """Compressed files may be joined, with zeros between them."""
        self._pending = self._pending.lstrip(b"\0")
        while not self._pending:
            if not self._read():
                return False
            self._pending = self._pending.lstrip(b"\0")
        self._codec = self._new()
        return True

    def _read(self) -> bool:
        self._pending = self._stream.read(self._input_bytes)
        return bool(self._pending)

    def _damaged(self, how: str) -> DataError:
        return DataError(f"the {self._kind} data is {how}", fix="copy or write the file again")


def _codec(kind: str) -> tuple[Callable[[], Any], type[Exception]]:
    if kind in ("gzip", "zlib"):
        return lambda: zlib.decompressobj(wbits=31 if kind == "gzip" else 15), zlib.error
    if kind == "bzip2":
        return bz2.BZ2Decompressor, OSError
    if kind == "xz":
        return lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY), lzma.LZMAError
    zstd = require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "zstd")
    return zstd.ZstdDecompressor, zstd.ZstdError


def _unpack_whole(data: bytes, kind: str, stated: int | None) -> Any:
    """Into memory of our own, since cramjam aborts the process if it cannot have what the data asks for."""
    cramjam = require("cramjam", "mds")
    unpack = cramjam.brotli.decompress_into if kind == "brotli" else cramjam.snappy.decompress_raw_into
    again, smaller = "copy or write the file again", "write smaller shards, or compress them with zstd"
    if (stated or 0) > _MOST_UNPACKED_WHOLE:
        raise DataError(f"it is said to unpack to {stated:,} bytes, and the limit is 1 GiB", fix=smaller)
    if kind == "brotli" and data[:1] == b"\x11":  # outside the standard, and the decoder would allocate it
        raise DataError("the brotli data asks for a window of more than 16 MiB", fix=smaller)
    most = _MOST_UNPACKED_WHOLE if stated is None else stated
    room = min(most, 8 * len(data) + INPUT_BYTES)
    while True:
        try:
            output = np.empty(room, np.uint8)
            return output.data[: unpack(data, output)]
        except MemoryError:
            raise DataError(f"there is no memory to unpack {room:,} bytes", fix=smaller) from None
        except cramjam.DecompressionError as error:
            if "buffer" not in str(error):
                raise DataError(f"the {kind} data is damaged ({error})", fix=again) from None
        if room == most:
            cause = f"the {kind} data is damaged, or unpacks to more than {most:,} bytes"
            raise DataError(cause, fix=smaller if stated is None else again)
        del output
        room = min(most, 8 * room)
