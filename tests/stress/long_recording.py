"""Slices one recording of 200 million events, in bounded memory and with a first batch long before its end.

It writes an EVT2 file of 800 MB to the temporary folder, and needs Linux for its figures.

    python tests/stress/long_recording.py
"""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import flash_data as fd

MOST_MEGABYTES = 500
MOST_READ_BEFORE_FIRST_BATCH = 100 << 20
SIZE = (640, 480)
BLOCK_EVENTS, BLOCK_TIME = 500_000, 1 << 16  # 7.6 million events a second


def write(path: Path, blocks: int) -> None:
    rng = np.random.default_rng(0)
    t = np.sort(rng.integers(BLOCK_TIME, size=BLOCK_EVENTS))
    x, y, p = rng.integers((*SIZE, 2), size=(BLOCK_EVENTS, 3)).T
    ticks = np.flatnonzero(np.diff(t >> 6, prepend=-1))
    words = np.insert(p << 28 | (t & 63) << 22 | x << 11 | y, ticks, 8 << 28 | t[ticks] >> 6).astype("<u4")
    with path.open("wb") as file:
        file.write("% evt 2.0\n% geometry {}x{}\n% end\n".format(*SIZE).encode())
        for _ in range(blocks):
            words.tofile(file)
            words[ticks + np.arange(len(ticks))] += BLOCK_TIME >> 6


def figure(file: str, name: str) -> int:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def batches(path: Path, batch_size: int, workers: int, length: int = 0):
    """The frames of plain slices, or with a `length` of sequences."""
    source = fd.events.Sliced(path, fd.events.SliceByTime(50_000))
    source = fd.events.Sequences(source, length) if length else source
    task = fd.events.Classification(fd.events.ToImage())
    for batch in fd.Loader(source, batch_size, task=task, num_workers=workers):
        yield batch["frames"] if length else batch[0]


def check(path: Path, expected: int, *settings: int) -> bool:
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    base, read, start, cpu = (
        figure("status", "VmRSS"),
        figure("io", "rchar"),
        time.monotonic(),
        time.process_time(),
    )
    events, first = 0, None
    for frames in batches(path, *settings):
        first = first or (time.monotonic() - start, figure("io", "rchar") - read)
        events += int(frames.numpy().sum())
    megabytes = (figure("status", "VmHWM") - base) * 1024 / 1e6
    print(f"{events:,} events in {time.monotonic() - start:.1f} s ({time.process_time() - cpu:.1f} s of CPU)")
    print(f"first batch after {first[0]:.2f} s and {first[1] / 1e6:.0f} MB")
    print(f"peak memory {megabytes:.0f} MB above the base")
    checks = {
        "events were lost or repeated": events == expected,
        f"more than {MOST_MEGABYTES} MB": megabytes < MOST_MEGABYTES,
        "the first batch came late": first[1] < MOST_READ_BEFORE_FIRST_BATCH,
    }
    for failure in (failure for failure, passed in checks.items() if not passed):
        print("Failed:", failure)
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=200_000_000)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, help="not used: it is always one pass")
    options = parser.parse_args()
    blocks = options.events // BLOCK_EVENTS
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "short.raw"), 1)
        list(batches(Path(folder, "short.raw"), 1, options.workers))  # the base includes the compiled kernels
        write(path := Path(folder, "long.raw"), blocks)
        passed = check(path, blocks * BLOCK_EVENTS, options.batch_size, options.workers)
        print("As sequences, in 2 rows of 2:")
        passed &= check(path, blocks * BLOCK_EVENTS, 2, options.workers, 2)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
