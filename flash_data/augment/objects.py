"""How a sample's objects are found and checked: boxes, masks, keypoints, and the way back to its original."""

from __future__ import annotations

import re
from array import array as packed
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from flash_data.augment.masks import Mask, Masks, drawn
from flash_data.core.batch import Batch
from flash_data.core.columns import Boxes, Keypoints, Origin, Ragged, offsets_of
from flash_data.core.fields import KEY, USUAL_NAMES, Fields, column, listed
from flash_data.core.placement import Placement
from flash_data.errors import DataError, Misfits

Pairs = Sequence[Sequence[int]]
_Joined = tuple[np.ndarray, np.ndarray, np.ndarray, list[int]]  # boxes, labels, crowd flags and counts
BOX_FIELDS = ("boxes", "labels", "iscrowd")
BOX_ROLES = {"boxes": "boxes", **dict.fromkeys(("labels", "iscrowd", "masks", "keypoints"), "per_box")}
FLIP_PAIRS = "flip_pairs"
ADAPT = "adapt the samples with fd.vision.ReadBoxes or your own transform"
MOST_OBJECTS = 100_000  # in one image
MOST_KEYPOINTS = 5_000  # of one object
_CORRECT_PAIRS = "correct them, or pass Detection(flip_pairs=...)"
_VISIBLE = 2
# How a keypoint's name says left, and what says right in its place.
_LEFT_TO_RIGHT = {"left": "right", "^l(?=[-_ ])": "r", "_l$": "_r"}


def as_boxes(value: Any) -> np.ndarray:
    """float32 [n, 4]. torchvision's BoundingBoxes are converted from their own format to xyxy."""
    box_format = "xyxy"
    if isinstance(value, torch.Tensor):
        box_format = value.format.value.lower() if hasattr(value, "canvas_size") else box_format  # type: ignore[attr-defined]
        value = value.numpy(force=True)
    try:
        boxes = np.asarray(value, np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"the boxes are not rows of four numbers: {value!r:.80}", fix=ADAPT) from error
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        if boxes.size and boxes.shape != (4,):
            raise DataError(f"the boxes have shape {boxes.shape}, not (n, 4)", fix=ADAPT)
        boxes = boxes.reshape(-1, 4)
    return to_xyxy(boxes, box_format)


def to_xyxy(boxes: np.ndarray, box_format: str) -> np.ndarray:
    if box_format == "xyxy":
        return boxes
    if box_format == "yxyx":
        return boxes[:, [1, 0, 3, 2]]
    low = boxes[:, :2] - boxes[:, 2:] / 2 if box_format == "cxcywh" else boxes[:, :2]
    return np.concatenate([low, low + boxes[:, 2:]], 1)


def from_xyxy(boxes: np.ndarray, box_format: str) -> np.ndarray:
    if box_format == "xyxy":
        return boxes
    low, high = boxes[:, :2], boxes[:, 2:]
    return np.concatenate([low if box_format == "xywh" else (low + high) / 2, high - low], 1)


def as_integers(value: Any, name: str, count: int) -> np.ndarray:
    """int64 [count]: one value for each box."""
    try:
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    except ValueError:
        array = np.array(None)
    if array.dtype != np.int64:
        kind = array.dtype.kind
        is_whole = kind in "biu" or (kind == "f" and (array == np.rint(array)).all())
        if not is_whole or (kind in "uf" and (np.abs(array, dtype=float) >= 2.0**63).any()):
            fix = "map them to class numbers with a transform"
            raise DataError(f"'{name}' are not whole numbers that fit in 64 bits: {value!r:.80}", fix=fix)
        array = array.astype(np.int64)
    if array.size != count:
        fix = "give one for each box; a transform that drops boxes must drop these too"
        raise DataError(f"the sample has {count} boxes but {array.size} '{name}'", fix=fix)
    return array if array.ndim == 1 else array.reshape(-1)


def check_keypoints(count: int) -> None:
    if count > MOST_KEYPOINTS:
        cause = f"an object has {count:,} keypoints, more than the limit of {MOST_KEYPOINTS:,}"
        raise DataError(cause, fix="correct its labels")


def check_boxes(boxes: np.ndarray) -> None:
    """Refuse what cannot be xyxy. Works on a whole batch's boxes at once."""
    is_finite, is_ordered = np.isfinite(boxes), boxes[:, 2:] >= boxes[:, :2]
    if np.count_nonzero(is_finite) < is_finite.size or np.count_nonzero(is_ordered) < is_ordered.size:
        good = is_finite.all(1) & is_ordered.all(1)
        raise DataError(
            f"the box {boxes[good.argmin()].tolist()} is not (left, top, right, bottom)",
            fix='correct it; for (x, y, w, h) use fd.vision.ReadBoxes("boxes", "labels", format="xywh")',
        )


def find_objects(
    samples: Sequence[Fields], required: bool, box_names: Sequence[str] = ("boxes",)
) -> dict[str, Any]:
    """The columns of `BOX_FIELDS`, and "image_id" with -1 for a sample that has none."""
    given = column(samples, *box_names), column(samples, "labels"), column(samples, "iscrowd")
    boxes, labels, flags, counts = _joined_lists(*given) or _joined_one_by_one(samples, given, required)
    if max(counts) > MOST_OBJECTS:
        cause = f"the image has {max(counts):,} objects, more than the limit of {MOST_OBJECTS:,}"
        raise DataError(cause, fix="correct its labels, or cut it into tiles")
    offsets = offsets_of(counts)
    return {
        "boxes": Boxes(boxes, offsets, need_centres=False),
        "labels": Ragged(labels.astype(np.int64, copy=False), offsets),
        "iscrowd": Ragged(flags.astype(np.int64, copy=False), offsets),
        "image_id": np.array(list(map(_image_id, column(samples, "image_id"), column(samples, KEY)))),
    }


def _joined_lists(boxes: Sequence[Any], labels: Sequence[Any], flags: Sequence[Any]) -> _Joined | None:
    """JSON's lists, converted all at once to spare the GIL. None for other forms, or if anything is wrong."""
    kinds = set(map(type, flags))
    if set(map(type, chain(boxes, labels))) != {list} or kinds not in ({list}, {type(None)}):
        return None
    counts = list(map(len, boxes))
    if list(map(len, labels)) != counts or (list in kinds and list(map(len, flags)) != counts):
        return None
    rows = list(chain.from_iterable(boxes))
    if set(map(type, rows)) != {list} or set(map(len, rows)) != {4}:
        return None
    numbers = list(chain.from_iterable(chain(labels, flags if list in kinds else [[0] * len(rows)])))
    try:  # NumPy would look at each value's type for longer
        corners = np.frombuffer(packed("f", list(chain.from_iterable(rows))), np.float32)
        whole = np.frombuffer(packed("q", numbers), np.int64)
    except (TypeError, ValueError, OverflowError):
        return None
    return corners.reshape(-1, 4), whole[: len(rows)], whole[len(rows) :], counts


def _joined_one_by_one(samples: Sequence[Fields], given: Sequence[Sequence[Any]], required: bool) -> _Joined:
    boxes, labels, flags = [], [], []
    for row, (own_boxes, own_labels, own_flags) in enumerate(zip(*given, strict=True)):
        if own_boxes is None and required:
            cause = f"the sample has no 'boxes' among its fields ({listed(samples[row])})"
            raise DataError(cause, fix=f"{ADAPT}; an image without objects needs an empty list")
        boxes.append(as_boxes([] if own_boxes is None else own_boxes))
        count = len(boxes[-1])
        if own_labels is None and count and required:
            raise DataError("the sample has 'boxes' but no 'labels'", fix=ADAPT)
        if own_boxes is None:
            own_labels = own_flags = None
        labels.append(np.full(count, -1) if own_labels is None else as_integers(own_labels, "labels", count))
        flags.append(np.zeros(count, int) if own_flags is None else as_integers(own_flags, "iscrowd", count))
    return np.concatenate(boxes), np.concatenate(labels), np.concatenate(flags), list(map(len, boxes))


def boxes_inside(batch: Batch) -> Batch:
    """The batch with its boxes cut at their images' edges, and without those that then have no area."""
    boxes = batch.columns["boxes"]
    check_boxes(boxes.values)
    inside = Boxes(boxes.values, boxes.offsets, False).moved(Placement.whole(batch.placement().size))
    inside.need_centres = boxes.need_centres
    return batch.changed(boxes=inside).without_empty_boxes()


def _image_id(value: Any, key: Any) -> int:
    if value is None:
        value = str(key).rpartition("/")[2]
    elif isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.item() if np.prod(value.shape) == 1 else -1
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 19:
        return int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, int) and abs(value) < 1 << 63 else -1


def find_shapes(
    samples: Sequence[Fields], boxes: Boxes, sizes: np.ndarray, pairs: Pairs | None = None
) -> dict[str, Any]:
    """The columns "masks" and "keypoints", where the samples have them.

    Args:
        sizes: [B, 2], their images' widths and heights.
        pairs: In place of the samples' own flip pairs.
    """
    offsets, counts = boxes.offsets, boxes.counts().tolist()
    found: dict[str, Any] = {}
    if (masks := _for_each_box(samples, USUAL_NAMES["masks"], counts)) is not None:
        rows = zip(chain(*masks), boxes.values.tolist(), sizes.repeat(counts, 0).tolist(), strict=True)
        found["masks"] = Masks.of((Mask.of_object(mask, box, *size) for mask, box, size in rows), offsets)
    if (points := _for_each_box(samples, USUAL_NAMES["keypoints"], counts)) is not None:
        values = _joined(list(map(as_keypoints, points)))
        is_given = pairs is not None
        pairs = pairs if is_given else _own_pairs(samples)
        if len(values) and pairs and max(map(max, pairs)) >= values.shape[1]:
            cause = f"the flip pairs {pairs!r:.80} do not fit objects of {values.shape[1]} keypoints"
            raise ValueError(f"Detection: {cause}.") if is_given else DataError(cause, fix=_CORRECT_PAIRS)
        found["keypoints"] = Keypoints(values, offsets, pairs).seen(Placement.whole(sizes).view)
    return found


def _for_each_box(samples: Sequence[Fields], names: Sequence[str], counts: list[int]) -> list[Any] | None:
    given = column(samples, *names)
    if set(map(type, given)) <= {type(None)}:
        return None
    fix = "give one for each box, in every sample; or else give the field another name"
    has_them = [own is not None if count else None for own, count in zip(given, counts, strict=True)]
    if False in has_them and True in has_them:
        raise Misfits.among(has_them, f"only some samples with boxes have '{names[0]}'", fix)
    found = [() if own is None else own.numpy(force=True) if torch.is_tensor(own) else own for own in given]
    for own, count in zip(found, counts, strict=True):
        is_listed = isinstance(own, list | tuple) or (isinstance(own, np.ndarray) and own.ndim > 0)
        if not is_listed or len(own) != count:
            has = f"{len(own)} '{names[0]}'" if is_listed else f"a {type(own).__name__} as its '{names[0]}'"
            raise DataError(f"the sample has {count} boxes but {has}", fix=fix)
    return found


def as_keypoints(value: Any) -> np.ndarray:
    """float32 [n, K, 3], from that, from COCO's flat rows, or from [n, K, 2]."""
    try:
        points = np.asarray(value, np.float32)
    except (TypeError, ValueError, OverflowError):
        points = np.zeros(1, np.float32)
    if points.ndim == 3 and points.shape[2] == 2:
        return np.concatenate([points, np.full((*points.shape[:2], 1), _VISIBLE, np.float32)], 2)
    if points.ndim == 2 and points.shape[1] % 3 == 0:
        return points.reshape(len(points), points.shape[1] // 3, 3)
    if points.ndim == 3 and points.shape[2] == 3:
        return points
    if not points.size:
        return np.zeros((len(points), 0, 3), np.float32)
    raise DataError(
        f"the keypoints are not as many (x, y, visibility) for each object: {value!r:.80}",
        fix="give them the shape [n, K, 3], with zeros for points that an object lacks",
    )


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    filled = [part for part in parts if len(part)] or [max(parts, key=lambda part: part.shape[1])]
    check_keypoints(max(part.shape[1] for part in filled))
    if len(lengths := {part.shape[1] for part in filled}) > 1:
        cause = f"the objects of one batch have {sorted(lengths)} keypoints"
        raise Misfits.among(
            [part.shape[1] if len(part) else None for part in parts], cause, "pad them with zeros"
        )
    return np.concatenate(filled)


def _own_pairs(samples: Sequence[Fields]) -> Pairs | None:
    given = column(samples, FLIP_PAIRS)
    stated = [own for own in given if own is not None]
    try:
        kinds = [checked_pairs(own) for at, own in enumerate(stated) if not at or own is not stated[0]]
    except ValueError as error:
        raise DataError(f"the sample's {error}", fix=_CORRECT_PAIRS) from None
    if any(kind != kinds[0] for kind in kinds):
        each = [None if own is None else str(checked_pairs(own)) for own in given]
        raise Misfits.among(each, "the samples of one batch have different flip pairs", _CORRECT_PAIRS)
    return kinds[0] if kinds else None


def checked_pairs(given: Any) -> list[list[int]]:
    try:
        pairs = sorted(sorted((int(left), int(right))) for left, right in given)
    except (TypeError, ValueError, OverflowError):
        pairs = [[-1, -1]]
    numbers = [number for pair in pairs for number in pair]
    if len(set(numbers)) < len(numbers) or min(numbers, default=0) < 0:
        raise ValueError(f"flip_pairs must be pairs of different keypoints, as [(1, 2)], not {given!r:.80}.")
    return pairs


def pairs_by_name(names: Sequence[str]) -> list[list[int]] | None:
    """The points whose names differ only in left and right. None if no name says so."""
    numbers = {name.lower(): number for number, name in enumerate(names)}
    pairs = {}
    for name, number in numbers.items():
        for left, right in _LEFT_TO_RIGHT.items():
            other = re.sub(left, right, name, count=1)
            if other != name and other in numbers:
                pairs[number] = numbers[other]
    is_clear = pairs and len({*pairs, *pairs.values()}) == 2 * len(pairs)  # no point has two partners
    return checked_pairs(pairs.items()) if is_clear else None


def masks_of(column: Masks, row: int, size: Sequence[int], placed: bool) -> Any:
    """A sample's masks. Outlines and runs are only drawn once the picture is `placed`."""
    masks = column[row]
    if placed or (len(masks) and all(mask.is_dense for mask in masks)):
        return torch.from_numpy(drawn(masks, size[0], size[1]))
    return [mask.stored(*size) for mask in masks]


def origin_of(samples: Sequence[Fields], sizes: np.ndarray) -> Origin:
    """The way back as earlier steps have noted it. Otherwise these widths and heights are the originals'."""
    mappings, originals = column(samples, "to_original"), column(samples, "orig_size")
    if isinstance(mappings, torch.Tensor):
        return Origin(mappings.double().numpy(), np.asarray(originals)[:, ::-1])
    origin = Origin(np.array([(1.0, 1.0, 0.0, 0.0)] * len(sizes)), sizes.copy())
    assert origin.size is not None
    for row, (mapping, size) in enumerate(zip(mappings, originals, strict=True)):
        try:
            if mapping is not None:
                origin.mapping[row] = _as_list(mapping)
            if size is not None:
                origin.size[row] = _as_list(size)[::-1]
        except (TypeError, ValueError, OverflowError):
            cause = f"its 'orig_size' is {size!r:.40}, and its 'to_original' {mapping!r:.40}"
            fix = "give a height and width, and four numbers; or give these fields other names"
            raise DataError(cause, fix=fix) from None
        if mapping is None and size is not None:
            origin.mapping[row, :2] = origin.size[row] / sizes[row]
    return origin


def _as_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)
