"""The object detection task."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, Literal

import numpy as np
import torch
from PIL.Image import Image

from flash_data.augment import objects
from flash_data.augment.box_ops import IoUCrop, WithoutCrowds
from flash_data.augment.evaluation import keeps_ratio
from flash_data.augment.geometry import Surround, ToAnySide, ToFit, ToSide, ToSize
from flash_data.augment.images import find_images
from flash_data.augment.joining import GREY
from flash_data.augment.masks import Mask, Masks
from flash_data.augment.origins import noting_origin
from flash_data.augment.pictures import stacked
from flash_data.augment.recipe import ToFloat
from flash_data.core.batch import Batch
from flash_data.core.fields import KEY, Fields, all_as_fields, column, names_of
from flash_data.core.image import has_unclear_turn, unclear_turn
from flash_data.core.plan import Explained, Op, Plan, Setting, run_ops
from flash_data.preview import drawing
from flash_data.sources.class_numbers import OWN_LABELS
from flash_data.support.optional import is_built_in
from flash_data.vision import results
from flash_data.vision.tasks import layouts
from flash_data.vision.tasks.base import Finishing, ImageTask, Jitter
from flash_data.vision.tasks.layouts import Layout

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_SIZES: dict[str, int | None] = {"detr": None, "rt_detr": 640}  # what "auto" is, where it is not 416
_DETR_SIDES, _DETR_LONGEST = range(480, 801, 32), 1333


class Detection(ImageTask):
    """Gives images with their boxes, masks and keypoints, in the layout that a detector takes.

    Images are uint8 until `on_device`, then float32 from 0 to 1, or normalised by `mean` and `std`. A sample
    needs one image, with `boxes` (xyxy pixels) and `labels` as fields or inside `json`, or is an
    `(image, target)` pair. Boxes are clipped to the image, and those left without area are dropped. It may
    also have `masks` (COCO's polygons or run-length codes, or an array [n, H, W]) and `keypoints` [n, K, 3].

    Args:
        size: A side or (height, width). None leaves images at their own size: the "torchvision" layout then
            gives a list of them, and the others pad to the batch's largest. "auto" is 416, or 640 for
            "rt_detr". For "detr" it is DETR's own: a shorter side of 800, and from 480 up in training.
        crop: By default, training takes a random crop that overlaps a box, as torchvision's RandomIoUCrop
            does. Boxes whose centre it cuts off go.
        flip: By default, mirror half of the training images.
        color: Colour jitter in training: False, or its (brightness, contrast, saturation, hue) amounts.
        keep_ratio: Letterbox instead of stretching: centred on grey for "yolo", else top left on black.
        layout: "torchvision" is `(images, [{"boxes", "labels", ...}])`. "padded" is `(images, targets)` with
            tensors of [B, most boxes, ...]. "detr" and "rt_detr" are for Hugging Face's `model(**batch)`.
            "yolo" is Ultralytics' dict.
        drop_crowd: Leave crowd boxes out in training, as "detr" and "rt_detr" always do. Otherwise, and in
            evaluation, `iscrowd` marks them.
        mean: Subtracted per channel in `on_device`. For "detr", ImageNet's unless given.
        std: Divides each channel after that. For "detr", ImageNet's unless given.
        max_side: `prepare` shrinks larger images to this longer side, so that a cache holds less.
        flip_pairs: The keypoints that change places in a mirror, such as [(1, 2), (3, 4)]. By default those
            that the samples state, as `Coco` and `Yolo` have them do.
        recipe: Your own training transform from torchvision or Albumentations, or a list of such steps and of
            `Mosaic`, `CopyPaste`, `Letterbox` and `During`. It replaces the size, crop, flip and colour.
        eval_recipe: The same for evaluation. Without it, evaluation has the size and the kind of fit of
            `recipe`. If they cannot be known, a loader that evaluates asks for this.

    Raises:
        ValueError: An option is out of range or replaced by `recipe`, or the recipes, `mean` and `std`
            normalise differently.
    """

    _wanted = "boxes"
    _default_size = 416
    flip_pairs: objects.Pairs | None = None

    def __init__(
        self,
        size: int | tuple[int, int] | Literal["auto"] | None = "auto",
        crop: bool | None = None,
        flip: bool | None = None,
        color: Jitter | None = None,
        keep_ratio: bool = False,
        layout: Layout = "torchvision",
        *,
        drop_crowd: bool = False,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        max_side: int | None = None,
        flip_pairs: Sequence[Sequence[int]] | None = None,
        recipe: Any = None,
        eval_recipe: Any = None,
        **saved: Any,
    ) -> None:
        layouts.check_layout(layout)
        if layout == "detr":
            mean, std = IMAGENET_MEAN if mean is None else mean, IMAGENET_STD if std is None else std
        self.keep_ratio, self.layout, self.drop_crowd = keep_ratio, layout, drop_crowd
        self._has_auto_size = size == "auto"
        sides = _SIZES.get(layout, self._default_size) if size == "auto" else size
        super().__init__(sides, mean, std, max_side, recipe, eval_recipe)
        self.flip_pairs = None if flip_pairs is None else objects.checked_pairs(flip_pairs)
        is_voided = keep_ratio and not keeps_ratio([recipe, eval_recipe])
        self._set_steps({"crop": crop, "flip": flip, "color": color, "keep_ratio": is_voided}, **saved)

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

    def make_plan(self, setting: Setting) -> Plan:
        plan = super().make_plan(setting)
        return replace(
            plan,
            cached=[*plan.cached, _MasksAsStored()] if plan.cached else [],
            ops=[*self._filters(), *plan.ops, layouts.NoteSize(with_padding=self._has_recipe)],
            regather=functools.partial(_with_sizes, plan.gather),
            layout=functools.partial(_with_own_labels, setting.info.facts.get(OWN_LABELS), plan.layout),
            stores_alone=True,  # an image without objects takes on its mates' masks and number of points
            cache_key=(plan.cache_key, self.flip_pairs),
            in_precision=layouts.in_precision,
        )

    def _filters(self) -> list[Op]:
        drops_crowds = self.drop_crowd or self.layout in ("detr", "rt_detr")
        return [WithoutCrowds()] if self.training and drops_crowds else []

    def _default_recipe(self, training: bool) -> list[Any]:
        size = self.size and self.size[::-1]
        fit: list[Op] = []
        padding: list[Op] = []
        if size is not None and self.keep_ratio:
            fit = [ToFit(size)]
            padding = [Surround(size, self.layout == "yolo", fill=self._padding)]
        elif size is not None:
            fit = [ToSize(size)]
        elif self._has_auto_size and training:
            fit = [ToAnySide(_DETR_SIDES, _DETR_LONGEST, is_exact=False)]
        elif self._has_auto_size:
            fit = [ToSide(max(_DETR_SIDES), _DETR_LONGEST)]
        if not training:
            return [*fit, *padding]
        crop = [IoUCrop()] if self.crop else []
        return [*crop, *fit, *self._flip_and_color(), *padding]

    @property
    def _padding(self) -> tuple[int, int, int]:
        return (GREY if self.layout == "yolo" else 0,) * 3

    def _has_default_scale(self) -> bool:
        return self.layout == "detr" and (self.mean, self.std) == (IMAGENET_MEAN, IMAGENET_STD)

    def _known(self, roles: Mapping[str, str]) -> dict[str, Any]:
        return super()._known(roles) | {"flip_pairs": self.flip_pairs}

    def _watched(self, roles: Mapping[str, str], function: Callable[..., Any]) -> Callable[..., Any]:
        return function if is_built_in(function) else functools.partial(noting_origin, roles, function)

    def _is_finished(self, fields: Fields) -> bool:
        return self._has_recipe or ("size" in fields and super()._is_finished(fields))

    def _targets(self, samples: Sequence[Fields], images: Batch, roles: Mapping[str, str]) -> Batch:
        is_required, sizes = self.stage != "predict", images.columns["image"].sizes()
        found = objects.find_objects(samples, is_required, names_of("boxes", roles))
        if set(map(type, images.columns["image"].stored)) - {bytes, memoryview}:  # those are not turned
            counts = found["boxes"].counts().tolist()
            if any(map(has_unclear_turn, compress(find_images(samples, roles), counts))):
                raise unclear_turn()
        found |= objects.find_shapes(samples, found["boxes"], sizes, self.flip_pairs)
        columns = {**images.columns, **found, "origin": objects.origin_of(samples, sizes)}
        return objects.boxes_inside(Batch(columns, len(images), roles={**images.roles, **objects.BOX_ROLES}))

    def _rows(self, batch: Batch) -> list[dict[str, Any]]:
        columns, rows = batch.columns, []
        arrays = {
            name: columns[name] for name in (*objects.BOX_FIELDS, "keypoints", "size") if name in columns
        }
        arrays["orig_size"] = columns["origin"].size[:, ::-1]
        arrays["to_original"] = columns["origin"].mapping.astype(np.float32)
        for row, image_id in enumerate(columns["image_id"].tolist()):
            image = columns["image"][row]
            tensors = {name: torch.from_numpy(values[row].copy()) for name, values in arrays.items()}
            rows.append({"image": image, **tensors, "image_id": image_id})
            if "masks" in columns:
                size, is_placed = image.shape[:0:-1], "size" in columns
                rows[-1]["masks"] = objects.masks_of(columns["masks"], row, size, is_placed)
            if "keypoints" in columns and columns["keypoints"].pairs is not None:
                rows[-1][objects.FLIP_PAIRS] = columns["keypoints"].pairs
        return rows

    def _layout(self, finishing: Finishing, batch: Batch) -> Any:
        if "size" not in batch.columns:  # the samples come from a source that did its own resizing
            batch = run_ops([layouts.NoteSize(), *self._filters()], batch)
        sizes = set(map(tuple, batch.placement().canvases().tolist()))
        canvas = None if self._has_recipe or self.size is None else self.size[::-1]
        width, height = map(max, zip(*sizes, strict=True))
        if canvas is not None and (width > canvas[0] or height > canvas[1]):
            raise ValueError(f"An image of {[height, width]} does not fit in size={self.size}.")
        differ = sizes != {tuple(canvas or (width, height))}
        # torchvision's models pad for themselves.
        as_list = self.layout == "torchvision" and canvas is None and (self.size is None or differ)
        if differ and not as_list and finishing.may_pad:
            batch = run_ops([Surround(canvas, fill=self._padding)], batch)
        images, batch = finishing.painted(batch)
        keys = batch.columns[KEY] if self.stage == "predict" else None
        return layouts.arrange(self.layout, list(images) if as_list else stacked(images), batch, keys)

    def _as_floats(self, to_float: ToFloat, batch: Any, seeds: np.ndarray) -> Any:
        if not layouts.is_arranged(batch):
            return batch
        batch = layouts.map_images(batch, to_float)
        if self.layout == "detr" and layouts.layout_of(batch) == "detr":  # DETR pads after it normalises
            batch["pixel_values"] = batch["pixel_values"] * batch["pixel_mask"][:, None]
        return batch

    def _draw(self, to_float: ToFloat, batch: Any, classes: Sequence[str] | None) -> Image | None:
        if not layouts.is_arranged(batch):
            return None
        pairs = list(zip(layouts.images_of(batch), layouts.targets_of(batch), strict=True))
        tiles = []
        for image, target in pairs[: drawing.MOST_TILES]:
            own = {name: target[name].cpu().numpy() for name in ("masks", "keypoints") if name in target}
            boxes, labels = target["boxes"].tolist(), target["labels"].tolist()
            tiles.append(drawing.draw_tile(to_float.levels(image), boxes, labels, classes, **own))
        return drawing.draw_grid(tiles)


class _MasksAsStored(Op):
    """Rounds shrunken masks as a cache does, so that they are the same without one."""

    place, is_random, defers = "native", False, True

    def needs_settled(self, batch: Batch) -> bool:
        return True

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        if (column := batch.columns.get("masks")) is None:
            return batch
        masks = []
        for row, size in enumerate(batch.placement().canvases().tolist()):
            masks += [Mask.of(stored, *size) for stored in objects.masks_of(column, row, size, False)]
        return batch.changed(masks=Masks.of(masks, column.offsets))

    def explain(self) -> Explained:
        return []


def _with_sizes(gather: Callable[[Sequence[Any]], Batch], samples: Sequence[Any]) -> Batch:
    """Samples that have been placed say how much of their image is picture."""
    batch, sizes = gather(samples), column(all_as_fields(samples), "size")
    if not all(isinstance(size, torch.Tensor) for size in sizes):
        return batch
    return batch.changed(size=np.array([size.tolist() for size in sizes], np.int64))


def _with_own_labels(own_labels: object, layout: Callable[[Batch], Any], batch: Batch) -> Any:
    """Where class numbers were changed, `to_coco` needs the file's own."""
    if own_labels is not None:
        batch = batch.changed(own_labels=np.tile(np.array(own_labels), (len(batch), 1)))
    return layout(batch)
