"""One photo in every kind of file that Pillow reads."""

import functools
import io
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, ImageOps

from tests.vision.pictures import encode, photo, turned

# Written by libjpeg-turbo's cjpeg from photo(163, 121, 7), since Pillow cannot write them.
FIXTURES = Path(__file__).parents[1] / "fixtures" / "photos"
PHOTO = photo(163, 121, 7)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, bits, color, rows, *, interlaced=False):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, color, 0, 0, interlaced))
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def interlaced_png(pixels):
    passes = (0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)
    rows = [row for x, y, across, down in passes for row in pixels[y::down, x::across]]
    return png(*pixels.shape[1::-1], 8, 2, rows, interlaced=True)


def two_frames():
    return {"save_all": True, "append_images": [photo(163, 121, 8)]}


@functools.cache
def files():
    pixels, grey, cmyk = np.asarray(PHOTO), PHOTO.convert("L"), PHOTO.convert("CMYK")
    clear = Image.merge("RGBA", (*PHOTO.split(), grey))
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    jpeg, restarts = encode(PHOTO), encode(PHOTO, restart_marker_blocks=5)
    return {
        "baseline": jpeg,
        "4:4:4": encode(PHOTO, subsampling=0),
        "restarts": restarts,
        "grey": encode(grey),
        "progressive": encode(PHOTO, progressive=True),
        "progressive grey": encode(grey, progressive=True),
        "progressive with restarts": encode(PHOTO, progressive=True, restart_marker_rows=1),
        "cmyk": encode(cmyk),
        "progressive cmyk": encode(cmyk, progressive=True),
        "ycck": imagecodecs.jpeg8_encode(np.asarray(cmyk), colorspace="CMYK", outcolorspace="YCCK"),
        "rgb-coded": encode(PHOTO, keep_rgb=True),
        "lossless": imagecodecs.jpeg8_encode(pixels, lossless=True),
        "lossless grey": imagecodecs.jpeg8_encode(np.asarray(grey), lossless=True),
        **{file.stem: file.read_bytes() for file in sorted(FIXTURES.glob("*.jpg"))},
        "mpo": encode(PHOTO, "MPO", **two_frames()),
        "progressive mpo": encode(PHOTO, "MPO", progressive=True, **two_frames()),
        **{f"orientation {turn}": encode(PHOTO, exif=turned(turn)) for turn in range(2, 9)},
        "progressive and turned": encode(PHOTO, progressive=True, exif=turned(6)),
        "unreadable exif": encode(PHOTO, exif=b"Exif\0\0nonsense"),
        "thumbnail": encode(PHOTO, progressive=True, comment=encode(photo(8, 8))),
        "stray bytes": jpeg.replace(b"\xff\xdb", b"stray\xff\xdb", 1),
        "bytes before the end marker": jpeg[:-2] + bytes(9) + jpeg[-2:],
        "trailer": jpeg + b"\0\xff\xd8 a motion photo's video",
        "progressive with a trailer": encode(PHOTO, progressive=True) + b"trailer",
        "trailer for an end marker": jpeg[:-2] + b"a vendor's trailer" + bytes(200),
        "zeros for an end marker": restarts[:-2] + bytes(200),
        "markers for an end marker": jpeg[:-2] + b"a trailer \xff\xd3 with \xff\x01 markers",
        "cmyk without an end marker": encode(cmyk)[:-2] + b"a vendor's trailer",
        **{f"png {mode}": encode(PHOTO.convert(mode), "PNG") for mode in ("RGB", "L", "1", "P")},
        "png RGBA": encode(clear, "PNG"),
        "png LA": encode(clear.convert("LA"), "PNG"),
        "png of 4 bits": encode(PHOTO.quantize(16), "PNG", bits=4),
        "png with a clear colour": encode(PHOTO, "PNG", transparency=PHOTO.getpixel((5, 5))),
        "png with a clear grey": encode(grey, "PNG", transparency=128),
        "png with a clear palette": encode(clear.quantize(64), "PNG"),
        "png 16-bit grey": encode(deep, "PNG"),
        "png 16-bit": png(*PHOTO.size, 16, 2, (pixels.astype(np.uint16) * 257).astype(">u2")),
        "png interlaced": interlaced_png(pixels),
        "png animated": encode(PHOTO, "PNG", **two_frames()),
        "png turned": encode(PHOTO, "PNG", exif=turned(6)),
        "png with a trailer": encode(PHOTO, "PNG") + b"trailer",
        "png without its end": encode(PHOTO, "PNG")[:-12],
        "webp": encode(PHOTO, "WEBP"),
        "webp lossless": encode(PHOTO, "WEBP", lossless=True, method=0),
        "webp with alpha": encode(clear, "WEBP"),
        "webp animated": encode(PHOTO, "WEBP", **two_frames()),
        "webp turned": encode(PHOTO, "WEBP", exif=turned(8)),
        "webp with unreadable exif": encode(PHOTO, "WEBP", exif=b"nonsense, all of it"),
        **{f"tiff {mode}": encode(PHOTO.convert(mode), "TIFF") for mode in ("RGB", "L", "1", "P", "CMYK")},
        "tiff with alpha": encode(clear, "TIFF", compression="tiff_lzw"),
        "tiff of jpeg": encode(PHOTO.convert("YCbCr"), "TIFF", compression="jpeg"),
        "tiff fax": encode(PHOTO.convert("1"), "TIFF", compression="group4"),
        "tiff 16-bit grey": encode(deep, "TIFF"),
        "tiff of pages": encode(PHOTO, "TIFF", **two_frames()),
        "tiff turned": encode(PHOTO, "TIFF", exif=turned(6), compression="tiff_lzw"),
        "gif": encode(PHOTO, "GIF", transparency=3),
        "gif animated": encode(PHOTO, "GIF", **two_frames()),
        **{f"bmp {mode}": encode(PHOTO.convert(mode), "BMP") for mode in ("RGB", "1", "P", "RGBA")},
        "ppm": encode(PHOTO, "PPM"),
        "tga": encode(PHOTO, "TGA"),
        "jpeg 2000": encode(PHOTO.resize((40, 30)), "JPEG2000"),
        **{
            f"{name} of {size}": encode(PHOTO.resize(size), **options)
            for size in ((1, 1), (3, 4), (2, 90), (120, 1))
            for name, options in {
                "baseline": {},
                "progressive": {"progressive": True},
                "png": {"format": "PNG"},
                "webp": {"format": "WEBP"},
            }.items()
        },
    }


def in_pillow(data, exif=False):
    """In mode RGB. Pillow's own conversion would clip grey of 16 bits."""
    image = Image.open(io.BytesIO(data))
    if not exif and image.format == "TIFF" and image.tag_v2.get(0x0112) == 6:  # Pillow turns it unasked
        image = image.transpose(Image.Transpose.ROTATE_90)
    if exif and b"nonsense" not in data:
        image = ImageOps.exif_transpose(image)
    if image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGBA").convert("RGB")
