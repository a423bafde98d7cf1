"""The DataModule in real Trainers, in one process."""

import copy
import csv
import importlib
import os
import pickle
import threading
import warnings

import pytest
import pytorch_lightning as pl
import torch
import yaml

import flash_data as fd
from tests.lightning.models import Model, Recording, quiet_trainer
from tests.support.numbers import Noisy, Shards, batches, flat
from tests.support.servers import FileServer
from tests.support.shards import write_shards

PACKAGES = pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])


def numbers_module(**options):
    options = {"batch_size": 8, "num_workers": 0} | options
    return fd.DataModule(Shards(), Shards((9, 2)), list(range(5)), Shards((4, 3)), **options)


@PACKAGES
def test_every_entry_point_and_the_models_own_transfer_hooks(package):
    package = importlib.import_module(package)

    class Hooked(Recording, package.LightningModule):
        calls = ()

        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.calls += ("before",)
            return batch

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            self.calls += ("transfer",)
            return batch

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.calls += ("after",)
            return batch

    before = set(threading.enumerate())
    model, data = Hooked(), numbers_module(eval_batch_size=4, num_workers=None)
    trainer = quiet_trainer(package, max_epochs=2, num_sanity_val_steps=2)
    trainer.fit(model, datamodule=data)
    first, second = (flat(model.numbers("train", epoch)) for epoch in range(2))
    assert sorted(first) == sorted(second) == list(range(103))
    assert first != second
    trainer.validate(model, datamodule=data, verbose=False)
    assert flat(model.numbers("val")) == list(range(11)) * 3
    trainer.test(model, datamodule=data, verbose=False)
    assert model.numbers("test") == [[0, 1, 2], [3, 4]]
    assert [values for _, values in trainer.predict(model, datamodule=data)] == [[0, 1, 2, 3], [4, 5, 6]]
    assert model.calls[:6] == ("before", "transfer", "after") * 2
    assert not [
        thread for thread in set(threading.enumerate()) - before if thread.name.startswith("flash_data")
    ]


@PACKAGES
def test_no_validation_data_is_no_error(package):
    package = importlib.import_module(package)
    model = type("Either", (Recording, package.LightningModule), {})()
    trainer = quiet_trainer(package, max_epochs=1)
    with pytest.warns(UserWarning, match="have no `val_dataloader`"):
        trainer.fit(model, datamodule=fd.DataModule(Shards(), num_workers=0))
    with pytest.raises(ValueError, match=r"Pass test= to the DataModule, or define test_source\(\)"):
        trainer.test(model, datamodule=trainer.datamodule)


class Labels(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, batch_idx):
        self.seen.append(batch)
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(model, data, **options):
    quiet_trainer(**{"max_epochs": 1} | options).fit(model, datamodule=data)
    return model.seen


@PACKAGES
def test_the_cli_fills_sources_from_yaml(package, tmp_path, monkeypatch):
    paths = write_shards(tmp_path, [5, 4])
    model = type("Either", (importlib.import_module(package).LightningModule,), {})
    cli = importlib.import_module(f"{package}.cli").LightningCLI
    monkeypatch.setattr("sys.argv", ["train"])

    def build(**data):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"data": data, "trainer": {"logger": False}}))
        return cli(model, fd.DataModule, args=["--config", "config.yaml"], run=False).datamodule

    nested = {"class_path": "flash_data.WebDataset", "init_args": {"urls": paths[1]}}
    data = build(
        train=f"{tmp_path}/shard-{{000000..000001}}.tar",
        val={"one": paths[0], "two": nested},
        test=nested,
        predict=paths,
        transform="builtins.len",
        task={"class_path": "tests.support.numbers.Noisy"},
        cache="memory",
        max_skipped=5,
    )
    assert list(data.source("train")) == list(data.source("predict")) == [4] * 9
    assert {name: len(list(source)) for name, source in data.source("val").items()} == {"one": 5, "two": 4}
    assert batches(data.test_dataloader()) == [[[4, 0]] * 4]
    assert len(list(build(train=paths[0]).source("train"))) == 5
    with pytest.raises(ValueError, match=r"flash_data\.WebDatset"):
        build(val={"class_path": "flash_data.WebDatset"})


def test_a_collate_of_the_model_runs_in_the_main_process():
    class Collating(Labels):
        def collate_fn(self, samples):
            return {"pid": os.getpid(), "workers": set(samples)}

    data = fd.DataModule(fd.as_source(range(8)).map(lambda _: os.getpid()), batch_size=4, num_workers=2)
    for batch in fit(Collating(), data):
        assert batch["pid"] == os.getpid()
        assert os.getpid() not in batch["workers"]


def test_a_model_can_build_or_wrap_its_loader(tmp_path):
    class Builds(Labels):
        def configure_dataloader(self, loader, stage):
            return torch.utils.data.DataLoader(loader.source, batch_size=5)

    class Negated:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            return (-batch for batch in self.loader)

    class Wraps(Labels):
        def configure_dataloader(self, loader, stage):
            return Negated(loader)

    data = fd.DataModule(range(10), batch_size=2, num_workers=0)
    assert batches(fit(Builds(), data)) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    first = fit(Wraps(), data, max_steps=2)
    data.trainer.save_checkpoint("wrapped.ckpt")
    resumed = Wraps()
    quiet_trainer(max_epochs=1).fit(resumed, datamodule=data, ckpt_path="wrapped.ckpt")
    assert sorted(flat(batches(first + resumed.seen))) == list(range(-9, 1))


def test_a_step_that_draws_its_own_batches_resumes():
    class Pairs(Labels):
        def training_step(self, dataloader_iter):
            self.seen += [next(dataloader_iter)[0], next(dataloader_iter)[0]]
            return self.weight.square()

    data = fd.DataModule(range(12), batch_size=2, num_workers=0)
    first, resumed = fit(Pairs(), data, max_steps=1), Pairs()
    data.trainer.save_checkpoint("pairs.ckpt")
    quiet_trainer(max_epochs=1).fit(resumed, datamodule=data, ckpt_path="pairs.ckpt")
    assert sorted(flat(batches(first + resumed.seen))) == list(range(12))


def test_the_datamodules_task_wins_and_says_so_once(caplog):
    class Doubling(Noisy):
        def on_device(self, batch):
            return batch * 2

    model = Model()
    quiet_trainer(max_epochs=1).fit(model, datamodule=numbers_module(task=Doubling()))
    assert flat(model.numbers("val")) == list(range(0, 22, 2))
    assert caplog.text.count("Using the DataModule's task=") == 1


def test_on_device_follows_the_trainers_precision():
    class Floats(fd.Task):
        def on_device(self, batch):
            return batch.float()

    data = fd.DataModule(range(4), task=Floats(), num_workers=0)
    assert fit(Labels(), data, precision="64-true")[0].dtype == torch.float64


def test_named_validation_sets_and_batch_keys(tmp_path):
    model = Model()
    data = fd.DataModule(range(4), {"a": range(3), "b": Shards((2,))}, num_workers=0)
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(model, datamodule=data)
    assert list(trainer.val_dataloaders) == ["a", "b"]
    assert [(event[4], len(event[5])) for event in model.events if event[0] == "val"] == [(0, 3), (1, 2)]
    shards = fd.WebDataset(write_shards(tmp_path, [5, 4])).filter(bool)
    data = fd.DataModule(predict=shards, transform=lambda sample: sample["cls"], batch_size=2)
    pairs = [pair for keys, values in trainer.predict(model, data) for pair in zip(keys, values, strict=True)]
    assert pairs == [(f"{number:06d}", number) for number in range(9)]


def test_it_works_without_a_trainer():
    class Named(fd.DataModule):
        def train_source(self):
            source = Shards()
            source.classes = ["cat", "dog"]
            return source

    data = Named(transform=abs, batch_size=10, drop_last=True)
    data.setup("fit")
    assert data.source("train").classes == ["cat", "dog"]
    assert data.source("val") is None
    assert [len(batch) for batch in data.train_dataloader()] == [10] * 10
    assert data.show_batch().width > 0
    assert str(data) == "Named(batch_size=10)"
    assert pickle.loads(pickle.dumps(numbers_module())).batch_size == copy.deepcopy(data).batch_size - 2


def test_the_seed_follows_seed_everything():
    def order(**options):
        return batches(fd.DataModule(range(20), num_workers=0, **options).train_dataloader())

    unseeded = order()
    pl.seed_everything(5, verbose=False)
    assert order() == order(seed=5) != unseeded == order(seed=0)


def test_peeking_at_a_loader_does_not_move_the_run():
    class Peeks(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            next(iter(trainer.datamodule.train_dataloader()))

    whole = batches(fit(Labels(), numbers_module()))
    data, resumed = numbers_module(), Labels()
    first = fit(Labels(), data, callbacks=[Peeks()], max_steps=4)
    data.trainer.save_checkpoint("peeked.ckpt")
    quiet_trainer(max_epochs=1).fit(resumed, datamodule=data, ckpt_path="peeked.ckpt")
    assert batches(first + resumed.seen) == whole


def test_debugging_flags():
    assert len(fit(Labels(), numbers_module(), fast_dev_run=3)) == 3
    overfit = batches(fit(Labels(), numbers_module(), overfit_batches=2, max_epochs=2))
    assert overfit == [list(range(8)), list(range(8, 16))] * 2


@pytest.mark.parametrize("make", [lambda: range(103), Shards])
def test_the_tuner_then_a_whole_epoch(make):
    model, data = Labels(), fd.DataModule(make(), num_workers=0)
    model.lr = 0.1
    trainer = quiet_trainer(max_epochs=1)
    tuner = pl.tuner.Tuner(trainer)
    size = tuner.scale_batch_size(model, datamodule=data, init_val=2, max_trials=3)
    assert data.batch_size == size > 2
    tuner.lr_find(model, datamodule=data, num_training=4, update_attr=False)
    model.seen.clear()
    trainer.fit(model, datamodule=data)
    assert sorted(flat(batches(model.seen))) == list(range(103))
    assert len(model.seen[0]) == size


def test_a_scheduler_without_a_length_is_told_how_to_get_one():
    class Scheduled(Labels):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            steps = self.trainer.estimated_stepping_batches
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)]

    with pytest.raises(ValueError, match="flash-data index"):
        fit(Scheduled(), numbers_module())
    assert len(fit(Scheduled(), fd.DataModule(Shards(length=103), num_workers=0))) == 4


def test_the_first_batch_opens_few_of_10000_shards(tmp_path):
    first = write_shards(tmp_path, [20])[0]
    for number in range(1, 10_000):
        os.link(first, tmp_path / f"shard-{number:06d}.tar")
    with FileServer(tmp_path) as server:
        data = fd.DataModule(f"{server.url}/shard-{{000000..009999}}.tar", batch_size=16)
        assert len(fit(Labels(), data, max_steps=1)[0]["cls"]) == 16
        assert len(set(server.opened())) <= 200  # 64 lanes, each a shard or two ahead


def test_the_monitor_logs_to_any_logger(tmp_path):
    def check(number):
        if number == 3:
            raise fd.DataError("damaged")
        return number

    logger = pl.loggers.CSVLogger(tmp_path)
    data = fd.DataModule(fd.as_source(range(40)).map(check), batch_size=4, on_error="skip", cache="memory")
    with warnings.catch_warnings(action="ignore"):
        fit(Labels(), data, max_epochs=2, logger=logger, callbacks=[fd.DataMonitor(every_n_steps=10)])
    with open(f"{logger.log_dir}/metrics.csv") as file:
        cold, warm = ({name: float(value) for name, value in row.items()} for row in csv.DictReader(file))
    assert (cold["data/skipped"], warm["data/skipped"]) == (1, 2)
    assert cold["data/cache_hit_share"] < 0.5 < warm["data/cache_hit_share"]
    assert 0 < warm["data/wait_share"] <= 1
    assert warm["data/samples_per_second"] > 0
