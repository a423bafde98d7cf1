"""A small model that records what it is given."""

import pytorch_lightning as pl
import torch

from tests.support.numbers import Noisy


def quiet_trainer(package=pl, **options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    defaults["enable_checkpointing"] = any(
        "Checkpoint" in type(c).__name__ for c in options.get("callbacks", ())
    )
    return package.Trainer(**defaults | options)


class Recording:
    def __init__(self, estimates=False, fail_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(2, 1).double()
        self.estimates, self.fail_at = estimates, fail_at
        self.events = []

    def configure_task(self, stage):
        return Noisy()

    def configure_optimizers(self):
        if self.estimates:
            self.estimate = self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=1e-5, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def _record(self, *event):
        if len(self.events) == self.fail_at:
            raise ZeroDivisionError("planned")
        self.events.append(event)

    def training_step(self, batch, batch_idx):
        logged = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        self._record("train", self.current_epoch, batch_idx, self.global_step, logged, batch.tolist())
        return self.layer(batch).square().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        if not self.trainer.sanity_checking:
            self._record(
                "val", self.current_epoch, batch_idx, self.global_step, dataloader_idx, batch.tolist()
            )

    def test_step(self, batch, batch_idx):
        self._record("test", batch.tolist())

    def predict_step(self, batch, batch_idx):
        return self.trainer.datamodule.batch_keys, batch[:, 0].tolist()

    def numbers(self, kind, epoch=None):
        """The sample numbers of each batch of this kind."""
        events = [event for event in self.events if event[0] == kind and epoch in (None, event[1])]
        return [[int(row[0]) for row in event[-1]] for event in events]

    def weights(self):
        return [parameter.tolist() for parameter in self.parameters()]


class Model(Recording, pl.LightningModule):
    pass
