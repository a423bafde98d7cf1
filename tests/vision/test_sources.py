import json
import os
import pickle

import fsspec
import numpy as np
import pytest

import flash_data as fd
from flash_data.vision import Classification, Coco, Detection, ImageFolder
from tests.vision.pictures import encode, photo

JPEG = encode(photo(40, 30))


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return root


def coco_document(**changes):
    return {
        "images": [
            {"id": 7, "file_name": "a.jpg", "width": 40, "height": 30},
            {"id": 3, "file_name": "b.jpg"},
        ],
        "annotations": [
            {"image_id": 7, "category_id": 5, "bbox": [1, 2, 10, 20], "iscrowd": 1},
            {"image_id": 7, "category_id": 2, "bbox": [0, 0, 5.5, 5]},
        ],
        "categories": [{"id": 5, "name": "dog"}, {"id": 2, "name": "café"}],
        **changes,
    }


def coco(root, document, **options):
    write(root, {"a.jpg": JPEG, "b.jpg": JPEG, "boxes.json": document})
    return Coco(root, root / "boxes.json", **options)


def test_an_image_folder_as_people_have_it(tmp_path):
    png = encode(photo(40, 30), "PNG")
    files = {"cat/A.JPG": JPEG, "cat/v1.2/b.c.jpeg": JPEG, "größe/猫.jpg": png, "README.txt": b""}
    litter = [
        "cat/._A.JPG",
        "cat/.DS_Store",
        ".ipynb_checkpoints/x.jpg",
        "__MACOSX/cat/x.jpg",
        "cat/Thumbs.db",
    ]
    write(tmp_path, files | dict.fromkeys(litter, b"litter"))
    (tmp_path / "empty").mkdir()
    source = pickle.loads(pickle.dumps(fd.as_source(tmp_path)))
    assert isinstance(source, ImageFolder) and source.classes == ["cat", "empty", "größe"]
    assert [(sample["__key__"], sample["label"]) for sample in source] == list(
        zip(files, [0, 0, 2], strict=False)
    )
    assert source[-1]["image"].data == png
    images, labels = next(iter(fd.Loader(source, 3, task=Classification(16), train=False)))
    assert images.shape == (3, 3, 16, 16) and labels.tolist() == [0, 0, 2]


def test_given_classes_keep_labels_the_same_between_splits(tmp_path):
    write(tmp_path, {"dog/a.jpg": JPEG})
    assert ImageFolder(tmp_path, classes=["cat", "dog"])[0]["label"] == 1
    with pytest.raises(fd.DataError, match="'dog' is not among"):
        len(ImageFolder(tmp_path, classes=["cat"]))


def test_a_remote_folder():
    for name in ("a/1.jpg", "b/x/2 #.jpg"):
        fsspec.filesystem("memory").pipe(f"/vision-test/{name}", JPEG)
    source = fd.as_source("memory://vision-test")
    assert [(sample["label"], sample["image"].data) for sample in source] == [(0, JPEG), (1, JPEG)]
    assert source.make_reader().cache_key() == ImageFolder("memory://vision-test").make_reader().cache_key()


def test_flat_folders_and_patterns_have_no_labels(tmp_path):
    write(tmp_path, {"a.jpg": JPEG, "b.jpg": JPEG})
    for source in (fd.as_source(tmp_path), fd.as_source(f"{tmp_path}/*.jpg")):
        assert len(source) == 2 and source.classes is None and "label" not in source[1]


def test_folders_that_cannot_be_read_say_why(tmp_path):
    write(tmp_path, {"set/train/cat/a.jpg": JPEG, "set/val/cat/a.jpg": JPEG, "none/a.txt": b""})
    with pytest.raises(fd.DataError, match="the splits train, val"):
        fd.as_source(tmp_path / "set")
    with pytest.raises(fd.DataError, match="no images"):
        len(ImageFolder(tmp_path / "none"))
    with pytest.raises(fd.DataError, match="missing"):
        len(ImageFolder(tmp_path / "missing"))
    (tmp_path / "set/val/cat/loop").symlink_to(tmp_path / "set/val/cat")
    with pytest.raises(fd.DataError, match="links to one above"):
        len(ImageFolder(tmp_path / "set/val"))


def test_a_bad_file_is_named_or_skipped(tmp_path):
    write(tmp_path, {f"a/{number:03d}.jpg": JPEG[:-9] if number == 2 else JPEG for number in range(200)})
    options = {"task": Classification(8), "train": False}
    with pytest.raises(fd.DataError, match=r"a/002\.jpg.*truncated"):
        list(fd.Loader(tmp_path, 8, **options))
    assert sum(len(labels) for _, labels in fd.Loader(tmp_path, 8, on_error="skip", **options)) == 199


def test_the_cache_key_follows_the_files(tmp_path):
    write(tmp_path, {"a/a.jpg": JPEG})
    before = ImageFolder(tmp_path).make_reader().cache_key()
    assert (
        before
        == ImageFolder(tmp_path).make_reader().cache_key()
        != ImageFolder(tmp_path, exif=True).make_reader().cache_key()
    )
    os.utime(tmp_path / "a/a.jpg", (1, 1))
    assert before != ImageFolder(tmp_path).make_reader().cache_key()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco(tmp_path, encoding):
    source = coco(tmp_path, json.dumps(coco_document(), ensure_ascii=False).encode(encoding))
    first, second = source
    assert first["boxes"].tolist() == [[1, 2, 11, 22], [0, 0, 5.5, 5]] and first["boxes"].dtype == np.float32
    assert (first["labels"].tolist(), first["iscrowd"].tolist(), first["image_id"]) == ([5, 2], [1, 0], 7)
    assert second["boxes"].shape == (0, 4) and second["image_id"] == 3
    assert source.classes == ["N/A", "N/A", "café", "N/A", "N/A", "dog"]


def test_ids_written_as_floats(tmp_path):
    images = [{"id": 7.0, "file_name": "a.jpg"}, {"id": 3.0, "file_name": "b.jpg"}]
    source = coco(tmp_path, coco_document(images=images))
    assert [(sample["image_id"], len(sample["boxes"])) for sample in source] == [(7, 2), (3, 0)]
    loader = fd.Loader([{**source[0], "image_id": 7.0}], task=fd.vision.Detection(8))
    assert next(iter(loader))[1][0]["image_id"] == 7


def test_contiguous_labels(tmp_path):
    source = coco(tmp_path, coco_document(), contiguous=True)
    assert (source[0]["labels"].tolist(), source.classes, source.category_ids) == (
        [1, 0],
        ["café", "dog"],
        [2, 5],
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"images": []}, "no 'images'"),
        ({"images": [{"id": 7}]}, "'file_name'"),
        ({"images": [{"id": 7, "file_name": "a.jpg"}] * 2}, "two images"),
        ({"images": [{"id": 7, "file_name": "gone.jpg"}]}, r"gone\.jpg.*cannot be read"),
        ({"images": [{"id": 7, "file_name": "a.jpg", "width": 80, "height": 60}]}, "drawn on one of 80 x 60"),
        ({"annotations": [{"image_id": 8}]}, "unlisted image 8"),
        ({"annotations": [{"image_id": 7, "category_id": 5, "bbox": [1, 2]}]}, "entry 0.*'bbox'"),
        ({"annotations": [{"image_id": 7, "bbox": [1, 2, 3, 4]}]}, "entry 0.*'category_id'"),
        ({"annotations": 5}, "not a list"),
        ({"categories": [{"id": 5}]}, "category id 2"),
    ],
)
def test_faults_in_a_coco_file(tmp_path, changes, cause):
    with pytest.raises(fd.DataError, match=cause) as caught:
        list(coco(tmp_path, coco_document(**changes)))
    assert str(tmp_path) in caught.value.file


@pytest.mark.parametrize("name", ["b.HEIC", "b.jxl", "b.exr"])
def test_an_image_that_cannot_be_decoded_is_named_or_skipped(tmp_path, name):
    other = b"\0\0\0\x18ftypheic" + bytes(40)
    write(tmp_path, {"cat/a.jpg": JPEG, f"cat/{name}": other, "cat/a.heic": other, "cat/a.dng": other})
    assert [sample["__key__"] for sample in fd.as_source(tmp_path)] == ["cat/a.jpg", f"cat/{name}"]
    assert len(fd.vision.Yolo(tmp_path / "cat")) == len(fd.vision.Voc(tmp_path / "cat")) == 2
    options = {"task": Classification(8), "device": "cpu"}
    with pytest.raises(fd.DataError, match=f"{name}.*not supported"):
        list(fd.Loader(tmp_path, 2, **options))
    assert sum(len(labels) for _, labels in fd.Loader(tmp_path, 2, on_error="skip", **options)) == 1


def test_a_raw_file_is_not_taken_for_its_thumbnail(tmp_path):
    write(tmp_path, {"cat/a.jpg": JPEG, "cat/b.NEF": encode(photo(8, 8), "TIFF")})
    for folder in (tmp_path, tmp_path / "cat"):
        with pytest.raises(fd.DataError, match=r"b\.NEF.*raw file"):
            len(fd.as_source(folder))
    assert len(fd.as_source(write(tmp_path, {"cat/b.jpg": JPEG}))) == 2


def test_images_in_no_class_folder_are_refused_with_ways_out(tmp_path):
    write(tmp_path, {"cat/a.jpg": JPEG, "b.jpg": JPEG})
    with pytest.raises(fd.DataError, match=r"'b\.jpg'.*no class folder") as caught:
        len(fd.as_source(tmp_path))
    assert len(ImageFolder(tmp_path, classes=["cat"])) == 1
    assert len(fd.as_source(caught.value.fix.split()[-1])) == 2


@pytest.mark.parametrize(
    ("images", "annotations", "given"),
    [
        ("", "_annotations.coco.json", ""),
        ("data/", "labels.json", ""),
        ("val2017/", "annotations/instances_val2017.json", ""),
        ("val2017/", "annotations/instances_val2017.json", "val2017"),
        ("images/val2017/", "annotations/instances_val2017.json", "images/val2017"),
    ],
)
def test_coco_folders_are_told_by_content(tmp_path, images, annotations, given):
    write(tmp_path, {f"{images}a.jpg": JPEG, f"{images}b.jpg": JPEG, annotations: coco_document()})
    assert fd.as_source(tmp_path / given)[0]["labels"].tolist() == [5, 2]


def test_real_coco(real_data):
    with pytest.raises(fd.DataError, match="train2017, val2017"):
        fd.as_source(real_data / "coco-mini")
    targets = [
        target
        for split in ("train2017", "val2017")
        for _, batch in fd.Loader(real_data / "coco-mini" / split, 8, task=Detection(), train=False)
        for target in batch
    ]
    counts = [len(target["boxes"]) for target in targets]
    assert (len(counts), sum(counts), counts.count(0)) == (38, 246, 2)
    assert sum(target["iscrowd"].sum() for target in targets) == 2
