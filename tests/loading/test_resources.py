"""Descriptors follow the window, and a mapped file may change without harm."""

import contextlib
import faulthandler
import multiprocessing
import os
import resource
import shutil
import signal
import socket

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import flash_data as fd
from flash_data.io import local
from flash_data.loading.loader import engine_of
from tests.support.servers import FileServer
from tests.support.shards import write_shards


def in_children(*functions):
    def run(function):
        faulthandler.register(signal.SIGTERM, file=2, chain=True)
        function()

    children = [multiprocessing.get_context("fork").Process(target=run, args=[each]) for each in functions]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
        child.terminate()  # it prints where its threads stand
        child.join(5)
        child.kill()
    assert [child.exitcode for child in children] == [0] * len(children)


@pytest.mark.parametrize(
    ("kind", "weighted"),
    [
        ("tar", False),
        ("disk cache", False),
        *((kind, True) for kind in ("gzip", "http", "parquet", "memory cache")),
    ],
)
def test_two_hundred_sources_under_a_limit_of_256_files(tmp_path, kind, weighted):
    fields = lambda n: {"cls": n, "bin": bytes(30_000 * (kind == "http"))}  # noqa: E731
    paths = write_shards(tmp_path, [6] * 400, fields, compression="gz" * (kind == "gzip"))
    for number in range(400 if kind == "parquet" else 0):
        paths[number] = str(tmp_path / f"{number}.parquet")
        pq.write_table(pa.table({"cls": range(6 * number, 6 * number + 6)}), paths[number], row_group_size=2)

    def run():
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 150,) * 2)
        urls = [path.replace(str(tmp_path), server.url) for path in paths] if server else paths
        make = (lambda files: fd.Table(files, stream=True)) if kind == "parquet" else fd.WebDataset
        mix = fd.Mix([make(urls[n : n + 2]) for n in range(0, 400, 2)], [1] * 200 if weighted else None)
        cache = {"memory cache": "memory", "disk cache": tmp_path / "cache"}.get(kind)
        loader = fd.Loader(mix, 64, num_workers=0, cache=cache, window_bytes=8 << 20)
        for _ in range(1 + bool(cache)):
            misses = engine_of(loader).figures["cache_misses"]
            assert {n for batch in loader for n in batch["cls"].tolist()} == set(range(2400))
        assert engine_of(loader).figures["cache_misses"] == misses

    with FileServer(tmp_path) if kind == "http" else contextlib.nullcontext() as server:
        in_children(run)


class Rows(fd.IndexedSource):
    def __len__(self):
        return 1500

    def __getitem__(self, index):
        return {"x": np.full(512, index, np.int32)}


def test_hosts_whose_locks_do_not_reach_each_other_share_a_cache(tmp_path):
    together = multiprocessing.get_context("fork").Barrier(2, timeout=60)

    def epochs(name, count, **ranks):
        import fcntl

        fcntl.flock, socket.gethostname = lambda *_: None, lambda: name
        loader = fd.Loader(Rows(), 8, num_workers=0, train=False, cache=tmp_path, cache_key="k", **ranks)
        expected = [batch["x"] for batch in fd.Loader(Rows(), 8, num_workers=0, train=False, **ranks)]
        for _ in range(count):
            if ranks:
                together.wait()
            assert all((batch["x"] == x).all() for batch, x in zip(loader, expected, strict=True))
        assert ranks or not engine_of(loader).figures["cache_misses"]

    in_children(*(lambda rank=rank: epochs(f"host {rank}", 3, rank=rank, world_size=2) for rank in (0, 1)))
    in_children(lambda: epochs("a third host", 1))


@pytest.mark.parametrize("kind", ["pack", "beton", "arrow", "streamed arrow", "streamed parquet"])
@pytest.mark.parametrize("change", ["cut", "rewritten"])
def test_a_file_that_changes_in_mid_epoch_is_named(tmp_path, kind, change):
    path = tmp_path / f"data.{kind.split()[-1]}"
    table = pa.table({"x": [os.urandom(2000) for _ in range(1500)]})
    if kind in ("pack", "beton"):
        fd.pack.DatasetWriter(path, progress=False, num_workers=0).from_indexed_dataset(Rows())
    elif "parquet" in kind:
        pq.write_table(table, path, row_group_size=50)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 50)
    file = next(path.glob("*.arrow")) if kind == "pack" else path

    def run():
        source = fd.Table(path, stream=True) if "streamed" in kind else path
        with pytest.raises(fd.DataError, match=rf"{file.name}.*changed while"):
            for step, _ in enumerate(fd.Loader(source, 10, num_workers=2, shuffle_window=40)):
                if step == 3 and change == "cut":
                    os.truncate(file, 4096)
                elif step == 3:
                    shutil.copy(shutil.copy(file, tmp_path / "copy"), file)

    in_children(run)


def test_a_file_cut_between_the_check_and_the_read_is_refused(tmp_path):
    if local._guard is None:
        pytest.skip("the C extension is not built")
    (tmp_path / "a").write_bytes(b"x" * 100_000)

    def run():
        with open(tmp_path / "a", "r+b") as file:
            mapped = local.map_file(file.fileno(), 100_000)
            file.truncate(10)
        with pytest.raises(fd.DataError, match="was cut"), local.whole_mappings():
            mapped.sum()

    in_children(run)


def test_no_worker_is_left_when_a_later_one_cannot_be_started(monkeypatch):
    forks = [os.fork]

    def fork():
        if not forks:
            raise OSError("Cannot allocate memory")
        return forks.pop()()

    before = set(multiprocessing.active_children())
    monkeypatch.setattr(os, "fork", fork)
    with pytest.raises(OSError, match="Cannot allocate"):
        list(fd.Loader(list(range(8)), 2, num_workers=2, executor="process"))
    assert set(multiprocessing.active_children()) <= before
