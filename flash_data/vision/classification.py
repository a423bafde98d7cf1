"""The image classification task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.op import Op
from flash_data.ops.geometric import AreaCrop, CoveringCrop, Resize, Stretched
from flash_data.vision import drawing, inputs
from flash_data.vision.base import ImageChain, ImageTask, stacked

if TYPE_CHECKING:
    from PIL.Image import Image


class Classification(ImageTask):
    """Gives `(images, labels)`, or when predicting `(images, labels, keys)` with -1 for a missing label.

    Images are [B, 3, H, W]: uint8 until `on_device`, then float32 from 0 to 1, or normalised by `mean` and
    `std`. A sample needs one image and a `label` or `cls`, or is an `(image, label)` pair.

    Args:
        size: A side or (height, width). None keeps the images' own size, which must then be the same.
        crop: A random resized crop in training and a centre crop in evaluation. False stretches the whole.
        flip: Mirror half of the training images.
        color: Colour jitter in training: True, or its (brightness, contrast, saturation, hue) amounts.
        scale: The least and greatest share of the image's area that a random crop takes.
        ratio: The least and greatest width over height of a random crop.
        center_crop: The share of the shorter side that evaluation keeps.
        mean: Subtracted per channel in `on_device`, on the scale from 0 to 1.
        std: Divides each channel after that.
        max_side: `prepare` shrinks larger images to this longer side, so that a cache holds less.
        transforms: A torchvision or Albumentations transform, run on training images before the crop.
    """

    def __init__(
        self,
        size: int | tuple[int, int] | None = 224,
        *,
        crop: bool = True,
        flip: bool = True,
        color: bool | tuple[float, float, float, float] = False,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        center_crop: float = 0.875,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        max_side: int | None = None,
        transforms: Any = None,
    ) -> None:
        super().__init__(size, crop, flip, color, mean, std, max_side, transforms)
        if len(scale) != 2 or not 0 < scale[0] <= scale[1] <= 1:
            raise ValueError(f"scale must be (least, greatest), above 0 and up to 1, not {scale!r}.")
        if len(ratio) != 2 or not 0 < ratio[0] <= ratio[1] < np.inf:
            raise ValueError(f"ratio must be (least, greatest), both positive, not {ratio!r}.")
        if not 0 < center_crop <= 1:
            raise ValueError(f"center_crop must be above 0 and up to 1, not {center_crop!r}.")
        self.scale, self.ratio, self.center_crop = (scale[0], scale[1]), (ratio[0], ratio[1]), center_crop

    def finish(self, sample: Any) -> dict[str, Any]:
        """Brings the "image" to `size`, unless `augment` has."""
        fields = inputs.as_fields(sample)
        return (
            dict(fields)
            if self.training and self._is_sized(fields)
            else self.make_chain().placed(fields, None)
        )

    def collate(self, samples: list[Any]) -> tuple[Any, ...]:
        pictures = [sample["image"] for sample in samples]
        _check_one_shape(pictures)
        labels, keys = (
            inputs.find_labels(samples, self.stage != "predict"),
            inputs.column(samples, inputs.KEY, nested=False),
        )
        return self.make_chain().arranged(stacked(pictures), labels, keys)

    def on_device(self, batch: Any) -> Any:
        if isinstance(batch, tuple | list) and isinstance(batch[0], torch.Tensor):
            return self._to_float(batch[0]), *batch[1:]
        return batch  # a subclass's own `collate` made it

    def make_chain(self) -> _ClassificationChain:
        return _ClassificationChain(self)


class _ClassificationChain(ImageChain[Classification]):
    def targets(
        self, samples: Sequence[Mapping[str, Any]], sizes: np.ndarray, prepared: bool
    ) -> dict[str, Any]:
        return {"label": inputs.find_labels(samples, self.needs_targets)}

    def placed(self, sample: Any, seeds: np.ndarray | None) -> dict[str, Any]:
        """The label is left alone: a subclass may keep it in a form of its own."""
        fields = inputs.as_fields(sample)
        return {
            **fields,
            "image": super().placed({"image": inputs.find_image(fields), "label": 0}, seeds)["image"],
        }

    def rows(self, batch: Batch, placed: bool) -> list[dict[str, Any]]:
        labels = [
            torch.from_numpy(label) if isinstance(label, np.ndarray) else label
            for label in batch.columns["label"]
        ]
        return [
            {"image": image, "label": label}
            for image, label in zip(batch.columns["image"].painted, labels, strict=True)
        ]

    def placing_ops(self, training: bool) -> list[Op]:
        task, crop = self.task, AreaCrop(self.task.scale, self.task.ratio)
        if task.size is None:
            ops: list[Op] = [Stretched(crop)] if task.crop and training else []
        else:
            size = task.size[::-1]
            ops = [crop if training else CoveringCrop(size, task.center_crop)] if task.crop else []
            ops.append(Resize(size))
        return ops + self.flip_and_color(training)

    def layout(self, batch: Batch) -> tuple[Any, ...]:
        pictures = self.painted(batch).columns["image"].painted
        if isinstance(pictures, list):
            _check_one_shape(pictures)
        return self.arranged(pictures, batch.columns["label"], batch.columns[inputs.KEY])

    def arranged(self, pictures: torch.Tensor, labels: list[Any], keys: Sequence[Any]) -> tuple[Any, ...]:
        stacked_labels = inputs.stack_labels(labels)
        return (pictures, stacked_labels) if self.needs_targets else (pictures, stacked_labels, list(keys))

    def draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if "collate" in self.replaced_steps():
            return None
        tiles = []
        for index, image in enumerate(batch[0][: drawing.MOST_TILES]):
            label = batch[1][index]
            numbers = (label >= label.max()).nonzero()[:, 0].tolist() if label.ndim else [label.item()]
            caption = ", ".join(drawing.class_name(number, classes) for number in numbers)
            if len(batch) > 2 and numbers == [-1]:
                caption = str(batch[2][index])
            tiles.append(drawing.draw_tile(self.levels(image), caption=caption))
        return drawing.draw_grid(tiles)


def _check_one_shape(pictures: Sequence[torch.Tensor]) -> None:
    first = pictures[0].shape[-2:]
    for picture in pictures:
        if picture.shape[-2:] != first:
            raise ValueError(
                f"Images of {list(first)} and {list(picture.shape[-2:])} cannot be stacked. Pass size=."
            )
