"""The DataModule under distributed strategies, on CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch.distributed as dist
from pytorch_lightning.strategies import ModelParallelStrategy

import flash_data as fd
from tests.lightning.models import Model, quiet_trainer
from tests.support.numbers import UNEVEN, flat
from tests.support.ranks import run_ranks
from tests.support.shards import uncounted, write_shards

ROOT = Path(__file__).parents[2]


class Averaging(Model):
    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:  # as callbacks that log a few pictures do
            assert next(iter(self.trainer.datamodule.val_dataloader()))[0, 0] == 0

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("mean", batch[:, 0].mean(), sync_dist=True, batch_size=len(batch))


def label(sample):
    return sample["cls"]


def fit(paths, model, epochs=2, batch_size=4, eval_batch_size=None, **trainer_options):
    sources = uncounted(paths), uncounted(paths)
    data = fd.DataModule(
        *sources, transform=label, batch_size=batch_size, eval_batch_size=eval_batch_size, shuffle_window=16
    )
    trainer = quiet_trainer(max_epochs=epochs, num_sanity_val_steps=2, **trainer_options)
    trainer.fit(model, datamodule=data)
    train = [model.numbers("train", epoch) for epoch in range(epochs)]
    return train, model.numbers("val", 0), float(trainer.callback_metrics.get("mean", -1))


@pytest.mark.parametrize(("counts", "ranks", "eval_batch_size"), [(UNEVEN, 2, 1), ((103,), 3, None)])
def test_ddp_is_exact_with_unknown_counts(counts, ranks, eval_batch_size, tmp_path):
    paths = write_shards(tmp_path, counts)

    def rank():
        pl.seed_everything(dist.get_rank(), verbose=False)  # a common habit, which must not split the order
        return fit(paths, Averaging(), eval_batch_size=eval_batch_size, devices=ranks, strategy="ddp")

    train, val, means = zip(*run_ranks(rank, ranks), strict=True)
    for epoch in zip(*train, strict=True):
        assert sorted(flat(*epoch)) == list(range(103))
        assert len(set(map(len, epoch))) == 1
    assert sorted(flat(*val)) == list(range(103))
    assert means == pytest.approx([51] * ranks)


class Parallel(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])


def test_tensor_parallel_ranks_get_the_same_batches_under_fsdp2(tmp_path):
    paths = write_shards(tmp_path, UNEVEN)

    def rank():
        def strategy():
            return {
                "devices": 4,
                "strategy": ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2),
            }

        found = fit(paths, Parallel(), epochs=1, **strategy())
        with pytest.raises(ValueError, match="eval_batch_size to 2"):
            fit(paths, Parallel(), epochs=1, eval_batch_size=1, **strategy())
        return found

    found = run_ranks(rank, 4)
    assert found[0] == found[1]
    assert found[2] == found[3]
    assert sorted(flat(found[0][0][0], found[2][0][0])) == list(range(103))
    assert sorted(flat(found[0][1], found[2][1])) == list(range(103))


class Reporting(Model):
    def on_train_end(self):
        Path(f"seen-{self.global_rank}.json").write_text(json.dumps(self.numbers("train")))


@pytest.mark.slow
def test_ddp_spawn(tmp_path, monkeypatch):
    paths = write_shards(tmp_path, UNEVEN)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    program = (
        "import sys; from tests.lightning.test_strategies import *\n"
        "fit(sys.argv[1:], Reporting(), epochs=1, devices=2, strategy='ddp_spawn')"
    )
    subprocess.run([sys.executable, "-c", program, *paths], check=True, timeout=200)
    seen = [json.loads(Path(f"seen-{rank}.json").read_text()) for rank in range(2)]
    assert sorted(flat(*seen)) == list(range(103))
