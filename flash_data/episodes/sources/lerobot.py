"""LeRobot data sets, read in place."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from flash_data.episodes.sources import TOLERANCE, KeyNames, Size, choose, meta, offsets_of, parquet, size_of
from flash_data.episodes.sources.arrow import ColumnType
from flash_data.episodes.sources.cameras import Camera, Clips, FrameMatch, ImageCamera, VideoCamera
from flash_data.episodes.sources.folder import open_folder, states_of
from flash_data.episodes.sources.meta import Layout, Placed, video_of, with_true_lengths
from flash_data.episodes.sources.parquet import ParquetRows
from flash_data.episodes.sources.windows import Windowed
from flash_data.episodes.statistics import Stats, parsed, pooled
from flash_data.errors import DataError
from flash_data.io import remote
from flash_data.support.optional import built_in
from flash_data.support.randomness import key_of

_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_CODEC_NAMES = {
    "libdav1d": "av1",
    "libsvtav1": "av1",
    "libx264": "h264",
    "avc1": "h264",
    "h265": "hevc",
    "libx265": "hevc",
}
_BY_ROW = (
    "timestamps are not frame_index / fps, so wherever an episode has as many frames as rows, its n-th row "
    'gets its n-th frame (frame_match="timestamp" goes by time instead)'
)
_warned: set[tuple[str, str]] = set()


@built_in
class LeRobot(Windowed):
    """Windows of past and future steps from a LeRobot data set (v2.0, v2.1 or v3.0), read in place.

    A sample is the dict that LeRobot gives: every feature at the anchor row, or at the offsets listed for
    it, clamped to the episode; `<key>_is_pad` for each listed key; and the `task` text. Frames are uint8
    `[3, H, W]`; `Policy` makes them floats on the device.

    Args:
        root: A folder, an fsspec URL, or a Hugging Face Hub id, of which the needed files are downloaded.
        delta_timestamps: For some keys, the offsets from the anchor in seconds: multiples of 1 / fps.
        delta_steps: The same in rows, whatever the frame rate.
        rename: Stored key -> the key that samples, `stats` and `features` get. The other arguments take
            either name.
        episodes: Episode numbers, or a half-open range as text: "0:40", or in percent ":90%" and "90%:".
        cameras: The cameras to decode. By default, all that have files.
        columns: The other features to keep. By default all. Those that have a window, the five
            bookkeeping columns and `task` are always kept.
        image_size: Resize frames to this side or (height, width), before they are cached.
        drop_last_frames: So many last rows of each episode are not anchors. Windows still reach them.
        block_shuffle: Shuffle blocks of at least so many consecutive anchors, not single ones. Video
            decodes several times faster, and batches are less varied.
        frame_match: Which video frame a row gets. "row": the n-th row of an episode gets its n-th frame.
            "timestamp": the frame nearest in time. "auto": by row where the episode has as many frames as
            rows, else by timestamp, which must then be exact.
        revision: A branch, tag or commit of a Hub data set.
        storage_options: For a URL: what its fsspec file system takes.

    Attributes:
        fps: Rows per second.
        features: The description of each feature in `meta/info.json`.
    """

    fps: float

    def __init__(
        self,
        root: str | Path,
        *,
        delta_timestamps: dict[str, list[float]] | None = None,
        delta_steps: dict[str, list[int]] | None = None,
        rename: dict[str, str] | None = None,
        episodes: list[int] | str | None = None,
        cameras: list[str] | None = None,
        columns: list[str] | None = None,
        image_size: int | tuple[int, int] | None = None,
        drop_last_frames: int = 0,
        block_shuffle: int | None = None,
        frame_match: Literal["auto", "row", "timestamp"] = "auto",
        revision: str | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if frame_match not in ("auto", "row", "timestamp"):
            raise ValueError(f'frame_match must be "auto", "row" or "timestamp", not {frame_match!r}.')
        self._folder = folder = open_folder(root, revision, storage_options)
        self._info = info = meta.read_info(folder)
        self.fps, self.features = info.fps, info.features
        table = with_true_lengths(folder, info, meta.read_episodes(folder, info))
        ids = table["episode_index"]
        starts = np.concatenate([[0], np.cumsum(table["length"])])
        chosen = choose(ids, episodes, folder.name)
        super().__init__(folder.name, ids, starts, chosen, drop_last_frames, block_shuffle)
        notes: list[str] = []
        layout = Layout(folder, info, table, chosen, notes)

        self._place_rows(layout.data_files())
        fields = self._describe_rows(notes)
        videos = [name for name, feature in info.features.items() if meta.is_video(feature, name in fields)]
        pictures = [name for name in fields if fields[name].kind == "image" and name not in videos]
        others = [name for name in fields if name not in (*videos, *pictures)]
        keys = list(dict.fromkeys([*others, *_BOOKKEEPING[:-1], *videos, *pictures]))
        names = KeyNames(rename, [*keys, "task"], self._name)
        self._offsets = offsets_of(delta_timestamps, delta_steps, self.fps, keys, names)
        kept = {*names.stored("columns", columns, keys), *self._offsets, *_BOOKKEEPING}
        self._rows = self._select({name: fields[name] for name in others if name in kept})

        asked = {*self._offsets, *names.stored("cameras", cameras or [], [*videos, *pictures])}
        size = size_of("image_size", image_size)
        self._cameras = {}
        for name in (*videos, *pictures):
            if cameras is None or name in asked:
                self._refuse_depth(name)
                if name in pictures:
                    self._cameras[name] = self._image_camera(name, size)
                elif (placed := layout.video_files(name)) is not None:
                    self._cameras[name] = self._video_camera(name, placed, table, size, frame_match, notes)
                elif name in asked:
                    raise DataError(f"camera {name!r} has no video files", file=self._name, fix="fetch them")
                else:
                    notes.append(f"camera {name!r} has no files and is left out")
        self._frames = dict(self._cameras)
        self._read_tasks(notes)
        self._watch_clock = frame_match == "auto" and any(name in videos for name in self._cameras)
        self._check_first_episode(notes)
        self._warn(notes)
        self._rename(names, *self._made, "task")
        self.features = self._with_new_names(self.features)

    def _place_rows(self, placed: Placed) -> None:
        if (np.diff(placed.numbers) < 0).any():
            raise meta.fault(self._folder, "meta/episodes", "a data file's episodes are not consecutive")
        self._files = [self._folder.file(name) for name in placed.names]
        self._file_starts = self._starts[placed.numbers.searchsorted(np.arange(len(self._files) + 1))]
        self._first_file = self._files[placed.numbers[self._used[0]]]

    def _describe_rows(self, notes: list[str]) -> dict[str, ColumnType]:
        """The columns as they are stored, whatever info.json declares."""
        fields, self._homes = parquet.describe(self._first_file)
        with parquet.opened(self._first_file) as file:
            types = {column.name: str(column.type) for column in file.schema_arrow}
        misdeclared = []
        for name, feature in self.features.items():
            field = fields.get(name)
            shape = feature.get("shape")
            if field is not None and field.kind == "null" and str(feature.get("dtype")).startswith("float"):
                # A later file may have values.
                field = fields[name] = ColumnType("numbers", np.dtype(np.float32))
            if field is None or field.kind != "numbers":
                continue
            if field.shape == (1,) and shape in ([1], [], 1):
                fields[name] = field = field._replace(shape=())
            stored = "float64" if "double" in types.get(name, "") else field.dtype.name
            if feature.get("dtype") != stored or (shape or [1]) != (list(field.shape) or [1]):
                misdeclared.append(name)
        if misdeclared:
            notes.append(f"the dtype or shape of {', '.join(misdeclared)} is as stored, not as declared")
        if made := [name for name in _BOOKKEEPING[:-1] if name not in fields]:
            notes.append(f"the missing {', '.join(made)} was worked out from the episode lengths")
        absent = [
            name
            for name, feature in self.features.items()
            if name not in (*types, *fields, *_BOOKKEEPING) and not meta.is_video(feature, False)
        ]
        if absent:
            notes.append(f"{', '.join(absent)} is declared but not stored, and is left out")
        self._made = made
        return fields

    def _select(self, fields: dict[str, ColumnType]) -> ParquetRows:
        if self._info.file_per_episode or "episode_index" not in fields:
            return ParquetRows(self._files, self._file_starts, fields, self._homes)
        return ParquetRows(self._files, self._file_starts, fields, self._homes, self._starts, self._ids)

    def _refuse_depth(self, camera: str) -> None:
        if meta.is_depth(self.features.get(camera, {})):
            cause = f"camera {camera!r} is a depth map, which is not supported"
            raise meta.fault(self._folder, meta.INFO, cause, "leave it out with cameras=[...]")

    def _image_camera(self, name: str, size: Size | None) -> Camera:
        folder = self._folder
        rows = self._select({name: ColumnType("image")})
        length, first = int(self._starts[-1]), int(self._firsts[0])
        return ImageCamera(name, rows, length, first, size, self._identity(), folder.options, folder.root)

    def _video_camera(
        self,
        name: str,
        placed: Placed,
        table: Mapping[str, np.ndarray],
        size: Size | None,
        match: FrameMatch,
        notes: list[str],
    ) -> Camera:
        begins = table.get(f"videos/{name}/from_timestamp")
        times = None
        if begins is not None:
            ends = table.get(f"videos/{name}/to_timestamp", _next_begins(begins, placed.numbers))
            times = np.stack([begins, ends], 1)
        elif len(placed.names) < len(self._ids):
            notes.append(f"{name!r} has no from_timestamp, so episodes are taken to follow each other")
        files = [self._folder.file(file) for file in placed.names]
        clips = Clips(self._ids, self._starts, [video_of(file) for file in files], placed.numbers, times)
        if times is not None:
            clips.refuse_overlaps(name, self._used, self.fps)
        places = key_of(*placed.numbers.tolist(), str(times is None or times.tolist()))
        identity = self._identity(), key_of(*states_of(files)), places
        clock = self._rows if "timestamp" in self._rows.fields else None
        camera = VideoCamera(
            name,
            clips,
            int(self._firsts[0]),
            size,
            identity,
            fps=self.fps,
            match=match,
            clock=clock,
            in_blocks=self._block is not None,
        )
        feature = self.features[name]
        declared = meta.declared_codec(feature)
        stored = _CODEC_NAMES.get(camera.stored_codec, camera.stored_codec)
        if declared is not None and _CODEC_NAMES.get(declared, declared) != stored:
            notes.append(f"{name!r} is {stored}, not {declared} as declared")
        height, width = camera.stored_size
        if feature.get("shape") not in (None, [height, width, 3], [3, height, width]):
            notes.append(f"{name!r} is {height} x {width}, not {feature['shape']} as declared")
        return camera

    def _read_tasks(self, notes: list[str]) -> None:
        tasks = meta.read_tasks(self._folder) or {}
        self._episode_tasks = None
        if "task_index" not in self._rows.fields or not tasks:
            texts = meta.read_episode_tasks(self._folder, self._info, self._ids, self._used)
            if texts is None and len(tasks) == 1:
                texts = list(tasks.values()) * len(self._ids)
            if texts is None:
                notes.append("nothing says which task a row is part of, so samples have no 'task'")
                tasks = {}
            else:
                notes.append("rows cannot be matched to tasks, so each has its episode's only task")
                numbers = {text: number for number, text in tasks.items()}
                new = [text for text in dict.fromkeys(texts) if text not in numbers]
                for number, text in enumerate(new, max(tasks, default=-1) + 1):
                    tasks[number] = text
                    numbers[text] = number
                self._episode_tasks = np.array([numbers[text] for text in texts])
        self._task_numbers = np.array(sorted(tasks), np.int64)
        self._task_texts = np.array([tasks[number] for number in sorted(tasks)], object)

    def _check_first_episode(self, notes: list[str]) -> None:
        if self._watch_clock and "timestamp" in self._rows.fields:
            rows = np.arange(self._firsts[0], self._lasts[0] + 1)
            if self._drifts(self._rows.take({"timestamp": rows})["timestamp"], rows - rows[0]):
                self._watch_clock = False
                notes.append(_BY_ROW)

    def _drifts(self, timestamps: np.ndarray, steps: np.ndarray) -> bool:
        expected = steps / self.fps
        return bool((np.abs(timestamps.ravel() - expected) > TOLERANCE + 1e-6 * expected).any())

    def _warn(self, notes: Sequence[str]) -> None:
        """Once for a data set, though training and validation each open it."""
        new = [note for note in dict.fromkeys(notes) if (self._name, note) not in _warned]
        _warned.update((self._name, note) for note in new)
        if new:
            listed = "".join(f"\n  - {note}" for note in new)
            logging.getLogger("flash_data").warning("%s departs from LeRobot's format:%s", self._name, listed)

    def _gather(
        self, rows: Mapping[str, np.ndarray], anchors: np.ndarray, steps: np.ndarray, episodes: np.ndarray
    ) -> dict[str, Any]:
        columns = super()._gather(rows, anchors, steps, episodes)
        for name, column in columns.items():
            if column.dtype.kind in "iu":
                columns[name] = column.astype(np.int64, copy=False)
        for name in self._made:
            columns[name] = self._worked_out(name, rows.get(name, anchors))
        if self._watch_clock and "timestamp" not in rows and self._drifts(columns["timestamp"], steps):
            self._watch_clock = False
            self._warn([_BY_ROW])
        if self._episode_tasks is not None:
            numbers = self._episode_tasks[episodes]
            columns.setdefault("task_index", numbers)
            columns["task"] = self._texts(numbers)
        elif len(self._task_numbers):
            at_anchors = self._rows.take({"task_index": anchors}) if "task_index" in rows else columns
            columns["task"] = self._texts(at_anchors["task_index"].ravel())
        return columns

    def _worked_out(self, name: str, rows: np.ndarray) -> np.ndarray:
        episodes = self._starts.searchsorted(rows, "right") - 1
        if name == "index":
            return rows.copy()
        if name == "episode_index":
            return self._ids[episodes]
        steps = rows - self._starts[episodes]
        return steps if name == "frame_index" else (steps / self.fps).astype(np.float32)

    def _texts(self, numbers: np.ndarray) -> list[str]:
        places = self._task_numbers[:-1].searchsorted(numbers)
        unknown = self._task_numbers[places] != numbers
        if unknown.any():
            cause = f"task_index {numbers[unknown][0]} is not among the tasks in meta/"
            raise DataError(cause, file=self._name, fix="add it there")
        return self._task_texts[places].tolist()

    def _frame_shape(self, camera: str) -> tuple[int, ...]:
        # LeRobot drops the time axis of a one-step video window, and its policies rely on that.
        shape = super()._frame_shape(camera)
        return shape[1:] if shape[0] == 1 and isinstance(self._cameras[camera], VideoCamera) else shape

    def _identity(self) -> Any:
        return self._name, key_of(*states_of(self._files)), key_of(*self._starts.tolist())

    def _read_stats(self) -> Stats:
        folder = self._folder
        found: Stats = {}
        if folder.has(name := "meta/episodes_stats.jsonl") and (lines := list(meta.read_lines(folder, name))):
            lengths = dict(zip(map(str, self._ids), np.diff(self._starts).tolist(), strict=True))
            parts = [parsed(line.get("stats"), remote.redact(folder.url(name)), np.float64) for line in lines]
            found = pooled(parts, [lengths.get(str(line.get("episode_index")), 1) for line in lines])
        if folder.has(name := "meta/stats.json"):
            stored = parsed(meta.read_json(folder, name), remote.redact(folder.url(name)))
            found = stored | found if self._info.version == "v2.1" else found | stored
        floats = {name for name, field in self._rows.fields.items() if field.dtype.kind == "f"}
        if floats - found.keys() - {"timestamp"}:
            self._warn(["meta/ lacks some statistics, which are measured in one pass over the rows"])
            folder.fetch([file.url.removeprefix(f"{folder.root}/") for file in self._files if file.exists])
            found = super()._read_stats() | found
        return found


def _next_begins(begins: np.ndarray, videos: np.ndarray) -> np.ndarray:
    """When the next episode in the same video begins, or infinity."""
    order = np.lexsort((begins, videos))
    ends = np.full(len(begins), np.inf)
    is_followed = np.diff(videos[order]) == 0
    ends[order[:-1][is_followed]] = begins[order[1:][is_followed]]
    return ends
