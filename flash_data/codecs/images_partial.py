"""Decodes only the top of a PNG, WebP or progressive JPEG, with the quickest libraries.

These formats cannot be entered in the middle. But a decoder stops early if the header states fewer rows.
"""

from __future__ import annotations

import functools
import logging
import re
import struct
import zlib
from typing import Any

import numpy as np

from flash_data.support.optional import require

# Without a palette or interlacing, and with 8 bits for each of grey, RGB or RGBA.
_PLAIN_PNG = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR.{8}\x08[\0\x02\x06]\0\0\0", re.DOTALL)
_LOSSY_WEBP = re.compile(rb"RIFF....WEBPVP8 .{7}\x9d\x01\x2a.{4}", re.DOTALL)
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_WEBP_SIDE = 0x3FFF
# The rows above a cut that its filters and chroma would change.
_MARGIN = 16


def size(data: Any) -> tuple[int, int] | None:
    """The width and height of a file that `top_rows` takes."""
    if _PLAIN_PNG.match(data) and data[-12:] == _PNG_END:
        return (
            struct.unpack_from(">II", data, 16)
            if zlib.crc32(data[12:29]).to_bytes(4) == data[29:33]
            else None
        )
    if _LOSSY_WEBP.match(data):
        width, height = struct.unpack_from("<HH", data, 26)
        return width & _WEBP_SIDE, height & _WEBP_SIDE
    return None


def top_rows(data: Any, rows: int) -> np.ndarray | None:
    """At least so many rows, [H, W, C]. None leaves the file, and any fault in it, to Pillow."""
    found = size(data)
    if found is None or (codecs := _imagecodecs()) is None:
        return None
    shorter = bytearray(data)
    try:
        if data[:1] == b"R":
            struct.pack_into("<H", shorter, 28, min(found[1], rows + _MARGIN))
            return codecs.webp_decode(shorter)
        struct.pack_into(">I", shorter, 20, min(found[1], rows))
        struct.pack_into(">I", shorter, 29, zlib.crc32(shorter[12:29]))
        return np.atleast_3d(codecs.spng_decode(shorter))
    except (RuntimeError, ValueError):
        return None


def shorter_jpeg(data: Any, height_at: int, rows: int) -> Any:
    height = int.from_bytes(data[height_at : height_at + 2])
    if rows + _MARGIN >= height:
        return data
    return b"".join([data[:height_at], (rows + _MARGIN).to_bytes(2), data[height_at + 2 :]])


@functools.cache
def _imagecodecs() -> Any:
    try:
        return require("imagecodecs", "images")
    except ImportError as error:
        logging.getLogger("flash_data").warning("PNG and WebP go through Pillow, which is slower. %s", error)
        return None
