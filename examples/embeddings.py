"""Writes the embeddings of a tiny model to Parquet. The job is killed halfway, is run again, and finishes.

    python examples/embeddings.py

Both runs are the same command, `python examples/embeddings.py job`, which you can also run and kill yourself.
Add `--devices 2` to either, or to one run only. Remove runs/embeddings to start again.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytorch_lightning as pl
import torch
from torch import nn

import flash_data as fd

FOLDER = Path("runs/embeddings")
SIZE = 4096


class Signals:
    """Stands for your data. Any source will do."""

    def __len__(self) -> int:
        return SIZE

    def __getitem__(self, index: int) -> dict:
        values = np.random.default_rng(index).standard_normal(32, np.float32)
        return {"__key__": f"signal-{index:05d}", "signal": values}


class Encoder(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))

    def predict_step(self, batch: dict) -> dict[str, torch.Tensor]:
        time.sleep(0.1)  # stands for a large model, so that there is time to kill the job
        return {"embedding": self.layers(batch["signal"])}


def job(devices: int) -> None:
    pl.seed_everything(0)  # or load a checkpoint: a run with other weights would be refused
    trainer = pl.Trainer(callbacks=[fd.PredictionWriter(FOLDER)], devices=devices, logger=False)
    trainer.predict(Encoder(), datamodule=fd.DataModule(predict=Signals(), batch_size=64 // devices))


def kill_and_finish(devices: int) -> None:
    command = [sys.executable, __file__, "job", f"--devices={devices}"]
    first = subprocess.Popen(command, start_new_session=True)  # so that one signal reaches all its ranks
    while first.poll() is None and not any(FOLDER.glob("*.parquet")):
        time.sleep(0.05)
    if first.poll() is None:
        os.killpg(first.pid, signal.SIGKILL)
        first.wait()
        print(f"\nKilled with {pq.read_table(FOLDER).num_rows} of {SIZE} rows in {FOLDER}.")
    subprocess.run(command, check=True)
    table = pq.read_table(FOLDER)
    matrix = np.stack(table["embedding"].to_numpy())
    print(f"Finished with {len(table['__key__'].unique())} keys, and a matrix of shape {matrix.shape}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["job"])
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args()
    (job if args.part else kill_and_finish)(args.devices)
