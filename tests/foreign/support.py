"""Writes larger data sets than the fixtures hold. Sample n has the label n."""

import bz2
import gzip
import itertools
import json
import lzma
import struct
import zlib

import cramjam
import numpy as np

import flash_data as fd

PACKERS = {
    "gz": lambda data: gzip.compress(data, 1),
    "zlib": lambda data: zlib.compress(data, 1),
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: bytes(cramjam.zstd.compress(data, 1)),
    "br": lambda data: bytes(cramjam.brotli.compress(data, 2)),
    "snappy": lambda data: bytes(cramjam.snappy.compress_raw(data)),
}


def write_mds(folder, counts, image=lambda n: b"", compress=False, encoding="jpeg"):
    """The columns are "x" and "y". A test checks that the bytes are those of Mosaic's writer."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers, shards, kind = itertools.count(), [], "gz" if compress is True else compress or None
    config = {"column_encodings": [encoding, "int"], "column_names": ["x", "y"], "column_sizes": [None, 8]}
    config |= {"compression": kind, "format": "mds", "hashes": []}
    config |= {"size_limit": 1 << 26, "version": 2}
    for place, count in enumerate(counts):
        pairs = [(image(n), n) for n in itertools.islice(numbers, count)]
        samples = [struct.pack("<I", len(x)) + x + struct.pack("<q", y) for x, y in pairs]
        text = json.dumps(config, sort_keys=True).encode()
        offsets = np.cumsum([4 * (count + 2) + len(text), *map(len, samples)])
        data = np.array([count, *offsets], "<u4").tobytes() + text + b"".join(samples)
        raw = stored = {"basename": f"shard.{place:05}.mds", "bytes": len(data), "hashes": {}}
        if compress:
            data = PACKERS[kind](data)
            stored = {"basename": f"{raw['basename']}.{kind}", "bytes": len(data), "hashes": {}}
        (folder / stored["basename"]).write_bytes(data)
        shards.append({**config, "raw_data": raw, "samples": count, "zip_data": stored if compress else None})
    (folder / "index.json").write_text(json.dumps({"shards": shards, "version": 2}, sort_keys=True))
    return folder


def write_tfrecord(folder, counts, image=lambda n: b"", compress=False):
    """With the `tfrecord` package. The features are "image" and "label"."""
    from tfrecord import TFRecordWriter

    folder.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count()
    for place, count in enumerate(counts):
        path = folder / f"train-{place:05}-of-{len(counts):05}"
        writer = TFRecordWriter(str(path))
        for n in itertools.islice(numbers, count):
            writer.write({"image": (image(n), "byte"), "label": (n, "int")})
        writer.close()
        if compress:
            path.write_bytes(PACKERS["gz" if compress is True else compress](path.read_bytes()))
    return folder


def noise(n):
    return np.random.default_rng(n).bytes(3000 + 50 * (n % 17))


def label_of(sample):
    return sample["y" if "y" in sample else "label"]


class Labels(fd.Task):
    def prepare(self, sample):
        return label_of(sample)


def loader(source, batch_size=16, **options):
    return fd.Loader(source, batch_size, task=Labels(), **{"num_workers": 0, "shuffle_window": 64} | options)


def shard_files(folder):
    return sorted(path for path in folder.iterdir() if path.name != "index.json")


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x55
    path.write_bytes(data)
