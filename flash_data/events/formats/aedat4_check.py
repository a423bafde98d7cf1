"""Checks the parts of an AEDAT 4 file just before dv-processing reads them.

The library trusts what it reads: after damage it spins for ever, crashes, or leaves packets out.
A file is a header, then compressed packets and a compressed table of them. Each is a FlatBuffer.
"""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from flash_data.errors import DataError
from flash_data.support.optional import require

_SIGNATURE_BYTES = 14
_EVENT_BYTES = 16
_PACKET_HEADER = struct.Struct("<ii")
_LZ4, _ZSTD = (1, 2), (3, 4)


class _Packet(NamedTuple):
    offset: int
    stream: int
    size: int
    start: int = -(1 << 63)
    end: int = 1 << 63


class _Table:
    """A FlatBuffer table. Whatever lies outside the buffer raises."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data, self._at = data, pointer + _number(data, "I", pointer)
        layout = self._at - _number(data, "i", self._at)
        slots = range(layout + 4, layout + _number(data, "H", layout), 2)
        self._places = [_number(data, "H", slot) for slot in slots[:8]]

    def values(self, field: int, form: str, *default: int) -> tuple[int, ...]:
        place = self._places[field] if field < len(self._places) else 0
        return struct.unpack_from(f"<{form}", self._data, self._at + place) if place else default

    def vector(self, field: int, item_bytes: int) -> range:
        """Its items' positions."""
        for distance in self.values(field, "I"):
            first = self._at + self._places[field] + distance + 4
            end = first + item_bytes * _number(self._data, "I", first - 4)
            if end > len(self._data):
                raise ValueError("a list runs past the end")
            return range(first, end, item_bytes)
        return range(0)


class PacketCheck:
    """The header and the table are checked at once, and event packets when they are due."""

    def __init__(self, path: str) -> None:
        self._path = path
        with _as_damage("header or table of packets"), open(path, "rb") as file:
            file.seek(_SIGNATURE_BYTES)
            header = _Table(_read(file, _number(file.read(4), "I", 0)), 0)
            if not header.vector(2, 1):
                raise ValueError("no streams are described")
            self._decompress = _decompressor(*header.values(0, "i", 0))
            (table_at,) = header.values(1, "q", -1)
            packets = self._scanned(file) if table_at < 0 else self._listed(file, table_at)
            firsts = {packet.stream: packet for packet in reversed(packets)}
            kinds = {stream: self._content(file, packet)[8:12] for stream, packet in firsts.items()}
        streams = [stream for stream, kind in kinds.items() if kind == b"EVTS"]
        self._streams = [[packet for packet in packets if packet.stream == stream] for stream in streams]

    def check_next(self, number: int) -> None:
        """The packet with this place in each camera's events."""
        self._check([packets[number] for packets in self._streams if number < len(packets)])

    def check_between(self, start: int, end: int) -> None:
        self._check([p for packets in self._streams for p in packets if p.start <= end and start <= p.end])

    def _check(self, packets: list[_Packet]) -> None:
        with open(self._path, "rb") as file:
            for packet in packets:
                with _as_damage(f"packet at byte {packet.offset:,}"):
                    content = self._content(file, packet)
                    if content[8:12] != b"EVTS":
                        raise ValueError("it holds no events")
                    _Table(content, 4).vector(0, _EVENT_BYTES)

    def _listed(self, file: BinaryIO, table_at: int) -> list[_Packet]:
        packets, offset = [], file.tell()
        file.seek(table_at)
        data = self._decompress(file.read())
        for pointer in _Table(data, 4).vector(0, 4):
            entry = _Table(data, pointer)
            place = *entry.values(0, "q", 0), *entry.values(1, "ii", 0, 0)
            entry.values(2, "q")  # only to see that it is there to be read
            packets.append(_Packet(*place, *entry.values(3, "q", 0), *entry.values(4, "q", 0)))
        for packet in sorted(packets):
            if packet.offset != offset + _PACKET_HEADER.size or packet.size < 0:
                raise ValueError(f"it lists no packet at byte {offset:,}")
            offset = packet.offset + packet.size
        if offset != table_at:
            raise ValueError(f"it lists no packet at byte {offset:,}")
        return packets

    def _scanned(self, file: BinaryIO) -> list[_Packet]:
        """A recording that was broken off has no table. The library then reads it whole on opening."""
        packets = []
        while header := file.read(_PACKET_HEADER.size):
            packets.append(_Packet(file.tell(), *_PACKET_HEADER.unpack(header)))
            _Table(self._content(file, packets[-1]), 4).vector(0, 1)
        return packets

    def _content(self, file: BinaryIO, packet: _Packet) -> bytes:
        file.seek(packet.offset - _PACKET_HEADER.size)
        if _PACKET_HEADER.unpack(file.read(_PACKET_HEADER.size)) != (packet.stream, packet.size):
            raise ValueError("a packet is not as the table says")
        return self._decompress(_read(file, packet.size))


def packet_check(path: str) -> PacketCheck:
    status = os.stat(path)
    return _remembered(path, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=32)
def _remembered(path: str, size: int, changed: int) -> PacketCheck:
    return PacketCheck(path)


def _decompressor(kind: int) -> Callable[[bytes], bytes]:
    if kind in _LZ4:
        return require("lz4.frame", "aedat4").decompress
    if kind in _ZSTD:
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        return require(module, "zstd").decompress
    if kind:
        raise ValueError(f"compression {kind} is unknown")
    return bytes


def _number(data: bytes, form: str, at: int) -> Any:
    if at < 0:
        raise ValueError("a pointer leads outside")
    return struct.unpack_from(f"<{form}", data, at)[0]


def _read(file: BinaryIO, size: int) -> bytes:
    if not 0 <= size <= os.fstat(file.fileno()).st_size - file.tell():
        raise ValueError("the file ends too soon")
    return file.read(size)


@contextlib.contextmanager
def _as_damage(part: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise DataError(
            f"Its {part} is cut short or damaged ({error})", fix="Copy the file again."
        ) from error
