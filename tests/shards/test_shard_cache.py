"""The shard cache changes no order, serves nothing stale, and is private."""

import email.utils
import os
import time

import pytest

import flash_data as fd
from tests.support import servers
from tests.support.servers import FileServer
from tests.support.shards import write_shards


def labels(samples):
    return [sample["cls"] for sample in samples]


def epoch(url, **options):
    source = fd.WebDataset(url, **options)
    with fd.Loader(source, 16, task=labels, num_workers=0, window_bytes=2 << 20) as loader:
        return list(loader)


@pytest.mark.parametrize("data", ["small", "large"])
def test_sorted_shards_are_mixed_alike_with_no_cache_a_cold_one_and_a_warm_one(tmp_path, request, data):
    if data == "large":
        request.getfixturevalue("large")
    paths = write_shards(tmp_path / "data", [200, 200], lambda n: {"cls": n // 40, "bin": bytes(30_000)})
    with FileServer(tmp_path / "data") as server:
        url = f"{server.url}/shard-00000{{0,1}}.tar"
        plain = epoch(url)
        assert sum(len(set(batch)) for batch in plain) / len(plain) > 7
        server.sent.clear()
        assert epoch(url, shard_cache=tmp_path / "cache") == plain
        cold = sum(server.sent)
        server.sent.clear()
        assert epoch(url, shard_cache=tmp_path / "cache") == plain
        assert sum(server.sent) <= 2 * (64 << 10) + 1024 < cold < 1.15 * sum(map(os.path.getsize, paths))
    copies = sorted(path.read_bytes() for path in (tmp_path / "cache").glob("*.shard"))
    assert copies == sorted((tmp_path / "data" / os.path.basename(path)).read_bytes() for path in paths)


@pytest.mark.parametrize("cached", [False, True])
def test_lanes_that_start_together_ask_for_no_range_twice(tmp_path, large, cached):
    write_shards(tmp_path / "data", [200, 200], lambda n: {"cls": n // 40, "bin": bytes(30_000)})
    with FileServer(tmp_path / "data", delay=0.02) as server:
        epoch(f"{server.url}/shard-00000{{0,1}}.tar", shard_cache=tmp_path / "cache" if cached else None)
    asked = [(seen.path, seen.headers.get("Range")) for seen in server.requests if seen.method == "GET"]
    assert len(asked) == len(set(asked)) > 2


@pytest.mark.parametrize("version", ["ETag", "Last-Modified", None])
def test_a_shard_that_is_replaced_at_once_and_keeps_its_size_is_not_served(tmp_path, monkeypatch, version):
    send_header = servers._Handler.send_header

    def with_version(self, name, value):
        if name == "ETag" and version == "Last-Modified":
            send_header(self, version, email.utils.formatdate(os.path.getmtime(path), usegmt=True))
        elif name != "ETag" or version:
            send_header(self, name, value)

    monkeypatch.setattr(servers._Handler, "send_header", with_version)
    with FileServer(tmp_path) as server:
        for label in (1, 2):
            (path,) = write_shards(tmp_path, [3], lambda n, label=label: {"cls": label})
            os.utime(path, (time.time(), time.time()))
            url = f"{server.url}/shard-000000.tar"
            assert labels(fd.WebDataset(url, shard_cache=tmp_path / "cache")) == [label] * 3
        if version is None:
            with pytest.raises(ValueError, match=r"no ETag or time.*cache_key="):
                list(fd.WebDataset(url).cache(tmp_path / "samples"))
    assert len(list(tmp_path.glob("cache/*.shard"))) == bool(version)


def test_a_cache_of_a_commands_samples_needs_a_name(tmp_path):
    source = fd.WebDataset(f"pipe:cat {write_shards(tmp_path, [3])[0]}")
    with pytest.raises(ValueError, match=r"a command's output.*key="):
        list(source.cache(tmp_path / "samples"))
    assert labels(source.cache(tmp_path / "samples", key="v1")) == labels(source.cache()) == [0, 1, 2]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_copies_are_private_and_hold_no_secret(tmp_path):
    write_shards(tmp_path, [3])
    with FileServer(tmp_path) as server:
        url = server.url.replace("//", "//me:hunter2@") + "/shard-000000.tar?sig=hunter2&other=hunter2"
        assert labels(fd.WebDataset(url, shard_cache=tmp_path / "cache")) == [0, 1, 2]
    files = list((tmp_path / "cache").iterdir())
    assert len(files) == 2 and not any(path.stat().st_mode & 0o077 for path in (tmp_path / "cache", *files))
    assert not any("hunter2" in path.name or b"hunter2" in path.read_bytes() for path in files)
