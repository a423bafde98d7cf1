"""Memory for frames, used again once nothing refers to it.

The system clears fresh memory page by page, which for large frames costs a third as much as decoding them.
"""

from __future__ import annotations

import math
import weakref
from collections import deque

import numpy as np

_SMALLEST_BYTES = 8 << 20  # the allocator keeps smaller blocks by itself
_free: deque[np.ndarray] = deque(maxlen=4)  # needs no lock, so a finalizer may add to it at any moment


def empty(shape: tuple[int, ...]) -> np.ndarray:
    """As `np.empty(shape, np.uint8)`."""
    size = math.prod(shape)
    if size < _SMALLEST_BYTES:
        return np.empty(shape, np.uint8)
    block = _take(size)
    # Every view and tensor made from this array keeps it alive, because its own base is not an array.
    lent = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lent, _free.append, block).atexit = False
    return lent.reshape(shape)


def _take(size: int) -> np.ndarray:
    for _ in range(len(_free)):
        try:
            block = _free.popleft()
        except IndexError:
            break
        if len(block) == size:
            return block
        _free.append(block)
    return np.empty(size, np.uint8)


def release() -> None:
    _free.clear()
