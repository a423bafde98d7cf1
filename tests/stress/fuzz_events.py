"""Feeds damaged recordings to every reader, and what they give to the kernels.

Nothing but DataError may come of it. Kernels are compiled with bounds checks here, so that a stray index is
a failure and not luck.

    python tests/stress/fuzz_events.py --seconds 600
"""

import argparse
import collections
import contextlib
import faulthandler
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SLOWEST_SECONDS = 60  # the first calls compile
EXTREMES = [b"\0", b"\xff", b"\x7f", b"\x80", b"\n", b"%", b"#", b"9"]


def damaged(data: bytes, rng: random.Random) -> bytes:
    result = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(max(1, min(len(result), rng.choice([200, 1 << 30]))))
        size = rng.choice([1, 1, 2, 4, 8, 64])
        action = rng.randrange(7)
        if action == 0 and result:
            result[at] ^= 1 << rng.randrange(8)
        elif action <= 2:
            result[at : at + size] = rng.randbytes(size) if action == 1 else rng.choice(EXTREMES) * size
        elif action == 3:
            result[at:at] = rng.randbytes(size)
        elif action == 4:
            del result[at : at + size]
        elif action == 5:
            del result[at:]
        else:
            result[at:] = rng.randbytes(rng.randrange(4000))
    return bytes(result)


def exercise(path: Path, rng: random.Random) -> None:
    import flash_data as fd
    from flash_data.events.formats.base import ReadOptions
    from flash_data.events.formats.recording import Recording
    from flash_data.events.sources.slice_reader import cut

    steps, sort = fd.events, rng.random() < 0.7
    events = steps.Recordings(path, sort=sort)[0]["events"]
    recording = Recording(str(path), ReadOptions(sort=sort))
    slices = cut(recording.pieces, rng.choice([steps.SliceByEventCount(37), steps.SliceByTimeBins(5)]))
    assert b"".join(one.data for one in slices) == events.tobytes()
    size, draws = rng.choice([(40, 30, 2), (256, 256, 1)]), np.random.default_rng(rng.getrandbits(32))
    if (
        events["x"].max(initial=0) < 2048 and events["y"].max(initial=0) < 2048
    ):  # spares the time to clear more
        events = rng.choice([steps.Denoise(5000), steps.RefractoryPeriod(50)])(events)
    augmentations = [
        *(steps.RandomTimeReversal(), steps.DropEvent(0.3), steps.TimeJitter(99), steps.DropEventByTime()),
        *(steps.Downsample(0.5, 0.1), steps.RandomCrop(size, 9), steps.UniformNoise(size, 9)),
    ]
    events = rng.choice(augmentations)(events, draws)
    duration = int(np.ptp(events["t"])) if len(events) else 0
    representations = [
        *(steps.ToFrame(size, n_time_bins=3), steps.ToFrame(size, event_count=99), steps.ToImage(size)),
        *(
            steps.ToVoxelGrid(size),
            steps.ToStackedHistogram(size),
            steps.ToTimesurface(size, duration / 3 + 1, 9),
        ),
    ]
    steps.RandomRotation(180)(rng.choice(representations)(events), draws)


def fuzz(folder: Path, seconds: float, seed: int, only: list[str]) -> collections.Counter:
    from flash_data.errors import DataError
    from flash_data.events.formats.annotations import parse_boxes, parse_intervals
    from tests.events import files

    seeds = {name: write(files.random_events(300, duration=9000)) for name, write in files.WRITERS.items()}
    seeds["a_bbox.npy"] = files.box_bytes([[5, 1, 2, 3, 4, 1]] * 9)
    seeds["a_labels.csv"] = b"class,startTime_usec,endTime_usec\r\n1,800,850\r\n11,894,952\r\n"
    parsers = {"a_bbox.npy": parse_boxes, "a_labels.csv": parse_intervals}
    names = [name for name in seeds if not only or name in only]
    outcomes, deadline = collections.Counter(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        rng = random.Random(seed)
        name = rng.choice(names)
        path = files.write(folder / name, damaged(seeds[name], rng))
        (folder.parent / "case").write_text(f"--seed {seed} ({name})")
        faulthandler.dump_traceback_later(SLOWEST_SECONDS, exit=True)
        try:
            parsers[name](path.read_bytes(), name) if name in parsers else exercise(path, rng)
            outcomes["read"] += 1
        except DataError:
            outcomes["refused"] += 1
        path.unlink()
        seed += 1
    faulthandler.cancel_dump_traceback_later()
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=random.getrandbits(32))
    parser.add_argument("--only", nargs="*", default=[], help="names of seed files, such as evt3.raw")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=f"{folder}/compiled")
        if (child := os.fork()) == 0:  # so that even a crash is reported with its seed
            import traceback

            faulthandler.enable()
            try:
                print(
                    dict(fuzz(Path(folder, "files"), options.seconds, options.seed, options.only)), flush=True
                )
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        failed = os.waitpid(child, 0)[1] != 0
        if failed:
            with contextlib.suppress(OSError):
                print("Failed at", Path(folder, "case").read_text())
    return int(failed)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    sys.exit(main())
