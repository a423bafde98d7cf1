"""Values between our own processes. Large arrays travel in anonymous shared memory.

That memory has no name and does not count against /dev/shm, so nothing is left behind after a kill.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

_SHARED_FROM_BYTES = 1 << 17
_CAN_SHARE = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")


def dumps(value: Any, buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5, buffer_callback=buffer_callback).dump(value)
    return stream.getvalue()


class Channel:
    """One end of a two-way pipe. One thread may send while another receives."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._socket = socket.socket(fileno=os.dup(connection.fileno())) if _CAN_SHARE else None
        if self._socket is not None:
            self._socket.setblocking(True)  # whatever socket.setdefaulttimeout says

    def send(self, value: Any) -> None:
        large: list[memoryview] = []

        def stays_inline(buffer: pickle.PickleBuffer) -> bool:
            # Small arrays are copied, so that keeping a batch's labels does not keep its images.
            if not _CAN_SHARE or buffer.raw().nbytes < _SHARED_FROM_BYTES:
                return True
            large.append(buffer.raw())
            return False

        message = dumps(value, stays_inline)
        self._connection.send_bytes(pickle.dumps(([len(buffer) for buffer in large], message)))
        if large and self._socket is not None:
            with open(os.memfd_create("flash_data batch"), "wb") as memory:
                for buffer in large:
                    memory.seek(_aligned(memory.tell()))
                    memory.write(buffer)
                memory.flush()
                socket.send_fds(self._socket, [b"m"], [memory.fileno()])

    def receive(self) -> Callable[[], Any]:
        """The next message, as a function that unpickles it. Raises EOFError if the other end is gone."""
        sizes, message = pickle.loads(self._connection.recv_bytes())
        buffers, offset = [], 0
        if sizes and self._socket is not None:
            descriptors = socket.recv_fds(self._socket, 1, 1)[1]
            if not descriptors:
                raise EOFError
            with open(descriptors[0], "rb") as memory:  # unlike mmap, from_file keeps no descriptor open
                path, total = f"/proc/self/fd/{memory.fileno()}", os.fstat(memory.fileno()).st_size
                mapped = torch.from_file(path, shared=True, size=total, dtype=torch.uint8).numpy()
            for size in sizes:
                buffers.append(mapped[offset : offset + size])
                offset = _aligned(offset + size)
        return lambda: pickle.loads(message, buffers=buffers)

    def close(self) -> None:
        self._connection.close()
        if self._socket is not None:
            self._socket.close()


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
