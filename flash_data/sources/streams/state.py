"""What a stream's cursor is made of: a record's digest, and an object's own state as plain values."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from flash_data.core.image import EncodedImage

_SAMPLED = 16384  # elements of a large array that stand for it
_DEEPEST = 8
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
