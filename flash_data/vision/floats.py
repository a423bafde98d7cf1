"""Carries out plans for images that the user's own code has already turned into floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from flash_data.codecs import images


def render(
    pixels: Sequence[Any],
    plans: np.ndarray,
    colors: np.ndarray | None,
    canvas: tuple[int, int] | None,
    fill: int,
) -> Any:
    """As `codecs.images.render`, but to float32. Any uint8 images among them are scaled to [0, 1]."""
    placed = [
        _one(image, plan, None if colors is None else colors[index])
        for index, (image, plan) in enumerate(zip(pixels, plans, strict=True))
    ]
    if canvas is None:
        return placed
    batch = torch.full((len(placed), 3, *canvas), fill / 255, dtype=torch.float32)
    for out, image, (x, y) in zip(
        batch, placed, plans[:, images.X : images.Y + 1].astype(int).tolist(), strict=True
    ):
        out[:, y : y + image.shape[1], x : x + image.shape[2]] = image
    return batch


def _one(pixels: Any, plan: np.ndarray, color: np.ndarray | None) -> torch.Tensor:
    if not isinstance(pixels, np.ndarray) or pixels.dtype == np.uint8:
        pixels = images.decode(pixels) / np.float32(255)
    left, top, right, bottom, _, _, width, height, flip = np.rint(plan).astype(int).tolist()
    left, top = min(left, pixels.shape[1] - 1), min(top, pixels.shape[0] - 1)
    crop = pixels[top : max(bottom, top + 1), left : max(right, left + 1), :3]
    image = torch.from_numpy(crop.transpose(2, 0, 1).copy()).expand(3, -1, -1)
    in_unit_range = color is not None and image.min() >= 0 and image.max() <= 1
    if image.shape[1:] != (height, width):
        image = torch.nn.functional.interpolate(
            image[None], (height, width), mode="bilinear", antialias=True
        )[0]
    if color is not None:
        matrix = torch.from_numpy(color)
        image = torch.einsum("ij,jhw->ihw", matrix[:, :3], image) + matrix[:, 3, None, None] / 255
        image = image.clamp(0, 1) if in_unit_range else image
    return image.flip(2) if flip else image.contiguous()
