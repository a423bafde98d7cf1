"""The fields for numbers, bytes and JSON, and what all fields share."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from flash_data.codecs.stored import Spec, Stored
from flash_data.codecs.text import MAX_JSON_DEPTH, parse_json
from flash_data.core.image import EncodedImage
from flash_data.errors import DataError

Value = tuple[tuple[int, ...], bytes]
_INT, _FLOAT = struct.Struct("<q"), struct.Struct("<d")


class Field:
    """A kind of value, and how it is stored."""

    def stored_spec(self) -> Spec:
        raise NotImplementedError

    def to_value(self, value: Any, seed: int) -> Value:
        """Raises DataError if the value does not fit. `seed` tells samples apart."""
        raise NotImplementedError

    def from_stored(self, stored: Stored) -> Any:
        """A column for `Columns`."""
        raise NotImplementedError


@dataclass(frozen=True)
class IntField(Field):
    """A signed 64-bit integer. It is read as an `int`."""

    def stored_spec(self) -> Spec:
        return Spec("int")

    def to_value(self, value: Any, seed: int) -> Value:
        number = value if type(value) is int else _scalar(value)
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        if not isinstance(number, int) or not -(2**63) <= number < 2**63:
            raise misfit(value, "a whole number of 64 bits")
        return (), _INT.pack(number)

    def from_stored(self, stored: Stored) -> Any:
        return stored.data.view("<i8")[:, 0].tolist()


@dataclass(frozen=True)
class FloatField(Field):
    """A 64-bit floating-point number. It is read as a `float`."""

    def stored_spec(self) -> Spec:
        return Spec("float")

    def to_value(self, value: Any, seed: int) -> Value:
        number = value if type(value) is float else _scalar(value)
        if not isinstance(number, float) and not (isinstance(number, int) and abs(number) <= 2**53):
            raise misfit(value, "a number that a 64-bit float holds")
        return (), _FLOAT.pack(number)

    def from_stored(self, stored: Stored) -> Any:
        return stored.data.view("<f8")[:, 0].tolist()


@dataclass(frozen=True)
class BytesField(Field):
    """Any number of bytes, given as `bytes` or a flat uint8 array. They are read as `bytes`."""

    def stored_spec(self) -> Spec:
        return Spec("bytes")

    def to_value(self, value: Any, seed: int) -> Value:
        if isinstance(value, EncodedImage):
            value = value.data
        elif isinstance(value, torch.Tensor) and value.dtype == torch.uint8:
            value = value.numpy(force=True)
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1:
            return (), value.tobytes()
        if not isinstance(value, bytes | bytearray | memoryview):
            raise misfit(value, "bytes or a flat uint8 array")
        return (), bytes(value)

    def from_stored(self, stored: Stored) -> Any:
        return list(map(bytes, stored.data))


@dataclass(frozen=True)
class JSONField(Field):
    """Text, or anything else that JSON holds. Tuples, arrays and tensors are read as lists, keys as text."""

    def stored_spec(self) -> Spec:
        return Spec("json")

    def to_value(self, value: Any, seed: int) -> Value:
        return self.encoded(value, _JSON)

    def encoded(self, value: Any, encoder: json.JSONEncoder) -> Value:
        try:
            text = encoder.encode(value).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise DataError(
                f"it cannot be written as JSON: {error}", fix="give each part its own field"
            ) from None
        if text.count(b"[") + text.count(b"{") > MAX_JSON_DEPTH:
            parse_json(text.decode())  # refuses what could not be read again
        return (), text

    def from_stored(self, stored: Stored) -> Any:
        try:
            return [parse_json(str(text, "utf-8")) for text in stored.data]
        except UnicodeDecodeError:
            raise DataError("its JSON is not UTF-8") from None


def misfit(
    value: Any, wanted: str, fix: str = "correct the sample, or choose another field type"
) -> DataError:
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
        found = f"a {str(value.dtype).removeprefix('torch.')} array of shape {tuple(value.shape)}"
    else:
        found = "a huge int" if isinstance(value, int) and value.bit_length() > 200 else f"{value!r:.60}"
    return DataError(f"it takes {wanted}, not {found}", fix=fix)


def _scalar(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor) and all(n == 1 for n in value.shape):
        return value.item()
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _plain_but_no_array(value: Any) -> Any:
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
        raise DataError(
            "it holds an array, which would be read back as a list",
            fix="map each array to a field of its own or to a list, or pass `fields` with a JSONField for it",
        )
    return _plain(value)


_JSON = json.JSONEncoder(separators=(",", ":"), default=_plain)
JSON_WITHOUT_ARRAYS = json.JSONEncoder(separators=(",", ":"), default=_plain_but_no_array)
