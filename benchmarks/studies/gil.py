"""How long the GIL is held for each sample, which caps what any number of threads can reach."""

from __future__ import annotations

import itertools
import os
import resource
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.cases.images import classification_loader, detection_loader
from benchmarks.cases.recipes import recipe_loader
from benchmarks.figures import consume, rounds
from benchmarks.recipes import deit_recipe
from benchmarks.report import duration, number
from benchmarks.runner import Runner
from benchmarks.studies.study import Check, Findings, Study, photos_of

_TICK = 0.0005
_LOADERS = {
    "deit-recipe": partial(recipe_loader, deit_recipe),
    "classification": classification_loader,
    "detection": detection_loader,
    "detection-augmented": partial(detection_loader, full=True),
}
_TITLES = [
    "DeiT's recipe",
    "classification: crop and flip",
    "detection: resize and flip",
    "detection: crop and colour",
]
_LIMITS = {"deit-recipe": 20e-6, "detection-augmented": 30e-6}
_LARGER = 4  # times the batch size, which shows how much of the time is spent once a batch


class GilProbe:
    """Samples the share of time for which other threads hold the GIL.

    A thread that wakes from a sleep and finds the GIL taken blocks a second time, which the kernel counts.
    """

    def __init__(self) -> None:
        self._held = self._ticks = 0
        self._stopping = False
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> GilProbe:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self._thread.join()

    @property
    def share(self) -> float:
        return self._held / self._ticks

    def _watch(self) -> None:
        while not self._stopping:
            blocks = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            start = time.perf_counter()
            time.sleep(_TICK)
            # A long wait stands for all the ticks that it made the probe miss.
            ticks = max(1, int((time.perf_counter() - start) / _TICK))
            if resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - blocks > 1:
                self._held += ticks
            self._ticks += ticks


def probe_loaders(folders: dict[str, str], seconds: float) -> Iterator[list[float]]:
    """For each loader, the seconds of GIL and of CPU that a sample takes."""
    workers = max(1, len(os.sched_getaffinity(0)) - 1)  # the probe needs a core, to wake on time
    for (name, folder), times in itertools.product(folders.items(), (1, _LARGER)):
        loader = _LOADERS[name](Path(folder), workers)
        loader.batch_size *= times
        counts = rounds(lambda loader=loader: (len(images) for images, _ in loader), workers)
        consume(counts, seconds / 4)
        cpu, start = time.process_time(), time.perf_counter()
        with GilProbe() as probe:
            samples = consume(counts, seconds)
        figures = [
            probe.share * (time.perf_counter() - start) / samples,
            (time.process_time() - cpu) / samples,
            loader.batch_size,
        ]
        counts.close()
        loader.close()
        yield figures


def _measure(runner: Runner) -> Findings:
    folders = {name: str(photos_of(runner, name)) for name in _LOADERS}
    with runner.job("gil", f"{__name__}:probe_loaders", folders=folders, seconds=1.5 * runner.seconds) as job:
        turns = [job.turn(runner.timeout) for _ in range(2 * len(folders))]
    rows, checks = [], []
    for row, turn in enumerate(turns):
        (gil, cpu, batch_size), title, limit = (
            turn.value,
            _TITLES[row // 2],
            _LIMITS.get(list(folders)[row // 2]),
        )
        ceiling = [number(1 / gil), f"{cpu / gil:.0f}"] if gil else ["none seen", ""]
        rows.append([title, str(batch_size), duration(cpu), duration(gil), *ceiling])
        if limit and row % 2 == 0:
            checks.append(Check(title, duration(gil), f"at most {duration(limit)}", gil <= limit))
    columns = [
        "case",
        "batch size",
        "CPU time a sample",
        "of which with the GIL",
        "ceiling, samples/s",
        "cores to reach it",
    ]
    return Findings(columns, rows, turns, checks)


STUDY = Study(
    "gil",
    "Time holding the GIL",
    "A probe thread looks 2,000 times a second whether the GIL is taken, by a worker, a reader or the "
    "thread that receives the batches. One process cannot pass one sample per that time, however many cores "
    "it has. The ceiling is worked out, not measured, and contention slows threads down well before it.",
    _measure,
)
