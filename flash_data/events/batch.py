"""What the steps work on: many samples' events end to end, or their frames in one array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flash_data.errors import DataError
from flash_data.events.formats import layout
from flash_data.events.formats.layout import EVENT, Sensor, Survey
from flash_data.support import buffers


def offsets_of(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


@dataclass(frozen=True)
class Boxes:
    """A batch's N boxes end to end.

    Attributes:
        corners: float32 [N, 4], xyxy.
        owners: int64 [N], ascending: each box's sample.
        placement: float64 [B, 4]: the x and y scale and offset that have been applied to each sample.
    """

    corners: np.ndarray
    labels: np.ndarray
    times: np.ndarray
    owners: np.ndarray
    placement: np.ndarray

    def kept(self, keep: np.ndarray) -> Boxes:
        return Boxes(
            self.corners[keep], self.labels[keep], self.times[keep], self.owners[keep], self.placement
        )

    def moved(self, scale: np.ndarray, offset: np.ndarray, size: tuple[int, int]) -> Boxes:
        """Each sample's boxes times `scale` plus `offset`, both [B, 2], in a picture of `size`."""
        ends = self.corners.reshape(-1, 2, 2) * scale[self.owners, None] + offset[self.owners, None]
        placement = np.hstack([self.placement[:, :2] * scale, self.placement[:, 2:] * scale + offset])
        return replace(self, placement=placement).enclosing(ends, size)

    def enclosing(self, points: np.ndarray, size: tuple[int, int]) -> Boxes:
        """Boxes around [N, k, 2] points, clipped. Those whose centre has left the picture are dropped."""
        low, high = points.min(1), points.max(1)
        centre = (low + high) / 2
        corners = np.hstack([low.clip(0, size), high.clip(0, size)]).astype(np.float32)
        keep = ((centre > 0) & (centre < size) & (corners[:, 2:] > corners[:, :2])).all(1)
        return replace(self, corners=corners).kept(keep)


@dataclass
class EventBatch:
    """Steps never write to `events`: each makes a new batch.

    Attributes:
        offsets: int64 [B + 1], where each sample's events begin.
        names: The recordings, for errors.
        durations: int64 [B], the length in microseconds of samples that are slices.
    """

    events: np.ndarray
    offsets: np.ndarray
    sensor: Sensor | None = None
    names: Sequence[str | None] | None = None
    boxes: Boxes | None = None
    durations: np.ndarray | None = None
    surveyed: Survey | None = None

    @classmethod
    def of(cls, parts: Sequence[Any], **fields: Any) -> EventBatch:
        if len(parts) == 1:
            events = layout.as_events(parts[0])
            return cls(events, np.array([0, len(events)]), **fields)
        arrays = [part if _joinable(part) else layout.as_events(part) for part in parts]
        return cls(layout.join(arrays), offsets_of([len(array) for array in arrays]), **fields)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def part(self, sample: int) -> np.ndarray:
        return self.events[self.offsets[sample] : self.offsets[sample + 1]]

    def counts(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def span(self) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's first and last time; 0 for an empty one."""
        if not len(self.events):
            return np.zeros(len(self), np.int64), np.zeros(len(self), np.int64)
        times, filled = self.events["t"], self.counts() > 0
        return times[self.offsets[:-1] * filled] * filled, times[self.offsets[1:] - 1] * filled

    def rewritten(self, kernel: Callable[..., None], *arguments: Any, subset: bool = False) -> EventBatch:
        """Run a kernel that writes at most as many events as it reads. A `subset` needs no new checks."""
        out, offsets = buffers.empty(len(self.events), EVENT), np.zeros(len(self.offsets), np.int64)
        kernel(self.events, self.offsets, out, offsets, *arguments)
        surveyed = self.surveyed if subset else None
        return EventBatch(
            out[: offsets[-1]], offsets, self.sensor, self.names, self.boxes, self.durations, surveyed
        )

    def sorted(self) -> EventBatch:
        if self.survey().ordered:
            return self
        events = layout.join([layout.sorted_by_time(self.part(sample)) for sample in range(len(self))])
        return replace(self, events=events, surveyed=self.survey()._replace(ordered=True))

    def survey(self) -> Survey:
        """Bounds on the coordinates, which a subset may have inherited, and whether times are sorted."""
        if self.surveyed is None:
            self.surveyed = layout.survey(self.events, self.offsets)
        return self.surveyed

    def check(self, sensor: Sensor | None = None, ordered: bool = True) -> None:
        """Kernels index by coordinate and search by time unchecked, so this comes before each."""
        if sensor is not None and not self.survey().fits(sensor):
            self._raise(lambda events, name: layout.outside_error(events, sensor, name))
        if ordered and not self.survey().ordered:
            self._raise(lambda events, name: layout.unsorted_error(events["t"], name))

    def extent(self) -> Sensor:
        """A size that holds every event, for steps that need no `sensor_size`."""
        self.check(Sensor(layout.MAX_SIDE, layout.MAX_SIDE))
        width, height, _ = self.survey()
        if width * height > layout.MAX_PIXELS:
            self.check(self.sensor or Sensor(layout.MAX_SIDE // 2, layout.MAX_SIDE // 2))
            width, height, _ = self.survey()
        return Sensor(width, height)

    def _raise(self, find: Callable[[np.ndarray, str | None], DataError | None]) -> None:
        for sample in range(len(self)):
            if error := find(self.part(sample), self.name(sample)):
                raise error
        self.surveyed = layout.survey(self.events, self.offsets)  # the culprits have been dropped since

    def name(self, sample: int) -> str | None:
        return None if self.names is None else self.names[sample]


def _joinable(part: Any) -> bool:
    return type(part) is np.ndarray and part.dtype == EVENT and part.ndim == 1 and part.flags.c_contiguous


@dataclass
class FrameBatch:
    """`frames` is [B, ...]. With `lengths`, its next axis is time, padded with zeros."""

    frames: np.ndarray
    lengths: np.ndarray | None = None
    boxes: Boxes | None = None

    @classmethod
    def of(cls, parts: Sequence[Any], boxes: Boxes | None = None) -> FrameBatch:
        arrays = [np.asarray(part) for part in parts]
        first = arrays[0]
        if all(array.shape == first.shape for array in arrays):
            return cls(np.stack(arrays), None, boxes)
        if any(array.ndim < 2 or array.shape[1:] != first.shape[1:] for array in arrays):
            raise ValueError(
                f"Frames may differ in their first axis only, but these have the shapes "
                f"{sorted({array.shape for array in arrays})}. Give the representation one sensor_size."
            )
        lengths = np.array([len(array) for array in arrays])
        dtype = np.result_type(*{array.dtype for array in arrays})
        frames = np.zeros((len(arrays), lengths.max(), *first.shape[1:]), dtype)
        for row, array in zip(frames, arrays, strict=True):
            row[: len(array)] = array
        return cls(frames, lengths, boxes)

    def __len__(self) -> int:
        return len(self.frames)

    def part(self, sample: int) -> np.ndarray:
        return self.frames[sample] if self.lengths is None else self.frames[sample, : self.lengths[sample]]
