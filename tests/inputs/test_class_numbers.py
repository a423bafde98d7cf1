"""A class name has one label in training, in evaluation and in every source of a Mix."""

import itertools
import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import flash_data as fd
from tests.support.shards import write_samples
from tests.vision.pictures import encode

LEVELS = {"ant": 20, "bee": 80, "cat": 140, "dog": 200}
BOX = [0, 0, 8, 8]


def grey(name):
    return Image.new("RGB", (8, 8), (LEVELS[name],) * 3)


def folder(root, names):
    for name, number in itertools.product(names, range(2)):
        (root / name).mkdir(parents=True, exist_ok=True)
        grey(name).save(root / name / f"{number}.png")
    return fd.vision.ImageFolder(root)


def shard(root, names, label=lambda number, name: {"cls": number}):
    root.mkdir(parents=True)
    samples = [{"png": encode(grey(name), "PNG"), **label(number, name)} for number, name in enumerate(names)]
    return fd.WebDataset(write_samples(root / "0.tar", samples * 2), classes=names)


def shard_of_names(root, names):
    return shard(root, names, lambda number, name: {"cls": name})


def shard_of_boxes(root, names):
    def label(number, name):
        return {"cls": number, "json": json.dumps({"boxes": [BOX], "labels": [number]})}

    return shard(root, names, label)


def own_shards(root, names):
    fd.pack.DatasetWriter(root / "%d.tar").from_indexed_dataset(folder(root / "photos", names))
    return fd.as_source(root / "*.tar")


def coco(root, names):
    folder(root, names)
    numbered = list(enumerate(names, 1))
    described = {
        "categories": [{"id": n, "name": name} for n, name in numbered],
        "images": [{"id": n, "file_name": f"{name}/0.png", "width": 8, "height": 8} for n, name in numbered],
        "annotations": [{"id": n, "image_id": n, "category_id": n, "bbox": BOX} for n, _ in numbered],
    }
    (root / "coco.json").write_text(json.dumps(described))
    return fd.vision.Coco(root, root / "coco.json")


def concatenated(root, names):
    folder(root, names)
    return fd.as_source(
        ConcatDataset([Subset(ImageFolder(root), [0, 2]), ConcatDataset([ImageFolder(root)])])
    )


def table(root, names):
    images = [encode(grey(name), "PNG") for name in names]
    return named(pa.table({"image": images, "label": range(len(names))}), names)


def named(samples, classes):
    source = fd.as_source(samples)
    source.classes = classes
    return source


def pairs(root, names):
    return named([(grey(name), label) for label, name in enumerate(names)] * 2, names)


def unchanged(sample):
    return sample


DERIVED = {
    "plain": lambda source: source,
    "resized": lambda source: source.map(v2.Resize(8)),
    "mapped and cached": lambda source: source.map(unchanged).cache(),
    "mapped and filtered": lambda source: source.map(unchanged).filter(bool),
    "split and mixed": lambda source: fd.Mix(source.split(0.5, 0.5)),
    "mixed and mapped": lambda source: fd.Mix([source.map(unchanged), source]).map(unchanged),
}
OPTIONS = {"task": fd.vision.Classification(8), "num_workers": 0}


def shown(loader, classes):
    """The class that each image shows, and the one that its label names."""
    by_level = {level: name for name, level in LEVELS.items()}
    found = set()
    for images, targets in loader:
        for image, target in zip(images, targets, strict=True):
            label = target["labels"] if isinstance(target, dict) else target
            found.add((by_level[round(255 * float(image.max()))], classes[int(label)]))
    return found


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
@pytest.mark.parametrize(
    "make", [folder, pairs, concatenated, table, shard, shard_of_names, own_shards, shard_of_boxes, coco]
)
@pytest.mark.parametrize("names", [["bee", "cat"], ["cat", "dog"]])
def test_each_label_names_the_class_of_its_image(tmp_path, caplog, make, derive, names):
    has_boxes = make in (shard_of_boxes, coco)
    options = {**OPTIONS, "task": fd.vision.Detection(8)} if has_boxes else OPTIONS
    first = (shard_of_boxes if has_boxes else folder)(tmp_path / "a", ["ant", "bee", "cat"])
    second = derive(make(tmp_path / "b", names))
    data = fd.DataModule(first, second, **options)
    for source, expected in ((data.source("val"), names), (fd.Mix([first, second]), first.classes + names)):
        loader = fd.Loader(source, 4, train=False, device="cpu", **options)
        assert shown(loader, [*first.classes, *source.classes[3:]]) == {(name, name) for name in expected}
    assert not caplog.text


def test_a_mix_keeps_its_numbers_when_it_is_split_balanced_or_pickled(tmp_path):
    mix = fd.Mix([folder(tmp_path / "a", ["cat", "dog"]), folder(tmp_path / "b", ["ant", "bee"])])
    assert mix.classes == ["cat", "dog", "ant", "bee"]
    assert mix.make_reader().labels().tolist() == [sample["label"] for sample in mix]
    for source in (*mix.split(0.5, 0.5), fd.Sampled(mix, "balanced"), pickle.loads(pickle.dumps(mix))):
        loader = fd.Loader(source, 4, train=False, device="cpu", cache="memory", **OPTIONS)
        assert all(seen == name for seen, name in shown(loader, mix.classes))


def numbered(names):
    return named([{"cls": label} for label in range(len(names.split()))], names.split())


def labels_in(source):
    return [sample["cls"] for sample in source]


@pytest.mark.parametrize(
    ("first", "second", "labels", "classes"),
    [
        ("ant bee cat", "ant bee dog", [0, 1, 3], "ant bee cat dog"),
        ("ant bee", "ant bee dog", [0, 1, 2], "ant bee dog"),
        ("car bus car", "N/A car", [0, 2], "car bus car"),
        ("crane bus crane", "crane bus crane", [0, 1, 2], "crane bus crane"),
        ("N/A ant N/A cat", "N/A N/A bee", [0, 1, 2], "N/A ant bee cat"),
    ],
)
def test_no_class_takes_anothers_label(first, second, labels, classes):
    mix = fd.Mix([numbered(first), numbered(second)])
    assert labels_in(fd.DataModule(numbered(first), numbered(second)).source("val")) == labels
    assert labels_in(mix)[-len(labels) :] == labels and mix.classes == classes.split()


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_evaluation_classes_in_other_words_are_refused_until_they_are_named(tmp_path, derive):
    train, val = numbered("n01 n02"), derive(folder(tmp_path, ["ant", "bee"]))
    with pytest.raises(ValueError, match=r"share no name.*source\.classes"):
        fd.DataModule(train, val).source("val")
    own = [sample["label"] for sample in val]
    for classes, labels in ((["n02", "n01"], [1 - label for label in own]), (None, own)):
        val.classes = classes
        assert [sample["label"] for sample in fd.DataModule(train, val).source("val")] == labels


def test_the_folders_of_photos_to_predict_need_not_be_classes():
    assert labels_in(fd.DataModule(numbered("ant bee"), predict=numbered("may june")).source("predict")) == [
        0,
        1,
    ]


def test_names_that_differ_only_in_spelling_are_refused():
    sources = numbered("ant honey_bee"), numbered("ant Honey-Bee")
    for join in (lambda: fd.Mix(sources), lambda: fd.DataModule(*sources).source("val")):
        with pytest.raises(ValueError, match="one class or two"):
            join()


@pytest.mark.parametrize("cache", [None, "memory", "disk"])
@pytest.mark.parametrize("inside_a_mix", [False, True])
def test_a_map_that_renumbers_is_refused_until_its_classes_are_named(inside_a_mix, cache, tmp_path):
    train = numbered("ant bee cat")
    mended = numbered("bee cat").map(lambda sample: {"cls": sample["cls"] + 1})
    if cache:
        mended = mended.cache(tmp_path if cache == "disk" else None)
        assert labels_in(mended) == [1, 2]  # from now on the cache answers, and the map is not called

    def followers():
        source = fd.Mix([mended]) if inside_a_mix else mended
        return fd.DataModule(train, source).source("val"), fd.Mix([train, source])

    for source in followers():
        with pytest.raises(ValueError, match="changes labels"):
            list(fd.Loader(source, on_error="skip", num_workers=0))
    mended.classes = train.classes
    assert [labels_in(source)[-2:] for source in followers()] == [[1, 2]] * 2


def test_a_target_transform_is_refused_until_its_classes_are_named(tmp_path):
    train = folder(tmp_path / "a", ["ant", "bee", "cat"])
    folder(tmp_path / "b", ["bee", "cat"])
    mended = fd.as_source(ImageFolder(tmp_path / "b", target_transform=lambda label: label + 1))
    with pytest.raises(ValueError, match="target_transform"):
        fd.DataModule(train, mended).source("val")
    mended.classes = train.classes
    assert [label for _, label in fd.DataModule(train, mended).source("val")] == [1, 1, 2, 2]


def test_a_concatdataset_whose_parts_disagree_is_refused_until_its_classes_are_named():
    joined = ConcatDataset([numbered("ant bee"), numbered("bee cat")])
    for source in (joined, Subset(joined, [0, 3])):
        with pytest.raises(ValueError, match=r"ConcatDataset.*fd\.Mix"):
            fd.Loader(source)
    joined.classes = None
    assert labels_in(fd.as_source(joined)) == [0, 1, 0, 1]


def test_validation_follows_a_renumbered_training_set_once_its_classes_are_named():
    train = numbered("ant bee").map(lambda sample: {"cls": 1 - sample["cls"]})
    train.classes = ["bee", "ant"]
    assert labels_in(fd.DataModule(train, numbered("ant bee")).source("val")) == labels_in(train)


def test_a_map_on_the_first_source_of_a_mix_is_watched_too():
    shifted = numbered("ant bee").map(lambda sample: {"cls": sample["cls"] + 2})
    with pytest.raises(ValueError, match="changes labels"):
        list(fd.Mix([shifted, numbered("cat dog")]))
    shifted.classes = ["cat", "dog", "ant", "bee"]
    assert labels_in(fd.Mix([shifted, numbered("cat dog")])) == [2, 3, 0, 1]


def followed(sample):
    return fd.DataModule(numbered("a b c"), named([sample], ["c", "a", "b"])).source("val")[0]


def test_labels_in_every_usual_form_follow():
    assert followed({"cls": "0"}) == followed({"cls": b"0"}) == followed({"cls": np.uint8(0)}) == {"cls": 2}
    assert followed({"cls": "c"}) == {"cls": "c"}
    assert followed(("x", [{"category_id": 1}])) == ("x", [{"category_id": 0}])
    assert followed({"json": {"labels": [0, 1, 1]}}) == {"json": {"labels": [2, 0, 0]}}
    assert np.array_equal(followed(("x", Image.new("L", (2, 1))))[1].ravel(), [2, 2])  # a label map
    assert followed({"labels": []}) == {"labels": []}
    recording = {"label": 0, "labels": [1], "box_times": [5]}  # the classes are its folders'
    assert followed(recording) == {**recording, "label": 2}


@pytest.mark.parametrize(
    "label", [[0, 1, 1], torch.tensor([0.5, 0.5, 0]), 3, 10**30, [[0], [0, 1]], "z", b"\1\0\0\0"], ids=str
)
def test_what_may_be_no_class_number_is_refused(label):
    with pytest.raises(fd.DataError, match="has the label"):
        followed({"label": label})
