"""What the event tasks share: their four lists of steps, and the Plan that these become."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from flash_data.augment import choice
from flash_data.augment.libraries import has_no_own_code, is_stock_step, name_of
from flash_data.core.batch import Batch
from flash_data.core.info import Info
from flash_data.core.learning import ReaderAdapter
from flash_data.core.plan import Call, Op, Plan, Samples, Setting, run_ops
from flash_data.core.reader import Reader
from flash_data.core.task import Task, is_replaced
from flash_data.events.columns import Events, Frames
from flash_data.events.formats.base import Sensor
from flash_data.events.formats.recording import NO_LABEL
from flash_data.events.representations import (
    NumpyAsType,
    Representation,
    ToSparseTensor,
    ToStackedHistogram,
    ToVoxelGrid,
)
from flash_data.events.sources.samples import (
    as_recording,
    sensors_in,
    sensors_of,
    with_fields,
    with_sensor_sizes,
)
from flash_data.events.sources.sequences import IN_SEQUENCES
from flash_data.events.step import Step, first_sensor, sensor_after
from flash_data.events.tasks import evaluation
from flash_data.events.tasks.sequence_layout import SequenceLayout, is_sequence_batch
from flash_data.events.tasks.steps import Numbered, Steps, UsersStep, steps_of, with_recipes, within_memory
from flash_data.events.transforms.random import FrameStep, RandomTimeReversal
from flash_data.support.counters import timed

_ROLES = {"frames": "image", "boxes": "boxes", "labels": "per_box", "box_times": "per_box"}
_BRIGHT_PERCENTILE = 95  # so that a hot pixel does not make the rest pale
_EXACT_IN_FLOAT32 = 1 << 24
_CARRIED = ("start", "recording", "seat")


class EventTask(Task, ReaderAdapter):
    """Between the steps a sample is a dict of `label`, its other fields, and `events` or, later, `frames`."""

    _has_boxes = False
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
        for step in self._transform + self._augment_events + self._representation[:1]:
            parts = list(choice.steps_of(step.function)) if isinstance(step, UsersStep) else []
            for part in parts[:1] if step in self._representation else parts:
                if is_stock_step(part) and name_of(part) != "Identity":
                    raise _finds_no_picture(part)
        for step in self._augment_frames:
            if isinstance(step, Step) and not isinstance(step, FrameStep) and not step.takes_frames_too:
                raise ValueError(f"{type(step).__name__} takes events, so it cannot be in augment_frames.")
        if all(
            isinstance(step, Step) and not isinstance(step, Representation) for step in self._representation
        ):
            raise ValueError("representation must make frames, as ToFrame(sensor_size, n_time_bins=3) does.")

    def receive_info(self, info: Info) -> None:
        self._source_sensors |= sensors_in(info)

    def adapt_reader(self, reader: Reader) -> Reader:
        self._source_sensors = sensors_of(reader)
        return with_sensor_sizes(reader)

    def make_plan(self, setting: Setting) -> Plan:
        in_sequences = IN_SEQUENCES in setting.info.facts
        if in_sequences:
            self._check_sequences()
        # The representation's first step gets events, so it is the user's own, whichever library made it.
        first, *others = self._representation
        representation = [first, *with_recipes(others, setting.epoch, self._has_boxes, may_draw=False)]
        if self.training:
            before_frames = []
            augment_frames = with_recipes(self._augment_frames, setting.epoch, self._has_boxes, may_draw=True)
        else:
            before_frames = evaluation.on_events(self._augment_events)
            augment_frames = evaluation.on_frames(self._augment_frames, self._has_boxes)
        representation = before_frames + representation
        steps = [*self._transform, *self._augment_events, *representation, *augment_frames]
        numbered: list[Op] = [Numbered(step, number) for number, step in enumerate(steps)]

        frames_begin = len(self._transform) + len(self._augment_events)
        frames_end = frames_begin + len(representation)
        make_frames = functools.partial(_with_frames, numbered[frames_begin:frames_end])
        if self.training and self._augment_events:
            kept = self._transform
            cached, ops = numbered[: len(kept)], numbered[len(kept) :]
        else:
            kept = self._transform + before_frames + self._representation
            cached = numbered[: len(self._transform)] + numbered[frames_begin:frames_end]
            ops = numbered[frames_end:]
            if is_replaced(self, "prepare"):  # which may leave the events as they are
                ops.insert(0, Call(make_frames))

        given = [step.function if isinstance(step, UsersStep) else step for step in kept]
        makes_sparse = isinstance(self._representation[-1], ToSparseTensor)
        plan = Plan(
            gather=functools.partial(self._gather, prepared=False),
            cached=cached,
            ops=ops,
            layout=functools.partial(self._layout, in_sequences),
            device=[Call(self._on_device, is_optional=not makes_sparse)],
            rows=_rows,
            regather=functools.partial(self._gather, prepared=True),
            cache_key=(self._has_boxes, given, tuple(self._sensor() or ()), self.stage == "predict"),
            catch_up=functools.partial(self._catch_up, make_frames),
            adapt=_not_for_pictures,
            with_keys=_with_keys,
            size_of=_duration,
            draw=self._draw,
            meets=[IN_SEQUENCES],
            decoding=None,
        )
        return self._sensor_by_sensor(plan) if len(self._source_sensors) > 1 else plan

    # What a subclass defines.

    def _targets(self, samples: Sequence[Mapping[str, Any]], prepared: bool) -> dict[str, Any]:
        """The columns beside the label, from the samples' other fields."""
        return {}

    def _arranged(self, batch: Batch) -> Any:
        raise NotImplementedError

    def _in_sequences(self, batch: Batch, rows: SequenceLayout) -> dict[str, Any]:
        """The frames, what is to be learnt of them, and "is_labelled", from a Batch without padding."""
        raise NotImplementedError

    def _map_frames(self, batch: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """What `_arranged` has made, with its frames converted."""
        raise NotImplementedError

    def _draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        raise NotImplementedError

    def _check_sequences(self) -> None:
        if any(isinstance(step, RandomTimeReversal) for step in self._augment_events):
            raise ValueError(
                "RandomTimeReversal turns each slice round, but not their order. Leave it out of Sequences."
            )

    # From samples to columns.

    def _stated_sensor(self) -> Sensor | None:
        return first_sensor(self._transform + self._augment_events + self._representation)

    def _sensor(self, sample: object = None) -> Sensor | None:
        """The source's, or in a Mix of several the sample's own. A step that states a smaller one wins."""
        known, stated = self._source_sensors, self._stated_sensor()
        sensor = next(iter(known)) if len(known) == 1 else None
        if len(known) > 1 and isinstance(sample, Mapping) and "sensor_size" in sample:
            sensor = Sensor(*map(int, sample["sensor_size"]))
        if sensor is None or (stated and (stated.width < sensor.width or stated.height < sensor.height)):
            return stated
        return sensor

    @within_memory()
    def _gather(self, samples: Samples, prepared: bool) -> Batch:
        given = samples.columns if isinstance(samples, Batch) else {}
        is_mixed = len(self._source_sensors) > 1
        sensor = self._sensor(samples[0] if is_mixed else None)
        if prepared:
            sensor = sensor_after(self._transform, sensor)
        columns, fields = _events_or_frames(samples, sensor, prepared)
        for name in (*_CARRIED, "sensor_size") if is_mixed else _CARRIED:
            if name in given:
                columns[name] = given[name]
            elif not given and all(name in own for own in fields):
                columns[name] = [own[name] for own in fields]
        if (seats := columns.get("seat")) is not None and "events" in columns:
            columns["events"].salts = np.array([seat.salt for seat in seats], np.uint64)
            columns["events"].room = seats[0].rows * seats[0].length if len(samples) > 1 else 0
        if self.stage == "predict":
            columns["key"] = [own.get("key") for own in fields]
        return Batch(columns | self._targets(fields, prepared), len(samples), roles=_ROLES)

    def _catch_up(self, make_frames: Callable[[Batch, np.ndarray], Batch], sample: Any) -> Any:
        """A subclass's own `augment` may have left the events as they are."""
        if "frames" in sample:
            return sample
        return _rows(make_frames(self._gather([sample], prepared=True), np.zeros(1, np.uint64)))[0]

    def _sensor_by_sensor(self, plan: Plan) -> Plan:
        """A column of events has one sensor, so each camera's samples go through the steps on their own."""

        def held(samples: Samples) -> Batch:
            return Batch({"samples": samples}, len(samples))

        def by_sensor(ops: Sequence[Op], prepared: bool) -> Op:
            def apply(batch: Batch, seeds: np.ndarray) -> Batch:
                samples = list(batch.columns["samples"])
                sensors = list(map(self._sensor, samples))
                for sensor in dict.fromkeys(sensors):
                    places = [place for place, own in enumerate(sensors) if own == sensor]
                    part = self._gather([samples[place] for place in places], prepared)
                    part = run_ops(ops, part, seeds[places] if len(seeds) else seeds)
                    for place, row in zip(places, _rows(part.settled()), strict=True):
                        samples[place] = row
                return batch.changed(samples=samples)

            names = [entry for op in ops for entry in op.explain()]
            return Call(apply, names, "python" if any(op.place == "python" for op in ops) else "native")

        return replace(
            plan,
            gather=held,
            regather=held,
            cached=[by_sensor(plan.cached, prepared=False)],
            ops=[by_sensor(plan.ops, prepared=True)] if plan.ops else [],
            rows=lambda batch: list(batch.columns["samples"]),
            layout=lambda batch: plan.layout(plan.regather(batch.columns["samples"])),
        )

    # From columns to the model.

    @within_memory()
    def _layout(self, in_sequences: bool, batch: Batch) -> Any:
        with timed("augment"):
            batch = batch.settled()
        if "frames" not in batch.columns:
            raise TypeError("The representation gave events. It must give frames: an array or a tensor.")
        self._check_conversion(batch.columns["frames"].values)
        if "seat" in batch.columns:
            layout = SequenceLayout(batch.columns["seat"])
            return self._in_sequences(batch, layout) | layout.marks(batch)
        if in_sequences:
            raise TypeError(
                'A step has dropped the field "seat", which places a slice in its sequence. Keep it.'
            )
        return self._arranged(batch)

    def _keeps_type(self) -> bool:
        """Whether the user has named the type of something other than our counts, such as a point cloud."""
        ours = [step for step in self._representation if isinstance(step, Representation)]
        return bool(ours) and all(isinstance(step, NumpyAsType) for step in ours)

    def _check_conversion(self, frames: np.ndarray) -> None:
        """Integers that a user's step has made are taken for counts, but may be times."""
        is_wide = frames.dtype.kind in "iu" and frames.itemsize > 2
        is_ours = all(isinstance(step, Step) for step in self._representation + self._augment_frames)
        if is_wide and not is_ours and not self._keeps_type():
            largest = max(int(frames.max(initial=0)), -int(frames.min(initial=0)))
            if largest > _EXACT_IN_FLOAT32:
                raise ValueError(
                    f"The frames hold {largest}, which would be rounded when they become float32. To keep "
                    f'them as they are, end the representation with NumpyAsType("{frames.dtype.name}").'
                )

    def _on_device(self, batch: Any, seeds: np.ndarray) -> Any:
        if is_sequence_batch(batch):
            return batch | {"frames": self._for_model(batch["frames"])}
        return self._map_frames(batch, self._for_model)

    def _for_model(self, frames: torch.Tensor) -> torch.Tensor:
        if not frames.is_floating_point() and not self._keeps_type():
            frames = frames.float()
        return frames.to_sparse() if isinstance(self._representation[-1], ToSparseTensor) else frames

    def _picture_of(self, frames: torch.Tensor) -> np.ndarray:
        """uint8 [H, W, 3], with ON red and OFF blue. A sensor of one row is drawn against time."""
        values = np.atleast_2d(frames.detach().to_dense().float().cpu().numpy())
        made_by = self._representation[-1]
        sensor = sensor_after([*self._transform, made_by], self._sensor())
        if sensor is not None and sensor.height == 1:
            values = values.reshape(-1, values.shape[-1]).T[::-1]
        planes = values.reshape(-1, *values.shape[-2:])
        counted = isinstance(made_by, Representation) and not isinstance(made_by, ToVoxelGrid)
        if not counted or len(planes) % 2 or (sensor is not None and sensor.polarities == 1):
            off, on = (-planes).clip(0).sum(0), planes.clip(0).sum(0)
        elif isinstance(made_by, ToStackedHistogram):
            off, on = planes.reshape(2, -1, *planes.shape[1:]).sum(1)
        else:
            off, on = planes.reshape(-1, 2, *planes.shape[1:]).sum(0)
        active = np.concatenate([on[on > 0], off[off > 0]])
        bright = np.percentile(active, _BRIGHT_PERCENTILE) if len(active) else 1.0
        on, off = (np.sqrt((part / bright).clip(0, 1)) for part in (on, off))
        return (255 * np.stack([1 - off, (1 - on) * (1 - off), 1 - on], 2)).astype(np.uint8)


def _with_frames(representation: Sequence[Op], batch: Batch, seeds: np.ndarray) -> Batch:
    return batch if "frames" in batch.columns else run_ops(representation, batch, seeds)


def _events_or_frames(
    samples: Samples, sensor: Sensor | None, prepared: bool
) -> tuple[dict[str, Any], Sequence[Mapping[str, Any]]]:
    """That column with the label's, and the samples' other fields."""
    given = samples.columns if isinstance(samples, Batch) else {}
    if isinstance(samples, Batch) and isinstance(given.get("events"), Events):
        events = replace(given["events"], sensor=sensor)
        return {"events": events, "label": given["label"]}, samples.changed(events=None)
    if prepared and "frames" in (given or samples[0]):
        if isinstance(given.get("frames"), np.ndarray) and "label" in given:
            frames, labels = Frames(given["frames"]), given["label"]
        else:
            samples = list(samples)
            frames = Frames.of([sample["frames"] for sample in samples])
            labels = [sample.get("label", NO_LABEL) for sample in samples]
        frames.flat = sensor is not None and sensor.height == 1
        return {"frames": frames, "label": labels}, samples
    parts = [as_recording(sample) for sample in samples]
    fields = [part.fields for part in parts]
    events = Events.of([part.content if prepared else part.events() for part in parts], sensor=sensor)
    _note_windows(events, fields)
    return {"events": events, "label": [part.label for part in parts]}, fields


def _note_windows(events: Events, fields: Sequence[Mapping[str, Any]]) -> None:
    """A slice's window is from its "start" to its "end", unless its times have been moved since."""
    if all("start" in own and ("end" in own or "duration" in own) for own in fields):
        events.starts = np.array([own.get("window_start", own["start"]) for own in fields], np.int64)
        durations = [own["duration"] if "duration" in own else own["end"] - own["start"] for own in fields]
        events.durations = np.array(durations)


def _rows(batch: Batch) -> list[dict[str, Any]]:
    """The samples hold only what later steps need, as a cache may store them."""
    events = batch.columns.get("events")
    if events is not None:
        batch = batch.changed(duration=events.durations, window_start=events.starts)
    return list(batch.changed(origin=None, to_original=batch.columns.get("origin")))


def _with_keys(samples: Samples, keys: Sequence[str | int | None]) -> Samples:
    if isinstance(samples, Batch) and not {"events", "frames"}.isdisjoint(samples.columns):
        return samples.changed(key=list(keys))
    pairs = zip(samples, keys, strict=True)
    return [sample if key is None else with_fields(sample, key=key) for sample, key in pairs]


def _duration(sample: Any) -> float:
    if isinstance(sample, Mapping) and "frames" in sample:
        return len(sample["frames"])
    times = as_recording(sample).events()["t"]
    return float(times[-1] - times[0]) if len(times) else 0


def _not_for_pictures(function: Callable[..., Any], is_augment: bool) -> Callable[..., Any]:
    if has_no_own_code(function):
        raise _finds_no_picture(function)
    return function


def _finds_no_picture(step: Any) -> TypeError:
    return TypeError(f"{name_of(step)} would find no picture here. Pass it as the task's augment_frames=.")
