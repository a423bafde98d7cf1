"""Joins the samples of different robots into one batch: relative, padded, and with every camera."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from flash_data.core.batch import Batch
from flash_data.core.collate import decode_images
from flash_data.core.plan import Samples
from flash_data.episodes.schema import (
    DATASET_INDEX,
    NUMERIC,
    Features,
    SourceSchemas,
    features_of,
    relative_to,
    width_of,
)
from flash_data.episodes.sources import Size
from flash_data.episodes.statistics.normalize import Rules
from flash_data.errors import DataError

Rows = np.ndarray | slice
FinishedSize = Callable[[str, Size], Size]  # of a camera's frames, from their stored size


def gathered(optional: Collection[str], samples: Samples) -> Any:
    """A Batch, if the samples are dicts. Those that lack one of the `optional` cameras have None there."""
    if not isinstance(samples, Batch):
        if not all(isinstance(sample, Mapping) for sample in samples):
            return decode_images(list(samples), rgb=True)
        names = {name for sample in samples for name in sample}
        required = names - set(optional) - {f"{camera}_is_pad" for camera in optional}
        for sample in samples:
            if len(sample) < len(names) and (absent := required - sample.keys()):
                raise DataError(
                    f"only some samples of a batch have {', '.join(sorted(absent))}",
                    fix="give mixed data sets the same keys, with rename=, columns= or .map()",
                )
        samples = Batch.of(samples)
    return Batch(decode_images(samples.columns, rgb=True), len(samples))


def as_samples(optional: Collection[str], batch: Batch) -> list[Any]:
    """The way back from `gathered`."""
    if not optional or not isinstance(batch, Batch):
        return list(batch)
    absent = {*optional, *(f"{camera}_is_pad" for camera in optional)}
    return [{k: v for k, v in sample.items() if v is not None or k not in absent} for sample in batch]


def collated(rules: Rules, schemas: SourceSchemas, finished_size: FinishedSize, batch: Batch) -> Any:
    """A dict of tensors and lists."""
    if not isinstance(batch, Batch):
        return default_collate(batch)
    columns, count = dict(batch.columns), len(batch)
    if rules.relative or rules.pad_to:
        columns |= _aligned(columns, count, rules, schemas)
    for camera in schemas.optional_cameras:
        columns |= _filled(camera, batch, schemas, finished_size)
    if (numbers := _trained_numbers(columns, count, schemas)) is not None:
        columns[DATASET_INDEX] = numbers
    return {name: _joined(name, column) for name, column in columns.items()}


def _aligned(columns: Mapping[str, Any], count: int, rules: Rules, schemas: SourceSchemas) -> dict[str, Any]:
    """The columns that `relative` and `pad_to` change or add."""
    keys = list(dict.fromkeys([*rules.relative, *rules.relative.values(), *rules.pad_to]))
    for key in keys:
        if key not in columns:
            raise KeyError(f"relative or pad_to names {key!r}, but the batch has only {', '.join(columns)}.")
    result: dict[str, np.ndarray] = {}
    for rows, fields in _by_data_set(columns, keys, schemas):
        given = {key: _taken(key, columns[key], rows) for key in keys}
        made = {key: given[key] for key in rules.pad_to}
        for key, origin in rules.relative.items():
            made[key], made[f"{key}_anchor"] = relative_to(key, origin, given, fields)
        for key, width in rules.pad_to.items():
            is_pad = np.arange(width) >= width_of(key, fields[key], width)
            for name in made.keys() & {key, f"{key}_anchor"}:
                made[name] = _padded(made[name] if fields[key].step_shape else made[name][..., None], width)
            made[f"{key}_dim_is_pad"] = np.tile(is_pad, (len(made[key]), 1))
        if isinstance(rows, slice):
            return made
        for name, values in made.items():
            whole = result[name] if name in result else np.empty((count, *values.shape[1:]), values.dtype)
            if whole.shape[1:] != values.shape[1:]:
                raise _uneven(name, {whole.shape[1:], values.shape[1:]})
            result[name] = whole.astype(np.result_type(whole, values), copy=False)
            result[name][rows] = values
    return result


def _by_data_set(
    columns: Mapping[str, Any], keys: Sequence[str], schemas: SourceSchemas
) -> Iterator[tuple[Rows, Features]]:
    """The rows of each data set in a batch, and its fields."""
    sets = {number: data.fields for number, data in schemas.loaded.items() if data.fields}
    if len(sets) == 1 == len(schemas.loaded):
        yield slice(None), next(iter(sets.values()))
    elif sets and len(sets) == len(schemas.loaded) and schemas.is_numbered:
        owners = np.asarray(columns[DATASET_INDEX])
        for number in np.unique(owners).tolist():
            yield np.flatnonzero(owners == number), sets[number]
    else:  # a stream, or the user's own `dataset_index`
        by_shapes: dict[tuple[Any, ...], list[int]] = {}
        for row in range(len(columns[keys[0]])):
            shapes = tuple(tuple(np.shape(columns[key][row])) for key in keys)
            by_shapes.setdefault(shapes, []).append(row)
        known = {tuple(key in own and own[key].shape for key in keys): own for own in reversed(sets.values())}
        for shapes, rows in by_shapes.items():
            sample = {name: column[rows[0]] for name, column in columns.items()}
            yield np.array(rows), known.get(shapes) or features_of(sample)


def _taken(key: str, column: Any, rows: Rows) -> np.ndarray:
    if not isinstance(column, list):
        return np.asarray(column)[rows]
    values = column if isinstance(rows, slice) else [column[row] for row in rows.tolist()]
    return _stacked(key, values, np.float32 if type(values[0]) is float else None)


def _padded(values: np.ndarray, width: int) -> np.ndarray:
    padded = np.zeros((*values.shape[:-1], width), values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded


def _filled(camera: str, batch: Batch, schemas: SourceSchemas, finished_size: FinishedSize) -> dict[str, Any]:
    """The columns of a camera that some data sets lack, in which None has become zeros."""
    absent = [None] * len(batch)
    windows = batch.columns.get(camera, absent)
    is_missing = np.array([window is None for window in windows])
    result: dict[str, Any] = {f"{camera}_is_missing": is_missing}
    if not is_missing.any():
        return result
    if is_missing.all():
        size = schemas.frame_sizes[camera]
        alike = [batch.columns.get(key, absent) for key, own in schemas.frame_sizes.items() if own == size]
        other = next((window for column in alike for window in column if window is not None), None)
        steps = () if schemas.single_frames else schemas.fields[camera].shape[:-3]
        size = finished_size(camera, size) if other is None else other.shape[-2:]
        fillers = {camera: np.zeros((*steps, 3, *size), np.uint8)}
    else:
        fillers = {camera: np.zeros_like(np.asarray(windows[is_missing.argmin()]))}
    if f"{camera}_is_pad" in schemas.fields and not schemas.single_frames:
        fillers[f"{camera}_is_pad"] = np.ones(schemas.fields[f"{camera}_is_pad"].shape, bool)
    for name, filler in fillers.items():
        result[name] = [filler if value is None else value for value in batch.columns.get(name, absent)]
    return result


def _trained_numbers(columns: Mapping[str, Any], count: int, schemas: SourceSchemas) -> np.ndarray | None:
    """The column `dataset_index` by training's numbers, if the samples' own is not that already."""
    numbers = schemas.numbers
    if not schemas.loaded or numbers.keys() != schemas.loaded.keys() or schemas.trained is schemas.loaded:
        return None
    if DATASET_INDEX not in columns:
        was_mixed = any(data.index == number for number, data in schemas.trained.items())
        return np.full(count, min(numbers.values())) if len(numbers) == 1 and was_mixed else None
    if not schemas.is_numbered or all(own == other for own, other in numbers.items()):
        return None
    return np.array([numbers[int(own)] for own in columns[DATASET_INDEX]])


def _joined(name: str, column: Any) -> torch.Tensor | list[Any]:
    if isinstance(column, torch.Tensor):
        return column
    if not isinstance(column, np.ndarray):
        if not all(isinstance(value, NUMERIC) for value in column):
            return list(column)
        if all(isinstance(value, int | float) for value in column):
            return torch.tensor(column)
        column = _stacked(name, column)
    return torch.from_numpy(column) if column.dtype.kind in "biufc" else column.tolist()


def _stacked(name: str, values: Sequence[Any], dtype: type | None = None) -> np.ndarray:
    try:
        return np.array([np.asarray(value) for value in values], dtype)
    except ValueError:
        raise _uneven(name, {tuple(np.shape(value)) for value in values}) from None


def _uneven(name: str, shapes: set[tuple[int, ...]]) -> DataError:
    first, second, *_ = sorted(shapes)
    return DataError(
        f"{name!r} has the shapes {list(first)} and {list(second)} in one batch",
        fix="give mixed data sets the same windows and image_size=, or use Policy(size=..., pad_to=...)",
    )
