import dataclasses
import os

import numpy as np
import torch
from PIL import Image

import flash_data as fd
from flash_data.core.reader import Chunk
from flash_data.sources.base import ShardedSourceReader
from flash_data.support import counters


def assert_same(got, expected):
    """Equal types and values, all the way down."""
    assert type(got) is type(expected), (got, expected)
    if isinstance(got, dict):
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(got, list | tuple):
        assert len(got) == len(expected)
        for a, b in zip(got, expected, strict=True):
            assert_same(a, b)
    elif isinstance(got, torch.Tensor):
        assert (got.dtype, got.shape, vars(got)) == (expected.dtype, expected.shape, vars(expected))
        torch.testing.assert_close(got.data, expected.data, rtol=0, atol=0, equal_nan=True)
    elif isinstance(got, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(got, expected)
    elif isinstance(got, Image.Image):
        assert got.mode == expected.mode
        assert got.convert("RGBA").tobytes() == expected.convert("RGBA").tobytes()
    elif dataclasses.is_dataclass(got):
        assert_same(dataclasses.astuple(got), dataclasses.astuple(expected))
    else:
        assert got == expected or (got != got and expected != expected)


def read(source):
    """Every sample, and the numbers of hits and misses."""
    with counters.collecting() as figures:
        samples = list(source)
    return samples, (figures["cache_hits"], figures["cache_misses"])


def row(index):
    return {"x": np.arange(50, dtype=np.float32) + index, "i": index, "name": f"s{index}"}


class Rows(fd.IndexedSource):
    def __init__(self, size=40):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return row(index)


class Parts(fd.ShardedSource):
    """Uneven shards with cursors. Where $SHARD_LOG is set, it notes each one that it opens there."""

    def __init__(self, sizes=(13, 0, 7, 20)):
        self.sizes = sizes

    def shards(self):
        return list(range(len(self.sizes)))

    def make_reader(self):
        return PartsReader(self)

    def chunks(self, index, cursor):
        if "SHARD_LOG" in os.environ:
            with open(os.environ["SHARD_LOG"], "a") as log:
                log.write(f"{index}\n")
        first = sum(self.sizes[:index])
        for at in range(cursor["at"] if cursor else 0, self.sizes[index], 5):
            records = list(range(first + at, first + min(at + 5, self.sizes[index])))
            yield Chunk(records, [100 + record for record in records], {"at": at})

    def decode(self, record):
        return row(record)


class PartsReader(ShardedSourceReader):
    def chunks(self, index, cursor):
        return self.source.chunks(index, cursor)

    def locate(self, ref):
        return "parts", f"s{ref}"

    def group_key(self, record):
        return str(record // 4)
