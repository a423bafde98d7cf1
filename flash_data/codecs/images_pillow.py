"""Images through Pillow: the formats that nothing quicker reads, and all the work without the C extension."""

from __future__ import annotations

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from flash_data.codecs.edits import Kernel
from flash_data.codecs.images_partial import shorter_jpeg
from flash_data.errors import DataError

MAX_PIXELS = 170_000_000
MAX_SIDE = 1_000_000  # as in libpng; decoders and filters keep tables for each row and column
REPLACE = 'replace or remove the image, or pass on_error="skip"'
# Readers that start programs, or only pretend to read.
_NEVER_TRIED = frozenset({"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC"})
_FAULTS = (
    *(OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError),
    *(RuntimeError, ArithmeticError, AssertionError, struct.error),
)
_ROUNDING = 1e-3
_ORIENTATION_TAG = 0x0112
_FILTERS = {
    Kernel.BILINEAR: Image.Resampling.BILINEAR,
    Kernel.BICUBIC: Image.Resampling.BICUBIC,
    Kernel.NEAREST_PIL: Image.Resampling.NEAREST,
}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BITS_TAG, _SAMPLE_FORMAT_TAG = 258, 339
_PNG_METADATA = frozenset({b"iCCP", b"zTXt", b"iTXt", b"tEXt"})
_UNSUPPORTED = 'convert it to an 8-bit or 16-bit PNG, or to JPEG, or pass on_error="skip"'
_OTHER_FORMATS = {
    "HEIF": rb"....ftyp(hei|hev|mif1|msf1)",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "PostScript or PDF": rb"%!PS|\xc5\xd0\xd3\xc6|%PDF",
    "Windows metafile": rb"\xd7\xcd\xc6\x9a",
    "PFM or PAM": rb"P[F7]\s",
    "DICOM": rb".{128}DICM",
}
_END_MARKER = re.compile(b"\xff\xd9")
_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_LOSSLESS = frozenset({0xC3, 0xC7, 0xCB, 0xCF})
_READ_AHEAD = 8  # libjpeg wants so many bytes after a scan's last
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise _too_large(f"{width} x {height}")


def _too_large(size: str) -> DataError:
    return DataError(
        f"the image has {size} pixels, more than the limit of {MAX_PIXELS:,}, or of {MAX_SIDE:,} on a side",
        fix="shrink it or cut it into tiles",
    )


@contextmanager
def _as_data_errors(data: Any) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise _too_large("too many") from error
    except UnidentifiedImageError as error:
        if kind := _sound_but_unsupported(data):
            raise DataError(f"the image is {kind}, which is not supported", fix=_UNSUPPORTED) from error
        found = f"it starts with {bytes(data[:16])!r}" if len(data) else "it is empty"
        raise DataError(f"not an image, or its header is damaged: {found}", fix=REPLACE) from error
    except _FAULTS as error:
        if isinstance(error, NotImplementedError) or re.search(
            "(?i)unsupported|not supported|not available|unknown raw mode", str(error)
        ):
            raise DataError(
                f"the image is of a kind that is not supported ({error})", fix=_UNSUPPORTED
            ) from error
        raise DataError(f"the image is damaged or truncated ({error})", fix=REPLACE) from error


def _sound_but_unsupported(data: Any) -> str | None:
    head = bytes(data[:132])
    if head.startswith(tuple(TiffImagePlugin.PREFIXES)):
        with suppress(*_FAULTS), warnings.catch_warnings(action="ignore"):
            stream = io.BytesIO(data)
            tags = TiffImagePlugin.ImageFileDirectory_v2(head[: 16 if b"+" in head[2:4] else 8])
            stream.seek(tags.next)
            tags.load(stream)
            if TiffImagePlugin.STRIPOFFSETS in tags or TiffImagePlugin.TILEOFFSETS in tags:
                numbers = {(2,): "signed", (3,): "float"}.get(
                    tuple(tags.get(_SAMPLE_FORMAT_TAG, ())[:1]), "whole"
                )
                return f"a TIFF whose channels are {numbers} numbers of {tags.get(_BITS_TAG)} bits"
    if head.startswith(b"\xff\xd8") and (
        frame := re.search(rb"\xff[\xc1-\xc3]\0.([\x0c\x10])", data[: _first_scan(data)], re.DOTALL)
    ):
        return f"a JPEG of {frame[1][0]} bits"
    return next((name for name, start in _OTHER_FORMATS.items() if re.match(start, head, re.DOTALL)), None)


def _without_metadata(png: Any) -> bytes:
    """Pillow refuses a PNG whose colour profile or text unpacks to over 1 MiB. We need neither."""
    kept, at = [png[:8]], 8
    while at + 8 <= len(png):
        end = at + 12 + int.from_bytes(png[at : at + 4], "big")
        if bytes(png[at + 4 : at + 8]) not in _PNG_METADATA:
            kept.append(png[at:end])
        at = end
    return b"".join(kept)


def _open(data: Any) -> Image.Image:
    if data[:2] == b"\x89P":
        data = _without_metadata(data)
    Image.preinit()
    if bytes(data[:2]) not in (b"\xff\xd8", b"\x89P"):
        Image.init()
    image = Image.open(io.BytesIO(data), formats=[name for name in Image.ID if name not in _NEVER_TRIED])
    check_size(*image.size)
    return image


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow has turned it already
        return 1
    try:
        value = image.getexif().get(_ORIENTATION_TAG)
    except (SyntaxError, struct.error):  # viewers show the stored pixels if they cannot read the EXIF
        return 1
    return value if isinstance(value, int) and value in _TURNS else 1


def header(data: Any, exif: bool) -> tuple[int, int, int]:
    """The stored width and height, and the EXIF orientation if asked for, else 1."""
    with _as_data_errors(data):
        image = _open(data)
        return image.width, image.height, _orientation(image) if exif else 1


def load(
    data: Any, *, exif: bool = False, shrink: int = 1, rows: int | None = None
) -> tuple[Image.Image, float]:
    """The image in mode RGB or L, and by how much it was shrunk: JPEGs by up to `shrink`, others not.

    A JPEG may lack what lies below its first `rows`.
    """
    with _as_data_errors(data):
        image, shrunk = _open_jpeg(data, shrink, rows) if data[:2] == b"\xff\xd8" else (_open(data), 1.0)
        turn = _TURNS.get(_orientation(image)) if exif else None
        image = eight_bit(image)
        return (image if turn is None else image.transpose(turn)), shrunk


def _open_jpeg(data: Any, shrink: int, rows: int | None) -> tuple[Image.Image, float]:
    segments = list(_segments(data))
    frames = [(kind, at) for kind, at in segments if kind in (*_SEQUENTIAL, _PROGRESSIVE)]
    if not has_end_marker(data):
        # A vendor's trailer may stand in its place. Only decoding every row tells that from a cut, and the
        # zeros of an unfinished download must not count as data.
        data = data[: len(bytes(data).rstrip(b"\0")) + _READ_AHEAD]
    elif len(frames) == 1:
        kind, at = frames[0]
        if kind in _SEQUENTIAL and data[-2:] == b"\xff\xd9" and _is_one_scan(data, at):
            # At an end marker that comes too soon, libjpeg would paint the rest grey.
            data = b"".join([data[:-2], bytes(_READ_AHEAD)])
        if rows is not None:
            data = shorter_jpeg(data, at + 3, rows + 2 * shrink)
    image = _open(data)

    def read(count: int) -> bytes:
        """Pillow's own makes up an end once anyone has set its LOAD_TRUNCATED_IMAGES."""
        if not (block := file.read(count)):
            raise DataError("the JPEG is truncated: its data is cut short", fix=REPLACE)
        return block

    file = io.BytesIO(data)
    vars(image).update(load_read=read, decodermaxblock=len(data))  # one call without the GIL
    width, height = image.size
    # libjpeg cannot shrink lossless files, and aliases chroma that is more than twice as coarse as luma.
    is_coarse = any(max(across, down) > 2 for _, across, down, _ in vars(image)["layer"])
    if shrink < 2 or is_coarse or any(kind in _LOSSLESS for kind, _ in segments):
        return image, 1.0
    drafted = image.draft(None, (max(1, width // shrink), max(1, height // shrink)))
    return image, 1.0 if drafted is None else width / drafted[1][2]


def has_end_marker(jpeg: Any) -> bool:
    return jpeg[-2:] == b"\xff\xd9" or _END_MARKER.search(jpeg, _first_scan(jpeg)) is not None


def _is_one_scan(data: Any, frame_at: int) -> bool:
    """Whether the first scan holds all the frame's components."""
    at = _first_scan(data)
    return data[at : at + 2] == b"\xff\xda" and data[at + 4] == data[frame_at + 7]


def stored_values(image: Any, *, exif: bool = False) -> np.ndarray:
    """[H, W] or [H, W, C] of a file's bytes or a PIL image, unconverted: uint8, int32 or float32."""
    is_open = isinstance(image, Image.Image)
    with _as_data_errors(b"" if is_open else image):
        opened = image if is_open else _open(image)
        turn = _TURNS.get(_orientation(opened)) if exif else None
        values = np.asarray(opened if turn is None else opened.transpose(turn))
    if values.dtype == bool:
        return (values.view(np.uint8) > 0).view(np.uint8)  # Pillow's true is 255
    return values if values.dtype in (np.uint8, np.float32) else values.astype(np.int32)


def _segments(data: Any) -> Iterator[tuple[int, int]]:
    """The kind of each of a JPEG's segments before its first scan, and where its length stands."""
    at = 2
    while (marker := _SEGMENT.search(data, at)) and marker[0] != b"\xff\xda":  # decoders pass stray bytes
        yield marker[0][1], marker.end()
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])


def _first_scan(data: Any) -> int:
    """Where the header's segments end. A thumbnail inside them has an end marker of its own."""
    return max((at + int.from_bytes(data[at : at + 2]) for _, at in _segments(data)), default=2)


def loaded(image: Image.Image) -> Image.Image:
    """A user's PIL image, which may not have read its file yet, in mode RGB or L."""
    with _as_data_errors(b""):
        return eight_bit(image)


def eight_bit(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode in ("RGB", "L"):
        return image
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion clips them at 255
        return Image.fromarray(_levels(np.asarray(image), getattr(image, "tag_v2", {})))
    if image.mode in ("La", "RGBa", "PA") or (image.mode == "P" and "transparency" in image.info):
        image = image.convert("LA" if image.mode == "La" else "RGBA")
    return image.convert("RGB")


def _levels(values: np.ndarray, tags: Any) -> np.ndarray:
    """Grey of more than 8 bits as uint8, where the range that its numbers may have is clear."""
    bits = tags.get(_BITS_TAG, (16,))[0]
    low, high = values.min(), values.max()
    if values.dtype.kind == "f":
        if low >= -_ROUNDING and high <= 1 + _ROUNDING:
            return np.rint(values.clip(0, 1) * 255).astype(np.uint8)
        if low >= 0 and high < 256:
            return values.astype(np.uint8)
    elif low >= 0 and high <= 0xFFFF:
        signed = tags.get(_SAMPLE_FORMAT_TAG, (1,))[0] == 2
        if high <= 255 and (signed or bits > 16 or (values.itemsize > 2 and not tags and low < high)):
            return values.astype(np.uint8)
        return (values >> (min(bits, 16) - 8)).astype(np.uint8)
    raise DataError(
        f"grey values from {low:g} to {high:g} are not supported: it is unclear which is white",
        fix="scale them to floats from 0 to 1, or to unsigned 8 or 16 bits",
    )


def render(
    image: Any,
    plan: np.ndarray,
    color: np.ndarray | None,
    fill: Any,
    sampling: np.ndarray | None,
    out: np.ndarray,
) -> None:
    """What the C extension does for one decoded image, but for edits. `out` is [3, H, W]."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image[..., :3])
    x, y, width, height, flips = map(int, plan[4:].tolist())
    if (height, width) != out.shape[1:]:
        out[...] = fill[:, None, None]
    if not width or not height:
        return
    kernel, box = Kernel.BILINEAR, plan[:4].reshape(2, 2)
    if sampling is not None:
        kernel, box, image = sampling[0], box - sampling[1:3], image.crop(tuple(sampling[1:].tolist()))
    corners = tuple(box.clip(0, image.size).ravel().tolist())
    pixels = np.asarray(image.resize((width, height), _FILTERS[kernel], corners).convert("RGB"))
    if color is not None:
        pixels = (pixels @ color[:, :3].T + (color[:, 3] + 0.5)).clip(0, 255).astype(np.uint8)
    pixels = pixels[:: -1 if flips & 2 else 1, :: -1 if flips & 1 else 1]
    out[:, y : y + height, x : x + width] = pixels.transpose(2, 0, 1)
