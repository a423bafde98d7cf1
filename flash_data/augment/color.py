"""Ops that change colours or filter, as torchvision defines them. Each only adds edits to the Placement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flash_data.augment import geometry
from flash_data.augment.choice import SelectiveOp, uniforms
from flash_data.augment.geometry import PlacingOp
from flash_data.codecs.edits import CODE, VALUE, Edit, Form, rows_of
from flash_data.core.batch import Batch
from flash_data.core.placement import Placement

Range = Sequence[float]
_JITTERED = np.array([Edit.BRIGHTNESS, Edit.CONTRAST, Edit.SATURATION, Edit.HUE])
# Brightness, contrast and saturation are factors within 1 +- these; hue turns by up to this much of a circle.
DEFAULT_JITTER = (0.125, 0.5, 0.5, 0.05)

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_YIQ_TO_RGB = np.linalg.inv(_RGB_TO_YIQ)
_GREY, _CHROMA, _QUARTER_TURN = (
    _YIQ_TO_RGB @ np.array(part) @ _RGB_TO_YIQ
    for part in (np.diag([1, 0, 0]), np.diag([0, 1, 1]), [[0, 0, 0], [0, 0, 1], [0, -1, 0]])
)
_COLOR_PARTS = np.stack([_GREY, _CHROMA, _QUARTER_TURN])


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
        least, most = self.value
        draws = uniforms(seeds, 2)
        codes = (draws[:, :1] < self.probability) * self.edit
        rows = rows_of(codes, self.form, least + draws[:, 1:] * (most - least))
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
        values = least[order] + draws[:, : len(used)] * (most - least)[order]
        return rows_of(_JITTERED[used][order], self.form, values)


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
        least, most = np.array(self.ranges).T
        draws = uniforms(seeds, 9)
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


def colors(seeds: np.ndarray, jitter: tuple[float, ...]) -> np.ndarray:
    """Each sample's colour jitter, as `codecs.images.render` takes it."""
    if geometry.native is None:
        draws = uniforms(seeds, 5)[:, 1:]
        return color_matrices((2 * draws - 1) * jitter + (1, 1, 1, 0))
    matrices = np.empty((len(seeds), 3, 4), np.float32)
    geometry.native.colors(
        np.ascontiguousarray(seeds, np.uint64), np.ascontiguousarray(jitter, float), _COLOR_PARTS, matrices
    )
    return matrices


def color_matrices(factors: np.ndarray) -> np.ndarray:
    """float32 [B, 3, 4]: [B, 4] factors as one affine map. Contrast pivots on 128; hue turns in YIQ."""
    brightness, contrast, saturation, hue = factors.T[:, :, None, None]
    angle = 2 * np.pi * hue
    matrices = np.empty((len(factors), 3, 4), np.float32)
    chroma = saturation * (np.cos(angle) * _CHROMA + np.sin(angle) * _QUARTER_TURN)
    matrices[:, :, :3] = brightness * contrast * (_GREY + chroma)
    matrices[:, :, 3:] = brightness * (1 - contrast) * 128
    return matrices
