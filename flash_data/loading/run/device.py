"""Moves batches to the device. With CUDA: in few copies, from pinned memory, on a side stream."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
import threading
from collections import UserDict, UserString, defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

_MOST_COPIES = 10
_FLAT = (str, bytes, bytearray, memoryview, range, UserString)


def with_index(device: torch.device) -> torch.device:
    # The current CUDA device is a setting of this thread, which the workers do not share.
    bare = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if bare else device


def needs_copy(device: torch.device) -> bool:
    return device.type != "cpu"


def to_device(batch: Any, device: torch.device) -> Any:
    if needs_copy(device):
        return Shipment(batch, device).receive()

    def to_cpu(value: Any) -> Any:
        return value if type(value) is torch.Tensor and value.is_cpu else _moved(value, device)

    return _walk(batch, to_cpu)


def pinned(batch: Any, device: torch.device) -> Any:
    """For a batch that the user's own code will move."""
    with _selected(device):
        return _walk(batch, lambda value: _pinned(value) if _is_ordinary(value) else value)


class Shipment:
    """A batch on its way to the device. A worker makes it, any thread sends it, and its user receives it."""

    def __init__(self, batch: Any, device: torch.device) -> None:
        self._blocks: _Blocks | None = _Blocks(batch, device)
        self._device, self._lock = device, threading.Lock()
        self._sent: tuple[Any, list[torch.Tensor], torch.cuda.Event] | None = None

    def holds(self, batch: Any) -> bool:
        return self._blocks is not None and self._blocks.batch is batch

    def send(self) -> None:
        """Start the copies to a CUDA device, once. Others are left to `receive`: MPS is not thread-safe."""
        with self._lock:
            if self._device.type != "cuda" or self._sent is not None or self._blocks is None:
                return
            side = _side_stream(self._device)
            with _selected(self._device), torch.cuda.stream(side):
                copies = self._blocks.copied_to(self._device)
                arrived = side.record_event()
            self._sent = self._blocks.rebuilt(copies), copies, arrived

    def receive(self) -> Any:
        """The batch, for this thread's current stream. Call it once."""
        self.send()
        with self._lock:
            blocks, sent = self._blocks, self._sent
            self._sent = self._blocks = None
        assert blocks is not None
        if sent is None:
            batch = blocks.rebuilt(blocks.copied_to(self._device))
        else:
            batch, copies, arrived = sent
            compute = torch.cuda.current_stream(self._device)
            compute.wait_event(arrived)
            for tensor in copies:
                tensor.record_stream(compute)
        return _walk(batch, lambda value: _moved(value, self._device)) if blocks.has_others else batch


class _Blocks:
    """A batch's tensors, pinned if they are for CUDA. If there are many, those of one dtype are joined.

    Attributes:
        has_others: The batch also has objects that move themselves.
    """

    def __init__(self, batch: Any, device: torch.device) -> None:
        self.batch, self.has_others = batch, False
        self._found: list[torch.Tensor] = []
        _walk(batch, self._note)
        pins, is_many = device.type == "cuda", len(self._found) > _MOST_COPIES
        groups = defaultdict[Any, list[int]](list)
        with _selected(device):
            for place, tensor in enumerate(self._found):
                groups[tensor.dtype if is_many and _joins(tensor, pins) else place].append(place)
            self._groups = list(groups.values())
            self._blocks = [_block([self._found[place] for place in group], pins) for group in self._groups]

    def _note(self, value: Any) -> Any:
        if _is_ordinary(value):
            self._found.append(value)
        else:
            self.has_others = True
        return value

    def copied_to(self, device: torch.device) -> list[torch.Tensor]:
        """A copy of each of the batch's tensors, in order."""
        copies: dict[int, torch.Tensor] = {}
        for group, block in zip(self._groups, self._blocks, strict=True):
            block = block.to(device, non_blocking=device.type == "cuda")
            shapes = [self._found[place].shape for place in group]
            parts = [block] if len(group) == 1 else _split(block, shapes)
            copies.update(zip(group, parts, strict=True))
        return [copies[place] for place in range(len(copies))]

    def rebuilt(self, copies: list[torch.Tensor]) -> Any:
        """The batch, made of these copies of its tensors."""
        remaining = iter(copies)
        return _walk(self.batch, lambda value: next(remaining) if _is_ordinary(value) else value)


def _selected(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A new thread's CUDA device is 0. Pinning there, or leaving a stream, would open a context on it."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _is_ordinary(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def _joins(tensor: torch.Tensor, pins: bool) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_contiguous() and not tensor.requires_grad
    # A batch of images may have been made in pinned memory, which spares it a copy.
    return is_plain and not (pins and tensor.ndim > 3 and tensor.is_pinned())


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    # Pinning fails for an expanded tensor, and may strip a subclass, as with torchvision 0.20's tv_tensors.
    return tensor.pin_memory() if type(tensor) is torch.Tensor and 0 not in tensor.stride() else tensor


def _block(tensors: list[torch.Tensor], pins: bool) -> torch.Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return _pinned(first) if pins else first
    size = sum(tensor.numel() for tensor in tensors)
    block = torch.empty(size, dtype=first.dtype, device="cpu", pin_memory=pins)
    return torch.cat([_flat(tensor) for tensor in tensors], out=block)


def _split(block: torch.Tensor, shapes: list[torch.Size]) -> list[torch.Tensor]:
    """Tensors with memory of their own. Views would share autograd's version, and keep the block alive."""
    parts = [block.new_empty(shape) for shape in shapes]
    if filled := [_flat(part) for part in parts if part.numel()]:
        torch.split_with_sizes_copy(block, [part.numel() for part in filled], out=filled)  # one CUDA kernel
    return parts


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim == 1 else tensor.view(-1)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _moved(value: Any, device: torch.device) -> Any:
    moved = value.to(device)
    return value if moved is None else moved  # its `to` works in place


def _walk(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to everything with a `to` method, in the containers that Lightning looks into.

    Lightning's own walk is several times slower, and a Loader does not import Lightning.
    """
    kind = type(value)
    if kind is torch.Tensor:
        return change(value)
    if kind is dict:
        return {key: _walk(item, change) for key, item in value.items()}
    if kind is list or kind is tuple:
        is_text = value and isinstance(value[0], str | bytes) and len(set(map(type, value))) == 1
        return value if is_text else kind([_walk(item, change) for item in value])
    if callable(getattr(kind, "to", None)):
        return change(value)
    if dataclasses.is_dataclass(kind):
        return _walk_dataclass(value, change)
    if isinstance(value, Mapping):
        return _walk_mapping(value, change)
    if isinstance(value, Sequence) and not isinstance(value, _FLAT):
        items = [_walk(item, change) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    return value


def _walk_dataclass(value: Any, change: Callable[[Any], Any]) -> Any:
    changed = copy.copy(value)
    assign = object.__setattr__ if value.__dataclass_params__.frozen else setattr
    for field in dataclasses.fields(value):
        assign(changed, field.name, _walk(getattr(value, field.name), change))
    for name in list(getattr(changed, "__dict__", ())):
        if isinstance(getattr(type(value), name, None), functools.cached_property):
            del vars(changed)[name]  # it was computed from the tensors on the CPU
    return changed


def _walk_mapping(value: Any, change: Callable[[Any], Any]) -> Any:
    items = {key: _walk(item, change) for key, item in value.items()}
    if not isinstance(value, dict | UserDict) and all(item is value[key] for key, item in items.items()):
        return value
    kind: Any = type(value)
    try:
        changed = kind(value.default_factory, items) if isinstance(value, defaultdict) else kind(items)
    except TypeError:  # its constructor takes other arguments
        if not isinstance(value, MutableMapping):
            raise
        changed = copy.copy(value)
        changed.update(items)
    for name, attribute in getattr(value, "__dict__", {}).items():
        vars(changed).setdefault(name, attribute)
    return changed
