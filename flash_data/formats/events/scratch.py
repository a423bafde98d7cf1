"""Memory for a batch's events. Fresh pages cost more than the work done in them, so it is used again."""

from __future__ import annotations

import threading
import weakref

import numpy as np

_SMALLEST = 1 << 18  # the allocator keeps smaller blocks itself
_MOST_KEPT = 64 << 20  # by each thread
_local = threading.local()


def scratch(count: int, dtype: np.dtype | type) -> np.ndarray:
    """Like `np.empty`. Its memory returns to this thread once no array looks at it any more."""
    size = int(count) * np.dtype(dtype).itemsize
    if not _SMALLEST <= size <= _MOST_KEPT // 2:
        return np.empty(count, dtype)
    blocks: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = vars(_local).setdefault("blocks", [])
    fitting = (
        i for i, (block, user) in enumerate(blocks) if size <= len(block) <= 2 * size and user() is None
    )
    found = next(fitting, None)
    block = np.empty(size + size // 8, np.uint8) if found is None else blocks.pop(found)[0]
    # Through a memoryview, so that views of the result keep the result alive, and not only the block.
    array = np.frombuffer(memoryview(block), dtype, count)  # type: ignore[arg-type]
    blocks.append((block, weakref.ref(array)))
    while sum(len(block) for block, _ in blocks) > _MOST_KEPT:
        del blocks[0]
    return array
