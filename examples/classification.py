"""Trains a small image classifier.

    python examples/classification.py fit --config configs/classification.yaml

That draws a small image folder first. Point --data.train and --data.val at your own folders or shards.
"""

import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch import nn
from torchvision.ops import Conv2dNormActivation

import flash_data as fd

SHAPES = Path("data/shapes-classification")


class Classifier(pl.LightningModule):
    """Four convolutions and a linear layer.

    Args:
        num_classes: One more than the largest label.
        size: The side that images are cropped to.
        lr: The learning rate.
    """

    def __init__(self, num_classes: int = 3, size: int = 48, lr: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        convolutions = (Conv2dNormActivation(a, b, stride=2) for a, b in pairwise((3, 16, 32, 64, 64)))
        self.net = nn.Sequential(
            *convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes)
        )

    def configure_task(self, stage: str) -> fd.Task:
        return fd.vision.Classification(self.hparams.size, scale=(0.6, 1.0), mean=[0.5] * 3, std=[0.25] * 3)

    def training_step(self, batch: Any) -> torch.Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Any) -> None:
        images, labels = batch
        accuracy = (self.net(images).argmax(1) == labels).float().mean()
        self.log("val_accuracy", accuracy, prog_bar=True, sync_dist=True, batch_size=len(labels))

    def predict_step(self, batch: Any) -> dict[Any, int]:
        images, _, keys = batch
        return dict(zip(keys, self.net(images).argmax(1).tolist(), strict=True))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


class CLI(LightningCLI):
    def before_instantiate_classes(self) -> None:
        if str(SHAPES) in str(self.config):
            from examples.shapes import write_class_folders, write_once

            write_once(SHAPES, write_class_folders)

    def after_fit(self) -> None:
        if "val_accuracy" in self.trainer.callback_metrics:
            self.trainer.print(f"Validation accuracy: {self.trainer.callback_metrics['val_accuracy']:.3f}")


def main(args: list[str] | None = None) -> LightningCLI:
    return CLI(pl.LightningModule, fd.DataModule, subclass_mode_model=True, args=args)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for the config's `examples.` class path
    main()
