"""The bases of transforms and representations."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.plan import NO_SEEDS, Op, run_ops
from flash_data.events.columns import Events, Frames
from flash_data.events.formats.base import Sensor, as_sensor
from flash_data.support.optional import built_in
from flash_data.support.randomness import seed_from

SensorSize = tuple[int, int, int] | tuple[int, int]


class ShownBySettings:
    """An object that is no more than its public attributes."""

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(shown)})"


class Step(ShownBySettings, Op):
    """An op that can also be called on one sample."""

    sensor_size: tuple[int, int, int] | None = None
    place = "native"
    takes_frames_too = False
    _takes = "events"
    _random = False
    _resizes = False

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("flash_data."):
            built_in(cls)

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return self._random

    def __call__(self, events: Any, rng: np.random.Generator | None = None) -> Any:
        """The result for one event array, or one array or CPU tensor of frames, which is left as it is.

        Random steps draw from `rng`, or else from NumPy's global generator.
        """
        if not looks_like_events(events) and (self.takes_frames_too or self._takes == "frames"):
            result = self._alone("frames", Frames(np.asarray(events)[None]), rng)
            return torch.from_numpy(result) if isinstance(events, torch.Tensor) else result
        return self._alone("events", Events.of([events]), rng)

    def _alone(self, name: str, column: Events | Frames, rng: np.random.Generator | None) -> Any:
        seeds = NO_SEEDS
        if self._random:
            seeds = np.random.randint(1 << 64, size=1, dtype=np.uint64) if rng is None else seed_from(rng)
        (result,) = run_ops([self], Batch({name: column}, 1), seeds).settled().columns.values()
        return result[0]

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        given = self._input(batch)
        result = self._apply(given, seeds)
        if isinstance(result, Events):
            return batch.changed(events=result)
        return batch.changed(events=None, frames=result.from_sensor(self._known_sensor(given.sensor)))

    def _apply(self, batch: Events, seeds: np.ndarray) -> Events | Frames:
        """For steps that change nothing but the events."""
        raise NotImplementedError

    def _input(self, batch: Batch) -> Any:
        if self._takes not in batch.columns:
            got = "frames" if self._takes == "events" else "events"
            raise TypeError(f"{type(self).__name__} takes {self._takes}, but the step before it gives {got}.")
        return batch.columns[self._takes]

    def in_evaluation(self) -> list[Step]:
        """What stands for it there, if training has it as an augmentation."""
        return [] if self._random else [self]

    def _sensor_after(self, sensor: Sensor | None) -> Sensor | None:
        return self._known_sensor(sensor)

    def _known_sensor(self, inherited: Sensor | None) -> Sensor | None:
        return inherited if self.sensor_size is None else Sensor(*self.sensor_size)

    def _checked_sensor(self, batch: Events, ordered: bool = False) -> Sensor:
        """The sensor, once every event is known to be inside it."""
        sensor = self._known_sensor(batch.sensor)
        if sensor is None:
            raise ValueError(
                f"{type(self).__name__} needs the sensor's size, and no file header gave it. Pass "
                "sensor_size=(width, height, polarities) to it or to the source: (34, 34, 2) for N-MNIST."
            )
        batch.check(sensor, ordered)
        return sensor


def looks_like_events(value: object) -> bool:
    """Events are columns by name, and frames a plain array."""
    return isinstance(value, Mapping) or (isinstance(value, np.ndarray) and value.dtype.names is not None)


def has_one_row(batch: Batch) -> bool:
    """Whether the sensor has a height of 1, as a cochlea does. Steps then act along x alone."""
    return bool(batch.placement().size[0, 1] == 1)


def first_sensor(steps: Iterable[Op]) -> Sensor | None:
    """A size that is given to one step also holds for the steps before it, back to one that may resize."""
    for step in steps:
        if isinstance(step, Step) and step.sensor_size is not None:
            return Sensor(*step.sensor_size)
        if not isinstance(step, Step) or step._resizes:
            break
    return None


def sensor_after(steps: Iterable[Op], sensor: Sensor | None) -> Sensor | None:
    for step in steps:
        sensor = step._sensor_after(sensor) if isinstance(step, Step) else sensor
    return sensor


def sensor_setting(size: Sequence[int] | None) -> tuple[int, int, int] | None:
    sensor = as_sensor(size)
    return None if sensor is None else (sensor.width, sensor.height, sensor.polarities)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """A finite number from `low` to `high`."""
    if not isinstance(value, int | float | np.integer | np.floating) or not math.isfinite(value):
        raise ValueError(f"{name} must be a number, not {value!r}.")
    if not low <= value <= high:
        wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")
    return value.item() if isinstance(value, np.generic) else value


def whole(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if number(name, value, low, high) != int(value):
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    return int(value)


def pair(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> tuple[Any, Any]:
    """Two numbers, or one for both."""
    values = list(value) if isinstance(value, list | tuple) else [value, value]
    if len(values) != 2:
        raise ValueError(f"{name} must be a number or a pair, not {value!r}.")
    return number(name, values[0], low, high), number(name, values[1], low, high)


def interval(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> tuple[Any, Any]:
    """A range to draw from, or one number."""
    first, last = pair(name, value, low, high)
    if first > last:
        raise ValueError(f"{name} must be (low, high), not {value!r}.")
    return first, last


def sides(name: str, value: Any) -> tuple[int, int]:
    width, height = pair(name, value)
    return whole(name, width, 1), whole(name, height, 1)


def between(bounds: tuple[float, float], draws: np.ndarray) -> np.ndarray:
    return bounds[0] + draws * (bounds[1] - bounds[0])
