"""Random transforms of frames. All of a sample's frames move together, and its boxes with them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.op import Op, run_ops
from flash_data.events.step import Step, has_one_row, interval, number, sides, whole
from flash_data.ops.geometric import Crop, Rotate
from flash_data.support.built_in import built_in


class FrameStep(Step):
    """One of the ops that photos take too."""

    defers = True
    _takes = "frames"
    _random = True

    def __call__(self, frames: Any, rng: np.random.Generator | None = None) -> Any:
        """The result for one array or CPU tensor [..., H, W], of the same kind and type."""
        return super().__call__(frames, rng)

    def _op(self, one_row: bool) -> Op:
        raise NotImplementedError

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        if "events" in batch.columns:
            self._input(batch)  # refuses them
        return run_ops([self._op(has_one_row(batch))], batch, seeds)


@built_in
class RandomRotation(FrameStep):
    """Turns frames about their centre, anticlockwise, by nearest neighbour. Corners are filled with 0.

    A box becomes the box around its turned corners.

    Args:
        degrees: The range to draw the angle from; one number means (-degrees, degrees).
    """

    def __init__(self, degrees: float | tuple[float, float]) -> None:
        both = degrees if isinstance(degrees, list | tuple) else (-number("degrees", degrees, 0), degrees)
        self.degrees = interval("degrees", both)

    def _op(self, one_row: bool) -> Op:
        if one_row:
            raise ValueError("RandomRotation cannot turn a sensor of height 1. RandomFrameCrop shifts it.")
        return Rotate(self.degrees)


@built_in
class RandomFrameCrop(FrameStep):
    """Cuts a random part out of frames. With their own size and some padding, it shifts them.

    Args:
        size: (width, height), or one number for both. By default the frames' own.
        padding: Pixels of zeros added to each side first. A sensor of height 1 gets none above and below.
    """

    def __init__(self, size: int | tuple[int, int] | None = None, padding: int = 0) -> None:
        self.size = None if size is None else sides("size", size)
        self.padding = whole("padding", padding, 0)

    def _op(self, one_row: bool) -> Op:
        if one_row:
            return _AlongRow(Crop(self.size and (self.size[0], 1), padding=self.padding))
        return Crop(self.size, padding=self.padding)


class _AlongRow(Op):
    """A crop that leaves y as it is."""

    place, defers = "native", True

    def __init__(self, crop: Crop) -> None:
        self._crop = crop

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        before = batch.placement()
        after, is_x = self._crop.move(before, seeds), np.array([True, False])
        shift, view = np.where(is_x, after.shift, before.shift), np.where(is_x, after.view, before.view)
        return batch.placed(replace(after, shift=shift, view=view))
