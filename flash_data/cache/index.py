"""One process's view of a cache's index: where each id's entry is. Later rows replace earlier ones."""

from __future__ import annotations

import numpy as np

from flash_data.support.randomness import hashed

ID, OFFSET, SIZE, LAYOUT, CRC, CHECK = range(6)
ROW_BYTES = 48
UNCHECKED, GOOD, DAMAGED = range(3)
NOT_A_SAMPLE = np.uint64(1 << 63)  # this bit of an id marks a shard's table of contents
_MERGE_FROM = 1024


def row_checks(rows: np.ndarray) -> np.ndarray:
    check = hashed(0, rows[:, ID])
    for column in (OFFSET, SIZE, LAYOUT, CRC):
        check = hashed(check, rows[:, column])
    return check


class Index:
    """Most ids are in a sorted array, for batched look-ups; the newest wait in a dict. Not thread-safe."""

    def __init__(self) -> None:
        self.rows = np.zeros((1, 6), "<u8")  # row 0 stands for every missing id
        self.states = np.full(1, DAMAGED, np.uint8)
        self._used = 1
        self._ids = np.full(1, 2**64 - 1, np.uint64)
        self._numbers = np.zeros(1, np.int64)
        self._recent: dict[int, int] = {}
        self._recent_tables: set[int] = set()

    def __len__(self) -> int:
        """The number of samples."""
        return int(self._ids.searchsorted(NOT_A_SAMPLE)) + len(self._recent) - len(self._recent_tables)

    def add(self, rows: np.ndarray, state: int) -> None:
        first, end = self._used, self._used + len(rows)
        if end > len(self.rows):
            spare = end + end // 2 - len(self.rows)
            self.rows = np.concatenate([self.rows, np.zeros((spare, 6), "<u8")])
            self.states = np.concatenate([self.states, np.zeros(spare, np.uint8)])
        self.rows[first:end], self.states[first:end], self._used = rows, state, end
        ids, numbers = rows[:, ID], np.arange(first, end)
        places = self._ids.searchsorted(ids)
        known = self._ids[places] == ids
        self._numbers[places[known]] = numbers[known]
        ids, numbers = ids[~known], numbers[~known]
        if len(self._recent) + len(ids) < max(_MERGE_FROM, len(self._ids) // 8):
            self._recent_tables.update(ids[ids >= NOT_A_SAMPLE].tolist())
            self._recent.update(zip(ids.tolist(), numbers.tolist(), strict=True))
        else:
            self._merge(ids, numbers)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Row numbers; 0 where the id is missing."""
        places = self._ids.searchsorted(ids)
        numbers = self._numbers[places] * (self._ids[places] == ids)
        if self._recent and not numbers.all():
            missing = np.flatnonzero(numbers == 0)
            numbers[missing] = [self._recent.get(wanted, 0) for wanted in ids[missing].tolist()]
        return numbers

    def distrust(self) -> None:
        """Have every entry checked again before its next use."""
        self.states[1:] = UNCHECKED

    def _merge(self, ids: np.ndarray, numbers: np.ndarray) -> None:
        ids = np.concatenate([self._ids, np.fromiter(self._recent, np.uint64), ids])
        numbers = np.concatenate([self._numbers, np.fromiter(self._recent.values(), np.int64), numbers])
        order = np.argsort(ids, kind="stable")
        ids = ids[order]
        last = np.append(ids[1:] != ids[:-1], True)
        self._ids, self._numbers = ids[last], numbers[order][last]
        self._recent, self._recent_tables = {}, set()
