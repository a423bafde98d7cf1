"""Where each picture is cut, and how it is recoloured: pure functions of sizes and seeds.

Everything works on a whole batch, and each sample's result depends on its own row alone. Sizes are
(width, height). The NumPy code is the definition; native/geometry gives the same values with far less time
under the GIL.
"""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import numpy as np

from flash_data.support.randomness import hashed, uniforms

RESIZED_CROP_TRIALS = 10
_MOST_IOU_ROUNDS = 64  # torchvision would go on for ever where no crop fits
# Brightness, contrast and saturation are factors within 1 +- these; hue turns by up to this much of a circle.
DEFAULT_JITTER = (0.125, 0.5, 0.5, 0.05)

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_YIQ_TO_RGB = np.linalg.inv(_RGB_TO_YIQ)
_GREY, _CHROMA, _QUARTER_TURN = (
    _YIQ_TO_RGB @ np.array(part) @ _RGB_TO_YIQ
    for part in (np.diag([1, 0, 0]), np.diag([0, 1, 1]), [[0, 0, 0], [0, 0, 1], [0, -1, 0]])
)
# Each choice has its own columns of a sample's draws, so switching one off leaves the others as they were.
_FLIP_DRAW, _COLOR_DRAWS, _FIRST_CROP_DRAW = 0, slice(1, 5), 5
_COLOR_PARTS = np.stack([_GREY, _CHROMA, _QUARTER_TURN])

try:
    _native: Any = importlib.import_module("flash_data.codecs._geometry")
except ImportError:
    _native = None
_array = np.ascontiguousarray


class IoURule(NamedTuple):
    """The ranges of each side's share and of width over height. A threshold of 1 means no crop."""

    scale: tuple[float, float]
    aspect: tuple[float, float]
    thresholds: tuple[float, ...]
    trials: int


SSD_RULE = IoURule((0.3, 1.0), (0.5, 2.0), (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0), 40)


def flips(seeds: np.ndarray, probability: float = 0.5) -> np.ndarray:
    """True for the samples that are mirrored."""
    return uniforms(seeds, 1)[:, _FLIP_DRAW] < probability


def colors(seeds: np.ndarray, jitter: tuple[float, ...]) -> np.ndarray:
    """Each sample's colour jitter, as `codecs.images.render` takes it."""
    if _native is None:
        return color_matrices(color_factors(seeds, jitter))
    matrices = np.empty((len(seeds), 3, 4), np.float32)
    _native.colors(_array(seeds, np.uint64), _array(jitter, float), _COLOR_PARTS, matrices)
    return matrices


def color_factors(seeds: np.ndarray, jitter: tuple[float, ...]) -> np.ndarray:
    """[B, 4]: the factors of brightness, contrast and saturation, and the hue's turn in circles."""
    draws = uniforms(seeds, _FIRST_CROP_DRAW)[:, _COLOR_DRAWS]
    return (2 * draws - 1) * jitter + (1, 1, 1, 0)


def color_matrices(factors: np.ndarray) -> np.ndarray:
    """float32 [B, 3, 4]: all four as one affine map. Contrast pivots on level 128; hue turns in YIQ."""
    brightness, contrast, saturation, hue = factors.T[:, :, None, None]
    angle = 2 * np.pi * hue
    matrices = np.empty((len(factors), 3, 4), np.float32)
    chroma = saturation * (np.cos(angle) * _CHROMA + np.sin(angle) * _QUARTER_TURN)
    matrices[:, :, :3] = brightness * contrast * (_GREY + chroma)
    matrices[:, :, 3:] = brightness * (1 - contrast) * 128
    return matrices


def resized_crops(
    sizes: np.ndarray, seeds: np.ndarray, scale: tuple[float, float], ratio: tuple[float, float]
) -> np.ndarray:
    """xyxy crops, distributed as those of torchvision's RandomResizedCrop."""
    if _native is not None:
        crops, limits = np.empty((len(sizes), 4)), _array((*scale, *ratio), float)
        _native.resized_crops(_array(sizes, np.int64), _array(seeds, np.uint64), limits, crops)
        return crops
    draws = uniforms(seeds, _FIRST_CROP_DRAW + 2 + 2 * RESIZED_CROP_TRIALS)[:, _FIRST_CROP_DRAW:]
    width, height = sizes[:, :1], sizes[:, 1:]
    area = width * height * (scale[0] + draws[:, 2::2] * (scale[1] - scale[0]))
    aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[:, 3::2]
    widths, heights = np.rint(np.sqrt(area * aspect)), np.rint(np.sqrt(area / aspect))
    fits = (widths >= 1) & (widths <= width) & (heights >= 1) & (heights <= height)
    first = np.arange(len(sizes)), fits.argmax(1)
    found = fits[first][:, None]
    central = np.minimum(sizes, np.rint(sizes[:, ::-1] * (ratio[1], 1 / ratio[0])).clip(1))
    extent = np.where(found, np.stack([widths[first], heights[first]], 1), central)
    corner = np.floor(np.where(found, draws[:, :2] * (sizes - extent + 1), (sizes - extent) / 2))
    return np.concatenate([corner, corner + extent], 1)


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
    if _native is not None:
        crops, ragged = np.empty((len(sizes), 4)), (_array(boxes, np.float32), _array(counts, np.int64))
        numbers = _array((*rule.scale, *rule.aspect, rule.trials, *rule.thresholds), float)
        _native.ssd_crops(_array(sizes, np.int64), _array(seeds, np.uint64), *ragged, numbers, crops)
        return crops
    crops = np.concatenate([np.zeros_like(sizes), sizes], 1).astype(np.float64)
    owners, going_on = np.arange(len(sizes)).repeat(counts), counts > 0
    for attempt in range(_MOST_IOU_ROUNDS):
        rows = np.flatnonzero(going_on)
        if not len(rows):
            break
        draws = uniforms(hashed(attempt, seeds[rows]), 1 + 4 * rule.trials)
        least = np.array(rule.thresholds)[(draws[:, 0] * len(rule.thresholds)).astype(np.int64)]
        trials, size = draws[:, 1:].reshape(len(rows), -1, 4).transpose(2, 0, 1), sizes[rows].T[:, :, None]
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
