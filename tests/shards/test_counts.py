import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import flash_data as fd
from flash_data.sources.shards import counts as shard_counts
from flash_data.sources.shards.counts import INDEX_NAME
from tests.support.servers import FileServer
from tests.support.shards import write_shards

COUNTS = [3, 0, 9]
SIZES = {f"shard-{n:06d}.tar": count for n, count in enumerate(COUNTS)}
BRACES = "shard-{000000..000002}.tar"


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Shards that count as too large for a quick look."""
    monkeypatch.setattr(shard_counts, "QUICK_LOOK_BYTES", 0)
    write_shards(tmp_path, COUNTS)
    return tmp_path


def count(urls, **options):
    return fd.WebDataset(urls, **options).make_reader().count()


def test_small_local_sets_are_counted_whatever_an_index_says(tmp_path):
    paths = write_shards(tmp_path, COUNTS)
    (tmp_path / "sizes.json").write_text(json.dumps(dict.fromkeys(SIZES, 1)))
    assert count(tmp_path) == 12 and count(tmp_path, length=50) == 50 and count(paths * 2) == 24
    assert count(f"pipe:cat {paths[0]}") is None
    Path(paths[1]).write_bytes(b"damaged")
    assert count(tmp_path) is None


def test_an_index_gives_large_sets_a_length(large):
    assert count(large) is None
    told = []
    fd.WebDataset(large / "shard-000002.tar").make_reader().index()
    done = (
        fd.WebDataset(large / "shard-00000[01].tar")
        .make_reader()
        .index(workers=2, progress=lambda *a: told.append(a))
    )
    assert dict(told) == done.counts == {str(large / name): SIZES[name] for name in list(SIZES)[:2]}
    assert done.written == [str(large / INDEX_NAME)]
    assert count(large) == 12 and count(large / "shard-000002.tar") == 9
    assert len(fd.Loader(fd.WebDataset(large), 5)) == 3
    assert count(large, dots="key") is None


def test_the_stored_format_stays_readable(large):
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "shard-index-v1.json", large / INDEX_NAME)
    assert count(large) == 12
    (large / INDEX_NAME).write_text('{"format": "flash-data-index", "version": 2}')
    with pytest.raises(fd.DataError, match="format version 2"):
        count(large)


@pytest.mark.parametrize("counts", [[4, 0, 9], [3, 0, 30], [3, 0, 9, 1]], ids=["same size", "grown", "added"])
def test_a_stale_index_is_not_believed(large, caplog, counts):
    fd.WebDataset(large).make_reader().index()
    write_shards(large, counts)
    assert count(large) is None and "flash-data index" in caplog.text


def test_an_index_over_http_costs_no_request_per_shard(large):
    write_shards(large, [1] * 20)
    with FileServer(large) as server:
        url = f"{server.url}/shard-{{000000..000019}}.tar"
        assert count(url) is None and not server.opened()
        with pytest.raises(fd.DataError, match="cannot be written here"):
            fd.WebDataset(url).make_reader().index()
        fd.WebDataset(url).make_reader().index(output=str(large / INDEX_NAME))
        server.requests.clear()
        assert count(url) == 20 and len(server.opened()) == 2
        write_shards(large, [1, 1, 2, *[1] * 17])
        source = fd.WebDataset(url)
        assert source.make_reader().count() == 20
        with pytest.raises(
            fd.DataError, match=r"shard-000002\.tar: the shard has 2 samples, but .*json says 1"
        ):
            list(source)
        server.fault = lambda seen: 503  # one rank must not take an outage for "no index"
        with pytest.raises(fd.DataError, match="gave up"):
            count(url)


def test_an_index_on_s3(large, s3):
    s3.upload(large.iterdir(), "s3://counted/data")
    assert fd.WebDataset("s3://counted/data").make_reader().index().written == [
        f"s3://counted/data/{INDEX_NAME}"
    ]
    assert (
        count(f"s3://counted/data/{BRACES}", storage_options=s3.options) == count("s3://counted/data") == 12
    )


def test_commands_can_be_counted_but_not_indexed(large):
    source = fd.WebDataset(f"pipe:cat {large}/{BRACES}")
    assert list(source.make_reader().index(write=False).counts.values()) == COUNTS
    with pytest.raises(fd.DataError, match="length="):
        source.make_reader().index()


def test_commands_that_look_alike_are_all_counted(large):
    source = fd.WebDataset([f"pipe:cat {large}/shard-00000{n}.t?r" for n in range(3)])
    assert sum(source.make_reader().index(write=False).counts.values()) == 12


@pytest.mark.parametrize(
    ("content", "total"),
    [
        (json.dumps(SIZES).encode("utf-8-sig"), 12),
        (json.dumps(SIZES).encode("utf-16"), 12),
        (json.dumps({**SIZES, "shard-000000.tar": 500}).encode(), None),
        (json.dumps({**SIZES, "shard-000000.tar": -1}).encode(), None),
        (json.dumps({**SIZES, "shard-000000.tar": float("nan")}).encode(), None),
        (b'{"shard-000000.tar": 3}', None),
        (b"[3, 0, 9]", None),
        (b"<html>", None),
    ],
    ids=range(8),
)
def test_sizes_json(large, caplog, content, total):
    (large / "sizes.json").write_bytes(content)
    assert count(large) == total and ("sizes.json" in caplog.text) == (total is None)


def test_sizes_json_is_tried_on_the_smallest_shard(large, monkeypatch, caplog):
    monkeypatch.setattr(shard_counts, "QUICK_LOOK_BYTES", 11_000)
    (large / "sizes.json").write_text(json.dumps({**SIZES, "shard-000000.tar": 2}))
    assert count(large) is None and "but there are 3" in caplog.text


def test_indexes_that_dali_wrote(large, caplog):
    tool = shutil.which("wds2idx", path=str(Path(sys.executable).parent))
    if tool is None:
        pytest.skip("needs DALI's wds2idx")
    for path in write_shards(large, [3, 2, 9]):
        subprocess.run([tool, path], check=True, capture_output=True)
    assert count(large) == 14
    write_shards(large, [4])
    assert count(large) is None and "shard-000000.tar has changed" in caplog.text


def test_energons_index_does_no_harm(tmp_path, caplog):
    (shard,) = write_shards(tmp_path, [6])
    shutil.copy(Path(__file__).parents[1] / "fixtures/foreign/energon/shard-000000.tar.idx", tmp_path)
    for urls in (tmp_path, tmp_path / "*", tmp_path / "*.tar*", shard):
        with fd.Loader(urls, 2, train=False, num_workers=0) as loader:
            assert [batch["cls"].tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]]
            assert len(loader) == 3
    assert not caplog.records
