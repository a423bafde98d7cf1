"""Scale: how a model's numbers follow from levels, and which steps change that."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from flash_data.augment.translate import TIMM, TORCHVISION, V2, for_images, is_stock
from flash_data.codecs.edits import Form

_LIBRARIES = (*TORCHVISION, "albumentations")
CONTAINERS = ("Compose", "ReplayCompose", "Sequential", "RandomApply", "RandomOrder")
CHOICES = ("RandomChoice", "OneOf", "OneOrOther")


@dataclass(frozen=True)
class Scale:
    """In each band, a level becomes `(level / 255 - mean) / std`. One number stands for all bands."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, mean: Any, std: Any) -> Scale:
        """From numbers or sequences. Equal scales compare equal."""
        means, stds = (np.asarray(values, np.float64).ravel().tolist() for values in (mean, std))
        return cls(*(tuple(values if len(set(values)) > 1 else values[:1]) for values in (means, stds)))

    def normalized(self, mean: Any, std: Any) -> Scale:
        """With `(x - mean) / std` after it."""
        return Scale.of(self.mean + np.ravel(mean) * np.array(self.std), np.ravel(std) * np.array(self.std))

    def is_close(self, other: Scale) -> bool:
        return np.allclose(self.mean, other.mean, 1e-3, 1e-4) and np.allclose(self.std, other.std, 1e-3, 1e-4)

    def __str__(self) -> str:
        return f"mean {np.round(self.mean, 4).tolist()} and std {np.round(self.std, 4).tolist()}"


UNIT, LEVELS = Scale(), Scale(std=(1 / 255,))


@functools.lru_cache(maxsize=64)
def rescaling(old: Scale, new: Scale, bands: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The [bands, 1, 1] spread and offset with which `x / spread + offset` leads to the new scale."""
    spread, offset = np.divide(new.std, old.std), np.subtract(old.mean, new.mean) / new.std
    stated = max(len(spread), len(offset))
    if stated not in (1, bands) and (stated, bands) != (3, 1):
        raise ValueError(f"The mean and std are for {stated} bands, but the images have {bands}.")
    values = np.array([np.resize(spread, bands), np.resize(offset, bands)], np.float32)
    with torch.inference_mode(False):  # evaluation may be the first to ask
        both = torch.tensor(values).view(2, bands, 1, 1).to(device)
        return both[0], both[1]


class ImageState(NamedTuple):
    """What an image is at some point of a recipe.

    Attributes:
        scale: None while it is uint8.
        source_scale: That on which the steps so far have taken a source's floats to be.
    """

    form: Form
    scale: Scale | None = None
    dtype: torch.dtype = torch.float32
    channels: int = 3
    source_scale: Scale | None = None

    def as_floats(self, scale: Scale) -> ImageState:
        """After a conversion to this scale, which leaves floats as they are."""
        if self.scale is not None:
            return self
        return self._replace(form=Form.FLOAT, scale=scale, source_scale=scale)

    def normalized(self, mean: Sequence[float], std: Sequence[float]) -> ImageState:
        return self.as_floats(UNIT)._replace(scale=(self.scale or UNIT).normalized(mean, std))


def converted(step: Any, state: ImageState) -> ImageState | None:
    """The state after a step that only changes an image's type or scale. None for any other step."""
    is_float = state.scale is not None
    if is_stock(step, TORCHVISION, "ToTensor") or is_stock(step, TIMM, "MaybeToTensor"):
        keeps_tensors = state.form != Form.PIL and not is_stock(step, TORCHVISION[0], "ToTensor")
        return state if keeps_tensors else state.as_floats(UNIT)
    if is_stock(step, (*TORCHVISION, *TIMM), "PILToTensor", "ToImage", "MaybePILToTensor", "ToNumpy"):
        return state._replace(form=max(state.form, Form.TENSOR))
    if is_stock(step, V2, "ToPureTensor"):
        return state
    if is_stock(step, TORCHVISION, "ToPILImage") and step.mode in (None, "RGB") and not is_float:
        return state._replace(form=Form.PIL)
    if is_stock(step, TORCHVISION, "Normalize"):
        fits = state.channels > 1 or np.asarray(step.mean).size == np.asarray(step.std).size == 1
        return state.normalized(step.mean, step.std) if fits else None
    if is_stock(step, TORCHVISION, "ToDtype", "ConvertImageDtype"):
        dtype = for_images(step.dtype, Form.TENSOR)
        if dtype is None or (dtype == torch.uint8 and not is_float):
            return state
        if dtype.is_floating_point:
            return state.as_floats(UNIT if getattr(step, "scale", True) else LEVELS)._replace(dtype=dtype)
    return None


def after_written(step: Any, state: ImageState) -> ImageState:
    """The state after a step that runs as written, as far as its type tells."""
    is_standard = getattr(step, "normalization", "standard") == "standard"
    if is_stock(step, "albumentations", "Normalize") and is_standard:
        mean, std = (np.multiply(values, step.max_pixel_value) for values in (step.mean, step.std))
        return state.as_floats(LEVELS).normalized(mean, std)
    if is_stock(step, TORCHVISION, "Grayscale"):
        return state._replace(channels=step.num_output_channels)
    if is_stock(step, "albumentations", "ToFloat"):
        return state.as_floats(UNIT)._replace(scale=Scale(std=((step.max_value or 255) / 255,)))
    chance = getattr(step, "p", None)  # RandomChoice has a list of weights there
    is_certain = not isinstance(chance, int | float) or chance >= 1
    if is_stock(step, _LIBRARIES, *CONTAINERS) and is_certain:
        return functools.reduce(lambda before, part: after_written(part, before), step.transforms, state)
    if is_stock(step, _LIBRARIES, *CHOICES) and is_certain:
        first, *others = (after_written(part, state) for part in step.transforms)
        if any(other.scale != first.scale for other in others):
            raise ValueError(
                "The steps of a choice lead to different scales. Convert and normalise after it."
            )
        return first._replace(channels=max(branch.channels for branch in (first, *others)))
    if is_stock(step, TORCHVISION, "ToPILImage"):
        return ImageState(Form.PIL, channels=state.channels)
    if is_stock(step, TORCHVISION, "ToDtype", "ConvertImageDtype") and step.dtype == torch.uint8:
        return ImageState(Form.TENSOR, channels=state.channels)
    return converted(step, state) or state


def array_of(tensor: torch.Tensor) -> Any:
    """NumPy's view of a CPU tensor. After torch's operations, its threads spin on the workers' cores."""
    return tensor.detach().numpy() if tensor.is_cpu and tensor.dtype != torch.bfloat16 else tensor


def beside(values: np.ndarray, other: np.ndarray | torch.Tensor) -> Any:
    """The values in the form and on the device of the other array."""
    if isinstance(other, np.ndarray):
        return values
    return torch.from_numpy(values).to(other.device, non_blocking=True)


def part_of(pixels: Any, top: int, left: int, height: int, width: int) -> Any:
    return pixels[..., top : top + height, left : left + width]
