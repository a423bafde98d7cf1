"""The batch layouts that detectors take, and the way back from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.op import Op, Place
from flash_data.core.pictures import Painted

Layout = Literal["torchvision", "padded", "detr", "yolo"]
LAYOUTS = get_args(Layout)
Arrays = dict[str, np.ndarray]


class NoteSize(Op):
    """Adds the column "size": the height and width that each picture fills on its canvas."""

    place, is_random, defers = "native", False, True

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        view = np.rint(batch.placement().view).astype(np.int64)
        return batch.changed(size=view[:, 1, ::-1] - view[:, 0, ::-1])

    def explain(self) -> list[tuple[str, Place]]:
        return []


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(map(repr, LAYOUTS))}, not {layout!r}.")


def arrange(layout: str, images: Painted, batch: Batch, keys: Sequence[Any] | None) -> Any:
    """The batch needs "boxes", "labels", "size" and "origin", and may have "iscrowd" and "image_id"."""
    columns, origin = batch.columns, batch.columns["origin"]
    labels, size = columns["labels"].values, columns["size"]
    per_box = {
        "boxes": columns["boxes"].values,
        "labels": labels,
        "iscrowd": columns["iscrowd"].values if "iscrowd" in columns else np.zeros_like(labels),
    }
    per_image = {
        "image_id": columns["image_id"] if "image_id" in columns else np.full(len(batch), -1),
        "size": size,
        "orig_size": (size if origin.size is None else origin.size[:, ::-1]).astype(np.int64, order="C"),
        "to_original": origin.mapping.astype(np.float32),
    }
    return _ARRANGERS[layout](images, per_box, per_image, _Rows(columns["boxes"].counts(), keys))


class _Rows(NamedTuple):
    """Each image's number of boxes, and when predicting its key."""

    counts: np.ndarray
    keys: Sequence[Any] | None


def _dict_per_image(per_box: Arrays, per_image: Arrays, rows: _Rows) -> list[dict[str, Any]]:
    counts = rows.counts.tolist()
    columns: dict[str, Any] = {
        name: torch.from_numpy(value).split_with_sizes(counts) for name, value in per_box.items()
    }
    columns |= {name: torch.from_numpy(value).unbind() for name, value in per_image.items()}
    if rows.keys is not None:
        columns["key"] = rows.keys
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _one_dict(fields: Arrays, rows: _Rows) -> dict[str, Any]:
    tensors = {name: torch.from_numpy(value) for name, value in fields.items()}
    return tensors if rows.keys is None else {**tensors, "key": list(rows.keys)}


def _normalized_centres(boxes: np.ndarray, width_height: np.ndarray) -> np.ndarray:
    low, high = boxes[:, :2] / width_height, boxes[:, 2:] / width_height
    return np.concatenate([(low + high) / 2, high - low], 1).astype(np.float32)


def _torchvision(images: Any, per_box: Arrays, per_image: Arrays, rows: _Rows) -> Any:
    return images, _dict_per_image(per_box, per_image, rows)


def _padded(images: Any, per_box: Arrays, per_image: Arrays, rows: _Rows) -> Any:
    mask = np.arange(rows.counts.max(initial=0)) < rows.counts[:, None]
    fields = {}
    for name, value in per_box.items():
        fields[name] = np.full(mask.shape + value.shape[1:], -1 if name == "labels" else 0, value.dtype)
        fields[name][mask] = value
    return images, _one_dict({**fields, "mask": mask, **per_image}, rows)


def _detr(images: Any, per_box: Arrays, per_image: Arrays, rows: _Rows) -> Any:
    boxes, size = per_box["boxes"], per_image["size"]
    fields = {
        "class_labels": per_box["labels"],
        "boxes": _normalized_centres(boxes, size[:, ::-1].repeat(rows.counts, 0)),
        "area": (boxes[:, 2:] - boxes[:, :2]).prod(1),
        "iscrowd": per_box["iscrowd"],
    }
    height, width = images.shape[-2:]
    if (size == (height, width)).all():
        mask = np.ones((len(size), height, width), bool)
    else:
        mask = (np.arange(height)[:, None] < size[:, :1, None]) & (np.arange(width) < size[:, 1:, None])
    labels = _dict_per_image(fields, per_image, rows)
    return {"pixel_values": images, "pixel_mask": torch.from_numpy(mask), "labels": labels}


def _yolo(images: Any, per_box: Arrays, per_image: Arrays, rows: _Rows) -> Any:
    fields = {
        "cls": per_box["labels"].astype(np.float32)[:, None],
        "bboxes": _normalized_centres(per_box["boxes"], np.array([images.shape[-1], images.shape[-2]])),
        "batch_idx": np.arange(len(rows.counts), dtype=np.float32).repeat(rows.counts),
        "iscrowd": per_box["iscrowd"],
    }
    return {"img": images, **_one_dict(fields | per_image, rows)}


_ARRANGERS = {"torchvision": _torchvision, "padded": _padded, "detr": _detr, "yolo": _yolo}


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
    shared = [name for name in ("image_id", "size", "orig_size", "to_original", "key") if name in fields]
    targets = []
    for index in range(len(fields["size"])):
        if layout == "padded":
            target = {
                name: fields[name][index][fields["mask"][index]] for name in ("boxes", "labels", "iscrowd")
            }
        else:
            own = fields["batch_idx"] == index
            width_height = fields["bboxes"].new_tensor(fields["img"].shape[-2:][::-1])
            boxes = _corners(fields["bboxes"][own], width_height)
            target = {
                "boxes": boxes,
                "labels": fields["cls"][own, 0].long(),
                "iscrowd": fields["iscrowd"][own],
            }
        targets.append(target | {name: fields[name][index] for name in shared})
    return targets


def _corners(centres: torch.Tensor, width_height: torch.Tensor) -> torch.Tensor:
    middle, half = centres[:, :2] * width_height, centres[:, 2:] * width_height / 2
    return torch.cat([middle - half, middle + half], 1)


def to_original(batch: Any, predictions: Sequence[Any] | torch.Tensor | None = None) -> list[Any]:
    """Predictions, or else the batch's own targets, with their xyxy boxes in the original images' pixels."""
    targets = targets_of(batch)
    if predictions is not None and len(predictions) != len(targets):
        raise ValueError(f"There are {len(predictions)} predictions for a batch of {len(targets)} images.")
    restored: list[Any] = []
    for item, target in zip(targets if predictions is None else predictions, targets, strict=True):
        boxes = (item["boxes"] if isinstance(item, Mapping) else item).float()
        mapping, limit = target["to_original"].to(boxes), target["orig_size"].flip(0).to(boxes)
        corners = (boxes.reshape(-1, 2, 2) * mapping[:2] + mapping[2:]).clamp(min=0).minimum(limit)
        boxes = torch.cat([corners.amin(1), corners.amax(1)], 1)  # a flip swaps the corners
        if isinstance(item, Mapping):
            identity = {name: target[name] for name in ("image_id", "key") if name in target}
            restored.append({**identity, **item, "boxes": boxes})
        else:
            restored.append(boxes)
    return restored
