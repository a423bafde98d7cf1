"""The last steps of a recipe, which run on the device: conversion to float, normalising and erasing."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from flash_data.codecs.images import to_floats
from flash_data.support.randomness import forked
from flash_data.vision.recipes.recipe import Recipe
from flash_data.vision.recipes.scales import LEVELS, UNIT, ImageState, Scale, rescaling

log = logging.getLogger("flash_data")
_LUMA = (0.299, 0.587, 0.114)
_OVERSHOOT = 0.5  # sharp filters and noise take unit floats a little beyond 0 and 1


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
    """
    Attributes:
        recipe: That of this stage, which may be empty.
        shared: From `agreed`.
        has_own_steps: The user gave steps. Otherwise floats come from the source, in every stage.
        has_default_evaluation: No recipe of the user's brings evaluation to a scale that we cannot read.
    """

    recipe: Recipe
    shared: ImageState
    has_own_steps: bool = True
    has_default_evaluation: bool = False

    @functools.cached_property
    def scale(self) -> Scale:
        return next(iter(normalizing([self.recipe.final])), self.shared.scale or UNIT)

    def __call__(self, images: torch.Tensor, seeds: np.ndarray | None = None) -> torch.Tensor:
        """[B, 3, H, W] or [3, H, W]. Erasing needs the seeds. What it is given stays as it is."""
        old = self._scale_of(images)
        if old is None:
            return images
        if self.recipe.final.channels == 1:
            images = images[..., :1, :, :]
        elif self.shared.channels == 1 and images.shape[-3] == 3:
            images = (images * torch.tensor(_LUMA).view(3, 1, 1).to(images.device)).sum(-3, keepdim=True)
        spread, offset = (part[: images.shape[-3]] for part in rescaling(old, self.scale, images.device))
        if images.is_cpu and images.dtype == torch.uint8:
            floats = torch.from_numpy(to_floats(images.numpy(), spread.numpy(), offset.numpy()))
        else:
            floats = torch.addcdiv(offset, images, spread)
        for number, erasing in self.recipe.erasings.items() if seeds is not None else ():
            erasing.apply(floats, self.scale, forked(seeds, number))  # type: ignore[arg-type]
        return floats.to(self.shared.dtype)

    def levels(self, image: torch.Tensor) -> np.ndarray:
        """uint8 [H, W, 3], from an image as this has made it."""
        image = image.detach().cpu().expand(3, -1, -1)
        if image.is_floating_point():
            spread, offset = rescaling(self.scale, LEVELS, image.device)
            image = image.float() / spread + offset
            if not self.recipe.erasings:  # the user's own scaling
                low, high = min(0.0, float(image.min())), max(255.0, float(image.max()))
                image = (image - low) * (255 / (high - low))
            image = image.round().clamp(0, 255).to(torch.uint8)
        return image.permute(1, 2, 0).contiguous().numpy()

    def _scale_of(self, images: torch.Tensor) -> Scale | None:
        """None for values that must be left alone."""
        if images.dtype == torch.uint8:
            return LEVELS
        if not images.is_floating_point() or not self.has_own_steps:
            return None
        hosted = self.recipe.hosted.scale or UNIT
        if hosted != UNIT or normalizing([self.recipe.final]):
            return hosted
        low, high = map(float, images.aminmax())
        if low > -_OVERSHOOT and high < 1 + _OVERSHOOT:
            return UNIT
        if self.has_default_evaluation and self.scale == UNIT:
            _warn_of_unknown_scale()
        return self.scale


@functools.cache
def _warn_of_unknown_scale() -> None:
    log.warning(
        "Training images come as floats beyond 0 to 1, on a scale that cannot be read from your steps. If a "
        "step of training alone did that, evaluation is on another scale. Pass mean= and std=, or "
        "eval_recipe=."
    )
