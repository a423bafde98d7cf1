"""COCO files as exporters write them: their paths, sizes, categories and masks."""

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

import flash_data as fd
from flash_data.vision import Coco, Detection
from tests.support.servers import FileServer
from tests.support.shards import write_samples
from tests.vision.test_annotation_tools import put

BOX = {"image_id": 0, "category_id": 1, "bbox": [10, 10, 30, 30]}


def document(*names, objects=(BOX,), categories=((1, "cone"),), **more):
    return {
        "images": [{"id": at, "file_name": name, **more} for at, name in enumerate(names)],
        "annotations": list(objects),
        "categories": [{"id": number, "name": name} for number, name in categories],
    }


@pytest.mark.parametrize(
    ("folder", "file", "prefix"),
    [
        ("images/train", "annotations/x.json", "images/train/"),
        ("images/train", "annotations/x.json", "train/"),
        ("images/train", "annotations/x.json", "../images/train/"),
        ("images/train", "annotations/x.json", "/home/ann/set/images/train/"),
        ("images/train", "annotations/x.json", "C:\\set\\images\\train\\"),
        ("train/JPEGImages", "train/x.json", "JPEGImages/"),
        ("train/data", "train/x.json", "data\\"),
        ("train", "train/x.json", ""),
        ("train", "train/x.json", "./"),
        ("images", "x.json", ""),
        ("images", "x.json", "/data/upload/3/"),
        ("images", "x.json", "https://studio.example/files/"),
    ],
)
@pytest.mark.parametrize("by_root", [False, True])
def test_images_are_found_by_what_their_names_say(tmp_path, folder, file, prefix, by_root):
    put(tmp_path, {file: document(*(prefix + name for name in ("gone.jpg", "a.jpg", "b.jpg")))})
    put(tmp_path, dict.fromkeys([f"{folder}/a.jpg", f"{folder}/b.JPG", "images/val/gone.jpg"]))
    with FileServer(tmp_path) as server:
        for root in (tmp_path, server.url):
            source = Coco(root if by_root else f"{root}/{folder}", f"{root}/{file}")
            assert [source[at]["image"].width for at in (1, 2)] == [64, 64]
            with pytest.raises(fd.DataError, match=r"gone\.jpg"):
                source[0]


@pytest.mark.parametrize(
    "name", ["val/1.jpg", "../val/1.jpg", "/set/val/1.jpg", "/set/val/images/1.jpg", "val/images/1.jpg"]
)
@pytest.mark.parametrize("folder", ["", "images", "train/images"])
def test_a_missing_image_is_not_taken_from_another_folder(tmp_path_factory, name, folder):
    root = tmp_path_factory.mktemp("set")
    put(root, {**dict.fromkeys(["1.jpg", "images/1.jpg", "train/images/1.jpg"]), "x.json": document(name)})
    with pytest.raises(fd.DataError, match=r"val/(images/)?1\.jpg"):
        Coco(root / folder, root / "x.json")[0]


def test_lvis_names_its_images_by_url_and_in_several_folders(tmp_path):
    file = document(None, None)
    for image, folder in zip(file["images"], ("val2017", "train2017"), strict=True):
        image["coco_url"] = f"http://images.example/{folder}/1.jpg"
    put(tmp_path, {"val2017/1.jpg": None, "train2017/1.jpg": None, "x.json": file})
    with pytest.raises(fd.DataError, match=r"outside.*train2017/1\.jpg.*holds them all"):
        len(Coco(tmp_path / "val2017", tmp_path / "x.json"))
    assert [s["__key__"] for s in Coco(tmp_path, tmp_path / "x.json")] == ["val2017/1.jpg", "train2017/1.jpg"]


@pytest.mark.parametrize("side", [-1, 0, None, "", "unknown", "NaN", [], float("nan")])
def test_a_size_that_is_not_known(tmp_path, side):
    put(tmp_path, {"a.jpg": None, "x.json": document("a.jpg", width=side, height=side)})
    assert Coco(tmp_path, tmp_path / "x.json")[0]["boxes"].tolist() == [[10, 10, 40, 40]]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"width": "32", "height": 48.0}, "drawn on one of 32 x 48"),
        ({"objects": [{"image_id": 0, "file_name": "a.png", "segments_info": []}]}, "panoptic"),
        ({"objects": [{"image_id": 0, "caption": "A cone."}]}, "captions"),
        ({"categories": [(1, "cone"), (1, "ball")]}, "both have the id 1"),
    ],
)
def test_refusals_name_their_cause(tmp_path, more, cause):
    put(tmp_path, {"a.jpg": None, "x.json": document("a.jpg", **more)})
    with pytest.raises(fd.DataError, match=cause):
        Coco(tmp_path, tmp_path / "x.json")[0]


def test_roboflows_heading_may_have_the_name_of_a_class(tmp_path):
    put(tmp_path, {"a.jpg": None, "val.json": document("a.jpg")})
    put(tmp_path, {"train.json": document("a.jpg", categories=enumerate(["cone", "ball", "cone"]))})
    module = fd.DataModule(*(Coco(tmp_path, tmp_path / f"{split}.json") for split in ("train", "val")))
    assert [module.source(split)[0]["labels"].tolist() for split in ("train", "val")] == [[1], [2]]


def code(pixels):
    return {
        "size": list(pixels.shape),
        "counts": coco_masks.encode(np.asfortranarray(pixels))["counts"].decode(),
    }


def masks_of(root, kind, segmentation, box=BOX["bbox"], size=None):
    good = {**BOX, "segmentation": [[10, 10, 40, 10, 40, 40]]}
    objects = [good, {**BOX, "bbox": box, "segmentation": segmentation}]
    put(root, {"a.jpg": None, "x.json": document("a.jpg", objects=objects)})
    source = Coco(root, root / "x.json", masks=True)
    if kind == "shard":
        targets = {name: np.array(source[0][name]).tolist() for name in ("boxes", "labels")}
        targets["masks"] = [good["segmentation"], segmentation]
        source = str(root / "0.tar")
        write_samples(source, [{"jpg": (root / "a.jpg").read_bytes(), "json": targets}])
    loader = fd.Loader(source, 1, task=Detection(size), train=False, device="cpu", num_workers=0)
    return next(iter(loader))[1][0]["masks"].numpy()


@pytest.mark.parametrize("kind", ["coco", "shard"])
@pytest.mark.parametrize(
    ("segmentation", "cause"),
    [
        ([], "only a box"),
        ([[]], "only a box"),
        (None, "only a box|no mask"),
        ([[10, 10, 30, 30]], "only a box"),
        ([[10, 10], [30, 30]], "only a box"),
        ([[70, 10, 90, 10, 90, 40]], "outside its image"),
        ([[0.2, 0.2, 0.6, 0.2, 0.6, 0.8]], "shares of the image"),
        (code(np.zeros((48, 64), np.uint8)), "without a pixel"),
        (code(np.ones((64, 48), np.uint8)), "height and width"),
        ({"size": [48, 64], "counts": []}, "do not add up"),
    ],
)
def test_an_object_without_pixels_is_refused(tmp_path, kind, segmentation, cause):
    with pytest.raises(fd.DataError, match=cause):
        masks_of(tmp_path, kind, segmentation)
    assert len(Coco(tmp_path, tmp_path / "x.json")[0]["boxes"]) == 2


@pytest.mark.parametrize("kind", ["coco", "shard"])
@pytest.mark.parametrize("shape", [(6,), (3, 2), (1, 3, 2)])
def test_a_ring_may_be_flat_or_pairs(tmp_path, kind, shape):
    usual, other = masks_of(tmp_path, kind, np.reshape([10, 10, 40, 10, 40, 40], shape).tolist())
    assert usual.any() and (usual == other).all()


@pytest.mark.parametrize("size", [None, (12, 16)])
@pytest.mark.parametrize(
    ("segmentation", "box"),
    [
        ([[20.1, 20.1, 20.3, 20.1, 20.3, 20.3]], [20.1, 20.1, 0.2, 0.2]),
        ([[20, 20, 25, 25, 30, 30]], [20, 20, 10, 10]),
        ([[20, 20, 21, 30]], [20, 20, 1, 10]),
        (code(np.pad(np.ones((1, 1), np.uint8), ((20, 27), (20, 43)))), [20, 20, 1, 1]),
    ],
)
def test_specks_and_hairlines_keep_a_pixel(tmp_path, segmentation, box, size):
    mask = masks_of(tmp_path, "coco", segmentation, box, size)[1]
    assert Image.fromarray(mask).getbbox()[:2] == ((5, 5) if size else (20, 20))


def test_an_object_without_area_is_still_dropped(tmp_path):
    assert len(masks_of(tmp_path, "coco", [], [70, 10, 20, 20])) == 1
