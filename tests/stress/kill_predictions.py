"""Kills one or all ranks of a prediction at random moments, until it finishes. Each row must come once."""

import argparse
import contextlib
import logging
import random
import tempfile
import time
import warnings
from pathlib import Path

import flash_data as fd
from flash_data.lightning.predictions import commits
from tests.lightning.predicting import SIZE, Model, predict, source_of, start_ranks, written


class Uneven(Model):
    def on_predict_batch_start(self, batch, batch_idx):
        Path("begun").touch()
        time.sleep(random.Random(f"{self.global_rank} {batch_idx}").random() * 0.02)


def damaged(sample):
    if sample["cls"] % 11 < 3:
        raise fd.DataError("it is damaged")
    return sample


def run_once(source, skips, rng):
    """Whether it has finished by itself."""
    data = {"batch_size": rng.choice([1, 2, 5]), "num_workers": rng.choice([0, 2])}
    data |= {"transform": damaged, "on_error": "skip"} if skips else {}
    commits.MOST_BYTES, commits.FEWEST_SECONDS = rng.choice([(1, 9), (20_000, 9), (1 << 30, 0.02)])
    Path("begun").unlink(missing_ok=True)
    processes = start_ranks(lambda rank: predict(source, Uneven(), data=data), rng.randint(1, 4))
    try:
        deadline = time.monotonic() + 120
        while not Path("begun").exists() and any(process.is_alive() for process in processes):
            assert time.monotonic() < deadline, "the ranks hang"
            time.sleep(0.005)
        time.sleep(rng.random() * 0.3)
        codes = [process.exitcode for process in processes]
        assert not any(codes), codes
        if rng.random() < 0.5:  # the others go on alone for a while
            rng.choice(processes).kill()
            time.sleep(rng.random() * 0.1)
        return None not in codes
    finally:
        for process in processes:
            process.kill()
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    rng = random.Random(args.seed)
    for number in range(args.jobs):
        kind, skips = ["indexed", "sharded", "stream"][number % 3], bool(number % 2)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            source, found, kills = source_of(kind), [], 0
            while not run_once(source, skips, rng):
                assert set(found) <= set(found := written())
                kills += 1
            assert written() == [n for n in range(SIZE) if not skips or n % 11 >= 3]
        print(f"{kind}, skips={skips}: whole after {kills} kills", flush=True)


if __name__ == "__main__":
    main()
