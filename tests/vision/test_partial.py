"""A crop of a PNG, WebP or progressive JPEG has the pixels of the whole, though less is decoded."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

import flash_data as fd
from flash_data.codecs import images, images_pillow
from tests.vision.pictures import photo

PHOTO = photo(130, 200, 4)
KINDS = {
    "png": ("RGB", {"format": "PNG"}),
    "grey png": ("L", {"format": "PNG"}),
    "png with alpha": ("RGBA", {"format": "PNG"}),
    "webp": ("RGB", {"format": "WEBP", "quality": 30}),
    "progressive": ("RGB", {"format": "JPEG", "progressive": True}),
    "progressive with restarts": ("RGB", {"format": "JPEG", "progressive": True, "restart_marker_rows": 1}),
    "cmyk": ("CMYK", {"format": "JPEG"}),
}


def saved(kind):
    file, (mode, options) = io.BytesIO(), KINDS[kind]
    PHOTO.convert(mode).save(file, **options)
    return file.getvalue()


def top(image, bottom, height):
    out = np.empty((1, 3, height, 60), np.uint8)
    images.render([image], np.array([[9, 0, 99, bottom, 0, 0, 60, height, 0]]), out)
    return out


@pytest.mark.parametrize("kind", KINDS)
def test_every_cut_gives_the_pixels_of_the_whole(kind):
    data = saved(kind)
    whole = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    for bottom in range(1, 201):
        height = max(1, bottom // 3)
        assert np.array_equal(top(data, bottom, height), top(whole, bottom, height)), bottom
    decoded = images.top_rows(data, 40)
    assert len(np.asarray(images_pillow.load(data, rows=40)[0]) if decoded is None else decoded) < 60


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_below_the_crop_is_still_refused(kind):
    with pytest.raises(fd.DataError, match=r"truncated|damaged"):
        top(saved(kind)[:-40], 20, 20)


def test_without_imagecodecs_pillow_reads_them(monkeypatch, caplog):
    expected = top(saved("png"), 50, 20)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    monkeypatch.setattr(images, "_imagecodecs", images._imagecodecs.__wrapped__)
    assert np.array_equal(top(saved("png"), 50, 20), expected)
    assert "pip install" in caplog.text
