"""What importing flash_data adds to importing Lightning."""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Iterator

from benchmarks.report import duration
from benchmarks.runner import Runner
from benchmarks.studies.study import Check, Findings, Study

_LIMIT = 0.3
_LIGHTNING = "import pytorch_lightning"
_OTHER_LIGHTNING = "import lightning.pytorch"
_BARE = "import flash_data"
# Names are imported on first use, so the bare import alone would say little.
_IN_USE = "import flash_data as fd; fd.DataModule; fd.WebDataset; fd.vision.Detection"


def _seconds_to_run(code: str) -> float:
    start = time.perf_counter()
    exec(code, {})
    return time.perf_counter() - start


def time_imports(runs: int) -> Iterator[dict[str, float]]:
    seconds = {code: _seconds_to_run(code) for code in (_LIGHTNING, _OTHER_LIGHTNING)}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as fresh_processes:
        for code in (_BARE, _IN_USE):
            seconds[code] = statistics.median(
                fresh_processes.map(_seconds_to_run, [code] * runs, chunksize=1)
            )
    yield seconds


def _measure(runner: Runner) -> Findings:
    with runner.job("imports", f"{__name__}:time_imports", runs=runner.runs + 2) as job:
        turn = job.turn(runner.timeout)
    rows = [[f"`{code}`", duration(seconds)] for code, seconds in turn.value.items()]
    added = turn.value[_IN_USE]
    check = Check("added to Lightning's import", duration(added), f"under {duration(_LIMIT)}", added < _LIMIT)
    return Findings(["statement", "time"], rows, [turn], [check])


STUDY = Study(
    "imports",
    "Import time",
    "Each of ours runs in a fresh process that has imported both Lightning packages. Where both are "
    "installed, `fd.DataModule` imports both, so a program that uses only one pays for the other too.",
    _measure,
)
