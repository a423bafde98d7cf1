"""`Source.map`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flash_data.sources.base import IndexedSource, Source
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper
from flash_data.sources.protocol import Traits
from flash_data.sources.registry import MAP_ADAPTERS
from flash_data.support.built_in import is_built_in
from flash_data.support.randomness import each_seeded


def mapped(source: Source, fn: Callable[[Any], Any]) -> Source:
    if not callable(fn):
        raise TypeError(f"map needs a function of one sample, not {fn!r}.")
    for adapt in MAP_ADAPTERS:
        fn = adapt(fn)
    return (MappedIndexed if isinstance(source, IndexedSource) else MappedSharded)(source, fn)


class Mapped(Wrapper):
    def __init__(self, inner: Source, fn: Callable[[Any], Any]) -> None:
        super().__init__(inner)
        self._fn = fn

    def _load(self, refs: Any) -> Sequence[Any]:
        # Functions often assign to the dict they are given, which may be the data set's own.
        return [
            self._fn(sample.copy() if type(sample) is dict else sample)
            for sample in each_seeded(self._inner._load(refs))
        ]

    def _traits(self) -> Traits:
        traits = self._inner._traits()
        return replace(traits, user_code=traits.user_code or not is_built_in(self._fn))

    def _cache_key(self) -> Any:
        return self._inner._cache_key(), self._fn


class MappedIndexed(Mapped, IndexedWrapper):
    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Sequence[Any]:
        return self._load(np.asarray(indices, np.int64))


class MappedSharded(Mapped, ShardedWrapper):
    pass
