import pytest
from PIL import Image

import flash_data as fd
from flash_data.vision import Voc
from tests.vision.test_annotated_sources import BOXES, XML, label_map, write

CONE = XML.replace("dog", "cone")
# For each exporter, the files of the image `name` in `split`.
EXPORTS = {
    "VOC and CVAT": {
        "JPEGImages/{name}.jpg": None,
        "Annotations/{name}.xml": CONE,
        "ImageSets/Main/{split}.txt": "{name}\n",
        "ImageSets/Main/cone_{split}.txt": "{name}  1\n",
    },
    "in capitals": {
        "jpegimages/{name}.JPG": None,
        "ANNOTATIONS/{name}.XML": CONE,
        "imagesets/main/{split}.TXT": "{name}",
    },
    "VoTT": {
        "JPEGImages/{name}.jpg": None,
        "Annotations/{name}.xml": CONE,
        "ImageSets/Main/cone_{split}.txt": "{name}.jpg 1",
        "ImageSets/Main/big dog_{split}.txt": "{name}.jpg -1",
    },
    "Roboflow": {"{split}/{name}.jpg": None, "{split}/{name}.xml": CONE},
    "splits above": {"{split}/Images/{name}.jpg": None, "{split}/annotations/{name}.xml": CONE},
    "splits below": {"images/{split}/{name}.jpg": None, "annotations/{split}/{name}.xml": CONE},
    "one folder of XML": {"images/{split}/{name}.jpg": None, "annotations/{name}.jpg.xml": CONE},
    "TensorFlow": {
        "images/{split}/{name}.jpg": None,
        "images/{split}/{name}.xml": CONE,
        "annotations/{split}.record": "",
    },
}
STRAYS = {"README.txt": "a", "training_logs/pipeline.config": "", "samples/x.jpg": None}


def export(root, kind, splits):
    for split, name in splits.items():
        files = EXPORTS[kind].items()
        write(
            root,
            {path.format(split=split, name=name): text and text.format(name=name) for path, text in files},
        )
    return root


def stems(source):
    return [sample["__key__"].rpartition("/")[2][:-4] for sample in source]


@pytest.mark.parametrize("kind", EXPORTS)
@pytest.mark.parametrize(("train", "val"), [("train", "val"), ("Train", "Validation"), ("training", "valid")])
@pytest.mark.parametrize("strays", [{}, STRAYS])
def test_each_split_is_its_own(tmp_path, kind, train, val, strays):
    root = export(write(tmp_path, strays), kind, {train: "a 1", val: "b"})
    for asked, expected in ((None, "a 1"), ("TRAIN", "a 1"), ("val", "b"), ("validation", "b")):
        source = Voc(root, asked)
        assert stems(source) == [expected] and source[0]["boxes"].tolist() == BOXES
    with pytest.raises(fd.DataError, match="no split 'test'"):
        len(Voc(root, "test"))


@pytest.mark.parametrize("kind", EXPORTS)
def test_the_only_split_is_the_default_but_stands_in_for_no_other(tmp_path, kind):
    assert stems(Voc(export(tmp_path, kind, {"val": "b"}))) == ["b"]
    with pytest.raises(fd.DataError, match="no split 'train'"):
        len(Voc(tmp_path, "train"))


def test_without_splits_all_is_read_unless_one_is_asked_for(tmp_path):
    for name in ("car/a", "train/b"):
        write(
            tmp_path, {f"images/{name}.jpg": None, f"annotations/{name}.xml": CONE, "training/a.config": ""}
        )
    assert stems(Voc(tmp_path)) == ["a", "b"]
    with pytest.raises(fd.DataError, match="no split 'val'"):
        len(Voc(tmp_path, "val"))


def test_a_class_list_gives_its_images_whatever_their_flags(tmp_path):
    export(tmp_path, "VOC and CVAT", {"default": "a", "x": "b", "y": "c"})
    write(tmp_path, {"ImageSets/Main/cone_train.txt": "c -1\n# a comment\na  0\nb  1\n"})
    assert stems(Voc(tmp_path, "cone_train")) == ["c", "a", "b"] and stems(Voc(tmp_path, "default")) == ["a"]


@pytest.mark.parametrize(
    ("table", "text"),
    [
        ("labelmap.txt", "# label:color_rgb:parts:actions\nzebra:1,2,3::\ncone:4,5,6::\nbackground:0,0,0::"),
        ("labelmap.txt", "zebra:::\ncone:::"),
        ("class_names.txt", "_background_\nzebra\ncone"),
        ("pascal_label_map.pbtxt", "item {\n id: 2\n name: 'cone'\n}\nitem {\n id: 1\n name: 'zebra'\n}"),
        ("labelmap.txt", "item { name: 'zebra' id: 1 } item { name: 'c' display_name: 'cone' id: 2 }"),
    ],
)
def test_a_table_names_the_classes_after_the_background(tmp_path, table, text):
    root = write(export(tmp_path, "splits below", {"train": "a"}), {table: text})
    for source in (Voc(root), Voc(root / "images/train", annotations=root / "annotations/train")):
        assert source.classes[1:] == ["zebra", "cone"] and source[0]["labels"].tolist() == [2]


def test_labelimg_saves_nothing_for_an_image_without_boxes(tmp_path):
    write(tmp_path, {"a.jpg": None, "b.jpg": None, "b.xml": CONE})
    for source in (Voc(tmp_path), Voc(tmp_path, annotations=tmp_path)):
        assert [sample["boxes"].tolist() for sample in source] == [[], BOXES]
    write(tmp_path, {"a (copy).xml": CONE})
    with pytest.raises(fd.DataError, match=r"a\.xml: no such file.*correct its name"):
        Voc(tmp_path)[0]
    (tmp_path / "a (copy).xml").rename(tmp_path / "a.xml")
    assert Voc(tmp_path)[0]["boxes"].tolist() == BOXES


@pytest.mark.parametrize(
    ("name", "files", "twelfth"),
    [
        ("a", {}, None),
        ("a", {"Annotations/a.xml": CONE}, None),
        ("a", {"Annotations/a.xml": XML.replace("dog", "person")}, None),
        ("a", {"Annotations/a.xml": XML}, "dog"),
        ("2007_000032", {}, "dog"),
        ("2007_000032", {"class_names.txt": "\n".join("abcdefghijklm")}, "m"),
    ],
)
def test_label_maps_have_vocs_names_only_with_evidence(tmp_path, name, files, twelfth):
    write(tmp_path, {f"JPEGImages/{name}.jpg": None, f"SegmentationClass/{name}.png": label_map(), **files})
    classes = Voc(tmp_path, segmentation=True).classes
    assert (classes and classes[12]) == twelfth


def test_label_maps_in_another_folder(tmp_path):
    write(tmp_path, {"JPEGImages/a.jpg": None, "aug/a.PNG": Image.new("L", (80, 40), 3)})
    with pytest.raises(fd.DataError, match="annotations="):
        len(Voc(tmp_path, segmentation=True))
    (sample,) = Voc(tmp_path / "JPEGImages", annotations=tmp_path / "aug", segmentation=True)
    assert sample["mask"].decode("raw").unique().tolist() == [3]
