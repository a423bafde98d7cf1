"""What the meta folder of a LeRobot data set says, and which file holds each episode's rows and frames."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flash_data.codecs.text import decode_text, parse_json
from flash_data.codecs.video import Video
from flash_data.episodes.sources import parquet
from flash_data.episodes.sources.folder import DatasetFile, Folder, refuse_pointer
from flash_data.errors import DataError
from flash_data.io import remote

VERSIONS = ("v2.0", "v2.1", "v3.0")
INFO = "meta/info.json"
MAX_ROWS = 1 << 36
_ANY_NUMBER = 10**18  # too long to be padded, or to be in a template itself
_USUAL = {  # by (a file per episode, video)
    (True, False): "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    (True, True): "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    (False, False): "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    (False, True): "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
# A placeholder means what the first of these words in its name does.
_MEANINGS = {"key": "camera", "camera": "camera", "chunk": "chunk", "file": "file", "episode": "episode"}
_NUMBER_FORMAT = re.compile(r"(0?\d{1,2})?d?")


@dataclass(frozen=True)
class DatasetInfo:
    version: str
    fps: float
    features: dict[str, dict[str, Any]]
    chunk_size: int
    data_path: str | None
    video_path: str | None

    @property
    def file_per_episode(self) -> bool:
        return self.version != "v3.0"


def fault(folder: Folder, name: str, cause: str, fix: str = "correct the file") -> DataError:
    return DataError(cause, file=remote.redact(folder.url(name)), fix=fix)


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    value = parse_json(folder.read(name), file=remote.redact(folder.url(name)))
    if not isinstance(value, dict):
        raise fault(folder, name, "it is not a JSON object")
    return value


def read_lines(folder: Folder, name: str) -> Iterator[dict[str, Any]]:
    file = remote.redact(folder.url(name))
    # Bytes are split, because text would also be split at separators that JSON strings may hold.
    for number, line in enumerate(decode_text(folder.read(name), file=file).encode().splitlines(), 1):
        if line.strip(b" \t\x1a"):
            value = parse_json(line.decode(), file=f"{file}:{number}")
            if not isinstance(value, dict):
                raise fault(folder, name, f"line {number} is not a JSON object")
            yield value


def read_info(folder: Folder) -> DatasetInfo:
    if not folder.has(INFO):
        raise DataError(
            f"there is no {INFO} here", file=folder.name, fix="give the folder that holds meta/ and data/"
        )
    info = read_json(folder, INFO)
    version = f"v{str(info.get('codebase_version')).strip().lower().removeprefix('v')}"
    if version not in VERSIONS:
        cause = f"its codebase_version is {info.get('codebase_version')!r}; {', '.join(VERSIONS)} can be read"
        raise fault(folder, INFO, cause, "convert the data set with LeRobot, or upgrade flash-data")
    if info.get("storage_format") not in (None, "lerobot"):
        cause = f"its storage_format {info['storage_format']!r} is not supported"
        raise fault(folder, INFO, cause, "export the data set as Parquet and MP4")
    features = info.get("features")
    if not isinstance(features, dict) or not all(isinstance(entry, dict) for entry in features.values()):
        raise fault(folder, INFO, "its 'features' is not an object that describes each feature")
    for key in ("data_path", "video_path"):
        if not isinstance(info.get(key), str | None):
            raise fault(folder, INFO, f"its {key!r} is not text")

    def positive(key: str, value: Any) -> float:
        try:
            if not isinstance(value, bool) and 0 < float(value) < math.inf:
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise fault(folder, INFO, f"its {key!r} is {value!r}, not a positive number")

    fps = positive("fps", info.get("fps"))
    chunk_size = math.ceil(positive("chunks_size", info.get("chunks_size") or 1000))
    return DatasetInfo(version, fps, features, chunk_size, info.get("data_path"), info.get("video_path"))


def declared_codec(feature: dict[str, Any]) -> str | None:
    details = feature.get("info") or feature.get("video_info")
    return str(details["video.codec"]) if isinstance(details, dict) and "video.codec" in details else None


def is_video(feature: dict[str, Any], is_column: bool) -> bool:
    """What has a codec and no column is one, whatever its declared dtype."""
    declared = str(feature.get("dtype")).strip().lower() == "video"
    return declared or (not is_column and declared_codec(feature) is not None)


def is_depth(feature: dict[str, Any]) -> bool:
    details = (feature.get("info"), feature.get("video_info"), feature)
    return any(
        isinstance(entry, dict) and str(entry.get(key)).lower() in ("true", "1")
        for entry in details
        for key in ("is_depth_map", "video.is_depth_map")
    )


def episode_files(folder: Folder) -> list[str]:
    """The files of a v3.0 episode table."""
    if folder.listable:
        return folder.under("meta/episodes/", ".parquet")
    names: list[str] = []
    chunk = file = 0
    while True:
        name = f"meta/episodes/chunk-{chunk:03d}/file-{file:03d}.parquet"
        if folder.has(name):
            names.append(name)
            file += 1
        elif file:
            chunk, file = chunk + 1, 0
        else:
            return names


def read_episodes(folder: Folder, info: DatasetInfo) -> dict[str, np.ndarray]:
    """The numeric columns of the episode table that every episode has, in the order of the rows."""
    name = "meta/episodes.jsonl"
    if info.file_per_episode:
        lines = list(read_lines(folder, name))
        listed = {key: [line.get(key) for line in lines] for key in ("episode_index", "length")}
    else:
        name = "meta/episodes"
        listed = _episode_table(folder)
    table = {key: column for key, values in listed.items() if (column := _numbers(values)) is not None}
    if "length" not in table and {"dataset_from_index", "dataset_to_index"} <= table.keys():
        table["length"] = table["dataset_to_index"] - table["dataset_from_index"]
    for key in ("episode_index", "length"):
        if key not in table or (table[key] % 1).any() or (table[key] < 0).any() or table[key].sum() > 2**53:
            raise fault(folder, name, f"not every episode has a whole, non-negative {key!r}")
    if not 0 < table["length"].sum() <= MAX_ROWS:
        raise fault(folder, name, f"it lists {table['length'].sum():.0f} rows; 1 to {MAX_ROWS} can be read")
    ids, counts = np.unique(table["episode_index"], return_counts=True)
    if counts.max() > 1:
        raise fault(folder, name, f"it lists episode {ids[counts.argmax()]:.0f} twice")
    firsts = table.get("dataset_from_index", table["episode_index"])
    order = np.lexsort((table["episode_index"], firsts))
    return {
        key: column[order] if key.endswith("timestamp") else column[order].astype(np.int64)
        for key, column in table.items()
    }


def _episode_table(folder: Folder) -> dict[str, list[Any]]:
    names = episode_files(folder)
    if not names:
        raise fault(folder, "meta/episodes", "it holds no Parquet file", "fetch the whole meta folder")
    folder.fetch(names)
    # The statistics are most of a file, and seldom needed.
    tables = [_table(folder, name, leave_out=("stats/", "tasks")).to_pydict() for name in names]
    shared = [key for key in tables[0] if all(key in table for table in tables)]
    return {key: [value for table in tables for value in table[key]] for key in shared}


def _table(folder: Folder, name: str, leave_out: tuple[str, ...] = ()) -> Any:
    folder.fetch([name])
    with parquet.opened(folder.file(name)) as file:
        keys = [key for key in file.schema_arrow.names if not key.startswith(leave_out)]
        return file.read(keys, use_threads=False)


def _numbers(values: list[Any]) -> np.ndarray | None:
    try:
        column = np.array(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    return column.reshape(-1) if column.size == len(values) and np.isfinite(column).all() else None


def read_tasks(folder: Folder) -> dict[int, str] | None:
    """The text of each `task_index`."""
    name = next((name for name in ("meta/tasks.parquet", "meta/tasks.jsonl") if folder.has(name)), None)
    if name is None:
        return None
    rows = list(read_lines(folder, name)) if name.endswith(".jsonl") else _table(folder, name).to_pylist()
    tasks: dict[int, str] = {}
    for position, row in enumerate(rows):
        text = row.get("task", row.get("__index_level_0__"))
        number = _numbers([row.get("task_index", position)])
        if not isinstance(text, str) or number is None or number[0] % 1 or abs(number[0]) > MAX_ROWS:
            raise fault(folder, name, f"entry {position + 1} lacks its 'task' text or a whole 'task_index'")
        if tasks.setdefault(int(number[0]), text) != text:
            raise fault(folder, name, f"task_index {number[0]:.0f} has two texts")
    return tasks


def read_episode_tasks(
    folder: Folder, info: DatasetInfo, ids: np.ndarray, used: np.ndarray
) -> list[str] | None:
    """The task that each episode lists, if each lists one. Those of `ids` at `used` must have only one."""
    if info.file_per_episode:
        rows = list(read_lines(folder, "meta/episodes.jsonl"))
    else:
        tables = [_table(folder, name, leave_out=("stats/",)) for name in episode_files(folder)]
        rows = [row for table in tables for row in table.to_pylist()]
    listed = {int(float(row["episode_index"])): row.get("tasks") for row in rows}
    for episode in ids[used].tolist():
        if isinstance(tasks := listed.get(episode), list) and len(set(map(str, tasks))) > 1:
            raise DataError(
                f"episode {episode} has several tasks, and nothing says which rows are part of which",
                file=folder.name,
                fix="add the column task_index and the table of tasks, or leave it out with episodes=[...]",
            )
    each = map(listed.get, ids.tolist())
    texts = [tasks[0] if isinstance(tasks, list) and tasks else tasks for tasks in each]
    return [str(text) for text in texts] if all(isinstance(text, str) for text in texts) else None


class Placed(NamedTuple):
    """Files in the order of their first episodes, and the number of each episode's file."""

    names: list[str]
    numbers: np.ndarray


def video_of(file: DatasetFile) -> Video:
    return Video(file.url, file.size, file.version, file.options)


def with_true_lengths(
    folder: Folder, info: DatasetInfo, table: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The episode table without its empty episodes. A length of 0 is held against the episode's file."""
    lengths = table["length"].copy()
    empty = lengths == 0
    placed = Layout(folder, info, table, empty, []).pointed(None) if empty.any() else None
    if placed is not None:
        for episode in np.flatnonzero(empty).tolist():
            name = placed.names[placed.numbers[episode]]
            if folder.has(name) and folder.file(name).size != 0:
                folder.fetch([name])
                lengths[episode] = _rows_of(table["episode_index"][episode], folder.file(name), info)
    return {key: column[lengths > 0] for key, column in (table | {"length": lengths}).items()}


def _rows_of(episode: int, file: DatasetFile, info: DatasetInfo) -> int:
    if info.file_per_episode:
        return parquet.count_rows(file)
    pieces = parquet.read_column(file, "episode_index", "episode_index")
    return sum(int(np.count_nonzero(np.asarray(piece) == episode)) for piece in pieces)


class Layout:
    """Finds the episodes' files.

    Real data sets name their files in ways that their own templates do not, and omit columns of the episode
    table. What is worked out here instead of read is added to `notes`, for one warning.

    Args:
        table: The episode table.
        chosen: Which of its episodes are wanted.
    """

    def __init__(
        self,
        folder: Folder,
        info: DatasetInfo,
        table: dict[str, np.ndarray],
        chosen: np.ndarray,
        notes: list[str],
    ) -> None:
        self._folder, self._info, self._table, self._chosen, self._notes = folder, info, table, chosen, notes

    def data_files(self) -> Placed:
        pointed = self.pointed(None)
        if pointed is not None and (self._info.file_per_episode or self._holds_its_rows(pointed)):
            return self._checked(pointed)
        counted = self._counted(None, parquet.count_rows)
        if counted is not None:
            self._notes.append("the episode table does not point at the data files, so rows were counted")
            return self._checked(counted)
        if pointed is None:
            raise self._unplaced("data")
        return self._checked(pointed)

    def video_files(self, camera: str) -> Placed | None:
        """None if the camera has no files."""
        placed = self.pointed(camera)
        if placed is None:
            if not self._series(camera):
                return None
            placed = self._counted(camera, lambda file: len(video_of(file).index().times))
            if placed is None or self._starts_again(camera, placed):
                raise self._unplaced(camera)
            self._notes.append(
                f"the episode table does not point at the videos of {camera!r}, so they were taken in order"
            )
        elif not self._present(placed):
            has_other_episodes = self._folder.listable and any(map(self._folder.has, placed.names))
            if not has_other_episodes:
                return None
        return self._checked(placed)

    def pointed(self, camera: str | None) -> Placed | None:
        """By the declared template, or else by the usual one, whichever names more files that exist."""
        table, info = self._table, self._info
        if info.file_per_episode:
            chunks, files = table["episode_index"] // info.chunk_size, table["episode_index"]
        else:
            prefix = "data" if camera is None else f"videos/{camera}"
            if not {f"{prefix}/chunk_index", f"{prefix}/file_index"} <= table.keys():
                return None
            chunks, files = table[f"{prefix}/chunk_index"], table[f"{prefix}/file_index"]
        places = list(zip(chunks.tolist(), files.tolist(), table["episode_index"].tolist(), strict=True))
        best = None
        for template in self._templates(camera):
            numbers: dict[str, int] = {}
            name = self._namer(template, camera)
            found = [numbers.setdefault(name(*place), len(numbers)) for place in places]
            placed = Placed(list(numbers), np.array(found))
            present = self._present(placed)
            if best is None or present > best[0]:
                if best is not None:
                    self._notes.append(f"its files are named {template!r}, not as info.json says")
                best = present, placed
            if present == len(self._needed(placed)):
                break
        return None if best is None else best[1]

    def _templates(self, camera: str | None) -> list[str]:
        declared = self._info.data_path if camera is None else self._info.video_path
        usual = _USUAL[self._info.file_per_episode, camera is not None]
        if not declared:
            return [usual]
        declared = declared.replace("\\", "/").removeprefix("./")
        return list(dict.fromkeys([declared, usual]))

    def _namer(self, template: str, camera: str | None) -> Callable[[int, int, int], str]:
        """Fills a template from (chunk, file, episode). Only plain placeholders are allowed."""
        rewritten = ""
        try:
            for text, field, spec, conversion in string.Formatter().parse(template):
                rewritten += text.replace("{", "{{").replace("}", "}}")
                if field is None:
                    continue
                meaning = next((_MEANINGS[word] for word in _MEANINGS if word in field), None)
                is_plain = field.isidentifier() and not conversion and _NUMBER_FORMAT.fullmatch(spec or "")
                if meaning is None or not is_plain:
                    raise ValueError(f"its placeholder {field!r} is not understood")
                rewritten += "{camera}" if meaning == "camera" else f"{{{meaning}:{spec}}}"
        except ValueError as error:
            cause = f"the path template {template!r} cannot be filled: {error}"
            raise fault(self._folder, INFO, cause) from None
        return lambda chunk, file, episode: rewritten.format(
            chunk=chunk, file=file, episode=episode, camera=camera
        )

    def _needed(self, placed: Placed) -> list[str]:
        return [placed.names[number] for number in np.unique(placed.numbers[self._chosen]).tolist()]

    def _present(self, placed: Placed) -> int:
        needed = self._needed(placed)
        if self._folder.listable:
            return sum(map(self._folder.has, needed))
        return len(needed) * (self._folder.has(needed[0]) + self._folder.has(needed[-1])) // 2

    def _holds_its_rows(self, placed: Placed) -> bool:
        """Pointers are sometimes stale, which LeRobot never notices, because it ignores them."""
        number = placed.numbers[self._chosen][0]
        name = placed.names[number]
        if (np.diff(placed.numbers) < 0).any() or self._present(placed) < len(self._needed(placed)):
            return False
        self._folder.fetch([name])
        listed_rows = self._table["length"][placed.numbers == number].sum()
        return parquet.count_rows(self._folder.file(name)) == listed_rows

    def _series(self, camera: str | None) -> list[str]:
        """The files that exist, in order."""
        names: list[str] = []
        for template in self._templates(camera):
            name = self._namer(template, camera)
            if self._folder.listable:
                marked = name(_ANY_NUMBER, _ANY_NUMBER, _ANY_NUMBER)
                pattern = re.compile(re.escape(marked).replace(str(_ANY_NUMBER), r"\d+"))
                top = name(0, 0, 0).partition("/")[0]
                names = [found for found in self._folder.under(f"{top}/", "") if pattern.fullmatch(found)]
            else:
                for number in itertools.count():
                    following = name(*divmod(number, self._info.chunk_size), number)
                    if following in names or not self._folder.has(following):
                        break
                    names.append(following)
            if names:
                break
        return names

    def _counted(self, camera: str | None, count: Callable[[DatasetFile], int]) -> Placed | None:
        """Deal the episodes to the files in order, if each file ends where an episode does."""
        names = self._series(camera)
        ends = np.cumsum(self._table["length"])
        if len(names) == 1 and camera is not None:
            return Placed(names, np.zeros(len(ends), np.int64))  # the camera checks how many frames it has
        self._folder.fetch(names)
        for name in names:
            refuse_pointer(self._folder.file(name))
        file_ends = np.cumsum([count(self._folder.file(name)) for name in names])
        if not names or file_ends[-1] != ends[-1] or not np.isin(file_ends, ends).all():
            return None
        return Placed(names, file_ends.searchsorted(ends))

    def _starts_again(self, camera: str, placed: Placed) -> bool:
        """Whether the times of episodes that were put in one video show that they lie in several."""
        begins = self._table.get(f"videos/{camera}/from_timestamp")
        return begins is not None and bool(((np.diff(begins) <= 0) & (np.diff(placed.numbers) == 0)).any())

    def _checked(self, placed: Placed) -> Placed:
        needed = self._needed(placed)
        files = [self._folder.file(name) for name in needed]
        missing = [file for file in files if not file.exists]
        if missing:
            raise DataError(
                f"the file is missing, as are {len(missing) - 1} more of the {len(files)} of its kind",
                file=remote.redact(missing[0].url),
                fix="fetch them, or choose the episodes that are there with episodes=[...]",
            )
        self._folder.fetch(needed)
        for file in files if self._folder.listable else files[:1]:
            refuse_pointer(file)
        return placed

    def _unplaced(self, what: str) -> DataError:
        return fault(
            self._folder,
            "meta/episodes",
            f"it does not say which files hold {what!r}, and those that exist do not add up to the episodes",
            "fetch all the files, or add the chunk_index and file_index columns",
        )
