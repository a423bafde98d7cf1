"""What each data set of a source gives, and its statistics: as stored, or measured on real samples."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.collate import decode_images
from flash_data.core.reader import Epoch, IndexedReader, Reader, ShardedReader, closing_chunks, readers_in
from flash_data.episodes.schema import (
    DATASET_INDEX,
    Columns,
    DataSet,
    Feature,
    Features,
    anchor_step,
    features_of,
    relative_to,
)
from flash_data.episodes.sources import check_count, known
from flash_data.episodes.statistics import Stats, by_channel, pooled, summarized
from flash_data.errors import DataError, Throttled
from flash_data.io.transfer import Changed, Outage
from flash_data.sources.base import Source, SubclassReader
from flash_data.sources.convert import as_source
from flash_data.sources.derived.mapped import Filtered, Mapped, MappedIndexed, MappedSharded, filtered
from flash_data.sources.derived.mix import mix_in
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper, layers
from flash_data.support.randomness import hashed
from flash_data.support.seeding import restoring_generators, seed_globals

# What the first batch can wait for: plain windows, samples that users' code sees, and those with frames.
_MOST_PLAIN, _MOST_MAPPED, _MOST_DECODED = 100_000, 20_000, 1024
_CAMERA_SAMPLES = 256
_CAMERA_PIXELS = 4096  # of a window
_PIECE_BYTES = 32 << 20
_MOST_AT_ONCE = 4096
_WATCHED_SAMPLES = 8  # on so many it is noted which keys a map changes
_TRIED_SAMPLES = 64  # to find one that is not damaged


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
    reader = as_source(source).make_reader()
    parts = [part for part in parts_of(reader, to_measure=True).values() if part.schema.fields]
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


class Stored(NamedTuple):
    """What is known of windows without loading one. Keys have the names that samples get.

    Attributes:
        name: The data set, for messages.
        schema: Its `fields` are the cameras alone.
        is_whole: All of its episodes are chosen.
        is_subclassed: A user's class makes the samples.
    """

    name: str
    schema: DataSet
    offsets: dict[str, tuple[int, ...]]
    is_whole: bool
    is_subclassed: bool


class EpisodeReader(IndexedReader):
    """The reader of `LeRobot` and `Windows`."""

    def stored(self) -> Stored:
        raise NotImplementedError

    def stored_stats(self) -> Stats:
        """Of all the rows, chosen or not."""
        raise NotImplementedError

    def without_cameras(self) -> Reader:
        raise NotImplementedError


class Part:
    """One data set of a reader, inside all the maps and filters that its samples pass."""

    def __init__(self, reader: Reader) -> None:
        *wrappers, innermost = layers(reader)
        self.reader = reader
        self.windows = innermost if isinstance(innermost, EpisodeReader) else None
        self.stored = stored = None if self.windows is None else self.windows.stored()
        self.name = "the source" if stored is None else stored.name
        is_subclassed = stored is not None and stored.is_subclassed
        self.is_mapped = is_subclassed or any(isinstance(layer, Mapped) for layer in wrappers)
        is_filtered = any(isinstance(layer, Filtered) for layer in wrappers)
        self.runs_user_code = stored is None or self.is_mapped or is_filtered

    @property
    def size(self) -> int | None:
        if isinstance(self.reader, IndexedReader):
            return len(self.reader)
        return self.reader.count() if isinstance(self.reader, ShardedReader) else None

    def through(self, functions: Sequence[Callable[[Any], Any]]) -> Part:
        decoded = _mapped(self.reader, partial(decode_images, rgb=True))
        return Part(reduce(_mapped, functions, decoded))

    def numbers_reader(self) -> Reader:
        """It decodes no frames, unless a user's function is to see them."""
        return self.reader if self.runs_user_code else _rebuilt(self.reader, _without_cameras)

    @cached_property
    def schema(self) -> DataSet:
        """By a few of its samples."""
        changed = set[str]()
        if self.stored is not None and self.is_mapped:
            samples = first_samples(_rebuilt(self.reader, partial(_watched, changed)), _WATCHED_SAMPLES)
        else:
            samples = first_samples(self.numbers_reader(), 1)
        sample = decode_images(samples[0], rgb=True) if samples else None
        if not isinstance(sample, Mapping):
            return DataSet()
        fields = features_of(sample)
        index = int(sample[DATASET_INDEX]) if isinstance(sample.get(DATASET_INDEX), Real) else None
        if self.windows is None or self.stored is None:
            return DataSet(fields=fields, index=index)
        stored = self.stored
        cameras = stored.schema.fields
        if not self.runs_user_code:
            fields |= cameras
        before = cameras if self.is_mapped else fields
        if self.is_mapped and not stored.is_subclassed:
            with contextlib.suppress(DataError):
                before = features_of(first_samples(self.windows.without_cameras(), 1)[0]) | cameras
        fields = {key: _in_time(key, found, before, stored.offsets) for key, found in fields.items()}
        sizes = {key: feature.shape[-2:] for key, feature in fields.items()}
        resized = [key for key in stored.schema.resized if sizes.get(key) == cameras[key].shape[-2:]]
        mapped = sorted(changed & fields.keys())
        return replace(stored.schema, fields=fields, resized=resized, mapped=mapped, index=index)


def parts_of(reader: Reader, to_measure: bool) -> dict[int, Part]:
    """By `dataset_index`."""
    if to_measure and any(
        isinstance(each, SubclassReader) and mix_in(each) is not None for each in readers_in(reader)
    ):
        raise TypeError(
            "The data sets of a Mix are measured one by one, so a subclass's own __getitem__ or get_batch "
            "would be passed over. Change the samples with .map() instead."
        )
    return {number: Part(alone) for number, alone in _unmixed(reader).items()}


def _unmixed(reader: Reader) -> dict[int, Reader]:
    mix = mix_in(reader)
    if mix is None:
        return {0: reader}
    found = {}
    for owner, part in enumerate(mix.parts):
        for number, alone in _unmixed(part).items():
            kind = _TaggedIndexed if isinstance(alone, IndexedReader) else _TaggedSharded
            alone = kind(alone, partial(mix.tagged, owner))
            for layer in reversed(layers(reader)):
                if isinstance(layer, Mapped):
                    alone = _mapped(alone, layer.function)
                elif isinstance(layer, Filtered):
                    alone = filtered(alone, layer.function)
            found[mix.numbers[owner] + number] = alone
    return found


class _Tagged(Wrapper):
    """One source of a Mix, with its `dataset_index`."""

    def __init__(self, inner: Reader, tag: Callable[[Sequence[Any]], Sequence[Any]]) -> None:
        super().__init__(inner)
        self._tag = tag

    def load(self, refs: Any) -> Sequence[Any]:
        return self._tag(self.inner.load(refs))


class _TaggedIndexed(_Tagged, IndexedWrapper):
    pass


class _TaggedSharded(_Tagged, ShardedWrapper):
    pass


def _mapped(reader: Reader, function: Callable[[Any], Any]) -> Reader:
    kind = MappedIndexed if isinstance(reader, IndexedReader) else MappedSharded
    return kind(reader, function)


def _rebuilt(reader: Reader, change: Callable[[Reader], Reader]) -> Reader:
    """A copy, in which each layer has been through `change`."""
    if isinstance(reader, Wrapper):
        reader = reader.around(_rebuilt(reader.inner, change))
    return change(reader)


def _without_cameras(layer: Reader) -> Reader:
    return layer.without_cameras() if isinstance(layer, EpisodeReader) else layer


def _watched(changed: set[str], layer: Reader) -> Reader:
    if isinstance(layer, Mapped):
        layer.function = partial(_noting_changes, changed, layer.function)
    return layer


def _noting_changes(changed: set[str], function: Callable[[Any], Any], sample: Any) -> Any:
    given = sample if isinstance(sample, Mapping) else {}
    before = {key: _content(value) for key, value in given.items()}  # the function may write to its arrays
    result = function(sample)
    after = result if isinstance(result, Mapping) else {}
    changed.update(key for key, content in before.items() if _content(after.get(key)) != content)
    return result


def _content(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        value = value.float().numpy() if value.dtype == torch.bfloat16 else value.numpy()
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray | np.generic) else repr(value)


def _in_time(key: str, found: Feature, stored: Features, offsets: Mapping[str, tuple[int, ...]]) -> Feature:
    """The feature with its window, which a map may have kept, cut, dropped or given to a new key."""
    if not found.shape or key.endswith("_is_pad"):
        return found._replace(steps=None)
    stored_axes = len(stored[key].shape) if key in stored else 0
    if found.is_camera or (key in offsets and len(found.shape) < stored_axes):  # it may have lost its window
        alone = found._replace(steps=None)
        return found._replace(steps=()) if alone.is_camera and len(found.shape) == 4 else alone
    if key in offsets:
        return found._replace(steps=offsets[key] if found.shape[0] == len(offsets[key]) else ())
    fitting = {steps for steps in offsets.values() if len(steps) == found.shape[0]}
    if fitting and (found.steps is not None or len(found.shape) > max(1, stored_axes)):
        return found._replace(steps=fitting.pop() if len(fitting) == 1 else ())
    return found


@contextlib.contextmanager
def same_draws() -> Iterator[None]:
    """So that a function which draws random numbers gives every rank the same, and takes none of theirs."""
    with restoring_generators():
        seed_globals(0)
        yield


def first_samples(reader: Reader, count: int) -> list[Any]:
    """A few sound samples from all over the source. With none, the first fault is raised."""
    faults: list[DataError] = []
    with same_draws():
        found = [sample for piece in pieces(reader, count, faults) for sample in piece]
        if not found:
            found = list(next(pieces(reader, _TRIED_SAMPLES, faults), ()))
    if faults and not found:
        raise faults[0]
    return found


def pieces(reader: Reader, limit: int | None, faults: list[DataError]) -> Iterator[Sequence[Any]]:
    """All samples, or about `limit` from all over the source, some at a time. Bad ones go to `faults`."""
    at_once = 1
    runs = _records(reader, limit) if isinstance(reader, ShardedReader) else _indices(reader, limit)
    for refs in runs:
        while len(refs):
            samples = _loaded(reader, refs[:at_once], faults)
            refs = refs[at_once:]
            if len(samples):
                values = samples[0].values() if isinstance(samples[0], Mapping) else ()
                sample_bytes = sum(getattr(value, "nbytes", 0) for value in values)
                at_once = min(_MOST_AT_ONCE, 1 + _PIECE_BYTES // (sample_bytes + 1))
                yield samples


def _indices(reader: Any, limit: int | None) -> Iterator[np.ndarray]:
    size = len(reader)
    count = min(size, limit or size)
    for start in range(0, count, _MOST_AT_ONCE):
        # One from each equal stretch. A fixed stride could meet the same step of every episode.
        places = np.arange(start, min(count, start + _MOST_AT_ONCE))
        shifts = (hashed(0, places) % np.uint64(size // count)).astype(np.int64)
        yield places * (size // count) + places * (size % count) // count + shifts


def _records(reader: ShardedReader, limit: int | None) -> Iterator[list[Any]]:
    # The shards of an indexed source are ranges of the epoch's order, so shuffled, the first are a fair
    # sample, and a filter is asked about no more than those. Other shards each give their share.
    is_shuffled = limit is not None and isinstance(layers(reader)[-1], IndexedReader)
    view = reader.for_epoch(Epoch(shuffle=is_shuffled))
    shards = len(view.shards())
    taken = 0
    for index in range(shards):
        quota = limit if limit is None or is_shuffled else -(-limit * (index + 1) // shards)
        if taken == quota:
            continue
        with closing_chunks(view.chunks(index, None)) as chunks:
            for chunk in chunks:
                records = list(chunk.records)[: None if quota is None else quota - taken]
                taken += len(records)
                yield records
                if taken == quota:
                    break


def _loaded(reader: Reader, refs: Any, faults: list[DataError]) -> Sequence[Any]:
    try:
        if isinstance(refs, list) and (errors := [ref for ref in refs if isinstance(ref, DataError)]):
            raise errors[0]
        return reader.load(refs)
    except (Throttled, Outage, Changed):  # the samples are sound, and another rank may get them
        raise
    except DataError as error:
        if len(refs) == 1:
            faults.append(faults[0] if faults else error)  # each would keep its frames' arrays alive
            return []
    half = len(refs) // 2
    return [*_loaded(reader, refs[:half], faults), *_loaded(reader, refs[half:], faults)]
