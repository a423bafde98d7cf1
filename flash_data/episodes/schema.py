"""What each data set's samples look like: enough to align, normalise and imitate them without the data."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from flash_data.errors import DataError

DATASET_INDEX = "dataset_index"
NUMERIC = np.ndarray | np.number | np.bool_ | torch.Tensor | Real
Columns = Mapping[str, np.ndarray]
_SMALLEST_FRAME = 8  # below this, three steps of a matrix are the likelier reading


class Feature(NamedTuple):
    """One key of a sample. What is no array of numbers has the dtype "object".

    Attributes:
        steps: If its first axis is time, each step's offset from the anchor; or () if those are not known.
    """

    shape: tuple[int, ...]
    dtype: str
    steps: tuple[int, ...] | None = None

    @classmethod
    def of(cls, value: Any, pads: Any = None) -> Feature:
        """As far as one sample's value and its `_is_pad` tell."""
        if not isinstance(value, NUMERIC):
            return cls((), "object")
        if isinstance(value, torch.Tensor):
            dtype = "float32" if value.dtype == torch.bfloat16 else str(value.dtype).removeprefix("torch.")
        else:
            dtype = "float32" if type(value) is float else np.asarray(value).dtype.name
        if not dtype.startswith(("bool", "int", "uint", "float")):
            dtype = "object"
        shape = tuple(getattr(value, "shape", ()))
        is_window = bool(shape) and getattr(pads, "shape", None) == shape[:1]
        return cls(shape, dtype, () if is_window else None)

    @property
    def step_shape(self) -> tuple[int, ...]:
        return self.shape if self.steps is None else self.shape[1:]

    @property
    def is_camera(self) -> bool:
        has_frames = len(self.shape) == 4 or len(self.step_shape) == len(self.shape) == 3
        return self.dtype == "uint8" and has_frames and self.shape[-3] == 3

    @property
    def is_numeric(self) -> bool:
        return self.dtype != "object" and not self.is_camera


Features = Mapping[str, Feature]


def is_frames(value: Any) -> bool:
    """Whether one sample's value is a camera's: uint8 [3, H, W] or [T, 3, H, W]."""
    is_shaped = getattr(value, "ndim", 0) in (3, 4) and value.shape[-3] == 3
    return is_shaped and value.dtype == (torch.uint8 if isinstance(value, torch.Tensor) else np.uint8)


def is_like_frames(value: Any) -> bool:
    """Whether it ends in RGB pictures of any type, with their channels first or last."""
    shape = getattr(value, "shape", ())[-3:]
    return len(shape) == 3 and 3 in shape[::2] and sorted(shape)[1] >= _SMALLEST_FRAME


def features_of(sample: Mapping[str, Any]) -> dict[str, Feature]:
    return {key: Feature.of(value, sample.get(f"{key}_is_pad")) for key, value in sample.items()}


@dataclass(frozen=True)
class DataSet:
    """
    Attributes:
        origin: The same for all episodes of one data set.
        fields: Empty if no sample could be looked at.
        resized: The cameras whose source brings frames of any size to theirs.
        mapped: The stored keys that a map was seen to change.
        index: The `dataset_index` that its samples had when they were looked at.
        observed: Where a subclass of Policy works on each sample, the fields before it does.
        stepped: The stored keys that were seen to have changed after it.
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
        return json.loads(json.dumps(asdict(self)))  # with lists for tuples

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> DataSet:
        features = {name: _features_from(state[name]) for name in ("fields", "observed")}
        return cls(**{**state, **features})


def _features_from(saved: Mapping[str, Any]) -> dict[str, Feature]:
    return {
        key: Feature(tuple(shape), dtype, None if steps is None else tuple(steps))
        for key, (shape, dtype, steps) in saved.items()
    }


@dataclass(frozen=True)
class SourceSchemas:
    """The data sets that a Policy knows, by `dataset_index`.

    Attributes:
        trained: Those of training, by whose numbers the model and the statistics go.
        loaded: Those that this loader reads.
        numbers: For each of the latter, its number among the former, where it has one.
        single_frames: Cameras have no time axis, as in an observation of one step.
    """

    trained: dict[int, DataSet] = field(default_factory=dict)
    loaded: dict[int, DataSet] = field(default_factory=dict)
    numbers: dict[int, int] = field(default_factory=dict)
    single_frames: bool = False

    def __getstate__(self) -> dict[str, Any]:  # so that a Policy that was used equals a new one
        return {name: vars(self)[name] for name in self.__dataclass_fields__}

    @classmethod
    def matched(cls, trained: dict[int, DataSet], loaded: dict[int, DataSet]) -> SourceSchemas:
        """Data sets are matched by where they are stored, or else by their place in the Mix."""
        numbers = {}
        for number, data in loaded.items():
            same = [other for other, known in trained.items() if data.origin and known.origin == data.origin]
            if len(same) > 1:  # it is in the Mix twice, perhaps with other maps
                changes = data.mapped, data.renamed
                same = [other for other in same if (trained[other].mapped, trained[other].renamed) == changes]
            if len(same) == 1:
                numbers[number] = same[0]
            elif len(loaded) == 1 and data.index in trained:
                numbers[number] = data.index
        if trained.keys() == loaded.keys() and all(own == other for own, other in numbers.items()):
            numbers = {number: number for number in loaded}
        return cls(trained, loaded, numbers)

    @cached_property
    def fields(self) -> dict[str, Feature]:
        """Every key that some data set has, as the first of them has it."""
        sets = [*self.loaded.values(), *self.trained.values()]
        return {key: feature for data in reversed(sets) for key, feature in data.fields.items()}

    @cached_property
    def frame_sizes(self) -> dict[str, tuple[int, int]]:
        """Each camera's height and width."""
        cameras = {key: feature.shape for key, feature in self.fields.items() if feature.is_camera}
        return {key: (shape[-2], shape[-1]) for key, shape in cameras.items()}

    @cached_property
    def optional_cameras(self) -> list[str]:
        """Those that some data sets of a Mix have and others lack."""
        uneven = set[str]()
        for sets in (self.trained, self.loaded):
            keys = [set(data.fields) for data in sets.values() if data.fields]
            if keys:
                uneven |= set.union(*keys) - set.intersection(*keys)
        return [key for key in self.frame_sizes if key in uneven]

    @cached_property
    def is_numbered(self) -> bool:
        """Whether the samples' `dataset_index` is their data set's number, and not the user's own or gone."""
        return all(data.index == number for number, data in self.loaded.items() if data.fields)


def anchor_step(key: str, origin: str, fields: Features) -> int | None:
    """Where the anchor is in the window of `origin`, if it has one, once `key` is known to fit it."""
    for name in (key, origin):
        if name not in fields or not fields[name].is_numeric:
            raise DataError(f"relative names {name!r}, but the samples have no numbers of that name")
    moved = fields[key]
    fixed = fields[origin]
    has_unmarked_window = moved.steps is None and fixed.step_shape and moved.shape[1:] == fixed.step_shape
    if moved.step_shape != fixed.step_shape and not has_unmarked_window:
        raise DataError(
            f"{key!r} cannot be relative to {origin!r}: a step of the one has the shape "
            f"{list(moved.step_shape)}, and of the other {list(fixed.step_shape)}",
            fix="add a key that fits with .map(), with zeros for what is to stay absolute",
        )
    if fixed.steps is not None and 0 not in fixed.steps:
        raise DataError(
            f"{key!r} cannot be relative to {origin!r}, whose window is not known to hold the anchor step",
            fix="add the offset 0 to its window, or add that step as a key of its own with .map()",
        )
    return None if fixed.steps is None else fixed.steps.index(0)


def relative_to(key: str, origin: str, columns: Columns, fields: Features) -> tuple[np.ndarray, np.ndarray]:
    """The column `key` less the column `origin` at the anchor step, and the latter."""
    step = anchor_step(key, origin, fields)
    anchor = columns[origin] if step is None else columns[origin][:, step]
    anchor = anchor.astype(np.result_type(anchor, np.float32))
    values = columns[key]
    has_window = values.ndim > anchor.ndim
    return values - (anchor[:, None] if has_window else anchor), anchor


def width_of(key: str, feature: Feature, most: int) -> int:
    """The length of its last axis, which `pad_to` brings to `most`. A single number counts as one."""
    if not feature.is_numeric:
        raise DataError(f"pad_to names {key!r}, but the samples have no numbers of that name")
    width = feature.step_shape[-1] if feature.step_shape else 1
    if width > most:
        raise DataError(f"{key!r} has {width} dimensions, more than {most}", fix=f"raise pad_to[{key!r}]")
    return width
