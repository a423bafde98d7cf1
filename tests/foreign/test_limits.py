"""Files that declare more than they hold, or hold more than is allowed, under a limit on address space."""

import json
import multiprocessing
import resource
import struct
import sys
import traceback

import cramjam
import pytest
from tfrecord import TFRecordWriter

import flash_data as fd
from tests.foreign.support import PACKERS, write_mds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SPARE = 200 << 20
SIZES = [(1 << 30) - 99, (1 << 32) - 99]  # below and above the limit
OF_MDS = [None, "gz", "bz2", "zstd", "br", "snappy"]


def all_are_refused(cases):
    """Each makes a source. All are read in one child, which may not die or run out of memory."""

    def read():
        with open("/proc/self/statm") as file:
            limit = int(file.read().split()[0]) * resource.getpagesize() + SPARE
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for name, make in cases.items():
            print(name, flush=True)
            with pytest.raises(fd.DataError, match="Fix") as raised:
                source = make()
                source.make_reader().spread()
                list(source)
            assert raised.value.file, traceback.format_exception(raised.value)

    child = multiprocessing.get_context("fork").Process(target=read)
    child.start()
    child.join(100)
    child.kill()
    assert child.exitcode == 0


def mds(folder, compression, stored, unpacked, samples=1):
    folder.mkdir()
    (folder / "shard").write_bytes(stored)
    file = {"basename": "shard", "bytes": len(stored)}
    shard = {"column_encodings": ["bytes"], "column_names": ["x"], "column_sizes": [None], "format": "mds"}
    shard |= {"compression": compression, "samples": samples, "zip_data": file}
    shard["raw_data"] = {"basename": "raw" if compression else "shard", "bytes": unpacked}
    (folder / "index.json").write_text(json.dumps({"shards": [shard], "version": 2}))
    return lambda: fd.MDS(folder)


def test_what_an_mds_shard_and_its_index_declare(tmp_path):
    cases = {}
    for compression in OF_MDS:
        for size in SIZES:
            shards = {
                "last offset": (1, struct.pack("<4I", 1, 12, size, 0)),
                "first offset": (1, struct.pack("<4I", 1, size - 4, size, 0)),
                "count": (size // 8, struct.pack("<4I", size // 8, 0, 0, 0)),
                "column": (1, struct.pack("<4I", 1, 12, 16, size)),
            }
            for what, (samples, data) in shards.items():
                stored = PACKERS[compression](data) if compression else data
                for unpacked in (len(data), size):
                    name = f"{compression} {what} {size} {unpacked}"
                    if compression and what == "column" and unpacked == size:
                        continue
                    cases[name] = mds(tmp_path / name, compression, stored, unpacked, samples)
    all_are_refused(cases)


def test_what_a_compression_declares_or_unpacks_to(tmp_path):
    size = 2 * SPARE
    start, zeros = struct.pack("<4I", 1, 12, size + 16, size), bytes(size // 100)
    brotli = cramjam.brotli.Compressor(2)
    for piece in (start, *[zeros] * 100):
        brotli.compress(piece)
    stored = {kind: PACKERS[kind](start) + PACKERS[kind](zeros) * 100 for kind in ("gz", "zstd")}
    stored |= {
        "br": bytes(brotli.finish()),
        "br window": b"\x11\x1e\xf8\xff\x7f" + bytes(40),  # the large-window form, with 1 GiB
        "snappy": b"\xf0\xff\xff\xff\x0f" + b"\0a" * 10,
        "zstd window": b"\x28\xb5\x2f\xfd\x00\xa8" + bytes(40),  # 2 GiB
    }
    all_are_refused(
        {
            (name := f"{what} {unpacked}"): mds(tmp_path / name, what.split()[0], data, unpacked)
            for what, data in stored.items()
            for unpacked in (16, size + 16, SIZES[1])
        }
    )


def test_what_a_tfrecord_declares(tmp_path):
    cases = {}
    for compression in (None, "gz", "zlib", "bz2", "xz", "zstd"):
        for size in (*SIZES, 1 << 62):
            length = struct.pack("<Q", size)
            data = length + TFRecordWriter.masked_crc(length) + b"\nabc"
            path = tmp_path / f"{compression} {size}"
            path.write_bytes(PACKERS[compression](data) if compression else data)
            cases[path.name] = lambda path=path: fd.TFRecord(path)
    all_are_refused(cases)


def test_what_a_value_declares(tmp_path):
    most = 0xFFFFFFF0
    values = [
        ("json", b"[" * 200_000),
        ("json", b'{"a":' * 101 + b"1" + b"}" * 101),
        ("json", b"9" * 100_000),
        ("str_int", b"9" * 100_000),
        ("pil", struct.pack("<3I", 60_000, 60_000, 3) + b"RGB"),
        ("pil", struct.pack("<3I", 0, most, 1) + b"L"),
        ("pil", struct.pack("<3I", 1, 1, most) + b"L"),
        ("list[png]", struct.pack("<3I", 0, most, most)),
        ("jpeg_array", struct.pack("<2I", 1, most)),
        ("ndarray", bytes([8, 2 << 2 | 3]) + struct.pack("<2Q", 1 << 63, 1 << 63)),
        ("ndarray:uint8", bytes([63 << 2]) + b"\xff" * 63),
        (f"ndarray:float64:{most},{10**30}", bytes(8)),
    ]
    cases = {}
    for number, (encoding, data) in enumerate(values):
        folder = write_mds(tmp_path / str(number), [1], lambda _, data=data: data, encoding=encoding)
        cases[f"{number} {encoding}"] = lambda folder=folder: fd.MDS(folder)
    (tmp_path / "index.json").write_text('{"shards":' + "[" * 200_000)
    all_are_refused(cases | {"index": lambda: fd.MDS(tmp_path)})


@pytest.mark.parametrize("compression", ["br", "snappy", "zstd", None])
def test_a_large_record_that_packs_well_is_read(tmp_path, compression):
    write_mds(tmp_path, [1], lambda _: bytes(17 << 20), compression, "bytes")
    assert [sample["x"] == bytes(17 << 20) for sample in fd.MDS(tmp_path)] == [True]
