"""Pickles for our own processes, in which tensors cost little."""

from __future__ import annotations

import io
import pickle
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from flash_data.io.local import Extent

_SMALL_BYTES = 4096
_FEW = 4
_loading = threading.local()


def dumps(value: Any) -> bytes:
    """For a process on any host."""
    stream = io.BytesIO()
    _WholePickler(stream, protocol=5).dump(value)
    return stream.getvalue()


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
            array = value.as_strided((value.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor, (array, value.dtype, tuple(value.shape), order)


class _WholePickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (bytes, (value.read(),)) if isinstance(value, Extent) else super().reducer_override(value)


class JoiningPickler(_Pickler):
    """Where there are many small tensors, as in a detector's targets, it sends them joined."""

    def __init__(self, file: Any, protocol: int, buffer_callback: Callable[[Any], bool]) -> None:
        super().__init__(file, protocol, buffer_callback=buffer_callback)
        self._groups: dict[tuple[str, Any], tuple[int, list[np.ndarray]]] = {}
        self._tensors = 0

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or reduced[0] is not _tensor:
            return reduced
        array, dtype, shape, order = reduced[1]
        self._tensors += 1
        is_as_bytes = array.dtype == np.uint8 and dtype != torch.uint8
        if self._tensors <= _FEW or order or is_as_bytes or array.nbytes > _SMALL_BYTES:
            return reduced
        kind = array.dtype.char, shape[1:] if shape else None
        number, group = self._groups.setdefault(kind, (len(self._groups), []))
        group.append(array)
        return _joined_tensor, (number, len(group) - 1)

    def joined(self) -> bytes:
        """What must follow the pickle."""
        groups = []
        for (dtype, rest), (_, arrays) in self._groups.items():
            lengths = [len(array) for array in arrays if array.ndim]
            groups.append((dtype, rest, lengths, bytearray().join(array.tobytes() for array in arrays)))
        return pickle.dumps(groups, 5) if groups else b""


def loads(message: Any, joined_bytes: int, buffers: Iterable[Any]) -> Any:
    """The message ends with so many bytes from `JoiningPickler.joined`."""
    groups = pickle.loads(message[-joined_bytes:]) if joined_bytes else []
    _loading.groups = [_split(*group) for group in groups]
    try:
        return pickle.loads(message, buffers=buffers)
    finally:
        _loading.groups = None


def _split(
    dtype: str, rest: tuple[int, ...] | None, lengths: list[int], data: bytearray
) -> Sequence[torch.Tensor]:
    """Unlike views, the parts do not share autograd's version."""
    if rest is None:
        numbers = np.frombuffer(data, dtype)
        return [torch.from_numpy(numbers[at, ...]) for at in range(len(numbers))]
    return torch.from_numpy(np.ndarray((sum(lengths), *rest), dtype, data)).unsafe_split_with_sizes(lengths)


def _joined_tensor(group: int, place: int) -> torch.Tensor:
    return _loading.groups[group][place]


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
