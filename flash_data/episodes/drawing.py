"""A picture of some windows: each one's frames beside the curves of its actions."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

SAMPLES, _STEPS, _PLOTS, _CURVES = 4, 6, 2, 64
_SIDE, _PLOT_WIDTH, _CAPTION, _GAP = 112, 240, 16, 6
_SMALLEST_FRAME = 8  # below this, three steps of a matrix are the likelier reading
_INK, _PAD = (30, 30, 30), (255, 214, 214)


def draw_windows(batch: Mapping[str, Any]) -> Image.Image | None:
    """Frames are floats from 0 to 1. Steps that are padding have a red frame or background."""
    arrays = {name: value for name, value in batch.items() if isinstance(value, np.ndarray)}
    floats = {name: value for name, value in arrays.items() if value.dtype.kind == "f"}
    cameras = [name for name, value in floats.items() if _are_frames(value)]
    plotted = [name for name in floats if name not in cameras and f"{name}_is_pad" in arrays]
    plotted = sorted(plotted or {"action"} & floats.keys(), key=lambda name: "action" not in name)[:_PLOTS]
    if not cameras and not plotted:
        return None

    def window(name: str, sample: int) -> tuple[np.ndarray, np.ndarray]:
        pads = arrays[f"{name}_is_pad"][sample] if f"{name}_is_pad" in arrays else np.zeros(1, bool)
        values = floats[name][sample]
        return values.reshape(len(pads), *(values.shape[-3:] if name in cameras else (-1,))), pads

    rows = []
    for sample in range(min(SAMPLES, len(floats[(cameras or plotted)[0]]))):
        strips = [_strip(*window(name, sample)) for name in cameras]
        parts = [_joined(strips, across=False)] if strips else []
        row = _joined(parts + [_plot(name, *window(name, sample)) for name in plotted], across=True)
        caption = Image.new("RGB", (row.width, _CAPTION), "white")
        words = [
            f"{name} {batch[name][sample]}"
            for name in ("episode_index", "frame_index", "task")
            if name in batch
        ]
        ImageDraw.Draw(caption).text((0, 3), " ".join("   ".join(words).splitlines())[:200], _INK)
        rows += [caption, row]
    return _joined(rows, across=False)


def _are_frames(value: np.ndarray) -> bool:
    return value.ndim in (4, 5) and value.shape[-3] == 3 and min(value.shape[-2:]) >= _SMALLEST_FRAME


def _joined(parts: list[Image.Image], across: bool) -> Image.Image:
    widths, heights = zip(*(part.size for part in parts), strict=True)
    gaps = _GAP * (len(parts) - 1)
    size = (sum(widths) + gaps, max(heights)) if across else (max(widths), sum(heights) + gaps)
    picture, place = Image.new("RGB", size, "white"), 0
    for part in parts:
        picture.paste(part, (place, 0) if across else (0, place))
        place += _GAP + (part.width if across else part.height)
    return picture


def _strip(frames: np.ndarray, pads: np.ndarray) -> Image.Image:
    tiles = []
    for step in np.linspace(0, len(frames) - 1, min(_STEPS, len(frames))).round().astype(int):
        tile = Image.fromarray(np.rint(frames[step].clip(0, 1) * 255).astype(np.uint8).transpose(1, 2, 0))
        tile = tile.resize((max(1, _SIDE * tile.width // tile.height), _SIDE))
        if pads[step]:
            ImageDraw.Draw(tile).rectangle((0, 0, tile.width - 1, _SIDE - 1), outline="red", width=2)
        tiles.append(tile)
    return _joined(tiles, across=True)


def _plot(name: str, values: np.ndarray, pads: np.ndarray) -> Image.Image:
    plot = Image.new("RGB", (_PLOT_WIDTH, _SIDE), (245, 245, 245))
    pen = ImageDraw.Draw(plot)
    values = np.nan_to_num(values[:, :_CURVES].astype(np.float64), posinf=0, neginf=0)
    low, high, stride = values.min(), values.max(), _PLOT_WIDTH / len(values)
    for step in np.flatnonzero(pads).tolist():
        pen.rectangle((step * stride, 0, (step + 1) * stride, _SIDE), _PAD)
    heights = _SIDE - 4 - (values - low) / (high - low or 1) * (_SIDE - _CAPTION - 6)
    for number, curve in enumerate(heights.T.tolist()):
        red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.8, 0.75))
        points = [((step + 0.5) * stride, height) for step, height in enumerate(curve)]
        pen.line(
            points if len(points) > 1 else [(0, curve[0]), (_PLOT_WIDTH, curve[0])], (red, green, blue), 2
        )
    pen.text((3, 2), f"{name}  {low:.3g} to {high:.3g}", _INK)
    return plot
