"""A batch of dict samples, kept by column."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch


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


def gathered(owners: np.ndarray, load: Callable[[int, np.ndarray], Sequence[Any]]) -> Sequence[Any]:
    """Load each owner's rows of a batch with `load(owner, rows)`, and put them back in order."""
    numbers = np.unique(owners).tolist()
    rows = [np.flatnonzero(owners == number) for number in numbers]
    parts: list[Any] = [load(number, mine) for number, mine in zip(numbers, rows, strict=True)]
    if len(parts) < 2:
        return parts[0] if parts else []
    back = np.concatenate(rows).argsort()
    if all(isinstance(part, Columns) and part.columns.keys() == parts[0].columns.keys() for part in parts):
        columns = {name: _joined([part.columns[name] for part in parts], back) for name in parts[0].columns}
        return Columns(columns, len(owners))
    return _joined(parts, back)


def _joined(parts: list[Any], back: np.ndarray) -> Any:
    first = parts[0]
    if isinstance(first, np.ndarray | torch.Tensor) and all(
        type(part) is type(first) and part.shape[1:] == first.shape[1:] for part in parts
    ):
        return (np.concatenate(parts) if isinstance(first, np.ndarray) else torch.cat(parts))[back]
    items = [item for part in parts for item in part]
    return [items[row] for row in back.tolist()]
