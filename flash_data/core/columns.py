"""Columns that are more than an array or a list: ragged values, and those that move with the picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np

from flash_data.core.placement import Placement, as_doubles, native

CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]  # of an xyxy box, in order round it
_ROUNDING = 1e-3
_SLANT = 1e-4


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

    def holding(self, values: list[Any]) -> Picture:
        """A column of this kind with these values, which are as indexing it gives them."""
        raise NotImplementedError

    def repeated(self, times: int) -> Self:
        """All the pictures, so many times over."""
        raise NotImplementedError


def offsets_of(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    if isinstance(counts, list):  # cumsum would hand over the GIL
        return np.fromiter(accumulate(counts, initial=0), np.int64, len(counts) + 1)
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

    def picked(self, samples: np.ndarray) -> Self:
        """The values of these samples, which may repeat."""
        counts = self.counts()[samples]
        offsets = offsets_of(counts)
        rows = np.arange(offsets[-1]) + (self.offsets[samples] - offsets[:-1]).repeat(counts)
        return replace(self, values=self.values[rows], offsets=offsets)


@dataclass
class Boxes(Ragged, Movable):
    """float32 [N, 4], xyxy.

    Attributes:
        need_centres: A box whose centre has left the view gets no area.
    """

    need_centres: bool = True

    def moved(self, placement: Placement) -> Self:
        """The boxes around the moved corners, clipped."""
        if native is not None and placement.turn is None and self.values.dtype == np.float32:
            values, counts = self.values.copy(), self.counts().astype(np.int64, copy=False)
            geometry = as_doubles(placement.scale, placement.shift, placement.view)
            native.moved_boxes(*geometry, values, counts, bytes([self.need_centres]))
            return replace(self, values=values)
        owners = self.owners()
        corners = self.values.reshape(-1, 2, 2) if placement.turn is None else self.values[:, CORNERS]
        points = placement.to_canvas(corners, owners)
        view = placement.view[owners]
        points.sort(1)
        ends = points[:, :: points.shape[1] - 1]
        clipped = np.minimum(np.maximum(ends, view[:, :1]), view[:, 1:])
        if self.need_centres:
            centres = (ends[:, 0] + ends[:, 1]) / 2
            clipped *= ((centres > view[:, 0]) & (centres < view[:, 1]))[:, None]
        return replace(self, values=clipped.astype(np.float32).reshape(-1, 4))

    def have_area(self) -> np.ndarray:
        return (self.values[:, 2] > self.values[:, 0]) & (self.values[:, 3] > self.values[:, 1])


@dataclass
class Keypoints(Ragged, Movable):
    """float32 [N, K, 3]: x, y and visibility, as in COCO. A point that is not in the picture is all 0.

    Attributes:
        pairs: The points that change places in a mirror. None if that is not known.
    """

    pairs: Sequence[Sequence[int]] | None = None

    def moved(self, placement: Placement) -> Self:
        values, owners = self.values.copy(), self.owners()
        values[:, :, :2] = placement.to_canvas(values[:, :, :2], owners)
        mirrored = np.linalg.det(placement.matrices()[:, :, :2]) < 0
        return replace(self, values=values).seen(placement.view, mirrored[owners])

    def seen(self, views: np.ndarray, mirrored: np.ndarray | None = None) -> Self:
        """Only the points in each sample's view, with left and right swapped in the `mirrored` objects."""
        view, places = views[self.owners(), None], self.values[:, :, :2]
        inside = ((places >= view[:, :, 0] - _ROUNDING) & (places <= view[:, :, 1] + _ROUNDING)).all(2)
        values = np.where((inside & (self.values[:, :, 2] > 0))[:, :, None], self.values, np.float32(0))
        if mirrored is not None and mirrored.any() and values.shape[1] > 1:
            if self.pairs is None:
                raise ValueError(
                    "Images with keypoints are mirrored, but it is not known which points are left and "
                    "right. Name the pairs, as in Detection(flip_pairs=[(1, 2), (3, 4)]) or in a field "
                    "'flip_pairs' of the samples. Give [] if no points change places, or leave out the flip."
                )
            order = np.arange(values.shape[1])
            for left, right in self.pairs:
                order[left], order[right] = right, left
            values[mirrored] = values[mirrored][:, order]
        return replace(self, values=values)


@dataclass
class Origin(Movable):
    """The way back from each sample's pixels to those of its original.

    Attributes:
        mapping: [B, 4], the x and y scale, then the x and y offset. The offset is infinite after a
            rotation or shear, which these numbers cannot undo.
        size: int64 [B, 2], the original's width and height, where that is known.
    """

    mapping: np.ndarray
    size: np.ndarray | None

    def __getitem__(self, sample: int) -> np.ndarray:
        return self.mapping[sample]

    def moved(self, placement: Placement) -> Self:
        if placement.turn is None:
            return self.followed_by(placement.scale, placement.shift)
        back = placement.matrices()
        is_straight = np.abs(back[:, (0, 1), (1, 0)]).sum(1, keepdims=True) < _SLANT
        scale = np.where(is_straight, back[:, (0, 1), (0, 1)], placement.scale)
        origin = self.followed_by(scale, back[:, :, 2])
        origin.mapping[:, 2:] = np.where(is_straight, origin.mapping[:, 2:], np.inf)
        return origin

    def followed_by(self, scale: np.ndarray, shift: np.ndarray) -> Self:
        """After one more step, whose own way back is this [B, 2] scale and shift."""
        if native is not None:
            mapping = np.array(self.mapping, np.float64, order="C")
            native.follow(*as_doubles(scale, shift), mapping)
            return replace(self, mapping=mapping)
        known = self.mapping.astype(np.float32)  # as a cache holds it, so that a cache changes no batch
        offset = np.where(np.isinf(known[:, 2:]), 0, known[:, :2] * shift) + known[:, 2:]
        return replace(self, mapping=np.concatenate([known[:, :2] * scale, offset], 1))
