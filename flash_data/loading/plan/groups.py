"""Orders that put samples with close keys into one batch. Pure functions.

An order is saved with the position, so a resume needs neither the keys nor the function that gave them.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Sequence

import numpy as np

from flash_data.support.randomness import permutation


def grouped_order(keys: np.ndarray, sizes: Sequence[int], shuffle: int | None) -> np.ndarray:
    """Cut at these sizes, it gives batches that are each a run of the sorted keys.

    Args:
        keys: NaN where a sample is damaged.
        shuffle: Decides which step gets which run. With None they ascend.
    """
    known = ~np.isnan(keys)
    keys = keys.copy()
    keys[~known] = np.resize(keys[known], (~known).sum())  # or they would make up a batch of their own
    steps = np.arange(len(sizes)) if shuffle is None else permutation(shuffle, len(sizes))
    step_of_each = steps.repeat(np.array(sizes, np.int64)[steps])
    return keys.argsort(kind="stable")[step_of_each.argsort(kind="stable")]


def packed(order: np.ndarray) -> str:
    return base64.b64encode(
        zlib.compress(order.astype("<u4").view(np.uint8).reshape(-1, 4).T.tobytes())
    ).decode()


def unpacked(text: str) -> np.ndarray:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(4, -1)
    return planes.T.copy().view("<u4")[:, 0].astype(np.int64)
