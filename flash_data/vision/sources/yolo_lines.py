"""The lines of a YOLO text file: boxes, outlines and poses."""

from __future__ import annotations

import re
from itertools import islice
from typing import NamedTuple

import numpy as np

from flash_data.augment.objects import MOST_OBJECTS
from flash_data.errors import DataError
from flash_data.vision.sources.files import lines_of
from flash_data.vision.sources.yolo_description import MOST_CLASSES, Description

YOLO_LINE = re.compile(rb"(?m)^\W{0,3}\d+(\.0*)?([ \t]+[-+.,\deE]+){4,}\s*$")
_BOX_COLUMNS = (4, 5)  # a fifth is a confidence
_FEWEST_RING_COLUMNS = 6
_FARTHEST = 2  # coordinates may hang over the edge, but values this large are pixels
_VISIBLE = 2
_SLACK = 0.05  # how far a keypoint may lie outside its box, in shares of the image


class Objects(NamedTuple):
    """In shares of the image. `rings` has None for an object that was given as a box."""

    lines: list[int]
    labels: np.ndarray
    boxes: np.ndarray
    rings: list[np.ndarray | None]
    keypoints: np.ndarray | None


def read_objects(data: bytes, file: str, description: Description) -> Objects:
    """Raises DataError, which names the line."""
    lines, labels, boxes, rings, points = [], [], [], [], []
    listed = list(islice(lines_of(data, file), MOST_OBJECTS + 1))
    if len(listed) > MOST_OBJECTS:
        cause = f"it has more objects than the limit of {MOST_OBJECTS:,}"
        raise DataError(cause, file=file, fix="correct it, or cut the image into tiles")
    for number, line in listed:
        try:
            label, values = _numbers(line, description.classes)
            box, ring, own = _shapes(values, description.points)
        except DataError as error:
            raise DataError(f"line {number} {error.cause}: {line!r:.80}", file=file, fix=error.fix) from None
        lines.append(number)
        labels.append(label)
        boxes.append(box)
        rings.append(ring)
        points.append(own)
    shape = description.points
    keypoints = None if shape is None else np.array(points, np.float64).reshape(-1, shape[0], 3)
    return Objects(lines, np.array(labels, np.int64), np.array(boxes).reshape(-1, 4), rings, keypoints)


def _numbers(line: str, classes: list[str] | None) -> tuple[int, np.ndarray]:
    try:
        numbers = np.array(line.split(), np.float64)
    except ValueError:
        numbers = np.array([np.nan])
    if not np.isfinite(numbers).all():
        fix = "write a class number and then coordinates, with spaces between them and a point in decimals"
        raise DataError("is not all numbers", fix=fix)
    count = MOST_CLASSES if classes is None else len(classes)
    if not numbers[0].is_integer() or not 0 <= numbers[0] < count:
        known = "" if classes is None else f" to {count - 1}"
        raise DataError(f"does not start with a class from 0{known}", fix="correct it, or the list of names")
    return int(numbers[0]), numbers[1:]


def _shapes(
    values: np.ndarray, points: tuple[int, int] | None
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """An object's xyxy box, and its ring or its keypoints."""
    ring = keypoints = None
    if points is not None:
        if len(values) != 4 + points[0] * points[1]:
            cause = f"has {1 + len(values)} values, and a pose has {5 + points[0] * points[1]}"
            raise DataError(cause, fix="correct it, or `kpt_shape`")
        keypoints = values[4:].reshape(points)
        if points[1] == 2:  # a point that was not labelled is written as 0 0, or as negative
            keypoints = np.column_stack([keypoints, _VISIBLE * (keypoints.any(1) & (keypoints >= 0).all(1))])
        keypoints = keypoints * (keypoints[:, 2:] > 0)
    elif _has_visibilities(values) and _VISIBLE in values[6::3]:
        fix = f"write a data.yaml with `names` and `kpt_shape: [{len(values) // 3 - 1}, 3]`"
        raise DataError("is a pose, and no data.yaml states its keypoints", fix=fix)
    elif len(values) >= _FEWEST_RING_COLUMNS and len(values) % 2 == 0:
        ring = values.reshape(-1, 2)
    elif len(values) not in _BOX_COLUMNS:
        cause = f"has {1 + len(values)} values, which is neither a box nor an outline"
        raise DataError(cause, fix="correct it; for poses, state `kpt_shape` in data.yaml")
    places = values[:4] if keypoints is None else np.append(values[:4], keypoints[:, :2])
    if np.abs(places if ring is None else ring).max() > _FARTHEST:
        raise DataError("is not in shares of the image", fix="divide by the image's width and height")
    if ring is not None:
        return np.concatenate([ring.min(0), ring.max(0)]), ring, None
    if values[2:4].min() < 0:
        raise DataError("has a negative width or height", fix="write class, centre x and y, width, height")
    return np.concatenate([values[:2] - values[2:4] / 2, values[:2] + values[2:4] / 2]), None, keypoints


def may_be_pose(ring: np.ndarray) -> bool:
    """Whether these values are also a box and then keypoints within it, with or without visibilities."""
    centre, size, points = ring[0], ring[1], ring[2:]
    is_inside = (np.abs(points - centre) <= size / 2 + _SLACK).all(1) | (points <= 0).all(1)
    return bool(is_inside.all()) or _has_visibilities(ring.ravel())


def _has_visibilities(values: np.ndarray) -> bool:
    return len(values) > 4 and len(values) % 3 == 1 and bool(np.isin(values[6::3], (0, 1, _VISIBLE)).all())


def count_shapes(data: bytes) -> tuple[int, int]:
    """How many lines are boxes, and how many are longer. It is quick, and checks nothing."""
    columns = [len(line.split()) - 1 for line in data.replace(b"\0", b"").splitlines()]
    return sum(count in _BOX_COLUMNS for count in columns), sum(
        count > max(_BOX_COLUMNS) for count in columns
    )
