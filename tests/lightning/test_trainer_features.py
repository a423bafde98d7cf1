"""Precision, Tuner, second Trainers and labels, with a real Trainer."""

import contextlib
import os
import signal

import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from pytorch_lightning.tuner import Tuner

import flash_data as fd


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.lr, self.seen, self.keys = torch.nn.Parameter(torch.ones(1)), 0.1, [], []

    def training_step(self, batch):
        self.seen.append(batch)
        if self.trainer.datamodule is not None:
            self.keys.append(self.trainer.datamodule.batch_keys)
        return self.weight.sum()

    def validation_step(self, batch):
        self.seen.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Hooked(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch + 1


class Centring(fd.Task):
    def on_device(self, batch):
        return batch - 1000


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return pl.Trainer(
        accelerator="cpu", enable_model_summary=False, num_sanity_val_steps=0, **quiet | options
    )


def centred(count=4, kind=fd.DataModule):
    rows = [torch.tensor(1000.0 + n) for n in range(count)]
    return kind(rows, rows, task=Centring(), batch_size=4, shuffle=False, num_workers=0)


@pytest.mark.parametrize(("model", "first"), [(Model, 0), (Hooked, 1)])
def test_half_precision_comes_after_on_device(model, first):
    model, running = model(), trainer(precision="bf16-true", max_epochs=1)
    running.fit(model, centred())
    assert [(batch.dtype, batch.tolist()) for batch in model.seen] == [
        (torch.bfloat16, list(range(first, first + 4)))
    ] * 2
    assert next(iter(running.train_dataloader)).dtype == torch.float32  # as a callback would get it


@pytest.mark.parametrize("layout", ["torchvision", "padded", "detr", "yolo"])
def test_boxes_stay_exact_in_half_precision(layout):
    box, model = torch.tensor([[1801.0, 901, 1807, 925]]), Model()
    sample = {"image": torch.zeros(3, 1080, 1920, dtype=torch.uint8), "boxes": box, "labels": [1]}
    data = fd.DataModule(val=[sample], task=fd.vision.Detection(64, layout=layout), num_workers=0)
    trainer(precision="bf16-true").validate(model, data, verbose=False)
    assert torch.allclose(fd.vision.Detection.to_original(model.seen[0])[0]["boxes"], box, atol=0.01)
    [batch] = model.seen
    images = batch.get("img", batch.get("pixel_values")) if isinstance(batch, dict) else batch[0]
    assert images.dtype == torch.bfloat16


class Early(fd.DataModule):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch


class Late(fd.DataModule):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return super().transfer_batch_to_device(batch, device, dataloader_idx)


class Moving(fd.DataModule):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch.to(device)


class Wrapping(Model):
    def configure_dataloader(self, loader, stage):
        return type("Wrapper", (), {"__iter__": lambda _: (batch for batch in loader)})()


class Drawing(Model):
    def validation_step(self, dataloader_iter):
        self.seen.append(self.trainer.strategy.batch_to_device(next(dataloader_iter)[0]))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "64-true"])
@pytest.mark.parametrize("kind", [fd.DataModule, Early, Late])
@pytest.mark.parametrize("model", [Model, Wrapping, Drawing])
def test_on_device_runs_once_on_exact_values_whatever_the_hooks(model, kind, precision):
    model, running = model(), trainer(precision=precision)
    running.validate(model, centred(8, kind), verbose=False)
    assert torch.cat(model.seen).tolist() == list(range(8))
    assert type(model) is Drawing or model.seen[0].dtype == model.weight.dtype
    assert running.precision_plugin.convert_input.__self__ is running.precision_plugin


def test_on_device_runs_once_for_those_who_take_batches_themselves():
    data, found = centred(8), []

    def peek(*loaders):
        for loader in loaders:
            found.append(data.transfer_batch_to_device(next(iter(loader)), torch.device("cpu"), 0).tolist())

    class Peeking(Model):
        def training_step(self, batch):
            peek(data.val_dataloader(), self.trainer.val_dataloaders)
            return super().training_step(batch)

    peek(data.train_dataloader())
    (running := trainer(max_epochs=1)).fit(Peeking(), data)
    peek(running.train_dataloader)
    trainer().validate(other := Model(), running.val_dataloaders, verbose=False)
    assert [*found, other.seen[0].tolist()] == [[0, 1, 2, 3]] * 7


def test_a_transfer_hook_that_leaves_out_on_device_is_refused():
    with pytest.raises(RuntimeError, match=r"does not run Centring.on_device.*super\(\)"):
        trainer().validate(Model(), centred(kind=Moving), verbose=False)
    trainer(precision="bf16-true").validate(model := Model(), Moving(val=torch.ones(4)), verbose=False)
    assert model.seen[0].dtype == torch.bfloat16


def test_finished_batches_refuse_a_task_and_pass_over_the_models(caplog):
    class Both(Model):
        collate_fn = staticmethod(list)

        def configure_task(self, stage):
            return Centring()

    finished = torch.utils.data.DataLoader(range(4), 4)
    with pytest.raises(ValueError, match="finished batches, so task=Centring cannot be used"):
        trainer().validate(Model(), fd.DataModule(val=finished, task=Centring()), verbose=False)
    trainer(max_epochs=1).fit(model := Both(), fd.DataModule(finished.dataset, finished, shuffle=False))
    assert [batch.tolist() for batch in model.seen] == [[-1000, -999, -998, -997], [0, 1, 2, 3]]
    assert "not its collate_fn" in caplog.text and "is not used for it" in caplog.text


class TrainsOnly(fd.Task):
    def receive_info(self, info):
        if not self.training:
            raise ValueError("pass eval_recipe")


@pytest.mark.parametrize(
    ("options", "validates"),
    [
        ({"max_epochs": 1}, True),
        ({"max_epochs": 3, "check_val_every_n_epoch": 3}, True),
        ({"max_steps": 6, "check_val_every_n_epoch": 3}, True),
        ({"max_steps": 4, "check_val_every_n_epoch": 3}, False),
        ({"max_epochs": 2, "check_val_every_n_epoch": 3}, False),
        ({"max_epochs": 1, "limit_val_batches": 0}, False),
    ],
)
def test_a_task_that_cannot_evaluate_says_so_before_the_first_step(options, validates):
    model, data = Model(), fd.DataModule(range(8), range(4), task=TrainsOnly(), batch_size=4, num_workers=0)
    with pytest.raises(ValueError, match="eval_recipe") if validates else contextlib.nullcontext():
        trainer(**options).fit(model, data)
    assert bool(model.seen) != validates


@pytest.mark.parametrize("hook", ["configure_optimizers", "on_train_start", "on_train_epoch_end"])
@pytest.mark.parametrize("reloads", [0, 1])
def test_an_unknown_number_of_steps_is_never_given_as_minus_one(hook, reloads):
    def asking(self):
        if self.current_epoch == 1 or hook != "on_train_epoch_end":
            self.estimate = self.trainer.estimated_stepping_batches
        return getattr(Model, hook)(self)

    def estimate(**options):
        model = type("Asking", (Model,), {hook: asking})()
        data = fd.DataModule(fd.Stream(lambda: iter(range(8))), batch_size=4, num_workers=0)
        trainer(reload_dataloaders_every_n_epochs=reloads, **options).fit(model, data)
        return model.estimate

    with pytest.raises(ValueError, match=r"would be -1.*max_steps"):
        estimate(max_epochs=2)
    assert estimate(max_steps=4) == 4


def test_tuner(tmp_path):
    model, data, running = (
        Model(),
        centred(50),
        trainer(max_epochs=1, default_root_dir=tmp_path, limit_val_batches=0),
    )
    assert Tuner(running).scale_batch_size(model, datamodule=data, max_trials=10) == 64
    data.batch_size = 10
    Tuner(running).lr_find(model, datamodule=data, num_training=25, early_stop_threshold=None)
    model.keys.clear()
    model.seen.clear()
    running.fit(model, data)
    assert [key for keys in model.keys for key in keys] == list(range(50))
    assert [batch.tolist() for batch in model.seen[:5]] == model.keys


@pytest.mark.parametrize("nested", [False, True])
def test_a_second_trainer_disturbs_neither_batches_nor_position(tmp_path, nested):
    data, before, after = centred(40), Model(), Model()

    class Validating(pl.Callback):
        def on_train_batch_end(self, *_):
            trainer().validate(Model(), data, verbose=False)

    first = trainer(max_steps=4, callbacks=[Validating()] * nested, limit_val_batches=0)
    first.fit(before, data)
    trainer().validate(Model(), data, verbose=False)
    first.save_checkpoint(tmp_path / "a.ckpt")
    trainer(max_epochs=1, limit_val_batches=0).fit(after, centred(40), ckpt_path=tmp_path / "a.ckpt")
    assert torch.cat(before.seen + after.seen).tolist() == list(range(40))


def test_an_unsupported_lightning_is_named(monkeypatch, caplog):
    monkeypatch.setattr(pl, "__version__", "2.4.0")
    trainer().validate(Model(), centred(), verbose=False)
    assert "Lightning 2.4.0 is not supported" in caplog.text


def test_deepspeed_finds_the_batch_size():
    class Strategy:
        lightning_module = model = Model()

    running = trainer(max_steps=1)
    running.fit(Strategy.model, centred())
    assert pl.strategies.DeepSpeedStrategy._auto_select_batch_size(Strategy) == 4


@pytest.mark.parametrize("call", ["fit", "validate"])
@pytest.mark.parametrize(("names", "labels"), [("ant cat", [0, 2]), ("bee cat dog", [1, 2, 3])])
def test_evaluation_labels_follow_the_training_classes(tmp_path, call, names, labels):
    for folder in ["train/ant", "train/bee", "train/cat", *(f"val/{name}" for name in names.split())]:
        (tmp_path / folder).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / folder / "0.png")
    data, model = (
        fd.DataModule(tmp_path / "train", tmp_path / "val", task=fd.vision.Classification(8)),
        Model(),
    )
    getattr(trainer(max_epochs=1), call)(model, data)
    assert model.seen[-1][1].tolist() == labels
    assert [data.source("val").classes[label] for label in labels] == names.split()


def test_labels_of_boxes_and_of_pairs_follow_too():
    class Named(list):
        classes = ("b", "a")

    train = fd.as_source([0])
    train.classes = ["a", "b"]
    samples = [("x", 0), {"json": {"labels": [0, 1]}}, ("x", {"labels": torch.tensor([1])}), {"cls": -1}]
    pair, nested, target, unknown = fd.DataModule(train, Named(samples)).source("val")
    assert (pair, nested, target[1]["labels"].tolist(), unknown) == (
        ("x", 1),
        {"json": {"labels": [1, 0]}},
        [0],
        {"cls": -1},
    )
    with pytest.raises(fd.DataError, match="no label in a usual place"):
        list(fd.DataModule(train, Named([{"y": 0}])).source("val"))


@pytest.mark.parametrize("during", ["loading", "the step", "the batch's end"])
def test_a_job_that_slurm_requeues_goes_on_where_the_signal_came(tmp_path, monkeypatch, during):
    (tmp_path / "scontrol").write_text("#!/bin/sh\n")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"JOB_ID": 1, "NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    waiting = [during]

    def reached(place, number):
        if number == 12 and waiting == [place]:
            waiting.clear()
            signal.raise_signal(signal.SIGUSR1)

    class Signalled(Model):
        def training_step(self, batch):
            reached("the step", batch[0])
            return super().training_step(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            reached("the batch's end", batch[0])

    models = Signalled(), Signalled()
    for model in models:
        source = fd.as_source(range(40)).map(lambda number: reached("loading", number) or number)
        data = fd.DataModule(source, batch_size=4, shuffle=False, num_workers=0)
        trainer(max_epochs=1, default_root_dir=tmp_path, limit_val_batches=0).fit(model, data)
    first = 12 if during in ("loading", "the step") else 16
    assert torch.cat(models[1].seen).tolist() == list(range(first, 40))
    assert models[1].weight == models[0].weight
