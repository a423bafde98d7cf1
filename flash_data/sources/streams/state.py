"""What a stream's cursor is made of: a record's digest, and an object's own state as plain values."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from flash_data.core.records import digest

_MOST_FIELDS = 8
_TAG = "__flash_data__"
_MOST_VALUES = 50_000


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
    fields = record.values() if isinstance(record, Mapping) else record
    if not isinstance(record, Mapping | tuple | list) or (
        isinstance(record, Mapping) and "__key__" in record
    ):
        fields = [record]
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
