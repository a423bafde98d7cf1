"""Pickles Policies and sources of episodes: `python store_episodes.py FILE`, with that release installed.

The LeRobot data set lies in fsspec's memory, so that a test can put it there again.
"""

import gzip
import inspect
import pickle
import sys
import tempfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa

import flash_data as fd
from examples.toy_robot import write_lerobot

ROOT = "memory://released/arm"
CAMERA = "observation.image"


def write_data():
    steps = np.arange(12, dtype=np.float32).reshape(6, 2)
    frames = np.arange(0, 240, 40, np.uint8).repeat(16 * 16 * 3).reshape(6, 16, 16, 3)
    episode = {"observation.state": steps, "action": 3 * steps, CAMERA: frames, "task": "wait"}
    with tempfile.TemporaryDirectory() as folder:
        write_lerobot(Path(folder), [episode] * 2, 10, codec="h264")
        fsspec.filesystem("memory").put(f"{folder}/", ROOT, recursive=True)


def objects():
    window = {"action": [0, 0.1]}
    arm = fd.episodes.LeRobot(ROOT, delta_timestamps=window)
    table = pa.table({"episode_index": [0, 0, 1, 1], "action": [1.0, 2.0, 4.0, 8.0]})
    rows = fd.episodes.Windows(table, delta_timestamps=window, fps=10)
    normalize = {"action": "mean_std"}
    found = {
        "arm": arm,
        "rows": rows,
        "plain": fd.episodes.Policy(crop=0.75, size=8, normalize=normalize),
        "given": fd.episodes.Policy(normalize=normalize, stats=arm),
    }
    if "relative" in inspect.signature(fd.episodes.Policy).parameters:
        from torchvision.transforms import v2

        found["mix"] = fd.Mix([arm, arm])
        found["recipe"] = fd.episodes.Policy(
            relative={"action": "observation.state"}, recipe=[v2.Resize(8)], eval_recipe=[v2.Resize(8)]
        )
        found["used"] = fd.Loader(arm, task=found["plain"], device="cpu").task
    return found


if __name__ == "__main__":
    write_data()
    Path(sys.argv[1]).write_bytes(gzip.compress(pickle.dumps(objects()), mtime=0))
