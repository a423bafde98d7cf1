"""`Sliced`."""

from __future__ import annotations

import os
from pathlib import Path

from torch.utils.data import Dataset

from flash_data.events.recordings import Recordings
from flash_data.events.sliced_indexed import IndexedSlices
from flash_data.events.sliced_reader import SliceReader
from flash_data.events.sliced_stream import SlicedGroups, SlicedShards
from flash_data.events.slicers import Slicer
from flash_data.events.step import whole
from flash_data.sources.backed import EitherShape, source_of
from flash_data.sources.base import IndexedSource, Source
from flash_data.sources.convert import as_source


class Sliced(EitherShape):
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

    def __new__(
        cls,
        source: str | Path | Source | Dataset | list[str],
        slicer: Slicer,
        *,
        metadata_path: str | Path | None = None,
        drop_unlabelled: bool = False,
        sort: bool = False,
        min_events: int = 0,
    ) -> Sliced:
        if not isinstance(slicer, Slicer):
            raise TypeError(f"slicer must be one of fd.events' slicers, such as SliceByTime, not {slicer!r}.")
        paths = source if isinstance(source, list) else [source]
        if paths and all(isinstance(path, str | os.PathLike) for path in paths):
            source = Recordings(paths, sort=sort)  # type: ignore[arg-type]
        elif sort and isinstance(source, Recordings) and not source.make_reader().options.sort:
            raise ValueError("Pass sort=True to Recordings, which reads the files, rather than to Sliced.")
        recordings = as_source(source)
        traits = recordings.make_reader().traits()
        if traits.batched or (metadata_path is not None and traits.split != "shards"):
            raise ValueError("Finished batches cannot be sliced, and a stream's slices cannot be indexed.")
        streamed: type[SliceReader] = SlicedGroups if isinstance(recordings, IndexedSource) else SlicedShards
        kind = streamed if metadata_path is None else IndexedSlices
        least = whole("min_events", min_events, 0)
        return source_of(kind(recordings, slicer, metadata_path, drop_unlabelled, sort, least), public=cls)

    def __repr__(self) -> str:
        return f"Sliced({self._reader.recordings!r}, {self._reader.slicer!r})"

    @property
    def sensor_size(self) -> tuple[int, int, int] | None:
        """The source's, where it has one."""
        return self.make_info().sensor_size
