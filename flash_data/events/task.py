"""What the event tasks share: their steps, and the one way a batch goes through them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from flash_data.core.columns import Columns
from flash_data.core.task import Operations, Place, Task
from flash_data.events.batch import Boxes, EventBatch, FrameBatch
from flash_data.events.formats.layout import Sensor
from flash_data.events.formats.recording import NO_LABEL
from flash_data.events.frame_transforms import FrameStep
from flash_data.events.pipeline import Batch, Steps, UsersStep, first_sensor, run, steps_of
from flash_data.events.representations import Representation
from flash_data.events.samples import EventSamples, take_of
from flash_data.events.step import Step
from flash_data.support.counters import timed
from flash_data.support.randomness import seed_from


@dataclass
class Work:
    """A batch on its way. `fields` holds whatever else each sample has."""

    data: Batch
    labels: Sequence[Any]
    fields: Sequence[Mapping[str, Any] | None] | None


class EventTask(Task):
    """Between the steps a sample is a dict of `label`, its other fields, and `events` or, later, `frames`."""

    _source_sensors: frozenset[Sensor] = frozenset()
    _carried: tuple[str, ...] = ("key",)

    def __init__(
        self, representation: Steps, transform: Steps, augment_events: Steps, augment_frames: Steps
    ) -> None:
        self._transform = steps_of("transform", transform)
        self._augment_events = steps_of("augment_events", augment_events)
        self._representation = steps_of("representation", representation)
        self._augment_frames = steps_of("augment_frames", augment_frames, tensors=True)
        for step in self._transform + self._representation:
            if step._random:
                place = "augment_frames" if isinstance(step, FrameStep) else "augment_events"
                raise ValueError(f"{step!r} is random. Put it in {place}, which runs in training only.")
        for step in self._transform + self._augment_events:
            if isinstance(step, Representation | FrameStep):
                place = "augment_frames" if isinstance(step, FrameStep) else "representation"
                raise ValueError(f"{type(step).__name__} belongs in {place}.")
        for step in self._augment_frames:
            if not isinstance(step, FrameStep | UsersStep):
                raise ValueError(f"{type(step).__name__} takes events, so it cannot be in augment_frames.")
        if not any(isinstance(step, Representation | UsersStep) for step in self._representation):
            raise ValueError("representation must make frames, as ToFrame(sensor_size, n_time_bins=3) does.")

    def prepare(self, sample: Any) -> dict[str, Any]:
        """Runs `transform`, and unless `augment_events` is still to come, the representation."""
        work = self._gathered([sample], prepared=False)
        return self._sample(replace(work, data=run(self._stages()[0], work.data, None)))

    def augment(self, sample: Any, rng: np.random.Generator) -> dict[str, Any]:
        """Runs the remaining steps: `augment_events`, the representation and `augment_frames`."""
        work = self._gathered([sample], prepared=True)
        done = self._sample(replace(work, data=run(self._remaining(work), work.data, seed_from(rng))))
        return {name: value for name, value in sample.items() if name != "events"} | done

    def finish(self, sample: Any) -> dict[str, Any]:
        """Makes the frames, if no step has."""
        if "frames" in sample:
            return sample
        work = self._gathered([sample], prepared=True)
        return self._sample(replace(work, data=run(enumerate(self._representation), work.data, None)))

    def _arranged(self, work: Work) -> Any:
        """The batch, from frames."""
        raise NotImplementedError

    def _boxes(self, fields: Sequence[Mapping[str, Any] | None] | None, count: int) -> Boxes | None:
        return None

    def collate(self, samples: list[Any]) -> Any:
        return self._arranged(self._gathered(samples, prepared=True))

    def _fused(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Any:
        with timed("decode"):
            work = self._gathered(samples, prepared)
            if not prepared:
                work.data = run(self._stages()[0], work.data, None)
        with timed("augment"):
            work.data = run(self._remaining(work), work.data, seeds)
        with timed("collate"):
            return self._arranged(work)

    def _operations(self) -> Operations:
        def described(steps: list[Step]) -> list[tuple[str, Place]]:
            return [
                (getattr(step.function, "__name__", type(step.function).__name__), "python")
                if isinstance(step, UsersStep)
                else (type(step).__name__, "native")
                for step in steps
            ]

        steps, early = self._all_steps(), self._steps_before_the_cache()
        collate: list[tuple[str, Place]] = [("collate", "native")]
        return {"prepare": described(steps[:early]), "augment": described(steps[early:]), "collate": collate}

    def _steps_before_the_cache(self) -> int:
        """In training."""
        return len(self._transform) + (0 if self._augment_events else len(self._representation))

    def _stages(self) -> tuple[list[tuple[int, Step]], list[tuple[int, Step]]]:
        """The numbered steps before the cache and after it."""
        if not self.training:
            return list(enumerate(self._transform + self._representation)), []
        steps, early = list(enumerate(self._all_steps())), self._steps_before_the_cache()
        return steps[:early], steps[early:]

    def _remaining(self, work: Work) -> list[tuple[int, Step]]:
        late = self._stages()[1]
        if isinstance(work.data, FrameBatch):  # a subclass may have made them early
            return late[len(late) - len(self._augment_frames) :] if late else []
        return late if self.training and self._augment_events else [*enumerate(self._representation), *late]

    def _all_steps(self) -> list[Step]:
        return self._transform + self._augment_events + self._representation + self._augment_frames

    def _sensor(self, prepared: bool = False) -> Sensor | None:
        sensor = next(iter(self._source_sensors)) if len(self._source_sensors) == 1 else None
        sensor = sensor or first_sensor(self._all_steps())
        early = self._transform if prepared else []
        return functools.reduce(lambda size, step: step._sensor_after(size), early, sensor)

    def _gathered(self, samples: Sequence[Any], prepared: bool) -> Work:
        if isinstance(samples, EventSamples):
            data = replace(
                samples.batch, sensor=self._sensor(), boxes=self._boxes(samples.fields, len(samples))
            )
            return Work(data, samples.columns["label"], samples.fields)
        if prepared and isinstance(samples, Columns) and samples.columns.keys() == {"frames", "label"}:
            frames, labels = samples.columns["frames"], samples.columns["label"]
            if isinstance(frames, np.ndarray):
                return Work(FrameBatch(frames, None, self._boxes(None, len(frames))), labels, None)
        samples = list(samples)
        if prepared and "frames" in samples[0]:
            frames = FrameBatch.of(
                [sample["frames"] for sample in samples], self._boxes(samples, len(samples))
            )
            return Work(frames, [sample.get("label", NO_LABEL) for sample in samples], samples)
        takes = [take_of(sample) for sample in samples]
        fields = [take.fields for take in takes]
        data = EventBatch.of([take.content if prepared else take.events() for take in takes])
        data.sensor, data.boxes = self._sensor(prepared), self._boxes(fields, len(takes))
        if all("duration" in own or ("start" in own and "end" in own) for own in fields):
            data.durations = np.array(
                [own.get("duration", own.get("end", 0) - own.get("start", 0)) for own in fields]
            )
        return Work(data, [take.label for take in takes], fields)

    def _sample(self, work: Work) -> dict[str, Any]:
        """A batch of one as a sample. It holds only what later steps need, as a cache may store it."""
        data, own = work.data, (work.fields[0] if work.fields else None) or {}
        sample = {
            "frames" if isinstance(data, FrameBatch) else "events": data.part(0),
            "label": work.labels[0],
        }
        if isinstance(data, EventBatch) and data.durations is not None:
            sample["duration"] = int(data.durations[0])
        if data.boxes is not None:
            sample |= {
                "boxes": data.boxes.corners,
                "labels": data.boxes.labels,
                "box_times": data.boxes.times,
            }
            sample["placement"] = data.boxes.placement[0]
        return sample | {name: own[name] for name in self._carried if name in own}

    def _frames(self, work: Work) -> FrameBatch:
        if not isinstance(work.data, FrameBatch):
            raise TypeError("The representation gave events. It must give frames: an array or a tensor.")
        return work.data

    def _keys(self, work: Work) -> list[Any] | None:
        if self.stage != "predict":
            return None
        return [(own or {}).get("key") for own in work.fields or [None] * len(work.labels)]

    def _with_key(self, sample: Any, key: str | int) -> Any:
        if isinstance(sample, Mapping) and ("events" in sample or "frames" in sample):
            return {**sample, "key": key}
        take = take_of(sample)
        return {**take.fields, "events": take.events(), "label": take.label, "key": key}

    def _can_fuse(self) -> bool:
        # Users' steps need the global generators seeded sample by sample, which the loader's own loop does.
        return super()._can_fuse() and not self._has_users_steps()

    def _runs_user_code(self) -> bool:
        return super()._runs_user_code() or self._has_users_steps()

    def _has_users_steps(self) -> bool:
        return any(isinstance(step, UsersStep) for stage in self._stages() for _, step in stage)

    def _cache_key(self) -> Any:
        if type(self).prepare is not EventTask.prepare or "prepare" in vars(self):
            return self
        steps = [step.function if isinstance(step, UsersStep) else step for _, step in self._stages()[0]]
        sensor = self._sensor()
        return type(self).__name__, steps, None if sensor is None else tuple(sensor), self.stage == "predict"


def as_float(frames: torch.Tensor) -> torch.Tensor:
    return frames if frames.is_floating_point() else frames.float()
