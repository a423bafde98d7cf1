import os
import signal
import subprocess
import sys
import time

import fsspec
import psutil
import pytest

import flash_data as fd
from flash_data.io import patterns, remote, transports
from flash_data.sources.paths import Probe
from tests.support.servers import FileServer
from tests.support.shards import tar_bytes, write_shards


def labels(source):
    return [sample["cls"] for sample in source]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("a-{008..010}", "a-008 a-009 a-010"),
        ("{9..10}", "9 10"),
        ("{2..0}", "2 1 0"),
        ("{00..04..2}", "00 02 04"),
        ("{a,b}/{0..1}", "a/0 a/1 b/0 b/1"),
        ("{a,b{1..2}}", "a b1 b2"),
        ("${X,Y}{x}{0..1}", "${X,Y}{x}0 ${X,Y}{x}1"),
    ],
)
def test_braces(pattern, names):
    assert patterns.expand_braces(pattern) == names.split()


def test_ways_to_name_shards(tmp_path, monkeypatch):
    folder = tmp_path / "data [v1.0]"
    paths = write_shards(folder, [2, 1, 2])
    for other in ("shard-000000.idx", "._shard-000000.tar", "README.md", "LICENSE"):
        (folder / other).write_text("x")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for urls in (
        folder,
        paths,
        f"{folder.name}/*.tar",
        f"~/{folder.name}/shard-*",
        "**/*.tar",
        f"file://{folder}/shard-{{000000..000002}}.tar",
        [paths[0], f"{folder}/shard-00000[12].tar"],
        f"pipe:cat '{folder}/shard-{{000000..000002}}.tar'",
    ):
        assert labels(fd.WebDataset(urls)) == labels(fd.as_source(urls)) == [0, 1, 2, 3, 4], urls
    assert [shard.size for shard in fd.WebDataset(folder).make_reader().shards()] == [10240] * 3


def test_shards_are_told_by_content(tmp_path):
    (tmp_path / "part0").write_bytes(tar_bytes([("a.cls", 1)], compression="gz"))
    (tmp_path / "part1.bin").write_bytes(tar_bytes([("a.cls", 2)]))
    (tmp_path / "notes").write_text("words")
    assert labels(fd.as_source(tmp_path)) == labels(fd.as_source(tmp_path / "part*")) == [1, 2]
    with pytest.raises(fd.DataError, match="notes: not in a format"):
        fd.as_source(tmp_path / "notes")


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        ("train-*.tar", r"train-\*\.tar: no file matches"),
        ("shard-{000000..000001}.tar", r"shard-000001\.tar: no such file"),
        ("empty", "no files"),
        ("*.json", "no tar shards"),
        ([], "list of files is empty"),
        ("", "path is empty"),
        ("{0..99999999999}.tar", "more than 5,000,000"),
        ("{0..9999}{0..9999}.tar", "more than 5,000,000"),
    ],
)
def test_naming_nothing_is_an_error(tmp_path, monkeypatch, urls, cause):
    write_shards(tmp_path, [1])
    (tmp_path / "empty").mkdir()
    (tmp_path / "sizes.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fd.DataError, match=cause):
        fd.WebDataset(urls)


def test_probe(tmp_path):
    for n in range(200):
        (tmp_path / "train" / f"c{n}").mkdir(parents=True)
        (tmp_path / "train" / f"c{n}" / "a b.jpg").write_text("x")
    (tmp_path / "note.txt").write_text("hello")
    with FileServer(tmp_path) as server:
        for url in (str(tmp_path), server.url + "/"):
            probe = Probe([url])
            assert probe.folder == url and probe.head == b"hello"
            assert probe.has("train/c1/a b.jpg") and not probe.has("val")
            assert probe.sample_names[0] == "note.txt" and 2 < len(probe.sample_names) < 130
            assert all(probe.has(name) for name in probe.sample_names)
        assert Probe([f"{server.url}/train"]).folder and not Probe([f"{server.url}/note.txt"]).folder


def test_only_the_users_own_argument_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pipe:touch ran;.tar").write_bytes(tar_bytes([("a.cls", 1)]))
    assert labels(fd.as_source("*.tar")) == labels(fd.as_source(".")) == [1]
    for call in (remote.open_stream, remote.open_seekable, remote.read_bytes, remote.exists):
        with pytest.raises(fd.DataError, match="only run when"):
            call("pipe:touch ran")
    assert not (tmp_path / "ran").exists()


def test_a_failing_command_is_an_error_even_after_a_whole_archive(tmp_path):
    (path,) = write_shards(tmp_path, [2])
    with pytest.raises(fd.DataError, match="exit status 3") as raised:
        list(fd.WebDataset(f"pipe:TOKEN=hunter2 cat {path}; exit 3"))
    assert "shard-000000.tar" in str(raised.value) and "hunter2" not in str(raised.value)
    with pytest.raises(fd.DataError, match="neither wrote nor ended"):
        list(fd.WebDataset("pipe:sleep 60", storage_options={"timeout": 0.05}))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("end", ["closed", "dropped", "killed"])
def test_a_command_never_outlives_its_reader(tmp_path, end):
    note = tmp_path / "pid"
    command = f"pipe:sleep 300 & echo $! > {note}; wait"
    if end == "killed":
        script = f"from flash_data.io.streams import Pipe; Pipe({command!r}).read(1)"
        reader = subprocess.Popen([sys.executable, "-c", script])
    else:
        reader = fd.WebDataset(command).make_reader().chunks(0, None)
    wait_until(lambda: note.exists() and note.read_text())
    assert not is_gone(int(note.read_text()))
    if end == "killed":
        os.kill(reader.pid, signal.SIGKILL)
        reader.wait()
    elif end == "closed":
        reader.close()
    else:
        del reader
    wait_until(lambda: is_gone(int(note.read_text())))


def test_fingerprint_follows_the_data_and_cache_key_the_files(tmp_path):
    here, moved = fd.WebDataset(write_shards(tmp_path / "a", [2, 2])), write_shards(tmp_path / "b", [2, 2])
    assert here.make_reader().fingerprint() == fd.WebDataset(moved).make_reader().fingerprint()
    assert (
        here.make_reader().fingerprint()
        != fd.WebDataset(write_shards(tmp_path / "c", [2, 20])).make_reader().fingerprint()
    )
    key = here.make_reader().cache_key()
    assert (
        key
        == fd.WebDataset(tmp_path / "a").make_reader().cache_key()
        != fd.WebDataset(tmp_path / "a", exif=True).make_reader().cache_key()
    )
    os.utime(here.shards()[1], (1, 1))
    assert here.make_reader().cache_key() != key


def test_readers_of_a_file_in_memory_keep_their_own_places():
    fsspec.filesystem("memory").pipe("/places/a.bin", bytes(range(100)))
    first, second = (transports.FsspecRequest("memory://places/a.bin", None) for _ in range(2))
    first.get(10, None)
    second.get(50, None)
    assert (first.read(2), second.read(2), first.read(1)) == (bytes([10, 11]), bytes([50, 51]), bytes([12]))
