"""`Sequences`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from flash_data.core.info import Demand, Info
from flash_data.core.reader import Chunk, Epoch, IndexedReader, Reader, Shard, Traits
from flash_data.errors import DataError
from flash_data.events.sources.slice_index import IndexedSlices
from flash_data.events.sources.sliced import SlicedRecordings, StreamedSlices
from flash_data.events.step import number, whole
from flash_data.loading.plan.rows import RowSettings
from flash_data.loading.run.rows import RowReader
from flash_data.sources.base import BackedSource, Source
from flash_data.sources.derived.mix import MixReader
from flash_data.sources.derived.split import IndexedPart
from flash_data.sources.derived.wrapper import IndexRanges, Wrapper

IN_SEQUENCES = "sequences"  # the fact, in an Info, that holds a SequenceDemand
_CHUNK_RECORDS = 64


class Sequences(BackedSource):
    """Slices for a recurrent model: row i of each batch continues row i of the batch before.

    Under either event task a batch is a dict. It has `frames` [B, L, ...], and `labels` [B, L] or `targets`
    as B lists of L dicts. `is_first` [B] marks the rows whose state must be reset. `is_pad`, `is_labelled`
    and `start` are [B, L], and `recording` has B names. Every slice comes once an epoch, and one augmentation
    draw holds for a whole run of a row. Iterating over the source itself gives the slices.

    Args:
        slices: A `Sliced`, or what `split`, `map`, `filter`, `cache` or a `Mix` without weights make of some.
        length: L, the number of slices that each row gives in a step.
        random_share: The share of a training batch's rows that are random clips which end on a labelled
            slice. They come last and add to the epoch's slices. It needs `Sliced(metadata_path=...)`.

    Raises:
        TypeError: `slices` are not made by `Sliced`.
        ValueError: They are sampled by weight or cut from a stream, or `random_share` finds no index.
    """

    def __init__(self, slices: Source, length: int, *, random_share: float = 0.0) -> None:
        if not isinstance(slices, Source):
            raise _not_sliced()
        if number("random_share", random_share, 0, 1) == 1:
            raise ValueError(
                "random_share must be below 1, as some rows have to read the recordings through."
            )
        reader = slices.make_reader()
        ordered = _in_order(reader)
        if random_share and not isinstance(reader, IndexedReader):
            raise ValueError(
                "random_share needs random access: give Sliced a metadata_path, and use no filter."
            )
        super().__init__(SequenceReader(ordered, whole("length", length, 1), random_share), slices)

    def __repr__(self) -> str:
        return f"Sequences({self._origin!r}, {self._reader.length})"


class SequenceDemand(Demand):
    """Each sample has a field "seat", by which the Task must lay the batch out in rows."""

    def refusal(self, task: str) -> str:
        return f"Sequences needs fd.events.Classification or fd.events.Detection as its task, not {task}."


class SequenceReader(RowReader):
    """Its records are plain slices, so `map` and a cache work as ever. The loader arranges them in rows."""

    splits_inside = True

    def __init__(self, inner: Reader, length: int, random_share: float) -> None:
        super().__init__(inner)
        self.length, self._random_share = length, random_share

    @property
    def info(self) -> Info:  # type: ignore[override]
        info = self.inner.info
        return replace(info, facts={**info.facts, IN_SEQUENCES: SequenceDemand()})

    def traits(self) -> Traits:
        return replace(self.inner.traits(), rows=True)

    def row_settings(self) -> RowSettings:
        leaves = _leaves(self.inner)
        lone = all(
            isinstance(leaf, RecordingRanges | SlicedRecordings) and leaf.shard_is_recording
            for leaf in leaves
        )
        return RowSettings(self.length, self._random_share, self._list_clips, lone)

    def count(self) -> int | None:
        return None  # the slices' number does not tell that of the steps

    def fingerprint(self) -> str:
        return f"{self.inner.fingerprint()}, in sequences"

    def _list_clips(self) -> np.ndarray:
        """Whole clips, unless no label has that many slices before it."""
        assert isinstance(self.inner, RecordingRanges)
        labelled, earlier = _label_history(self.inner.inner)
        ends = np.flatnonzero(labelled & (earlier >= self.length - 1))
        ends = ends if len(ends) else np.flatnonzero(labelled)
        if not len(ends):
            raise DataError("No slice has a label for a random clip to end on", fix="Set random_share=0.")
        shards = self.inner.bounds.searchsorted(ends, "right") - 1
        stops = ends + 1 - self.inner.bounds[shards]
        firsts = stops - np.minimum(earlier[ends] + 1, self.length)
        chunk_starts = firsts - firsts % _CHUNK_RECORDS
        return np.stack([shards, firsts, self.inner.bounds[shards] + chunk_starts, chunk_starts, stops], 1)


class RecordingRanges(IndexRanges):
    """Indexed slices as shards, each of which is a recording or what else `split` keeps whole."""

    def around(self, inner: Reader) -> Self:
        return type(self)(inner)

    def for_epoch(self, epoch: Epoch) -> RecordingRanges:
        return self

    def has_steady_shards(self) -> bool:
        return True

    @cached_property
    def bounds(self) -> np.ndarray:
        groups = self.inner.groups()
        assert groups is not None
        return np.append(groups, len(self.inner))

    @cached_property
    def shard_is_recording(self) -> bool:
        return all(
            isinstance(leaf, IndexedSlices) and leaf.group_is_recording for leaf in _leaves(self.inner)
        )

    def shards(self) -> Sequence[Shard]:
        return [
            Shard(f"recording {number}", size) for number, size in enumerate(np.diff(self.bounds).tolist())
        ]

    def chunks(self, index: int, cursor: Any) -> Iterator[Chunk]:
        first, end = self.bounds[index : index + 2].tolist()
        for start in range(first if cursor is None else cursor, end, _CHUNK_RECORDS):
            records = list(range(start, min(end, start + _CHUNK_RECORDS)))
            yield Chunk(records, [8] * len(records), start)


def _leaves(reader: Reader) -> list[Reader]:
    if isinstance(reader, MixReader):
        return [leaf for part in reader.parts for leaf in _leaves(part)]
    is_leaf = not isinstance(reader, Wrapper) or isinstance(reader, RecordingRanges)
    return [reader] if is_leaf else _leaves(reader.inner)  # type: ignore[attr-defined]


def _in_order(reader: Reader) -> Reader:
    """The same slices, in shards that hold each recording in one piece."""
    traits = reader.traits()
    if traits.rows:
        raise TypeError("These slices are in sequences already.")
    if traits.split != "shards":
        raise ValueError(
            "Sequences needs files or shards. A stream cannot be read at several places at once."
        )
    if isinstance(reader, IndexRanges):
        return _in_order(reader.inner)
    if isinstance(reader, IndexedReader):
        _check_indexed(reader)
        return RecordingRanges(reader)
    if isinstance(reader, MixReader):
        _check_unweighted(reader)
        return reader.with_parts(list(map(_in_order, reader.parts)))
    if isinstance(reader, Wrapper):
        return reader.around(_in_order(reader.inner))
    if not isinstance(reader, StreamedSlices):
        raise _not_sliced()
    return reader


def _check_indexed(reader: Reader) -> None:
    _check_unweighted(reader)
    if isinstance(reader, MixReader | Wrapper):
        for part in reader.parts if isinstance(reader, MixReader) else [reader.inner]:
            _check_indexed(part)
    elif not isinstance(reader, IndexedSlices):
        raise _not_sliced()


def _check_unweighted(reader: Reader) -> None:
    drawn = isinstance(reader, IndexedReader) and (reader.may_repeat() or reader.epoch_size() != len(reader))
    if drawn or (isinstance(reader, MixReader) and reader.weights is not None):
        raise ValueError("Sequences gives each slice once and in order, so its slices cannot have weights.")


def _not_sliced() -> TypeError:
    return TypeError("Sequences takes slices, as in Sequences(Sliced(recordings, SliceByTime(50_000)), 21).")


def _label_history(reader: Reader) -> tuple[np.ndarray, np.ndarray]:
    """For each indexed slice: whether it is labelled, and how many slices of its recording come before it."""
    if isinstance(reader, MixReader):
        labelled, earlier = map(np.concatenate, zip(*map(_label_history, reader.parts), strict=True))
        return labelled, earlier
    if isinstance(reader, Wrapper):
        labelled, earlier = _label_history(reader.inner)
        kept = reader.indices if isinstance(reader, IndexedPart) else slice(None)
        return labelled[kept], earlier[kept]
    assert isinstance(reader, IndexedSlices)
    return reader.label_history()
