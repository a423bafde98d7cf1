"""What the meta folder of a LeRobot data set says."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from flash_data.codecs.text import decode_text, parse_json
from flash_data.episodes.sources import parquet
from flash_data.episodes.sources.folder import Folder
from flash_data.errors import DataError
from flash_data.io import remote

VERSIONS = ("v2.0", "v2.1", "v3.0")
INFO = "meta/info.json"
MAX_ROWS = 1 << 36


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
    tables = []
    for name in names:
        with parquet.opened(folder.file(name)) as file:
            # The statistics are most of the file, and seldom needed.
            keys = [key for key in file.schema_arrow.names if not key.startswith(("stats/", "tasks"))]
            tables.append(file.read(keys, use_threads=False).to_pydict())
    shared = [key for key in tables[0] if all(key in table for table in tables)]
    return {key: [value for table in tables for value in table[key]] for key in shared}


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
    if name.endswith(".jsonl"):
        rows = list(read_lines(folder, name))
    else:
        folder.fetch([name])
        with parquet.opened(folder.file(name)) as file:
            rows = file.read(use_threads=False).to_pylist()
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
    rows = list(read_lines(folder, "meta/episodes.jsonl")) if info.file_per_episode else []
    for name in () if info.file_per_episode else episode_files(folder):
        with parquet.opened(folder.file(name)) as file:
            rows += file.read(["episode_index", "tasks"], use_threads=False).to_pylist()
    listed = {int(float(row["episode_index"])): row.get("tasks") for row in rows}
    for episode in ids[used].tolist():
        if isinstance(tasks := listed.get(episode), list) and len(set(map(str, tasks))) > 1:
            raise DataError(
                f"episode {episode} has several tasks, and nothing says which rows are part of which",
                file=folder.name,
                fix="add the column task_index and the table of tasks, or leave it out with episodes=[...]",
            )
    texts = [
        tasks[0] if isinstance(tasks, list) and tasks else tasks for tasks in map(listed.get, ids.tolist())
    ]
    return [str(text) for text in texts] if all(isinstance(text, str) for text in texts) else None
