"""A whole first epoch, start-up included, with the shards in the page cache and without."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases.recipes import CASES
from benchmarks.catalogue import find_case
from benchmarks.photos import PHOTO_COUNT, described, shard_files
from benchmarks.report import number
from benchmarks.runner import Runner, warm_page_cache
from benchmarks.studies.study import Findings, Study, photos_of

_RUNS = 3


def first_epoch(case: str, folder: str, cold: bool) -> Iterator[float]:
    import timm.data  # noqa: F401  A training script has imported it, and torchvision, in any case.

    warm_page_cache(Path(folder) / "shards")
    for path in shard_files(Path(folder)) if cold else ():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    samples = sum(
        find_case("recipes", case).contenders[0].build(Path(folder), len(os.sched_getaffinity(0)))()
    )
    yield samples / (time.perf_counter() - start)


def _measure(runner: Runner) -> Findings:
    rows, turns = [], []
    for case in CASES:
        folder, rates = str(photos_of(runner, case.name)), {False: [], True: []}
        for cold in (False, True) * min(_RUNS, runner.runs):
            with runner.job(
                "first epoch", f"{__name__}:first_epoch", case=case.name, folder=folder, cold=cold
            ) as job:
                turns.append(job.turn(runner.timeout))
            rates[cold].append(turns[-1].value)
        rows.append([case.title, *(number(statistics.median(found)) for found in rates.values())])
    columns = ["recipe", "first epoch, samples/s", "the same with a cold page cache"]
    return Findings(columns, rows, turns, remark=described())


STUDY = Study(
    "first-epoch",
    "The first epoch, and a cold page cache",
    f"A fresh process makes the loader and runs one epoch of {PHOTO_COUNT:,} samples, all on the clock. "
    "For the cold figure the shards are first dropped from the page cache. The disk is a virtual machine's, "
    "whose host may have a cache of its own.",
    _measure,
)
