"""Figures that code deep inside a worker reports with the batch it is making."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

_local = threading.local()


def count(name: str, amount: float = 1) -> None:
    """Add to a figure of the current batch, such as "cache_hits" or "cache_misses"."""
    figures = getattr(_local, "figures", None)
    if figures is not None:
        figures[name] += amount


class timed:
    """Counts the seconds spent in a stage: "read", "decode", "augment", "collate" or "copy".

    The time of a stage inside another counts for the inner one alone.
    """

    __slots__ = ("_outer", "_stage", "_start")

    def __init__(self, stage: str) -> None:
        self._stage = stage

    def __enter__(self) -> None:
        self._outer, _local.stage = getattr(_local, "stage", None), self._stage
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        seconds, _local.stage = time.perf_counter() - self._start, self._outer
        count(self._stage, seconds)
        if self._outer is not None:
            count(self._outer, -seconds)


@contextmanager
def collecting() -> Iterator[dict[str, float]]:
    """Gather what this thread counts."""
    outer = getattr(_local, "figures", None)
    _local.figures = figures = defaultdict[str, float](float)
    try:
        yield figures
    finally:
        _local.figures = outer
