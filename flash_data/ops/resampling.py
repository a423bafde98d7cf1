"""Crops, pads and resizes that give torchvision's pixels. Sizes are (width, height).

They add to the Placement as long as that gives the same pixels as doing each in turn.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from flash_data.codecs import images
from flash_data.codecs.edits import Kernel
from flash_data.core.batch import Batch
from flash_data.core.pictures import Pictures
from flash_data.core.placement import Placement
from flash_data.errors import DataError
from flash_data.ops.geometric import PlacingOp
from flash_data.support.randomness import uniforms

Color = tuple[int, int, int]
# A deferred resize leaves a hard edge between picture and padding. From this size on that line is negligible.
LARGE_SIDE = 256


def is_tuned(batch: Batch) -> bool:
    """Whether the C extension will paint it."""
    photos = [column for column in batch.columns.values() if isinstance(column, Pictures)]
    return photos[0].is_tuned() if photos else images.fast_path() is None


def is_scaled(placement: Placement) -> bool:
    return placement.sampling is not None or bool((abs(placement.scale) != 1).any())


def has_other_padding(placement: Placement, fill: Color) -> np.ndarray:
    return placement.padded() & np.atleast_2d(np.not_equal(placement.fill, fill)).any(1)


@dataclass
class Resample(PlacingOp):
    """Subclasses say to which `sizes`.

    Attributes:
        kernels: Each sample draws one of them.
    """

    kernels: tuple[Kernel, ...]
    kind = "resize"

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """From the canvases' [B, 2] widths and heights, those to resize them to."""
        raise NotImplementedError

    def is_large(self) -> bool:
        """Whether its results have sides of about LARGE_SIDE or more."""
        return False

    def needs_settled(self, batch: Batch) -> bool:
        pending = batch.pending
        if pending is None:
            return False
        if pending.is_closed or is_scaled(pending):
            return True
        if max(self.kernels) >= Kernel.NEAREST_PIL:  # ties break towards the left, also in a mirror
            return bool((pending.scale < 0).any() or pending.padded().any())
        return bool(pending.padded().any()) and not (self.is_large() and is_tuned(batch))

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        batch = super().apply_to(batch, seeds, chosen)
        crops_exactly = max(self.kernels) < Kernel.NEAREST_PIL and is_tuned(batch)
        return batch if crops_exactly else batch.placed(replace(batch.placement(), is_closed=True))

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        kernels: int | np.ndarray = self.kernels[0]
        if len(self.kernels) > 1:
            kernels = np.take(self.kernels, (uniforms(~seeds, 1)[:, 0] * len(self.kernels)).astype(int))
        return placement.sampled(kernels).resized(np.maximum(self.sizes(placement.size, seeds), 1))


@dataclass
class ToSize(Resample):
    size: tuple[int, int]

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return np.array(self.size)

    def is_large(self) -> bool:
        return min(self.size) >= LARGE_SIDE


@dataclass
class ToSide(Resample):
    """The shorter side to `shorter`, unless the longer would pass `longest`. Either may be None."""

    shorter: int | None
    longest: int | None

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        short, long = np.sort(sizes, 1).T
        if self.shorter is not None:
            short, long = np.full(len(sizes), self.shorter), np.floor(self.shorter * long / short)
        if self.longest is not None:
            limited = (long > self.longest) | (self.shorter is None)
            short, long = (
                np.where(limited, np.floor(self.longest * short / long), short),
                np.where(limited, self.longest, long),
            )
        return np.where(sizes[:, :1] <= sizes[:, 1:], np.stack([short, long], 1), np.stack([long, short], 1))

    def is_large(self) -> bool:
        return (self.shorter or self.longest or 0) >= LARGE_SIDE


@dataclass
class Reframe(PlacingOp):
    """Subclasses say which `frames` of the canvas to keep. What lies beyond it gets the fill."""

    fill: Color
    kind = "crop"

    def frames(self, sizes: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the canvases' [B, 2] widths and heights, the top left corners and the new sizes."""
        raise NotImplementedError

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        placement = batch.placement()
        whole = placement.size
        corners, sizes = self.frames(whole, seeds)
        if chosen is not None:
            corners, sizes = corners * chosen[:, None], np.where(chosen[:, None], sizes, whole)
        if (sizes < 1).any():
            raise DataError(
                "the image is smaller than the recipe's crop",
                fix="resize it first, or pass pad_if_needed=True",
            )
        pads = ((corners < 0) | (corners + sizes > whole)).any(1)
        if pads.any():
            if (pads & has_other_padding(placement, self.fill)).any():
                batch = batch.settled()
                placement = batch.placement()
            placement = replace(placement, fill=np.where(pads[:, None], self.fill, placement.fill))
        return batch.placed(placement.cropped(np.broadcast_to(corners, whole.shape), sizes))


@dataclass
class Border(Reframe):
    """Adds `padding`: left, top, right and bottom."""

    padding: tuple[int, int, int, int]
    kind = "pad"

    def frames(self, sizes: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return -np.array(self.padding[:2]), sizes + self.padding[:2] + self.padding[2:]


@dataclass
class MiddleFrame(Reframe):
    size: tuple[int, int]

    def frames(self, sizes: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        room = sizes - self.size
        return np.where(room < 0, -(-room // 2), np.rint(room / 2)), np.array(self.size)


@dataclass
class RandomFrame(Reframe):
    """Anywhere in the canvas and its `padding`. With `pads_if_needed`, a smaller canvas lies anywhere."""

    size: tuple[int, int]
    padding: tuple[int, int, int, int]
    pads_if_needed: bool

    def frames(self, sizes: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        room = sizes + self.padding[:2] + self.padding[2:] - self.size
        corners = np.floor(uniforms(seeds, 2) * (abs(room) + 1)) + np.minimum(room, 0) - self.padding[:2]
        return corners, np.where((room >= 0) | self.pads_if_needed, self.size, 0)
