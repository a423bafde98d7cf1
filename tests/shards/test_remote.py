import base64
import collections
import gzip
import itertools
import logging
import multiprocessing
import os
import random
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

import flash_data as fd
from flash_data.io import remote, transfer
from tests.shards.test_paths import labels, wait_until
from tests.support.servers import FileServer
from tests.support.shards import write_shards

DATA = random.Random(0).randbytes(700_000)
BRACES = "shard-{000000..000002}.tar"


def padded(n):
    return {"cls": n, "bin": bytes([n]) * 60_000}


@pytest.fixture
def folder(tmp_path):
    """Three shards of 20 samples, each more than one chunk long, and a file of noise."""
    write_shards(tmp_path / "data", [20, 20, 20], padded)
    (tmp_path / "data" / "noise.bin").write_bytes(DATA)
    return tmp_path / "data"


def in_turn(*faults):
    waiting = iter(faults)
    return lambda request: next(waiting, None)


def rest_of(source):
    """The keys of the first shard, from a cursor at its 19th sample."""
    return [
        record[1]
        for chunk in source.make_reader().chunks(0, [18 * 61_952, 18, True])
        for record in chunk.records
    ]


def downloads():
    return [thread for thread in threading.enumerate() if thread.name == "flash_data-download"]


@pytest.fixture(params=["http", "http without ranges", "s3", "memory"])
def base(request, folder):
    if request.param == "s3":
        request.getfixturevalue("s3").upload(folder.iterdir(), "s3://bucket/data")
        yield "s3://bucket/data"
    elif request.param == "memory":
        fsspec.filesystem("memory").put(str(folder), "/data", recursive=True)
        yield "memory://data"
        fsspec.filesystem("memory").rm("/data", recursive=True)
    else:
        with FileServer(folder.parent, ranges=request.param == "http") as server:
            yield f"{server.url}/data"


def test_files_on_every_kind_of_storage(base):
    url = f"{base}/noise.bin"
    assert remote.read_bytes(url) == DATA and remote.read_bytes(url, 10) == DATA[:10]
    assert remote.exists(url) and not remote.exists(url + "x") and remote.stat(url).size == len(DATA)
    for offset in (1234, len(DATA)):
        with remote.open_stream(url, offset) as stream:
            assert stream.read() == DATA[offset:]
    with remote.open_seekable(url) as file:
        assert file.seek(-8, os.SEEK_END) == len(DATA) - 8 and file.read() == DATA[-8:]
        assert file.seek(100) == 100 and file.read(300_000) == DATA[100:300_100] and file.tell() == 300_100
    assert not downloads()


def test_shards_on_every_kind_of_storage(base):
    for urls in (base, f"{base}/", f"{base}/shard-*.tar", f"{base}/{BRACES}"):
        assert labels(fd.as_source(urls)) == list(range(60)), urls
    source = fd.WebDataset(base)
    assert rest_of(source) == ["000018", "000019"]
    assert base.startswith("http") or all(shard.size for shard in source.make_reader().shards())
    with pytest.raises(fd.DataError, match="no file matches"):
        fd.WebDataset(f"{base}/train-*.tar")
    with pytest.raises(fd.DataError, match=rf"{base}/gone\.tar: .*404"):
        list(fd.WebDataset(f"{base}/gone.tar"))


def test_reading_after_a_fork(base):
    source = fd.WebDataset(f"{base}/{BRACES}")
    with remote.open_seekable(f"{base}/noise.bin") as file:
        assert len(labels(source)) == 60

        def child():
            assert labels(source) == list(range(60)) and file.read() == DATA

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        process.kill()
    assert process.exitcode == 0


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_faults_cost_no_sample(folder, protocol, ranges):
    gzipped = folder / "shard-000001.tar"
    gzipped.write_bytes(gzip.compress(gzipped.read_bytes(), 0))
    faults = [503, ("drop", 70_001), 500, ("stall", 90_000), ("stall", None), 429, ("drop", 0), None]
    turns = collections.defaultdict(lambda: in_turn(*faults))
    with FileServer(folder.parent, ranges=ranges, fault=lambda seen: turns[seen.path](seen)) as server:
        # To a client that only fetches objects, a file server is an S3 endpoint.
        options = {"timeout": 0.15, **({"endpoint_url": server.url} if protocol == "s3" else {})}
        base = "s3:/" if protocol == "s3" else server.url
        samples = list(fd.WebDataset(f"{base}/data/shard-{{000000..000001}}.tar", storage_options=options))
    assert [{"cls": s["cls"], "bin": s["bin"]} for s in samples] == [padded(n) for n in range(40)]
    assert any(seen.headers.get("Range") for seen in server.requests)


def test_retries_are_bounded_unless_there_is_progress(folder):
    with FileServer(folder, fault=lambda seen: ("drop", 50_000)) as server:
        assert remote.read_bytes(f"{server.url}/noise.bin", options={"retries": 1}) == DATA
        assert [seen.headers.get("Range") for seen in server.requests[:2]] == [None, "bytes=50000-699999"]
        server.fault, server.requests = lambda seen: 503, []
        with pytest.raises(fd.DataError, match=r"noise\.bin: gave up after 11 tries.*503"):
            remote.read_bytes(f"{server.url}/noise.bin")
        assert len(server.requests) in (10, 11)  # one may go to a pooled connection that is just closing


@pytest.mark.parametrize("status", [403, 404])
@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_refusals_fail_at_once(folder, protocol, status):
    with FileServer(folder, fault=lambda seen: status) as server:
        url = "s3://bucket/a.tar" if protocol == "s3" else f"{server.url}/a.tar"
        options = {"endpoint_url": server.url} if protocol == "s3" else None
        with pytest.raises(fd.DataError, match=f"{url}: .*{status}"):
            list(fd.WebDataset(url, storage_options=options))
    assert len(server.requests) == 1


def test_a_file_that_changes_between_tries(folder):
    def fault(seen):
        if "Range" in seen.headers:
            (folder / "noise.bin").write_bytes(DATA[::-1])
            os.utime(folder / "noise.bin", (1, 1))
        return ("drop", 1000)

    with FileServer(folder, fault=fault) as server, pytest.raises(fd.DataError, match="changed while"):
        remote.read_bytes(f"{server.url}/noise.bin")


@pytest.mark.parametrize("fault", [403, 503, ("drop", 0)])
def test_credentials_are_sent_but_never_shown(folder, caplog, fault):
    caplog.set_level(logging.DEBUG)
    with FileServer(folder) as server:
        url = server.url.replace("//", "//me:hunter2@") + "/shard-000000.tar?X-Amz-Signature=" + "hunter3"
        source = fd.WebDataset(url)
        shown = [
            repr(source),
            source.make_reader().shards(),
            source.make_reader().fingerprint(),
            source.make_reader().cache_key(),
            list(source)[:1],
        ]
        assert (
            server.requests[-1].headers["Authorization"]
            == "Basic " + base64.b64encode(b"me:hunter2").decode()
        )
        assert server.requests[-1].path.endswith("hunter3")
        renewed = fd.WebDataset(url.replace("hunter3", "other"))
        assert (renewed.make_reader().fingerprint(), renewed.make_reader().cache_key()) == tuple(shown[2:4])
        server.fault = lambda seen: fault
        with pytest.raises(fd.DataError, match=r"shard-000000\.tar") as raised:
            list(source)
    assert raised.value.__context__ is None and raised.value.__cause__ is None
    assert "hunter" not in str([shown, caplog.text, traceback.format_exception(raised.value)])


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://KEY:se/cr+et@bucket/a.tar", "s3://bucket/a.tar"),
        ("https://me:p@ss@host:8443/a@b.tar?sig=x", "https://host:8443/a@b.tar"),
        ("https://host:8443/a@b.tar", "https://host:8443/a@b.tar"),
        ("https://me:p?s#s@host/a.tar", "https://host/a.tar"),
        ("simplecache::ftp://me:pw@host/a.tar", "simplecache::ftp://host/a.tar"),
        ("pipe:curl -H 'Authorization: x' 'https://u:p@host/a-01.tar?t=x'", "pipe:curl ... a-01.tar"),
        ("pipe:KEY=x fetch 7", "pipe:sh ..."),
        ("/data/what?.tar", "/data/what?.tar"),
    ],
)
def test_redact(url, shown):
    assert remote.redact(url) == shown


def test_headers_do_not_follow_a_redirect_to_another_host(folder):
    with FileServer(folder) as other, FileServer(folder) as server:
        server.fault = in_turn(("redirect", "/moved"), ("redirect", f"{other.url}/noise.bin"))
        options = {"headers": {"Authorization": "Bearer x"}}
        assert remote.read_bytes(f"{server.url}/a", 10, options=options) == DATA[:10]
    assert [seen.headers.get("Authorization") for seen in server.requests + other.requests] == [
        "Bearer x"
    ] * 2 + [None]
    assert other.requests[0].headers["Range"] == "bytes=0-9"


def test_a_download_starts_at_once_and_keeps_within_its_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "READ_AHEAD_BYTES", 100_000)
    (tmp_path / "big").write_bytes(bytes(4 << 20))
    with FileServer(tmp_path) as server, remote.open_stream(f"{server.url}/big") as stream:
        wait_until(lambda: stream.raw._held >= 100_000)
        assert stream.raw._download.position < 100_000 + (1 << 20)
        assert len(stream.read()) == 4 << 20


@pytest.mark.parametrize("stall", [None, 1_150_000])
def test_closing_frees_a_stalled_read_and_other_readers_go_on(folder, stall):
    with FileServer(folder, fault=in_turn(("stall", stall))) as server, ThreadPoolExecutor(1) as pool:
        source = fd.WebDataset(f"{server.url}/shard-000000.tar", storage_options={"timeout": 200})
        chunks = source.make_reader().chunks(0, None)
        blocked = pool.submit(list, itertools.takewhile(lambda chunk: chunk.records, chunks))
        wait_until(lambda: server.requests)
        time.sleep(0.2)  # to reach the stall
        source.make_reader().close()
        records = [record for chunk in blocked.result(30) for record in chunk.records]
        assert len(records) < 20 and not downloads()
        records += [record for chunk in chunks for record in chunk.records]
    assert [record[1] for record in records] == [f"{n:06d}" for n in range(20)]


def test_ten_thousand_shards_start_after_a_few(tmp_path):
    (first,) = write_shards(tmp_path, [300])
    for n in range(1, 10_000):
        os.link(first, tmp_path / f"shard-{n:06d}.tar")
    with FileServer(tmp_path) as server:
        source = fd.as_source(f"{server.url}/shard-{{000000..009999}}.tar")
        assert not server.opened() - {"/shard-000000.tar"}
        loader = fd.Loader(source, 32, num_workers=0)
        assert len(next(iter(loader))["cls"]) == 32
        loader.close()
    assert len(server.opened()) <= 65 and not downloads()


def copies(cache):
    return {path: path.stat().st_size for path in Path(cache).glob("v1-*")}


def fetched(server):
    """Without the look for class names in the first shard's head."""
    gets = [seen for seen in server.requests if seen.method == "GET" and ".tar" in seen.path]
    return sum(seen.headers.get("Range") != "bytes=0-1023" for seen in gets)


def test_the_shard_cache_spares_downloads_but_never_serves_old_data(folder, tmp_path):
    with FileServer(folder, fault=in_turn(("drop", 5000))) as server:
        source = fd.WebDataset(f"{server.url}/{BRACES}?token=a", shard_cache=tmp_path / "cache")
        assert labels(source) == list(range(60)) and len(copies(tmp_path / "cache")) == 3
        source = fd.WebDataset(f"{server.url}/{BRACES}?token=b", shard_cache=tmp_path / "cache")
        assert source.classes is None  # which takes a look at the first shard's start
        server.requests.clear()
        assert rest_of(source) == ["000018", "000019"]
        assert labels(source) == list(range(60)) and fetched(server) == 0
        write_shards(folder, [20], lambda n: padded(n + 100))
        assert labels(source) == [*range(100, 120), *range(20, 60)] and fetched(server) == 1
        os.truncate(next(iter(copies(tmp_path / "cache"))), 1000)
        assert len(labels(source)) == 60 and fetched(server) == 2 and len(copies(tmp_path / "cache")) == 3


def test_the_shard_cache_keeps_its_limit_between_processes(folder, tmp_path):
    cache, size = tmp_path / "cache", (folder / "shard-000000.tar").stat().st_size
    cache.mkdir()
    (cache / "mine.txt").write_text("not the cache's")
    (cache / f"v1-{'0' * 32}-{'0' * 16}.part").write_bytes(bytes(size))  # left by a killed process

    def rank(number):
        for shard in itertools.islice(itertools.cycle(range(3)), number, number + 9):
            url = f"{server.url}/shard-{shard:06d}.tar"
            source = fd.WebDataset(url, shard_cache=cache, shard_cache_bytes=2 * size)
            assert [s["bin"] for s in source] == [padded(20 * shard + n)["bin"] for n in range(20)]
            with source._settings.cache._locked():
                assert sum(found.st_size for _, found in source._settings.cache._files()) <= 2 * size

    with FileServer(folder) as server:
        ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(n,)) for n in range(3)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(60)
            process.kill()
    assert [process.exitcode for process in ranks] == [0, 0, 0]
    assert [path.suffix for path in copies(cache)] == [".shard"] * 2 and (cache / "mine.txt").exists()


def test_the_shard_cache_gives_way(folder, tmp_path, caplog):
    with FileServer(folder) as server:
        url = f"{server.url}/{BRACES}"
        assert len(labels(fd.WebDataset(url, shard_cache=tmp_path / "small", shard_cache_bytes=1000))) == 60
        assert len(labels(fd.WebDataset(url, shard_cache=folder / "noise.bin" / "cache"))) == 60
        server.fault = lambda seen: ("stall", 1_150_000)
        chunks = fd.WebDataset(url, shard_cache=tmp_path / "left").make_reader().chunks(0, None)
        assert next(chunks).records and copies(tmp_path / "left")
        chunks.close()
        server.fault = None
        server.requests.clear()
        assert labels(fd.WebDataset(url, shard_cache=tmp_path / "left")) == list(range(60))
    assert (
        not next(seen for seen in server.requests if seen.method == "GET")
        .headers["Range"]
        .startswith("bytes=0")
    )
    assert not copies(tmp_path / "small") and {path.suffix for path in copies(tmp_path / "left")} == {
        ".shard"
    }
    assert caplog.text.count("Cannot write to the shard cache") == 1


def test_the_shard_cache_on_s3(folder, tmp_path, s3):
    s3.upload(folder.iterdir(), "s3://cached")
    source = fd.WebDataset(f"s3://cached/{BRACES}", shard_cache=tmp_path / "cache")
    assert labels(source) == list(range(60))
    for copy in copies(tmp_path / "cache"):  # marked, to tell the copies from the originals
        copy.write_bytes(copy.read_bytes().replace(bytes([59]) * 60_000, b"c" * 60_000))
    s3.upload(write_shards(folder, [20], lambda n: padded(n + 100)), "s3://cached")
    samples = list(source)
    assert samples[0]["cls"] == 100 and samples[-1]["bin"] == b"c" * 60_000
