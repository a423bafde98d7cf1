"""Where batches are made: on the calling thread, or on threads."""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, wait
from functools import partial
from typing import Any, TypeVar

import torch

from flash_data.loading.plan.steps import Job
from flash_data.loading.run.work import BatchMaker, BatchResult
from flash_data.support import host, locks

T = TypeVar("T")
Pending = Future[BatchResult] | Callable[[], BatchResult]  # a function is run when its result is asked for
Finish = Callable[[BatchResult], BatchResult]
JOIN_SECONDS = 5.0
_PATIENCE_AT_CLOSE = 0.5
_SPARE_A_CORE_ABOVE = 4
_QUICK_SECONDS = 0.0005
_TIMINGS_KEPT = 9
_RETRY_EVERY = 16  # decisions


class Threads:
    """A pool that, unlike the standard one, cannot keep a stalled program from ending."""

    def __init__(self, count: int, name: str) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=_serve_calls, args=(self._calls,), name=f"flash_data {name}", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, fn: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, fn, args))
        return future


def join_all(pools: Iterable[Threads]) -> None:
    """Let the pools finish their calls and end. A thread that is stuck is left behind."""
    threads = []
    for pool in pools:
        threads += pool._threads
        for _ in pool._threads:
            pool._calls.put(None)
    deadline = time.monotonic() + JOIN_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():  # the garbage collector can run on any thread
            thread.join(max(0, deadline - time.monotonic()))


class ReadWatch:
    """Tells reads that are slow from those that have stalled, and stops them."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._heard, self._is_stopped = timeout, 0.0, False

    def note_progress(self) -> None:
        """A read calls this at each chunk."""
        self._heard = time.monotonic()
        if self._is_stopped:
            raise CancelledError

    def result(self, read: Future[T], subject: Callable[[], str]) -> T:
        began = time.monotonic()
        while not read.done():
            patience = max(began, self._heard) + self._timeout - time.monotonic()
            if patience <= 0:
                raise TimeoutError(
                    f"Reading {subject()} made no progress for {self._timeout:g} s. "
                    "Check the storage, or raise timeout= if it is only slow."
                )
            wait([read], patience)
        return read.result()

    def stop(self, reads: Iterable[Future[Any]], interrupt: Callable[[], None]) -> None:
        """They end at their next chunk, unless the storage keeps them waiting."""
        self._is_stopped = True
        if wait(reads, _PATIENCE_AT_CLOSE).not_done:
            interrupt()


def become_worker() -> None:
    """Keeps the calling thread out of the training thread's way."""
    # Linux hands a thread that is woken the waker's core. The batch policy turns that off, and leaves
    # the thread's share of the CPU as it is.
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Else each worker starts its own OpenMP team. torch.set_num_threads would also change the model's.
    torch.get_num_threads()  # makes torch's first-use setting now, so that it does not undo ours
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).omp_set_num_threads(1)


def _serve_calls(calls: queue.SimpleQueue[Any]) -> None:
    become_worker()
    while (call := calls.get()) is not None:
        _run(*call)
        del call


def _run(future: Future[Any], fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(fn(*args))
        except BaseException as error:
            future.set_exception(error)


def result_of(pending: Pending, timeout: float, subject: Callable[[], str]) -> BatchResult:
    if not isinstance(pending, Future):
        return pending()
    try:
        pending.exception(timeout)  # and not `result`, since the job may raise a TimeoutError of its own
    except TimeoutError:
        raise TimeoutError(
            f"{subject()} not ready after {timeout:g} s. Look for a stalled read or a deadlock in the data "
            "set, or raise timeout= if it is only slow."
        ) from None
    return pending.result()


class InProcess:
    """Makes batches on `count` threads, or with none on the caller's.

    If `adaptive`, batches that cost less than handing them to a thread are made on the caller's as well.
    """

    def __init__(self, count: int, finish: Finish | None, adaptive: bool) -> None:
        self._finish, self._adaptive = finish, adaptive
        self._threads = Threads(count, "worker")
        self._inline = count == 0
        self._decisions = 0
        self._timings: deque[float] = deque(maxlen=_TIMINGS_KEPT)

    def submit(self, maker: BatchMaker, job: Job) -> Pending:
        if self._adaptive and len(self._timings) == _TIMINGS_KEPT:
            timings = self._timings
            self._timings = deque(maxlen=_TIMINGS_KEPT)
            # Threads that wait for each other's GIL make quick batches look slow, so inline is tried again.
            self._decisions += 1
            is_retry = self._decisions % _RETRY_EVERY == 0
            slack_on_threads = 4 if is_retry else 1
            slack = 2 if self._inline else slack_on_threads
            self._inline = statistics.median(timings.copy()) < _QUICK_SECONDS * slack
        make = partial(self._make, maker, job)
        return make if self._inline else self._threads.submit(self._between_forks, make)

    def abandon(self, pending: Pending) -> None:
        if isinstance(pending, Future):
            pending.cancel()

    def close(self, at_once: bool = False) -> None:
        join_all([self._threads])

    def _between_forks(self, make: Callable[[], BatchResult]) -> BatchResult:
        with locks.busy():
            return make()

    def _make(self, maker: BatchMaker, job: Job) -> BatchResult:
        made = maker.make(job)
        self._timings.append(made.seconds)
        return self._finish(made) if self._finish else made


def default_workers(ranks_on_host: int | None = None) -> int:
    """This rank's share of the cores that the process may really use."""
    share = host.cores_of_rank(ranks_on_host)
    return share - (share > _SPARE_A_CORE_ABOVE)
