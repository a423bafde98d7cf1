"""Transforms that thin events out pixel by pixel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flash_data.core.batch import Batch
from flash_data.events import kernels
from flash_data.events.columns import Events
from flash_data.events.step import SensorSize, number, sensor_setting, whole
from flash_data.events.transforms import EventStep
from flash_data.support.built_in import built_in
from flash_data.support.randomness import uniforms


@built_in
class Decimation(EventStep):
    """Keeps every `n`th event of each pixel."""

    def __init__(self, n: int) -> None:
        self.n = whole("n", n, 1)

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        width, height, _ = batch.extent()
        seen = np.zeros(width * height, np.int64)
        return batch.rewritten(kernels.decimate, seen, width, self.n, subset=True)


class _PixelDrop(EventStep):
    """Drops whole pixels from events, or sets them to 0 in frames."""

    takes_frames_too = True

    def _dropped(self, frames: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """bool [B, H, W], for frames [B, planes, H, W]."""
        raise NotImplementedError

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        if (frames := batch.columns.get("frames")) is None:
            return super().apply(batch, seeds)
        width, height = frames.sizes()[0].tolist()
        planes = frames.values.reshape(len(frames), -1, height, width)
        kept = planes * ~self._dropped(planes, seeds)[:, None]
        return batch.changed(frames=replace(frames, values=kept.reshape(frames.values.shape)))


@built_in
class DropPixel(_PixelDrop):
    """Drops all events of some pixels, such as hot ones. It also takes frames.

    Args:
        coordinates: The pixels, as (x, y).
        hot_pixel_frequency: Drop the pixels that fire more often than this in a second, on average over the
            slice, or else from the first event to the last. For frames it is the largest count to keep.
    """

    def __init__(
        self, coordinates: Sequence[Sequence[int]] | None = None, hot_pixel_frequency: float | None = None
    ) -> None:
        if coordinates is None and not hot_pixel_frequency:
            raise ValueError("Give DropPixel coordinates or a hot_pixel_frequency.")
        given = np.asarray([] if coordinates is None else coordinates)
        if given.size and (given.shape[1:] != (2,) or given.dtype.kind not in "iu" or given.min() < 0):
            raise ValueError(f"coordinates must be a list of pixels (x, y), not {coordinates!r:.60}.")
        self.coordinates = given.tolist()
        self.hot_pixel_frequency = number("hot_pixel_frequency", hot_pixel_frequency or 0, 0) or None

    def _listed(self, width: int, height: int) -> np.ndarray:
        listed, pixels = np.zeros((height, width), bool), np.array(self.coordinates, np.int64).reshape(-1, 2)
        x, y = pixels[(pixels < (width, height)).all(1)].T
        listed[y, x] = True
        return listed

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        width, height, _ = batch.extent()
        most = np.full(len(batch), np.inf)
        if self.hot_pixel_frequency:
            first, last = batch.span()
            most = (
                self.hot_pixel_frequency
                * (last - first if batch.durations is None else batch.durations)
                * 1e-6
            )
        seen, listed = np.zeros(width * height, np.int64), self._listed(width, height).ravel()
        return batch.rewritten(kernels.drop_pixels, seen, listed, width, most, subset=True)

    def _dropped(self, frames: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        listed = self._listed(frames.shape[3], frames.shape[2])[None]
        return listed | (frames.sum(1) > self.hot_pixel_frequency) if self.hot_pixel_frequency else listed


@built_in
class RandomDropPixel(_PixelDrop):
    """Drops all events of randomly chosen pixels. It also takes frames.

    Args:
        p: Each pixel's probability of being dropped.
        sensor_size: (width, height, polarities). It is not needed.
    """

    _random = True

    def __init__(self, p: float, sensor_size: SensorSize | None = None) -> None:
        self.p = number("p", p, 0, 1)
        self.sensor_size = sensor_setting(sensor_size)

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        return batch.rewritten(kernels.thin_pixels, seeds, float(self.p), subset=True)

    def _dropped(self, frames: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        height, width = frames.shape[2:]
        return uniforms(seeds, height * width).reshape(-1, height, width) < self.p
