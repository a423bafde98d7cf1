"""Ops that go by a picture's boxes: SSD's crop, and those that drop boxes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flash_data.augment import geometry
from flash_data.augment.choice import SelectiveOp, uniforms
from flash_data.core.batch import Batch
from flash_data.core.columns import Boxes
from flash_data.core.plan import Explained
from flash_data.support.randomness import hashed

_MOST_IOU_ROUNDS = 64  # torchvision would go on for ever where no crop fits


class IoURule(NamedTuple):
    """The ranges of each side's share and of width over height. A threshold of 1 means no crop."""

    scale: tuple[float, float]
    aspect: tuple[float, float]
    thresholds: tuple[float, ...]
    trials: int


SSD_RULE = IoURule((0.3, 1.0), (0.5, 2.0), (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0), 40)


def _boxes_on_canvas(batch: Batch, step: str) -> Boxes:
    if (boxes := batch.boxes()) is None:
        raise TypeError(f"{step} needs boxes, so it belongs in a recipe of a Detection task.")
    return boxes if batch.pending is None else boxes.moved(batch.pending)


@dataclass
class IoUCrop(SelectiveOp):
    """SSD's random crop, which overlaps one of the boxes. Those whose centre it cuts off are dropped."""

    rule: IoURule = SSD_RULE

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        placement, boxes = batch.placement(), _boxes_on_canvas(batch, "RandomIoUCrop")
        crops = iou_crops(placement.canvases(), seeds, boxes.values, boxes.counts(), self.rule)
        if chosen is not None:
            crops[~chosen, :2], crops[~chosen, 2:] = 0, placement.size[~chosen]
        own = crops[boxes.owners()]
        centres = (boxes.values[:, :2] + boxes.values[:, 2:]) / 2
        batch = batch.keeping_boxes(((own[:, :2] < centres) & (centres < own[:, 2:])).all(1))
        return batch.placed(placement.cropped(crops[:, :2], crops[:, 2:] - crops[:, :2]))

    def explain(self) -> Explained:
        return [("crop", self.place)]


class TargetOp(SelectiveOp):
    """Leaves the pixels alone, so it may stand anywhere in a recipe. By itself it does nothing."""

    is_random, keeps_place = False, True

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        return batch

    def explain(self) -> Explained:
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


def iou_crops(
    sizes: np.ndarray,
    seeds: np.ndarray,
    boxes: np.ndarray,
    counts: np.ndarray,
    rule: IoURule,
) -> np.ndarray:
    """xyxy crops, distributed as those of torchvision's RandomIoUCrop. An image without boxes stays whole.

    `boxes` holds the batch's boxes end to end, `counts` of them for each image. Each round draws a least
    IoU and makes its trials, and only images that failed go on.
    """
    if geometry.native is not None:
        crops = np.empty((len(sizes), 4))
        geometry.native.ssd_crops(
            np.ascontiguousarray(sizes, np.int64),
            np.ascontiguousarray(seeds, np.uint64),
            np.ascontiguousarray(boxes, np.float32),
            np.ascontiguousarray(counts, np.int64),
            np.array((*rule.scale, *rule.aspect, rule.trials, *rule.thresholds), float),
            crops,
        )
        return crops
    crops = np.concatenate([np.zeros_like(sizes), sizes], 1).astype(np.float64)
    owners, going_on = np.arange(len(sizes)).repeat(counts), counts > 0
    for attempt in range(_MOST_IOU_ROUNDS):
        rows = np.flatnonzero(going_on)
        if not len(rows):
            break
        draws = uniforms(hashed(attempt, seeds[rows]), 1 + 4 * rule.trials)
        least = np.array(rule.thresholds)[(draws[:, 0] * len(rule.thresholds)).astype(np.int64)]
        trials = draws[:, 1:].reshape(len(rows), -1, 4).transpose(2, 0, 1)
        size = sizes[rows].T[:, :, None]
        extent = np.floor(size * (rule.scale[0] + trials[:2] * (rule.scale[1] - rule.scale[0])))
        low = np.floor(trials[2:] * (size - extent))
        windows = np.concatenate([low, low + extent])
        fits = _best_overlaps(windows, boxes[going_on[owners]], counts[rows]) >= least[:, None].clip(0)
        fits &= (extent[0] >= rule.aspect[0] * extent[1]) & (extent[0] <= rule.aspect[1] * extent[1])
        found = np.flatnonzero(fits.any(1) & (least < 1))
        crops[rows[found]] = windows[:, found, fits[found].argmax(1)].T
        going_on[rows] = ~fits.any(1) & (least < 1)
    return crops


def _best_overlaps(windows: np.ndarray, boxes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For [4, images, trials] windows, the best IoU with a box whose centre they hold, or else -1."""
    window, box = windows.repeat(counts, 1), boxes.T[:, :, None].astype(np.float64)
    centre = (box[:2] + box[2:]) / 2
    holds = ((window[:2] < centre) & (centre < window[2:])).all(0)
    shared = (np.minimum(window[2:], box[2:]) - np.maximum(window[:2], box[:2])).prod(0) * holds
    union = (window[2:] - window[:2]).prod(0) + (box[2:] - box[:2]).prod(0) - shared
    return np.maximum.reduceat(np.where(holds, shared / union.clip(1e-12), -1), np.cumsum(counts) - counts)
