"""Plain paths: each exporter, by root and by split, and each call or path that a refusal advises."""

import io
import json
import re
import subprocess
import sys
import tarfile

import pytest

import flash_data as fd
from flash_data.cli.main import main
from tests.inputs.exports import (
    EXPORTS,
    STRAYS,
    box_of,
    coco,
    export,
    grey_map,
    labelme,
    map_of,
    name_of,
    photo,
    put,
    voc_xml,
    yolo_line,
)
from tests.support.servers import FileServer

SPELLINGS = [("train", "val"), ("Train", "Validation"), ("training", "valid", "TESTING")]


def levels_in(source):
    """After checking each sample's targets against its pixels."""
    levels = []
    for sample in source:
        levels.append(level := round(float(sample["image"].decode().float().mean()) / 10) * 10)
        if "mask" in sample:
            loader = fd.Loader(
                [sample], task=fd.vision.Segmentation(None), train=False, num_workers=0, device="cpu"
            )
            assert next(iter(loader))[1][0].tolist() == map_of(level).tolist()
        elif "boxes" in sample:
            assert sample["boxes"].tolist() == [pytest.approx(box_of(level))]
            assert source.classes[sample["labels"][0]] == name_of(level)
        else:
            assert source.classes[sample["label"]] == name_of(level)
    return sorted(levels)


def refusal(path, cause):
    """The sources that its advice opens: that of a path if there is one, and then those of the calls."""
    with pytest.raises(fd.DataError, match=cause) as caught:
        fd.as_source(path)
    paths, _, calls = caught.value.fix.rpartition("write ")
    sources = [fd.as_source(path) for path in re.findall(r"such as (.*), or", paths)]
    return sources + [eval(call) for call in calls.split(" or ")]


def write(root, files):
    for name, content in files.items():
        put(root / name, content)
    return root


@pytest.mark.parametrize("kind", EXPORTS)
@pytest.mark.parametrize("splits", SPELLINGS)
@pytest.mark.parametrize("strays", [{}, STRAYS], ids=["clean", "strays"])
def test_a_split_opens_and_a_root_with_several_says_how(tmp_path, kind, splits, strays):
    name, way, _ = EXPORTS[kind]
    levels = export(
        write(tmp_path, strays and strays | {"runs/detect/test/labels.jpg": photo(255)}), kind, splits
    )
    for split in splits:
        path = tmp_path / way.format(S=split)
        source = fd.as_source(write(path, strays) if path.is_dir() else path)
        assert type(source).__name__ == name and levels_in(source) == levels[split]
    advised = list(map(levels_in, refusal(tmp_path, "has the splits")))
    assert advised[0] == levels[splits[0]] and sorted(advised[-len(splits) :]) == list(levels.values())


@pytest.mark.parametrize("kind", EXPORTS)
@pytest.mark.parametrize("split", ["train", "Validation"])
@pytest.mark.parametrize("strays", [{}, STRAYS], ids=["clean", "strays"])
def test_a_root_with_one_split_opens(tmp_path, kind, split, strays):
    levels = export(write(tmp_path, strays), kind, [split])
    source = fd.as_source(tmp_path)
    assert type(source).__name__ == EXPORTS[kind][0] and levels_in(source) == levels[split]


@pytest.mark.parametrize("kind", [kind for kind in EXPORTS if EXPORTS[kind][0] in ("Yolo", "Voc")])
@pytest.mark.parametrize("splits", SPELLINGS[1:])
def test_a_split_that_is_asked_for_is_never_replaced(tmp_path, kind, splits):
    levels, source = export(tmp_path, kind, splits), getattr(fd.vision, EXPORTS[kind][0])
    options = {"segmentation": True} if kind == "CVAT masks" else {}
    for asked, split in ((None, splits[0]), ("train", splits[0]), ("val", splits[1]), ("VALID", splits[1])):
        assert levels_in(source(tmp_path, asked, **options)) == levels[split]
    with pytest.raises(fd.DataError, match="no split 'dev'"):
        len(source(tmp_path, "dev", **options))
    if (folder := tmp_path / EXPORTS[kind][1].format(S=splits[0])).is_dir():
        with pytest.raises(fd.DataError, match="no split 'val'"):
            len(source(folder, "val"))


@pytest.mark.parametrize("kind", EXPORTS)
def test_from_a_server(tmp_path, kind):
    levels = export(tmp_path / "my set", kind, ["train", "val"])
    with FileServer(tmp_path) as server:
        url = f"{server.url}/my%20set/{EXPORTS[kind][1].format(S='val')}?sig=s3cr3t-word"
        assert levels_in(fd.as_source(url)) == levels["val"]
        with pytest.raises(fd.DataError, match=r"^(?!.*s3cr3t).*has the splits"):
            fd.as_source(f"{server.url}/my%20set?sig=s3cr3t-word")


def each(pattern, content, levels=(10, 20)):
    return {
        pattern.format(level): content if isinstance(content, str) else content(level) for level in levels
    }


PHOTOS = each("images/{}.jpg", photo)


def test_several_layouts_are_refused_with_a_call_for_each(tmp_path):
    files = PHOTOS | each("labels/{}.txt", yolo_line) | each("annotations/{}.xml", voc_xml)
    write(tmp_path, files | {"classes.txt": "cat\ndog", "all.json": coco().text({"10": 10, "20": 20})})
    sources = refusal(tmp_path, "not clear.*COCO.*YOLO.*VOC")
    assert [(type(source).__name__, levels_in(source)) for source in sources] == [
        (name, [10, 20]) for name in ("Coco", "Yolo", "Voc")
    ]


@pytest.mark.parametrize(
    "labels",
    [
        each("label_2/{}.txt", "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12")
        | each("image_2/{}.png", photo),
        each("labelTxt/{}.txt", "1 2 3 4 5 6 7 8 plane 0") | PHOTOS,
        each("images/{}.pts", "version: 1") | PHOTOS,
        each("images/{}.json", '{"objects": [{"classTitle": "cat"}]}') | PHOTOS,
        each("ground_truth/{}.mat", "MATLAB") | PHOTOS,
        each("masks/of {}.png", grey_map) | PHOTOS,
        {"list.txt": "images/10.jpg 1,2,3,4,0\nimages/20.jpg 1,2,3,4,1\n"} | PHOTOS,
        {"imagelabels.mat": "MATLAB"} | each("jpg/{}.jpg", photo),
        {"annotations.json": '{"images": [{"id": 1, "file_na'} | PHOTOS,
    ],
)
def test_labels_that_no_layout_reads_are_not_passed_over(tmp_path, labels):
    (source,) = refusal(write(tmp_path, labels), "may hold labels")
    assert isinstance(source, fd.vision.ImageFolder) and len(source) >= 2


@pytest.mark.parametrize(
    ("photos", "maps"),
    [
        ("stills/{}.png", "labels/{}_L.png"),
        ("CXR/{}.png", "masks/{}.png"),
        ("{}.jpg", "{}.png"),
        ("{}.jpg", "{}_1stHO.png"),
        ("rgb/{}.png", "ids/{}.png"),
    ],
)
def test_what_may_be_label_maps_is_refused_with_both_calls(tmp_path, photos, maps):
    paired, plain = refusal(write(tmp_path, each(photos, photo) | each(maps, grey_map)), "may be a photo")
    assert levels_in(paired) == [10, 20] and len(plain) == 4


@pytest.mark.parametrize(
    "classes",
    [
        ["mask", "no_mask"],
        ["mask", "nomask"],
        ["photos", "paintings"],
        ["cat_images", "dog_images"],
        ["car", "train"],
        ["valid", "invalid"],
        ["bullet_train", "test_tube", *"abcdefghij"],
        ["n01/images", "n02/images"],
        [str(number) for number in range(300)],
    ],
)
def test_classes_with_telling_names_are_still_classes(tmp_path, classes):
    for name in classes:
        write(tmp_path, each(name + "/{}.jpg", photo, [10, 20][: 1 + (len(classes) < 9)]))
    assert fd.as_source(tmp_path).classes == sorted(name.partition("/")[0] for name in classes)


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["images", "depth"], "images is no class"),
        (["pets/cat", "pets/dog"], "pets is no class"),
        (["train/cat", "train/dog", "unlabelled"], "train is no class"),
        (["train/cat", "train/dog", "test"], "has the splits"),
        (["bottle/train/good", "bottle/test/good", "cable/train/good"], "has the splits"),
    ],
)
def test_folders_that_are_no_classes_are_refused(tmp_path, folders, cause):
    for number, name in enumerate(folders):
        put(tmp_path / name / f"{number}.jpg", photo(10))
    assert all(map(len, refusal(tmp_path, cause)))


def test_folders_without_images_are_no_classes(tmp_path):
    files = each("cat/{}.jpg", photo) | each("dog/{}.jpg", photo) | {"configs/a.yaml": "", "calib/a.txt": "1"}
    (write(tmp_path, files) / "cache").mkdir()
    assert fd.as_source(tmp_path).classes == ["cat", "dog"]
    with pytest.raises(fd.DataError, match=r"'runs' may hold.*classes="):
        len(fd.as_source(write(tmp_path, each("runs/{}.jpg", photo))))
    assert len(fd.vision.ImageFolder(tmp_path, classes=["cat", "dog", "runs"])) == 6


def test_lists_of_splits_are_not_read_as_one(tmp_path):
    lists = {"meta/train.txt": "10\n", "meta/test.txt": "20\n"}
    (source,) = refusal(
        write(tmp_path, PHOTOS | each("masks/{}.png", grey_map) | lists), "test.txt, train.txt"
    )
    assert levels_in(source) == [10, 20]


@pytest.mark.parametrize(
    ("folder", "labels"),
    [("new", each("labels/{}.txt", yolo_line)), ("test", {"train.json": coco().text({"10": 10, "20": 20})})],
)
def test_a_neighbours_labels_are_not_taken(tmp_path, folder, labels):
    write(tmp_path, PHOTOS | labels | each(folder + "/{}.jpg", photo))
    assert list(fd.as_source(tmp_path / folder)[0]) == ["image", "__key__"]


def test_labels_that_may_be_another_splits_are_not_taken_unasked(tmp_path):
    write(tmp_path, each("train/{}.jpg", photo) | {"labels.csv": "id,label\n10,dog\n20,cat\n"})
    assert levels_in(refusal(tmp_path / "train", "other images")[0]) == levels_in(fd.as_source(tmp_path))


def test_an_archive_beside_images_is_not_taken_for_shards(tmp_path):
    with tarfile.open(write(tmp_path, each("{}.jpg", photo)) / "backup.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())
    assert [len(list(source)) for source in refusal(tmp_path, "images lie beside")] == [1, 2]


def test_shards_without_a_splits_name_are_another_split(tmp_path):
    for name in ("signs", "test_signs"):
        with tarfile.open(tmp_path / f"{name}.tar", "w") as tar:
            tar.addfile(tarfile.TarInfo(f"{name}.txt"), io.BytesIO())
    with pytest.raises(fd.DataError, match="several splits") as caught:
        list(fd.as_source(tmp_path))
    assert [sample["__key__"] for sample in fd.as_source(caught.value.fix.split()[-1])] == ["signs"]


@pytest.mark.parametrize("name", ["rows.csv", "rows.TSV", "rows.jsonl", ""])
def test_a_table_in_text_opens_by_its_path(tmp_path, name):
    text = {"rows.TSV": "a\tb\n1\t2\n", "rows.jsonl": '{"a": 1, "b": 2}\n'}.get(name, "a,b\n1,2\n")
    write(tmp_path, {name or "rows.csv": text, "README.md": "rows"})
    assert list(fd.as_source(tmp_path / name)) == [{"a": 1, "b": 2}]


def test_inspect_says_which_layout_and_why(tmp_path, capsys):
    export(tmp_path, "ADE20K", ["training"])
    assert main(["inspect", str(tmp_path)]) == 0
    assert re.search(r"layout +label maps, by files such as training/0\.png", capsys.readouterr().out)
    assert main(["inspect", "--json", str(tmp_path)]) == 0
    assert json.loads(capsys.readouterr().out)["layout"]["name"] == "label maps"


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("CVAT COCO", "annotations/instances_val.json"),
        ("Roboflow COCO", "val/_annotations.coco.json"),
        ("VIA", "val/via_region_data.json"),
        ("CVAT XML", "val/annotations.xml"),
        ("Roboflow RetinaNet", "val/_annotations.csv"),
        ("Hugging Face", "val/metadata.csv"),
    ],
)
def test_a_file_of_labels_opens_with_its_images(tmp_path, kind, file):
    levels = export(tmp_path, kind, ["train", "val"])
    assert levels_in(fd.as_source(tmp_path / file)) == levels["val"]


@pytest.mark.parametrize(
    ("kind", "folder"), [("VOC", "JPEGImages"), ("VoTT VOC", "JPEGImages"), ("Darknet", "obj")]
)
def test_a_folder_of_all_images_is_refused_for_the_lists_beside_it(tmp_path, kind, folder):
    levels = export(tmp_path, kind, ["train", "val"])
    assert list(map(levels_in, refusal(tmp_path / folder, "has the splits")))[1:] == list(levels.values())


def test_a_second_folder_of_maps_casts_doubt_on_the_first(tmp_path):
    write(tmp_path, PHOTOS | each("mask/{}_mask.png", grey_map) | each("1st_manual/{}_manual1.gif", grey_map))
    for folder in (tmp_path, tmp_path / "images"):
        assert levels_in(refusal(folder, "1st_manual may hold the label maps")[0]) == [10, 20]


def test_maps_that_are_named_as_such_need_no_usual_folder(tmp_path):
    write(tmp_path, each("CXR/{}.png", photo) | each("PedMasks/{}_mask.png", grey_map))
    assert levels_in(fd.as_source(tmp_path)) == [10, 20]


def test_the_parts_of_a_download_are_not_its_classes(tmp_path):
    table = "lesion,image_id,label\nx,I_10,dog\ny,I_20,cat\n"
    write(tmp_path, {"part_1/I_10.jpg": photo(10), "part_2/I_20.jpg": photo(20), "metadata.csv": table})
    assert levels_in(refusal(tmp_path, "metadata.csv may hold labels")[0]) == [10, 20]
    write(tmp_path, {"part_2/I_10.jpg": photo(10)})
    with pytest.raises(fd.DataError, match=r"may name 'part_1/I_10\.jpg' or.*root="):
        len(fd.vision.ImageList(tmp_path / "metadata.csv"))


def test_a_list_of_paths_and_labels(tmp_path):
    source = fd.as_source(write(tmp_path, PHOTOS | {"list.txt": "10.jpg dog\n20.jpg cat\n"}))
    assert levels_in(source) == [10, 20]


@pytest.mark.parametrize(("ending", "labels"), [("txt", yolo_line), ("xml", voc_xml), ("json", labelme)])
def test_our_own_output_and_others_stay_out_of_the_data(tmp_path, monkeypatch, capsys, ending, labels):
    files = each("{}.jpg", photo) | each("{}." + ending, labels) | each("runs/detect/{}.jpg", photo)
    monkeypatch.chdir(write(tmp_path, files | {"classes.txt": "cat\ndog"}))
    assert main(["pack", ".", "-o", "all.pack", "--workers", "1"]) == 0
    assert main(["preview", "."]) == 2 and "Give -o another folder" in capsys.readouterr().err
    assert levels_in(fd.as_source(".")) == [10, 20]


def test_a_pack_opens_in_a_process_that_has_imported_nothing_of_it(tmp_path):
    fd.pack.DatasetWriter(tmp_path / "a.pack", num_workers=0).from_source([{"x": 1}])
    code = "import sys, flash_data as fd; assert len(fd.as_source(sys.argv[1])) == 1"
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.pack"], check=True, timeout=120)


@pytest.mark.parametrize("above", ["", "mask_set/", "segmentation/"])
@pytest.mark.parametrize("stem", ["{}", "mask_{}", "{}_label"])
@pytest.mark.parametrize(("labels", "content"), [("labels/%s.txt", yolo_line), ("masks/%s.png", grey_map)])
def test_photos_whose_names_speak_of_labels_keep_their_own(tmp_path, above, stem, labels, content):
    files = each(f"{above}images/{stem}.jpg", photo) | each(above + labels % stem, content)
    assert levels_in(fd.as_source(write(tmp_path, files | {f"{above}classes.txt": "cat\ndog"}))) == [10, 20]


BOXED = coco().text({"10": 10, "20": 20})
NAMED = '{"10.jpg": 1, "20.jpg": 0}'


@pytest.mark.parametrize(
    ("files", "given", "source"),
    [
        (PHOTOS | {"scores.json": NAMED, "out.csv": "file,p\n10.jpg,1\n20.jpg,0\n"}, "images", "ImageFolder"),
        (PHOTOS | {"images/predictions.json": NAMED}, "images", "ImageFolder"),
        ({"cat/cat.jpg": photo(10), "dog/dog.jpg": photo(20), "classes.txt": "cat\ndog"}, "", "ImageFolder"),
        (
            each("images/night/{}.jpg", photo)
            | each("annotations/instances_{}.json", BOXED, ["day", "night"]),
            "images/night",
            "Coco",
        ),
        (PHOTOS | each("labels/{}.txt", ""), "", "Yolo"),
        (
            each("v{0}/{0}.jpg", photo) | each("v{0}/{0}.txt", yolo_line) | {"classes.txt": "cat\ndog"},
            "",
            "Yolo",
        ),
        (each("train/{}.png", photo) | each("trainannot/{}.png", grey_map), "train", "Paired"),
        (
            each("leftImg8bit/{}_leftImg8bit.png", photo)
            | each("gtCoarse/{}_gtCoarse_labelIds.png", grey_map),
            "",
            "Paired",
        ),
    ],
)
def test_ordinary_neighbours_change_nothing(tmp_path, files, given, source):
    opened = fd.as_source(write(tmp_path, files) / given)
    assert type(opened).__name__ == source and len(list(opened)) == 2


def test_a_readmes_pictures_are_no_data(tmp_path):
    write(tmp_path, each("assets/{}.png", photo) | each("docs/{}.png", photo))
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())
    assert isinstance(fd.as_source(tmp_path), fd.WebDataset)


@pytest.mark.parametrize("splits", [["train"], ["train", "val"]])
def test_vocs_lists_name_images_in_subfolders(tmp_path, splits):
    for level, split in zip((10, 20), splits, strict=False):
        files = {f"JPEGImages/{split}/a.jpg": photo(level), f"Annotations/{split}/a.xml": voc_xml(level)}
        write(tmp_path, files | {f"ImageSets/Main/{split if splits[1:] else 'default'}.txt": f"{split}/a"})
    assert levels_in(fd.as_source(tmp_path / "ImageSets/Main/val.txt" if splits[1:] else tmp_path)) == [level]
