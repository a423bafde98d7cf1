"""A task's steps as ops: ours, users' functions, and runs of torchvision's or Albumentations' steps."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from flash_data.augment import choice
from flash_data.augment.box_ops import TargetOp
from flash_data.augment.geometry import BLACK, Border, Crop, Flip
from flash_data.augment.libraries import library_of, name_of
from flash_data.augment.recipe import Recipe
from flash_data.augment.warps import Affine
from flash_data.codecs.edits import Kernel
from flash_data.core.batch import Batch
from flash_data.core.plan import Branch, Explained, Op, run_ops
from flash_data.errors import DataError
from flash_data.events.columns import Frames
from flash_data.events.formats.base import join
from flash_data.events.step import ShownBySettings, Step
from flash_data.support.optional import comes_from
from flash_data.support.randomness import each_seeded, hashed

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

    def explain(self) -> Explained:
        return [(name_of(self.function), "python")]

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        samples = each_seeded(range(len(batch)), seeds if len(seeds) else None)
        if (events := batch.columns.get("events")) is None:
            parts = (batch.columns["frames"][sample].copy() for sample in samples)
            results = [self.function(torch.from_numpy(part) if self.tensors else part) for part in parts]
            return batch.changed(frames=self._checked_frames(results))
        results = [self.function(join([events[sample]])) for sample in samples]
        if isinstance(results[0], dict) or getattr(getattr(results[0], "dtype", None), "names", None):
            return batch.changed(events=results)
        frames = Frames.of(self._checked_frames(results))
        return batch.changed(events=None, frames=frames.from_sensor(events.sensor))

    def _checked_frames(self, results: list[Any]) -> list[Any]:
        if not isinstance(results[0], np.ndarray | torch.Tensor):
            kind = type(results[0]).__name__
            raise TypeError(f"{self.function!r} must return events or frames, not {kind}.")
        return results


def steps_of(name: str, given: Steps, tensors: bool = False) -> list[Op]:
    if given is None:
        return []
    if isinstance(given, Compose | list | tuple):
        items = given.transforms if isinstance(given, Compose) else given
        return [step for item in items for step in steps_of(name, item, tensors)]
    if isinstance(given, choice.SelectiveOp):
        raise TypeError(f"{name_of(given)} is for photos. In {name}, use torchvision's v2 transforms.")
    if isinstance(given, Op) and not isinstance(given, Step):
        return [given]
    if isinstance(given, type) or not callable(given):
        raise TypeError(
            f"{name} takes a transform or a list of them, such as [Denoise(10000)], not {given!r}."
        )
    if isinstance(given, Step) and type(given).__call__ is Step.__call__:
        return [given]
    return [UsersStep(given, tensors)]


class FrameRecipe(Op):
    """Neighbouring steps of torchvision or Albumentations, which move boxes by that library's own rules."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.place = "python" if any(op.place == "python" for op in recipe.ops) else "native"

    def explain(self) -> Explained:
        return self.recipe.explained

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        if "frames" not in batch.columns:
            raise TypeError(f"{self.explain()[0][0]} takes frames, but the step before it gives events.")
        if "boxes" not in batch.columns:
            return run_ops(self.recipe.ops, batch, seeds)
        # A library carries a box's label but not its time, so the box's number goes in place of both.
        boxes, labels, times = (batch.columns[name] for name in ("boxes", "labels", "box_times"))
        numbers = replace(labels, values=np.arange(len(labels.values)))
        batch = batch.changed(boxes=replace(boxes, need_centres=False), labels=numbers, box_times=None)
        batch = run_ops(self.recipe.ops, batch, seeds).settled()
        kept = batch.columns["labels"]
        return batch.changed(
            boxes=replace(batch.columns["boxes"], need_centres=True),
            labels=replace(kept, values=labels.values[kept.values]),
            box_times=replace(kept, values=times.values[kept.values]),
        )


def with_recipes(steps: Sequence[Op], epoch: int | None, has_boxes: bool, may_draw: bool) -> list[Op]:
    """These steps on frames, with one op for each run of a library's."""

    def can_follow(op: Op) -> bool:
        keeps_one_size = isinstance(op, Crop | Border) and op.fill == BLACK
        return (keeps_one_size or _moves_whole_pixels(op)) and (may_draw or not op.is_random)

    ops: list[Op] = []
    for is_recipe, run in itertools.groupby(steps, lambda step: is_of_recipe(step, may_draw)):
        if is_recipe:
            given = [step.function for step in run if isinstance(step, UsersStep)]
            ops.append(FrameRecipe(Recipe(given, epoch, has_boxes=has_boxes, can_follow=can_follow)))
        else:
            ops += run
    return ops


def is_of_recipe(step: Op, may_draw: bool) -> bool:
    if not isinstance(step, UsersStep):
        return False
    if any(choice.schedules_in(step.function)):
        return may_draw
    return any(map(library_of, choice.steps_of(step.function)))


def _moves_whole_pixels(op: Op) -> bool:
    """Without changing the size, and filling with zeros."""
    if isinstance(op, choice.InTurn):
        return all(map(_moves_whole_pixels, op.parts))
    if isinstance(op, Affine):
        return op.kernel == Kernel.NEAREST_PIL and max(op.fill) <= 0
    return isinstance(op, Flip | TargetOp)


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        fix = "Use fewer or longer time windows, Downsample, or smaller batches."
        raise DataError("The frames do not fit in memory", fix=fix) from None


class Numbered(Branch):
    """A step whose seeds derive from its place among all of the task's."""

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        if self.is_random:
            seeds = hashed(seeds, np.full(len(seeds), self.number))
        with within_memory():
            return self.op.apply(batch, seeds)
