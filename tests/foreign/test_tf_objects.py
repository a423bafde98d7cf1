"""Objects and class names, as TFDS's builders and the writers for the Object Detection API store them."""

import io

import numpy as np
import pytest
from PIL import Image

import flash_data as fd
from tests.foreign.test_tfrecord import example, write_records
from tests.support.servers import FileServer

BOXES = [[10, 8, 30, 40], [50, 16, 90, 32]]
SHARES = np.array(BOXES) / [100, 80, 100, 80]
YXYX = SHARES[:, [1, 0, 3, 2]].ravel().tolist()
FROM_THE_BOTTOM = [0.5, 0.1, 0.9, 0.3, 0.6, 0.5, 0.8, 0.9]
SIDES = dict(zip(("xmin", "ymin", "xmax", "ymax"), SHARES.T.tolist(), strict=True))
MASKS = np.zeros((2, 80, 100), np.uint8)
MASKS[0, 8:40, 10:30] = MASKS[1, 16:32, 50:90] = 1
LABEL_MAP = "item {\n\tid: 1\n\tname: 'cat'\n}\n\nitem {\n\tid: 2\n\tname: 'dog'\n}\n"


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


PHOTO = [png(np.zeros((80, 100, 3), np.uint8))]


def tfds(group="objects", **objects):
    return {"image": PHOTO} | {f"{group}/{name}": value for name, value in ({"bbox": YXYX} | objects).items()}


def api(**objects):
    objects = {f"bbox/{side}": shares for side, shares in SIDES.items()} | {"class/label": [2, 1]} | objects
    return BARE | {f"image/object/{name}": value for name, value in objects.items() if value is not None}


BARE = {"image/encoded": PHOTO, "image/source_id": [b""], "image/height": [80], "image/width": [100]}


def write(path, *records):
    def typed(values):
        return values, {bytes: "byte", float: "float", int: "int"}[type(values[0]) if values else int]

    examples = [example(**{name: typed(values) for name, values in record.items()}) for record in records]
    return write_records(path, examples)


def targets_of(source, batch_size=2):
    with fd.Loader(source, batch_size, task=fd.vision.Detection(None), train=False, num_workers=0) as loader:
        return [target for _, targets in loader for target in targets]


WRITERS = {
    "voc": (tfds(label=[14, 11], is_difficult=[0, 1]) | {"labels": [11, 14]}, [14, 11], [0, 1]),
    "voc, one class": (tfds(label=[3, 3]) | {"labels": [3]}, [3, 3], [0, 0]),
    "coco": (tfds(label=[2, 1], is_crowd=[1, 0]) | {"image/id": [9]}, [2, 1], [1, 0]),
    "coco panoptic": (tfds("panoptic_objects", label=[2, 1], is_crowd=[1, 0]), [2, 1], [1, 0]),
    "wider_face": (tfds("faces", blur=[2, 1], invalid=[0, 1]), [0, 0], [0, 1]),
    "open_images": (
        tfds("bobjects", label=[2, 1], is_group_of=[-1, 1]) | {"objects/label": [7, 8]}, [2, 1], [0, 1]
    ),
    "kitti": (tfds(bbox=FROM_THE_BOTTOM, type=[2, 1], rotation_y=[0.5, 0.5]), [2, 1], [0, 0]),
    "stanford_dogs": (tfds() | {"label": [5]}, [5, 5], [0, 0]),
    "with the image's label": (tfds(label=[2, 1]) | {"label": [5]}, [2, 1], [0, 0]),
    "api": (api(is_crowd=[0, 1]), [2, 1], [0, 1]),
    "api, pascal": (api(difficult=[1, 0], is_crowd=[]), [2, 1], [1, 0]),
    "api, open images": (api(group_of=[1, 0]) | {"image/class/label": [7, 8, 9]}, [2, 1], [1, 0]),
}  # fmt: skip


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize("writer", WRITERS)
def test_each_box_has_its_own_label_wherever_the_backgrounds_lie(tmp_path, writer, place):
    record, labels, crowds = WRITERS[writer]
    emptied = {name: [] if "objects/" in name or "faces/" in name else record[name] for name in record}
    records = [BARE if writer.startswith("api") else emptied] * 3
    records.insert(place, record)
    targets = targets_of(fd.TFRecord(write(tmp_path / "a.tfrecord", *records)))
    found = targets.pop(place)
    np.testing.assert_allclose(found["boxes"], BOXES, atol=1e-4)
    assert (found["labels"].tolist(), found["iscrowd"].tolist()) == (labels, crowds)
    assert [len(target["boxes"]) for target in targets] == [0, 0, 0]


def test_the_labels_of_the_whole_image_are_kept(tmp_path):
    (sample,) = fd.TFRecord(write(tmp_path / "a", WRITERS["voc"][0]))
    assert sample["image/labels"].tolist() == [11, 14]


@pytest.mark.parametrize("has_map", [False, True])
@pytest.mark.parametrize(
    "other", [{"image/bbox/xmin": [0.5]}, {"bboxes": YXYX}, api(**{"bbox/xmax": [30.0, 90.0]})]
)
def test_boxes_that_are_not_understood_do_not_pass_for_a_background(tmp_path, other, has_map):
    if has_map:
        (tmp_path / "label_map.pbtxt").write_text(LABEL_MAP)
    with pytest.raises(fd.DataError, match="no 'boxes'"):
        targets_of(fd.TFRecord(write(tmp_path / "a", BARE | other)))


def test_a_photo_with_only_a_class_is_a_background_only_beside_a_label_map(tmp_path):
    path = write(
        tmp_path / "a", BARE | {"image/class/label": [1], "image/segmentation/class/encoded": [png(MASKS[0])]}
    )
    with pytest.raises(fd.DataError, match="no 'boxes'"):
        targets_of(fd.TFRecord(path))
    (tmp_path / "label_map.pbtxt").write_text(LABEL_MAP)
    assert len(targets_of(fd.TFRecord(path))[0]["boxes"]) == 0
    for task in (fd.vision.Classification(8), fd.vision.Segmentation((80, 100))):
        with fd.Loader(path, 1, task=task, train=False, num_workers=0) as loader:
            assert next(iter(loader))[1].max() == 1


@pytest.mark.parametrize(
    "record",
    [
        api(mask=[png(mask) for mask in MASKS]),
        api(mask=MASKS.ravel().astype(float).tolist()),
        tfds(label=[2, 1], segmentation=[png(255 * mask) for mask in MASKS]),
    ],
)
def test_masks(tmp_path, record):
    background, found = targets_of(fd.TFRecord(write(tmp_path / "a", BARE, record), masks=True))
    np.testing.assert_array_equal(found["masks"], MASKS)
    assert background["masks"].shape == (0, 80, 100)


@pytest.mark.parametrize("masks", [None, [png(MASKS[0]), b""], [png(MASKS[0, :9])] * 2, [1.0]])
def test_an_object_without_its_mask_is_refused(tmp_path, masks):
    path = write(tmp_path / "a", api(mask=masks))
    with pytest.raises(
        fd.DataError, match=r"'a:0': not each of its 2 objects has a mask.*leave out masks=True"
    ):
        list(fd.TFRecord(path, masks=True))
    assert "masks" not in targets_of(fd.TFRecord(path))[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "stored"),
    [
        ("label_map.pbtxt", LABEL_MAP, [2, 1]),
        ("tf_label_map.pbtxt", LABEL_MAP, [1, 0]),  # VoTT
        ("LabelMap.PBTXT", LABEL_MAP.replace("\n", "\r\n"), None),
        ("pets_label_map.pbtxt", 'item { name: "dog", id: 2, } item { name: "cat", id: 1 }', [2, 1]),
        ("label_map.pbtxt", LABEL_MAP.replace("name:", "keypoints {} # a\nname: 'm' display_name:"), [2, 1]),
    ],
)  # fmt: skip
def test_a_label_map_names_the_classes(tmp_path, name, text, stored, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    write(tmp_path / "pets.tfrecord", api(**{"class/label": stored, "class/text": [b"dog", b"cat"]}))
    for first, classes in ((None, ["background", "cat", "dog"]), (1, ["cat", "dog"])):
        source = fd.TFRecord(tmp_path, first_label=first)
        assert source.classes == classes
        assert [classes[label] for label in next(iter(source))["labels"]] == ["dog", "cat"]


def test_each_file_finds_its_own_label_map_on_a_server(tmp_path):
    for name, text in (("pets", "item { id: 2 name: 'кот' }"), ("cars", LABEL_MAP)):
        (tmp_path / f"{name}_label_map.pbtxt").write_text(text, "utf-8")
    for name in ("pets", "other"):  # Datumaro drops the letters that are not ASCII
        write(tmp_path / f"{name}.record", api(**{"class/label": [2, 2], "class/text": [b"", b""]}))
    with FileServer(tmp_path) as server:
        source = fd.TFRecord(f"{server.url}/pets.record")
        assert source.classes == ["background", "N/A", "кот"] and next(iter(source))["labels"].tolist() == [
            2,
            2,
        ]
        assert fd.TFRecord(f"{server.url}/other.record").classes is None


@pytest.mark.parametrize(
    "text", ["", "cat\ndog\n", "item { id: 2000000000 }", "item {" + "a {" * 5000], ids=len
)
def test_a_bad_label_map_is_refused_unless_classes_are_given(tmp_path, text):
    (tmp_path / "label_map.pbtxt").write_text(text)
    path = write(tmp_path / "a", api())
    with pytest.raises(fd.DataError, match=r"label_map\.pbtxt: it .*pass classes="):
        fd.TFRecord(path)
    assert fd.TFRecord(path, classes=["x", "y", "z"]).classes == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        ({"objects-label": "a\nb\n", "objects-pose": "x\n", "labels": "a\nb\n"}, ["a", "b"]),
        ({"objects-label": "x\n", "bobjects-label": "a\nb\n"}, ["a", "b"]),
        ({"objects-type": "a\nb\n", "objects-occluded": "x\n"}, ["a", "b"]),
        ({"objects-label": "a\nb\n", "label": "x\n"}, None),
    ],
)
def test_tfds_names_the_classes_of_the_boxes(tmp_path, files, classes):
    (tmp_path / "dataset_info.json").write_text('{"splits": [{"name": "train", "shardLengths": ["1"]}]}')
    for name, text in files.items():
        (tmp_path / f"{name}.labels.txt").write_text(text)
    write(tmp_path / "toy-train.tfrecord-00000-of-00001", tfds(label=[1, 0]))
    assert fd.TFRecord(tmp_path).classes == classes
