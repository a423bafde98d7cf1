"""Turns a step's predictions into Arrow rows, whose types do not depend on the sizes in the batch."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from flash_data.core.fields import FILE, KEY
from flash_data.core.reader import Location
from flash_data.support.optional import is_instance, require

pa: Any = require("pyarrow", "arrow")

SOURCE = "__source__"
_IN_A_MIX = re.compile(r"((?:source \d+, )*)(.*)", re.DOTALL)


def table_of(outputs: Any, batch: Any, places: list[Location], is_mix: bool) -> Any:
    """`places` has each sample's file and key. It is empty where the source makes the batches."""
    if not isinstance(outputs, Mapping):
        raise TypeError(
            f"PredictionWriter needs a dict of batched values from predict_step, not a "
            f'{type(outputs).__name__}. Name each column, as in return {{"embedding": values}}.'
        )
    own_keys = outputs.get(KEY, batch.get(KEY) if isinstance(batch, Mapping) else None)
    columns = _identifying(own_keys, places, is_mix) | {n: v for n, v in outputs.items() if n != KEY}
    size = len(places) or len(columns[KEY])
    for name, values in columns.items():
        try:
            columns[name] = _column(values, size)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise TypeError(f"predict_step's {name!r} cannot be stored as a column: {error}") from error
        if len(columns[name]) != size:
            raise ValueError(
                f"predict_step's {name!r} has {len(columns[name])} rows for a batch of {size} samples. "
                "Put the batch's dimension first, or give a list with one item for each sample."
            )
    return pa.table(columns)


def common_schema(schemas: list[Any]) -> Any:
    """Only a type that None or an empty list has left open may differ between them."""
    first, *others = (schema for schema in schemas if schema is not None)
    for other in others:
        if other == first:
            continue
        try:
            if set(other.names) != set(first.names):
                raise pa.ArrowInvalid(f"they were {first.names} and are now {other.names}")
            first = pa.unify_schemas([first, other])
        except pa.ArrowException as error:
            raise ValueError(
                f"The predictions have other columns or types than before: {error}. Have predict_step "
                "return the same ones for every batch, or write to another folder."
            ) from None
    return first


def conformed(table: Any, schema: Any) -> Any:
    return table if table.schema == schema else table.select(schema.names).cast(schema)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """For a tensor that is spread over ranks, this is a collective."""
    return tensor.full_tensor() if is_instance(tensor, "torch.distributed.tensor", "DTensor") else tensor


def as_numpy(values: torch.Tensor | np.ndarray) -> np.ndarray:
    """A copy, since the model may write to its output again, in a type that Parquet has."""
    if isinstance(values, torch.Tensor):
        tensor = whole(values).detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
            tensor = tensor.float()  # which holds bfloat16 and float8 exactly
        values = tensor.numpy(force=True)
    return np.stack([values.real, values.imag], -1) if np.iscomplexobj(values) else values.copy()


def _identifying(own_keys: Any, places: list[Location], is_mix: bool) -> dict[str, Any]:
    """A key may be unique only within its file, or within its part of a Mix."""
    keys: list[Any] = [key for _, key in places]
    columns: dict[str, list[Any]] = {}
    if is_mix and places:
        parts: list[Any] = [_IN_A_MIX.fullmatch(str(key)) for key in keys]
        columns[SOURCE] = [" ".join(re.findall(r"\d+", part[1])) for part in parts]
        keys = [None if key is None else part[2] for key, part in zip(keys, parts, strict=True)]
    if columns or any(file for file, _ in places):
        columns[FILE] = [file or "" for file, _ in places]
    if own_keys is not None:
        located, keys = list(map(str, keys)), _array(own_keys).to_pylist()
        names = list(map(str, keys))
        if names != located and sorted(names) == sorted(located):  # a collate has put them in another order
            rows = {name: row for row, name in enumerate(located)}
            if len(rows) < len(names):
                raise ValueError(
                    "Keys repeat in this batch, so its samples must keep their order. Do not sort."
                )
            columns = {column: [values[rows[name]] for name in names] for column, values in columns.items()}
    if not keys or not all(isinstance(key, str | int) for key in keys):
        raise ValueError(
            f'PredictionWriter needs a text or an integer as each sample\'s key. Give the samples a "{KEY}", '
            f'or have predict_step return their keys as "{KEY}".'
        )
    return {KEY: keys, **columns}


def _column(values: Any, size: int) -> Any:
    if isinstance(values, Mapping):
        return pa.StructArray.from_arrays([_column(each, size) for each in values.values()], list(values))
    return pa.nulls(size) if values is None else _array(values)


def _array(values: Any) -> Any:
    if isinstance(values, torch.Tensor) and values.is_nested:
        values = values.unbind()
    if not isinstance(values, list | tuple) and not getattr(values, "ndim", 0):
        raise TypeError(f"it is one {type(values).__name__} value, and not one for each sample")
    if isinstance(values, list | tuple) or values.dtype == object:
        return _from_items([_plain(item) for item in values])
    if isinstance(values, np.ndarray) and values.dtype.kind in "SU":  # Arrow would cut them at a zero
        return _from_items(values.tolist())
    values = as_numpy(values)
    array = pa.array(values.reshape(-1))
    for axis in reversed(range(1, values.ndim)):
        offsets = np.arange(math.prod(values.shape[:axis]) + 1) * values.shape[axis]
        array = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), array)
    return array


def _plain(item: Any) -> Any:
    """`torch.tensor([])` and `{}` stand for nothing found, and say nothing of the column's type."""
    if isinstance(item, torch.Tensor | np.ndarray):
        return [] if item.shape == (0,) else as_numpy(item)[()]
    return None if isinstance(item, Mapping) and not item else item


def _from_items(items: list[Any]) -> Any:
    given = [item for item in items if item is not None]
    missing = pa.array([item is None for item in items]) if len(given) < len(items) else None
    if given and all(isinstance(item, Mapping) for item in given):
        names = list(dict.fromkeys(name for item in given for name in item))
        fields = [_array([(item or {}).get(name) for item in items]) for name in names]
        return pa.StructArray.from_arrays(fields, names, mask=missing)
    if not given or not all(isinstance(item, list | tuple | np.ndarray) for item in given):
        return pa.array(items)
    filled = [item for item in given if len(item)] or given[:1]
    if all(isinstance(item, np.ndarray) and item.shape[1:] == filled[0].shape[1:] for item in filled):
        inner = _array(np.concatenate(filled))
    else:
        inner = _array([each for item in filled for each in item])
    offsets = np.cumsum([0, *(0 if item is None else len(item) for item in items)])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), inner, mask=missing)
