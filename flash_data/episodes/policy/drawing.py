"""A picture of some windows: each one's frames beside the curves of its actions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.augment.recipe import ToFloat
from flash_data.episodes.schema import DATASET_INDEX, is_like_frames
from flash_data.episodes.statistics.normalize import Normalizer
from flash_data.preview import drawing

_PLOTS = 2
_CAPTIONED = ("episode_index", "frame_index", "task")


def draw_windows(batch: Mapping[str, Any], normalizer: Normalizer, to_float: ToFloat) -> Image.Image | None:
    """Steps that are padding have a red frame or background."""
    tensors = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
    floats = {
        name: normalizer.unscaled(name, value, batch.get(DATASET_INDEX)).float().cpu()
        for name, value in tensors.items()
        if value.is_floating_point()
    }
    known = {name for name, feature in normalizer.fields.items() if feature.is_camera}
    cameras = [name for name, value in floats.items() if name in known or _are_frames(value)]
    plotted = [name for name in floats if name not in cameras and f"{name}_is_pad" in tensors]
    plotted = sorted(plotted or {"action"} & floats.keys(), key=lambda name: "action" not in name)[:_PLOTS]
    if not cameras and not plotted:
        return None

    def pads(name: str, sample: int) -> np.ndarray:
        is_pad = tensors.get(f"{name}_is_pad")
        return np.zeros(1, bool) if is_pad is None else is_pad[sample].cpu().numpy()

    def strip(name: str, sample: int) -> Image.Image:
        frames = floats[name][sample].reshape(-1, *floats[name].shape[-3:])
        levels = np.stack([to_float.levels(frame) for frame in frames])
        return drawing.draw_strip(levels, np.resize(pads(name, sample), len(frames)))

    def curves(name: str, sample: int) -> Image.Image:
        is_pad = pads(name, sample)
        return drawing.draw_curves(floats[name][sample].reshape(len(is_pad), -1).numpy(), name, is_pad)

    rows = []
    for sample in range(min(drawing.MOST_STRIPS, len(floats[(cameras or plotted)[0]]))):
        parts = [drawing.stacked([strip(name, sample) for name in cameras])] if cameras else []
        row = drawing.beside(parts + [curves(name, sample) for name in plotted])
        caption = ", ".join(f"{name} {batch[name][sample]}" for name in _CAPTIONED if name in batch)
        rows += [drawing.draw_text(caption, row.width), row]
    return drawing.stacked(rows)


def _are_frames(value: torch.Tensor) -> bool:
    return is_like_frames(value[0]) and value.shape[-3] == 3
