"""The ops of detection recipes. Each only adds to the Placement, or drops boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.columns import Boxes
from flash_data.core.op import Place
from flash_data.ops import draws
from flash_data.ops.resampling import LARGE_SIDE, Reframe, Resample
from flash_data.ops.selective import SelectiveOp
from flash_data.support.randomness import uniforms


def _boxes_on_canvas(batch: Batch, step: str) -> Boxes:
    if "boxes" not in batch.columns:
        raise TypeError(f"{step} needs boxes, so it belongs in a recipe of fd.vision.Detection.")
    boxes = batch.columns["boxes"]
    return boxes if batch.pending is None else boxes.moved(batch.pending)


@dataclass
class IoUCrop(SelectiveOp):
    """SSD's random crop, which overlaps one of the boxes. Those whose centre it cuts off are dropped.

    Attributes:
        rule: torchvision's options. None is Detection's own crop, which needs only one round of trials.
    """

    rule: draws.IoURule | None = None

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        placement, boxes = batch.placement(), _boxes_on_canvas(batch, "RandomIoUCrop")
        given = placement.canvases(), seeds, boxes.values, boxes.counts()
        crops = draws.iou_crops(*given) if self.rule is None else draws.stated_iou_crops(*given, self.rule)
        if chosen is not None:
            crops[~chosen, :2], crops[~chosen, 2:] = 0, placement.size[~chosen]
        own, centres = crops[boxes.owners()], (boxes.values[:, :2] + boxes.values[:, 2:]) / 2
        batch = batch.keeping_boxes(((own[:, :2] < centres) & (centres < own[:, 2:])).all(1))
        return batch.placed(placement.cropped(crops[:, :2], crops[:, 2:] - crops[:, :2]))

    def explain(self) -> list[tuple[str, Place]]:
        return [("crop", self.place)]


@dataclass
class ZoomOut(Reframe):
    """Puts the picture anywhere on a canvas whose sides are `factors` times its own."""

    factors: Sequence[float]

    def frames(self, sizes: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        drawn, (least, most) = uniforms(seeds, 3), self.factors
        canvases = np.floor(sizes * (least + drawn[:, :1] * (most - least)))
        return -np.floor((canvases - sizes) * drawn[:, 1:]), canvases


@dataclass
class Surround(Reframe):
    """Pads to `size`, or else to the batch's largest. The picture lies in the middle, or at the top left."""

    size: tuple[int, int] | None
    centred: bool = False
    kind, is_random = "pad", False

    def needs_settled(self, batch: Batch) -> bool:
        sizes = batch.placement().size
        return super().needs_settled(batch) and bool((sizes != (self.size or sizes.max(0))).any())

    def frames(self, sizes: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = sizes.max(0) if self.size is None else np.array(self.size)
        return -((size - sizes) // 2) * self.centred, size


@dataclass
class ToFit(Resample):
    """As large as fits in `size`, at its own aspect ratio."""

    size: tuple[int, int]
    is_random = False

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return np.rint(sizes * (self.size / sizes).min(1, keepdims=True))

    def is_large(self) -> bool:
        return min(self.size) >= LARGE_SIDE


@dataclass
class JitterScale(Resample):
    """To a random multiple of the size that fits in `size`."""

    size: tuple[int, int]
    factors: Sequence[float]

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        least, most = self.factors
        factors = (self.size / sizes).min(1, keepdims=True) * (least + uniforms(seeds, 1) * (most - least))
        return np.floor(sizes * factors)


@dataclass
class ToAnySide(Resample):
    """The shorter side to one of `sides`, unless the longer would pass `longest`.

    Attributes:
        is_exact: The shorter side is never a pixel less, as it can be when both sides are multiplied.
    """

    sides: Sequence[int]
    longest: int | None
    is_exact: bool

    def sizes(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        sides = np.take(self.sides, (uniforms(seeds, 1) * len(self.sides)).astype(np.int64))
        short, long = sizes.min(1, keepdims=True), sizes.max(1, keepdims=True)
        if self.is_exact:
            return np.floor(sides * sizes / short)
        return np.floor(sizes * np.minimum(sides / short, (self.longest or np.inf) / long))

    def is_large(self) -> bool:
        return min(self.sides) >= LARGE_SIDE


class TargetOp(SelectiveOp):
    """Leaves the pixels alone, so it may stand anywhere in a recipe. By itself it does nothing."""

    is_random, keeps_place = False, True

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        return batch

    def explain(self) -> list[tuple[str, Place]]:
        return []


@dataclass
class WithoutSmallBoxes(TargetOp):
    least_side: float
    least_area: float

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        boxes = _boxes_on_canvas(batch, "SanitizeBoundingBoxes")
        sides = boxes.values[:, 2:] - boxes.values[:, :2]
        keep = (sides.min(1) >= self.least_side) & (sides.prod(1) >= self.least_area)
        return batch.keeping_boxes(keep if chosen is None else keep | ~chosen[boxes.owners()])


class WithoutCrowds(TargetOp):
    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        return batch.keeping_boxes(batch.columns["iscrowd"].values == 0)
