"""Columns that are more than an array or a list: ragged values, and those that move with the picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from flash_data.core.placement import Placement


class Movable:
    """A column whose values lie in the picture, and so follow its Placement.

    Attributes:
        is_lazy: It has to be moved before its values can be read, if only by the identity.
    """

    is_lazy = False

    def moved(self, placement: Placement) -> Self:
        raise NotImplementedError


class Picture(Movable):
    """The column that gives each sample its width and height."""

    def sizes(self) -> np.ndarray:
        """[B, 2]."""
        raise NotImplementedError


def offsets_of(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


@dataclass
class Ragged:
    """All samples' values end to end. Sample i has those from `offsets[i]` to `offsets[i + 1]`."""

    values: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, sample: int) -> np.ndarray:
        return self.values[self.offsets[sample] : self.offsets[sample + 1]]

    def counts(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def owners(self) -> np.ndarray:
        """Each value's sample."""
        return np.arange(len(self)).repeat(self.counts())


class Boxes(Ragged, Movable):
    """float32 [N, 4], xyxy."""

    def moved(self, placement: Placement) -> Self:
        """The boxes around the moved corners, clipped. One whose centre has left the view gets no area."""
        owners = self.owners()
        turned = placement.turn is not None
        corners = (
            self.values[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] if turned else self.values.reshape(-1, 2, 2)
        )
        points, view = placement.to_canvas(corners, owners), placement.view[owners]
        points.sort(1)
        ends = points[:, :: points.shape[1] - 1]
        centres = (ends[:, 0] + ends[:, 1]) / 2
        inside = (centres > view[:, 0]) & (centres < view[:, 1])
        clipped = np.minimum(np.maximum(ends, view[:, :1]), view[:, 1:]) * inside[:, None]
        return replace(self, values=clipped.astype(np.float32).reshape(-1, 4))

    def have_area(self) -> np.ndarray:
        return (self.values[:, 2] > self.values[:, 0]) & (self.values[:, 3] > self.values[:, 1])


@dataclass
class Origin(Movable):
    """The way back from each sample's pixels to those of its original. A turn is not undone.

    Attributes:
        mapping: [B, 4], the x and y scale, then the x and y offset.
        size: int64 [B, 2], the original's width and height, where that is known.
    """

    mapping: np.ndarray
    size: np.ndarray | None

    @classmethod
    def unmoved(cls, count: int, size: np.ndarray | None) -> Origin:
        mapping = np.zeros((count, 4))
        mapping[:, :2] = 1
        return cls(mapping, size)

    def __getitem__(self, sample: int) -> np.ndarray:
        return self.mapping[sample]

    def moved(self, placement: Placement) -> Self:
        known = self.mapping.astype(np.float32)  # as a cache holds it, so that a cache changes no batch
        scale, shift = known[:, :2], known[:, 2:]
        mapping = np.concatenate([scale * placement.scale, scale * placement.shift + shift], 1)
        return replace(self, mapping=mapping)
