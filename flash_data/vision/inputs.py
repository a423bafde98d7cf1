"""How the vision tasks find a sample's image, label and boxes."""

from __future__ import annotations

import logging
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from flash_data.codecs import images, images_pillow
from flash_data.core.image import EncodedImage
from flash_data.errors import DataError

KEY = "__key__"
_IMAGE_FIELDS = ("image", "img", "pixel_values", "jpg", "jpeg", "png", "webp")
_BYTES = (bytes, bytearray, memoryview)
_PLAIN = frozenset({list, np.ndarray})  # asking whether something is a tensor is slow
_NO_BOXES = np.zeros((0, 4), np.float32)
_NO_LABELS = np.zeros(0, np.int64)
_warned_folders: set[str] = set()
_ADAPT = "adapt the samples with fd.vision.ReadBoxes or your own transform"


class Annotations(NamedTuple):
    """One image's float32 [n, 4] xyxy boxes, int64 [n] labels and crowd flags, and its id or -1."""

    boxes: np.ndarray
    labels: np.ndarray
    iscrowd: np.ndarray | None
    image_id: int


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


def _from_coco_objects(objects: list[Mapping[str, Any]]) -> dict[str, Any]:
    boxes = as_boxes([item["bbox"] for item in objects])
    return {
        "boxes": to_xyxy(boxes, "xywh"),
        "labels": [item.get("category_id") for item in objects],
        "iscrowd": [item.get("iscrowd", 0) for item in objects],
        "image_id": objects[0].get("image_id") if objects else None,
    }


def find_image(fields: Mapping[str, Any]) -> Any:
    """The field "image" or else the sample's one image: encoded, PIL, an array or a tensor."""
    if (image := fields.get("image")) is not None:
        return image
    names = [name for name, value in fields.items() if type(value) is EncodedImage]
    names = names or [name for name, value in fields.items() if _may_be_image(name, value)]
    if len(names) == 1:
        return fields[names[0]]
    found = (
        f"several images ({_listed(names)})" if names else f"no image among its fields ({_listed(fields)})"
    )
    raise DataError(
        f"the sample has {found}", fix="put the image to use in the field 'image', with a transform"
    )


def warn_if_turned(image: EncodedImage, file: str | None, key: Any) -> None:
    """Boxes do not say whether they were drawn on the stored pixels or on the upright photo."""
    if (
        not image.exif
        and (folder := posixpath.dirname(file or "")) not in _warned_folders
        and images.is_turned(image.data)
    ):
        _warned_folders.add(folder)
        logging.getLogger("flash_data").warning(
            "%s has an EXIF orientation, and its boxes are taken to lie on the stored pixels. CVAT, Label "
            "Studio, Roboflow and VIA draw on the upright photo: for those, pass exif=True to the source.",
            " ".join(str(part) for part in (file, key) if part is not None) or "An image",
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
    for holder in ("json", "target"):
        inner = fields.get(holder)
        if type(inner) is dict:
            for name in names:
                if (value := inner.get(name)) is not None:
                    return value
    return None


def find_label(fields: Mapping[str, Any], required: bool = True) -> Any:
    """The class as an int, or an array for soft and multiple labels. -1 where there is none to require."""
    label = lookup(fields, "label", "cls")
    if type(label) is int:
        return label
    if label is None:
        if required:
            cause = f"the sample has no 'label' or 'cls' among its fields ({_listed(fields)})"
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
    except ValueError as error:
        raise ValueError(
            "The labels of one batch differ in shape. Give them one shape with a transform."
        ) from error
    if stacked.dtype == object:
        raise DataError("the label does not fit in 64 bits", fix="map it to a class number with a transform")
    return torch.from_numpy(stacked)


def find_annotations(fields: Mapping[str, Any], required: bool = True) -> Annotations:
    """A sample's boxes, which may be its own arrays: do not write to them."""
    boxes, labels, iscrowd = lookup(fields, "boxes"), lookup(fields, "labels"), lookup(fields, "iscrowd")
    image_id = _image_id(fields)
    if boxes is None:
        if required:
            fix = f"{_ADAPT}; an image without objects needs an empty list"
            raise DataError(f"the sample has no 'boxes' among its fields ({_listed(fields)})", fix=fix)
        return Annotations(_NO_BOXES, _NO_LABELS, None, image_id)
    boxes = as_boxes(boxes)
    if labels is None and len(boxes) and required:
        raise DataError("the sample has 'boxes' but no 'labels'", fix=_ADAPT)
    labels = np.full(len(boxes), -1) if labels is None else as_integers(labels, "labels", len(boxes))
    iscrowd = None if iscrowd is None else as_integers(iscrowd, "iscrowd", len(boxes))
    return Annotations(boxes, labels, iscrowd, image_id)


def _image_id(fields: Mapping[str, Any]) -> int:
    value = lookup(fields, "image_id")
    if value is None:
        value = str(fields.get(KEY, "")).rpartition("/")[2]
    elif type(value) is not int and isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.item() if np.prod(value.shape) == 1 else -1
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 19:
        return int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, int) and abs(value) < 1 << 63 else -1


def as_boxes(value: Any) -> np.ndarray:
    """float32 [n, 4]. torchvision's BoundingBoxes are converted from their own format to xyxy."""
    box_format = "xyxy"
    if type(value) not in _PLAIN and isinstance(value, torch.Tensor):
        box_format = value.format.value.lower() if hasattr(value, "canvas_size") else box_format  # type: ignore[attr-defined]
        value = value.numpy(force=True)
    try:
        boxes = np.asarray(value, np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"the boxes are not rows of four numbers: {value!r:.80}", fix=_ADAPT) from error
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        if boxes.size and boxes.shape != (4,):
            raise DataError(f"the boxes have shape {boxes.shape}, not (n, 4)", fix=_ADAPT)
        boxes = boxes.reshape(-1, 4)
    return to_xyxy(boxes, box_format)


def to_xyxy(boxes: np.ndarray, box_format: str) -> np.ndarray:
    if box_format == "xyxy":
        return boxes
    if box_format == "yxyx":
        return boxes[:, [1, 0, 3, 2]]
    low = boxes[:, :2] - boxes[:, 2:] / 2 if box_format == "cxcywh" else boxes[:, :2]
    return np.concatenate([low, low + boxes[:, 2:]], 1)


def as_integers(value: Any, name: str, count: int) -> np.ndarray:
    """int64 [count]: one value for each box."""
    try:
        is_tensor = type(value) not in _PLAIN and isinstance(value, torch.Tensor)
        array = value.numpy(force=True) if is_tensor else np.asarray(value)
    except ValueError:
        array = np.array(None)
    if array.dtype != np.int64:
        kind = array.dtype.kind
        if not (
            kind in "biu" or (kind == "f" and np.isfinite(array).all() and (array == np.rint(array)).all())
        ):
            fix = "map them to class numbers with a transform"
            raise DataError(f"'{name}' are not whole numbers: {value!r:.80}", fix=fix)
        array = array.astype(np.int64)
    if array.size != count:
        fix = "give one for each box; a transform that drops boxes must drop these too"
        raise DataError(f"the sample has {count} boxes but {array.size} '{name}'", fix=fix)
    return array if array.ndim == 1 else array.reshape(-1)


def check_boxes(boxes: np.ndarray) -> None:
    """Refuse what cannot be xyxy. Works on a whole batch's boxes at once."""
    good = np.isfinite(boxes).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1)
    if not good.all():
        raise DataError(
            f"the box {boxes[good.argmin()].tolist()} is not (left, top, right, bottom)",
            fix='correct it; for (x, y, w, h) use fd.vision.ReadBoxes("boxes", "labels", format="xywh")',
        )
