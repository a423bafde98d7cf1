"""Memory that is used again: that of large arrays once nothing refers to them, and recent values.

The system clears fresh memory page by page, which can cost more than the work that is done in it.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import DTypeLike

from flash_data.support import locks

_SMALLEST_BYTES = 1 << 18  # the allocator keeps smaller blocks by itself
_MOST_KEPT_BYTES = 256 << 20
_ALWAYS_KEPT = 4  # blocks, however large
_MOST_KEPT = 64
_local = threading.local()
_free: dict[int, np.ndarray] = {}  # each use is atomic, so a finalizer may add to it at any moment
T = TypeVar("T")


def empty(shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """As `np.empty`."""
    count = math.prod(shape) if isinstance(shape, tuple) else int(shape)
    size = count * np.dtype(dtype).itemsize
    if size < _SMALLEST_BYTES:
        return np.empty(shape, dtype)
    return lent(_take(size), _give_back, dtype, count).reshape(shape)


def for_batch(shape: tuple[int, ...]) -> np.ndarray:
    """uint8 for a batch's large arrays. In a worker process, it is memory that the main one shares."""
    allocate = getattr(_local, "allocate", None)
    return empty(shape) if allocate is None else allocate(math.prod(shape)).reshape(shape)


def make_batches_in(allocate: Callable[[int], np.ndarray]) -> None:
    """Set where `for_batch` gets its bytes on this thread."""
    _local.allocate = allocate


def lent(
    block: np.ndarray, when_unused: Callable[[np.ndarray], None], dtype: DTypeLike = np.uint8, count: int = -1
) -> np.ndarray:
    """A flat view of the block. Once it and every view and tensor of it are gone, the function is called."""
    # Views refer to this array and not to the block, because its own base is not an array.
    array = np.frombuffer(block.data, dtype, count)
    weakref.finalize(array, when_unused, block).atexit = False
    return array


def release() -> None:
    _free.clear()


def _take(size: int) -> np.ndarray:
    for key, block in reversed(_free.copy().items()):  # the latest may still be in the processor's cache
        if size <= len(block) <= 2 * size and _free.pop(key, None) is not None:
            return block
    return np.empty(size + size // 8, np.uint8)


def _give_back(block: np.ndarray) -> None:
    _free[id(block)] = block
    kept = _free.copy()
    total = sum(map(len, kept.values()))
    for age, (key, old) in enumerate(kept.items()):
        left = len(kept) - age
        if left <= _ALWAYS_KEPT or (left <= _MOST_KEPT and total <= _MOST_KEPT_BYTES):
            break
        _free.pop(key, None)
        total -= len(old)


class Recent(Generic[T]):
    """The values used last, within a budget. Threads that miss the same key make its value once."""

    def __init__(self, budget: int, weigh: Callable[[T], int]) -> None:
        self.budget = budget
        # One value is kept even if it is larger than the budget.
        self._values = LRUCache[Hashable, T](budget, lambda value: min(weigh(value), budget))
        self._restart()
        locks.after_fork(self, Recent._restart)

    def _restart(self) -> None:
        """Through a copy, since a thread that was not forked may have been changing the old one."""
        old, self._values = self._values, LRUCache(self.budget, self._values.getsizeof)
        self._values.update(old)
        self._lock = threading.Condition()
        once = cached(self._values, key=lambda key, make: key, condition=self._lock)
        self.get: Callable[[Hashable, Callable[[], T]], T] = once(lambda key, make: make())

    def find(self, key: Hashable) -> T | None:
        with self._lock:
            return self._values.get(key)

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
