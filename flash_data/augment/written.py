"""Steps of a recipe that we do not translate. They run as the user wrote them, on one sample at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from flash_data.augment import objects
from flash_data.augment.adapter import Adapter
from flash_data.augment.choice import call_in_turn, steps_of
from flash_data.augment.images import as_ids
from flash_data.augment.libraries import converts, is_stock_step, library_of, name_of
from flash_data.augment.masks import LabelMaps
from flash_data.augment.translate import V1, V2
from flash_data.core.batch import Batch
from flash_data.core.plan import Op
from flash_data.support.optional import require
from flash_data.support.randomness import each_seeded, generators, hashed, key_of

WAS_PIL = "__pil__"  # the column that says which photos the source gave as PIL images
_TRANSFORMS, _GLOBAL = key_of("transforms"), key_of("global generators")
_SAY_WHICH = (
    "No step of the recipe says whether {} takes a PIL image or a tensor, so it was given a {}. For a PIL "
    "image, put v2.PILToTensor() or v2.ToImage() after it. For a tensor, put v2.ToImage() before it."
)


class _Compose:
    """For steps that need no torchvision."""

    def __init__(self, transforms: list[Any]) -> None:
        self.transforms, self.__name__ = transforms, " and ".join(map(name_of, transforms))

    def __call__(self, *inputs: Any) -> Any:
        return call_in_turn(self.transforms, inputs)


def _composed(steps: list[Any]) -> Any:
    """In their library's own Compose, by which the Adapter knows how to call them."""
    libraries = set(map(library_of, steps))
    if len(steps) == 1:
        return steps[0]
    if "v2" in libraries or libraries == {"v1"}:
        return require(V2 if "v2" in libraries else V1, "examples").Compose(steps)
    return _Compose(steps)


class AsWritten(Op):
    """Neighbouring steps, which hand each other whatever they like. Every movable column follows them.

    Args:
        pil: The first is given a PIL image, and not a tensor. None if no step of the recipe tells. It then
            gets a PIL image where the source gave one.
    """

    def __init__(self, has_boxes: bool, pil: bool | None, adapter: type[Adapter]) -> None:
        self._has_boxes, self._pil, self._adapter = has_boxes, pil, adapter
        self._steps: list[Any] = []

    def add(self, step: Any) -> None:
        if self._has_boxes:
            Adapter(step, wanted="boxes")  # refuses now one that would leave the boxes behind
        self._steps.append(step)
        self._transform = _composed(self._steps)

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        columns, photos = batch.columns, batch.names("image")
        maps = {name: column for name, column in columns.items() if isinstance(column, LabelMaps)}
        known: dict[str, Any] = {
            "roles": batch.roles,
            "wanted": "boxes" if self._has_boxes else "mask" if maps or len(photos) > 1 else "",
            "ignore_index": next((column.fill for column in maps.values()), None),
            "flip_pairs": columns["keypoints"].pairs if "keypoints" in columns else None,
        }
        for step in self._steps if maps else ():
            Adapter(step, **known)  # refuses one that would leave the maps behind
        adapters = [self._adapter(self._transform, pil=pil, **known) for pil in (False, True)]
        names = [*photos, *maps, *(name for name in objects.BOX_ROLES if name in columns)]
        rngs = generators(hashed(_TRANSFORMS, seeds))
        samples = []
        for row in each_seeded(range(len(batch)), hashed(_GLOBAL, seeds)):
            pil = bool(columns[WAS_PIL][row]) if self._pil is None and WAS_PIL in columns else bool(self._pil)
            sample = {name: columns[name][row] for name in names}
            samples.append(self._call(adapters[pil], sample, next(rngs, None)))

        batch = batch.changed(**{name: [_as_array(sample[name]) for sample in samples] for name in photos})
        sizes = batch.placement().canvases()
        for name, column in maps.items():
            pairs = zip(samples, sizes.tolist(), strict=True)
            ids = [as_ids(sample[name], width, height, column.fill) for sample, (width, height) in pairs]
            batch = batch.changed(**{name: replace(column, maps=ids)})
        return _with_objects(batch, samples, sizes) if self._has_boxes else batch

    def _call(
        self, adapter: Adapter, sample: dict[str, Any], rng: np.random.Generator | None
    ) -> dict[str, Any]:
        own = [name_of(step) for step in steps_of(self._steps) if not is_stock_step(step)]
        if self._pil is not None or not own or library_of(self._steps[0]) == "albumentations":
            return adapter(sample, rng)
        try:
            return replace(adapter, transform=_KeepingForm(self._transform))(sample, rng)
        except (TypeError, AttributeError) as error:
            advice = _SAY_WHICH.format(" and ".join(own), "PIL image" if adapter.pil else "tensor")
            raise TypeError(f"{str(error).rstrip('.')}. {advice}") from error


class _KeepingForm:
    """Refuses what a function makes of a tensor that it has taken for a PIL image."""

    def __init__(self, transform: Any) -> None:
        self.transforms, self.__name__ = [transform], name_of(transform)

    def __call__(self, *inputs: Any) -> Any:
        outputs = self.transforms[0](*inputs)
        image = outputs[0] if len(inputs) > 1 else outputs
        if isinstance(inputs[0], torch.Tensor) and isinstance(image, np.ndarray | torch.Tensor):
            if isinstance(image, np.ndarray) and not converts(self.transforms):
                raise TypeError(f"{self.__name__} made an array of a tensor")
            if image.ndim == 3 and len(inputs[0]) == image.shape[1] != len(image):
                raise TypeError(f"{self.__name__} moved the channels to the middle axis")
        return outputs


def _as_array(image: torch.Tensor) -> np.ndarray:
    is_other_float = image.dtype in (torch.float16, torch.bfloat16, torch.float64)
    return (image.float() if is_other_float else image).numpy(force=True)


def _with_objects(batch: Batch, samples: list[dict[str, Any]], sizes: np.ndarray) -> Batch:
    found = objects.find_objects(samples, True)
    found |= objects.find_shapes(samples, found["boxes"], sizes)
    moved = {
        name: replace(column, values=found[name].values, offsets=found[name].offsets)
        for name, column in batch.columns.items()
        if name in objects.BOX_ROLES
    }
    step = objects.origin_of(samples, sizes).mapping
    origin = batch.columns["origin"].followed_by(step[:, :2], step[:, 2:])
    return objects.boxes_inside(batch.changed(**moved, origin=origin))
