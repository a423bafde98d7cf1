"""A pool of threads that, unlike the standard one, cannot keep a stalled program from ending."""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import torch

JOIN_SECONDS = 5.0


class Threads:
    def __init__(self, count: int, name: str) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=_serve, args=(self._calls,), name=f"flash_data {name}", daemon=True)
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


def wake_without_preempting() -> None:
    """Linux hands a thread that is woken the waker's core, and the waker is often the training thread.

    The batch policy turns that off for the calling thread, and leaves its share of the CPU as it is.
    """
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _serve(calls: queue.SimpleQueue[Any]) -> None:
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
