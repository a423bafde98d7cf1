"""Worker processes, for users' Python code. A worker's death is noticed at once, by its closed pipe."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import signal
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

import torch

from flash_data.loading.plan.steps import Job
from flash_data.loading.run.threads import JOIN_SECONDS, Threads, join_all, wake_without_preempting
from flash_data.loading.run.transport import Channel
from flash_data.loading.run.work import BatchMaker, BatchResult
from flash_data.support import buffers, children

_ORPHAN_CHECK_SECONDS = 1.0


class Processes:
    def __init__(self, maker: BatchMaker, count: int, finish: Callable[[BatchResult], BatchResult]) -> None:
        self._workers = [_Worker(maker, finish) for _ in range(count)]
        for worker in self._workers:  # after every fork, so that none copies a running thread's locks
            worker.start_threads()
        self._turns = itertools.cycle(self._workers)

    def submit(self, job: Job) -> Future[BatchResult]:
        return next(self._turns).submit(job)

    def abandon(self, pending: Any) -> None:
        """A job that was sent must still be received, or the next job would get its result."""

    def close(self, at_once: bool = False) -> None:
        for worker in self._workers:
            worker.ask_to_stop()
        deadline = time.monotonic() + (0 if at_once else JOIN_SECONDS)
        for worker in self._workers:
            worker.close(deadline)


class _Worker:
    def __init__(self, maker: BatchMaker, finish: Callable[[BatchResult], BatchResult]) -> None:
        context = children.CONTEXT
        ours, theirs = context.Pipe()
        self._process = context.Process(
            target=_work, args=(maker, theirs, os.getpid()), name="flash_data worker", daemon=True
        )
        with children.starting('executor="thread"'):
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


def _work(maker: BatchMaker, connection: Connection, parent: int) -> None:
    for name in ("SIGINT", "SIGUSR1", "SIGUSR2"):  # Ctrl-C and SLURM's warnings are the parent's to handle
        signal.signal(getattr(signal, name, signal.SIGINT), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    children.end_with_parent(parent, _ORPHAN_CHECK_SECONDS)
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
