"""Finds moving squares and discs in 50 ms slices of simulated recordings, which are streamed.

python examples/event_detection.py fit --config configs/event_detection.yaml
"""

import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch import nn
from torch.nn import functional
from torchvision.ops import box_convert, box_iou

import flash_data as fd

TOY_DATA = Path("data/toy-moving-shapes")
STRIDE = 4


def block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Detector(pl.LightningModule):
    """For each cell of a grid: whether an object of each class is centred there, and its box.

    Args:
        classes: How many.
        time_bins: Histogram bins per slice.
    """

    def __init__(self, classes: int = 2, time_bins: int = 3, lr: float = 5e-3) -> None:
        super().__init__()
        self.classes, self.time_bins, self.lr = classes, time_bins, lr
        self.net = nn.Sequential(
            block(2 * time_bins, 16, stride=2),
            block(16, 32, stride=2),
            block(32, 32, dilation=2),
            block(32, 32),
            nn.Conv2d(32, classes + 4, 1),
        )
        nn.init.constant_(self.net[-1].bias[:classes], -4)

    def configure_task(self, stage: str) -> fd.Task:
        return fd.events.Detection(
            fd.events.ToStackedHistogram(n_time_bins=self.time_bins),  # the size is in the files' headers
            augment_events=[
                fd.events.RandomFlipLR(),
                fd.events.RandomFlipUD(),
                fd.events.DropEvent((0, 0.2)),
            ],
            layout="padded",
        )

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores [B, cells, classes], and boxes [B, cells, 4] as centre and size in pixels."""
        out = self.net(images.log1p()).permute(0, 2, 3, 1)
        rows, columns = (torch.arange(side, device=out.device) + 0.5 for side in out.shape[1:3])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2)
        boxes = STRIDE * torch.cat([cells + out[..., -4:-2], 3 + out[..., -2:]], 3)
        return out[..., : self.classes].flatten(1, 2), boxes.flatten(1, 2)

    def training_step(self, batch: tuple) -> torch.Tensor:
        images, targets = batch
        scores, boxes = self(images)
        image, _ = targets["mask"].nonzero(as_tuple=True)
        wanted = box_convert(targets["boxes"][targets["mask"]], "xyxy", "cxcywh")
        column, row = (wanted[:, :2] // STRIDE).long().T
        cell = row * (images.shape[-1] // STRIDE) + column
        centres = torch.zeros_like(scores)
        centres[image, cell, targets["labels"][targets["mask"]]] = 1
        loss = functional.binary_cross_entropy_with_logits(scores, centres, reduction="sum")
        loss = (loss + (boxes[image, cell] - wanted).abs().sum() / STRIDE) / max(len(wanted), 1)
        self.log("train_loss", loss, prog_bar=True, batch_size=len(images))
        return loss

    def validation_step(self, batch: tuple) -> None:
        """Logs the share of objects that their class's best box covers with an IoU above 0.5."""
        images, targets = batch
        scores, boxes = self(images)
        image, _ = targets["mask"].nonzero(as_tuple=True)
        best = boxes[image, scores.argmax(1)[image, targets["labels"][targets["mask"]]]]
        overlap = box_iou(box_convert(best, "cxcywh", "xyxy"), targets["boxes"][targets["mask"]]).diagonal()
        found = (overlap > 0.5).sum() / max(len(overlap), 1)
        self.log("val_recall", found, prog_bar=True, sync_dist=True, batch_size=len(overlap))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


def write_toy_data(folder: Path) -> None:
    from examples.toy_events import write_moving_shapes

    write_moving_shapes(folder / "train", 24, seed=0)
    write_moving_shapes(folder / "val", 5, seed=1)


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
