"""Stores what a release writes, for later releases to open: `python -m tests.releases.store FOLDER`.

Run it with that release installed. It uses public names only. The stored positions rest on the sources below,
so add to them and change none.
"""

import io
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytorch_lightning as pl
import torch
from PIL import Image
from pytorch_lightning.cli import LightningCLI

import flash_data as fd

STOPPED_AFTER = 3


class Parts(fd.ShardedSource):
    def shards(self):
        return [range(9), range(9, 13), range(13, 30)]

    def read(self, shard):
        return ({"cls": number} for number in shard)


class Pictures(fd.IndexedSource):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"image": Image.new("RGB", (9, 8), (index, 0, 0)), "label": index}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen.append(batch["cls"].tolist())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def row(number):
    return {"cls": number}


def stream():
    return map(row, range(30))


def is_odd(sample):
    return sample["cls"] % 2


def numbers(samples):
    return [int(sample["cls"]) for sample in samples]


def write_data(folder):
    """Shards large enough to be cut into parts, and a table."""
    for shard in range(5):
        with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in range(20 * shard, 20 * shard + 20):
                for field, data in [("cls", b"%d" % number), ("bin", bytes(20_000))]:
                    member = tarfile.TarInfo(f"{number}.{field}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    pq.write_table(pa.table({"cls": range(60)}), folder / "rows.parquet", row_group_size=7)


def sources(folder):
    shards, rows = fd.WebDataset(f"{folder}/{{0..4}}.tar"), fd.as_source([row(n) for n in range(200, 240)])
    halves = [fd.WebDataset(f"{folder}/{{{part}}}.tar") for part in ("0..1", "2..4")]
    return {
        "indexed": rows,
        "shards": shards,
        "own shards": Parts(),
        "stream": fd.Stream(stream),
        "table": fd.Table(folder / "rows.parquet"),
        "streamed table": fd.Table(folder / "rows.parquet", stream=True),
        "filtered shards": shards.filter(is_odd),
        "filtered rows": rows.filter(is_odd),
        "split shards": shards.split(0.7, 0.3, seed=1)[0],
        "split rows": rows.split(0.7, 0.3, seed=1)[0],
        "cached shards": shards.cache(),
        "sampled": fd.Sampled(rows, np.arange(1, 41)),
        "mixed shards": fd.Mix(halves),
        "mixed shapes": fd.Mix([shards, rows]),
        "weighted shards": fd.Mix(halves, [1, 2]),
        "weighted rows": fd.Mix([rows, fd.as_source(range(9)).map(row)], [3, 1]),
    }


def loader(source):
    return fd.Loader(source, 5, task=numbers, seed=1, shuffle_window=20, num_workers=0)


def cached_loaders(folder):
    """Their keys name no file, so they are the same on every machine with this version of Python."""
    options = {"batch_size": 4, "num_workers": 0, "cache": folder}
    task = fd.vision.Classification(4, max_side=4)
    return [
        fd.Loader(fd.as_source(range(3)).map(row), **options),
        fd.Loader(Parts().filter(is_odd), **options),
        fd.Loader(Pictures(), task=task, **options),
    ]


def fit(*arguments, checkpoint=None):
    quiet = ["--trainer.enable_checkpointing=false", "--trainer.logger=false", "--trainer.accelerator=cpu"]
    cli = LightningCLI(Model, fd.DataModule, args=[*arguments, *quiet], run=False, save_config_callback=None)
    cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=checkpoint)
    return cli


def store(target, folder):
    target.mkdir(parents=True)
    write_data(folder)
    states = {}
    for name, source in sources(folder).items():
        running = loader(source)
        steps = [(batch, json.dumps(running.state_dict())) for batch in running]
        state = json.loads(steps[STOPPED_AFTER - 1][1])
        states[name] = {"state": state, "to come": [batch for batch, _ in steps[STOPPED_AFTER:]]}
    for each in cached_loaders(target / "caches"):
        list(each)
    shards = {"class_path": "flash_data.WebDataset", "init_args": {"urls": f"{folder}/{{0..4}}.tar"}}
    settings = [f"--data.train={json.dumps(shards)}", "--data.batch_size=8", "--data.num_workers=0"]
    settings += ["--data.shuffle_window=20", "--seed_everything=1", "--trainer.max_epochs=1"]
    stopped = fit(*settings, f"--trainer.max_steps={STOPPED_AFTER}")
    stopped.trainer.save_checkpoint(target / "mid-epoch.ckpt")
    (target / "config.yaml").write_text(stopped.parser.dump(stopped.config).replace(str(folder), "."))
    expected = {"python": sys.version_info[:2], "states": states, "fit": fit(*settings).model.seen}
    (target / "expected.json").write_text(json.dumps(expected) + "\n")
    for lock in target.rglob(".lock*"):
        lock.unlink()


if __name__ == "__main__":
    from tests.releases.store import store

    target, sys.argv = Path(sys.argv[1]).resolve(), sys.argv[:1]
    with tempfile.TemporaryDirectory() as data:
        store(target, Path(data))
