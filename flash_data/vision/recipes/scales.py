"""Scale: how a model's numbers follow from levels, and which steps change that."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from flash_data.codecs.edits import Form
from flash_data.vision.recipes.options import for_images
from flash_data.vision.recipes.table import TORCHVISION, V2, is_stock

_TIMM = "timm.data.transforms"
Triple = tuple[float, ...]


@dataclass(frozen=True)
class Scale:
    """In each channel, a level becomes `(level / 255 - mean) / std`."""

    mean: Triple = (0.0, 0.0, 0.0)
    std: Triple = (1.0, 1.0, 1.0)

    def normalized(self, mean: Any, std: Any) -> Scale:
        """With `(x - mean) / std` after it."""
        means, stds = (np.broadcast_to(np.asarray(values, np.float64).ravel(), 3) for values in (mean, std))
        return Scale(tuple((self.mean + means * self.std).tolist()), tuple((stds * self.std).tolist()))

    def is_close(self, other: Scale) -> bool:
        return np.allclose((self.mean, self.std), (other.mean, other.std), 1e-3, 1e-4)

    def __str__(self) -> str:
        return f"mean {np.round(self.mean, 4).tolist()} and std {np.round(self.std, 4).tolist()}"


UNIT, LEVELS = Scale(), Scale(std=(1 / 255,) * 3)


@functools.lru_cache(maxsize=64)
def rescaling(old: Scale, new: Scale, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The [3, 1, 1] spread and offset with which `x / spread + offset` leads from one scale to another."""
    spread, offset = np.divide(new.std, old.std), np.subtract(old.mean, new.mean) / new.std
    with torch.inference_mode(False):  # evaluation may be the first to ask
        both = torch.tensor(np.array([spread, offset]), dtype=torch.float32).view(2, 3, 1, 1).to(device)
        return both[0], both[1]


class ImageState(NamedTuple):
    """What an image is at some point of a recipe. `scale` is None while it is uint8."""

    form: Form
    scale: Scale | None = None
    dtype: torch.dtype = torch.float32
    channels: int = 3

    def normalized(self, mean: Sequence[float], std: Sequence[float]) -> ImageState:
        return self._replace(form=Form.FLOAT, scale=(self.scale or UNIT).normalized(mean, std))


def converted(step: Any, state: ImageState) -> ImageState | None:
    """The state after a step that only changes an image's type or scale. None for any other step."""
    is_float, tensor = state.scale is not None, state._replace(form=max(state.form, Form.TENSOR))
    if is_stock(step, TORCHVISION, "ToTensor") or is_stock(step, _TIMM, "MaybeToTensor"):
        keeps_tensors = state.form != Form.PIL and not is_stock(step, TORCHVISION[0], "ToTensor")
        return state if keeps_tensors else state._replace(form=Form.FLOAT, scale=state.scale or UNIT)
    if is_stock(step, TORCHVISION, "PILToTensor", "ToImage") or is_stock(
        step, _TIMM, "MaybePILToTensor", "ToNumpy"
    ):
        return tensor
    if is_stock(step, V2, "ToPureTensor"):
        return state
    if is_stock(step, TORCHVISION, "ToPILImage") and step.mode in (None, "RGB") and not is_float:
        return state._replace(form=Form.PIL)
    if is_stock(step, TORCHVISION, "Normalize") and {np.asarray(v).size for v in (step.mean, step.std)} <= {
        1,
        state.channels,
    }:
        return state.normalized(step.mean, step.std)
    if is_stock(step, TORCHVISION, "ToDtype", "ConvertImageDtype"):
        dtype = for_images(step.dtype, Form.TENSOR)
        if dtype is None or (dtype == torch.uint8 and not is_float):
            return state
        if dtype.is_floating_point:
            scale = state.scale or (UNIT if getattr(step, "scale", True) else LEVELS)
            return state._replace(form=Form.FLOAT, scale=scale, dtype=dtype)
    return None


def after_written(step: Any, state: ImageState) -> ImageState:
    """The state after a step that runs as written, as far as its type tells."""
    if (
        is_stock(step, "albumentations", "Normalize")
        and getattr(step, "normalization", "standard") == "standard"
    ):
        raw = state._replace(scale=state.scale or LEVELS)
        return raw.normalized(
            *(np.multiply(values, step.max_pixel_value) for values in (step.mean, step.std))
        )
    if is_stock(step, "albumentations", "ToFloat"):
        return state._replace(form=Form.FLOAT, scale=replace(UNIT, std=((step.max_value or 255) / 255,) * 3))
    if is_stock(step, "albumentations", "Compose", "ReplayCompose", "Sequential"):
        return functools.reduce(lambda before, part: after_written(part, before), step.transforms, state)
    if is_stock(step, TORCHVISION, "ToPILImage"):
        return ImageState(Form.PIL, channels=state.channels)
    if is_stock(step, TORCHVISION, "ToDtype", "ConvertImageDtype") and step.dtype == torch.uint8:
        return ImageState(Form.TENSOR, channels=state.channels)
    return converted(step, state) or state
