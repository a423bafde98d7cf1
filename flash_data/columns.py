"""A batch of dict samples, kept by column."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any


class Columns(Sequence[dict[str, Any]]):
    """What a source returns when it gathers by column. Rows are only made if someone asks for them.

    Each column is a NumPy array or tensor whose first axis is the batch, or a list. The arrays must be
    fresh and writable, because they become the batch without a copy.
    """

    def __init__(self, columns: dict[str, Any], length: int) -> None:
        self.columns = columns
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> dict[str, Any]:  # type: ignore[override]
        if not -self._length <= row < self._length:
            raise IndexError(row)
        return {name: column[row] for name, column in self.columns.items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[row] for row in range(self._length))
