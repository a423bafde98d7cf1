"""Chained fsspec URLs, and file systems that work as those of the clouds do."""

import multiprocessing
import os
import shutil
import tarfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from PIL import Image

import flash_data as fd
from tests.foreign.support import label_of, write_mds, write_tfrecord
from tests.support.servers import FileServer
from tests.support.shards import write_shards

ALL = list(range(24))
CHAINS = {
    "zip": "zip://{path}::{top}/data.zip",
    "tar": "tar://{path}::file://{top}/data.tar",
    "cached memory": "simplecache::memory://chained/{path}",
    "zip over http": "zip://{path}::{http}/data.zip",
    "cached zip over http": "zip://{path}::simplecache::{http}/data.zip",
    "cached member": "simplecache::tar://{path}::{top}/data.tar",
}


def number_of(sample):
    return int(sample["cls"] if "cls" in sample else label_of(sample))


class Numbers(fd.Task):
    def prepare(self, sample):
        return number_of(sample)


def numbers(samples):
    return list(map(number_of, samples))


def shuffled(source, **options):
    with fd.Loader(source, 4, task=Numbers(), **{"num_workers": 0} | options) as loader:
        return sorted(number for batch in loader for number in batch.tolist())


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    top = tmp_path_factory.mktemp("me@home")
    data = top / "data"
    write_shards(data / "shards", [6] * 4, lambda n: {"cls": n, "bin": bytes([n]) * 30_000})
    write_mds(data / "mds", [10, 14])
    write_tfrecord(data / "tfrecord", [10, 14])
    (data / "tables").mkdir()
    for part in range(2):
        pq.write_table(pa.table({"cls": ALL[12 * part :][:12]}), data / f"tables/{part}.parquet")
    for n in ALL:
        (data / f"photos/{n:02}").mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(data / f"photos/{n:02}/a@{n}.png")
    fd.pack.DatasetWriter(data / "a.pack", num_workers=0, progress=False).from_source(
        [{"cls": n} for n in ALL]
    )
    shutil.make_archive(str(data), "zip", data)
    with tarfile.open(top / "data.tar", "w") as tar:
        for folder in data.iterdir():
            tar.add(folder, folder.name)
    fsspec.filesystem("memory").put(str(data), "/chained", recursive=True)
    with FileServer(top) as server:
        yield {"top": top, "http": server.url}
    fsspec.filesystem("memory").rm("/chained", recursive=True)


@pytest.mark.parametrize("chain", CHAINS)
def test_every_kind_of_source_opens_through_a_chain(places, chain):
    for path in (
        "shards",
        "shards/",
        "shards/*.tar",
        "sh*/shard-00000[0-3].tar",
        "shards/shard-{000000..000003}.tar",
        "mds",
        "mds/index.json",
        "m*/index.json",
        "tfrecord",
        "tfrecord/train-*",
        "tables",
        "tables/{0,1}.parquet",
        "photos",
        "a.pack",
    ):
        assert shuffled(fd.as_source(CHAINS[chain].format(path=path, **places))) == ALL, path
    with pytest.raises(fd.DataError, match=r"gone\.tar.*not found"):
        list(fd.WebDataset(CHAINS[chain].format(path="gone.tar", **places)))


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_the_top_of_an_archive_and_one_that_is_replaced(tmp_path, kind):
    keys = set()
    for first in (10, 50):
        for path in write_shards(tmp_path / "data", [2, 2], lambda n, first=first: {"cls": first + n}):
            os.utime(path, (1e9, 1e9))
        archive = shutil.make_archive(str(tmp_path / "data"), kind, tmp_path / "data")
        os.utime(archive, (first, first))
        for url in (f"{kind}::{archive}", f"{kind}://::{archive}", f"{kind}://*.tar::{archive}"):
            source = fd.as_source(url)
            assert numbers(source) == list(range(first, first + 4))
        keys.add(repr(source.make_reader().cache_key()))
    assert len(keys) == 2
    one, other = (fd.WebDataset(f"{kind}://shard-00000{n}.tar::{archive}").make_reader() for n in (0, 1))
    assert one.fingerprint() != other.fingerprint()


@pytest.mark.parametrize("chain", ["zip", "tar"])
def test_processes_do_not_share_a_position_in_an_archive(places, chain):
    source = fd.as_source(CHAINS[chain].format(path="shards", **places))

    def read():
        assert [sample["bin"] for sample in source] == [bytes([n]) * 30_000 for n in ALL]

    read()
    children = [multiprocessing.get_context("fork").Process(target=read) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
        child.kill()
    assert [child.exitcode for child in children] == [0] * 3


def test_options_reach_the_link_that_they_name(places, s3):
    s3.upload([places["top"] / "data.zip"], "s3://chained")
    options = {"s3": s3.options, "timeout": 5}
    assert numbers(fd.MDS("zip://mds::s3://chained/data.zip", storage_options=options)) == ALL


def test_a_damaged_archive_is_named_at_once(tmp_path):
    (tmp_path / "a").write_bytes(b"words" * 1000)
    for kind in ("zip", "tar"):
        with pytest.raises(fd.DataError, match="the archive is damaged"):
            fd.as_source(f"{kind}://*.tar::{tmp_path}/a")


class Cloud(AbstractFileSystem):
    """Local files behind fsspec's buffered file, on which gcsfs, adlfs and the Hub's client are built."""

    protocol, fetched = "cloud", []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            with open(self.path, "rb") as file:
                file.seek(start)
                data = file.read(end - start)
            self.fs.fetched.append(len(data))
            return data

    def ls(self, path, detail=True, **_):
        return fsspec.filesystem("file").ls(self._strip_protocol(path), detail=True)

    def _open(self, path, mode="rb", block_size=None, **_):
        return self.File(self, path, mode, block_size)


@pytest.mark.parametrize("write", [write_mds, write_tfrecord, None])
def test_what_is_fetched_at_once_follows_window_bytes(tmp_path, write):
    fsspec.register_implementation("cloud", Cloud, clobber=True)
    if write is None:
        write_shards(tmp_path, [400] * 2, lambda n: {"cls": n, "bin": bytes(10_000)})
    else:
        write(tmp_path, [400] * 2, lambda n: bytes(10_000))
    size, largest = sum(path.stat().st_size for path in tmp_path.iterdir()), []
    for window_bytes in (1 << 20, 64 << 20):
        Cloud.fetched.clear()
        assert shuffled(fd.as_source(f"cloud://{tmp_path}"), window_bytes=window_bytes) == list(range(800))
        assert write is None or sum(Cloud.fetched) <= 1.15 * size
        largest.append(max(Cloud.fetched))
    assert largest[0] <= 600_000 < largest[1]
