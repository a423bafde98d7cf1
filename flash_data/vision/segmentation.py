"""The semantic segmentation task."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from flash_data.codecs.edits import Kernel
from flash_data.core.batch import Batch
from flash_data.core.info import Info
from flash_data.core.masks import LabelMaps
from flash_data.core.op import Op, Reseeded, run_ops
from flash_data.ops.objects import Surround, ToAnySide, ToFit
from flash_data.ops.resampling import RandomFrame
from flash_data.preview import drawing
from flash_data.support import moment
from flash_data.support.randomness import forked
from flash_data.vision import inputs, label_maps
from flash_data.vision.base import ImageChain, ImageTask, device_seeds
from flash_data.vision.composing import refuse_lone_joins
from flash_data.vision.inputs import KEY, LABEL_MAP
from flash_data.vision.transforms import Adapted, library_of

if TYPE_CHECKING:
    from PIL.Image import Image

_BLACK, _BILINEAR = (0, 0, 0), (Kernel.BILINEAR,)


class Segmentation(ImageTask):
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
        crop: In training, resize the shorter side to between half and twice that of `size`, and take
            a random window.
        flip: Mirror half of the training images.
        color: Colour jitter in training: True, or its (brightness, contrast, saturation, hue) amounts.
        mean: Subtracted per channel in `on_device`, on the scale from 0 to 1.
        std: Divides each channel after that.
        max_side: `prepare` shrinks larger images to this longer side, so that a cache holds less.
        transforms: A torchvision v2 or Albumentations transform, run in training before the crop.
        recipe: Your own training transform, or a list of steps. It replaces the size, crop, flip and colour.
        eval_recipe: The same for evaluation. Without it, evaluation has the size and the kind of fit of
            `recipe`. If they cannot be known, a loader that evaluates asks for this.

    Raises:
        ValueError: An option is out of range, or the recipes, `mean` and `std` normalise differently.
    """

    _default_size = 512
    _stated_mask: str | None = None

    def __init__(
        self,
        size: int | tuple[int, int] | None = 512,
        *,
        mask: str | None = None,
        ignore_index: int = 255,
        crop: bool = True,
        flip: bool = True,
        color: bool | tuple[float, float, float, float] = False,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        max_side: int | None = None,
        transforms: Any = None,
        recipe: Any = None,
        eval_recipe: Any = None,
    ) -> None:
        super().__init__(size, crop, flip, color, mean, std, max_side, transforms, recipe, eval_recipe)
        if not isinstance(ignore_index, int) or abs(ignore_index) >= 1 << 31:
            raise ValueError(f"ignore_index must be an integer of 32 bits, not {ignore_index!r}.")
        self.mask, self.ignore_index = mask, ignore_index

    def receive_info(self, info: Info) -> None:
        super().receive_info(info)
        self._stated_mask = next((name for name, role in info.roles.items() if role == "mask"), None)

    def finish(self, sample: Any) -> dict[str, Any]:
        """Brings the "image" and its label map to `size`, unless `augment` has."""
        fields = inputs.as_fields(sample)
        return (
            dict(fields)
            if self.training and self._is_sized(fields)
            else self.make_chain().placed(fields, None)
        )

    def collate(self, samples: list[Any]) -> tuple[Any, ...]:
        chain = self.make_chain()
        return chain.layout(chain.gather(samples, True))

    @moment.of_last_batch
    def on_device(self, batch: Any) -> Any:
        if not isinstance(batch, tuple | list) or not all(map(torch.is_tensor, batch[:2])):
            return batch  # a subclass's own `collate` made it
        erases = self._endings(self.training)[0].recipe.erasings
        return (
            self._to_float(batch[0], device_seeds(len(batch[0])) if erases else None),
            batch[1].long(),
            *batch[2:],
        )

    def make_chain(self) -> _SegmentationChain:
        return _SegmentationChain(self)


class _SegmentationChain(ImageChain[Segmentation]):
    @property
    def field(self) -> str | None:
        return self.task.mask or self.task._stated_mask

    def fields(self, samples: Sequence[Any]) -> Sequence[Mapping[str, Any]]:
        """With the label map under one name, which is not taken for the photo's."""
        renamed = []
        for fields in map(dict, super().fields(samples)):
            name = label_maps.find_name(fields, self.field, self.needs_targets)
            ids = None if name is None else fields.pop(name)
            renamed.append({**fields, LABEL_MAP: ids})
        return renamed

    def targets(
        self, samples: Sequence[Mapping[str, Any]], sizes: np.ndarray, prepared: bool
    ) -> dict[str, Any]:
        if self.needs_targets:
            inputs.check_turns(samples)
        fill, maps = self.task.ignore_index, []
        for fields, (width, height) in zip(samples, sizes.tolist(), strict=True):
            ids = np.zeros((height, width), np.uint8) if fields[LABEL_MAP] is None else fields[LABEL_MAP]
            maps.append(label_maps.as_ids(ids, width, height, fill))
        return {LABEL_MAP: LabelMaps(maps, fill)}

    def rows(self, batch: Batch, placed: bool) -> list[dict[str, Any]]:
        pairs = zip(batch.columns["image"].painted, batch.columns[LABEL_MAP].maps, strict=True)
        return [{"image": image, self.field or LABEL_MAP: torch.tensor(ids)} for image, ids in pairs]

    def placing_ops(self, training: bool) -> list[Op]:
        size, recolouring = self.task.size and self.task.size[::-1], self.flip_and_color(training)
        if size is None:
            return recolouring
        if not (training and self.task.crop):
            return [ToFit(_BILINEAR, size), *recolouring, Surround(_BLACK, size)]
        sides = range(max(1, min(size) // 2), 2 * min(size) + 1)
        ops = ToAnySide(_BILINEAR, sides, None, is_exact=True), RandomFrame(_BLACK, size, (0, 0, 0, 0), True)
        return [
            *(Reseeded(op, functools.partial(forked, branch=n)) for n, op in enumerate(ops)),
            *recolouring,
        ]

    def layout(self, batch: Batch) -> tuple[Any, ...]:
        batch = self.painted(run_ops([Surround(_BLACK, None)], batch, None))
        pair = batch.columns["image"].painted, torch.from_numpy(np.stack(batch.columns[LABEL_MAP].maps))
        return pair if self.needs_targets else (*pair, list(batch.columns[KEY]))

    def begin(self, augment: Callable[..., Any] | None) -> None:
        super().begin(augment)
        refuse_lone_joins(self, augment)

    def adapted(self, transform: Callable[..., Any]) -> Callable[..., Any]:
        if not library_of(transform):
            return transform
        return Adapted(transform, False, label_map=self.field, ignore_index=self.task.ignore_index)

    def cache_key(self) -> object:
        return super().cache_key(), "label maps", self.field, self.task.ignore_index

    def draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if "collate" in self.replaced_steps():
            return None
        pairs = zip(batch[0][: drawing.MOST_TILES], batch[1].cpu().numpy(), strict=False)
        fill = self.task.ignore_index
        return drawing.draw_grid(
            [drawing.draw_label_map(self.levels(x), ids, fill, classes) for x, ids in pairs]
        )
