"""Deterministic transforms of events, and what the random ones share with them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from flash_data.augment.geometry import Crop
from flash_data.core.batch import Batch
from flash_data.core.placement import Placement
from flash_data.events import kernels
from flash_data.events.columns import Events
from flash_data.events.formats.base import MAX_SIDE, MAX_TIME, Sensor, from_columns
from flash_data.events.formats.recording import NO_LABEL
from flash_data.events.kernels import P_MASK, SCALES, T_OFFSET, T_SCALE
from flash_data.events.representations import ToFrame
from flash_data.events.step import (
    SensorSize,
    ShownBySettings,
    Step,
    between,
    has_one_row,
    interval,
    number,
    pair,
    sensor_setting,
    sides,
    whole,
)
from flash_data.support.optional import built_in
from flash_data.support.randomness import uniforms

EVERYWHERE = (-(1 << 15), 1 << 15, -(1 << 15), 1 << 15, -(1 << 62), 1 << 62)
_ANYWHERE = (-(1 << 62), -(1 << 62), 1 << 62, 1 << 62)


class RewritingStep(Step):
    """Changes each sample's times, polarities or scale, by its own row for `kernels.move`."""

    def _moves(self, batch: Events, moves: np.ndarray, seeds: np.ndarray) -> None:
        """Change `moves`, which leave everything as it is."""
        raise NotImplementedError

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        events = self._input(batch)
        moves = np.tile(kernels.UNMOVED, (len(batch), 1))
        self._moves(events, moves, seeds)
        result = events.rewritten(kernels.move, moves, np.tile(_ANYWHERE, (len(batch), 1)))
        result.sensor = self._sensor_after(events.sensor)
        if events.durations is not None and events.starts is not None:
            earliest = events.starts + (events.durations - 1) * (moves[:, T_SCALE] < 0)
            result.starts = (earliest * moves[:, T_SCALE] + moves[:, T_OFFSET]).astype(np.int64)
            result.durations = np.ceil(events.durations * np.abs(moves[:, T_SCALE])).astype(np.int64)
        if (times := batch.columns.get("box_times")) is not None:
            own = moves[times.owners()]
            values = (times.values * own[:, T_SCALE] + own[:, T_OFFSET]).astype(np.int64)
            scaled = replace(Placement.whole(result.sizes()), scale=1 / moves[:, SCALES])
            batch = batch.changed(events=None, box_times=replace(times, values=values))
            batch = batch.placed(scaled).settled()
        return batch.changed(events=result)


class SpatialStep(Step):
    """One of the ops that pictures take too, on the sensor's area."""

    defers = True

    def _on_sensor(self, batch: Batch) -> Batch:
        if batch.pending is not None and self.sensor_size is None:
            return batch
        batch = batch.settled()
        events = self._input(batch)
        return batch.changed(events=replace(events, sensor=self._checked_sensor(events)))


class Denoise(Step):
    """Keeps an event if one of its four neighbours fired, with either polarity, shortly before.

    As in Tonic, every pixel counts as having fired at t = 0.

    Args:
        filter_time: The neighbour must have fired less than this many microseconds before.
    """

    def __init__(self, filter_time: float) -> None:
        self.filter_time = number("filter_time", filter_time, 0, MAX_TIME)

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        width, height, _ = batch.extent()
        fired = np.zeros((width + 2) * (height + 2), np.int64)
        return batch.rewritten(kernels.denoise, fired, width + 2, math.ceil(self.filter_time), subset=True)


class RefractoryPeriod(Step):
    """Drops an event if its pixel fired shortly before. Dropped events count as firing too.

    As in Tonic, events at t = 0 are dropped.

    Args:
        delta: The pixel must have been quiet for more than this many microseconds. A pair is a range to
            draw from for each sample, which makes this a random transform.
    """

    def __init__(self, delta: float | tuple[float, float]) -> None:
        self.delta = interval("delta", delta, 0, MAX_TIME)
        self._random = self.delta[0] != self.delta[1]

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        width, height, _ = batch.extent()
        draws = uniforms(seeds, 1)[:, 0] if self._random else np.zeros(len(batch))
        rests = between(self.delta, draws).astype(np.int64)
        fired = np.zeros(width * height, np.int64)
        return batch.rewritten(kernels.refractory, fired, width, rests, subset=True)


class CropTime(Step):
    """Keeps the events and boxes from `min` to `max`, both included, in microseconds."""

    def __init__(self, min: float = 0, max: float | None = None) -> None:
        self.min = number("min", min, -MAX_TIME, MAX_TIME)
        self.max = None if max is None else number("max", max, min, MAX_TIME)

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        events = self._input(batch)
        start = math.ceil(self.min)
        end = EVERYWHERE[5] if self.max is None else math.floor(self.max) + 1
        regions = np.tile((*EVERYWHERE[:4], start, end), (len(batch), 1))
        result = events.rewritten(kernels.select, regions, True, subset=True)
        if events.durations is not None and events.starts is not None:
            if events.has_window_outside(start, end):
                raise ValueError(
                    f"{self!r} would empty whole slices, as their times count from the recording's start. To "
                    "crop within each slice, give the slicer reset_time=True. To use a part of each "
                    "recording, give the slicer start_time and end_time."
                )
            result.starts = np.maximum(events.starts, start)
            left = np.minimum(events.starts + events.durations, end) - result.starts
            result.durations = np.where(left > 0, left, np.minimum(events.durations, end - start))
        if (times := batch.columns.get("box_times")) is not None:
            batch = batch.keeping_boxes((times.values >= start) & (times.values < end))
        return batch.changed(events=result)


class SensorCrop(SpatialStep):
    _resizes = True
    _size: tuple[int, int]

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        batch = self._on_sensor(batch)
        size = (self._size[0], 1) if has_one_row(batch) else self._size
        return Crop(size, self._random, rounds_down=True).apply(batch, seeds)

    def _sensor_after(self, sensor: Sensor | None) -> Sensor | None:
        return _resized(self._known_sensor(sensor), *self._size)


def _resized(sensor: Sensor | None, width: int, height: int) -> Sensor:
    if sensor is None:
        return Sensor(width, height)
    return Sensor(width, 1 if sensor.height == 1 else height, sensor.polarities)


class CenterCrop(SensorCrop):
    """Keeps the middle of the sensor.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        size: (width, height), or one number for both.
    """

    def __init__(
        self, sensor_size: SensorSize | None = None, size: int | tuple[int, int] | None = None
    ) -> None:
        self.sensor_size = sensor_setting(sensor_size)
        self.size = self._size = sides("size", size)


class Downsample(RewritingStep):
    """Scales times and coordinates, rounding down. No event is dropped.

    Args:
        time_factor: Multiplies times.
        spatial_factor: Multiplies coordinates; a pair gives x and y.
        sensor_size: (width, height, polarities), or None for the source's.
        target_size: (width, height) to scale the sensor to, instead of `spatial_factor`.
    """

    def __init__(
        self,
        time_factor: float = 1,
        spatial_factor: float | tuple[float, float] = 1,
        sensor_size: SensorSize | None = None,
        target_size: tuple[int, int] | None = None,
    ) -> None:
        self.time_factor = number("time_factor", time_factor, 0)
        self.spatial_factor = pair("spatial_factor", spatial_factor, 1 / MAX_SIDE, MAX_SIDE)
        self.sensor_size = sensor_setting(sensor_size)
        self.target_size = None if target_size is None else sides("target_size", target_size)
        if target_size is not None and self.spatial_factor != (1, 1):
            raise ValueError("Give Downsample spatial_factor or target_size, not both.")
        self._resizes = target_size is not None or self.spatial_factor != (1, 1)

    def _moves(self, batch: Events, moves: np.ndarray, seeds: np.ndarray) -> None:
        moves[:, T_SCALE], moves[:, SCALES] = self.time_factor, self.spatial_factor
        if self.target_size is not None:
            moves[:, SCALES] = np.divide(self.target_size, self._checked_sensor(batch)[:2])
        else:  # scaling down would hide a small negative coordinate
            batch.check(self._known_sensor(batch.sensor) or Sensor(MAX_SIDE, MAX_SIDE), ordered=False)

    def _sensor_after(self, sensor: Sensor | None) -> Sensor | None:
        known = self._known_sensor(sensor)
        if self.target_size is not None:
            return _resized(known, *self.target_size)
        if known is None:
            return None
        width, height = (
            max(int((side - 1) * factor) + 1, int(side * factor))
            for side, factor in zip(known[:2], self.spatial_factor, strict=True)
        )
        return _resized(known, width, height)


class MergePolarities(RewritingStep):
    """Sets every polarity to 0. Frames then have one channel, unless their `sensor_size` says two."""

    _resizes = True

    def _moves(self, batch: Events, moves: np.ndarray, seeds: np.ndarray) -> None:
        moves[:, P_MASK] = 0

    def _sensor_after(self, sensor: Sensor | None) -> Sensor | None:
        return None if sensor is None else sensor._replace(polarities=1)


class TimeAlignment(RewritingStep):
    """Shifts times so that the first event is at 0."""

    def _moves(self, batch: Events, moves: np.ndarray, seeds: np.ndarray) -> None:
        batch.check()
        moves[:, T_OFFSET] = -batch.span()[0]


class SortByTime(Step):
    """Sorts events by time; those of one time keep their order."""

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        return batch.sorted()


class Decimation(Step):
    """Keeps every `n`th event of each pixel."""

    def __init__(self, n: int) -> None:
        self.n = whole("n", n, 1)

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        width, height, _ = batch.extent()
        seen = np.zeros(width * height, np.int64)
        return batch.rewritten(kernels.decimate, seen, width, self.n, subset=True)


class _PixelDrop(Step):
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
        listed = np.zeros((height, width), bool)
        pixels = np.array(self.coordinates, np.int64).reshape(-1, 2)
        x, y = pixels[(pixels < (width, height)).all(1)].T
        listed[y, x] = True
        return listed

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events:
        width, height, _ = batch.extent()
        most = np.full(len(batch), np.inf)
        if self.hot_pixel_frequency:
            first, last = batch.span()
            microseconds = last - first if batch.durations is None else batch.durations
            most = self.hot_pixel_frequency * microseconds * 1e-6
        seen = np.zeros(width * height, np.int64)
        listed = self._listed(width, height).ravel()
        return batch.rewritten(kernels.drop_pixels, seen, listed, width, most, subset=True)

    def _dropped(self, frames: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        listed = self._listed(frames.shape[3], frames.shape[2])[None]
        return listed | (frames.sum(1) > self.hot_pixel_frequency) if self.hot_pixel_frequency else listed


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


class EventDownsampling(Downsample):
    """Ghosh et al.'s downsampling, in which each new pixel sums ON minus OFF events and fires at a threshold.

    Times then count from the first event, in steps of `dt`.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        target_size: The new (width, height).
        downsampling_method: The "integrator" gives those spikes. The "differentiator" gives an event where a
            pixel has more of them in the next step than in this one.
        dt: The step, in milliseconds, as in Tonic.
        noise_threshold: The sum at which a pixel fires.
        differentiator_time_bins: How often the differentiator's pixels may fire in a step.
        keep_tail: Include the last, incomplete step. False gives Tonic's results.
    """

    def __init__(
        self,
        sensor_size: SensorSize | None = None,
        target_size: tuple[int, int] | None = None,
        downsampling_method: Literal["integrator", "differentiator"] = "integrator",
        dt: float | None = None,
        noise_threshold: int = 1,
        differentiator_time_bins: int = 2,
        *,
        keep_tail: bool = True,
    ) -> None:
        super().__init__(sensor_size=sensor_size, target_size=sides("target_size", target_size))
        if downsampling_method not in ("integrator", "differentiator"):
            raise ValueError(
                f'The method must be "integrator" or "differentiator", not {downsampling_method!r}.'
            )
        self.downsampling_method, self.keep_tail = downsampling_method, keep_tail
        self.dt = number("dt", dt, 0.001)
        self.noise_threshold = whole("noise_threshold", noise_threshold, 0)
        self.differentiator_time_bins = whole("differentiator_time_bins", differentiator_time_bins, 1)

    def _moves(self, batch: Events, moves: np.ndarray, seeds: np.ndarray) -> None:
        super()._moves(batch, moves, seeds)
        batch.check()
        moves[:, T_OFFSET] = -batch.span()[0]

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        batch = super().apply(batch, seeds)
        events: Events = batch.columns["events"]
        return batch.changed(events=[self._fired(events[sample], events) for sample in range(len(events))])

    def _fired(self, events: np.ndarray, batch: Events) -> np.ndarray:
        assert batch.sensor is not None
        width, height, _ = batch.sensor
        differentiates = self.downsampling_method == "differentiator"
        step = self.dt * 1000
        window = self.dt / self.differentiator_time_bins * 1000 if differentiates else step
        to_frame = ToFrame((width, height, 2), window, keep_tail=self.keep_tail, dtype="int32")
        spikes = to_frame(events).reshape(-1, 2, height * width)
        kernels.integrate_and_fire(spikes, np.zeros(height * width, np.int64), self.noise_threshold)
        if differentiates:
            totals = np.add.reduceat(spikes, np.arange(0, len(spikes), self.differentiator_time_bins))
            moment, pixel, p = np.nonzero(np.diff(totals, axis=0).swapaxes(1, 2) > 0)
        else:
            moment, is_off, pixel = np.nonzero(spikes[:, ::-1])
            p = 1 - is_off
        return from_columns({"x": pixel % width, "y": pixel // width, "t": np.floor(moment * step), "p": p})


class _LabelStep(ShownBySettings):
    def __call__(self, target: Any) -> Any:
        """The new label, or for a sample a copy that has it."""
        if isinstance(target, Mapping):
            return {**target, "label": self._changed(np.asarray(target["label"]))}
        return self._changed(np.asarray(target))

    def _changed(self, label: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@built_in
class Repeat(_LabelStep):
    """Repeats a label along a new first axis, `n_repeat` times. For `source.map`."""

    def __init__(self, n_repeat: int) -> None:
        self.n_repeat = whole("n_repeat", n_repeat, 1)

    def _changed(self, label: np.ndarray) -> np.ndarray:
        return np.atleast_1d(label)[None].repeat(self.n_repeat, 0)


@built_in
class ToOneHotEncoding(_LabelStep):
    """Turns a label into a row of `n_classes` with a single 1, and -1 into a row of -1. For `source.map`."""

    def __init__(self, n_classes: int) -> None:
        self.n_classes = whole("n_classes", n_classes, 1)

    def _changed(self, label: np.ndarray) -> np.ndarray:
        if ((label < NO_LABEL) | (label >= self.n_classes)).any():
            raise ValueError(f"The label {label} is not among the {self.n_classes} classes of {self!r}.")
        return np.where(
            label[..., None] == NO_LABEL, np.float32(NO_LABEL), label[..., None] == np.arange(self.n_classes)
        )
