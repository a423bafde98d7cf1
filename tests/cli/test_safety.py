"""Our commands keep users' files, keep private data private, and show no secret or terminal escape."""

import gzip
import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import flash_data as fd
from flash_data.pack import DatasetWriter, beton, outputs
from tests.cli.conftest import jpeg, labelled, write_shard
from tests.pack.support import encoded, picture
from tests.support.servers import FileServer
from tests.support.shards import tar_bytes

OUTPUTS = ["out", "out.beton", "out.tar", "out-%02d.tar"]
MINE = tar_bytes([("mine.cls", 1)])


def put(path, data=MINE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    return Path(path)


def files_in(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def pack(cli, source, output, *options):
    return cli("pack", source, "-o", output, "--workers", 1, *options)


@pytest.mark.parametrize(
    ("output", "mine"),
    [
        *(("out", f"out/{name}") for name in ("pack.json", "part-0.arrow", "part-000000-000000.arrow")),
        *(("out", f"out/unfinished{name}") for name in ("", "/notes", "/0", "/lock", "/a/b", "/pack.json")),
        ("out", "out"),
        *(
            (name, name + end)
            for name in OUTPUTS[1:3]
            for end in ("", "/a", ".unfinished", ".unfinished/whole")
        ),
        *(("out-%02d.tar", name) for name in ("out-00.tar", "out-07.tar", "out-2024.tar")),
    ],
)
def test_pack_keeps_a_file_that_is_in_its_way(cli, shards, output, mine):
    put(mine)
    before = files_in(".")
    for options in ([], ["--overwrite"]):
        assert pack(cli, shards, output, *options)[0] == 2
        assert files_in(".") == before


@pytest.mark.parametrize("name", ["all_fields.beton.gz", "multipage.beton.gz", "scalars.beton"])
def test_pack_keeps_what_ffcv_wrote(cli, shards, real_data, name):
    data = (real_data / "beton" / name).read_bytes()
    data = gzip.decompress(data) if name.endswith(".gz") else data
    put("out.beton", data)
    assert pack(cli, shards, "out.beton", "--overwrite")[0] == 2
    assert Path("out.beton").read_bytes() == data


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("output", OUTPUTS)
def test_pack_replaces_only_what_bears_its_mark(cli, shards, monkeypatch, output, marked):
    with monkeypatch.context() as patch:
        if not marked:  # as earlier releases wrote it
            patch.setattr(outputs, "MARK", "")
            patch.setattr(beton, "_MARK", bytes(16))
        DatasetWriter(output, num_workers=0, progress=False, shard_bytes=50_000).from_source(shards)
    assert pack(cli, "shards/part-0.tar", output)[0] == 2
    before = files_in(".")
    status = pack(cli, "shards/part-0.tar", output, "--overwrite")[0]
    if marked or output == "out":  # a pack has always said what it is
        assert status == 0 and len(list(fd.as_source(output.replace("%02d", "*")))) == 5
    else:
        assert status == 2 and files_in(".") == before


@pytest.mark.parametrize("command", ["preview", "index"])
def test_an_output_replaces_only_an_earlier_one(cli, shards, command):
    put("photo.png", encoded(picture(0), "PNG"))
    put("text.png", b'{"shards": []}')
    os.symlink("photo.png", "link.png")
    before = files_in(".")
    for name in ("photo.png", "text.png", "link.png"):
        assert cli(command, "shards/part-0.tar", "--output", name)[0] == 2
    assert files_in(".") == before
    assert [cli(command, "shards/part-0.tar", "--output", "new.png")[0] for _ in "12"] == [0, 0]


def test_clearing_keeps_files_that_are_no_cache(cli):
    list(fd.as_source(range(3)).cache("cache"))
    (ours,) = Path("cache").iterdir()
    other = Path("cache", "0" * 32)
    mine = [ours / "notes", ours / "index.txt", other / "index.bin", other / "manifest.json", Path("cache/a")]
    for path in mine:
        put(path)
    assert cli("cache", "clear", "cache")[0] == 0
    assert set(files_in("cache")) == set(mine)


def others_can_read(file, top):
    folders = [folder for folder in file.parents if top in folder.parents]
    return file.stat().st_mode & stat.S_IROTH and all(f.stat().st_mode & stat.S_IXOTH for f in folders)


def photos():
    put("data/images/a/0.jpg", jpeg(0))
    return "data/images/a/0.jpg", lambda: "data/images"


def annotations():
    put("data/images/0.jpg", jpeg(0))
    found = {
        "images": [{"id": 1, "file_name": "0.jpg", "width": 48, "height": 32}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9]}],
        "categories": [{"id": 1, "name": "a"}],
    }
    put("data/labels/all.json", json.dumps(found).encode())
    return "data/labels/all.json", lambda: fd.vision.Coco("data/images", "data/labels/all.json")


def one_shard():
    write_shard(Path("data/shards/0.tar"), labelled([0]))
    return "data/shards/0.tar", lambda: "data/shards/0.tar"


def own_code():
    put("data/own/0", b"1")
    return "data/own/0", lambda: fd.as_source([0]).map(
        lambda n: {"text": Path("data/own", str(n)).read_text()}
    )


@pytest.mark.parametrize("make", [photos, annotations, one_shard, own_code])
@pytest.mark.parametrize("private", ["file", "folder", "nothing"])
def test_a_copy_is_no_easier_to_read_than_its_source(cli, tmp_path, make, private):
    umask = os.umask(0o022)
    try:
        file, source = make()
        if private != "nothing":
            os.chmod(*((file, 0o600) if private == "file" else (os.path.dirname(file), 0o700)))
        for output in OUTPUTS:
            DatasetWriter(f"copies/{output}", num_workers=0, progress=False).from_source(source())
        list(fd.as_source(source()).cache("cache"))
    finally:
        os.umask(umask)
    readable = {bool(others_can_read(file, tmp_path)) for file in files_in(tmp_path / "copies")}
    assert readable == {private == "nothing"}
    assert not any(others_can_read(file, tmp_path) for file in files_in(tmp_path / "cache"))


@pytest.mark.parametrize("form", ["http://me:{}@HOST/NAME", "http://HOST/NAME?X-Amz-Signature={}"])
def test_no_secret_is_stored_or_shown(cli, shards, tmp_path, form):
    shutil.copy("shards/part-0.tar", "shards/cut.tar")
    os.truncate("shards/cut.tar", 3000)
    shown = []
    with FileServer(tmp_path / "shards") as server:

        def url(name, secret="hunter2secret"):
            return form.format(secret).replace("HOST", server.url[7:]).replace("NAME", name)

        for secret in ("hunter2secret", "hunter3secret"):
            list(fd.as_source(url("part-0.tar", secret)).cache("cache"))
        assert len(os.listdir("cache")) == 1
        for name in ("part-0.tar", "cut.tar", "missing.tar"):
            commands = [["inspect"], ["check"], ["index", "--output", f"{name}.json"]]
            commands += [
                ["pack", "--workers", 1, "--overwrite", "-o", f"{name}-{out}"] for out in OUTPUTS[:3]
            ]
            for command in commands:
                shown += [cli(*command, url(name), option) for option in ("--traceback", "--json")]
        shown.append(cli("cache", "list", "cache"))
    assert {status for status, _ in shown} == {0, 1, 2}
    assert "hunter" not in str(shown)
    assert not [file for file, data in files_in(".").items() if b"hunter" in data or "hunter" in str(file)]


@pytest.mark.parametrize("command", ["inspect", "check", "doctor", "pack"])
def test_names_cannot_send_escapes_to_the_terminal(cli, command):
    name = "\x1b]0;title\x07\x9b2J"
    put(f"photos/{name}/{name}.jpg", jpeg(0))
    put(f"photos/{name}/{name}bad.jpg", jpeg(0)[:40])
    options = {"doctor": ["--seconds", 0.1], "pack": ["-o", name, "--images", "raw", "--workers", 1]}
    text = cli(command, "photos", *options.get(command, []), "--traceback")[1]
    assert "title" in text
    assert not {"\x1b", "\x07", "\x9b"} & set(text)
