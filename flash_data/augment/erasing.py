"""Random erasing, as torchvision and timm define it, on a batch that is on its device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from flash_data.augment.choice import uniforms
from flash_data.augment.scale import LEVELS, ImageState, Scale, array_of, beside, rescaling
from flash_data.augment.translate import TORCHVISION, is_stock

_TRIALS = 10


@dataclass
class Erasing:
    """Fills random boxes of each image.

    Attributes:
        areas: The least and greatest share of the image, which the boxes divide among them.
        aspects: The least and greatest height over width.
        counts: The least and greatest number of boxes.
        value: For each channel, or normal noise that is drawn for each "pixel" or "channel".
        scale: That of the value.
    """

    probability: float
    areas: Sequence[float]
    aspects: Sequence[float]
    counts: tuple[int, int]
    value: Sequence[float] | Literal["pixel", "channel"]
    scale: Scale

    def boxes(self, height: int, width: int, seeds: np.ndarray) -> np.ndarray:
        """[N, 5]: each box's sample, top, left, height and width."""
        fewest, most = self.counts
        smallest, largest = self.areas
        flat, tall = self.aspects
        first = uniforms(seeds, 2)
        rows = np.flatnonzero(first[:, 0] < self.probability)
        counts = fewest + np.floor(first[rows, 1:] * (most - fewest + 1))
        draws = uniforms(~seeds[rows], most * _TRIALS * 4).reshape(len(rows), most, _TRIALS, 4)
        share = smallest + draws[..., 0] * (largest - smallest)
        area = share * (height * width) / counts[:, :, None].clip(1)
        aspect = flat * (tall / flat) ** draws[..., 1]
        sides = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], 3)))
        fits = (sides < (height, width)).all(3)
        sample, box = np.nonzero(fits.any(2) & (np.arange(most) < counts))
        found = sample, box, fits[sample, box].argmax(1)
        corners = np.floor(draws[found][:, 2:] * ((height, width) - sides[found] + 1))
        return np.column_stack([rows[sample], corners, sides[found]]).astype(np.int64)

    def patches(
        self, boxes: np.ndarray, images: torch.Tensor, scale: Scale, seeds: np.ndarray
    ) -> Iterator[Any]:
        """The floats on this scale that fill each of the boxes of these [B, C, H, W] images."""
        channels = images.shape[1]
        spread, offset = map(array_of, rescaling(self.scale, scale, channels, images.device))
        if not isinstance(self.value, str):
            patch = beside(np.array(self.value, np.float32).reshape(-1, 1, 1), spread) / spread + offset
        generator = torch.Generator(images.device)
        previous = None
        for sample, _, _, rows, columns in boxes.tolist():
            if isinstance(self.value, str):
                if sample != previous:
                    generator.manual_seed(int(seeds[sample]))
                    previous = sample
                shape = (channels, rows, columns) if self.value == "pixel" else (channels, 1, 1)
                patch = array_of(torch.randn(shape, generator=generator, device=images.device))
                patch = patch if self.scale == scale else patch / spread + offset
            yield patch


def erasing_of(step: Any, state: ImageState) -> Erasing | None:
    """None for any other step, and for noise in uint8, which wraps around."""
    scale = state.scale or LEVELS
    value: Any
    if is_stock(step, TORCHVISION, "RandomErasing"):
        is_noise = step.value is None or isinstance(step.value, str)
        value = "pixel" if is_noise else np.ravel(step.value).tolist()
        found = Erasing(step.p, step.scale, step.ratio, (1, 1), value, scale)
    elif is_stock(step, "timm.data.random_erasing", "RandomErasing"):
        areas, aspects = (step.min_area, step.max_area), np.exp(step.log_aspect_ratio).tolist()
        value = "pixel" if step.per_pixel else "channel" if step.rand_color else [0.0]
        found = Erasing(step.probability, areas, aspects, (step.min_count, step.max_count), value, scale)
    else:
        return None
    if isinstance(found.value, str):
        return None if state.scale is None else found
    return found if len(found.value) in (1, state.channels) else None
