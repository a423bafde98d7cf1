"""Ten million rows and 5,000 videos: the first batch comes in seconds, and files and memory stay bounded.

    python tests/stress/large_episodes.py [--seconds 20] [--folder DIR]

Video files are links to one file, and data files share their random numbers. It takes about 2 GB of disk.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parents[2]))
from examples.toy_robot import DATA_PATH, VIDEO_PATH, write_lerobot

FPS, LENGTH, EPISODES_PER_VIDEO, VIDEOS_PER_DATA_FILE = 20, 500, 4, 250
CAMERA = "observation.image"
MOST_SECONDS, MOST_FILES, MOST_MEGABYTES = 10, 16, 1000


def shade(steps):
    """A frame's grey level, by its number in the video."""
    return 20 + steps * 37 % 211


def make(root, videos):
    rng, rows = np.random.default_rng(0), LENGTH * EPISODES_PER_VIDEO
    frames = np.broadcast_to(np.uint8(shade(np.arange(rows)))[:, None, None, None], (rows, 64, 64, 3))
    episodes = [
        {key: rng.normal(size=(LENGTH, 14)).astype(np.float32) for key in ("observation.state", "action")}
        | {CAMERA: part, "task": "stir"}
        for part in np.split(frames, EPISODES_PER_VIDEO)
    ]
    write_lerobot(root, episodes, FPS)
    first = {"chunk_index": 0, "file_index": 0}
    one = pq.read_table(root / DATA_PATH.format(**first)).slice(0, LENGTH).combine_chunks()
    for number in range(1, videos):
        path = root / VIDEO_PATH.format(
            video_key=CAMERA, chunk_index=number // 1000, file_index=number % 1000
        )
        path.parent.mkdir(exist_ok=True)
        path.hardlink_to(root / VIDEO_PATH.format(video_key=CAMERA, **first))

    ids = np.arange(videos * EPISODES_PER_VIDEO)
    video, file = ids // EPISODES_PER_VIDEO, ids // (EPISODES_PER_VIDEO * VIDEOS_PER_DATA_FILE)
    for number in np.unique(file):
        mine = ids[file == number]
        table = pa.concat_tables([one] * len(mine)).drop_columns(["episode_index", "index"])
        table = table.append_column("episode_index", pa.array(mine.repeat(LENGTH)))
        table = table.append_column("index", pa.array(mine[0] * LENGTH + np.arange(len(table))))
        path = root / DATA_PATH.format(chunk_index=0, file_index=number)
        pq.write_table(table, path, row_group_size=LENGTH, use_dictionary=False)
    begins, prefix = ids % EPISODES_PER_VIDEO * LENGTH / FPS, f"videos/{CAMERA}"
    listed = {"episode_index": ids, "length": np.full(len(ids), LENGTH), "dataset_from_index": ids * LENGTH}
    listed |= {"data/chunk_index": 0 * ids, "data/file_index": file}
    listed |= {f"{prefix}/chunk_index": video // 1000, f"{prefix}/file_index": video % 1000}
    listed |= {f"{prefix}/from_timestamp": begins, f"{prefix}/to_timestamp": begins + LENGTH / FPS}
    pq.write_table(pa.table(listed), root / "meta/episodes/chunk-000/file-000.parquet")


def measure(root, seconds):
    import flash_data as fd

    LeRobot, Loader, process = fd.episodes.LeRobot, fd.Loader, psutil.Process()  # imports are not timed

    def private_megabytes():  # mapped files are left out: the system takes their pages back as it needs
        memory = process.memory_info()
        return (memory.rss - getattr(memory, "shared", 0)) / 1e6

    files, megabytes = process.num_fds(), private_megabytes()
    start, cpu_start, figures = time.perf_counter(), time.process_time(), {"files": 0, "megabytes": 0}
    deltas = {key: [step / FPS for step in range(-2, 4)] for key in (CAMERA, "action", "index")}
    source = LeRobot(root, delta_timestamps=deltas)
    for number, batch in enumerate(Loader(source, 256, task=fd.episodes.Policy(), device=None)):
        if number == 0:
            figures |= {"rows": len(source), "first batch seconds": time.perf_counter() - start}
            figures["first batch CPU seconds"] = time.process_time() - cpu_start
        rows = batch["index"].numpy()
        assert (rows // LENGTH == batch["episode_index"].numpy()[:, None]).all()
        errors = batch[CAMERA][:, :, 0, 32, 32].numpy() - shade(rows % (LENGTH * EPISODES_PER_VIDEO))
        assert np.abs(errors).max() < 12, "a row got another row's frame"
        figures["batches"] = number + 1
        figures["files"] = max(figures["files"], process.num_fds() - files)
        figures["megabytes"] = max(figures["megabytes"], private_megabytes() - megabytes)
        if time.perf_counter() - start > seconds:
            break
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
    limits = {
        "first batch seconds": MOST_SECONDS,
        "files": MOST_FILES + psutil.cpu_count(),
        "megabytes": MOST_MEGABYTES,
    }
    return [f"{name} is above {limit}" for name, limit in limits.items() if figures[name] > limit]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=20, help="how long to keep loading")
    parser.add_argument("--videos", type=int, default=5000, help="each stands for 2,000 rows")
    parser.add_argument("--folder", type=Path, help="keep the data here, and use it again")
    options = parser.parse_args()
    if options.folder is not None and options.folder.exists():
        sys.exit("; ".join(measure(options.folder, options.seconds)) or None)
    with tempfile.TemporaryDirectory() as scratch:
        make(folder := Path(scratch, "set"), options.videos)
        folder = shutil.move(folder, options.folder) if options.folder else folder
        # In a new process, whose memory has not been grown by writing.
        command = [sys.executable, __file__, f"--folder={folder}"]
        sys.exit(subprocess.run([*command, f"--seconds={options.seconds}"]).returncode)


if __name__ == "__main__":
    main()
