"""Sources whose data decides their shape are plain classes."""

import abc
import copy
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import flash_data as fd
from tests.episodes.support import write as write_episodes
from tests.vision.pictures import encode, photo


class Numbers(fd.Table):
    classes = ("even", "odd")

    def __init__(self, path, stream=False):
        super().__init__(path, columns=["n"], stream=stream)
        self.note = "mine"


class Twice(fd.Mix):
    def __init__(self, path, stream=False):
        super().__init__([Numbers(path, stream)] * 2)
        self.note = "mine"


class ScaledRows(Numbers):
    factor = 10

    def __getitem__(self, index):
        return {"n": super().__getitem__(index)["n"] * self.factor}


class ScaledBatches(Numbers):
    factor = 10

    def get_batch(self, indices):
        return [{"n": row["n"] * self.factor} for row in super().get_batch(indices)]


@pytest.fixture
def path(tmp_path):
    pq.write_table(pa.table({"n": range(6), "other": range(6)}), tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


def loaded(source, **options):
    with fd.Loader(source, 4, num_workers=0, **options) as loader:
        return sorted(torch.cat([batch["n"] for batch in loader]).tolist())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("kind", "repeats"), [(Numbers, 1), (Twice, 2)])
def test_a_subclass_takes_its_shape_from_its_data(kind, repeats, stream, path):
    made = kind(path, stream)
    for source in (made, copy.copy(made), pickle.loads(pickle.dumps(made))):
        assert type(source) is kind and source
        for each in (source, source.map(dict)):
            assert isinstance(each, fd.ShardedSource) == stream != isinstance(each, fd.IndexedSource)
            assert hasattr(each, "__len__") != stream
            assert (each.note, *each.classes) == ("mine", "even", "odd")
            assert loaded(each) == sorted(list(range(6)) * repeats)
    if stream:
        with pytest.raises(TypeError, match="read in sequence"):
            len(made)
    else:
        assert (len(made), made[-1]["n"]) == (6 * repeats, 5)


@pytest.mark.parametrize("kind", [ScaledRows, ScaledBatches])
def test_a_subclass_that_loads_otherwise_is_obeyed_or_refused(kind, path, tmp_path):
    source = kind(path)
    for source.factor in (10, 20):
        expected = [n * source.factor for n in range(6)]
        assert loaded(source) == [row["n"] for row in source] == expected
        assert loaded(fd.Mix(source.split(0.5, 0.5))) == expected
        assert loaded(source.cache(tmp_path / "cache")) == expected
    with pytest.raises(TypeError, match="never be called"):
        loaded(kind(path, stream=True))


@pytest.mark.parametrize("base", ["pack", "folder", "episodes"])
@pytest.mark.parametrize("by_item", [True, False])
def test_a_subclass_of_a_built_in_source_is_obeyed(base, by_item, tmp_path):
    root = tmp_path / "data"
    if base == "pack":
        kind = fd.pack.Packed
        fd.pack.DatasetWriter(root, num_workers=0, progress=False).from_source([{"x": 1}] * 3)
    elif base == "folder":
        kind = fd.vision.ImageFolder
        (root / "cat").mkdir(parents=True)
        (root / "cat" / "0.jpg").write_bytes(encode(photo()))
    else:
        kind = fd.episodes.LeRobot
        write_episodes(root, camera=False)

    class Items(kind):
        def __getitem__(self, index):
            return super().__getitem__(index) and {"n": index * self.factor + self.factor}

    class Batches(kind):
        def get_batch(self, indices):
            return [{"n": index * self.factor + self.factor} for index in indices]

    source = (Items if by_item else Batches)(root)
    for source.factor in (10, 20):
        expected = [(n + 1) * source.factor for n in range(len(source))]
        assert loaded(source) == [row["n"] for row in source] == expected
        assert loaded(source.cache(tmp_path / "cache")) == expected


def test_a_source_may_have_an_abstract_base():
    class Abstract(fd.IndexedSource, abc.ABC):
        @abc.abstractmethod
        def __len__(self): ...

    with pytest.raises(TypeError, match="abstract"):
        Abstract()


def test_weighted_draws_can_be_given_class_names():
    source = fd.Sampled([{"label": 0}, {"label": 1}], [1, 1])
    source.classes = ["a", "b"]
    assert fd.Mix([source]).classes == ["a", "b"]
