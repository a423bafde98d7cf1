"""Statistics of what a source gives: the stored ones where they still hold, and else measured ones."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flash_data.core.collate import decode_images
from flash_data.core.reader import IndexedReader, Reader
from flash_data.episodes import sampling
from flash_data.episodes.aligning import anchor_step, relative_to
from flash_data.episodes.description import DataSet, Feature, describe
from flash_data.episodes.scaling import by_channel
from flash_data.episodes.sources.arguments import check_count, known
from flash_data.episodes.stats import DATASET_INDEX, Stats, measured, pooled
from flash_data.errors import DataError
from flash_data.sources.base import Source
from flash_data.sources.convert import as_source

# What is measured before the first batch: plain rows, samples that users' code sees, and decoded ones.
_MOST_ROWS, _MOST_MAPPED, _MOST_DECODED = 100_000, 20_000, 1024
_CAMERA_SAMPLES = 256
_CAMERA_PIXELS = 4096  # of a window
Needs = Mapping[str, Collection[str]]  # key -> the statistics that are wanted of it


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
    A camera keeps its stored statistics unless a map changes it; otherwise 256 of its windows are measured.
    Nothing else decodes video, except a key that a map works out from frames.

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
    readers = sampling.each_data_set(as_source(source).make_reader()).values()
    sets = [(reader, described) for reader in readers if (described := describe(reader)).fields]
    if not sets:
        raise DataError("there are no samples to measure", fix="give a source whose samples are dicts")
    fields = {key: field for _, described in sets for key, field in described.fields.items()}
    wanted = known("keys", keys, _measurable(fields), name_of(sets[0][0]))
    known("relative", relative or (), fields, name_of(sets[0][0]))
    numbers = [key for key in wanted if not fields[key].is_camera]
    each = (
        _values(reader, described, numbers, relative or {}, max_samples, None) for reader, described in sets
    )
    stats = measured((piece for values in each for piece in values), None)
    for key in set(wanted) - set(numbers):
        filmed = [(reader, described) for reader, described in sets if key in described.fields]
        parts = [statistics_of(reader, described, {key: ("mean", "std")}, {}) for reader, described in filmed]
        stats |= pooled(parts, [rows_in(reader) for reader, _ in filmed])
    return {key: stats[key] for key in wanted}


def stats_after_map(reader: Reader) -> Stats:
    """The `stats` of a mapped data set."""
    if not sampling.is_mapped(reader):
        return stored_stats(reader)
    described = describe(reader)
    return statistics_of(reader, described, dict.fromkeys(_measurable(described.fields), ()), {})


def statistics_of(reader: Reader, described: DataSet, needs: Needs, relative: Mapping[str, str]) -> Stats:
    """One data set's statistics of these keys, which it has, once those in `relative` have been made so."""
    cameras = {key for key in needs if described.fields[key].is_camera}
    stored = dict(stored_stats(reader) if needs.keys() - relative.keys() else {})
    stored |= {key: by_channel(stored[key]) or {} for key in cameras & stored.keys()}
    usable = {
        key
        for key in needs
        if stored.get(key) and key not in relative and set(needs[key]) <= stored[key].keys()
    }
    usable -= {*described.mapped, *described.stepped}
    in_doubt = usable if sampling.is_mapped(reader) else set()
    # Whether a map changes a key may depend on the sample, so it is watched on all that are measured.
    watch = sampling.ChangeWatch(in_doubt - cameras)
    numbers = [key for key in needs if key not in cameras and key not in usable - in_doubt]
    found = measure(reader, described, numbers, relative, None, watch)
    usable -= watch.changed | _changed_cameras(reader, cameras & in_doubt)
    found |= measure(reader, described, sorted(cameras - usable), {}, _CAMERA_SAMPLES)
    # Pooling weighs a data set by the rows that its statistics stand for.
    whole = np.array([rows_in(reader)], np.float32)
    chosen = np.array([len(reader)], np.float32) if isinstance(reader, IndexedReader) else whole
    return {
        key: stored[key] | {"count": whole} if key in usable else found[key] | {"count": chosen}
        for key in needs
    }


def measure(
    reader: Reader,
    described: DataSet,
    keys: Sequence[str],
    relative: Mapping[str, str],
    limit: int | None,
    watch: sampling.ChangeWatch | None = None,
) -> Stats:
    """From at most `limit` samples, or else as many as the first batch can wait for."""
    if keys and limit is None:
        limit = (
            _MOST_MAPPED if sampling.sees_frames(reader) or not sampling.windows_in(reader) else _MOST_ROWS
        )
        limit = _MOST_DECODED if sampling.frames_matter(reader, keys) else limit
    return measured(_values(reader, described, keys, relative, limit, watch), None)


def stored_stats(reader: Reader) -> Stats:
    windows = sampling.windows_in(reader)
    return windows.source.stats if windows is not None and windows.is_as_stored else {}


def name_of(reader: Reader) -> str:
    windows = sampling.windows_in(reader)
    return "the source" if windows is None else windows.source._name


def rows_in(reader: Reader) -> int:
    if (windows := sampling.windows_in(reader)) is not None:
        return int(windows.source._starts[-1])
    return len(reader) if isinstance(reader, IndexedReader) else 1


def _measurable(fields: Mapping[str, Feature]) -> list[str]:
    return [
        key
        for key, field in fields.items()
        if field.dtype != "object" and not key.endswith("_is_pad") and key != DATASET_INDEX
    ]


def _changed_cameras(reader: Reader, cameras: set[str]) -> set[str]:
    if not cameras:
        return set()
    watch = sampling.ChangeWatch(cameras)
    try:
        sampling.first_samples(sampling.rebuilt(reader, sampling.noise, watch), 16)
    except Exception:  # a function needs real frames
        return cameras
    return watch.changed


def _values(
    reader: Reader,
    described: DataSet,
    keys: Sequence[str],
    relative: Mapping[str, str],
    limit: int | None,
    watch: sampling.ChangeWatch | None,
) -> Iterator[dict[str, np.ndarray]]:
    """Piece by piece, each key's steps along the first axis."""
    fields = described.fields
    keys = [key for key in keys if key in fields]
    if not keys:
        return
    for key in relative.keys() & set(keys):
        anchor_step(key, relative[key], fields)
    read = {*keys, *(relative[key] for key in keys if key in relative)}
    made = sampling.blank if sampling.sees_frames(reader) else sampling.nothing
    stand_in = None if sampling.frames_matter(reader, read) else made
    faults: list[DataError] = []
    count = 0
    with sampling.same_draws():
        for samples in sampling.pieces(sampling.rebuilt(reader, stand_in, watch), limit, faults):
            count += len(samples)
            columns = {key: _stacked(samples, key, fields[key], reader) for key in read}
            columns |= {
                key: relative_to(key, relative[key], columns, fields)[0] for key in keys if key in relative
            }
            yield {key: _steps(columns[key], fields[key]) for key in keys}
    if faults and not count:
        raise faults[0]
    if faults:
        logging.getLogger("flash_data").warning(
            "Statistics were measured without %d damaged samples, such as this: %s", len(faults), faults[0]
        )


def _stacked(samples: Sequence[Any], key: str, field: Feature, reader: Reader) -> np.ndarray:
    try:
        column = sampling.column_of(samples, key)
        values = np.asarray(decode_images(column, rgb=True) if field.is_camera else column)
    except (KeyError, ValueError):
        values = np.empty((0, 0))
    fits = values.shape[1:] == field.shape or (field.is_camera and values.ndim == 1 + len(field.shape))
    if len(values) != len(samples) or not fits:
        raise DataError(
            f"{key!r} cannot be measured, because not every sample has it in the shape {list(field.shape)}",
            file=name_of(reader),
            fix="give it one shape with .map(), or leave it out of keys= or normalize=",
        )
    return values


def _steps(values: np.ndarray, field: Feature) -> np.ndarray:
    if not field.is_camera:
        return values.reshape(-1, *field.step_shape)
    frames = values.reshape(len(values), -1, 3, values.shape[-2] * values.shape[-1])
    size = frames.shape[1] * frames.shape[3]
    some = (
        np.arange(size)
        if size <= _CAMERA_PIXELS
        else np.random.default_rng(0).integers(size, size=_CAMERA_PIXELS)
    )
    steps, pixels = np.divmod(some, frames.shape[3])
    return frames[:, steps, :, pixels].reshape(-1, 3, 1, 1) / 255
