"""How a field's values are stored, in packs and .beton files alike: some integers, and bytes."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

KINDS = ("int", "float", "bytes", "json", "ndarray", "tensor", "image")
# An image's integers are its mode, height and width.
ENCODED, RAW, ENCODED_WITH_EXIF, ENCODED_UNDECIDED = range(4)
MOST_DIMENSIONS = 32
_PLAIN_TYPE = re.compile(r"[<>|=]?[a-zA-Z?]\w*(\[\w+\])?")  # NumPy evaluates others, such as "2f4", as Python


@dataclass(frozen=True)
class Spec:
    """A field, less the options that only matter when writing.

    Attributes:
        dtype: Of an array's elements.
        shape: None marks a dimension that varies. Each value's integers are then its shape.
        bits_of: The torch type that `dtype` only holds the bits of, such as "bfloat16".
    """

    kind: str
    dtype: Any = None
    shape: tuple[int | None, ...] = ()
    bits_of: str | None = None

    @property
    def size(self) -> int | None:
        """The bytes in a value, if that is the same for all."""
        if self.kind in ("int", "float"):
            return 8
        if self.dtype is None or None in self.shape:
            return None
        return math.prod(self.shape) * self.dtype.itemsize  # type: ignore[arg-type]

    @property
    def integers(self) -> int:
        return 3 if self.kind == "image" else len(self.shape) if None in self.shape else 0

    def to_json(self) -> dict[str, Any]:
        if self.dtype is None:
            return {"type": self.kind}
        dtype = self.dtype.str if self.dtype.names is None else np.lib.format.dtype_to_descr(self.dtype)
        found = {"type": self.kind, "dtype": dtype, "shape": list(self.shape)}
        return found | {"bits_of": self.bits_of} if self.bits_of else found

    @staticmethod
    def from_json(found: dict[str, Any]) -> Spec:
        """Raises ValueError, TypeError or KeyError if it is not what `to_json` gives."""
        if found["type"] not in KINDS:
            raise ValueError(f"unknown type {found['type']!r}")
        if found["type"] not in ("ndarray", "tensor"):
            return Spec(found["type"])
        dtype, shape = dtype_from_json(found["dtype"]), tuple(found["shape"])
        if len(shape) > MOST_DIMENSIONS or not all(n is None or (type(n) is int and n >= 0) for n in shape):
            raise ValueError(f"bad shape {shape}")
        return Spec(found["type"], dtype, shape, found.get("bits_of"))


class Stored(NamedTuple):
    """One field of a batch. `data` is uint8 [n, size] if the size is fixed, else a list of memoryviews."""

    integers: np.ndarray | None
    data: Any


def dtype_from_json(descr: Any) -> np.dtype:
    """The inverse of NumPy's `dtype_to_descr` after a trip through JSON. Python objects are refused."""

    def with_tuples(part: Any) -> Any:
        if isinstance(part, str):
            if not _PLAIN_TYPE.fullmatch(part):
                raise ValueError(f"bad dtype {part!r}")
            return part
        return [
            (name if isinstance(name, str) else tuple(name), with_tuples(kind), *map(tuple, shape))
            for name, kind, *shape in part
        ]

    dtype = np.lib.format.descr_to_dtype(with_tuples(descr))
    if dtype.hasobject or dtype.subdtype:
        raise ValueError(f"bad dtype {descr!r}")
    return dtype
