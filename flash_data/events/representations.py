"""Representations: steps that make frames of events."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured

from flash_data.core.batch import Batch
from flash_data.errors import DataError
from flash_data.events import kernels
from flash_data.events.columns import Events, Frames
from flash_data.events.formats.base import Sensor
from flash_data.events.slicers import (
    Cuts,
    Extent,
    SliceByEventBins,
    SliceByEventCount,
    SliceByTime,
    SliceByTimeBins,
    Slicer,
)
from flash_data.events.step import SensorSize, Step, number, sensor_setting, whole
from flash_data.support import buffers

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
        if not isinstance(slicer, SliceByTime | SliceByTimeBins):
            cuts = slicer.cut(batch)
            return cuts, cuts.counts
        if self.span == "events":
            if _misses_a_slice(slicer.start_time, slicer.end_time, batch):
                raise ValueError(
                    f"The start_time and end_time of {type(self).__name__} count from the recording's start, "
                    'so the frames of other slices would be blank or uneven. Give it span="slice" instead.'
                )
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


def _misses_a_slice(start: float | None, end: float | None, batch: Events) -> bool:
    if start is not None and end is None and batch.starts is not None:
        return bool((batch.starts > start).any())
    return batch.has_window_outside(start, end)


def _picture(sensor: Sensor) -> tuple[int, ...]:
    """A sensor of one row, such as a cochlea, has no axis for y."""
    return (sensor.width,) if sensor.height == 1 else (sensor.height, sensor.width)


def _checked(shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
    """The shape of one sample's frames."""
    if math.prod(shape) * np.dtype(dtype).itemsize > MAX_SAMPLE_BYTES:
        raise DataError(
            f"Frames of shape {shape} would take more than {MAX_SAMPLE_BYTES >> 30} GiB for one sample",
            fix="Use longer windows, or cut the recording with fd.events.Sliced.",
        )
    return shape


def _zeros(batch: Events, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.zeros((len(batch), *_checked(shape, dtype)), dtype)


def _blank_series(
    batch: Events, sensor: Sensor, cuts: Cuts, lengths: np.ndarray, dtype: str
) -> tuple[np.ndarray, np.ndarray]:
    """Zeros [B, T, P, H, W], and where each cut's frame begins in them."""
    longest = int(lengths.max())
    frames = _zeros(batch, (longest, sensor.polarities, *_picture(sensor)), dtype)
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


@functools.cache
def say_once(warning: str) -> None:
    logging.getLogger("flash_data").warning(warning)


def _count(batch: Events, runs: Sequence[np.ndarray], frames: np.ndarray, sensor: Sensor) -> None:
    """`runs` are each frame's first event, the event after its last, and its place in `frames`."""
    dtype = frames.dtype.name
    most = _LARGEST_COUNT[dtype]
    on = (sensor.polarities - 1) * sensor.width * sensor.height
    if kernels.count(batch.values, *runs, frames.reshape(-1), sensor.width, on, most):
        cause = f"A pixel has more than {most} events in one frame"
        if dtype != "uint8":
            raise DataError(cause, fix='Pass dtype="int32", or drop hot pixels with DropPixel.')
        say_once(f'{cause}, where its count stops with dtype="uint8".')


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
        _count(batch, (cuts.firsts, cuts.ends, places), frames, sensor)
        return Frames(frames, lengths)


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
        _count(batch, (batch.offsets[:-1], batch.offsets[1:], places), frames, sensor)
        return Frames(frames)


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
        self.count_cutoff = whole("count_cutoff", count_cutoff, 1, 255)

    def _apply(self, batch: Events, seeds: np.ndarray) -> Frames:
        sensor = self._checked_sensor(batch)
        cuts, _ = self._cut(self.slicer, batch)
        bins, pixels = self.slicer.bin_count, sensor.width * sensor.height
        shape = _checked((sensor.polarities * bins, *_picture(sensor)), "uint8")
        room = buffers.empty((max(len(batch), batch.room), *shape))
        places = (cuts.owners * (sensor.polarities * bins) + cuts.numbers) * pixels
        layout = sensor.width, (sensor.polarities - 1) * bins * pixels
        kernels.count_afresh(
            batch.values, cuts.firsts, cuts.ends, places, room.reshape(-1), *layout, self.count_cutoff, pixels
        )
        return Frames(room[: len(batch)], room=room)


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
        sensor = self._checked_sensor(batch, ordered=True)
        bins = self.n_time_bins
        frames = _zeros(batch, (bins, 1, *_picture(sensor)), "float32")
        layout = sensor.width, sensor.width * sensor.height, bins, bins - self.keep_tail
        first, last = batch.span()
        window = self._window(batch) if self.span == "slice" else (first, last - first)
        kernels.voxels(batch.values, batch.offsets, *window, frames.reshape(-1), *layout)
        return Frames(frames)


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
        on = size - sensor.width * sensor.height
        fade = math.exp(-dt / self.tau)
        kernels.surfaces(
            batch.values, cuts.firsts, cuts.ends, places, cuts.numbers, moments,
            frames.reshape(-1), sensor.width, on, size, fade, self.tau,
        )  # fmt: skip
        return Frames(frames, lengths)


class ToAveragedTimesurface(Representation):
    """Sironi et al.'s HATS: float32 [cells, P, S, S], the mean time surface around each cell's events.

    Args:
        sensor_size: (width, height, polarities), or None for the source's.
        surface_size: S, which is odd.
        cell_size: The side of a cell, in pixels. Cells are numbered row by row.
        time_window: How many microseconds an event looks back.
        tau: The time constant, in microseconds.
        decay: "exp" weighs an earlier event by `exp(-age / tau)`, and "lin" by `1 - age / (3 * tau)`.
    """

    def __init__(
        self,
        sensor_size: SensorSize | None = None,
        surface_size: int = 5,
        cell_size: int = 10,
        time_window: float = 1000,
        tau: float = 100,
        decay: Literal["exp", "lin"] = "exp",
    ) -> None:
        self.sensor_size = sensor_setting(sensor_size)
        self.surface_size = whole("surface_size", surface_size, 1)
        self.cell_size = whole("cell_size", cell_size, surface_size)
        self.time_window = float(number("time_window", time_window, 0))
        self.tau = float(number("tau", tau, 1e-9))
        if surface_size % 2 == 0 or decay not in ("exp", "lin"):
            raise ValueError(
                f'Give an odd surface_size and a decay of "exp" or "lin", not {surface_size} and {decay!r}.'
            )
        self.decay = decay

    def _apply(self, batch: Events, seeds: np.ndarray) -> Frames:
        sensor = self._checked_sensor(batch, ordered=True)
        side = self.surface_size
        across, down = (-(-length // self.cell_size) for length in sensor[:2])
        shape = len(batch), across * down, sensor.polarities
        sums = np.zeros((*shape, side, side))
        latest = np.full(shape, -1)
        totals = np.zeros(shape, np.int64)
        settings = self.cell_size, across, self.time_window, self.tau, self.decay == "lin"
        for i in range(len(batch)):
            previous = np.empty(len(batch[i]), np.int64)
            kernels.averaged_surfaces(batch[i], sums[i], previous, latest[i], totals[i], *settings)
        return Frames((sums / totals.clip(1)[..., None, None]).astype(np.float32))


class ToBinaRep(Representation):
    """Barchid et al.'s Bina-Rep, to follow `ToFrame`: float32 [n_frames, P, H, W], from 0 to 1.

    A pixel of `n_bits` consecutive frames is read as a binary number, whose highest bit is the first.

    Args:
        n_frames: How many frames to give. `ToFrame` must give `n_frames * n_bits`.
        n_bits: How many go into each.
    """

    _takes = "frames"

    def __init__(self, n_frames: int = 1, n_bits: int = 8) -> None:
        self.n_frames = whole("n_frames", n_frames, 1)
        self.n_bits = whole("n_bits", n_bits, 2, 64)

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        frames, wanted = self._input(batch), self.n_frames * self.n_bits
        if found := {len(frames[sample]) for sample in range(len(frames))} - {wanted}:
            raise DataError(
                f"{self!r} takes {wanted} frames, not {min(found)}", fix=f"Use ToFrame(n_time_bins={wanted})."
            )
        bits = (frames.values > 0).reshape(len(frames), self.n_frames, self.n_bits, -1)
        weights = (2.0 ** np.arange(self.n_bits)[::-1] / (2.0**self.n_bits - 1)).astype(np.float32)
        values = np.einsum("bfnp,n->bfp", bits, weights).reshape(len(frames), -1, *frames.values.shape[2:])
        return batch.changed(frames=replace(frames, values=values, lengths=None))


class ToSparseTensor(ToFrame):
    """`ToFrame`, with its arguments, as a sparse tensor. In a task, `on_device` makes the batch sparse."""

    def _alone(self, name: str, column: Events | Frames, rng: np.random.Generator | None) -> Any:
        return torch.from_numpy(super()._alone(name, column, rng)).to_sparse()


class NumpyAsType(Representation):
    """The events as a plain array [n, 4] of x, y, t and p. Frames it only converts.

    Args:
        dtype: A NumPy type or its name, in which the events reach the model. float32 holds every microsecond
            only up to 16 seconds, and an integer type that is too small for them is an error.
    """

    takes_frames_too = True

    def __init__(self, dtype: str | type) -> None:
        if np.dtype(dtype).kind not in "biuf":
            raise ValueError(f"dtype must be a plain type of numbers, not {dtype!r}.")
        self.dtype = np.dtype(dtype).name

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        if (frames := batch.columns.get("frames")) is not None:
            return batch.changed(frames=replace(frames, values=frames.values.astype(self.dtype)))
        events = self._input(batch)
        table = structured_to_unstructured(events.values, np.dtype(self.dtype))
        if table.dtype.kind != "f" and (table != structured_to_unstructured(events.values, np.int64)).any():
            raise DataError(f"The events do not fit into {self.dtype}", fix='Use NumpyAsType("int64").')
        tables = np.split(table, events.offsets[1:-1])
        return batch.changed(events=None, frames=Frames.of(tables))
