import logging
import mmap
import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

import flash_data as fd
from flash_data.codecs import images
from tests.vision.pictures import by_pillow, difference, encode, photo, turned

PHOTO = photo(163, 121)
needs_extension = pytest.mark.skipif(images.fast_path() is not None, reason=str(images.fast_path()))


@pytest.fixture(params=["simd", "portable", "pillow"])
def path(request, monkeypatch):
    native = images._native
    if request.param == "pillow":
        monkeypatch.setattr(images, "_native", None)
    elif native is None:
        pytest.skip(images.fast_path())
    else:
        native.allow_simd(request.param == "simd")
    yield request.param
    if native is not None:
        native.allow_simd(True)


def rendered(image, box, size, flip=False, **options):
    out = np.empty((1, 3, size[1], size[0]), np.uint8)
    images.render([image], np.array([[*box, 0, 0, *size, flip]], float), out, **options)
    return out[0].transpose(1, 2, 0)


def test_the_extension_is_built():
    assert images.fast_path() is None


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"quality": 30},
        {"quality": 100},
        {"optimize": True},
        {"restart_marker_rows": 1},
        {"restart_marker_blocks": 3},
    ],
)
def test_jpeg_pixels_equal_pillows_in_every_crop(path, subsampling, options):
    data = encode(PHOTO, subsampling=subsampling, **options)
    expected = by_pillow(data)
    for left, top, right, bottom in [
        (0, 0, 163, 121),
        (16, 16, 32, 32),
        (47, 63, 163, 121),
        (161, 0, 162, 1),
    ]:
        found = rendered(data, (left, top, right, bottom), (right - left, bottom - top))
        assert np.array_equal(found, expected[top:bottom, left:right])


def test_chroma_that_is_halved_only_vertically(path):
    data = bytearray(encode(photo(64, 64), subsampling=1))
    data[data.index(b"\xff\xc0") + 11] = 0x12  # a square image has as many MCUs either way
    assert np.array_equal(images.decode(bytes(data)), by_pillow(data))


@needs_extension
def test_baseline_jpegs_do_not_reach_pillow(monkeypatch):
    files = [encode(PHOTO), encode(PHOTO.convert("L")), encode(PHOTO, restart_marker_rows=1)]
    monkeypatch.setattr(Image, "open", None)
    assert [images.decode(data).shape for data in files] == [(121, 163, 3)] * 3


def test_real_photos(real_data):
    for file in sorted(real_data.glob("coco-mini/*/*.jpg")):
        data = file.read_bytes()
        expected = by_pillow(data)
        assert np.array_equal(images.decode(data), expected)
        for side in (416, 100, 50):
            resized = Image.fromarray(expected).resize((side, side), Image.BILINEAR)
            assert difference(images.resize(data, side, side), resized).mean() < 1.5


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("RGBA", "PNG", {}),
        ("LA", "PNG", {}),
        ("1", "PNG", {}),
        ("P", "PNG", {}),
        ("P", "GIF", {"transparency": 3}),
        ("RGB", "WEBP", {}),
        ("RGB", "BMP", {}),
        ("RGB", "TIFF", {}),
        ("RGB", "PPM", {}),
    ],
)
def test_every_kind_of_image(path, mode, format, options):
    data = encode(PHOTO.convert(mode), format, **options)
    image = fd.EncodedImage(memoryview(data))
    assert images.looks_like_image(data)
    assert (image.width, image.height) == PHOTO.size
    assert np.array_equal(image.decode().permute(1, 2, 0), by_pillow(data))


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bit_grey_is_scaled_not_clipped(format):
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    assert np.array_equal(images.decode(encode(Image.fromarray(levels * 257), format))[..., 1], levels)


def test_an_encoded_image_pickles_with_its_setting():
    image = fd.EncodedImage(memoryview(encode(PHOTO, exif=turned(3))), exif=False)
    assert pickle.loads(pickle.dumps(image)) == image != fd.EncodedImage(image.data)


@pytest.mark.parametrize("size", [(224, 224), (50, 37), (17, 90), (5, 3), (1, 1), (163, 60)])
def test_resize_agrees_with_pillow_from_every_kind_of_source(path, size):
    box, packed = (10.5, 3, 160, 118.25), np.asarray(PHOTO)
    expected = np.asarray(PHOTO.resize(size, Image.BILINEAR, box))
    sources = [
        PHOTO,
        packed,
        np.asarray(PHOTO.convert("RGBA")),
        np.ascontiguousarray(packed.transpose(2, 0, 1)).transpose(1, 2, 0),
        packed[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    ]
    for source in sources:
        assert difference(rendered(source, box, size), expected).max() <= 2
        assert difference(rendered(source, box, size, flip=True), expected[:, ::-1]).mean() < 0.5


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 1}, {}, {"progressive": True}])
def test_large_jpegs_are_shrunk_while_decoding_and_stay_close(path, options):
    data = encode(photo(1003, 771), **options)
    whole = Image.fromarray(by_pillow(data))
    for side in (150, 80, 40):
        for box in ((0, 0, 1003, 771), (203, 101, 1003, 771)):
            expected = whole.resize((side, side), Image.BILINEAR, box)
            assert difference(rendered(data, box, (side, side)), expected).mean() < 1.5


def test_fine_stripes_do_not_alias(path):
    stripes = np.zeros((90, 900, 3), np.uint8)
    stripes[:, ::2] = 255
    assert difference(images.resize(stripes, 30, 101)[:, 1:-1], 127.5).max() < 3


def test_color_and_fill(path):
    matrix = np.float32([[[0, 1, 0, 10], [1.5, 0, -0.5, 0], [0.2, 0.2, 0.2, -30]]])
    out = np.zeros((1, 3, 130, 170), np.uint8)
    images.render([PHOTO], np.array([[0, 0, 163, 121, 4, 5, 163, 121, 0.0]]), out, colors=matrix, fill=114)
    expected = np.full((130, 170, 3), 114.0)
    expected[5:126, 4:167] = (np.asarray(PHOTO) @ matrix[0, :, :3].T + matrix[0, :, 3]).clip(0, 255)
    assert difference(out[0].transpose(1, 2, 0), expected).max() < 0.7


@needs_extension
def test_read_only_maps_and_pil_images_are_read_in_place(tmp_path):
    pixels = np.asarray(photo(64, 64))
    (tmp_path / "raw").write_bytes(pixels.tobytes())
    with open(tmp_path / "raw", "rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8).reshape(64, 64, 3)
    assert images._readable(mapped) is mapped
    assert np.array_equal(images.decode(mapped), pixels)
    if hasattr(PHOTO, "__arrow_c_array__"):
        assert not isinstance(images._readable(PHOTO), np.ndarray)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_truncation_is_noticed_even_below_the_crop(path, options, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encode(
        PHOTO, comment=encode(photo(8, 8)), **options
    )  # as a thumbnail does, it holds an end marker
    for end in (len(data) - 2, len(data) * 3 // 4):
        with pytest.raises(fd.DataError, match="truncated"):
            rendered(data[:end], (0, 0, 16, 16), (16, 16))


@needs_extension
@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}])
def test_a_cut_jpeg_that_was_given_an_end_marker(options):
    data = encode(PHOTO, **options)
    with pytest.raises(fd.DataError, match="cut short"):
        images.decode(data[: len(data) // 2] + b"\xff\xd9")


def test_bytes_after_the_end_marker_are_harmless(path):
    data = encode(PHOTO)
    assert np.array_equal(images.decode(data + b"\0\xff\xd8 a motion photo's video"), by_pillow(data))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>404", "<html>"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "PostScript.*not supported"),
        (encode(PHOTO, "PNG")[:999], "truncated"),
    ],
    ids=["empty", "html", "postscript", "png"],
)
def test_what_is_no_image_says_so(path, data, cause):
    with pytest.raises(fd.DataError, match=cause):
        images.decode(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13100, 60000])
def test_the_pixel_limit(path, side):
    jpeg, png = bytearray(encode(PHOTO)), bytearray(encode(PHOTO, "PNG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    struct.pack_into(">II", png, 16, side, side)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for data in (jpeg, png):
        with pytest.raises(fd.DataError, match="limit of 170,000,000"):
            images.decode(bytes(data))


@needs_extension
@pytest.mark.parametrize("plan", [[0, 0, 164, 10, 0, 0, 8, 8, 0], [0, 0, 9, 9, 1, 0, 8, 8, 0], [np.nan] * 9])
def test_plans_outside_the_image_or_the_output_are_refused(plan):
    for image in (encode(PHOTO), np.asarray(PHOTO)):
        with pytest.raises(ValueError, match="plan"):
            images.render([image], np.array([plan], float), np.empty((1, 3, 8, 8), np.uint8))


def test_the_fallback_says_once_that_it_is_slower(monkeypatch, caplog):
    monkeypatch.setattr(images, "_native", None)
    images._say_slower.cache_clear()
    with caplog.at_level(logging.WARNING, "flash_data"):
        images.decode(PHOTO), images.decode(PHOTO)
    assert caplog.text.count("slower") == 1
