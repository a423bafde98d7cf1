"""The field for images."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from flash_data.codecs import images, images_pillow
from flash_data.codecs.stored import ENCODED, ENCODED_WITH_EXIF, RAW, Spec, Stored
from flash_data.core.image import EncodedImage
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.pack.fields import Field, Value, misfit
from flash_data.pack.formats.beton import LONGEST_SIDE
from flash_data.support.randomness import key_of

_MODES = ("original", "jpg", "raw", "smart", "proportion")
_PNG_MODES = ("1", "L", "LA", "P", "RGBA", "I;16")
_SMART_THRESHOLD = 3 * 256 * 256
_LONGEST_JPEG_SIDE = 65500
_STACKED_UP_TO = 1 << 15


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
        image, exif = _readable(value)
        is_file, keeps = isinstance(image, bytes), self.write_mode == "original"
        width, height = images.image_size(image, exif=exif) if is_file else _pixel_size(image)
        shrinks = self.max_resolution is not None and max(width, height) > self.max_resolution
        if keeps and not shrinks and for_ffcv:
            if is_file and _ffcv_decodes(image, exif):
                return ((ENCODED, height, width), image), (1, 1)
        elif keeps and not shrinks:
            if isinstance(image, Image.Image) and image.mode in _PNG_MODES:
                return ((ENCODED, height, width), png(image)), (1, 1)
            if is_file:
                return ((ENCODED_WITH_EXIF if exif else ENCODED, height, width), image), (1, 1)
        if isinstance(image, Image.Image):
            image = images_pillow.loaded(image)
        pixels = image
        if shrinks or not isinstance(image, np.ndarray) or image.shape[2] != 3:
            pixels = images.decode(image, exif=exif, max_side=self.max_resolution)
        new_height, new_width, _ = pixels.shape
        if keeps:
            compresses = is_file and (shrinks or image.startswith(b"\xff\xd8"))
        else:
            compresses = self._compresses(pixels, seed)
        longest = _LONGEST_JPEG_SIDE if compresses else LONGEST_SIDE if for_ffcv else None
        if longest and max(new_height, new_width) > longest:
            raise misfit(pixels, f"sides of up to {longest} pixels", "set max_resolution")
        data = self._jpeg(pixels) if compresses else pixels.tobytes()
        scale = new_width / width, new_height / height
        return ((ENCODED if compresses else RAW, new_height, new_width), data), scale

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
        integers, column = stored.integers, list[Any]()
        for (mode, height, width), data in zip(integers.tolist(), stored.data, strict=True):
            if mode == RAW and min(height, width) > 0 and 3 * height * width == len(data):
                column.append(np.ndarray((height, width, 3), np.uint8, data))
            elif mode in (ENCODED, ENCODED_WITH_EXIF):
                column.append(EncodedImage(bytes(data), exif=mode == ENCODED_WITH_EXIF))
            else:
                raise DataError(f"{len(data)} bytes are no {width}x{height} image in mode {mode}")
        if (
            column
            and integers[0, 0] == RAW
            and column[0].size <= _STACKED_UP_TO
            and (integers == integers[0]).all()
        ):
            return np.array(column)  # small images cost less as one array than as many views
        return column


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def _readable(value: Any) -> tuple[Any, bool]:
    """A file's bytes, a PIL image or an [H, W, C] array; and whether EXIF orientation applies."""
    if isinstance(value, EncodedImage):
        return bytes(value.data), bool(value.exif)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value), False
    if isinstance(value, str | os.PathLike):
        return remote.read_bytes(value), False
    if isinstance(value, Image.Image):
        untouched = getattr(value, "tile", None) and getattr(value, "filename", "") and not value.tell()
        if untouched and not getattr(value, "decoderconfig", ()):  # only opened, so the file is the image
            data = remote.read_bytes(value.filename)  # type: ignore[attr-defined]
            return (data if images.looks_like_image(data) else value), False
        return value, False
    is_tensor = isinstance(value, torch.Tensor)
    array = value.numpy(force=True) if is_tensor and value.dtype == torch.uint8 else value
    if isinstance(array, np.ndarray) and array.dtype == np.uint8 and array.size:
        array = array[:, :, None] if array.ndim == 2 else array
        if (
            array.ndim == 3
            and value.ndim == 3
            and len(array) in (1, 3, 4)
            and (is_tensor or array.shape[2] > 4)
        ):
            array = array.transpose(1, 2, 0)
        if array.ndim == 3 and array.shape[2] in (1, 3, 4):
            return array, False
    raise misfit(value, "an image file, a PIL image, or uint8 pixels with 1, 3 or 4 channels")


def _pixel_size(image: Any) -> tuple[int, int]:
    return image.size if isinstance(image, Image.Image) else (image.shape[1], image.shape[0])


def _ffcv_decodes(data: bytes, exif: bool) -> bool:
    """FFCV takes only JPEGs that are not CMYK, and does not turn them."""
    if not data.startswith(b"\xff\xd8") or (exif and images_pillow.header(data, True)[2] != 1):
        return False
    at = 2
    while at + 9 < len(data) and data[at] == 0xFF:
        if data[at + 1] in (0xC0, 0xC1, 0xC2):  # the frame's header, with its precision and components
            return data[at + 4] == 8 and data[at + 9] in (1, 3)
        at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return False
