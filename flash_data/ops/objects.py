"""The ops of detection recipes. Each only adds to the Placement, or drops boxes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.columns import Boxes
from flash_data.core.op import Op, Place
from flash_data.ops import draws


def _boxes_on_canvas(batch: Batch, step: str) -> Boxes:
    if "boxes" not in batch.columns:
        raise TypeError(f"{step} needs boxes, so it belongs in a recipe of fd.vision.Detection.")
    boxes = batch.columns["boxes"]
    return boxes if batch.pending is None else boxes.moved(batch.pending)


@dataclass
class IoUCrop(Op):
    """SSD's random crop, which overlaps one of the boxes. Those whose centre it cuts off are dropped."""

    rule: draws.IoURule | None = None
    place, defers = "native", True

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        placement, boxes = batch.placement(), _boxes_on_canvas(batch, "RandomIoUCrop")
        given = placement.canvases(), seeds, boxes.values, boxes.counts()
        crops = draws.iou_crops(*given) if self.rule is None else draws.stated_iou_crops(*given, self.rule)
        own, centres = crops[boxes.owners()], (boxes.values[:, :2] + boxes.values[:, 2:]) / 2
        batch = batch.keeping_boxes(((own[:, :2] < centres) & (centres < own[:, 2:])).all(1))
        return batch.placed(placement.cropped(crops[:, :2], crops[:, 2:] - crops[:, :2]))

    def explain(self) -> list[tuple[str, Place]]:
        return [("crop", self.place)]


@dataclass
class WithoutSmallBoxes(Op):
    least_side: float
    least_area: float
    place, is_random, defers = "native", False, True

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        corners = _boxes_on_canvas(batch, "SanitizeBoundingBoxes").values
        sides = corners[:, 2:] - corners[:, :2]
        return batch.keeping_boxes((sides.min(1) >= self.least_side) & (sides.prod(1) >= self.least_area))

    def explain(self) -> list[tuple[str, Place]]:
        return [("sanitize", self.place)]


class WithoutCrowds(Op):
    place, is_random, defers, keeps_place = "native", False, True, True

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        return batch.keeping_boxes(batch.columns["iscrowd"].values == 0)

    def explain(self) -> list[tuple[str, Place]]:
        return []
