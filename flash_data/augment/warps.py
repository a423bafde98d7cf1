"""Affine warps. A picture gets them as an edit, and boxes, masks and points as a turn.

AutoAugment, RandAugment and TrivialAugment are here too: each draws a few warps and edits from a table.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from flash_data.augment.choice import uniforms
from flash_data.augment.color import EditOp, Range
from flash_data.augment.geometry import Color, has_fast_path, is_scaled
from flash_data.codecs.edits import CODE, FILL, KERNEL, MATRIX, Edit, Form, Kernel, rows_of
from flash_data.core.batch import Batch
from flash_data.core.columns import Movable, Picture
from flash_data.core.placement import Placement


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
    """torchvision's RandomAffine. Angles are in degrees, clockwise, and shifts are shares of a side.

    Attributes:
        is_large: The steps before it give every picture sides of twice LARGE_SIDE or more.
    """

    kernel: Kernel
    fill: Color
    degrees: Range
    shifts: Range = (0, 0)
    scale: Range = (1, 1)
    shear_x: Range = (0, 0)
    shear_y: Range = (0, 0)
    centre: Sequence[float] | None = None
    is_large: bool = False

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
        if pending is None or not self._only_zooms():
            return super().needs_settled(batch)
        return pending.is_closed or is_scaled(pending) or bool(pending.paddings - {self._color()})

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        if not self._only_zooms():
            return super().apply_to(batch, seeds, chosen)
        placement = batch.placement()
        matrices = self.matrices(placement.size, seeds)
        scale, shift = matrices.diagonal(0, 1, 2), matrices[:, :, 2]
        kernel = Kernel.BILINEAR_ALIASED if self.kernel == Kernel.BILINEAR else Kernel.NEAREST_PIL
        zoomed = placement.sampled(kernel).resized(placement.size / scale)
        moved = zoomed.cropped(shift / scale, placement.size)
        moved = replace(moved, fill=np.tile(self._color(), (len(seeds), 1)))
        return batch.placed(moved if chosen is None else placement.where(chosen, moved))

    def _color(self) -> Color:
        return self.fill if min(self.fill) >= 0 else (0, 0, 0)

    def _only_zooms(self) -> bool:
        """Then it is a resize and a crop, and what a later crop cuts off is never computed."""
        if any((*self.degrees, *self.shear_x, *self.shear_y)) or self.kernel == Kernel.BICUBIC:
            return False
        has_hard_edges = self.form == Form.PIL or self.kernel != Kernel.BILINEAR
        return has_fast_path() and (has_hard_edges or self.is_large)


class Warp(IntEnum):
    """Numbered after the Edits, so that one column holds either."""

    SHEAR_X = 20
    SHEAR_Y = 21
    SHIFT_X = 22
    SHIFT_Y = 23
    ROTATE = 24


class PolicyMove(NamedTuple):
    """An Edit or Warp whose value is `start + slope * level`, kept between `least` and `most`.

    Attributes:
        is_signed: The product is negated half of the time.
        is_whole: The product is cut to a whole number.
        is_relative: It is a share of the side along which the picture shifts.
        is_limit: The value only limits a draw that starts at `least`.
        level_spread: The level's standard deviation. With infinity, it is drawn evenly from 0 up.
        kernels: One of the two is drawn.
    """

    kind: Edit | Warp
    start: float = 0
    slope: float = 0
    is_signed: bool = False
    is_whole: bool = False
    is_relative: bool = False
    is_limit: bool = False
    least: float = -np.inf
    most: float = np.inf
    probability: float = 1
    level: float = 1
    level_spread: float = 0
    highest_level: float = 1
    kernels: tuple[Kernel, Kernel] = (Kernel.BILINEAR, Kernel.BILINEAR)
    fill: Color = (0, 0, 0)


class MovePolicy(WarpingOp):
    """Draws `count` of the sequences of moves, evenly, or by `weights` and then none twice."""

    def __init__(
        self,
        form: Form,
        sequences: Sequence[Sequence[PolicyMove]],
        count: int = 1,
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__(form)
        longest = max(map(len, sequences))
        moves: list[PolicyMove] = []
        for given in sequences:
            moves += given
            moves += [PolicyMove(Edit.NOTHING)] * (longest - len(given))
        self._columns = [np.array(column) for column in zip(*moves, strict=True)]
        self._sequences = np.arange(len(moves)).reshape(len(sequences), longest)
        self._count, self._weights = count, weights

    def edits(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        if self._weights is None:
            choices = (uniforms(~seeds, self._count) * len(self._sequences)).astype(np.int64)
        else:  # the winners of a race between exponential clocks
            with np.errstate(divide="ignore"):
                clocks = -np.log(uniforms(~seeds, len(self._sequences))) / np.array(self._weights)
            choices = clocks.argsort(1)[:, : self._count]
        numbers = self._sequences[choices].reshape(len(seeds), -1)
        move = PolicyMove(*(column[numbers] for column in self._columns))  # type: ignore[arg-type]
        draws = uniforms(seeds, 6 * numbers.shape[1]).reshape(*numbers.shape, 6).transpose(2, 0, 1)
        kinds = np.where(draws[0] < move.probability, move.kind, Edit.NOTHING)
        values = _values(move, np.where(kinds == Warp.SHIFT_X, sizes[:, :1], sizes[:, 1:]), draws[1:5])
        rows = rows_of(kinds, self.form, values)
        warps = np.nonzero(kinds >= Warp.SHEAR_X)
        warping = rows[warps]
        warping[:, CODE], warping[:, FILL] = Edit.WARP, np.asarray(move.fill)[warps]
        warping[:, KERNEL] = np.asarray(move.kernels)[*warps, (draws[5][warps] < 0.5).astype(np.int64)]
        warping[:, MATRIX] = _matrices(kinds[warps], values[warps], sizes[warps[0]] / 2)
        rows[warps] = warping
        return rows


def _values(move: PolicyMove, sides: np.ndarray, draws: np.ndarray) -> np.ndarray:
    is_even = np.isinf(move.level_spread)
    normal = np.sqrt(-2 * np.log1p(-draws[0])) * np.cos(2 * np.pi * draws[1])
    spread = np.where(is_even, 0, move.level_spread)
    levels = np.where(is_even, move.level * draws[0], move.level + spread * normal)
    amounts = move.slope * levels.clip(0, move.highest_level) * np.where(move.is_relative, sides, 1)
    amounts = np.where(move.is_whole, np.trunc(amounts), amounts)
    values = (move.start + np.where(move.is_signed & (draws[2] < 0.5), -amounts, amounts)).clip(max=move.most)
    least = np.where(move.is_limit, move.least, 0)
    return np.where(move.is_limit, least + draws[3] * (values - least), values.clip(min=move.least))


def _matrices(kinds: np.ndarray, values: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """[N, 6]. Shears keep the top left corner, and a rotation the centre."""
    shear_x, shear_y, shift_x, shift_y, degrees = (values * (kinds == kind) for kind in Warp)
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    x, y = centres.T
    shift_x, shift_y = shift_x + (x - cos * x + sin * y), shift_y + (y - sin * x - cos * y)
    return np.stack([cos, shear_x - sin, shift_x, shear_y + sin, cos, shift_y], 1)
