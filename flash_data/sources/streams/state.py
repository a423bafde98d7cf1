"""What is kept of a stream: copies and digests of its records, and its own state as plain values."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Mapping
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from flash_data.core.image import EncodedImage
from flash_data.core.records import digest

_MOST_FIELDS = 8
_TAG = "__flash_data__"
_MOST_VALUES = 50_000
_UNCHANGING = frozenset({type(None), bool, int, float, str, bytes, EncodedImage})
_DEEPEST = 16
_MOST_WATCHED = 16


class StreamChanged(RuntimeError):
    """A saved position no longer means the same samples."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"Cannot resume: {self.cause}, so some samples would be repeated and others missed. Make its "
            "order depend on the epoch alone: a function is given `epoch` and `seed`, and an object's "
            "set_epoch is called. If it augments at random, do that in .map(), or give each sample a "
            '"__key__" string, and its draws may differ. To go on with a fresh epoch, pass '
            'on_data_change="new_epoch".'
        )


def field_digests(record: Any) -> list[str]:
    """Augmenting at random leaves some of a record's fields as they are, such as its label."""
    fields: Iterable[Any] = [record]
    if isinstance(record, Mapping) and "__key__" not in record:
        fields = record.values()
    elif isinstance(record, tuple | list):
        fields = record
    return [digest(field) for field in islice(fields, _MOST_FIELDS)]


def to_plain(state: Any) -> Any:
    """A copy of a state dict that JSON can hold. Raises TypeError for objects and for very large states."""
    budget = _MOST_VALUES

    def convert(value: Any) -> Any:
        nonlocal budget
        is_array = isinstance(value, np.ndarray | torch.Tensor)
        budget -= int(np.prod(value.shape)) if is_array else 1
        if budget < 0:
            raise TypeError(f"it has more than {_MOST_VALUES} values")
        if isinstance(value, np.number | np.bool_):
            return value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is list:
            return [convert(item) for item in value]
        if type(value) is tuple:
            return {_TAG: "tuple", "items": [convert(item) for item in value]}
        if isinstance(value, dict) and all(type(key) is str for key in value):
            return {key: convert(item) for key, item in value.items()}
        if isinstance(value, dict):
            return {_TAG: "dict", "items": [[convert(key), convert(item)] for key, item in value.items()]}
        if is_array:
            array = np.asarray(value)
            if array.dtype.kind in "biuf":
                kind = "array" if isinstance(value, np.ndarray) else "tensor"
                return {_TAG: kind, "items": array.tolist(), "dtype": array.dtype.name}
        raise TypeError(f"it holds a {type(value).__name__}")

    return convert(state)


def from_plain(value: Any) -> Any:
    """The inverse of `to_plain`."""
    if isinstance(value, list):
        return [from_plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    kind = value.get(_TAG)
    if kind is None:
        return {key: from_plain(item) for key, item in value.items()}
    if kind in ("tuple", "dict"):
        return (tuple if kind == "tuple" else dict)(from_plain(value["items"]))
    array = np.array(value["items"], value["dtype"])
    return array if kind == "array" else torch.from_numpy(array)


class Copies:
    """A stream is read ahead, so each record is copied before the stream can write the next one over it.

    What cannot be copied is watched, in the first record of each chunk.
    """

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
        if hasattr(value, "__dict__"):
            names = list(vars(value))
        else:
            names = [field.name for field in dataclasses.fields(value)]
        for name in names:
            object.__setattr__(copied, name, _snapshot(getattr(value, name), uncopied, depth + 1))
        return copied
    if not isinstance(value, np.generic):
        uncopied.append(value)
    return value
