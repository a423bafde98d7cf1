"""A file in memory, in which one process leaves bytes for those that were forked with it open."""

from __future__ import annotations

import itertools
import mmap
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from flash_data.io.local import Extent, memory_file, write_at
from flash_data.support import locks

_MOST_IDLE_BYTES = 32 << 20
_SIZES_A_DOUBLING = 4
Listener = Callable[[int, int], None]
_listeners: dict[object, Listener] = {}
_numbers = itertools.count()


class Spooled(Extent):
    """Its room is used again once neither the writer nor the process that it was given to holds it."""

    __slots__ = ()

    def __del__(self, listeners: dict[object, Listener] = _listeners) -> None:
        if (listener := listeners.get(self[0])) is not None:
            listener(self[1], self[2])


class SpoolFile:
    """Make it before the processes are forked."""

    def __init__(self) -> None:
        self.descriptor = memory_file("flash_data window")
        # Extents of an earlier spool with the same descriptor may still be about, so each has a number.
        self.name = b"/proc/self/fd/%d" % self.descriptor, -1, next(_numbers)
        locks.after_fork(self, SpoolFile._stop_listening)

    def when_unused(self, listener: Listener) -> None:
        """It gets the offset and the size of each extent that this process drops."""
        _listeners[self.name] = listener

    def close(self) -> None:
        self._stop_listening()
        os.ftruncate(self.descriptor, 0)  # later forks may hold it open
        os.close(self.descriptor)

    def _stop_listening(self) -> None:
        _listeners.pop(self.name, None)


class Spool:
    """The writer's end. Room comes in a few sizes and is used again, as fresh pages cost more than a copy."""

    def __init__(self, file: SpoolFile) -> None:
        self._descriptor, self._file = file.descriptor, file.name
        self._end = self._idle_bytes = 0
        self._idle = defaultdict[int, list[int]](list)
        self._emptied = defaultdict[int, list[int]](list)
        self._lock = locks.Lock()
        file.when_unused(self._give_back)

    def put(self, data: bytes) -> Spooled:
        room = _room_for(len(data))
        with self._lock:
            if self._idle[room]:
                offset = self._idle[room].pop()
                self._idle_bytes -= room
            elif self._emptied[room]:
                offset = self._emptied[room].pop()
            else:
                offset = self._end
                self._end += room
        write_at(self._descriptor, [data], offset)
        return Spooled((self._file, offset, len(data)))

    def _give_back(self, offset: int, size: int) -> None:
        room = _room_for(size)
        with self._lock:
            if self._idle_bytes < _MOST_IDLE_BYTES:
                self._idle[room].append(offset)
                self._idle_bytes += room
                return
        with suppress(OSError), mmap.mmap(self._descriptor, size, offset=offset) as pages:
            pages.madvise(mmap.MADV_REMOVE)
        with self._lock:
            self._emptied[room].append(offset)


def _room_for(size: int) -> int:
    step = max(mmap.PAGESIZE, (1 << size.bit_length() - 1) // _SIZES_A_DOUBLING)
    return -(-size // step) * step
