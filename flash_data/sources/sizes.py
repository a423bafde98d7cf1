"""How much memory a record takes, roughly, but the same in every process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flash_data.core.image import EncodedImage

_SCALAR = 8
_DEEPEST = 6


def approximate_size(value: Any, depth: int = 0) -> int:
    if value is None or isinstance(value, int | float) or depth > _DEEPEST:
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
