"""Classifies N-MNIST recordings with a small convolutional network.

    python examples/nmnist.py fit --config configs/nmnist.yaml --data.train Train --data.val Test

Train and Test are N-MNIST's folders. Without them it writes simulated recordings, and trains on those.
"""

import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch import nn

import flash_data as fd

TOY_DATA = Path("data/toy-nmnist")
SENSOR = (34, 34, 2)


class Classifier(pl.LightningModule):
    """Takes each time bin's two polarities as channels.

    Args:
        time_bins: Frames per recording.
        filter_time: For Denoise, in microseconds.
    """

    def __init__(self, time_bins: int = 3, filter_time: int = 10_000, lr: float = 3e-3) -> None:
        super().__init__()
        self.time_bins, self.filter_time, self.lr = time_bins, filter_time, lr
        self.net = nn.Sequential(
            *(nn.Conv2d(2 * time_bins, 16, 5), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 6 * 6, 10)),
        )

    def configure_task(self, stage: str) -> fd.Task:
        return fd.events.Classification(
            fd.events.ToFrame(SENSOR, n_time_bins=self.time_bins),
            transform=fd.events.Denoise(self.filter_time),
            augment_frames=[fd.events.RandomRotation(10), fd.events.RandomFrameCrop(padding=2)],
        )

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.net(frames.flatten(1, 2).log1p())

    def training_step(self, batch: tuple) -> torch.Tensor:
        frames, labels = batch
        loss = nn.functional.cross_entropy(self(frames), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple) -> None:
        frames, labels = batch
        right = (self(frames).argmax(1) == labels).float()
        # Weighted by each rank's own count, so that the mean is exact where batches differ.
        self.log("val_accuracy", right.mean(), prog_bar=True, sync_dist=True, batch_size=len(labels))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


def write_toy_data(folder: Path) -> None:
    from examples.toy_events import write_digits

    write_digits(folder / "Train", 400, seed=0)
    write_digits(folder / "Test", 100, seed=1)


class CLI(LightningCLI):
    def before_instantiate_classes(self) -> None:
        from examples.toy_events import make_once

        if str(TOY_DATA) in str(self.config):
            make_once(TOY_DATA, write_toy_data)


def main(args: list[str] | None = None) -> LightningCLI:
    return CLI(pl.LightningModule, fd.DataModule, subclass_mode_model=True, args=args)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for the config's `examples.` class path
    main()
