"""Slicers: where a recording is cut. All windows are half-open."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flash_data.core.columns import offsets_of
from flash_data.errors import DataError
from flash_data.events import kernels
from flash_data.events.columns import Events
from flash_data.events.formats.base import MAX_TIME, join
from flash_data.events.step import ShownBySettings, number, whole

MAX_TIME_WINDOWS = 10_000_000
Array = np.ndarray


class Extent(NamedTuple):
    """Recordings' first times, last times and numbers of events: arrays, or one value each."""

    first: Any
    last: Any
    events: Any


def extent_of(batch: Events) -> Extent:
    return Extent(*batch.span(), batch.counts())


class Cuts(NamedTuple):
    """A batch's slices, `counts` of them for each sample.

    Attributes:
        owners: Each slice's sample.
        numbers: Its place among that sample's slices.
        firsts: The index of its first event in the batch.
        ends: The index after its last.
        bounds: Its start and end in the slicer's own unit.
    """

    counts: Array
    owners: Array
    numbers: Array
    firsts: Array
    ends: Array
    bounds: tuple[Array, Array]


class Slicer(ShownBySettings):
    """The base of the slicers. Calling one on an event array gives the list of its slices, as copies."""

    reset_time = False
    by_time = True  # else bounds count events
    needs_extent = False  # bounds depend on how the recording ends

    def __call__(self, events: Any) -> list[np.ndarray]:
        batch = Events.of([events])
        cuts = self.cut(batch)
        slices = [join([batch.values[first:end]]) for first, end in zip(cuts.firsts, cuts.ends, strict=True)]
        if self.reset_time:
            for part, start in zip(slices, cuts.bounds[0], strict=True):
                part["t"] -= start
        return slices

    def slice(self, data: Any, targets: Any = None) -> tuple[list[np.ndarray], Any]:
        """The slices, and `targets` as they are, as Tonic's slicers give them."""
        return self(data), targets

    def count_slices(self, extent: Extent) -> Any:
        """How many slices there are. Unless `needs_extent`, more events never mean fewer slices."""
        raise NotImplementedError

    def bounds(self, numbers: Array, extent: Extent) -> tuple[Array, Array]:
        """The int64 starts and ends of these slices."""
        raise NotImplementedError

    def count_is_fixed(self) -> bool:
        """Whether `count_slices` stays the same as more of the recording is read."""
        return self.needs_extent

    def needed_from(self, number: int, extent: Extent) -> int:
        """Nothing before this belongs to slice `number` or a later one."""
        return int(self.bounds(np.array([number]), extent)[0][0])

    def for_recording(self, annotations: Mapping[str, Any]) -> Slicer:
        return self

    def cut(self, batch: Events, extent: Extent | None = None) -> Cuts:
        """With an `extent`, that is cut instead of the time from the first event to the last."""
        batch.check()
        extent = extent or extent_of(batch)
        counts = self.count_slices(extent) + np.zeros(len(batch), np.int64)
        owners = np.arange(len(batch)).repeat(counts)
        numbers = np.arange(len(owners)) - offsets_of(counts)[owners]
        bounds = self.bounds(numbers, Extent(*(values[owners] for values in extent)))
        if self.by_time:
            firsts, ends = np.empty((2, len(owners)), np.int64)
            kernels.locate(batch.values, batch.offsets, owners, bounds[0], firsts)
            kernels.locate(batch.values, batch.offsets, owners, bounds[1], ends)
        else:
            firsts, ends = (batch.offsets[owners] + np.minimum(b, extent.events[owners]) for b in bounds)
        return Cuts(counts, owners, numbers, firsts, ends, bounds)


def _ceil(values: Any) -> Array:
    return np.ceil(values).astype(np.int64)


def _fraction(overlap: float) -> float:
    if not 0 <= number("overlap", overlap) < 1:
        raise ValueError(f"overlap is a fraction of a bin here, from 0 to below 1, not {overlap!r}.")
    return overlap


def _even_bins(numbers: Array, total: Any, bins: int, overlap: float) -> tuple[Array, Array]:
    """Equal bins that together cover `range(total)`."""
    starts = numbers * (1.0 - overlap)
    units = (bins - 1) * (1.0 - overlap) + 1
    ends = np.where(numbers == bins - 1, total, _ceil((starts + 1) * total / units))
    return _ceil(starts * total / units), ends


class SliceByTime(Slicer):
    """Windows of one duration.

    Args:
        time_window: The duration, in microseconds.
        overlap: How many microseconds a window shares with the one before. Negative values leave gaps.
        include_incomplete: False drops the tail, as `keep_tail=False` does. True with `keep_tail=False` is
            Tonic's option, which misses a last event that falls exactly on a window's end.
        start_time: The origin of the windows. By default the recording's first event.
        end_time: Where they stop. By default after its last event.
        reset_time: Count times from each window's start.
        keep_tail: Add the last, incomplete window, so that no event is lost. False gives Tonic's results.
    """

    def __init__(
        self,
        time_window: float,
        overlap: float = 0,
        include_incomplete: bool | None = None,
        start_time: float | None = None,
        end_time: float | None = None,
        reset_time: bool = False,
        *,
        keep_tail: bool = True,
    ) -> None:
        self.time_window = number("time_window (in microseconds)", time_window, 1, MAX_TIME)
        self.overlap = number("overlap", overlap, -MAX_TIME)
        if overlap >= time_window:
            raise ValueError(f"overlap must be less than time_window, {time_window}, not {overlap!r}.")
        self.include_incomplete = include_incomplete
        self.start_time, self.end_time = time_limits(start_time, end_time)
        self.reset_time = reset_time
        self.keep_tail = keep_tail and include_incomplete is not False

    def _origin(self, extent: Extent) -> Any:
        return extent.first if self.start_time is None else self.start_time

    def count_slices(self, extent: Extent) -> Any:
        stride = self.time_window - self.overlap
        duration = (extent.last if self.end_time is None else self.end_time) - self._origin(extent)
        steps = (duration - self.time_window) / stride
        if not self.keep_tail:
            counts = (np.ceil(steps) if self.include_incomplete else np.floor(steps)) + 1
        elif self.end_time is None:
            counts = np.minimum(np.floor(steps) + 2, np.floor(duration / stride) + 1)
        else:
            counts = np.minimum(np.ceil(steps) + 1, np.ceil(duration / stride))
        if self.start_time is None or self.end_time is None:
            counts = counts * (extent.events > 0)
        if np.max(counts) > MAX_TIME_WINDOWS:
            raise DataError(
                f"{np.max(duration)} microseconds make more than {MAX_TIME_WINDOWS:,} windows of "
                f"{self.time_window}",
                fix="Check that the times are undamaged microseconds, and start_time and end_time.",
            )
        return np.maximum(counts, 1).astype(np.int64)

    def bounds(self, numbers: Array, extent: Extent) -> tuple[Array, Array]:
        starts = numbers * float(self.time_window - self.overlap) + self._origin(extent)
        ends = starts + self.time_window
        if self.keep_tail and not self.overlap:  # leave rounding no gap between fractional windows
            ends = (numbers + 1) * float(self.time_window) + self._origin(extent)
        if self.keep_tail and self.end_time is not None:
            ends = np.maximum(starts, np.minimum(ends, self.end_time))
        return _ceil(starts), _ceil(ends)

    def count_is_fixed(self) -> bool:
        return self.end_time is not None


def time_limits(start_time: float | None, end_time: float | None) -> tuple[float | None, float | None]:
    start = None if start_time is None else number("start_time", start_time, -MAX_TIME, MAX_TIME)
    end = None if end_time is None else number("end_time", end_time, -MAX_TIME, MAX_TIME)
    if start is not None and end is not None and end <= start:
        raise ValueError(f"end_time must be after start_time, {start}, not {end}.")
    return start, end


class SliceByTimeBins(Slicer):
    """A fixed number of windows of equal duration.

    Args:
        bin_count: How many.
        overlap: The fraction of a bin that it shares with the one before.
        start_time: Where the first begins. By default at the recording's first event.
        end_time: Where the last ends. By default after its last event.
        keep_tail: Cover the whole recording. False gives Tonic's bins of `duration // bin_count`.
    """

    needs_extent = True

    def __init__(
        self,
        bin_count: int,
        overlap: float = 0,
        *,
        start_time: float | None = None,
        end_time: float | None = None,
        keep_tail: bool = True,
    ) -> None:
        self.bin_count = whole("bin_count", bin_count, 1)
        self.overlap = _fraction(overlap)
        self.start_time, self.end_time = time_limits(start_time, end_time)
        self.keep_tail = keep_tail

    def count_slices(self, extent: Extent) -> Any:
        return self.bin_count

    def bounds(self, numbers: Array, extent: Extent) -> tuple[Array, Array]:
        origin = extent.first if self.start_time is None else _ceil(self.start_time)
        end = extent.last + self.keep_tail if self.end_time is None else _ceil(self.end_time)
        duration = np.maximum(end - origin, 0)
        if self.keep_tail:
            starts, ends = _even_bins(numbers, duration, self.bin_count, self.overlap)
            return starts + origin, ends + origin
        width = duration // self.bin_count * (1 + self.overlap)
        starts = numbers * (width * (1 - self.overlap)) + origin
        return _ceil(starts), _ceil(starts + width)


class SliceByEventCount(Slicer):
    """Slices of a fixed number of events.

    Args:
        event_count: How many.
        overlap: How many of them a slice shares with the one before.
        include_incomplete: Tonic's name for `keep_tail`. Where it is given, it decides.
        keep_tail: Add the last, shorter slice, so that no event is lost. False gives Tonic's results.
    """

    by_time = False

    def __init__(
        self,
        event_count: int,
        overlap: int = 0,
        include_incomplete: bool | None = None,
        *,
        keep_tail: bool = True,
    ) -> None:
        self.event_count = whole("event_count", event_count, 1)
        self.overlap = whole("overlap", overlap)
        if overlap >= event_count:
            raise ValueError(f"overlap must be less than event_count, {event_count}, not {overlap!r}.")
        self.keep_tail = keep_tail if include_incomplete is None else include_incomplete

    def count_slices(self, extent: Extent) -> Any:
        stride = self.event_count - self.overlap
        beyond = np.maximum(extent.events - self.event_count, 0)
        if not self.keep_tail:
            return beyond // stride + 1
        return np.minimum(-(-beyond // stride), np.maximum(extent.events - 1, 0) // stride) + 1

    def bounds(self, numbers: Array, extent: Extent) -> tuple[Array, Array]:
        starts = numbers * (self.event_count - self.overlap)
        return starts, starts + self.event_count


class SliceByEventBins(Slicer):
    """A fixed number of slices with equally many events.

    Args:
        bin_count: How many slices.
        overlap: The fraction of a bin that it shares with the one before.
        keep_tail: Cover the whole recording. False gives Tonic's bins of `events // bin_count`.
    """

    by_time = False
    needs_extent = True

    def __init__(self, bin_count: int, overlap: float = 0, *, keep_tail: bool = True) -> None:
        self.bin_count = whole("bin_count", bin_count, 1)
        self.overlap = _fraction(overlap)
        self.keep_tail = keep_tail

    def count_slices(self, extent: Extent) -> Any:
        return self.bin_count

    def bounds(self, numbers: Array, extent: Extent) -> tuple[Array, Array]:
        if self.keep_tail:
            return _even_bins(numbers, extent.events, self.bin_count, self.overlap)
        width = np.floor(extent.events // self.bin_count * (1 + self.overlap))
        starts = numbers * np.floor(width * (1 - self.overlap))
        return _ceil(starts), _ceil(starts + width)


class _Listed(Slicer):
    """Windows that are given one by one, in any order."""

    def _set_windows(self, starts: Any, ends: Any, lowest: int) -> tuple[list[int], list[int]]:
        given = np.asarray(starts, np.float64), np.asarray(ends, np.float64)
        if given[0].ndim != 1 or given[0].shape != given[1].shape:
            raise ValueError(f"{type(self).__name__} needs two flat lists of the same length.")
        if not ((lowest <= given[0]) & (given[0] <= given[1])).all():
            raise ValueError(f"{type(self).__name__} needs {lowest} <= start <= end for every slice.")
        self._starts, self._ends = (_ceil(np.minimum(bounds, MAX_TIME)) for bounds in given)
        self._earliest = np.minimum.accumulate(self._starts[::-1])[::-1].copy()
        return self._starts.tolist(), self._ends.tolist()

    def count_slices(self, extent: Extent) -> Any:
        return len(self._starts)

    def bounds(self, numbers: Array, extent: Extent) -> tuple[Array, Array]:
        return self._starts[numbers], self._ends[numbers]

    def count_is_fixed(self) -> bool:
        return True

    def needed_from(self, number: int, extent: Extent) -> int:
        return int(self._earliest[number])


class SliceAtIndices(_Listed):
    """Slices between given events.

    Args:
        start_indices: Each slice's first event.
        end_indices: The event after each slice's last.
    """

    by_time = False

    def __init__(self, start_indices: Sequence[int], end_indices: Sequence[int]) -> None:
        self.start_indices, self.end_indices = self._set_windows(start_indices, end_indices, 0)


class SliceAtTimePoints(_Listed):
    """Slices between given times.

    Args:
        start_tw: Each slice's start, in microseconds.
        end_tw: Each slice's end.
        reset_time: Count times from each slice's start.
    """

    def __init__(
        self, start_tw: Sequence[float], end_tw: Sequence[float], *, reset_time: bool = False
    ) -> None:
        self.start_tw, self.end_tw = self._set_windows(start_tw, end_tw, -MAX_TIME)
        self.reset_time = reset_time


class SliceAtLabels(Slicer):
    """For `Sliced`: a slice for each label interval of a recording, such as each gesture of DVS Gesture.

    Args:
        time_window: For recordings with boxes instead: a slice of this many microseconds up to and
            including each time that has boxes.
        reset_time: Count times from each slice's start.
    """

    def __init__(self, time_window: int | None = None, *, reset_time: bool = False) -> None:
        self.time_window = None if time_window is None else whole("time_window", time_window, 1)
        self.reset_time = reset_time

    def count_slices(self, extent: Extent) -> Any:
        raise TypeError("SliceAtLabels needs a recording's labels: use it in fd.events.Sliced.")

    def for_recording(self, annotations: Mapping[str, Any]) -> Slicer:
        if self.time_window is None and "intervals" in annotations:
            _, starts, ends = annotations["intervals"].T
        elif self.time_window is not None and "box_times" in annotations:
            ends = np.unique(annotations["box_times"]) + 1
            starts = ends - self.time_window
        else:
            raise DataError(
                f"The recording has no {'label intervals' if self.time_window is None else 'boxes'}",
                fix="Put NAME_labels.csv beside it, or NAME_bbox.npy and pass SliceAtLabels a time_window.",
            )
        return SliceAtTimePoints(starts, ends, reset_time=self.reset_time)
