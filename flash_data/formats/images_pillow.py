"""Images through Pillow: every format but baseline JPEG, and all the work without the C extension."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from flash_data.errors import DataError

MAX_PIXELS = 170_000_000
REPLACE = 'replace or remove the image, or pass on_error="skip"'
TRUNCATED = "the JPEG is truncated: it has no end marker"
# Only these are tried: some of Pillow's other readers start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_FAULTS = (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, RuntimeError, struct.error)
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_END_MARKER = re.compile(b"\xff\xd9")


def too_large(size: str) -> DataError:
    return DataError(
        f"the image has {size} pixels, more than the limit of {MAX_PIXELS:,}",
        fix="shrink it or cut it into tiles",
    )


@contextmanager
def _as_data_errors(data: Any) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise too_large("too many") from error
    except UnidentifiedImageError as error:
        found = f"it starts with {bytes(data[:16])!r}" if len(data) else "it is empty"
        raise DataError(f"not an image, or its header is damaged: {found}", fix=REPLACE) from error
    except _FAULTS as error:
        raise DataError(f"the image is damaged or truncated ({error})", fix=REPLACE) from error


def _open(data: Any) -> Image.Image:
    stream = io.BytesIO(data)
    Image.preinit()
    if bytes(data[:2]) not in (b"\xff\xd8", b"\x89P"):
        Image.init()
    image = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
    if image.width * image.height > MAX_PIXELS:
        raise too_large(f"{image.width} x {image.height}")
    return image


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow has turned it already
        return 1
    value = image.getexif().get(_ORIENTATION_TAG)
    return value if isinstance(value, int) and value in _TURNS else 1


def header(data: Any, exif: bool) -> tuple[int, int, int]:
    """The stored width and height, and the EXIF orientation if asked for, else 1."""
    with _as_data_errors(data):
        image = _open(data)
        return image.width, image.height, _orientation(image) if exif else 1


def load(data: Any, *, exif: bool = False, shrink: int = 1) -> tuple[Image.Image, float]:
    """The image in mode RGB or L, and by how much it was shrunk: JPEGs by up to `shrink`, others not."""
    with _as_data_errors(data):
        image = _open(data)
        shrunk = 1.0
        if image.format in ("JPEG", "MPO"):
            # Pillow would let this pass once anyone has set its LOAD_TRUNCATED_IMAGES.
            if not _END_MARKER.search(data, _first_scan(data)):
                raise DataError(TRUNCATED, fix=REPLACE)
            width, height = image.size
            if shrink > 1 and (
                drafted := image.draft(None, (max(1, width // shrink), max(1, height // shrink)))
            ):
                shrunk = width / drafted[1][2]
        turn = _TURNS.get(_orientation(image)) if exif else None
        image = eight_bit(image)
        return (image if turn is None else image.transpose(turn)), shrunk


def _first_scan(data: Any) -> int:
    """Where the header's segments end. A thumbnail inside them has an end marker of its own."""
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != 0xDA:
        at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return at


def loaded(image: Image.Image) -> Image.Image:
    """A user's PIL image, which may not have read its file yet, in mode RGB or L."""
    with _as_data_errors(b""):
        return eight_bit(image)


def eight_bit(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode in ("RGB", "L"):
        return image
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white
        return Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image.convert("RGB")


def render(image: Any, plan: np.ndarray, color: np.ndarray | None, fill: int, out: np.ndarray) -> None:
    """What the C extension does for one decoded image. `out` is [3, H, W]."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image[..., :3])
    left, top, right, bottom = plan[:4].tolist()
    x, y, width, height, flip = map(int, plan[4:].tolist())
    box = (left, top, min(right, image.width), min(bottom, image.height))
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, box).convert("RGB"))
    if color is not None:
        pixels = (pixels @ color[:, :3].T + (color[:, 3] + 0.5)).clip(0, 255).astype(np.uint8)
    if (height, width) != out.shape[1:]:
        out[...] = fill
    out[:, y : y + height, x : x + width] = (pixels[:, ::-1] if flip else pixels).transpose(2, 0, 1)
