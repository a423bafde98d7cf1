"""How a sample's photos and label maps are found and read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from flash_data.augment.pictures import Pictures
from flash_data.codecs import images, images_pillow
from flash_data.core.batch import Batch
from flash_data.core.fields import USUAL_NAMES, Fields, is_named_as, listed, lookup
from flash_data.core.image import EncodedImage, shown, turn_of
from flash_data.errors import DataError
from flash_data.support.optional import is_instance

_BYTES = (bytes, bytearray, memoryview)
_USUAL_BANDS = (1, 3, 4)
_LOSSLESS = ("png", "npy")  # beside a photo, such a member of a shard is its label map


def find_images(samples: Sequence[Fields], roles: Mapping[str, str]) -> Sequence[Any]:
    """Each sample's photo, as it is stored."""
    if isinstance(samples, Batch) and len(samples):
        found = samples.columns[image_name(samples[0], roles)]
        if not isinstance(found, list) or len(set(map(type, found))) == 1:
            return found
    return [fields[image_name(fields, roles)] for fields in samples]


def image_name(fields: Fields, roles: Mapping[str, str]) -> str:
    """The field "image", or the one with that role, or else that of the sample's one photo."""
    names = photo_names(fields, roles)
    if len(names) == 1:
        return names[0]
    found = f"several images ({listed(names)})" if names else f"no image among its fields ({listed(fields)})"
    raise DataError(
        f"the sample has {found}",
        fix="put the image to use in the field 'image', with a transform; for a table of images' names, "
        "use fd.vision.ImageList",
    )


def photo_names(fields: Fields, roles: Mapping[str, str]) -> list[str]:
    """The fields that have an equal claim to be the sample's photo."""
    if fields.get("image") is not None:
        return ["image"]
    if stated := [name for name, role in roles.items() if role == "image" and name in fields]:
        return stated
    names = [name for name, value in fields.items() if type(value) is EncodedImage]
    if len(names) == 1 and names[0] in ("jpg", "jpeg"):
        return names
    maps = map_names(fields, roles)
    names = [name for name in names if name not in maps]
    others = [name for name, value in fields.items() if _may_be_photo(name, value)]
    others = others or [name for name, value in fields.items() if _has_usual_bands(value)]
    return names or [name for name in others if name not in maps] or others


def _has_usual_bands(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | torch.Tensor)
    return is_array and value.ndim == 3 and any(side in _USUAL_BANDS for side in value.shape[::2])


def _may_be_photo(name: str, value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return name in USUAL_NAMES["image"] or (value.ndim == 3 and 3 in (value.shape[0], value.shape[2]))
    return is_picture(value) or (isinstance(value, _BYTES) and name in USUAL_NAMES["image"])


def is_picture(value: Any) -> bool:
    """Whether it is an image file, a PIL image, or an array that could be one."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim in (2, 3)
    if isinstance(value, Mapping):  # Hugging Face's, undecoded
        value = value.get("bytes")
    if isinstance(value, _BYTES):
        return images.looks_like_image(memoryview(value))
    return isinstance(value, EncodedImage | Image.Image)


def pictures_of(photos: Sequence[Any]) -> Pictures:
    """The column of these photos. Those on a GPU, as from DALI, stay there."""
    if isinstance(photos[0], torch.Tensor) and not photos[0].is_cpu:
        return Pictures.shown(list(photos))
    return Pictures.of([photo.data if _is_upright_jpeg(photo) else as_pixels(photo) for photo in photos])


def _is_upright_jpeg(photo: Any) -> bool:
    """Most photos are, and then need none of the calls that `as_pixels` makes."""
    return type(photo) is EncodedImage and images.is_jpeg(photo.data) and turn_of(photo) == 1


def size_of(photo: Any) -> np.ndarray:
    """Its width and height."""
    return images.sizes([as_pixels(photo)])[0]


def as_pixels(image: Any) -> Any:
    """What `codecs.images` reads, without a copy where possible. An array keeps its bands, as [H, W, C]."""
    if isinstance(image, EncodedImage):
        return as_pixels(image.decode("raw")) if images.has_further_bands(image.data) else shown(image)
    if isinstance(image, np.ndarray):
        return _channels_last(image, likely_first=False)
    if isinstance(image, torch.Tensor):
        if image.dtype == torch.uint8 and image.ndim == 3 and image.shape[0] == 3:  # as a cache holds it
            return image.numpy(force=True).transpose(1, 2, 0)
        tensor = image.float() if image.is_floating_point() else image
        return _channels_last(tensor.numpy(force=True), likely_first=True)
    if isinstance(image, Image.Image):
        return images_pillow.loaded(image)
    if isinstance(image, _BYTES):
        return as_pixels(EncodedImage(bytes(image) if isinstance(image, bytearray) else image))
    if isinstance(image, Mapping) and isinstance(image.get("bytes"), _BYTES):  # Hugging Face's, undecoded
        return as_pixels(image["bytes"])
    raise DataError(
        f"the sample's image is a {type(image).__name__}",
        fix="give an fd.EncodedImage, a file's bytes, a PIL image, an array or a tensor",
    )


def deep_values(image: Any) -> np.ndarray | torch.Tensor | None:
    """The numbers of a picture that is neither uint8 nor float32. Those of a file are a tensor [C, H, W]."""
    if isinstance(image, EncodedImage) and not images.is_jpeg(image.data) and image.dtype != np.uint8:
        return image.decode("raw")
    if isinstance(image, np.ndarray) and image.dtype not in (np.uint8, np.float32):
        return image
    if isinstance(image, torch.Tensor) and image.dtype not in (torch.uint8, torch.float32):
        return image
    return None


def as_floats(values: np.ndarray | torch.Tensor) -> np.ndarray | torch.Tensor:
    return values.float() if isinstance(values, torch.Tensor) else values.astype(np.float32)


def in_type_of(given: np.ndarray | torch.Tensor, floats: Any) -> Any:
    """The floats as numbers of the same type. Whole ones are rounded, and stay within their range."""
    if isinstance(given, torch.Tensor) and given.is_floating_point():
        return floats.to(given.dtype)
    values, kind = np.asarray(floats), np.asarray(given).dtype
    if kind.kind in "iu":
        values = np.rint(values).clip(np.iinfo(kind).min, np.iinfo(kind).max)
    return values.astype(kind) if isinstance(given, np.ndarray) else torch.from_numpy(values.astype(kind))


def is_channels_first(shape: Sequence[int], likely_first: bool) -> bool:
    """Where the shape leaves it open, a tensor's channels come first and an array's last."""
    if shape[0] in _USUAL_BANDS:
        return likely_first or shape[2] not in _USUAL_BANDS
    return likely_first and shape[2] not in _USUAL_BANDS


def _channels_last(array: np.ndarray, likely_first: bool) -> np.ndarray:
    is_first = array.ndim == 3 and is_channels_first(array.shape, likely_first)
    if array.ndim == 2:
        array = array[:, :, None]
    elif is_first:
        array = array.transpose(1, 2, 0)
    elif array.ndim != 3 or array.shape[2] not in _USUAL_BANDS:
        fix = "give it 1, 3 or 4 channels, first or last; or give a tensor [bands, H, W]"
        raise DataError(f"the image has shape {array.shape}", fix=fix)
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "f":
        return array.astype(np.float32, copy=False)
    if array.dtype.kind == "u" and array.itemsize == 2 and array.shape[2] in (1, 3):
        return (array >> 8).astype(np.uint8)
    cause = f"the image has dtype {array.dtype} and {array.shape[2]} bands"
    raise DataError(cause, fix="convert it to uint8 or float")


def map_names(fields: Fields, roles: Mapping[str, str]) -> list[str]:
    """The fields that may be label maps, by their role, type or name. A PNG beside a photo may be one."""
    has_photo = any(name in fields for name in USUAL_NAMES["image"] if name not in _LOSSLESS)
    return [
        name
        for name, value in fields.items()
        if is_surely_map(name, fields, roles)
        or ((is_named_as("target", name) or (has_photo and name in _LOSSLESS)) and is_picture(value))
    ]


def is_surely_map(name: str, fields: Fields, roles: Mapping[str, str]) -> bool:
    """Whether the field is a label map, whatever colours it has."""
    if is_instance(fields[name], "torchvision.tv_tensors", "Mask"):
        return name != "masks" or lookup(fields, "boxes") is None
    is_stated = "mask" in (roles.get(name), roles.get(str(name).rpartition(".")[0]))
    return (is_stated or is_named_as("mask", name)) and is_picture(fields[name])


def map_name(fields: Fields, given: str | None, required: bool) -> str | None:
    """The field of the sample's label map. In shards and after `prepare` a `given` name may have changed."""
    if given is None:
        names = map_names(fields, {})
        names = [name for name in names if str(name).partition(".")[0] == "mask"] or names
    else:
        names = [given] if given in fields else [n for n in fields if str(n).rpartition(".")[0] == given]
    if len(names) == 1 or not (names or required):
        return names[0] if names else None
    found = "several label maps" if names else "no label map" if given is None else f"no field {given!r}"
    raise DataError(
        f"the sample has {found} among its fields ({listed(names or fields)})",
        fix="name the label map's field, as in Segmentation(mask=...); only predicting needs none",
    )


def stored_values(value: Any) -> np.ndarray:
    """An array of the numbers themselves, whatever colours a palette gives them."""
    if isinstance(value, EncodedImage):
        return images_pillow.stored_values(value.data, turn_of(value))
    if isinstance(value, Mapping):  # Hugging Face's, undecoded
        value = value.get("bytes")
    if isinstance(value, bytes | memoryview):
        return stored_values(EncodedImage(value))
    if isinstance(value, Image.Image):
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
    is_whole = ids.dtype.kind in "biu" or (ids.dtype.kind == "f" and (ids == np.rint(ids)).all())
    if ids.ndim != 2 or not is_whole:
        raise DataError("the label map is not a whole number for each pixel", fix="do not scale or blend it")
    if not np.can_cast(ids.dtype, np.int32) and max(-float(ids.min()), float(ids.max())) >= 1 << 31:
        raise DataError("the label map's numbers do not fit in 32 bits", fix="map them to class numbers")
    small = ids.dtype in (np.uint8, np.bool_) and 0 <= ignore_index <= 255
    return np.ascontiguousarray(ids, np.uint8 if small else np.int32)
