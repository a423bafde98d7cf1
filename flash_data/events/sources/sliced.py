"""`Sliced`, and its sharded shape: shards are recordings, or groups of small ones, and records are slices."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from flash_data.core.reader import (
    Chunk,
    Epoch,
    GroupShard,
    IndexedReader,
    Location,
    Shard,
    ShardedReader,
    Spread,
    Traits,
)
from flash_data.errors import DataError, LostShard
from flash_data.events.columns import Events
from flash_data.events.formats.base import EVENT
from flash_data.events.slicers import Cuts, SliceAtLabels, Slicer, extent_of
from flash_data.events.sources.recordings import Recordings
from flash_data.events.sources.samples import sensor_size_of
from flash_data.events.sources.slice_index import IndexedSlices
from flash_data.events.sources.slice_reader import Provenance, SliceReader, SliceRecord, walk_shard
from flash_data.events.step import whole
from flash_data.sources.base import BackedSource, IndexedSource, Source
from flash_data.sources.convert import as_source
from flash_data.support.randomness import permutation


class Sliced(BackedSource):
    """The slices of some recordings: dicts of `events`, `label`, `start`, `end` and `recording`.

    It streams: there is no pass before training, each recording is decoded once an epoch, and the slices of
    several recordings are mixed. Boxes and label intervals follow their slice. `start` and `end` are its
    window in the recording, in microseconds.

    Args:
        source: `Recordings` or its path, a Tonic data set, or any source or data set of event samples.
        slicer: Where to cut, such as `SliceByTime(50_000)`.
        metadata_path: A folder for an index of the slices, which gives `len()`, `[i]` and a full shuffle.
            It is built on first use, and again whenever the recordings or the arguments change.
        drop_unlabelled: Leave out slices that have no boxes, or where there are no boxes at all, no label.
        sort: Sort the events of a source other than `Recordings`, instead of refusing unsorted ones.
        min_events: Leave out slices with fewer events than this.
    """

    def __init__(
        self,
        source: str | Path | Source | Dataset | list[str],
        slicer: Slicer,
        *,
        metadata_path: str | Path | None = None,
        drop_unlabelled: bool = False,
        sort: bool = False,
        min_events: int = 0,
    ) -> None:
        if not isinstance(slicer, Slicer):
            kind_given = f"{type(slicer).__module__}.{type(slicer).__name__}"
            given = f"the class {slicer.__name__} itself" if isinstance(slicer, type) else f"a {kind_given}"
            raise TypeError(
                f"slicer must be one of fd.events' slicers, such as fd.events.SliceByTime(50_000), not "
                f"{given}. They have the names and arguments of Tonic's."
            )
        paths = source if isinstance(source, list) else [source]
        if paths and all(isinstance(path, str | os.PathLike) for path in paths):
            source = Recordings(paths, sort=sort)  # type: ignore[arg-type]
        elif sort and isinstance(source, Recordings) and not source.make_reader().options.sort:
            raise ValueError("Pass sort=True to Recordings, which reads the files, rather than to Sliced.")
        recordings = as_source(source)
        traits = recordings.make_reader().traits()
        if traits.batched or (metadata_path is not None and traits.split != "shards"):
            raise ValueError("Finished batches cannot be sliced, and a stream's slices cannot be indexed.")
        kind: type[SliceReader] = IndexedSlices
        if metadata_path is None:
            kind = SlicedRecordings if isinstance(recordings, IndexedSource) else SlicedShards
        least = whole("min_events", min_events, 0)
        super().__init__(kind(recordings, slicer, metadata_path, drop_unlabelled, sort, least))

    def __repr__(self) -> str:
        return f"Sliced({self._reader.recordings!r}, {self._reader.slicer!r})"

    @property
    def sensor_size(self) -> tuple[int, int, int] | None:
        """The source's, where it has one."""
        return sensor_size_of(self.make_reader())


Entry = tuple[SliceRecord | DataError, Any]  # with the cursor that starts again at it, or None
_CHUNK_BYTES = 1 << 20
_CHUNK_RECORDS = 1024
_RECORD_BYTES = 128  # beside the events
_GROUP_BYTES = 1 << 20
_LARGEST_GROUP = 64
_GROUP_OF_UNKNOWN_SIZE = 4
_FEWEST_SHARDS = 16
_SIZED_UP_TO = 1024
_LANES = 8
_LANES_OF_GROUPS = 2  # a group is a mix already, and more threads would only queue for the GIL
_MOST_BYTES_AT_ONCE = 16 << 20
_MOST_SLICES_AT_ONCE = 1 << 16


class StreamedSlices(SliceReader, ShardedReader):
    def load(self, refs: Any) -> Sequence[Any]:
        return self._samples(refs)

    def locate(self, ref: SliceRecord) -> Location:
        _, _, _, _, number, origin, _ = ref
        return origin.file, f"{origin.name}#{number}"

    def group_key(self, record: SliceRecord) -> str | None:
        *_, origin, _ = record
        return origin.group

    def count(self) -> int | None:
        return None

    def _entries(self, ref: Any, origin: Provenance, place: Any, resume: Any) -> Iterator[Entry]:
        """One bad recording must not end a shard that holds others."""
        try:
            for record, one in self._records(ref, origin, resume):
                yield record, None if place is None else [place, list(one.resume)]
        except DataError as error:
            yield error, None


def _chunked(entries: Iterable[Entry]) -> Iterator[Chunk]:
    chunk, total = Chunk([], []), 0
    for record, cursor in entries:
        if not chunk.records:
            chunk = Chunk([], [], cursor)
        size = _RECORD_BYTES + (0 if isinstance(record, DataError) else len(record[0]))
        chunk.records.append(record)
        chunk.sizes.append(size)  # type: ignore[union-attr]
        total += size
        if total >= _CHUNK_BYTES or len(chunk.records) >= _CHUNK_RECORDS:
            yield chunk
            chunk, total = Chunk([], []), 0
    yield chunk


class SlicedRecordings(StreamedSlices):
    """The slices of an indexed source."""

    inner: IndexedReader
    _shuffle_key: int | None = None

    @cached_property
    def _group_size(self) -> int:
        size = _GROUP_OF_UNKNOWN_SIZE
        if self._files is not None:
            size = _GROUP_BYTES // self._files.listing.usual_bytes
        return max(1, min(size, _LARGEST_GROUP, len(self.inner) // _FEWEST_SHARDS))

    @cached_property
    def _described(self) -> list[Shard]:
        count, size = len(self.inner), self._group_size
        if size > 1:
            return [
                Shard(f"group {i // size} of recordings", min(size, count - i)) for i in range(0, count, size)
            ]
        if self._files is None:
            return [Shard(f"recording {index}") for index in range(count)]
        listing, indices = self._files
        sized = count <= _SIZED_UP_TO and listing.urls[0].startswith("/")
        return [
            GroupShard(listing.place(i)[0], listing.size(i) if sized else None, group=listing.place(i)[1])
            for i in indices.tolist()
        ]

    @cached_property
    def _order(self) -> np.ndarray:
        count = len(self.inner)
        return np.arange(count) if self._shuffle_key is None else permutation(self._shuffle_key, count)

    def for_epoch(self, epoch: Epoch) -> ShardedReader:
        """Groups are drawn anew for each shuffled epoch, as files are often stored class by class."""
        if not epoch.shuffle or self.shard_is_recording:
            return self
        view = copy.copy(self)
        view._shuffle_key = epoch.key("groups")
        vars(view).pop("_order", None)
        return view

    @property
    def shard_is_recording(self) -> bool:
        return self._group_size == 1

    def has_steady_shards(self) -> bool:
        return self.shard_is_recording

    def shards(self) -> Sequence[Shard]:
        return self._described

    def traits(self) -> Traits:
        return Traits()

    def spread(self) -> Spread:
        return Spread(_LANES if self._group_size == 1 else _LANES_OF_GROUPS)

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        members = self._order[index * self._group_size : (index + 1) * self._group_size].tolist()
        first, resume = cursor or (0, None)
        if first == 0 and resume is None and (chunk := self._cut_together(members)) is not None:
            return iter([chunk])
        return _chunked(self._group_entries(members, first, resume))

    def _group_entries(self, members: list[int], first: int, resume: Any) -> Iterator[Entry]:
        for place in range(first, len(members)):
            yield from self._entries(members[place], self._origin(members[place]), place, resume)
            resume = None

    def _cut_together(self, members: list[int]) -> Chunk | None:
        """A group of small files in a few calls. None leaves them to be cut one by one, to the same end."""
        drops = self._drop_unlabelled or self._min_events
        if self._files is None or drops or isinstance(self.slicer, SliceAtLabels):
            return None
        listing = self._files.listing
        indices = self._files.indices[members].tolist()
        batch = listing.small_batch(indices)
        cuts = None if batch is None else self._modest_cuts(batch)
        if batch is None or cuts is None:
            return None
        starts, ends = cuts.bounds if self.slicer.by_time else _times(batch, cuts)
        origins = [Provenance(file, name, name) for file, name in map(listing.place, indices)]
        raw = batch.values.view(np.uint8).data
        first_bytes, end_bytes = cuts.firsts * EVENT.itemsize, cuts.ends * EVENT.itemsize
        spans = zip(first_bytes.tolist(), end_bytes.tolist(), strict=True)
        records = zip(
            [raw[first:end].tobytes() for first, end in spans],
            listing.labels[indices][cuts.owners].tolist(),
            starts.tolist(),
            ends.tolist(),
            cuts.numbers.tolist(),
            [origins[owner] for owner in cuts.owners.tolist()],
            itertools.repeat(None),
        )
        return Chunk(list(records), end_bytes - first_bytes + _RECORD_BYTES, [0, None])

    def _modest_cuts(self, batch: Events) -> Cuts | None:
        try:
            if np.sum(self.slicer.count_slices(extent_of(batch))) > _MOST_SLICES_AT_ONCE:
                return None
        except DataError:
            return None
        cuts = self.slicer.cut(batch)
        return cuts if (cuts.ends - cuts.firsts).sum() * EVENT.itemsize <= _MOST_BYTES_AT_ONCE else None


def _times(batch: Events, cuts: Cuts) -> tuple[np.ndarray, ...]:
    """The windows of slices that were cut by index: up to the next event, or just past the last."""
    _, lasts = batch.span()
    past_the_last = (lasts + (batch.counts() > 0))[cuts.owners]
    limits = batch.offsets[cuts.owners + 1]
    times = np.append(batch.values["t"], 0)
    return tuple(np.where(index < limits, times[index], past_the_last) for index in (cuts.firsts, cuts.ends))


class SlicedShards(StreamedSlices):
    """The slices of a sharded source, shard by shard."""

    inner: ShardedReader

    def for_epoch(self, epoch: Epoch) -> SlicedShards:
        view = copy.copy(self)
        view.inner = self.inner.for_epoch(replace(epoch, by_reference=False))  # it loads as it reads
        return view

    def shards(self) -> Sequence[Shard]:
        return self.inner.shards()

    def traits(self) -> Traits:
        return replace(self.inner.traits(), user_code=False, threads_only=False)

    def has_steady_shards(self) -> bool:
        return self.inner.has_steady_shards()

    def digest(self, record: SliceRecord) -> str | None:
        data, _, start, end, number, _, _ = record
        return f"{(start, end, number)} {len(data)} {data[:64].hex()}"

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        return _chunked(self._shard_entries(index, cursor))

    def _shard_entries(self, index: int, cursor: Any) -> Iterator[Entry]:
        place, resume = cursor or (None, None)
        begun = cursor is not None
        try:
            for ref, here, unnamed in walk_shard(self.inner, index, place):
                if isinstance(ref, DataError):
                    yield ref, None
                else:
                    yield from self._entries(ref, self._origin(ref, unnamed), here, resume)
                resume, begun = None, True
        except DataError as error:  # as a record, so that the slices before it are not lost with it
            error.file = error.file or self.shards()[index].name
            yield LostShard.of(error, (not begun) / len(self.shards())), None
