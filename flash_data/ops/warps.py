"""Affine warps. A picture gets them as an edit, and boxes, masks and points as a turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flash_data.codecs.edits import CODE, FILL, KERNEL, MATRIX, Edit, Form, Kernel, rows_of
from flash_data.core.batch import Batch
from flash_data.core.columns import Movable, Picture
from flash_data.core.placement import Placement
from flash_data.ops.photometric import EditOp, Range
from flash_data.ops.resampling import LARGE_SIDE, Color, has_other_padding, is_scaled, is_tuned
from flash_data.support.randomness import uniforms


def _has_followers(batch: Batch) -> bool:
    return any(isinstance(c, Movable) and not isinstance(c, Picture) for c in batch.columns.values())


class WarpingOp(EditOp):
    """An EditOp whose edits may be warps."""

    def needs_settled(self, batch: Batch) -> bool:
        return batch.pending is not None and _has_followers(batch)

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        batch = super().apply_to(batch, seeds, chosen)
        if not _has_followers(batch):
            return batch
        placement = batch.placement()
        assert placement.edits is not None
        pictures = {name: column for name, column in batch.columns.items() if isinstance(column, Picture)}
        others = batch.changed(**dict.fromkeys(pictures))
        for rows in placement.edits.transpose(1, 0, 2):
            warps = rows[:, CODE, None, None] == Edit.WARP
            turn = np.where(warps, rows[:, MATRIX].reshape(-1, 2, 3), np.eye(2, 3))
            others = others.placed(replace(Placement.whole(placement.size), turn=turn)).settled()
        return others.changed(**pictures).placed(placement)


@dataclass
class Affine(WarpingOp):
    """torchvision's RandomAffine. Angles are in degrees, clockwise, and shifts are shares of a side."""

    kernel: Kernel
    fill: Color
    degrees: Range
    shifts: Range = (0, 0)
    scale: Range = (1, 1)
    shear_x: Range = (0, 0)
    shear_y: Range = (0, 0)
    centre: Sequence[float] | None = None

    def matrices(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """[B, 2, 3], from the result to the picture."""
        draws = uniforms(seeds, 6)
        least, most = np.array([self.degrees, self.shear_x, self.shear_y, self.scale]).T
        drawn = least + draws[:, :4] * (most - least)
        angle, shear_x, shear_y = np.radians(drawn[:, :3]).T
        a, c = np.cos(angle - shear_y) / np.cos(shear_y), np.sin(angle - shear_y) / np.cos(shear_y)
        b, d = -a * np.tan(shear_x) - np.sin(angle), np.cos(angle) - c * np.tan(shear_x)
        back = (np.stack([d, -b, -c, a], 1) / drawn[:, 3:]).reshape(-1, 2, 2)
        centres = sizes / 2 if self.centre is None else np.broadcast_to(self.centre, sizes.shape)
        moved = centres + np.rint((2 * draws[:, 4:] - 1) * sizes * self.shifts)
        return np.concatenate([back, (centres - (back * moved[:, None]).sum(2))[:, :, None]], 2)

    def edits(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        rows = rows_of(np.full((len(seeds), 1), Edit.WARP), self.form)
        rows[:, 0, MATRIX] = self.matrices(sizes, seeds).reshape(-1, 6)
        rows[:, 0, KERNEL], rows[:, 0, FILL] = self.kernel, self.fill
        return rows

    def needs_settled(self, batch: Batch) -> bool:
        pending = batch.pending
        if pending is None or not self._only_zooms(batch):
            return super().needs_settled(batch)
        return (
            pending.is_closed or is_scaled(pending) or bool(has_other_padding(pending, self._color()).any())
        )

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        if not self._only_zooms(batch):
            return super().apply_to(batch, seeds, chosen)
        placement = batch.placement()
        matrices = self.matrices(placement.size, seeds)
        scale, shift = matrices.diagonal(0, 1, 2), matrices[:, :, 2]
        kernel = Kernel.BILINEAR_ALIASED if self.kernel == Kernel.BILINEAR else Kernel.NEAREST_PIL
        moved = (
            placement.sampled(kernel).resized(placement.size / scale).cropped(shift / scale, placement.size)
        )
        moved = replace(moved, fill=np.tile(self._color(), (len(seeds), 1)))
        return batch.placed(moved if chosen is None else placement.where(chosen, moved))

    def _color(self) -> Color:
        return self.fill if min(self.fill) >= 0 else (0, 0, 0)

    def _only_zooms(self, batch: Batch) -> bool:
        """Then it is a resize and a crop, and what a later crop cuts off is never computed."""
        if any((*self.degrees, *self.shear_x, *self.shear_y)) or self.kernel == Kernel.BICUBIC:
            return False
        has_hard_edges = self.form == Form.PIL or self.kernel != Kernel.BILINEAR
        return is_tuned(batch) and (has_hard_edges or batch.placement().size.min() >= 2 * LARGE_SIDE)
