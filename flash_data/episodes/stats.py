"""Statistics for normalising: read, pooled or measured."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flash_data.errors import DataError
from flash_data.support.randomness import hashed

Stats = dict[str, dict[str, np.ndarray]]
DATASET_INDEX = "dataset_index"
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


class _Spaced:
    """At most about `room` of the rows that pass by: evenly spaced ones, if their number is known."""

    def __init__(self, room: int, rows: int | None) -> None:
        self._room, self._is_even = room, rows is not None
        self._stride = 1 if rows is None else 1 + rows // room
        self._ranks: list[np.ndarray] = []
        self._held = self.seen = 0
        self.kept: list[np.ndarray] = []

    def add(self, values: np.ndarray) -> None:
        ranks = np.arange(self.seen, self.seen + len(values))
        ranks = ranks if self._is_even else hashed(0, ranks)  # a stride could meet one step of every window
        self.seen += len(values)
        self._keep(ranks, values)
        while self._held > self._room and not self._is_even:
            held = zip(self._ranks, self.kept, strict=True)
            self._stride, self._ranks, self.kept, self._held = 2 * self._stride, [], [], 0
            for ranks, values in held:
                self._keep(ranks, values)

    def _keep(self, ranks: np.ndarray, values: np.ndarray) -> None:
        chosen = ranks % self._stride == 0
        self._ranks.append(ranks[chosen])
        self.kept.append(values[chosen])
        self._held += len(self.kept[-1])


def measured(pieces: Iterable[Mapping[str, np.ndarray]], rows: int | None) -> Stats:
    """Statistics from one pass over the rows. Quantiles come from some of them. NaN is left out."""
    sums: dict[str, list[np.ndarray]] = {}
    samples: dict[str, _Spaced] = {}
    for piece in pieces:
        for name, column in piece.items():
            if not len(column):
                continue
            values = column.reshape(len(column), *(column.shape[1:] or (1,))).astype(np.float64)
            if name not in sums:
                samples[name] = _Spaced(min(_QUANTILE_ROWS, 1 + _QUANTILE_VALUES // values[0].size), rows)
                # Sums about the first row keep their precision when the mean is far from zero.
                sums[name] = [np.nan_to_num(values[0]), *np.zeros((3, 1)), values[0], values[0]]
            origin, count, total, squares, low, high = sums[name]
            if origin.shape != values.shape[1:]:
                raise DataError(
                    f"{name!r} has the shape {list(origin.shape)} in one data set and "
                    f"{list(values.shape[1:])} in another",
                    fix="measure each data set alone, or leave it out of keys=",
                )
            samples[name].add(values)
            shifted, is_nan = values - origin, np.isnan(values)
            shifted[is_nan] = 0
            sums[name] = [
                origin,
                count + len(values) - (np.count_nonzero(is_nan, 0) if is_nan.any() else 0),
                total + shifted.sum(0),
                squares + np.square(shifted, out=shifted).sum(0),
                np.fmin(low, np.fmin.reduce(values)),
                np.fmax(high, np.fmax.reduce(values)),
            ]
    stats: dict[str, Any] = {}
    for name, (origin, count, total, squares, low, high) in sums.items():
        shift = total / np.maximum(count, 1)
        std = np.sqrt(np.maximum(squares / np.maximum(count, 1) - shift**2, 0))
        sample = np.concatenate(samples[name].kept)
        sample[:, np.isnan(sample).all(0)] = 0
        quantiles = zip(QUANTILES, np.nanquantile(sample, list(QUANTILES.values()), 0), strict=True)
        stats[name] = {
            "mean": origin + shift,
            "std": std,
            "min": low,
            "max": high,
            "count": samples[name].seen,
        }
        stats[name].update(quantiles)
    return parsed(stats, None)
