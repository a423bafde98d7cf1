"""Tar shards: the cost of each sample when samples are tiny, and reading from a distant server."""

from __future__ import annotations

import atexit
import gzip
import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.case import OURS, Case, Contender, Target
from benchmarks.cases.images import with_map, with_own_collate
from benchmarks.photos import SHARDS, given_or_generated, make_photos, shard_files, write_tar

Epochs = Callable[[], Iterable[int]]

BATCH = 256
SAMPLES_PER_SHARD = 8192
DELAY = 0.05
WEBDATASET = "webdataset"
WITHOUT_C = f"{OURS}, without its C extension"
MANY_SHARDS, PHOTOS_A_SHARD = 64, 32
LOCAL = f"{OURS}, local files"

# Ends when its input closes, and so with the benchmark's process.
_SERVER = """
import sys
from tests.support.servers import FileServer
with FileServer(sys.argv[1], delay=float(sys.argv[2])) as server:
    print(server.url, flush=True)
    sys.stdin.read()
"""


def make_small_samples(folder: Path) -> None:
    noise = random.Random(0)
    (folder / "shards").mkdir()
    for shard in range(SHARDS):
        numbers = range(shard * SAMPLES_PER_SHARD, (shard + 1) * SAMPLES_PER_SHARD)
        samples = ((f"{n:07}", {"bin": noise.randbytes(1024), "cls": b"%d" % (n % 1000)}) for n in numbers)
        write_tar(folder / "shards" / f"shard-{shard:03}.tar", samples)


def _small(folder: Path, cores: int) -> Epochs:
    import flash_data as fd

    loader = fd.Loader(fd.WebDataset(shard_files(folder)), BATCH)
    return lambda: (len(batch["cls"]) for batch in loader)


def _small_without_c(folder: Path, cores: int) -> Epochs:
    from flash_data.codecs.tar import samples

    samples.native_scan = None
    return _small(folder, cores)


def _small_webdataset(folder: Path, cores: int) -> Epochs:
    import numpy as np
    import webdataset
    from torch.utils.data import DataLoader

    def collate(samples: list[dict]) -> dict:
        # By hand, which is cheaper than .decode(); and no tensor, which would cost a piece of shared memory.
        labels = np.array([int(sample["cls"]) for sample in samples])
        return {"cls": labels, "bin": [sample["bin"] for sample in samples]}

    shards = shard_files(folder)
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards), empty_check=False).shuffle(1000)
    loader = DataLoader(samples, BATCH, collate_fn=collate, num_workers=cores, persistent_workers=True)
    return lambda: (len(batch["cls"]) for batch in loader)


def _photos(urls: str | list[str], cores: int) -> Epochs:
    import flash_data as fd

    loader = fd.Loader(fd.WebDataset(urls), 64, task=fd.vision.Classification(224), num_workers=cores)
    return lambda: (len(images) for images, _ in loader)


def _local_photos(folder: Path, cores: int) -> Epochs:
    return _photos(shard_files(folder), cores)


def _cold_photos(folder: Path, cores: int) -> Epochs:
    epoch = _local_photos(folder, cores)

    def cold() -> Iterable[int]:
        for path in shard_files(folder):
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return epoch()

    return cold


def _served(folder: Path, count: int) -> str:
    """The shards' URL on a slow server."""
    server = subprocess.Popen(
        [sys.executable, "-c", _SERVER, folder / "shards", str(DELAY)],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return f"{server.stdout.readline().strip()}/shard-{{000..{count - 1:03}}}.tar"


def _distant_photos(folder: Path, cores: int) -> Epochs:
    return _photos(_served(folder, SHARDS), cores)


def make_many_shards(folder: Path) -> None:
    """Photos with a class and seven boxes each, in `shards/` and compressed in `gzip/`."""
    jpegs = given_or_generated()
    boxes = [[10 * n, 8 * n, 100 + 20 * n, 90 + 15 * n] for n in range(7)]
    objects = json.dumps({"boxes": boxes, "labels": list(range(1, 8))}).encode()
    for layout in ("shards", "gzip"):
        (folder / layout).mkdir()
    for shard in range(MANY_SHARDS):
        numbers = range(shard * PHOTOS_A_SHARD, (shard + 1) * PHOTOS_A_SHARD)
        samples = (
            (f"{n:06}", {"jpg": jpegs[n % len(jpegs)], "cls": b"%d" % (n % 16), "json": objects})
            for n in numbers
        )
        write_tar(path := folder / "shards" / f"shard-{shard:03}.tar", samples)
        (folder / "gzip" / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))


def many_shards_loader(folder: Path, cores: int, work: str, storage: str, executor: str) -> Any:
    import flash_data as fd

    urls = (
        _served(folder, MANY_SHARDS)
        if storage == "HTTP"
        else folder / ("gzip" if storage == "gzip" else "shards")
    )
    task, size = fd.vision.Classification(224), 64
    if work == "detection":
        task, size = fd.vision.Detection(416, crop=False, flip=True, color=False), 16
    return fd.Loader(fd.WebDataset(str(urls)), size, task=task, num_workers=cores, executor=executor)


def _with_executor(executor: str, folder: Path, cores: int) -> Epochs:
    loader = many_shards_loader(folder, cores, "classification", "local", executor)
    return lambda: (len(images) for images, _ in loader)


def _with_own_step(make_loader: Callable[[Path, int], Any], folder: Path, cores: int) -> Epochs:
    loader = make_loader(folder, cores)
    return lambda: (len(images) for images, _ in loader)


CASES = [
    Case(
        "small-samples",
        "1 KB samples from tar shards",
        "small-samples",
        make_small_samples,
        [
            Contender(OURS, _small),
            Contender(WITHOUT_C, _small_without_c),
            Contender(WEBDATASET, _small_webdataset),
        ],
        [Target(WEBDATASET, 20)],
        note=f"1,024 bytes and a label a sample, shuffled, in batches of {BATCH}. The shards are ustar, "
        "which webdataset reads fastest; it has a worker process for each core and collates there.",
    ),
    Case(
        "executors",
        "Threads against processes",
        "many-shards",
        make_many_shards,
        [
            Contender(OURS, partial(_with_executor, "thread")),
            Contender(f"{OURS}, processes", partial(_with_executor, "process")),
            Contender(f"{OURS}, own collate", partial(_with_own_step, with_own_collate)),
            Contender(f"{OURS}, own map", partial(_with_own_step, with_map)),
        ],
        [Target(OURS, 0.9, f"{OURS}, own collate"), Target(OURS, 0.9, f"{OURS}, own map")],
        note=f"The work of the classification case, on {MANY_SHARDS} shards of {PHOTOS_A_SHARD} photos with "
        "JSON boxes. An epoch lasts under a second. The first row is on threads, and the last two have "
        "[a step of your own](#a-step-of-your-own).",
        takes_photos=True,
    ),
    Case(
        "remote",
        "Shards behind 50 ms of latency",
        "photos",
        make_photos,
        [Contender(OURS, _distant_photos), Contender(LOCAL, _local_photos)],
        [Target(LOCAL, 0.8)],
        note="The classification case over HTTP. The server runs on the same cores and waits 50 ms before it "
        "answers each request; its bandwidth is not limited. Every epoch downloads all shards again.",
    ),
    Case(
        "cold",
        "Shards that are not in the page cache",
        "photos",
        make_photos,
        [Contender(OURS, _cold_photos)],
        note="The classification case, with the shards dropped from the page cache before every epoch. "
        "The disk is a virtual machine's, whose host may have a cache of its own.",
    ),
]
