"""Uses each kind of source once, on any system. Each new wheel is tested with this.

    python -m tests.portable [CHECK ...]

It needs the extras `episodes`, `mds` and `tfrecord`, and the package `tfrecord`.
"""

import gc
import importlib
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

import flash_data as fd
from tests.foreign.support import write_mds, write_tfrecord
from tests.foreign.write_fixtures import encoded, picture
from tests.support.servers import FileServer
from tests.support.shards import write_shards

COUNTS, ALL = [15, 9], list(range(24))
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def photo(number):
    # A text-mode file on Windows would change these bytes, or end at them.
    return encoded(picture(number % 6), "JPEG") + b"\r\n\x1a" * 9000


def tars(folder, **options):
    return write_shards(folder, COUNTS, lambda n: {"jpg": photo(n), "cls": n}, **options)


def labels(loader, most=None):
    return [label for _, batch in itertools.islice(loader, most) for label in batch.tolist()]


def assert_exact(source, **options):
    """An epoch has each sample once, and so has one that is stopped and resumed."""
    options |= {"device": "cpu"}
    first, second = (fd.Loader(source, 5, task=fd.vision.Classification(8), **options) for _ in range(2))
    with first, second:
        seen = labels(first, 2)
        second.load_state_dict(first.state_dict())
        assert sorted(seen + labels(second)) == ALL, source


def with_process(sample):
    return {**sample, "process": os.getpid(), "jpg": torch.zeros(100_000)}


def rows_of(loader):
    return [
        row for batch in loader for row in zip(batch["cls"].tolist(), batch["process"].tolist(), strict=True)
    ]


@check
def extensions(folder):
    for name in ("_geometry", "_image", "_tar"):
        importlib.import_module(f"flash_data.codecs.{name}")


@check
def shards(folder):
    tars(folder / "tar")
    tars(folder / "gz", compression="gz")
    write_mds(folder / "mds", COUNTS, photo)
    write_tfrecord(folder / "tfrecord", COUNTS, photo)
    braces = str(folder / "tar" / "shard-{000000..000001}.tar")
    with FileServer(folder) as server:
        remote = [f"{server.url}/{name}/" for name in ("tar", "mds", "tfrecord")]
        local = [folder / name for name in ("tar", "gz", "mds", "tfrecord", "t?r/*.tar", "*/index.json")]
        for source in (*local, braces, f"file://{'/' * (os.name == 'nt')}{folder / 'tar'}", *remote):
            assert_exact(source)


@check
def files(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pyarrow import feather

    for number in ALL:
        (folder / "photos" / f"{number:02}").mkdir(parents=True)
        (folder / "photos" / f"{number:02}" / "é.jpg").write_bytes(photo(number))
    table = pa.table({"image": list(map(photo, ALL)), "label": ALL})
    pq.write_table(table, folder / "a.parquet")
    feather.write_feather(table, folder / "a.arrow", "uncompressed")
    fd.pack.DatasetWriter(folder / "pack", num_workers=0, progress=False).from_source(tars(folder / "tar"))
    for name in ("photos", "a.parquet", "a.arrow", "pack"):
        assert_exact(folder / name)


def robot(folder):
    from examples.toy_robot import write_reaching

    write_reaching(folder, episodes=2)
    return fd.episodes.LeRobot(folder, delta_timestamps={"observation.image": [-0.1, 0.0]})


def assert_episodes(source, **options):
    with fd.Loader(source, 16, task=fd.episodes.Policy(), device="cpu", **options) as loader:
        batches = list(loader)
    assert sorted(torch.cat([batch["index"] for batch in batches]).tolist()) == list(range(len(source)))
    assert all(batch["observation.image"].std() > 0 for batch in batches)


@check
def episodes(folder):
    from flash_data.episodes.sources import parquet

    assert_episodes(robot(folder / "in memory"))
    parquet.MEMORY_BYTES = parquet.RESERVED_DISK_BYTES = 0
    assert_episodes(robot(folder / "on disk"))


@check
def workers(folder):
    with fd.Loader(fd.WebDataset(tars(folder)).map(with_process), 5, num_workers=1) as loader:
        numbers, processes = zip(*rows_of(loader), strict=True)
    assert sorted(numbers) == ALL and os.getpid() not in processes


class Shifted:
    shift = 0

    def __call__(self, sample):
        return {"cls": sample["cls"] + self.shift, "process": os.getpid()}


@check
def workers_between_epochs(folder):
    shifted, epochs = Shifted(), []
    with fd.Loader(fd.WebDataset(tars(folder)).map(shifted), 5, num_workers=1) as loader:
        for shifted.shift in (0, 0, 100):
            numbers, processes = zip(*rows_of(loader), strict=True)
            assert sorted(numbers) == [number + shifted.shift for number in ALL]
            epochs.append(set(processes))
    assert epochs[0] == epochs[1] != epochs[2]
    assert_exact(tars(folder), executor="process", num_workers=2)  # two threads in one process


@check
def workers_of_other_sources(folder):
    one = {"executor": "process", "num_workers": 1}
    assert_episodes(robot(folder / "robot"), **one)
    fd.pack.DatasetWriter(folder / "pack", num_workers=2, progress=False).from_source(tars(folder / "tar"))
    mixed = fd.Mix([folder / "pack", write_mds(folder / "mds", COUNTS, photo), folder / "tar"])
    with fd.Loader(mixed.map(as_photo), 5, task=fd.vision.Classification(8), device="cpu", **one) as loader:
        assert sorted(labels(loader)) == sorted(3 * ALL)


def as_photo(sample):
    return {"image": sample.get("x") or sample["jpg"], "label": sample.get("y", sample.get("cls"))}


@check
def caches(folder):
    source = fd.WebDataset(tars(folder / "tar")).map(with_process)
    for place in (None, folder / "cache"):
        with fd.Loader(source.cache(place, key="v1"), 5, num_workers=1, executor="process") as loader:
            # The second epoch has a new worker, and yet the samples that the first one made.
            assert sorted(rows_of(loader)) == sorted(rows_of(loader))
    with FileServer(folder / "tar") as server:
        assert_exact(fd.WebDataset(f"{server.url}/", shard_cache=folder / "copies"))
    assert len(list(folder.glob("copies/*.shard"))) == 2


@check
def training(folder):
    import pytorch_lightning as pl

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(3, 24), []

        def training_step(self, batch):
            self.seen += batch[1].tolist()
            return torch.nn.functional.cross_entropy(self.layer(batch[0].mean((2, 3))), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(saved=None, **limit):
        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        trainer = pl.Trainer(accelerator="cpu", **quiet, **limit)
        trainer.fit(
            model, fd.DataModule(shards, batch_size=5, task=fd.vision.Classification(8)), ckpt_path=saved
        )
        trainer.save_checkpoint(folder / "last.ckpt")

    model, shards = Model(), tars(folder)
    fit(max_steps=2)
    fit(folder / "last.ckpt", max_epochs=1)
    assert sorted(model.seen) == ALL


def main(names):
    for name in names or CHECKS:
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="flash dätä ", ignore_cleanup_errors=True) as folder:
            CHECKS[name](Path(folder))
            gc.collect()
        print(f"{name}: ok ({time.monotonic() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
