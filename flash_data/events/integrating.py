"""`EventDownsampling`."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np

from flash_data.core.batch import Batch
from flash_data.events import frame_kernels
from flash_data.events.columns import Events
from flash_data.events.formats.layout import from_columns
from flash_data.events.kernels import T_OFFSET
from flash_data.events.representations import ToFrame
from flash_data.events.step import SensorSize, number, sides, whole
from flash_data.events.transforms import Downsample
from flash_data.support.built_in import built_in


@built_in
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
        made = Events.of([self._fired(events[sample], events) for sample in range(len(events))])
        return batch.changed(events=replace(events, values=made.values, offsets=made.offsets, surveyed=None))

    def _fired(self, events: np.ndarray, batch: Events) -> np.ndarray:
        assert batch.sensor is not None
        width, height, _ = batch.sensor
        differentiates = self.downsampling_method == "differentiator"
        step = self.dt * 1000
        window = self.dt / self.differentiator_time_bins * 1000 if differentiates else step
        to_frame = ToFrame((width, height, 2), window, keep_tail=self.keep_tail, dtype="int32")
        spikes = to_frame(events).reshape(-1, 2, height * width)
        frame_kernels.integrate_and_fire(spikes, np.zeros(height * width, np.int64), self.noise_threshold)
        if differentiates:
            totals = np.add.reduceat(spikes, np.arange(0, len(spikes), self.differentiator_time_bins))
            moment, pixel, p = np.nonzero(np.diff(totals, axis=0).swapaxes(1, 2) > 0)
        else:
            moment, is_off, pixel = np.nonzero(spikes[:, ::-1])
            p = 1 - is_off
        return from_columns({"x": pixel % width, "y": pixel // width, "t": np.floor(moment * step), "p": p})
