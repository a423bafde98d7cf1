"""Sources that look in a store before they load."""

from __future__ import annotations

import copy
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flash_data.cache import notes
from flash_data.cache.decoding import Decoder
from flash_data.cache.encoding import encode
from flash_data.cache.place import Place, Section, describe
from flash_data.cache.preparation import Preparation
from flash_data.cache.repeats import PROBED_SAMPLES, RepeatCheck
from flash_data.cache.store import Found
from flash_data.core.batch import gathered
from flash_data.core.reader import Reader, Traits
from flash_data.sources.derived.tree import readers_in
from flash_data.sources.derived.wrapper import IndexedWrapper, Wrapper
from flash_data.support import locks
from flash_data.support.counters import count, timed
from flash_data.support.opened import noting_files
from flash_data.support.randomness import seeding_with

_LOOKED_FOR = 1024
_stray_misses = locks.Lock()


class Cached(Wrapper):
    """What the shapes share. They differ in how a sample gets its id."""

    def __init__(
        self, inner: Reader, section: Section, key: str | None, preparation: Preparation | None
    ) -> None:
        super().__init__(inner)
        self._section, self._place, self._preparation, self._key = section, section.place, preparation, key
        self._decoder = Decoder(share=preparation is not None and preparation.shares_samples)
        self._left_the_workers: list[bool] = []  # a list, so that each epoch's copy shares it
        self._check = RepeatCheck(self._place.users)

    def forget_store(self) -> None:
        """Drop what was learned of the last store."""

    def _is_warm(self) -> bool:
        """Whether everything seems to be stored. A wrong answer only costs time."""
        return False

    def traits(self) -> Traits:
        self._place.meet_ranks()
        traits = self.inner.traits()
        user_code = traits.user_code or (self._preparation is not None and self._preparation.user_code)
        if user_code and self._is_warm():
            self._left_the_workers[:] = [True]
            user_code = False
        return replace(traits, user_code=user_code)

    def cache_key(self) -> Any:
        folder = self._place.folder  # its name changes with the files that loading has read
        return self.inner.cache_key(), self._key, self._preparation, folder and folder.name

    def __iter__(self) -> Iterator[Any]:
        renew_caches(self)
        return super().__iter__()

    def _fetch(self, ids: np.ndarray, load: Callable[[np.ndarray], Sequence[Any]]) -> Sequence[Any]:
        """The samples with these ids. `load` takes the positions of those that are missing."""
        found = self._section.find(ids)
        if (samples := self._decoded(found)) is not None:
            count("cache_hits", len(ids))
            return samples
        missing = np.flatnonzero(~found.present) if not found.present.all() else np.arange(len(ids))
        wanted, first, repeats = np.unique(ids[missing], return_index=True, return_inverse=True)
        order = np.argsort(first)  # each once, in the order asked for
        fresh = self._fill(wanted[order], lambda some: load(missing[first[order[some]]]))
        count("cache_hits", len(ids) - len(missing))
        count("cache_misses", len(missing))
        # Reading back what was just stored makes a miss and a hit alike, down to the memory layout.
        found = self._section.find(ids)
        if (samples := self._decoded(found)) is not None:
            return samples
        merged = dict(zip(missing[first[order]].tolist(), fresh, strict=True))
        for at, original in zip(missing.tolist(), missing[first[repeats]].tolist(), strict=True):
            if at != original:
                merged[at] = copy.deepcopy(merged[original])
        for at in range(len(ids)):
            if at not in merged:
                one = self._decoded(Found(found.data, *(column[at : at + 1] for column in found[1:])))
                merged[at] = (one or self._prepared(load, np.array([at])))[0]
        return [merged[at] for at in range(len(ids))]

    def _decoded(self, found: Found) -> Sequence[Any] | None:
        try:
            if not found.present.all():
                return None
            data, segments, offsets, layouts, _ = found
            if len(data) == 1:
                return self._decoder.batch(data[0], offsets, layouts)
            return gathered(
                segments, lambda n, rows: self._decoder.batch(data[n], offsets[rows], layouts[rows])
            )
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, struct.error) as error:
            self._place.store.warn(
                f"has entries that cannot be read here ({error!r}), which are loaded afresh"
            )
            return None

    def _fill(self, ids: np.ndarray, load: Callable[[np.ndarray], Sequence[Any]]) -> list[Any]:
        section, everything = self._section, np.arange(len(ids))
        stored = section.stored()
        if not stored:
            self._place.meet_ranks()
        if self._place.users and notes.is_random(self._place.store):
            raise frozen_randomness(self.inner, self._preparation, self._place.folder)
        if section.full:
            with self._place.loading():
                return self._prepared(load, everything)
        before, files = self._check.states(), set[str]()
        with self._place.loading(), self._noting(files), self._check.tracing():
            samples = self._prepared(load, everything)
        entries = [encode(sample) for sample in samples]

        def again(count: int) -> list[bytes]:
            return [encode(sample).digest() for sample in self._prepared(load, everything[:count])]

        digests = (entry.digest() for entry in entries)
        if not self._check.repeats(again, digests, before, max(0, PROBED_SAMPLES - stored)):
            if stored:  # or another run might store the rest, by luck
                notes.mark_random(self._place.store)
            raise frozen_randomness(self.inner, self._preparation, self._place.folder if stored else None)
        section.full = not (section.note_files(files) and section.put(ids, entries))
        return samples

    def _noting(self, files: set[str]) -> AbstractContextManager[Any]:
        return noting_files(files) if self._place.watches_files else nullcontext()

    def _prepared(self, load: Callable[[np.ndarray], Sequence[Any]], positions: np.ndarray) -> list[Any]:
        # Unseeded, so that randomness shows, and so that later draws do not depend on what was a hit.
        with self._one_at_a_time(), seeding_with(None):
            samples = load(positions)
            with timed("decode"):
                return list(samples) if self._preparation is None else self._preparation.run(samples)

    def _one_at_a_time(self) -> AbstractContextManager[Any]:
        """A warm cache runs on threads, where users' code for a stray miss may not be safe."""
        return _stray_misses if self._left_the_workers else nullcontext()


class CachedIndexed(Cached, IndexedWrapper):
    def load(self, refs: Any) -> Sequence[Any]:
        refs = np.asarray(refs, np.int64)
        if len(refs) and refs.min() < 0:
            refs = np.where(refs < 0, refs + len(self), refs)
            if refs.min() < 0:
                raise IndexError(f"An index is outside a source of {len(self)} samples.")
        return self._fetch(refs.view(np.uint64), lambda missing: self.inner.load(refs[missing]))

    def _is_warm(self) -> bool:
        some = np.arange(0, len(self), len(self) // _LOOKED_FOR + 1, dtype=np.uint64)
        return len(self._place.store) >= len(self) and bool(self._section.has(some).all())


def renew_caches(reader: Reader) -> None:
    """Before a pass. A cache whose dataset or transforms have changed since the last starts empty."""
    caches = [each for each in readers_in(reader) if isinstance(each, Cached)]
    moved: dict[Place, bool] = {}
    for cache in reversed(caches):  # from the inside out
        if cache._place not in moved:
            below = [each._place for each in readers_in(cache.inner) if isinstance(each, Cached)]
            moved[cache._place] = cache._place.renew(any(map(moved.get, below)))
    for cache in caches:
        if cache._section.follow_place():
            cache.forget_store()


def frozen_randomness(
    source: Reader, preparation: Preparation | None, folder: Path | None = None
) -> ValueError:
    return ValueError(
        f"{describe(source, preparation)} gave two different values for one sample, so a cache would "
        "freeze one random draw for every epoch. Keep the dataset, `transform` and `Task.prepare` "
        "deterministic, and move the random steps to augment= or `Task.augment`, which run after the cache."
        + ("" if folder is None else f" If the cause lay outside your code, remove {folder}.")
    )
