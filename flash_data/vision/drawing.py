"""Pictures of images with their boxes and class names."""

from __future__ import annotations

import colorsys
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

MOST_TILES = 16
_TILE_SIDE = 256
_GAP = 4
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
) -> Image.Image:
    """One uint8 [H, W, 3] image at a size that can be read, with xyxy boxes (arrays, tensors or lists)."""
    zoom = _TILE_SIDE / max(pixels.shape[:2])
    size = max(1, round(pixels.shape[1] * zoom)), max(1, round(pixels.shape[0] * zoom))
    resampling = Image.Resampling.NEAREST if zoom > 1 else Image.Resampling.BILINEAR
    tile = Image.fromarray(pixels).convert("RGB").resize(size, resampling)
    pen = ImageDraw.Draw(tile)
    for box, label in zip(boxes, labels, strict=True):
        left, top, right, bottom = (float(value) * zoom for value in box)
        red, green, blue = (
            round(255 * part) for part in colorsys.hsv_to_rgb(int(label) * _GOLDEN_RATIO % 1, 0.7, 1)
        )
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=(red, green, blue), width=2)
        _write(pen, (left + 1, max(0, top - 12)), class_name(int(label), classes), (red, green, blue))
    if caption is not None:
        _write(pen, (2, 1), caption, (255, 255, 255))
    return tile


def _write(
    pen: ImageDraw.ImageDraw, place: tuple[float, float], text: str, ground: tuple[int, int, int]
) -> None:
    pen.rectangle(pen.textbbox(place, text), fill=ground)
    pen.text(place, text, fill=(0, 0, 0))


def draw_grid(tiles: Sequence[Image.Image]) -> Image.Image:
    columns = math.ceil(math.sqrt(len(tiles)))
    width, height = max(tile.width for tile in tiles) + _GAP, max(tile.height for tile in tiles) + _GAP
    grid = Image.new(
        "RGB", (columns * width + _GAP, math.ceil(len(tiles) / columns) * height + _GAP), "white"
    )
    for index, tile in enumerate(tiles):
        grid.paste(tile, (_GAP + index % columns * width, _GAP + index // columns * height))
    return grid
