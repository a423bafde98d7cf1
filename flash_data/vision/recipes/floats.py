"""The last steps of a recipe, which run on the device: conversion to float, normalising and erasing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from flash_data.codecs.images import to_floats
from flash_data.support.randomness import forked
from flash_data.vision.recipes.recipe import Recipe
from flash_data.vision.recipes.scales import LEVELS, UNIT, ImageState, Scale, rescaling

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
        rescales_floats: False keeps floats as they are, because the source gives them in every stage.
        needs_unit_floats: Floats whose scale no step states must run from 0 to 1.
    """

    recipe: Recipe
    shared: ImageState
    rescales_floats: bool = True
    needs_unit_floats: bool = False

    @functools.cached_property
    def scale(self) -> Scale:
        return next(iter(normalizing([self.recipe.final])), self.shared.scale or UNIT)

    @property
    def was_asked_for(self) -> bool:
        """Whether it does more than the default conversion from levels to floats from 0 to 1."""
        recipe, shared = self.recipe, self.shared
        converts = recipe.final.scale is not None and recipe.final != recipe.hosted
        is_plain = self.scale == UNIT and shared.dtype == torch.float32 and shared.channels == 3
        is_done = recipe.hosted.scale == self.scale and shared.channels == 3
        return converts or bool(recipe.erasings) or not (is_plain or is_done)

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
        if not images.is_floating_point() or not self.rescales_floats:
            return None
        hosted = self.recipe.hosted.scale or UNIT
        if hosted != UNIT or normalizing([self.recipe.final]):
            return hosted
        low, high = map(float, images.aminmax())
        if low > -_OVERSHOOT and high < 1 + _OVERSHOOT:
            return UNIT
        if not self.needs_unit_floats:
            return self.scale
        found = f"The images come as floats from {low:.3g} to {high:.3g}"
        if self.scale != UNIT:
            raise ValueError(
                f"{found}, but mean and std are for floats from 0 to 1. Give images on that scale, or leave "
                "out mean= and std= if the source normalises."
            )
        raise ValueError(
            f"{found}, and evaluation would be on another scale if a step of your own did that. "
            "Leave the normalising to mean= and std=, or pass eval_recipe= with the steps for evaluation."
        )
