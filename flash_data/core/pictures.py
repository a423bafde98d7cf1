"""Pictures: a column of photos, which stay encoded until it is known which of their pixels are needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from flash_data.codecs import images
from flash_data.core.columns import Picture
from flash_data.core.info import Place
from flash_data.core.placement import Placement
from flash_data.support import buffers
from flash_data.support.counters import timed

Painted = torch.Tensor | list[torch.Tensor]


def image_place() -> Place:
    return "native" if images.fast_path() is None else "python"


@dataclass(eq=False)
class Painter:
    """Decodes, crops, resizes, mirrors and recolours images, in one call that releases the GIL.

    Attributes:
        stacks: Give one tensor [B, 3, H, W] where all canvases are alike, and not a list.
        pinned_for: The CUDA device for which to pin that tensor.
    """

    stacks: bool = False
    pinned_for: str | None = None
    place: Place = field(default_factory=image_place)

    def __call__(self, pixels: Sequence[Any], placement: Placement) -> Painted:
        shapes = placement.canvases()[:, ::-1]
        stacks = self.stacks and bool((shapes == shapes[0]).all())
        if any(type(image) is np.ndarray and image.dtype != np.uint8 for image in pixels):
            painted = _paint_floats(pixels, placement)
            return torch.stack(painted) if stacks else painted
        out: Any = (
            self._allocate((len(pixels), 3, *shapes[0].tolist()))
            if stacks
            else [np.empty((3, *shape), np.uint8) for shape in shapes.tolist()]
        )
        target = out.numpy() if isinstance(out, torch.Tensor) else out
        images.render(pixels, placement.plans(), target, colors=placement.colors, fill=placement.fill)
        return out if stacks else [torch.from_numpy(array) for array in out]

    def _allocate(self, shape: tuple[int, ...]) -> torch.Tensor:
        if self.pinned_for is not None:
            with torch.cuda.device(self.pinned_for):  # or this thread would open a context on GPU 0
                return torch.empty(shape, dtype=torch.uint8, pin_memory=True)
        return torch.from_numpy(buffers.for_batch(shape) if shape[0] > 1 else np.empty(shape, np.uint8))


@dataclass
class Pictures(Picture):
    """Once it is settled, `pictures[i]` is a [3, H, W] tensor: uint8, or float32 if the source gave floats.

    Attributes:
        stored: What `codecs.images` reads, or float32 arrays [H, W, C], until they are `painted`.
        stored_sizes: [B, 2], their widths and heights.
    """

    stored: Sequence[Any]
    stored_sizes: np.ndarray
    painted: Painted | None = None
    painter: Painter = field(default_factory=Painter)

    @classmethod
    def of(cls, pixels: Sequence[Any]) -> Pictures:
        return cls(pixels, images.sizes(pixels))

    @property
    def is_lazy(self) -> bool:  # type: ignore[override]
        return self.painted is None

    def __getitem__(self, sample: int) -> torch.Tensor:
        if self.painted is None:
            raise TypeError("An op that reads pixels must not set `defers`.")
        return self.painted[sample]

    def sizes(self) -> np.ndarray:
        return self.stored_sizes

    def moved(self, placement: Placement) -> Self:
        pixels = self.stored
        if self.painted is not None:
            pixels = [picture.numpy().transpose(1, 2, 0) for picture in self.painted]
        if placement.turn is not None:
            pixels = list(map(turned, pixels, placement.turn))
        with timed("decode"):
            painted = self.painter(pixels, placement)
        for sample in np.flatnonzero(placement.scale[:, 1] < 0).tolist():
            top, bottom = np.rint(placement.view[sample, :, 1]).astype(int).tolist()
            painted[sample][:, top:bottom] = painted[sample][:, top:bottom].flip(1)
        return replace(self, stored=(), stored_sizes=placement.canvases(), painted=painted)


def turned(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """[H, W, C] by nearest neighbour. `matrix` leads from the result to `pixels`; what lies outside is 0."""
    height, width = pixels.shape[:2]
    rows, columns = np.ogrid[0.5:height, 0.5:width]
    x, y = (np.floor(a * columns + b * rows + c).astype(np.int64) for a, b, c in matrix)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return pixels[y * inside, x * inside] * inside[:, :, None]


def _paint_floats(pixels: Sequence[Any], placement: Placement) -> list[torch.Tensor]:
    """For images that the user's own code has turned into floats. Any others are scaled to [0, 1]."""
    painted = []
    for sample, plan in enumerate(np.rint(placement.plans()).astype(int).tolist()):
        left, top, right, bottom, x, y, width, height, flip = plan
        array = pixels[sample]
        if not isinstance(array, np.ndarray) or array.dtype == np.uint8:
            array = images.decode(array) / np.float32(255)
        left, top = min(left, array.shape[1] - 1), min(top, array.shape[0] - 1)
        crop = array[top : max(bottom, top + 1), left : max(right, left + 1), :3]
        image = torch.from_numpy(crop.transpose(2, 0, 1).copy()).expand(3, -1, -1)
        in_unit_range = placement.colors is not None and image.min() >= 0 and image.max() <= 1
        if image.shape[1:] != (height, width):
            image = torch.nn.functional.interpolate(
                image[None], (height, width), mode="bilinear", antialias=True
            )[0]
        if placement.colors is not None:
            matrix = torch.from_numpy(placement.colors[sample])
            image = torch.einsum("ij,jhw->ihw", matrix[:, :3], image) + matrix[:, 3, None, None] / 255
            image = image.clamp(0, 1) if in_unit_range else image
        canvas = torch.full(
            (3, *placement.canvases()[sample, ::-1].tolist()), placement.fill / 255, dtype=torch.float32
        )
        canvas[:, y : y + height, x : x + width] = image.flip(2) if flip else image
        painted.append(canvas)
    return painted
