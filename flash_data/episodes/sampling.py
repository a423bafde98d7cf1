"""Looks at some of a source's samples outside a loader, if it can without decoding their frames."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from flash_data.cache import Cached
from flash_data.core.batch import Batch
from flash_data.core.reader import Epoch, IndexedReader, Reader, closing_chunks
from flash_data.episodes.sources.windowed import StandIn, WindowReader
from flash_data.errors import DataError, Throttled
from flash_data.io.transfer import Changed, Outage
from flash_data.sources.derived.mapped import Filtered, Mapped, MappedIndexed, MappedSharded, filtered
from flash_data.sources.derived.mix import mix_in
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper, layers
from flash_data.support.randomness import hashed
from flash_data.support.seeding import GlobalGenerators, restoring_generators

_PIECE_BYTES = 32 << 20
_MOST_AT_ONCE = 4096


def each_data_set(reader: Reader) -> dict[int, Reader]:
    """By `dataset_index`, a Mix's data sets, each inside the maps and filters that the Mix is in."""
    mix = mix_in(reader)
    if mix is None:
        return {0: reader}
    outer = [layer for layer in reversed(layers(reader)) if isinstance(layer, Mapped | Filtered)]
    found = {}
    for owner, part in enumerate(mix.parts):
        for number, alone in each_data_set(part).items():
            kind = _TaggedIndexed if isinstance(alone, IndexedReader) else _TaggedSharded
            alone = kind(alone, partial(mix.tagged, owner))
            for layer in outer:
                alone = (through if isinstance(layer, Mapped) else filtered)(alone, layer.function)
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


def through(reader: Reader, function: Callable[[Any], Any]) -> Reader:
    return (MappedIndexed if isinstance(reader, IndexedReader) else MappedSharded)(reader, function)


def windows_in(reader: Reader) -> WindowReader | None:
    innermost = layers(reader)[-1]
    return innermost if isinstance(innermost, WindowReader) else None


def is_mapped(reader: Reader) -> bool:
    return any(isinstance(layer, Mapped) for layer in layers(reader))


def sees_frames(reader: Reader) -> bool:
    """Whether users' code is given the samples on their way."""
    windows = windows_in(reader)
    is_subclassed = windows is not None and not windows.is_as_stored
    return is_subclassed or any(isinstance(layer, Mapped | Filtered) for layer in layers(reader))


def can_look_at(reader: Reader) -> bool:
    """Reading a stream would use it up, or give each rank other samples."""
    traits = reader.traits()
    return traits.split == "shards" and not traits.batched and not traits.one_reader


def nothing(shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros((shape[0], 0), np.uint8)


def blank(shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape, np.uint8)


def noise(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


class ChangeWatch:
    """Notes which of these keys, or else of any, the functions of maps change."""

    def __init__(self, keys: Collection[str] | None = None) -> None:
        self._keys = keys
        self.changed: set[str] = set()

    def call(self, function: Callable[[Any], Any], sample: Any) -> Any:
        given = sample if isinstance(sample, Mapping) else {}
        keys = [key for key in (given if self._keys is None else self._keys) if key not in self.changed]
        before = {key: _content(given.get(key)) for key in keys}  # the function may write to its arrays
        result = function(sample)
        after = result if isinstance(result, Mapping) else {}
        self.changed.update(key for key in keys if _content(after.get(key)) != before[key])
        return result


def _content(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        value = value.float().numpy() if value.dtype == torch.bfloat16 else value.numpy()
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray | np.generic) else repr(value)


def rebuilt(reader: Reader, stand_in: StandIn | None, watch: ChangeWatch | None = None) -> Reader:
    """One data set's reader without its caches, with made-up frames, and with its maps watched."""
    if not isinstance(reader, Wrapper):
        return reader.with_stand_in(stand_in) if stand_in and isinstance(reader, WindowReader) else reader
    inner = rebuilt(reader.inner, stand_in, watch)
    if isinstance(reader, Cached):
        return inner
    other = reader.around(inner)
    if watch is not None and isinstance(other, Mapped):
        other.function = partial(watch.call, other.function)
    return other


@contextmanager
def same_draws() -> Iterator[None]:
    """So that a function which draws random numbers gives every rank the same, and takes none of theirs."""
    with restoring_generators():
        GlobalGenerators().seed(0)
        yield


def pieces(reader: Reader, limit: int | None, faults: list[DataError]) -> Iterator[Sequence[Any]]:
    """All samples, or about `limit` from all over the source, some at a time. Bad ones go to `faults`."""
    at_once = 1
    for refs in _indices(reader, limit) if isinstance(reader, IndexedReader) else _records(reader, limit):
        while len(refs):
            samples, refs = _loaded(reader, refs[:at_once], faults), refs[at_once:]
            if len(samples):
                first = samples[0].values() if isinstance(samples[0], Mapping) else ()
                size = sum(getattr(value, "nbytes", 0) for value in first)
                at_once = min(_MOST_AT_ONCE, 1 + _PIECE_BYTES // (size + 1))
                yield samples


def _indices(reader: IndexedReader, limit: int | None) -> Iterator[np.ndarray]:
    size = len(reader)
    count = min(size, limit or size)
    for start in range(0, count, _MOST_AT_ONCE):
        # One from each equal stretch. A fixed stride could meet the same step of every episode.
        places = np.arange(start, min(count, start + _MOST_AT_ONCE))
        shifts = (hashed(0, places) % np.uint64(size // count)).astype(np.int64)
        yield places * (size // count) + places * (size % count) // count + shifts


def _records(reader: Any, limit: int | None) -> Iterator[list[Any]]:
    view = reader.for_epoch(Epoch())
    shards, taken = len(view.shards()), 0
    for index in range(shards):
        quota = None if limit is None else -(-limit * (index + 1) // shards)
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
        for error in (ref for ref in (refs if isinstance(refs, list) else ()) if isinstance(ref, DataError)):
            raise error
        return reader.load(refs)
    except (Throttled, Outage, Changed):  # the samples are sound, and another rank may get them
        raise
    except DataError as error:
        if len(refs) == 1:
            faults.append(faults[0] if faults else copy.copy(error))
            return []
    half = len(refs) // 2
    return [*_loaded(reader, refs[:half], faults), *_loaded(reader, refs[half:], faults)]


def first_samples(reader: Reader, count: int) -> list[Any]:
    """A few sound samples from all over the source. With none, the first fault is raised."""
    faults: list[DataError] = []
    with same_draws():
        found = [sample for piece in pieces(reader, count, faults) for sample in piece]
        if not found:
            found = list(next(pieces(reader, 64 * count, faults), ()))
    if faults and not found:
        raise faults[0]
    return found


def frames_matter(reader: Reader, keys: Collection[str]) -> bool:
    """Whether these keys come out differently for different frames, or only for real ones."""
    windows = windows_in(reader)
    if windows is None or not windows.source.cameras:
        return False
    if not sees_frames(reader):
        return not set(keys).isdisjoint(windows.source.cameras)
    try:
        first, *others = (
            [_content(sample.get(key)) for sample in first_samples(rebuilt(reader, made), 4) for key in keys]
            for made in (blank, noise, lambda shape: blank(shape) + 255)
        )
    except Exception:
        return True
    return not first or any(other != first for other in others)


def column_of(samples: Sequence[Any], key: str) -> Any:
    return samples.columns[key] if isinstance(samples, Batch) else [sample[key] for sample in samples]
