"""What a data set's samples look like: enough to align, normalise and imitate them without the data."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from flash_data.core.collate import decode_images
from flash_data.core.reader import Reader
from flash_data.episodes import sampling
from flash_data.episodes.stats import DATASET_INDEX
from flash_data.errors import DataError


class Feature(NamedTuple):
    """One key of a sample. What is no array of numbers has the dtype "object".

    Attributes:
        steps: If its first axis is time, each step's offset from the anchor; or () if those are not known.
    """

    shape: tuple[int, ...]
    dtype: str
    steps: tuple[int, ...] | None = None

    @property
    def step_shape(self) -> tuple[int, ...]:
        return self.shape if self.steps is None else self.shape[1:]

    @property
    def is_camera(self) -> bool:
        return self.dtype == "uint8" and len(self.shape) in (3, 4) and self.shape[-3] == 3


@dataclass(frozen=True)
class DataSet:
    """
    Attributes:
        origin: The same for all episodes of one data set.
        fields: Empty if no sample could be looked at.
        resized: The cameras whose source brings frames of any size to theirs.
        mapped: The stored keys that a map changes.
        observed: Where a subclass of Policy works on each sample, the fields before it does.
        stepped: The stored keys that have changed after it.
        index: The `dataset_index` that its samples had when they were looked at.
    """

    origin: str = ""
    fields: dict[str, Feature] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    resized: list[str] = field(default_factory=list)
    mapped: list[str] = field(default_factory=list)
    index: int | None = None
    observed: dict[str, Feature] = field(default_factory=dict)
    stepped: list[str] = field(default_factory=list)

    def to_state(self) -> dict[str, Any]:
        return vars(self) | {name: _retyped(vars(self)[name], list) for name in ("fields", "observed")}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> DataSet:
        fields, observed = (
            {key: Feature(*parts) for key, parts in _retyped(state[name], tuple).items()}
            for name in ("fields", "observed")
        )
        return cls(**{**state, "fields": fields, "observed": observed})


def _retyped(fields: Mapping[str, Any], kind: type) -> dict[str, list[Any]]:
    return {
        key: [kind(shape), dtype, None if steps is None else kind(steps)]
        for key, (shape, dtype, steps) in fields.items()
    }


def describe(reader: Reader) -> DataSet:
    """One data set, by a few of its samples."""
    windows, watch, samples = sampling.windows_in(reader), sampling.ChangeWatch(), []
    if windows is not None:
        stand_in = sampling.noise if sampling.is_mapped(reader) else sampling.blank
        with contextlib.suppress(Exception):  # a function may need real frames
            samples = sampling.first_samples(sampling.rebuilt(reader, stand_in, watch), 1)
    samples = samples or sampling.first_samples(reader, 1)
    if not samples or not isinstance(sample := decode_images(samples[0], rgb=True), Mapping):
        return DataSet()
    index = int(sample[DATASET_INDEX]) if isinstance(sample.get(DATASET_INDEX), Real) else None
    if windows is None:
        return DataSet(fields={key: field_of(key, sample) for key in sample}, index=index)
    stored: Mapping[str, Any] = {}
    with contextlib.suppress(DataError):
        [stored] = sampling.first_samples(windows.with_stand_in(sampling.blank), 1)
    fields = {key: _in_time(key, sample, stored, windows.offsets) for key in sample}
    resized = [
        key for key, size in windows.resized.items() if key in fields and fields[key].shape[-2:] == size
    ]
    return DataSet(
        windows.origin(), fields, windows.renamed, resized, sorted(watch.changed & fields.keys()), index
    )


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def field_of(key: str, sample: Mapping[str, Any]) -> Feature:
    """As far as one sample tells."""
    value, pads = sample[key], sample.get(f"{key}_is_pad")
    if not isinstance(value, np.ndarray | np.number | np.bool_ | torch.Tensor | Real):
        return Feature((), "object")
    shape = shape_of(value)
    if isinstance(value, torch.Tensor):
        dtype = "float32" if value.dtype == torch.bfloat16 else str(value.dtype).removeprefix("torch.")
    else:
        dtype = "float32" if type(value) is float else np.asarray(value).dtype.name
    has_pads = shape and pads is not None and shape_of(pads) == shape[:1]
    return Feature(
        shape, dtype if dtype.rstrip("0123456789") in _NUMBERS else "object", () if has_pads else None
    )


_NUMBERS = ("bool", "int", "uint", "float")


def _in_time(
    key: str, sample: Mapping[str, Any], stored: Mapping[str, Any], offsets: Mapping[str, tuple[int, ...]]
) -> Feature:
    """The field with its window, which a map may have kept, cut, dropped or given to a new key."""
    found = field_of(key, sample)
    if found.is_camera:
        return found._replace(steps=() if len(found.shape) == 4 else None)
    if not found.shape or key.endswith("_is_pad"):
        return found._replace(steps=None)
    before = shape_of(stored.get(key))
    if key in offsets:
        if len(found.shape) < len(before):
            return found._replace(steps=None)
        return found._replace(steps=offsets[key] if found.shape[0] == len(offsets[key]) else ())
    fitting = {steps for steps in offsets.values() if len(steps) == found.shape[0]}
    if fitting and (found.steps is not None or len(found.shape) > max(1, len(before))):
        return found._replace(steps=fitting.pop() if len(fitting) == 1 else ())
    return found
