"""What LeRobot and Windows share: anchors, the rows around them, and the gather."""

from __future__ import annotations

import copy
import difflib
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.info import Info, Statistics, Stats
from flash_data.episodes import cameras as camera_module
from flash_data.episodes.arrays import ColumnType
from flash_data.episodes.cameras import FRAME, TOLERANCE, Camera, Size
from flash_data.episodes.stats import measured
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.sources.base import IndexedSource, IndexedSourceReader
from flash_data.sources.protocol import CacheSettings, Location, Traits
from flash_data.sources.reader import IndexedReader, Reader, Ref
from flash_data.support.randomness import key_of

_RANGE = re.compile(r"\s*(\d+(?:\.\d+)?%|\d*)\s*:\s*(\d+(?:\.\d+)?%|\d*)\s*")
_MAX_STEPS = 1 << 40


class Rows(Protocol):
    """Batch that are gathered by row number."""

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

    fps: float
    _rows: Rows
    _cameras: dict[str, Camera]
    _frames: dict[str, IndexedSource]  # the cameras, or caches of them
    _offsets: dict[str, tuple[int, ...]]

    def __init__(
        self,
        name: str,
        ids: np.ndarray,
        starts: np.ndarray,
        chosen: np.ndarray,
        drop_last_frames: int,
        block_shuffle: int | None,
    ) -> None:
        _check_count("drop_last_frames", drop_last_frames, 0)
        if block_shuffle is not None:
            _check_count("block_shuffle", block_shuffle, 1)
        anchors = np.diff(starts) - drop_last_frames
        self._used = np.flatnonzero(chosen & (anchors > 0))
        if not len(self._used):
            cause = f"no episode is longer than the {drop_last_frames} frames to drop"
            raise DataError(cause, file=name, fix="lower drop_last_frames")
        self._name, self._ids, self._starts, self._block = name, ids, starts, block_shuffle
        self._anchor_starts = np.concatenate([[0], np.cumsum(anchors[self._used])])
        self._firsts, self._lasts = starts[self._used], starts[self._used + 1] - 1

    @property
    def episodes(self) -> list[Any]:
        """The episodes that give samples, in stored order."""
        return self._ids[self._used].tolist()

    @property
    def cameras(self) -> list[str]:
        """The keys that hold frames."""
        return list(self._cameras)

    @cached_property
    def stats(self) -> Stats:
        """Feature -> "mean", "std", "min", "max" and perhaps quantiles such as "q01", as float32 arrays.

        They describe the whole data set, whichever episodes were chosen.
        """
        return self._read_stats()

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
            unclamped = anchors[:, None] + np.array(offsets)
            windows[offsets] = np.minimum(np.maximum(unclamped, firsts[:, None]), self._lasts[places, None])
            pads[offsets] = windows[offsets] != unclamped
        rows = {name: windows[offsets] for name, offsets in self._offsets.items()}
        columns = self._gather(rows, anchors, steps, self._used[places])
        for name, frames in self._frames.items():
            wanted = rows.get(name, anchors)
            columns[name] = _stacked(frames.get_batch(wanted.ravel())).reshape(
                *self._leading_shape(name, wanted), 3, *self._cameras[name].size
            )
        for name, offsets in self._offsets.items():
            columns[f"{name}_is_pad"] = pads[offsets].copy()
        return Batch(columns, len(indices))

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

    def make_info(self) -> Info:
        known = Statistics(partial(getattr, self, "stats"), self._name, int(self._starts[-1]))
        return Info(classes=self.classes, statistics=known)

    def make_reader(self) -> IndexedReader:
        return _WindowReader(self)


class _WindowReader(IndexedSourceReader[Windowed]):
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
        return source._identity(), self.fingerprint(), source._offsets, list(source._rows.fields), cameras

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


def _check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a number of frames, at least {least}, not {value!r}.")


def size_of(image_size: int | Sequence[int] | None) -> Size | None:
    if image_size is None:
        return None
    sides = [image_size] * 2 if isinstance(image_size, Real) else list(image_size)  # type: ignore[arg-type]
    if len(sides) != 2 or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        raise ValueError(f"image_size must be a number of pixels or (height, width), not {image_size!r}.")
    return int(sides[0]), int(sides[1])  # type: ignore[arg-type]


def known(argument: str, names: Collection[str] | None, there: Collection[str], file: str) -> list[str]:
    """The names that an argument lists, or all that are there. One that is not there is an error."""
    listed = (
        list(there) if names is None else [names] if isinstance(names, str) else list(dict.fromkeys(names))
    )
    for name in listed:
        if name not in there:
            close = difflib.get_close_matches(str(name), list(there), 1)
            hint = f"did you mean {close[0]!r}? " if close else ""
            choices = f"choose from {', '.join(there)}" if there else "remove it; there is none to choose"
            raise DataError(f"{argument} names {name!r}, which is not there", file=file, fix=hint + choices)
    return listed


def offsets_of(
    delta_timestamps: Mapping[str, Sequence[float]] | None, fps: float, keys: Collection[str], file: str
) -> dict[str, tuple[int, ...]]:
    """Each key's offsets in rows."""
    if not isinstance(delta_timestamps, Mapping | None):
        raise TypeError(f"delta_timestamps must map keys to lists of seconds, not be {delta_timestamps!r}.")
    deltas, offsets = delta_timestamps or {}, {}
    for key in known("delta_timestamps", deltas, keys, file):
        seconds = np.asarray(deltas[key], np.float64)
        if seconds.ndim != 1 or not len(seconds) or not (np.abs(seconds * fps) < _MAX_STEPS).all():
            raise ValueError(f"delta_timestamps[{key!r}] must be a list of seconds, not {deltas[key]!r}.")
        steps = np.rint(seconds * fps)
        off_grid = np.flatnonzero(np.abs(seconds * fps - steps) / fps > TOLERANCE)
        if len(off_grid):
            raise DataError(
                f"the offset {seconds[off_grid[0]]:g} s of {key!r} is off the frame grid at {fps:g} fps",
                file=file,
                fix=f"use multiples of 1/{fps:g}, such as {steps[off_grid[0]] / fps:.5f}",
            )
        offsets[key] = tuple(steps.astype(np.int64).tolist())
    return offsets


def choose(ids: np.ndarray, episodes: Sequence[Any] | str | None, file: str) -> np.ndarray:
    """Which episodes a list of ids or a range such as "0:40" or "90%:" stands for."""
    if episodes is None:
        return np.ones(len(ids), bool)
    if isinstance(episodes, str):
        chosen = _in_range(ids, episodes, file)
    elif isinstance(episodes, Real):
        raise TypeError(f'episodes must be a list, or a range in quotes such as "10:50", not {episodes!r}.')
    else:
        wanted = {episode.item() if hasattr(episode, "item") else episode for episode in episodes}
        _refuse_unknown(sorted(wanted - set(ids.tolist()), key=str), ids, file)
        chosen = np.array([episode in wanted for episode in ids.tolist()])
    if not chosen.any():
        raise DataError(f"episodes={episodes!r} chooses none of its {len(ids)} episodes", file=file)
    return chosen


def _in_range(ids: np.ndarray, text: str, file: str) -> np.ndarray:
    found = _RANGE.fullmatch(text)
    if found is None:
        raise ValueError(f'episodes must be a list, or a range such as "0:40" or "90%:", not {text!r}.')

    def before(bound: str, is_end: bool) -> np.ndarray:
        if bound.endswith("%"):
            return np.arange(len(ids)) < round(float(bound[:-1]) * len(ids) / 100)
        if ids.dtype.kind not in "iu":
            raise ValueError(f'These episodes are not numbered, so give {text!r} in percent, as in ":90%".')
        if int(bound) - is_end > ids.max():
            _refuse_unknown([int(bound) - is_end], ids, file)
        return ids < int(bound)

    everything = np.ones(len(ids), bool)
    return (~before(found[1], False) if found[1] else everything) & (
        before(found[2], True) if found[2] else everything
    )


def _refuse_unknown(unknown: list[Any], ids: np.ndarray, file: str) -> None:
    if unknown:
        raise DataError(
            f"there is no episode {', '.join(map(repr, unknown[:5]))}",
            file=file,
            fix=f"choose among its {len(ids)} episodes, from {min(ids.tolist())!r} to {max(ids.tolist())!r}",
        )
