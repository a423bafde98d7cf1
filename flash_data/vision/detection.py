"""The object detection task."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from flash_data.codecs import images
from flash_data.core.image import EncodedImage
from flash_data.support.counters import timed
from flash_data.support.randomness import seed_from
from flash_data.vision import drawing, geometry, inputs, layouts
from flash_data.vision.base import ImageTask, stacked
from flash_data.vision.layouts import Layout, Targets

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_YOLO_GREY = 114
_PER_BOX = ("boxes", "labels", "iscrowd")
_PER_IMAGE = ("size", "orig_size", "to_original")


class Detection(ImageTask):
    """Gives images and their boxes, in the layout that a detector takes.

    Images are uint8 until `on_device`, then float32 from 0 to 1, or normalised by `mean` and `std`. A sample
    needs one image, with `boxes` (xyxy pixels) and `labels` as fields or inside `json`, or is an
    `(image, target)` pair. Boxes are clipped to the image, and those left without area are dropped.

    Args:
        size: A side or (height, width). None leaves images at their own size: the "torchvision" layout then
            gives a list of them, and the others pad to the batch's largest.
        crop: In training, a random crop that overlaps a box, as in SSD. Boxes whose centre it cuts off go.
        flip: Mirror half of the training images.
        color: Colour jitter in training: True, or its (brightness, contrast, saturation, hue) amounts.
        keep_ratio: Letterbox instead of stretching: centred on grey for "yolo", else top left on black.
        layout: "torchvision" is `(images, [{"boxes", "labels", ...}])`. "padded" is `(images, targets)` with
            tensors of [B, most boxes, ...]. "detr" is for Hugging Face's `model(**batch)`. "yolo" is
            Ultralytics' dict.
        drop_crowd: Leave crowd boxes out in training. Otherwise, and in evaluation, `iscrowd` marks them.
        mean: Subtracted per channel in `on_device`. For "detr", ImageNet's unless given.
        std: Divides each channel after that. For "detr", ImageNet's unless given.
        max_side: `prepare` shrinks larger images to this longer side, so that a cache holds less.
        transforms: A torchvision v2 or Albumentations transform, run in training before the crop.
    """

    _has_boxes = True

    def __init__(
        self,
        size: int | tuple[int, int] | None = 416,
        crop: bool = True,
        flip: bool = True,
        color: bool | tuple[float, float, float, float] = True,
        keep_ratio: bool = False,
        layout: Layout = "torchvision",
        *,
        drop_crowd: bool = False,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        max_side: int | None = None,
        transforms: Any = None,
    ) -> None:
        layouts.check_layout(layout)
        if layout == "detr":
            mean, std = IMAGENET_MEAN if mean is None else mean, IMAGENET_STD if std is None else std
        super().__init__(size, crop, flip, color, mean, std, max_side, transforms)
        self.keep_ratio, self.layout, self.drop_crowd = keep_ratio, layout, drop_crowd
        self._fill = _YOLO_GREY if layout == "yolo" else 0

    @staticmethod
    def to_original(batch: Any, predictions: Sequence[Any] | torch.Tensor | None = None) -> list[Any]:
        """Maps boxes back to the original images' pixels, as mAP and COCO's result files need.

        Args:
            batch: A batch in any layout.
            predictions: For each image, xyxy boxes in the batch's pixels, or a dict with such "boxes". Dicts
                keep their other entries and gain "image_id", and "key" when predicting. None gives the
                batch's own targets, as dicts with "boxes", "labels" and "iscrowd".
        """
        return layouts.to_original(batch, predictions)

    def augment(self, sample: Any, rng: np.random.Generator) -> dict[str, Any]:
        """Runs `transforms`, then crops, resizes, flips and recolours the "image" and moves its "boxes"."""
        seeds = seed_from(rng)
        return self._placed(self._transformed([sample], seeds)[0], seeds)

    def finish(self, sample: Any) -> dict[str, Any]:
        """Brings the "image" and its "boxes" to `size`, unless `augment` has."""
        fields = inputs.as_fields(sample)
        image = fields.get("image")
        sized = self.size and isinstance(image, torch.Tensor) and image.shape == (3, *self.size)
        if sized and all(name in fields for name in _PER_IMAGE):
            return dict(fields)
        return self._placed(fields, None)

    def collate(self, samples: list[Any]) -> Any:
        targets = _joined([inputs.find_annotations(sample, self._needs_targets) for sample in samples])
        pictures: Any = [torch.as_tensor(sample["image"]) for sample in samples]
        if pictures[0].ndim != 3 or (pictures[0].shape[0] > 4 and pictures[0].shape[2] <= 4):
            raise ValueError(f"Images must have channels first here, not shape {tuple(pictures[0].shape)}.")
        # Samples from a source that did its own resizing have not been through `finish`.
        targets.size = shapes = np.array([image.shape[-2:] for image in pictures])
        for name in _PER_IMAGE:
            if all(name in sample for sample in samples):
                setattr(
                    targets, name, np.stack([torch.as_tensor(s[name]).numpy(force=True) for s in samples])
                )
        targets.keys = self._keys(samples)
        canvas = self._canvas(shapes)
        if self.size is not None and (shapes > self.size).any():
            raise ValueError(f"An image of {shapes.max(0).tolist()} does not fit in size={self.size}.")
        if canvas is not None and (shapes == canvas).all():
            pictures = stacked(pictures)
        elif canvas is not None:
            fill = self._fill / 255 if pictures[0].is_floating_point() else self._fill
            batch = pictures[0].new_full((len(pictures), len(pictures[0]), *canvas), fill)
            for out, image in zip(batch, pictures, strict=True):
                out[:, : image.shape[1], : image.shape[2]] = image
            pictures = batch
        return layouts.arrange(self.layout, pictures, targets)

    def on_device(self, batch: Any) -> Any:
        return layouts.map_images(batch, self._to_float) if layouts.is_arranged(batch) else batch

    def _in_precision(self, batch: Any, convert: Callable[[Any], Any]) -> Any:
        return layouts.in_precision(batch, convert)

    def _fused(self, samples: Sequence[Any], seeds: np.ndarray, prepared: bool) -> Any:
        with timed("decode"):
            fields, pixels, prepared = self._gather(samples, seeds, prepared)
            sizes = images.sizes(pixels)
            self._warn_if_turned(fields)
        with timed("augment"):
            required = self._needs_targets
            plans, colors, targets = self._plan(
                sizes, seeds, [inputs.find_annotations(f, required) for f in fields]
            )
        with timed("decode"):
            pictures = self._render(
                pixels, plans, colors, self._canvas(plans[:, [images.HEIGHT, images.WIDTH]])
            )
        with timed("collate"):
            if prepared:
                _through_earlier_steps(targets, fields)
            targets.keys = self._keys(fields)
            return layouts.arrange(self.layout, pictures, targets)

    def _plan(
        self, sizes: np.ndarray, seeds: np.ndarray | None, annotations: Sequence[inputs.Annotations]
    ) -> tuple[np.ndarray, np.ndarray | None, Targets]:
        """The plans, colour maps and finished targets for images of these (width, height)."""
        targets = _joined(annotations)
        boxes = targets.boxes
        targets.boxes, states = geometry.clip_boxes(boxes, targets.counts, sizes)
        if states.min(initial=0) < 0:
            inputs.check_boxes(boxes)
        keep = states.view(bool)
        _keep(targets, keep & (targets.iscrowd == 0) if self.training and self.drop_crowd else keep)
        plans, colors = images.whole(sizes, sizes if self.size is None else self.size[::-1]), None
        if self.training and seeds is not None:
            if self.crop:
                plans[:, : images.X] = geometry.iou_crops(sizes, seeds, targets.boxes, targets.counts)
            colors = self._flips_and_colors(plans, seeds)
        if self.size is None:
            plans[:, images.WIDTH : images.FLIP] = (
                plans[:, images.RIGHT : images.X] - plans[:, : images.RIGHT]
            )
        elif self.keep_ratio:
            geometry.letterbox(plans, self.size[::-1], centred=self.layout == "yolo")
        targets.boxes, keep = geometry.move_boxes(targets.boxes, targets.counts, plans)
        _keep(targets, keep)
        targets.size = plans[:, [images.HEIGHT, images.WIDTH]].astype(np.int64, order="C")
        targets.orig_size = sizes[:, ::-1].astype(np.int64, order="C")
        targets.to_original = geometry.to_source(plans)
        return plans, colors, targets

    def _warn_if_turned(self, samples: Sequence[Mapping[str, Any]]) -> None:
        for fields in samples if self._needs_targets else ():
            image = inputs.find_image(fields)
            if type(image) is EncodedImage:
                inputs.warn_if_turned(image, fields.get("__url__"), fields.get(inputs.KEY))

    def _canvas(self, shapes: np.ndarray) -> tuple[int, int] | None:
        if self.size is not None or self.layout == "torchvision":
            return self.size
        return int(shapes[:, 0].max()), int(shapes[:, 1].max())

    def _placed_together(
        self,
        fields: Sequence[Mapping[str, Any]],
        pixels: list[Any],
        sizes: np.ndarray,
        seeds: np.ndarray | None,
    ) -> list[dict[str, Any]]:
        found = [inputs.find_annotations(sample, self._needs_targets) for sample in fields]
        plans, colors, targets = self._plan(sizes, seeds, found)
        _through_earlier_steps(targets, fields)
        columns = {name: np.split(getattr(targets, name), targets.counts.cumsum()[:-1]) for name in _PER_BOX}
        columns |= {name: getattr(targets, name) for name in _PER_IMAGE}
        return [
            {**sample, "image": picture, **{name: torch.from_numpy(v[row]) for name, v in columns.items()}}
            for row, (sample, picture) in enumerate(
                zip(fields, self._render(pixels, plans, colors, self.size), strict=True)
            )
        ]

    def _prepared_fields(
        self, fields: Mapping[str, Any], size: np.ndarray, shrunk: np.ndarray
    ) -> dict[str, Any]:
        self._warn_if_turned([fields])
        found = inputs.find_annotations(fields, self._needs_targets)
        inputs.check_boxes(found.boxes)
        arrays = {
            "boxes": found.boxes * np.tile(shrunk / size, 2).astype(np.float32),
            "labels": found.labels.copy(),
            "iscrowd": np.zeros_like(found.labels) if found.iscrowd is None else found.iscrowd.copy(),
            "orig_size": size[::-1].copy(),
            "to_original": np.array([*(size / shrunk), 0, 0], np.float32),
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items()} | {
            "image_id": found.image_id
        }

    def _draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if not layouts.is_arranged(batch):
            return None
        pairs = list(zip(layouts.images_of(batch), layouts.targets_of(batch), strict=True))
        tiles = [
            drawing.draw_tile(
                self._to_levels(image), target["boxes"].tolist(), target["labels"].tolist(), classes
            )
            for image, target in pairs[: drawing.MOST_TILES]
        ]
        return drawing.draw_grid(tiles)


def _joined(annotations: Sequence[inputs.Annotations]) -> Targets:
    boxes, labels, flags, image_ids = zip(*annotations, strict=True)
    counts = list(map(len, labels))
    if all(iscrowd is None for iscrowd in flags):
        iscrowd = np.zeros(sum(counts), np.int64)
    else:
        iscrowd = np.concatenate(
            [np.zeros(n, np.int64) if f is None else f for f, n in zip(flags, counts, strict=True)]
        )
    return Targets(
        np.concatenate(boxes), np.concatenate(labels), np.array(counts), iscrowd, np.array(image_ids)
    )


def _keep(targets: Targets, keep: np.ndarray) -> None:
    if not keep.all():
        owners = np.arange(len(targets.counts)).repeat(targets.counts)
        targets.counts = np.bincount(owners[keep], minlength=len(targets.counts))
        for name in _PER_BOX:
            setattr(targets, name, getattr(targets, name)[keep])


def _through_earlier_steps(targets: Targets, fields: Sequence[Mapping[str, Any]]) -> None:
    """Makes the way back lead to the original, where an earlier step has resized the image."""
    assert targets.to_original is not None and targets.orig_size is not None
    rows = [index for index, sample in enumerate(fields) if "to_original" in sample and "orig_size" in sample]
    if not rows:
        return
    targets.orig_size[rows] = [fields[row]["orig_size"].tolist() for row in rows]
    mappings = [fields[row]["to_original"].tolist() for row in rows]
    if mappings.count([1, 1, 0, 0]) < len(rows):
        earlier = np.array(mappings, np.float32)
        targets.to_original[rows] *= earlier[:, [0, 1, 0, 1]]
        targets.to_original[rows, 2:] += earlier[:, 2:]
