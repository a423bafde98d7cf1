"""Memory for large arrays, used again once nothing refers to it.

The system clears fresh memory page by page, which can cost more than the work that is done in it.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

_SMALLEST_BYTES = 1 << 18  # the allocator keeps smaller blocks by itself
_MOST_KEPT_BYTES = 256 << 20
_ALWAYS_KEPT = 4  # blocks, however large
_MOST_KEPT = 64
_local = threading.local()
_free: dict[int, np.ndarray] = {}  # each use is atomic, so a finalizer may add to it at any moment


def empty(shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """As `np.empty`."""
    count = math.prod(shape) if isinstance(shape, tuple) else int(shape)
    size = count * np.dtype(dtype).itemsize
    if size < _SMALLEST_BYTES:
        return np.empty(shape, dtype)
    return lent(_take(size), _give_back, dtype, count).reshape(shape)


def for_batch(shape: tuple[int, ...]) -> np.ndarray:
    """uint8 for a batch's largest array. In a worker process, it is memory that the main one shares."""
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
