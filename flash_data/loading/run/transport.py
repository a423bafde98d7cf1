"""Values between our own processes. Large ones travel in blocks of anonymous shared memory.

That memory has no name and does not count against /dev/shm, so nothing is left behind after a kill. Fresh
pages cost several times as much as the copy into them, so both ends keep the latest blocks mapped. A block's
first two bytes say whether the receiver, and whether the sender, is still using it.
"""

from __future__ import annotations

import functools
import itertools
import mmap
import os
import pickle
import select
import socket
from collections.abc import Callable, Collection, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch

from flash_data.io.local import HAS_MEMORY_FILES, memory_file
from flash_data.loading.run.pickling import JoiningPickler, loads
from flash_data.support import buffers, locks

_SHARED_FROM_BYTES = 1 << 17
_LARGEST_INLINE_BYTES = 1 << 15
FIT_IN_THE_PIPE = (
    3 if HAS_MEMORY_FILES else 0
)  # so many messages can be sent without waiting for the other end
_KEPT_BLOCKS = 12  # three batches of four cameras. One is made only when none is free
_LONGEST_WAIT = 2e6  # seconds, which poll takes as 31 bits of milliseconds
_RECEIVER, _SENDER = 0, 1


class _Pieces(list[memoryview]):
    """A file for pickle, which writes large bytes as they are, and so without a copy."""

    def write(self, data: Any) -> None:
        self.append(pickle.PickleBuffer(data).raw())


class _Span(NamedTuple):
    block: int
    start: int
    size: int


class Channel:
    """One end of a two-way pipe. One thread may send while another receives."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        if HAS_MEMORY_FILES:
            self._socket = socket.socket(fileno=os.dup(connection.fileno()))
            self._socket.setblocking(True)  # whatever socket.setdefaulttimeout says
            self._poll = select.poll()
            self._poll.register(self._socket, select.POLLIN)
        self._numbers = itertools.count()
        self._outgoing: dict[int, np.ndarray] = {}  # the one that was used longest ago comes first
        self._unsent: dict[int, int] = {}  # the descriptors of blocks that the other end does not have
        self._incoming: dict[int, np.ndarray] = {}

    def empty(self, size: int) -> np.ndarray:
        """Bytes that `send` hands over without a copy, if nothing here refers to them any more."""
        if not HAS_MEMORY_FILES or size < _SHARED_FROM_BYTES:
            return np.empty(size, np.uint8)
        block = self._outgoing[self._free_block(mmap.PAGESIZE + size)]
        return _borrowed(block, _SENDER)[mmap.PAGESIZE :][:size]

    def send(self, value: Any, *, has_tensors: bool = True) -> None:
        message, arrays = _Pieces(), _Pieces()

        def stays_inline(buffer: pickle.PickleBuffer) -> bool:
            # Small arrays are copied, so that keeping a batch's labels does not keep its images.
            if not HAS_MEMORY_FILES or buffer.raw().nbytes < _SHARED_FROM_BYTES:
                return True
            arrays.write(buffer)
            return False

        pickler = (JoiningPickler if has_tensors else pickle.Pickler)(
            message, 5, buffer_callback=stays_inline
        )
        pickler.dump(value)
        joined = pickler.joined() if isinstance(pickler, JoiningPickler) else b""
        message.write(joined)
        del value, pickler
        is_large = HAS_MEMORY_FILES and sum(map(len, message)) >= _LARGEST_INLINE_BYTES
        inline = None if is_large else b"".join(message)
        spans = self._placed(arrays, message if is_large else None) if arrays or is_large else []
        new = [number for number in self._unsent if any(span.block == number for span in spans)]
        header = inline, len(joined), list(map(tuple, spans)), new, list(self._outgoing)
        self._connection.send_bytes(pickle.dumps(header))
        for number in new:
            with open(self._unsent.pop(number), "rb") as memory:
                socket.send_fds(self._socket, [b"m"], [memory.fileno()])

    def wait(self, seconds: float) -> bool:
        """Whether a message has come by then, or the other end is gone. It needs memory files."""
        return bool(self._poll.poll(1000 * min(seconds, _LONGEST_WAIT)))

    def receive(self) -> Callable[[], Any]:
        """The next message, as a function that unpickles it. Raises EOFError if the other end is gone."""
        inline, joined_bytes, spans, new, kept = pickle.loads(self._connection.recv_bytes())
        for number in new:
            descriptors = socket.recv_fds(self._socket, 1, 1)[1]
            if not descriptors:
                raise EOFError
            with open(descriptors[0], "rb") as memory:
                self._incoming[number] = _mapped(memory.fileno())
        for number in self._incoming.keys() - kept:
            del self._incoming[number]
        if not spans:
            return functools.partial(loads, inline, joined_bytes, ())
        blocks = {n: _borrowed(self._incoming[n], _RECEIVER) for n in {span[0] for span in spans}}
        parts = [blocks[number][start : start + size] for number, start, size in spans]

        def unpickle() -> Any:
            arrays = [parts.pop(0) for _ in spans]  # or the blocks would be in use as long as this function
            return loads(arrays.pop().data if inline is None else inline, joined_bytes, arrays)

        return unpickle

    def close(self) -> None:
        self._connection.close()
        if HAS_MEMORY_FILES:
            self._socket.close()
        while self._outgoing:
            self._forget_oldest()
        self._incoming = {}

    def _placed(self, arrays: _Pieces, message: _Pieces | None) -> list[_Span]:
        """Where the receiver finds each array, and then the message. What is in no block is copied to one."""
        spans = list(map(self._span_of, arrays))
        parts: list[Sequence[Any]] = [
            [array if span is None else self._bytes_at(span)]
            for array, span in zip(arrays, spans, strict=True)
        ]
        if message:
            parts.append(message)
        arrays.clear()  # they were the last to refer to the blocks, unless users' code has kept the batch
        placed = {
            at: span for at, span in enumerate(spans) if span and not self._outgoing[span.block][_SENDER]
        }
        to_copy = {at: sum(map(len, part)) for at, part in enumerate(parts) if at not in placed}
        if to_copy:
            *starts, end = itertools.accumulate(map(_aligned, to_copy.values()), initial=mmap.PAGESIZE)
            number = self._free_block(end, keep={span.block for span in spans if span})
            for (at, size), start in zip(to_copy.items(), starts, strict=True):
                placed[at] = _Span(number, start, size)
                np.concatenate(parts[at], out=self._bytes_at(placed[at]))
        for span in placed.values():
            self._outgoing[span.block][_RECEIVER] = True
        return [placed[at] for at in range(len(parts))]

    def _bytes_at(self, span: _Span) -> np.ndarray:
        return self._outgoing[span.block][span.start : span.start + span.size]

    def _span_of(self, array: memoryview) -> _Span | None:
        address = np.asarray(array).ctypes.data
        for number, block in self._outgoing.items():
            if not array.readonly and 0 <= (start := address - block.ctypes.data) < len(block):
                return _Span(number, start, len(array))
        return None

    def _free_block(self, size: int, keep: Collection[int] = ()) -> int:
        for number, block in self._outgoing.items():
            in_use = block[_RECEIVER] or block[_SENDER] or number in keep
            if not in_use and size <= len(block) <= 4 * size:
                self._outgoing[number] = self._outgoing.pop(number)
                return number
        while len(self._outgoing) >= _KEPT_BLOCKS and next(iter(self._outgoing)) not in keep:
            self._forget_oldest()
        number = next(self._numbers)
        self._unsent[number] = descriptor = memory_file("flash_data batch")
        os.ftruncate(descriptor, size + size // 4)  # pages that are never written take no memory
        self._outgoing[number] = _mapped(descriptor)
        return number

    def _forget_oldest(self) -> None:
        number = next(iter(self._outgoing))
        del self._outgoing[number]
        if number in self._unsent:
            os.close(self._unsent.pop(number))


def _borrowed(block: np.ndarray, user: int) -> np.ndarray:
    block[user] = True
    forks = locks.forks()

    def give_back(block: np.ndarray) -> None:
        block[user] = locks.forks() != forks  # a forked process may still be looking at it

    return buffers.lent(block, give_back)


def _mapped(descriptor: int) -> np.ndarray:
    """Unlike mmap, from_file keeps no descriptor open."""
    path = f"/proc/self/fd/{descriptor}"
    size = os.fstat(descriptor).st_size
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8).numpy()


def _aligned(offset: int) -> int:
    return -(-offset // mmap.PAGESIZE) * mmap.PAGESIZE
