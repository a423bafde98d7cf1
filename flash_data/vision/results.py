"""From a batch's pixels back to those of the original images, and on to COCO's result files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from flash_data.codecs import masks as codes
from flash_data.vision.tasks import layouts

CategoryIds = Sequence[int] | Mapping[int, int]
_MASKS_AT_ONCE = 8  # each is a float image while it is resized


def to_original(batch: Any, predictions: Sequence[Any] | torch.Tensor | None = None) -> list[Any]:
    """Predictions, or else the batch's own targets, in the original images' pixels."""
    targets = layouts.targets_of(batch)
    if predictions is not None and len(predictions) != len(targets):
        raise ValueError(f"There are {len(predictions)} predictions for a batch of {len(targets)} images.")
    items = targets if predictions is None else predictions
    return [_restored(*row) for row in zip(items, targets, layouts.images_of(batch), strict=True)]


def _restored(item: Any, target: Mapping[str, Any], image: torch.Tensor) -> Any:
    if not target["to_original"].isfinite().all():
        raise ValueError(
            "An image of this batch was rotated or sheared, so there is no way back to its original pixels. "
            "Use a batch of evaluation, with no such step in eval_recipe or transform."
        )
    if not isinstance(item, Mapping):
        return _boxes(item.float(), target)
    restored = {name: target[name] for name in ("image_id", "key") if name in target} | dict(item)
    if "boxes" in item:
        restored["boxes"] = _boxes(item["boxes"].float(), target)
    if "keypoints" in item:
        restored["keypoints"] = _keypoints(item["keypoints"].float(), target)
    if "masks" in item:
        restored["masks"] = _masks(item["masks"], target, image)
    return restored


def _boxes(boxes: torch.Tensor, target: Mapping[str, Any]) -> torch.Tensor:
    mapping, limit = target["to_original"].to(boxes), target["orig_size"].flip(0).to(boxes)
    corners = (boxes.reshape(-1, 2, 2) * mapping[:2] + mapping[2:]).clamp(min=0).minimum(limit)
    return torch.cat([corners.amin(1), corners.amax(1)], 1)  # a flip swaps the corners


def _keypoints(points: torch.Tensor, target: Mapping[str, Any]) -> torch.Tensor:
    mapping = target["to_original"].to(points)
    if mapping[0] * mapping[1] < 0 and points.ndim > 2 and points.shape[-2] > 1 and len(points):
        raise ValueError(
            "An image of this batch was mirrored, and a batch does not say which keypoints changed places. "
            'Use a batch of evaluation, with no flip in eval_recipe, or give predictions without "keypoints".'
        )
    moved = torch.cat([points[..., :2] * mapping[:2] + mapping[2:], points[..., 2:]], -1)
    return moved * points.ne(0).any(-1, keepdim=True)  # a point that is not there stays all 0


def _masks(masks: torch.Tensor, target: Mapping[str, Any], image: torch.Tensor) -> torch.Tensor:
    """Bilinear. Floats stay floats, and whole numbers are cut at one half."""
    found = tuple(masks.shape[-2:])
    # Masks cover the canvas, perhaps coarsely; or, from DETR's post-processing, just the picture on it.
    covered = found if found == tuple(target["size"].tolist()) else image.shape[-2:]
    mapping, size = target["to_original"].tolist(), target["orig_size"].tolist()
    taps = []
    for axis in (0, 1):
        centres = torch.arange(size[axis], device=masks.device, dtype=torch.float32) + 0.5
        at = (centres - mapping[3 - axis]) / mapping[1 - axis] * found[axis] / covered[axis]
        inside = (at >= 0) & (at <= found[axis])
        at = (at - 0.5).clamp(0, found[axis] - 1)
        first = at.long()
        taps.append((first, (first + 1).clamp(max=found[axis] - 1), at - first, inside))
    out = masks.new_empty((*masks.shape[:-2], *size))
    for start in range(0, len(masks), _MASKS_AT_ONCE):
        some = masks[start : start + _MASKS_AT_ONCE]
        for first, second, weight, inside in reversed(taps):
            some = (torch.lerp(some[..., first].float(), some[..., second].float(), weight) * inside).mT
        out[start : start + _MASKS_AT_ONCE] = some if masks.is_floating_point() else some >= 0.5
    return out


def to_coco(
    batch: Any,
    predictions: Sequence[Mapping[str, Any]],
    category_ids: CategoryIds | None,
) -> list[dict[str, Any]]:
    results = []
    for found, target in zip(to_original(batch, predictions), layouts.targets_of(batch), strict=True):
        if not isinstance(found, Mapping) or not {"boxes", "labels"} <= found.keys():
            raise TypeError('Each prediction must be a dict with "boxes" and "labels".')
        if (image_id := int(found["image_id"])) < 0:
            raise ValueError(
                'COCO results need image ids that are integers. Give the samples such an "image_id", and use '
                "the same in the annotation file."
            )
        boxes, labels = found["boxes"], found["labels"].long().tolist()
        columns = {
            "category_id": [_category(label, target, category_ids) for label in labels],
            "bbox": torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1).tolist(),
            "score": found["scores"].tolist() if "scores" in found else [1.0] * len(labels),
        }
        if "masks" in found:
            masks = (found["masks"] > 0.5).cpu().numpy()
            columns["segmentation"] = [codes.encoded(mask.reshape(masks.shape[-2:])) for mask in masks]
        if "keypoints" in found:
            points = found["keypoints"]
            triples = torch.nn.functional.pad(points, (0, 3 - points.shape[-1]), value=1)
            columns["keypoints"] = triples.flatten(1).tolist()
        for row in zip(*columns.values(), strict=True):
            entry = {"image_id": image_id, **dict(zip(columns, row, strict=True))}
            if entry["category_id"] is not None:
                results.append(entry)
    return results


def _category(label: int, target: Mapping[str, Any], category_ids: CategoryIds | None) -> int | None:
    """Its id in the source's file. None for a class of training's that the file lacks."""
    if (own_labels := target.get("own_labels")) is not None:
        label = int(own_labels[label]) if 0 <= label < len(own_labels) else -1
        if label < 0:
            return None
    return label if category_ids is None else int(category_ids[label])
