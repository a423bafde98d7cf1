"""What a caption file for each of many shards costs: time, bytes read and memory."""

from __future__ import annotations

import json
import os
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases.images import BATCH, SIZE
from benchmarks.photos import labelled_files, shard_files, write_tar
from benchmarks.report import megabytes, number
from benchmarks.runner import Runner
from benchmarks.studies.study import Check, Findings, Study, photos_of

_SHARDS, _PHOTOS = 1000, 128  # a shard is then cut into parts
_LAYOUT = "captioned"
_SPEED, _READS = 0.9, 1.1
_PLAIN, _LOCAL, _REMOTE = "no join", "local caption files", "caption files over HTTP"


def _write(folder: Path) -> Path:
    """Links to one shard, each with captions of its own."""
    place, noise = folder / _LAYOUT, random.Random(0)
    if (place / f"{_SHARDS - 1:04}.jsonl").exists():
        return place
    place.mkdir(exist_ok=True)
    photos = enumerate(labelled_files(folder)[:_PHOTOS])
    samples = {f"{n:06}": {"jpg": file.read_bytes(), "cls": b"%d" % label} for n, (file, label) in photos}
    write_tar(place / "0000.tar", samples.items())
    for shard in range(_SHARDS):
        if not (link := place / f"{shard:04}.tar").exists():
            link.hardlink_to(place / "0000.tar")
        keys = noise.sample(list(samples), _PHOTOS)
        rows = ({"key": key, "caption": noise.randbytes(100).hex(), "score": noise.random()} for key in keys)
        link.with_suffix(".jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return place


def first_epoch(folder: str, sides: str | None) -> Iterator[float]:
    import flash_data as fd

    task, source = fd.vision.Classification(SIZE), fd.WebDataset(shard_files(Path(folder), _LAYOUT))
    start = time.perf_counter()
    if sides is not None:
        source = source.join(f"{sides}/{{stem}}.jsonl", on="key")
    with fd.Loader(source, BATCH, task=task, num_workers=len(os.sched_getaffinity(0))) as loader:
        rate = sum(len(images) for images, _ in loader) / (time.perf_counter() - start)
    yield rate


def _measure(runner: Runner) -> Findings:
    from tests.support.servers import FileServer

    folder = photos_of(runner, "classification")
    place = _write(folder)
    with FileServer(place) as server:
        ways = {_PLAIN: None, _LOCAL: str(place), _REMOTE: server.url}
        turns, peaks = {name: [] for name in ways}, dict.fromkeys(ways, 0)
        for run in range(runner.runs):
            for name in list(ways)[:: -1 if run % 2 else 1]:
                arguments = {"folder": str(folder), "sides": ways[name]}
                with runner.job(f"join {name}", f"{__name__}:first_epoch", **arguments) as job:
                    turns[name].append(job.turn(5 * runner.timeout))
                peaks[name] = max(peaks[name], job.peak_memory)
    reads = sum(server.sent) / runner.runs / sum(map(os.path.getsize, place.glob("*.jsonl")))
    rates = {name: statistics.median(turn.value for turn in own) for name, own in turns.items()}
    seconds = {name: statistics.median(turn.cpu for turn in own) for name, own in turns.items()}
    rows = [[name, number(rates[name]), f"{seconds[name]:.1f}", megabytes(peaks[name])] for name in ways]
    speed = rates[_LOCAL] / rates[_PLAIN]
    checks = [
        Check("speed with a join, against none", f"{speed:.2f}x", f"at least {_SPEED}x", speed >= _SPEED),
        Check("bytes read of the caption files", f"{reads:.2f}x", f"at most {_READS}x", reads <= _READS),
    ]
    every = [turn for own in turns.values() for turn in own]
    return Findings(["side", "samples/s", "CPU seconds", "peak memory"], rows, every, checks)


STUDY = Study(
    "join",
    "A caption file for each shard",
    f"A fresh process runs one epoch of the classification task on {_SHARDS:,} shards of {_PHOTOS} photos, "
    "which are hard links to one. Each has its own JSON Lines file of captions and scores, in a random "
    "order. The join is on the clock. The bytes are counted by the server, which is on loopback.",
    _measure,
)
