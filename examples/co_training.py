"""Trains one policy on two different robots, and then steers both from the checkpoint alone.

    python examples/co_training.py fit --config configs/co_training.yaml
    python examples/co_training.py act runs/co_training/last.ckpt

The first command writes two toy LeRobot data sets. configs/co_training_real.yaml reads real ones.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch import nn
from torchvision.transforms import v2

import flash_data as fd

TOY_DATA = Path("data/toy-robots")
STATE, ACTION = "observation.state", "action"


def lerobot_transforms() -> v2.Transform:
    """Three of LeRobot's six default transforms, in its order. torchvision has no range for sharpness."""
    sharpness = [v2.RandomAdjustSharpness(factor, p=1) for factor in (0.6, 0.8, 1.0, 1.2, 1.4)]
    steps = [
        v2.ColorJitter(brightness=0.2),
        v2.ColorJitter(contrast=0.2),
        v2.ColorJitter(saturation=0.5),
        v2.ColorJitter(hue=0.05),
        v2.RandomChoice(sharpness),
        v2.RandomAffine(5, translate=(0.05, 0.05)),
    ]
    return v2.RandomChoice([v2.Compose(three) for three in itertools.combinations(steps, 3)])


class Generalist(pl.LightningModule):
    """Finds points in each camera's frames, and from them and the states predicts the next actions.

    Args:
        cameras: Their keys, after `rename`.
        width: The dimensions to which states and actions are padded.
        history: Steps in the windows of frames and states; at least 2.
        horizon: Steps in the window of actions.
    """

    def __init__(self, cameras: list[str], width: int, history: int, horizon: int, lr: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.eyes = nn.Sequential(nn.Conv2d(3 * history, 16, 2, stride=2), nn.ReLU(), nn.Conv2d(16, 8, 1))
        self.head = nn.Sequential(
            nn.Linear(len(cameras) * 16 + (history + 1) * width, 256),
            nn.ReLU(),
            nn.Linear(256, horizon * width),
            nn.Unflatten(1, (horizon, width)),
        )

    def configure_task(self, stage: str) -> fd.Task:
        return fd.episodes.Policy(
            recipe=lerobot_transforms(),
            normalize={STATE: "mean_std", ACTION: "mean_std"},
            per_source=True,
            relative={ACTION: STATE},
            pad_to={STATE: self.hparams.width, ACTION: self.hparams.width},
        )

    def points(self, batch: dict, camera: str) -> torch.Tensor:
        heat = 10 * self.eyes(batch[camera].flatten(1, 2) - 0.5)
        axes = (torch.linspace(-2, 2, side, device=self.device) for side in heat.shape[2:])
        points = (heat.flatten(2).softmax(2) @ torch.cartesian_prod(*axes)).flatten(1)
        missing = batch.get(f"{camera}_is_missing")  # only cameras that some robot lacks have this flag
        return points if missing is None else points * ~missing[:, None]

    def forward(self, batch: dict) -> torch.Tensor:
        seen = [self.points(batch, camera) for camera in self.hparams.cameras]
        return self.head(torch.cat([*seen, batch[STATE].flatten(1), batch[f"{ACTION}_dim_is_pad"]], 1))

    def loss(self, batch: dict) -> torch.Tensor:
        real = ~batch[f"{ACTION}_is_pad"][:, :, None] & ~batch[f"{ACTION}_dim_is_pad"][:, None]
        errors = (self(batch) - batch[ACTION]).abs()
        return ((errors * real).sum((1, 2)) / real.sum((1, 2))).mean()

    def training_step(self, batch: dict) -> torch.Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True, batch_size=len(batch[ACTION]))
        return loss

    def validation_step(self, batch: dict) -> None:
        self.log("val_loss", self.loss(batch), prog_bar=True, sync_dist=True, batch_size=len(batch[ACTION]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def act(checkpoint: str, rollouts: int = 20, steps: int = 40) -> None:
    """Steers each toy robot, and prints how much of the way to its goal is left."""
    from examples.toy_robot import ROBOTS

    model = Generalist.load_from_checkpoint(checkpoint, map_location="cpu").eval()
    policy = fd.episodes.Policy.from_checkpoint(checkpoint)
    rng = np.random.default_rng(1)
    for name, kind in ROBOTS.items():
        before = after = 0.0
        for _ in range(rollouts):
            robot = kind(rng)
            before += robot.distance()
            history = [robot.observe()] * model.hparams.history
            for _ in range(steps):
                batch = policy.prepare_observation(
                    {key: [seen[key] for seen in history] for key in history[0]}
                )
                with torch.no_grad():
                    actions = policy.unnormalize(ACTION, model(batch), batch=batch)
                robot.move(actions[0, 0].numpy())  # in the robot's own dimensions and units
                history = [*history[1:], robot.observe()]
            after += robot.distance()
        print(f"{name}: {after / before:.0%} of the way is left")


class CLI(LightningCLI):
    def before_instantiate_classes(self) -> None:
        if str(TOY_DATA) in str(self.config) and not TOY_DATA.exists():
            from examples.toy_robot import write_robots

            TOY_DATA.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=TOY_DATA.parent) as unfinished:
                write_robots(Path(unfinished, "sets"))
                if not TOY_DATA.exists():  # under torchrun, another rank may have been quicker
                    Path(unfinished, "sets").rename(TOY_DATA)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for `examples.toy_robot`
    if sys.argv[1:2] == ["act"]:
        act(sys.argv[2])
    else:
        CLI(Generalist, fd.DataModule)
