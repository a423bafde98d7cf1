"""Where batches are made: on the calling thread, on threads, or in processes."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import pickle
import queue
import signal
import statistics
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, wait
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from flash_data.loading.plan.steps import Job
from flash_data.loading.run.transport import Channel
from flash_data.loading.run.work import BatchMaker, BatchResult
from flash_data.support import buffers, host

T = TypeVar("T")
Pending = Future[BatchResult] | Callable[[], BatchResult]  # a function is run when its result is asked for
JOIN_SECONDS = 5.0
_PATIENCE_AT_CLOSE = 0.5
_MOST_WORKERS = 16
_SPARE_A_CORE_ABOVE = 4
_QUICK_SECONDS = 0.0005
_TIMINGS_KEPT = 9
_RETRY_EVERY = 16  # decisions
_ORPHAN_CHECK_SECONDS = 1.0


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


def wake_without_preempting() -> None:
    """Linux hands a thread that is woken the waker's core, and the waker is often the training thread.

    The batch policy turns that off for the calling thread, and leaves its share of the CPU as it is.
    """
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _serve_calls(calls: queue.SimpleQueue[Any]) -> None:
    wake_without_preempting()
    _keep_torch_on_this_thread()
    while (call := calls.get()) is not None:
        _run(*call)
        del call


def _run(future: Future[Any], fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(fn(*args))
        except BaseException as error:
            future.set_exception(error)


def _keep_torch_on_this_thread() -> None:
    # Else each worker starts its own OpenMP team. torch.set_num_threads would also change the model's.
    torch.get_num_threads()  # makes torch's first-use setting now, so that it does not undo ours
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).omp_set_num_threads(1)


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

    def __init__(
        self, maker: BatchMaker, count: int, finish: Callable[[BatchResult], BatchResult], adaptive: bool
    ) -> None:
        self._maker, self._finish, self._adaptive = maker, finish, adaptive
        self._threads = Threads(count, "worker")
        self._inline = count == 0
        self._decisions = 0
        self._timings: deque[float] = deque(maxlen=_TIMINGS_KEPT)

    def submit(self, job: Job) -> Pending:
        if self._adaptive and len(self._timings) == _TIMINGS_KEPT:
            timings = self._timings
            self._timings = deque(maxlen=_TIMINGS_KEPT)
            # Threads that wait for each other's GIL make quick batches look slow, so inline is tried again.
            self._decisions += 1
            is_retry = self._decisions % _RETRY_EVERY == 0
            slack_on_threads = 4 if is_retry else 1
            slack = 2 if self._inline else slack_on_threads
            self._inline = statistics.median(timings.copy()) < _QUICK_SECONDS * slack
        return partial(self._make, job) if self._inline else self._threads.submit(self._make, job)

    def abandon(self, pending: Pending) -> None:
        if isinstance(pending, Future):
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


class Processes:
    """Worker processes, for users' Python code. A worker's death is noticed at once, by its closed pipe."""

    def __init__(self, maker: BatchMaker, count: int, finish: Callable[[BatchResult], BatchResult]) -> None:
        self._workers: list[_Worker] = []
        try:
            for _ in range(count):
                self._workers.append(_Worker(maker, finish))
        except BaseException:
            for worker in self._workers:
                worker.discard()
            raise
        for worker in self._workers:  # after every fork, so that none copies a running thread's locks
            worker.start_threads()
        self._turns = itertools.cycle(self._workers)

    def submit(self, job: Job) -> Future[BatchResult]:
        return next(self._turns).submit(job)

    def abandon(self, pending: Pending) -> None:
        """A job that was sent must still be received, or the next job would get its result."""

    def close(self, at_once: bool = False) -> None:
        for worker in self._workers:
            worker.ask_to_stop()
        deadline = time.monotonic() + (0 if at_once else JOIN_SECONDS)
        for worker in self._workers:
            worker.close(deadline)


Executor = InProcess | Processes


class _Worker:
    def __init__(self, maker: BatchMaker, finish: Callable[[BatchResult], BatchResult]) -> None:
        context = host.CONTEXT
        ours, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve_jobs, args=(maker, theirs, os.getpid()), name="flash_data worker", daemon=True
        )
        with host.starting('executor="thread"'):
            self._process.start()
        theirs.close()
        self._channel, self._finish = Channel(ours), finish

    def start_threads(self) -> None:
        self._sender, self._receiver = Threads(1, "send"), Threads(1, "receive")

    def submit(self, job: Job) -> Future[BatchResult]:
        return self._receiver.submit(self._receive, self._sender.submit(self._channel.send, job))

    def ask_to_stop(self) -> None:
        self._sender.submit(self._channel.send, None)

    def close(self, deadline: float) -> None:
        self._process.join(max(0, deadline - time.monotonic()))
        self._process.kill()
        self._process.join()
        join_all([self._sender, self._receiver])
        self._channel.close()
        self._process.close()

    def discard(self) -> None:
        """For a worker whose threads were never started."""
        self._process.kill()
        self._process.join()
        self._channel.close()

    def _receive(self, sent: Future[None]) -> BatchResult:
        try:
            sent.result()
            unpickle = self._channel.receive()
        except (EOFError, ConnectionError):
            raise RuntimeError(self._describe_death()) from None
        result = unpickle()
        if isinstance(result, BaseException):
            raise result
        return self._finish(result)

    def _describe_death(self) -> str:
        self._process.join(1)
        code = self._process.exitcode
        how = f"ended with exit code {code}"
        if code is not None and code < 0:
            how = f"was killed by {signal.Signals(-code).name}"
        advice = "The host may be out of memory: lower num_workers or batch_size."
        if code != -9:
            advice = "Run with num_workers=0 to see the fault in the main process."
        return f"A loader worker (process {self._process.pid}) {how}. {advice}"


def _serve_jobs(maker: BatchMaker, connection: Connection, parent: int) -> None:
    for name in ("SIGINT", "SIGUSR1", "SIGUSR2"):  # Ctrl-C and SLURM's warnings are the parent's to handle
        signal.signal(getattr(signal, name, signal.SIGINT), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    host.end_with_parent(parent, _ORPHAN_CHECK_SECONDS)
    wake_without_preempting()
    torch.set_num_threads(1)
    channel = Channel(connection)
    buffers.make_batches_in(channel.empty)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            unpickle = channel.receive()
            try:
                job = unpickle()
                if job is None:
                    break
                channel.send(maker.make(job))
            except Exception as error:
                channel.send(_portable(error))
    maker.reader.close()


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, or a RuntimeError where it does not survive pickling."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In a loader worker:\n{trace}")
    return error
