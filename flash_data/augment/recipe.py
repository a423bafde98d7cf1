"""Recipe: a user's transform, split into native ops, steps that run as written, and work on the device."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from flash_data.augment import libraries, timm_steps, torchvision_steps  # noqa: F401 (they fill the table)
from flash_data.augment.adapter import Adapter, StackAdapter
from flash_data.augment.box_ops import TargetOp
from flash_data.augment.choice import During, InTurn, at_epoch, steps_of
from flash_data.augment.erasing import Erasing, erasing_of
from flash_data.augment.geometry import LARGE_SIDE, has_fast_path, size_after
from flash_data.augment.libraries import name_of
from flash_data.augment.mixup import Mixing
from flash_data.augment.pictures import Painted
from flash_data.augment.scale import (
    LEVELS,
    UNIT,
    ImageState,
    Scale,
    after_written,
    array_of,
    converted,
    part_of,
    rescaling,
)
from flash_data.augment.translate import (
    TIMM_MIXUP,
    TORCHVISION,
    V1,
    V2,
    Untranslatable,
    check_version,
    is_stock,
    translate,
)
from flash_data.augment.warps import Affine
from flash_data.augment.written import AsWritten
from flash_data.codecs.edits import Form
from flash_data.codecs.images import to_floats
from flash_data.core.plan import Branch, Explained, Op, image_place
from flash_data.support.randomness import forked, hashed

_LUMA = (0.299, 0.587, 0.114)
_OVERSHOOT = 0.5  # sharp filters and noise take unit floats a little beyond 0 and 1


class Recipe:
    """The steps of one epoch, as ops.

    Args:
        given: A torchvision, timm or Albumentations transform, a callable, an Op, or a list of these.
        epoch: Decides which `During` steps are active. With None, all are.
        has_boxes: Steps that run as written get the targets too.
        start: What earlier steps have made of the images, if they are floats.
        can_follow: For stacks of planes that are no photos, such as event frames: whether their column can
            follow a translated op. From the first that it cannot, steps run as written, conversions too.

    Attributes:
        steps: Those of this epoch, as they were given but without their containers.
        ops: For the workers.
        start: What the images are before them.
        hosted: What they are after them.
        final: What the recipe makes of them in the end. The difference is for `on_device`.
        erasings: For `on_device`, by their place in the recipe.
        explained: Each step's name and place, in the recipe's order.
        written: The steps that run as written, with the reason where it is an option of theirs.

    Raises:
        TypeError: A step is not callable.
    """

    def __init__(
        self,
        given: Any,
        epoch: int | None = None,
        *,
        has_boxes: bool = False,
        start: ImageState | None = None,
        can_follow: Callable[[Op], bool] | None = None,
    ) -> None:
        steps = list(_flattened(at_epoch([] if given is None else given, epoch), True))
        self.steps = [step for step, active in steps if active]
        self.ops: list[Branch] = []
        self.erasings: dict[int, Erasing] = {}
        self.explained: Explained = []
        self.written: list[str] = []
        self._has_boxes, self._can_follow = has_boxes, can_follow
        start = start if can_follow is None else ImageState(Form.TENSOR)
        foreign = [step for step, _ in steps if not isinstance(step, Op)]
        pil = libraries.wants_pil(foreign) if foreign else False
        self._knows_form = pil is not None or start is not None
        self.start = start or ImageState(Form.PIL if pil else Form.TENSOR)
        self.hosted = self.final = self.start
        self._put_off: list[tuple[Any, int]] = []  # with their places in `explained`
        self._open: AsWritten | None = None
        self._names: list[str] = []  # of the ops
        for number, (step, active) in enumerate(steps):
            if active:
                self._add(step, number)
        if self.ops:
            self.ops[0].names = [entry for entry in self.explained if entry[1] != "device"]

    def steps_with(self, has: Callable[[Op], bool]) -> list[str]:
        """The names of the native steps that are, or hold, such an op."""

        def holds(op: Op) -> bool:
            return has(op) or (isinstance(op, InTurn) and any(map(holds, op.parts)))

        return [name for name, step in zip(self._names, self.ops, strict=True) if holds(step.op)]

    def _add(self, step: Any, number: int) -> None:
        is_unit = self.hosted.scale is None and self.final.scale in (None, UNIT) and not self.erasings
        if isinstance(step, Op):
            if not is_unit:
                self._run_as_written(None, number)
            return self._add_op(step, [name for name, _ in step.explain()], number)
        try:
            check_version(step)
            if self._can_follow is not None:
                op = translate(step, Form.TENSOR)
                if self.written or not self._can_follow(op):
                    raise Untranslatable
                return self._add_op(op, [name_of(step)], number)
            if (state := converted(step, self.final)) is not None:
                self.final = state
                return self._leave_to_device(step)
            if not self._has_boxes and (erasing := erasing_of(step, self.final)) is not None:
                self.erasings[number] = erasing
                return self._leave_to_device(step)
            op = translate(step, self.final.form)
            if not is_unit and not isinstance(op, TargetOp):
                raise Untranslatable("it follows steps that have to run first")
            if isinstance(op, Affine):
                op.is_large = min(size_after(self.ops) or [0]) >= 2 * LARGE_SIDE
            self._add_op(op, [name_of(step)], number)
            if is_stock(step, TORCHVISION, "Grayscale"):
                self.final = self.final._replace(channels=step.num_output_channels)
                self._put_off.append((step, len(self.explained) - 1))
        except Untranslatable as why:
            self.written.append(name_of(step) + (f" ({why})" if why.args else ""))
            self._run_as_written(step, number)

    def _leave_to_device(self, step: Any) -> None:
        self._put_off.append((step, len(self.explained)))
        self.explained.append((name_of(step), "device"))

    def _add_op(self, op: Op, names: list[str], number: int) -> None:
        self.ops.append(Branch(op, number, []))
        self._names.append(", ".join(names))
        self.explained += [(name, image_place() if op.defers else op.place) for name in names]
        self._open = None

    def _run_as_written(self, step: Any, number: int) -> None:
        """The steps that were put off have to run first, so that it is given what it expects."""
        steps = [earlier for earlier, _ in self._put_off]
        for _, at in self._put_off:
            self.explained[at] = self.explained[at][0], "python"
        if step is not None:
            steps.append(step)
            self.explained.append((name_of(step), "python"))
        for part in steps:
            joins_others = libraries.library_of(part) != "albumentations"  # which is called in its own way
            if self._open is None or not joins_others:
                pil = self.hosted.form == Form.PIL if self._knows_form else None
                adapter = Adapter if self._can_follow is None else StackAdapter
                self._open = AsWritten(self._has_boxes, pil, adapter)
                self.ops.append(Branch(self._open, number, []))
                self._names.append(name_of(part))
            self._open.add(part)
            if not joins_others:
                self._open = None
            self.hosted = after_written(part, self.hosted)
        self.final = self.hosted
        self._put_off.clear()
        self.erasings.clear()


def _flattened(given: Any, active: bool) -> Iterator[tuple[Any, bool]]:
    """Each step, and whether this epoch has it."""
    if isinstance(given, Op):
        yield given, active
    elif type(given) is During:
        yield from _flattened(given.step, active and bool(given.is_active))
    elif isinstance(given, list | tuple) or is_stock(given, "torch.nn", "Sequential", "ModuleList"):
        for step in given:
            yield from _flattened(step, active)
    elif is_stock(given, TORCHVISION, "Compose"):
        yield from _flattened(list(given.transforms), active)
    elif is_stock(given, "torchvision.transforms._presets", "ImageClassification"):
        yield from _flattened(_steps_of_preset(given), active)
    elif is_stock(given, V2, "MixUp", "CutMix") or is_stock(given, TIMM_MIXUP, "Mixup"):
        raise TypeError(f"{name_of(given)} works on whole batches. Pass it as mix=, not in the recipe.")
    elif isinstance(given, type) or not callable(given):
        raise TypeError(f"A recipe's steps must be transforms, functions or ops, not {given!r}.")
    else:
        yield given, active


def _steps_of_preset(preset: Any) -> list[Any]:
    """What `weights.transforms()` does to a PIL image."""
    v1 = sys.modules[V1]
    resize = v1.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias)
    return [resize, v1.CenterCrop(preset.crop_size), v1.ToTensor(), v1.Normalize(preset.mean, preset.std)]


def state_after(transforms: Any) -> ImageState | None:
    """What these make of an image as they run in Python, if their types tell that it becomes floats."""
    steps = (step for part, _ in _flattened(transforms, True) for step in steps_of(part))
    state = functools.reduce(lambda before, step: after_written(step, before), steps, ImageState(Form.PIL))
    return state._replace(form=Form.FLOAT, channels=3) if state.scale else None


def normalizing(states: Sequence[ImageState]) -> list[Scale]:
    return [state.scale for state in states if state.scale and state.scale not in (UNIT, LEVELS)]


def agreed(training: Sequence[Recipe], evaluation: Sequence[Recipe], asked: Scale | None) -> ImageState:
    """What images are in every stage, unless their own recipe normalises. `asked` is the Task's mean and std.

    Raises:
        ValueError: Evaluation normalises in a way that training does not.
    """
    states = [recipe.final for recipe in (*training, *evaluation)]
    known = normalizing(states[: len(training)])
    for scale in normalizing(states):
        if known and not any(map(scale.is_close, known)):
            raise ValueError(
                f"Training normalises with {known[0]}, but evaluation with {scale}. Give both the same "
                "Normalize, or leave it out of the evaluation recipe."
            )
    first = next((state for state in states if state.scale), states[0])
    scale = next(iter(normalizing(states)), asked or first.scale or UNIT)
    return first._replace(scale=scale, channels=max(recipe.final.channels for recipe in training))


@dataclass
class ToFloat:
    """The end of a recipe, on the device: conversion to the Task's one scale, and erasing.

    Attributes:
        recipe: That of this stage, which may be empty.
        shared: From `agreed`.
    """

    recipe: Recipe
    shared: ImageState

    @functools.cached_property
    def scale(self) -> Scale:
        own = normalizing([self.recipe.final])
        return own[0] if own else self.shared.scale or UNIT

    @property
    def was_asked_for(self) -> bool:
        """Whether it does more than the default conversion from levels to floats from 0 to 1."""
        recipe, shared = self.recipe, self.shared
        converts = recipe.final.scale is not None and recipe.final != recipe.hosted
        is_plain = self.scale == UNIT and shared.dtype == torch.float32 and shared.channels == 3
        is_done = recipe.hosted.scale == self.scale and shared.channels == 3
        return converts or bool(recipe.erasings) or not (is_plain or is_done)

    def explain(self) -> Explained:
        return [entry for entry in self.recipe.explained if entry[1] == "device"]

    def checked(self, painted: Painted) -> Painted:
        """In a worker: a batch's images, of one type. Levels beside floats become floats on their scale."""
        if isinstance(painted, torch.Tensor):
            self.check(painted)
            return painted
        for image in painted:
            self.check(image)
        if not any(image.is_floating_point() for image in painted):
            return painted
        return [self._as_source_floats(image) if image.dtype == torch.uint8 else image for image in painted]

    def _as_source_floats(self, levels: torch.Tensor) -> torch.Tensor:
        spread, offset = rescaling(LEVELS, self._float_scale, len(levels), levels.device)
        return levels / spread + offset

    def check(self, images: torch.Tensor) -> None:
        """Refuses floats that are taken to run from 0 to 1 for the Task's scale, and do not."""
        if images.dtype == torch.uint8:
            return
        is_assumed = self._float_scale == UNIT and not normalizing([self.recipe.final])
        if images.is_floating_point() and images.is_cpu and is_assumed and self.scale != UNIT:
            low, high = map(float, images.aminmax())
            if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
                raise ValueError(
                    f"The images come as floats from {low:.3g} to {high:.3g}, but the Task's scale, "
                    f"{self.scale}, is for floats from 0 to 1. Give images on that scale, or leave out mean= "
                    "and std=, or the other recipe's Normalize, if your own code normalises."
                )

    def __call__(
        self, images: torch.Tensor, seeds: np.ndarray | None = None, mixing: Mixing | None = None
    ) -> torch.Tensor:
        """[B, C, H, W] or [C, H, W]. Erasing needs the seeds. What it is given stays as it is."""
        if images.dtype != torch.uint8 and not images.is_floating_point():
            if mixing is not None:
                mixing.apply(images)
            return images
        old = LEVELS if images.dtype == torch.uint8 else self._float_scale
        if self.recipe.final.channels == 1:
            images = images[..., :1, :, :]
        elif self.shared.channels == 1 and images.shape[-3] == 3:
            images = (images * torch.tensor(_LUMA).view(3, 1, 1).to(images.device)).sum(-3, keepdim=True)
        spread, offset = rescaling(old, self.scale, images.shape[-3], images.device)
        boxes, patches = self._erased(images, seeds)
        if images.is_cpu and images.dtype == torch.uint8:
            arrays = images.numpy(), spread.numpy(), offset.numpy()
            if has_fast_path() and self.shared.dtype == torch.float32:
                return torch.from_numpy(to_floats(*arrays, (boxes, patches), mixing and mixing.arrays()))
            floats = torch.from_numpy(to_floats(*arrays))
        else:
            floats = torch.addcdiv(offset, images, spread)
        for (sample, *box), patch in zip(boxes, patches, strict=True):
            part_of(array_of(floats)[sample], *box)[...] = patch
        floats = floats.to(self.shared.dtype)
        if mixing is not None:
            mixing.apply(floats)
        return floats

    def _erased(
        self, images: torch.Tensor, seeds: np.ndarray | None
    ) -> tuple[list[list[int]], Iterator[Any]]:
        """The boxes, and their values. Those come one by one, or each batch's would take fresh pages."""
        boxes, patches = [], []
        if seeds is not None:
            for number, erasing in self.recipe.erasings.items():
                own_seeds = forked(seeds_for(len(images), seeds), number)
                own = erasing.boxes(images.shape[2], images.shape[3], own_seeds)
                boxes += own.tolist()
                patches.append(erasing.patches(own, images, self.scale, own_seeds))
        return boxes, chain.from_iterable(patches)

    def levels(self, image: torch.Tensor) -> np.ndarray:
        """uint8 [H, W, 3], from an image as this has made it."""
        image = image.detach().cpu()
        if image.is_floating_point():
            spread, offset = rescaling(self.scale, LEVELS, len(image), image.device)
            image = image.float() / spread + offset
            if not self.recipe.erasings:  # the user's own scaling
                low, high = min(0.0, float(image.min())), max(255.0, float(image.max()))
                image = (image - low) * (255 / (high - low))
            image = image.round().clamp(0, 255).to(torch.uint8)
        return image[np.arange(3) % len(image)].permute(1, 2, 0).contiguous().numpy()

    @property
    def _float_scale(self) -> Scale:
        """That of images which arrive as floats."""
        return self.recipe.hosted.scale or self.recipe.final.source_scale or self.shared.source_scale or UNIT


def seeds_for(count: int, seeds: np.ndarray) -> np.ndarray:
    """One for each image on the device. A subclass's `collate` may have made more than samples, or fewer."""
    return seeds if len(seeds) == count else hashed(seeds[0], np.arange(count))
