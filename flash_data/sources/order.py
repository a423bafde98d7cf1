"""Orders of an indexed source: pure functions from positions in an epoch to indices."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from flash_data.support.randomness import key_of, permutation, permuted

Order = Callable[[np.ndarray], np.ndarray]


def shuffled_order(key: int, size: int) -> Order:
    return lambda positions: permuted(key, size, positions)


def block_order(key: int, size: int, starts: np.ndarray, window: int) -> Order:
    """Blocks in random order; then samples shuffled in consecutive windows, if `window` is above 1."""
    blocks = permutation(key, len(starts))
    lengths = np.diff(starts, append=size)[blocks]
    ends = np.cumsum(lengths)
    shifts = starts[blocks] - (ends - lengths)

    def order(positions: np.ndarray) -> np.ndarray:
        if window > 1:
            numbers, positions = positions // window, positions.copy()
            for number in np.unique(numbers).tolist():
                inside, first = numbers == number, number * window
                length = min(window, size - first)
                positions[inside] = first + permuted(key_of(key, number), length, positions[inside] - first)
        return positions + shifts[np.searchsorted(ends, positions, side="right")]

    return order
