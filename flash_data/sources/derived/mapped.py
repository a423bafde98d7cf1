"""`Source.map`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from flash_data.core.info import Info, Stats
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper
from flash_data.sources.protocol import Traits
from flash_data.sources.reader import IndexedReader, Reader
from flash_data.sources.registry import MAP_ADAPTERS
from flash_data.support.built_in import is_built_in
from flash_data.support.randomness import each_seeded

_LOOKED_AT = 16


def mapped(source: Reader, fn: Callable[[Any], Any]) -> Reader:
    if not callable(fn):
        raise TypeError(f"map needs a function of one sample, not {fn!r}.")
    for adapt in MAP_ADAPTERS:
        fn = adapt(fn)
    return (MappedIndexed if isinstance(source, IndexedReader) else MappedSharded)(source, fn)


class Mapped(Wrapper):
    def __init__(self, inner: Reader, fn: Callable[[Any], Any]) -> None:
        super().__init__(inner)
        self.function = fn

    def load(self, refs: Any) -> Sequence[Any]:
        # Functions often assign to the dict they are given, which may be the data set's own.
        return [
            self.function(sample.copy() if type(sample) is dict else sample)
            for sample in each_seeded(self.inner.load(refs))
        ]

    @property
    def info(self) -> Info:  # type: ignore[override]
        return self._still_holding(self.inner.info)

    def _still_holding(self, info: Info) -> Info:
        known = info.statistics and info.statistics._replace(
            read=partial(self._unchanged, info.statistics.read)
        )
        return replace(info, statistics=known, parts=tuple(map(self._still_holding, info.parts)))

    def _unchanged(self, read: Callable[[], Stats]) -> Stats:
        """The statistics of those fields that the function leaves alone in some samples."""
        stats, inner = read(), self.inner
        some: Iterable[Any] = islice(inner, _LOOKED_AT)
        if isinstance(inner, IndexedReader):
            some = inner.load(np.unique(np.arange(_LOOKED_AT) * len(inner) // _LOOKED_AT))
        for before in some:
            after = self.function(copy.deepcopy(before))
            changed = (
                name for name in before if name not in after or not np.array_equal(before[name], after[name])
            )
            stats = {name: stats[name] for name in stats.keys() - set(changed)}
        return stats

    def traits(self) -> Traits:
        traits = self.inner.traits()
        return replace(traits, user_code=traits.user_code or not is_built_in(self.function))

    def cache_key(self) -> Any:
        return self.inner.cache_key(), self.function


class MappedIndexed(Mapped, IndexedWrapper):
    pass


class MappedSharded(Mapped, ShardedWrapper):
    pass
