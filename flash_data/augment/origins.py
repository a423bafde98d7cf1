"""The way back to a sample's original pixels, worked out from what a user's transform has done to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from flash_data.augment.images import image_name, size_of
from flash_data.augment.objects import as_boxes, origin_of
from flash_data.core.columns import CORNERS
from flash_data.core.fields import Fields, as_fields, lookup, names_of
from flash_data.errors import DataError


def noted(fields: Fields, size: np.ndarray, forward: np.ndarray | None) -> dict[str, torch.Tensor]:
    """The two fields, after the [2, 3] map `forward` has moved an image of `size`."""
    if forward is None:
        return {}
    origin = origin_of([fields], size[None])
    if is_straight(forward):
        scale = 1 / forward.diagonal()[None]
        origin = origin.followed_by(scale, -scale * forward[:, 2])
    else:
        origin.mapping[:, 2:] = np.inf
    assert origin.size is not None
    return {
        "to_original": torch.tensor(origin.mapping[0], dtype=torch.float32),
        "orig_size": torch.tensor(origin.size[0].tolist()[::-1]),
    }


def is_straight(forward: np.ndarray) -> bool:
    return bool(abs(forward[0, 1]) + abs(forward[1, 0]) < 1e-4)


def fitted(before: np.ndarray, after: np.ndarray) -> np.ndarray | None:
    """The [2, 3] affine map that comes closest to taking these [k, 2] points where they went."""
    if after.shape != before.shape or not np.isfinite(after).all():
        return None
    forward = np.linalg.lstsq(np.column_stack([before, np.ones(len(before))]), after, rcond=None)[0].T
    return forward if abs(np.linalg.det(forward[:, :2])) > 1e-9 else None


def inferred(
    size: np.ndarray, new_size: np.ndarray, boxes: np.ndarray | None, new_boxes: np.ndarray | None
) -> np.ndarray | None:
    """What unknown code has done to an image whose size it changed: a stretch, unless its boxes say more."""
    if (size == new_size).all():
        return None
    stretch = np.column_stack([np.diag(new_size / size), np.zeros(2)])
    if boxes is None or new_boxes is None or not len(boxes) or boxes.shape != new_boxes.shape:
        return stretch
    before, after = (some[:, CORNERS].reshape(-1, 2).astype(np.float64) for some in (boxes, new_boxes))
    for forward in (stretch, fitted(before, after)):
        if forward is not None and np.abs(before @ forward[:, :2].T + forward[:, 2] - after).max() <= 1:
            return forward
    return None


def noting_origin(
    roles: Mapping[str, str],
    function: Callable[..., Any],
    sample: Any,
    rng: np.random.Generator | None = None,
) -> Any:
    """Calls the user's function of a sample, and notes the way back if it has resized the image."""
    before = _outline(sample, roles)
    result = function(sample) if rng is None else function(sample, rng)
    if before is None or (after := _outline(result, roles)) is None:
        return result
    if after.fields.get("to_original") is not before.fields.get("to_original"):  # the function has noted it
        return result
    note = noted(before.fields, before.size, inferred(before.size, after.size, before.boxes, after.boxes))
    return after.fields | note if note else result


class _Outline(NamedTuple):
    """An image's size, and copies of its sample's boxes and fields, which a function may change in place."""

    size: np.ndarray
    boxes: np.ndarray | None
    fields: dict[str, Any]


def _outline(sample: Any, roles: Mapping[str, str]) -> _Outline | None:
    """None if it is not yet a sample for Detection."""
    try:
        fields = dict(as_fields(sample))
        size = size_of(fields[image_name(fields, roles)])
    except DataError:
        return None
    if (boxes := lookup(fields, *names_of("boxes", roles))) is not None:
        with suppress(DataError):
            return _Outline(size, as_boxes(boxes).copy(), fields)
    return _Outline(size, None, fields)
