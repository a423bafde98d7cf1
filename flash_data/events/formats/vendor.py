"""AEDAT 4 and Event Stream files, through their makers' libraries. Both need a local path.

dv-processing trusts what it reads: after damage it spins for ever, crashes, or leaves packets out. So each
part of an AEDAT 4 file is checked just before. A file is a header, then compressed packets and a compressed
table of them. Each is a FlatBuffer.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from flash_data.errors import DataError
from flash_data.events.formats.base import (
    PIECE_EVENTS,
    Cursor,
    FormatReader,
    Piece,
    from_columns,
    join,
    reading_as,
    stated_sensor,
    truncated,
)
from flash_data.events.formats.decoders import walk_event_stream
from flash_data.support.optional import require

_SEEK_STEP = 50_000  # microseconds
_ES_HEADER = 20
_ES_FIRST_MARKER = {"dvs": 0xFE, "atis": 0xFC}


def _gathered(packets: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Cameras write small packets; join them into pieces that are worth a call."""
    held: list[np.ndarray] = []
    count = 0
    for packet in packets:
        held.append(packet)
        count += len(packet)
        if count >= PIECE_EVENTS:
            yield join(held)
            held, count = [], 0
    if count:
        yield join(held)


class Aedat4Reader(FormatReader):
    """A cursor is a time, and how many events of that time come before it."""

    def __init__(self, path: str) -> None:
        library = require("dv_processing", "aedat4")
        status = os.stat(path)
        self._packets = _packet_check(path, status.st_size, status.st_mtime_ns)
        with reading_as("AEDAT 4"):
            self._file = library.io.MonoCameraRecording(path)
            if not self._file.isEventStreamAvailable():
                raise DataError("The file holds no event stream", fix="Record with events switched on.")
            size = self._file.getEventResolution()
        self.sensor = None if size is None else stated_sensor(*size)

    def pieces(self, cursor: Cursor | None) -> Iterator[Piece]:
        time, before = cursor[:2] if cursor else (0, 0)
        stores = self._from_time(time) if before else self._from_start()
        skipped = before
        for events in _gathered(map(self._events, stores)):
            events, skipped = events[skipped:], max(0, skipped - len(events))
            if len(events):
                yield events, (time, before)
                last = int(events["t"][-1])
                if last != time:
                    time, before = last, 0
                before += int((events["t"] == last).sum())

    def _from_start(self) -> Iterator[Any]:
        for number in itertools.count():
            self._packets.check_next(number)
            with reading_as("AEDAT 4"):
                store = self._file.getNextEventBatch()
            if store is None:
                return
            yield store

    def _from_time(self, time: int) -> Iterator[Any]:
        with reading_as("AEDAT 4"):
            for start in range(time, self._file.getTimeRange()[1] + 1, _SEEK_STEP):
                self._packets.check_between(start, start + _SEEK_STEP)
                store = self._file.getEventsTimeRange(start, start + _SEEK_STEP)
                if store is not None and len(store):
                    yield store

    @staticmethod
    def _events(store: Any) -> np.ndarray:
        table = store.numpy()
        return from_columns(
            {"x": table["x"], "y": table["y"], "t": table["timestamp"], "p": table["polarity"]}
        )


class EventStreamReader(FormatReader):
    """The format cannot seek, so a cursor is the number of events to pass over."""

    def __init__(self, path: str, closing: contextlib.ExitStack) -> None:
        library = require("faery", "es")
        self._path = path
        with reading_as("Event Stream"):
            self._decoder = closing.enter_context(library.es.Decoder(path, 0))
        if self._decoder.event_type not in _ES_FIRST_MARKER:
            raise DataError(f"A stream of {self._decoder.event_type} events has no polarities")
        self.sensor = stated_sensor(*self._decoder.dimensions)

    def pieces(self, cursor: Cursor | None) -> Iterator[Piece]:
        wanted = cursor[0] if cursor else 0
        seen = 0
        for events in _gathered(self._packets()):
            if seen + len(events) > wanted:
                yield events[max(0, wanted - seen) :], (max(wanted, seen),)
            seen += len(events)
        self._check_end()

    def _packets(self) -> Iterator[np.ndarray]:
        assert self.sensor is not None
        with reading_as("Event Stream"):
            for packet in self._decoder:
                if "exposure" in packet.dtype.fields:
                    packet = packet[~packet["exposure"]]
                rows = self.sensor.height - 1 - packet["y"].astype(np.int64)  # stored from the bottom up
                yield from_columns({"x": packet["x"], "y": rows, "t": packet["t"], "p": packet["p"]})

    def _check_end(self) -> None:
        """faery drops half an event without a word."""
        beyond = _ES_HEADER
        with open(self._path, "rb") as file:
            while block := file.read(1 << 20):
                data = np.frombuffer(block, np.uint8)
                beyond = walk_event_stream(data, beyond, _ES_FIRST_MARKER[self._decoder.event_type])
        if beyond:
            raise truncated("it ends inside an event")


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
        with reading_as("AEDAT 4, in its header or table of packets"), open(path, "rb") as file:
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
                with reading_as(f"AEDAT 4, in its packet at byte {packet.offset:,}"):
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


@functools.lru_cache(maxsize=32)
def _packet_check(path: str, size: int, changed: int) -> PacketCheck:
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
