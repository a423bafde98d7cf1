"""The semantic segmentation task."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from flash_data.augment.geometry import Crop, Surround, ToAnySide, ToFit
from flash_data.augment.images import as_ids, find_images, map_name
from flash_data.augment.masks import LabelMaps
from flash_data.augment.pictures import stacked
from flash_data.augment.recipe import ToFloat
from flash_data.core.batch import Batch
from flash_data.core.fields import KEY, Fields
from flash_data.core.image import has_unclear_turn, unclear_turn
from flash_data.core.info import KNOWN_MAPS
from flash_data.core.learning import ReaderAdapter
from flash_data.core.plan import Plan, Samples, Setting, run_ops
from flash_data.core.reader import Reader
from flash_data.core.task import is_replaced
from flash_data.preview import drawing
from flash_data.sources.derived.wrapper import described
from flash_data.vision.tasks.base import Finishing, ImageTask, Jitter
from flash_data.vision.tasks.void import VoidCheck

_VOID_CHECK = "void check"  # a fact


class Segmentation(ImageTask, ReaderAdapter):
    """Gives `(images, labels)` with a class for each pixel, or when predicting `(images, labels, keys)`.

    Images are [B, 3, H, W] and labels [B, H, W]. After `on_device` they are float32 and int64. A sample needs
    an image and a label map of its size, or is an `(image, label map)` pair. The map may be an array, or an
    image whose stored values are the classes: a palette's indices, or grey of 8 or 16 bits. When predicting,
    a missing one is all 0, so that the labels still tell picture from padding.

    Args:
        size: A side or (height, width). Evaluation fits each image into it, at the top left. None leaves
            images at their own size, and pads to the batch's largest.
        mask: The label map's field. By default one with a name such as "mask", or a PNG beside a photo.
        ignore_index: The label of all padding.
        binary: True if the maps are black and white, so that 1 and all levels above 127 are class 1. False if
            255 is void. By default a source whose maps hold only 0 and 255 is refused.
        crop: By default, training resizes the shorter side to between half and twice that of `size`, and
            takes a random window.
        flip: By default, mirror half of the training images.
        color: Colour jitter in training: True, or its (brightness, contrast, saturation, hue) amounts.
        mean: Subtracted per channel in `on_device`, on the scale from 0 to 1.
        std: Divides each channel after that.
        max_side: `prepare` shrinks larger images to this longer side, so that a cache holds less.
        recipe: Your own training transform, or a list of steps. It replaces the size, crop, flip and colour.
        eval_recipe: The same for evaluation. Without it, evaluation has the size and the kind of fit of
            `recipe`. If they cannot be known, a loader that evaluates asks for this.

    Raises:
        ValueError: An option is out of range or replaced by `recipe`, or the recipes, `mean` and `std`
            normalise differently.
    """

    _wanted = "mask"
    _default_size = 512
    binary: bool | None = None  # for Tasks that earlier releases have pickled

    def __init__(
        self,
        size: int | tuple[int, int] | None = 512,
        *,
        mask: str | None = None,
        ignore_index: int = 255,
        binary: bool | None = None,
        crop: bool | None = None,
        flip: bool | None = None,
        color: Jitter | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        max_side: int | None = None,
        recipe: Any = None,
        eval_recipe: Any = None,
        **saved: Any,
    ) -> None:
        super().__init__(size, mean, std, max_side, recipe, eval_recipe)
        if not isinstance(ignore_index, int) or abs(ignore_index) >= 1 << 31:
            raise ValueError(f"ignore_index must be an integer of 32 bits, not {ignore_index!r}.")
        self.mask, self.ignore_index, self.binary = mask, ignore_index, binary
        self._set_steps({"crop": crop, "flip": flip, "color": color}, **saved)

    def adapt_reader(self, reader: Reader) -> Reader:
        facts = reader.info.facts
        if (
            self.binary is not None
            or self.ignore_index != 255
            or self.stage == "predict"
            or KNOWN_MAPS in facts
        ):
            return reader
        return described(reader, facts={**facts, _VOID_CHECK: VoidCheck(reader)})

    def make_plan(self, setting: Setting) -> Plan:
        if self.mask is not None:
            roles = {name: role for name, role in setting.info.roles.items() if role != "mask"}
            setting = replace(setting, info=replace(setting.info, roles={**roles, self.mask: "mask"}))
        plan = super().make_plan(setting)
        check: Any = setting.info.facts.get(_VOID_CHECK)
        gather = functools.partial(self._gather_classes, plan.gather, check)
        return replace(plan, gather=gather, cache_key=(plan.cache_key, self.ignore_index, self.binary))

    def _gather_classes(
        self, gather: Callable[[Samples], Batch], check: VoidCheck | None, samples: Samples
    ) -> Batch:
        """Only for the source's own maps. In those that are gathered again, 255 is padding."""
        batch = gather(samples)
        if check is not None:
            check(_maps(batch), lambda others: _maps(gather(others)))
        if not self.binary:
            return batch
        maps = []
        for ids in _maps(batch):
            height, width = ids.shape
            labels = as_ids(ids > (127 if ids.max() > 1 else 0), width, height, self.ignore_index)
            labels[ids < 0] = self.ignore_index
            maps.append(labels)
        return batch.changed(**{batch.names("mask")[0]: LabelMaps(maps, self.ignore_index)})

    def _adapted(
        self, roles: Mapping[str, str], function: Callable[..., Any], is_augment: bool
    ) -> Callable[..., Any]:
        task = self
        if self.binary and not is_augment:  # it runs while 255 is still white, so it must pad with another
            task = copy.copy(self)
            task.ignore_index = -1
        return ImageTask._adapted(task, roles, function, is_augment)

    def _default_recipe(self, training: bool) -> list[Any]:
        changes = self._flip_and_color() if training else []
        if self.size is None:
            return changes
        size = self.size[::-1]
        if not (training and self.crop):
            return [ToFit(size), *changes, Surround(size)]
        sides = range(max(1, min(size) // 2), 2 * min(size) + 1)
        return [ToAnySide(sides, None, is_exact=True), Crop(size, pads_if_needed=True), *changes]

    def _known(self, roles: Mapping[str, str]) -> dict[str, Any]:
        return super()._known(roles) | {"ignore_index": self.ignore_index}

    def _targets(self, samples: Sequence[Fields], images: Batch, roles: Mapping[str, str]) -> Batch:
        is_required = self.stage != "predict"
        stated = next((name for name, role in roles.items() if role == "mask"), None)
        maps = []
        sizes = images.columns["image"].sizes().tolist()
        for fields, photo, (width, height) in zip(samples, find_images(samples, roles), sizes, strict=True):
            name = map_name(fields, stated, is_required)
            if name is not None and (has_unclear_turn(photo) or has_unclear_turn(fields[name])):
                raise unclear_turn()
            ids = np.zeros((height, width), np.uint8) if name is None else fields[name]
            maps.append(as_ids(ids, width, height, self.ignore_index))
        name = stated or "mask"
        columns = {**images.columns, name: LabelMaps(maps, self.ignore_index)}
        return Batch(columns, len(images), roles={**images.roles, name: "mask"})

    def _rows(self, batch: Batch) -> list[dict[str, Any]]:
        (name,) = batch.names("mask")
        pairs = zip(batch.columns["image"].painted, batch.columns[name].maps, strict=True)
        return [{"image": image, name: torch.tensor(ids)} for image, ids in pairs]

    def _layout(self, finishing: Finishing, batch: Batch) -> tuple[Any, ...]:
        if finishing.may_pad:
            batch = run_ops([Surround(None)], batch)
        images, batch = finishing.painted(batch)
        (name,) = batch.names("mask")
        pair = stacked(images), torch.from_numpy(np.stack(batch.columns[name].maps))
        return (*pair, list(batch.columns[KEY])) if self.stage == "predict" else pair

    def _as_floats(self, to_float: ToFloat, batch: Any, seeds: np.ndarray) -> Any:
        if not isinstance(batch, tuple | list) or not all(map(torch.is_tensor, batch[:2])):
            return batch
        return to_float(batch[0], seeds), batch[1].long(), *batch[2:]

    def _draw(self, to_float: ToFloat, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if is_replaced(self, "collate"):
            return None
        images = map(to_float.levels, batch[0][: drawing.MOST_TILES])
        pairs = zip(images, batch[1].cpu().numpy(), strict=False)
        tiles = [drawing.draw_label_map(image, ids, self.ignore_index, classes) for image, ids in pairs]
        return drawing.draw_grid(tiles)


def _maps(batch: Batch) -> Sequence[np.ndarray]:
    (name,) = batch.names("mask")
    return batch.columns[name].maps
