"""A cache gives what the uncached source would give now, and is not refilled without a cause."""

import functools
import itertools
import json
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image

import flash_data as fd
from flash_data.cache import freshness
from flash_data.cache import key as keys
from flash_data.loading.loader import engine_of
from tests.cache.support import Rows, assert_same, read
from tests.support.ranks import run_ranks

SIZE = 12
OFFSET = 0


def closure():
    amount = 0

    def get():
        return amount

    def put(value):
        nonlocal amount
        amount = value

    return get, put


class Values:
    """Depends on something of every kind, and counts its own calls."""

    bias = 0

    def __init__(self):
        self._augment, self.calls, self.handle, self.variable = 0, 0, None, "SHIFT"
        self.labels, self.array = [0] * 5000, np.zeros(SIZE, int)
        self.weights = torch.zeros(SIZE)
        self.stages = [{"size": 0}, {"size": 1}]
        self.stage = self.stages[0]
        self.get, self.put = closure()

    def __call__(self, index):
        self.calls += 1
        self.handle = self.handle or threading.Lock()
        with open("/".join(["slebal"[::-1], str(index)])) as file:  # no text in the code names it
            label = int(file.read())
        held = self._augment + self.labels[index] + int(self.array[index]) + int(self.weights[index])
        outside = OFFSET + self.bias + self.get() + int(os.environ.get(self.variable, "0"))
        return 100 * index + label + held + outside + self.stage["size"]


CHANGES = [
    lambda values, patch: Path("labels/7").write_text("10"),
    lambda values, patch: setattr(values, "_augment", 1),
    lambda values, patch: values.labels.__setitem__(7, 1),
    lambda values, patch: values.array.__setitem__(7, 1),
    lambda values, patch: values.weights.__setitem__(7, 1),
    lambda values, patch: setattr(values, "stage", values.stages[1]),
    lambda values, patch: values.put(1),
    lambda values, patch: patch.setattr(Values, "bias", 1),
    lambda values, patch: patch.setitem(globals(), "OFFSET", 1),
    lambda values, patch: patch.setenv("SHIFT", "1"),
]


class Dataset:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.values(index)


class Shards(fd.ShardedSource):
    def __init__(self, values):
        self.values = values

    def shards(self):
        return [0, 1]

    def read(self, shard):
        return map(self.values, range(shard, SIZE, 2))


SHAPES = {
    "dataset": lambda values: fd.as_source(Dataset(values)),
    "subset": lambda values: fd.as_source(torch.utils.data.Subset(Dataset(values), range(SIZE))),
    "shards": Shards,
    "mapped shards": lambda values: Shards(int).map(values),
    "filtered dataset": lambda values: fd.as_source(Dataset(values)).filter(lambda value: value >= 0),
    "stream": lambda values: fd.Stream(lambda: iter(range(SIZE))).map(values),
    "mix": lambda values: fd.Mix([fd.as_source(range(n, SIZE, 2)).map(values) for n in (0, 1)]),
    "cache on a cache": lambda values: fd.as_source(Dataset(values)).cache().map(int),
}


@pytest.fixture
def labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("labels")
    for index in range(SIZE):
        Path("labels", str(index)).write_text("0")


def epoch(loader):
    """The values, and the number of misses."""
    figures = engine_of(loader).figures
    before = figures["cache_misses"]
    return sorted(value for batch in loader for value in batch.tolist()), figures["cache_misses"] - before


@pytest.mark.parametrize(
    ("shape", "cache", "options"),
    [
        *((shape, cache, {"num_workers": 0}) for shape in SHAPES for cache in ("memory", "cache")),
        ("dataset", "memory", {"num_workers": 1, "executor": "process"}),
        ("shards", "cache", {"num_workers": 2, "executor": "thread"}),
    ],
)
def test_a_change_between_epochs_is_served(labels, monkeypatch, shape, cache, options):
    values = Values()
    with fd.Loader(SHAPES[shape](values), SIZE, cache=cache, **options) as loader:
        last = epoch(loader)[0]
        assert epoch(loader) == (last, 0)
        for number, change in enumerate(CHANGES[: 2 if options["num_workers"] else None]):
            change(values, monkeypatch)
            found = epoch(loader)[0]
            assert last != found == sorted(map(copy_of(values), range(SIZE))), number
            last = found
        assert epoch(loader) == (last, 0)


class SlowToLookAt:
    """Lets other threads load while the cache looks at the object that holds it."""

    def __reduce__(self):
        time.sleep(0.02)
        return SlowToLookAt, ()


class Counted:
    def __init__(self):
        self.slow = SlowToLookAt()
        self.state = SimpleNamespace(calls=0, handle=None)

    def __call__(self, index):
        self.state.calls += 1
        self.state.handle = self.state.handle or threading.Lock()
        return index


COUNTING = {
    **SHAPES,
    "a stream's function": lambda counted: fd.Stream(lambda: map(counted, range(SIZE))).map(int),
    "a dataset's filter": lambda counted: fd.as_source(range(SIZE)).filter(lambda n: counted(n) >= 0),
    "shards' filter": lambda counted: Shards(int).filter(lambda n: counted(n) >= 0),
}


@pytest.mark.parametrize("shape", COUNTING)
@pytest.mark.parametrize("cache", ["memory", "cache"])
@pytest.mark.parametrize("workers", [0, 3])
def test_what_loading_changes_does_not_refill(tmp_path, monkeypatch, shape, cache, workers):
    monkeypatch.chdir(tmp_path)
    source = COUNTING[shape](Counted())
    with fd.Loader(source, 2, cache=cache, num_workers=workers, executor="thread") as loader:
        assert epoch(loader)[0] == list(range(SIZE))
        assert epoch(loader) == (list(range(SIZE)), 0)


def test_threads_that_begin_to_read_at_once_fill_a_cache():
    def rank():
        # Python 3.11 raises if a thread sets its profile function while another is doing so.
        sys.addaudithook(lambda event, _: time.sleep(0.05) if event == "sys.setprofile" else None)
        with fd.Loader(Shards(int), 2, cache="memory", num_workers=2, executor="thread") as loader:
            assert epoch(loader)[0] == list(range(SIZE))

    run_ranks(rank, 1)  # in its own process, as an audit hook cannot be removed


def fails_at_first(index):
    if index == 0:
        raise fd.DataError("damaged")
    return index


def test_what_loading_changes_is_learned_after_a_bad_first_sample():
    source = fd.as_source(Dataset(fails_at_first)).map(Counted())
    with fd.Loader(source, 1, cache="memory", num_workers=0, on_error="skip") as loader:
        assert set(epoch(loader)[0]) == set(range(1, SIZE))
        assert epoch(loader)[1] == 0


def copy_of(values):
    other = object.__new__(Values)
    vars(other).update(vars(values))
    return other


@pytest.mark.parametrize("shape", SHAPES)
def test_a_change_between_runs_is_served(labels, monkeypatch, shape):
    def run(count):
        values = Values()
        for number, change in enumerate(CHANGES[:count]):
            if number or Path("labels/7").read_text() == "0":
                change(values, monkeypatch)
        expected = sorted(map(copy_of(values), range(SIZE)))
        with fd.Loader(SHAPES[shape](values), SIZE, cache="cache", num_workers=0) as loader:
            found, misses = epoch(loader)
        assert found == expected, count
        return misses

    assert [bool(run(count)) for count in (0, 0)] == [True, False]
    assert all(run(count + 1) for count in range(len(CHANGES)))
    assert not run(len(CHANGES))


@pytest.mark.parametrize("cache", ["memory", "cache"])
def test_a_photo_that_is_replaced_between_epochs_is_served(labels, cache):
    os.makedirs("photos/a")
    Image.new("RGB", (8, 8)).save("photos/a/0.png")
    options = {"task": fd.vision.Classification(8), "train": False, "device": "cpu", "num_workers": 0}
    with fd.Loader("photos", 1, cache=cache, **options) as loader:
        list(loader)
        Image.new("RGB", (9, 9), "red").save("photos/a/0.png")
        with fd.Loader("photos", 1, **options) as plain:
            assert_same(list(loader), list(plain))


def test_the_files_of_a_large_cache_are_looked_at_when_it_is_due(labels, monkeypatch):
    monkeypatch.setattr(freshness, "FEW_SAMPLES", 0)
    monkeypatch.setattr(
        freshness, "time", SimpleNamespace(monotonic=functools.partial(next, itertools.count()))
    )
    source = fd.as_source([7]).map(Values()).cache()
    assert list(source) == [700]
    Path("labels/7").write_text("10")
    found = [value for _ in range(60) for value in source]  # on this clock a look takes as long as a pass
    assert (found[0], found[-1]) == (700, 710)


def test_large_tensors_and_plain_lists_are_watched_whole():
    data = {"weights": torch.zeros(freshness.MOST_BYTES + 1, dtype=torch.uint8), "rows": [("a", 0)] * 100_000}
    source = Rows(1).map(lambda _: int(data["weights"][77]) + data["rows"][77][1]).cache()
    assert list(source) == [0]
    data["weights"][77] = 1
    assert list(source) == [1]
    data["rows"][77] = "a", 1
    assert list(source) == [2]


def test_a_subclass_of_our_source_and_our_own_code_count(tmp_path, monkeypatch):
    class Shifted(fd.pack.Packed):
        def __init__(self, path, by):
            super().__init__(path)
            self.by = by

        def get_batch(self, indices):
            return [sample["n"] + self.by for sample in super().get_batch(indices)]

    fd.pack.DatasetWriter(tmp_path / "pack", num_workers=0, progress=False).from_source([{"n": 1}])

    def run(by):
        return read(Shifted(tmp_path / "pack", by).cache(tmp_path / "cache"))

    assert [run(by) for by in (1, 1, 2)] == [([2], (0, 1)), ([2], (1, 0)), ([3], (0, 1))]
    monkeypatch.setattr(keys, "our_code", lambda: "the next release")
    assert run(2) == ([3], (0, 1))


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("follows_epoch", [False, True])
def test_of_a_model_or_a_datamodule_only_what_a_transform_uses_counts(tmp_path, on_disk, follows_epoch):
    seen, misses = [], []

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.scale = torch.nn.Parameter(torch.zeros(1)), 2

        def scaled(self, number):
            return number * self.scale

        def training_step(self, batch):
            seen.append(sorted(batch.tolist()))
            misses.append(engine_of(self.trainer.train_dataloader).figures["cache_misses"])
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Data(fd.DataModule):
        def __init__(self):
            transform = self.by_epoch if follows_epoch else lambda number: self.shifted(number)
            cache = tmp_path if on_disk else "memory"
            super().__init__(range(2), transform=transform, cache=cache, batch_size=2, num_workers=0)
            self.shift = 1

        def shifted(self, number):
            return model.scaled(number) + self.shift

        def by_epoch(self, number):
            return self.shifted(number) + self.trainer.current_epoch

    model = Model()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=3, enable_model_summary=False, **quiet).fit(model, datamodule=Data())
    assert seen == ([[1, 3], [2, 4], [3, 5]] if follows_epoch else [[1, 3]] * 3)
    assert misses == ([2, 4, 6] if follows_epoch else [2] * 3)


def test_of_a_task_only_what_prepare_uses_counts():
    class Counting(fd.Task):
        def __init__(self):
            super().__init__()
            self.shift = self.augmented = 0

        def prepare(self, sample):
            return self.shifted(sample)

        def shifted(self, sample):
            return sample + self.shift

        def augment(self, sample, rng):
            self.augmented += 1
            return sample + 0 * self.shift

    with fd.Loader(range(2), 2, task=Counting(), cache="memory", num_workers=0) as loader:
        assert [epoch(loader) for _ in "12"] == [([0, 1], 2), ([0, 1], 0)]
        loader.task.shift = 5
        assert epoch(loader) == ([5, 6], 2)


@pytest.mark.parametrize("most_bytes", [0, 1 << 20])
def test_a_data_frame_counts_by_its_values(monkeypatch, most_bytes):
    monkeypatch.setattr(freshness, "MOST_BYTES", most_bytes)
    frame = pytest.importorskip("pandas").DataFrame({"name": ["a", "b"] * 2000, "label": 0})
    source = fd.as_source(range(2)).map(lambda row: frame["name"][row] + str(frame.iloc[row].label)).cache()
    assert [read(source)[1] for _ in "123"] == [(0, 2), (2, 0), (2, 0)]
    frame.loc[0, "name"] = "c"
    assert list(source) == ["c0", "b0"]


DRAWS = {
    "random": lambda: random.random,
    "numpy": lambda: np.random.rand,
    "torch": lambda: lambda: float(torch.rand(())),
    "its own": lambda: np.random.default_rng(0).random,
    "a new one": lambda: lambda: np.random.default_rng().random(),
}


@pytest.mark.parametrize("shape", ["dataset", "shards", "stream"])
@pytest.mark.parametrize("draws", DRAWS)
def test_a_rare_random_step_is_refused(shape, draws):
    draw = DRAWS[draws]()
    with pytest.raises(ValueError, match="two different values"):
        list(SHAPES[shape](lambda index: index + (draw() < 0.02)).cache())


def test_a_draw_that_changes_nothing_is_cached():
    source = fd.as_source(range(40)).map(lambda index: index + (random.random() < 0)).cache()
    assert [read(source) for _ in "12"] == [(list(range(40)), figures) for figures in ((0, 40), (40, 0))]


def test_threads_that_open_a_new_folder_together_get_their_own_samples(tmp_path):
    def job(folder, seed, together):
        source, order = Rows(60), np.random.default_rng(seed).permutation(60).reshape(-1, 4)
        together.wait(60)
        cached = source.cache(folder, key="k")
        for indices in [*order, *order]:
            assert_same(list(cached.get_batch(indices)), list(source.get_batch(indices)))
        return json.loads(next(folder.glob("*/manifest.json")).read_text())["id"]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            for number in range(3):
                ids = pool.map(job, [tmp_path / str(number)] * 2, range(2), [threading.Barrier(2)] * 2)
                assert len(set(ids)) == 1
    finally:
        sys.setswitchinterval(interval)
