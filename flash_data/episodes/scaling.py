"""From statistics to the centre and spread that normalise a key, and which shapes those fit."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from flash_data.episodes.description import Feature
from flash_data.episodes.stats import Stats, pooled
from flash_data.errors import DataError

NEEDS = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantiles": ("q01", "q99")}
MEASURE = "pass Policy(stats=fd.episodes.measure_stats(source))"
Entry = dict[str, np.ndarray]
Scale = tuple[torch.Tensor, torch.Tensor]  # centre and spread
_CONSTANT = 1e-8  # a value that varies less is only centred, so that rounding noise is not blown up


def needed(stats: Stats, modes: Mapping[str, str], name: str, rows: int | None = None) -> Stats:
    """Just what these modes use, checked, and a "count" for pooling: `rows`, or else their own."""
    result = {}
    for key, mode in modes.items():
        if not set(NEEDS[mode]) <= stats.get(key, {}).keys():
            there = (
                ", ".join(stats[key]) if key in stats else f"statistics of {', '.join(stats) or 'nothing'}"
            )
            raise DataError(
                f"normalising {key!r} by {mode} needs its {' and '.join(NEEDS[mode])}, "
                f"but there are only {there}",
                file=name,
                fix=f"check the key, choose another mode, or {MEASURE}",
            )
        first, second = (stats[key][stat] for stat in NEEDS[mode])
        if first.shape != second.shape or not np.isfinite([first, second]).all():
            cause = f"the statistics of {key!r} are not finite numbers of one shape"
            raise DataError(cause, file=name, fix=f"correct them, or {MEASURE}")
        count = np.array([rows or max(1, *np.ravel(stats[key].get("count", 1)))], np.float32)
        result[key] = dict(zip((*NEEDS[mode], "count"), (first, second, count), strict=True))
    return result


def scale_of(
    key: str, mode: str, entries: Sequence[Entry | None], width: int | None, per_source: bool
) -> Scale:
    """For all data sets together, or along a first axis for each. Padding is left as it is."""
    shapes = {entry[NEEDS[mode][0]].shape for entry in entries if entry}
    if not shapes:
        raise DataError(f"there are no statistics of {key!r}", fix=f"check the key, or {MEASURE}")
    if width is not None and max(shape[-1] for shape in shapes) > width:
        raise DataError(
            f"the statistics of {key!r} have more dimensions than pad_to[{key!r}], which is {width}"
        )
    if len({shape if width is None else shape[:-1] for shape in shapes}) > 1:
        first, second, *_ = sorted(shapes)
        raise DataError(
            f"{key!r} has the shape {list(first)} in one data set and {list(second)} in another",
            fix=f"pad it with Policy(pad_to={{{key!r}: ...}})",
        )
    shape = max(shapes) if width is None else (*max(shapes)[:-1], width)
    centre, spread = np.zeros((len(entries), *shape), np.float32), np.ones((len(entries), *shape), np.float32)
    for number, entry in enumerate(entries if per_source else [_pooled(list(filter(None, entries)), mode)]):
        if entry:
            one, other = (entry[stat] for stat in NEEDS[mode])
            place = number, ..., slice(one.shape[-1])
            centre[place], spread[place] = (
                (one, other) if mode == "mean_std" else ((one + other) / 2, (other - one) / 2)
            )
    spread[spread < _CONSTANT] = 1
    rows = slice(None) if per_source else 0
    return torch.tensor(centre[rows]), torch.tensor(spread[rows])


def _pooled(entries: Sequence[Entry], mode: str) -> Entry:
    """Each dimension over the data sets that have it. Other episodes of one data set do not count again."""
    stats, pieces = NEEDS[mode], []
    distinct = {b"".join(entry[stat].tobytes() for stat in stats): entry for entry in entries}.values()
    ends = sorted({entry[stats[0]].shape[-1] for entry in distinct})
    for start, end in zip([0, *ends], ends, strict=False):
        having = [entry for entry in distinct if entry[stats[0]].shape[-1] >= end]
        cut = [{"": {stat: entry[stat][..., start:end] for stat in stats}} for entry in having]
        pieces.append(pooled(cut, [entry["count"][0] for entry in having])[""])
    return {stat: np.concatenate([piece[stat] for piece in pieces], -1) for stat in stats}


def fitted(key: str, shape: Sequence[int], field: Feature, name: str | None = None) -> tuple[int, ...]:
    """The shape in which statistics of this shape apply to a sample's field, from its last axis on."""
    shape, step = tuple(shape), field.step_shape
    is_picture = len(step) >= 3 and step[-3] == 3 and (field.is_camera or shape[-1] != step[-1])
    if is_picture and math.prod(shape) in (1, 3):
        return math.prod(shape), 1, 1
    if shape == (1,) and not step:
        return ()
    by_channel = len(step) >= 3 and shape == (step[-3], 1, 1)
    in_unmarked_window = field.steps is None and shape == step[1:]
    if shape in (step, field.shape) or by_channel or in_unmarked_window:
        return shape
    raise DataError(
        f"{key!r} has the shape {list(step)}, but its statistics have the shape {list(shape)}",
        file=name,
        fix=f"correct them, or {MEASURE}",
    )


def by_channel(entry: Entry) -> Entry | None:
    """A camera's statistics as [3, 1, 1]. None if they are of something else than levels from 0 to 1."""
    values = {stat: value for stat, value in entry.items() if stat != "count"}
    if not all(value.size in (1, 3) and value.max() <= 2 for value in values.values()):
        return None
    return entry | {stat: np.resize(value, (3, 1, 1)) for stat, value in values.items()}
