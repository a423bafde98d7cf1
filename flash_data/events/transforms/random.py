"""Random transforms of events and of frames. Each sample's result depends on its own seed alone."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np

from flash_data.augment.geometry import Crop, Flip, flips
from flash_data.core.batch import Batch
from flash_data.core.columns import offsets_of
from flash_data.events import kernels
from flash_data.events.columns import Events
from flash_data.events.formats.base import EVENT, MAX_SIDE, MAX_TIME, Sensor, join
from flash_data.events.kernels import P_FLIP, T_OFFSET, T_SCALE
from flash_data.events.step import (
    SensorSize,
    Step,
    between,
    has_one_row,
    interval,
    number,
    sensor_setting,
    sides,
    whole,
)
from flash_data.events.transforms.deterministic import (
    EVERYWHERE,
    CenterCrop,
    RewritingStep,
    SensorCrop,
    SpatialStep,
)
from flash_data.support.randomness import hashed, uniforms


class RandomStep(Step):
    _random = True


class RandomCrop(SensorCrop):
    """Keeps a random part of the sensor.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        target_size: (width, height), or one number for both.
    """

    _random = True

    def __init__(
        self, sensor_size: SensorSize | None = None, target_size: int | tuple[int, int] | None = None
    ) -> None:
        self.sensor_size = sensor_setting(sensor_size)
        self.target_size = self._size = sides("target_size", target_size)

    def in_evaluation(self) -> list[Step]:
        return [CenterCrop(self.sensor_size, self._size)]


class _Flip(SpatialStep):
    _random = True
    _axis: int

    def __init__(self, sensor_size: SensorSize | None = None, p: float = 0.5) -> None:
        self.sensor_size = sensor_setting(sensor_size)
        self.p = number("p", p, 0, 1)

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        return Flip(self._axis, self.p).apply(self._on_sensor(batch), seeds)


class RandomFlipLR(_Flip):
    """Mirrors left and right.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        p: The probability.
    """

    _axis = 0


class RandomFlipUD(_Flip):
    """Mirrors top and bottom.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        p: The probability.
    """

    _axis = 1


class RandomFlipPolarity(RandomStep, RewritingStep):
    """Swaps ON and OFF with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = number("p", p, 0, 1)

    def _moves(self, batch: Events, moves: np.ndarray, seeds: np.ndarray) -> None:
        moves[:, P_FLIP] = flips(seeds, self.p)


class RandomTimeReversal(RandomStep, RewritingStep):
    """Plays a sample backwards. Its times then start at 0.

    Args:
        p: The probability.
        flip_polarities: Also swap ON and OFF, as reversed motion would.
    """

    def __init__(self, p: float = 0.5, flip_polarities: bool = True) -> None:
        self.p = number("p", p, 0, 1)
        self.flip_polarities = flip_polarities

    def _moves(self, batch: Events, moves: np.ndarray, seeds: np.ndarray) -> None:
        batch.check()
        backwards = flips(seeds, self.p)
        moves[backwards, T_SCALE] = -1
        moves[backwards, T_OFFSET] = batch.span()[1][backwards]
        moves[backwards, P_FLIP] = self.flip_polarities


class TimeSkew(RewritingStep):
    """Multiplies times and adds an offset. A pair is a range to draw from, which makes it random.

    Args:
        coefficient: The factor.
        offset: Microseconds.
    """

    def __init__(
        self, coefficient: float | tuple[float, float], offset: float | tuple[float, float] = 0
    ) -> None:
        self.coefficient = interval("coefficient", coefficient, 0)
        self.offset = interval("offset", offset, -MAX_TIME, MAX_TIME)
        self._random = self.coefficient[0] != self.coefficient[1] or self.offset[0] != self.offset[1]

    def _moves(self, batch: Events, moves: np.ndarray, seeds: np.ndarray) -> None:
        draws = uniforms(seeds, 2) if self._random else np.zeros((len(batch), 2))
        moves[:, T_SCALE] = between(self.coefficient, draws[:, 0])
        moves[:, T_OFFSET] = between(self.offset, draws[:, 1])


class SpatialJitter(RandomStep):
    """Moves each event by its own normal draw, rounded to a pixel.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        var_x: The variance along x.
        var_y: The variance along y.
        sigma_xy: The covariance.
        clip_outliers: Drop events that leave the sensor. If they stay, making frames is an error.
    """

    def __init__(
        self,
        sensor_size: SensorSize | None = None,
        var_x: float = 1,
        var_y: float = 1,
        sigma_xy: float = 0,
        clip_outliers: bool = True,
    ) -> None:
        self.sensor_size = sensor_setting(sensor_size)
        self.var_x, self.var_y = number("var_x", var_x, 0, MAX_SIDE), number("var_y", var_y, 0, MAX_SIDE)
        largest = math.sqrt(var_x * var_y)
        self.sigma_xy = number("sigma_xy", sigma_xy, -largest, largest)
        self.clip_outliers = clip_outliers

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        limits = np.array(EVERYWHERE)
        if self.clip_outliers:
            sensor = self._checked_sensor(batch)
            limits[:4] = 0, sensor.width, 0, sensor.height
        along_x = math.sqrt(self.var_x)
        shared = self.sigma_xy / along_x if along_x else 0.0
        mix = np.array([[along_x, 0], [shared, math.sqrt(max(self.var_y - shared**2, 0))], [0, 0]])
        known = self._known_sensor(batch.sensor)
        if known is not None and known.height == 1:
            mix[1] = 0
        return replace(batch.rewritten(kernels.jitter, batch.own_seeds(seeds), mix, limits), sensor=known)


class TimeJitter(RandomStep):
    """Moves each event in time by its own normal draw.

    Args:
        std: The standard deviation, in microseconds.
        clip_negative: Drop events that land before t = 0.
        sort_timestamps: Sort afterwards. If not, steps that need sorted times raise an error.
    """

    def __init__(self, std: float, clip_negative: bool = True, sort_timestamps: bool = True) -> None:
        self.std = number("std", std, 0, MAX_TIME)
        self.clip_negative = clip_negative
        self.sort_timestamps = sort_timestamps

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        limits = np.array(EVERYWHERE)
        if self.clip_negative:
            limits[4] = 0
        mix = np.array([[0.0, 0], [0, 0], [self.std, 0]])
        result = batch.rewritten(kernels.jitter, batch.own_seeds(seeds), mix, limits)
        return result.sorted() if self.sort_timestamps else result


class UniformNoise(RandomStep):
    """Adds events all over the sensor, between the first event and the last. An empty sample stays empty.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        n: How many, or a range to draw that from.
    """

    def __init__(self, sensor_size: SensorSize | None = None, n: int | tuple[int, int] | None = None) -> None:
        self.sensor_size = sensor_setting(sensor_size)
        self.n = interval("n", n, 0)

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        sensor = self._checked_sensor(batch, ordered=True)
        counts = between((self.n[0], self.n[1] + 1), uniforms(seeds, 1)[:, 0]).astype(np.int64)
        counts *= batch.counts() > 0
        offsets = offsets_of(counts)
        owners = np.arange(len(batch)).repeat(counts)
        numbers = np.arange(len(owners)) - offsets[owners] + 1
        draws = uniforms(hashed(batch.own_seeds(seeds)[owners], numbers), 4)
        first, last = (times[owners] for times in batch.span())
        noise = np.empty(len(owners), EVENT)
        for column, (field, size) in enumerate(zip("xyp", sensor, strict=True)):
            noise[field] = draws[:, column] * size
        noise["t"] = first + (draws[:, 3] * (last - first + 1)).astype(np.int64)
        added = Events(noise, offsets)
        events = join([part for i in range(len(batch)) for part in (batch[i], added[i])])
        noisy = replace(batch, values=events, offsets=batch.offsets + offsets, sensor=sensor, surveyed=None)
        return noisy.sorted()


class DropEvent(RandomStep):
    """Drops the fraction `p` of the events, chosen at random. A pair is a range to draw it from."""

    def __init__(self, p: float | tuple[float, float]) -> None:
        self.p = interval("p", p, 0, 1)

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        return _thinned(batch, between(self.p, uniforms(seeds, 1)[:, 0]), seeds)


class DropEventByTime(RandomStep):
    """Drops the events of one random interval.

    Args:
        duration_ratio: Its share of the sample's duration, or a range to draw that from.
    """

    def __init__(self, duration_ratio: float | tuple[float, float] = 0.2) -> None:
        self.duration_ratio = interval("duration_ratio", duration_ratio, 0, 1)

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        draws = uniforms(seeds, 2)
        regions = _intervals(batch, between(self.duration_ratio, draws[:, 0]), draws[:, 1])
        return batch.rewritten(kernels.select, regions, False, subset=True)


class DropEventByArea(RandomStep):
    """Drops the events of one random rectangle. Boxes stay, as they do behind any occlusion.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        area_ratio: The share of the sensor's width and of its height, or a range to draw that from.
    """

    def __init__(
        self, sensor_size: SensorSize | None = None, area_ratio: float | tuple[float, float] = 0.2
    ) -> None:
        self.sensor_size = sensor_setting(sensor_size)
        self.area_ratio = interval("area_ratio", area_ratio, 0, 1)

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        sensor, draws = self._checked_sensor(batch), uniforms(seeds, 3)
        regions = _areas(sensor, between(self.area_ratio, draws[:, 0]), draws[:, 1:])
        return replace(batch.rewritten(kernels.select, regions, False, subset=True), sensor=sensor)


class EventDrop(RandomStep):
    """Gu et al.'s EventDrop, which does one of four things with equal probability.

    It drops nothing; an interval of 10 to 90% of the time; a rectangle with 5 to 25% of each side; or 10 to
    90% of the events at random.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
    """

    def __init__(self, sensor_size: SensorSize | None = None) -> None:
        self.sensor_size = sensor_setting(sensor_size)

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        sensor = self._checked_sensor(batch)
        draws = uniforms(hashed(seeds, np.ones(len(seeds), np.int64)), 4)
        way = np.floor(draws[:, 0] * 4)
        tenths, twentieths = np.floor(draws[:, 1] * 9 + 1) / 10, np.floor(draws[:, 1] * 5 + 1) / 20
        intervals = _intervals(batch, tenths * (way == 1), draws[:, 2])
        regions = np.where(way[:, None] == 2, _areas(sensor, twentieths, draws[:, 2:]), intervals)
        rest = batch.rewritten(kernels.select, regions, False, subset=True)
        return replace(_thinned(rest, tenths * (way == 3), seeds), sensor=sensor)


def _thinned(batch: Events, shares: np.ndarray, seeds: np.ndarray) -> Events:
    kept = batch.counts() - (shares * batch.counts() + 0.5).astype(np.int64)
    return batch.rewritten(kernels.thin, batch.own_seeds(seeds), kept, subset=True)


def _intervals(batch: Events, ratios: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Regions for `kernels.select`."""
    batch.check()
    regions = np.tile(EVERYWHERE, (len(batch), 1))
    first, last = batch.span()
    _place(regions[:, 4:], last - first + 1, ratios, draws)
    regions[:, 4:] += first[:, None]
    return regions


def _areas(sensor: Sensor, ratios: np.ndarray, draws: np.ndarray) -> np.ndarray:
    regions = np.tile(EVERYWHERE, (len(ratios), 1))
    _place(regions[:, 0:2], sensor.width, ratios, draws[:, 0])
    if sensor.height > 1:
        _place(regions[:, 2:4], sensor.height, ratios, draws[:, 1])
    return regions


def _place(ranges: np.ndarray, total: Any, ratio: np.ndarray, draws: np.ndarray) -> None:
    length = np.floor(total * ratio)
    ranges[:, 0] = draws * (total - length + 1)
    ranges[:, 1] = ranges[:, 0] + length


class FrameStep(RandomStep):
    _takes = "frames"


class RandomRotation(FrameStep):
    """Turns frames about their centre, anticlockwise, by nearest neighbour. Corners are filled with 0.

    A box becomes the box around its turned corners.

    Args:
        degrees: The range to draw the angle from; one number means (-degrees, degrees).
    """

    def __init__(self, degrees: float | tuple[float, float]) -> None:
        both = degrees if isinstance(degrees, list | tuple) else (-number("degrees", degrees, 0), degrees)
        self.degrees = interval("degrees", both)

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        self._input(batch)
        if has_one_row(batch):
            raise ValueError("RandomRotation cannot turn a sensor of height 1. RandomFrameCrop shifts it.")
        # As a turn, unlike Affine's edit, it shares its one pass over the pixels with a crop that follows.
        placement = batch.placement()
        angles = np.radians(between(self.degrees, uniforms(seeds, 1)[:, 0]))
        centres = placement.size / 2
        turn = np.empty((len(seeds), 2, 3))
        turn[:, 0, 0] = turn[:, 1, 1] = np.cos(angles)
        turn[:, 1, 0] = np.sin(angles)
        turn[:, 0, 1] = -turn[:, 1, 0]
        turn[:, :, 2] = centres - (turn[:, :, :2] * centres[:, None]).sum(2)
        return batch.placed(replace(placement, turn=turn))


class RandomFrameCrop(FrameStep):
    """Cuts a random part out of frames. With their own size and some padding, it shifts them.

    Args:
        size: (width, height), or one number for both. By default the frames' own.
        padding: Pixels of zeros added to each side first. A sensor of height 1 gets none above and below.
    """

    defers = True

    def __init__(self, size: int | tuple[int, int] | None = None, padding: int = 0) -> None:
        self.size = None if size is None else sides("size", size)
        self.padding = whole("padding", padding, 0)

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        self._input(batch)
        size, above = self.size, self.padding
        if has_one_row(batch):
            size = size and (size[0], 1)
            above = 0
        return Crop(size, self._random, (self.padding, above, self.padding, above)).apply(batch, seeds)

    def in_evaluation(self) -> list[Step]:
        centred = copy.copy(self)
        centred._random = False
        return [] if self.size is None else [centred]
