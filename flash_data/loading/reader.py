"""One rank's lanes, each filling its next window on a thread of its own."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from flash_data.counters import count
from flash_data.loading.lane import Lane, Quota
from flash_data.loading.progress import Layout, Window, lane_shares
from flash_data.loading.threads import Threads, join_all

_FIRST_SHARE_OF_BYTES = 8
_DOUBLINGS = 20
_PATIENCE_AT_CLOSE = 0.5


class Reader:
    def __init__(self, lanes: list[Lane], layout: Layout, batch: int, shuffled: bool, timeout: float) -> None:
        self._lanes, self._layout, self._shuffled, self._timeout = lanes, layout, shuffled, timeout
        self._least = 2 * batch
        self._threads = {lane: Threads(1, "read") for lane in lanes if lane.active}
        self._quota = Quota(0, 0, 0, 0)
        self._filling: list[Future[tuple[Window, float]]] = []

    def start_round(self, number: int) -> None:
        """Begin to read a round's window. The first are small, so that training starts soon."""
        growth = 1 << min(number, _DOUBLINGS)
        records = self._layout.records if self._shuffled else min(self._layout.records, self._least * growth)
        size = min(self._layout.bytes, self._layout.bytes * growth // _FIRST_SHARE_OF_BYTES)
        active = max(1, sum(lane.active for lane in self._lanes))
        self._quota = Quota(-(-self._least // active), -(-records // active), -(-size // active), growth)
        self._start_filling()

    def windows(self, least: int = 0) -> list[Window]:
        """Wait for the window, and widen it until it has two batches, and `least` records, or all."""
        least = max(least, self._least)
        while True:
            windows = [self._result(*pair) for pair in zip(self._lanes, self._filling, strict=True)]
            counts = [sum(window.runs) for window in windows if not window.exhausted]
            dry = sum(sum(window.runs) for window in windows if window.exhausted)
            if not counts or dry + sum(counts) >= least:
                return windows
            self._quota = self._quota._replace(least=-(-(least - dry) // len(counts)))
            self._start_filling()

    def take(self, given: int, windows: list[Window]) -> tuple[list[Any], np.ndarray]:
        records: list[Any] = []
        ids = [np.empty(0, np.int64)]
        for lane, share, window in zip(self._lanes, lane_shares(given, windows), windows, strict=True):
            lane_records, lane_ids = lane.take(share, window)
            records += lane_records
            ids += lane_ids
        return records, np.concatenate(ids)

    def ends(self, windows: list[Window]) -> list[Any]:
        """The first and last record of a stream's window."""
        size = sum(windows[0].runs)
        return [self._lanes[0].peek(0), self._lanes[0].peek(size - 1)] if size else []

    def close(self, interrupt: Callable[[], None]) -> None:
        for lane in self._lanes:
            lane.stopped = True
        closing = [threads.submit(lane.close) for lane, threads in self._threads.items()]
        if wait(closing, _PATIENCE_AT_CLOSE).not_done:
            interrupt()
        join_all(self._threads.values())

    def _start_filling(self) -> None:
        self._filling = []
        for lane in self._lanes:
            lane.last_progress = time.monotonic()
            if lane.active:
                self._filling.append(self._threads[lane].submit(_timed_fill, lane, self._quota))
            else:
                self._filling.append(Future())
                self._filling[-1].set_result(_timed_fill(lane, self._quota))

    def _result(self, lane: Lane, future: Future[tuple[Window, float]]) -> Window:
        while not future.done():
            patience = lane.last_progress + self._timeout - time.monotonic()
            if patience <= 0:
                raise TimeoutError(
                    f"Reading {lane.reading} made no progress for {self._timeout:g} s. "
                    "Check the storage, or raise timeout= if it is only slow."
                )
            wait([future], patience)
        window, seconds = future.result()
        count("read", seconds)
        return window


def _timed_fill(lane: Lane, quota: Quota) -> tuple[Window, float]:
    start = time.perf_counter()
    return lane.fill(quota), time.perf_counter() - start
