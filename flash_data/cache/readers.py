"""Readers that look in a store before they load.

An indexed sample is known by its index. Where shards are the same in every epoch, a record is known by its
shard and its place there, and a shard that is wholly stored is not read again. Otherwise (streams, mixes)
it is known by its content.
"""

from __future__ import annotations

import copy
import json
import struct
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flash_data.cache.entries import Decoder, Uncacheable, encode
from flash_data.cache.freshness import PROBED_SAMPLES, RepeatCheck
from flash_data.cache.key import Preparation, Unkeyable, value_digest
from flash_data.cache.place import Place, Section, describe
from flash_data.cache.store import NOT_A_SAMPLE, Found
from flash_data.core.batch import gathered
from flash_data.core.reader import (
    Chunk,
    Epoch,
    IndexedReader,
    Location,
    Mark,
    Reader,
    ShardedReader,
    Traits,
    closing_chunks,
    leaves,
    part_of,
    readers_in,
    walk,
    walk_records,
)
from flash_data.errors import DataError
from flash_data.sources.derived.mapped import Filtered
from flash_data.sources.derived.wrapper import IndexedWrapper, ShardedWrapper, Wrapper
from flash_data.support import locks
from flash_data.support.counters import count, timed
from flash_data.support.files import noting_files
from flash_data.support.randomness import hashed, key_of, seeding_with

_RANDOM = np.array([key_of("random")], np.uint64) | NOT_A_SAMPLE  # marks a store whose samples do not repeat
_SAMPLES_LOOKED_FOR, _SHARDS_LOOKED_FOR = 1024, 16  # to tell whether a cache is warm
_PROBED_AFTER_A_DRAW = 256
_stray_misses = locks.Lock()


class Cached(Wrapper):
    """What the shapes share. They differ in how a sample gets its id."""

    def __init__(
        self, inner: Reader, section: Section, key: str | None, preparation: Preparation | None
    ) -> None:
        super().__init__(inner)
        self._section, self._place = section, section.place
        self._preparation = preparation
        self._key = key
        self._decoder = Decoder(share=preparation is not None and preparation.shares_samples)
        self._left_the_workers: list[bool] = []  # a list, so that each epoch's copy shares it
        self._check = RepeatCheck(self._place.users)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_inner" in state:  # pickled by the first release
            inner = vars(self).pop("_inner")
            self.inner = inner if isinstance(inner, Reader) else inner.make_reader()
            self._section = Section(self._place, state["_max_bytes"])
        if self._place.is_outdated:
            preparation = state.get("_preparation")
            section = self._section.successor(self.inner, preparation, self._key)
            type(self).__init__(self, self.inner, section, self._key, preparation)

    def refilled_from(self, inner: Reader) -> Cached:
        """A cache in the same place, which holds nothing that was not loaded through `inner`."""
        section = self._section.successor(inner, self._preparation, self._key)
        return type(self)(inner, section, self._key, self._preparation)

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
        firsts = np.unique(ids[missing], return_index=True)[1]
        wanted = missing[np.sort(firsts)]  # each once, in the order asked for
        fresh = self._fill(ids[wanted], lambda some: load(wanted[some]))
        count("cache_hits", len(ids) - len(missing))
        count("cache_misses", len(missing))
        # Reading back what was just stored makes a miss and a hit alike, down to the memory layout.
        found = self._section.find(ids)
        if (samples := self._decoded(found)) is not None:
            return samples
        made = dict(zip(ids[wanted].tolist(), fresh, strict=True))
        mixed: list[Any] = []
        loaded = set(wanted.tolist())
        for at, sample_id in enumerate(ids.tolist()):
            if sample_id in made:
                mixed.append(made[sample_id] if at in loaded else copy.deepcopy(made[sample_id]))
            else:
                one = Found(found.data, *(column[at : at + 1] for column in found[1:]))
                mixed.extend(self._decoded(one) or self._prepared(load, np.array([at])))
        return mixed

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
            store = self._place.store
            store.warn(f"has entries that cannot be read here ({error!r}), which are loaded afresh")
            return None

    def _fill(self, ids: np.ndarray, load: Callable[[np.ndarray], Sequence[Any]]) -> list[Any]:
        section = self._section
        everything = np.arange(len(ids))
        stored = section.stored()
        if not stored:
            self._place.meet_ranks()
        if self._place.users and self._place.store.has(_RANDOM)[0]:
            raise frozen_randomness(self.inner, self._preparation, self._place.folder)
        if section.full:
            with self._place.loading("load"):
                return self._prepared(load, everything)
        before = self._check.states()
        files: set[str] = set()
        with self._place.loading("load"), self._noting(files), self._check.tracing():
            samples = self._prepared(load, everything)
        entries = [encode(sample) for sample in samples]

        def again(count: int) -> list[bytes]:
            return [encode(sample).digest() for sample in self._prepared(load, everything[:count])]

        digests = (entry.digest() for entry in entries)
        if not self._check.repeats(again, digests, before, max(0, PROBED_SAMPLES - stored)):
            if stored:  # or another run might store the rest, by luck
                self._place.store.put(_RANDOM, [encode(None)], None)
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
        some = np.arange(0, len(self), len(self) // _SAMPLES_LOOKED_FOR + 1, dtype=np.uint64)
        return len(self._place.store) >= len(self) and bool(self._section.has(some).all())


def renew_caches(reader: Reader) -> bool:
    """Before a pass. A cache whose dataset or transforms have changed starts empty. Returns if any has."""
    caches = [each for each in readers_in(reader) if isinstance(each, Cached)]
    moved: dict[Place, bool] = {}
    for cache in reversed(caches):  # from the inside out
        if cache._place not in moved:
            below = [each._place for each in readers_in(cache.inner) if isinstance(each, Cached)]
            moved[cache._place] = cache._place.renew(any(map(moved.get, below)))
    followers = [cache for cache in caches if cache._section.follow_place()]
    for cache in followers:
        cache.forget_store()
    return bool(followers)


def frozen_randomness(
    source: Reader, preparation: Preparation | None, folder: Path | None = None
) -> ValueError:
    return ValueError(
        f"{describe(source, preparation)} gave two different values for one sample, so a cache would "
        "freeze one random draw for every epoch. Keep the dataset, `transform` and `Task.prepare` "
        "deterministic, and move the random steps to augment= or `Task.augment`, which run after the cache."
        + ("" if folder is None else f" If the cause lay outside your code, remove {folder}.")
    )


class Read(NamedTuple):
    """A record that was read. It has no id where reading began in the middle of an unknown shard."""

    id: int | None
    record: Any


class StoredRecord(NamedTuple):
    """Stands for a record that was not read. It can be, `skip` records after `cursor` in its shard."""

    id: int
    shard: int
    cursor: Any
    skip: int
    cut: Any
    names: list[Any]  # file, key, group


class _Contents(NamedTuple):
    """Of a shard that has been read to its end. Each chunk's records are their file, key and group."""

    chunks: list[Chunk]
    salt: int = 0
    first: int = 0

    def ids(self, from_chunk: int = 0) -> np.ndarray:
        counts = [len(chunk.records) for chunk in self.chunks]
        return _ids(self.salt, self.number_of(from_chunk), sum(counts[from_chunk:]))

    def number_of(self, chunk_number: int) -> int:
        """That of the chunk's first record."""
        return self.first + sum(len(chunk.records) for chunk in self.chunks[:chunk_number])


def has_stable_shards(source: Reader) -> bool:
    if not isinstance(source, ShardedReader):
        return False
    return source.traits().split == "shards" and source.has_steady_shards()


def _reads_with_user_code(source: Reader) -> bool:
    while isinstance(source, ShardedWrapper) and not isinstance(source, Filtered):
        source = source.inner
    return isinstance(source, Filtered) or source.traits().user_code


def _each_read_within(
    surrounding: Callable[[], AbstractContextManager[None]], chunks: Iterator[Chunk]
) -> Iterator[Chunk]:
    with closing_chunks(chunks):
        while True:
            with surrounding():
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk


class CachedByContent(Cached, ShardedWrapper):
    """Saves the work of loading and preparing. The records themselves are read in every epoch."""

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        return super().for_epoch(replace(epoch, by_reference=False))

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        chunks = self.inner.chunks(index, cursor)
        # What a stream changes as it is read may be meant for the whole pass, so that counts as a change.
        is_a_dataset = all(isinstance(leaf, IndexedReader) for leaf in leaves(self.inner))
        if is_a_dataset and _reads_with_user_code(self.inner):
            return _each_read_within(lambda: self._place.loading("read"), chunks)
        return chunks

    def load(self, refs: Any) -> Sequence[Any]:
        try:
            ids = np.frombuffer(b"".join(map(_content, refs)), np.uint64) & ~NOT_A_SAMPLE
        except Unkeyable as error:
            raise TypeError(
                f"Cannot cache {type(self.inner.owner()).__name__}: it has no fixed order, and its "
                f"records cannot be told apart, because they hold {error}. Cache the sources it is made from."
            ) from error
        return self._fetch(ids, lambda missing: self.inner.load([refs[at] for at in missing.tolist()]))


class CachedSharded(Cached, ShardedWrapper):
    """Cursors are the inner source's own, so a checkpoint holds with or without the cache."""

    _cut: Any = None

    def __init__(
        self, inner: Reader, section: Section, key: str | None, preparation: Preparation | None
    ) -> None:
        super().__init__(inner, section, key, preparation)
        self._hashed_names: dict[int, np.ndarray] = {}  # of whole shards, which each epoch's copy shares

    def forget_store(self) -> None:
        self._hashed_names.clear()

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        view = self.around(self.inner.for_epoch(epoch))
        view._cut = epoch.cut
        return view

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        self._place.meet_ranks()
        contents = self._contents(self._name(index))
        start = 0
        if cursor is not None:
            matching = (at for at, chunk in enumerate(contents.chunks) if _same(chunk.cursor, cursor))
            if (start := next(matching, -1)) < 0:
                return self._nameless(index, cursor)
        if not contents.chunks:
            return self._reading(index, cursor, None)
        ids = contents.ids(start)
        if self._section.has(ids).all():
            return _stand_ins(index, self._cut, contents.chunks[start:], iter(ids.tolist()))
        return self._reading(index, cursor, (contents.salt, contents.number_of(start)))

    def _name(self, index: int) -> tuple[int, ...]:
        """What a shard, or a part of one, is filed under."""
        return part_of(self.shards()[index]) or (index,)

    def _numbering(self, index: int, first_record: Any) -> tuple[int, int]:
        """The salt of a shard's ids, and its first number. A part keeps those of a whole stored shard."""
        name = self._name(index)
        if len(name) > 1 and not isinstance(first_record, Exception):
            if name[0] not in self._hashed_names:
                keys = (key for chunk in self._contents(name[:1]).chunks for _, key, _ in chunk.records)
                self._hashed_names[name[0]] = np.fromiter(map(key_of, keys), np.uint64)
            key = key_of(str(self.inner.locate(first_record)[1]))
            places = np.flatnonzero(self._hashed_names[name[0]] == np.uint64(key))
            if len(places) == 1:
                return _salt(name[:1]), int(places[0])
        return _salt(name), 0

    def _nameless(self, index: int, cursor: Any) -> Iterator[Chunk]:
        for chunk in self.inner.chunks(index, cursor):
            records = [each if isinstance(each, Exception) else Read(None, each) for each in chunk.records]
            yield chunk._replace(records=records)

    def _reading(self, index: int, cursor: Any, numbering: tuple[int, int] | None) -> Iterator[Chunk]:
        is_new = not self._section.reading_probed and not self._section.stored()
        if is_new and _reads_with_user_code(self.inner):
            self._check_reading_repeats(index)
            self._section.reading_probed = True
        salt, first = numbering or (0, 0)
        listing: list[Chunk] | None = [] if cursor is None and not self._section.full else None
        chunks = self.inner.chunks(index, cursor)
        if _reads_with_user_code(self.inner):
            chunks = _each_read_within(self._noting_a_read, chunks)
        for chunk in chunks:
            if numbering is None and chunk.records:
                salt, first = numbering = self._numbering(index, chunk.records[0])
            ids = _ids(salt, first, len(chunk.records)).tolist()
            records: list[Any] = []
            for at, record in enumerate(chunk.records):
                if isinstance(record, Exception):
                    # It may be a passing fault that shifts the records after it, so they get other ids.
                    salt = key_of(salt, first + at)
                    listing = None
                    ids = _ids(salt, first, len(ids)).tolist()
                records.append(record if isinstance(record, Exception) else Read(ids[at], record))
            first += len(records)
            if listing is not None:
                names = [[*self.inner.locate(r), self.inner.group_key(r)] for r in chunk.records]
                listing.append(Chunk(names, np.asarray(chunk.sizes).tolist(), chunk.cursor))
            yield chunk._replace(records=records)
        if listing is not None:
            self._keep_contents(self._name(index), _Contents(listing, *numbering or ()))

    @contextmanager
    def _noting_a_read(self) -> Iterator[None]:
        """Notes the files that users' code reads for a chunk, before that is handed on."""
        files: set[str] = set()
        with self._place.loading("read"), self._noting(files):
            yield
        self._section.full = self._section.full or not self._section.note_files(files)

    def _check_reading_repeats(self, index: int) -> None:
        def read(count: int) -> list[bytes]:
            return [_content(record) for record in islice(self._records(index, None), count)]

        check = RepeatCheck(self._place.users)
        with suppress(Unkeyable, DataError):
            before = check.states()
            with self._place.loading("read"), check.tracing():
                first = read(PROBED_SAMPLES)
            if check.has_drawn(before):
                first = read(_PROBED_AFTER_A_DRAW)
            if not check.repeats(read, first, before, PROBED_SAMPLES):
                raise frozen_randomness(self.inner, None)

    def _keep_contents(self, name: tuple[int, ...], contents: _Contents) -> None:
        with suppress(TypeError, ValueError):  # keys that are not plain: the shard is then always read
            listed = json.dumps([(chunk.records, chunk.sizes) for chunk in contents.chunks])
            cursors = [chunk.cursor for chunk in contents.chunks]
            entry = encode((cursors, zlib.compress(listed.encode(), 1), [contents.salt, contents.first]))
            self._section.put(_contents_id(name), [entry])

    def _contents(self, name: tuple[int, ...]) -> _Contents:
        found = self._decoded(self._section.find(_contents_id(name)))
        if found is None:
            return _Contents([])
        cursors, packed, numbering = found[0]
        listed = zip(json.loads(zlib.decompress(packed)), cursors, strict=True)
        return _Contents([Chunk(names, sizes, cursor) for (names, sizes), cursor in listed], *numbering)

    def _is_warm(self) -> bool:
        if not len(self._place.store):
            return False
        if self._holds_some_shards():
            return True
        in_parts = self.for_epoch(Epoch(cut=self.spread().cut))
        return isinstance(in_parts, type(self)) and in_parts._holds_some_shards()

    def _holds_some_shards(self) -> bool:
        count = len(self.shards())
        for index in range(0, count, count // _SHARDS_LOOKED_FOR + 1):
            name = self._name(index)
            if not self._section.has(np.append(self._contents(name).ids(), _contents_id(name))).all():
                return False
        return True

    def load(self, refs: Any) -> Sequence[Any]:
        def load(positions: np.ndarray) -> Sequence[Any]:
            return self.inner.load(self._real([refs[at] for at in positions.tolist()]))

        ids = [ref.id for ref in refs]
        if None not in ids:
            return self._fetch(np.array(ids, np.uint64), load)
        named = np.flatnonzero([value is not None for value in ids])
        kept = iter(self.load([refs[at] for at in named.tolist()]))
        fresh = iter(self._prepared(load, np.setdiff1d(np.arange(len(ids)), named)))
        return [next(fresh if value is None else kept) for value in ids]

    def _real(self, refs: list[Any]) -> list[Any]:
        """Reads the records behind stand-ins whose entries are damaged, or are on another host."""
        records = [ref.record if isinstance(ref, Read) else None for ref in refs]
        runs = defaultdict(list)
        for at, ref in enumerate(refs):
            if isinstance(ref, StoredRecord):
                runs[ref.shard, repr(ref.cursor)].append(at)
        for positions in runs.values():
            ref = refs[positions[0]]
            skips = {refs[at].skip for at in positions}
            view: Any = self.for_epoch(Epoch(cut=ref.cut))
            read = enumerate(islice(view._records(ref.shard, ref.cursor), max(skips) + 1))
            found = {skip: record for skip, record in read if skip in skips}
            for at in positions:
                record = found.get(refs[at].skip, DataError("the shard has changed since it was cached"))
                if isinstance(record, Exception):
                    raise record
                records[at] = record
        return records

    def _records(self, index: int, cursor: Any) -> Iterator[Any]:
        return (record for record, _ in walk_records(self.inner, index, Mark(cursor=cursor)))

    def locate(self, ref: Any) -> Location:
        if isinstance(ref, StoredRecord):
            return ref.names[0], ref.names[1]
        return self.inner.locate(ref.record)

    def group_key(self, record: Any) -> str | None:
        return record.names[2] if isinstance(record, StoredRecord) else self.inner.group_key(record.record)

    def tag(self, record: Any) -> str | None:
        key = self.locate(record)[1]
        return None if key is None else str(key)

    def digest(self, record: Any) -> str | None:
        return None  # only streams need one


def _stand_ins(index: int, cut: Any, chunks: list[Chunk], ids: Iterator[int]) -> Iterator[Chunk]:
    for chunk, mark in walk(iter(chunks)):
        numbered = enumerate(chunk.records, mark.ordinal - mark.cursor_ordinal)
        records = [StoredRecord(next(ids), index, mark.cursor, skip, cut, names) for skip, names in numbered]
        yield chunk._replace(records=records)


def _salt(name: tuple[int, ...]) -> int:
    return key_of("records", *name)


def _ids(salt: int, first: int, count: int) -> np.ndarray:
    return hashed(salt, np.arange(first, first + count)) & ~NOT_A_SAMPLE


def _contents_id(name: tuple[int, ...]) -> np.ndarray:
    return hashed(key_of("contents", *name[1:]), np.array(name[:1])) | NOT_A_SAMPLE


def _same(cursor: Any, other: Any) -> bool:
    """A checkpoint may have turned a cursor's tuples into lists."""
    return json.dumps(cursor, default=repr) == json.dumps(other, default=repr)


def _content(record: Any) -> bytes:
    if isinstance(record, Read | StoredRecord) and record.id is not None:  # of a cache below, warm or not
        return record.id.to_bytes(8, sys.byteorder)
    if type(record) is int and 0 <= record < 1 << 62:  # an index, as of a filtered indexed source
        return record.to_bytes(8, sys.byteorder)
    try:
        return encode(record).digest()
    except Uncacheable:
        return value_digest(record)
