import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import flash_data as fd
from flash_data.cli.main import main
from flash_data.vision import Paired, Segmentation
from tests.vision.objects import first_batch
from tests.vision.test_annotated_sources import write
from tests.vision.test_secrets import SECRET, guarded, urls

FIELDS = {"image": "images", "mask": "masks"}


def filled(value):
    return Image.new("L", (80, 40), value)


def labels(source):
    return first_batch(source, Segmentation(None), train=False)[1]


LAYOUTS = {
    "folders": (FIELDS, "images/{}.jpg", "masks/{}.png"),
    "capitals": ({"image": "a/*.jpg", "mask": "b/*_m.PNG"}, "a/{}.JPG", "b/{}_m.png"),
    "cityscapes": (
        {"image": "left/train/*_leftImg8bit.png", "mask": "gt/train/**/*_gtFine_labelIds.png"},
        "left/train/ulm/{}_leftImg8bit.png",
        "gt/train/ulm/{}_gtFine_labelIds.png",
    ),
    "one folder": ({"image": "*.png", "mask": "*_mask.png"}, "{}.png", "{}_mask.png"),
    "folder and pattern": ({"mask": "*_mask.png", "image": "."}, "{}.png", "{}_mask.png"),
    "by extension": ({"image": ".", "mask": "*.png"}, "{}.jpg", "{}.png"),
    "inside": ({"image": "a", "label": "a/b"}, "a/{}.png", "a/b/{}.png"),
    "folder each": ({"image": "*/photo.*", "seg": "*/gt"}, "{}/photo.jpg", "{}/gt.png"),
    "prefixes": ({"image": "a/img_*", "mask": "a/seg_*.tif"}, "a/img_{}.tif", "a/seg_{}.tif"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("whole", [False, True])
def test_each_photo_gets_its_own_map(tmp_path, layout, whole):
    fields, photo, mask = LAYOUTS[layout]
    root = tmp_path / "a [set]"
    for number, name in enumerate(["a", "a.b", "a b", "a_1"], 1):
        write(root, {photo.format(name): filled(number * 50), mask.format(name): filled(number)})
        write(root, {photo.format(name) + ".json": "{}", mask.format(name) + ".aux.xml": "<a/>"})
    source = (
        Paired({name: f"{root}/{value}" for name, value in fields.items()})
        if whole
        else Paired(fields, root=root)
    )
    images, maps = first_batch(source, Segmentation(None), train=False)
    assert sorted(maps[:, 0, 0].tolist()) == [1, 2, 3, 4] and source.classes is None
    assert (images[:, 0, 0, 0] * 255 / 50).round().tolist() == maps[:, 0, 0].tolist()


def test_any_fields_and_arrays(tmp_path):
    write(tmp_path, {"left/a.png": None, "right/a.jpg": None, "depth/a.png": filled(255), "seg/.keep": ""})
    np.save(tmp_path / "seg/a.npy", np.full((40, 80), 300))
    source = Paired({name: name for name in ("left", "right", "depth", "seg")}, root=tmp_path)
    (sample,) = source
    assert list(sample) == ["left", "right", "depth", "seg", "__key__"] and sample["__key__"] == "a.png"
    assert sample["depth"].decode("raw").unique().tolist() == [255] and labels(source).unique() == 300


@pytest.mark.parametrize(
    ("extra", "message", "mended"),
    [
        ("images/b.jpg", r"images/b.jpg: it has no 'mask'.*add its partner", None),
        ("masks/b.png", r"masks/b.png: it has no 'image'.*move it out", None),
        ("masks/a.tif", r"both 'a.png' and 'a.tif'.*such as \*\.tif", "masks/*.tif"),
    ],
)
def test_a_file_without_one_partner_is_named(tmp_path, extra, message, mended):
    write(tmp_path, {"images/a.jpg": None, "masks/a.png": filled(1), extra: filled(1)})
    with pytest.raises(fd.DataError, match=message):
        len(Paired(FIELDS, root=tmp_path))
    if mended is None:
        (tmp_path / extra).unlink()
    assert len(Paired(FIELDS | {"mask": mended or "masks"}, root=tmp_path)) == 1


def test_several_splits_are_refused(tmp_path):
    for split in ("Training", "validation"):
        write(tmp_path, {f"images/{split}/a.jpg": None, f"masks/{split}/a.png": filled(1)})
    with pytest.raises(fd.DataError, match="several splits"):
        len(Paired(FIELDS, root=tmp_path))
    assert len(Paired({"image": "images/Training", "mask": "masks/Training"}, root=tmp_path)) == 1


def test_a_map_of_another_size_is_named(tmp_path):
    write(tmp_path, {"images/a.jpg": None, "masks/a.png": Image.new("L", (8, 4), 1)})
    with pytest.raises(fd.DataError, match=r"a.jpg: the image is 80 x 40"):
        Paired(FIELDS, root=tmp_path)[0]


@pytest.fixture
def colored(tmp_path):
    files = {
        "train/images/a #1.jpg": None,
        "train/images/b.jpg": None,
        "class_dict.csv": "sky,0,0,9\nsea,0,9,0",
    }
    files["train/masks/a #1.png"] = Image.new("RGB", (80, 40), (0, 9, 0))
    files["train/masks/b.png"] = Image.new("RGB", (80, 40), (0, 0, 9))
    return write(tmp_path / "set", files) / "train"


def test_it_is_a_whole_source(tmp_path, colored):
    source = Paired(FIELDS, root=colored)
    fd.testing.check_source(source)
    expected = labels(source)
    assert expected[:, 0, 0].tolist() == [1, 0] and labels(pickle.loads(pickle.dumps(source))).equal(expected)
    arguments = {"fields": FIELDS, "root": str(colored), "classes": {"sky": "#000009", "sea": [0, 9, 0]}}
    config = {"data": {"train": {"class_path": "flash_data.vision.Paired", "init_args": arguments}}}
    write(tmp_path, {"config.yaml": json.dumps(config)})
    for output in (tmp_path / "out.tar", tmp_path / "out.pack"):
        assert main(["pack", str(tmp_path / "config.yaml"), "-o", str(output), "--workers", "1"]) == 0
        with fd.Loader(output, 2, task=Segmentation(None), train=False, device="cpu") as loader:
            assert next(iter(loader))[1].equal(expected)


def test_a_cache_notices_another_table_or_map(tmp_path, colored):
    def cached():
        task, source = Segmentation(None), Paired(FIELDS, root=colored)
        return first_batch(source, task, False, cache=tmp_path / "cache")[1][:, 0, 0].tolist()

    assert cached() == [1, 0]
    write(colored.parent, {"class_dict.csv": "sky,0,9,0\nsea,0,0,9"})
    assert cached() == [0, 1]
    write(colored, {"masks/b.png": Image.new("RGB", (80, 40), (0, 9, 0))})
    assert cached() == [0, 0]


@pytest.mark.parametrize("access", ["password", "signature"])
def test_from_a_server(colored, access):
    with guarded(colored.parent) as server:
        url, renewed = urls(server, access), urls(server, access, "another")
        whole = Paired({"image": url("train/images"), "mask": url("train/masks/*.png")})
        for source in (whole, Paired(FIELDS, root=url("train"))):
            torch.testing.assert_close(labels(source), labels(Paired(FIELDS, root=colored)))
        key = source.make_reader().cache_key()
        assert key == Paired(FIELDS, root=renewed("train")).make_reader().cache_key()
        (colored / "masks/b.png").unlink()
        with pytest.raises(fd.DataError, match=r"b\.jpg") as caught:
            len(Paired(FIELDS, root=url("train")))
        assert SECRET not in repr([key, str(caught.value), source[0]])
