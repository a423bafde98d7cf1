"""Statistics as arrays: summed up from rows, parsed, and pooled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flash_data.episodes.schema import Columns
from flash_data.errors import DataError
from flash_data.support.randomness import hashed

Entry = dict[str, np.ndarray]  # one key's statistics
Stats = dict[str, Entry]
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_NAMES = ("mean", "std", "min", "max", "count", *QUANTILES)
_QUANTILE_ROWS = 100_000
_QUANTILE_VALUES = 10_000_000
_MOST_LEVEL = 2  # a camera's statistics that go beyond this are not on the scale from 0 to 1


def summarized(pieces: Iterable[Columns]) -> Stats:
    """Statistics from one pass over the rows. NaN is left out."""
    summaries: dict[str, _Summary] = {}
    for piece in pieces:
        for name, column in piece.items():
            if not len(column):
                continue
            values = column.astype(np.float64)
            values = values[:, None] if values.ndim == 1 else values
            if name not in summaries:
                summaries[name] = _Summary(values[0])
            if (shape := summaries[name].shape) != values.shape[1:]:
                raise DataError(
                    f"{name!r} has the shape {list(shape)} in one data set and "
                    f"{list(values.shape[1:])} in another",
                    fix="measure each data set alone, or leave it out of keys=",
                )
            summaries[name].add(values)
    return parsed({name: summary.result() for name, summary in summaries.items()}, None)


class _Summary:
    """Sums of the rows that pass by, and for quantiles a share of them that halves as room runs out."""

    def __init__(self, first: np.ndarray) -> None:
        self.shape = first.shape
        self._origin = np.nan_to_num(first)  # sums about it keep their precision when the mean is far from 0
        self._count, self._total, self._squares = np.zeros((3, *first.shape))
        self._low = self._high = first
        self._room = min(_QUANTILE_ROWS, 1 + _QUANTILE_VALUES // first.size)
        self._stride = 1
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []  # ranks and rows
        self._seen = self._held = 0

    def add(self, values: np.ndarray) -> None:
        shifted = values - self._origin
        is_nan = np.isnan(values)
        self._count += len(values)
        if is_nan.any():
            shifted[is_nan] = 0
            self._count -= np.count_nonzero(is_nan, 0)
        self._total += shifted.sum(0)
        self._squares += np.square(shifted, out=shifted).sum(0)
        self._low = np.fmin(self._low, np.fmin.reduce(values))
        self._high = np.fmax(self._high, np.fmax.reduce(values))

        places = np.arange(self._seen, self._seen + len(values))
        self._seen += len(values)
        self._keep(hashed(0, places), values)  # a plain stride could meet one step of every window
        while self._held > self._room:
            kept, self._kept = self._kept, []
            self._held = 0
            self._stride *= 2
            for ranks, rows in kept:
                self._keep(ranks, rows)

    def _keep(self, ranks: np.ndarray, values: np.ndarray) -> None:
        chosen = ranks % self._stride == 0
        self._kept.append((ranks[chosen], values[chosen]))
        self._held += int(np.count_nonzero(chosen))

    def result(self) -> dict[str, Any]:
        count = np.maximum(self._count, 1)
        shift = self._total / count
        variance = np.maximum(self._squares / count - shift**2, 0)
        sample = np.concatenate([rows for _, rows in self._kept])
        sample[:, np.isnan(sample).all(0)] = 0
        quantiles = np.nanquantile(sample, list(QUANTILES.values()), 0)
        return {
            "mean": self._origin + shift,
            "std": np.sqrt(variance),
            "min": self._low,
            "max": self._high,
            "count": self._seen,
            **dict(zip(QUANTILES, quantiles, strict=True)),
        }


def parsed(stored: Any, file: str | None, dtype: type = np.float32) -> Stats:
    """Feature -> statistic -> numbers, as arrays. Other entries, which some tools add, are left out."""
    if not isinstance(stored, Mapping):
        raise DataError("the statistics are not an object of features", file=file, fix="correct them")
    stats: Stats = {}
    for feature, entry in stored.items():
        if not isinstance(entry, Mapping):
            continue
        for name, values in entry.items():
            if name not in _NAMES or values is None:
                continue
            try:
                stats.setdefault(feature, {})[name] = np.atleast_1d(np.asarray(values, dtype))
            except (TypeError, ValueError, OverflowError) as error:
                cause = f"the {name!r} of {feature!r} is not an array of numbers"
                raise DataError(cause, file=file, fix="correct it") from error
    return stats


def pooled(parts: Sequence[Stats], rows: Sequence[float] = ()) -> Stats:
    """The statistics of all parts together. Each is weighted by its "count", or else by its `rows`."""
    result = {}
    for feature in parts[0]:
        entries = [part.get(feature, {}) for part in parts]
        counts = [entry["count"].flat[0] for entry in entries if np.size(entry.get("count", ()))]
        is_counted = len(counts) == len(entries) and all(count > 0 for count in counts)
        entry = pooled_entry(entries, counts if is_counted else rows)
        if entry.keys() - {"count"}:
            result[feature] = entry
    return result


def pooled_entry(entries: Sequence[Entry], weights: Sequence[float]) -> Entry:
    """Those statistics that have one shape in all entries. Quantiles are averaged, which is approximate."""
    shares = np.array(weights, np.float64)
    values = {
        name: np.array([entry[name] for entry in entries], np.float64)
        for name, first in entries[0].items()
        if all(name in entry and entry[name].shape == first.shape for entry in entries)
    }
    merged = {name: np.average(each, 0, shares) for name, each in values.items() if name != "std"}
    if "min" in values:
        merged["min"] = values["min"].min(0)
    if "max" in values:
        merged["max"] = values["max"].max(0)
    if "std" in values and "mean" in values:
        spread = values["std"] ** 2 + (values["mean"] - merged["mean"]) ** 2
        merged["std"] = np.sqrt(np.average(spread, 0, shares))
    merged["count"] = np.array([shares.sum()])
    return {name: value.astype(np.float32) for name, value in merged.items()}


def by_channel(entry: Entry) -> Entry | None:
    """A camera's statistics as [3, 1, 1]. None if they are of something else than levels from 0 to 1."""
    values = {stat: value for stat, value in entry.items() if stat != "count"}
    if not all(value.size in (1, 3) and value.max() <= _MOST_LEVEL for value in values.values()):
        return None
    return entry | {stat: np.resize(value, (3, 1, 1)) for stat, value in values.items()}
