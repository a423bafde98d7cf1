"""Moves batches to the device. With CUDA: in few copies, from pinned memory, on a side stream."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

_MOST_COPIES = 10


def with_index(device: torch.device) -> torch.device:
    # The current CUDA device is a setting of this thread, which the workers do not share.
    bare = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if bare else device


def needs_copy(device: torch.device) -> bool:
    return device.type != "cpu"


def to_device(batch: Any, device: torch.device) -> Any:
    if needs_copy(device):
        return Shipment(batch, device).receive()
    return _walk(
        batch, lambda value: value if type(value) is torch.Tensor and value.is_cpu else value.to(device)
    )


def pinned(batch: Any, device: torch.device) -> Any:
    """For a batch that the user's own code will move."""
    blocks = _Blocks(batch, device)
    return blocks.rebuilt(blocks.tensors)


class Shipment:
    """A batch on its way to the device. A worker makes it, any thread sends it, and its user receives it."""

    def __init__(self, batch: Any, device: torch.device) -> None:
        self._blocks: _Blocks | None = _Blocks(batch, device)
        self._device, self._lock = device, threading.Lock()
        self._sent: tuple[Any, list[torch.Tensor], Any] | None = None

    def holds(self, batch: Any) -> bool:
        return self._blocks is not None and self._blocks.batch is batch

    def send(self) -> None:
        """Start the copies, unless that has been done."""
        with self._lock:
            if self._sent is None and self._blocks is not None:
                side = _side_stream(self._device) if self._device.type == "cuda" else None
                with torch.cuda.stream(side) if side else contextlib.nullcontext():
                    copies = [t.to(self._device, non_blocking=side is not None) for t in self._blocks.tensors]
                self._sent = self._blocks.rebuilt(copies), copies, side and side.record_event()

    def receive(self) -> Any:
        """The batch, for this thread's current stream. Call it once."""
        self.send()
        with self._lock:
            assert self._sent is not None and self._blocks is not None
            (batch, copies, arrived), has_others = self._sent, self._blocks.has_others
            self._sent = self._blocks = None
        if arrived is not None:
            compute = torch.cuda.current_stream(self._device)
            compute.wait_event(arrived)
            for tensor in copies:
                tensor.record_stream(compute)
        return _walk(batch, lambda value: value.to(self._device)) if has_others else batch


class _Blocks:
    """A batch's tensors. If there are many, those of one dtype are joined into one block.

    Attributes:
        tensors: What has to be copied, pinned if it is for CUDA.
        has_others: The batch also has objects that move themselves.
    """

    def __init__(self, batch: Any, device: torch.device) -> None:
        self.batch, self.has_others = batch, False
        self._found: list[torch.Tensor] = []
        _walk(batch, self._note)
        pins, groups = device.type == "cuda", defaultdict[Any, list[int]](list)
        for place, tensor in enumerate(self._found):
            is_plain = type(tensor) is torch.Tensor and tensor.is_contiguous() and not tensor.requires_grad
            # A batch of images may have been made in pinned memory, which spares it a copy.
            joins = (
                len(self._found) > _MOST_COPIES
                and is_plain
                and not (pins and tensor.ndim > 3 and tensor.is_pinned())
            )
            groups[tensor.dtype if joins else place].append(place)
        self._groups = list(groups.values())
        with torch.cuda.device(device) if pins else contextlib.nullcontext():  # or it would open GPU 0
            self.tensors = [_block([self._found[place] for place in group], pins) for group in self._groups]

    def _note(self, value: Any) -> Any:
        if _is_ordinary(value):
            self._found.append(value)
        else:
            self.has_others = True
        return value

    def rebuilt(self, blocks: list[torch.Tensor]) -> Any:
        """The batch, made of these copies of `tensors`."""
        parts: list[Any] = [None] * len(self._found)
        for group, block in zip(self._groups, blocks, strict=True):
            if len(group) == 1:
                parts[group[0]] = block
                continue
            pieces = block.split_with_sizes([self._found[place].numel() for place in group])
            for place, piece in zip(group, pieces, strict=True):
                shape = self._found[place].shape
                parts[place] = piece if len(shape) == 1 else piece.view(shape)
        parts.reverse()
        return _walk(self.batch, lambda value: parts.pop() if _is_ordinary(value) else value)


def _is_ordinary(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    )


def _block(tensors: list[torch.Tensor], pins: bool) -> torch.Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return first.pin_memory() if pins and 0 not in first.stride() else first  # an expanded one raises
    block = torch.empty(sum(map(torch.Tensor.numel, tensors)), dtype=first.dtype, pin_memory=pins)
    return torch.cat([tensor if tensor.ndim == 1 else tensor.view(-1) for tensor in tensors], out=block)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _walk(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to everything with a `to` method, inside dicts, lists, tuples and dataclasses."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _walk(item, change)
        return result
    if callable(getattr(value, "to", None)):  # before tuples: a PackedSequence keeps a part on the CPU
        return change(value)
    if isinstance(value, list | tuple):
        if not value or (isinstance(value[0], str | bytes) and len(set(map(type, value))) == 1):
            return value
        items = [_walk(item, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, _walk(getattr(value, field.name), change))
        return changed
    return value
