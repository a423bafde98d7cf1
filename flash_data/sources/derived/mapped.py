"""`Source.map` and `Source.filter`: readers that call a user's function on each sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flash_data.augment.adapter import adapted
from flash_data.core.collate import map_items
from flash_data.core.image import EncodedImage, as_encoded
from flash_data.core.plan import own_copy
from flash_data.core.reader import (
    Chunk,
    Epoch,
    IndexedReader,
    Reader,
    ShardedReader,
    Traits,
    closing_chunks,
    leaves,
    readers_in,
)
from flash_data.errors import DataError
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper, as_sharded
from flash_data.support.optional import built_in, is_built_in
from flash_data.support.randomness import each_seeded

_LOADED_AT_ONCE = 32


def mapped(source: Reader, fn: Callable[[Any], Any]) -> Reader:
    if not callable(fn):
        raise TypeError(f"map needs a function of one sample, not {fn!r}.")
    fn = adapted(fn, roles=source.info.roles)
    return (MappedIndexed if isinstance(source, IndexedReader) else MappedSharded)(source, fn)


class Mapped(Wrapper):
    splits_inside = True

    def __init__(self, inner: Reader, fn: Callable[[Any], Any]) -> None:
        super().__init__(inner)
        self.function = fn

    def load(self, refs: Any) -> Sequence[Any]:
        return [self.function(own_copy(sample)) for sample in each_seeded(self.inner.load(refs))]

    def traits(self) -> Traits:
        traits = self.inner.traits()
        return replace(traits, user_code=traits.user_code or not is_built_in(self.function))

    def cache_key(self) -> Any:
        return self.inner.cache_key(), self.function


class MappedIndexed(Mapped, IndexedWrapper):
    pass


class MappedSharded(Mapped, ShardedWrapper):
    pass


@built_in
@dataclass(frozen=True)
class WithExif:
    """Says which way up a sample's images are, where their source has not."""

    exif: bool

    def __call__(self, value: Any) -> Any:
        if (image := as_encoded(value)) is not None:
            return EncodedImage(image.data, exif=self.exif if image.exif is None else image.exif)
        return map_items(value, self)


def filtered(source: Reader, fn: Callable[[Any], bool]) -> Reader:
    if not callable(fn):
        raise TypeError(f"filter needs a function of one sample, not {fn!r}.")
    return Filtered(as_sharded(source), fn)


class Filtered(ShardedWrapper):
    """Decides as records are read, so that ranks even out what is left. Those kept stay raw."""

    splits_inside = True

    def __init__(self, inner: Reader, fn: Callable[[Any], bool]) -> None:
        super().__init__(inner)
        self.function = fn
        self._loader = inner  # stays the whole reader when `inner` becomes one epoch's view of it

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        view = self.around(self.inner.for_epoch(replace(epoch, by_reference=False)))  # or it would read twice
        view._loader = self.inner
        return view

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        with closing_chunks(self.inner.chunks(index, cursor)) as chunks:
            for chunk in chunks:
                records, sizes = [], []
                for offset, verdict in enumerate(self._verdicts(chunk.records)):
                    if verdict is not False:
                        records.append(chunk.records[offset] if verdict is True else verdict)
                        sizes.append(chunk.sizes[offset])
                yield Chunk(records, sizes, chunk.cursor)

    def _verdicts(self, records: Sequence[Any]) -> list[bool | DataError]:
        """For each record, whether to keep it, or the error that takes its place."""

        def verdicts(samples: Sequence[Any]) -> list[bool]:
            return [bool(self.function(own_copy(sample))) for sample in samples]

        return of_each_sample(self._loader, records, verdicts, "filtering")

    def count(self) -> int | None:
        return None

    def fingerprint(self) -> str:
        return f"{self.inner.fingerprint()}, filtered"

    def cache_key(self) -> Any:
        return self.inner.cache_key(), "filter", self.function


def of_each_sample(
    reader: Reader, records: Sequence[Any], function: Callable[[Sequence[Any]], Sequence[Any]], doing: str
) -> list[Any]:
    """Loads the records a few at a time. Gives the function's value for each sample, or its DataError."""

    def values(some: Sequence[Any]) -> Sequence[Any]:
        if any(isinstance(record, DataError) for record in some):
            return some if len(some) == 1 else one_by_one(some)
        try:
            return function(reader.load(some))
        except DataError as error:
            if len(some) > 1:
                return one_by_one(some)
            file, key = reader.locate(some[0])
            error.file = file if error.file is None else error.file
            error.sample = key if error.sample is None else error.sample
            return [error]
        except Exception as error:
            if len(some) > 1:
                one_by_one(some)  # to name the sample
            else:
                error.add_note(f"While {doing} sample {reader.locate(some[0])[1]!r}.")
            raise

    def one_by_one(some: Sequence[Any]) -> list[Any]:
        return [values([record])[0] for record in some]

    starts = range(0, len(records), _LOADED_AT_ONCE)
    return [value for start in starts for value in values(records[start : start + _LOADED_AT_ONCE])]


def users_objects(reader: Reader) -> list[object]:
    """The datasets and functions of users that take part in loading."""
    functions = [each.function for each in readers_in(reader) if isinstance(each, Mapped | Filtered)]
    datasets = [leaf.owner() for leaf in leaves(reader) if leaf.traits().user_code]
    return [*datasets, *(function for function in functions if not is_built_in(function))]
