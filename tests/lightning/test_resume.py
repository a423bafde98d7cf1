"""A resumed run does what the unbroken one did after that point, from every kind of checkpoint."""

from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, OnExceptionCheckpoint

import flash_data as fd
from tests.lightning.models import Model, quiet_trainer
from tests.support.numbers import Shards, flat
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")

SOURCES = {
    "indexed": lambda: list(range(15)),
    "unsized": lambda: Shards((7, 5, 3)),
    "sized": lambda: Shards((7, 5, 3), length=15),
}
SETTINGS = {
    "max_epochs": {"max_epochs": 3},
    "max_steps": {"max_steps": 10},
    "estimates": {"max_epochs": 2, "num_sanity_val_steps": 1},
    "accumulation": {"max_epochs": 2, "accumulate_grad_batches": 3},
    "accumulation and interval": {"max_epochs": 1, "accumulate_grad_batches": 2, "val_check_interval": 1},
    "limit": {"max_epochs": 2, "limit_train_batches": 3},
    "interval": {"max_steps": 7, "val_check_interval": 2},
    "interval across epochs": {"max_epochs": 2, "val_check_interval": 3, "check_val_every_n_epoch": None},
    "reload": {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1},
    "no validation": {"max_epochs": 2, "limit_val_batches": 0},
}


class SaveEverywhere(pl.Callback):
    """Saves in every hook, and notes how many events a resumed run should not repeat."""

    def __init__(self, folder):
        self.folder, self.saved = Path(folder), []

    def save(self, trainer, model, unfinished=0):
        if not trainer.sanity_checking:
            self.saved.append((self.folder / f"{len(self.saved)}.ckpt", len(model.events) - unfinished))
            trainer.save_checkpoint(self.saved[-1][0])

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if batch_idx % 2 == 0:
            self.save(trainer, model)

    def on_train_batch_end(self, trainer, model, *_):
        self.save(trainer, model)

    def on_validation_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if batch_idx == 0:
            self.save(trainer, model, unfinished=1)

    def on_validation_end(self, trainer, model):
        self.save(trainer, model)

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, model)


def fit(source, settings, ckpt=None, callbacks=(), model=None, data=fd.DataModule, **options):
    model = model or Model(estimates="num_sanity_val_steps" in settings)
    if model.estimates and (source == "unsized" or data is not fd.DataModule):
        settings = {"max_steps": 100} | settings  # without a length, there is no other estimate
    options = {"batch_size": 4, "num_workers": 0, "shuffle_window": 6} | options
    datamodule = data(SOURCES[source](), Shards((4, 3)), **options)
    quiet_trainer(callbacks=list(callbacks), **settings).fit(model, datamodule=datamodule, ckpt_path=ckpt)
    return model


def assert_continues(resumed, whole, done, settings):
    rest = whole.events[done:]
    if "max_steps" in settings and not any(event[0] == "train" for event in rest):
        rest = []  # Lightning does not start a run that has reached max_steps
    # The batches since the last optimizer step come again.
    step = next((event[3] for event in rest if event[0] == "train"), None)
    again = [event for event in whole.events[:done] if event[0] == "train" and event[3] == step]
    assert resumed.events == again + rest
    assert resumed.weights() == whole.weights()


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("source", ["indexed", "unsized"])
def test_every_checkpoint(source, name, tmp_path):
    saver = SaveEverywhere(tmp_path)
    whole = fit(source, SETTINGS[name], callbacks=[saver])
    assert len(saver.saved) >= 10
    for path, done in saver.saved:
        assert_continues(fit(source, SETTINGS[name], path), whole, done, SETTINGS[name])


@pytest.mark.parametrize(("source", "name"), [("sized", "max_epochs"), ("unsized", "max_steps")])
def test_second_and_third_resumes(source, name, tmp_path):
    settings = SETTINGS[name]
    first = SaveEverywhere(tmp_path)
    whole = fit(source, settings, callbacks=[first])
    for number, (path, done) in enumerate(first.saved[:10]):
        for depth, hop in enumerate((number % 4, 3 + number % 5)):
            saver = SaveEverywhere(tmp_path / f"{number}-{depth}")
            assert_continues(fit(source, settings, path, [saver]), whole, done, settings)
            path, more = saver.saved[hop]
            done += more
        assert_continues(fit(source, settings, path), whole, done, settings)


@pytest.mark.parametrize("source", ["indexed", "unsized"])
def test_exception_checkpoints(source, tmp_path):
    settings = {"max_epochs": 2}
    whole = fit(source, settings)
    for at, event in enumerate(whole.events):
        with pytest.raises(ZeroDivisionError):
            fit(
                source,
                settings,
                callbacks=[OnExceptionCheckpoint(tmp_path, f"{at}")],
                model=Model(fail_at=at),
            )
        done = at - event[2] if event[0] == "val" else at  # a broken validation runs again, whole
        assert_continues(fit(source, settings, tmp_path / f"{at}.ckpt"), whole, done, settings)


def test_an_error_after_the_optimizer_step_does_not_repeat_the_batch(tmp_path):
    class Late(Model):
        def lr_scheduler_step(self, scheduler, metric):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit("indexed", {"max_epochs": 2}, callbacks=[OnExceptionCheckpoint(tmp_path, "late")], model=Late())
    resumed = fit("indexed", {"max_epochs": 2}, tmp_path / "late.ckpt")
    assert resumed.events == fit("indexed", {"max_epochs": 2}).events[4:]


@pytest.mark.parametrize("then", [{"max_epochs": 2}, {"max_steps": 8}])
@pytest.mark.parametrize("source", ["indexed", "unsized"])
def test_after_max_steps_stopped_in_mid_epoch(source, then, tmp_path):
    class Renamed(fd.DataModule):
        def setup(self, stage):
            pass

    checkpoint = ModelCheckpoint(tmp_path)
    first = fit(source, {"max_steps": 2}, callbacks=[checkpoint])
    resumed = fit(source, then, checkpoint.best_model_path, data=Renamed)
    whole = fit(source, then)
    assert first.events + resumed.events == whole.events
    assert resumed.weights() == whole.weights()


@pytest.mark.parametrize("batch_size", [2, 7])
@pytest.mark.parametrize("source", SOURCES)
def test_another_batch_size_finishes_the_epoch_and_validates(source, batch_size, tmp_path):
    saver = SaveEverywhere(tmp_path)
    whole = fit(source, {"max_epochs": 1}, callbacks=[saver])
    path, done = saver.saved[2]
    resumed = fit(source, {"max_epochs": 2}, path, batch_size=batch_size)
    assert sorted(flat(whole.numbers("train")[:done], resumed.numbers("train", 0))) == list(range(15))
    assert sorted(flat(resumed.numbers("train", 1))) == list(range(15))
    assert flat(resumed.numbers("val")) == [*range(7), *range(7)]


def test_changed_data_or_seed_names_the_option(tmp_path):
    saver = SaveEverywhere(tmp_path)
    fit("indexed", {"max_epochs": 1}, callbacks=[saver])
    path = saver.saved[2][0]
    with pytest.raises(ValueError, match=r'seed was 0 and is now 5.*on_data_change="new_epoch"'):
        fit("indexed", {"max_epochs": 1}, path, seed=5)
    with pytest.raises(ValueError, match="data was '15 samples'"):
        fit("unsized", {"max_epochs": 1}, path)
    fresh = fit("unsized", {"max_epochs": 1}, path, on_data_change="new_epoch")
    assert fresh.numbers("train") == fit("unsized", {"max_epochs": 1}).numbers("train")
    assert fresh.numbers("val")


def test_reloaded_data_that_changes_with_the_epoch(tmp_path):
    class Growing(fd.DataModule):
        def train_source(self):
            return Shards((5, 4 + 3 * self.trainer.current_epoch, *[1] * self.trainer.current_epoch))

    settings = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 0}
    saver = SaveEverywhere(tmp_path)
    whole = fit("indexed", settings, callbacks=[saver], data=Growing)
    assert [len(flat(whole.numbers("train", epoch))) for epoch in range(3)] == [9, 13, 17]
    for path, done in saver.saved[5:16]:
        assert_continues(fit("indexed", settings, path, data=Growing), whole, done, settings)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    state = torch.load(Path(__file__).parents[1] / "fixtures" / "checkpoint-v1.ckpt", weights_only=True)
    assert state["flash_data"]["version"] == 1
    resumed = fit("unsized", {"max_epochs": 1}, Path(__file__).parents[1] / "fixtures" / "checkpoint-v1.ckpt")
    assert sorted(flat(state["seen"], resumed.numbers("train"))) == list(range(15))
    assert resumed.numbers("train") == state["to come"]


def ddp(size, **settings):
    return {"devices": size, "strategy": "ddp" if size > 1 else "auto", **settings}


def test_two_ranks_resume_to_the_same_weights(tmp_path):
    def rank():
        for source in ("indexed", "unsized"):
            saver, settings = SaveEverywhere(tmp_path / source), ddp(2, max_epochs=2)
            whole = fit(source, settings, callbacks=[saver], batch_size=2)
            for path, done in saver.saved[::2]:
                assert_continues(fit(source, settings, path, batch_size=2), whole, done, settings)
        return len(saver.saved), whole.weights()

    first, second = run_ranks(rank, 2)
    assert first == second
    assert first[0] > 10


def test_two_ranks_to_three_to_one(tmp_path):
    sources = {"indexed": lambda: list(range(103)), "shards": Shards, "sized": lambda: Shards(length=103)}

    def leg(size, max_steps, start, stop):
        seen = {}
        for name, make in sources.items():
            model = Model()
            trainer = quiet_trainer(**ddp(size, max_steps=max_steps, max_epochs=1))
            datamodule = fd.DataModule(make(), Shards((9, 2)), batch_size=4, shuffle_window=20, num_workers=0)
            trainer.fit(model, datamodule=datamodule, ckpt_path=start and tmp_path / f"{name}-{start}")
            trainer.save_checkpoint(tmp_path / f"{name}-{stop}")
            seen[name] = model.numbers("train"), model.numbers("val")
        return seen

    legs = [run_ranks(leg, 2, 2, 5, None, "a"), run_ranks(leg, 3, 3, 7, "a", "b"), [leg(1, -1, "b", "c")]]
    for name in sources:
        assert sorted(flat(*(rank[name][0] for ranks in legs for rank in ranks))) == list(range(103))
        assert flat(legs[2][0][name][1]) == list(range(11))
