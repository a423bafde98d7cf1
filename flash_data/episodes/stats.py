"""Statistics for normalising: read, pooled or measured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flash_data.core.info import Stats
from flash_data.errors import DataError

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_QUANTILE_ROWS = 100_000
_QUANTILE_VALUES = 10_000_000


def parsed(stored: Any, file: str | None, dtype: type = np.float32) -> Stats:
    """Feature -> statistic -> numbers, as arrays. Other entries, which some tools add, are left out."""
    if not isinstance(stored, Mapping):
        raise DataError("the statistics are not an object of features", file=file, fix="correct them")
    stats: Stats = {}
    for feature, entry in stored.items():
        for name, values in entry.items() if isinstance(entry, Mapping) else ():
            if name not in ("mean", "std", "min", "max", "count", *QUANTILES) or values is None:
                continue
            try:
                stats.setdefault(feature, {})[name] = np.atleast_1d(np.asarray(values, dtype))
            except (TypeError, ValueError, OverflowError) as error:
                cause = f"the {name!r} of {feature!r} is not an array of numbers"
                raise DataError(cause, file=file, fix="correct it") from error
    return stats


def pooled(parts: Sequence[Stats], rows: Sequence[float]) -> Stats:
    """The statistics of all parts together, for the features that have one shape in all.

    Parts are weighted by their "count", or else by `rows`. Quantiles are averaged, which is approximate.
    """
    result: Stats = {}
    for feature in parts[0]:
        entries = [part.get(feature, {}) for part in parts]
        counted = all(
            "count" in entry and entry["count"].size and entry["count"].flat[0] > 0 for entry in entries
        )
        weights = np.array([entry["count"].flat[0] for entry in entries] if counted else rows, np.float64)
        values = {
            name: np.stack([entry[name] for entry in entries]).astype(np.float64)
            for name, first in entries[0].items()
            if all(name in entry and entry[name].shape == first.shape for entry in entries)
        }
        merged = {name: np.average(stacked, 0, weights) for name, stacked in values.items()}
        merged.update({name: getattr(values[name], name)(0) for name in ("min", "max") if name in values})
        merged.pop("std", None)
        if "std" in values and "mean" in values:
            spread = values["std"] ** 2 + (values["mean"] - merged["mean"]) ** 2
            merged["std"] = np.sqrt(np.average(spread, 0, weights))
        if merged.keys() - {"count"}:
            merged["count"] = np.array([weights.sum()])
            result[feature] = {name: value.astype(np.float32) for name, value in merged.items()}
    return result


def measured(pieces: Iterable[Mapping[str, np.ndarray]], rows: int) -> Stats:
    """Statistics from one pass over the rows. Quantiles come from evenly spaced rows. NaN is left out."""
    sums: dict[str, list[np.ndarray]] = {}
    samples, seen = defaultdict(list), defaultdict[str, int](int)
    for piece in pieces:
        for name, column in piece.items():
            if not len(column):
                continue
            values = column.reshape(len(column), *(column.shape[1:] or (1,))).astype(np.float64)
            stride = 1 + rows // min(_QUANTILE_ROWS, 1 + _QUANTILE_VALUES // values[0].size)
            samples[name].append(values[-seen[name] % stride :: stride].copy())
            seen[name] += len(values)
            # Sums about the first row keep their precision when the mean is far from zero.
            origin, count, total, squares, low, high = sums.get(name) or [
                np.nan_to_num(values[0]), *np.zeros((3, 1)), values[0], values[0]
            ]  # fmt: skip
            sums[name] = [
                origin,
                count + np.count_nonzero(~np.isnan(values), 0),
                total + np.nansum(values - origin, 0),
                squares + np.nansum((values - origin) ** 2, 0),
                np.fmin(low, np.fmin.reduce(values)),
                np.fmax(high, np.fmax.reduce(values)),
            ]
    stats: dict[str, Any] = {}
    for name, (origin, count, total, squares, low, high) in sums.items():
        shift = total / np.maximum(count, 1)
        std = np.sqrt(np.maximum(squares / np.maximum(count, 1) - shift**2, 0))
        sample = np.concatenate(samples[name])
        sample[:, np.isnan(sample).all(0)] = 0
        quantiles = zip(QUANTILES, np.nanquantile(sample, list(QUANTILES.values()), 0), strict=True)
        stats[name] = {"mean": origin + shift, "std": std, "min": low, "max": high, "count": seen[name]}
        stats[name].update(quantiles)
    return parsed(stats, None)
