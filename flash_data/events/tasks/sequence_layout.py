"""Lays the slices of a step of `Sequences` out as B rows of L, with padding where there is none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.columns import Origin, Ragged, offsets_of
from flash_data.events.columns import Frames
from flash_data.loading.plan.rows import Seat

T = TypeVar("T")


def is_sequence_batch(batch: object) -> bool:
    return isinstance(batch, Mapping) and "is_first" in batch


class SequenceLayout:
    """Which sample has which of the B * L places. Samples come in the order of their places."""

    def __init__(self, seats: Sequence[Seat]) -> None:
        self._shape = rows, length = seats[0].rows, seats[0].length
        self._seated = np.array([seat.row >= 0 for seat in seats])
        self._places = np.array([seat.row * length + seat.column for seat in seats])[self._seated]
        self._is_full = len(self._places) == rows * length
        self._by_row = {seat.row: seat for seat in seats}

    def padded(self, batch: Batch) -> Batch:
        """A Batch with a sample at every place."""
        if self._is_full:
            return batch
        columns = {name: self._column(column) for name, column in batch.columns.items()}
        return Batch(columns, self._shape[0] * self._shape[1], roles=batch.roles)

    def spread(self, values: np.ndarray, fill: int | tuple[int, ...]) -> np.ndarray:
        """The samples' values at their places."""
        out = np.zeros((self._shape[0] * self._shape[1], *values.shape[1:]), values.dtype)
        if fill:
            out[...] = fill
        out[self._places] = values if self._seated.all() else values[self._seated]
        return out

    def in_rows(self, values: torch.Tensor) -> torch.Tensor:
        return values.unflatten(0, self._shape)

    def lists(self, items: Sequence[T]) -> list[list[T]]:
        return [list(items[start : start + self._shape[1]]) for start in range(0, len(items), self._shape[1])]

    def marks(self, batch: Batch) -> dict[str, Any]:
        """What a batch says of its rows and places, from the Batch before padding."""
        seats = [self._by_row.get(row) for row in range(self._shape[0])]
        starts = np.asarray(batch.columns.get("start", np.full(len(batch), -1)), np.int64)
        marks = {
            "is_first": torch.tensor([seat is None or seat.is_first for seat in seats], device="cpu"),
            "is_pad": self.in_rows(torch.from_numpy(self.spread(np.zeros(len(batch), bool), True))),
            "start": self.in_rows(torch.from_numpy(self.spread(starts, -1))),
            "recording": [seat.recording if seat else "" for seat in seats],
        }
        return marks | (
            {"key": self.lists(self._column(batch.columns["key"]))} if "key" in batch.columns else {}
        )

    def _spread_frames(self, frames: Frames) -> np.ndarray:
        room, places = frames.room, self._shape[0] * self._shape[1]
        if (
            room is None
            or len(room) != places
            or not np.may_share_memory(room, frames.values)
            or not self._seated.all()
        ):
            return self.spread(frames.values, 0)
        for sample in np.flatnonzero(self._places != np.arange(len(frames)))[::-1]:
            room[self._places[sample]] = room[sample]
        room[np.setdiff1d(np.arange(places), self._places)] = 0
        return room

    def _column(self, column: Any) -> Any:
        if isinstance(column, Frames):
            lengths = None if column.lengths is None else self.spread(column.lengths, 0)
            return replace(column, values=self._spread_frames(column), lengths=lengths)
        if isinstance(column, Ragged):
            values = column.values[self._seated[column.owners()]]
            return replace(column, values=values, offsets=offsets_of(self.spread(column.counts(), 0)))
        if isinstance(column, Origin):
            sizes = None if column.size is None else self.spread(column.size, 0)
            return replace(column, mapping=self.spread(column.mapping, (1, 1, 0, 0)), size=sizes)
        items = [None] * (self._shape[0] * self._shape[1])
        for place, sample in zip(self._places.tolist(), np.flatnonzero(self._seated).tolist(), strict=True):
            items[place] = column[sample]
        return items
