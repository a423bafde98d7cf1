"""The fields for arrays and tensors."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from flash_data.codecs.stored import MOST_DIMENSIONS, Spec, Stored
from flash_data.errors import DataError
from flash_data.pack.fields import Field, Value, misfit

Shape = int | Sequence[int | None] | None


class NDArrayField(Field):
    """A NumPy array. Values of another type are taken only where converting them changes nothing.

    Args:
        dtype: Any NumPy type that holds no Python objects. Structured types, as for events, are fine.
        shape: None or -1 marks a dimension that varies between samples, as in `(None, 4)` for boxes.
    """

    def __init__(self, dtype: Any, shape: Shape) -> None:
        self.dtype = np.dtype(dtype)
        if self.dtype.hasobject or self.dtype.subdtype or not self.dtype.itemsize:
            raise ValueError(
                f"An array field cannot hold {self.dtype}. Use a JSONField for objects and text."
            )
        self._store("ndarray", self.dtype, shape, None)

    def _store(self, kind: str, dtype: np.dtype, shape: Shape, bits_of: str | None) -> None:
        sides = shape if isinstance(shape, Sequence | np.ndarray) else [shape]
        self.shape = tuple(None if side is None or side == -1 else operator.index(side) for side in sides)
        if len(self.shape) > MOST_DIMENSIONS or any(side is not None and side < 0 for side in self.shape):
            raise ValueError(f"{shape} is not a shape. Mark a dimension that varies with None.")
        self._stored = Spec(kind, dtype, self.shape, bits_of)
        self._varies = None in self.shape

    def __repr__(self) -> str:
        dtype = (
            self.dtype if isinstance(self.dtype, torch.dtype) or self.dtype.names else repr(str(self.dtype))
        )
        return f"{type(self).__name__}({dtype}, {self.shape})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NDArrayField) and self._stored == other._stored

    def __hash__(self) -> int:
        return hash(self._stored)

    def stored_spec(self) -> Spec:
        return self._stored

    def to_value(self, value: Any, seed: int) -> Value:
        array = self._as_array(value)
        if array.shape != self.shape:
            if array.shape == (0,) and self._varies:  # [], for no boxes
                array = array.reshape([side or 0 for side in self.shape])
            if not self._fits(array.shape):
                raise misfit(array, f"the shape {self.shape}", "mark a dimension that varies with None")
        if array.dtype != self._stored.dtype or array.dtype.names:
            array = self._converted(array, listed=isinstance(value, list | tuple | float))
        return (array.shape if self._varies else ()), array.tobytes()

    def _fits(self, shape: Sequence[int]) -> bool:
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(a == b or (a is None and b >= 0) for a, b in pairs)

    def _as_array(self, value: Any) -> np.ndarray:
        if isinstance(value, torch.Tensor):
            return (value if has_numpy_type(value.dtype) else value.float()).numpy(force=True)
        try:
            return np.asarray(value)
        except ValueError:
            raise misfit(value, "an array") from None

    def _converted(self, array: np.ndarray, listed: bool) -> np.ndarray:
        dtype = self._stored.dtype
        result = np.zeros(array.shape, dtype)  # so that a structure's padding is not garbage
        if array.size and set(dtype.names or ()) != set(array.dtype.names or ()):
            raise misfit(array, f"the type {self.dtype}")
        for name in (dtype.names or [...]) if array.size else ():
            source, target = array[name], result[name]
            if source.dtype == target.dtype:
                target[...] = source
            elif not _copied_exactly(source, target, listed):
                raise misfit(array, f"values that fit {self.dtype} exactly", "convert it, with astype or .to")
        return result

    def from_stored(self, stored: Stored) -> Any:
        dtype = self._stored.dtype
        if stored.integers is None:
            return self._finished(np.ndarray((len(stored.data), *self.shape), dtype, stored.data))  # type: ignore[arg-type]
        arrays = []
        for shape, data in zip(stored.integers.tolist(), stored.data, strict=True):
            extent = math.prod(side or 1 for side in shape) * dtype.itemsize
            if not self._fits(shape) or math.prod(shape) * dtype.itemsize != len(data) or extent >= 2**63:
                raise DataError(f"{len(data)} bytes cannot have the shape {tuple(shape)}")
            arrays.append(self._finished(np.ndarray(shape, dtype, bytearray(data))))
        return arrays

    def _finished(self, array: np.ndarray) -> Any:
        return array


class TorchTensorField(NDArrayField):
    """A tensor. Values of another type are taken only where converting them changes nothing.

    Args:
        dtype: A torch type, or its name.
        shape: None or -1 marks a dimension that varies between samples.
    """

    def __init__(self, dtype: torch.dtype | str, shape: Shape) -> None:
        found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
        if not isinstance(found, torch.dtype):
            raise ValueError(f"{dtype!r} is not a torch dtype.")
        self.dtype: Any = found
        if has_numpy_type(found):
            self._store("tensor", torch.empty(0, dtype=found).numpy().dtype, shape, None)
        else:
            self._store("tensor", np.dtype(f"<i{found.itemsize}"), shape, str(found).removeprefix("torch."))

    def _as_array(self, value: Any) -> np.ndarray:
        if self._stored.bits_of is None:
            return super()._as_array(value)
        if not isinstance(value, torch.Tensor) or value.dtype != self.dtype:
            raise misfit(value, f"a tensor of {self.dtype}", "convert it, with .to")
        return value.view(getattr(torch, self._stored.dtype.name)).numpy(force=True)

    def _finished(self, array: np.ndarray) -> Any:
        tensor = torch.from_numpy(array)
        return tensor if self._stored.bits_of is None else tensor.view(self.dtype)


def has_numpy_type(dtype: torch.dtype) -> bool:
    return not any(word in str(dtype) for word in ("bfloat", "float8", "float4", "complex32"))


def _copied_exactly(source: np.ndarray, target: np.ndarray, listed: bool) -> bool:
    """Python's floats have no narrower type to be given in, so those may be rounded."""
    kinds = source.dtype.kind + target.dtype.kind
    if source.shape != target.shape or not (kinds[0] == kinds[1] or set(kinds) <= set("biufc")):
        return False
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        target[...] = source
        if listed and kinds == "ff":
            return bool((np.isfinite(target) == np.isfinite(source)).all())
        same = (target.astype(source.dtype) == source) & (target == source)
        return bool((same | (source != source) & (target != target)).all())
