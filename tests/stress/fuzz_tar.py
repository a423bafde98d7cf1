"""Feeds damaged tar shards to both parsers. They must agree, and raise nothing but DataError.

python tests/stress/fuzz_tar.py --seconds 600
"""

import argparse
import bz2
import functools
import gzip
import io
import lzma
import random
import sys
import tarfile
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from flash_data.codecs.tar import samples
from flash_data.codecs.tar import shard as tar_shard
from flash_data.core.reader import Epoch
from flash_data.errors import DataError
from flash_data.io.local import fetched
from flash_data.sources.shards.webdataset import WebDataset

SLOWEST_SECONDS = 10
NUMBERS = [
    b"",
    b"0",
    b"1000",
    b"777",
    b"7" * 11,
    b"7" * 12,
    b"-1",
    b"9",
    b" 12",
    b"\x80" + b"\xff" * 11,
    b"\xff" * 12,
]
NAMES = [
    b"",
    b".",
    b"./",
    b"/",
    b"a.",
    b".a.b",
    b"a..b",
    b"__a__/b.c",
    b"a.b/",
    b"A.GZ",
    b"a.b.gz",
    b"\xff.\xfe",
]
PAX = [
    b"9 size=9\n",
    b"9 size=x\n",
    b"8 path=\n",
    b"0 a=b\n",
    b"99 a=b\n",
    b"4 =\n",
    b"12 path=q.r\n",
    b"5 ab\n",
]


def with_checksum(header):
    header[148:156] = b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return bytes(header)


@functools.cache
def values():
    array, arrays = io.BytesIO(), io.BytesIO()
    np.save(array, np.arange(6).reshape(2, 3))
    np.savez_compressed(arrays, a=np.arange(4.0))
    return {
        "cls": b"12\n",
        "JSON": b'{"a": [1, 2.5, "\\u00e9"], "b": {"c": null}}',
        "txt": "é猫".encode(),
        "npy": array.getvalue(),
        "npz": arrays.getvalue(),
        "txt.gz": gzip.compress(b"words " * 9, mtime=0),
        "seg.bin": bytes(1024),
        "bin": b"x" * 17_000,
    }


@functools.lru_cache(maxsize=512)
def sound_archive(seed):
    rng, buffer = random.Random(seed), io.BytesIO()
    format = rng.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
    folder = rng.choice(["", "./", "v1.0/", "é猫/", "deep/" * 25])
    fields = rng.sample(sorted(values()), rng.randint(1, 3))
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for number in range(rng.randint(0, 9)):
            for field in fields[: len(fields) - (rng.random() < 0.1)]:
                info = tarfile.TarInfo(f"{folder}{'._' * (rng.random() < 0.05)}{number}.{field}")
                info.size, info.mtime = len(values()[field]), rng.choice([1, 1.5])
                archive.addfile(info, io.BytesIO(values()[field]))
    return buffer.getvalue()


def mutate(data, rng):
    if not data:
        return
    headers = [at for at in range(0, len(data) - 511, 512) if data[at + 257 : at + 262] == b"ustar"]
    at, anywhere, kind = rng.choice(headers or [0]), rng.randrange(len(data)), rng.randrange(10)
    if kind == 0:
        del data[anywhere:]
    elif kind == 1:
        data[anywhere] ^= 1 << rng.randrange(8)
    elif kind == 2:
        other = rng.choice(headers or [0])
        data[at:at] = rng.choice([bytes(512), bytes(1024), data[other : other + 1024]])
    elif kind == 3:
        del data[at : at + rng.choice([1, 512, 1024])]
    elif kind == 4:  # a member's content, or an extended header's
        start = at + 512 + rng.choice([0, rng.randrange(200)])
        patch = rng.choice([rng.choice(PAX), rng.randbytes(1), b"[" * 30, b"-", b"9"])
        data[start : start + len(patch)] = patch
    elif headers:  # with the checksum made good, or the parser would look no further
        header = data[at : at + 512]
        if kind == 5:
            header[124:136] = rng.choice(NUMBERS).ljust(12, b"\0")
        elif kind == 6:
            header[156] = rng.choice(b"\x0001234567LKxXgSDVM?")
        elif kind == 7:
            other = rng.choice(headers)
            header[:100] = rng.choice([*NAMES, data[other : other + 100], b"n" * 98 + b".x"]).ljust(
                100, b"\0"
            )
        else:
            header[rng.choice([rng.randrange(12), rng.randrange(124, 136), 262, 345])] = rng.randrange(256)
        data[at : at + 512] = with_checksum(header)


def damaged_archive(rng):
    data = bytearray(b"".join(sound_archive(rng.randrange(512)) for _ in range(rng.choice([1, 1, 2]))))
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        mutate(data, rng)
    if rng.random() < 0.15:
        compress = [
            gzip.compress,
            functools.partial(lzma.compress, preset=0),
            lambda raw: bz2.compress(raw, 1),
        ]
        data = bytearray(rng.choice(compress)(data))
        if rng.random() < 0.5:
            mutate(data, rng)
    return data


def outcome(source, scan, by_reference=False):
    """The records with their sizes, and the error if there is one."""
    built, samples.native_scan = samples.native_scan, scan
    tar_shard._survey.cache_clear()
    found = []
    try:
        for chunk in source.make_reader().for_epoch(Epoch(by_reference=by_reference)).chunks(0, None):
            records = (tuple(fetched(list(record))) for record in chunk.records)
            found += zip(records, chunk.sizes, strict=True)
    except DataError as error:
        assert error.file, "the error names no file"
        return found, str(error)
    finally:
        samples.native_scan = built
    return found, None


def check(seed):
    """True if the archive was read to its end."""
    rng = random.Random(seed)
    usual = samples.BUFFER_BYTES
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder) / "shard.tar"
        data = damaged_archive(rng)
        path.write_bytes(
            gzip.compress(data, 1) if seed % 3 == 0 else data
        )  # scanned in a buffer, or in the file
        source = WebDataset(path, dots=rng.choice(["auto", "field", "key"]))
        samples.BUFFER_BYTES = rng.choice([usual, 1500, 4096, 9000])  # so that buffers end everywhere
        try:
            records, error = outcome(source, None)
            for by_reference in (False, True):
                native = outcome(source, samples.native_scan, by_reference)
                assert native == (records, error), "the parsers disagree"
            count = source.make_reader().count()
            assert count == (None if error else len(records)), f"counted {count}, read {len(records)}"
        finally:
            samples.BUFFER_BYTES = usual
        for refs in ([record for record, _ in records], *([record] for record, _ in records)):
            try:
                assert len(source.make_reader().load(refs)) == len(refs)
            except DataError as fault:
                assert fault.file and fault.sample is not None, "the error names no sample"
    return error is None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 40), help="the first case")
    arguments = parser.parse_args()
    if samples.native_scan is None:
        sys.exit("The C extension is not built, so there is only one parser to try.")
    print(f"Starting at --seed {arguments.seed}", flush=True)
    seed, sound, end = arguments.seed, 0, time.monotonic() + arguments.seconds
    while (start := time.monotonic()) < end:
        try:
            sound += check(seed)
            assert time.monotonic() - start < SLOWEST_SECONDS, "too slow"
        except Exception:
            print(f"Failed. To repeat it: --seed {seed}", file=sys.stderr)
            raise
        seed += 1
    print(f"{seed - arguments.seed} archives: {sound} read, the others refused with DataError.")


if __name__ == "__main__":
    main()
