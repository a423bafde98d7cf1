"""Batch: the samples of one step, by column."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from flash_data.core.columns import Boxes, Movable, Picture, offsets_of
from flash_data.core.placement import Placement
from flash_data.errors import DataError
from flash_data.support.randomness import only_rows


class Batch(Sequence[dict[str, Any]]):
    """Named columns for a whole step. Sources make it, ops change it, and Tasks lay it out.

    It is also a sequence of samples, which are dicts. They are only made if someone asks for them.

    Args:
        columns: For each name a list, or an array or tensor whose first axis is the batch. Arrays must be
            fresh and writable, because they reach the model without a copy.
        length: The number of samples.
        roles: What the columns are, by name. A Task sets them, by the source's Info or else by the usual
            names. A column with the role "per_box" loses its values when their box is dropped.
        pending: Geometry that ops have drawn, and that the columns do not show yet.

    Attributes:
        columns: As given. Do not change it: other batches may share it.
    """

    def __init__(
        self,
        columns: dict[str, Any],
        length: int,
        *,
        roles: Mapping[str, str] | None = None,
        pending: Placement | None = None,
    ) -> None:
        self.columns, self.roles, self.pending = columns, roles or {}, pending
        self._length = length

    @classmethod
    def of(cls, samples: Sequence[Mapping[str, Any]], roles: Mapping[str, str] | None = None) -> Batch:
        """A Batch with a list for each field of these samples, or with another Batch's columns.

        Raises:
            DataError: A sample lacks a field that has a role.
        """
        if isinstance(samples, Batch):
            columns = samples.columns
        else:
            if not all(isinstance(sample, Mapping) for sample in samples):
                raise TypeError("A Batch is made of dicts. Use .map() to name the parts of each sample.")
            names = dict.fromkeys(name for sample in samples for name in sample)
            columns = {name: [sample.get(name) for sample in samples] for name in names}
        for name, role in (roles or {}).items():
            values = columns.get(name, [None])
            if isinstance(values, list) and any(value is None for value in values):
                raise DataError(f"the sample has no {name!r}, its {role}", fix="add that field with .map()")
        return cls(columns, len(samples), roles=roles)

    def names(self, role: str) -> list[str]:
        """Those of the columns that have this role."""
        return [name for name in self.columns if self.roles.get(name) == role]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> dict[str, Any]:  # type: ignore[override]
        row = range(self._length)[row]
        return {name: column[row] for name, column in self.columns.items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        columns = self.columns.items()
        return ({name: column[row] for name, column in columns} for row in range(self._length))

    def changed(self, **columns: Any) -> Batch:
        """A Batch with these columns added or replaced. None removes one. Images are [C, H, W] tensors."""
        for name, new in columns.items():
            if isinstance(new, list) and isinstance(old := self.columns.get(name), Picture):
                columns[name] = old.holding(new)
        merged = {name: column for name, column in (self.columns | columns).items() if column is not None}
        return Batch(merged, self._length, roles=self.roles, pending=self.pending)

    def placement(self) -> Placement:
        """What is pending, or else the pictures as they are.

        Raises:
            TypeError: No column holds images, frames or events.
        """
        if self.pending is not None:
            return self.pending
        for column in self.columns.values():
            if isinstance(column, Picture):
                return Placement.whole(column.sizes())
        raise TypeError(f"There is no picture to move among the columns {list(self.columns)}.")

    def placed(self, placement: Placement) -> Batch:
        """A Batch with this geometry pending. It must have been made from `placement()`."""
        return Batch(self.columns, self._length, roles=self.roles, pending=placement)

    def settled(self) -> Batch:
        """A Batch whose images are decoded, and whose columns have all been moved as was pending."""
        movable = {name: column for name, column in self.columns.items() if isinstance(column, Movable)}
        if self.pending is None and not any(column.is_lazy for column in movable.values()):
            return self
        placement = self.placement()
        moved = {name: column.moved(placement) for name, column in movable.items()}
        batch = Batch(self.columns | moved, self._length, roles=self.roles)
        return batch.without_empty_boxes()

    def repeated(self, times: int) -> Batch:
        """All its samples so many times over."""
        columns = {
            name: column.repeated(times) if isinstance(column, Picture) else list(column) * times
            for name, column in self.columns.items()
        }
        return Batch(columns, self._length * times, roles=self.roles)

    def boxes(self) -> Boxes | None:
        """Its column of boxes, if it has one."""
        return next((column for column in self.columns.values() if isinstance(column, Boxes)), None)

    def without_empty_boxes(self) -> Batch:
        """A Batch with only the boxes that have an area."""
        boxes = self.boxes()
        return self if boxes is None else self.keeping_boxes(boxes.have_area())

    def keeping_boxes(self, keep: np.ndarray) -> Batch:
        """A Batch with only these of all its boxes, and with the labels and flags that belong to them."""
        boxes = self.boxes()
        if boxes is None or np.count_nonzero(keep) == len(keep):
            return self
        offsets = offsets_of(keep)[boxes.offsets]
        kept = {
            name: replace(column, values=column.values[keep], offsets=offsets)
            for name, column in self.columns.items()
            if column is boxes or self.roles.get(name) == "per_box"
        }
        return self.changed(**kept)


def gathered(owners: np.ndarray, load: Callable[[int, np.ndarray], Sequence[Any]]) -> Sequence[Any]:
    """Load each owner's rows of a batch with `load(owner, rows)`, and put them back in order."""
    numbers = np.unique(owners).tolist()
    rows = [np.flatnonzero(owners == number) for number in numbers]
    parts: list[Any] = []
    for number, mine in zip(numbers, rows, strict=True):
        with only_rows(mine, len(owners)):
            parts.append(load(number, mine))
    if len(parts) < 2:
        return parts[0] if parts else []
    back = np.concatenate(rows).argsort()
    if all(isinstance(part, Batch) and part.columns.keys() == parts[0].columns.keys() for part in parts):
        columns = {name: _joined([part.columns[name] for part in parts], back) for name in parts[0].columns}
        return Batch(columns, len(owners))
    return _joined(parts, back)


def _joined(parts: list[Any], back: np.ndarray) -> Any:
    first = parts[0]
    if isinstance(first, np.ndarray | torch.Tensor) and all(
        type(part) is type(first) and part.shape[1:] == first.shape[1:] for part in parts
    ):
        return (np.concatenate(parts) if isinstance(first, np.ndarray) else torch.cat(parts))[back]
    items = [item for part in parts for item in part]
    return [items[row] for row in back.tolist()]
