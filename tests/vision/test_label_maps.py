"""Masks, however they were saved, against the classes that they were painted from."""

import ast
import re

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image, ImageFilter
from pyarrow import parquet
from torchvision.transforms import v2

import flash_data as fd
from flash_data.vision import Paired, Segmentation, Voc
from tests.support.shards import write_samples
from tests.vision.objects import first_batch
from tests.vision.pictures import encode, photo
from tests.vision.test_annotated_sources import write

PHOTO = encode(photo(48, 32))
BLANK = np.zeros((32, 48), np.uint8)
DISC = (np.hypot(*np.ogrid[-15:17, -21:27]) < 11).astype(np.uint8)
THREE = DISC + (np.arange(48) > 40).astype(np.uint8) * 2
COLORS = np.array([[0, 0, 0], [250, 50, 83], [128, 128, 128]], np.uint8)
NAMES = ["background", "leaf", "grey stone"]


def png(values, mode=None):
    return encode(Image.fromarray(values).convert(mode), "PNG")


def with_palette(ids, colors):
    image = Image.fromarray(ids)
    image.putpalette(np.ravel(colors).tolist())
    return encode(image, "PNG")


def optimised(pixels):
    """With a palette of its own colours alone, brightest first."""
    colors, ids = np.unique(255 - pixels.reshape(-1, 3), axis=0, return_inverse=True)
    return with_palette(ids.reshape(pixels.shape[:2]).astype(np.uint8), 255 - colors)


def smoothed(ids):
    return Image.fromarray(ids * 255).filter(ImageFilter.GaussianBlur(1))


@pytest.fixture(params=["Paired", "Voc"])
def opener(request, tmp_path):
    def make(maps, files=(), **options):
        for number, data in enumerate(maps):
            write(
                tmp_path, {f"JPEGImages/{number:03}.jpg": PHOTO, f"SegmentationClass/{number:03}.png": data}
            )
        write(tmp_path, dict(files))
        if request.param == "Voc":
            return Voc(tmp_path, segmentation=True, **options)
        return Paired({"image": "JPEGImages", "mask": "SegmentationClass"}, root=tmp_path, **options)

    return make


def labels(source, **options):
    with fd.Loader(source, 1, task=Segmentation(None, **options), train=False, num_workers=0) as loader:
        return np.concatenate([batch[1].cpu() for batch in loader])


def advice(error, number=0):
    return ast.literal_eval(re.findall(r"classes=(\{.*?\})", error.value.fix)[number])


BLACK_AND_WHITE = {
    "grey": lambda ids: png(ids * 255),
    "1 bit": lambda ids: png(ids * 255, "1"),
    "1 bit among grey": lambda ids: png(ids * 255, "1" if ids.all() else "L"),
    "RGB": lambda ids: png(ids * 255, "RGB"),
    "RGBA": lambda ids: png(ids * 255, "RGBA"),
    "on transparent": lambda ids: png(np.dstack([ids * 255] * 4)),
    "grey palette": lambda ids: png(ids * 255, "P"),
    "own palettes": lambda ids: optimised(np.dstack([ids * 255] * 3)),
    "white first": lambda ids: with_palette(1 - ids, [(255, 255, 255), (0, 0, 0)]),
    "JPEG": lambda ids: encode(Image.fromarray(ids * 255).convert("RGB")),
    "smoothed": lambda ids: encode(smoothed(ids), "PNG"),
}


@pytest.mark.parametrize("form", BLACK_AND_WHITE)
def test_black_and_white_are_two_classes(opener, form):
    truth = np.stack([*[BLANK] * 20, DISC, BLANK + 1, BLANK])
    source = opener(map(BLACK_AND_WHITE[form], truth))
    assert (labels(source) != truth).sum() <= (8 if form == "smoothed" else 0)
    assert source.classes == ["background", "foreground"]


@pytest.mark.parametrize("place", [0, 17, 39])
def test_one_map_with_a_class_makes_255_void(opener, place):
    truth = np.stack([DISC * 255] * 40)
    truth[place, :4] = 1
    assert np.array_equal(labels(opener(map(png, truth))), truth)


def test_vocs_palette_says_that_255_is_void(opener):
    assert np.array_equal(
        labels(opener([with_palette(DISC * 255, [0] * 765 + [224, 224, 192])]))[0], DISC * 255
    )


@pytest.mark.parametrize("values", [(0, 128, 255), (0, 7, 26), (255, 18, 181)])
def test_areas_of_grey_are_classes(opener, values):
    truth = np.array(values, np.uint8)[THREE]
    assert np.array_equal(labels(opener([png(truth)]))[0], truth)
    assert np.array_equal(labels(opener([], classes=dict(zip(NAMES, values, strict=True))))[0], THREE)


def test_two_names_go_to_black_and_white(opener):
    for names, expected in ((["sea", "ship"], DISC), (["ship", "background"], 1 - DISC)):
        source = opener([png(DISC * 255)], classes=names)
        assert source.classes == names and np.array_equal(labels(source)[0], expected)


@pytest.mark.parametrize(
    ("maps", "files"),
    [([DISC * 255] * 2, {"class_names.txt": "\n".join(NAMES)}), ([DISC * 255, DISC, DISC * 255], {})],
)
def test_an_unclear_white_is_refused_until_classes_say(opener, maps, files):
    with pytest.raises(fd.DataError, match="black and white") as caught:
        labels(opener(map(png, maps), files))
    assert np.array_equal(labels(opener([], classes=advice(caught, 0))), np.stack(maps) > 0)
    assert np.array_equal(labels(opener([], classes=advice(caught, 1))), maps)


def test_a_class_that_the_first_look_missed_is_refused(opener, monkeypatch):
    monkeypatch.setattr("flash_data.vision.sources.label_maps.MOST_LOOKED_AT", 1)
    truth = np.stack([DISC * 255] * 20)
    truth[2, :4] = 1
    with pytest.raises(fd.DataError, match=r"002.png.*read as black and white") as caught:
        list(fd.Loader(opener(map(png, truth)), task=Segmentation(8), on_error="skip", num_workers=0))
    assert np.array_equal(labels(opener([], classes=advice(caught))), truth)


TABLES = {
    "labelmap.txt": "# label:color_rgb\nleaf:250,50,83::\nbackground:0,0,0::\ngrey stone:128,128,128::",
    "SegmentationClass/labelmap.txt": "leaf:250,50,83::\ngrey stone:128,128,128::",
    "label_colors.txt": "0 0 0\t\tbackground\r\n250 50 83\tleaf\r\n128 128 128 grey stone\r\n",
    "class_dict.CSV": '\ufeffname,r,g,b\nbackground,0,0,0\nleaf,250, 50, 83\n"grey stone",128,128,128\n',
    "class_dict.csv": "background;0;0;0\nleaf;250;50;83\ngrey stone;128;128;128\n;;;",
}
COLORED = {
    "RGB": lambda ids: png(COLORS[ids]),
    "RGBA": lambda ids: png(COLORS[ids], "RGBA"),
    "palette": lambda ids: with_palette(ids, COLORS),
    "palette in another order": lambda ids: with_palette(2 - ids, COLORS[::-1]),
    "own palettes": lambda ids: optimised(COLORS[ids]),
    "grey where it can be": lambda ids: png(COLORS[ids], "RGB" if (ids == 1).any() else "L"),
}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("form", COLORED)
def test_colors_become_the_listed_classes(opener, table, form):
    truth = np.stack([DISC * 2, THREE, BLANK])
    source = opener(map(COLORED[form], truth), {table: TABLES[table]})
    assert source.classes == NAMES and np.array_equal(
        [sample["mask"].decode("raw")[0] for sample in source], truth
    )


@pytest.mark.parametrize(
    ("table", "text", "stored"),
    [
        ("label_colors.txt", TABLES["label_colors.txt"], THREE),
        ("label_colors.txt", TABLES["label_colors.txt"], COLORS[DISC * 2]),
        ("class_names.txt", "\n".join(NAMES), THREE),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, leaf\n2, grey stone", THREE),
        ("_classes.csv", "Pixel Value, Class\n0, background\n10, leaf\n20, grey stone", THREE * 10),
    ],
)
def test_grey_maps_beside_a_table(opener, table, text, stored):
    source = opener([png(stored)], {table: text})
    assert source.classes == NAMES and np.array_equal(
        labels(source)[0], THREE if stored.ndim == 2 else DISC * 2
    )


@pytest.mark.parametrize("form", ["RGB", "palette"])
def test_an_unlisted_color_is_refused(opener, form):
    table = "background:0,0,0::\nleaf:250,50,83::\n"
    with pytest.raises(fd.DataError, match=r"000.png.*colour \[128, 128, 128\].*labelmap.txt.*add it there"):
        labels(opener([COLORED[form](THREE)], {"labelmap.txt": table}))
    if form == "palette":
        assert np.array_equal(labels(opener([], classes=NAMES))[0], THREE)
    assert np.array_equal(labels(opener([], {"labelmap.txt": table + "stone:128,128,128::"}))[0], THREE)


@pytest.mark.parametrize("form", ["RGB", "own palettes"])
def test_colors_without_a_table_are_refused(opener, form):
    with pytest.raises(fd.DataError, match="no table") as caught:
        labels(opener(map(COLORED[form], [DISC * 2, THREE])))
    colors = np.array(list(advice(caught).values()))
    assert np.array_equal(colors[labels(opener([], classes=advice(caught)))[1]], COLORS[THREE])


@pytest.mark.parametrize(
    ("data", "files", "cause"),
    [
        (encode(Image.fromarray(THREE)), {}, "is a JPEG"),
        (png(THREE), {"class_names.txt": "leaf\nstone"}, "holds 2, but .* only 2 classes"),
        (png(THREE), {"label_colors.txt": "0 0 0 a\nleaf"}, "line 2 is not a class"),
    ],
    ids=["JPEG", "too few names", "bad table"],
)
def test_what_cannot_be_classes_is_refused_until_names_are_given(opener, data, files, cause):
    with pytest.raises(fd.DataError, match=cause):
        labels(opener([data], files))
    assert labels(opener([], classes=NAMES)).shape == (1, 32, 48)


def test_a_damaged_map_is_left_to_its_sample(opener):
    source = opener([b"", png(DISC * 255)])
    assert source[1]["mask"].decode("raw").max() == 1
    with pytest.raises(fd.DataError, match=r"000\.png"):
        source[0]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def held_in(kind, maps, folder):
    samples = [{"image": fd.EncodedImage(PHOTO), "mask": fd.EncodedImage(data)} for data in maps]
    if kind == "tar":
        return write_samples(folder / "a.tar", [{"jpg": PHOTO, "png": data} for data in maps])
    if kind == "table":
        parquet.write_table(pa.table({"image": [PHOTO] * len(maps), "mask": maps}), folder / "a.parquet")
        return folder / "a.parquet"
    return Stream(samples) if kind == "stream" else samples


@pytest.mark.parametrize("kind", ["list", "tar", "table", "stream"])
@pytest.mark.parametrize("form", ["grey", "RGB", "JPEG", "smoothed"])
def test_white_from_any_source_is_refused_until_binary_says(tmp_path, kind, form):
    truth = np.stack([BLANK, DISC, DISC])
    source = held_in(kind, list(map(BLACK_AND_WHITE[form], truth)), tmp_path)
    with pytest.raises(fd.DataError, match="binary=True"):
        labels(source)
    assert (labels(source, binary=True) != truth).sum() <= (16 if form == "smoothed" else 0)
    assert labels(source, binary=False).max() == 255


@pytest.mark.parametrize(("kind", "first"), [("list", 20), ("tar", 20), ("stream", 1)])
def test_void_from_any_source_stays_void(tmp_path, kind, first):
    truth = np.stack([*[DISC * 255] * first, THREE, DISC * 255, DISC * 255])
    assert np.array_equal(labels(held_in(kind, list(map(png, truth)), tmp_path)), truth)


@pytest.mark.parametrize("slot", ["transform", "augment", "recipe"])
@pytest.mark.parametrize("cache", [None, "memory"])
def test_with_binary_padding_is_still_ignored(tmp_path, slot, cache):
    given = {slot: v2.Pad(2)}
    task = Segmentation(None, binary=True, **given if slot == "recipe" else {"recipe": []})
    options = {"task": task, "cache": cache, "num_workers": 0} | ({} if slot == "recipe" else given)
    data = fd.DataModule(held_in("list", [png(DISC * 255)], tmp_path), batch_size=1, **options)
    assert np.array_equal(next(iter(data.train_dataloader()))[1][0], np.pad(DISC, 2, constant_values=255))


def test_worker_processes_look_further_too(tmp_path):
    samples = held_in("list", [png(DISC * 255)] * 2, tmp_path)
    with pytest.raises(fd.DataError, match="binary=True"):
        first_batch(samples, Segmentation(8), num_workers=1, executor="process", on_error="skip")
