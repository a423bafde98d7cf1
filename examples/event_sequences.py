"""A recurrent model that tells where a disc rests. An event camera sees it only while it moves.

python examples/event_sequences.py fit --config configs/event_sequences.yaml
Add --model.remembers false to reset its state at every step, and see it fail.
"""

import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch import nn
from torch.nn import functional

import flash_data as fd

TOY_DATA = Path("data/toy-hops")


class Tracker(pl.LightningModule):
    """
    Args:
        remembers: Carry each row's state from one batch to the next.
    """

    def __init__(self, hidden: int = 32, lr: float = 1e-2, remembers: bool = True) -> None:
        super().__init__()
        self.lr, self.remembers = lr, remembers
        self.encoder = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(2 * 4 * 4, hidden), nn.ReLU())
        self.memory = nn.GRU(hidden, hidden, batch_first=True)
        self.head = nn.Linear(hidden, 4)
        self.states: dict[bool, torch.Tensor] = {}  # validation may come in the middle of a training epoch

    def configure_task(self, stage: str) -> fd.Task:
        return fd.events.Classification(fd.events.ToImage(), augment_events=fd.events.DropEvent((0, 0.3)))

    def forward(self, batch: dict) -> torch.Tensor:
        """Scores [B, L, 4]."""
        frames, state = batch["frames"], self.states.get(self.training)
        if state is not None:
            state = state * ~batch["is_first"][:, None]
        features = self.encoder(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        features, state = self.memory(features, state)
        if self.remembers:
            self.states[self.training] = state.detach()
        return self.head(features)

    def training_step(self, batch: dict) -> torch.Tensor:
        known = batch["is_labelled"]  # False for padding too
        loss = functional.cross_entropy(self(batch)[known], batch["labels"][known], reduction="sum")
        self.log("train_loss", loss / known.numel(), prog_bar=True, batch_size=len(known))
        return loss / known.numel()

    def validation_step(self, batch: dict) -> None:
        known = batch["is_labelled"]
        right, count = (self(batch).argmax(2) == batch["labels"])[known].sum(), int(known.sum())
        self.log("val_accuracy", right / max(count, 1), prog_bar=True, sync_dist=True, batch_size=count)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


def write_toy_data(folder: Path) -> None:
    from examples.toy_events import write_hops

    write_hops(folder / "train", 48, seed=0)
    write_hops(folder / "val", 12, seed=1)


class CLI(LightningCLI):
    def before_instantiate_classes(self) -> None:
        from examples.toy_events import make_once

        if str(TOY_DATA) in str(self.config):
            make_once(TOY_DATA, write_toy_data)


def main(args: list[str] | None = None) -> LightningCLI:
    return CLI(Tracker, fd.DataModule, args=args)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # for `examples.toy_events`
    main()
