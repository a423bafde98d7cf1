"""The size and the digest of a record of any type. Both are the same in every process."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from flash_data.core.image import EncodedImage

_SCALAR = 8
_DEEPEST_SIZED = 6
_DEEPEST = 8
_SAMPLED = 16384  # elements of a large array that stand for it


def approximate_size(value: Any, depth: int = 0) -> int:
    if value is None or isinstance(value, int | float) or depth > _DEEPEST_SIZED:
        return _SCALAR
    if isinstance(value, bytes | bytearray | str):
        return len(value)
    if isinstance(value, Mapping):
        return sum(approximate_size(item, depth + 1) for item in value.values())
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], int | float) and isinstance(value[-1], int | float):
            return _SCALAR * len(value)
        return sum(approximate_size(item, depth + 1) for item in value)
    if isinstance(value, EncodedImage):
        return len(value.data)
    if isinstance(getattr(value, "nbytes", None), int):
        return value.nbytes
    if hasattr(value, "getbands"):  # a PIL image
        return value.width * value.height * len(value.getbands())
    return approximate_size(getattr(value, "__dict__", None), depth + 1)


def digest(record: Any) -> str:
    """Tells records apart by their `__key__`, or else by content. It is the same in every process."""
    if isinstance(record, Mapping) and isinstance(record.get("__key__"), str):
        record = record["__key__"], str(record.get("__url__", "")).partition("?")[0].rsplit("/", 1)[-1]
    result = hashlib.blake2b(digest_size=8)
    for piece in _pieces(record, 0):
        result.update(piece)
        result.update(b"\0")
    return result.hexdigest()


def _pieces(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, EncodedImage):
        value = value.data
    if isinstance(value, str):
        value = value.encode("utf-8", "surrogatepass")
    if isinstance(value, bytes | bytearray | memoryview):
        yield bytes(value[:: _step(len(value))])
    elif isinstance(value, torch.Tensor):
        yield repr(value.shape if not value.is_nested else None).encode()
        if value.layout is torch.strided and not value.is_nested:
            some = value.detach().reshape(-1)[:: _step(value.numel())].cpu()
            yield (some.float() if some.is_floating_point() else some).numpy().tobytes()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield repr(value.shape).encode()
        items: Any = value.flat[:: _step(value.size)]
        # Field by field, as the padding between fields is arbitrary.
        yield b"".join(items[name].tobytes() for name in items.dtype.names or [...])
    elif value is None or isinstance(value, int | float | np.generic):
        yield str(value).encode()
    elif depth < _DEEPEST:
        for part in _parts(value):
            yield from _pieces(part, depth + 1)


def _parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple):
        return value[:: _step(len(value))]
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if hasattr(value, "getbands"):  # a PIL image
        return [value.tobytes()]
    if getattr(value, "__dict__", None):
        return [vars(value)]
    text = repr(value)
    return [type(value).__name__ if " at 0x" in text else text]


def _step(size: int) -> int:
    return size // _SAMPLED | 1  # odd, so that it does not keep to one column of an image
