"""Adapts other ways of storing boxes to the one that `Detection` reads."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import compress
from typing import Any, Literal, get_args

import numpy as np

from flash_data.augment import objects
from flash_data.augment.images import image_name, size_of
from flash_data.core.fields import USUAL_NAMES, as_fields, at_path, listed, lookup
from flash_data.core.image import has_unclear_turn, unclear_turn
from flash_data.errors import DataError
from flash_data.support.optional import built_in

BoxFormat = Literal["xyxy", "xywh", "cxcywh", "yxyx"]
# Normalised boxes may hang over the edge, but values this large are pixels.
_MOST_NORMALIZED = 4


@built_in
class ReadBoxes:
    """A transform that gives a sample `boxes` in xyxy pixels and `labels`, and drops zero-area padding rows.

    A name is that of a field or of an entry of `json`, or a dotted path such as "objects.bbox", which also
    goes through lists of objects. Values may be lists, arrays, tensors or raw little-endian bytes.

    Args:
        boxes: Where the boxes are. Raw bytes are read as float32.
        labels: Where their labels are. Raw bytes are read as int32.
        format: "xyxy", "xywh" (COCO), "cxcywh" (YOLO) or "yxyx" (TensorFlow).
        normalized: The numbers are shares of the image's width and height.
    """

    def __init__(self, boxes: str, labels: str, format: BoxFormat = "xyxy", normalized: bool = False) -> None:
        if format not in get_args(BoxFormat):
            raise ValueError(f"format must be one of {', '.join(get_args(BoxFormat))}, not {format!r}.")
        self.boxes, self.labels, self.format, self.normalized = boxes, labels, format, normalized

    def __call__(self, sample: Any) -> dict[str, Any]:
        fields = as_fields(sample)
        stored = _from_bytes(_follow(fields, self.boxes), self.boxes, "<f4", 4)
        boxes = objects.as_boxes(stored)
        padding = (boxes == -1).all(1) | np.isnan(boxes).all(1)
        boxes = objects.to_xyxy(np.where(padding[:, None], np.float32(0), boxes), self.format)
        objects.check_boxes(boxes)
        stored = _from_bytes(_follow(fields, self.labels), self.labels, "<i4", 1)
        labels = objects.as_integers(stored, self.labels, len(boxes))
        keep = np.asarray((boxes[:, 2:] > boxes[:, :2]).all(1))
        boxes = boxes[keep]
        if self.normalized and len(boxes):
            if boxes.max() > _MOST_NORMALIZED:
                cause = f"'{self.boxes}' holds {boxes.max():g}, which is no share of the image"
                raise DataError(cause, fix="pass normalized=False")
            photo = fields[image_name(fields, {})]
            if has_unclear_turn(photo):
                raise unclear_turn()
            boxes = boxes * np.tile(size_of(photo), 2).astype(np.float32)
        result = {**fields, "boxes": boxes, "labels": labels[keep]}
        iscrowd = self._crowd_flags(fields)
        if iscrowd is not None:
            result["iscrowd"] = objects.as_integers(iscrowd, "iscrowd", len(keep))[keep]
        for names in (USUAL_NAMES["masks"], USUAL_NAMES["keypoints"]):
            found = lookup(fields, *names)
            is_listed = isinstance(found, list | tuple) or getattr(found, "ndim", 0) > 0
            if is_listed and len(found) == len(keep) and not keep.all():
                result[names[0]] = found[keep] if hasattr(found, "ndim") else list(compress(found, keep))
        return result

    def _crowd_flags(self, fields: Mapping[str, Any]) -> Any:
        beside = f"{self.boxes.rpartition('.')[0]}.iscrowd"
        found = at_path(fields, beside)
        return _from_bytes(lookup(fields, "iscrowd") if found is None else found, "iscrowd", "<i4", 1)

    def __repr__(self) -> str:
        return f"ReadBoxes({self.boxes!r}, {self.labels!r}, {self.format!r}, normalized={self.normalized})"


def _follow(fields: Mapping[str, Any], path: str) -> Any:
    value = at_path(fields, path)
    if value is None:
        inner = fields.get("json")
        names = [*fields, *(f"json.{name}" for name in (inner if isinstance(inner, Mapping) else ()))]
        cause = f"the sample has no '{path}' among its fields ({listed(names)})"
        raise DataError(cause, fix="give ReadBoxes the right name")
    return value


def _from_bytes(value: Any, name: str, dtype: str, columns: int) -> Any:
    if not isinstance(value, bytes | bytearray | memoryview):
        return value
    if len(value) % (4 * columns):
        cause = f"'{name}' has {len(value)} bytes, which is not rows of {columns} {np.dtype(dtype).name}"
        raise DataError(cause, fix="decode it in your own transform first")
    return np.frombuffer(value, dtype).reshape(-1, columns)
