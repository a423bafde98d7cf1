"""A class name has one label in training, in evaluation and in every source of a Mix."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import flash_data as fd
from tests.support.shards import write_samples
from tests.vision.pictures import encode

LEVELS = {"ant": 20, "bee": 80, "cat": 140, "dog": 200}


def grey(name):
    return Image.new("RGB", (8, 8), (LEVELS[name],) * 3)


def folder(root, names):
    for name, number in itertools.product(names, range(2)):
        (root / name).mkdir(parents=True, exist_ok=True)
        grey(name).save(root / name / f"{number}.png")
    return fd.vision.ImageFolder(root)


def shard(root, names):
    root.mkdir(parents=True)
    samples = [{"png": encode(grey(name), "PNG"), "cls": label} for label, name in enumerate(names)]
    return fd.WebDataset(write_samples(root / "0.tar", samples * 2), classes=names)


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
    "mixed and mapped": lambda source: fd.Mix([source.map(unchanged), source]).map(unchanged),
}
OPTIONS = {"task": fd.vision.Classification(8), "num_workers": 0}


def shown(loader, classes):
    """The class that each image shows, and the one that its label names."""
    by_level = {level: name for name, level in LEVELS.items()}
    return {
        (by_level[round(255 * float(image.max()))], classes[label])
        for images, labels in loader
        for image, label in zip(images, labels.tolist(), strict=True)
    }


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
@pytest.mark.parametrize("make", [folder, shard, pairs])
@pytest.mark.parametrize("names", [["bee", "cat"], ["cat", "dog"]])
def test_each_label_names_the_class_of_its_image(tmp_path, caplog, make, derive, names):
    first, second = folder(tmp_path / "a", ["ant", "bee", "cat"]), derive(make(tmp_path / "b", names))
    data = fd.DataModule(first, second, **OPTIONS)
    for source, expected in ((data.source("val"), names), (fd.Mix([first, second]), first.classes + names)):
        assert source.classes[:3] == first.classes
        loader = fd.Loader(source, 4, train=False, device="cpu", **OPTIONS)
        assert shown(loader, source.classes) == {(name, name) for name in expected}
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
    for classes, labels in ((["n02", "n01"], [1, 1, 0, 0]), (None, [0, 0, 1, 1])):
        val.classes = classes
        assert [sample["label"] for sample in fd.DataModule(train, val).source("val")][:4] == labels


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


@pytest.mark.parametrize("inside_a_mix", [False, True])
def test_a_map_that_renumbers_is_refused_until_its_classes_are_named(inside_a_mix):
    train, mended = (
        numbered("ant bee cat"),
        numbered("bee cat").map(lambda sample: {"cls": sample["cls"] + 1}),
    )

    def followers():
        source = fd.Mix([mended]) if inside_a_mix else mended
        return fd.DataModule(train, source).source("val"), fd.Mix([train, source])

    for source in followers():
        with pytest.raises(ValueError, match="changes labels"):
            list(fd.Loader(source, on_error="skip", num_workers=0))
    mended.classes = train.classes
    assert [labels_in(source)[-2:] for source in followers()] == [[1, 2]] * 2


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
    assert followed({"labels": []}) == {"labels": []}
    recording = {"label": 0, "labels": [1], "box_times": [5]}  # the classes are its folders'
    assert followed(recording) == {**recording, "label": 2}


@pytest.mark.parametrize("label", [[0, 1, 1], torch.tensor([0.5, 0.5, 0]), 3, 10**30, [[0], [0, 1]]], ids=str)
def test_what_may_be_no_class_number_is_refused(label):
    with pytest.raises(fd.DataError, match="has the label"):
        followed({"label": label})
