"""Locks between threads and between processes, and all that must happen around a fork."""

from __future__ import annotations

import errno
import gc
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

import filelock

T = TypeVar("T")
_POLL_SECONDS = 0.001
_QUIET_SECONDS = 5.0  # a thread that takes longer may be stuck
CAN_FORK = hasattr(os, "fork")
_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_wanted_during_forks: weakref.WeakSet[Lock] = weakref.WeakSet()
_held_during_fork: list[Any] = []
_reformatters: list[Any] = []
_inherited: list[Any] = []  # never freed
_forks = 0


def after_fork(owner: T, reset: Callable[[T], None]) -> None:
    """Call `reset(owner)` in each process that is forked while the owner lives."""
    _resets[owner] = reset


def forks() -> int:
    """A number that changes, in both processes, with every fork."""
    return _forks


class Lock:
    """A reentrant lock that is free in a forked process, where the thread that held it does not exist.

    Args:
        during_forks: Make forks wait for it, so that none copies what it guards half changed.
    """

    def __init__(self, *, during_forks: bool = False) -> None:
        self._renew()
        after_fork(self, Lock._renew)
        if during_forks:
            with _forking:
                _wanted_during_forks.add(self)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_forking = Lock()


class Claim:
    """A file's lock, which keeps out other threads and processes. It ends with this process at the latest."""

    def __init__(self, path: str | os.PathLike[str], mode: int = 0o600) -> None:
        self.descriptor: int | None = os.open(path, os.O_RDWR | os.O_CREAT, mode)
        after_fork(self, Claim._forget)

    def take(self, seconds: float = math.inf) -> bool:
        """False if another has kept it for so long."""
        assert self.descriptor is not None
        deadline = time.monotonic() + seconds
        while not filelock.lock_descriptor(self.descriptor, blocking=False):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def release(self) -> None:
        if self.descriptor is not None:
            with suppress(OSError):  # it was not held
                filelock.unlock_descriptor(self.descriptor)

    def close(self) -> None:
        self.release()  # closing is not enough while a new fork shares the descriptor
        self._forget()

    def _forget(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


@contextmanager
def claimed(path: str | os.PathLike[str], seconds: float = math.inf) -> Iterator[None]:
    """Raises OSError if another has kept the lock for `seconds`."""
    with closing(Claim(path)) as claim:
        if not claim.take(seconds):
            raise OSError(errno.EBUSY, "another process keeps it locked")
        yield


@contextmanager
def locked_file(descriptor: int) -> Iterator[None]:
    """POSIX's lock, which unlike a Claim keeps apart processes that share a descriptor, but no threads."""
    import fcntl

    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN)


class _Work:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.busy: set[int] = set()
        self.starting = 0


_work = _Work()
after_fork(_work, _Work.__init__)


@contextmanager
def busy() -> Iterator[None]:
    """Around a thread's work, in which any library may hold a lock. Processes are started between such."""
    with _work.changed:
        _work.changed.wait_for(lambda: not _work.starting)
        _work.busy.add(threading.get_ident())
    try:
        yield
    finally:
        with _work.changed:
            _work.busy.discard(threading.get_ident())
            _work.changed.notify_all()


@contextmanager
def quiet() -> Iterator[None]:
    """Around the start of processes."""
    with _work.changed:
        _work.starting += 1
        _work.changed.wait_for(lambda: _work.busy <= {threading.get_ident()}, _QUIET_SECONDS)
    try:
        yield
    finally:
        with _work.changed:
            _work.starting -= 1
            _work.changed.notify_all()


def _before_fork() -> None:
    global _forks
    _forks += 1
    _forking.__enter__()
    _held_during_fork[:] = filter(None, [_compiler_lock(), *_wanted_during_forks])
    for lock in _held_during_fork:
        lock.__enter__()
    # A fork frees what other threads own, and each of PyAV's would wait for threads that were not forked.
    _reformatters[:] = _values_in(_pyav_locals())


def _compiler_lock() -> Any:
    return getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)


def _pyav_locals() -> Any:
    """Where PyAV keeps a colour converter for each thread."""
    return getattr(sys.modules.get("av.video.frame"), "_thread_local", None)


def _values_in(holder: object) -> list[Any]:
    """Those of all threads, which a threading.local keeps in dicts."""
    parts = gc.get_referents(holder)
    return [each for part in parts for each in (_values_in(part) if type(part) is dict else [part])]


def _in_parent() -> None:
    global _forks
    _forks += 1  # again, for what other threads have begun since `_before_fork`
    while _held_during_fork:
        _held_during_fork.pop().__exit__(None, None, None)
    _reformatters.clear()
    _forking.__exit__()


def _in_child() -> None:
    global _forks
    # Finalising the parent's garbage, such as DALI's or PyAV's, would join threads that were not forked.
    gc.freeze()
    _forks += 1
    if (compiling := _compiler_lock()) in _held_during_fork:
        compiling.release()
    _held_during_fork.clear()
    if (pyav := _pyav_locals()) is not None:
        vars(pyav).clear()
    _inherited.extend(_reformatters)
    for owner, reset in list(_resets.items()):
        reset(owner)


if CAN_FORK:
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
