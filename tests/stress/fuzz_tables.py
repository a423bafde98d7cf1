"""Damages Arrow and Parquet files at random. Reading one may raise DataError, and must do nothing worse."""

import argparse
import decimal
import faulthandler
import io
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import flash_data as fd


def originals():
    rows = range(12)
    table = pa.table(
        {
            "number": [None if n == 3 else n for n in rows],
            "flag": [n % 2 == 0 for n in rows],
            "text": [f"row {n}" for n in rows],
            "word": pa.array(["a", "b", None] * 4).dictionary_encode(),
            "ragged": [[[0.5] * (n % 3)] * (n % 4) for n in rows],
            "fixed": pa.array([[n, n] for n in rows], pa.list_(pa.int32(), 2)),
            "image": [{"bytes": b"\xff\xd8\xff" + bytes(n), "path": None} for n in rows],
            "price": [decimal.Decimal(n) for n in rows],
            "pairs": pa.array([[("k", n)] for n in rows], pa.map_(pa.string(), pa.int8())),
        }
    )
    for new in (pa.ipc.new_file, pa.ipc.new_stream):
        with new(stream := io.BytesIO(), table.schema) as writer:
            writer.write_table(table, 5)
        yield stream.getvalue()
    pq.write_table(table, stream := io.BytesIO(), row_group_size=5)
    yield stream.getvalue()


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
    return data[: rng.randrange(len(data))] if rng.random() < 0.05 else data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faulthandler.enable()
    rng, files = random.Random(options.seed), list(originals())
    deadline, runs, refused, failures = time.monotonic() + options.seconds, 0, 0, set()
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < deadline:
            runs += 1
            path = Path(folder, f"{runs}.table")
            path.write_bytes(damaged(rng.choice(files), rng))
            try:
                list(fd.Table(path, stream=rng.random() < 0.5))
            except fd.DataError:
                refused += 1
            except Exception as error:
                place = type(error), traceback.extract_tb(error.__traceback__)[-1].lineno
                if place not in failures:
                    failures.add(place)
                    print(f"Run {runs}:", "".join(traceback.format_exception(error, limit=-3)))
            path.unlink()
    print(f"{runs} files, {refused} refused, {len(failures)} kinds of failure")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
