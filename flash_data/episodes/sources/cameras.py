"""Cameras: indexed sources that give each row's frame, so that a cache can hold each frame once."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from flash_data.codecs import images, video
from flash_data.codecs.video import Video
from flash_data.core.batch import Batch
from flash_data.core.reader import IndexedReader
from flash_data.episodes.sources import TOLERANCE, Size
from flash_data.episodes.sources.arrow import Rows
from flash_data.errors import DataError
from flash_data.io import remote, urls
from flash_data.io.transports import Options
from flash_data.sources.base import IndexedSource, IndexedSourceReader
from flash_data.support import buffers, counters
from flash_data.support.buffers import Recent
from flash_data.support.optional import built_in

FRAME = "frame"
FrameMatch = Literal["auto", "row", "timestamp"]

_GROUP_BYTES = 512 << 20
_RENDERED_BYTES = 512 << 10  # of frames at a time, so that they stay in the processor's cache
_SHORT_GROUP = 16  # frames; decoding up to so many again costs less than keeping them
_groups = Recent[np.ndarray](_GROUP_BYTES, lambda frames: frames.nbytes)


def release() -> None:
    _groups.clear()
    video.release()


def _once_each(
    write: Callable[[np.ndarray, list[np.ndarray]], None], numbers: np.ndarray, out: list[np.ndarray]
) -> None:
    """Has the frames of the distinct numbers written, in ascending order, and copies those that repeat."""
    distinct, firsts, inverse = np.unique(numbers, return_index=True, return_inverse=True)
    write(distinct, [out[first] for first in firsts.tolist()])
    for place, first in enumerate(firsts[inverse].tolist()):
        if place != first:
            out[place][...] = out[first]


class Camera(IndexedSource):
    """Samples are {"frame": uint8 [3, H, W]}, by row of the whole data set.

    Attributes:
        identity: What decides the frames, other than their size.
        key_spacing: How many rows are best decoded together.
    """

    size: Size
    key_spacing = 1

    def __init__(self, name: str, length: int, resize: Size | None, identity: Any) -> None:
        self.name, self.identity = name, identity
        self._length, self._resize = length, resize

    @property
    def is_resized(self) -> bool:
        return self._resize is not None

    def __len__(self) -> int:
        return self._length

    def get_batch(self, indices: Sequence[int] | np.ndarray) -> Batch:
        indices = np.asarray(indices, np.int64)
        frames = buffers.for_batch((len(indices), 3, *self.size))
        _once_each(self._decode, indices, list(frames))
        counters.count("frames_decoded", len(np.unique(indices)))
        return Batch({FRAME: frames}, len(frames))

    def _decode(self, rows: np.ndarray, out: list[np.ndarray]) -> None:
        """Write the frames of these distinct, ascending rows."""
        raise NotImplementedError

    def make_reader(self) -> IndexedReader:
        return _CameraReader(self)

    def _render(self, frames: list[Any], out: list[np.ndarray], file_of: Callable[[int], str | None]) -> None:
        """From image files, or arrays [H, W, 3]."""
        frames = list(map(_upright, frames))
        sizes = images.sizes(frames)
        differs = (sizes != self.size[::-1]).any(1)
        if not self.is_resized and differs.any():
            place = int(differs.argmax())
            found = tuple(sizes[place, ::-1].tolist())
            cause = f"camera {self.name!r} has frames of {found} pixels here, but {self.size} at first"
            raise DataError(cause, file=file_of(place), fix="pass image_size=(height, width)")
        images.render(frames, images.whole(sizes, self.size[::-1]), out)


def _upright(frame: Any) -> Any:
    return images.turned(frame, images.orientation(frame)) if isinstance(frame, bytes) else frame


class _CameraReader(IndexedSourceReader[Camera]):
    def cache_key(self) -> object:
        return "episode frames", self.source.name, self.source.size, self.source.identity


@built_in
class ImageCamera(Camera):
    """A column of RGB arrays or of image files. Paths are looked for under `root`, or beside their table."""

    def __init__(
        self,
        name: str,
        rows: Rows,
        length: int,
        first: int,
        resize: Size | None,
        identity: Any,
        options: Options,
        root: str | None = None,
    ) -> None:
        super().__init__(name, length, resize, identity)
        self._rows, self._root, self._options = rows, root, options
        try:
            [frame] = self._stored(np.array([first]))
            width, height = images.image_size(_upright(frame))
            if isinstance(frame, bytes) and (mode := Image.open(io.BytesIO(frame)).mode)[0] in "IF":
                cause = f"camera {name!r} holds depth (mode {mode}), which is not supported"
                raise DataError(cause, fix="leave it out with cameras=[...]")
        except DataError as error:
            error.file = error.file or self._file_name(first)
            raise
        self.size = resize or (height, width)

    def _decode(self, rows: np.ndarray, out: list[np.ndarray]) -> None:
        self._render(self._stored(rows), out, lambda place: self._file_name(rows[place]))

    def _stored(self, rows: np.ndarray) -> list[Any]:
        stored = self._rows.take({self.name: rows})[self.name]
        if stored.dtype == np.uint8:
            return list(stored.transpose(0, 2, 3, 1) if stored.shape[1] == 3 else stored)
        pairs = zip(stored.tolist(), rows.tolist(), strict=True)
        return [value if isinstance(value, bytes) else self._referred(value, row) for value, row in pairs]

    def _referred(self, path: str | None, row: int) -> bytes:
        if path is None:
            cause = f"row {row} has no image for camera {self.name!r}"
            raise DataError(cause, file=self._file_name(row), fix='repair the row, or pass on_error="skip"')
        root = self._root or urls.folder_of(self._rows.file_of(row) or "./")
        absolute = remote.is_local(root) and os.path.isabs(path)
        return remote.read_bytes(path if absolute else remote.join(root, path), options=self._options)

    def _file_name(self, row: int) -> str | None:
        file = self._rows.file_of(row)
        return file and remote.redact(file)


class Clips(NamedTuple):
    """Where each episode is in a camera's videos.

    Attributes:
        starts: Each episode's first row, and the end of the last.
        numbers: Each episode's video.
        times: Each episode's first and last second in its video, the last excluded. None where episodes
            simply follow each other.
    """

    ids: np.ndarray
    starts: np.ndarray
    videos: list[Video]
    numbers: np.ndarray
    times: np.ndarray | None

    def video_of(self, episode: int) -> Video:
        return self.videos[self.numbers[episode]]

    def refuse_overlaps(self, camera: str, used: np.ndarray, fps: float) -> None:
        """In the videos of the `used` episodes."""
        assert self.times is not None
        order = np.lexsort((self.times[:, 0], self.numbers))
        begins, ends = self.times[order].T
        videos = self.numbers[order]
        ends = np.maximum(ends, begins + 1 / fps)
        earliest = np.where(np.diff(videos, prepend=-1) == 0, np.roll(ends, 1), 0)
        for place in np.flatnonzero((begins < earliest - 0.5 / fps) & np.isin(videos, self.numbers[used])):
            before = f"episode {self.ids[order[place - 1]]} ends" if earliest[place] else "the video does"
            raise DataError(
                f"by its times in meta/episodes, episode {self.ids[order[place]]} begins at "
                f"{begins[place]:.3f} s, before {before} at {earliest[place]:.3f} s, "
                "so episodes may get each other's frames",
                file=remote.redact(self.video_of(order[place]).url),
                fix=self.advice(camera, order[place]),
            )

    def advice(self, camera: str, episode: int) -> str:
        mates = self.ids[self.numbers == self.numbers[episode]]
        return (
            f"correct videos/{camera}/from_timestamp and to_timestamp; or remove both, if the video has "
            f"a frame for each row; or leave out its episodes, {mates.min()} to {mates.max()}, with episodes="
        )


@built_in
class VideoCamera(Camera):
    """Frames in video files. `clock` holds the column "timestamp", if there is one."""

    def __init__(
        self,
        name: str,
        clips: Clips,
        first: int,
        resize: Size | None,
        identity: Any,
        *,
        fps: float,
        match: FrameMatch,
        clock: Rows | None,
        in_blocks: bool,
    ) -> None:
        super().__init__(name, int(clips.starts[-1]), resize, (identity, match))
        self._clips, self._fps, self._match = clips, fps, match
        self._clock, self._in_blocks = clock, in_blocks
        self._spans = np.full((len(clips.ids), 3), -1)  # first frame, end, and whether rows are frames
        lengths = np.diff(clips.starts)
        order = np.argsort(clips.numbers, kind="stable")
        before = np.cumsum(lengths[order]) - lengths[order]
        self._rows_before = np.empty_like(before)  # in the same video
        self._rows_before[order] = before - before[clips.numbers[order].searchsorted(clips.numbers[order])]
        self._video_rows = np.bincount(clips.numbers, lengths).astype(np.int64)
        episode = int(clips.starts.searchsorted(first, "right")) - 1
        sample = clips.video_of(episode)
        [(_, pixels)] = sample.frames(np.zeros(1, np.int64))
        self.size = resize or pixels.shape[:2]
        self.key_spacing = sample.index().key_spacing
        self.stored_codec = sample.index().codec.name
        self.stored_size = pixels.shape[:2]
        self._find_span(episode)

    def _decode(self, rows: np.ndarray, out: list[np.ndarray]) -> None:
        clips = self._clips
        episodes = clips.starts.searchsorted(rows, "right") - 1
        steps = rows - clips.starts[episodes]
        files = clips.numbers[episodes]
        # In order, batches share long groups of pictures; shuffled, they seldom do.
        in_runs = self._in_blocks or len(rows) >= _SHORT_GROUP * (1 + np.count_nonzero(np.diff(rows) > 1))
        read = self._read_groups if in_runs and self.key_spacing > _SHORT_GROUP else self._read
        for file in np.unique(files).tolist():
            places = np.flatnonzero(files == file)
            numbers = self._frame_numbers(episodes[places], steps[places])
            _once_each(partial(read, clips.videos[file]), numbers, [out[place] for place in places.tolist()])

    def _read(self, file: Video, numbers: np.ndarray, out: Sequence[np.ndarray]) -> None:
        waiting: dict[int, np.ndarray] = {}
        for done, (place, pixels) in enumerate(file.frames(numbers), 1):
            waiting[place] = pixels
            if done == len(numbers) or len(waiting) * pixels.size >= _RENDERED_BYTES:
                targets = [out[place] for place in waiting]
                self._render(list(waiting.values()), targets, lambda _: remote.redact(file.url))
                waiting.clear()

    def _read_groups(self, file: Video, numbers: np.ndarray, out: Sequence[np.ndarray]) -> None:
        """Decode whole groups of pictures and keep the last few, for the batches that follow."""
        starts = file.index().starts
        changes = np.flatnonzero(np.diff(starts[numbers])) + 1
        for first, end in pairwise([0, *changes.tolist(), len(numbers)]):
            key_frame = starts[numbers[first]]
            low = int(starts.searchsorted(key_frame))
            high = int(starts.searchsorted(key_frame, "right"))
            key = file, low, self.size
            group = _groups.find(key)
            fits = 2 * (high - low) * out[0].nbytes <= _groups.budget
            if group is None and fits and numbers[end - 1] - low >= _SHORT_GROUP:
                try:
                    group = _groups.get(key, partial(self._whole_group, file, low, high))
                except DataError:
                    group = None  # the damage may lie beyond the frames that are wanted
            if group is None:
                self._read(file, numbers[first:end], out[first:end])
                continue
            for place in range(first, end):
                out[place][...] = group[numbers[place] - low]

    def _whole_group(self, file: Video, low: int, high: int) -> np.ndarray:
        frames = np.empty((high - low, 3, *self.size), np.uint8)
        self._read(file, np.arange(low, high), list(frames))
        return frames

    def _frame_numbers(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The frame of each of these steps of episodes that share a video."""
        is_new = (self._spans[episodes] < 0).any(1)
        for episode in set(episodes[is_new].tolist()):
            self._find_span(episode)
        firsts, _, by_row = self._spans[episodes].T
        numbers = firsts + steps
        for episode in set(episodes[by_row == 0].tolist()):
            numbers[episodes == episode] = self._by_time(episode, steps[episodes == episode])
        return numbers

    def _find_span(self, episode: int) -> None:
        clips = self._clips
        file = clips.video_of(episode)
        times = file.index().times
        length = clips.starts[episode + 1] - clips.starts[episode]
        rows = self._video_rows[clips.numbers[episode]]
        if clips.times is not None:
            half = 0.5 * np.median(np.diff(times[:64])) if len(times) > 1 else 0.5 / self._fps
            first, end = times.searchsorted(clips.times[episode] - half)
            self._refuse_shifted(episode, clips.times, half)
        elif rows == length:
            first, end = 0, len(times)
        elif rows == len(times):
            first, end = self._rows_before[episode], self._rows_before[episode] + length
        else:
            raise DataError(
                f"it has {len(times)} frames for the {rows} rows of its episodes",
                file=remote.redact(file.url),
                fix=f"add videos/{self.name}/from_timestamp and to_timestamp to the episode table",
            )
        if end <= first or (self._match == "row" and end - first < length):
            raise self._mismatch(episode, first, end, "")
        by_row = self._match == "row" or (self._match == "auto" and end - first == length)
        self._spans[episode] = first, end, by_row

    def _refuse_shifted(self, episode: int, seconds: np.ndarray, half: float) -> None:
        """Holds the times of all the episodes in this one's video against its frames."""
        clips = self._clips
        file = clips.video_of(episode)
        times = file.index().times
        mates = np.flatnonzero(clips.numbers == clips.numbers[episode])
        mates = mates[np.argsort(seconds[mates, 0])]
        lengths = clips.starts[mates + 1] - clips.starts[mates]
        firsts, ends = times.searchsorted(seconds[mates] - half).T
        misfits = np.flatnonzero(ends - firsts != lengths)
        follow_each_other = np.array_equal([*firsts, len(times)], [0, *ends])
        if not len(misfits) or (self._match == "timestamp" and follow_each_other):
            return
        begin, end = seconds[mates[-1]]
        end = end if np.isfinite(end) else begin + lengths[-1] / self._fps
        # Nothing tells where frames are missing, so any episode may have moved up.
        is_short = len(mates) > 1 and end > times[-1] + 3 * max(half, 0.5 / self._fps)
        if is_short or lengths.sum() == len(times):
            first = misfits[0]
            raise DataError(
                f"it has {len(times)} frames for {lengths.sum()} rows, and by its times in meta/episodes, "
                f"episode {clips.ids[mates[first]]} has {ends[first] - firsts[first]} for {lengths[first]}, "
                "so episodes may get each other's frames",
                file=remote.redact(file.url),
                fix=clips.advice(self.name, episode),
            )

    def _by_time(self, episode: int, steps: np.ndarray) -> np.ndarray:
        first, end, _ = self._spans[episode]
        nearest, errors, seconds = self._nearest(episode, first, end, steps)
        bad = ~(errors <= (self._match == "timestamp") / self._fps)
        if bad.any():
            detail = f", and none is at {seconds[bad][0]:.4f} s, the timestamp of step {steps[bad][0]}"
            raise self._mismatch(episode, first, end, detail)
        return nearest

    def _nearest(self, episode: int, first: int, end: int, steps: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each step's nearest frame, how far beyond the tolerance that is, and the step's timestamp."""
        clips = self._clips
        index = clips.video_of(episode).index()
        times = index.times[first:end]
        seconds = steps / self._fps
        if self._clock is not None:
            seconds = self._clock.take({"timestamp": clips.starts[episode] + steps})["timestamp"].ravel()
        # Timestamps are float32, whose steps outgrow the tolerance in long episodes.
        slack = TOLERANCE + index.tick + np.abs(seconds) * np.finfo(np.float32).eps
        wanted = seconds.astype(np.float64) + (times[0] if clips.times is None else clips.times[episode, 0])
        nearest = ((times[1:] + times[:-1]) / 2).searchsorted(wanted)
        return first + nearest, np.abs(times[nearest] - wanted) - slack, seconds

    def _mismatch(self, episode: int, first: int, end: int, detail: str) -> DataError:
        clips = self._clips
        rows = clips.starts[episode + 1] - clips.starts[episode]
        fix = "leave the episode out with episodes=[...]"
        if end - first >= rows:
            fix += ', or choose frame_match="row" (the n-th frame for the n-th row)'
        if end > first and (self._nearest(episode, first, end, np.arange(rows))[1] <= 1 / self._fps).all():
            fix += ', or choose frame_match="timestamp" (the nearest frame, at most one step away)'
        cause = f"episode {clips.ids[episode]} has {end - first} frames for its {rows} rows{detail}"
        return DataError(cause, file=remote.redact(clips.video_of(episode).url), fix=fix)
