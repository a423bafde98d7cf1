"""Turns a live observation into samples like those that a data set gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from flash_data.codecs import images
from flash_data.episodes.schema import (
    DATASET_INDEX,
    DataSet,
    Feature,
    Features,
    SourceSchemas,
    is_frames,
    is_like_frames,
)
from flash_data.episodes.statistics.normalize import Normalizer, shape_of, unknown_key


class Observed(NamedTuple):
    """`made_up` are the batch's keys that only come from stand-ins for what the observation lacks."""

    samples: list[dict[str, Any]]
    schemas: SourceSchemas
    made_up: set[str]


def observe(observation: Mapping[str, Any], normalizer: Normalizer, number: Any, any_size: bool) -> Observed:
    """With `any_size`, frames need not have the size that they had in training."""
    if not isinstance(observation, Mapping) or not observation:
        raise TypeError(f"An observation is a dict of arrays, not {observation!r:.80}.")
    values = {key: _as_numpy(value) for key, value in observation.items()}
    own = values.pop(DATASET_INDEX, None)
    sets = normalizer.sets or {0: DataSet()}
    if number is not None or own is not None:
        numbers = np.unique(own if number is None else _as_numpy(number)).tolist()
        if len(numbers) != 1:
            raise ValueError(f"An observation is of one robot, but its dataset_index holds {numbers}.")
        if len(sets) > 1 or normalizer.rules.per_source:
            normalizer.check_numbers(numbers)
        return _as_data_set(values, normalizer, numbers[0] if numbers[0] in sets else min(sets), any_size)
    fitting, errors = {}, []
    for candidate in sets:
        try:
            fitting[candidate] = _as_data_set(values, normalizer, candidate, any_size)
        except (KeyError, ValueError) as error:
            errors.append(error)
    if not fitting:
        for candidate, other in list(zip(sets, errors, strict=True))[1:]:
            errors[0].add_note(f"Nor does it fit dataset_index={candidate}: {other}")
        raise errors[0]
    first, *others = fitting
    differ = any(sets[other].fields != sets[first].fields for other in others)
    if differ or (others and normalizer.rules.per_source):
        raise ValueError(f"The observation fits the data sets {list(fitting)}. Pass dataset_index=.")
    if others:
        fitting[first].made_up.add(DATASET_INDEX)
    return fitting[first]


def _as_data_set(given: dict[str, Any], normalizer: Normalizer, number: int, any_size: bool) -> Observed:
    rules = normalizer.rules
    data = normalizer.sets.get(number, DataSet())
    fields = data.observed or data.fields
    values = {key if key in fields else data.renamed.get(key, key): value for key, value in given.items()}
    if len(values) < len(given):
        raise ValueError("The observation has a key under both its stored name and its new one.")
    if not fields:
        fields = _own_fields(values, normalizer, number)
        data = replace(data, fields=fields)
    for key in values:
        if key not in fields:
            raise unknown_key(key, list(fields))
        if fields[key].is_camera:
            values[key] = _frames(key, values[key], fields[key], key in data.resized, any_size)
        elif fields[key].dtype != "object":
            values[key] = _numbers(key, values[key], fields[key])
    count, single = _layout(values, fields)
    after = dict(data.fields)
    for key in single & after.keys():
        after[key] = Feature(after[key].step_shape, after[key].dtype)
    loaded = {0: replace(data, fields=after, index=None)}
    single_frames = any(fields[key].is_camera for key in single)
    schemas = SourceSchemas(normalizer.sets, loaded, {0: number}, single_frames)
    for key in schemas.optional_cameras:
        if key in fields and key not in values:
            raise KeyError(f"The observation lacks the camera {key!r}, which this robot had in training.")

    absent = [key for key in rules.named() if key in fields and key not in values]
    made_up = set(absent)
    for key, origin in rules.relative.items():
        if origin in absent and key in values:
            raise KeyError(f"{key!r} is relative to {origin!r}, which the observation lacks.")
        if origin in absent:
            made_up.add(f"{key}_anchor")
    pads = [f"{key}_is_pad" for key in values if key not in single]
    filled = [*absent, *(key for key in pads if key in fields and key not in values)]
    samples = []
    for row in range(count or 1):
        sample = {key: _row(value, fields[key], row, count) for key, value in values.items()}
        samples.append(sample | {key: np.zeros(fields[key].shape, fields[key].dtype) for key in filled})
    return Observed(samples, schemas, made_up)


def _as_numpy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return value


def _own_fields(values: Mapping[str, Any], normalizer: Normalizer, number: int) -> dict[str, Feature]:
    """For a Policy that has statistics but has seen no data. More axes are a batch's, then a window's."""
    rules = normalizer.rules
    if rules.normalize:
        normalizer.scale(next(iter(rules.normalize)))  # refuses a Policy without statistics
    steps = {key: shape_of(entry) for key, entry in normalizer.stats.get(number, {}).items()}
    arrays = {key: np.asarray(value) for key, value in values.items()}
    cameras = {key for key, array in arrays.items() if is_frames(array) or is_like_frames(array)}
    known = [*rules.named(), *normalizer.other_keys]
    step_axes = {key: 3 if key in cameras else len(steps.get(key, (1,))) for key in arrays}
    has_batch = not any(arrays[key].ndim == step_axes[key] for key in cameras | (arrays.keys() & set(known)))

    fields = {key: Feature(steps.get(key) or (rules.pad_to.get(key, 1),), "float32") for key in rules.named()}
    for key, array in arrays.items():
        shape = array.shape[1:] if has_batch else array.shape
        if key in cameras:
            fields[key] = Feature(shape if shape[-3] == 3 else (*shape[:-3], 3, *shape[-3:-1]), "uint8")
        elif array.dtype.kind == "f" and known and key not in known:
            raise unknown_key(key, known)
        elif array.dtype.kind in "biuf":
            dtype = "float32" if array.dtype.kind == "f" else array.dtype.name
            fields[key] = Feature(shape, dtype, () if len(shape) > step_axes[key] else None)
        else:
            fields[key] = Feature((), "object")
    for key, origin in rules.relative.items():
        if key not in values and key not in steps:
            fields[key] = Feature(fields[origin].step_shape, "float32")
    return fields


def _numbers(key: str, value: Any, field: Feature) -> np.ndarray:
    array = np.asarray(value)
    if not np.can_cast(array.dtype, field.dtype, "same_kind"):
        raise ValueError(f"{key!r} holds {array.dtype}, but it held {field.dtype} in training.")
    return array.astype(field.dtype)


def _frames(key: str, value: Any, field: Feature, resize: bool, any_size: bool) -> np.ndarray:
    """uint8 [..., 3, H, W], from that or channels last, and from floats from 0 to 1 too."""
    frames = np.asarray(value)
    size = field.shape[-2:]
    if frames.ndim < 3 or 3 not in (frames.shape[-3], frames.shape[-1]):
        raise ValueError(f"{key!r} must hold RGB frames, [3, H, W] or [H, W, 3], not {list(frames.shape)}.")
    fits_only_channels_last = frames.shape[-3:] == (*size, 3) and frames.shape[-2:] != size
    if frames.shape[-3] != 3 or fits_only_channels_last:
        frames = np.moveaxis(frames, -1, -3)
    if frames.dtype != np.uint8:
        if frames.dtype.kind != "f" or not 0 <= frames.min() <= frames.max() <= 1:
            raise ValueError(f"The frames of {key!r} must be uint8, or floats from 0 to 1.")
        frames = np.rint(frames.astype(np.float32) * 255).astype(np.uint8)
    if frames.shape[-2:] == size or (any_size and not resize):
        return np.ascontiguousarray(frames)
    if not resize:
        raise ValueError(f"The frames of {key!r} are {frames.shape[-2:]}, but they were {size} in training.")
    each = frames.reshape(-1, *frames.shape[-3:]).transpose(0, 2, 3, 1)
    resized = np.stack([images.resize(frame, *size, channels_first=True) for frame in each])
    return resized.reshape(*frames.shape[:-2], *size)


def _layout(values: Mapping[str, Any], fields: Features) -> tuple[int | None, set[str]]:
    """The batch's size, if there is one, and the keys that hold one step in place of their window."""
    shapes = {key: np.shape(value) for key, value in values.items() if fields[key].dtype != "object"}

    def fits(key: str, shape: tuple[int, ...], count: int | None) -> bool:
        wanted = shape if count is None else (count, *shape)
        end = -2 if fields[key].is_camera else None  # the frames' size has been dealt with
        return shapes[key][:end] == wanted[:end]

    counts = [None, *{shape[0] for shape in shapes.values() if shape}]
    for allows_steps in (False, True):
        for count in counts:
            single = {key for key in shapes if not fits(key, fields[key].shape, count)}
            if all(allows_steps and fits(key, fields[key].step_shape, count) for key in single):
                return count, single
    found = ", ".join(f"{key!r} is {list(shapes[key])} for {list(fields[key].shape)}" for key in shapes)
    raise ValueError(f"The observation's shapes are not training's, with or without a batch axis: {found}.")


def _row(value: Any, field: Feature, row: int, count: int | None) -> Any:
    if field.dtype != "object":
        return value[()] if count is None else value[row]
    is_listed = isinstance(value, list | tuple | np.ndarray) and len(value) == (count or 1)
    return value[row] if is_listed and (count or isinstance(value[0], str)) else value
