"""Statistics of what a source gives: read where it gives all its rows as stored, and otherwise measured."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.collate import decode_images
from flash_data.core.reader import Reader
from flash_data.episodes.arguments import check_count, known
from flash_data.episodes.schema import (
    DATASET_INDEX,
    Columns,
    Entry,
    Feature,
    Features,
    Stats,
    anchor_step,
    relative_to,
)
from flash_data.episodes.statistics.sampling import Part, parts_of, pieces, same_draws
from flash_data.errors import DataError
from flash_data.sources.base import Source
from flash_data.sources.convert import as_source
from flash_data.support.randomness import hashed

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_NAMES = ("mean", "std", "min", "max", "count", *QUANTILES)
_QUANTILE_ROWS = 100_000
_QUANTILE_VALUES = 10_000_000
# What the first batch can wait for: plain windows, samples that users' code sees, and those with frames.
_MOST_PLAIN, _MOST_MAPPED, _MOST_DECODED = 100_000, 20_000, 1024
_CAMERA_SAMPLES = 256
_CAMERA_PIXELS = 4096  # of a window
_MOST_LEVEL = 2  # a camera's statistics that go beyond this are not on the scale from 0 to 1


def measure_stats(
    source: str | Source | Path | Any,
    *,
    keys: Sequence[str] | None = None,
    relative: Mapping[str, str] | None = None,
    max_samples: int | None = None,
) -> Stats:
    """Statistics of the samples that a source gives, after its maps, for `Policy(stats=...)`.

    Every step of a window counts, and NaN does not. Memory is bounded, and every rank gets the same result.
    Quantiles are exact up to 100,000 values of each dimension, and beyond that come from a sample of them.
    A whole data set's cameras keep their stored statistics; otherwise 256 of their windows are measured.
    Nothing else decodes video, unless a map or a filter is to see the samples.

    Args:
        source: Anything that `as_source` takes, whose samples are dicts. A Mix is measured as one data set.
        keys: By default all that hold numbers or frames.
        relative: As `Policy` takes it. These keys are measured once they are relative.
        max_samples: Look at only so many samples of each data set, from all over it.

    Returns:
        Key -> "mean", "std", "min", "max", "q01", "q10", "q50", "q90", "q99" and "count", as float32 arrays
        with the shape of one step. A camera's are [3, 1, 1], on a scale from 0 to 1.

    Raises:
        DataError: A key is not there or changes its shape, or no sample can be read.
    """
    if max_samples is not None:
        check_count("max_samples", max_samples, 1, "samples")
    parts = [part for part in parts_of(as_source(source).make_reader()).values() if part.schema.fields]
    if not parts:
        raise DataError("there are no samples to measure", fix="give a source whose samples are dicts")
    fields = {key: feature for part in parts for key, feature in part.schema.fields.items()}
    wanted = known("keys", keys, _measurable(fields), parts[0].name)
    known("relative", relative or (), fields, parts[0].name)
    numbers = [key for key in wanted if not fields[key].is_camera]
    stats = summarized(
        steps for part in parts for steps in _steps(part, numbers, relative or {}, max_samples)
    )
    for camera in set(wanted) - set(numbers):
        having = [part for part in parts if camera in part.schema.fields]
        stats |= pooled([statistics_of(part, {camera: ("mean", "std")}, {}) for part in having])
    return {key: stats[key] for key in wanted}


def stats_of_derived(reader: Reader) -> Stats:
    """The attribute `stats` of what `map`, `split` and their like have made of a data set."""
    part = Part(reader)
    if part.windows is not None and not part.is_mapped:
        return part.windows.stored_stats()
    return statistics_of(part, dict.fromkeys(_measurable(part.schema.fields), ()), {})


def statistics_of(part: Part, needs: Mapping[str, Collection[str]], relative: Mapping[str, str]) -> Stats:
    """One data set's statistics of some of its keys, once those in `relative` have been made so.

    Args:
        needs: Key -> the statistics that are wanted of it.
    """
    cameras = {key for key in needs if part.schema.fields[key].is_camera}
    found: Stats = {}
    # Stored ones describe every episode, as it is before any function of the user's.
    is_whole = part.stored is not None and part.stored.is_whole and not part.runs_user_code
    absolute = needs.keys() - relative.keys()
    if part.windows is not None and is_whole and part.size == len(part.windows) and absolute:
        for key, entry in part.windows.stored_stats().items():
            usable = by_channel(entry) if key in cameras else entry
            if key in absolute and usable is not None and usable.keys() >= set(needs[key]):
                found[key] = usable
    missing = [key for key in needs if key not in found]
    found |= measured(part, [key for key in missing if key not in cameras], relative, _most_samples(part))
    found |= measured(part, [key for key in missing if key in cameras], {}, _CAMERA_SAMPLES)
    # Pooling weighs a data set by the samples that its statistics stand for.
    size = part.size or (1 if part.windows is None else len(part.windows))
    return {key: found[key] | {"count": np.array([size], np.float32)} for key in needs}


def measured(part: Part, keys: Sequence[str], relative: Mapping[str, str], limit: int) -> Stats:
    return summarized(_steps(part, keys, relative, limit))


def _most_samples(part: Part) -> int:
    if not part.runs_user_code:
        return _MOST_PLAIN
    return _MOST_DECODED if part.stored is not None and part.stored.schema.fields else _MOST_MAPPED


def _measurable(fields: Features) -> list[str]:
    numeric = [key for key, feature in fields.items() if feature.dtype != "object"]
    return [key for key in numeric if not key.endswith("_is_pad") and key != DATASET_INDEX]


def _steps(
    part: Part, keys: Sequence[str], relative: Mapping[str, str], limit: int | None
) -> Iterator[Columns]:
    """Piece by piece, each key's steps along the first axis."""
    fields = part.schema.fields
    keys = [key for key in keys if key in fields]
    if not keys:
        return
    origins = {key: relative[key] for key in keys if key in relative}
    for key, origin in origins.items():
        anchor_step(key, origin, fields)  # refuses an origin that is not there
    reader = part.reader if any(fields[key].is_camera for key in keys) else part.numbers_reader()
    faults: list[DataError] = []
    is_empty = True
    with same_draws():
        for samples in pieces(reader, limit, faults):
            is_empty = False
            columns = {key: _stacked(samples, key, part) for key in {*keys, *origins.values()}}
            columns |= {key: relative_to(key, origin, columns, fields)[0] for key, origin in origins.items()}
            yield {key: _by_step(columns[key], fields[key]) for key in keys}
    if faults and is_empty:
        raise faults[0]
    if faults:
        logging.getLogger("flash_data").warning(
            "Statistics were measured without %d damaged samples, such as this: %s", len(faults), faults[0]
        )


def _stacked(samples: Sequence[Any], key: str, part: Part) -> np.ndarray:
    feature = part.schema.fields[key]
    try:
        column = samples.columns[key] if isinstance(samples, Batch) else [sample[key] for sample in samples]
        values = np.asarray(decode_images(column, rgb=True) if feature.is_camera else column)
    except (KeyError, ValueError):
        values = np.empty((0, 0))
    fits = values.shape[1:] == feature.shape or (feature.is_camera and values.ndim == 1 + len(feature.shape))
    if len(values) != len(samples) or not fits:
        raise DataError(
            f"{key!r} cannot be measured, because not every sample has it in the shape {list(feature.shape)}",
            file=part.name,
            fix="give it one shape with .map(), or leave it out of keys= or normalize=",
        )
    return values


def _by_step(values: np.ndarray, feature: Feature) -> np.ndarray:
    """For a camera, some pixels of each window."""
    if not feature.is_camera:
        return values.reshape(-1, *feature.step_shape)
    area = values.shape[-2] * values.shape[-1]
    frames = values.reshape(len(values), -1, 3, area)
    chosen = np.arange(frames.shape[1] * area)
    if len(chosen) > _CAMERA_PIXELS:
        chosen = np.random.default_rng(0).integers(len(chosen), size=_CAMERA_PIXELS)
    steps, pixels = np.divmod(chosen, area)
    return frames[:, steps, :, pixels].reshape(-1, 3, 1, 1) / 255


def summarized(pieces: Iterable[Columns], rows: int | None = None) -> Stats:
    """Statistics from one pass over the rows, whose number may be known. NaN is left out."""
    summaries: dict[str, _Summary] = {}
    for piece in pieces:
        for name, column in piece.items():
            if not len(column):
                continue
            values = column.astype(np.float64)
            values = values[:, None] if values.ndim == 1 else values
            if name not in summaries:
                summaries[name] = _Summary(values[0], rows)
            if (shape := summaries[name].shape) != values.shape[1:]:
                raise DataError(
                    f"{name!r} has the shape {list(shape)} in one data set and "
                    f"{list(values.shape[1:])} in another",
                    fix="measure each data set alone, or leave it out of keys=",
                )
            summaries[name].add(values)
    return parsed({name: summary.result() for name, summary in summaries.items()}, None)


class _Summary:
    """Sums of the rows that pass by, and for quantiles some of them: evenly spaced, if `rows` is known."""

    def __init__(self, first: np.ndarray, rows: int | None) -> None:
        self.shape = first.shape
        self._origin = np.nan_to_num(first)  # sums about it keep their precision when the mean is far from 0
        self._count, self._total, self._squares = np.zeros((3, *first.shape))
        self._low = self._high = first
        self._room = min(_QUANTILE_ROWS, 1 + _QUANTILE_VALUES // first.size)
        self._is_even = rows is not None
        self._stride = 1 if rows is None else 1 + rows // self._room
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []  # ranks and rows
        self._seen = self._held = 0

    def add(self, values: np.ndarray) -> None:
        shifted, is_nan = values - self._origin, np.isnan(values)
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
        # Among windows, a stride could meet one step of every window.
        self._keep(places if self._is_even else hashed(0, places), values)
        while self._held > self._room and not self._is_even:
            kept, self._kept, self._held = self._kept, [], 0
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
        for name, values in entry.items() if isinstance(entry, Mapping) else ():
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
