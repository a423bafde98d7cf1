"""What a Policy does to frames: its own crop and colours, or the user's recipes, and then floats."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from flash_data.codecs.edits import Form
from flash_data.core.op import Op, Reseeded
from flash_data.errors import DataError
from flash_data.ops.geometric import Crop, Recolor, Resize
from flash_data.support import moment
from flash_data.support.optional import require
from flash_data.support.randomness import hashed, key_of
from flash_data.vision.base import device_seeds
from flash_data.vision.recipes import Recipe
from flash_data.vision.recipes.floats import ToFloat, agreed
from flash_data.vision.recipes.scales import ImageState, Scale
from flash_data.vision.recipes.table import TORCHVISION, is_stock

_CROP = key_of("crop")
# The steps that a checkpoint can name. Their arguments are attributes of the same names.
_SAVED_STEPS = (
    *("Resize", "CenterCrop", "Pad", "Grayscale", "Normalize"),
    *("ToDtype", "ConvertImageDtype", "ToTensor", "ToImage", "PILToTensor", "ToPILImage", "ToPureTensor"),
)


class Framing(NamedTuple):
    """The Policy's own options. Sizes are (height, width)."""

    crop: Any
    size: tuple[int, int] | None
    jitter: tuple[float, ...]

    def ops(self, training: bool) -> list[Op]:
        ops = list[Op]()
        if self.crop is not None:
            size = self.crop if isinstance(self.crop, float) else self.crop[::-1]
            ops.append(Reseeded(Crop(size, is_random=training), functools.partial(hashed, _CROP)))
        if self.size is not None:
            ops.append(Resize(self.size[::-1]))
        return [*ops, Recolor(self.jitter)] if training and any(self.jitter) else ops

    def to_state(self) -> dict[str, Any]:
        crop = float(self.crop) if isinstance(self.crop, float) else _plain(self.crop)
        return {"crop": crop, "size": _plain(self.size), "jitter": list(map(float, self.jitter))}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Framing:
        return cls(
            **{name: tuple(value) if isinstance(value, list) else value for name, value in state.items()}
        )


@dataclass(frozen=True)
class Recipes:
    """`shared` is what training made of frames, where its recipe is no longer there to tell."""

    training: Any = None
    evaluation: Any = None
    shared: ImageState | None = None

    def of(self, training: bool) -> Recipe | None:
        return (
            None if (self.training if training else self.evaluation) is None else self.ending(training).recipe
        )

    def ending(self, training: bool) -> ToFloat:
        return moment.now().once(self, "endings", self._translate)[not training]

    def as_floats(self, name: str, frames: torch.Tensor, training: bool) -> torch.Tensor:
        """A batch of one camera's windows, on its device."""
        ending, each, seeds = self.ending(training), frames.flatten(0, -4), None
        if ending.recipe.erasings:
            seeds = hashed(key_of(name), device_seeds(len(frames))).repeat(len(each) // len(frames))
        return ending(each, seeds).unflatten(0, frames.shape[:-3])

    def to_state(self) -> dict[str, Any]:
        """Of evaluation alone. "steps" is None if one of them cannot be saved."""
        ending = self.ending(False)
        _, scale, dtype, channels = ending.shared
        assert scale is not None
        try:
            steps = [_saved(step) for step in ending.recipe.steps]
        except TypeError:
            steps = None
        floats = {
            "mean": list(scale.mean),
            "std": list(scale.std),
            "dtype": _plain(dtype),
            "channels": channels,
        }
        return {"has_own": self.evaluation is not None, "steps": steps, **floats}

    def restored(self, state: dict[str, Any], file: str) -> Recipes:
        """With a checkpoint's evaluation, unless this has a recipe for it."""
        evaluation = self.evaluation
        if evaluation is None and state["has_own"]:
            if state["steps"] is None:
                cause = "its Policy has an eval_recipe with steps that a checkpoint cannot hold"
                raise DataError(cause, file=file, fix="pass that recipe to from_checkpoint as eval_recipe=")
            evaluation = [_made(*step) for step in state["steps"]]
        scale = Scale(tuple(state["mean"]), tuple(state["std"]))
        return Recipes(
            self.training,
            evaluation,
            ImageState(Form.FLOAT, scale, _value(state["dtype"]), state["channels"]),
        )

    def _translate(self) -> tuple[ToFloat, ToFloat]:
        training, evaluation = (
            Recipe([] if given is None else given) for given in (self.training, self.evaluation)
        )
        shared = self.shared or agreed([training], [evaluation], None)
        return ToFloat(training, shared, True, self.evaluation is None), ToFloat(evaluation, shared)


def _saved(step: Any) -> list[Any]:
    for module in TORCHVISION:
        if is_stock(step, module, *_SAVED_STEPS):
            names = inspect.signature(type(step)).parameters.keys() - {"args", "kwargs"}
            return [
                module,
                type(step).__name__,
                {name: _plain(getattr(step, name)) for name in sorted(names)},
            ]
    raise TypeError(step)


def _made(module: str, name: str, arguments: dict[str, Any]) -> Any:
    if module not in TORCHVISION or name not in _SAVED_STEPS:
        raise DataError(f"the checkpoint names the unknown step {name!r}", fix="upgrade flash-data")
    return getattr(require(module, "examples"), name)(
        **{key: _value(value) for key, value in arguments.items()}
    )


def _plain(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if type(value).__name__ == "InterpolationMode":
        return {"interpolation": value.value}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, int | float | str | None):
        raise TypeError(value)
    return value


def _value(plain: Any) -> Any:
    if not isinstance(plain, dict):
        return plain
    if "dtype" in plain:
        return getattr(torch, plain["dtype"])
    return require(TORCHVISION[0], "examples").InterpolationMode(plain["interpolation"])
