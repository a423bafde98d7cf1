"""Decoding, cropping and resizing into NumPy buffers, a batch at a time.

An image here is a file's bytes (`bytes` or `memoryview`), a PIL image in mode RGB or L, or a uint8 array
of shape [H, W, 1, 3 or 4] with any strides, so a CHW array is passed as its `transpose(1, 2, 0)`.
Bytes stand for the stored pixels, and a `Turned` for those of a file that is turned upright.
"""

from __future__ import annotations

import functools
import importlib
import logging
import math
import os
import re
import struct
import threading
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from flash_data.codecs import images_pillow as pillow
from flash_data.codecs.edits import Kernel
from flash_data.codecs.images_pillow import MAX_PIXELS
from flash_data.errors import DataError
from flash_data.support import buffers
from flash_data.support.optional import require

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "avif", "bmp"}
    | {"gif", "tif", "tiff", "ppm", "pgm", "pbm", "jp2"}
)
# A plan is a float64 row: the box to read, in pixels that may be fractional; the place to write; and
# the flips, of which 1 is left to right and 2 is top to bottom.
LEFT, TOP, RIGHT, BOTTOM, X, Y, WIDTH, HEIGHT, FLIP = range(9)
PLAN_COLUMNS = 9

_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|RIFF....WEBP|GIF8[79]a|BM....\0\0\0\0|II\*\0|MM\0\*|P[1-6]\s+[#\d]"
    rb"|....ftypavi[fs]|\0\0\0\x0cjP  ",
    re.DOTALL,
)
# Without a palette or interlacing, and with 8 bits for each of grey, RGB or RGBA.
_PLAIN_PNG = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR.{8}\x08[\0\x02\x06]\0\0\0", re.DOTALL)
_LOSSY_WEBP = re.compile(rb"RIFF....WEBPVP8 .{7}\x9d\x01\x2a.{4}", re.DOTALL)
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_WEBP_SIDE = 0x3FFF
_PILLOW_LENDS = hasattr(Image.Image, "__arrow_c_array__")
_ENCODED = (bytes, memoryview, bytearray)
_DAMAGED = 3  # as in native/image/image.h
_local = threading.local()

try:
    _native: Any = importlib.import_module("flash_data.codecs._image")
    _why_not = None
except ImportError as _error:
    _native = None
    _why_not = f"the C extension was not built ({_error}); install a C compiler and reinstall flash-data"


def fast_path() -> str | None:
    """Why the tuned image path is off, or None when it is on."""
    return _why_not


@functools.cache
def _say_slower() -> None:
    logging.getLogger("flash_data").warning("Images go through Pillow, which is slower: %s.", _why_not)


def looks_like_image(data: bytes | memoryview) -> bool:
    """Whether these bytes start as an image file does."""
    return _SIGNATURE.match(data) is not None


def has_further_bands(data: bytes | memoryview) -> bool:
    """Whether it is a TIFF with bands that are neither colour nor alpha, such as near infrared."""
    return data[:2] in (b"II", b"MM") and pillow.has_further_bands(data)


def is_jpeg(data: bytes | memoryview) -> bool:
    return data[:2] == b"\xff\xd8"


def is_tiff(data: bytes | memoryview) -> bool:
    return data[:2] in (b"II", b"MM")


def is_plain_rgb(data: bytes | memoryview) -> bool:
    """A quick test for a PNG or WebP of which `decode` gives just what it stores."""
    return bool(_LOSSY_WEBP.match(data) or (_PLAIN_PNG.match(data) and data[25] == 2))


class Turned(NamedTuple):
    """A file that is shown turned, as this EXIF orientation from 2 to 8 says."""

    data: bytes | memoryview
    orientation: int


_FILES = (*_ENCODED, Turned)


def orientation(data: bytes | memoryview) -> int:
    """EXIF's number for how the stored pixels are to be turned, from 1 to 8."""
    return (_native and _native.orientation(data)) or pillow.orientation(data)


def turned(data: bytes | memoryview, orientation: int) -> bytes | memoryview | Turned:
    return data if orientation == 1 else Turned(data, orientation)


def image_size(image: Any) -> tuple[int, int]:
    """Width and height, from the header alone."""
    width, height = sizes([image])[0].tolist()
    return width, height


def sizes(images: Sequence[Any]) -> np.ndarray:
    """Each image's width and height, as int64 [B, 2]."""
    found = np.zeros((len(images), 2), np.int64)
    left = range(len(images)) if _native is None else _native.sizes(images, found, MAX_PIXELS)
    for index in left:
        image = images[index]
        if isinstance(image, _ENCODED):
            found[index] = width, height = _plain_size(image) or pillow.stored_size(image)
            pillow.check_size(width, height)
        elif isinstance(image, Turned):
            found[index] = image_size(image.data)[:: -1 if image.orientation > 4 else 1]
        else:
            found[index] = image.shape[1::-1] if isinstance(image, np.ndarray) else image.size
        if not found[index].all():
            raise DataError("the image has no pixels", fix=pillow.REPLACE)
    return found


def whole(image_sizes: np.ndarray, out_sizes: np.ndarray | Sequence[int]) -> np.ndarray:
    """Plans that stretch whole images to `out_sizes`. Both are (width, height)."""
    plans = np.zeros((len(image_sizes), PLAN_COLUMNS))
    plans[:, RIGHT : BOTTOM + 1] = image_sizes
    plans[:, WIDTH : HEIGHT + 1] = out_sizes
    return plans


def shrunk(size: np.ndarray, max_side: int | None) -> tuple[int, int]:
    """A (width, height), scaled down if a side is longer than `max_side`."""
    width, height = size.tolist()
    scale = 1 if max_side is None else min(1, max_side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def decode(image: Any, *, max_side: int | None = None, channels_first: bool = False) -> np.ndarray:
    """A fresh RGB uint8 array, [H, W, 3] or [3, H, W], shrunk if a side is longer than `max_side`."""
    size = sizes([image])
    width, height = shrunk(size[0], max_side)
    return _stretched(image, size, height, width, channels_first)


def resize(image: Any, height: int, width: int, *, channels_first: bool = False) -> np.ndarray:
    """A fresh RGB uint8 array of this size, antialiased."""
    return _stretched(image, sizes([image]), height, width, channels_first)


def _stretched(image: Any, size: np.ndarray, height: int, width: int, channels_first: bool) -> np.ndarray:
    out = np.empty((3, height, width) if channels_first else (height, width, 3), np.uint8)
    render([image], whole(size, (width, height)), [out if channels_first else out.transpose(2, 0, 1)])
    return out


class _Extras(NamedTuple):
    """The arguments of `render` that have a row for each output, in the extension's order."""

    colors: np.ndarray | None
    fills: np.ndarray
    sampling: np.ndarray | None
    edits: np.ndarray | None

    def at(self, place: int | slice) -> _Extras:
        """Copies of these rows."""
        return _Extras._make(None if rows is None else rows[place].copy() for rows in self)


def render(
    images: Sequence[Any],
    plans: np.ndarray,
    out: np.ndarray | Sequence[np.ndarray],
    *,
    colors: np.ndarray | None = None,
    fill: int | np.ndarray = 0,
    sampling: np.ndarray | None = None,
    edits: np.ndarray | None = None,
) -> None:
    """Decode, crop, resize, flip and recolour images into the [3, H, W] uint8 arrays of `out`.

    The whole batch takes one call without the GIL.

    Args:
        images: Output i shows image `i % len(images)`, which is decoded once for all its outputs.
        plans: float64 [B, PLAN_COLUMNS].
        out: [B, 3, H, W] or a list of [3, H, W]. For channels last, pass a transposed view.
        colors: float32 [B, 3, 4]: an affine map of RGB levels for each output.
        fill: The level, or the [B, 3] levels, of the pixels that a plan does not write.
        sampling: [B, 5]: a Kernel, and the box beyond which it reads nothing. By default it is PIL's
            antialiased bilinear one, within the whole image.
        edits: [B, n, edits.COLUMNS], done last. They need the C extension, and contiguous outputs.
    """
    fills = np.empty((len(plans), 3), np.uint8)
    fills[:] = fill
    extras = _Extras(
        None if colors is None else np.ascontiguousarray(colors, np.float32),
        fills,
        None if sampling is None else np.ascontiguousarray(sampling, np.int32),
        None if edits is None else np.ascontiguousarray(edits, np.float64),
    )
    plans = np.ascontiguousarray(plans, np.float64)
    outs = list(out)
    left = range(len(images)) if _native is None else _render_natively(images, plans, outs, extras)
    for index in left:
        own = slice(index, None, len(images))
        _render_with_pillow(images[index], plans[own].copy(), outs[own], extras.at(own))


def _render_natively(
    images: Sequence[Any], plans: np.ndarray, outs: list[np.ndarray], extras: _Extras
) -> list[int]:
    """Gives the images that only Pillow can decode."""
    if not hasattr(_local, "workspace"):
        _local.workspace = _native.workspace()
    sources = [image if type(image) is bytes else _readable(image) for image in images]
    edit_count = 0 if extras.edits is None else extras.edits.shape[1]
    failures = _native.render(_local.workspace, sources, plans, outs, *extras, edit_count)
    for index, status in failures:
        # Without an end marker, the extension may have taken a trailer for data.
        image = images[index % len(images)]
        if status == _DAMAGED and pillow.has_end_marker(image.data if isinstance(image, Turned) else image):
            raise DataError("the JPEG's compressed data is damaged or cut short", fix=pillow.REPLACE)
    return sorted({index % len(images) for index, _ in failures})


def _render_with_pillow(image: Any, plans: np.ndarray, outs: list[np.ndarray], extras: _Extras) -> None:
    if isinstance(image, _FILES):
        image = _decoded_for(image, plans, extras.sampling)
    if _native is not None:
        _render_natively([image], plans, outs, extras)
        return
    _say_slower()
    for row, out in enumerate(outs):
        color, fill, sampling, _ = extras.at(row)
        pillow.render(image, plans[row], color, fill, sampling, out)


def _decoded_for(data: Any, plans: np.ndarray, sampling: np.ndarray | None) -> np.ndarray | Image.Image:
    """The image, shrunk if the plans allow it. They and `sampling` are changed to match."""
    ratios = (plans[:, RIGHT:X] - plans[:, :RIGHT]) / plans[:, WIDTH:FLIP].clip(1)
    rows = int((plans[:, BOTTOM] + 2 * ratios[:, 1].clip(1)).max()) + 2  # as far as a bicubic filter reads
    rows = max(1, rows, 0 if sampling is None else int(sampling[:, 4].max()))  # a crop may be all padding
    if not isinstance(data, Turned) and (pixels := top_rows(data, rows)) is not None:
        return pixels
    may_shrink = sampling is None or sampling[:, 0].max() <= Kernel.BICUBIC
    shrink = int(ratios.min() / 2) if may_shrink else 1  # the filter still gets a factor of two
    if isinstance(data, Turned):
        image, factor = pillow.load(data.data, orientation=data.orientation, shrink=shrink)
        # A shrunk image ends in a partial pixel, with which it starts once it is mirrored.
        is_mirrored = [data.orientation in turns for turns in pillow.MIRRORING]
        shift = np.tile(-sizes([data])[0] % round(factor) * is_mirrored, 2)
        plans[:, :X] += shift
        if sampling is not None:
            sampling[:, 1:] += shift
    else:
        image, factor = pillow.load(data, shrink=shrink, rows=rows)
    plans[:, :X] /= factor
    ends = plans[:, RIGHT:X]
    if sampling is not None:
        sampling[:, 1:3] = sampling[:, 1:3] // factor
        sampling[:, 3:] = np.ceil(sampling[:, 3:] / factor)
        ends = sampling[:, 3:]
    shows_image = (plans[:, WIDTH:FLIP] > 0).all(1)
    if (ends[shows_image] - 1 > image.size).any():
        raise DataError("the image's headers disagree about its size", fix=pillow.REPLACE)
    return image


def _plain_size(data: Any) -> tuple[int, int] | None:
    """The width and height of a file that `top_rows` takes."""
    if _PLAIN_PNG.match(data) and data[-12:] == _PNG_END:
        is_sound = zlib.crc32(data[12:29]).to_bytes(4) == data[29:33]
        return struct.unpack_from(">II", data, 16) if is_sound else None
    if _LOSSY_WEBP.match(data):
        width, height = struct.unpack_from("<HH", data, 26)
        return width & _WEBP_SIDE, height & _WEBP_SIDE
    return None


def top_rows(data: Any, rows: int) -> np.ndarray | None:
    """At least so many rows of a PNG or WebP, [H, W, C]. None leaves the file, and its faults, to Pillow.

    These formats cannot be entered in the middle. But a decoder stops early if the header states fewer rows.
    """
    size = _plain_size(data)
    if size is None or (codecs := _imagecodecs()) is None:
        return None
    shorter = bytearray(data)
    try:
        if data[:1] == b"R":
            struct.pack_into("<H", shorter, 28, min(size[1], rows + pillow.MARGIN))
            return codecs.webp_decode(shorter)
        struct.pack_into(">I", shorter, 20, min(size[1], rows))
        struct.pack_into(">I", shorter, 29, zlib.crc32(shorter[12:29]))
        return np.atleast_3d(codecs.spng_decode(shorter))
    except (RuntimeError, ValueError):
        return None


@functools.cache
def _imagecodecs() -> Any:
    try:
        return require("imagecodecs", "images")
    except ImportError as error:
        logging.getLogger("flash_data").warning("PNG and WebP go through Pillow, which is slower. %s", error)
        return None


def _readable(image: Any) -> Any:
    """The image in a form that the extension reads, which seldom takes a copy."""
    if isinstance(image, np.ndarray):
        _, pixel, channel = image.strides
        packed = pixel == 1 or (channel == 1 and pixel in (3, 4))
        return image if packed else np.ascontiguousarray(image)
    if isinstance(image, _FILES):
        return image
    if image.mode == "RGB" and not image.readonly and _PILLOW_LENDS and Image.core.get_alignment() == 1:
        try:
            return image.__arrow_c_array__()[1], image.width, image.height
        except ValueError:
            pass  # a large image lies in several blocks
    return np.atleast_3d(np.asarray(image))


def to_floats(
    levels: np.ndarray,
    spreads: np.ndarray,
    offsets: np.ndarray,
    erased: tuple[Sequence[Sequence[int]], Iterable[np.ndarray]] = ((), ()),
    mix: tuple[np.ndarray, np.ndarray] | None = None,
) -> np.ndarray:
    """float32 `levels / spreads + offsets`, from uint8 [..., C, H, W] and float32 [C, 1, 1].

    The last two need the C extension. A box is an image's number, top, left, height and width.

    Args:
        erased: Boxes, and the float32 values that then fill each.
        mix: int64 [B, 5] boxes of other images to paste into each, or to blend in whole where the
            float32 [B] share of its own is below 1.
    """
    if _native is None or not levels.size:
        return levels / spreads + offsets
    boxes, patches = erased
    shapes = [(len(spreads), *box[3:]) for box in boxes]
    values = rest = buffers.empty(sum(map(math.prod, shapes)), np.float32)
    for shape, patch in zip(shapes, patches, strict=True):
        rest[: math.prod(shape)].reshape(shape)[:] = patch
        rest = rest[math.prod(shape) :]
    out = buffers.empty(levels.shape, np.float32)
    given = (spreads, offsets, np.array(boxes, np.int64), values, *(mix or (None, None)))
    _native.floats(np.ascontiguousarray(levels), *levels.shape[-2:], *given, out)
    return out


def read_files(paths: Sequence[str]) -> list[bytes]:
    """The bytes of local files. With the extension the GIL is released twice in all, not thrice a file."""
    if _native is None:
        return list(map(_read_file, paths))
    found = _native.read_files([os.fsencode(path) for path in paths])
    return [_read_file(path) if data is None else data for path, data in zip(paths, found, strict=True)]


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        fix = "restore the file, or check the folder's path"
        raise DataError(f"the image cannot be read ({error.strerror})", file=path, fix=fix) from error
