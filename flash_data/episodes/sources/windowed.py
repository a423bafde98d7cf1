"""What LeRobot and Windows share: anchors, the rows around them, and the gather."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.info import Info
from flash_data.core.reader import CacheSettings, IndexedReader, Location, Reader, Ref, Traits
from flash_data.episodes.sources import cameras as camera_module
from flash_data.episodes.sources.arguments import KeyNames, check_count
from flash_data.episodes.sources.arrays import ColumnType
from flash_data.episodes.sources.cameras import FRAME, Camera
from flash_data.episodes.stats import DATASET_INDEX, Stats, measured
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.sources.base import IndexedSource, IndexedSourceReader
from flash_data.support.randomness import key_of

StandIn = Callable[[tuple[int, ...]], np.ndarray]


class Rows(Protocol):
    """Columns that are gathered by row number."""

    fields: dict[str, ColumnType]

    def take(self, wanted: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]: ...

    def scan(self) -> Iterator[dict[str, np.ndarray]]: ...

    def file_of(self, row: int) -> str | None: ...


class Windowed(IndexedSource):
    """A sample for each anchor row. Rows are numbered over the whole data set, whichever episodes are chosen.

    Args:
        name: The data set, for messages.
        ids, starts: Every episode's id and first row; `starts` ends with the number of rows.
        chosen: Which episodes to use.
    """

    _rows: Rows
    _cameras: dict[str, Camera]
    _frames: dict[str, IndexedSource]  # the cameras, or caches of them
    _offsets: dict[str, tuple[int, ...]]
    _renamed: Mapping[str, str] = {}  # only samples and public attributes have the new names
    _stand_in: StandIn | None = None

    def __init__(
        self,
        name: str,
        ids: np.ndarray,
        starts: np.ndarray,
        chosen: np.ndarray,
        drop_last_frames: int,
        block_shuffle: int | None,
    ) -> None:
        check_count("drop_last_frames", drop_last_frames, 0)
        if block_shuffle is not None:
            check_count("block_shuffle", block_shuffle, 1)
        anchors = np.diff(starts) - drop_last_frames
        self._used = np.flatnonzero(chosen & (anchors > 0))
        if not len(self._used):
            cause = f"no episode is longer than the {drop_last_frames} frames to drop"
            raise DataError(cause, file=name, fix="lower drop_last_frames")
        self._name, self._ids, self._starts, self._block = name, ids, starts, block_shuffle
        self._anchor_starts = np.concatenate([[0], np.cumsum(anchors[self._used])])
        self._firsts, self._lasts = starts[self._used], starts[self._used + 1] - 1

    def _rename(self, names: KeyNames, *made: str) -> None:
        """Called last. `made` are the samples' keys that are not stored."""
        if names.rename:
            pads = [f"{name}_is_pad" for name in self._offsets]
            self._renamed = names.of_samples([*self._rows.fields, *self._cameras, *pads, *made])

    def _with_new_names(self, by_key: dict[str, Any]) -> dict[str, Any]:
        names = self._renamed
        if not names:
            return by_key
        # A key that was left out may have had to give up its name.
        taken = set(names.values()) - names.keys()
        return {names.get(key, key): value for key, value in by_key.items() if key not in taken}

    @property
    def episodes(self) -> list[Any]:
        """The episodes that give samples, in stored order."""
        return self._ids[self._used].tolist()

    @property
    def cameras(self) -> list[str]:
        """The keys that hold frames."""
        return list(self._with_new_names(self._cameras))

    @cached_property
    def stats(self) -> Stats:
        """Feature -> "mean", "std", "min", "max" and perhaps quantiles such as "q01", as float32 arrays.

        They describe the whole data set, whichever episodes were chosen.
        """
        return self._with_new_names(self._read_stats())

    def _read_stats(self) -> Stats:
        return measured(self._rows.scan(), int(self._starts[-1]))

    def __len__(self) -> int:
        return int(self._anchor_starts[-1])

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Batch:
        indices = np.asarray(indices, np.int64)
        if len(indices) and indices.view(np.uint64).max() >= len(self):  # negative ones too
            raise IndexError(f"Indices {indices.min()} to {indices.max()} are not all below {len(self)}.")
        places = self._anchor_starts.searchsorted(indices, "right") - 1
        firsts = self._firsts[places]
        steps = indices - self._anchor_starts[places]
        anchors = firsts + steps
        windows, pads = {}, {}
        for offsets in set(self._offsets.values()):
            # With the batch along the last axis, since NumPy is slow along a short one.
            unclamped = np.array(offsets)[:, None] + anchors
            clamped = np.minimum(np.maximum(unclamped, firsts), self._lasts[places])
            windows[offsets], pads[offsets] = clamped.T.copy(), (clamped != unclamped).T
        rows = {name: windows[offsets] for name, offsets in self._offsets.items()}
        columns = self._gather(rows, anchors, steps, self._used[places])
        for name, frames in self._frames.items():
            wanted = rows.get(name, anchors)
            shape = (*self._leading_shape(name, wanted), 3, *self._cameras[name].size)
            if self._stand_in is None:
                columns[name] = _stacked(frames.get_batch(wanted.ravel())).reshape(shape)
            else:
                columns[name] = self._stand_in(shape)
        for name, offsets in self._offsets.items():
            columns[f"{name}_is_pad"] = pads[offsets].copy()
        return Batch(self._with_new_names(columns), len(indices))

    def _gather(
        self, rows: Mapping[str, np.ndarray], anchors: np.ndarray, steps: np.ndarray, episodes: np.ndarray
    ) -> dict[str, Any]:
        """All columns but the cameras'. `rows` has the rows of those that have a window."""
        return self._rows.take({name: rows.get(name, anchors) for name in self._rows.fields})

    def _leading_shape(self, camera: str, rows: np.ndarray) -> tuple[int, ...]:
        return rows.shape

    def _identity(self) -> Any:
        """Names the stored rows and their state."""
        raise NotImplementedError

    def _origin_name(self) -> str:
        return self._name

    def make_info(self) -> Info:
        from flash_data.episodes.statistics.measure import stats_after_map

        facts = {"place_field": DATASET_INDEX, "attribute stats": stats_after_map}
        return Info(classes=self.classes, facts=facts)

    def make_reader(self) -> IndexedReader:
        return WindowReader(self)


class WindowReader(IndexedSourceReader[Windowed]):
    @property
    def offsets(self) -> dict[str, tuple[int, ...]]:
        return self.source._with_new_names(self.source._offsets)

    @property
    def renamed(self) -> dict[str, str]:
        return dict(self.source._renamed)

    @property
    def resized(self) -> dict[str, tuple[int, int]]:
        """The cameras that have an `image_size`, and that size."""
        cameras = self.source._with_new_names(self.source._cameras)
        return {name: camera.size for name, camera in cameras.items() if camera.is_resized}

    @property
    def is_as_stored(self) -> bool:
        """Whether no subclass has a say in the samples."""
        return type(self.source).get_batch is Windowed.get_batch

    def origin(self) -> str:
        """The same for all episodes and windows of one data set."""
        return self.source._origin_name()

    def with_stand_in(self, stand_in: StandIn) -> WindowReader:
        """A reader that decodes nothing. Its frames are what `stand_in` makes for their shape."""
        source = copy.copy(self.source)
        source._stand_in = stand_in
        return WindowReader(source)

    def groups(self) -> np.ndarray:
        return self.source._anchor_starts[:-1]

    def blocks(self) -> tuple[np.ndarray, int] | None:
        source, starts = self.source, self.source._anchor_starts
        if source._block is None:
            return None
        # Blocks are not mixed further: every rank and worker would then decode every block.
        spacing = max((camera.key_spacing for camera in source._cameras.values()), default=1)
        length = math.ceil(source._block / spacing) * spacing
        counts = -(-np.diff(starts) // length)
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        return np.repeat(starts[:-1], counts) + within * length, 1

    def locate(self, ref: Ref) -> Location:
        source = self.source
        place = int(source._anchor_starts.searchsorted(ref, "right")) - 1
        step = int(ref - source._anchor_starts[place])
        file = source._rows.file_of(int(source._firsts[place]) + step)
        return file and remote.redact(file), f"episode {source._ids[source._used[place]]}, step {step}"

    def fingerprint(self) -> str:
        source = self.source
        layout = key_of(*map(str, source.episodes), *source._anchor_starts.tolist(), str(source._block))
        return f"{len(self)} windows {layout:016x}"

    def cache_key(self) -> object:
        source = self.source
        cameras = [camera.make_reader().cache_key() for camera in source._cameras.values()]
        key = source._identity(), self.fingerprint(), source._offsets, list(source._rows.fields), cameras
        return *key, source._renamed

    def cache_inside(self, settings: CacheSettings) -> Reader:
        """Only frames are worth keeping: the other columns are gathered from decoded rows anyway."""
        path, key, max_bytes = settings
        cached: Any = copy.copy(self.source)
        pixels = {name: math.prod(camera.size) for name, camera in cached._cameras.items()}
        cached._frames = {
            name: camera.cache(
                path,
                key=None if key is None else f"{key}/{cached._name}/{name}/{camera.size}",
                max_bytes=None if max_bytes is None else max_bytes * pixels[name] // sum(pixels.values()),
            )
            for name, camera in cached._cameras.items()
        }
        return cached.make_reader()

    def traits(self) -> Traits:
        for frames in self.source._frames.values():
            frames.make_reader().traits()  # at which a memory cache finds the other ranks'
        return super().traits()

    def close(self) -> None:
        for frames in self.source._frames.values():
            frames.make_reader().close()
        camera_module.release()


def _stacked(samples: Sequence[Any]) -> np.ndarray:
    column = samples.columns[FRAME] if isinstance(samples, Batch) else [sample[FRAME] for sample in samples]
    return np.asarray(column, np.uint8)
