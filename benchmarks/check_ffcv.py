"""Checks that real FFCV loads the .beton files that we write, with both of its memory managers.

    python -m benchmarks.check_ffcv

It installs FFCV's benchmark environment if that is missing.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

COUNT = 12


def sample(i: int) -> dict[str, Any]:
    """Its bytes are long enough for several pages, and empty for sample 0."""
    y, x = np.mgrid[:32, :48]
    pixels = np.stack([4 * x + i, 6 * y + i, x + y + 10 * i], -1).astype(np.uint8)
    return {
        "int": 7 * i - 3,
        "float": i / 4,
        "bytes": bytes([i]) * (70_001 * i),
        "jpg": pixels,
        "raw": pixels,
        "json": {"id": i, "name": "é" * i},
        "ndarray": np.arange(6, dtype=np.float32).reshape(2, 3) + i,
        "sixteen_letters_": np.arange(4, dtype=np.int16).reshape(2, 2) * i,
    }


def write(path: str) -> None:
    from flash_data import pack

    fields = [
        *(pack.IntField(), pack.FloatField(), pack.BytesField()),
        *(pack.RGBImageField("jpg"), pack.RGBImageField("raw"), pack.JSONField()),
        *(pack.NDArrayField("float32", (2, 3)), pack.TorchTensorField("int16", (2, 2))),
    ]
    writer = pack.DatasetWriter(path, dict(zip(sample(0), fields, strict=True)), progress=False)
    writer.from_indexed_dataset([sample(i) for i in range(COUNT)])


def read_with_ffcv(path: str) -> None:
    from ffcv.fields import JSONField
    from ffcv.loader import Loader

    for os_cache in (True, False):
        seen = 0
        for batch in Loader(path, 4, num_workers=1, os_cache=os_cache, drop_last=False):
            for values in zip(*map(np.asarray, batch), strict=True):
                got, expected = dict(zip(sample(0), values, strict=True)), sample(seen)
                assert JSONField.unpack(got.pop("json")) == expected.pop("json")
                assert got.pop("bytes").tobytes().startswith(expected.pop("bytes"))  # FFCV pads them
                assert np.abs(got.pop("jpg").astype(int) - expected.pop("jpg")).mean() < 3
                for name, value in got.items():
                    np.testing.assert_array_equal(value.squeeze(), expected[name], name)
                seen += 1
        assert seen == COUNT
        print(f"FFCV read all seven field types of {COUNT} samples, with os_cache={os_cache}.")


def main() -> None:
    from benchmarks import environments

    ffcv = environments.ensure("ffcv")
    if ffcv.missing:
        sys.exit(f"FFCV is not available: {ffcv.missing}")
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "ours.beton")
        write(path)
        command = [str(ffcv.python), "-m", "benchmarks.check_ffcv", path]
        root = Path(__file__).parents[1]
        sys.exit(subprocess.run(command, cwd=root, env=ffcv.process_variables()).returncode)


if __name__ == "__main__":
    read_with_ffcv(sys.argv[1]) if sys.argv[1:] else main()
