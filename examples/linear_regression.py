"""Packs a data set of vectors and targets, and fits a line to it.

    python examples/linear_regression.py fit --config configs/linear_regression.yaml

A path that ends in .beton, as in --data.train=data/regression/train.beton, is written for FFCV instead.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch import nn

import flash_data as fd

FOLDER = Path("data/regression")
NOISE = 0.1


class Regression:
    """Anything with a length and items can be packed. The best possible error here is NOISE squared."""

    def __init__(self, size: int, features: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.x = rng.standard_normal((size, features), np.float32)
        self.y = self.x @ np.linspace(-1, 1, features) + NOISE * rng.standard_normal(size)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[np.ndarray, float]:
        return self.x[index], self.y[index]


def write_pack(path: Path, size: int, features: int, seed: int) -> None:
    fields = {"covariate": fd.pack.NDArrayField("float32", (features,)), "label": fd.pack.FloatField()}
    fd.pack.DatasetWriter(path, fields).from_indexed_dataset(Regression(size, features, seed))


class Line(pl.LightningModule):
    """One linear layer.

    Args:
        features: The length of each vector.
        lr: The learning rate.
    """

    def __init__(self, features: int = 32, lr: float = 0.05) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.linear = nn.Linear(features, 1)

    def error(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.linear(batch["covariate"])[:, 0], batch["label"].float())

    def training_step(self, batch: Any) -> torch.Tensor:
        return self.error(batch)

    def validation_step(self, batch: Any) -> None:
        self.log(
            "val_error", self.error(batch), prog_bar=True, sync_dist=True, batch_size=len(batch["label"])
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class CLI(LightningCLI):
    def before_instantiate_classes(self) -> None:
        config = self.config[self.subcommand]
        for seed, (stage, size) in enumerate({"train": 20_000, "val": 2_000}.items()):
            path = Path(str(config.data[stage]))
            if path.parent == FOLDER and not path.is_file() and not (path / "pack.json").exists():
                write_pack(path, size, config.model.init_args.features, seed)

    def after_fit(self) -> None:
        if "val_error" in self.trainer.callback_metrics:
            error = self.trainer.callback_metrics["val_error"]
            self.trainer.print(f"Validation error: {error:.4f} (the noise alone gives {NOISE**2:.4f})")


def main(args: list[str] | None = None) -> LightningCLI:
    return CLI(pl.LightningModule, fd.DataModule, subclass_mode_model=True, args=args)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for the config's `examples.` class path
    main()
