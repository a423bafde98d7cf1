"""Names are not run, and messages show neither secrets nor what a terminal would obey."""

import json
import logging
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import fsspec
import pytest
from fsspec.spec import AbstractFileSystem

import flash_data as fd
from flash_data.cli.main import main
from flash_data.io import patterns
from tests.foreign.support import write_mds, write_tfrecord
from tests.support.servers import FileServer
from tests.support.shards import tar_bytes, write_shards

NAME = "pipe:touch ran #.tar"
OPENERS = [
    fd.as_source,
    fd.WebDataset,
    fd.MDS,
    fd.TFRecord,
    fd.Table,
    fd.pack.Packed,
    fd.vision.ImageFolder,
    fd.vision.Yolo,
    fd.events.Recordings,
    fd.episodes.LeRobot,
]


@pytest.mark.parametrize("opener", OPENERS)
def test_a_name_is_never_run(tmp_path, monkeypatch, opener):
    monkeypatch.chdir(tmp_path)
    Path(NAME).write_bytes(tar_bytes([("a.cls", 1)]))
    gone = ["pipe:touch ran #gone.tar", "{pipe:touch ran #,a}.tar", "pipe:touch ran #{0..1}.tar"]
    for given in (NAME, Path(NAME), "pip*", gone[1], *map(Path, gone)):
        for urls in (given, [given]):
            try:
                list(opener(urls))
            except (fd.DataError, TypeError):
                assert opener not in OPENERS[:2] or str(given) in gone
            assert not Path("ran").exists(), urls


def test_the_command_line_does_not_run_what_the_shell_has_listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(NAME).write_bytes(tar_bytes([("a.cls", 1)]))
    for command in ("inspect", "check", "index"):
        assert not main([command, NAME])
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "words",
    [
        """'{"a":1,"b":2}'""",
        '"{a,b}" {0..1}',
        r"\{a,b\} {a\,b} {c,d}",
        "'{1..3}' \"it's {a,b}\" {x,y}",
        r'"\"{a,b}" {"a,b"}',
        "{'a,b',c}",
        "{a,b} # {c,d}",
    ],
)
def test_braces_in_a_command_stand_for_what_they_do_in_a_shell(words):
    def run(shell, command):
        return subprocess.run([shell, "-c", command], capture_output=True, check=True, timeout=60).stdout

    commands = [url.removeprefix("pipe:") for url in patterns.expand(f"pipe:printf '%s\\n' {words}")]
    ours = [line for command in commands for line in run("sh", command).splitlines()]
    in_bash = run("bash", f"printf '%s\\n' {words}").splitlines()
    assert set(ours) == set(in_bash) and len(set(commands)) == len(commands) <= 2
    assert len({run("sh", command) for command in commands}) == len(commands)


def test_a_quoted_name_of_shards_is_still_a_pattern():
    command = """pipe:curl -d '{"a":1,"b":2}' "https://host/{x,y}/a-{0..1}.tar?t={c,d}" """
    assert patterns.expand(command) == [
        command.replace("{x,y}", folder).replace("{0..1}", number) for folder in "xy" for number in "01"
    ]
    assert len(patterns.expand("pipe:{ cat a,b; }")) == 1


def told(error):
    """All that a log or a traceback may show, but for the lines of source."""
    texts = []
    while error is not None:
        texts += [*traceback.format_exception_only(error), repr(error)]
        error = error.__cause__ or error.__context__
    return texts


@pytest.mark.parametrize("password", ["hunter2", "hunter2/hunter2@hunter2", "hunter2 hunter2", "hunter2%40"])
@pytest.mark.parametrize("write", [partial(write_mds, encoding="bytes"), write_tfrecord, write_shards])
def test_secrets_stay_out_of_what_is_kept_or_shown(tmp_path, caplog, write, password):
    caplog.set_level(logging.DEBUG, "flash_data")
    write(tmp_path / "data", [4, 4])
    with FileServer(tmp_path) as server:
        url = server.url.replace("//", f"//me:{password}@") + "/data/?X-Amz-Signature=hunter3"
        source = fd.as_source(url)
        reader = source.make_reader()
        with fd.Loader(source, 2, task=len, num_workers=0, cache=tmp_path / "cache") as loader:
            next(iter(loader))
            shown = [json.dumps(loader.state_dict()), loader, source, list(source), reader.shards()]
            shown += [reader.cache_key(), reader.fingerprint(), fd.Probe(url).shards, list(loader)]
        shown += [(path, path.read_bytes()) for path in (tmp_path / "cache").rglob("*") if path.is_file()]
        for fault in (403, 503, ("drop", 0), ("redirect", "/a?sig=hunter4")):
            server.fault = lambda _, fault=fault: fault
            with pytest.raises(fd.DataError) as raised:
                list(type(source)(url, storage_options={"retries": 1}))
            shown += told(raised.value)
    assert "hunter" not in f"{shown} {caplog.text}"


@pytest.mark.parametrize("opener", OPENERS[:-1])
def test_secrets_stay_out_of_errors_about_addresses(tmp_path, opener):
    with FileServer(tmp_path, fault=lambda _: 404) as server:
        http = server.url.replace("//", "//me:hunter2@") + "/a.tar?sig=hunter3"
        for url in (http, Path(http), f"zip://a.tar::{http}", f"simplecache::{http}", f"no{http}"):
            with pytest.raises(fd.DataError) as raised:
                list(opener(url))
            assert "hunter" not in str(told(raised.value)), url


def test_secrets_in_options_stay_out_of_another_librarys_errors():
    class Telling(AbstractFileSystem):
        def info(self, path, **_):
            raise PermissionError(f"no access with {self.storage_options}")

    fsspec.register_implementation("telling", Telling, clobber=True)
    options = {"account_key": "hunter2", "client": {"headers": {"Authorization": "Bearer hunter3"}}}
    with pytest.raises(fd.DataError, match="no access") as raised:
        list(fd.WebDataset("telling://a/b.tar", storage_options=options))
    assert "hunter" not in str(told(raised.value))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any name")
@pytest.mark.parametrize("code", ["\x1b[2J", "\x9b2J", "\r", "\x07", "\u202e", "\udcff", "\nSkipping"])
def test_names_cannot_steer_a_terminal(tmp_path, caplog, code):
    members = [(f"{code}a.cls", b"x"), (f"b.{code}.json", b"x"), ("c.cls", 1)]
    (tmp_path / f"{code}.tar").write_bytes(tar_bytes(members))
    source = fd.WebDataset(tmp_path, dots="field")
    with pytest.raises(fd.DataError) as raised:
        list(source)
    with fd.Loader(source, 3, task=len, num_workers=0, on_error="skip", train=False) as loader:
        assert list(loader) == [1]
    assert str(raised.value).isprintable() and caplog.messages[0].isprintable()
    assert caplog.text.replace("\n", "").isprintable()
