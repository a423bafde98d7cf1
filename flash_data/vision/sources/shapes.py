"""The shapes that people draw in labelling tools, as boxes and as COCO's masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flash_data.augment.masks import Mask, drawn
from flash_data.codecs.masks import to_runs

_ELLIPSE_POINTS = 64


class Shape(NamedTuple):
    """`box` is xyxy. It is None for what encloses nothing, and `kind` is then the tool's word for that."""

    kind: str  # or else "box", "rotated box" or "outline"
    box: tuple[float, ...] | None = None
    mask: Any = None  # a flat ring, or a run-length code


def box(*corners: Any) -> Shape:
    """Around points x, y, x, y and so on, in any order."""
    numbers = list(map(float, corners))
    if not all(abs(number) < 1 << 31 for number in numbers):
        raise ValueError(f"{numbers!s:.80} are not coordinates")
    xs, ys = numbers[::2], numbers[1::2]
    return Shape("box", (min(xs), min(ys), max(xs), max(ys)))


def sized_box(x: Any, y: Any, width: Any, height: Any, *, centred: bool = False) -> Shape:
    width, height = float(width), float(height)
    left, top = float(x) - centred * width / 2, float(y) - centred * height / 2
    return box(left, top, left + width, top + height)


def polygon(points: Any, kind: str = "outline") -> Shape:
    ring = np.array(points, np.float64).reshape(len(points), 2).ravel()
    if len(points) < 3:
        return Shape(f"polygon of {len(points)} points")
    return Shape(kind, box(*ring.tolist()).box, ring)


def ellipse(x: Any, y: Any, x_radius: Any, y_radius: Any, angle: Any = 0) -> Shape:
    """`angle` is in radians, clockwise."""
    steps = np.linspace(0, 2 * math.pi, _ELLIPSE_POINTS, endpoint=False)
    points = float(x_radius) * np.cos(steps) + 1j * float(y_radius) * np.sin(steps)
    return polygon(_turned(points, complex(float(x), float(y)), float(angle)))


def rotated(shape: Shape, angle: float) -> Shape:
    """A box, turned about its centre."""
    points = np.array(_corners(shape), np.float64).view(np.complex128)
    return polygon(_turned(points - points.mean(), points.mean(), angle), "rotated box")


def _turned(points: np.ndarray, centre: complex, angle: float) -> np.ndarray:
    moved = points * np.exp(1j * angle) + centre
    return np.stack([moved.real, moved.imag], 1).round(3)


def _corners(shape: Shape) -> list[float]:
    assert shape.box is not None
    left, top, right, bottom = shape.box
    return [left, top, right, top, right, bottom, left, bottom]


def patch(pixels: np.ndarray, left: int, top: int, width: int, height: int) -> Shape:
    """Pixels at this place on an image of this size. Its runs are found without drawing the whole image."""
    pixels = pixels[max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)] > 0
    columns, rows = np.nonzero(np.diff(pixels.T, axis=1, prepend=False, append=False))
    if not len(rows):
        return Shape("mask without a pixel on its image")
    columns, rows = columns + max(0, left), rows + max(0, top)
    runs = np.diff(columns * height + rows, prepend=0, append=width * height)
    around = box(columns[0], rows.min(), columns[-1] + 1, rows.max()).box
    return Shape("outline", around, {"size": [height, width], "counts": runs.tolist()})


def joined_box(parts: Sequence[Shape]) -> tuple[float, ...] | None:
    return parts[0].box if len(parts) == 1 else box(*(side for part in parts for side in part.box or ())).box


def joined_mask(parts: Sequence[Shape]) -> Any:
    """The outlines of one object. If it has none, its boxes are filled."""
    masks = [part.mask for part in parts if part.mask is not None] or list(map(_corners, parts))
    masks = [mask if isinstance(mask, dict) else [np.asarray(mask).tolist()] for mask in masks]
    code = next((mask for mask in masks if isinstance(mask, dict)), None)
    if code is None:
        return [rings[0] for rings in masks]
    if len(masks) == 1:
        return code
    height, width = code["size"]
    pixels = drawn([Mask.of(mask, width, height) for mask in masks], width, height).max(0)
    return {"size": code["size"], "counts": to_runs(pixels).tolist()}
