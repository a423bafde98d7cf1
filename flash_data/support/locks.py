"""Locks between threads and between processes, and all that must happen around a fork."""

from __future__ import annotations

import errno
import gc
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from flash_data.support import windows_locks

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

T = TypeVar("T")
Mode = Literal["exclusive", "shared", "none"]
_POLL_SECONDS = 0.001
CAN_FORK = hasattr(os, "fork")
_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_wanted_during_forks: weakref.WeakSet[Lock] = weakref.WeakSet()
_held_during_fork: list[Lock] = []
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


def lock_byte(descriptor: int, byte: int, mode: Mode, *, wait: bool = True) -> bool:
    """Set this process's POSIX lock on one byte of a file. False if it would have had to wait."""
    if fcntl is None:
        return windows_locks.set_lock(descriptor, byte, mode, wait)
    modes = {"exclusive": fcntl.LOCK_EX, "shared": fcntl.LOCK_SH, "none": fcntl.LOCK_UN}
    try:
        fcntl.lockf(descriptor, modes[mode] | (0 if wait else fcntl.LOCK_NB), 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextmanager
def locked_file(descriptor: int, seconds: float | None = None) -> Iterator[None]:
    """Keeps out other processes, also those that share the descriptor, but not other threads.

    Raises:
        OSError: Another process has kept the lock for `seconds`.
    """
    deadline = time.monotonic() + (seconds or 0)
    while not lock_byte(descriptor, 0, "exclusive", wait=seconds is None):
        if time.monotonic() > deadline:
            raise OSError(errno.EBUSY, "another process keeps it locked")
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        lock_byte(descriptor, 0, "none")


def claim_file(descriptor: int, *, wait: bool = True) -> None:
    """Keeps out all who have opened the file themselves, other threads too, until it is closed.

    Raises:
        BlockingIOError: It is claimed already, and `wait` is False.
    """
    if fcntl is not None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    elif not lock_byte(descriptor, 0, "exclusive", wait=wait):
        raise BlockingIOError(errno.EAGAIN, "another keeps it locked")


@contextmanager
def claimed_file(descriptor: int) -> Iterator[None]:
    claim_file(descriptor)
    try:
        yield
    finally:
        if fcntl is None:
            lock_byte(descriptor, 0, "none")
        else:  # closing is not enough if a fork shares the descriptor
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def _before_fork() -> None:
    global _forks
    _forks += 1
    _forking.__enter__()
    _held_during_fork[:] = _wanted_during_forks
    for lock in _held_during_fork:
        lock.__enter__()


def _in_parent() -> None:
    global _forks
    _forks += 1  # again, for what other threads have begun since `_before_fork`
    while _held_during_fork:
        _held_during_fork.pop().__exit__()
    _forking.__exit__()


def _in_child() -> None:
    global _forks
    # Finalising the parent's garbage, such as DALI's or PyAV's, would join threads that were not forked.
    gc.freeze()
    _forks += 1
    _held_during_fork.clear()
    for owner, reset in list(_resets.items()):
        reset(owner)


if CAN_FORK:
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
