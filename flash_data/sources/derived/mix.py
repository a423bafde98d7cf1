"""`Mix`: several sources as one."""

from __future__ import annotations

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from torch.utils.data import Dataset

from flash_data.sources.base import IndexedSource, Source, take_shape
from flash_data.sources.cache.place import SharedMemory
from flash_data.sources.convert import as_source
from flash_data.sources.derived.sampled import checked_weights
from flash_data.sources.protocol import Epoch, Traits
from flash_data.support.randomness import key_of

if TYPE_CHECKING:
    from flash_data.core.task import Task

logger = logging.getLogger("flash_data")


class Mix(Source):
    """Several sources of any shapes as one. It is indexed if they all are.

    Without weights, an epoch has each sample of each source once.

    Args:
        sources: Sources, or anything that `as_source` takes.
        weights: Each source's share of the samples, whatever its size. They need not add up to 1.
        until: When a weighted epoch ends. "all": once every source has been seen whole; those that run
            out start again, so no sample is missed. "first": as soon as one runs out, so no sample
            is repeated.
    """

    def __init__(
        self,
        sources: Sequence[str | Source | Dataset | Path],
        weights: Sequence[float] | None = None,
        *,
        until: Literal["all", "first"] = "all",
    ) -> None:
        from flash_data.sources.derived.mix_indexed import IndexedMix
        from flash_data.sources.derived.mix_sharded import ShardedMix

        if not isinstance(sources, list | tuple) or not sources:
            raise TypeError(f"Mix needs a list of at least one source, not {sources!r:.80}.")
        if until not in ("all", "first"):
            raise ValueError(f'until must be "all" or "first", not {until!r}.')
        self._weights, self._until = None, until
        if weights is not None:
            values = checked_weights(weights, len(sources), "source")
            sources = [source for source, weight in zip(sources, values, strict=True) if weight]
            self._weights = values[values > 0] / values.sum()
        self._sources: list[Any] = [as_source(source) for source in sources]
        if len({(traits.batched, traits.collate) for traits in self._each_traits()}) > 1:
            raise TypeError(
                "Mix cannot join finished batches with samples. Mix the datasets, not their loaders."
            )
        self.classes = _shared_classes(self._sources)
        indexed = all(isinstance(source, IndexedSource) for source in self._sources)
        take_shape(self, Mix, IndexedMix if indexed else ShardedMix)
        self._lay_out()

    def _lay_out(self) -> None:
        raise NotImplementedError

    def _with_sources(self, sources: list[Source]) -> Mix:
        other = copy.copy(self)
        other._sources = sources
        other._lay_out()
        return other

    def _each_traits(self) -> list[Traits]:
        return [source._traits() for source in self._sources]

    def _traits(self) -> Traits:
        each = self._each_traits()
        return replace(
            each[0],
            user_code=any(traits.user_code for traits in each),
            threads_only=any(traits.threads_only for traits in each),
            filtered=any(traits.filtered for traits in each),
            one_reader=any(traits.one_reader for traits in each),
        )

    def split(self, *fractions: float, seed: int = 0) -> tuple[Source, ...]:
        """Split each source, and mix the parts as the whole is mixed."""
        each = [source.split(*fractions, seed=seed) for source in self._sources]
        return tuple(self._with_sources(list(parts)) for parts in zip(*each, strict=True))

    def cache(
        self, path: str | Path | None = None, *, key: str | None = None, max_bytes: int | None = None
    ) -> Source:
        """Cache each source. On a disk, each has an equal share of `max_bytes`."""
        path = self._one_store(path, None, key, max_bytes)
        return self._with_sources(
            [source.cache(path, **options) for source, options in self._shares(key, max_bytes)]
        )

    def _with_cache(
        self, task: Task, path: str | Path | None, *, key: str | None, max_bytes: int | None
    ) -> tuple[Source, bool]:
        place = self._one_store(path, task, key, max_bytes)
        each = [
            source._with_cache(task, place, **options) for source, options in self._shares(key, max_bytes)
        ]
        if len({prepared for _, prepared in each}) > 1:
            return self.cache(path, key=key, max_bytes=max_bytes), False
        return self._with_sources([source for source, _ in each]), each[0][1]

    def _cache_inside(
        self, path: str | Path | None, *, key: str | None, max_bytes: int | None
    ) -> Source | None:
        path = self._one_store(path, None, key, max_bytes)
        each = [source._cache_inside(path, **options) for source, options in self._shares(key, max_bytes)]
        return None if any(source is None for source in each) else self._with_sources(each)

    def _one_store(
        self, path: str | Path | None, task: Task | None, key: str | None, max_bytes: int | None
    ) -> str | Path:
        if path is None or (type(path) is str and path == "memory"):
            return SharedMemory(self, task, key, max_bytes)
        return path

    def _shares(self, key: str | None, max_bytes: int | None) -> list[tuple[Any, dict[str, Any]]]:
        share = None if max_bytes is None else max_bytes // len(self._sources)
        return [
            (source, {"key": None if key is None else f"{key} {number}", "max_bytes": share})
            for number, source in enumerate(self._sources)
        ]

    def _adapt_task(self, task: Task) -> Task:
        for source in reversed(self._sources):  # where they disagree, the first has the last word
            task = source._adapt_task(task)
        return task

    def _fingerprint(self) -> str:
        rule = (
            "" if self._weights is None else f" by {np.round(self._weights, 6).tolist()} until {self._until}"
        )
        return f"a mix of ({'; '.join(source._fingerprint() for source in self._sources)}){rule}"

    def _toggle_sizes(self) -> None:
        for source in self._sources:
            source._toggle_sizes()

    def _cache_key(self) -> Any:
        return [source._cache_key() for source in self._sources]

    def _close(self) -> None:
        for source in self._sources:
            source._close()


def epoch_of(epoch: Epoch, source: int, round: int) -> Epoch:
    """The epoch as one source sees it. Each source has its own order, and another when it starts again."""
    seed = key_of(epoch.seed, "mix", source, round) >> 1
    return replace(epoch, seed=seed, cut=epoch.cut and epoch.cut[source])


def _shared_classes(sources: list[Source]) -> Sequence[str] | None:
    known = [list(source.classes) for source in sources if source.classes is not None]
    longest = max(known, key=len, default=None)
    if longest is not None and any(names != longest[: len(names)] for names in known):
        logger.warning("The sources of a Mix number their classes differently. Map their labels to one list.")
        return None
    return longest
