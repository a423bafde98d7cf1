"""A JPEG is read in several places at once. Pixels and errors must be those of reading it from its start."""

import contextlib
import random

import numpy as np
import pytest
from PIL import Image, ImageFile

from flash_data.codecs import images
from flash_data.errors import DataError
from tests.vision.pictures import by_pillow, encode, photo

pytestmark = pytest.mark.skipif(images.fast_path() is not None, reason=str(images.fast_path()))

WIDTH, HEIGHT = 803, 610
PHOTO = photo(WIDTH, HEIGHT)
NOISE = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
PICTURES = {
    "photo": (PHOTO, {"quality": 90, "optimize": True}),
    "grey": (PHOTO.convert("L"), {}),
    # Long codes, large values, and blocks that end without a code for it.
    "noise": (Image.fromarray(NOISE), {"quality": 100}),
    # Lanes run out of room in the plain part, which comes first.
    "uneven": (Image.fromarray(NOISE * (np.arange(HEIGHT) > 500)[:, None, None]), {"quality": 95}),
    # Where all blocks are alike, a lane may never fall into step.
    "periodic": (Image.fromarray(np.tile(NOISE[:8, :8], (77, 101, 1))[:HEIGHT, :WIDTH]), {}),
}
RESTARTS = [{}, {"restart_marker_rows": 1}, {"restart_marker_rows": 20}, {"restart_marker_blocks": 23}]


@pytest.fixture(params=[512, 256, 0], autouse=True)
def vectors(request, monkeypatch):
    monkeypatch.setattr(ImageFile, "MAXBLOCK", 1 << 22)
    images._native.allow_simd(request.param)
    yield
    images._native.allow_simd(True)


def cropped(data, left, top, right, bottom):
    out = np.empty((1, 3, bottom - top, right - left), np.uint8)
    plan = [left, top, right, bottom, 0, 0, right - left, bottom - top, 0]
    images.render([data], np.array([plan], float), out)
    return out[0].transpose(1, 2, 0)


@pytest.mark.parametrize("name", PICTURES)
def test_every_crop_equals_pillows(name):
    rng, (picture, options) = random.Random(0), PICTURES[name]
    for subsampling in range(3):
        for restarts in RESTARTS:
            data = encode(picture, subsampling=subsampling, **options, **restarts)
            expected = by_pillow(data)
            assert np.array_equal(images.decode(data), expected)
            for _ in range(3):
                (left, right), (top, bottom) = (sorted(rng.sample(range(side), 2)) for side in picture.size)
                found = cropped(data, left, top, right, bottom)
                assert np.array_equal(found, expected[top:bottom, left:right])


@pytest.mark.parametrize("restarts", RESTARTS)
def test_damage_is_noticed_where_it_is_reached_and_no_sooner(restarts):
    data = encode(PHOTO, subsampling=0, quality=90, **restarts)
    expected, middle = by_pillow(data), len(data) // 2
    while b"\xff" in data[middle - 1 : middle + 12]:
        middle += 1
    damaged = data[:middle] + b"\xff\0" * 6 + data[middle + 12 :]  # no code is all ones
    with pytest.raises(DataError, match="damaged"):
        images.decode(damaged)
    readable = 0
    with contextlib.suppress(DataError):
        for bottom in range(HEIGHT // 3 // 8 * 8, HEIGHT, 8):
            assert np.array_equal(cropped(damaged, 0, 0, WIDTH, bottom), expected[:bottom])
            readable = bottom
    # Pillow reads on through damage, so its first wrong row shows where that is.
    assert readable == (by_pillow(damaged) != expected).any((1, 2)).argmax() // 8 * 8


def test_data_that_ends_early_is_damage():
    data = encode(PHOTO, quality=90)
    for missing in (3, 40, 400, 4000, 40000):
        short = data[: -2 - missing].rstrip(b"\xff") + data[-2:]
        assert np.array_equal(cropped(short, 0, 0, WIDTH, 100), by_pillow(data)[:100])
        with pytest.raises(DataError, match="damaged"):
            images.decode(short)
