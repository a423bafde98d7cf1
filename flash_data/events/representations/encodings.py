"""Representations that are no plain stack of pictures."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured

from flash_data.core.batch import Batch
from flash_data.errors import DataError
from flash_data.events import kernels
from flash_data.events.columns import Events, Frames
from flash_data.events.representations.grids import Representation, ToFrame
from flash_data.events.step import SensorSize, number, sensor_setting, whole
from flash_data.support.optional import built_in


@built_in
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
        sensor, side = self._checked_sensor(batch, ordered=True), self.surface_size
        across, down = (-(-length // self.cell_size) for length in sensor[:2])
        shape = len(batch), across * down, sensor.polarities
        sums, latest, totals = np.zeros((*shape, side, side)), np.full(shape, -1), np.zeros(shape, np.int64)
        settings = self.cell_size, across, self.time_window, self.tau, self.decay == "lin"
        for i in range(len(batch)):
            previous = np.empty(len(batch[i]), np.int64)
            kernels.averaged_surfaces(batch[i], sums[i], previous, latest[i], totals[i], *settings)
        return Frames((sums / totals.clip(1)[..., None, None]).astype(np.float32))


@built_in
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
        self.n_bits = whole("n_bits", number("n_bits", n_bits, 2, 64))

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


@built_in
class ToSparseTensor(ToFrame):
    """`ToFrame`, with its arguments, as a sparse tensor. In a task, `on_device` makes the batch sparse."""

    def _alone(self, name: str, column: Events | Frames, rng: np.random.Generator | None) -> Any:
        return torch.from_numpy(super()._alone(name, column, rng)).to_sparse()


@built_in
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
