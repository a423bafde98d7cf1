"""What the event tasks share: their steps, and the one way a batch goes through them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.chain import Explained, OpChain
from flash_data.core.info import Role
from flash_data.core.op import Op, run_ops
from flash_data.core.reader import Reader
from flash_data.core.task import Task
from flash_data.errors import DataError
from flash_data.events.columns import Events, Frames
from flash_data.events.formats.layout import Sensor
from flash_data.events.formats.recording import NO_LABEL
from flash_data.events.representations.encodings import NumpyAsType, ToSparseTensor
from flash_data.events.representations.grids import Representation
from flash_data.events.sources.samples import take_of, with_fields
from flash_data.events.sources.sensors import sensors_of, with_sensor_sizes
from flash_data.events.step import Step, first_sensor, sensor_after
from flash_data.events.tasks.drawing import picture_of
from flash_data.events.tasks.sequence_layout import Seating
from flash_data.events.tasks.steps import Steps, UsersStep, numbered, steps_of
from flash_data.events.transforms.random import FrameStep, RandomTimeReversal
from flash_data.support.counters import timed
from flash_data.support.randomness import seed_from

_ROLES: dict[str, Role] = {
    "events": "events",
    "frames": "frames",
    "label": "label",
    "boxes": "boxes",
    "labels": "per_box",
    "box_times": "per_box",
    "origin": "origin",
}
_CARRIED = ("start", "recording", "seat")


class EventTask(Task):
    """Between the steps a sample is a dict of `label`, its other fields, and `events` or, later, `frames`."""

    _source_sensors: frozenset[Sensor] = frozenset()

    def __init__(
        self, representation: Steps, transform: Steps, augment_events: Steps, augment_frames: Steps
    ) -> None:
        self._transform = steps_of("transform", transform)
        self._augment_events = steps_of("augment_events", augment_events)
        self._representation = steps_of("representation", representation)
        self._augment_frames = steps_of("augment_frames", augment_frames, tensors=True)
        for step in self._transform + self._representation:
            if step.is_random and not isinstance(step, UsersStep):
                place = "augment_frames" if isinstance(step, FrameStep) else "augment_events"
                raise ValueError(f"{step!r} is random. Put it in {place}, which runs in training only.")
        for step in self._transform + self._augment_events:
            if isinstance(step, Representation | FrameStep):
                place = "augment_frames" if isinstance(step, FrameStep) else "representation"
                raise ValueError(f"{type(step).__name__} belongs in {place}.")
        for step in self._augment_frames:
            if isinstance(step, Step) and not isinstance(step, FrameStep) and not step.takes_frames_too:
                raise ValueError(f"{type(step).__name__} takes events, so it cannot be in augment_frames.")
        if all(
            isinstance(step, Step) and not isinstance(step, Representation) for step in self._representation
        ):
            raise ValueError("representation must make frames, as ToFrame(sensor_size, n_time_bins=3) does.")

    def prepare(self, sample: Any) -> dict[str, Any]:
        """Runs `transform`, and unless `augment_events` is still to come, the representation."""
        chain = self.make_chain()
        return chain.row(run_ops(chain.early_ops(), chain.gather([sample], False), None))

    def augment(self, sample: Any, rng: np.random.Generator) -> dict[str, Any]:
        """Runs the remaining steps: `augment_events`, the representation and `augment_frames`."""
        chain = self.make_chain()
        batch = run_ops(chain.remaining_ops("frames" in sample), chain.gather([sample], True), seed_from(rng))
        return {name: value for name, value in sample.items() if name != "events"} | chain.row(batch)

    def finish(self, sample: Any) -> dict[str, Any]:
        """Makes the frames, if no step has."""
        chain = self.make_chain()
        return (
            sample
            if "frames" in sample
            else chain.row(run_ops(self._representation, chain.gather([sample], True), None))
        )

    def collate(self, samples: list[Any]) -> Any:
        chain = self.make_chain()
        return chain.layout(chain.gather(samples, True))

    def _keeps_type(self) -> bool:
        """Whether the user has named the type of something other than counts, such as a point cloud."""
        *earlier, last = self._representation
        return isinstance(last, NumpyAsType) and not any(isinstance(step, Representation) for step in earlier)

    def _for_model(self, frames: torch.Tensor) -> torch.Tensor:
        if not frames.is_floating_point() and not self._keeps_type():
            frames = frames.float()
        return frames.to_sparse() if isinstance(self._representation[-1], ToSparseTensor) else frames

    def make_chain(self) -> EventChain[Any]:
        raise NotImplementedError


AnyEventTask = TypeVar("AnyEventTask", bound=EventTask)


class EventChain(OpChain[AnyEventTask]):
    _expects_seats = False

    def targets(self, samples: Sequence[Mapping[str, Any]], prepared: bool) -> dict[str, Any]:
        """The columns beside the label, from the samples' other fields."""
        return {}

    def arranged(self, batch: Batch, frames: Frames, keys: list[Any] | None) -> Any:
        raise NotImplementedError

    def in_sequences(self, batch: Batch, seating: Seating) -> dict[str, Any]:
        """The frames, what is to be learnt of them, and "is_labelled", from a Batch without padding."""
        raise NotImplementedError

    def expect_sequences(self) -> None:
        self._expects_seats = True
        if any(isinstance(step, RandomTimeReversal) for step in self.task._augment_events):
            raise ValueError(
                "RandomTimeReversal turns each slice round, but not their order. Leave it out of Sequences."
            )

    def needs_device(self) -> bool:
        return super().needs_device() or isinstance(self.task._representation[-1], ToSparseTensor)

    def adapt_reader(self, reader: Reader) -> Reader:
        self.task._source_sensors = sensors_of(reader)
        return with_sensor_sizes(reader)

    def early_ops(self) -> list[Op]:
        return numbered(self._early_steps(self.task.training))

    def late_ops(self, training: bool) -> list[Op]:
        early = len(self._early_steps(training))
        return numbered(self._all_steps()[early:], early) if training else []

    def remaining_ops(self, has_frames: bool) -> list[Op]:
        """What a prepared sample still needs. A subclass may have made its frames early, or late."""
        task, late = self.task, self.late_ops(self.task.training)
        if has_frames:
            return late[len(late) - len(task._augment_frames) :] if late else []
        return late if task.training and task._augment_events else [*task._representation, *late]

    def run(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Any:
        try:
            if len(self.task._source_sensors) > 1:
                return self._run_by_sensor(list(samples), seeds, prepared)
            batch = self._finished(samples, seeds, prepared)
            with timed("collate"):
                return self.layout(batch)
        except MemoryError:
            fix = "Use fewer or longer time windows, Downsample, or smaller batches."
            raise DataError("The frames do not fit in memory", fix=fix) from None

    def _finished(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Batch:
        if not prepared:
            return self._through_ops(samples, seeds, prepared)
        batch = self.gather(samples, True)
        with timed("augment"):
            return run_ops(self.remaining_ops("frames" in batch.columns), batch, seeds).settled()

    def _run_by_sensor(self, samples: list[Any], seeds: np.ndarray, prepared: bool) -> Any:
        """A column of events has one sensor, so each camera's samples go through the steps on their own."""
        sensors, done = [self.sensor(sample=sample) for sample in samples], dict[int, Any]()
        for sensor in dict.fromkeys(sensors):
            places = [place for place, own in enumerate(sensors) if own == sensor]
            batch = self._finished([samples[place] for place in places], seeds[places], prepared).settled()
            done |= {place: self.row(batch, number) for number, place in enumerate(places)}
        with timed("collate"):
            return self.layout(self.gather([done[place] for place in range(len(samples))], True))

    def sensor(self, prepared: bool = False, sample: object = None) -> Sensor | None:
        """The source's, or in a Mix of several the sample's own. A step that states a smaller one wins."""
        known, stated = self.task._source_sensors, self.stated_sensor()
        sensor = next(iter(known)) if len(known) == 1 else None
        if len(known) > 1 and isinstance(sample, Mapping) and "sensor_size" in sample:
            sensor = Sensor(*map(int, sample["sensor_size"]))
        if sensor is None or (stated and (stated.width < sensor.width or stated.height < sensor.height)):
            sensor = stated
        return sensor_after(self.task._transform, sensor) if prepared else sensor

    def stated_sensor(self) -> Sensor | None:
        return first_sensor(self._all_steps())

    def gather(self, samples: Sequence[Any], prepared: bool) -> Batch:
        given = samples.columns if isinstance(samples, Batch) else {}
        mixed = len(self.task._source_sensors) > 1
        sensor = self.sensor(prepared, samples[0] if mixed else None)
        fields: Sequence[Mapping[str, Any]]
        if isinstance(given.get("events"), Events):
            columns = {"events": replace(given["events"], sensor=sensor), "label": given["label"]}
            fields = samples.changed(events=None)  # type: ignore[attr-defined]
        elif prepared and isinstance(given.get("frames"), np.ndarray) and "label" in given:
            columns, fields = {"frames": Frames(given["frames"]), "label": given["label"]}, samples
        elif prepared and "frames" in samples[0]:
            fields = list(samples)
            labels = [sample.get("label", NO_LABEL) for sample in fields]
            columns = {"frames": Frames.of([sample["frames"] for sample in fields]), "label": labels}
        else:
            takes = [take_of(sample) for sample in samples]
            fields = [take.fields for take in takes]
            events = Events.of([t.content if prepared else t.events() for t in takes], sensor=sensor)
            _note_windows(events, fields)
            columns = {"events": events, "label": [take.label for take in takes]}
        if "frames" in columns and sensor is not None and sensor.height == 1:
            columns["frames"] = replace(columns["frames"], flat=True)
        for name in (*_CARRIED, "sensor_size") if mixed else _CARRIED:
            if name in given or (not given and all(name in own for own in fields)):
                columns[name] = given[name] if given else [own[name] for own in fields]
        if "seat" in columns and "events" in columns:
            columns["events"].salts = np.array([seat.salt for seat in columns["seat"]], np.uint64)
            columns["events"].room = columns["seat"][0].rows * columns["seat"][0].length * (len(samples) > 1)
        if self.task.stage == "predict":
            columns["key"] = [own.get("key") for own in fields]
        return Batch(columns | self.targets(fields, prepared), len(samples), roles=_ROLES)

    def row(self, batch: Batch, number: int = 0) -> dict[str, Any]:
        """One of a batch's samples. It holds only what later steps need, as a cache may store it."""
        batch = batch.settled()
        sample, events = batch[number], batch.columns.get("events")
        if events is not None and events.durations is not None:
            sample["duration"] = int(events.durations[number])
        if events is not None and events.starts is not None:
            sample["window_start"] = int(events.starts[number])
        if (back := sample.pop("origin", None)) is not None:
            sample["placement"] = turned_round(back[None])[0]
        return sample

    def layout(self, batch: Batch) -> Any:
        with timed("augment"):
            batch = batch.settled()
        if "frames" not in batch.columns:
            raise TypeError("The representation gave events. It must give frames: an array or a tensor.")
        if "seat" in batch.columns:
            seating = Seating(batch.columns["seat"])
            return self.in_sequences(batch, seating) | seating.marks(batch)
        if self._expects_seats:
            raise TypeError(
                'A step has dropped the field "seat", which places a slice in its sequence. Keep it.'
            )
        return self.arranged(batch, batch.columns["frames"], batch.columns.get("key"))

    def size_of(self, sample: Any) -> float:
        if isinstance(sample, Mapping) and "frames" in sample:
            return len(sample["frames"])
        times = take_of(sample).events()["t"]
        return float(times[-1] - times[0]) if len(times) else 0

    def with_keys(self, samples: Sequence[Any], keys: Sequence[str | int | None]) -> Sequence[Any]:
        if isinstance(samples, Batch) and not {"events", "frames"}.isdisjoint(samples.columns):
            return samples.changed(key=list(keys))
        return [
            sample if key is None else with_fields(sample, key=key)
            for sample, key in zip(samples, keys, strict=True)
        ]

    def cache_key(self) -> object:
        task, sensor = self.task, self.sensor()
        if "prepare" in self.replaced_steps():
            return task
        steps = [s.function if isinstance(s, UsersStep) else s for s in self._early_steps(task.training)]
        return type(task).__name__, steps, None if sensor is None else tuple(sensor), task.stage == "predict"

    def explain(self) -> Explained:
        return super().explain() | {
            "prepare": [s for step in self._early_steps(True) for s in step.explain()]
        }

    def picture_of(self, frames: torch.Tensor) -> np.ndarray:
        return picture_of(frames, self.task._representation[-1], self.sensor(prepared=True))

    def _all_steps(self) -> list[Op]:
        task = self.task
        return task._transform + task._augment_events + task._representation + task._augment_frames

    def _early_steps(self, training: bool) -> list[Op]:
        task = self.task
        return task._transform + ([] if training and task._augment_events else task._representation)


def _note_windows(events: Events, fields: Sequence[Mapping[str, Any]]) -> None:
    """A slice's window begins at its "start", unless its times have been moved since."""
    if all("duration" in own or ("start" in own and "end" in own) for own in fields):
        events.durations = np.array(
            [own.get("duration", own.get("end", 0) - own.get("start", 0)) for own in fields]
        )
        if all("window_start" in own or "start" in own for own in fields):
            events.starts = np.array([own.get("window_start", own.get("start")) for own in fields], np.int64)


def turned_round(mappings: np.ndarray) -> np.ndarray:
    """The inverses of [B, 4] scales and offsets. A prepared sample's "placement" is its Origin's."""
    return np.hstack([1 / mappings[:, :2], -mappings[:, 2:] / mappings[:, :2]])
