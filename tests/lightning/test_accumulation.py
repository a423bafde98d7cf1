"""A run that is resumed between two optimizer steps ends with the weights of the unbroken one."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import GradientAccumulationScheduler, OnExceptionCheckpoint

from tests.lightning.models import Model
from tests.lightning.test_resume import SaveEverywhere, assert_continues, ddp, fit
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


class Normalising(Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.layer = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), self.layer).double()

    def weights(self):
        return [value.tolist() for value in self.state_dict().values()]


class Manual(Normalising):
    def __init__(self, wrapped):
        super().__init__()
        self.automatic_optimization, self.wrapped = False, wrapped

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2:
            optimizer = self.optimizers(use_pl_optimizer=self.wrapped)
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(
    ("make", "accumulate", "callbacks"),
    [
        (Normalising, 3, list),
        (Normalising, 1, lambda: [GradientAccumulationScheduler({0: 2})]),
        (lambda: Manual(wrapped=True), 1, list),
        (lambda: Manual(wrapped=False), 1, list),
    ],
    ids=["trainer", "scheduler", "manual", "unwrapped optimizer"],
)
def test_every_way_to_accumulate_with_running_statistics(make, accumulate, callbacks, tmp_path):
    settings = {"max_epochs": 1, "accumulate_grad_batches": accumulate, "val_check_interval": 3}
    saver = SaveEverywhere(tmp_path)
    whole = fit("unsized", settings, callbacks=[saver, *callbacks()], model=make())
    for path, _ in saver.saved:
        again = SaveEverywhere(tmp_path / "again")
        assert fit("unsized", settings, path, [again, *callbacks()], make()).weights() == whole.weights()
        for second, _ in again.saved[1:2]:  # made while the batches come again
            assert fit("unsized", settings, second, callbacks(), make()).weights() == whole.weights()


def test_an_error_or_a_stop_between_optimizer_steps(tmp_path):
    class Stopping(pl.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            trainer.should_stop = batch_idx == 1

        def on_train_end(self, trainer, model):
            trainer.save_checkpoint(tmp_path / "stop.ckpt")

    settings = {"max_epochs": 2, "accumulate_grad_batches": 3, "limit_val_batches": 0}
    whole = fit("indexed", settings)
    fit("indexed", settings, callbacks=[Stopping()])
    with pytest.raises(ZeroDivisionError):
        fit("indexed", settings, callbacks=[OnExceptionCheckpoint(tmp_path, "error")], model=Model(fail_at=2))
    for name in ("stop", "error"):
        assert_continues(fit("indexed", settings, tmp_path / f"{name}.ckpt"), whole, 2, settings)


def test_two_ranks(tmp_path):
    def rank():
        saver, settings = SaveEverywhere(tmp_path), ddp(2, max_epochs=1, accumulate_grad_batches=3)
        whole = fit("unsized", settings, callbacks=[saver], batch_size=2)
        for path, done in saver.saved[1:5]:
            assert_continues(fit("unsized", settings, path, batch_size=2), whole, done, settings)
        return whole.weights()

    first, second = run_ranks(rank, 2)
    assert first == second
