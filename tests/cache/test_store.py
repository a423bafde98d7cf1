import errno
import multiprocessing
import os
import pickle
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import flash_data as fd
from flash_data.cache import storage as folders
from flash_data.cache import store
from tests.cache.support import Parts, Rows, assert_same, read, row
from tests.support.ranks import run_ranks

EXPECTED = [row(i) for i in range(40)]


def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return child


@pytest.mark.parametrize("make", [Rows, Parts])
@pytest.mark.parametrize("name", ["entries", "index", "manifest"])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
@pytest.mark.parametrize("while_open", [False, True])
def test_damage_costs_time_only_and_heals(tmp_path, make, name, harm, while_open):
    source = make().cache(tmp_path)
    list(source)
    if not while_open:
        del source
    [file] = tmp_path.glob(f"*/{name}*")
    data = bytearray(file.read_bytes())
    for at in random.Random(0).sample(range(len(data)), 12):
        data[at] ^= 0x10
    if harm == "remove":
        file.unlink()
    else:
        changed = file.stat().st_mtime_ns + 10**7
        file.write_bytes(data if harm == "flip" else data[: len(data) // 3 + 1])
        os.utime(file, ns=(changed, changed))
    assert_same(list(source if while_open else make().cache(tmp_path)), EXPECTED)
    source = None
    assert_same(list(make().cache(tmp_path)), EXPECTED)
    samples, figures = read(make().cache(tmp_path))
    assert figures == (40, 0)
    assert_same(samples, EXPECTED)


@pytest.mark.parametrize("make", [Rows, Parts])
@pytest.mark.parametrize("on_disk", [False, True])
def test_the_budget_holds(tmp_path, make, on_disk, caplog):
    source = make().cache(tmp_path if on_disk else None, max_bytes=8000)
    list(source)
    samples, (hits, misses) = read(source)
    assert_same(samples, EXPECTED)
    assert 5 < hits < 25
    assert hits + misses == 40
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*") if file.suffix != ".json") <= 8000
    assert caplog.text.count("size budget") == 1


def test_a_full_disk(tmp_path, monkeypatch, caplog):
    write = os.pwritev

    def limited(descriptor, parts, position):
        if position >= 13000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, [b"".join(parts)[: min(999, 13000 - position)]], position)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", limited)
        assert_same(list(Rows().cache(tmp_path)), EXPECTED)
    assert "No space left" in caplog.text
    samples, figures = read(Rows().cache(tmp_path))
    assert figures == (32, 8)
    assert_same(samples, EXPECTED)


def test_a_folder_that_cannot_be_made(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert_same(list(Rows().cache(tmp_path / "file" / "cache")), EXPECTED)
    assert "cannot be written" in caplog.text
    with pytest.raises(NotADirectoryError):
        Rows().cache(tmp_path / "file")
    with pytest.raises(ValueError, match="local folder"):
        Rows().cache("memory://cache")


def test_a_kill_in_the_middle_of_a_write(tmp_path):
    def job():
        source = Rows().cache(tmp_path)
        source.get_batch(range(10))

        def die(descriptor, parts, position):
            os.pwrite(descriptor, b"".join(parts)[:1001], position)
            os.kill(os.getpid(), signal.SIGKILL)

        store.write_at = die
        list(source)

    child = in_child(job)
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    for expected in ((10, 30), (40, 0)):
        samples, figures = read(Rows().cache(tmp_path))
        assert figures == expected
        assert_same(samples, EXPECTED)


def test_jobs_and_threads_on_one_folder_store_each_sample_once(tmp_path):
    def job():
        source = Rows(3000).cache(tmp_path)

        def work(seed):
            for indices in np.random.default_rng([seed, os.getpid()]).permutation(3000).reshape(-1, 50):
                assert [sample["x"][0] for sample in source.get_batch(indices)] == indices.tolist()

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, range(2)))

    children = [in_child(job) for _ in range(3)]
    for child in children:
        child.join(100)
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert next(tmp_path.glob("*/index*")).stat().st_size == 3000 * store.ROW_BYTES


def test_memory_is_shared_with_forked_workers_and_has_no_file():
    before = set(os.listdir("/dev/shm"))
    source = Rows().cache()
    in_child(lambda: list(source)).join(60)
    assert read(source)[1] == (40, 0)
    assert read(Rows().cache())[1] == (0, 40)
    assert not any("flash" in name for name in set(os.listdir("/dev/shm")) - before)


def test_memory_is_freed_with_its_source():
    def held():
        links = [path.resolve() for path in Path("/proc/self/fd").iterdir()]
        return sum("memfd:flash_data" in str(link) for link in links)

    import gc

    gc.collect()
    before, source = held(), Rows().cache()
    list(source)
    assert held() > before
    del source
    assert held() == before


def test_memory_is_shared_by_ranks_and_with_a_pickled_copy():
    warm = Rows().cache()
    list(warm)

    def rank(pickled):
        source = Rows().cache()
        source.get_batch(range(torch.distributed.get_rank(), 40, 2))
        torch.distributed.barrier()
        return read(source)[1], read(pickle.loads(pickled))[1]

    assert run_ranks(rank, 2, pickle.dumps(warm)) == [((40, 0), (40, 0))] * 2


def test_list_and_clear_touch_only_caches(tmp_path):
    running = Rows().map(dict).cache(tmp_path)
    list(running), list(Parts().cache(tmp_path))
    (tmp_path / ("0" * 32)).mkdir()
    found = {info.description: info for info in folders.list_caches(tmp_path)}
    assert {name: info.samples for name, info in found.items()} == {"Rows > dict": 40, "Parts": 40}
    assert folders.clear_caches(tmp_path, found["Parts"].key[:8]) == [found["Parts"]]
    assert len(folders.clear_caches(tmp_path)) == 1
    assert os.listdir(tmp_path) == ["0" * 32]
    assert_same(list(running), EXPECTED)


@pytest.mark.parametrize("budget", [-1, "10GB", float("inf"), float("nan")])
def test_a_budget_that_is_no_size_is_refused(tmp_path, budget):
    source = fd.as_source(range(4))
    for each in (source, fd.Mix([source, source])):
        with pytest.raises(ValueError, match="a number of bytes"):
            each.cache(max_bytes=budget)
    with pytest.raises(ValueError, match="shard_cache_bytes must be"):
        fd.WebDataset(tmp_path / "a.tar", shard_cache=tmp_path, shard_cache_bytes=budget)
