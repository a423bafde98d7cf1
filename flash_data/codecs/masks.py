"""COCO's polygons and run-length codes. pycocotools fills the polygons, so that masks equal its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flash_data.errors import DataError
from flash_data.support.optional import require

FIX = "give each mask as COCO does: a list of flat x, y rings, or a dict of 'size' and 'counts'"
_SIMPLIFY = "simplify it, or give the mask as a run-length code"
_FARTHEST = 4  # image sides beyond the edge
# pycocotools takes about 100 bytes for each pixel of an outline, and does not check that it got them.
_LONGEST_OUTLINE = 2_000_000
_MOST_RINGS = 10_000  # the time to join them grows by the square
_ONE_RUN = 7  # the most characters in the code of a mask without a pixel
_LARGE_MASK = 1 << 24


def rings_of(segmentation: Sequence[Any], width: int, height: int) -> list[np.ndarray]:
    """float64 [k, 2] for each ring that has an inside."""
    try:
        rings = [np.asarray(ring, np.float64) for ring in segmentation]
        # One ring without its list, as numbers or as points.
        if any(ring.ndim == 0 for ring in rings) or all(ring.shape == (2,) for ring in rings):
            rings = [np.array(rings)]
        rings = [ring.reshape(-1, 2) for ring in rings]
    except (TypeError, ValueError, OverflowError):
        raise DataError(f"the mask {segmentation!r:.80} is not pairs of numbers", fix=FIX) from None
    rings = [ring for ring in rings if len(ring) > 2]
    if len(rings) > _MOST_RINGS:
        raise DataError(
            f"a mask has {len(rings):,} rings, more than the limit of {_MOST_RINGS:,}", fix=_SIMPLIFY
        )
    reach = _FARTHEST * max(width, height)
    if not all(np.abs(ring).max() <= reach for ring in rings):
        raise DataError(
            f"the mask {segmentation!r:.80} lies far outside its {width} x {height} image", fix=FIX
        )
    _check_length(rings, 2 * reach)
    return rings


def _check_length(rings: Sequence[np.ndarray], longest_edge: float) -> None:
    """Only rings that could be too long are measured, which few are."""
    if sum(map(len, rings)) * (longest_edge + 1) <= _LONGEST_OUTLINE:
        return
    length = 0.0
    for ring in rings:
        edges = np.abs(np.diff(ring, axis=0, append=ring[:1]))
        length += edges.max(1).sum() + len(ring)
        if length > _LONGEST_OUTLINE:
            raise DataError(
                f"the outline of a mask is longer than the limit of {_LONGEST_OUTLINE:,} pixels",
                fix=_SIMPLIFY,
            )


def filled(rings: Sequence[np.ndarray], width: int, height: int) -> np.ndarray:
    """uint8 [H, W], stored column by column: 1 inside any of the rings, or else under their points."""
    if not rings:
        return np.zeros((height, width), np.uint8)
    flat = [ring.ravel().tolist() for ring in rings]
    _check_length(rings, max(map(max, flat)) - min(map(min, flat)))  # a resize may have made them longer
    coco = require("pycocotools.mask", "masks")
    if width * height > _LARGE_MASK:
        np.empty(5 * width * height, np.uint8)  # fails with a MemoryError where pycocotools would crash
    code = coco.merge(coco.frPyObjects(flat, height, width))
    if len(code["counts"]) <= _ONE_RUN and not coco.area(code):
        return dotted(np.concatenate(rings), width, height)
    return coco.decode(code)


def dotted(points: np.ndarray, width: int, height: int) -> np.ndarray:
    """uint8 [H, W] with 1 under these points, for an object so thin that it covers no pixel's centre."""
    inside = points[((points >= 0) & (points <= (width, height))).all(1)]
    x, y = np.minimum(inside.astype(np.int64), (width - 1, height - 1)).T
    pixels = np.zeros((height, width), np.uint8)
    pixels[y, x] = 1
    return pixels


def runs_of(code: Mapping[str, Any], width: int, height: int) -> np.ndarray:
    """The lengths of the runs of 0 and of 1 in turn, which go down the columns."""
    try:
        counts, size = code["counts"], list(code["size"])
        if size != [height, width]:
            raise DataError(
                f"a mask has the height and width {size!r:.80}, and its image {[height, width]}",
                fix="resize the masks together with their image",
            )
        if len(counts) > 2 * (width * height + 1):
            raise DataError("a mask's run-length code is longer than its pixels allow", fix="write it again")
        runs = _from_text(counts) if isinstance(counts, str | bytes) else np.asarray(counts, np.int64)
    except (KeyError, IndexError, TypeError, ValueError, OverflowError):
        raise DataError(f"the mask {code!r:.80} is not a run-length code", fix=FIX) from None
    if runs.ndim != 1 or (runs < 0).any() or (runs > width * height).any() or runs.sum() != width * height:
        raise DataError("the runs of a mask do not add up to its size", fix="write the mask again")
    return runs


def _from_text(text: str | bytes) -> np.ndarray:
    """Five bits a character, low ones first. From the fourth on, a number adds to the last but one."""
    codes = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - 48
    ends = codes & 0x20 == 0
    starts = np.flatnonzero(np.concatenate([[True], ends[:-1]]))
    places = np.arange(len(codes)) - starts.repeat(np.diff(starts, append=len(codes)))
    runs = np.add.reduceat(((codes & 0x1F) - 2 * (codes & 0x10) * ends) << 5 * places, starts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def from_runs(runs: np.ndarray, width: int, height: int) -> np.ndarray:
    """uint8 [H, W]."""
    return (np.arange(len(runs)) % 2).astype(np.uint8).repeat(runs).reshape(width, height).T


def to_runs(mask: np.ndarray) -> np.ndarray:
    flat = mask.ravel("F")
    return np.diff(np.flatnonzero(np.diff(flat, prepend=np.uint8(0))), prepend=0, append=flat.size)


def encoded(mask: np.ndarray) -> dict[str, Any]:
    """An [H, W] mask as a run-length code that JSON holds."""
    code = require("pycocotools.mask", "masks").encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(mask.shape), "counts": code["counts"].decode()}
