"""`source.labels`, and the stratified split that rests on it."""

import itertools
import pickle
from dataclasses import dataclass

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

import flash_data as fd
from tests.inputs.support import loader
from tests.support.numbers import Shards


def table(labels):
    return fd.Table(pd.DataFrame({"n": range(len(labels)), "label": labels}))


def photos(folder, **counts):
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (4, 4)).save(folder / name / f"{number}.png")
    return fd.vision.ImageFolder(folder)


def flipped(sample):
    return {**sample, "label": 1 - sample["label"]}


@dataclass(eq=False)
class Own(fd.IndexedSource):
    labels: list

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"n": index, "label": self.labels[index]}


class Torch(Dataset):
    targets = (0, 1, 1, 0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"label": self.targets[index]}


def test_labels_are_those_of_the_samples(tmp_path):
    folder, other = photos(tmp_path / "a", cat=4, dog=6), photos(tmp_path / "b", ant=2, dog=2)
    fd.pack.DatasetWriter(tmp_path / "pack").from_source(folder)
    hugging = datasets.Dataset.from_dict({"label": [0, 1, 2, 3]}).select([3, 0, 1])
    bases = [folder, table([3, 1, 1, 3]), table(list("abba")), Own([1, 0, 0, 1]), Torch(), hugging]
    bases += [tmp_path / "pack", fd.Mix([folder, other]), ConcatDataset([Torch(), folder])]
    ways = [
        lambda source: source,
        lambda source: source.split(0.5, 0.5)[1],
        lambda source: source.cache(),
        lambda source: fd.Sampled(source),
        lambda source: fd.Mix([source, source]),
        lambda source: fd.as_source(Subset(source, [2, 0])),
        lambda source: pickle.loads(pickle.dumps(source)),
    ]
    for base, way in itertools.product(bases, ways):
        source = way(fd.as_source(base))
        assert list(source.labels) == [sample["label"] for sample in source]
    assert fd.DataModule(folder, other).source("val").labels.tolist() == [2, 2, 1, 1]
    folder.labels[:] = 9
    assert folder[0]["label"] == 0


def test_labels_that_may_have_changed_are_unknown(tmp_path):
    class Folder(fd.vision.ImageFolder):
        def __getitem__(self, index):
            return flipped(super().__getitem__(index))

    class Rows(fd.Table):
        def __getitem__(self, index):
            return flipped(super().__getitem__(index))

    folder, transformed = photos(tmp_path, cat=2, dog=2), Torch()
    transformed.target_transform = abs
    mapped = folder.map(flipped)
    unknown = [
        mapped,
        mapped.cache(),
        mapped.split(0.5, 0.5)[0],
        fd.Mix([folder, mapped]),
        Subset(mapped, [0, 1]),
    ]
    unknown += [
        folder.filter(bool),
        Shards(),
        range(4),
        Folder(tmp_path),
        Rows(pd.DataFrame({"label": [0, 1]})),
    ]
    unknown += [Subset(transformed, [0, 1]), fd.Mix([table([0, 1]), table(["a", "b"])]), table(["a", None])]
    unknown += [datasets.Dataset.from_dict({"label": [0, 1]}).with_transform(dict), Own([0, 1]).map(flipped)]
    for source in map(fd.as_source, unknown):
        assert source.labels is None
        with pytest.raises(ValueError, match=r"Split before \.map"):
            source.split(0.5, 0.5, stratify=True)
    assert len(folder.split(0.5, 0.5, stratify=True)[0].map(flipped)) == 2


def test_a_subclass_keeps_its_own_attribute_and_split():
    class Named(fd.IndexedSource):
        labels = ("cat", "dog")

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return self.labels[index % 2]

        def split(self, *fractions, seed=0):
            return super().split(*fractions, seed=seed + 1)

    part = Named().map(str).split(0.5, 0.5)[0]
    assert part.labels == ("cat", "dog") and len(part) == 5
    labels = [0, 1]
    assert Own(labels).labels is labels
    with pytest.raises(TypeError, match="labels"):
        Own()


@pytest.mark.parametrize("fractions", [(0.8, 0.2), (0.1, 0.7, 0.2), (1 / 3, 1 / 3, 1 / 3), (0.5, 0.1)])
@pytest.mark.parametrize("sizes", [[90, 10], [500, 7, 3, 1], [3] * 100, list(range(1, 40))], ids=len)
def test_each_class_is_shared_by_the_fractions(sizes, fractions):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    parts = table(labels).split(*fractions, stratify=True)
    rows = [[row["n"] for row in part] for part in parts]
    assert len(set().union(*rows)) == sum(map(len, rows))
    for own, fraction in zip(rows, fractions, strict=True):
        assert np.abs(np.bincount(labels[own], minlength=len(sizes)) - np.multiply(sizes, fraction)).max() < 1
        assert abs(len(own) - fraction * len(labels)) <= 1
    assert set(labels[rows[np.argmax(fractions)]]) == set(labels)
    assert rows[1] != [row["n"] for row in table(labels).split(*fractions, seed=1, stratify=True)[1]]


def test_the_parts_never_change_and_a_resume_tells_them_apart():
    source = table([0] * 15 + [1] * 5)
    train, val = source.split(0.8, 0.2, stratify=True)
    assert [row["n"] for row in val] == [7, 9, 12, 18]
    batches = loader(source.split(0.8, 0.2)[0], 4)
    next(iter(batches))
    other = loader(train, 4)
    with pytest.raises((fd.DataError, ValueError), match="stratified"):
        other.load_state_dict(batches.state_dict())
        next(iter(other))


def test_names_vectors_and_mixes():
    names = table(["b"] * 8 + ["a"] * 4)
    assert names.split(0.75, 0.25, stratify=True)[1].labels.tolist() == ["b", "b", "a"]
    vectors = table([[0.0, 1.0]] * 8 + [[1.0, 1.0]] * 4)
    assert vectors.split(0.75, 0.25, stratify=True)[1].labels.sum(0).tolist() == [1, 3]
    mix = fd.Mix([Own([0] * 8 + [1] * 4), table([1] * 4)]).cache()
    assert mix.split(0.75, 0.25, stratify=True)[1].labels.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("seed", range(3))
def test_groups_stay_whole(seed):
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.arange(120).repeat(rng.integers(1, 9, 120))).tolist()
    source = fd.as_source(Subset(table([0] * 100 + [1] * 20), rows))
    train, val = source.split(0.8, 0.2, seed=seed, stratify=True)
    assert {row["n"] for row in train}.isdisjoint(row["n"] for row in val) and len(train) + len(val) == len(
        rows
    )
    assert np.abs(np.bincount(val.labels) - 0.2 * np.bincount(source.labels)).max() < 2


def test_stratify_refuses_what_has_no_shares():
    with pytest.raises(ValueError, match="needs classes"):
        table([0.5, 1.5, 0.5, 1.5]).split(0.5, 0.5, stratify=True)
    with pytest.raises(ValueError, match="too few"):
        table(range(10)).split(0.8, 0.2, stratify=True)
