"""Steps of a recipe that we do not translate. They run as the user wrote them, on one sample at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.op import Op
from flash_data.support.optional import require
from flash_data.vision.transforms import UsersTransform, library_of


def name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def joins_others(step: Any) -> bool:
    """Albumentations is called in a way of its own."""
    return library_of(step) != "albumentations"


class OneAfterAnother:
    def __init__(self, transforms: list[Any]) -> None:
        self.transforms = transforms

    def __call__(self, *inputs: Any) -> Any:
        for step in self.transforms:
            outputs = step(*inputs)
            inputs = outputs if len(inputs) > 1 else (outputs,)
        return outputs


class AsWritten(Op):
    """Neighbouring steps, which hand each other whatever they like.

    Args:
        pil: The first is given a PIL image, and not a tensor. If it is the user's own and fails on that, it
            is given the other, since nothing may tell what it expects.
    """

    def __init__(self, has_boxes: bool, pil: bool) -> None:
        self._has_boxes, self._pil = has_boxes, pil
        self._steps: list[Any] = []

    def add(self, step: Any) -> None:
        self._steps.append(step)
        transform = step
        if len(self._steps) > 1:
            has_v2 = any(library_of(part) == "v2" for part in self._steps)
            compose = require("torchvision.transforms.v2", "examples").Compose if has_v2 else OneAfterAnother
            transform = compose(self._steps)
        forms = [self._pil, not self._pil][: 2 if library_of(self._steps[0]) != "albumentations" else 1]
        self._ways = [UsersTransform(transform, self._has_boxes, pil=pil) for pil in forms]

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        try:
            return self._ways[0].apply(batch, seeds)
        except (TypeError, AttributeError) as error:
            try:
                return self._ways[-1].apply(batch, seeds)
            except (TypeError, AttributeError):
                raise error from None
