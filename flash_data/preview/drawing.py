"""The drawing kit: images with their targets, strips of frames, curves and text, and ways to join them."""

from __future__ import annotations

import colorsys
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

if TYPE_CHECKING:
    import torch

    Array = np.ndarray | torch.Tensor

MOST_TILES = 16
MOST_STRIPS = 4
TILE_SIDE = 256
_FRAME_SIDE = TILE_SIDE // 2
_MOST_FRAMES = 6
_MOST_CURVES = 64
_MOST_CLASSES = 64
_LONGEST_TEXT = 200
_GAP = 4
_DOT = 3
_LINE = 14
_GOLDEN_RATIO = 0.618034
_PADDING = (255, 214, 214)

Color = tuple[int, int, int]


def class_name(label: object, classes: Sequence[str] | None) -> str:
    if classes is not None and isinstance(label, int) and 0 <= label < len(classes):
        return str(classes[label] or label)
    return str(label)


def color_of(number: int, brightness: float = 1) -> Color:
    shares = colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.7, brightness)
    red, green, blue = (round(255 * share) for share in shares)
    return red, green, blue


def draw_tile(
    pixels: np.ndarray,
    boxes: Iterable[Array] = (),
    labels: Array | Sequence[int] = (),
    classes: Sequence[str] | None = None,
    caption: str | None = None,
    *,
    masks: Iterable[np.ndarray] = (),
    keypoints: Iterable[np.ndarray] = (),
) -> Image.Image:
    """One uint8 [H, W, 3] image at a size that can be read, with xyxy boxes.

    A mask is tinted as its box. Each keypoint has its number's colour, and a hidden one is hollow.
    """
    zoom = TILE_SIDE / max(pixels.shape[:2])
    tile = _zoomed(pixels, zoom)
    numbers = [int(label) for label in labels]
    for mask, label in zip(masks, numbers, strict=False):
        _tint(tile, mask, label)
    pen = ImageDraw.Draw(tile)
    for box, label in zip(boxes, numbers, strict=True):
        left, top, right, bottom = (float(value) * zoom for value in box)
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=color_of(label), width=2)
        _write(pen, (left + 1, max(0, top - 12)), class_name(label, classes), color_of(label))
    for points in keypoints:
        for number, (x, y, visibility) in enumerate(points.tolist()):
            dot = (x * zoom - _DOT, y * zoom - _DOT, x * zoom + _DOT, y * zoom + _DOT)
            if visibility > 1:
                pen.ellipse(dot, fill=color_of(number), outline="black")
            elif visibility > 0:
                pen.ellipse(dot, outline=color_of(number))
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
    pen = ImageDraw.Draw(tile)
    for label in shown:
        rows, columns = np.nonzero(ids == label)
        middle = np.hypot(rows - rows.mean(), columns - columns.mean()).argmin()
        _write(pen, (columns[middle], rows[middle]), class_name(label, classes), color_of(label))
    return tile


def draw_strip(frames: np.ndarray, is_pad: np.ndarray | None = None) -> Image.Image:
    """Some evenly spread frames of uint8 [T, H, W, 3], side by side. Those that are padding are edged red."""
    tiles = []
    for step in np.linspace(0, len(frames) - 1, min(_MOST_FRAMES, len(frames))).round().astype(int):
        tile = _zoomed(frames[step], _FRAME_SIDE / max(frames.shape[1:3]))
        if is_pad is not None and is_pad[step]:
            ImageDraw.Draw(tile).rectangle((0, 0, tile.width - 1, tile.height - 1), outline="red", width=2)
        tiles.append(tile)
    return beside(tiles)


def draw_curves(values: np.ndarray, caption: str, is_pad: np.ndarray | None = None) -> Image.Image:
    """A curve for each column of [steps, columns]. Steps that are padding have a red background."""
    width, height = TILE_SIDE, _FRAME_SIDE
    plot = Image.new("RGB", (width, height), (245, 245, 245))
    pen = ImageDraw.Draw(plot)
    if is_pad is not None:
        step_width = width / len(is_pad)
        for step in np.flatnonzero(is_pad).tolist():
            pen.rectangle((step * step_width, 0, (step + 1) * step_width, height), _PADDING)
    stride = max(1, len(values) // (4 * width))
    values = np.nan_to_num(values[::stride, :_MOST_CURVES].astype(np.float64), posinf=0, neginf=0)
    if len(values) == 1:
        values = values.repeat(2, 0)  # a line needs two points
    low, high = values.min(), values.max()
    shares = (values - low) / (high - low or 1)
    xs = (np.arange(len(values)) + 0.5) * width / len(values)
    ys = height - _GAP - shares * (height - _LINE - 2 * _GAP)
    for number, curve in enumerate(ys.T.tolist()):
        pen.line(list(zip(xs.tolist(), curve, strict=True)), color_of(number, 0.75), width=2)
    pen.text((3, 2), f"{caption}  {low:.3g} to {high:.3g}", "black")
    return plot


def draw_text(text: str, width: int) -> Image.Image:
    """One line, cut off at this width."""
    line = Image.new("RGB", (width, _LINE), "white")
    ImageDraw.Draw(line).text((0, 0), " ".join(text[:_LONGEST_TEXT].split()), "black")
    return line


def draw_grid(tiles: Sequence[Image.Image]) -> Image.Image:
    columns = math.ceil(math.sqrt(len(tiles)))
    rows = math.ceil(len(tiles) / columns)
    width = max(tile.width for tile in tiles) + _GAP
    height = max(tile.height for tile in tiles) + _GAP
    grid = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "silver")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        grid.paste(tile, (_GAP + column * width, _GAP + row * height))
    return grid


def beside(parts: Sequence[Image.Image]) -> Image.Image:
    """Left to right."""
    transposed = [part.transpose(Image.Transpose.TRANSPOSE) for part in parts]
    return stacked(transposed).transpose(Image.Transpose.TRANSPOSE)


def stacked(parts: Sequence[Image.Image]) -> Image.Image:
    """Top to bottom."""
    height = sum(part.height + _GAP for part in parts) - _GAP
    page = Image.new("RGB", (max(part.width for part in parts), height), "white")
    top = 0
    for part in parts:
        page.paste(part, (0, top))
        top += part.height + _GAP
    return page


def _zoomed(pixels: np.ndarray, zoom: float) -> Image.Image:
    size = max(1, round(pixels.shape[1] * zoom)), max(1, round(pixels.shape[0] * zoom))
    resampling = Image.Resampling.NEAREST if zoom > 1 else Image.Resampling.BILINEAR
    return Image.fromarray(pixels).convert("RGB").resize(size, resampling)


def _tint(tile: Image.Image, mask: np.ndarray, label: int) -> None:
    tile.paste(color_of(label), mask=Image.fromarray((mask > 0) * np.uint8(128)).resize(tile.size))


def _write(pen: ImageDraw.ImageDraw, place: tuple[float, float], text: str, ground: Color) -> None:
    pen.rectangle(pen.textbbox(place, text), fill=ground)
    pen.text(place, text, fill="black")
