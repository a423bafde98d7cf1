"""Prediction jobs whose rows can be checked, and ranks that can be killed."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytorch_lightning as pl
import torch

import flash_data as fd
from flash_data.lightning.predictions import commits, job  # noqa: F401 - imported before the forks
from tests.lightning.models import quiet_trainer
from tests.support.shards import uncounted, write_shards

COUNTS = (61, 9, 83, 30, 17)
SIZE = sum(COUNTS)


class Doubling:
    def __init__(self, factor=2.0, step=None):
        super().__init__()
        self.layer, self.step, self.seen = torch.nn.Linear(1, 3, bias=False), step, []
        torch.nn.init.constant_(self.layer.weight, factor)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        numbers = batch["cls"]
        self.seen += numbers.tolist()
        if self.step is not None:
            return self.step(numbers)
        return {"number": numbers, "embedding": self.layer(numbers[:, None].float())}


class Model(Doubling, pl.LightningModule):
    pass


def numbers(size=SIZE, first=0):
    return [{"cls": number} for number in range(first, first + size)]


def keyed():
    return ({"__key__": f"{number:06d}", "cls": number} for number in range(SIZE))


def source_of(kind):
    if kind == "sharded":
        paths = sorted(map(str, Path("shards").glob("*.tar"))) or write_shards("shards", COUNTS)
        return uncounted(paths)
    return numbers() if kind == "indexed" else fd.Stream(keyed)


def predict(source, model=None, *, folder="out", data=None, package=pl, call=None, **trainer_options):
    """Returns the numbers that this rank's model has seen."""
    model = model or Model()
    options = {"batch_size": 4, "num_workers": 0, "shuffle_window": 16, "timeout": 30} | (data or {})
    if (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > 1:
        trainer_options = {"devices": ranks, "strategy": "ddp"} | trainer_options
    trainer = quiet_trainer(package, callbacks=[fd.PredictionWriter(folder)], **trainer_options)
    trainer.predict(model, datamodule=fd.DataModule(predict=source, **options), **call or {})
    return model.seen


def written(folder="out"):
    """The numbers in the folder, once each row is checked, and all ways of reading it agree."""
    files = sorted(Path(folder).rglob("*.parquet"))
    rows = [row for file in files for row in pq.read_table(file).to_pylist()]
    assert not files or pq.read_table(folder).to_pylist() == rows
    for row in rows:
        assert (int(row["__key__"]), row["embedding"]) == (row["number"], [2.0 * row["number"]] * 3)
    found = sorted(row["number"] for row in rows)
    assert len(set(found)) == len(found)
    return found


def die_at(moment, kind, count):
    """Kills this process "before" or "after" its `count`-th rename of a "staged" file, "record" or "part"."""
    replace, ending = os.replace, {"staged": ".staged", "record": ".json", "part": ".parquet"}[kind]

    def replacing(old, new):
        nonlocal count
        count -= str(new).endswith(ending)
        if count or moment == "after":
            replace(old, new)
        elif kind != "part":
            os.truncate(old, 20)  # as if it were still being written
        if not count:
            os.kill(os.getpid(), signal.SIGKILL)

    os.replace = replacing


def start_ranks(function, ranks):
    """Forks processes that call `function(rank)`, as a launcher would start them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def run(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(WORLD_SIZE=str(ranks), RANK=str(rank), LOCAL_RANK=str(rank), NODE_RANK="0")
        os.environ.update(LOCAL_WORLD_SIZE=str(ranks))
        torch.set_num_threads(1)
        function(rank)

    processes = [multiprocessing.get_context("fork").Process(target=run, args=(n,)) for n in range(ranks)]
    for process in processes:
        process.start()
    return processes


def launch(function, ranks, timeout=90):
    """The ranks' exit codes. When one fails the rest are killed, and theirs are None."""
    processes, deadline = start_ranks(function, ranks), time.monotonic() + timeout
    try:
        while None in (codes := [process.exitcode for process in processes]) and not any(codes):
            assert time.monotonic() < deadline, "the ranks hang"
            time.sleep(0.01)
        return codes
    finally:
        for process in processes:
            process.kill()
            process.join()
