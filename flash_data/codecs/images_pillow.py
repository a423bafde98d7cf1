"""Images through Pillow: the formats that nothing quicker reads, and all the work without the C extension."""

from __future__ import annotations

import io
import re
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageMode, TiffImagePlugin, UnidentifiedImageError

from flash_data.codecs.edits import Kernel
from flash_data.errors import DataError, refuse_lfs_pointer
from flash_data.support.optional import require

MAX_PIXELS = 170_000_000
MAX_SIDE = 1_000_000  # as in libpng; decoders and filters keep tables for each row and column
REPLACE = 'replace or remove the image, or pass on_error="skip"'
# Readers that start programs, or only pretend to read.
_NEVER_TRIED = frozenset({"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC"})
_FAULTS = (
    *(OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError),
    *(RuntimeError, ArithmeticError, AssertionError, struct.error),
)
MARGIN = 16  # the rows above a cut that a decoder's filters and chroma would change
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
# The orientations that, after any swap of the axes, mirror left to right; and top to bottom.
MIRRORING = (2, 3, 6, 7), (3, 4, 7, 8)
_APP1 = 0xE1  # the JPEG segments of EXIF and XMP
_PNG_EXIF = re.compile(rb"eXIf|(?:tEXt|zTXt|iTXt)(?:Raw profile type exif|XML:com\.adobe\.xmp)\0")
_BITS_TAG, _SAMPLE_FORMAT_TAG = 258, 339
_PNG_METADATA = frozenset({b"iCCP", b"zTXt", b"iTXt", b"tEXt"})
_UNSUPPORTED = 'convert it to an 8-bit or 16-bit PNG, or to JPEG, or pass on_error="skip"'
_SAYS_UNSUPPORTED = re.compile("(?i)unsupported|not supported|not available|unknown raw mode")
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
_DEEP_FRAME = re.compile(rb"\xff[\xc1-\xc3]\0.([\x0c\x10])", re.DOTALL)
_JPEG2000_SIZE = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)  # ends in the first band's sign and bits
_AV1_FLAGS = re.compile(rb"av1C..(.)", re.DOTALL)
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
        refuse_lfs_pointer(data)
        if kind := _sound_but_unsupported(data):
            raise DataError(f"the image is {kind}, which is not supported", fix=_UNSUPPORTED) from error
        found = f"it starts with {bytes(data[:16])!r}" if len(data) else "it is empty"
        raise DataError(f"not an image, or its header is damaged: {found}", fix=REPLACE) from error
    except _FAULTS as error:
        if isinstance(error, NotImplementedError) or _SAYS_UNSUPPORTED.search(str(error)):
            cause = f"the image is of a kind that is not supported ({error})"
            raise DataError(cause, fix=_UNSUPPORTED) from error
        raise DataError(f"the image is damaged or truncated ({error})", fix=REPLACE) from error


def _sound_but_unsupported(data: Any) -> str | None:
    if (tags := _tiff_tags(data)) is not None:
        numbers = {"i": "signed", "f": "float"}.get(_tiff_kind(tags), "whole")
        return f"a TIFF whose channels are {numbers} numbers of {tags.get(_BITS_TAG)} bits"
    head = bytes(data[:132])
    if head.startswith(b"\xff\xd8") and (frame := _DEEP_FRAME.search(data[: _first_scan(data)])):
        return f"a JPEG of {frame[1][0]} bits"
    return next((name for name, start in _OTHER_FORMATS.items() if re.match(start, head, re.DOTALL)), None)


def _tiff_tags(data: Any) -> TiffImagePlugin.ImageFileDirectory_v2 | None:
    """Those of a TIFF's first page, also where Pillow has no mode for its pixels."""
    head = bytes(data[:16])
    if not head.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return None
    with suppress(*_FAULTS), warnings.catch_warnings(action="ignore"):
        stream = io.BytesIO(data)
        tags = TiffImagePlugin.ImageFileDirectory_v2(head if b"+" in head[2:4] else head[:8])
        stream.seek(tags.next)
        tags.load(stream)
        if TiffImagePlugin.STRIPOFFSETS in tags or TiffImagePlugin.TILEOFFSETS in tags:
            return tags
    return None


def _tiff_kind(tags: Mapping[int, Any]) -> str:
    """NumPy's letter for its numbers."""
    return {2: "i", 3: "f"}.get(tags.get(_SAMPLE_FORMAT_TAG, (1,))[0], "u")


def _png_with(png: Any, is_kept: Callable[[Any], Any]) -> bytes:
    """With only some of its chunks."""
    chunks, at = [], 8
    while at + 8 <= len(png):
        end = at + 12 + int.from_bytes(png[at : at + 4], "big")
        chunks.append(png[at:end])
        at = end
    return b"".join([png[:8], *filter(is_kept, chunks)])


def _open(data: Any) -> Image.Image:
    """The stored pixels, however the file asks to be turned."""
    if data[:2] == b"\x89P":  # Pillow refuses a colour profile or text that unpacks to over 1 MiB
        data = _png_with(data, lambda chunk: bytes(chunk[4:8]) not in _PNG_METADATA)
    image = _identified(data)
    if getattr(image, "tag_v2", {}).get(_ORIENTATION_TAG) in _TURNS:  # Pillow turns a TIFF unasked
        image = _identified(without_orientation(data))
    check_size(*image.size)
    return image


def _identified(data: Any) -> Image.Image:
    Image.preinit()
    if bytes(data[:2]) not in (b"\xff\xd8", b"\x89P"):
        Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in Image.ID if name not in _NEVER_TRIED])


def stored_size(data: Any) -> tuple[int, int]:
    with _as_data_errors(data):
        return _open(data).size


def orientation(data: Any) -> int:
    """EXIF's number, from 1 to 8. It is 1 if it cannot be read, since viewers then show the stored pixels."""
    if data[:2] == b"\xff\xd8" and all(kind != _APP1 for kind, _ in _segments(data)):
        return 1
    if data[:2] == b"\x89P":  # Pillow would decode the pixels to get at what lies after them
        data = _png_with(data, lambda chunk: chunk[4:8] == b"IHDR" or _PNG_EXIF.match(chunk, 4))
        data += b"\0\0\0\0IDAT"
    with suppress(*_FAULTS, Image.DecompressionBombError):
        value = (_tiff_tags(data) or Image.Image.getexif(_identified(data))).get(_ORIENTATION_TAG)
        return int(value) if value in _TURNS else 1  # type: ignore[arg-type]
    return 1


def without_orientation(data: Any) -> bytes:
    """A file of the same stored pixels that asks for no turn."""
    changed = bytearray(data)
    if data[:2] == b"\xff\xd8":
        for at in reversed([at for kind, at in _segments(data) if kind == _APP1]):
            del changed[at - 2 : at + int.from_bytes(data[at : at + 2])]
    elif data[:2] == b"\x89P":
        return _png_with(data, lambda chunk: not _PNG_EXIF.match(chunk, 4))
    elif (tags := _tiff_tags(data)) is not None:
        order, count = "<" if data[:2] == b"II" else ">", "Q" if b"+" in changed[2:4] else "I"
        kind = tags.tagtype[_ORIENTATION_TAG]
        entry = struct.pack(f"{order}HH{count}", _ORIENTATION_TAG, kind, 1)
        at = changed.index(entry, tags.offset) + len(entry)
        struct.pack_into(order + {1: "B", 3: "H", 8: "h"}.get(kind, "I"), changed, at, 1)
    else:
        return lossless_copy(data, 1)
    return bytes(changed)


def lossless_copy(data: Any, orientation: int) -> bytes:
    """A PNG, or a TIFF of a TIFF, that stores the pixels so turned. Pillow must know their `bands`."""
    with _as_data_errors(data):
        image, file = _open(data), io.BytesIO()
        kind = "TIFF" if image.format == "TIFF" else "PNG"
        image = image.transpose(_TURNS[orientation]) if orientation > 1 else image
        image.save(file, kind, exif=b"", **({"compression": "tiff_lzw"} if kind == "TIFF" else {}))
        return file.getvalue()


def load(
    data: Any, *, orientation: int = 1, shrink: int = 1, rows: int | None = None
) -> tuple[Image.Image, float]:
    """The image in mode RGB or L, and by how much it was shrunk: JPEGs by up to `shrink`, others not.

    A JPEG may lack what lies below its first stored `rows`.
    """
    with _as_data_errors(data):
        image, shrunk = _open_jpeg(data, shrink, rows) if data[:2] == b"\xff\xd8" else (_open(data), 1.0)
        image = eight_bit(image)
        return (image.transpose(_TURNS[orientation]) if orientation > 1 else image), shrunk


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
            data = _shorter_jpeg(data, at + 3, rows + 2 * shrink + MARGIN)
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


def _shorter_jpeg(data: Any, height_at: int, rows: int) -> Any:
    """A decoder stops early if the header states fewer rows."""
    if rows >= int.from_bytes(data[height_at : height_at + 2]):
        return data
    return b"".join([data[:height_at], rows.to_bytes(2), data[height_at + 2 :]])


def has_end_marker(jpeg: Any) -> bool:
    return jpeg[-2:] == b"\xff\xd9" or _END_MARKER.search(jpeg, _first_scan(jpeg)) is not None


def _is_one_scan(data: Any, frame_at: int) -> bool:
    """Whether the first scan holds all the frame's components."""
    at = _first_scan(data)
    return data[at : at + 2] == b"\xff\xda" and data[at + 4] == data[frame_at + 7]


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


class Bands(NamedTuple):
    """What a file stores for each pixel.

    `dtype` is that of `stored_values`. `decoder` names one of imagecodecs, or "pnm", if Pillow would cut,
    scale or drop any of it.
    """

    number: int
    dtype: np.dtype
    decoder: str | None = None


def bands(data: Any) -> Bands:
    """From the header alone."""
    with _as_data_errors(data):
        if (tags := _tiff_tags(data)) is not None:
            return _tiff_bands(tags)
        image = _open(data)
        mode = ImageMode.getmode(image.mode)
        count = len(mode.bands)
        deep = np.dtype(np.int32)
        if image.format == "PNG" and data[24] == 16 and count > 1:
            return Bands({2: 3, 4: 2, 6: 4}[data[25]], deep, "png")  # by its colour type
        if image.format == "AVIF" and (flags := _AV1_FLAGS.search(data)) and flags[1][0] & 0x40:
            return Bands(count, deep, "avif")
        if image.format == "JPEG2000" and (size := _JPEG2000_SIZE.search(data)):
            bits = size[1][0] + 1  # 128 more if they are signed
            if bits != 8 and (bits, count) != (16, 1):
                return Bands(count, deep if bits > 8 else np.dtype(np.uint8), "jpeg2k")
        if image.format == "PPM" and image.mode != "1":
            reader, _, _, arguments = image.tile[0]  # type: ignore[attr-defined]
            if reader != "raw":  # Pillow stretches the file's range over that of its mode
                return Bands(count, deep if arguments[-1] > 255 else np.dtype(np.uint8), "pnm")
        if image.format == "SGI" and data[3] > 1:
            raise DataError("the values of an SGI file of 16 bits cannot be read", fix=_UNSUPPORTED)
        return Bands(count, _widened(np.dtype(mode.typestr)))


def has_further_bands(data: Any) -> bool:
    tags = _tiff_tags(data)
    return tags is not None and 0 in tags.get(TiffImagePlugin.EXTRASAMPLES, ())


def _tiff_bands(tags: Mapping[int, Any]) -> Bands:
    count = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    bits = max(tags.get(_BITS_TAG, (1,)))
    width, height = tags[TiffImagePlugin.IMAGEWIDTH], tags[TiffImagePlugin.IMAGELENGTH]
    check_size(width, height)
    if width * height * count > 4 * MAX_PIXELS:
        raise _too_large(f"{count} bands of too many")
    size = max(1, (1 << (bits - 1).bit_length()) // 8)  # in bytes, a power of two
    stored = np.dtype(f"{_tiff_kind(tags)}{size}")
    if count == 1:
        is_usual = stored.name in ("uint8", "uint16", "int16", "int32", "float32")
    else:
        # Pillow knows an alpha band. It drops any other beyond those of the colours, such as near infrared.
        alphas = tuple(tags.get(TiffImagePlugin.EXTRASAMPLES, ())).count(2)
        colors = {0: 1, 1: 1, 5: 4}.get(tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION, 0), 3)
        is_usual = stored == np.uint8 and count == colors + alphas <= 4
    return Bands(count, _widened(stored), None if is_usual else "tiff")


def _widened(stored: np.dtype) -> np.dtype:
    """The type that holds these numbers, and that torch can compute with."""
    if stored.name in ("bool", "uint8"):
        return np.dtype(np.uint8)
    return np.promote_types(stored, np.float32 if stored.kind == "f" else np.int32)


def stored_values(image: Any, orientation: int = 1) -> np.ndarray:
    """[H, W] or [H, W, C] of a file's bytes or a PIL image: its own numbers, and a palette's indices."""
    if isinstance(image, Image.Image):
        with _as_data_errors(b""):
            return _values_of(image)
    stored = bands(image)
    with _as_data_errors(image):
        if stored.decoder is None:
            values = _values_of(_open(image))
        elif stored.decoder == "pnm":
            values = _pnm_values(image, stored)
        else:
            values = _deep_values(image, stored, _tiff_tags(image))
        return _turned(values.astype(stored.dtype, copy=False), orientation)


def palette(data: Any) -> tuple[np.ndarray | None, bool]:
    """The colours of its indices as [256, 3], if it has any, and whether it has one bit for each pixel."""
    if bands(data).decoder is not None:
        return None, False
    with _as_data_errors(data):
        image = _open(data)
        if image.mode != "P":
            return None, image.mode == "1"
        levels = image.getpalette() or []
        return np.array(levels + [0] * (768 - len(levels))).reshape(256, 3), False


def _values_of(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    if values.dtype == bool:
        return (values.view(np.uint8) > 0).view(np.uint8)  # Pillow's true is 255
    return values.astype(_widened(values.dtype), copy=False)


def _deep_values(data: Any, stored: Bands, tags: Mapping[int, Any] | None) -> np.ndarray:
    decode = getattr(require("imagecodecs", "images"), f"{stored.decoder}_decode")
    values = decode(bytes(data))
    if stored.number == 1:
        return values
    if tags is not None and tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
        values = np.moveaxis(values, 0, -1)
    if values.ndim != 3 or values.shape[2] < stored.number:
        raise NotImplementedError(f"{stored.number} bands come as the shape {values.shape}")
    return values[..., : stored.number]  # libpng makes a band of a transparent colour


def _pnm_values(data: Any, stored: Bands) -> np.ndarray:
    image = _open(data)
    reader, _, start, _ = image.tile[0]  # type: ignore[attr-defined]
    count = image.height * image.width * stored.number
    if reader == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", bytes(data[start:])).split()[:count], np.int64)
    else:
        values = np.frombuffer(data, "u1" if stored.dtype == np.uint8 else ">u2", count, start)
    values = values.reshape(image.height, image.width, stored.number)
    return values[..., 0] if stored.number == 1 else values


def _turned(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        values = values.swapaxes(0, 1)
    if orientation in MIRRORING[0]:
        values = values[:, ::-1]
    return values[::-1] if orientation in MIRRORING[1] else values


def render(
    image: Any,
    plan: np.ndarray,
    color: np.ndarray | None,
    fill: np.ndarray,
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
        kernel = sampling[0]
        box = box - sampling[1:3]
        image = image.crop(tuple(sampling[1:].tolist()))
    corners = tuple(box.clip(0, image.size).ravel().tolist())
    pixels = np.asarray(image.resize((width, height), _FILTERS[kernel], corners).convert("RGB"))
    if color is not None:
        pixels = (pixels @ color[:, :3].T + (color[:, 3] + 0.5)).clip(0, 255).astype(np.uint8)
    pixels = pixels[:: -1 if flips & 2 else 1, :: -1 if flips & 1 else 1]
    out[:, y : y + height, x : x + width] = pixels.transpose(2, 0, 1)
