"""Placement: each sample's geometry, as one transform that has not been applied yet."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from flash_data.codecs import images
from flash_data.codecs.edits import CODE, Edit

_FEW_EDITS = 12

# Geometry and draws are defined by their NumPy code. This gives the same values, and never hands the GIL to a
# busy training thread.
try:
    native: Any = importlib.import_module("flash_data.codecs._geometry")
except ImportError:
    native = None


@dataclass(frozen=True)
class Placement:
    """Where each of B pictures is to lie on its canvas. Pairs are (x, y), in pixel edges.

    The point `p` of a canvas shows the point `scale * p + shift` of its picture. Each method returns a new
    Placement, and touches no pixel.

    Attributes:
        scale: [B, 2]. It is negative along an axis that is mirrored.
        shift: [B, 2].
        size: [B, 2], the canvas's width and height.
        view: [B, 2, 2], the two corners of the part of the canvas that shows the picture.
        turn: [B, 2, 3] or None: one more affine map, after `scale` and `shift`, on the way to the picture.
        colors: float32 [B, 3, 4] or None: an affine map of RGB levels.
        fill: The level of the canvas outside the view, or each sample's three, [B, 3].
        sampling: [B, 5] or None, as `codecs.images.render` takes it. It is set by a recipe's resize.
        edits: [B, n, ...] or None: what is done to the pixels of the finished canvas (`codecs.edits`).
        paddings: The fills of the steps that may have padded, whatever they drew for these samples.
        is_closed: It must be applied before any more geometry, or the result would not be exact.
    """

    scale: np.ndarray
    shift: np.ndarray
    size: np.ndarray
    view: np.ndarray
    turn: np.ndarray | None = None
    colors: np.ndarray | None = None
    fill: int | np.ndarray = 0
    sampling: np.ndarray | None = None
    edits: np.ndarray | None = None
    paddings: frozenset[tuple[int, int, int]] = frozenset()
    is_closed: bool = False

    @classmethod
    def whole(cls, sizes: np.ndarray) -> Placement:
        """Pictures of these [B, 2] widths and heights, as they are."""
        size = sizes.astype(np.float64)
        view = np.zeros((len(sizes), 2, 2))
        view[:, 1] = size
        return cls(_spread(1, size.shape), np.zeros(size.shape), size, view)

    def cropped(self, corners: np.ndarray, sizes: np.ndarray) -> Placement:
        """The canvas cut to these [B, 2] top left corners and sizes. What lies outside it is padding."""
        size = _spread(sizes, self.size.shape)
        view = np.minimum(np.maximum(self.view - corners[:, None], 0), size[:, None])
        return self._but(shift=self.shift + self.scale * corners, size=size, view=view)

    def resized(self, sizes: np.ndarray) -> Placement:
        """The canvas stretched to these [B, 2] widths and heights."""
        size = _spread(sizes, self.size.shape)
        view = self.view * size[:, None] / self.size[:, None]
        return self._but(scale=self.scale * self.size / size, size=size, view=view)

    def flipped(self, chosen: np.ndarray, axis: int = 0) -> Placement:
        """The `chosen` samples mirrored: along axis 0 left to right, along axis 1 top to bottom."""
        if native is not None and axis in (0, 1) and chosen.shape == (len(self.size),):
            scale, shift, view = map(np.ndarray.copy, as_doubles(self.scale, self.shift, self.view))
            native.flip(scale, shift, view, *as_doubles(self.size), chosen.astype(bool), bytes([axis]))
            return self._but(scale=scale, shift=shift, view=view)
        mirrored = chosen[:, None] & (axis == 0, axis == 1)
        return self._but(
            scale=np.where(mirrored, -self.scale, self.scale),
            shift=self.shift + mirrored * self.scale * self.size,
            view=np.where(mirrored[:, None], self.size[:, None] - self.view[:, ::-1], self.view),
        )

    def sampled(self, kernels: int | np.ndarray = 0) -> Placement:
        """A resize that follows uses these Kernels, and reads nothing of what is now out of view."""
        plans = self._plans(self.view)
        sampling = np.empty((len(self.size), 5), np.int32)
        sampling[:, 0] = kernels
        sampling[:, 1:3] = np.floor(plans[:, : images.RIGHT])
        sampling[:, 3:] = np.ceil(plans[:, images.RIGHT : images.X])
        return self._but(sampling=sampling)

    def edited(self, edits: np.ndarray) -> Placement:
        """With these [B, n, ...] edits after those that it has."""
        every = edits if self.edits is None else np.concatenate([self.edits, edits], 1)
        if every.shape[1] > _FEW_EDITS:  # after a choice among many steps, most rows do nothing
            is_idle = every[:, :, CODE] == Edit.NOTHING
            kept = is_idle.argsort(1, kind="stable")[:, : max(1, (~is_idle).sum(1).max())]
            every = every[np.arange(len(every))[:, None], kept]
        return self._but(edits=every, is_closed=True)

    def where(self, chosen: np.ndarray, moved: Placement) -> Placement:
        """`moved`, which was made from this one, for the `chosen` samples alone."""
        own = self.sampled() if self.sampling is None and moved.sampling is not None else self
        rows = {}
        for name in ("scale", "shift", "size", "view", "fill", "sampling"):
            new = getattr(moved, name)
            if new is not getattr(self, name):
                by_row = chosen.reshape(-1, *[1] * max(1, np.ndim(new) - 1))
                rows[name] = np.where(by_row, new, getattr(own, name))
        return moved._but(**rows)

    def take(self, rows: np.ndarray) -> Placement:
        """That of a batch of these samples."""
        arrays: dict[str, Any] = {n: v[rows] for n, v in vars(self).items() if isinstance(v, np.ndarray)}
        return self._but(**arrays)

    def padded(self) -> np.ndarray:
        """[B]: whether any of a canvas shows the fill."""
        return (self.view[:, 1] - self.view[:, 0] < self.size - 1e-6).any(1)

    def canvases(self) -> np.ndarray:
        """int64 [B, 2], the canvases' widths and heights in whole pixels."""
        return np.rint(self.size).astype(np.int64)

    def matrices(self) -> np.ndarray:
        """[B, 2, 3], the whole way from the canvas to the picture."""
        straight = np.zeros((len(self.size), 3, 3))
        straight[:, (0, 1), (0, 1)] = self.scale
        straight[:, :2, 2] = self.shift
        straight[:, 2, 2] = 1
        return straight[:, :2].copy() if self.turn is None else self.turn @ straight

    def to_canvas(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """Where [N, k, 2] points of the pictures come to lie. `owners` has the sample of each of the N."""
        if self.turn is not None:
            inverse = np.linalg.inv(self.turn[:, :, :2]).transpose(0, 2, 1)
            points = (points - self.turn[owners, None, :, 2]) @ inverse[owners]
        return (points - self.shift[owners, None]) / self.scale[owners, None]

    def plans(self) -> np.ndarray:
        """The crops, sizes and flips, as `codecs.images.render` takes them."""
        return self._plans(self.view if self.sampling is None else np.rint(self.view))

    def _but(self, **changes: Any) -> Placement:
        """As `dataclasses.replace`, which takes several times as long."""
        other = object.__new__(Placement)
        vars(other).update(vars(self), **changes)
        return other

    def _plans(self, view: np.ndarray) -> np.ndarray:
        plans = np.empty((len(self.size), images.PLAN_COLUMNS))
        if native is not None:
            native.plans(*as_doubles(self.scale, self.shift, view), plans)
            return plans
        # Rounded, so that a crop in whole pixels is still one after the divisions.
        ends = (view * self.scale[:, None] + self.shift[:, None]).round(9)
        view = np.rint(view)
        plans[:, : images.X] = np.sort(ends, 1).reshape(-1, 4)
        plans[:, images.X : images.WIDTH] = view[:, 0]
        plans[:, images.WIDTH : images.FLIP] = view[:, 1] - view[:, 0]
        plans[:, images.FLIP] = (self.scale < 0) @ (1, 2)
        return plans


def as_doubles(*arrays: np.ndarray) -> list[np.ndarray]:
    return [np.ascontiguousarray(array, np.float64) for array in arrays]


def _spread(values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """As `np.full`. After a decode the caches are cold, and each further function of NumPy's costs much."""
    array = np.empty(shape)
    array[:] = values
    return array
