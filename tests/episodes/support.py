"""Small data sets, and a slow reader of them that shares no code with the real one."""

import io
import json
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import flash_data as fd
from examples.toy_robot import write_lerobot, write_video

FPS = 10
CAMERA = "observation.image"
LENGTHS = (7, 12, 1, 9, 5)
EPISODE_TABLE = "meta/episodes/chunk-000/file-000.parquet"
DATA = "data/chunk-000/file-000.parquet"
VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"


def frames_of(count, seed=0, size=(32, 48)):
    """Blocky frames that differ clearly from each other."""
    blocks = np.random.default_rng(seed).integers(0, 256, (count, size[0] // 16, size[1] // 16, 3), np.uint8)
    return blocks.repeat(16, 1).repeat(16, 2)


def make_episodes(lengths=LENGTHS, camera=True, seed=0, size=(32, 48)):
    rng = np.random.default_rng(seed)
    return [
        {
            "observation.state": rng.normal(3, 2, (length, 3)).astype(np.float32),
            "action": rng.normal(size=(length, 2, 2)).astype(np.float32),
            "next.done": np.arange(length) == length - 1,
            "task": f"task {number % 2}",
        }
        | ({CAMERA: frames_of(length, 100 * seed + number, size)} if camera else {})
        for number, length in enumerate(lengths)
    ]


def write(root, lengths=LENGTHS, *, camera=True, seed=0, size=(32, 48), codec="h264", **options):
    episodes = make_episodes(lengths, camera, seed, size)
    write_lerobot(root, episodes, FPS, codec=codec, **{"episodes_per_file": 3, **options})
    return episodes


def write_v2(root, episodes, version="v2.1"):
    """One file per episode, two episodes per chunk."""
    write_lerobot(root / "v3", episodes, FPS, codec="h264", episodes_per_file=1)
    (root / "meta").mkdir()
    lines, stats = [], []
    for number, episode in enumerate(episodes):
        for old, new in (
            (f"data/chunk-000/file-{number:03d}.parquet", "data/{}/episode_{:06d}.parquet"),
            (
                f"videos/{CAMERA}/chunk-000/file-{number:03d}.mp4",
                f"videos/{{}}/{CAMERA}/episode_{{:06d}}.mp4",
            ),
        ):
            target = root / new.format(f"chunk-{number // 2:03d}", number)
            target.parent.mkdir(parents=True, exist_ok=True)
            (root / "v3" / old).rename(target)
        state = episode["observation.state"].astype(np.float64)
        lines.append({"episode_index": number, "tasks": [episode["task"]], "length": len(state)})
        entry = {name: getattr(state, name)(0).tolist() for name in ("min", "max", "mean", "std")}
        stats.append(
            {"episode_index": number, "stats": {"observation.state": entry | {"count": [len(state)]}}}
        )
    tasks = [{"task_index": number, "task": f"task {number}"} for number in range(2)]
    for name, rows in (("episodes", lines), ("tasks", tasks), ("episodes_stats", stats)):
        (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (root / "v3/meta/info.json").rename(root / "meta/info.json")
    edit_info(
        root,
        codebase_version=version,
        chunks_size=2,
        data_path="data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        video_path="videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    )


def decode_all(*paths):
    """Every frame in order, as PyAV gives them by itself: [N, 3, H, W]."""
    frames = []
    for path in paths:
        with av.open(str(path)) as container:
            frames += [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return np.stack(frames).transpose(0, 3, 1, 2)


def with_decoded_frames(root, episodes):
    frames = decode_all(*sorted(Path(root).glob("videos/**/*.mp4")))
    ends = np.cumsum([len(episode["action"]) for episode in episodes])
    return [
        episode | {CAMERA: part} for episode, part in zip(episodes, np.split(frames, ends[:-1]), strict=True)
    ]


def naive_samples(episodes, offsets, chosen=None, drop=0):
    """The rule for windows, a row at a time. `offsets` are in steps."""
    samples, index = [], 0
    for number, episode in enumerate(episodes):
        length = len(episode["action"])
        for step in range(length - drop) if chosen is None or number in chosen else ():
            sample = {"episode_index": number, "frame_index": step, "index": index + step}
            sample |= {"timestamp": np.float32(step / FPS), "task_index": number % 2, "task": episode["task"]}
            for key, values in episode.items():
                if key in offsets:
                    sample[key] = np.stack([values[min(max(step + k, 0), length - 1)] for k in offsets[key]])
                    sample[f"{key}_is_pad"] = np.array([not 0 <= step + k < length for k in offsets[key]])
                elif key != "task":
                    sample[key] = values[step]
            samples.append(sample)
        index += length
    return samples


def seconds(offsets):
    return {key: [step / FPS for step in steps] for key, steps in offsets.items()}


def assert_same(samples, expected):
    samples, expected = list(samples), list(expected)
    assert len(samples) == len(expected)
    for sample, other in zip(samples, expected, strict=True):
        assert sample.keys() == other.keys()
        for key, value in sample.items():
            assert np.asarray(value).dtype == np.asarray(other[key]).dtype, key
            assert np.array_equal(value, other[key]), key


def edit_info(root, **changes):
    path = root / "meta/info.json"
    info = json.loads(path.read_text())
    info["features"] |= changes.pop("features", {})
    path.write_text(json.dumps(info | changes))


def edit_table(path, drop=(), **columns):
    """Drop the columns whose names hold one of `drop`; set others to values, or to a function of theirs."""
    table = pq.read_table(path)
    kept = {name: table[name] for name in table.column_names if not any(word in name for word in drop)}
    for name, value in columns.items():
        kept[name] = pa.array(value(kept[name].to_pylist())) if callable(value) else value
    pq.write_table(pa.table(kept), path)


def rewrite_video(path, count):
    write_video(path, frames_of(count, 9), FPS, "h264")
    return decode_all(path)


def robot(dims, *, seed=0, scale=1.0, rows=120, cameras=(), side=16, **options):
    """Three episodes in which the action is near a state that wanders far from zero."""
    rng = np.random.default_rng([seed, dims])
    state = scale * (100 + rng.normal(size=(rows, dims)).cumsum(0))
    columns = {"episode_index": np.arange(rows) * 3 // rows, "state": state.tolist()}
    columns["action"] = (state + scale * rng.normal(size=state.shape)).tolist()
    for camera in cameras:
        columns[camera] = [_png(frame) for frame in rng.integers(0, 256, (rows, side, side, 3), np.uint8)]
    steps = {"state": [-1, 0], "action": [0, 1, 2]} | dict.fromkeys(cameras, (-1, 0))
    return fd.episodes.Windows(pa.table(columns), **{"delta_steps": steps, **options})


def _png(frame):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG", compress_level=0)
    return file.getvalue()


def batch_of(source, task, **options):
    """All of a source in order."""
    options = {"num_workers": 0, "shuffle": False, "device": "cpu", **options}
    return next(iter(fd.Loader(source, len(source), task=task, **options)))


def assert_standard(values):
    """Of [..., dimensions]."""
    values = values.flatten(0, -2).double()
    np.testing.assert_allclose(values.mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(values.std(0, correction=0), 1, atol=1e-3)
