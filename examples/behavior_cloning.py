"""Behaviour cloning: from the last frames and states, predict the next actions.

    python examples/behavior_cloning.py fit --config configs/behavior_cloning.yaml

That writes a toy LeRobot data set first. configs/behavior_cloning_gr00t.yaml reads a real one.
"""

import sys
import tempfile
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch import nn

import flash_data as fd

TOY_DATA = Path("data/toy-reaching")
STATE, ACTION = "observation.state", "action"


class Cloner(pl.LightningModule):
    """A small convolutional network and a perceptron.

    Args:
        camera: The key of the frames.
        state_size: Numbers in a state.
        action_size: Numbers in an action.
        history: Steps in the windows of frames and states; at least 2.
        horizon: Steps in the window of actions.
    """

    def __init__(
        self, camera: str, state_size: int, action_size: int, history: int, horizon: int, lr: float = 2e-3
    ) -> None:
        super().__init__()
        self.camera, self.lr = camera, lr
        self.eyes = nn.Sequential(
            nn.Conv2d(3 * history, 16, 4, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(6),
            nn.Flatten(),
            nn.Linear(32 * 6 * 6, 64),
        )
        self.head = nn.Sequential(
            nn.Linear(64 + history * state_size, 256),
            nn.ReLU(),
            nn.Linear(256, horizon * action_size),
            nn.Unflatten(1, (horizon, action_size)),
        )

    def configure_task(self, stage: str) -> fd.Task:
        return fd.episodes.Policy(crop=0.95, color=0.1, normalize={STATE: "mean_std", ACTION: "mean_std"})

    def forward(self, batch: dict) -> torch.Tensor:
        seen = self.eyes(batch[self.camera].flatten(1, 2) - 0.5)
        return self.head(torch.cat([seen, batch[STATE].flatten(1)], 1))

    def loss(self, batch: dict) -> torch.Tensor:
        real = ~batch[f"{ACTION}_is_pad"]  # steps beyond the episode's end only repeat its last action
        errors = (self(batch) - batch[ACTION]).abs().mean(2)
        return ((errors * real).sum(1) / real.sum(1)).mean()

    def training_step(self, batch: dict) -> torch.Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True, batch_size=len(batch[ACTION]))
        return loss

    def validation_step(self, batch: dict) -> None:
        self.log("val_loss", self.loss(batch), prog_bar=True, sync_dist=True, batch_size=len(batch[ACTION]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


class CLI(LightningCLI):
    def before_instantiate_classes(self) -> None:
        if str(TOY_DATA) in str(self.config) and not TOY_DATA.exists():
            from examples.toy_robot import write_reaching

            TOY_DATA.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=TOY_DATA.parent) as unfinished:
                write_reaching(Path(unfinished, "set"))
                if not TOY_DATA.exists():  # under torchrun, another rank may have been quicker
                    Path(unfinished, "set").rename(TOY_DATA)


def main(args: list[str] | None = None) -> LightningCLI:
    return CLI(pl.LightningModule, fd.DataModule, subclass_mode_model=True, args=args)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for the config's `examples.` class path
    main()
