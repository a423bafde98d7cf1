"""The kinds of value that can be packed, and how each is stored and read back."""

from __future__ import annotations

import io
import json
import math
import operator
import os
import struct
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from flash_data.augment.images import as_pixels
from flash_data.codecs import images, images_pillow
from flash_data.codecs.stored import (
    ENCODED,
    ENCODED_UNDECIDED,
    ENCODED_WITH_EXIF,
    MOST_DIMENSIONS,
    RAW,
    Spec,
    Stored,
)
from flash_data.codecs.text import MAX_JSON_DEPTH, parse_json
from flash_data.core.image import EncodedImage, shown, turn_of
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.pack.arrow_store import Value
from flash_data.pack.beton import LONGEST_SIDE
from flash_data.support.randomness import key_of

_INT, _FLOAT = struct.Struct("<q"), struct.Struct("<d")
Shape = int | Sequence[int | None] | None
_EXIF_BY_MODE = {ENCODED: False, ENCODED_WITH_EXIF: True, ENCODED_UNDECIDED: None}
_MODES = ("original", "jpg", "raw", "smart", "proportion")
_PNG_MODES = ("1", "L", "LA", "P", "RGBA", "I;16")
_SMART_THRESHOLD = 3 * 256 * 256
_LONGEST_JPEG_SIDE = 65500
_STACKED_UP_TO = 1 << 15


class Field:
    """A kind of value, and how it is stored."""

    def stored_spec(self) -> Spec:
        raise NotImplementedError

    def to_value(self, value: Any, seed: int) -> Value:
        """Raises DataError if the value does not fit. `seed` tells samples apart."""
        raise NotImplementedError

    def from_stored(self, stored: Stored) -> Any:
        """A column of a Batch."""
        raise NotImplementedError


@dataclass(frozen=True)
class IntField(Field):
    """A signed 64-bit integer. It is read as an `int`."""

    def stored_spec(self) -> Spec:
        return Spec("int")

    def to_value(self, value: Any, seed: int) -> Value:
        number = value if type(value) is int else _scalar(value)
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        if not isinstance(number, int) or not -(2**63) <= number < 2**63:
            raise _misfit(value, "a whole number of 64 bits")
        return (), _INT.pack(number)

    def from_stored(self, stored: Stored) -> Any:
        return stored.data.view("<i8")[:, 0].tolist()


@dataclass(frozen=True)
class FloatField(Field):
    """A 64-bit floating-point number. It is read as a `float`."""

    def stored_spec(self) -> Spec:
        return Spec("float")

    def to_value(self, value: Any, seed: int) -> Value:
        number = value if type(value) is float else _scalar(value)
        if not isinstance(number, float) and not (isinstance(number, int) and abs(number) <= 2**53):
            raise _misfit(value, "a number that a 64-bit float holds")
        return (), _FLOAT.pack(number)

    def from_stored(self, stored: Stored) -> Any:
        return stored.data.view("<f8")[:, 0].tolist()


@dataclass(frozen=True)
class BytesField(Field):
    """Any number of bytes, given as `bytes` or a flat uint8 array. They are read as `bytes`."""

    def stored_spec(self) -> Spec:
        return Spec("bytes")

    def to_value(self, value: Any, seed: int) -> Value:
        if isinstance(value, EncodedImage):
            value = value.data
        elif isinstance(value, torch.Tensor) and value.dtype == torch.uint8:
            value = value.numpy(force=True)
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1:
            return (), value.tobytes()
        if not isinstance(value, bytes | bytearray | memoryview):
            raise _misfit(value, "bytes or a flat uint8 array")
        return (), bytes(value)

    def from_stored(self, stored: Stored) -> Any:
        return list(map(bytes, stored.data))


@dataclass(frozen=True)
class JSONField(Field):
    """Text, or anything else that JSON holds. Tuples, arrays and tensors are read as lists, keys as text."""

    def stored_spec(self) -> Spec:
        return Spec("json")

    def to_value(self, value: Any, seed: int) -> Value:
        return (), as_json(value)

    def from_stored(self, stored: Stored) -> Any:
        try:
            return [parse_json(str(text, "utf-8")) for text in stored.data]
        except UnicodeDecodeError:
            raise DataError("its JSON is not UTF-8") from None


def _misfit(
    value: Any, wanted: str, fix: str = "correct the sample, or choose another field type"
) -> DataError:
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
        found = f"a {str(value.dtype).removeprefix('torch.')} array of shape {tuple(value.shape)}"
    else:
        found = "a huge int" if isinstance(value, int) and value.bit_length() > 200 else f"{value!r:.60}"
    return DataError(f"it takes {wanted}, not {found}", fix=fix)


def _scalar(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor) and all(n == 1 for n in value.shape):
        return value.item()
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _plain_but_no_array(value: Any) -> Any:
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
        raise DataError(
            "it holds an array, which would be read back as a list",
            fix="map each array to a field of its own or to a list, or pass `fields` with a JSONField for it",
        )
    return _plain(value)


_JSON = json.JSONEncoder(separators=(",", ":"), default=_plain)
_JSON_WITHOUT_ARRAYS = json.JSONEncoder(separators=(",", ":"), default=_plain_but_no_array)


def as_json(value: object, *, arrays: bool = True) -> bytes:
    try:
        text = (_JSON if arrays else _JSON_WITHOUT_ARRAYS).encode(value).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(
            f"it cannot be written as JSON: {error}", fix="give each part its own field"
        ) from None
    if text.count(b"[") + text.count(b"{") > MAX_JSON_DEPTH:
        parse_json(text.decode())  # refuses what could not be read again
    return text


class NDArrayField(Field):
    """A NumPy array. Values of another type are taken only where converting them changes nothing.

    Args:
        dtype: Any NumPy type that holds no Python objects. Structured types, as for events, are fine.
        shape: None or -1 marks a dimension that varies between samples, as in `(None, 4)` for boxes.
    """

    def __init__(self, dtype: Any, shape: Shape) -> None:
        self.dtype = np.dtype(dtype)
        if self.dtype.hasobject or self.dtype.subdtype or not self.dtype.itemsize:
            raise ValueError(
                f"An array field cannot hold {self.dtype}. Use a JSONField for objects and text."
            )
        self._store("ndarray", self.dtype, shape, None)

    def _store(self, kind: str, dtype: np.dtype, shape: Shape, bits_of: str | None) -> None:
        sides = shape if isinstance(shape, Sequence | np.ndarray) else [shape]
        self.shape = tuple(None if side is None or side == -1 else operator.index(side) for side in sides)
        if len(self.shape) > MOST_DIMENSIONS or any(side is not None and side < 0 for side in self.shape):
            raise ValueError(f"{shape} is not a shape. Mark a dimension that varies with None.")
        self._stored = Spec(kind, dtype, self.shape, bits_of)
        self._varies = None in self.shape

    def __repr__(self) -> str:
        is_plain = isinstance(self.dtype, np.dtype) and not self.dtype.names
        dtype = repr(str(self.dtype)) if is_plain else self.dtype
        return f"{type(self).__name__}({dtype}, {self.shape})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NDArrayField) and self._stored == other._stored

    def __hash__(self) -> int:
        return hash(self._stored)

    def stored_spec(self) -> Spec:
        return self._stored

    def to_value(self, value: Any, seed: int) -> Value:
        array = self._as_array(value)
        if array.shape != self.shape:
            if array.shape == (0,) and self._varies:  # [], for no boxes
                array = array.reshape([side or 0 for side in self.shape])
            if not self._fits(array.shape):
                raise _misfit(array, f"the shape {self.shape}", "mark a dimension that varies with None")
        if array.dtype != self._stored.dtype or array.dtype.names:
            array = self._converted(array, listed=isinstance(value, list | tuple | float))
        return (array.shape if self._varies else ()), array.tobytes()

    def _fits(self, shape: Sequence[int]) -> bool:
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(a == b or (a is None and b >= 0) for a, b in pairs)

    def _as_array(self, value: Any) -> np.ndarray:
        if isinstance(value, torch.Tensor):
            return as_numpy(value)
        try:
            return np.asarray(value)
        except ValueError:
            raise _misfit(value, "an array") from None

    def _converted(self, array: np.ndarray, listed: bool) -> np.ndarray:
        dtype = self._stored.dtype
        result = np.zeros(array.shape, dtype)  # so that a structure's padding is not garbage
        if array.size and set(dtype.names or ()) != set(array.dtype.names or ()):
            raise _misfit(array, f"the type {self.dtype}")
        for name in (dtype.names or [...]) if array.size else ():
            source, target = array[name], result[name]
            if source.dtype == target.dtype:
                target[...] = source
            elif not _copied_exactly(source, target, listed):
                raise _misfit(
                    array, f"values that fit {self.dtype} exactly", "convert it, with astype or .to"
                )
        return result

    def from_stored(self, stored: Stored) -> Any:
        dtype = self._stored.dtype
        if stored.integers is None:
            return self._finished(np.ndarray((len(stored.data), *self.shape), dtype, stored.data))  # type: ignore[arg-type]
        arrays = []
        for shape, data in zip(stored.integers.tolist(), stored.data, strict=True):
            extent = math.prod(side or 1 for side in shape) * dtype.itemsize
            if not self._fits(shape) or math.prod(shape) * dtype.itemsize != len(data) or extent >= 2**63:
                raise DataError(f"{len(data)} bytes cannot have the shape {tuple(shape)}")
            arrays.append(self._finished(np.ndarray(shape, dtype, bytearray(data))))
        return arrays

    def _finished(self, array: np.ndarray) -> Any:
        return array


class TorchTensorField(NDArrayField):
    """A tensor. Values of another type are taken only where converting them changes nothing.

    Args:
        dtype: A torch type, or its name.
        shape: None or -1 marks a dimension that varies between samples.
    """

    def __init__(self, dtype: torch.dtype | str, shape: Shape) -> None:
        found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
        if not isinstance(found, torch.dtype):
            raise ValueError(f"{dtype!r} is not a torch dtype.")
        self.dtype: Any = found
        if _has_numpy_type(found):
            self._store("tensor", torch.empty(0, dtype=found).numpy().dtype, shape, None)
        else:
            self._store("tensor", np.dtype(f"<i{found.itemsize}"), shape, str(found).removeprefix("torch."))

    def _as_array(self, value: Any) -> np.ndarray:
        if self._stored.bits_of is None:
            return super()._as_array(value)
        if not isinstance(value, torch.Tensor) or value.dtype != self.dtype:
            raise _misfit(value, f"a tensor of {self.dtype}", "convert it, with .to")
        return value.view(getattr(torch, self._stored.dtype.name)).numpy(force=True)

    def _finished(self, array: np.ndarray) -> Any:
        tensor = torch.from_numpy(array)
        return tensor if self._stored.bits_of is None else tensor.view(self.dtype)


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """As float32, if NumPy lacks its type."""
    return (tensor if _has_numpy_type(tensor.dtype) else tensor.float()).numpy(force=True)


def _has_numpy_type(dtype: torch.dtype) -> bool:
    return not any(word in str(dtype) for word in ("bfloat", "float8", "float4", "complex32"))


def _copied_exactly(source: np.ndarray, target: np.ndarray, listed: bool) -> bool:
    """Python's floats have no narrower type to be given in, so those may be rounded."""
    kinds = source.dtype.kind + target.dtype.kind
    if source.shape != target.shape or not (kinds[0] == kinds[1] or set(kinds) <= set("biufc")):
        return False
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        target[...] = source
        if listed and kinds == "ff":
            return bool((np.isfinite(target) == np.isfinite(source)).all())
        same = (target.astype(source.dtype) == source) & (target == source)
        return bool((same | (source != source) & (target != target)).all())


@dataclass(frozen=True)
class RGBImageField(Field):
    """An image: an `EncodedImage`, a file's bytes or path, a PIL image, or a uint8 array or tensor.

    Compressed images are read as `EncodedImage`, raw ones as read-only uint8 arrays of shape [H, W, 3].

    Args:
        write_mode: "original" keeps a file's bytes, and loses nothing of an image given as pixels. "jpg"
            encodes every image, "raw" none, "smart" those above `smart_threshold`, and "proportion" a share.
        max_resolution: Shrink images to this longer side. In "original" mode, shrunk files become JPEGs.
        smart_threshold: The most bytes that "smart" stores raw. By default those of 256x256 pixels.
        jpeg_quality: From 1 to 100.
        compress_probability: The share that "proportion" encodes. The choice is the same in every run.
    """

    write_mode: Literal["original", "jpg", "raw", "smart", "proportion"] = "original"
    max_resolution: int | None = None
    smart_threshold: int | None = None
    jpeg_quality: int = 90
    compress_probability: float = 0.5

    def __post_init__(self) -> None:
        if self.write_mode not in _MODES:
            raise ValueError(f"write_mode must be one of {', '.join(_MODES)}, not {self.write_mode!r}.")
        if self.max_resolution is not None and self.max_resolution < 1:
            raise ValueError(f"max_resolution must be at least 1, not {self.max_resolution}.")
        if not 1 <= self.jpeg_quality <= 100:
            raise ValueError(f"jpeg_quality must be from 1 to 100, not {self.jpeg_quality}.")
        if not 0 <= self.compress_probability <= 1:
            raise ValueError(f"compress_probability must be from 0 to 1, not {self.compress_probability}.")

    def stored_spec(self) -> Spec:
        return Spec("image")

    def to_value(self, value: Any, seed: int) -> Value:
        return self.to_scaled_value(value, seed, for_ffcv=False)[0]

    def to_scaled_value(self, value: Any, seed: int, for_ffcv: bool) -> tuple[Value, tuple[float, float]]:
        """Also gives the factors by which the width and the height were shrunk."""
        image = _readable(value)
        is_file = isinstance(image, EncodedImage)
        pixels = shown(image) if is_file else image
        width, height = images.image_size(pixels)
        shrinks = self.max_resolution is not None and max(width, height) > self.max_resolution
        if self.write_mode == "original" and not shrinks:
            if is_file and not for_ffcv:
                mode, data = _kept(image)
                return ((mode, height, width), data), (1, 1)
            if is_file and _ffcv_decodes(image):
                return ((ENCODED, height, width), image.data), (1, 1)
            if isinstance(image, Image.Image) and image.mode in _PNG_MODES and not for_ffcv:
                return ((ENCODED, height, width), png(image)), (1, 1)

        pixels = images_pillow.loaded(image) if isinstance(image, Image.Image) else pixels
        if shrinks or not isinstance(pixels, np.ndarray) or pixels.shape[2] != 3:
            pixels = images.decode(pixels, max_side=self.max_resolution)
        if self.write_mode == "original":
            compresses = is_file and (shrinks or images.is_jpeg(image.data))
        else:
            compresses = self._compresses(pixels, seed)
        new_height, new_width, _ = pixels.shape
        longest = _LONGEST_JPEG_SIDE if compresses else LONGEST_SIDE
        if (compresses or for_ffcv) and max(new_height, new_width) > longest:
            raise _misfit(pixels, f"sides of up to {longest} pixels", "set max_resolution")
        mode, data = (ENCODED, self._jpeg(pixels)) if compresses else (RAW, pixels.tobytes())
        return ((mode, new_height, new_width), data), (new_width / width, new_height / height)

    def _compresses(self, pixels: np.ndarray, seed: int) -> bool:
        if self.write_mode == "smart":
            return pixels.size > (_SMART_THRESHOLD if self.smart_threshold is None else self.smart_threshold)
        if self.write_mode == "proportion":
            return key_of("compress", seed) < self.compress_probability * 2**64
        return self.write_mode == "jpg"

    def _jpeg(self, pixels: np.ndarray) -> bytes:
        buffer = io.BytesIO()
        # Restart markers let the decoder skip the rows outside a crop.
        Image.fromarray(pixels).save(buffer, "JPEG", quality=int(self.jpeg_quality), restart_marker_rows=1)
        return buffer.getvalue()

    def from_stored(self, stored: Stored) -> Any:
        assert stored.integers is not None
        integers = stored.integers
        column: list[Any] = []
        for (mode, height, width), data in zip(integers.tolist(), stored.data, strict=True):
            if mode == RAW and min(height, width) > 0 and 3 * height * width == len(data):
                column.append(np.ndarray((height, width, 3), np.uint8, data))
            elif mode in _EXIF_BY_MODE:
                file = bytes(data)
                # Earlier releases turned every TIFF, so that is where its targets lie.
                is_tiff = mode == ENCODED and images.is_tiff(file)
                column.append(EncodedImage(file, exif=is_tiff or _EXIF_BY_MODE[mode]))
            else:
                raise DataError(f"{len(data)} bytes are no {width}x{height} image in mode {mode}")
        are_small = column and integers[0, 0] == RAW and column[0].size <= _STACKED_UP_TO
        if are_small and (integers == integers[0]).all():
            return np.array(column)  # small images cost less as one array than as many views
        return column


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def _kept(image: EncodedImage) -> tuple[int, bytes]:
    """The mode and the bytes with which a file reads back the same way up."""
    data = bytes(image.data)
    if image.exif:
        return ENCODED_WITH_EXIF, data
    if image.exif is None:
        return ENCODED if turn_of(image) == 1 else ENCODED_UNDECIDED, data
    is_turned_tiff = images.is_tiff(data) and images.orientation(data) != 1
    return ENCODED, images_pillow.without_orientation(data) if is_turned_tiff else data


def _readable(value: Any) -> Any:
    """An EncodedImage, a PIL image or an [H, W, C] array."""
    if isinstance(value, EncodedImage):
        return EncodedImage(bytes(value.data), exif=value.exif)
    if isinstance(value, bytes | bytearray | memoryview):
        return EncodedImage(bytes(value))
    if isinstance(value, str | os.PathLike):
        return EncodedImage(remote.read_bytes(value))
    if isinstance(value, Image.Image):
        untouched = getattr(value, "tile", None) and getattr(value, "filename", "") and not value.tell()
        if untouched and not getattr(value, "decoderconfig", ()):  # only opened, so the file is the image
            data = remote.read_bytes(value.filename)  # type: ignore[attr-defined]
            if images.looks_like_image(data):
                return EncodedImage(data, exif=images.is_tiff(data))  # Pillow turns only those
        return value
    uint8 = torch.uint8 if isinstance(value, torch.Tensor) else np.uint8
    if isinstance(value, np.ndarray | torch.Tensor) and value.dtype == uint8 and all(value.shape):
        pixels = as_pixels(value)
        if pixels.shape[2] in (1, 3, 4):
            return pixels
    raise _misfit(value, "an image file, a PIL image, or uint8 pixels with 1, 3 or 4 channels")


def _ffcv_decodes(image: EncodedImage) -> bool:
    """FFCV takes only JPEGs that are not CMYK, and does not turn them."""
    data = image.data
    if not images.is_jpeg(data) or turn_of(image) != 1:
        return False
    at = 2
    while at + 9 < len(data) and data[at] == 0xFF:
        if data[at + 1] in (0xC0, 0xC1, 0xC2):  # the frame's header, with its precision and components
            return data[at + 4] == 8 and data[at + 9] in (1, 3)
        at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return False


def field_for(spec: Spec, image: RGBImageField | None = None) -> Field:
    if spec.kind == "ndarray":
        return NDArrayField(spec.dtype, spec.shape)
    if spec.kind == "tensor":
        field = TorchTensorField(spec.bits_of or torch.from_numpy(np.empty(0, spec.dtype)).dtype, spec.shape)
        if field.stored_spec() != spec:
            raise ValueError(f"{spec.bits_of} is not stored as {spec.dtype}")
        return field
    if spec.kind == "image":
        return image or RGBImageField()
    return {"int": IntField, "float": FloatField, "bytes": BytesField, "json": JSONField}[spec.kind]()
