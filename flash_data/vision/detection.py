"""The object detection task."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.op import Op, run_ops
from flash_data.ops.geometric import Pad, Resize
from flash_data.ops.objects import IoUCrop, Surround, WithoutCrowds
from flash_data.preview import drawing
from flash_data.support import moment
from flash_data.support.optional import is_built_in
from flash_data.vision import inputs, layouts, origins, results, shapes
from flash_data.vision.base import ImageChain, ImageTask, stacked
from flash_data.vision.composing import GREY, refuse_lone_joins
from flash_data.vision.layouts import Layout
from flash_data.vision.recipes import Recipe
from flash_data.vision.recipes.scales import Scale
from flash_data.vision.transforms import Adapted, library_of

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_PER_IMAGE = ("size", "orig_size", "to_original")


class Detection(ImageTask):
    """Gives images with their boxes, masks and keypoints, in the layout that a detector takes.

    Images are uint8 until `on_device`, then float32 from 0 to 1, or normalised by `mean` and `std`. A sample
    needs one image, with `boxes` (xyxy pixels) and `labels` as fields or inside `json`, or is an
    `(image, target)` pair. Boxes are clipped to the image, and those left without area are dropped. It may
    also have `masks` (COCO's polygons or run-length codes, or an array [n, H, W]) and `keypoints` [n, K, 3].

    Args:
        size: A side or (height, width). None leaves images at their own size: the "torchvision" layout then
            gives a list of them, and the others pad to the batch's largest.
        crop: In training, a random crop that overlaps a box, as in SSD. Boxes whose centre it cuts off go.
        flip: Mirror half of the training images.
        color: Colour jitter in training: True, or its (brightness, contrast, saturation, hue) amounts.
        keep_ratio: Letterbox instead of stretching: centred on grey for "yolo", else top left on black.
        layout: "torchvision" is `(images, [{"boxes", "labels", ...}])`. "padded" is `(images, targets)` with
            tensors of [B, most boxes, ...]. "detr" and "rt_detr" are for Hugging Face's `model(**batch)`.
            "yolo" is Ultralytics' dict.
        drop_crowd: Leave crowd boxes out in training, as "detr" and "rt_detr" always do. Otherwise, and in
            evaluation, `iscrowd` marks them.
        mean: Subtracted per channel in `on_device`. For "detr", ImageNet's unless given.
        std: Divides each channel after that. For "detr", ImageNet's unless given.
        max_side: `prepare` shrinks larger images to this longer side, so that a cache holds less.
        transforms: A torchvision v2 or Albumentations transform, run in training before the crop.
        flip_pairs: The keypoints that change places in a mirror, such as [(1, 2), (3, 4)]. By default those
            that the samples state, as `Coco` and `Yolo` have them do.
        recipe: Your own training transform from torchvision or Albumentations, or a list of such steps and of
            `Mosaic`, `CopyPaste`, `Letterbox` and `During`. It replaces the size, crop, flip and colour.
        eval_recipe: The same for evaluation. Without it, evaluation has the size and the kind of fit of
            `recipe`. If they cannot be known, a loader that evaluates asks for this.

    Raises:
        ValueError: An option is out of range, or the recipes, `mean` and `std` normalise differently.
    """

    _has_boxes = True
    _default_size = 416
    flip_pairs: shapes.Pairs | None = None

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
        flip_pairs: Sequence[Sequence[int]] | None = None,
        recipe: Any = None,
        eval_recipe: Any = None,
    ) -> None:
        layouts.check_layout(layout)
        if layout == "detr":
            mean, std = IMAGENET_MEAN if mean is None else mean, IMAGENET_STD if std is None else std
        self.keep_ratio, self.layout, self.drop_crowd = keep_ratio, layout, drop_crowd
        super().__init__(size, crop, flip, color, mean, std, max_side, transforms, recipe, eval_recipe)
        self._fill = GREY if layout == "yolo" else 0
        if flip_pairs is not None:
            self.flip_pairs = shapes.checked_pairs(flip_pairs)

    @staticmethod
    def to_original(batch: Any, predictions: Sequence[Any] | torch.Tensor | None = None) -> list[Any]:
        """Maps boxes, masks and keypoints back to the original images' pixels, as mAP needs.

        Args:
            batch: A batch in any layout.
            predictions: For each image, xyxy boxes in the batch's pixels, or a dict with such "boxes",
                "masks" ([n, H, W] or [n, 1, H, W]) or "keypoints". Dicts keep their other entries and gain
                "image_id", and "key" when predicting. None gives the batch's own targets.

        Returns:
            Boxes or a dict for each image. Masks keep their type.
        """
        return results.to_original(batch, predictions)

    @staticmethod
    def to_coco(
        batch: Any,
        predictions: Sequence[Mapping[str, Any]],
        *,
        category_ids: Sequence[int] | Mapping[int, int] | None = None,
    ) -> list[dict[str, Any]]:
        """Turns predictions into the entries of a COCO result file, for pycocotools or a test server.

        Args:
            batch: A batch in any layout.
            predictions: As for `to_original`: dicts with "boxes" and "labels", and perhaps "scores", "masks"
                and "keypoints". Masks are cut at 0.5.
            category_ids: The category id of each label, such as `Coco.category_ids`. By default the label.

        Returns:
            A dict of plain values for each object.

        Raises:
            ValueError: An image has no id.
        """
        return results.to_coco(batch, predictions, category_ids)

    def finish(self, sample: Any) -> dict[str, Any]:
        """Brings the "image" and its "boxes" to `size`, unless `augment` has."""
        fields = inputs.as_fields(sample)
        is_placed = self._is_sized(fields) and all(name in fields for name in _PER_IMAGE)
        return dict(fields) if is_placed else self.make_chain().placed(fields, None)

    def collate(self, samples: list[Any]) -> Any:
        pictures: Any = [torch.as_tensor(sample["image"]) for sample in samples]
        if pictures[0].ndim != 3 or (pictures[0].shape[0] > 4 and pictures[0].shape[2] <= 4):
            raise ValueError(f"Images must have channels first here, not shape {tuple(pictures[0].shape)}.")
        sizes = np.array([image.shape[-2:] for image in pictures])
        columns = {"size": sizes, **self.make_chain().objects(samples, sizes[:, ::-1])}
        # Samples from a source that did its own resizing have not been through `finish`.
        if all("size" in sample for sample in samples):
            columns["size"] = np.array([list(map(int, sample["size"])) for sample in samples])
        size, largest = self._canvas(), tuple(sizes.max(0).tolist())
        canvas = size or (None if self._gives_list(sizes) else largest)
        if size is not None and (sizes > size).any():
            raise ValueError(f"An image of {list(largest)} does not fit in size={size}.")
        if canvas is not None and (sizes == canvas).all():
            pictures = stacked(pictures)
        elif canvas is not None:
            fill = self._fill / 255 if pictures[0].is_floating_point() else self._fill
            padded = pictures[0].new_full((len(pictures), len(pictures[0]), *canvas), fill)
            for out, image in zip(padded, pictures, strict=True):
                out[:, : image.shape[1], : image.shape[2]] = image
            pictures = padded
        batch = Batch(columns, len(samples), roles=inputs.BOX_ROLES)
        batch = batch.keeping_boxes(columns["boxes"].have_area())  # a pipeline's padding rows
        if self.training and self._drops_crowds:
            batch = WithoutCrowds().apply(batch, np.zeros(0))
        keys = inputs.column(samples, inputs.KEY, nested=False) if self.stage == "predict" else None
        return layouts.arrange(self.layout, pictures, batch, keys)

    @moment.of_last_batch
    def on_device(self, batch: Any) -> Any:
        if not layouts.is_arranged(batch):
            return batch
        batch = layouts.map_images(batch, self._to_float)
        if self.layout == "detr" and layouts.layout_of(batch) == "detr":  # DETR pads after it normalises
            batch["pixel_values"] = batch["pixel_values"] * batch["pixel_mask"][:, None]
        return batch

    def _canvas(self) -> tuple[int, int] | None:
        return None if self._has_recipe else self.size

    def _stated_scale(self) -> Scale | None:
        is_layouts = self.layout == "detr" and (self.mean, self.std) == (IMAGENET_MEAN, IMAGENET_STD)
        return None if is_layouts else super()._stated_scale()

    def _gives_list(self, sizes: np.ndarray) -> bool:
        """torchvision's models pad for themselves."""
        differ = self._canvas() is None and bool((sizes != sizes[0]).any())
        return self.layout == "torchvision" and (self.size is None or differ)

    @property
    def _drops_crowds(self) -> bool:
        return self.drop_crowd or self.layout in ("detr", "rt_detr")

    def make_chain(self) -> _DetectionChain:
        return _DetectionChain(self)


class _DetectionChain(ImageChain[Detection]):
    def targets(
        self, samples: Sequence[Mapping[str, Any]], sizes: np.ndarray, prepared: bool
    ) -> dict[str, Any]:
        if self.needs_targets:
            inputs.check_turns(samples)
        return self.objects(samples, sizes)

    def objects(self, samples: Sequence[Mapping[str, Any]], sizes: np.ndarray) -> dict[str, Any]:
        found = inputs.find_objects(samples, self.needs_targets)
        found |= shapes.find_shapes(samples, found["boxes"].offsets, sizes, self.task.flip_pairs)
        return {**found, "origin": origins.origin_of(samples, sizes)}

    def adapted(self, transform: Callable[..., Any]) -> Callable[..., Any]:
        if library_of(transform):
            return Adapted(transform, True, flip_pairs=self.task.flip_pairs)
        return transform if is_built_in(transform) else origins.NotingOrigin(transform)

    def gather(self, samples: Sequence[Any], prepared: bool) -> Batch:
        return inputs.boxes_inside(super().gather(samples, prepared))

    def rows(self, batch: Batch, placed: bool) -> list[dict[str, Any]]:
        columns, rows = batch.columns, []
        names = (*inputs.BOX_FIELDS, "keypoints", *["size"] * placed)
        arrays = {name: columns[name] for name in names if name in columns}
        arrays["orig_size"] = columns["origin"].size[:, ::-1]
        arrays["to_original"] = columns["origin"].mapping.astype(np.float32)
        for row, image_id in enumerate(columns["image_id"].tolist()):
            image = columns["image"][row]
            tensors = {name: torch.from_numpy(column[row].copy()) for name, column in arrays.items()}
            rows.append({"image": image, **tensors, "image_id": image_id})
            if "masks" in columns:
                rows[-1]["masks"] = shapes.as_fields(columns["masks"], row, image.shape[:0:-1], placed)
            if "keypoints" in columns and columns["keypoints"].pairs is not None:
                rows[-1][shapes.FLIP_PAIRS] = columns["keypoints"].pairs
        return rows

    def placing_ops(self, training: bool) -> list[Op]:
        task, ops = self.task, list[Op]()
        if training:
            ops += [WithoutCrowds()] * task._drops_crowds + [IoUCrop()] * task.crop
        if task.size is not None:
            ops.append(Resize(task.size[::-1], keeps_ratio=task.keep_ratio))
        ops += self.flip_and_color(training)
        if task.size is not None and task.keep_ratio:
            ops.append(Pad(task.size[::-1], task._fill, centred=task.layout == "yolo"))
        return [*ops, layouts.NoteSize()]

    def recipe_ops(self, recipe: Recipe, training: bool) -> list[Op]:
        crowds = [WithoutCrowds()] * (training and self.task._drops_crowds)
        return [*crowds, *recipe.ops, layouts.NoteSize(with_padding=True)]

    def begin(self, augment: Callable[..., Any] | None) -> None:
        super().begin(augment)
        refuse_lone_joins(self, augment)

    def layout(self, batch: Batch) -> Any:
        task = self.task
        as_list = task._gives_list(batch.placement().size)
        if task._canvas() is None and not as_list:
            batch = run_ops([Surround((task._fill,) * 3, None)], batch, None)
        batch = self.painted(batch)
        pictures = batch.columns["image"].painted
        keys = None if self.needs_targets else batch.columns[inputs.KEY]
        return layouts.arrange(task.layout, list(pictures) if as_list else pictures, batch, keys)

    def cache_key(self) -> object:
        pairs = self.task.flip_pairs  # prepared samples carry them
        return super().cache_key() if pairs is None else (super().cache_key(), pairs)

    def in_precision(self, batch: Any, convert: Callable[[Any], Any]) -> Any:
        return layouts.in_precision(batch, convert)

    def draw(self, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if not layouts.is_arranged(batch):
            return None
        pairs = list(zip(layouts.images_of(batch), layouts.targets_of(batch), strict=True))
        tiles = []
        for image, target in pairs[: drawing.MOST_TILES]:
            own = {name: target[name].cpu().numpy() for name in ("masks", "keypoints") if name in target}
            boxes, labels = target["boxes"].tolist(), target["labels"].tolist()
            tiles.append(drawing.draw_tile(self.levels(image), boxes, labels, classes, **own))
        return drawing.draw_grid(tiles)
