"""What `Detection` reads, from the features of TFDS and of TensorFlow's Object Detection API."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from flash_data.codecs import images_pillow
from flash_data.codecs.images import image_size
from flash_data.core.image import EncodedImage, has_unclear_turn, shown, unclear_turn
from flash_data.errors import DataError

API = "image/object/"
# In Open Images, "objects/" has the labels of the whole image and no boxes.
GROUPS = ("objects/", "bobjects/", "panoptic_objects/", "faces/", API)
_LABELS = ("label", "type", "class/label")
_IGNORED = ("is_crowd", "is_group_of", "group_of", "is_difficult", "difficult", "invalid")
_MASKS = ("mask", "segmentation")
_OF_ANY_IMAGE = re.compile(r"image/(encoded|format|filename|height|width|channels|source_id|key/sha256)")
_OF_OBJECTS = re.compile(r"box|object|[xy]_?min")
_LISTS = (np.ndarray, list)
_MOST_SHARE = 4  # boxes may hang over the edge
_AGAIN = "write the record again"


def objects_in(sample: dict[str, Any], first: int, ids: Mapping[bytes, int], masks: bool) -> dict[str, Any]:
    """The fields to add. There are none unless the features follow a convention.

    Args:
        first: The stored label of class 0.
        ids: The label map's, by name.
        masks: Decode each object's mask too.
    """
    if "image/class/synset" in sample and f"{API}class/label" not in sample:
        return {}  # few of ImageNet's objects have a box
    image = sample.get("image", sample.get("image/encoded"))
    if not isinstance(image, EncodedImage) or "boxes" in sample:
        return {}
    group = next((group for group in GROUPS if f"{group}bbox" in sample), API)
    if group == API and f"{API}bbox/xmin" not in sample and not _is_background(sample, bool(ids)):
        return {}
    own = {name.removeprefix(group): value for name, value in sample.items() if name.startswith(group)}
    shares = _shares(own)
    if shares.max(initial=0) > _MOST_SHARE:
        return {}  # pixels, against the convention: ReadBoxes or a map must say so
    size = np.array(image_size(shown(image)) * 2, np.float32)
    found: dict[str, Any] = {"boxes": shares * size}
    if "labels" in sample:  # as in TFDS's voc, where they are the classes that the image shows
        found["image/labels"] = sample["labels"]
    if (labels := _labels(own, len(shares), ids)) is not None:
        found["labels"] = labels - first
    elif group == "faces/":
        found["labels"] = np.zeros(len(shares), np.int64)
    elif own.keys() == {"bbox"} and isinstance(sample.get("label"), int):  # each dog is of the image's breed
        found["labels"] = np.full(len(shares), sample["label"])
    else:
        return {}
    if len(shares) and has_unclear_turn(image):
        raise unclear_turn()
    found["iscrowd"] = sample.get("iscrowd", _crowds(own, len(shares)))
    image_id = sample.get("image_id", sample.get("image/source_id", sample.get("image/id")))
    if image_id is not None:
        found["image_id"] = image_id.decode(errors="replace") if isinstance(image_id, bytes) else image_id
    if masks:
        found["masks"] = _masks(own, len(shares), image)
    return found


def _is_background(sample: dict[str, Any], has_label_map: bool) -> bool:
    """Writers may leave out empty lists. But boxes under unknown names must not pass for no boxes."""
    filled = (name for name, value in sample.items() if not isinstance(value, _LISTS) or len(value))
    if has_label_map:
        return not any(map(_OF_OBJECTS.search, filled))
    return all(map(_OF_ANY_IMAGE.fullmatch, filled))


def _shares(own: dict[str, Any]) -> np.ndarray:
    """[n, 4]: left, top, right and bottom, as shares of the image."""
    try:
        if "bbox" not in own:
            sides = [own.get(f"bbox/{side}", ()) for side in ("xmin", "ymin", "xmax", "ymax")]
            return np.array(sides, np.float32).T
        top, left, bottom, right = np.asarray(own["bbox"], np.float32).reshape(-1, 4).T
    except ValueError:
        raise DataError("its boxes are not rows of four numbers", fix=_AGAIN) from None
    if "rotation_y" in own:  # TFDS's kitti measures from the image's bottom
        top, bottom = 1 - bottom, 1 - top
    return np.stack([left, top, right, bottom], 1)


def _labels(own: dict[str, Any], count: int, ids: Mapping[bytes, int]) -> np.ndarray | None:
    """Names come before numbers, as in the API. VoTT's numbers are one less than its label map's."""
    names = own.get("class/text", ())
    if len(names) == count and all(name in ids for name in names):
        return np.array([ids[name] for name in names], np.int64)
    stored = next((own[name] for name in _LABELS if name in own), None)
    return stored.astype(np.int64) if isinstance(stored, np.ndarray) else None


def _crowds(own: dict[str, Any], count: int) -> np.ndarray:
    """1 for the objects that evaluation ignores. Open Images has -1 for "unknown"."""
    crowds = np.zeros(count, np.int64)
    for name in _IGNORED:
        if isinstance(flags := own.get(name), np.ndarray) and flags.max(initial=0) > 0:
            if len(flags) != count:
                raise DataError(f"it has {count} boxes but {len(flags)} values of {name!r}", fix=_AGAIN)
            crowds |= flags > 0
    return crowds


def _masks(own: dict[str, Any], count: int, image: EncodedImage) -> np.ndarray:
    """uint8 [n, H, W], from a PNG for each object or from all their pixels as numbers."""
    stored: Any = next((own[name] for name in _MASKS if name in own), [])
    shape = image.height, image.width
    if isinstance(stored, list):
        found = [images_pillow.stored_values(png) for png in stored if png]  # Datumaro has b"" for none
    else:
        found = list(stored.reshape(-1, *shape)) if stored.size == count * shape[0] * shape[1] else []
    if len(found) != count or any(mask.shape != shape for mask in found):
        cause = f"not each of its {count} objects has a mask of one channel and of its image's size"
        raise DataError(cause, fix="leave out masks=True, or export the data with a mask for each object")
    return np.array([mask > 0 for mask in found], np.uint8).reshape(count, *shape)
