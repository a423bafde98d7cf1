"""What loading takes from the training process: its CPU time, and the time of a step that needs the GIL."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Iterator
from itertools import chain, product, repeat
from pathlib import Path
from typing import Any

from benchmarks import photos
from benchmarks.cases.shards import many_shards_loader
from benchmarks.catalogue import find_case
from benchmarks.report import duration, megabytes, number
from benchmarks.runner import Runner, warm_page_cache
from benchmarks.studies.study import Check, Findings, Study

_LIMITS = {"classification": 0.03, "detection": 0.05}
_LIMIT_ELSEWHERE = 0.1
_STORAGES = ("local", "gzip", "HTTP")
_EXECUTORS = ("thread", "process")
_LAUNCHES = 3000
_MEMORY_WORKERS = 8


def _folder(runner: Runner) -> str:
    folder = runner.data("shards", find_case("shards", "executors"))
    warm_page_cache(folder)
    return str(folder)


def _children_cpu() -> float:
    """That of the loader's processes, which unlike the server's are forks of this one."""
    import psutil

    own = psutil.Process()
    forks = [child for child in own.children() if child.cmdline() == own.cmdline()]
    ended = os.times()
    return ended.children_user + ended.children_system + sum(sum(child.cpu_times()[:2]) for child in forks)


def cpu_times(folder: str, work: str, storage: str, executor: str, seconds: float) -> Iterator[list[float]]:
    """For whole epochs: the CPU seconds that a sample takes here, and in all."""
    cores = len(os.sched_getaffinity(0))
    with many_shards_loader(Path(folder), cores, work, storage, executor) as loader:
        sum(1 for _ in loader)
        while True:
            own, others, end = time.process_time(), _children_cpu(), time.perf_counter() + seconds
            samples = 0
            while time.perf_counter() < end:
                samples += sum(len(images) for images, _ in loader)
            own = time.process_time() - own
            yield [own / samples, (own + _children_cpu() - others) / samples]


def _measure_share(runner: Runner) -> Findings:
    folder, rows, turns, checks = _folder(runner), [], [], []
    for work, storage in product(_LIMITS, _STORAGES):
        arguments = {"folder": folder, "work": work, "storage": storage, "seconds": runner.seconds}
        with runner.job("share", f"{__name__}:cpu_times", executor="process", **arguments) as job:
            runs = [job.turn(runner.timeout) for _ in range(runner.runs)]
        own, whole = (statistics.median(run.value[at] for run in runs) for at in (0, 1))
        rows.append([work, storage, duration(whole), duration(own), f"{own / whole:.1%}"])
        turns += runs
        limit = _LIMITS[work] if storage == "local" else _LIMIT_ELSEWHERE
        checks.append(Check(f"{work}, {storage}", rows[-1][-1], f"at most {limit:.0%}", own / whole <= limit))
    columns = ["work", "shards", "CPU time a sample", "of which in the training process", "share"]
    return Findings(columns, rows, turns, checks, photos.described())


def _not_running() -> float:
    """Seconds in which this thread has waited for something other than a core."""
    for_a_core = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
    return time.perf_counter() - time.thread_time() - for_a_core / 1e9


def step_losses(folder: str, work: str, executor: str, workers: int, seconds: float) -> Iterator[list[float]]:
    """The seconds a sample that a launching step waits for the GIL, and spends on getting its batch."""
    import torch

    tensor = torch.zeros(8)
    with many_shards_loader(Path(folder), workers, work, "local", executor) as loader:
        batches: Iterator[Any] = chain.from_iterable(repeat(loader))
        start = time.perf_counter()
        count = sum(1 for _ in loader)
        period = 1.25 * (time.perf_counter() - start) / count  # so that the loader keeps up
        while True:
            samples, waited, taking = 0, 0.0, 0.0
            end = time.perf_counter() + seconds
            while time.perf_counter() < end:
                cpu = time.thread_time()
                samples += len(next(batches)[0])
                taking += time.thread_time() - cpu
                before, due = _not_running(), time.perf_counter() + period
                while time.perf_counter() < due:
                    for _ in range(_LAUNCHES):
                        tensor.add_(1)
                waited += _not_running() - before
            yield [waited / samples, taking / samples]


def _measure_launches(runner: Runner) -> Findings:
    folder, rows, turns = _folder(runner), [], []
    for work, workers, executor in product(_LIMITS, (1, 2, _MEMORY_WORKERS), _EXECUTORS):
        arguments = {"folder": folder, "work": work, "workers": workers, "seconds": runner.seconds}
        with runner.job("launches", f"{__name__}:step_losses", executor=executor, **arguments) as job:
            runs = [job.turn(runner.timeout) for _ in range(runner.runs)]
        waited, taking = (statistics.median(run.value[at] for run in runs) for at in (0, 1))
        lost = [duration(max(0, waited)), duration(taking), number(0.1 / (waited + taking))]
        rows.append([work, str(workers), executor, *lost, megabytes(job.peak_memory)])
        turns += runs
    columns = ["work", "workers", "executor", "waiting for the GIL", "taking the batch"]
    return Findings([*columns, "samples/s at which it loses 10%", "peak memory"], rows, turns, [])


SHARE = Study(
    "share",
    "The training process's share",
    'The CPU time of whole epochs with `executor="process"`, on the 64 shards of '
    "[Threads against processes](#threads-against-processes). Classification is in batches of 64, and "
    "detection in batches of 16. The server's time is left out.",
    _measure_share,
)
LAUNCHES = Study(
    "launches",
    "A step that launches small operations",
    "The step launches thousands of tiny torch operations, each of which gives up the GIL and takes it "
    "again, for a quarter longer than the loader needs for a batch. The times are those that it loses for "
    "each sample. Waits for a core are left out, since they depend on the machine. The rate is worked out "
    'from the times. `executor="auto"` takes processes with an accelerator because of these figures.',
    _measure_launches,
)
