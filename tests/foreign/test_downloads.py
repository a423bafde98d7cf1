"""How much a server sends for a shuffled epoch. A body counts in full, even if the reader hangs up."""

import numpy as np
import pytest

import flash_data as fd
from flash_data.core.reader import Epoch
from tests.foreign.support import label_of, loader, write_mds, write_tfrecord
from tests.support.numbers import batches, flat
from tests.support.servers import FileServer

MOST = 1.15
NOISE = np.random.default_rng(0).bytes(4 << 20)
SPREAD = np.random.default_rng(0).lognormal(11, 0.7, 200).astype(int)
# The files' numbers of samples, and the size of sample n.
SHAPES = {
    "small records": ([1500, 1400], lambda n: 3000),
    "photos": ([110, 90], lambda n: SPREAD[n]),
    "large records": ([9], lambda n: 1_100_000),
    "a small record first": ([13], lambda n: 900_000 if n else 10),
    "small files": ([4] * 40, lambda n: 2500),
}
FORMATS = {"mds": (fd.MDS, write_mds), "tfrecord": (fd.TFRecord, write_tfrecord)}


def written(folder, format, shape, compress):
    counts, size_of = SHAPES[shape]
    FORMATS[format][1](folder, counts, lambda n: NOISE[n * 997 :][: size_of(n)], compress)
    return sum(counts), sum(path.stat().st_size for path in folder.iterdir())


def check_epochs(source, sent, count, size, **options):
    """The first epoch also pays for opening the source."""
    with loader(source, **options) as data:
        for _ in range(2):
            order = flat(batches(data))
            assert sorted(order) == list(range(count)) != order
            print(f"{sum(sent) / size:.3f}", end=" ")
            assert 0.99 * size <= sum(sent) + 20_000 and sum(sent) <= MOST * size
            sent.clear()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("format", FORMATS)
def test_http(tmp_path, format, shape):
    count, size = written(tmp_path, format, shape, False)
    with FileServer(tmp_path) as server:
        check_epochs(FORMATS[format][0](f"{server.url}/"), server.sent, count, size)
    assert not [seen for seen in server.requests if seen.headers.get("Range", "").endswith("-")]


@pytest.mark.parametrize(
    ("format", "compress"), [("mds", "zstd"), ("mds", "br"), ("mds", "snappy"), ("tfrecord", "gz")]
)
def test_compressed(tmp_path, format, compress):
    count, size = written(tmp_path, format, "small records", compress)
    with FileServer(tmp_path) as server:
        check_epochs(FORMATS[format][0](f"{server.url}/"), server.sent, count, size)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_s3(tmp_path, s3, format, compress):
    count, size = written(tmp_path, format, "small records", compress)
    s3.upload(tmp_path.iterdir(), url := f"s3://downloads/{format}-{compress}")
    s3.sent.clear()
    check_epochs(FORMATS[format][0](url), s3.sent, count, size)


@pytest.mark.parametrize("format", FORMATS)
def test_a_server_that_ignores_ranges(tmp_path, format):
    count, size = written(tmp_path, format, "small files", False)
    with FileServer(tmp_path, ranges=False) as server:
        check_epochs(FORMATS[format][0](f"{server.url}/"), server.sent, count, size)


@pytest.mark.parametrize("format", FORMATS)
def test_remote_parts_resume_exactly_and_hold_each_record_once(tmp_path, format):
    count, _ = written(tmp_path, format, "photos", False)
    with FileServer(tmp_path) as server:
        source = FORMATS[format][0](f"{server.url}/")
        assert source.make_reader().spread().cut > 1
        whole = batches(loader(source))
        with loader(source) as first, loader(source) as second:
            before = batches(first, 5)
            second.load_state_dict(first.state_dict())
            assert before + batches(second) == whole
        reader = source.make_reader().for_epoch(Epoch(cut=97, streams=100))
        chunks = [chunk for part in range(2 * 97) for chunk in reader.chunks(part, None)]
        samples = [sample for chunk in chunks for sample in reader.load(chunk.records)]
        assert list(map(label_of, samples)) == list(range(count))
