"""How long the GIL is held for each sample, which caps what any number of threads can reach."""

from __future__ import annotations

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
from benchmarks.studies.study import Findings, Study, photos_of

_TICK = 0.0005
_LOADERS = {
    "deit-recipe": partial(recipe_loader, deit_recipe),
    "classification": classification_loader,
    "detection": detection_loader,
    "detection-augmented": partial(detection_loader, full=True),
}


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
    for name, folder in folders.items():
        loader = _LOADERS[name](Path(folder), workers)
        counts = rounds(lambda loader=loader: (len(images) for images, _ in loader), workers)
        consume(counts, seconds / 4)
        cpu, start = time.process_time(), time.perf_counter()
        with GilProbe() as probe:
            samples = consume(counts, seconds)
        figures = [
            probe.share * (time.perf_counter() - start) / samples,
            (time.process_time() - cpu) / samples,
        ]
        counts.close()
        loader.close()
        yield figures


def _measure(runner: Runner) -> Findings:
    folders = {name: str(photos_of(runner, name)) for name in _LOADERS}
    with runner.job("gil", f"{__name__}:probe_loaders", folders=folders, seconds=1.5 * runner.seconds) as job:
        turns = [job.turn(runner.timeout) for _ in folders]
    rows = []
    for name, turn in zip(folders, turns, strict=True):
        gil, cpu = turn.value
        ceiling = [number(1 / gil), f"{cpu / gil:.0f}"] if gil else ["none seen", ""]
        rows.append([name, duration(cpu), duration(gil), *ceiling])
    columns = [
        "case",
        "CPU time a sample",
        "of which with the GIL",
        "ceiling, samples/s",
        "cores to reach it",
    ]
    return Findings(columns, rows, turns)


STUDY = Study(
    "gil",
    "Time holding the GIL",
    "A probe thread looks 2,000 times a second whether the GIL is taken, by a worker, a reader or the "
    "thread that receives the batches. One process cannot pass one sample per that time, however many cores "
    "it has. The ceiling is worked out, not measured, and contention slows threads down well before it.",
    _measure,
)
