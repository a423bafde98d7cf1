"""How the vision tasks find a sample's image, label and boxes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.codecs import images, images_pillow
from flash_data.core.batch import Batch
from flash_data.core.columns import Boxes, Ragged, offsets_of
from flash_data.core.image import EncodedImage
from flash_data.core.info import Role
from flash_data.errors import DataError, Misfits
from flash_data.vision.box_values import ADAPT, as_boxes, as_integers, check_boxes, check_objects, to_xyxy

KEY = "__key__"
LABEL_MAP = "mask"
BOX_FIELDS = ("boxes", "labels", "iscrowd")
BOX_ROLES: dict[str, Role] = {
    "boxes": "boxes",
    **dict.fromkeys(("labels", "iscrowd", "masks", "keypoints"), "per_box"),
}
# Also with an extension, as in "seg.png".
_MAP_NAMES = frozenset(
    {"mask", "label", "labels", "label_map", "seg", "segmentation", "semantic", "annotation", "target", "gt"}
)
_HOLDERS = ("json", "target")
_IMAGE_FIELDS = ("image", "img", "pixel_values", "jpg", "jpeg", "png", "webp")
_BYTES = (bytes, bytearray, memoryview)
_NO_BOXES = np.zeros((0, 4), np.float32)
_NO_LABELS = np.zeros(0, np.int64)
_Joined = tuple[np.ndarray, np.ndarray, np.ndarray, list[int]]  # boxes, labels, crowd flags and counts


def as_fields(sample: Any) -> Mapping[str, Any]:
    """A sample as a mapping. An `(image, target)` pair gives "image", and the target's fields or "label"."""
    if type(sample) is dict or isinstance(sample, Mapping):
        return sample
    if not isinstance(sample, tuple | list):
        return {"image": sample}
    if len(sample) == 1:
        return {"image": sample[0]}
    if len(sample) != 2:
        fix = "map it to an (image, target) pair, or to a dict with an 'image'"
        raise DataError(f"the sample is a sequence of {len(sample)} values", fix=fix)
    image, target = sample
    if isinstance(target, Mapping):
        return {**target, "image": image}
    if isinstance(target, list) and all(isinstance(item, Mapping) and "bbox" in item for item in target):
        return {"image": image, **_from_coco_objects(target)}  # torchvision's CocoDetection
    return {"image": image, "label": target}


def by_usual_names(samples: Sequence[Any], roles: Mapping[str, Role]) -> Sequence[Mapping[str, Any]]:
    """The samples as mappings. A field with a role also goes by that role's name, unless another has it."""

    def aliases(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            role: fields[name]
            for name, role in roles.items()
            if name in fields and role not in fields and not (role == "label" and "cls" in fields)
        }

    if isinstance(samples, Batch):
        return samples.changed(**aliases(samples.columns)) if roles else samples
    rows = list(map(as_fields, samples))
    return [{**fields, **aliases(fields)} for fields in rows] if roles else rows


def column(samples: Sequence[Mapping[str, Any]], *names: str, nested: bool = True) -> Sequence[Any]:
    """Each sample's `lookup` of these names. Of a Batch, only the columns that may hold them are read."""
    if isinstance(samples, Batch):
        present = [samples.columns[name] for name in names if name in samples.columns]
        if present and not (isinstance(present[0], list) and any(value is None for value in present[0])):
            return present[0]
        wanted = [name for name in (*names, *_HOLDERS * nested) if name in samples.columns]
        if not wanted:
            return [None] * len(samples)
        if (
            not present
            and len(wanted) == 1
            and set(map(type, holders := samples.columns[wanted[0]])) == {dict}
        ):
            found = [inner.get(names[0]) for inner in holders]
            for name in names[1:]:
                found = [
                    inner.get(name) if own is None else own for own, inner in zip(found, holders, strict=True)
                ]
            return found
        samples = [
            dict(zip(wanted, row, strict=True)) for row in zip(*map(samples.columns.get, wanted), strict=True)
        ]  # type: ignore[arg-type]
    return [lookup(fields, *names) if nested else fields.get(names[0]) for fields in samples]


def _from_coco_objects(objects: list[Mapping[str, Any]]) -> dict[str, Any]:
    boxes = as_boxes([item["bbox"] for item in objects])
    return {
        "boxes": to_xyxy(boxes, "xywh"),
        "labels": [item.get("category_id") for item in objects],
        "iscrowd": [item.get("iscrowd", 0) for item in objects],
        "image_id": objects[0].get("image_id") if objects else None,
    }


def find_images(samples: Sequence[Mapping[str, Any]]) -> Sequence[Any]:
    if isinstance(samples, Batch) and len(samples):
        found = samples.columns[image_name(samples[0])]
        if not isinstance(found, list) or len(set(map(type, found))) == 1:
            return found
    return list(map(find_image, samples))


def find_image(fields: Mapping[str, Any]) -> Any:
    """The field "image" or else the sample's one image: encoded, PIL, an array or a tensor."""
    return fields[image_name(fields)]


def is_map_name(name: Any) -> bool:
    """Whether an image under this name is a label map."""
    return isinstance(name, str) and name.partition(".")[0] in _MAP_NAMES


def image_name(fields: Mapping[str, Any]) -> str:
    if fields.get("image") is not None:
        return "image"
    names = [name for name, value in fields.items() if type(value) is EncodedImage]
    names = names or [name for name, value in fields.items() if _may_be_image(name, value)]
    if len(photos := [name for name in names if not is_map_name(name)] or names) == 1:
        return photos[0]
    found = (
        f"several images ({_listed(names)})" if names else f"no image among its fields ({_listed(fields)})"
    )
    raise DataError(
        f"the sample has {found}", fix="put the image to use in the field 'image', with a transform"
    )


def check_turns(samples: Sequence[Mapping[str, Any]]) -> None:
    """Refuses targets on a photo with an EXIF orientation, unless its source has said which way up it is."""
    for row, image in enumerate(find_images(samples)):
        if type(image) is EncodedImage:
            is_unclear = image.exif is None and images.is_turned(image.data)
        else:
            is_unclear = type(image) is bytes and images.is_turned(image)
        if is_unclear:
            boxes = lookup(samples[row], "boxes")
            if boxes is None or len(as_boxes(boxes)):
                raise unclear_turn()


def unclear_turn(file: str | None = None) -> DataError:
    return DataError(
        "the photo has an EXIF orientation, so its targets may lie on it upright or as it is stored",
        file=file,
        fix="pass exif=True to the source, or to fd.EncodedImage, if they were drawn on the upright photo, "
        "as in CVAT, Label Studio, Roboflow and VIA; or exif=False for the stored pixels, as in COCO itself",
    )


def _listed(names: Any) -> str:
    return ", ".join(map(str, names))


def _may_be_image(name: str, value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return name in _IMAGE_FIELDS or (value.ndim == 3 and 3 in (value.shape[0], value.shape[2]))
    if isinstance(value, _BYTES):
        return name in _IMAGE_FIELDS or images.looks_like_image(memoryview(value))
    return isinstance(value, EncodedImage | Image.Image)


def as_pixels(image: Any) -> Any:
    """What `codecs.images` reads, without a copy where possible. Float images give float32 [H, W, C]."""
    if isinstance(image, EncodedImage):
        return images.upright(image.data) if image.exif else image.data
    if isinstance(image, np.ndarray):
        return _channels_last(image, likely_first=False)
    if isinstance(image, torch.Tensor):
        tensor = image.float() if image.is_floating_point() else image
        return _channels_last(tensor.numpy(force=True), likely_first=True)
    if isinstance(image, Image.Image):
        return images_pillow.loaded(image)
    if isinstance(image, _BYTES):
        return image
    if isinstance(image, Mapping) and isinstance(image.get("bytes"), _BYTES):  # Hugging Face's, undecoded
        return image["bytes"]
    raise DataError(
        f"the sample's image is a {type(image).__name__}",
        fix="give an fd.EncodedImage, a file's bytes, a PIL image, an array or a tensor",
    )


def _channels_last(array: np.ndarray, likely_first: bool) -> np.ndarray:
    if array.ndim == 2:
        array = array[:, :, None]
    elif (
        array.ndim == 3 and array.shape[0] in (1, 3, 4) and (likely_first or array.shape[2] not in (1, 3, 4))
    ):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        raise DataError(f"the image has shape {array.shape}", fix="give it 1, 3 or 4 channels, first or last")
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "f":
        return array.astype(np.float32, copy=False)
    if array.dtype.kind == "u" and array.itemsize == 2:
        return (array >> 8).astype(np.uint8)
    raise DataError(f"the image has dtype {array.dtype}", fix="convert it to uint8, uint16 or float")


def lookup(fields: Mapping[str, Any], *names: str) -> Any:
    """The first of these that the sample has, as a field or inside "json" or "target"; else None."""
    for name in names:
        if (value := fields.get(name)) is not None:
            return value
    for holder in _HOLDERS:
        inner = fields.get(holder)
        if type(inner) is dict:
            for name in names:
                if (value := inner.get(name)) is not None:
                    return value
    return None


def find_labels(samples: Sequence[Mapping[str, Any]], required: bool) -> list[Any]:
    """Each class as an int, or an array for soft and multiple labels. -1 where there is none to require."""
    labels = column(samples, "label", "cls")
    if isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "iu":
        return labels.tolist()
    return [
        label if type(label) is int else _as_label(label, samples, row, required)
        for row, label in enumerate(labels)
    ]


def _as_label(label: Any, samples: Sequence[Mapping[str, Any]], row: int, required: bool) -> Any:
    if label is None:
        if required:
            cause = f"the sample has no 'label' or 'cls' among its fields ({_listed(samples[row])})"
            raise DataError(cause, fix="add one with a transform; only predicting needs no labels")
        return -1
    try:
        if isinstance(label, str | bytes):
            return int(label)
        array = label.numpy(force=True) if isinstance(label, torch.Tensor) else np.asarray(label)
        if array.dtype.kind in "biu":
            return int(array.item()) if array.size == 1 else array.astype(np.int64)
        if array.dtype.kind == "f":
            return array.astype(np.float32)
    except ValueError:
        pass
    raise DataError(
        f"the label {label!r:.80} is not a number", fix="map names to class numbers with a transform"
    )


def stack_labels(labels: Sequence[Any]) -> torch.Tensor:
    try:
        stacked = np.array(labels)
    except ValueError:
        cause, fix = "the labels of one batch differ in shape", "give them one shape with a transform"
        raise misfits(list(map(np.shape, labels)), cause, fix) from None
    if stacked.dtype in (object, np.uint64):
        raise DataError("the label does not fit in 64 bits", fix="map it to a class number with a transform")
    return torch.from_numpy(stacked)


def misfits(kinds: Sequence[Any], cause: str, fix: str) -> Misfits:
    """Blames the samples whose kind is not the commonest in their batch. None fits any."""
    usual = Counter(kind for kind in kinds if kind is not None).most_common(1)[0][0]
    error = Misfits(cause, fix=fix)
    error.places, error.size = [at for at, kind in enumerate(kinds) if kind not in (None, usual)], len(kinds)
    return error


def find_objects(samples: Sequence[Mapping[str, Any]], required: bool) -> dict[str, Any]:
    """The columns of `BOX_FIELDS`, and "image_id" with -1 for a sample that has none."""
    boxes, labels, flags = (column(samples, name) for name in BOX_FIELDS)
    joined = _joined_lists(boxes, labels, flags) or _joined_one_by_one(
        samples, boxes, labels, flags, required
    )
    check_objects(max(joined[3]))
    offsets, ids = offsets_of(joined[3]), column(samples, "image_id")
    return {
        "boxes": Boxes(joined[0], offsets, need_centres=False),
        "labels": Ragged(joined[1], offsets),
        "iscrowd": Ragged(joined[2], offsets),
        "image_id": np.array(list(map(_image_id, ids, column(samples, KEY, nested=False)))),
    }


def _joined_lists(boxes: Sequence[Any], labels: Sequence[Any], flags: Sequence[Any]) -> _Joined | None:
    """JSON's lists, converted all at once. None for other forms, and where anything is wrong."""
    kinds = set(map(type, flags))
    if set(map(type, chain(boxes, labels))) != {list} or kinds not in ({list}, {type(None)}):
        return None
    counts = list(map(len, boxes))
    if any(list(map(len, lists)) != counts for lists in [labels, flags][: 1 + (list in kinds)]):
        return None
    rows = list(chain.from_iterable(boxes))
    numbers = list(chain.from_iterable(chain(labels, flags if list in kinds else [[0] * len(rows)])))
    if set(map(type, rows)) != {list} or set(map(len, rows)) != {4} or set(map(type, numbers)) != {int}:
        return None
    try:
        corners = np.fromiter(chain.from_iterable(rows), np.float32, 4 * len(rows))
        whole = np.array(numbers, np.int64)
    except (TypeError, ValueError, OverflowError):
        return None
    return corners.reshape(-1, 4), whole[: len(rows)], whole[len(rows) :], counts


def _joined_one_by_one(
    samples: Sequence[Mapping[str, Any]],
    boxes: Sequence[Any],
    labels: Sequence[Any],
    flags: Sequence[Any],
    required: bool,
) -> _Joined:
    found = []
    for row, own in enumerate(zip(boxes, labels, flags, strict=True)):
        if own[0] is None and required:
            cause = f"the sample has no 'boxes' among its fields ({_listed(samples[row])})"
            raise DataError(cause, fix=f"{ADAPT}; an image without objects needs an empty list")
        found.append(_annotations(*own, required))
    boxes, labels, flags = zip(*found, strict=True)
    flags = [np.zeros_like(other) if own is None else own for own, other in zip(flags, labels, strict=True)]
    return np.concatenate(boxes), np.concatenate(labels), np.concatenate(flags), list(map(len, labels))


def _annotations(boxes: Any, labels: Any, iscrowd: Any, required: bool) -> tuple[Any, Any, Any]:
    if boxes is None:
        return _NO_BOXES, _NO_LABELS, None
    boxes = as_boxes(boxes)
    if labels is None and len(boxes) and required:
        raise DataError("the sample has 'boxes' but no 'labels'", fix=ADAPT)
    labels = np.full(len(boxes), -1) if labels is None else as_integers(labels, "labels", len(boxes))
    return boxes, labels, None if iscrowd is None else as_integers(iscrowd, "iscrowd", len(boxes))


def boxes_inside(batch: Batch) -> Batch:
    """The batch with its boxes cut at their images' edges, and without those that then have no area."""
    boxes = batch.columns["boxes"]
    check_boxes(boxes.values)
    limits = batch.columns["image"].sizes().astype(np.float32).repeat(boxes.counts(), 0)[:, None]
    corners = np.minimum(np.maximum(boxes.values.reshape(-1, 2, 2), 0), limits)
    clipped = replace(boxes, values=corners.reshape(-1, 4))
    return batch.changed(boxes=clipped).keeping_boxes(clipped.have_area())


def _image_id(value: Any, key: Any) -> int:
    if value is None:
        value = str(key).rpartition("/")[2]
    elif type(value) is not int and isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.item() if np.prod(value.shape) == 1 else -1
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 19:
        return int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, int) and abs(value) < 1 << 63 else -1
