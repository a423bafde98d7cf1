"""A stream is read ahead, so each record is copied before the stream can write the next one over it."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict, UserList, deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from flash_data.core.image import EncodedImage
from flash_data.core.records import digest

_UNCHANGING = frozenset({type(None), bool, int, float, str, bytes, EncodedImage})
_DEEPEST = 16
_MOST_WATCHED = 16


class Copies:
    """Copies one pass's records. What cannot be copied is watched, in the first record of each chunk."""

    def __init__(self, stream: str) -> None:
        self._stream, self._starts_chunk = stream, True
        self._watched: list[tuple[Any, str]] = []

    def of(self, record: Any) -> Any:
        uncopied: list[Any] = []
        record = _snapshot(record, uncopied)
        if self._starts_chunk:
            # Workers may be changing the last chunk by now, so only what comes again is compared.
            again = set(map(id, uncopied))
            self._check([pair for pair in self._watched if id(pair[0]) in again])
            self._watched = [(value, digest(value)) for value in uncopied[:_MOST_WATCHED]]
            self._starts_chunk = False
        return record

    def check_chunk(self) -> None:
        self._starts_chunk = True
        self._check(self._watched)

    def _check(self, watched: list[tuple[Any, str]]) -> None:
        for value, before in watched:
            if digest(value) != before:
                raise RuntimeError(
                    f"The stream {self._stream} changed a {type(value).__name__} that it had already "
                    "yielded. Streams are read ahead, so batches would hold wrong values. Yield a new one "
                    "each time."
                )


def _snapshot(value: Any, uncopied: list[Any], depth: int = 0) -> Any:
    """A copy of its containers and arrays. Objects of other classes stay, and are added to `uncopied`."""
    kind = type(value)
    if kind in _UNCHANGING:
        return value
    if depth > _DEEPEST:
        uncopied.append(value)
        return value
    copied: Any
    if isinstance(value, dict | UserDict):
        copied = copy.copy(value)
        for name, item in value.items():
            if type(item) not in _UNCHANGING:
                copied[name] = _snapshot(item, uncopied, depth + 1)
        return copied
    if isinstance(value, list | deque | UserList):
        copied = copy.copy(value)
        if not _UNCHANGING.issuperset(map(type, value)):
            for place, item in enumerate(value):
                copied[place] = _snapshot(item, uncopied, depth + 1)
        return copied
    if kind is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [_snapshot(item, uncopied, depth + 1) for item in value]
        return getattr(kind, "_make", tuple)(items)
    if isinstance(value, np.ndarray | np.void):  # a structured scalar is a view of its array
        return copy.copy(value)
    if isinstance(value, torch.Tensor):
        return value.clone()
    if kind in (bytearray, set):
        return value.copy()
    if kind is SimpleNamespace or dataclasses.is_dataclass(kind):
        copied = copy.copy(value)
        names = (
            list(vars(value)) if hasattr(value, "__dict__") else [f.name for f in dataclasses.fields(value)]
        )
        for name in names:
            object.__setattr__(copied, name, _snapshot(getattr(value, name), uncopied, depth + 1))
        return copied
    if not isinstance(value, np.generic):
        uncopied.append(value)
    return value
