"""AEDAT 4 and Event Stream files, through their makers' libraries. Both need a local path."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from flash_data.errors import DataError
from flash_data.events.formats.aedat4_check import packet_check
from flash_data.events.formats.decoders import walk_event_stream
from flash_data.events.formats.layout import from_columns, join, stated_sensor
from flash_data.events.formats.reader import PIECE_EVENTS, Cursor, FormatReader, Piece, truncated
from flash_data.support.optional import require

_SEEK_STEP = 50_000  # microseconds
_ES_HEADER = 20
_ES_FIRST_MARKER = {"dvs": 0xFE, "atis": 0xFC}


@contextlib.contextmanager
def _blaming(library: str) -> Iterator[None]:
    try:
        yield
    except (DataError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
        raise DataError(
            f"{library} cannot read it: {lines[0].rpartition(']')[2].strip(' :')[:300] or lines[-1][:300]}",
            fix="If it is cut short or damaged, copy it again.",
        ) from error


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
        self._packets = packet_check(path)
        with _blaming("dv-processing"):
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
                time, before = last, int((events["t"] == last).sum()) + (before if last == time else 0)

    def _from_start(self) -> Iterator[Any]:
        for number in itertools.count():
            self._packets.check_next(number)
            with _blaming("dv-processing"):
                store = self._file.getNextEventBatch()
            if store is None:
                return
            yield store

    def _from_time(self, time: int) -> Iterator[Any]:
        with _blaming("dv-processing"):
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
        with _blaming("faery"):
            self._decoder = closing.enter_context(library.es.Decoder(path, 0))
        if self._decoder.event_type not in _ES_FIRST_MARKER:
            raise DataError(f"A stream of {self._decoder.event_type} events has no polarities")
        self.sensor = stated_sensor(*self._decoder.dimensions)

    def pieces(self, cursor: Cursor | None) -> Iterator[Piece]:
        wanted, seen = cursor[0] if cursor else 0, 0
        for events in _gathered(self._packets()):
            if seen + len(events) > wanted:
                yield events[max(0, wanted - seen) :], (max(wanted, seen),)
            seen += len(events)
        self._check_end()

    def _packets(self) -> Iterator[np.ndarray]:
        assert self.sensor is not None
        with _blaming("faery"):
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
