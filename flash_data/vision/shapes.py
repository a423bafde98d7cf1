"""How Detection finds the masks and keypoints that go with a sample's boxes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from flash_data.core.columns import Keypoints
from flash_data.core.masks import Mask, Masks, drawn
from flash_data.core.placement import Placement
from flash_data.errors import DataError
from flash_data.vision import inputs
from flash_data.vision.box_values import check_keypoints

Pairs = Sequence[Sequence[int]]
# Shards hold arrays under the second name.
MASKS, KEYPOINTS = ("masks", "masks.npy"), ("keypoints", "keypoints.npy")
FLIP_PAIRS = "flip_pairs"
_CORRECT_PAIRS = "correct them, or pass Detection(flip_pairs=...)"
_VISIBLE = 2
_SIDES = (("left", "right"), ("l_", "r_"), ("_l", "_r"), ("l-", "r-"), ("l ", "r "))


def find_shapes(
    samples: Sequence[Mapping[str, Any]], offsets: np.ndarray, sizes: np.ndarray, pairs: Pairs | None = None
) -> dict[str, Any]:
    """The columns "masks" and "keypoints", where the samples have them.

    Args:
        offsets: Those of the samples' boxes.
        sizes: [B, 2], their images' widths and heights.
        pairs: In place of the samples' own flip pairs.
    """
    counts, found = np.diff(offsets).tolist(), dict[str, Any]()
    if (masks := _for_each_box(samples, MASKS, counts)) is not None:
        rows = zip(masks, sizes.tolist(), strict=True)
        found["masks"] = Masks.of((Mask.of(mask, *size) for own, size in rows for mask in own), offsets)
    if (points := _for_each_box(samples, KEYPOINTS, counts)) is not None:
        values = _joined(list(map(as_keypoints, points)))
        is_given = pairs is not None
        pairs = pairs if is_given else _own_pairs(samples)
        if len(values) and pairs and max(map(max, pairs)) >= values.shape[1]:
            cause = f"the flip pairs {pairs!r:.80} do not fit objects of {values.shape[1]} keypoints"
            raise ValueError(f"Detection: {cause}.") if is_given else DataError(cause, fix=_CORRECT_PAIRS)
        found["keypoints"] = Keypoints(values, offsets, pairs).seen(Placement.whole(sizes).view)
    return found


def _for_each_box(
    samples: Sequence[Mapping[str, Any]], names: tuple[str, str], counts: list[int]
) -> list[Any] | None:
    column = inputs.column(samples, *names)
    if all(own is None for own in column):
        return None
    fix = "give one for each box, in every sample; or else give the field another name"
    has_them = [own is not None if count else None for own, count in zip(column, counts, strict=True)]
    if False in has_them and True in has_them:
        raise inputs.misfits(has_them, f"only some samples with boxes have '{names[0]}'", fix)
    found = [() if own is None else own.numpy(force=True) if torch.is_tensor(own) else own for own in column]
    for own, count in zip(found, counts, strict=True):
        listed = isinstance(own, list | tuple) or (isinstance(own, np.ndarray) and own.ndim > 0)
        if not listed or len(own) != count:
            given = f"{len(own)} '{names[0]}'" if listed else f"a {type(own).__name__} as its '{names[0]}'"
            raise DataError(f"the sample has {count} boxes but {given}", fix=fix)
    return found


def as_keypoints(value: Any) -> np.ndarray:
    """float32 [n, K, 3], from that, from COCO's flat rows, or from [n, K, 2]."""
    try:
        points = np.asarray(value, np.float32)
    except (TypeError, ValueError, OverflowError):
        points = np.zeros(1, np.float32)
    if points.ndim == 3 and points.shape[2] == 2:
        return np.concatenate([points, np.full((*points.shape[:2], 1), _VISIBLE, np.float32)], 2)
    if points.ndim == 2 and points.shape[1] % 3 == 0:
        return points.reshape(len(points), points.shape[1] // 3, 3)
    if points.ndim == 3 and points.shape[2] == 3:
        return points
    if not points.size:
        return np.zeros((len(points), 0, 3), np.float32)
    raise DataError(
        f"the keypoints are not as many (x, y, visibility) for each object: {value!r:.80}",
        fix="give them the shape [n, K, 3], with zeros for points that an object lacks",
    )


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    filled = [part for part in parts if len(part)] or [max(parts, key=lambda part: part.shape[1])]
    check_keypoints(max(part.shape[1] for part in filled))
    if len(lengths := {part.shape[1] for part in filled}) > 1:
        cause = f"the objects of one batch have {sorted(lengths)} keypoints"
        raise inputs.misfits(
            [part.shape[1] if len(part) else None for part in parts], cause, "pad them with zeros"
        )
    return np.concatenate(filled)


def _own_pairs(samples: Sequence[Mapping[str, Any]]) -> Pairs | None:
    column = inputs.column(samples, FLIP_PAIRS)
    stated = [own for own in column if own is not None]
    try:
        kinds = [checked_pairs(own) for at, own in enumerate(stated) if not at or own is not stated[0]]
    except ValueError as error:
        raise DataError(f"the sample's {error}", fix=_CORRECT_PAIRS) from None
    if any(kind != kinds[0] for kind in kinds):
        each = [None if own is None else str(checked_pairs(own)) for own in column]
        raise inputs.misfits(each, "the samples of one batch have different flip pairs", _CORRECT_PAIRS)
    return kinds[0] if kinds else None


def checked_pairs(given: Any) -> list[list[int]]:
    try:
        pairs = sorted(sorted((int(left), int(right))) for left, right in given)
    except (TypeError, ValueError, OverflowError):
        pairs = [[-1, -1]]
    numbers = [number for pair in pairs for number in pair]
    if len(set(numbers)) < len(numbers) or min(numbers, default=0) < 0:
        raise ValueError(f"flip_pairs must be pairs of different keypoints, as [(1, 2)], not {given!r:.80}.")
    return pairs


def pairs_by_name(names: Sequence[str]) -> list[list[int]] | None:
    """The points whose names differ only in left and right. None if no name says so."""
    numbers = {name.lower(): number for number, name in enumerate(names)}
    pairs = {
        number: numbers[other]
        for name, number in numbers.items()
        for left, right in _SIDES
        for other in (_swapped(name, left, right),)
        if other != name and other in numbers
    }
    is_clear = pairs and len({*pairs, *pairs.values()}) == 2 * len(pairs)  # no point has two partners
    return checked_pairs(pairs.items()) if is_clear else None


def _swapped(name: str, left: str, right: str) -> str:
    if left == "left" or (name.startswith(left) and left[0] == "l"):
        return name.replace(left, right, 1)
    return name.removesuffix(left) + right if name.endswith(left) else name


def as_fields(column: Masks, row: int, size: Sequence[int], placed: bool) -> Any:
    """A sample's masks. Outlines and runs are only drawn once the picture is `placed`."""
    masks = column[row]
    if placed or (len(masks) and all(mask.is_dense for mask in masks)):
        return torch.from_numpy(drawn(masks, size[0], size[1]))
    return [mask.stored(*size) for mask in masks]
