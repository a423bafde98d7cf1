import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_masks

import flash_data as fd
from flash_data.cli.main import main
from flash_data.vision import Coco, Detection, Voc, Yolo
from tests.support.servers import FileServer
from tests.vision.pictures import photo, turned

BOX, BOXES = "1 0.5 0.5 0.5 0.25\n", [[20, 15, 60, 25]]
OUTLINE = "0 0.25 0.25 0.75 0.25 0.5 0.75\n"
POSE = "0 0.5 0.5 0.5 0.5 0.5 0.25 2 0.25 0.5 1 0.9 0.9 0\n"
NAMES = "names: {0: cat, 1: no}\n"
XML = """<?xml version="1.0" encoding="utf-8"?>
<annotation><filename>wrong.jpg</filename><size><width>80</width><height>40</height></size>
<object><name>dog</name><difficult>1</difficult>
  <part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>
  <bndbox><ymax>25</ymax><xmin>21</xmin><ymin>16.0</ymin><xmax>60</xmax></bndbox>
</object></annotation>
"""


def write(root, files):
    """None is a photo of 80 x 40."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, Image.Image):
            (content or photo(80, 40)).save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def yolo(root, line=BOX, description=""):
    files = {"data.yaml": f"train: images/train\nval: images/val\n{NAMES}{description}"}
    files |= dict.fromkeys(["images/train/7.jpg", "images/train/9.jpg", "images/val/8.jpg"])
    return write(root, files | {"labels/train/7.txt": line, "labels/val/8.txt": line})


def label_map():
    ids = np.zeros((40, 80), np.uint8)
    ids[10:30, 20:60], ids[:4] = 12, 255
    image = Image.fromarray(ids)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    return image


def voc(root, xml=XML):
    lists = {f"ImageSets/{kind}/train.txt": "2007_1\n" for kind in ("Main", "Segmentation")}
    files = {"Annotations/2007_1.xml": xml, "SegmentationClass/2007_1.png": label_map()}
    return write(root, files | lists | dict.fromkeys(["JPEGImages/2007_1.jpg", "JPEGImages/2007_2.jpg"]))


def coco(root):
    crowd = np.zeros((40, 80), np.uint8, "F")
    crowd[4:20, 40:72] = 1
    runs = {"size": [40, 80], "counts": coco_masks.encode(crowd)["counts"].decode()}
    common = {"image_id": 1, "category_id": 1}
    document = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 80, "height": 40} for n in (1, 2)],
        "categories": [{"id": 1, "name": "person", "keypoints": ["left_eye", "right_eye"]}],
        "annotations": [
            common
            | {
                "bbox": [8, 8, 24, 24],
                "segmentation": [[8, 8, 32, 8, 20, 32]],
                "keypoints": [12, 10, 2, 20, 12, 1],
            },
            common | {"bbox": [40, 4, 32, 16], "segmentation": runs, "iscrowd": 1},
        ],
    }
    write(root, {"1.jpg": None, "2.jpg": None, "labels.json": json.dumps(document)})
    return Coco(root, root / "labels.json", masks=True, keypoints=True)


def test_yolo_boxes(tmp_path):
    marker = tmp_path / "ran"
    source = Yolo(yolo(tmp_path, description=f"download: |\n  open({str(marker)!r}, 'w')\n"))
    first, without = source
    assert source.classes == ["cat", "no"] and (first["image_id"], without["image_id"]) == (7, 9)
    assert first["boxes"].tolist() == BOXES and first["labels"].tolist() == [1] and "masks" not in first
    assert without["boxes"].shape == (0, 4) and not marker.exists()
    assert [sample["__key__"] for sample in Yolo(tmp_path / "data.yaml", "valid")] == ["images/val/8.jpg"]
    with pytest.raises(fd.DataError, match="no split 'test'"):
        len(Yolo(tmp_path, "test"))


def test_yolo_outlines_and_poses(tmp_path):
    first, without = Yolo(yolo(tmp_path, OUTLINE))
    assert first["masks"] == [[[20, 10, 60, 10, 40, 30]]] and without["masks"] == []
    assert first["boxes"].tolist() == [[20, 10, 60, 30]] and "masks" not in Yolo(tmp_path, masks=False)[0]
    assert "masks" not in Yolo(yolo(tmp_path, OUTLINE + BOX + BOX))[0]
    with pytest.raises(fd.DataError, match="line 2 is a box"):
        Yolo(tmp_path, masks=True)[0]
    first, without = Yolo(yolo(tmp_path, POSE, "kpt_shape: [3, 3]\nflip_idx: [1, 0, 2]"))
    assert first["keypoints"].tolist() == [[[40, 10, 2], [20, 20, 1], [0, 0, 0]]]
    assert first["flip_pairs"] == [[0, 1]] and without["keypoints"].shape == (0, 3, 3)
    flat = Yolo(yolo(tmp_path, "0 0.5 0.5 0.5 0.5 0.5 0.25 0 0", "kpt_shape: [2, 2]"))[0]
    assert flat["keypoints"].tolist() == [[[40, 10, 2], [0, 0, 0]]]
    (tmp_path / "data.yaml").unlink()
    with pytest.raises(fd.DataError, match="outlines or poses"):
        Yolo(tmp_path)[0]


@pytest.mark.parametrize(
    "description",
    [
        "train: ../train/images",
        "path: ../datasets/elsewhere\ntrain: train/images",
        "train: [train/images]",
        "train: /content/project-3/train/images",
        "train: C:\\Users\\me\\set\\train\\images",
        "train: train.txt",
        "train: moved.txt",
    ],
)
def test_yolo_paths_as_tools_write_them(tmp_path, description):
    files = {"train/images/a b.jpg": None, "train/images/c.jpg": None, "train/labels/a b.txt": BOX}
    files["train.txt"] = "./train/images/a b.jpg\r\n./train/images/c.jpg\r\n"
    files["moved.txt"] = "/mnt/old/train/images/a b.jpg\n/mnt/old/train/images/c.jpg"
    root = write(tmp_path / "set", files | {"data.yaml": f"{description}\n{NAMES}"})
    for path in (root, root / "data.yaml", root / "train", root / "train/images"):
        source = fd.as_source(path)
        assert [sample["boxes"].tolist() for sample in source] == [BOXES, []] and source.classes == [
            "cat",
            "no",
        ]


def test_plain_paths(tmp_path):
    with pytest.raises(fd.DataError, match="has the splits train, val"):
        fd.as_source(yolo(tmp_path / "yolo"))
    assert fd.as_source(tmp_path / "yolo/images/val")[0]["boxes"].tolist() == BOXES
    for name, (image, text) in {
        "studio": ("images/a.jpg", "labels/a.txt"),
        "flat": ("a.jpg", "a.txt"),
    }.items():
        source = fd.as_source(write(tmp_path / name, {image: None, text: BOX, "classes.txt": "cat\ndog\n"}))
        assert source[0]["boxes"].tolist() == BOXES and source.classes == ["cat", "dog"]
    assert "boxes" not in fd.as_source(write(tmp_path / "captions", {"a.jpg": None, "a.txt": "a cat"}))[0]
    for root in (
        voc(tmp_path / "VOCdevkit/VOC2012"),
        write(tmp_path / "beside", {"a.jpg": None, "a.xml": XML}),
        write(tmp_path / "apart", {"images/a.png": None, "annotations/a.xml": XML}),
    ):
        assert [sample["boxes"].tolist() for sample in fd.as_source(root)] == [BOXES]
    voc(tmp_path / "VOCdevkit/VOC2007")
    with pytest.raises(fd.DataError, match=r"VOC2007.*VOC2012"):
        fd.as_source(tmp_path / "VOCdevkit")
    with pytest.raises(fd.DataError, match="splits train, val"):
        fd.as_source(write(tmp_path / "VOCdevkit/VOC2012", {"ImageSets/Main/val.txt": "2007_2"}))
    assert len(fd.as_source(tmp_path / "VOCdevkit/VOC2012/ImageSets/Main/train.txt")[0]["boxes"]) == 1
    assert "mask" in fd.as_source(tmp_path / "VOCdevkit/VOC2012/ImageSets/Segmentation/train.txt")[0]
    assert fd.as_source(write(tmp_path / "classes", {"cat/a.jpg": None, "data.yaml": NAMES})).classes == [
        "cat"
    ]


def test_yolo_without_any_labels_is_not_taken_for_background(tmp_path):
    root = write(tmp_path, {"data.yaml": f"test: images\n{NAMES}", "images/a.jpg": None})
    assert "boxes" not in Yolo(root, "test")[0]


def test_a_description_without_splits_still_names_the_classes(tmp_path):
    assert Yolo(write(yolo(tmp_path), {"data.yaml": NAMES}), "val").classes == ["cat", "no"]


def test_yolo_coordinates_are_those_of_the_upright_photo(tmp_path):
    photo(40, 80).save(yolo(tmp_path) / "images/train/7.jpg", exif=turned(6))
    assert Yolo(tmp_path)[0]["boxes"].tolist() == BOXES and Yolo(tmp_path)[0]["image"].width == 80


@pytest.mark.parametrize(
    "text", ["\ufeff1\t0.5 0.5  .5 25e-2 \r\n\r\n", "1.0 0.5 0.5 0.5 0.25 0.93", BOX.encode("utf-16")]
)
def test_yolo_lines_as_people_save_them(tmp_path, text):
    assert Yolo(yolo(tmp_path, text))[0]["boxes"].tolist() == BOXES


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cat 0.5 0.5 0.5 0.5", "not all numbers"),
        ("0 0,5 0,5 0,5 0,5", "not all numbers"),
        ("0 nan 0.5 0.5 0.5", "not all numbers"),
        ("2 0.5 0.5 0.5 0.5", "class from 0 to 1"),
        ("0 40 20 10 10", "shares of the image"),
        ("0 0.5 0.5 -0.1 0.5", "negative"),
        ("0 0.5 0.5", "3 values"),
        (POSE, "kpt_shape"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, cause):
    source = Yolo(yolo(tmp_path, f"{BOX}\n{line}"))
    with pytest.raises(fd.DataError, match=f"(?s)line 3 .*{cause}") as caught:
        source[0]
    assert caught.value.file.endswith("labels/train/7.txt") and len(source[1]["boxes"]) == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("names: [a\ntrain: b", "line 2"),
        ("names: 3\ntrain: images/train", "`names`"),
        (f"{NAMES}train: nowhere", "'nowhere'"),
        (f"{NAMES}kpt_shape: [2, 3]\nflip_idx: [1, 1]", "`flip_idx`"),
        ("train: !!python/name:os.getcwd ''", "not the description"),
    ],
)
def test_a_bad_description_is_named(tmp_path, text, cause):
    with pytest.raises(fd.DataError, match=cause):
        len(Yolo(write(yolo(tmp_path), {"data.yaml": text}) / "data.yaml"))


def test_voc(tmp_path):
    source = Voc(voc(tmp_path))
    (sample,) = source
    assert sample["boxes"].tolist() == BOXES and sample["iscrowd"].tolist() == [1]
    assert sample["labels"].tolist() == [12] and source.classes[12] == "dog"
    assert Voc(voc(tmp_path, XML.replace("dog", "kit")), classes=None).classes == ["background", "kit"]
    assert Voc(tmp_path, classes=["kit", "cub"])[0]["labels"].tolist() == [0]
    ids = Voc(tmp_path, segmentation=True)[0]["mask"].decode("raw")
    assert np.array_equal(ids[0], label_map())
    write(
        tmp_path,
        {"labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncub:1,2,3::\nkit:4,5,6::"},
    )
    assert Voc(tmp_path)[0]["labels"].tolist() == [2]
    with pytest.raises(fd.DataError, match="no split 'val'"):
        len(Voc(tmp_path, "val"))
    with pytest.raises(fd.DataError, match="line 2 names 'gone'"):
        len(Voc(write(tmp_path, {"ImageSets/Main/val.txt": "2007_1\ngone"}), "val"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("<xmax>60", "<xmax>six", "line 5 has no number as its <xmax>"),
        ("<xmax>60", "<xmax>6", "line 5 begins a box that ends before"),
        ("<name>dog</name>", "", "line 3 begins an object without a <name>"),
        ("</object>", "", "line 6 is not valid XML"),
        ("<annotation>", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>', "line 2 declares an entity"),
        ("<width>80", "<width>160", "drawn on one of 160 x 40"),
    ],
)
def test_a_bad_voc_file_is_named(tmp_path, old, new, cause):
    with pytest.raises(fd.DataError, match=cause) as caught:
        Voc(voc(tmp_path, XML.replace(old, new)))[0]
    assert "2007_1." in caught.value.file


def test_a_cache_notices_changed_labels(tmp_path):
    def labels():
        loader = fd.Loader(Yolo(tmp_path / "set"), task=Detection(32), train=False, cache=tmp_path / "cache")
        return next(iter(loader))[1][0]["labels"].tolist()

    yolo(tmp_path / "set")
    assert labels() == [1]
    write(tmp_path, {"set/labels/train/7.txt": BOX * 2})
    assert labels() == [1, 1]


def test_from_a_server(tmp_path):
    yolo(tmp_path / "yolo")
    voc(tmp_path / "voc")
    with FileServer(tmp_path) as server:
        assert [s["boxes"].tolist() for s in Yolo(f"{server.url}/yolo/data.yaml")] == [BOXES, []]
        assert [s["boxes"].tolist() for s in Voc(f"{server.url}/voc")] == [BOXES]


def targets(source, size=None):
    return next(iter(fd.Loader(source, task=Detection(size), train=False, num_workers=0)))[1]


SETS = {
    "coco": coco,
    "voc": lambda root: Voc(voc(root)),
    "yolo outlines": lambda root: Yolo(yolo(root, OUTLINE)),
    "yolo poses": lambda root: Yolo(yolo(root, POSE, "kpt_shape: [3, 3]\nflip_idx: [1, 0, 2]")),
}


@pytest.mark.parametrize("name", ["voc", "yolo poses"])
def test_they_are_whole_sources(tmp_path, name):
    source = SETS[name](write(tmp_path, {"Annotations/2007_2.xml": XML}))
    write(tmp_path, {"ImageSets/Main/train.txt": "2007_1\n2007_2"})
    fd.testing.check_source(source)
    assert sum(map(len, source.split(0.5, 0.5))) == len(source)


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("output", ["out.tar", "out.pack"])
def test_packed_targets_are_the_same(tmp_path, name, output):
    source = SETS[name](tmp_path / "set")
    for side, size in ((None, None), (40, (20, 40))):
        image = fd.pack.RGBImageField(max_resolution=side)
        fd.pack.DatasetWriter(tmp_path / output, image=image, overwrite=True, num_workers=0).from_source(
            source
        )
        found, expected = targets(tmp_path / output), targets(source, size)
        for target in (*found, *expected) if side else ():
            del target["orig_size"], target["to_original"]
        torch.testing.assert_close(found, expected)
    first = next(iter(fd.as_source(tmp_path / output)))
    assert first.get("json", first).get("flip_pairs") == source[0].get("flip_pairs")


def test_the_command_packs_a_plain_path_and_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = coco(tmp_path / "coco")
    arguments = {"images": "coco", "annotations": "coco/labels.json", "masks": True, "keypoints": True}
    config = {"data": {"train": {"class_path": "flash_data.vision.Coco", "init_args": arguments}}}
    write(tmp_path, {"config.yaml": json.dumps(config)})
    for path, expected in (
        ("config.yaml", source),
        (yolo(tmp_path / "yolo") / "images/val", Yolo("yolo", "val")),
    ):
        assert main(["pack", str(path), "-o", "out-%02d.tar", "--overwrite", "--workers", "1"]) == 0
        torch.testing.assert_close(targets("out-*.tar"), targets(expected))


@pytest.mark.parametrize("options", [{}, {"write_mode": "jpg"}, {"max_resolution": 40}])
def test_packing_keeps_the_classes_of_a_label_map(tmp_path, options):
    writer = fd.pack.DatasetWriter(
        tmp_path / "out.tar", image=fd.pack.RGBImageField(**options), num_workers=0
    )
    writer.from_source(Voc(voc(tmp_path / "voc"), segmentation=True))
    step = 2 if "max_resolution" in options else 1
    ids = next(iter(fd.as_source(tmp_path / "out.tar")))["mask.png"].decode("raw")[0]
    assert np.array_equal(ids, np.asarray(label_map())[::step, ::step])
