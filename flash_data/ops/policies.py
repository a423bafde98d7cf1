"""AutoAugment, RandAugment and TrivialAugment: each draws a few moves from a table."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from flash_data.codecs.edits import CODE, FILL, KERNEL, MATRIX, Edit, Form, Kernel, rows_of
from flash_data.ops.resampling import Color
from flash_data.ops.warps import WarpingOp
from flash_data.support.randomness import uniforms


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
        moves = [
            move
            for given in sequences
            for move in (*given, *[PolicyMove(Edit.NOTHING)] * (longest - len(given)))
        ]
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
        rows, warps = rows_of(kinds, self.form, values), np.nonzero(kinds >= Warp.SHEAR_X)
        warping = rows[warps]
        warping[:, CODE], warping[:, FILL] = Edit.WARP, np.asarray(move.fill)[warps]
        warping[:, KERNEL] = np.asarray(move.kernels)[*warps, (draws[5][warps] < 0.5).astype(np.int64)]
        warping[:, MATRIX] = _matrices(kinds[warps], values[warps], sizes[warps[0]] / 2)
        rows[warps] = warping
        return rows


def _values(move: PolicyMove, sides: np.ndarray, draws: np.ndarray) -> np.ndarray:
    is_even = np.isinf(move.level_spread)
    normal = np.sqrt(-2 * np.log1p(-draws[0])) * np.cos(2 * np.pi * draws[1])
    levels = np.where(
        is_even, move.level * draws[0], move.level + np.where(is_even, 0, move.level_spread) * normal
    )
    amounts = move.slope * levels.clip(0, move.highest_level) * np.where(move.is_relative, sides, 1)
    amounts = np.where(move.is_whole, np.trunc(amounts), amounts)
    values = (move.start + np.where(move.is_signed & (draws[2] < 0.5), -amounts, amounts)).clip(max=move.most)
    least = np.where(move.is_limit, move.least, 0)
    return np.where(move.is_limit, least + draws[3] * (values - least), values.clip(min=move.least))


def _matrices(kinds: np.ndarray, values: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """[N, 6]. Shears keep the top left corner, and a rotation the centre."""
    shear_x, shear_y, shift_x, shift_y, degrees = (values * (kinds == kind) for kind in Warp)
    cos, sin, (x, y) = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), centres.T
    shift_x, shift_y = shift_x + (x - cos * x + sin * y), shift_y + (y - sin * x - cos * y)
    return np.stack([cos, shear_x - sin, shift_x, shear_y + sin, cos, shift_y], 1)
