"""A buffer over a stream, from which headers are peeked and members taken."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from flash_data.errors import DataError

BUFFER_BYTES = 1 << 20
_SMALLEST_READ = 16 << 10
_DIRECT_FROM = 256 << 10
_NO_BUFFER = memoryview(bytearray())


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
