"""The image classification task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from flash_data.codecs import images
from flash_data.support.counters import timed
from flash_data.support.randomness import seed_from
from flash_data.vision import drawing, geometry, inputs
from flash_data.vision.base import ImageTask, stacked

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

    def augment(self, sample: Any, rng: np.random.Generator) -> dict[str, Any]:
        """Runs `transforms`, then crops, resizes, flips and recolours the "image"."""
        seeds = seed_from(rng)
        return self._placed(self._transformed([sample], seeds)[0], seeds)

    def finish(self, sample: Any) -> dict[str, Any]:
        """Brings the "image" to `size`, unless `augment` has."""
        fields = inputs.as_fields(sample)
        image = fields.get("image")
        if self.training and self.size and isinstance(image, torch.Tensor) and image.shape == (3, *self.size):
            return dict(fields)
        return self._placed(fields, None)

    def collate(self, samples: list[Any]) -> tuple[Any, ...]:
        self._common_shape(np.array([sample["image"].shape[-2:] for sample in samples]))
        return self._batch(stacked([sample["image"] for sample in samples]), samples)

    def on_device(self, batch: Any) -> Any:
        if isinstance(batch, tuple | list) and isinstance(batch[0], torch.Tensor):
            return self._to_float(batch[0]), *batch[1:]
        return batch  # a subclass's own `collate` made it

    def _fused(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> tuple[Any, ...]:
        with timed("decode"):
            fields, pixels, _ = self._gather(samples, seeds, prepared)
            sizes = images.sizes(pixels)
        with timed("augment"):
            plans, colors = self._plan(sizes, seeds)
        with timed("decode"):
            batch = self._render(pixels, plans, colors, self.size or self._common_shape(sizes[:, ::-1]))
        with timed("collate"):
            return self._batch(batch, fields)

    def _plan(self, sizes: np.ndarray, seeds: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
        """The plans and colour maps for images of these (width, height)."""
        plans = images.whole(sizes, sizes if self.size is None else self.size[::-1])
        if seeds is None or not self.training:
            if self.crop and self.size is not None:
                plans[:, : images.X] = geometry.center_crops(sizes, self.size[::-1], self.center_crop)
            return plans, None
        if self.crop:
            plans[:, : images.X] = geometry.resized_crops(sizes, seeds, self.scale, self.ratio)
        return plans, self._flips_and_colors(plans, seeds)

    def _placed_together(
        self,
        fields: Sequence[Mapping[str, Any]],
        pixels: list[Any],
        sizes: np.ndarray,
        seeds: np.ndarray | None,
    ) -> list[dict[str, Any]]:
        pictures = self._render(pixels, *self._plan(sizes, seeds), None)
        return [{**sample, "image": picture} for sample, picture in zip(fields, pictures, strict=True)]

    def _prepared_fields(
        self, fields: Mapping[str, Any], size: np.ndarray, shrunk: np.ndarray
    ) -> dict[str, Any]:
        label = inputs.find_label(fields, self._needs_targets)
        return {"label": label if isinstance(label, int) else torch.from_numpy(label)}

    def _batch(self, pictures: torch.Tensor, fields: Sequence[Mapping[str, Any]]) -> tuple[Any, ...]:
        required = self._needs_targets
        labels = inputs.stack_labels([inputs.find_label(sample, required) for sample in fields])
        return (pictures, labels) if required else (pictures, labels, self._keys(fields))

    @staticmethod
    def _common_shape(shapes: np.ndarray) -> tuple[int, int]:
        if (shapes != shapes[0]).any():
            other = shapes[(shapes != shapes[0]).any(1)][0]
            raise ValueError(
                f"Images of {shapes[0].tolist()} and {other.tolist()} cannot be stacked. Pass size=."
            )
        return int(shapes[0, 0]), int(shapes[0, 1])

    def _draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if type(self).collate is not Classification.collate:
            return None
        tiles = []
        for index, image in enumerate(batch[0][: drawing.MOST_TILES]):
            label = batch[1][index]
            numbers = (label >= label.max()).nonzero()[:, 0].tolist() if label.ndim else [label.item()]
            caption = ", ".join(drawing.class_name(number, classes) for number in numbers)
            if len(batch) > 2 and numbers == [-1]:
                caption = str(batch[2][index])
            tiles.append(drawing.draw_tile(self._to_levels(image), caption=caption))
        return drawing.draw_grid(tiles)
