"""Precision, Tuner, second Trainers and labels, with a real Trainer."""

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
    assert fd.vision.layouts.images_of(model.seen[0]).dtype == torch.bfloat16


def test_hooks_that_keep_on_device_from_its_batch_are_mentioned(caplog):
    class Early(fd.DataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

    class Moving(fd.DataModule):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch.to(device)

    class Both(Model):
        collate_fn = staticmethod(list)

        def configure_task(self, stage):
            return fd.Task()

    trainer(max_epochs=1).fit(Model(), centred())
    assert "Centring" not in caplog.text
    trainer(precision="bf16-true").validate(Model(), centred(kind=Early), verbose=False)
    assert "already rounded" in caplog.text
    trainer().validate(Model(), centred(kind=Moving), verbose=False)
    assert "Centring.on_device is not run" in caplog.text
    trainer().validate(Both(), fd.DataModule(val=range(4), num_workers=0), verbose=False)
    assert "not its collate_fn" in caplog.text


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


def test_a_bare_loader_says_that_it_does_not_resume_exactly(tmp_path, caplog):
    running = trainer(max_steps=2)
    running.fit(Model(), fd.Loader(range(40), 4, num_workers=0))
    running.save_checkpoint(tmp_path / "a.ckpt")
    assert caplog.text.count("does not resume a bare Loader exactly") == 1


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


@pytest.mark.parametrize(
    ("trained", "evaluated", "labels", "warning"),
    [
        ("ant bee cat", "ant bee dog", [0, 1, 3], "no class 'dog'"),
        ("ant bee", "ant bee dog", [0, 1, 2], ""),
        ("n01 n02", "ant bee", [0, 1], "'ant' counts as 'n01'"),
        ("car bus car", "N/A car", [0, 2], ""),
        ("crane bus crane", "crane bus crane", [0, 1, 2], ""),
    ],
)
def test_no_class_silently_takes_anothers_label(caplog, trained, evaluated, labels, warning):
    train, val = (fd.as_source([{"cls": n} for n in range(len(labels))]) for _ in range(2))
    train.classes, val.classes = trained.split(), evaluated.split()
    assert [sample["cls"] for sample in fd.DataModule(train, val).source("val")] == labels
    assert warning in caplog.text and bool(warning) == bool(caplog.text)
