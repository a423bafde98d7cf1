"""Pictures of images with their boxes, masks, keypoints and class names."""

from __future__ import annotations

import colorsys
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

MOST_TILES = 16
_TILE_SIDE = 256
_GAP = 4
_DOT = 3
_MOST_CLASSES = 64
_GOLDEN_RATIO = 0.618034


def class_name(label: Any, classes: Sequence[str] | None) -> str:
    known = classes is not None and isinstance(label, int) and 0 <= label < len(classes)
    return str(classes[label]) if classes is not None and known and classes[label] else str(label)


def draw_tile(
    pixels: np.ndarray,
    boxes: Any = (),
    labels: Any = (),
    classes: Sequence[str] | None = None,
    caption: str | None = None,
    *,
    masks: Iterable[np.ndarray] = (),
    keypoints: Iterable[np.ndarray] = (),
) -> Image.Image:
    """One uint8 [H, W, 3] image at a size that can be read, with xyxy boxes (arrays, tensors or lists).

    A mask is tinted as its box. Each keypoint has its number's colour, and a hidden one is hollow.
    """
    zoom = _TILE_SIDE / max(pixels.shape[:2])
    size = max(1, round(pixels.shape[1] * zoom)), max(1, round(pixels.shape[0] * zoom))
    resampling = Image.Resampling.NEAREST if zoom > 1 else Image.Resampling.BILINEAR
    tile = Image.fromarray(pixels).convert("RGB").resize(size, resampling)
    for mask, label in zip(masks, labels, strict=False):
        _tint(tile, mask, int(label))
    pen = ImageDraw.Draw(tile)
    for box, label in zip(boxes, labels, strict=True):
        left, top, right, bottom = (float(value) * zoom for value in box)
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=_color(int(label)), width=2)
        _write(pen, (left + 1, max(0, top - 12)), class_name(int(label), classes), _color(int(label)))
    for points in keypoints:
        for number, (x, y, visibility) in enumerate(points.tolist()):
            if visibility > 0:
                dot = (x * zoom - _DOT, y * zoom - _DOT, x * zoom + _DOT, y * zoom + _DOT)
                pen.ellipse(dot, *((_color(number), "black") if visibility > 1 else (None, _color(number))))
    if caption is not None:
        _write(pen, (2, 1), caption, (255, 255, 255))
    return tile


def draw_label_map(
    pixels: np.ndarray, ids: np.ndarray, ignore_index: int, classes: Sequence[str] | None
) -> Image.Image:
    """The image with each class tinted and named. Ignored pixels keep their own colour."""
    tile = draw_tile(pixels)
    ids = np.asarray(Image.fromarray(ids.astype(np.int32)).resize(tile.size, Image.Resampling.NEAREST))
    found, counts = np.unique(ids[ids != ignore_index], return_counts=True)
    shown = found[np.argsort(-counts)][:_MOST_CLASSES].tolist()
    for label in shown:
        _tint(tile, ids == label, label)
    for label in shown:
        rows, columns = np.nonzero(ids == label)
        middle = np.hypot(rows - rows.mean(), columns - columns.mean()).argmin()
        _write(
            ImageDraw.Draw(tile), (columns[middle], rows[middle]), class_name(label, classes), _color(label)
        )
    return tile


def _color(number: int) -> tuple[int, int, int]:
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.7, 1))
    return red, green, blue


def _tint(tile: Image.Image, mask: np.ndarray, label: int) -> None:
    tile.paste(_color(label), mask=Image.fromarray((mask > 0) * np.uint8(128)).resize(tile.size))


def _write(
    pen: ImageDraw.ImageDraw, place: tuple[float, float], text: str, ground: tuple[int, int, int]
) -> None:
    pen.rectangle(pen.textbbox(place, text), fill=ground)
    pen.text(place, text, fill=(0, 0, 0))


def draw_grid(tiles: Sequence[Image.Image]) -> Image.Image:
    columns = math.ceil(math.sqrt(len(tiles)))
    width, height = max(tile.width for tile in tiles) + _GAP, max(tile.height for tile in tiles) + _GAP
    grid = Image.new(
        "RGB", (columns * width + _GAP, math.ceil(len(tiles) / columns) * height + _GAP), "silver"
    )
    for index, tile in enumerate(tiles):
        grid.paste(tile, (_GAP + index % columns * width, _GAP + index // columns * height))
    return grid
