"""One rank's lanes, which fill their next windows on threads."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from flash_data.loading.plan.progress import ShardAssignment, Window, lane_shares
from flash_data.loading.run.lane import Lane, Quota, ids_of
from flash_data.loading.run.threads import Threads, join_all
from flash_data.support.counters import count

_FIRST_SHARE_OF_BYTES = 8
_DOUBLINGS = 20
_PATIENCE_AT_CLOSE = 0.5


class LaneReader:
    """
    Args:
        weights: Each lane's share of a window. Lanes with more to read get more, so that all end together.
        threads: How many threads share the lanes; None gives each lane its own.
    """

    def __init__(
        self,
        lanes: list[Lane],
        weights: list[int],
        layout: ShardAssignment,
        *,
        batch: int,
        shuffled: bool,
        threads: int | None,
        timeout: float,
    ) -> None:
        self._lanes, self._layout, self._shuffled, self._timeout = lanes, layout, shuffled, timeout
        self._weights, self._least = weights, 2 * batch
        busy = [number for number, lane in enumerate(lanes) if lane.active]
        pools = min(len(busy), threads or len(busy))
        self._groups = {Threads(1, "read"): busy[number::pools] for number in range(pools)}
        self._quotas: list[Quota] = []
        self._windows = [Window()] * len(lanes)
        self._filling: list[Future[float]] = []

    def start_round(self, number: int) -> None:
        """Begin to read a round's window. The first are small, so that training starts soon."""
        growth = 1 << min(number, _DOUBLINGS)
        records = self._layout.records if self._shuffled else min(self._layout.records, self._least * growth)
        size = min(self._layout.bytes, self._layout.bytes * growth // _FIRST_SHARE_OF_BYTES)
        shards = growth * self._layout.first_shards
        total = sum(w for w, lane in zip(self._weights, self._lanes, strict=True) if lane.active) or 1
        self._quotas = [
            Quota(-(-self._least * w // total), -(-records * w // total), -(-size * w // total), shards)
            for w in self._weights
        ]
        self._start_filling()

    def windows(self, least: int = 0) -> list[Window]:
        """Wait for the window, and widen it until it has two batches, and `least` records, or all."""
        least = max(least, self._least)
        while True:
            for numbers, future in zip(self._groups.values(), self._filling, strict=True):
                self._wait(numbers, future)
            windows = list(self._windows)
            counts = [sum(window.runs) for window in windows if not window.exhausted]
            dry = sum(sum(window.runs) for window in windows if window.exhausted)
            if not counts or dry + sum(counts) >= least:
                return windows
            each = -(-(least - dry) // len(counts))
            self._quotas = [quota._replace(least=each) for quota in self._quotas]
            self._start_filling()

    def take(self, given: int, windows: list[Window]) -> tuple[list[Any], np.ndarray]:
        """The round's records, lane after lane, and their ids."""
        records: list[Any] = []
        runs: list[tuple[int, int]] = []
        for lane, share, window in zip(self._lanes, lane_shares(given, windows), windows, strict=True):
            lane.take(share, window, records, runs)
        return records, ids_of(runs)

    def spread(self, windows: list[Window], count: int) -> list[Any]:
        """Up to `count` records from all over a stream's window, with the first and the last."""
        size = sum(windows[0].runs)
        places = np.linspace(0, size - 1, min(size, count), dtype=int)
        return [self._lanes[0].peek(place) for place in places.tolist()]

    def close(self, interrupt: Callable[[], None]) -> None:
        for lane in self._lanes:
            lane.stopped = True
        groups = self._groups.items()
        closing = [threads.submit(self._close_lanes, numbers) for threads, numbers in groups]
        if wait(closing, _PATIENCE_AT_CLOSE).not_done:
            interrupt()
        join_all(self._groups)

    def _close_lanes(self, numbers: list[int]) -> None:
        for number in numbers:
            self._lanes[number].close()

    def _start_filling(self) -> None:
        now = time.monotonic()
        for number, lane in enumerate(self._lanes):
            lane.last_progress = now
            if not lane.active:
                self._windows[number] = lane.fill(self._quotas[number])
        self._filling = [threads.submit(self._fill, numbers) for threads, numbers in self._groups.items()]

    def _fill(self, numbers: list[int]) -> float:
        start = time.perf_counter()
        for number in numbers:
            if not self._lanes[number].stopped:
                self._windows[number] = self._lanes[number].fill(self._quotas[number])
        return time.perf_counter() - start

    def _wait(self, numbers: list[int], future: Future[float]) -> None:
        while not future.done():
            lane = max((self._lanes[number] for number in numbers), key=lambda lane: lane.last_progress)
            patience = lane.last_progress + self._timeout - time.monotonic()
            if patience <= 0:
                raise TimeoutError(
                    f"Reading {lane.reading} made no progress for {self._timeout:g} s. "
                    "Check the storage, or raise timeout= if it is only slow."
                )
            wait([future], patience)
        count("read", future.result())
