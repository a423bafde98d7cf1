"""A task's steps in order, ours and users' own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from flash_data.events.batch import Boxes, EventBatch, FrameBatch
from flash_data.events.formats.layout import Sensor, join
from flash_data.events.frame_transforms import FrameStep
from flash_data.events.step import ShownBySettings, Step
from flash_data.support.optional import require
from flash_data.support.randomness import hashed

Steps = Callable[..., Any] | Sequence[Callable[..., Any]] | None
Batch = EventBatch | FrameBatch


class Compose(ShownBySettings):
    """Calls `transforms` one after the other. A task runs them as if they had been given as a list."""

    def __init__(self, transforms: Sequence[Callable[..., Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, events: Any, rng: np.random.Generator | None = None) -> Any:
        for transform in self.transforms:
            events = transform(events, rng) if isinstance(transform, Step | Compose) else transform(events)
        return events


class UsersStep(Step):
    """Any callable, called on one sample at a time. It gets its own copy of the events or frames."""

    _resizes = True  # for all we know

    def __init__(self, function: Callable[..., Any], tensors: bool) -> None:
        self.function = function
        self.tensors = tensors or isinstance(function, torch.nn.Module) or self.library.startswith("torch")

    @property
    def library(self) -> str:
        return str(getattr(self.function, "__module__", ""))

    def _apply(self, batch: Batch, seeds: Any) -> Batch:
        if isinstance(batch, EventBatch):
            results = [self.function(join([batch.part(sample)])) for sample in range(len(batch))]
            if isinstance(results[0], dict) or getattr(getattr(results[0], "dtype", None), "names", None):
                kept = {"sensor": batch.sensor, "names": batch.names, "durations": batch.durations}
                return EventBatch.of(results, boxes=batch.boxes, **kept)
        else:
            parts = [batch.part(sample).copy() for sample in range(len(batch))]
            if batch.boxes is not None and self.library.startswith("torchvision.transforms.v2"):
                return self._with_boxes(parts, batch.boxes)
            results = [self.function(torch.from_numpy(part) if self.tensors else part) for part in parts]
        if not isinstance(results[0], np.ndarray | torch.Tensor):
            raise TypeError(
                f"{self.function!r} must return events or frames, not {type(results[0]).__name__}."
            )
        return FrameBatch.of(results, batch.boxes)

    def _with_boxes(self, parts: list[np.ndarray], boxes: Boxes) -> FrameBatch:
        """torchvision moves boxes along with a picture. Their numbers go as labels, in case it drops some."""
        tv_tensors = require("torchvision.tv_tensors", "examples")
        results = []
        for sample, part in enumerate(parts):
            own = np.flatnonzero(boxes.owners == sample)
            corners = tv_tensors.BoundingBoxes(boxes.corners[own], format="XYXY", canvas_size=part.shape[-2:])
            inputs = {"image": tv_tensors.Image(part), "boxes": corners, "labels": torch.from_numpy(own)}
            results.append(self.function(inputs))
        frames = FrameBatch.of([result["image"].numpy() for result in results])
        kept = boxes.kept(np.concatenate([result["labels"].numpy() for result in results]))
        points = np.concatenate([result["boxes"].numpy() for result in results]).reshape(-1, 2, 2)
        return replace(
            frames, boxes=kept.enclosing(points, (frames.frames.shape[-1], frames.frames.shape[-2]))
        )


def steps_of(name: str, given: Steps, tensors: bool = False) -> list[Step]:
    if given is None:
        return []
    if isinstance(given, Compose | list | tuple):
        items = given.transforms if isinstance(given, Compose) else given
        return [step for item in items for step in steps_of(name, item, tensors)]
    if isinstance(given, type) or not callable(given):
        raise TypeError(
            f"{name} takes a transform or a list of them, such as [Denoise(10000)], not {given!r}."
        )
    is_plain = isinstance(given, Step) and type(given).__call__ in (Step.__call__, FrameStep.__call__)
    return [given if is_plain else UsersStep(given, tensors)]  # type: ignore[list-item]


def run(steps: Iterable[tuple[int, Step]], batch: Batch, seeds: np.ndarray | None) -> Batch:
    """Each step comes with its number, from which its randomness derives."""
    for number, step in steps:
        if not isinstance(step, UsersStep) and isinstance(step, FrameStep) != isinstance(batch, FrameBatch):
            wanted, got = ("frames", "events") if isinstance(step, FrameStep) else ("events", "frames")
            raise TypeError(f"{type(step).__name__} takes {wanted}, but the step before it gives {got}.")
        own = hashed(seeds, np.full(len(seeds), number)) if step._random and seeds is not None else None
        batch = step._apply(batch, own)
    return batch


def first_sensor(steps: Iterable[Step]) -> Sensor | None:
    """A size that is given to one step also holds for the steps before it, back to one that resizes."""
    for step in steps:
        if step.sensor_size is not None:
            return Sensor(*step.sensor_size)
        if step._resizes:
            break
    return None
