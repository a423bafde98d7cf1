"""Checkpoints of other loaders, bare Loaders in a Trainer, and predictions that go on."""

import pytest
import torch
from pytorch_lightning.tuner import Tuner
from torch.utils.data import DataLoader

import flash_data as fd
from tests.lightning.models import Model, quiet_trainer
from tests.lightning.test_resume import SOURCES, SaveEverywhere, fit
from tests.support.numbers import Noisy, flat

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 8}])
@pytest.mark.parametrize("source", ["indexed", "unsized"])
def test_a_checkpoint_without_our_position_gives_whole_epochs_or_is_refused(source, limit, tmp_path):
    saver, loader = SaveEverywhere(tmp_path), DataLoader(torch.ones(15, 2).double(), 4)
    quiet_trainer(max_epochs=1, callbacks=[saver]).fit(Model(), loader, [torch.ones(1, 2)])
    whole = fit(source, {"max_epochs": 2}).numbers("train")
    for path, done in saver.saved:
        if 0 < done < 4:
            with pytest.raises(ValueError, match=r'without an fd.DataModule.*on_data_change="new_epoch"'):
                fit(source, limit, path)
            expected = whole if "max_epochs" in limit else whole[: 8 - done]
            assert fit(source, limit, path, on_data_change="new_epoch").numbers("train") == expected
        else:
            resumed = fit(source, limit, path)
            assert resumed.numbers("train") == whole[4 if done else 0 :]
            assert resumed.numbers("train", 1) == whole[4:]


def test_a_model_that_builds_its_own_loader_resumes_as_lightning_has_it(tmp_path):
    class Builds(Model):
        def configure_dataloader(self, loader, stage):
            return DataLoader(torch.ones(15, 2).double(), 4)

    saver = SaveEverywhere(tmp_path)
    fit("indexed", {"max_epochs": 1}, callbacks=[saver], model=Builds())
    assert len(fit("indexed", {"max_epochs": 1}, saver.saved[2][0], model=Builds()).numbers("train")) == 2


@pytest.mark.parametrize("source", ["indexed", "unsized"])
def test_a_prediction_goes_on_from_a_state(source):
    states = []

    class Saving(Model):
        def predict_step(self, batch, batch_idx):
            states.append(self.trainer.predict_dataloaders.state_dict())
            return batch[:, 0].tolist()

    class Resuming(fd.DataModule):
        def predict_dataloader(self):
            loader = super().predict_dataloader()
            if self.state:
                loader.load_state_dict(self.state)
            return loader

    def predict(state):
        data = Resuming(predict=SOURCES[source](), batch_size=4, num_workers=0)
        data.state = state
        return quiet_trainer().predict(Saving(), data) or []

    whole = predict(None)
    assert flat(whole) == list(range(15))
    for done, state in enumerate(states[:4], 1):
        assert predict(state) == whole[done:]


def test_the_other_stages_refuse_a_state():
    class Loading(fd.DataModule):
        def train_dataloader(self):
            loader = super().train_dataloader()
            loader.load_state_dict(fd.Loader(range(15), 4).state_dict())

    with pytest.raises(ValueError, match="pass ckpt_path="):
        fit("indexed", {"max_epochs": 1}, data=Loading)


def fit_bare(source, settings, ckpt=None, callbacks=()):
    class Building(Model):
        def train_dataloader(self):
            options = {"task": Noisy(), "num_workers": 0, "shuffle_window": 6, "device": "cpu"}
            return fd.Loader(SOURCES[source](), 4, **options)

        def val_dataloader(self):
            return [torch.ones(1, 2)]

    model = Building(estimates="num_sanity_val_steps" in settings)
    quiet_trainer(callbacks=list(callbacks), **settings).fit(model, ckpt_path=ckpt)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"max_epochs": 2},
        {"max_epochs": 2, "max_steps": 7, "num_sanity_val_steps": 0},
        {"max_epochs": 2, "limit_train_batches": 3},
        {"max_epochs": 2, "accumulate_grad_batches": 2, "reload_dataloaders_every_n_epochs": 1},
    ],
    ids=["max_epochs", "max_steps and an estimate", "limit", "accumulation and reload"],
)
@pytest.mark.parametrize("source", ["indexed", "unsized"])
def test_a_bare_loader_resumes_exactly_or_is_refused(source, settings, tmp_path):
    saver, exact = SaveEverywhere(tmp_path), []
    whole = fit_bare(source, settings, callbacks=[saver])
    assert whole.numbers("train") == fit(source, settings).numbers("train")
    for path, done in saver.saved:
        trained = sum(event[0] == "train" for event in whole.events[:done])
        try:
            resumed = fit_bare(source, settings, path)
        except ValueError as error:
            assert "fd.DataModule" in str(error)
            continue
        assert resumed.numbers("train") == whole.numbers("train")[trained:]
        assert resumed.weights() == whole.weights()
        exact.append(trained)
    if settings == {"max_epochs": 2}:
        assert {1, 2, 3, 4, 5, 6, 7} <= set(exact)


@pytest.mark.parametrize("source", ["indexed", "unsized"])
def test_the_datamodule_takes_over_from_a_bare_loader_that_was_stopped(source, tmp_path):
    saver = SaveEverywhere(tmp_path)
    fit_bare(source, {"max_steps": 3}, callbacks=[saver])
    path = saver.saved[-1][0]
    with pytest.raises(ValueError, match=r'fd.DataModule.*on_data_change="new_epoch"'):
        fit_bare(source, {"max_epochs": 2}, path)
    resumed = fit(source, {"max_epochs": 2}, path, on_data_change="new_epoch")
    assert sorted(flat(resumed.numbers("train", 1))) == list(range(15))


def test_the_tuner_takes_a_bare_loader(tmp_path):
    model, loader = Model(), fd.Loader(SOURCES["indexed"](), 4, task=Noisy(), num_workers=0, device="cpu")
    tuner = Tuner(quiet_trainer(default_root_dir=tmp_path))
    found = tuner.lr_find(model, loader, num_training=6, update_attr=False, early_stop_threshold=None)
    assert len(found.results["loss"]) == 6


def test_half_precision_refuses_a_bare_loader_of_boxes():
    sample = {"image": torch.zeros(3, 8, 8, dtype=torch.uint8), "boxes": [[1, 1, 4, 4]], "labels": [1]}
    loader = fd.Loader([sample], task=fd.vision.Detection(8), train=False, device="cpu")
    with pytest.raises(ValueError, match=r"round the targets of Detection.*fd.DataModule"):
        quiet_trainer(precision="bf16-true").validate(Model(), loader)
