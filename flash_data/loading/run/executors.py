"""Where batches are made: on the calling thread, on threads, or in processes."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from flash_data.loading.plan.steps import Job
from flash_data.loading.run.threads import Threads, join_all
from flash_data.loading.run.work import BatchMaker, BatchResult
from flash_data.support import host

_MOST_WORKERS = 16
_SPARE_A_CORE_ABOVE = 4
_QUICK_SECONDS = 0.0005
_TIMINGS_KEPT = 9
_RETRY_EVERY = 16  # decisions


class Pending(Protocol):
    def exception(self, timeout: float | None = None) -> BaseException | None: ...
    def result(self) -> BatchResult: ...


class Executor(Protocol):
    def submit(self, job: Job) -> Pending: ...
    def abandon(self, pending: Any) -> None: ...
    def close(self, at_once: bool = False) -> None: ...


class _Deferred:
    """A job that runs when its result is asked for."""

    def __init__(self, make: Callable[[Job], BatchResult], job: Job) -> None:
        self._make, self._job = make, job

    def exception(self, timeout: float | None = None) -> None:
        return None

    def result(self) -> BatchResult:
        return self._make(self._job)

    def cancel(self) -> None:
        pass


class InProcess:
    """Makes batches on `count` threads, or with none on the caller's.

    If `adaptive`, batches that cost less than handing them to a thread are made on the caller's as well.
    """

    def __init__(
        self, maker: BatchMaker, count: int, finish: Callable[[BatchResult], BatchResult], adaptive: bool
    ) -> None:
        self._maker, self._finish, self._adaptive = maker, finish, adaptive
        self._threads = Threads(count, "worker")
        self._inline, self._decisions = count == 0, 0
        self._timings: deque[float] = deque(maxlen=_TIMINGS_KEPT)

    def submit(self, job: Job) -> Pending:
        if self._adaptive and len(self._timings) == _TIMINGS_KEPT:
            timings, self._timings = self._timings, deque(maxlen=_TIMINGS_KEPT)
            # Threads that wait for each other's GIL make quick batches look slow, so inline is tried again.
            self._decisions += 1
            slack = 2 if self._inline else 1 if self._decisions % _RETRY_EVERY else 4
            self._inline = statistics.median(timings.copy()) < _QUICK_SECONDS * slack
        return _Deferred(self._make, job) if self._inline else self._threads.submit(self._make, job)

    def abandon(self, pending: Any) -> None:
        pending.cancel()

    def close(self, at_once: bool = False) -> None:
        join_all([self._threads])

    def _make(self, job: Job) -> BatchResult:
        made = self._maker.make(job)
        self._timings.append(made.seconds)
        return self._finish(made)


def default_workers(ranks_on_host: int | None = None) -> int:
    """This rank's share of the cores that the process may really use."""
    share = host.cores_of_rank(ranks_on_host)
    return min(_MOST_WORKERS, share - (share > _SPARE_A_CORE_ABOVE))
