"""How a sample's label map is found and read: the class of each pixel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.codecs import images, images_pillow
from flash_data.core.image import EncodedImage
from flash_data.errors import DataError
from flash_data.support.optional import is_instance
from flash_data.vision import inputs

_PHOTOS = ("image", "img", "jpg", "jpeg", "webp")


def candidates(fields: Mapping[str, Any]) -> list[str]:
    """The fields that are label maps by their type or name. A PNG beside a photo is one too."""
    has_photo = any(name in fields for name in _PHOTOS)
    has_boxes = inputs.lookup(fields, "boxes") is not None
    return [
        name
        for name, value in fields.items()
        if (is_instance(value, "torchvision.tv_tensors", "Mask") and not (name == "masks" and has_boxes))
        or ((inputs.is_map_name(name) or (name in ("png", "npy") and has_photo)) and _is_picture(value))
    ]


def _is_picture(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim in (2, 3)
    if isinstance(value, Mapping):
        value = value.get("bytes")
    if isinstance(value, bytes):
        return images.looks_like_image(value)
    return isinstance(value, EncodedImage | Image.Image)


def find_name(fields: Mapping[str, Any], given: str | None, required: bool) -> str | None:
    """The field of the sample's label map. In shards and after `prepare` a `given` name may have changed."""
    if given is None:
        names = candidates(fields)
        names = [name for name in names if str(name).partition(".")[0] == inputs.LABEL_MAP] or names
    else:
        names = [given] if given in fields else [n for n in fields if str(n).rpartition(".")[0] == given]
    if len(names) == 1 or not (names or required):
        return names[0] if names else None
    found = "several label maps" if names else "no label map" if given is None else f"no field {given!r}"
    raise DataError(
        f"the sample has {found} among its fields ({', '.join(map(str, names or fields))})",
        fix="name the label map's field, as in Segmentation(mask=...); only predicting needs none",
    )


def stored_values(value: Any) -> np.ndarray:
    """An array of the numbers themselves, whatever colours a palette gives them."""
    if isinstance(value, EncodedImage):
        return images_pillow.stored_values(value.data, exif=bool(value.exif))
    if isinstance(value, Mapping):  # Hugging Face's, undecoded
        value = value.get("bytes")
    if isinstance(value, bytes | memoryview | Image.Image):
        return images_pillow.stored_values(value)
    try:
        return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    except ValueError:
        raise DataError("the label map's rows differ in length", fix="give a class for each pixel") from None


def as_planes(value: Any, width: int, height: int) -> np.ndarray | None:
    """[H, W] or [C, H, W], or None if it has another size."""
    values = stored_values(value)
    values = values.transpose(2, 0, 1) if is_channels_last(values, width, height) else values
    return values if values.shape[-2:] == (height, width) else None


def is_channels_last(values: np.ndarray, width: int, height: int) -> bool:
    return values.ndim == 3 and values.shape[:2] == (height, width) != values.shape[1:]


def as_ids(value: Any, width: int, height: int, ignore_index: int) -> np.ndarray:
    """uint8 [H, W], or int32 where the file's type or `ignore_index` needs that."""
    ids = as_planes(value, width, height)
    if ids is None:
        cause = f"the label map has the shape {stored_values(value).shape}, and its image {(height, width)}"
        raise DataError(cause, fix="give them one size, and resize the map by nearest neighbour")
    if ids.ndim == 3:
        colors = ids[:-1] if len(ids) in (2, 4) and ids[-1].min() == 255 else ids  # less an opaque alpha
        if len(colors) > 1 and (colors[1:] != colors[0]).any():
            fix = "save it as a palette or grey PNG, or map its colours to class numbers with a transform"
            raise DataError("the label map holds colours, not class numbers", fix=fix)
        ids = ids[0]
    if (
        ids.ndim != 2
        or ids.dtype.kind not in "biuf"
        or (ids.dtype.kind == "f" and (ids != np.rint(ids)).any())
    ):
        raise DataError("the label map is not a whole number for each pixel", fix="do not scale or blend it")
    if not np.can_cast(ids.dtype, np.int32) and max(-float(ids.min()), float(ids.max())) >= 1 << 31:
        raise DataError("the label map's numbers do not fit in 32 bits", fix="map them to class numbers")
    small = ids.dtype in (np.uint8, np.bool_) and 0 <= ignore_index <= 255
    return np.ascontiguousarray(ids, np.uint8 if small else np.int32)
