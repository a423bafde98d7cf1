"""The columns that the steps work on: many samples' events end to end, or their frames in one array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from flash_data.codecs.edits import CODE, MATRIX, Edit
from flash_data.core.columns import Picture, Ragged, offsets_of
from flash_data.core.placement import Placement
from flash_data.events import kernels
from flash_data.events.formats import base
from flash_data.events.formats.base import EVENT, Sensor, Survey
from flash_data.support import buffers

_ANY_SENSOR = Sensor(base.MAX_SIDE, base.MAX_SIDE)
_SORT_FIRST = "Put fd.events.SortByTime() before this step."


@dataclass
class Events(Ragged, Picture):
    """Steps never write to the values: each makes a new column.

    Attributes:
        durations: int64 [B], the length in microseconds of samples that are slices.
        starts: int64 [B], where their windows begin, on the clock of their events.
        salts: uint64 [B], seeds for draws made event by event, where a run of slices shares its seed.
        room: The batch will be padded to this many samples.
    """

    sensor: Sensor | None = None
    durations: np.ndarray | None = None
    surveyed: Survey | None = None
    starts: np.ndarray | None = None
    salts: np.ndarray | None = None
    room: int = 0

    @classmethod
    def of(cls, parts: Sequence[Any], sensor: Sensor | None = None) -> Events:
        arrays = list(map(base.as_events, parts))
        is_usable = len(arrays) == 1 and arrays[0].flags.writeable  # the kernels are compiled for such
        values = arrays[0] if is_usable else base.join(arrays)
        base.check_polarities(values)
        return cls(values, offsets_of(list(map(len, arrays))), sensor)

    def sizes(self) -> np.ndarray:
        return np.full((len(self), 2), (self.sensor or _ANY_SENSOR)[:2])

    def holding(self, values: list[Any]) -> Events:
        made = Events.of(values)
        return replace(self, values=made.values, offsets=made.offsets, surveyed=None)

    def moved(self, placement: Placement) -> Self:
        """Only by whole pixels and mirrors. Events that leave the view are dropped."""
        if placement.turn is not None or (np.abs(placement.scale) != 1).any():
            raise ValueError(
                "Events can be cropped and mirrored. Resize them with Downsample, and turn their frames."
            )
        moves = np.tile(kernels.UNMOVED, (len(self), 1))
        moves[:, kernels.SCALES] = placement.scale
        # A pixel's far edge becomes its near one in a mirror.
        moves[:, kernels.OFFSETS] = -placement.shift * placement.scale - (placement.scale < 0)
        result = self.rewritten(kernels.move, moves, placement.view.reshape(-1, 4).astype(np.int64))
        width, height = placement.canvases()[0].tolist()
        return replace(result, sensor=(self.sensor or _ANY_SENSOR)._replace(width=width, height=height))

    def span(self) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's first and last time; 0 for an empty one."""
        if not len(self.values):
            return np.zeros(len(self), np.int64), np.zeros(len(self), np.int64)
        times = self.values["t"]
        filled = self.counts() > 0
        return times[self.offsets[:-1] * filled] * filled, times[self.offsets[1:] - 1] * filled

    def own_seeds(self, seeds: np.ndarray) -> np.ndarray:
        """For draws that are made event by event, which must not repeat from one slice to the next."""
        return seeds if self.salts is None else seeds ^ self.salts

    def rewritten(self, kernel: Callable[..., None], *arguments: Any, subset: bool = False) -> Self:
        """Run a kernel that writes at most as many events as it reads. A `subset` needs no new checks."""
        out = buffers.empty(len(self.values), EVENT)
        offsets = np.zeros(len(self.offsets), np.int64)
        kernel(self.values, self.offsets, out, offsets, *arguments)
        return replace(
            self, values=out[: offsets[-1]], offsets=offsets, surveyed=self.surveyed if subset else None
        )

    def sorted(self) -> Events:
        if self.survey().ordered:
            return self
        events = base.join([base.sorted_by_time(self[sample]) for sample in range(len(self))])
        return replace(self, values=events, surveyed=self.survey()._replace(ordered=True))

    def survey(self) -> Survey:
        """Bounds on the coordinates, which a subset may have inherited, and whether times are sorted."""
        if self.surveyed is None:
            self.surveyed = base.survey(self.values, self.offsets)
        return self.surveyed

    def has_window_outside(self, start: float | None, end: float | None) -> bool:
        """Whether a slice lies wholly before `start` or from `end` on, by its recording's clock."""
        if self.starts is None or self.durations is None:
            return False
        early = start is not None and ((self.starts > 0) & (self.starts + self.durations <= start)).any()
        return bool(early or (end is not None and (self.starts >= end).any()))

    def check(self, sensor: Sensor | None = None, ordered: bool = True, fix: str = _SORT_FIRST) -> None:
        """Kernels index by coordinate and search by time unchecked, so this comes before each."""
        is_inside = sensor is None or self.survey().fits(sensor)
        if is_inside and (not ordered or self.survey().ordered):
            return
        if sensor is not None:
            base.check_inside(self.values, sensor)
        for sample in range(len(self)) if ordered else ():
            base.check_sorted(self[sample]["t"], fix)
        self.surveyed = base.survey(self.values, self.offsets)  # the culprits have been dropped since

    def extent(self) -> Sensor:
        """A size that holds every event, for steps that need no `sensor_size`."""
        self.check(_ANY_SENSOR)
        width, height, _ = self.survey()
        if width * height > base.MAX_PIXELS:
            self.check(self.sensor or Sensor(base.MAX_SIDE // 2, base.MAX_SIDE // 2))
            width, height, _ = self.survey()
        return Sensor(width, height)


@dataclass
class Frames(Picture):
    """`values` is [B, ...]. With `lengths`, its next axis is time, padded with zeros.

    Frames that are `flat` come from a sensor of one row, and have no axis for y. `room` is a longer array
    that began with the values when they were made, so that padding need not copy them all.
    """

    values: np.ndarray
    lengths: np.ndarray | None = None
    flat: bool = False
    room: np.ndarray | None = None

    @classmethod
    def of(cls, parts: Sequence[Any]) -> Frames:
        arrays = [np.asarray(part) for part in parts]
        first = arrays[0]
        if all(array.shape == first.shape for array in arrays):
            return cls(np.stack(arrays))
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
        return cls(frames, lengths)

    def holding(self, values: list[Any]) -> Frames:
        return replace(Frames.of(values), flat=self.flat)

    def from_sensor(self, sensor: Sensor | None) -> Frames:
        """The same frames, known to be made of this sensor's events."""
        return replace(self, flat=sensor is not None and sensor[:2] == (self.values.shape[-1], 1))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, sample: int) -> np.ndarray:
        return self.values[sample] if self.lengths is None else self.values[sample, : self.lengths[sample]]

    def sizes(self) -> np.ndarray:
        if self.flat:
            return np.full((len(self), 2), (self.values.shape[-1], 1))
        if self.values.ndim < 3 or self.values.dtype.kind not in "biuf":
            raise ValueError("This step takes frames [..., H, W]: put it in augment_frames.")
        return np.full((len(self), 2), self.values.shape[:-3:-1])

    def moved(self, placement: Placement) -> Self:
        """By nearest neighbour, which keeps counts whole. Of edits, it knows warps alone."""
        frames = self._sampled(placement)
        for edits in () if placement.edits is None else placement.edits.transpose(1, 0, 2):
            is_warp = edits[:, CODE, None, None] == Edit.WARP
            turn = np.where(is_warp, edits[:, MATRIX].reshape(-1, 2, 3), np.eye(2, 3))
            frames = frames._sampled(replace(Placement.whole(placement.size), turn=turn))
        return frames

    def _sampled(self, placement: Placement) -> Self:
        frames = self.values[..., None, :] if self.flat else self.values
        columns, rows = placement.canvases()[0].tolist()
        height, width = frames.shape[-2:]
        out = np.empty((*frames.shape[:-2], rows, columns), frames.dtype)
        bits = f"u{frames.itemsize}"
        old = np.require(frames, requirements=["C", "W"]).view(bits).reshape(len(frames), -1, height * width)
        maps = placement.matrices()
        views = np.rint(placement.view).reshape(-1, 4).astype(np.int64)
        maps[:, :, 2] += maps[:, :, :2].sum(2) / 2  # from a pixel's index, by way of its centre
        new = out.view(bits).reshape(len(frames), -1, rows * columns)
        sources = np.empty(rows * columns, np.int32)
        kernels.warp(old, height, width, maps.reshape(-1, 6), views, new, columns, sources)
        return replace(self, values=out.squeeze(-2) if self.flat else out, room=None)
