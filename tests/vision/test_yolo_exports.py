"""YOLO's paths and lines: what is missing is never replaced, and no odd line decides for the set."""

import pytest

import flash_data as fd
from flash_data.vision import Yolo
from tests.vision.test_annotated_sources import BOX, BOXES, NAMES, OUTLINE, write

OWN = {f"own/images/{split}/{split}.jpg": None for split in ("train", "val")}
OWN |= {f"own/labels/{split}/{split}.txt": BOX for split in ("train", "val")}


def keys(source):
    return [sample["__key__"] for sample in source]


@pytest.mark.parametrize(
    "description",
    [
        "train: images/train\nval: /mnt/other/images/val",
        "train: /mnt/a/images/train\nval: /mnt/b/images/val",
        "train: images/train\nval: [images/val, /mnt/other/images/val]",
        "train: images/train\nval: ../other/images/val",
        "train: images/train\nval: D:\\other\\images\\val",
        "path: ../empty\ntrain: images/train\nval: images/val",
        "train: images/train\nval: mixed.txt",
    ],
)
def test_a_missing_path_is_matched_to_no_other_folder(tmp_path, description):
    files = {"own/data.yaml": f"{description}\n{NAMES}", "empty/note.txt": ""}
    write(tmp_path, OWN | files | {"own/mixed.txt": "images/train/train.jpg\n/mnt/other/images/val/val.jpg"})
    with pytest.raises(fd.DataError, match="not there"):
        len(Yolo(tmp_path / "own", "val"))


@pytest.mark.parametrize(
    "start", ["", "./", "../", "own/", "../own/", "/content/set-3/", "C:\\sets\\", "data/"]
)
def test_a_set_that_was_moved_whole_is_found(tmp_path, start):
    description = f"train: {start}images/train\nval: {start}images/val\n{NAMES}"
    write(tmp_path, OWN | {"own/data.yaml": description})
    assert keys(Yolo(tmp_path / "own", "val")) == ["images/val/val.jpg"]


def test_a_path_that_is_there_is_taken_as_written(tmp_path):
    write(tmp_path, OWN | {"own/data.yaml": f"val: ../images/val\n{NAMES}", "images/val/meant.jpg": None})
    assert keys(Yolo(tmp_path / "own")) == [f"{tmp_path}/images/val/meant.jpg"]


def test_a_description_may_list_images_and_only_count_its_classes(tmp_path):
    source = fd.as_source(
        write(tmp_path, OWN | {"own/data.yaml": "train: [images/val/val.jpg]\nnc: 2"}) / "own/data.yaml"
    )
    assert source.classes == ["0", "1"] and [sample["boxes"].tolist() for sample in source] == [BOXES]


@pytest.mark.parametrize("name", ["a.TXT", "a.jpg.txt", "a.txt"])
@pytest.mark.parametrize("folders", [("images", "labels"), ("images", "images"), ("JPEGImages", "labels")])
def test_text_files_by_any_usual_name(tmp_path, name, folders):
    files = {f"{folders[0]}/{stem}.jpg": None for stem in "ab"}
    write(tmp_path, files | {f"{folders[1]}/{name}": BOX, f"{folders[1]}/b.txt": BOX})
    assert [sample["boxes"].tolist() for sample in fd.as_source(tmp_path)] == [BOXES, BOXES]


def test_text_files_for_no_image_are_not_taken_for_background(tmp_path):
    write(tmp_path, {"images/img_1.jpg": None, "labels/gt_1.txt": BOX})
    with pytest.raises(fd.DataError, match=r"gt_1\.txt.*its image's name"):
        fd.as_source(tmp_path)[0]
    (tmp_path / "labels/gt_1.txt").rename(tmp_path / "labels/img_1.txt")
    assert fd.as_source(tmp_path)[0]["boxes"].tolist() == BOXES


def lines_by_image(root, lines):
    write(root, {"classes.txt": "cat\ndog", "images/0.jpg": None})
    for number, line in enumerate(lines):
        write(root, {f"labels/{number}.txt": line})
        if number:
            (root / f"images/{number}.jpg").hardlink_to(root / "images/0.jpg")
    return root


@pytest.mark.parametrize("at", [0, 1, 77, 150, 299])
def test_no_odd_line_decides_by_its_place(tmp_path, at):
    def odd(name, line, rest):
        return lines_by_image(tmp_path / name, [line if number == at else rest for number in range(300)])

    with pytest.raises(fd.DataError, match=rf"/{at}\.txt: it has a box.*masks=False"):
        Yolo(odd("outlines", BOX, OUTLINE))[5]
    assert all(len(sample["boxes"]) == 1 for sample in Yolo(tmp_path / "outlines", masks=False))
    assert not any("masks" in sample for sample in Yolo(odd("boxes", OUTLINE, BOX)))
    assert all("masks" in sample for sample in Yolo(odd("sparse", OUTLINE, "")))


@pytest.mark.parametrize("count", [1, 2, 4, 17, 20])
@pytest.mark.parametrize("flag", ["", " 0", " 1", " 2"])
@pytest.mark.parametrize("names", [{"classes.txt": "cat\ndog"}, {"data.yaml": NAMES}, {}])
def test_a_pose_is_never_taken_for_an_outline(tmp_path, count, flag, names):
    line = BOX.strip() + "".join(f" {0.3 + n / 50} 0.45{flag}" for n in range(count))
    write(tmp_path, {"images/a.jpg": None, "labels/a.txt": line} | names)
    with pytest.raises(fd.DataError, match="kpt_shape"):
        fd.as_source(tmp_path)[0]
    write(tmp_path, {"data.yaml": f"{NAMES}kpt_shape: [{count}, {2 + bool(flag)}]"})
    sample = fd.as_source(tmp_path)[0]
    assert sample["boxes"].tolist() == BOXES and sample["keypoints"].shape == (1, count, 3)
