"""Damages the files of small LeRobot data sets. Each must then be read or refused with a DataError, quickly.

python tests/stress/fuzz_episodes.py [--seconds 20] [--seed 0]
"""

import argparse
import json
import logging
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
import flash_data as fd
from tests.episodes.support import CAMERA, make_episodes, write, write_v2

ODD_VALUES = [None, -1, 0, 1.5, 1e30, "", "x", "3", [], [1, 2], {}, {"a": 1}, True]


def damaged_json(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = damaged_json(value[key], rng)
    return value


def damaged(path, data, rng):
    if path.suffix in (".json", ".jsonl") and rng.random() < 0.9:
        parts = data.splitlines() if path.suffix == ".jsonl" else [data]
        place = rng.randrange(len(parts))
        parts[place] = json.dumps(damaged_json(json.loads(parts[place]), rng)).encode()
        return b"\n".join(parts)
    if rng.random() < 0.1:
        return data[: rng.randrange(len(data))]
    data = bytearray(data)
    tables = max(0, data.find(b"moov")) if rng.random() < 0.7 else 0
    for _ in range(rng.choice([1, 1, 2, 8])):
        data[rng.randrange(tables, len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
    return data


def read(root):
    source = fd.episodes.LeRobot(root, delta_timestamps={CAMERA: [0, 0], "action": [0]})
    source.get_batch(range(min(len(source), 64)))
    return source.stats


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("flash_data").setLevel(logging.ERROR)
    rng, outcomes, failures = random.Random(options.seed), Counter(), {}
    with tempfile.TemporaryDirectory() as scratch:
        roots = [Path(scratch, name) for name in ("av1", "png", "v2")]
        write(roots[0], codec="av1", size=(64, 64))
        write(roots[1], codec="png")
        write_v2(roots[2], make_episodes())
        files = [
            (root, path)
            for root in roots
            for path in sorted(root.glob("[dmv][aei]*/**/*.*"))
            if path.is_file()
        ]
        deadline = time.monotonic() + options.seconds
        while time.monotonic() < deadline:
            root, path = rng.choice(files)
            sound, start = path.read_bytes(), time.process_time()
            path.write_bytes(damaged(path, sound, rng))
            try:
                read(root)
                outcomes["read"] += 1
            except fd.DataError:
                outcomes["refused"] += 1
            except Exception as error:
                failures[path.suffix, type(error), traceback.extract_tb(error.__traceback__)[-1].lineno] = (
                    f"{path.name}: {traceback.format_exc(-3)}"
                )
            if time.process_time() - start > 5:
                failures[path.name] = f"{path.name}: took {time.process_time() - start:.0f} s"
            path.write_bytes(sound)
    print(dict(outcomes), *failures.values(), sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
