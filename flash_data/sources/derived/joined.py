"""`Source.join`: readers that give each sample the fields of its row in a side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

from flash_data.core.batch import Batch
from flash_data.core.fields import FILE, KEY
from flash_data.core.info import Info
from flash_data.core.reader import (
    Chunk,
    Epoch,
    IndexedReader,
    Location,
    Reader,
    Shard,
    ShardedReader,
    closing_chunks,
    leaves,
)
from flash_data.errors import DataError, Unskippable
from flash_data.io.urls import basename
from flash_data.sources.derived.mapped import Filtered, of_each_sample
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper, as_sharded
from flash_data.support.optional import built_in

UNIQUE_KEYS = "give the samples a '__key__' that is unique across files with .map(), and predict again"
Row = Any  # it pickles, and only its side knows what it is. None stands for no row.
Finder = Callable[[str, Any], Row]  # from a shard's name and a key


class Side(Protocol):
    """`state` is that of the files which it holds from one pass to the next."""

    is_per_shard: bool
    state: Any

    @property
    def changes_labels(self) -> bool: ...

    def renew(self) -> None:
        """Before a pass: read again what has changed."""

    def find(self, keys: Sequence[Any]) -> list[Row]:
        """In one table."""

    def finder(self, epoch: Epoch) -> Finder:
        """For one reader of a shard. Of one table it tells only which keys have a row."""

    def fields(self, rows: Sequence[Row]) -> list[dict[str, Any]]: ...

    def lacks(self, file: str | None, key: Any) -> DataError: ...

    def described(self, info: Info) -> Info: ...

    def files_of_shards(self) -> list[str]: ...

    def version(self) -> str | None:
        """A digest that changes with any of its files. None if a server does not tell."""

    def cache_key(self) -> object: ...


def joined(source: Reader, side: Side, missing: str, locates_keys: bool) -> Reader:
    """With `locates_keys`, the source's `locate` gives each sample's `__key__`, so it need not be loaded."""
    if not side.is_per_shard and missing != "drop":
        return (JoinIndexed if isinstance(source, IndexedReader) else JoinSharded)(source, side, missing)
    reader = JoinWhileReading(as_sharded(source), side, missing, locates_keys)
    return Matched(reader, HasRow()) if missing == "drop" else reader


class Join(Wrapper):
    """Looks keys up in the workers, which share one table."""

    splits_inside = True

    def __init__(self, inner: Reader, side: Side, missing: str) -> None:
        super().__init__(inner)
        self.side, self._missing = side, missing

    @property
    def info(self) -> Info:  # type: ignore[override]
        return self.side.described(self.inner.info)

    def cache_key(self) -> object:
        return self.inner.cache_key(), "join", self.side.cache_key(), self._missing

    def load(self, refs: Any) -> Sequence[Any]:
        samples = self.inner.load(refs)
        return self._merged(refs, samples, self.side.find(_keys_of(samples)))

    def _merged(self, refs: Any, samples: Sequence[Any], rows: list[Row]) -> Sequence[Any]:
        for at, row in enumerate(rows):
            if row is None and self._missing != "none":
                raise self.side.lacks(self.inner.locate(refs[at])[0], samples[at][KEY])
        added = self.side.fields(rows)
        for at, fields in enumerate(added):
            file = fields.get(FILE)
            if isinstance(file, str) and self._is_other_shard(file, self.inner.locate(refs[at])[0]):
                cause = f"the side's row with this key is that of a sample in {file}"
                raise Unskippable(cause, sample=str(samples[at][KEY]), fix=UNIQUE_KEYS)
        if isinstance(samples, Batch) and added and all(each.keys() == added[0].keys() for each in added):
            return samples.changed(**{name: [each[name] for each in added] for name in added[0]})
        return [{**sample, **fields} for sample, fields in zip(samples, added, strict=True)]

    def _is_other_shard(self, file: str, own: str | None) -> bool:
        """Shards may have been moved since, or written anew under other names."""
        if own is None or file == own:
            return False
        name = basename(file)
        return file in self._shard_names or (name != basename(own) and name in self._shard_names)

    @cached_property
    def _shard_names(self) -> set[str]:
        sharded = (leaf for leaf in leaves(self.inner) if isinstance(leaf, ShardedReader))
        names = {shard.name for leaf in sharded for shard in leaf.shards()}
        return names | set(map(basename, names))


def _keys_of(samples: Sequence[Any]) -> Sequence[Any]:
    try:
        return samples.columns[KEY] if isinstance(samples, Batch) else [sample[KEY] for sample in samples]
    except (LookupError, TypeError):
        fix = "before the join, use .map() to make each sample a dict with the side's '__key__'"
        raise Unskippable("the sample has no '__key__' to be joined by", fix=fix) from None


class JoinIndexed(Join, IndexedWrapper):
    def labels(self) -> Any:
        return None if self.side.changes_labels else self.inner.labels()


class JoinSharded(Join, ShardedWrapper):
    pass


class JoinWhileReading(Join, ShardedWrapper):
    """Looks keys up where the shard is read. A record is (the source's record, its row).

    The records keep their sizes, which decide the order.
    """

    _epoch = Epoch()
    _shards: Sequence[Shard] = ()

    def __init__(self, inner: Reader, side: Side, missing: str, locates_keys: bool) -> None:
        super().__init__(inner, side, missing)
        self._locates_keys = locates_keys
        self._loader = inner  # stays the whole reader when `inner` becomes one epoch's view of it

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        view = self.around(self.inner.for_epoch(epoch))
        view._loader, view._epoch, view._shards = self.inner, epoch, ()
        return view

    def reads_anywhere(self) -> bool:
        return self.inner.reads_anywhere() and not self.inner.traits().user_code

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        chunks = self._chunks(index, cursor)
        next(chunks)  # the shard's download may now begin
        return chunks

    def _chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        find = self.side.finder(self._epoch)
        with closing_chunks(self.inner.chunks(index, cursor)) as chunks:
            yield Chunk([], [])
            self._shards = self._shards or self.inner.shards()  # some sources list them anew each time
            shard = self._shards[index].name
            for records, sizes, start in chunks:
                paired = []
                for record, place in zip(records, self._places(records), strict=True):
                    is_bad = isinstance(place, DataError)
                    paired.append(place if is_bad else (record, find(place[0] or shard, place[1])))
                yield Chunk(paired, sizes, start)

    def _places(self, records: list[Any]) -> list[Any]:
        """Each record's file and key, or the error that takes its place. A Mix may read several files."""
        locate = self._loader.locate
        if self._locates_keys:
            return [record if isinstance(record, DataError) else locate(record) for record in records]
        keys = of_each_sample(self._loader, records, _keys_of, "joining")
        pairs = zip(records, keys, strict=True)
        return [key if isinstance(key, DataError) else (locate(record)[0], key) for record, key in pairs]

    def load(self, refs: Any) -> Sequence[Any]:
        records = [ref[0] for ref in refs]
        if not self.side.is_per_shard:
            return super().load(records)
        return self._merged(records, self.inner.load(records), [ref[1] for ref in refs])

    def locate(self, ref: Any) -> Location:
        return self.inner.locate(ref[0])

    def tag(self, record: Any) -> str | None:
        return self.inner.tag(record[0])

    def group_key(self, record: Any) -> str | None:
        return self.inner.group_key(record[0])

    def digest(self, record: Any) -> str | None:
        return self.inner.digest(record[0])


@built_in
class HasRow:
    def __call__(self, record: Any) -> bool:
        return record[1] is not None


class Matched(Filtered):
    """The filter of `missing="drop"`. It sees from a record whether it has a row, and loads nothing."""

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        return self.around(self.inner.for_epoch(epoch))

    def reads_anywhere(self) -> bool:
        return self.inner.reads_anywhere()

    def _verdicts(self, records: Sequence[Any]) -> list[bool | DataError]:
        return [record if isinstance(record, DataError) else self.function(record) for record in records]
