"""The arithmetic of the benchmarks: where a run ends, and what runs add up to."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.case import Target

# The share of the machine that other programs may use before a result is marked as disturbed.
BUSY = 0.1


@dataclass(frozen=True)
class Run:
    """`cpu` counts the contender's whole process tree, and `other_cpu` the rest of the machine."""

    samples: int
    seconds: float
    cpu: float
    other_cpu: float = 0.0


def rounds(epoch: Callable[[], Iterable[int]], workers: int) -> Iterator[int]:
    """The samples in each `workers` batches, epoch after epoch.

    Workers finish their batches at about the same time, so a run that ended between two of them would
    hand finished work to the next run.
    """
    while True:
        samples = total = 0
        for number, count in enumerate(epoch(), 1):
            samples += count
            total += count
            if number % workers == 0:
                yield samples
                samples = 0
        if not total:
            raise RuntimeError("An epoch gave no samples.")
        if samples:
            yield samples


def consume(counts: Iterator[int], seconds: float, clock: Callable[[], float] = time.perf_counter) -> int:
    """Add up counts until the time is up."""
    end = clock() + seconds
    samples = 0
    for count in counts:
        samples += count
        if clock() >= end:
            break
    return samples


def summarize(runs: Sequence[Run], machine_cores: int) -> dict[str, Any]:
    rates = [run.samples / run.seconds for run in runs]
    capacity = machine_cores * sum(run.seconds for run in runs)
    return {
        "rate": statistics.median(rates),
        "rates": rates,
        "cpu_per_sample": statistics.median(run.cpu / run.samples for run in runs),
        "busy": sum(run.other_cpu for run in runs) / capacity > BUSY,
    }


def judge(target: Target, contenders: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A target beside the ratio reached. Both `ratio` and `met` are None if either side has no figure."""
    ours, peer = (contenders.get(name, {}).get("rate") for name in (target.ours, target.peer))
    ratio = ours / peer if ours and peer else None
    met = None if ratio is None else ratio >= target.ratio
    return {"ours": target.ours, "peer": target.peer, "target": target.ratio, "ratio": ratio, "met": met}
