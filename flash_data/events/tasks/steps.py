"""A task's steps in order, ours and users' own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.op import Op, Place, Reseeded
from flash_data.events.columns import Events, Frames
from flash_data.events.formats.layout import join
from flash_data.events.step import ShownBySettings, Step
from flash_data.events.transforms.random import FrameStep
from flash_data.support.optional import comes_from, require
from flash_data.support.randomness import each_seeded, hashed
from flash_data.vision.transforms import library_of

Steps = Callable[..., Any] | Sequence[Callable[..., Any]] | None
_TORCH = (
    "torch",
    "torch.nn.functional",
    "torchvision.transforms",
    "torchvision.transforms.functional",
    "torchvision.transforms.v2.functional",
)


class Compose(ShownBySettings):
    """Calls `transforms` one after the other. A task runs them as if they had been given as a list."""

    def __init__(self, transforms: Sequence[Callable[..., Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, events: Any, rng: np.random.Generator | None = None) -> Any:
        for transform in self.transforms:
            events = transform(events, rng) if isinstance(transform, Step | Compose) else transform(events)
        return events


class UsersStep(Op):
    """Any callable, called on one sample at a time. It gets its own copy of the events or frames."""

    def __init__(self, function: Callable[..., Any], tensors: bool) -> None:
        self.function = function
        self.tensors = tensors or isinstance(function, torch.nn.Module) or comes_from(function, *_TORCH)

    def explain(self) -> list[tuple[str, Place]]:
        return [(getattr(self.function, "__name__", type(self.function).__name__), "python")]

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        samples = each_seeded(range(len(batch)), seeds)
        if (events := batch.columns.get("events")) is not None:
            results = [self.function(join([events[sample]])) for sample in samples]
            if isinstance(results[0], dict) or getattr(getattr(results[0], "dtype", None), "names", None):
                made = Events.of(results)
                return batch.changed(
                    events=replace(events, values=made.values, offsets=made.offsets, surveyed=None)
                )
        elif "boxes" in batch.columns and library_of(self.function) == "v2":
            return self._with_boxes(batch, samples)
        else:
            parts = (batch.columns["frames"][sample].copy() for sample in samples)
            results = [self.function(torch.from_numpy(part) if self.tensors else part) for part in parts]
        if not isinstance(results[0], np.ndarray | torch.Tensor):
            raise TypeError(
                f"{self.function!r} must return events or frames, not {type(results[0]).__name__}."
            )
        frames = Frames.of(results)
        if events is None:
            return batch.changed(frames=replace(frames, flat=batch.columns["frames"].flat))
        return batch.changed(events=None, frames=frames.from_sensor(events.sensor))

    def _with_boxes(self, batch: Batch, samples: Iterable[int]) -> Batch:
        """torchvision moves boxes along with a picture. Their numbers go as labels, in case it drops some."""
        tv_tensors, boxes = require("torchvision.tv_tensors", "examples"), batch.columns["boxes"]
        moved, frames = np.zeros_like(boxes.values), []
        for sample in samples:
            image = tv_tensors.Image(batch.columns["frames"][sample].copy())
            corners = tv_tensors.BoundingBoxes(
                boxes[sample].copy(), format="XYXY", canvas_size=image.shape[-2:]
            )
            numbers = torch.arange(*boxes.offsets[sample : sample + 2].tolist())
            result = self.function({"image": image, "boxes": corners, "labels": numbers})
            moved[result["labels"].numpy()] = result["boxes"].numpy()
            frames.append(result["image"].numpy())
        return within_picture(batch.changed(frames=Frames.of(frames), boxes=replace(boxes, values=moved)))


def within_picture(batch: Batch) -> Batch:
    """The boxes clipped to the frames, and without those whose centre lies outside."""
    boxes = batch.columns["boxes"].moved(batch.placement())
    return batch.changed(boxes=boxes).keeping_boxes(boxes.have_area())


def steps_of(name: str, given: Steps, tensors: bool = False) -> list[Op]:
    if given is None:
        return []
    if isinstance(given, Compose | list | tuple):
        items = given.transforms if isinstance(given, Compose) else given
        return [step for item in items for step in steps_of(name, item, tensors)]
    if isinstance(given, Op) and not isinstance(given, Step):
        return [given]
    if isinstance(given, type) or not callable(given):
        raise TypeError(
            f"{name} takes a transform or a list of them, such as [Denoise(10000)], not {given!r}."
        )
    is_plain = isinstance(given, Step) and type(given).__call__ in (Step.__call__, FrameStep.__call__)
    return [given if is_plain else UsersStep(given, tensors)]  # type: ignore[list-item]


def numbered(steps: Sequence[Op], first: int = 0) -> list[Op]:
    """The steps, each with seeds that derive from its place among all of the task's."""
    return [
        Reseeded(step, functools.partial(_seeds_of_step, number)) for number, step in enumerate(steps, first)
    ]


def _seeds_of_step(number: int, seeds: np.ndarray) -> np.ndarray:
    return hashed(seeds, np.full(len(seeds), number))
