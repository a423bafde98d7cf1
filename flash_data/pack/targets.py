"""Keeps an image's targets right when the image is stored smaller, or with loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.core.columns import offsets_of
from flash_data.core.image import EncodedImage
from flash_data.core.masks import Mask, Masks, sampled
from flash_data.core.placement import Placement
from flash_data.errors import DataError
from flash_data.vision import label_maps, shapes

Size = tuple[int, int]


def class_numbers(value: Any) -> np.ndarray | None:
    """[H, W], if this image has one channel of whole numbers, as a label map does."""
    if not isinstance(value, EncodedImage | Image.Image):
        return None
    ids = label_maps.stored_values(value)
    return ids if ids.ndim == 2 and ids.dtype.kind != "f" else None


def label_map_image(ids: np.ndarray, scale: tuple[float, float]) -> Image.Image:
    """A grey image of the class numbers themselves, resized by nearest neighbour."""
    size = max(1, round(ids.shape[1] * scale[0])), max(1, round(ids.shape[0] * scale[1]))
    ids = sampled(ids, np.diag([ids.shape[1] / size[0], ids.shape[0] / size[1], 1]), size, 0)
    if ids.min() < 0 or ids.max() >= 1 << 16:
        raise DataError("its class numbers do not fit in 16 bits", fix="give the label map as an array")
    return Image.fromarray(ids.astype(np.uint8 if ids.max() < 256 else np.uint16))


def has_targets(values: Mapping[str, Any]) -> bool:
    inner = [values[holder] for holder in ("json", "target") if isinstance(values.get(holder), Mapping)]
    names = ("boxes", *shapes.KEYPOINTS, *shapes.MASKS)
    return any(values.get(name) is not None for name in names) or any(map(has_targets, inner))


def shrunk(values: Mapping[str, Any], size: Size, scale: tuple[float, float]) -> Mapping[str, Any]:
    """Boxes, masks and keypoints are in pixels, so they shrink with their image, which now has this size."""
    values = dict(values)
    for holder in ("json", "target"):
        if isinstance(values.get(holder), Mapping):
            values[holder] = shrunk(values[holder], size, scale)
    if (boxes := values.get("boxes")) is not None:
        try:
            values["boxes"] = _times(boxes, [*scale, *scale])
        except (TypeError, ValueError):
            cause = "the image is shrunk, but its 'boxes' are not rows of four numbers that can follow"
            fix = "adapt them with fd.vision.ReadBoxes, or leave out max_resolution"
            raise DataError(cause, fix=fix) from None
    for name in shapes.KEYPOINTS:
        if (points := values.get(name)) is not None and len(points):
            shapes.as_keypoints(points)  # refuses any other shape
            values[name] = _times(points, scale if np.shape(points)[2:] == (2,) else [*scale, 1])
    for name in shapes.MASKS:
        if (masks := values.get(name)) is not None:
            values[name] = _masks(masks, size, scale)
    return values


def _times(given: Any, factors: Any) -> Any:
    array = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
    scaled = (array.reshape(-1, len(factors)) * factors).reshape(array.shape)
    if isinstance(given, list | tuple):
        return scaled.tolist()
    return (scaled if array.dtype.kind == "f" else scaled.round()).astype(array.dtype)


def _masks(given: Any, size: Size, scale: tuple[float, float]) -> Any:
    old = np.rint(np.divide([size], scale)).astype(np.int64)
    column = Masks.of((Mask.of(mask, *old[0].tolist()) for mask in given), offsets_of([len(given)]))
    is_array = isinstance(given, np.ndarray | torch.Tensor)
    moved = shapes.as_fields(column.moved(Placement.whole(old).resized(np.array(size))), 0, size, is_array)
    if is_array:
        return moved.to(given.dtype) if isinstance(given, torch.Tensor) else moved.numpy().astype(given.dtype)
    return moved
