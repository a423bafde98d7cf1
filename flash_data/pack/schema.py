"""Which field each part of a sample goes to, and which fields some samples need."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.augment.images import stored_values
from flash_data.augment.masks import Mask, Masks, sampled
from flash_data.augment.objects import as_keypoints, masks_of
from flash_data.codecs.stored import Spec
from flash_data.core.columns import offsets_of
from flash_data.core.fields import HOLDERS, is_named_as, names_of
from flash_data.core.image import EncodedImage, has_targets, has_unclear_turn, unclear_turn
from flash_data.core.placement import Placement
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.pack import beton
from flash_data.pack.arrow_store import CHECKSUMS, Value
from flash_data.pack.fields import (
    Field,
    JSONField,
    NDArrayField,
    RGBImageField,
    TorchTensorField,
    as_json,
)

_IN_PIXELS = (*names_of("boxes"), *names_of("keypoints"), *names_of("masks"))
_ONE_FOR_EACH_OBJECT = (*_IN_PIXELS, *names_of("box_labels"), *names_of("per_box"))
_LEFT_OUT = "__url__"  # says where the sample was, which is no longer so
Size = tuple[int, int]
Scale = tuple[float, float]


class TooNarrow(Exception):
    """An inferred field does not fit a later sample. `args` are its name, a wider Spec and the error."""


@dataclass
class Schema:
    """`inferred` fields must cover all of a sample, since the user did not choose among its parts."""

    fields: dict[str, Field]
    inferred: bool
    for_ffcv: bool

    def __post_init__(self) -> None:
        for name, field in self.fields.items():
            if not isinstance(field, Field):
                raise TypeError(
                    f"Field {name!r} must be an instance such as fd.pack.IntField(), not {field!r}."
                )
            if not isinstance(name, str) or not name or name == CHECKSUMS:
                raise ValueError(f"{name!r} cannot be a field's name.")
            if self.for_ffcv and (obstacle := beton.obstacle(name, field.stored_spec())):
                raise ValueError(
                    f"A .beton file cannot hold field {name!r}: {obstacle}. Change it, or write a pack."
                )
        self._images = {name: kind for name, kind in self.fields.items() if isinstance(kind, RGBImageField)}
        is_json = {name for name, field in self.fields.items() if field == JSONField()}
        self._unasked_json = is_json if self.inferred else set()
        maps = [name for name in self._images if is_named_as("mask", name) or is_named_as("target", name)]
        alters_images = self.for_ffcv or any(field != RGBImageField() for field in self._images.values())
        self._may_be_maps = maps if alters_images and len(self._images) == len(maps) + 1 else []

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: field.stored_spec() for name, field in self.fields.items()}

    def encode(self, sample: Any, seed: int) -> list[Value]:
        values = self._values(sample)
        done: dict[str, Value] = {}
        try:  # `name` is the field in hand, for the error
            for name in self._images:
                if isinstance(values[name], str | os.PathLike):
                    values = {**values, name: EncodedImage(remote.read_bytes(values[name]))}
                if has_unclear_turn(values[name]) and has_targets(values):
                    raise unclear_turn()
            maps = {}
            for name in self._may_be_maps:
                maps[name] = _class_numbers(values[name])
            photos = [name for name in self._images if maps.get(name) is None]
            scale: Scale = (1, 1)
            for name in photos:
                done[name], scale = self._images[name].to_scaled_value(values[name], seed, self.for_ffcv)
                if scale != (1, 1) and len(photos) == 1:
                    (_, height, width), _ = done[name]
                    values = _shrunk(values, (width, height), scale)
                elif scale != (1, 1) and _has_targets(values):
                    cause = "it is shrunk, and the sample's targets may lie on any of its images"
                    raise DataError(cause, fix="leave out max_resolution, or shrink them in a map")
            for name, ids in maps.items():
                if ids is not None:  # a JPEG, a palette's colours or a blend would be other classes
                    is_changed = scale != (1, 1) or self.for_ffcv
                    stored = _label_map_image(ids, scale) if is_changed else values[name]
                    done[name], _ = RGBImageField().to_scaled_value(stored, seed, self.for_ffcv)
            for name, field in self.fields.items():
                if name in self._unasked_json and isinstance(values[name], dict | list | tuple):
                    done[name] = (), as_json(values[name], arrays=False)
                elif name not in done:
                    done[name] = field.to_value(values[name], seed)
        except DataError as error:
            cause = f"field {name!r}, {self.fields[name]!r:.80}: {error.cause}"
            located = DataError(cause, file=error.file, fix=error.fix)
            if self.inferred and (wider := self._wider(name, values[name])) is not None:
                raise TooNarrow(name, wider, located) from None
            raise located from None
        return [done[name] for name in self.fields]

    def _values(self, sample: Any) -> Mapping[str, Any]:
        if self.inferred:
            sample = _named(sample, list(self.fields))
        elif not isinstance(sample, Mapping):
            parts = sample if isinstance(sample, tuple | list) else (sample,)
            if isinstance(sample, list) and len(self.fields) == 1 != len(sample):
                parts = (sample,)
            if len(parts) != len(self.fields):
                cause = f"it has {len(parts)} values for the {len(self.fields)} fields {list(self.fields)}"
                raise DataError(cause, fix="give one field for each value, in the same order")
            return dict(zip(self.fields, parts, strict=True))
        if not self.fields.keys() <= sample.keys() or (self.inferred and len(sample) > len(self.fields)):
            raise DataError(
                f"it has the fields {list(sample)}, where {list(self.fields)} are written",
                fix="give every sample the same fields with a map, or name those to keep in `fields`",
            )
        return sample

    def _wider(self, name: str, value: Any) -> Spec | None:
        old = self.fields[name].stored_spec()
        try:
            new = _spec_for(name, value)
        except DataError:
            return None
        wider = _joined(old, new)
        wider = _for_ffcv(wider) if wider and self.for_ffcv else wider
        return None if wider == old else wider


def infer(samples: Sequence[Any], for_ffcv: bool) -> dict[str, Spec]:
    """The narrowest fields that hold all these samples. Where there are none, writing names the sample."""
    specs: dict[str, Spec] = {}
    for number, sample in enumerate(samples):
        for name, value in _named(sample, list(specs)).items():
            if not number:
                specs[name] = _spec_for(name, value)
            elif name in specs:
                specs[name] = _joined(specs[name], _spec_for(name, value)) or specs[name]
    return {name: _for_ffcv(spec) if for_ffcv else spec for name, spec in specs.items()}


def _named(sample: Any, known: list[str]) -> dict[str, Any]:
    """A sample's parts by the names that they get when no fields are given."""
    if isinstance(sample, Mapping) or hasattr(sample, "_asdict"):
        values = dict(sample) if isinstance(sample, Mapping) else sample._asdict()
        values.pop(_LEFT_OUT, None)
        extra, missing = values.keys() - known, known - values.keys()
        if len(extra) == len(missing) == 1:
            (old,), (new,) = extra, missing
            if isinstance(values[old], EncodedImage) and isinstance(old, str):  # a png among jpgs
                values[new] = values.pop(old)
        return values
    parts = sample if isinstance(sample, tuple | list) else (sample,)
    if len(parts) == 2 and _is_image(parts[0], or_tensor=True):
        target = parts[1]
        return {"image": parts[0], **(target if isinstance(target, Mapping) else {"label": target})}
    if len(parts) == 1 and _is_image(parts[0]):
        return {"image": parts[0]}
    return {f"field_{number}": part for number, part in enumerate(parts)}


def _is_image(value: Any, or_tensor: bool = False) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] == 3 and value.size > 0
    if or_tensor and isinstance(value, torch.Tensor):
        return value.ndim == 3 and len(value) in (1, 3)
    return isinstance(value, EncodedImage | Image.Image)


def _spec_for(name: str, value: Any) -> Spec:
    if _is_image(value):
        return Spec("image")
    if isinstance(value, bytes | bytearray | memoryview):
        return Spec("bytes")
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and -(2**63) <= value < 2**63:
        return Spec("int")
    if isinstance(value, float):
        return Spec("float")
    is_array = isinstance(value, np.ndarray | np.floating | np.complexfloating) and not value.dtype.hasobject
    if not is_array and not isinstance(value, torch.Tensor):
        return Spec("json")
    shape: list[int | None] = list(value.shape)
    if shape and (name in _ONE_FOR_EACH_OBJECT or 0 in shape or (is_array and value.dtype.names)):
        shape[0] = None
    kind = NDArrayField if is_array else TorchTensorField
    return kind(value.dtype, shape).stored_spec()


def _joined(old: Spec, new: Spec) -> Spec | None:
    if old == new:
        return old
    if {old.kind, new.kind} == {"int", "float"}:
        return Spec("float")
    if {old.kind, new.kind} <= {"int", "float", "json"}:
        return Spec("json")
    if old.dtype is None or old.kind != new.kind or old.bits_of != new.bits_of:
        return None
    if len(old.shape) != len(new.shape):
        return None
    shape = tuple(a if a == b else None for a, b in zip(old.shape, new.shape, strict=True))
    alike = old.dtype.kind == new.dtype.kind and not old.dtype.names and not old.bits_of
    return Spec(old.kind, np.promote_types(old.dtype, new.dtype) if alike else old.dtype, shape, old.bits_of)


def _for_ffcv(spec: Spec) -> Spec:
    """FFCV has no arrays without dimensions, and none that vary."""
    if spec.dtype is None or spec.dtype.kind not in "biuf" or spec.bits_of:
        return spec
    if not spec.shape:
        return Spec("float" if spec.dtype.kind == "f" else "int")
    return Spec("json") if None in spec.shape else spec


def _class_numbers(value: Any) -> np.ndarray | None:
    """[H, W], if this image has one channel of whole numbers, as a label map does."""
    if not isinstance(value, EncodedImage | Image.Image):
        return None
    ids = stored_values(value)
    return ids if ids.ndim == 2 and ids.dtype.kind != "f" else None


def _label_map_image(ids: np.ndarray, scale: Scale) -> Image.Image:
    """A grey image of the class numbers themselves, resized by nearest neighbour."""
    size = max(1, round(ids.shape[1] * scale[0])), max(1, round(ids.shape[0] * scale[1]))
    ids = sampled(ids, np.diag([ids.shape[1] / size[0], ids.shape[0] / size[1], 1]), size, 0)
    if ids.min() < 0 or ids.max() >= 1 << 16:
        raise DataError("its class numbers do not fit in 16 bits", fix="give the label map as an array")
    return Image.fromarray(ids.astype(np.uint8 if ids.max() < 256 else np.uint16))


def _has_targets(values: Mapping[str, Any]) -> bool:
    inner = [values[holder] for holder in HOLDERS if isinstance(values.get(holder), Mapping)]
    return any(values.get(name) is not None for name in _IN_PIXELS) or any(map(_has_targets, inner))


def _shrunk(values: Mapping[str, Any], size: Size, scale: Scale) -> Mapping[str, Any]:
    """Boxes, masks and keypoints are in pixels, so they shrink with their image, which now has this size."""
    values = dict(values)
    for holder in HOLDERS:
        if isinstance(values.get(holder), Mapping):
            values[holder] = _shrunk(values[holder], size, scale)
    for name in names_of("boxes"):
        try:
            if (boxes := values.get(name)) is not None:
                values[name] = _times(boxes, [*scale, *scale])
        except (TypeError, ValueError):
            cause = f"the image is shrunk, but its {name!r} are not rows of four numbers that can follow"
            fix = "adapt them with fd.vision.ReadBoxes, or leave out max_resolution"
            raise DataError(cause, fix=fix) from None
    for name in names_of("keypoints"):
        if (points := values.get(name)) is not None and len(points):
            as_keypoints(points)  # refuses any other shape
            values[name] = _times(points, scale if np.shape(points)[2:] == (2,) else [*scale, 1])
    for name in names_of("masks"):
        if (masks := values.get(name)) is not None:
            values[name] = _masks(masks, size, scale)
    return values


def _times(given: Any, factors: Any) -> Any:
    array = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
    scaled = (array.reshape(-1, len(factors)) * factors).reshape(array.shape)
    if isinstance(given, list | tuple):
        return scaled.tolist()
    return (scaled if array.dtype.kind == "f" else scaled.round()).astype(array.dtype)


def _masks(given: Any, size: Size, scale: Scale) -> Any:
    old = np.rint(np.divide([size], scale)).astype(np.int64)
    width, height = old[0].tolist()
    column = Masks.of((Mask.of(mask, width, height) for mask in given), offsets_of([len(given)]))
    column = column.moved(Placement.whole(old).resized(np.array(size)))
    moved = masks_of(column, 0, size, isinstance(given, np.ndarray | torch.Tensor))
    if isinstance(given, torch.Tensor):
        return moved.to(given.dtype)
    return moved.numpy().astype(given.dtype) if isinstance(given, np.ndarray) else moved
