"""Placement: each sample's geometry, as one transform that has not been applied yet."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from flash_data.codecs import images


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
        fill: The level of the canvas outside the view.
    """

    scale: np.ndarray
    shift: np.ndarray
    size: np.ndarray
    view: np.ndarray
    turn: np.ndarray | None = None
    colors: np.ndarray | None = None
    fill: int = 0

    @classmethod
    def whole(cls, sizes: np.ndarray) -> Placement:
        """Pictures of these [B, 2] widths and heights, as they are."""
        size, view = sizes.astype(np.float64), np.zeros((len(sizes), 2, 2))
        view[:, 1] = size
        return cls(np.ones(size.shape), np.zeros(size.shape), size, view)

    def cropped(self, corners: np.ndarray, sizes: np.ndarray) -> Placement:
        """The canvas cut to these [B, 2] top left corners and sizes. What lies outside it is padding."""
        size = np.broadcast_to(sizes, self.size.shape).astype(np.float64)
        view = np.minimum(np.maximum(self.view - corners[:, None], 0), size[:, None])
        return replace(self, shift=self.shift + self.scale * corners, size=size, view=view)

    def resized(self, sizes: np.ndarray) -> Placement:
        """The canvas stretched to these [B, 2] widths and heights."""
        size = np.broadcast_to(sizes, self.size.shape).astype(np.float64)
        view = self.view * size[:, None] / self.size[:, None]
        return replace(self, scale=self.scale * self.size / size, size=size, view=view)

    def flipped(self, chosen: np.ndarray, axis: int = 0) -> Placement:
        """The `chosen` samples mirrored: along axis 0 left to right, along axis 1 top to bottom."""
        mirrored = chosen[:, None] & (axis == 0, axis == 1)
        return replace(
            self,
            scale=np.where(mirrored, -self.scale, self.scale),
            shift=self.shift + mirrored * self.scale * self.size,
            view=np.where(mirrored[:, None], self.size[:, None] - self.view[:, ::-1], self.view),
        )

    def canvases(self) -> np.ndarray:
        """int64 [B, 2], the canvases' widths and heights in whole pixels."""
        return np.rint(self.size).astype(np.int64)

    def matrices(self) -> np.ndarray:
        """[B, 2, 3], the whole way from the canvas to the picture."""
        straight = np.zeros((len(self.size), 3, 3))
        straight[:, (0, 1), (0, 1)], straight[:, :2, 2], straight[:, 2, 2] = self.scale, self.shift, 1
        return straight[:, :2].copy() if self.turn is None else self.turn @ straight

    def to_canvas(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """Where [N, k, 2] points of the pictures come to lie. `owners` has the sample of each of the N."""
        if self.turn is not None:
            inverse = np.linalg.inv(self.turn[:, :, :2]).transpose(0, 2, 1)
            points = (points - self.turn[owners, None, :, 2]) @ inverse[owners]
        return (points - self.shift[owners, None]) / self.scale[owners, None]

    def plans(self) -> np.ndarray:
        """The crops, sizes and left-to-right flips, as `codecs.images.render` takes them."""
        plans, view = np.empty((len(self.size), images.PLAN_COLUMNS)), np.rint(self.view)
        # Rounded, so that a crop in whole pixels is still one after the divisions.
        ends = (self.view * self.scale[:, None] + self.shift[:, None]).round(9)
        ends.sort(1)
        plans[:, : images.X] = ends.reshape(-1, 4)
        plans[:, images.X : images.WIDTH] = view[:, 0]
        plans[:, images.WIDTH : images.FLIP] = view[:, 1] - view[:, 0]
        plans[:, images.FLIP] = self.scale[:, 0] < 0
        return plans
