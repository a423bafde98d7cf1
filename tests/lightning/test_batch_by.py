from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist

import flash_data as fd
from tests.lightning.models import quiet_trainer
from tests.support.numbers import Shards
from tests.support.ranks import run_ranks

CONFIG = Path(__file__).parents[2] / "configs" / "packed_text.yaml"


def packed_text_on_rank():
    import sys

    from examples import packed_text

    sys.argv = ["example"]

    def fit(*options):
        quiet = ["--trainer.enable_progress_bar=false", "--data.num_workers=0", "--model.width=32"]
        return packed_text.main(["fit", f"--config={CONFIG}", *quiet, *options])

    if dist.get_rank() == 0:
        packed_text.write_documents(Path("data/text/train.jsonl"), 300, 0)
        packed_text.write_documents(Path("data/text/val.jsonl"), 30, 1)
    dist.barrier()
    whole = fit()
    stopped = fit("--trainer.max_steps=7")
    stopped.trainer.save_checkpoint("stopped.ckpt")
    resumed = fit("--ckpt_path=stopped.ckpt")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)

    # Packed documents do not see each other, and the ranks' losses average to the mean over all tokens.
    model = whole.model
    documents = [
        [{"input_ids": list(b"a robot sees")}, {"input_ids": list(b"one cup")}],
        [{"input_ids": [1, 2]}],
    ]
    alone = [model.loss_and_tokens(model.collate_fn([each])) for some in documents for each in some]
    losses = model.all_gather(model.training_step(model.collate_fn(documents[dist.get_rank()])))
    torch.testing.assert_close(losses.mean(), sum(loss for loss, _ in alone) / (11 + 6 + 1))
    return whole.trainer.global_step, float(whole.trainer.callback_metrics["val_loss"])


def test_the_example_packs_text_from_yaml_on_two_ranks_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (steps, loss), other = run_ranks(packed_text_on_rank, 2, timeout=200)
    assert other == (steps, pytest.approx(loss)) and 20 < steps < 30 and loss < 2.5


class WithoutZero(fd.Task):
    def prepare(self, sample):
        if sample == 0:
            raise fd.DataError("damaged")
        return sample


class Counting(pl.LightningModule):
    def validation_step(self, batch):
        self.log("batches", 1.0, reduce_fx="sum", sync_dist=True)


def limited_on_rank(limits):
    found = []
    for source, batch_by in ((range(200), fd.Budget(lambda n: 2, 3)), (Shards([100, 100]), None)):
        for limit in limits:
            options = {"batch_size": 1, "num_workers": 0, "on_error": "skip", "timeout": 10}
            data = fd.DataModule(
                val=source, task=WithoutZero(), batch_by=batch_by, shuffle_window=16, **options
            )
            trainer = quiet_trainer(pl, devices=2, strategy="ddp", limit_val_batches=limit)
            found.append(trainer.validate(Counting(), data, verbose=False)[0]["batches"])
    return found


def test_a_rank_that_skips_a_batch_stops_with_the_others_at_any_limit():
    limits = range(2, 12)
    assert run_ranks(limited_on_rank, 2, limits)[0] == [2 * limit - 1 for limit in limits] * 2
