"""`Source.map`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from flash_data.core.reader import IndexedReader, Reader, Traits
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper
from flash_data.sources.registry import MAP_ADAPTERS
from flash_data.support.optional import is_built_in
from flash_data.support.randomness import each_seeded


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

    def traits(self) -> Traits:
        traits = self.inner.traits()
        return replace(traits, user_code=traits.user_code or not is_built_in(self.function))

    def cache_key(self) -> Any:
        return self.inner.cache_key(), self.function


class MappedIndexed(Mapped, IndexedWrapper):
    pass


class MappedSharded(Mapped, ShardedWrapper):
    pass
