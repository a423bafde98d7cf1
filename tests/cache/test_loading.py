import functools
import os

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import flash_data as fd
from flash_data.cache.readers import CachedSharded
from flash_data.sources.shards.webdataset import TarReader
from tests.cache.support import Parts, Rows, assert_same, row
from tests.pack.support import encoded, picture
from tests.support.ranks import run_ranks


def jitter(sample, rng):
    sample["x"] += rng.random() + torch.rand(1).item()  # in place, and from both kinds of generator
    return sample


def stream():
    return (row(i) for i in range(40))


def noted(sample):
    with open(os.environ["LOAD_LOG"], "a") as log:
        log.write(".")
    return sample


@pytest.fixture
def loads(tmp_path, monkeypatch):
    """Gives the number of samples that went through `noted` since it was last called."""
    log = tmp_path / "loads"
    monkeypatch.setenv("LOAD_LOG", str(log))

    def take():
        log.touch()
        count = len(log.read_text())
        log.unlink()
        return count

    return take


def epochs(source, count=3, **options):
    loader = fd.Loader(source, 6, shuffle_window=16, **options)
    try:
        return [list(loader) for _ in range(count)]
    finally:
        loader.close()


SOURCES = {
    "indexed": Rows,
    "sharded": Parts,
    "filtered": lambda: Rows().filter(lambda sample: sample["i"] % 3),
    "filtered shards": lambda: Parts().filter(lambda sample: sample["i"] % 3),
    "part": lambda: Parts().split(0.7, 0.3)[0],
    "stream": lambda: fd.Stream(stream),
    "mix": lambda: fd.Mix([Rows(9), Parts()], [1, 2]),
}


@pytest.mark.parametrize(
    ("name", "workers"), [*((name, 0) for name in SOURCES), ("indexed", 2), ("stream", 2), ("mix", 2)]
)
def test_batches_are_the_same_without_a_cache_cold_and_warm(tmp_path, loads, name, workers):
    run = functools.partial(epochs, augment=jitter, num_workers=workers)
    expected = run(SOURCES[name]().map(noted))
    assert not torch.equal(*(torch.cat([b["x"][:, 0] for b in epoch]).sum() for epoch in expected[:2]))
    for cache in ("memory", tmp_path / "cache"):
        assert_same(run(SOURCES[name]().map(noted), cache=cache), expected)
    loads()
    assert_same(run(SOURCES[name]().map(noted), cache=tmp_path / "cache"), expected)
    assert loads() == 0


def test_filtered_and_split_shards_need_not_be_read_again():
    assert isinstance(SOURCES["part"]().filter(bool).map(dict).cache().make_reader(), CachedSharded)


@pytest.mark.parametrize(("saved", "resumed"), [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize("warm", [False, True])
def test_a_checkpoint_holds_with_or_without_the_cache(tmp_path, saved, resumed, warm):
    def loader(cached):
        return fd.Loader(Parts(), 6, shuffle_window=8, num_workers=0, cache=tmp_path if cached else None)

    expected = list(loader(warm))
    first = loader(saved)
    batches = [batch for _, batch in zip(range(4), first, strict=False)]
    second = loader(resumed)
    second.load_state_dict(first.state_dict())
    assert_same([*batches, *second], expected)


def test_ranks_fill_one_memory_cache(loads):
    def rank():
        source = Parts().map(noted)
        plain, cached = epochs(Parts(), num_workers=0), epochs(source, num_workers=0, cache="memory")
        assert_same(cached, plain)

    run_ranks(rank, 2)
    assert 40 <= loads() <= 40 + 2 * 8  # the first few are loaded twice, to see that they repeat


def test_later_epochs_decode_nothing(tmp_path, monkeypatch):
    samples = [{"image": fd.EncodedImage(encoded(picture(90 + i))), "label": i} for i in range(12)]
    fd.pack.DatasetWriter(tmp_path / "a.tar", num_workers=0, progress=False).from_source(samples)
    run = functools.partial(epochs, tmp_path / "a.tar", task=fd.vision.Classification(32, max_side=128))
    expected = run()
    assert_same(run(cache=tmp_path / "cache"), expected)
    monkeypatch.setattr(TarReader, "chunks", None)
    monkeypatch.setattr(TarReader, "load", None)
    assert_same(run(cache=tmp_path / "cache"), expected)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_trainer_loads_each_sample_once(tmp_path, loads, on_disk):
    seen = {"train": [], "val": []}

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            seen["train"] += batch["i"].tolist()
            return self.weight.sum()

        def validation_step(self, batch):
            seen["val"] += batch["i"].tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    train, val = ([row(i) for i in range(first, first + 30)] for first in (0, 100))
    cache = tmp_path / "cache" if on_disk else "memory"
    data = fd.DataModule(
        train, val, batch_size=8, transform=noted, cache=cache, cache_key="one", num_workers=0
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_epochs=3, num_sanity_val_steps=0, enable_model_summary=False, **quiet)
    trainer.fit(Model(), datamodule=data)
    trainer.validate(Model(), datamodule=data, verbose=False)
    assert np.bincount(seen["train"]).tolist() == [3] * 30
    assert seen["val"] == list(range(100, 130)) * 4
    assert loads() == 2 * (30 + 8)


def test_new_loaders_carry_on_with_the_memory_cache_until_a_transform_changes(loads):
    class Shift:
        by = 0

        def __call__(self, sample):
            return noted(sample)["i"] + self.by

    shift = Shift()
    data = fd.DataModule(Rows(), transform=shift, cache="memory", num_workers=0, batch_size=40)
    for by, expected in ((0, 48), (0, 0), (5, 48)):
        shift.by = by
        assert next(iter(data.train_dataloader())).min() == by
        assert loads() == expected
