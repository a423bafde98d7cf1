"""Writes small LeRobot v3.0 data sets, which LeRobot itself opens too.

`python examples/toy_robot.py FOLDER` writes a toy task: a white dot steers towards a red one.
"""

import io
import json
import os
import shutil
import sys
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
CHUNK = 1000
ENCODERS = {
    "av1": ("libsvtav1", {"crf": "30", "preset": "12"}),  # LeRobot's defaults
    "h264": ("libx264", {"crf": "23", "preset": "veryfast", "sc_threshold": "0"}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": "log-level=none:scenecut=0"}),
}
# Tells pandas, with which LeRobot reads the tasks, that their text is the index.
TASKS_METADATA = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {
            "name": "task_index",
            "field_name": "task_index",
            "pandas_type": "int64",
            "numpy_type": "int64",
            "metadata": None,
        },
        {
            "name": "task",
            "field_name": "task",
            "pandas_type": "unicode",
            "numpy_type": "object",
            "metadata": None,
        },
    ],
}


def write_video(
    path: Path, frames: Iterable[np.ndarray], fps: int, codec: str = "av1", key_spacing: int = 2
) -> None:
    """Encode uint8 [H, W, 3] frames."""
    os.environ.setdefault("SVT_LOG", "1")
    encoder, options = ENCODERS[codec]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(encoder, fps, options={**options, "g": str(key_spacing)})
        context = stream.codec_context
        context.bit_rate = 0  # older PyAV sets one, which SVT-AV1 refuses
        for number, pixels in enumerate(frames):
            if number == 0:
                context.height, context.width, context.pix_fmt = *pixels.shape[:2], "yuv420p"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = number, Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_lerobot(
    root: Path,
    episodes: list[dict],
    fps: int,
    *,
    codec: str = "av1",
    key_spacing: int = 2,
    episodes_per_file: int = 1000,
) -> None:
    """Each episode maps "task" to text and other keys to arrays by step. uint8 [T, H, W, 3] is a camera.

    With `codec="png"`, frames go into the Parquet files.
    """
    root = Path(root)
    tasks = list(dict.fromkeys(episode["task"] for episode in episodes))
    cameras = [key for key, value in episodes[0].items() if np.ndim(value) == 4]
    videos = [] if codec == "png" else cameras
    listed, steps, total = [], [], 0
    for number, episode in enumerate(episodes):
        columns = {key: value for key, value in episode.items() if key != "task"}
        length = len(next(iter(columns.values())))
        frames = np.arange(length)
        steps.append(
            columns
            | {"timestamp": (frames / fps).astype(np.float32), "frame_index": frames}
            | {"episode_index": np.full(length, number), "index": total + frames}
            | {"task_index": np.full(length, tasks.index(episode["task"]))}
        )
        chunk, file = divmod(number // episodes_per_file, CHUNK)
        before = (
            total - listed[number - number % episodes_per_file]["dataset_from_index"]
            if number % episodes_per_file
            else 0
        )
        entry = {"episode_index": number, "tasks": [episode["task"]], "length": length}
        entry |= {"dataset_from_index": total, "dataset_to_index": total + length}
        entry |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        for prefix in ["data", *(f"videos/{key}" for key in videos)]:
            entry |= {f"{prefix}/chunk_index": chunk, f"{prefix}/file_index": file}
        for key in videos:
            entry |= {
                f"videos/{key}/from_timestamp": before / fps,
                f"videos/{key}/to_timestamp": (before + length) / fps,
            }
        listed.append(entry)
        total += length

    encoded = {}  # files of the very same arrays are encoded once
    for first in range(0, len(steps), episodes_per_file):
        group = steps[first : first + episodes_per_file]
        place = {
            "chunk_index": listed[first]["data/chunk_index"],
            "file_index": listed[first]["data/file_index"],
        }
        tables = [
            pa.table({key: _column(value) for key, value in step.items() if key not in videos})
            for step in group
        ]
        with pq.ParquetWriter(_made(root / DATA_PATH.format(**place)), tables[0].schema) as writer:
            for table in tables:
                writer.write_table(table)
        for key in videos:
            frames = (frame for step in group for frame in step[key])
            path = _made(root / VIDEO_PATH.format(video_key=key, **place))
            twin = encoded.setdefault(tuple(id(step[key]) for step in group), path)
            if twin == path:
                write_video(path, frames, fps, codec, key_spacing)
            else:
                shutil.copyfile(twin, path)

    pq.write_table(pa.Table.from_pylist(listed), _made(root / "meta/episodes/chunk-000/file-000.parquet"))
    task_table = pa.table({"task_index": range(len(tasks)), "task": tasks})
    pq.write_table(
        task_table.replace_schema_metadata({"pandas": json.dumps(TASKS_METADATA)}),
        root / "meta/tasks.parquet",
    )
    stats = {key: _statistics([step[key] for step in steps]) for key in steps[0]}
    (root / "meta/stats.json").write_text(json.dumps(stats))
    info = {
        "codebase_version": "v3.0",
        "robot_type": None,
        "fps": fps,
        "total_episodes": len(episodes),
        "total_frames": total,
        "total_tasks": len(tasks),
        "chunks_size": CHUNK,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH if videos else None,
        "features": {key: _feature(value, codec, fps) for key, value in steps[0].items()},
    }
    (root / "meta/info.json").write_text(json.dumps(info, indent=2))


def _made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _column(values: np.ndarray) -> pa.Array:
    if values.ndim == 4:
        return pa.array(
            [{"bytes": _png(frame), "path": None} for frame in values],
            pa.struct([("bytes", pa.binary()), ("path", pa.string())]),
        )
    column = pa.array(values.ravel())
    for length in values.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return column


def _png(frame: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _feature(values: np.ndarray, codec: str, fps: int) -> dict:
    shape = list(values.shape[1:]) or [1]
    if values.ndim != 4:
        return {"dtype": values.dtype.name, "shape": shape, "names": None}
    feature = {"dtype": "image", "shape": shape, "names": ["height", "width", "channels"]}
    details = {"video.height": shape[0], "video.width": shape[1], "video.channels": 3, "video.fps": fps}
    details |= {"video.codec": codec, "video.pix_fmt": "yuv420p", "is_depth_map": False, "has_audio": False}
    return feature if codec == "png" else feature | {"dtype": "video", "info": details}


def _statistics(episodes: list[np.ndarray]) -> dict:
    if episodes[0].ndim == 4:
        values = np.concatenate([frames[::8, ::4, ::4].reshape(-1, 3, 1, 1) for frames in episodes[:8]]) / 255
    else:
        values = np.concatenate(episodes).astype(np.float64)
        values = values[:, None] if values.ndim == 1 else values
    stats = {name: getattr(values, name)(0).tolist() for name in ("min", "max", "mean", "std")}
    return stats | {"count": [sum(map(len, episodes))]}


class Reacher:
    """Moves in the unit square, at 10 steps a second, seen by one camera."""

    fps, axes, unit, noise = 10, 2, 1.0, 0.003
    state_key, action_key = "observation.state", "action"

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.position, self.goal = rng.uniform(0.1, 0.9, (2, self.axes))

    def observe(self) -> dict:
        return {self.state_key: np.float32(self.position * self.unit), **self.frames()}

    def frames(self) -> dict:
        return {"observation.image": self.film([0, 1], 64, 64)}

    def film(self, axes: list[int], height: int, width: int) -> np.ndarray:
        grid = (np.stack(np.mgrid[:height, :width][::-1], -1) + 0.5) / (width, height)
        frame = np.full((height, width, 3), 40, np.uint8)
        frame[np.linalg.norm(grid - self.goal[axes], axis=-1) < 0.09] = (230, 40, 40)
        frame[np.linalg.norm(grid - self.position[axes], axis=-1) < 0.05] = 255
        return frame

    def expert_action(self) -> np.ndarray:
        """Where to move next."""
        return (self.position + 0.08 * (self.goal - self.position)) * self.unit

    def move(self, action: np.ndarray) -> None:
        self.position = action / self.unit + self.rng.normal(0, self.noise, self.axes)

    def distance(self) -> float:
        return float(np.linalg.norm(self.goal - self.position))


class Gantry(Reacher):
    """Moves in a cube of 800 millimetres, at 20 steps a second, seen from above and from the side."""

    fps, axes, unit = 20, 3, 800.0
    state_key, action_key = "position", "target"

    def frames(self) -> dict:
        return {"camera.top": self.film([0, 1], 64, 96), "camera.side": self.film([0, 2], 64, 96)}


ROBOTS = {"reacher": Reacher, "gantry": Gantry}


def demonstration(robot: Reacher) -> dict:
    steps = []
    for _ in range(robot.rng.integers(24, 40)):
        action = robot.expert_action()
        steps.append(robot.observe() | {robot.action_key: np.float32(action)})
        robot.move(action)
    return {key: np.stack([step[key] for step in steps]) for key in steps[0]} | {"task": "reach the red dot"}


def write_reaching(root: Path, episodes: int = 60, kind: type[Reacher] = Reacher) -> None:
    rng = np.random.default_rng(0)
    write_lerobot(root, [demonstration(kind(rng)) for _ in range(episodes)], kind.fps)


def write_robots(root: Path, episodes: int = 60) -> None:
    for name, kind in ROBOTS.items():
        write_reaching(root / name, episodes, kind)


if __name__ == "__main__":
    write_reaching(Path(sys.argv[1]))
