"""One recording, wherever it is and whatever its format."""

from __future__ import annotations

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from flash_data.errors import DataError
from flash_data.events.formats import READ_AS, arrays, base, binary, decoders, format_of, text, vendor
from flash_data.events.formats.base import (
    EVENT,
    PIECE_EVENTS,
    Cursor,
    FormatReader,
    Piece,
    ReadOptions,
    Sensor,
)
from flash_data.io import remote

NO_LABEL = -1
_MOST_STATED_PIXELS = 1 << 22  # the largest event cameras have half as many
_WITHOUT_SIGNATURE = {None, "bin", "text", "prophesee"}  # an N-MNIST file may begin with "%" too


@dataclass
class Recording:
    """A file at `url`, or with `data` a member of an archive that `url` only names.

    Attributes:
        label: A file that stores its own class sets this once it is opened.
    """

    url: str
    options: ReadOptions = field(default_factory=ReadOptions)
    data: bytes | None = None
    label: int = NO_LABEL

    @property
    def name(self) -> str:
        return remote.redact(self.url)

    def sensor(self) -> Sensor | None:
        if self.options.sensor is not None:
            return self.options.sensor
        with self._opened() as reader:
            return reader.sensor

    def read(self) -> np.ndarray:
        """All the events, checked."""
        data = bytearray()  # grows in place, where joining the pieces would need twice the memory
        try:
            for events, _ in self._checked(None):
                data += events.view(np.uint8).data
            events = np.frombuffer(data, EVENT)
            return base.sorted_by_time(events) if self.options.sort else events
        except MemoryError:
            del data  # or the error's traceback would keep it
            fix = "Cut it with fd.events.Sliced, and without sort=True."
            raise DataError("The recording does not fit in memory", file=self.name, fix=fix) from None

    def pieces(self, cursor: Cursor | None = None) -> Iterator[Piece]:
        """The events in bounded runs, checked. Only sorting needs the whole recording in memory."""
        if not self.options.sort:
            yield from self._checked(cursor)
            return
        events = self.read()
        for first in range(cursor[0] if cursor else 0, len(events), PIECE_EVENTS):
            yield base.join([events[first : first + PIECE_EVENTS]]), (first,)

    def _checked(self, cursor: Cursor | None) -> Iterator[Piece]:
        with self._opened() as reader:
            sensor = self.options.sensor or reader.sensor
            last = None
            for events, here in reader.pieces(cursor):
                found = base.survey(events, np.array([0, len(events)]))
                times = events["t"]
                if sensor is not None and not found.fits(sensor):
                    base.check_inside(events, sensor)
                if not self.options.sort and not (found.ordered and (last is None or last <= times[0])):
                    base.check_sorted(times if last is None else np.append(last, times), base.SORT_FILES)
                last = times[-1]
                yield events, here

    @contextlib.contextmanager
    def _opened(self) -> Iterator[FormatReader]:
        with base.naming(self.name), contextlib.ExitStack() as closing:
            reader = self._reader(closing)
            stated = reader.sensor if self.options.sensor is None else None
            if stated is not None and stated.width * stated.height > _MOST_STATED_PIXELS:
                raise DataError(
                    f"The header states a sensor of {stated.width} x {stated.height} pixels, whose frames "
                    "are vast",
                    fix="Pass the true size as sensor_size=.",
                )
            self.label = self.label if reader.label is None else reader.label
            yield reader

    def _reader(self, closing: contextlib.ExitStack) -> FormatReader:
        size = binary.HEAD_BYTES
        head = remote.read_bytes(self.url, size) if self.data is None else self.data[:size]
        if not head:
            raise base.truncated("it is empty")
        kind, given = format_of(self.url, head), self.options.format
        if given is not None:
            if kind != READ_AS[given] and not {kind, READ_AS[given]} <= _WITHOUT_SIGNATURE:
                raise DataError(f"The file is not in the format {given!r}", fix="Leave it or format= out.")
            kind = READ_AS[given]
        if kind == "text":
            return text.TextReader(self._stream, head, self.options)
        if kind == "bin":
            return binary.BinaryReader(self._stream, head, 0, decoders.decode_bin)
        if kind == "prophesee":
            return binary.open_prophesee(self._stream, head, self.options)
        if kind == "aedat":
            return binary.open_aedat(self._stream, head, self.options)
        if kind == "npy":
            return arrays.open_npy(closing.enter_context(self._seekable()), self.options)
        if kind == "npz":
            return arrays.open_npz(closing.enter_context(self._seekable()), self.options, closing)
        if kind == "hdf5":
            return arrays.open_hdf5(
                closing.enter_context(arrays.hdf5_file(self.url, self.data)), self.options
            )
        if kind == "aedat4":
            return vendor.Aedat4Reader(self._local_path(".aedat4", closing))
        if kind == "es":
            return vendor.EventStreamReader(self._local_path(".es", closing), closing)
        raise DataError(
            f"Not an event recording: it begins with {head[:24]!r}",
            fix="Give a .bin, DAT, RAW, AEDAT, Event Stream, HDF5, NumPy or CSV file. For one without a "
            'header or its usual suffix, pass format=, such as "nmnist" or "text".',
        )

    def _stream(self, offset: int) -> BinaryIO:
        if self.data is None:
            return remote.open_stream(self.url, offset)
        stream = io.BytesIO(self.data)
        stream.seek(offset)
        return stream

    def _seekable(self) -> BinaryIO:
        return remote.open_seekable(self.url) if self.data is None else io.BytesIO(self.data)

    def _local_path(self, suffix: str, closing: contextlib.ExitStack) -> str:
        if self.data is None and remote.is_local(self.url) and self.url.endswith(suffix):
            return remote.local_path(self.url)
        path = f"{closing.enter_context(tempfile.TemporaryDirectory(prefix='flash_data-'))}/copy{suffix}"
        with self._stream(0) as stream, open(path, "wb") as copy:
            shutil.copyfileobj(stream, copy)
        return path
