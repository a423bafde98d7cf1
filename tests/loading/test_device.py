"""The way to the device. Without a GPU, "meta" counts the copies, and the CPU stands in for their values."""

import threading

import pytest
import pytorch_lightning as pl
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import tv_tensors

import flash_data as fd
from flash_data.loading.run.device import Shipment, to_device
from flash_data.vision.layouts import LAYOUTS
from tests.vision.pictures import scene

SCENES = [
    {"image": image, "boxes": boxes, "labels": labels} for image, boxes, labels in map(scene, range(16))
]
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._to_copy.default
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [64, None])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_arrives_whole_in_ten_copies(layout, size, device):
    samples = [
        {**s, "masks": torch.ones(len(s["boxes"]), *s["image"].size[::-1], dtype=torch.uint8)} for s in SCENES
    ]
    samples = [{**s, "keypoints": torch.ones(len(s["boxes"]), 2, 3)} for s in samples]
    task = fd.vision.Detection(size, flip=False, layout=layout)
    batch = next(iter(fd.Loader(samples, 16, task=task, num_workers=0)))
    with Copies() as copies:
        to_device(batch, torch.device("meta"))
    assert 0 < copies.count <= 10
    arrived = Shipment(batch, torch.device(device)).receive()
    torch.testing.assert_close(arrived, batch, rtol=0, atol=0, check_device=False)


def test_unusual_tensors_keep_their_form_among_many():
    batch = {
        "many": [torch.full((), n) for n in range(20)] + [torch.zeros(0, 4, dtype=torch.int64)],
        "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "boxes": tv_tensors.BoundingBoxes([[0.0, 1, 2, 3]], format="XYXY", canvas_size=(5, 6)),
        "expanded": torch.ones(1).expand(4),
        "sparse": torch.eye(2).to_sparse(),
    }
    arrived = Shipment(batch, torch.device("cpu")).receive()
    torch.testing.assert_close(arrived, batch)
    assert arrived["channels last"].stride(1) == 1 and arrived["boxes"].canvas_size == (5, 6)


@pytest.fixture
def sent(monkeypatch):
    """An event for each batch of one number, which is set once its copy has begun."""
    events, send = [threading.Event() for _ in range(6)], Shipment.send

    def noting(shipment):
        if (blocks := shipment._blocks) is not None:
            events[int(blocks.batch["n"])].set()
        send(shipment)

    monkeypatch.setattr("flash_data.loading.engine.needs_copy", lambda device: True)
    monkeypatch.setattr(Shipment, "send", noting)
    return events


NUMBERS = [{"n": n} for n in range(6)]


def is_one_ahead(sent, number):
    return all(event.wait(20) for event in sent[: number + 2]) and not any(
        e.is_set() for e in sent[number + 2 :]
    )


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_the_copy_runs_one_batch_ahead(executor, sent):
    loader = fd.Loader(NUMBERS, 1, shuffle=False, device="cpu", executor=executor, num_workers=2)
    assert [int(batch["n"]) for batch in loader if is_one_ahead(sent, int(batch["n"]))] == list(range(6))


class Model(pl.LightningModule):
    def __init__(self, look):
        super().__init__()
        self.weight, self.look, self.seen = torch.nn.Parameter(torch.ones(1)), look, []

    def training_step(self, batch):
        self.seen.append(self.look(int(batch["n"])))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(model, kind=fd.DataModule):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    data = kind(NUMBERS, batch_size=1, shuffle=False, executor="thread", num_workers=2)
    pl.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(model, data)
    return model.seen


def test_under_a_trainer_too(sent):
    assert fit(Model(lambda number: is_one_ahead(sent, number))) == [True] * 6


def test_a_hook_that_changes_the_batch_first_is_waited_for(sent):
    class Changing(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            batch["n"] = batch["n"] + 10
            return batch

    class ChangingData(fd.DataModule):
        def transfer_batch_to_device(self, batch, *args):
            batch["n"] = batch["n"] + 10
            return super().transfer_batch_to_device(batch, *args)

    assert fit(Changing(int)) == fit(Model(int), ChangingData) == list(range(10, 16))
