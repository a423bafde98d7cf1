"""What evaluation keeps of an event task's augmentations, so that it has training's size and scale."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flash_data.augment.choice import During, parts_of, steps_of
from flash_data.augment.evaluation import evaluation_of
from flash_data.augment.geometry import Crop, size_after
from flash_data.augment.libraries import is_stock_step
from flash_data.augment.recipe import Recipe
from flash_data.augment.scale import CHOICES
from flash_data.core.batch import Batch
from flash_data.core.plan import Op, run_ops
from flash_data.events.step import Step
from flash_data.events.tasks.steps import FrameRecipe, UsersStep, is_of_recipe, with_recipes

_SCALING = {
    *("Normalize", "ToDtype", "ConvertImageDtype", "ToFloat", "FromFloat"),
    *("Grayscale", "ToGray", "LinearTransformation"),
}
_SIZING = {"Resize", "Pad", "PadIfNeeded", "CenterCrop", "LongestMaxSize", "SmallestMaxSize"}


def on_events(steps: Sequence[Op]) -> list[Op]:
    """What stands for `augment_events`."""
    return [kept for step in steps if isinstance(step, Step) for kept in step.in_evaluation()]


def on_frames(steps: Sequence[Op], has_boxes: bool) -> list[Op]:
    """What stands for `augment_frames`."""
    ops: list[Op] = []
    for step in steps:
        if isinstance(step, Step):
            ops += step.in_evaluation()
        elif isinstance(step, UsersStep) and is_of_recipe(step, may_draw=True):
            ops += _RecipeReader(has_boxes).ops_for(step.function)
        else:
            ops.append(_LeftOut(step))
    return with_recipes(ops, None, has_boxes, may_draw=False)


@dataclass
class _RecipeReader:
    """`compose` is the outermost one of Albumentations around a step, which says how boxes are passed."""

    has_boxes: bool
    compose: Any = None

    def ops_for(self, step: Any, is_chosen: bool = False) -> list[Op]:
        name = type(step).__name__
        if isinstance(step, Step):
            return [*step.in_evaluation()]
        # Training leaves such a step out for some samples, so it decides neither size nor scale.
        is_stock = is_stock_step(step)
        if is_stock and name != "RandomChoice" and getattr(step, "p", 1) < 1 and not is_chosen:
            return []
        if type(step) is During or name == "SomeOf":
            if any(type(part).__name__ in _SCALING for part in steps_of(step)):
                raise _cannot_follow(name, "changes their scale only some of the time")
            inner = step.step if type(step) is During else parts_of(step)
            return [_LeftOut(self._op(step))] if self.ops_for(inner) else []
        if (parts := parts_of(step)) is not None:
            if name in CHOICES:
                return min((self.ops_for(part, is_chosen=True) for part in parts), key=len)
            is_outermost = self.compose is None and hasattr(step, "processors") and "Compose" in name
            reader = replace(self, compose=step) if is_outermost else self
            return [op for part in parts for op in reader.ops_for(part)]
        return self._for_stock(step) if is_stock else [_LeftOut(self._op(step))]

    def _for_stock(self, step: Any) -> list[Op]:
        name = type(step).__name__
        draws = np.size(getattr(step, "max_size", 0)) > 1 or "random" in str(getattr(step, "position", ""))
        if name in _SCALING | _SIZING and not draws:
            return [UsersStep(self._alone(step), tensors=True)]
        try:
            ops = evaluation_of([step], center_crop=None)
        except ValueError:
            raise _cannot_follow(name, "may change their size") from None
        if not ops:
            return []
        if isinstance(ops[0], Crop):
            return [self._op(ops[0])]
        if size_after(ops) is None:
            raise _cannot_follow(name, "draws their size")
        return [_LeftOut(self._op(step))]  # a resized crop

    def _alone(self, step: Any) -> Any:
        if self.compose is None or isinstance(step, Op):
            return step
        compose = copy.copy(self.compose)
        compose.transforms = [copy.copy(step)]
        compose.transforms[0].p = 1  # in a choice it was a weight
        return compose

    def _op(self, step: Any) -> Op:
        return FrameRecipe(Recipe(self._alone(step), has_boxes=self.has_boxes, can_follow=lambda op: False))


class _LeftOut(Op):
    """An augmentation, if it keeps the frames' shape and dtype. The first batch shows whether it does."""

    def __init__(self, op: Op) -> None:
        self._op, self._is_checked = op, False

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        if not self._is_checked:
            result = run_ops([self._op], batch, np.zeros(len(batch), np.uint64)).settled()
            old, new = (each.columns["frames"][0] for each in (batch, result))
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                change = f"makes {new.dtype} {new.shape} of {old.dtype} {old.shape}"
                raise _cannot_follow(" and ".join(name for name, _ in self._op.explain()), change)
            self._is_checked = True
        return batch


def _cannot_follow(name: str, change: str) -> ValueError:
    return ValueError(
        f"Evaluation cannot follow what augment_frames does to the frames, because {name} {change}. Put the "
        "steps that decide size, dtype and scale in representation=, which runs at every stage, such as "
        'representation=[ToFrame(..., dtype="float32"), v2.Resize(48)].'
    )
