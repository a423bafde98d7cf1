"""A picture of some windows: each one's frames beside the curves of its actions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from flash_data.preview import drawing

SAMPLES = drawing.MOST_STRIPS
_PLOTS = 2
_SMALLEST_FRAME = 8  # below this, three steps of a matrix are the likelier reading
_CAPTIONED = ("episode_index", "frame_index", "task")


def draw_windows(batch: Mapping[str, Any]) -> Image.Image | None:
    """Frames are floats from 0 to 1. Steps that are padding have a red frame or background."""
    arrays = {name: value for name, value in batch.items() if isinstance(value, np.ndarray)}
    floats = {name: value for name, value in arrays.items() if value.dtype.kind == "f"}
    cameras = [name for name, value in floats.items() if _are_frames(value)]
    plotted = [name for name in floats if name not in cameras and f"{name}_is_pad" in arrays]
    plotted = sorted(plotted or {"action"} & floats.keys(), key=lambda name: "action" not in name)[:_PLOTS]
    if not cameras and not plotted:
        return None

    def pads(name: str, sample: int) -> np.ndarray:
        return arrays[f"{name}_is_pad"][sample] if f"{name}_is_pad" in arrays else np.zeros(1, bool)

    def strip(name: str, sample: int) -> Image.Image:
        is_pad = pads(name, sample)
        frames = floats[name][sample].reshape(len(is_pad), *floats[name].shape[-3:])
        levels = np.rint(frames.clip(0, 1) * 255).astype(np.uint8)
        return drawing.draw_strip(levels.transpose(0, 2, 3, 1), is_pad)

    def curves(name: str, sample: int) -> Image.Image:
        is_pad = pads(name, sample)
        return drawing.draw_curves(floats[name][sample].reshape(len(is_pad), -1), name, is_pad)

    rows = []
    for sample in range(min(SAMPLES, len(floats[(cameras or plotted)[0]]))):
        parts = [drawing.stacked([strip(name, sample) for name in cameras])] if cameras else []
        row = drawing.beside(parts + [curves(name, sample) for name in plotted])
        caption = ", ".join(f"{name} {batch[name][sample]}" for name in _CAPTIONED if name in batch)
        rows += [drawing.draw_text(caption, row.width), row]
    return drawing.stacked(rows)


def _are_frames(value: np.ndarray) -> bool:
    return value.ndim in (4, 5) and value.shape[-3] == 3 and min(value.shape[-2:]) >= _SMALLEST_FRAME
