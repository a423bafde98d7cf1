"""The batch layouts that detectors take."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch

from flash_data.augment.masks import Masks, blank, drawn
from flash_data.augment.objects import BOX_ROLES, from_xyxy
from flash_data.augment.pictures import Painted
from flash_data.core.batch import Batch
from flash_data.core.plan import Explained, Op

Layout = Literal["torchvision", "padded", "detr", "yolo", "rt_detr"]
LAYOUTS = get_args(Layout)
Arrays = dict[str, np.ndarray]
_PER_IMAGE = ("image_id", "size", "orig_size", "to_original", "own_labels", "key")


class NoteSize(Op):
    """Adds the column "size": the height and width that each picture fills, or else those of its canvas."""

    place, is_random, defers, keeps_place = "native", False, True, True

    def __init__(self, with_padding: bool = False) -> None:
        self._with_padding = with_padding

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        placement = batch.placement()
        view = np.rint(placement.view).astype(np.int64)
        sizes = placement.canvases() if self._with_padding else view[:, 1] - view[:, 0]
        return batch.changed(size=sizes[:, ::-1].copy())

    def explain(self) -> Explained:
        return []


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(map(repr, LAYOUTS))}, not {layout!r}.")


def arrange(layout: str, images: Painted, batch: Batch, keys: Sequence[Any] | None) -> Any:
    """The batch needs the columns of `find_objects`, "size" and "origin". It may have masks and keypoints."""
    columns, origin = batch.columns, batch.columns["origin"]
    size = columns["size"]
    per_box = {name: columns[name].values for name in BOX_ROLES if name in columns and name != "masks"}
    per_image = {
        "image_id": columns["image_id"],
        "size": size,
        "orig_size": (size if origin.size is None else origin.size[:, ::-1]).astype(np.int64, order="C"),
        "to_original": origin.mapping.astype(np.float32),
    }
    if "own_labels" in columns:
        per_image["own_labels"] = columns["own_labels"]
    rows = _Rows(columns["boxes"].counts(), keys, columns.get("masks"))
    return _ARRANGERS[layout](images, per_box, per_image, rows)


class _Rows(NamedTuple):
    """Each image's number of boxes, when predicting its key, and the masks that are yet to be drawn."""

    counts: np.ndarray
    keys: Sequence[Any] | None
    masks: Masks | None


def _dict_per_image(images: Any, per_box: Arrays, per_image: Arrays, rows: _Rows) -> list[dict[str, Any]]:
    counts = rows.counts.tolist()
    columns: dict[str, Any] = {
        name: torch.from_numpy(value).split_with_sizes(counts) for name, value in per_box.items()
    }
    columns |= {name: torch.from_numpy(value).unbind() for name, value in per_image.items()}
    if rows.masks is not None:
        columns["masks"] = [
            torch.from_numpy(drawn(rows.masks[row], image.shape[-1], image.shape[-2]))
            for row, image in enumerate(images)
        ]
    if rows.keys is not None:
        columns["key"] = rows.keys
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _one_dict(fields: Arrays, rows: _Rows) -> dict[str, Any]:
    tensors = {name: torch.from_numpy(value) for name, value in fields.items()}
    return tensors if rows.keys is None else {**tensors, "key": list(rows.keys)}


def _normalized_centres(boxes: np.ndarray, width_height: np.ndarray) -> np.ndarray:
    return from_xyxy(boxes / np.tile(width_height, 2), "cxcywh").astype(np.float32)


def _torchvision(images: Any, per_box: Arrays, per_image: Arrays, rows: _Rows) -> Any:
    return images, _dict_per_image(images, per_box, per_image, rows)


def _padded(images: Any, per_box: Arrays, per_image: Arrays, rows: _Rows) -> Any:
    mask = np.arange(rows.counts.max(initial=0)) < rows.counts[:, None]
    fields = {}
    for name, value in per_box.items():
        fields[name] = np.full(mask.shape + value.shape[1:], -1 if name == "labels" else 0, value.dtype)
        fields[name][mask] = value
    if rows.masks is not None:
        height, width = images.shape[-2:]
        fields["masks"] = blank((*mask.shape, height, width), mask.shape[1])
        for row, count in enumerate(rows.counts.tolist()):
            drawn(rows.masks[row], width, height, fields["masks"][row, :count])
    return images, _one_dict({**fields, "mask": mask, **per_image}, rows)


def _detr(images: Any, per_box: Arrays, per_image: Arrays, rows: _Rows, uses_mask: bool = True) -> Any:
    """A model that does not use the mask cannot know where the padding starts, so that counts as picture."""
    boxes, size = per_box["boxes"], per_image["size"]
    height, width = images.shape[-2:]
    if (size == (height, width)).all():
        mask = np.ones((len(size), height, width), bool)
    else:
        mask = (np.arange(height)[:, None] < size[:, :1, None]) & (np.arange(width) < size[:, 1:, None])
    size = size if uses_mask else np.tile((height, width), (len(size), 1))
    fields = {
        "class_labels": per_box.pop("labels"),
        **per_box,
        "boxes": _normalized_centres(boxes, size[:, ::-1].repeat(rows.counts, 0)),
        "area": (boxes[:, 2:] - boxes[:, :2]).prod(1),
    }
    labels = _dict_per_image(images, fields, per_image | {"size": size}, rows)
    return {"pixel_values": images, "pixel_mask": torch.from_numpy(mask), "labels": labels}


def _yolo(images: Any, per_box: Arrays, per_image: Arrays, rows: _Rows) -> Any:
    height, width = images.shape[-2:]
    fields = {
        "cls": per_box["labels"].astype(np.float32)[:, None],
        "bboxes": _normalized_centres(per_box["boxes"], np.array([width, height])),
        "batch_idx": np.arange(len(rows.counts), dtype=np.float32).repeat(rows.counts),
        "iscrowd": per_box["iscrowd"],
    }
    if "keypoints" in per_box:
        fields["keypoints"] = per_box["keypoints"] / np.array([width, height, 1], np.float32)
    if rows.masks is not None:
        fields["masks"] = _instance_numbers(rows.masks, width, height)
    return {"img": images, **_one_dict(fields | per_image, rows)}


def _instance_numbers(masks: Masks, width: int, height: int) -> np.ndarray:
    """int32 [B, H, W], with 1 for an image's first object. As in Ultralytics, smaller ones lie on top."""
    numbers = np.zeros((len(masks), height, width), np.int32)
    for row, canvas in enumerate(numbers):
        patches = [mask.patch(width, height) for mask in masks[row]]
        areas = np.array([np.count_nonzero(patch.pixels) for patch in patches])
        for index in (-areas).argsort(kind="stable").tolist():
            canvas[patches[index].place][patches[index].pixels.view(bool)] = index + 1
    return numbers


_ARRANGERS: dict[str, Callable[[Any, Arrays, Arrays, _Rows], Any]] = {
    "torchvision": _torchvision,
    "padded": _padded,
    "detr": _detr,
    "yolo": _yolo,
    "rt_detr": functools.partial(_detr, uses_mask=False),
}


def is_arranged(batch: Any) -> bool:
    """Whether this has the outline of a layout. A subclass's own `collate` may give anything."""
    if isinstance(batch, Mapping):
        return ("pixel_values" in batch and "pixel_mask" in batch) or ("img" in batch and "bboxes" in batch)
    return (
        isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], Mapping | list | tuple)
    )


def layout_of(batch: Any) -> str:
    if isinstance(batch, Mapping):
        return "detr" if "pixel_values" in batch else "yolo"
    return "padded" if isinstance(batch[1], Mapping) else "torchvision"


def images_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch["pixel_values" if "pixel_values" in batch else "img"]
    return batch[0]


def map_images(batch: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """For `on_device`: the batch with `convert` applied to its images. DETR's mask becomes int64."""
    images = images_of(batch)
    images = convert(images) if isinstance(images, torch.Tensor) else [convert(image) for image in images]
    layout = layout_of(batch)
    if layout == "detr":
        return {**batch, "pixel_values": images, "pixel_mask": batch["pixel_mask"].long()}
    return {**batch, "img": images} if layout == "yolo" else (images, batch[1])


def in_precision(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """Converts the images alone: half precision cannot hold the pixels of a box."""
    return map_images(batch, convert) if is_arranged(batch) else convert(batch)


def targets_of(batch: Any) -> list[dict[str, Any]]:
    """The targets of a batch in any layout, as the "torchvision" layout has them."""
    layout = layout_of(batch)
    if layout == "torchvision":
        return list(batch[1])
    if layout == "detr":
        return [
            {name: value for name, value in target.items() if name not in ("class_labels", "area")}
            | {"boxes": _corners(target["boxes"], target["size"].flip(0)), "labels": target["class_labels"]}
            for target in batch["labels"]
        ]
    fields = batch[1] if layout == "padded" else batch
    objects_of = _padded_objects if layout == "padded" else _yolo_objects
    shared = [name for name in _PER_IMAGE if name in fields]
    rows = range(len(fields["size"]))
    return [objects_of(fields, row) | {name: fields[name][row] for name in shared} for row in rows]


def _padded_objects(fields: Mapping[str, Any], row: int) -> dict[str, torch.Tensor]:
    return {name: fields[name][row][fields["mask"][row]] for name in BOX_ROLES if name in fields}


def _yolo_objects(fields: Mapping[str, Any], row: int) -> dict[str, torch.Tensor]:
    own = fields["batch_idx"] == row
    height, width = fields["img"].shape[-2:]
    target = {name: fields[name][own] for name in ("iscrowd", "keypoints") if name in fields}
    target["boxes"] = _corners(fields["bboxes"][own], fields["bboxes"].new_tensor([width, height]))
    target["labels"] = fields["cls"][own, 0].long()
    if "masks" in fields:
        numbers = own.cumsum(0)[own, None, None]
        target["masks"] = (fields["masks"][row] == numbers).to(torch.uint8)
    if "keypoints" in target:
        target["keypoints"] *= target["keypoints"].new_tensor([width, height, 1])
    return target


def _corners(centres: torch.Tensor, width_height: torch.Tensor) -> torch.Tensor:
    middle, half = centres[:, :2] * width_height, centres[:, 2:] * width_height / 2
    return torch.cat([middle - half, middle + half], 1)
