"""Moves batches to the device. With CUDA: from pinned memory, on a side stream."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, MutableMapping
from typing import Any

import torch


def with_index(device: torch.device) -> torch.device:
    # The current CUDA device is a setting of this thread, which the workers do not share.
    bare = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if bare else device


def pinned(batch: Any, device: torch.device) -> Any:
    def pin(value: Any) -> Any:
        ordinary = isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided
        return value.pin_memory() if ordinary and 0 not in value.stride() else value  # an expanded one raises

    with torch.cuda.device(device):  # or this thread would open a context on GPU 0
        return _walk(batch, pin)


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type != "cuda":
        return _walk(batch, lambda value: value.to(device))
    # The host runs ahead of the GPU, so this copy overlaps the step before.
    side, compute = _side_stream(device), torch.cuda.current_stream(device)

    def move(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_cpu or value.layout != torch.strided:
            return value.to(device)
        with torch.cuda.stream(side):
            value = value.to(device, non_blocking=True)
        value.record_stream(compute)
        return value

    batch = _walk(batch, move)
    compute.wait_stream(side)
    return batch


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
