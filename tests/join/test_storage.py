"""How often a side is read, from where, and that an edit of it is followed."""

import os
from http.server import BaseHTTPRequestHandler

import pytest

import flash_data as fd
from flash_data.sources.join import sides
from tests.join.support import epoch, keys_by_stem, loader, pairs, tars, write_sides
from tests.support.servers import FileServer, s3_server

PROCESSES = {"executor": "process", "num_workers": 2}
THREADS = {"executor": "thread", "num_workers": 2}


def cut_tars(folder):
    source, keys = tars(folder, [24] * 3, lambda n: {"bin": bytes(30_000)})
    assert source.make_reader().spread().cut["parts"] > 3
    return source, keys


@pytest.mark.parametrize("options", [THREADS, PROCESSES])
@pytest.mark.parametrize("format", ["jsonl.gz", "parquet", "tar"])
def test_each_file_is_downloaded_once_for_all_parts_and_workers(tmp_path, format, options):
    source, keys = cut_tars(tmp_path)
    _, captions = write_sides(tmp_path / "side", format, keys, True)
    with FileServer(tmp_path / "side") as server:
        joined = source.join(f"{server.url}/{{stem}}.{format}")
        assert server.opened(format) == {f"/shard-000000.{format}"}
        server.sent.clear()
        with loader(joined, **options) as batches:
            assert dict(pairs(batches)) == dict(pairs(batches)) == captions
    later = sorted((tmp_path / "side").iterdir())[1:]
    assert 1 <= sum(server.sent) / sum(map(os.path.getsize, later)) < 1.05


def test_files_beyond_the_bound_are_dropped_and_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(sides, "KEPT_BYTES", 10_000)
    source, keys = cut_tars(tmp_path)
    side, captions = write_sides(tmp_path / "side", "jsonl", keys, True)
    joined = source.join(side)
    assert dict(epoch(joined)) == captions
    assert len(joined.make_reader().side._kept) == 1


@pytest.mark.parametrize("per_shard", [True, False])
@pytest.mark.parametrize("how", ["threads", "processes", "memory", "disk", "named", "inner", "mix", "http"])
def test_an_edit_shows_in_the_next_epoch(tmp_path, per_shard, how):
    source, keys = tars(tmp_path)
    side, captions = write_sides(tmp_path / "side", "jsonl", keys, per_shard)
    options = {
        "threads": {**THREADS, "task": None},  # with code of the user's, threads do not work ahead
        "processes": PROCESSES,
        "memory": {"cache": "memory", **PROCESSES},
        "disk": {"cache": tmp_path / "cache"},
        "named": {"cache": tmp_path / "cache", "cache_key": "v1"},
        "http": {"cache": "memory"},
    }.get(how, {})
    with FileServer(tmp_path) as server:
        side = side.replace(str(tmp_path), server.url) if how == "http" else side
        joined = source.join(side)
        joined = (
            fd.Mix([joined], [1]).cache() if how == "mix" else joined.cache() if how == "inner" else joined
        )
        with loader(joined, **options) as batches:
            for _ in range(2):
                assert dict(pairs(batches)) == captions
            if how in ("threads", "processes"):
                assert batches._engine.resources.next_epoch is not None
            # Only the last shard's rows change, and its file keeps its size.
            path = tmp_path / "side" / ("shard-000002.jsonl" if per_shard else "all.jsonl")
            path.write_text(path.read_text().replace("caption 29", "edition 29"))
            captions["000029"] = "edition 29"
            assert dict(pairs(batches)) == captions


@pytest.mark.parametrize("per_shard", [True, False])
def test_a_cache_on_disk_is_kept_until_the_side_changes(tmp_path, per_shard):
    source, keys = tars(tmp_path)
    side, captions = write_sides(tmp_path / "side", "parquet", keys, per_shard, lambda n: n % 2)

    def run(missing="drop"):
        with loader(source.join(side, missing=missing), cache=tmp_path / "cache") as batches:
            return dict(pairs(batches)), batches._engine.figures["cache_misses"]

    assert [run(), run()] == [(captions, 15), (captions, 0)]
    assert len(run("none")[0]) == 30
    _, captions = write_sides(tmp_path / "side", "parquet", keys, per_shard, lambda n: n % 3, "edition")
    assert run() == (captions, 20)


@pytest.mark.parametrize("per_shard", [True, False])
def test_a_server_that_tells_no_version_is_read_in_every_epoch(tmp_path, per_shard, monkeypatch):
    send = BaseHTTPRequestHandler.send_header
    monkeypatch.setattr(
        BaseHTTPRequestHandler, "send_header", lambda to, name, value: name == "ETag" or send(to, name, value)
    )
    source, keys = tars(tmp_path)
    side, captions = write_sides(tmp_path, "jsonl", keys, per_shard)
    with FileServer(tmp_path) as server:
        joined = source.join(side.replace(str(tmp_path), server.url))
        with pytest.raises(ValueError, match="no ETag"):
            epoch(joined, cache=tmp_path / "cache")
        with loader(joined, cache="memory") as batches:
            assert dict(pairs(batches)) == captions
            _, captions = write_sides(tmp_path, "jsonl", keys, per_shard, word="edition")
            assert dict(pairs(batches)) == captions


def test_an_indexed_sources_kept_workers_follow_the_side(tmp_path):
    keys = keys_by_stem()
    source = fd.as_source([{"__key__": key} for some in keys.values() for key in some])
    side, captions = write_sides(tmp_path, "arrow", keys, False)
    with loader(source.join(fd.Table(side)), **PROCESSES) as batches:
        assert dict(pairs(batches)) == captions
        _, captions = write_sides(tmp_path, "arrow", keys, False, word="edition")
        assert dict(pairs(batches)) == captions


@pytest.mark.parametrize("per_shard", [True, False])
def test_credentials_go_only_to_the_sources_server(tmp_path, per_shard):
    _, keys = tars(tmp_path)
    side, captions = write_sides(tmp_path / "side", "parquet", keys, per_shard)

    def private(seen):
        return None if seen.headers.get("Authorization") == "Bearer secret" else 401

    with FileServer(tmp_path, fault=private) as own, FileServer(tmp_path) as other:
        options = {"headers": {"Authorization": "Bearer secret"}}
        source = fd.WebDataset(f"{own.url}/shards/shard-{{000000..000002}}.tar", storage_options=options)
        for server in (own, other):
            assert dict(epoch(source.join(side.replace(str(tmp_path), server.url)))) == captions
    assert other.requests and not any("Authorization" in seen.headers for seen in other.requests)


def test_s3(tmp_path):
    source, keys = tars(tmp_path)
    _, captions = write_sides(tmp_path / "side", "parquet", keys, True)
    with s3_server() as s3:
        s3.upload(source.shards(), "s3://photos")
        s3.upload((tmp_path / "side").iterdir(), "s3://captions")
        remote = fd.WebDataset("s3://photos/*.tar", storage_options=s3.options)
        for side in ("s3://captions/{stem}.parquet", "s3://captions/*.parquet"):
            assert dict(epoch(remote.join(side))) == captions
