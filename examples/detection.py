"""Trains torchvision's FCOS detector and reports COCO mAP in the original images' pixels.

    python examples/detection.py fit --config configs/detection.yaml

That draws a small data set first. configs/detection_coco.yaml is for COCO itself.
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch import nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models import detection
from torchvision.ops import Conv2dNormActivation

import flash_data as fd

SHAPES, SHAPES_WITH_MASKS = Path("data/shapes-detection"), Path("data/shapes-masks")


def tiny_backbone() -> nn.Module:
    """Five layers that give one feature map: small enough to train on a CPU."""
    layers = [(3, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64, 1), (64, 64, 1)]
    backbone = nn.Sequential(*(Conv2dNormActivation(a, b, stride=stride) for a, b, stride in layers))
    backbone.out_channels = 64
    return backbone


def tiny_fcos(num_classes: int, size: int) -> detection.FCOS:
    backbone = tiny_backbone()
    head = detection.fcos.FCOSHead(64, 1, num_classes, num_convs=1)
    nn.init.constant_(head.regression_head.bbox_reg.bias, 2.0)  # start from boxes of a likely size
    return detection.FCOS(
        backbone,
        num_classes,
        min_size=size,
        max_size=size,
        anchor_generator=detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),)),
        head=head,
        detections_per_img=20,
    )


class Detector(pl.LightningModule):
    """A detector with random initial weights.

    Args:
        num_classes: One more than the largest label. COCO's ids go up to 90.
        size: The side that images are resized to.
        backbone: "tiny" for a CPU, or "resnet50" with a feature pyramid.
        lr: The peak learning rate.
    """

    iou_type = "bbox"

    def __init__(
        self,
        num_classes: int = 91,
        size: int = 96,
        backbone: Literal["tiny", "resnet50"] = "tiny",
        lr: float = 3e-3,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = self.make_net(num_classes, size, backbone)
        self.results: list[tuple[dict, dict]] = []

    @staticmethod
    def make_net(num_classes: int, size: int, backbone: str) -> nn.Module:
        if backbone == "tiny":
            return tiny_fcos(num_classes, size)
        return detection.fcos_resnet50_fpn(
            weights_backbone=None, num_classes=num_classes, min_size=size, max_size=size
        )

    def configure_task(self, stage: str) -> fd.Task:
        return fd.vision.Detection(size=self.hparams.size, drop_crowd=True)

    def training_step(self, batch: Any) -> torch.Tensor:
        images, targets = batch
        loss = sum(self.net(images, targets).values())
        self.log("loss", loss, prog_bar=True, batch_size=len(images))
        return loss

    def predict_step(self, batch: Any) -> list[dict]:
        """Each image's "boxes" in its own pixels, with "scores", "labels", "image_id" and "key"."""
        return fd.vision.Detection.to_original(batch, self.net(batch[0]))

    def validation_step(self, batch: Any) -> None:
        for pair in zip(self.predict_step(batch), fd.vision.Detection.to_original(batch), strict=True):
            self.results.append(tuple({name: value.cpu() for name, value in part.items()} for part in pair))

    def on_validation_epoch_end(self) -> None:
        # Ranks may hold different numbers of images, which torchmetrics' own gathering does not allow.
        by_rank, self.results = [self.results] * self.trainer.world_size, []
        if self.trainer.world_size > 1:
            torch.distributed.all_gather_object(by_rank, by_rank[0])
        predictions, truths = zip(*(pair for results in by_rank for pair in results), strict=True)
        metric = MeanAveragePrecision(iou_type=self.iou_type, sync_on_compute=False)
        metric.update(list(predictions), list(truths))
        scores = metric.compute()
        figures = {"val_map": scores["map"], "val_map_50": scores["map_50"], "val_images": len(truths)}
        self.log_dict({name: float(value) for name, value in figures.items()}, prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)

    def on_train_epoch_start(self) -> None:
        # By epoch, because the number of steps is not known for shards that were never counted.
        remaining = 1 - self.current_epoch / (self.trainer.max_epochs if self.trainer.max_epochs > 0 else 1e9)
        for group in self.optimizers().param_groups:
            group["lr"] = self.hparams.lr * min(1.0, 2 * remaining)


class CLI(LightningCLI):
    def before_instantiate_classes(self) -> None:
        from examples.shapes import write_detection_shards, write_once

        for folder in (SHAPES, SHAPES_WITH_MASKS):
            if str(folder) in str(self.config):
                write_once(folder, partial(write_detection_shards, masks=folder == SHAPES_WITH_MASKS))

    def after_fit(self) -> None:
        if "val_map_50" in self.trainer.callback_metrics:
            self.trainer.print(
                f"Validation mAP at IoU 0.5: {self.trainer.callback_metrics['val_map_50']:.3f}"
            )


def main(args: list[str] | None = None) -> LightningCLI:
    return CLI(pl.LightningModule, fd.DataModule, subclass_mode_model=True, args=args)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for the configs' `examples.` class paths
    main()
