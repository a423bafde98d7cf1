"""Random transforms of frames. All of a sample's frames move together, and its boxes with them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from flash_data.events import frame_kernels
from flash_data.events.batch import FrameBatch
from flash_data.events.step import Step, between, interval, number, sides, whole
from flash_data.support.built_in import built_in
from flash_data.support.randomness import uniforms


class FrameStep(Step):
    _random = True

    def __call__(self, frames: Any, rng: np.random.Generator | None = None) -> Any:
        """The result for one array or CPU tensor [..., H, W], of the same kind and type."""
        result = self._apply(FrameBatch(np.asarray(frames)[None]), self._seeds(rng)).frames[0]
        return torch.from_numpy(result) if isinstance(frames, torch.Tensor) else result

    def _size_of(self, batch: FrameBatch) -> np.ndarray:
        if batch.frames.ndim < 3 or batch.frames.dtype.kind not in "biuf":
            raise ValueError(f"{type(self).__name__} takes frames [..., H, W]: put it in augment_frames.")
        return np.array(batch.frames.shape[:-3:-1])


def _warped(frames: np.ndarray, maps: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """`maps` [B, 2, 3] take an output pixel's index to a place in the input, in pixel edges."""
    height, width = frames.shape[-2:]
    out = np.empty((*frames.shape[:-2], size[1], size[0]), frames.dtype)
    bits, pixels = f"u{frames.itemsize}", size[0] * size[1]
    old = np.require(frames, requirements=["C", "W"]).view(bits).reshape(len(frames), -1, height * width)
    new = out.view(bits).reshape(len(frames), -1, pixels)
    frame_kernels.warp(old, height, width, maps.reshape(-1, 6), new, size[0], np.empty(pixels, np.int32))
    return out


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

    def _apply(self, batch: FrameBatch, seeds: Any) -> FrameBatch:
        size = self._size_of(batch)
        angles = np.radians(between(self.degrees, uniforms(seeds, 1)[:, 0]))
        maps = np.empty((len(batch), 2, 3))
        maps[:, 0, 0] = maps[:, 1, 1] = np.cos(angles)
        maps[:, 1, 0] = np.sin(angles)
        maps[:, 0, 1] = -maps[:, 1, 0]
        maps[:, :, 2] = size / 2 + (maps[:, :, :2] * (0.5 - size / 2)).sum(2)
        boxes, width_height = batch.boxes, (int(size[0]), int(size[1]))
        if boxes is not None:
            points = boxes.corners[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] - size / 2
            boxes = boxes.enclosing(points @ maps[boxes.owners, :, :2] + size / 2, width_height)
        return replace(batch, frames=_warped(batch.frames, maps, width_height), boxes=boxes)


@built_in
class RandomFrameCrop(FrameStep):
    """Cuts a random part out of frames. With their own size and some padding, it shifts them.

    Args:
        size: (width, height), or one number for both. By default the frames' own.
        padding: Pixels of zeros added to each side first.
    """

    def __init__(self, size: int | tuple[int, int] | None = None, padding: int = 0) -> None:
        self.size = None if size is None else sides("size", size)
        self.padding = whole("padding", padding, 0)

    def _apply(self, batch: FrameBatch, seeds: Any) -> FrameBatch:
        own = self._size_of(batch)
        size = self.size or (int(own[0]), int(own[1]))
        room = own + 2 * self.padding - size
        if room.min() < 0:
            raise ValueError(f"{self!r} is larger than the frames, which are {own[0]} x {own[1]}.")
        corners = np.floor(uniforms(seeds, 2) * (room + 1)) - self.padding
        maps = np.tile(np.eye(2, 3), (len(batch), 1, 1))
        maps[:, :, 2] = corners + 0.5
        boxes = None if batch.boxes is None else batch.boxes.moved(np.ones_like(corners), -corners, size)
        return replace(batch, frames=_warped(batch.frames, maps, size), boxes=boxes)
