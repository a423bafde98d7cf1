"""ImageList: the tables of images that people have."""

import json
import pickle
import re
from pathlib import Path

import jsonargparse
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image

import flash_data as fd
from flash_data.vision import Classification, ImageList
from tests.support.servers import FileServer

FILES = ["001.jpg", "002.PNG", "010.jpg", "1.2.3.jpg"]
PATHS = [f"train/{name}" for name in FILES]
IDS = [name.rpartition(".")[0] for name in FILES]
NAMES, NUMBERS = ["dog", "NA", "dog", "cat"], [2, 0, 2, 1]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "set/train").mkdir(parents=True)
    for number, path in enumerate(PATHS):
        Image.new("RGB", (8 + number, 8)).save(tmp_path / "set" / path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "set"


def listed(columns, name="a.csv", **options):
    pd.DataFrame(columns).to_csv(f"set/{name}", index=False)
    return ImageList(f"set/{name}", **options)


def labels(source):
    return [np.asarray(sample["label"]).tolist() for sample in source]


def check(source):
    assert [sample["image"].decode().shape[2] for sample in source] == [8, 9, 10, 11]
    assert labels(source) == source.labels.tolist() == NUMBERS


def batches(source, **options):
    return fd.Loader(source, 4, task=Classification(8), device="cpu", shuffle=False, **options)


def test_each_way_to_name_images_and_labels(folder):
    with FileServer(folder) as server:
        images = [
            ("id", IDS, "set/train"),
            ("Image ID", [f"train/{name}" for name in IDS], None),
            ("file_name", FILES, folder / "train"),
            ("where", [".\\" + path.replace("/", "\\") for path in PATHS], None),
            ("path", [str(folder / path) for path in PATHS], "elsewhere"),
            ("url", [f"{server.url}/{path}?token=secret" for path in PATHS], None),
            ("id", IDS, f"{server.url}/train"),
        ]
        for image, cells, root in images:
            for label, values in (("Label", NAMES), ("breed", NAMES), ("class_id", NUMBERS)):
                source = listed({image: cells, label: values, "width": range(4)}, root=root)
                check(source)
                assert source.classes == (["NA", "cat", "dog"] if values is NAMES else None)
                assert list(source[1]) == ["image", "label", "width", "__key__"] and source[-1]["width"] == 3
                assert "secret" not in source[0]["__key__"]


def test_each_kind_of_table(folder):
    frame = pd.DataFrame({"file_name": PATHS, "label": NAMES})
    frame.to_json(folder / "metadata.jsonl", orient="records", lines=True)
    frame.to_parquet(folder / "a.parquet")
    frame.to_csv(folder / "a.csv", sep=";", encoding="utf-16")
    (folder / "a.txt").write_text("".join(map("{} {}\n".format, PATHS, NUMBERS)))
    for name in ("metadata.jsonl", "a.parquet", "a.csv", "a.txt"):
        check(ImageList(folder / name))
        check(pickle.loads(pickle.dumps(ImageList(fd.Table(folder / name)))))
    frame.to_csv(folder / "train/b.csv")
    with pytest.raises(ValueError, match="several folders"):
        ImageList(fd.Table([folder / "a.csv", folder / "train/b.csv"]))
    paths = frame.assign(file_name=list(map(Path, PATHS)))
    for table in (frame, frame.astype("category"), paths, pa.table(frame)):
        check(ImageList(table, root="set"))
    with FileServer(folder) as server:
        check(ImageList(f"{server.url}/a.csv?token=secret"))
        listed({"image": [str(folder / PATHS[0])]})
        with pytest.raises(fd.DataError):  # a table on a server has no say over local files
            ImageList(f"{server.url}/a.csv")[0]


def test_kinds_of_label():
    assert labels(listed({"image": PATHS, "age": [1.5, 2, 3, 4]})) == [1.5, 2, 3, 4]
    assert labels(listed({"image": PATHS, "label": [True, False] * 2})) == [1, 0, 1, 0]
    assert labels(listed({"image": PATHS, "label": NAMES}, classes=["dog", "x", "cat", "NA"])) == [0, 3, 0, 2]
    assert labels(listed({"image": PATHS, "label": NUMBERS}, classes=["a", "b", "c"])) == NUMBERS
    assert labels(listed({"image": PATHS, "label": [1, 2, 3, 3]}, classes=["1", "2", "3"])) == [0, 1, 2, 2]
    for values in ([1, None, 0, 0], ["b", None, "a", "a"]):
        source = listed({"image": PATHS, "label": values})
        assert labels(source) == [1, None, 0, 0] and source.labels is None
        assert torch.cat([batch[1] for batch in batches(source, on_error="skip")]).tolist() == [1, 0, 0]
    for columns in ({}, {"label": [None] * 4}, {"text": ["A dog", "B", "C", "D"]}, {"mask": PATHS}):
        source = listed({"image": PATHS, **columns})
        assert "label" not in source[0] and source.classes is None and source.labels is None


def test_a_column_for_each_class(folder):
    rows = "".join(f"{name}, {number % 2}, 1\n" for number, name in enumerate(FILES))
    (folder / "train/_classes.csv").write_text(f"filename, train, cat\n{rows}")
    source = ImageList("set/train/_classes.csv")
    assert source.classes == ["train", "cat"]
    assert next(iter(batches(source)))[1].tolist() == [[0, 1], [1, 1]] * 2
    source = ImageList("set/train/_classes.csv", label=["cat", "train"], classes=["train", "ant", "cat"])
    assert labels(source)[0] == [0, 0, 1]


BOX = {"xmin": 0, "ymin": 0, "xmax": 4, "ymax": 4}


@pytest.mark.parametrize(
    ("columns", "cause", "way_out"),
    [
        ({"before": PATHS, "after": PATHS}, "image='before'", {"image": "before"}),
        ({"image": PATHS, "breed": NAMES, "age": NUMBERS}, "label='breed'", {"label": "breed"}),
        ({"image": PATHS, "class": NAMES, "category": NAMES}, "label='class'", {"label": []}),
        (
            {"image": PATHS, "cat": [0, 1] * 2, "dog": [1, 0] * 2},
            "list of columns",
            {"label": ["cat", "dog"]},
        ),
        ({"image": PATHS, "label": ["a", "A", "b", "b"]}, "may be one class", {"classes": list("aAb")}),
        (
            {"image": PATHS, "label": ["a", "a b", "b", "b"]},
            "several classes",
            {"classes": ["a", "b", "a b"]},
        ),
        ({"image": PATHS, "label": ["1.5", "2.5", "3.5", "4 kg"]}, "among the numbers", None),
        ({"image": PATHS, "class": NAMES, **BOX}, "row for each object", {"label": "class"}),
        ({"image": PATHS[:2] * 2, "label": "a", **BOX}, "row for each object", None),
        ({"image_id": PATHS[:2] * 2, "bbox": "[0, 0, 4, 4]", "source": "a"}, "row for each object", None),
        ({"image": PATHS[:2] * 2, "label": NAMES}, "several rows with different labels", None),
        ({"image": []}, "no rows", None),
    ],
)
def test_what_is_unclear_is_refused(columns, cause, way_out):
    with pytest.raises(fd.DataError, match=re.escape(cause)) as caught:
        len(listed(columns))
    assert caught.value.file.endswith("a.csv")
    assert way_out is None or len(list(listed(columns, **way_out))) == 4


def test_wrong_arguments_and_files(folder):
    columns = {"id": IDS, "label": NAMES, "n": NUMBERS}
    wrong = {"no column 'x'": {"label": "x"}, "'NA' is not among": {"classes": ["cat", "dog"]}}
    wrong |= {"beyond the 2": {"label": "n", "classes": ["a", "b"]}, "not hold numbers": {"label": ["label"]}}
    for cause, options in wrong.items():
        with pytest.raises(fd.DataError, match=cause):
            len(listed(columns, **options))
    (folder / "train/001.png").touch()
    with pytest.raises(fd.DataError, match=r"'001\.jpg' or '001\.png'"):
        len(listed(columns, root="set/train"))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("split", ["train", "val"]),
        ("Usage", ["Training", "PublicTest"]),
        ("is_valid", [False, True]),
        ("split", [0, 1]),
    ],
)
def test_several_splits_are_refused_with_advice_that_works(name, values):
    with pytest.raises(fd.DataError, match="several splits") as caught:
        len(listed({"image": PATHS, "kind": NAMES, name: values * 2}))
    advised = re.search(r"give (.*); or", caught.value.fix)[1]
    source = ImageList(eval(advised, {"fd": fd, "path": "set/a.csv"}))
    assert [(sample["__key__"], sample["label"]) for sample in source] == [(PATHS[0], 0), (PATHS[2], 0)]
    check(ImageList(fd.Table("set/a.csv", columns=["image", "kind"])))


def test_missing_files_are_skipped_and_the_root_is_advised():
    for cells in (FILES, IDS):
        loader = batches(
            listed({"id": [*cells, "gone", None], "label": [*NUMBERS, 0, 0]}, root="set/train"),
            on_error="skip",
        )
        assert torch.cat([batch[1] for batch in loader]).tolist() == NUMBERS and len(loader.skipped) == 2
        with pytest.raises(fd.DataError, match="root=") as caught:
            list(batches(listed({"id": cells, "label": NUMBERS})))
        check(ImageList("set/a.csv", root=re.search("root='(.*)'", caught.value.fix)[1]))


def test_rows_of_one_image_stay_in_one_part():
    source = listed({"image": PATHS * 3, "caption": list("abcdefghijkl"), "label": [0, 0, 1, 1] * 3})
    for stratify in (False, True):
        train, val = source.split(0.5, 0.5, stratify=stratify)
        assert {each["__key__"] for each in train}.isdisjoint(each["__key__"] for each in val)


def test_it_works_where_a_folder_does(tmp_path):
    train = listed({"image": PATHS, "label": NAMES, "note": list("abcd")})
    val = listed({"image": PATHS[2:], "label": NAMES[2:]}, "b.csv")
    assert labels(fd.DataModule(train, val).source("val")) == NUMBERS[2:]
    assert fd.Mix([val, train]).labels.tolist() == [1, 0, 1, 2, 1, 0]
    check(pickle.loads(pickle.dumps(train)))
    fd.pack.DatasetWriter(tmp_path / "pack").from_source(train)
    check(packed := fd.as_source(tmp_path / "pack"))
    assert list(packed.classes) == train.classes and packed[1]["note"] == "b"
    for values in (NUMBERS, NUMBERS, [0, 0, 1, 1]):  # the cache follows the table
        source = listed({"image": PATHS, "label": values, "note": list("abcd")})
        assert next(iter(batches(source, cache=tmp_path / "cache")))[1].tolist() == values


@pytest.mark.parametrize("label", ["label", ["label"]])
def test_yaml(label):
    listed({"id": IDS, "label": NUMBERS})
    parser = jsonargparse.ArgumentParser()
    parser.add_class_arguments(fd.DataModule, "data")
    arguments = {"table": "set/a.csv", "root": "set/train", "label": label}
    config = {"data": {"train": {"class_path": "flash_data.vision.ImageList", "init_args": arguments}}}
    data = parser.instantiate_classes(parser.parse_string(json.dumps(config))).data
    assert data.source("train").labels.ravel().tolist() == NUMBERS


def test_the_source_that_is_advised_for_boxes_reads_them(folder):
    with pytest.raises(fd.DataError, match=r"fd\.vision\.Annotated"):
        len(listed({"image": PATHS, "class": NAMES, "xmin": 1, "ymin": 2, "xmax": 5, "ymax": 6}))
    source = fd.vision.Annotated(folder, folder / "a.csv")
    assert [sample["boxes"].tolist() for sample in source] == [[[1, 2, 5, 6]]] * len(PATHS)
