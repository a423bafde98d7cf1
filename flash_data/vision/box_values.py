"""Boxes, and the numbers that go with each, converted from what users give and checked."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from flash_data.errors import DataError

ADAPT = "adapt the samples with fd.vision.ReadBoxes or your own transform"
MOST_OBJECTS = 100_000  # in one image
MOST_KEYPOINTS = 5_000  # of one object
_PLAIN = frozenset({list, np.ndarray})  # asking whether something is a tensor is slow


def as_boxes(value: Any) -> np.ndarray:
    """float32 [n, 4]. torchvision's BoundingBoxes are converted from their own format to xyxy."""
    box_format = "xyxy"
    if type(value) not in _PLAIN and isinstance(value, torch.Tensor):
        box_format = value.format.value.lower() if hasattr(value, "canvas_size") else box_format  # type: ignore[attr-defined]
        value = value.numpy(force=True)
    try:
        boxes = np.asarray(value, np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"the boxes are not rows of four numbers: {value!r:.80}", fix=ADAPT) from error
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        if boxes.size and boxes.shape != (4,):
            raise DataError(f"the boxes have shape {boxes.shape}, not (n, 4)", fix=ADAPT)
        boxes = boxes.reshape(-1, 4)
    return to_xyxy(boxes, box_format)


def to_xyxy(boxes: np.ndarray, box_format: str) -> np.ndarray:
    if box_format == "xyxy":
        return boxes
    if box_format == "yxyx":
        return boxes[:, [1, 0, 3, 2]]
    low = boxes[:, :2] - boxes[:, 2:] / 2 if box_format == "cxcywh" else boxes[:, :2]
    return np.concatenate([low, low + boxes[:, 2:]], 1)


def as_integers(value: Any, name: str, count: int) -> np.ndarray:
    """int64 [count]: one value for each box."""
    try:
        is_tensor = type(value) not in _PLAIN and isinstance(value, torch.Tensor)
        array = value.numpy(force=True) if is_tensor else np.asarray(value)
    except ValueError:
        array = np.array(None)
    if array.dtype != np.int64:
        kind = array.dtype.kind
        is_whole = kind in "biu" or (kind == "f" and (array == np.rint(array)).all())
        if not is_whole or (kind in "uf" and (np.abs(array, dtype=float) >= 2.0**63).any()):
            fix = "map them to class numbers with a transform"
            raise DataError(f"'{name}' are not whole numbers that fit in 64 bits: {value!r:.80}", fix=fix)
        array = array.astype(np.int64)
    if array.size != count:
        fix = "give one for each box; a transform that drops boxes must drop these too"
        raise DataError(f"the sample has {count} boxes but {array.size} '{name}'", fix=fix)
    return array if array.ndim == 1 else array.reshape(-1)


def check_objects(count: int) -> None:
    if count > MOST_OBJECTS:
        cause = f"the image has {count:,} objects, more than the limit of {MOST_OBJECTS:,}"
        raise DataError(cause, fix="correct its labels, or cut it into tiles")


def check_keypoints(count: int) -> None:
    if count > MOST_KEYPOINTS:
        cause = f"an object has {count:,} keypoints, more than the limit of {MOST_KEYPOINTS:,}"
        raise DataError(cause, fix="correct its labels")


def check_boxes(boxes: np.ndarray) -> None:
    """Refuse what cannot be xyxy. Works on a whole batch's boxes at once."""
    good = np.isfinite(boxes).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1)
    if not good.all():
        raise DataError(
            f"the box {boxes[good.argmin()].tolist()} is not (left, top, right, bottom)",
            fix='correct it; for (x, y, w, h) use fd.vision.ReadBoxes("boxes", "labels", format="xywh")',
        )
