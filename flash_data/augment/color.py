"""Ops that change colours or filter, as torchvision defines them. Each only adds edits to the Placement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flash_data.augment.choice import SelectiveOp
from flash_data.augment.draws import colors
from flash_data.augment.geometry import PlacingOp
from flash_data.codecs.edits import CODE, VALUE, Edit, Form, rows_of
from flash_data.core.batch import Batch
from flash_data.core.placement import Placement
from flash_data.support.randomness import uniforms

Range = Sequence[float]
_JITTERED = np.array([Edit.BRIGHTNESS, Edit.CONTRAST, Edit.SATURATION, Edit.HUE])


@dataclass
class EditOp(SelectiveOp):
    """Subclasses draw the `edits`."""

    form: Form
    keeps_place = True

    def edits(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """[B, n, edits.COLUMNS], for canvases of these widths and heights."""
        raise NotImplementedError

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        placement = batch.placement()
        rows = self.edits(placement.size, seeds)
        if chosen is not None:
            rows[:, :, CODE] *= chosen[:, None]
        return batch.placed(placement.edited(rows))


@dataclass
class Adjust(EditOp):
    """One Edit. Its first value is drawn from `value`, and the others are `fixed`."""

    edit: Edit
    probability: float = 1.0
    value: Range = (0, 0)
    fixed: Sequence[float] = ()

    def edits(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        draws, (least, most) = uniforms(seeds, 2), self.value
        rows = rows_of(
            (draws[:, :1] < self.probability) * self.edit, self.form, least + draws[:, 1:] * (most - least)
        )
        rows[:, :, VALUE + 1 : VALUE + 1 + len(self.fixed)] = self.fixed
        return rows


@dataclass
class Jitter(EditOp):
    """Brightness, contrast, saturation and hue, in a random order. Those without a range are left out."""

    ranges: Sequence[Range | None]

    def edits(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        used = [number for number, limits in enumerate(self.ranges) if limits is not None]
        least, most = np.array([self.ranges[number] for number in used]).reshape(-1, 2).T
        draws = uniforms(seeds, 2 * len(used))
        order = draws[:, len(used) :].argsort(1)
        return rows_of(
            _JITTERED[used][order], self.form, least[order] + draws[:, : len(used)] * (most - least)[order]
        )


@dataclass
class PermuteChannels(EditOp):
    probability: float = 1.0

    def edits(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        draws = uniforms(seeds, 4)
        rows = rows_of((draws[:, :1] < self.probability) * Edit.PERMUTE, self.form)
        rows[:, 0, VALUE : VALUE + 3] = draws[:, 1:].argsort(1)
        return rows


@dataclass
class Distort(EditOp):
    """SSD's: each of Jitter's four has the `probability`, and contrast comes second or last."""

    ranges: Sequence[Range]
    probability: float

    def edits(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        draws, (least, most) = uniforms(seeds, 9), np.array(self.ranges).T
        order = np.where(draws[:, 8:] < 0.5, (0, 1, 2, 3), (0, 2, 3, 1))
        codes = _JITTERED[order] * (draws[:, 4:8] < self.probability)
        return rows_of(codes, self.form, least[order] + draws[:, :4] * (most - least)[order])


@dataclass
class Recolor(PlacingOp):
    """Brightness, contrast, saturation and hue, as one matrix that is applied while the pixels are placed."""

    jitter: tuple[float, ...]
    kind = "color"

    def move(self, placement: Placement, seeds: np.ndarray) -> Placement:
        return replace(placement, colors=colors(seeds, self.jitter))
