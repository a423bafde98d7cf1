"""Values between our own processes. Large ones travel in blocks of anonymous shared memory.

That memory has no name and does not count against /dev/shm, so nothing is left behind after a kill. Fresh
pages cost several times as much as the copy into them, so both ends keep the latest blocks mapped. A block's
first byte says whether the receiver is still using it.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import mmap
import os
import pickle
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from flash_data.support import buffers, locks

_SHARED_FROM_BYTES = 1 << 17
_KEPT_BLOCKS = 4
_IN_USE = 1
_INLINE, _SHARED = b"i", b"s"
_CAN_SHARE = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(value)
    return stream.getvalue()


class _Pieces(list[memoryview]):
    """A file for pickle, which writes large bytes as they are, and so without a copy."""

    def write(self, data: Any) -> None:
        self.append(pickle.PickleBuffer(data).raw())


class Channel:
    """One end of a two-way pipe. One thread may send while another receives."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        self._socket.setblocking(True)  # whatever socket.setdefaulttimeout says
        self._numbers = itertools.count()
        self._outgoing: dict[int, np.ndarray] = {}  # the one that was used longest ago comes first
        self._incoming: dict[int, np.ndarray] = {}

    def send(self, value: Any) -> None:
        message, arrays = _Pieces(), _Pieces()

        def stays_inline(buffer: pickle.PickleBuffer) -> bool:
            # Small arrays are copied, so that keeping a batch's labels does not keep its images.
            if not _CAN_SHARE or buffer.raw().nbytes < _SHARED_FROM_BYTES:
                return True
            arrays.write(buffer)
            return False

        _Pickler(message, protocol=5, buffer_callback=stays_inline).dump(value)
        parts = [message, *([array] for array in arrays)]
        sizes = [sum(map(len, part)) for part in parts]
        if not _CAN_SHARE or sum(sizes) < _SHARED_FROM_BYTES:
            self._connection.send_bytes(b"".join([_INLINE, *message]))
            return
        *starts, end = _starts(sizes)
        with contextlib.ExitStack() as stack:
            number, descriptor = self._free_block(end, stack)
            block = self._outgoing[number]
            block[0] = _IN_USE
            for start, part in zip(starts, parts, strict=True):
                np.concatenate(part, out=block[start : start + sum(map(len, part))])
            self._connection.send_bytes(_SHARED + pickle.dumps((number, sizes, list(self._outgoing))))
            if descriptor is not None:
                socket.send_fds(self._socket, [b"m"], [descriptor])

    def receive(self) -> Callable[[], Any]:
        """The next message, as a function that unpickles it. Raises EOFError if the other end is gone."""
        received = memoryview(self._connection.recv_bytes())
        if received[:1] == _INLINE:
            return lambda: pickle.loads(received[1:])
        number, sizes, kept = pickle.loads(received[1:])
        if number not in self._incoming:
            descriptors = socket.recv_fds(self._socket, 1, 1)[1]
            if not descriptors:
                raise EOFError
            with open(descriptors[0], "rb") as memory:
                self._incoming[number] = _mapped(memory.fileno())
        self._incoming = {each: self._incoming[each] for each in kept}
        block = buffers.lent(self._incoming[number], functools.partial(_give_back, locks.forks()))
        parts = [block[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=False)]
        return lambda: pickle.loads(parts.pop(0).data, buffers=[parts.pop(0) for _ in sizes[1:]])

    def close(self) -> None:
        self._connection.close()
        self._socket.close()
        self._outgoing, self._incoming = {}, {}

    def _free_block(self, size: int, stack: contextlib.ExitStack) -> tuple[int, int | None]:
        """A block's number, and if it is new its descriptor, which lasts as long as the stack."""
        for number, block in self._outgoing.items():
            if block[0] != _IN_USE and size <= len(block) <= 4 * size:
                self._outgoing[number] = self._outgoing.pop(number)
                return number, None
        if len(self._outgoing) == _KEPT_BLOCKS:
            del self._outgoing[next(iter(self._outgoing))]
        number, descriptor = next(self._numbers), os.memfd_create("flash_data batch")
        stack.callback(os.close, descriptor)
        os.ftruncate(descriptor, size + size // 4)  # pages that are never written take no memory
        self._outgoing[number] = _mapped(descriptor)
        return number, descriptor


def _give_back(forks: int, block: np.ndarray) -> None:
    if locks.forks() == forks:  # else another process may still be looking at it
        block[0] = 0


def _mapped(descriptor: int) -> np.ndarray:
    """Unlike mmap, from_file keeps no descriptor open."""
    path, size = f"/proc/self/fd/{descriptor}", os.fstat(descriptor).st_size
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8).numpy()


def _starts(sizes: list[int]) -> list[int]:
    """Where each part lies in a block, and where the last one ends."""
    return list(itertools.accumulate(map(_aligned, sizes), initial=mmap.PAGESIZE))


def _aligned(offset: int) -> int:
    return -(-offset // mmap.PAGESIZE) * mmap.PAGESIZE


class _Pickler(pickle.Pickler):
    """Sends a tensor's own elements: torch's pickling is slow, and sends all that a view is cut from."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, memoryview):
            return bytes, (value.tobytes(),)
        if not isinstance(value, torch.Tensor) or not _is_plain_memory(value):
            return NotImplemented
        if type(value) is not torch.Tensor:
            return _subclass_tensor, (value.as_subclass(torch.Tensor), type(value), vars(value))
        order = None
        if not value.is_contiguous():  # keep a layout such as channels-last
            order = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)
            value = value.permute(order).contiguous()
        try:
            array = value.numpy()
        except TypeError:  # a dtype that NumPy lacks
            array = value.reshape(-1).view(torch.uint8).numpy()
        return _tensor, (array, value.dtype, tuple(value.shape), order)


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_conj()
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.is_cpu and tensor.layout == torch.strided and not special and not wrapper


def _tensor(array: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], order: list[int] | None) -> Any:
    tensor = torch.from_numpy(array)
    if tensor.dtype != dtype:
        tensor = tensor.view(dtype).reshape(shape) if len(array) else torch.empty(shape, dtype=dtype)
    return tensor if order is None else tensor.permute(np.argsort(order).tolist())


def _subclass_tensor(tensor: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]) -> Any:
    tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor
