"""A source cut into units, which are written independently: ranges of indices, or shards."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from flash_data.codecs.tar.samples import Record
from flash_data.core.reader import (
    Chunk,
    Epoch,
    IndexedReader,
    Location,
    Reader,
    ShardedReader,
    Traits,
    chunked,
)
from flash_data.core.records import approximate_size
from flash_data.errors import DataError
from flash_data.pack.arrow_store import Groups
from flash_data.sources.base import IndexedSource, Source
from flash_data.sources.derived.mapped import users_objects
from flash_data.sources.derived.mix import MixReader
from flash_data.sources.derived.split import group_in_key
from flash_data.sources.derived.wrapper import IndexRanges, ShardedWrapper, Wrapper, leaves, readers_in
from flash_data.sources.tables.streamed import StreamedTable
from flash_data.support.optional import require
from flash_data.vision.sources.files import annotation_files

_INSPECTED, _INSPECTED_BYTES = 16, 64 << 20


class Units:
    """Refs are indices or records, as the reader's `load` takes them."""

    def __init__(self, source: Source) -> None:
        self.source, self.reader = source, source.make_reader()
        self.traits = self.reader.traits()
        if self.traits.batched:
            raise TypeError(f"{type(source).__name__} makes finished batches. Write the data that it reads.")
        self.indexed = isinstance(source, IndexedSource)
        self.repeatable = self.indexed or self.traits.split == "shards"
        self.rows = 1  # in each unit of an indexed source
        self._view: Any = (
            self.reader.for_epoch(Epoch()) if isinstance(self.reader, ShardedReader) else self.reader
        )
        self._begun: Iterator[Any] | None = None
        self.runs_user_code = bool(users_objects(self.reader)) or not self.repeatable
        readers = [] if self.indexed else readers_in(self.reader)
        self.repeats_samples = any(
            isinstance(each, MixReader) and each.weights is not None for each in readers
        )
        self._names_groups = self.repeats_samples or any(map(_has_groups, readers))

    def __len__(self) -> int:
        return -(-len(self._view) // self.rows) if self.indexed else len(self._view.shards())

    def samples(self) -> int | None:
        if self.indexed:
            return len(self._view)
        return self._view.count() if self.repeatable else None

    def refs(self, unit: int, skip: int = 0) -> Iterator[Any]:
        if self.indexed:
            return iter(range(unit * self.rows + skip, min(len(self._view), (unit + 1) * self.rows)))
        begun, self._begun = self._begun, None
        records = begun or (record for chunk in self._view.chunks(unit, None) for record in chunk.records)
        return itertools.islice(records, skip, None)

    def groups(self) -> Groups | None:
        """Those of an indexed source."""
        starts = self._view.groups() if self.indexed and len(self._view) else None
        if starts is None:
            return None
        names = self._view.group_keys()
        return Groups(starts.tolist(), None if names is None else list(names))

    def side_files(self) -> Iterator[str]:
        """The files of labels that the vision sources read, beside each sample's own file."""
        for leaf in leaves(self.reader):
            yield from annotation_files(leaf.owner())

    def origins(self, refs: list[Any]) -> tuple[set[str], list[str | None]]:
        """The files that these samples come from, and for records each one's episode or recording."""
        files, keys = zip(*map(self.reader.locate, refs), strict=True)
        if self._names_groups:
            groups = [group_in_key(name) or name for name in map(self._view.group_key, refs)]
        else:
            groups = [] if self.indexed else list(map(group_in_key, keys))
        return set(files) - {None}, groups

    def load(self, refs: list[Any]) -> list[Any]:
        for ref in () if self.indexed else refs:
            if isinstance(ref, Exception):
                raise ref
        try:
            return list(self.reader.load(np.array(refs, np.int64) if self.indexed else refs))
        except Exception:
            if len(refs) == 1:
                with self.naming(refs[0]):
                    raise
            for ref in refs:
                self.load([ref])
            raise

    @contextmanager
    def naming(self, ref: Any, number: int | None = None) -> Iterator[None]:
        """Adds the file and the sample to an error. `number` is the sample's place in its unit."""
        try:
            yield
        except Exception as error:
            file, key = self.reader.locate(ref)
            key = number if key is None else key
            fault = next((part for part in (error, *error.args) if isinstance(part, DataError)), None)
            if fault is None:
                error.add_note(f"While writing sample {key!r}" + (f" of {file}." if file else "."))
            else:
                fault.file = fault.file or file
                fault.sample = key if fault.sample is None else fault.sample
            raise

    def inspect(self) -> list[Any]:
        """A few samples: from all over an indexed source, and from the start of any other."""
        refs: Iterable[Any]
        if self.indexed:
            count = len(self._view)
            refs = sorted({number * count // _INSPECTED for number in range(_INSPECTED)} if count else ())
        elif self.repeatable:
            refs = itertools.chain.from_iterable(map(self.refs, range(len(self))))
        else:  # it may not start a second time
            refs, self._begun = itertools.tee(self.refs(0))
        samples, size = [], 0
        for ref in itertools.islice(refs, _INSPECTED):
            samples += self.load([ref])
            if (size := size + approximate_size(samples[-1])) > _INSPECTED_BYTES:
                break
        return samples


def _has_groups(reader: Reader) -> bool:
    if isinstance(reader, IndexedReader):
        return reader.groups() is not None
    if isinstance(reader, Wrapper | MixReader | IndexRanges):  # they only pass on what is below
        return False
    names_each_sample = isinstance(reader, StreamedTable) or reader.traits().split != "shards"
    return not names_each_sample and type(reader).group_key is not ShardedReader.group_key  # type: ignore[attr-defined]


class Piped(ShardedWrapper):
    """Each shard through a function written for webdataset. Our reader feeds it, so damage is noticed."""

    def __init__(self, inner: Reader, pipeline: Callable[[Any], Iterable[Any]]) -> None:
        super().__init__(inner)
        self._pipeline = pipeline

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        group: list[str | None] = [None]  # of the last sample that went in, as tuples come out without a key

        def samples() -> Iterator[dict[str, Any]]:
            for chunk in self.inner.chunks(index, None):
                for sample in map(_undecoded, chunk.records):
                    group[0] = group_in_key(sample["__key__"])
                    yield sample

        output = self._pipeline(require("webdataset", "webdataset").FluidWrapper(samples))
        if not isinstance(output, Iterable):
            raise TypeError(
                "pipeline must take a webdataset and return one, as in lambda d: d.decode('rgb8')."
            )
        name = self.shards()[index].name
        return chunked((name, f"{group[0]}{n}" if group[0] else n, sample) for n, sample in enumerate(output))

    def load(self, refs: Any) -> Sequence[Any]:
        return [sample for _, _, sample in refs]

    def locate(self, ref: Any) -> Location:
        name, number, sample = ref
        return name, sample.get("__key__", number) if isinstance(sample, dict) else number

    def count(self) -> int | None:
        return None  # the pipeline may filter

    def traits(self) -> Traits:
        return Traits(user_code=True)

    def cache_key(self) -> Any:
        return self.inner.cache_key(), self._pipeline


def _undecoded(record: Record | Exception) -> dict[str, Any]:
    if isinstance(record, Exception):
        raise record
    shard, key, names, *members = record
    return {"__key__": key, "__url__": shard, **dict(zip(names, map(bytes, members), strict=True))}
