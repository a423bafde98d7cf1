"""Kills training with SIGKILL at random moments and resumes it. Nothing may be lost or repeated."""

import argparse
import gc
import json
import multiprocessing
import os
import random
import signal
import socket
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch._dynamo  # the first optimizer would import it, in every run

from flash_data import DataModule
from tests.lightning.models import Model, quiet_trainer
from tests.support.shards import uncounted, write_shards

COUNTS = (131, 25, 222, 17, 8, 99)


class Journal(pl.Callback):
    """Appends each step to a file, and saves checkpoints, each of which appears whole or not at all."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        entry = [trainer.global_step, trainer.current_epoch, trainer.global_rank, batch.tolist()]
        with open(self.folder / f"journal-{os.getpid()}", "a") as journal:
            journal.write(json.dumps([trainer.world_size, *entry]) + "\n")
        trainer.strategy.barrier()
        if trainer.global_step % 3 == 0:
            self.save(trainer)

    def on_validation_end(self, trainer, model):
        self.save(trainer)

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer)

    def save(self, trainer):
        trainer.save_checkpoint(self.folder.parent / "new.ckpt")
        if trainer.is_global_zero:
            os.replace(self.folder.parent / "new.ckpt", self.folder.parent / "last.ckpt")


def train(paths, folder, rank, ranks, port, epochs):
    os.setsid()
    os.dup2(os.open(folder / f"log-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), NODE_RANK="0")
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    options = {
        "transform": lambda sample: sample["cls"],
        "batch_size": 8,
        "shuffle_window": 64,
        "num_workers": 1,
    }
    data = DataModule(uncounted(paths), uncounted(paths[3:5]), **options)
    last = folder.parent / "last.ckpt"
    strategy = "ddp" if ranks > 1 else "auto"
    trainer = quiet_trainer(devices=ranks, strategy=strategy, max_epochs=epochs, callbacks=[Journal(folder)])
    trainer.fit(Model(), datamodule=data, ckpt_path=last if last.exists() else None)


def run(paths, folder, ranks, epochs, kill_after=None):
    """Returns the journal's entries: world size, step, epoch, rank and batch."""
    folder.mkdir(parents=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    processes = [
        fork.Process(target=train, args=(paths, folder, r, ranks, port, epochs)) for r in range(ranks)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + 300
    while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
        if kill_after is not None and any(folder.glob("journal-*")):
            time.sleep(kill_after)
            break
        time.sleep(0.01)
    for process in processes:
        if process.is_alive():
            os.killpg(process.pid, signal.SIGKILL)
    for process in processes:
        process.join()
    lines = [line for path in folder.glob("journal-*") for line in path.read_text().split("\n")[:-1]]
    if not lines or (kill_after is None and any(process.exitcode for process in processes)):
        raise SystemExit(f"Training failed:\n{(folder / 'log-0').read_text()}")
    return [json.loads(line) for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, rng = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        paths, history = write_shards(root / "shards", COUNTS), []
        quiet_trainer()  # loads what every run needs, before they fork
        gc.freeze()
        for number in range(kills + 1):
            ranks, more = rng.choice([1, 2, 2, 3]), number < kills
            epochs = 10_000 if more else history[-1][2] + 2
            entries = run(
                paths, root / "runs" / str(number), ranks, epochs, rng.uniform(0, 0.4) if more else None
            )
            first = min(entry[1] for entry in entries)  # the kill undid what came after the checkpoint
            history = [entry for entry in history if entry[1] < first] + sorted(entries)
    draws = {}
    for _, _, epoch, _, batch in history:
        draws.setdefault(epoch, []).extend(int(number) for number, _ in batch)
    wrong = [epoch for epoch in range(epochs) if sorted(draws.get(epoch, [])) != list(range(sum(COUNTS)))]
    print(f"{kills} kills on 1 to 3 ranks, {epochs} epochs, {history[-1][1]} steps; wrong epochs: {wrong}")
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
