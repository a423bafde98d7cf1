"""Each kind of model trains from shards, on two ranks, with the recipe that it usually has."""

from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from jsonargparse import ArgumentParser
from torch import nn
from torchvision.models import detection, segmentation
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms import v2

import flash_data as fd
from examples.detection import tiny_backbone
from examples.mask_rcnn import MaskDetector, tiny_rcnn
from flash_data.vision import Detection, Mosaic, Segmentation
from tests.support.ranks import run_ranks
from tests.support.shards import write_shards
from tests.vision.objects import MAPPED, OBJECTS
from tests.vision.test_training import QUIET


def task_of_the_example():
    parser = ArgumentParser()
    parser.add_argument("--task", type=fd.Task)
    config = yaml.safe_load((Path(__file__).parents[2] / "configs/mask_rcnn.yaml").read_text())
    return parser.instantiate(parser.parse_object({"task": config["data"]["task"]})).task


def keypoint_rcnn():
    heads = {
        "keypoint_roi_pool": MultiScaleRoIAlign(["0"], 4, 1),
        "keypoint_head": detection.keypoint_rcnn.KeypointRCNNHeads(64, (16,)),
        "keypoint_predictor": detection.keypoint_rcnn.KeypointRCNNPredictor(16, 2),
    }
    return tiny_rcnn(detection.KeypointRCNN, 4, 96, **heads)


def rcnn_loss(name):
    return lambda net, batch: (losses := net(*batch)).pop(name) + sum(losses.values())


def grid_loss(net, batch):
    """As in YOLO, the cell that holds a box's centre predicts its class and its size."""
    cells = net(batch["img"])
    x, y = (batch["bboxes"][:, :2] * cells.shape[-1]).long().T
    found = cells[batch["batch_idx"].long(), :, y, x]
    classes = nn.functional.cross_entropy(found[:, 2:], batch["cls"][:, 0].long(), reduction="sum")
    return (classes + (found[:, :2].sigmoid() - batch["bboxes"][:, 2:]).abs().sum()) / max(1, len(found))


def pixel_loss(net, batch):
    return nn.functional.cross_entropy(net(batch[0])["out"], batch[1], ignore_index=255)


def cases():
    """By name: the shards, the task, the net and its loss."""
    flip, zoom = v2.RandomHorizontalFlip(), v2.RandomAffine(0, (0.05, 0.05), (0.8, 1.5), fill=114)
    yolo = Detection(
        layout="yolo", recipe=[Mosaic(96), zoom, v2.CenterCrop(96), v2.ColorJitter(0.4, 0, 0.7, 0.015), flip]
    )
    pixels = segmentation.FCN(nn.Sequential(tiny_backbone(), Named()), nn.Conv2d(64, 4, 1))
    return {
        "masks": (
            "objects",
            task_of_the_example(),
            MaskDetector.make_net(4, 96, "tiny"),
            rcnn_loss("loss_mask"),
        ),
        "keypoints": (
            "objects",
            Detection(recipe=[flip, v2.Resize((96, 96))]),
            keypoint_rcnn(),
            rcnn_loss("loss_keypoint"),
        ),
        "yolo": ("objects", yolo, nn.Sequential(tiny_backbone(), nn.Conv2d(64, 6, 1)), grid_loss),
        "pixels": ("maps", Segmentation(96), pixels, pixel_loss),
    }


class Named(nn.Module):
    def forward(self, features):
        return {"out": features}


class Model(pl.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss, self.losses, self.keys = net, loss, [], []

    def training_step(self, batch):
        loss = self.loss(self.net, batch)
        self.losses.append(loss.item())
        self.keys += self.trainer.datamodule.batch_keys
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def train_all(shards):
    torch.manual_seed(0)
    results = {}
    for name, (kind, task, net, loss) in cases().items():
        model = Model(net, loss)
        trainer = pl.Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy="ddp", **QUIET)
        trainer.fit(model, fd.DataModule(shards[kind], task=task, batch_size=4, num_workers=1))
        results[name] = model.losses, model.keys
    return results


@pytest.mark.slow
def test_each_model_learns_from_shards_on_two_ranks(tmp_path):
    def objects(number):
        targets = dict(OBJECTS[number % 12], labels=[label + 1 for label in OBJECTS[number % 12]["labels"]])
        return {"png": targets.pop("image").data, "json": targets}

    def maps(number):
        return {f"{name}.png": image.data for name, image in MAPPED[number % 12].items()}

    shards = {
        fields.__name__: write_shards(tmp_path / fields.__name__, [40, 23, 12], fields)
        for fields in (objects, maps)
    }
    first, second = run_ranks(train_all, 2, shards)
    for name, (losses, keys) in first.items():
        assert sorted(keys + second[name][1]) == [f"{n:06d}" for n in range(75)]
        both = torch.tensor([losses, second[name][0]])
        assert (
            both.shape == (2, 10) and both.isfinite().all() and both[:, 5:].median() < both[:, :2].median()
        ), name
