"""The object detection task."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.columns import Origin
from flash_data.core.op import Op, Place, run_ops
from flash_data.ops.geometric import OverlapCrop, Pad, Resize
from flash_data.vision import drawing, inputs, layouts
from flash_data.vision.base import ImageChain, ImageTask, stacked
from flash_data.vision.layouts import Layout

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_YOLO_GREY = 114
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

    def finish(self, sample: Any) -> dict[str, Any]:
        """Brings the "image" and its "boxes" to `size`, unless `augment` has."""
        fields = inputs.as_fields(sample)
        is_placed = self._is_sized(fields) and all(name in fields for name in _PER_IMAGE)
        return dict(fields) if is_placed else self.make_chain().placed(fields, None)

    def collate(self, samples: list[Any]) -> Any:
        pictures: Any = [torch.as_tensor(sample["image"]) for sample in samples]
        if pictures[0].ndim != 3 or (pictures[0].shape[0] > 4 and pictures[0].shape[2] <= 4):
            raise ValueError(f"Images must have channels first here, not shape {tuple(pictures[0].shape)}.")
        shapes = np.array([image.shape[-2:] for image in pictures])
        columns = inputs.find_objects(samples, self.stage != "predict")
        # Samples from a source that did its own resizing have not been through `finish`.
        if all("size" in sample for sample in samples):
            columns["size"] = np.array([_listed(sample["size"]) for sample in samples])
        columns = {"size": shapes, **columns, "origin": _origin(samples, shapes[:, ::-1])}
        canvas = self.size or (None if self.layout == "torchvision" else tuple(shapes.max(0).tolist()))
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
        keys = inputs.column(samples, inputs.KEY, nested=False) if self.stage == "predict" else None
        return layouts.arrange(self.layout, pictures, Batch(columns, len(samples)), keys)

    def on_device(self, batch: Any) -> Any:
        return layouts.map_images(batch, self._to_float) if layouts.is_arranged(batch) else batch

    def make_chain(self) -> _DetectionChain:
        return _DetectionChain(self)


class _WithoutCrowds(Op):
    place, is_random, defers = "native", False, True

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        return batch.keeping_boxes(batch.columns["iscrowd"].values == 0)

    def explain(self) -> list[tuple[str, Place]]:
        return []


class _DetectionChain(ImageChain[Detection]):
    def targets(
        self, samples: Sequence[Mapping[str, Any]], sizes: np.ndarray, prepared: bool
    ) -> dict[str, Any]:
        if self.needs_targets:
            inputs.warn_of_turns(samples)
        origin = _origin(samples, sizes) if prepared else Origin.unmoved(len(sizes), sizes)
        return {**inputs.find_objects(samples, self.needs_targets), "origin": origin}

    def gather(self, samples: Sequence[Any], prepared: bool) -> Batch:
        return inputs.boxes_inside(super().gather(samples, prepared))

    def rows(self, batch: Batch, placed: bool) -> list[dict[str, Any]]:
        origin, rows = batch.columns["origin"], []
        arrays = {name: batch.columns[name] for name in (*inputs.BOX_ROLES, *["size"] * placed)}
        arrays |= {"orig_size": origin.size[:, ::-1], "to_original": origin.mapping.astype(np.float32)}
        for row, image_id in enumerate(batch.columns["image_id"].tolist()):
            tensors = {name: torch.from_numpy(column[row].copy()) for name, column in arrays.items()}
            rows.append({"image": batch.columns["image"][row], **tensors, "image_id": image_id})
        return rows

    def placing_ops(self, training: bool) -> list[Op]:
        task, ops = self.task, list[Op]()
        if training:
            ops += [_WithoutCrowds()] * task.drop_crowd + [OverlapCrop()] * task.crop
        if task.size is not None:
            ops.append(Resize(task.size[::-1], keeps_ratio=task.keep_ratio))
        ops += self.flip_and_color(training)
        if task.size is not None and task.keep_ratio:
            ops.append(Pad(task.size[::-1], task._fill, centred=task.layout == "yolo"))
        return [*ops, layouts.NoteSize()]

    def layout(self, batch: Batch) -> Any:
        task = self.task
        if task.size is None and task.layout != "torchvision":
            batch = run_ops([Pad(None, task._fill)], batch, None)
        batch = self.painted(batch)
        pictures = batch.columns["image"].painted
        as_list = task.size is None and task.layout == "torchvision"
        keys = None if self.needs_targets else batch.columns[inputs.KEY]
        return layouts.arrange(task.layout, list(pictures) if as_list else pictures, batch, keys)

    def in_precision(self, batch: Any, convert: Callable[[Any], Any]) -> Any:
        return layouts.in_precision(batch, convert)

    def draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if not layouts.is_arranged(batch):
            return None
        pairs = list(zip(layouts.images_of(batch), layouts.targets_of(batch), strict=True))
        tiles = [
            drawing.draw_tile(
                self.levels(image), target["boxes"].tolist(), target["labels"].tolist(), classes
            )
            for image, target in pairs[: drawing.MOST_TILES]
        ]
        return drawing.draw_grid(tiles)


def _origin(samples: Sequence[Mapping[str, Any]], sizes: np.ndarray) -> Origin:
    """The way back as earlier steps have noted it. Otherwise these widths and heights are the originals'."""
    origin = Origin.unmoved(len(sizes), sizes.copy())
    assert origin.size is not None
    mappings, originals = (
        inputs.column(samples, name, nested=False) for name in ("to_original", "orig_size")
    )
    if isinstance(mappings, torch.Tensor):
        return Origin(mappings.double().numpy(), np.asarray(originals)[:, ::-1])
    for row, (mapping, size) in enumerate(zip(mappings, originals, strict=True)):
        if mapping is not None:
            origin.mapping[row] = _listed(mapping)
        if size is not None:
            origin.size[row] = _listed(size)[::-1]
    return origin


def _listed(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)
