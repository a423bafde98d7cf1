"""The batch layouts that detectors take, and the way back from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch

Layout = Literal["torchvision", "padded", "detr", "yolo"]
LAYOUTS = get_args(Layout)


@dataclass
class Targets:
    """A batch's annotations: B images, and their N boxes end to end. What is left out gets a default.

    Attributes:
        boxes: float32 [N, 4], xyxy in the batch's pixels.
        labels: int64 [N].
        counts: int64 [B], the boxes of each image.
        iscrowd: int64 [N]; by default 0.
        image_id: int64 [B]; by default -1.
        size: int64 [B, 2], the height and width that each picture fills; by default all of the image.
        orig_size: int64 [B, 2], height and width; by default `size`.
        to_original: float32 [B, 4], x and y scale then x and y offset; by default no change.
        keys: The samples' keys, when predicting.
    """

    boxes: np.ndarray
    labels: np.ndarray
    counts: np.ndarray
    iscrowd: np.ndarray | None = None
    image_id: np.ndarray | None = None
    size: np.ndarray | None = None
    orig_size: np.ndarray | None = None
    to_original: np.ndarray | None = None
    keys: Sequence[Any] | None = None


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(map(repr, LAYOUTS))}, not {layout!r}.")


def arrange(layout: str, images: Any, targets: Targets) -> Any:
    """The batch. `images` is a tensor [B, ..., H, W]; for "torchvision" it may be a list of tensors."""
    count = len(targets.counts)
    size = _given(targets.size, lambda: np.array([image.shape[-2:] for image in images], np.int64))
    per_box = {
        "boxes": targets.boxes,
        "labels": targets.labels,
        "iscrowd": _given(targets.iscrowd, lambda: np.zeros_like(targets.labels)),
    }
    per_image = {
        "image_id": _given(targets.image_id, lambda: np.full(count, -1)),
        "size": size,
        "orig_size": _given(targets.orig_size, size.copy),
        "to_original": _given(targets.to_original, lambda: np.full((count, 4), [1, 1, 0, 0], np.float32)),
    }
    return _ARRANGERS[layout](images, per_box, per_image, targets)


def _given(value: np.ndarray | None, default: Callable[[], np.ndarray]) -> np.ndarray:
    return default() if value is None else value


def _dict_per_image(per_box: dict, per_image: dict, targets: Targets) -> list[dict[str, Any]]:
    counts = targets.counts.tolist()
    columns: dict[str, Any] = {
        name: torch.from_numpy(value).split_with_sizes(counts) for name, value in per_box.items()
    }
    columns |= {name: torch.from_numpy(value).unbind() for name, value in per_image.items()}
    if targets.keys is not None:
        columns["key"] = targets.keys
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _one_dict(fields: dict, targets: Targets) -> dict[str, Any]:
    tensors = {name: torch.from_numpy(value) for name, value in fields.items()}
    return tensors if targets.keys is None else {**tensors, "key": list(targets.keys)}


def _normalized_centres(boxes: np.ndarray, width_height: np.ndarray) -> np.ndarray:
    low, high = boxes[:, :2] / width_height, boxes[:, 2:] / width_height
    return np.concatenate([(low + high) / 2, high - low], 1).astype(np.float32)


def _torchvision(images: Any, per_box: dict, per_image: dict, targets: Targets) -> Any:
    return images, _dict_per_image(per_box, per_image, targets)


def _padded(images: Any, per_box: dict, per_image: dict, targets: Targets) -> Any:
    mask = np.arange(targets.counts.max(initial=0)) < targets.counts[:, None]
    fields = {}
    for name, value in per_box.items():
        fields[name] = np.full(mask.shape + value.shape[1:], -1 if name == "labels" else 0, value.dtype)
        fields[name][mask] = value
    return images, _one_dict({**fields, "mask": mask, **per_image}, targets)


def _detr(images: Any, per_box: dict, per_image: dict, targets: Targets) -> Any:
    boxes, size = per_box["boxes"], per_image["size"]
    fields = {
        "class_labels": per_box["labels"],
        "boxes": _normalized_centres(boxes, size[:, ::-1].repeat(targets.counts, 0)),
        "area": (boxes[:, 2:] - boxes[:, :2]).prod(1),
        "iscrowd": per_box["iscrowd"],
    }
    height, width = images.shape[-2:]
    if (size == (height, width)).all():
        mask = np.ones((len(size), height, width), bool)
    else:
        mask = (np.arange(height)[:, None] < size[:, :1, None]) & (np.arange(width) < size[:, 1:, None])
    labels = _dict_per_image(fields, per_image, targets)
    return {"pixel_values": images, "pixel_mask": torch.from_numpy(mask), "labels": labels}


def _yolo(images: Any, per_box: dict, per_image: dict, targets: Targets) -> Any:
    fields = {
        "cls": per_box["labels"].astype(np.float32)[:, None],
        "bboxes": _normalized_centres(per_box["boxes"], np.array([images.shape[-1], images.shape[-2]])),
        "batch_idx": np.arange(len(targets.counts), dtype=np.float32).repeat(targets.counts),
        "iscrowd": per_box["iscrowd"],
    }
    return {"img": images, **_one_dict(fields | per_image, targets)}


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
