"""Ops that cut, resize, mirror and turn. Each only adds to the Placement. Sizes are (width, height)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.op import Place
from flash_data.core.placement import Placement
from flash_data.ops import draws
from flash_data.ops.selective import SelectiveOp
from flash_data.support.randomness import uniforms


class PlacingOp(SelectiveOp):
    kind: ClassVar[str]

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        placement = batch.placement()
        moved = self.move(placement, seeds)
        return batch.placed(moved if chosen is None else placement.where(chosen, moved))

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        raise NotImplementedError

    def explain(self) -> list[tuple[str, Place]]:
        return [(self.kind, self.place)]


def _cropped(placement: Placement, boxes: np.ndarray) -> Placement:
    return placement.cropped(boxes[:, :2], boxes[:, 2:] - boxes[:, :2])


@dataclass
class Crop(PlacingOp):
    """A random part, or the middle. Its size is in pixels, a share of each side, or else the whole."""

    size: tuple[int, int] | float | None
    is_random: bool = True
    padding: int = 0
    kind = "crop"

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        whole = placement.size
        if isinstance(self.size, float):
            size = np.maximum(1, np.rint(whole * self.size))
        else:
            size = whole if self.size is None else np.array(self.size)
        room = whole + 2 * self.padding - size
        if room.min() < 0:
            found = placement.canvases()[room.min(1).argmin()]
            raise ValueError(
                "The crop, {} wide and {} high, is larger than the picture, which is {} x {}.".format(
                    *size, *found
                )
            )
        corners = uniforms(seeds, 2) * (room + 1) if self.is_random else room / 2
        return placement.cropped(np.floor(corners) - self.padding, size)


@dataclass
class AreaCrop(PlacingOp):
    """A random share of the area at a random aspect ratio, as in torchvision's RandomResizedCrop."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    kind = "crop"

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        return _cropped(placement, draws.resized_crops(placement.canvases(), seeds, self.scale, self.ratio))


@dataclass
class CoveringCrop(PlacingOp):
    """The middle that is left by torchvision's `Resize(size / share)` and `CenterCrop(size)`."""

    size: tuple[int, int]
    share: float
    kind, is_random = "crop", False

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        return _cropped(placement, draws.center_crops(placement.size, self.size, self.share))


@dataclass
class Resize(PlacingOp):
    """To `size`. With `keeps_ratio` as large as fits in it, and with `shrinks_only` no larger before."""

    size: tuple[int, int]
    keeps_ratio: bool = False
    shrinks_only: bool = False
    kind, is_random = "resize", False

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        if not self.keeps_ratio:
            return placement.resized(np.array(self.size))
        factors = (self.size / placement.size).min(
            1, keepdims=True, initial=1 if self.shrinks_only else np.inf
        )
        return placement.resized(np.maximum(np.rint(placement.size * factors), 1))


@dataclass
class Stretched(PlacingOp):
    """A crop that is brought back to the size of the whole."""

    crop: PlacingOp
    kind = "crop"

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        return self.crop.move(placement, seeds).resized(placement.size)


@dataclass
class Pad(PlacingOp):
    """To `size`, or else to the batch's largest. The picture lies at the top left, or in the middle."""

    size: tuple[int, int] | None
    fill: int = 0
    centred: bool = False
    kind, is_random = "pad", False

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        size = placement.size.max(0) if self.size is None else np.array(self.size)
        corners = -((size - placement.size) // 2) * self.centred
        return replace(placement.cropped(corners, size), fill=self.fill)


@dataclass
class Flip(PlacingOp):
    """Mirrors along axis 0 left to right, and along axis 1 top to bottom."""

    axis: int = 0
    probability: float = 0.5
    kind = "flip"

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        return placement.flipped(draws.flips(seeds, self.probability), self.axis)


@dataclass
class Rotate(PlacingOp):
    """Anticlockwise about the centre, by an angle from this range."""

    degrees: tuple[float, float]
    kind, defers = "rotate", False  # what an earlier crop has cut off must not turn back into view

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        least, most = self.degrees
        angles, centres = np.radians(least + uniforms(seeds, 1)[:, 0] * (most - least)), placement.size / 2
        turn = np.empty((len(seeds), 2, 3))
        turn[:, 0, 0] = turn[:, 1, 1] = np.cos(angles)
        turn[:, 1, 0] = np.sin(angles)
        turn[:, 0, 1] = -turn[:, 1, 0]
        turn[:, :, 2] = centres - (turn[:, :, :2] * centres[:, None]).sum(2)
        return replace(placement, turn=turn)


@dataclass
class Recolor(PlacingOp):
    """Brightness, contrast, saturation and hue, as one matrix that is applied while the pixels are placed."""

    jitter: tuple[float, ...]
    kind = "color"

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        return replace(placement, colors=draws.colors(seeds, self.jitter))
