"""Representations that are stacks of pictures of the sensor."""

from __future__ import annotations

import math
from typing import Any, Literal, get_args

import numpy as np

from flash_data.errors import DataError
from flash_data.events import kernels
from flash_data.events.columns import Events, Frames
from flash_data.events.formats.layout import Sensor
from flash_data.events.slicers import (
    Cuts,
    Extent,
    SliceByEventBins,
    SliceByEventCount,
    SliceByTime,
    SliceByTimeBins,
    Slicer,
)
from flash_data.events.step import SensorSize, Step, number, say_once, sensor_setting, whole
from flash_data.support import buffers
from flash_data.support.optional import built_in

CountType = Literal["uint8", "int16", "int32", "float32"]
Span = Literal["events", "slice"]
MAX_SAMPLE_BYTES = 4 << 30
_LARGEST_COUNT = {"uint8": 255, "int16": 32767, "int32": 2**31 - 1, "float32": 2**24}


class Representation(Step):
    """From events to frames."""

    span: Span = "events"

    def _set_span(self, span: Span, *limits: float | None) -> None:
        if span not in get_args(Span):
            raise ValueError(f'span must be "events" or "slice", not {span!r}.')
        if span == "slice" and any(limit is not None for limit in limits):
            raise ValueError('Give span="slice", or start_time and end_time, not both.')
        self.span = span

    def _window(self, batch: Events) -> tuple[np.ndarray, np.ndarray]:
        """Each slice's start and duration."""
        if batch.starts is None or batch.durations is None:
            raise ValueError(
                'span="slice" needs samples with a window: those of fd.events.Sliced, or dicts with "start" '
                'and "end". For whole recordings, give start_time and end_time.'
            )
        return batch.starts, np.maximum(batch.durations, 1)

    def _cut(self, slicer: Slicer, batch: Events) -> tuple[Cuts, np.ndarray]:
        """The frames' events, and each sample's number of frames."""
        if not isinstance(slicer, SliceByTime | SliceByTimeBins) or self.span == "events":
            _refuse_fixed_times(self, slicer, batch)
            cuts = slicer.cut(batch)
            return cuts, _lengths(slicer, cuts, batch)
        starts, durations = self._window(batch)
        cuts = slicer.cut(batch, Extent(starts, starts + durations - slicer.keep_tail, np.ones_like(starts)))
        # What a jitter has moved out of the window counts in the nearest frame.
        ends = cuts.counts.cumsum()
        cuts.firsts[ends - cuts.counts] = batch.offsets[:-1]
        if slicer.keep_tail:
            cuts.ends[ends - 1] = batch.offsets[1:]
        return cuts, cuts.counts


def _refuse_fixed_times(step: Representation, slicer: Slicer, batch: Events) -> None:
    if not isinstance(slicer, SliceByTime | SliceByTimeBins):
        return
    start, end = slicer.start_time, slicer.end_time
    if start is not None and end is None and batch.starts is not None:
        misfits = bool((batch.starts > start).any())
    else:
        misfits = batch.has_window_outside(start, end)
    if misfits:
        raise ValueError(
            f"The start_time and end_time of {type(step).__name__} count from the recording's start, so the "
            'frames of other slices would be blank or uneven. Give it span="slice" instead.'
        )


def _picture(sensor: Sensor) -> tuple[int, ...]:
    """A sensor of one row, such as a cochlea, has no axis for y."""
    return (sensor.width,) if sensor.height == 1 else (sensor.height, sensor.width)


def _check_size(batch: Events, shape: tuple[int, ...], dtype: str, largest: int = 0) -> None:
    if math.prod(shape) * np.dtype(dtype).itemsize > MAX_SAMPLE_BYTES:
        raise DataError(
            f"Frames of shape {shape} would take more than {MAX_SAMPLE_BYTES >> 30} GiB for one sample",
            file=batch.name(largest),
            fix="Use longer windows, or cut the recording with fd.events.Sliced.",
        )


def _zeros(batch: Events, shape: tuple[int, ...], dtype: str, largest: int = 0) -> np.ndarray:
    _check_size(batch, shape, dtype, largest)
    return np.zeros((len(batch), *shape), dtype)


def _blank_series(
    batch: Events, sensor: Sensor, cuts: Cuts, lengths: np.ndarray, dtype: str
) -> tuple[np.ndarray, np.ndarray]:
    """Zeros [B, T, P, H, W], and where each cut's frame begins in them."""
    longest = int(lengths.max())
    frames = _zeros(batch, (longest, sensor.polarities, *_picture(sensor)), dtype, int(lengths.argmax()))
    return frames, (cuts.owners * longest + cuts.numbers) * math.prod(sensor)


def _lengths(slicer: Slicer, cuts: Cuts, batch: Events) -> np.ndarray:
    """An empty slice gets as many frames as it would have had if events had filled it."""
    empty = batch.counts() == 0
    if batch.durations is None or not isinstance(slicer, SliceByTime) or not empty.any():
        return cuts.counts
    start = np.full(len(batch), slicer.start_time or 0)
    filled = slicer.count_slices(Extent(start, start + batch.durations * empty - 1, 1))
    return np.where(empty, filled, cuts.counts)


def _count_type(dtype: str) -> str:
    if dtype not in _LARGEST_COUNT:
        raise ValueError(f"dtype must be one of {get_args(CountType)}, not {dtype!r}.")
    return dtype


def _count(
    batch: Events,
    firsts: np.ndarray,
    ends: np.ndarray,
    places: np.ndarray,
    frames: np.ndarray,
    sensor: Sensor,
) -> None:
    dtype = frames.dtype.name
    most, on = _LARGEST_COUNT[dtype], (sensor.polarities - 1) * sensor.width * sensor.height
    if kernels.count(batch.values, firsts, ends, places, frames.reshape(-1), sensor.width, on, most):
        cause = f"A pixel has more than {most} events in one frame"
        if dtype != "uint8":
            raise DataError(cause, fix='Pass dtype="int32", or drop hot pixels with DropPixel.')
        say_once(f'{cause}, where its count stops with dtype="uint8".')


@built_in
class ToFrame(Representation):
    """Counts events into frames [T, P, H, W]. Give one of the four ways to cut.

    Args:
        sensor_size: (width, height, polarities), or None for the source's. With one polarity, all events
            are counted together. With a height of 1 the frames are [T, P, W].
        time_window: Microseconds per frame.
        event_count: Events per frame.
        n_time_bins: This many frames of equal duration.
        n_event_bins: This many frames with equally many events.
        overlap: Microseconds, events, or for bins a fraction, as in the slicers.
        include_incomplete: As in `SliceByTime` and `SliceByEventCount`.
        start_time: With the two ways by time: the origin. By default the first event.
        end_time: With the two ways by time: where the frames stop.
        keep_tail: Lose no event. False gives Tonic's results.
        dtype: A count beyond it is an error, but "uint8" stops at 255.
        span: The frames cover the time from the first of the "events" to the last, or the "slice"'s window.
    """

    def __init__(
        self,
        sensor_size: SensorSize | None = None,
        time_window: float | None = None,
        event_count: int | None = None,
        n_time_bins: int | None = None,
        n_event_bins: int | None = None,
        overlap: float = 0,
        include_incomplete: bool | None = None,
        start_time: float | None = None,
        end_time: float | None = None,
        *,
        keep_tail: bool = True,
        dtype: CountType = "int16",
        span: Span = "events",
    ) -> None:
        self.sensor_size = sensor_setting(sensor_size)
        self.dtype = _count_type(dtype)
        if [time_window, event_count, n_time_bins, n_event_bins].count(None) != 3:
            raise ValueError("Give ToFrame one of time_window, event_count, n_time_bins and n_event_bins.")
        by_time = time_window is not None or n_time_bins is not None
        if not by_time and (start_time, end_time, span) != (None, None, "events"):
            raise ValueError("start_time and end_time, and span, go with time_window or n_time_bins.")
        self._set_span(span, start_time, end_time)
        limits: dict[str, Any] = {"start_time": start_time, "end_time": end_time, "keep_tail": keep_tail}
        self.slicer: Slicer
        if time_window is not None:
            self.slicer = SliceByTime(time_window, overlap, include_incomplete, **limits)
        elif n_time_bins is not None:
            self.slicer = SliceByTimeBins(n_time_bins, overlap, **limits)
        elif event_count is not None:
            shared = whole("overlap", overlap)
            self.slicer = SliceByEventCount(event_count, shared, include_incomplete, keep_tail=keep_tail)
        else:
            bins = whole("n_event_bins", n_event_bins, 1)
            self.slicer = SliceByEventBins(bins, overlap, keep_tail=keep_tail)

    def _apply(self, batch: Events, seeds: np.ndarray) -> Frames:
        sensor = self._checked_sensor(batch)
        cuts, lengths = self._cut(self.slicer, batch)
        frames, places = _blank_series(batch, sensor, cuts, lengths, self.dtype)
        _count(batch, cuts.firsts, cuts.ends, places, frames, sensor)
        return Frames(frames, lengths)


@built_in
class ToImage(Representation):
    """Counts all events into one image [P, H, W].

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        dtype: A count beyond it is an error, but "uint8" stops at 255.
    """

    def __init__(self, sensor_size: SensorSize | None = None, *, dtype: CountType = "int16") -> None:
        self.sensor_size = sensor_setting(sensor_size)
        self.dtype = _count_type(dtype)

    def _apply(self, batch: Events, seeds: np.ndarray) -> Frames:
        sensor = self._checked_sensor(batch)
        frames = _zeros(batch, (sensor.polarities, *_picture(sensor)), self.dtype)
        places = np.arange(len(batch)) * math.prod(sensor)
        _count(batch, batch.offsets[:-1], batch.offsets[1:], places, frames, sensor)
        return Frames(frames)


@built_in
class ToStackedHistogram(Representation):
    """Counts events into uint8 [P * n_time_bins, H, W]: the OFF bins in order of time, then the ON bins.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        n_time_bins: How many bins of equal duration.
        count_cutoff: Counts stop here.
        start_time: Where the first bin begins. By default at the first event.
        end_time: Where the last ends. By default after the last event.
        span: The bins cover the time from the first of the "events" to the last, or the "slice"'s window.
    """

    def __init__(
        self,
        sensor_size: SensorSize | None = None,
        n_time_bins: int = 10,
        *,
        count_cutoff: int = 255,
        start_time: float | None = None,
        end_time: float | None = None,
        span: Span = "events",
    ) -> None:
        self._set_span(span, start_time, end_time)
        self.sensor_size = sensor_setting(sensor_size)
        self.slicer = SliceByTimeBins(n_time_bins, start_time=start_time, end_time=end_time)
        self.count_cutoff = whole("count_cutoff", number("count_cutoff", count_cutoff, 1, 255))

    def _apply(self, batch: Events, seeds: np.ndarray) -> Frames:
        sensor = self._checked_sensor(batch)
        cuts, _ = self._cut(self.slicer, batch)
        bins, pixels = self.slicer.bin_count, sensor.width * sensor.height
        _check_size(batch, shape := (sensor.polarities * bins, *_picture(sensor)), "uint8")
        room = buffers.empty((max(len(batch), batch.room), *shape))
        places = (cuts.owners * (sensor.polarities * bins) + cuts.numbers) * pixels
        layout = sensor.width, (sensor.polarities - 1) * bins * pixels
        kernels.count_afresh(
            batch.values, cuts.firsts, cuts.ends, places, room.reshape(-1), *layout, self.count_cutoff, pixels
        )
        return Frames(room[: len(batch)], room=room)


@built_in
class ToVoxelGrid(Representation):
    """float32 [n_time_bins, 1, H, W]: each event's sign, shared between the two bins nearest in time.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        n_time_bins: How many bins.
        keep_tail: The last event falls on the last bin, so every event counts in full. False gives Tonic's
            grid, where it falls one bin further and the weight beyond the last bin is lost.
        span: The bins cover the time from the first of the "events" to the last, or the "slice"'s window.
    """

    def __init__(
        self,
        sensor_size: SensorSize | None = None,
        n_time_bins: int = 5,
        *,
        keep_tail: bool = True,
        span: Span = "events",
    ) -> None:
        self._set_span(span)
        self.sensor_size = sensor_setting(sensor_size)
        self.n_time_bins = whole("n_time_bins", n_time_bins, 1)
        self.keep_tail = keep_tail

    def _apply(self, batch: Events, seeds: np.ndarray) -> Frames:
        sensor, bins = self._checked_sensor(batch, ordered=True), self.n_time_bins
        frames = _zeros(batch, (bins, 1, *_picture(sensor)), "float32")
        layout = sensor.width, sensor.width * sensor.height, bins, bins - self.keep_tail
        first, last = batch.span()
        window = self._window(batch) if self.span == "slice" else (first, last - first)
        kernels.voxels(batch.values, batch.offsets, *window, frames.reshape(-1), *layout)
        return Frames(frames)


@built_in
class ToTimesurface(Representation):
    """float32 [T, P, H, W]: every `dt`, `exp(-age / tau)` of each pixel's latest event, or 0 without one.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        dt: Microseconds between surfaces.
        tau: The time constant, in microseconds.
        keep_tail: Add a surface for the last, incomplete window. False gives Tonic's results.
        span: The surfaces cover the time from the first of the "events" to the last, or the "slice"'s window.
    """

    def __init__(
        self,
        sensor_size: SensorSize | None = None,
        dt: float | None = None,
        tau: float | None = None,
        *,
        keep_tail: bool = True,
        span: Span = "events",
    ) -> None:
        self._set_span(span)
        self.sensor_size = sensor_setting(sensor_size)
        self.slicer = SliceByTime(number("dt", dt, 1), keep_tail=keep_tail)
        self.tau = float(number("tau", tau, 1e-9))

    def _apply(self, batch: Events, seeds: np.ndarray) -> Frames:
        sensor = self._checked_sensor(batch)
        cuts, lengths = self._cut(self.slicer, batch)
        frames, places = _blank_series(batch, sensor, cuts, lengths, "float32")
        dt, size = self.slicer.time_window, math.prod(sensor)
        origins, _ = self._window(batch) if self.span == "slice" else batch.span()
        moments = origins[cuts.owners] + (cuts.numbers + 1.0) * dt
        on, fade = size - sensor.width * sensor.height, math.exp(-dt / self.tau)
        kernels.surfaces(
            batch.values, cuts.firsts, cuts.ends, places, cuts.numbers, moments,
            frames.reshape(-1), sensor.width, on, size, fade, self.tau,
        )  # fmt: skip
        return Frames(frames, lengths)
