"""A format written outside the package can seek, state its sizes and be opened by its path."""

import bz2
import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest

import flash_data as fd
from flash_data.sources import OPENERS
from tests import api_reference
from tests.support.numbers import batches, flat
from tests.support.servers import FileServer


class Lines(fd.ShardedSource):
    def __init__(self, urls, samples=None, every=1):
        self.urls, self.samples, self.every, self.lines_read = urls, samples, every, []

    def shards(self):
        return [fd.Shard(url, samples=self.samples) for url in self.urls]

    def read(self, shard):
        with shard.open(shard.cursor or 0) as file:
            while (offset := file.tell(), line := file.readline())[1]:
                self.lines_read.append(int(line))
                if int(line) % self.every == 0:
                    yield fd.Cursor(offset)
                yield int(line)


def write(folder, pack=bytes):
    for shard in range(2):
        lines = b"".join(b"%d\n" % number for number in range(1000 * shard, 1000 * shard + 1000))
        (folder / f"{shard}.lines").write_bytes(pack(lines))
    return [folder / f"{shard}.lines" for shard in range(2)]


@pytest.mark.parametrize("every", [1, 150])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress])
@pytest.mark.parametrize("remote", [False, True])
def test_a_resume_seeks(tmp_path, remote, pack, every):
    paths = write(tmp_path, pack)
    with FileServer(tmp_path) as server:
        urls = [f"{server.url}/{path.name}" for path in paths] if remote else paths
        first, second = (
            fd.Loader(Lines(urls, every=every), 20, shuffle_window=100, num_workers=0) for _ in range(2)
        )
        steps = [(batch.tolist(), json.dumps(first.state_dict())) for batch in first]
        assert sorted(flat([batch for batch, _ in steps])) == list(range(2000))
        second.load_state_dict(json.loads(steps[79][1]))
        assert batches(second) == [batch for batch, _ in steps[80:]]
    assert min(number % 1000 for number in second.source.lines_read) >= 600


def test_it_keeps_the_promises_also_behind_a_filter_and_a_cache(tmp_path):
    for shard in range(2):
        (tmp_path / str(shard)).write_text("".join(f"{20 * shard + n}\n" for n in range(20)))
    source = Lines([tmp_path / "0", tmp_path / "1"])
    fd.testing.check_source(source)
    loader = fd.Loader(
        source.filter(lambda n: n % 3), 4, cache=tmp_path / "cache", cache_key="k", num_workers=0
    )
    for _ in range(2):
        assert sorted(flat(batches(loader))) == [n for n in range(40) if n % 3]


def test_stated_counts_give_a_length_and_are_checked(tmp_path):
    paths = write(tmp_path)
    assert len(fd.Loader(Lines(paths, 1000).map(abs), 100)) == 20
    with pytest.raises(TypeError, match="no len"):
        len(fd.Loader(Lines(paths), 100))
    with pytest.raises(fd.DataError, match="given as 1000"):
        list(fd.Loader(Lines(paths, 500), 100, num_workers=0))


def test_faults_name_the_file(tmp_path):
    paths = write(tmp_path, lambda data: gzip.compress(data)[:-200])
    with pytest.raises(fd.DataError, match=r"0\.lines.*cut short"):
        list(Lines(paths))
    with pytest.raises(fd.DataError, match=r"missing.*no such file"):
        list(Lines([tmp_path / "missing"]))


@pytest.mark.parametrize(
    ("base", "parent"),
    [(fd.protocol.IndexedSourceReader, object), (fd.protocol.RecordFiles, fd.ShardedSource)],
)
def test_the_manual_teaches_each_hook_that_the_protocol_promises(base, parent):
    page = (Path(__file__).parents[2] / "docs" / "reference" / "extending.md").read_text()
    hooks = {name for name, _ in api_reference.members(base) if not hasattr(parent, name)}
    assert hooks and [name for name in hooks if f"`{name}`" not in page] == []


def test_a_cursor_needs_a_shard():
    class Plain(fd.ShardedSource):
        def shards(self):
            return ["a"]

        def read(self, shard):
            return [fd.Cursor(0), 1]

    with pytest.raises(TypeError, match=r"fd\.Shard"):
        list(Plain())


def test_a_registered_format_opens_by_its_path(tmp_path, request):
    @fd.register_format
    def opener(probe):
        return Lines(probe.files) if probe.files[0].endswith(".lines") else None

    request.addfinalizer(lambda: OPENERS.remove(opener))
    write(tmp_path)
    assert list(fd.DataModule(str(tmp_path)).source("train")) == list(range(2000))


def test_a_file_that_changes_or_is_too_short_is_named(tmp_path):
    (tmp_path / "a").write_bytes(bytes(1 << 20))
    with fd.Shard(tmp_path / "a").open() as file, pytest.raises(fd.DataError, match="a: the file changed"):
        file.read(10)
        os.truncate(tmp_path / "a", 1 << 19)
        file.read()
    with pytest.raises(fd.DataError, match="ends before byte"):
        fd.Shard(tmp_path / "a").open(1 << 20)


def test_raw_numbers_need_not_be_unpacked(tmp_path):
    (tmp_path / "a").write_bytes(data := b"\x1f\x8b\x08\0" * 9)
    with fd.Shard(tmp_path / "a").open(unpack=False) as file:
        assert file.read() == data


def test_a_cursor_is_copied_and_may_hold_numpy_numbers():
    class Counting(fd.ShardedSource):
        def shards(self):
            return [fd.Shard("a")]

        def read(self, shard):
            state = shard.cursor or {"at": 0}
            for number in np.arange(state["at"], 500):
                state["at"] = number
                yield from (fd.Cursor(state), int(number))

    first, second = (fd.Loader(Counting(), 10, shuffle_window=40, num_workers=0) for _ in range(2))
    seen = [batch.tolist() for _, batch in zip(range(30), first, strict=False)]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert sorted(flat(seen, batches(second))) == list(range(500))
