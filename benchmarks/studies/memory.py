"""Whether memory depends on the size of the data."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases.images import classification_loader
from benchmarks.photos import shard_files, tenfold_shards
from benchmarks.report import megabytes
from benchmarks.runner import Runner
from benchmarks.studies.study import Check, Findings, Study, photos_of

_LIMIT = 0.15


def one_epoch(folder: str, layout: str) -> Iterator[int]:
    loader = classification_loader(Path(folder), len(os.sched_getaffinity(0)), layout=layout)
    yield sum(len(images) for images, _ in loader)


def _measure(runner: Runner) -> Findings:
    folder = photos_of(runner, "classification")
    rows, turns, peaks = [], [], []
    for layout in ("shards", tenfold_shards(folder)):
        with runner.job(
            f"memory {layout}", f"{__name__}:one_epoch", folder=str(folder), layout=layout
        ) as job:
            turns.append(job.turn(5 * runner.timeout))
        peaks.append(job.peak_memory)
        size = sum(map(os.path.getsize, shard_files(folder, layout)))
        rows.append([megabytes(size), f"{turns[-1].value:,}", megabytes(peaks[-1])])
    growth = peaks[1] / peaks[0] - 1
    check = Check("peak memory at 10x the data", f"{growth:+.1%}", f"within {_LIMIT:.0%}", growth <= _LIMIT)
    return Findings(["shards", "samples", "peak memory"], rows, turns, [check])


STUDY = Study(
    "memory",
    "Memory",
    "One whole epoch of the classification case, on its shards and on ten hard links to each of them.",
    _measure,
)
