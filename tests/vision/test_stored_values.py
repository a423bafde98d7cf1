"""A picture keeps its own bands and numbers, whatever its format: those that another library encoded."""

import io
import itertools

import cv2
import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

import flash_data as fd


def opencv(extension, *options):
    def encode(values):
        colors = [2, 1, 0, 3][: values.shape[2]] if values.shape[2] > 1 else [0]
        return cv2.imencode(extension, values[..., colors], options)[1].tobytes()

    return encode


def tiff(**options):
    def encode(values):
        planes = np.moveaxis(values, 2, 0) if options.get("planarconfig") == "separate" else values
        return imagecodecs.tiff_encode(np.ascontiguousarray(planes.squeeze()), **options)

    return encode


def pnm(values):
    """With the range of the values as its own."""
    height, width, bands = values.shape
    header = f"P{5 if bands == 1 else 6} {width} {height} {values.max()}\n"
    return header.encode() + values.astype(values.dtype.newbyteorder(">")).tobytes()


def deep_avif(values):
    return imagecodecs.avif_encode(values, level=100, bitspersample=10, pixelformat="yuv444")


WHOLE, ANY = (
    ("uint8", "uint16"),
    ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"),
)
FORMATS = {
    "png": (lambda values: imagecodecs.png_encode(values.squeeze()), (1, 2, 3, 4), WHOLE),
    "png by OpenCV": (opencv(".png"), (1, 3, 4), WHOLE),
    "tiff by OpenCV": (opencv(".tif"), (1, 3, 4), WHOLE),
    "grey tiff": (tiff(), (1,), ANY),
    "rgb tiff with more bands": (tiff(photometric="rgb", extrasample=0, compression="lzw"), (3, 4), ANY),
    "planar tiff": (tiff(photometric="rgb", planarconfig="separate"), (3,), ANY),
    "tiff of many bands": (tiff(photometric="minisblack", planarconfig="contig", extrasample=0), (2, 5), ANY),
    "pnm": (pnm, (1, 3), WHOLE),
    "pnm as text": (opencv(".pnm", cv2.IMWRITE_PXM_BINARY, 0), (1, 3), WHOLE),
    "jpeg 2000": (lambda values: imagecodecs.jpeg2k_encode(values.squeeze(), level=0), (1, 3, 4), WHOLE),
    "jpeg 2000 of 12 bits": (
        lambda values: imagecodecs.jpeg2k_encode(values.squeeze(), level=0, bitspersample=12),
        (1, 3),
        ("uint16",),
    ),
    "avif": (deep_avif, (3,), ("uint16",)),
    "webp": (lambda values: imagecodecs.webp_encode(values, lossless=True), (3, 4), ("uint8",)),
    "bmp": (opencv(".bmp"), (1, 3), ("uint8",)),
}
CASES = [(name, *case) for name, (_, *ranges) in FORMATS.items() for case in itertools.product(*ranges)]


def values_of(bands, dtype):
    dtype = np.dtype(dtype)
    low, high = -100 if dtype.kind in "if" else 1, 120 if dtype.itemsize == 1 else 1000
    return np.random.default_rng(0).uniform(low, high, (9, 12, bands)).astype(dtype)


def default_batch(*images):
    with fd.Loader([{"x": image} for image in images], len(images), num_workers=0, device="cpu") as loader:
        return next(iter(loader))["x"]


@pytest.mark.parametrize(("name", "bands", "dtype"), CASES)
def test_bands_and_numbers_are_kept(name, bands, dtype):
    values = values_of(bands, dtype)
    image = fd.EncodedImage(memoryview(FORMATS[name][0](values)))
    for decoded in (image.decode("raw").numpy(), default_batch(image)[0].numpy()):
        assert np.array_equal(decoded.transpose(1, 2, 0), values)
        assert (image.bands, image.dtype) == (bands, decoded.dtype)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize(("name", "bands", "dtype"), [case for case in CASES if case[1:] == (3, "uint16")])
def test_a_cut_file_is_refused(name, bands, dtype):
    data = FORMATS[name][0](values_of(bands, dtype))
    with pytest.raises(fd.DataError):
        fd.EncodedImage(data[: len(data) // 2]).decode("raw")


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", "GIF"])
def test_a_palette_keeps_its_indices(kind):
    image = Image.frombytes("P", (3, 1), bytes([1, 2, 0]))
    image.putpalette([9, 0, 0, 128, 0, 0, 0, 128, 0])
    assert default_batch(fd.EncodedImage(saved(image, kind))).tolist() == [[[[1, 2, 0]]]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_values_turn_as_photos_do(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(values_of(1, "uint16")[..., 0]), "PNG", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert np.array_equal(fd.EncodedImage(data, exif=True).decode("raw")[0], expected)


def test_jpegs_of_any_mode_are_stacked_as_rgb():
    photos = [fd.EncodedImage(saved(Image.new(mode, (8, 8)), "JPEG")) for mode in ("L", "RGB", "CMYK")]
    assert default_batch(*photos).shape == (3, 3, 8, 8)
    assert [photo.bands for photo in photos] == [1, 3, 4]
