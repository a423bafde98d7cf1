"""The evaluation that goes with a training recipe: its size and its kind of fit, without its randomness.

Steps are read by their type and options, and never run. Sizes are (width, height).
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from flash_data.augment import libraries
from flash_data.augment.choice import During, SelectiveOp, at_epoch, schedules_in
from flash_data.augment.color import Adjust
from flash_data.augment.geometry import (
    Border,
    Color,
    Crop,
    JitterScale,
    NearestSize,
    PlacingOp,
    Reframe,
    Resample,
    Surround,
    ToAnySide,
    ToFit,
    ToSide,
    ToSize,
    centre_crop,
    sizes_after,
)
from flash_data.augment.joining import CopyPaste, Letterbox, Mosaic
from flash_data.augment.libraries import name_of
from flash_data.augment.recipe import Recipe
from flash_data.augment.scale import CHOICES, CONTAINERS, LEVELS, ImageState, after_written
from flash_data.augment.translate import Untranslatable, for_images, four_sides, resizing_kernel, width_height
from flash_data.codecs import images
from flash_data.codecs.edits import Edit, Form, Kernel

_RESIZED_CROPS = {"RandomResizedCrop", "RandomResizedCropAndInterpolation", "RandomSizedCrop"}
_CROPS = {
    *("CenterCrop", "RandomCrop", "CenterCropOrPad", "RandomCropOrPad"),
    *("CropNonEmptyMaskIfExists", "AtLeastOneBBoxRandomCrop"),
}
# Of these, the image as it came is a typical result.
_CENTRED_ON_THE_IMAGE = {
    *("RandomIoUCrop", "RandomZoomOut", "RandomScale", "ShiftScaleRotate"),
    *("BBoxSafeRandomCrop", "RandomCropFromBorders", "RandomCropNearBBox"),
}
# Any other step of a library keeps the size and the scale, unless its name says otherwise.
_MAY_CHANGE_THEM = re.compile("Crop|Resize|Size|Scale|Pad|Border|Mosaic|Patch|Linear|FromFloat")
_OPENCV_MODES = {0: "nearest", 2: "bicubic", 4: "bicubic", 6: "nearest-exact"}
_OPENCV_AREA = 3


@dataclass
class _Unknown:
    """A step whose effect cannot be read."""

    name: str


class _AnyScale:
    """Notes that training draws the scale of the resize that follows."""


@dataclass
class _KeepingRatio(Resample):
    """At its own aspect ratio. With `longest` 0 it covers `size`, and with 1 it fits in it."""

    size: tuple[float, float]
    longest: float

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        ratios = np.sort(sizes / self.size, 1)
        return np.rint(sizes / (ratios @ (1 - self.longest, self.longest))[:, None])


@dataclass
class _AtLeast(Reframe):
    """Pads to at least `size` and to a multiple of `divisors`. `shares` of that come before the picture."""

    size: tuple[int, int]
    divisors: tuple[int, int]
    shares: tuple[float, float]

    def frames(self, sizes: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        padded = np.ceil(np.maximum(sizes, self.size) / self.divisors) * self.divisors
        return -np.floor((padded - sizes) * self.shares), padded


def evaluation_of(
    recipe: Any, *, before: Sequence[Any] = (), center_crop: float | None = 0.875
) -> list[SelectiveOp]:
    """The ops that bring any image to the size of training's, and fit it in as training does.

    Args:
        recipe: Training's.
        before: Augmentations that run before it. Only the libraries' own steps among them are read.
        center_crop: The share that stands for a random resized crop. None shows the whole image wherever
            training crops at a random scale, as boxes and label maps need.

    Raises:
        ValueError: The size, the fit or the scale cannot be known.
    """
    phases = _phases(recipe, before, center_crop)
    for steps in phases.values():
        for step in steps:
            if isinstance(step, _Unknown):
                raise ValueError(
                    f"Evaluation cannot follow the training recipe, because it is unknown what {step.name} "
                    "does to an image's size and scale. Pass eval_recipe= with the steps for evaluation, "
                    "such as eval_recipe=[v2.Resize(256), v2.CenterCrop(224)]."
                )
    _refuse_changing_sizes(phases, "eval_recipe")
    return [step for step in phases[max(phases)] if isinstance(step, SelectiveOp)]


def keeps_ratio(recipes: Sequence[Any]) -> bool:
    """Whether none of these recipes is known to stretch its images."""
    phases = [steps for recipe in recipes for steps in _phases(recipe, (), None).values()]
    return not any(isinstance(step, ToSize) for steps in phases for step in steps)


def refuse_changing_view(recipe: Any) -> None:
    """For a view, whose recipe evaluation runs as it is in the first epoch."""
    _refuse_changing_sizes(_phases(recipe, (), 1), "eval_recipes")


def _phases(recipe: Any, before: Sequence[Any], center_crop: float | None) -> dict[int, list[Any]]:
    """What evaluation would be, from each epoch on in which a `During` starts or stops."""
    phases = {}
    turns = {
        epoch for during in schedules_in([*before, recipe]) for epoch in (during.start, during.stop or 0)
    }
    for epoch in sorted({0, *turns}):
        earlier = _StepReader(ImageState(Form.PIL), center_crop).after([], at_epoch(list(before), epoch))
        known = [step for step in earlier if not isinstance(step, _Unknown)]
        translated = Recipe(recipe, epoch)
        phases[epoch] = _StepReader(translated.start, center_crop).after(known, translated.steps)
    return phases


def _refuse_changing_sizes(phases: dict[int, list[Any]], argument: str) -> None:
    for epoch, steps in phases.items():
        if sizes_after(steps) != sizes_after(phases[0]):
            raise ValueError(
                f"The training recipe changes the images' size in epoch {epoch}, so evaluation could have "
                f"the size before that or the one after. Pass {argument}= with the steps for evaluation."
            )


@dataclass
class _StepReader:
    """Walks through one epoch's steps. `state` is what the image is at the current one."""

    state: ImageState
    center_crop: float | None

    def after(self, done: list[Any], step: Any, *, is_chosen: bool = False) -> list[Any]:
        """Evaluation's steps once `step` has followed those that are `done`."""
        name = type(step).__name__
        is_ours = type(step) in (Letterbox, Mosaic, CopyPaste)
        if type(step) is During:
            return self.after(done, step.step) if step.is_active else done
        if isinstance(step, list | tuple) or type(step) in (torch.nn.Sequential, torch.nn.ModuleList):
            for part in step:
                done = self.after(done, part)
            return done
        if type(step) is torch.nn.Identity:
            return done
        if type(step) is NearestSize:
            return [*(part for part in done if not isinstance(part, _AnyScale)), step]
        if not is_ours and libraries.hides_scale(step):
            return [*done, _Unknown(name_of(step))]
        if type(step) is Mosaic:
            return [*done, _AnyScale(), *step.equivalent()]
        # Training leaves such a step out for some images, so it is no part of the fit.
        if name != "RandomChoice" and getattr(step, "p", 1) < 1 and not is_chosen:
            return done
        if name in CHOICES:
            return min((self.after(done, part, is_chosen=True) for part in step.transforms), key=_plainness)
        if name in (*CONTAINERS, "SomeOf"):
            found = self.after(done, list(step.transforms))
            leaves_some_out = getattr(step, "n", np.inf) < len(step.transforms)
            return [*done, _Unknown(name_of(step))] if leaves_some_out and len(found) != len(done) else found
        self.state = after_written(step, self.state)
        if is_ours:
            return [*done, *step.equivalent()]
        if name in _RESIZED_CROPS:
            if self.state.form == Form.PIL:  # so the steps before it cannot have changed the scale
                done = [part for part in done if not isinstance(part, _Unknown)]
            return [*done, *self._resized_crop(step)]
        if name in _CROPS:
            return self._cropped(done, step)
        if resize := self._resize(step):
            resize[-1].kernels = (self._kernel(step),)
            return [*(part for part in done if not isinstance(part, _AnyScale)), *resize]
        return [*done, *self._alone(step)]

    def _resized_crop(self, step: Any) -> list[Any]:
        size, kernel = _size_of(step), self._kernel(step)
        if self.center_crop is None:
            return [ToFit(size, kernels=(kernel,)), Surround(size)]
        return centre_crop(size, self.center_crop, kernel)

    def _cropped(self, done: list[Any], step: Any) -> list[Any]:
        size = _size_of(step)
        scaled = next((at for at, part in enumerate(done) if isinstance(part, _AnyScale)), None)
        if self.center_crop is not None or scaled is None:
            return [*done, Crop(size, is_random=False, pads_if_needed=True, fill=self._fill(step))]
        resize, *later = done[scaled + 1 :]
        fill = next((part.fill for part in later if isinstance(part, Reframe)), self._fill(step))
        others = [part for part in later if not isinstance(part, PlacingOp)]
        return [*done[:scaled], ToFit(size, kernels=resize.kernels), Surround(size, True, fill=fill), *others]

    def _alone(self, step: Any) -> list[Any]:
        """What stands for a step that does not depend on those before it."""
        name = type(step).__name__
        if name in ("Pad", "PadIfNeeded"):
            return [self._pad(step)]
        if name in ("Grayscale", "ToGray"):
            return [Adjust(Form.PIL, Edit.GREY)]
        if name in _CENTRED_ON_THE_IMAGE or (name == "CropAndPad" and step.keep_size):
            return []
        if _MAY_CHANGE_THEM.search(name):
            return [_Unknown(name_of(step))]
        return []

    def _resize(self, step: Any) -> list[Any]:
        name = type(step).__name__
        if name == "Resize" and not hasattr(step, "height") and np.size(step.size) == 1:
            return [ToSide(np.ravel(step.size).tolist()[0], step.max_size)]
        if name in ("Resize", "RandomSizedBBoxSafeCrop"):
            return [ToSize(_size_of(step))]
        if name == "ResizeKeepRatio":
            return [_KeepingRatio(_size_of(step), step.longest)]
        if name in ("SmallestMaxSize", "LongestMaxSize"):
            height, width = step.max_size_hw or (np.max(step.max_size),) * 2
            longest = name == "LongestMaxSize" or height is None or width is None
            resize = _KeepingRatio((width or np.inf, height or np.inf), float(longest))
            return [_AnyScale(), resize] if np.size(step.max_size) > 1 else [resize]
        if name == "RandomShortestSize":  # as in DETR, which evaluates at the largest
            largest = ToAnySide([max(step.min_size)], step.max_size, is_exact=False)
            return [_AnyScale(), largest] if len(step.min_size) > 1 else [largest]
        if name == "RandomResize":
            side = round((step.min_size * (step.max_size - 1)) ** 0.5)
            return [_AnyScale(), ToSide(side, None)]
        if name == "ScaleJitter":
            factor = float(np.clip(1, *step.scale_range))
            return [_AnyScale(), JitterScale(tuple(step.target_size), (factor, factor))]
        return []

    def _pad(self, step: Any) -> Reframe:
        if type(step).__name__ == "Pad":
            return Border(four_sides(step.padding), fill=self._fill(step))
        down, _, across = str(getattr(step.position, "value", step.position)).partition("_")
        shares = {"left": 0, "right": 1}.get(across, 0.5), {"top": 0, "bottom": 1}.get(down, 0.5)
        size = step.min_width or 0, step.min_height or 0
        divisors = step.pad_width_divisor or 1, step.pad_height_divisor or 1
        return _AtLeast(size, divisors, shares, fill=self._fill(step))

    def _kernel(self, step: Any) -> Kernel:
        """Training's filter, or the most like it of those that we have."""
        mode: Any = getattr(step, "interpolation", "bilinear")
        form = self.state.form
        mode = mode[-1] if isinstance(mode, list | tuple) else mode
        antialias = getattr(step, "antialias", True)
        if libraries.library_of(step) == "albumentations":
            is_aliased = mode != _OPENCV_AREA and not getattr(step, "area_for_downscale", None)
            mode, form = _OPENCV_MODES.get(mode, "bilinear"), Form.TENSOR
            antialias = not is_aliased or images.fast_path() is not None
        try:
            return resizing_kernel(mode, antialias, form)
        except Untranslatable:
            return Kernel.BICUBIC if re.search("cubic|lanczos", str(mode).lower()) else Kernel.BILINEAR

    def _fill(self, step: Any) -> Color:
        """In levels, though the step may come after the conversion to float."""
        fill = for_images(getattr(step, "fill", 0), self.state.form)
        scale = self.state.scale or LEVELS
        levels = (np.resize(0 if fill is None else fill, 3) * np.array(scale.std) + scale.mean) * 255
        red, green, blue = np.rint(levels).clip(0, 255).astype(int).tolist()
        return red, green, blue


def _size_of(step: Any) -> tuple[int, int]:
    return (step.width, step.height) if hasattr(step, "height") else width_height(step.size)


def _plainness(steps: list[Any]) -> tuple[bool, int, int]:
    """Of a choice, evaluation takes the branch that is known and does least, and then the largest."""
    width, height = sizes_after(steps)[0]
    return any(isinstance(step, _Unknown) for step in steps), len(steps), -width * height
