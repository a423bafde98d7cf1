"""URLs and Hub ids, against servers on this host."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import fsspec
import pytest

import flash_data as fd
from flash_data.episodes import LeRobot
from tests.episodes.support import CAMERA, EPISODE_TABLE, assert_same, edit_table, naive_samples, seconds
from tests.support.servers import FileServer

OFFSETS = {CAMERA: [-1, 0], "action": [0, 3]}
COMMIT = "c0ffee" + "0" * 34


def test_an_fsspec_url(clean):
    memory = fsspec.filesystem("memory")
    memory.put(str(clean.root), "/robot", recursive=True)
    try:
        source = LeRobot("memory://robot", delta_timestamps=seconds(OFFSETS))
        assert_same(source, naive_samples(clean.episodes, OFFSETS))
    finally:
        memory.rm("/robot", recursive=True)


@pytest.mark.parametrize("pointers", [True, False])
def test_a_web_server_that_lists_no_folders(clean, root, pointers):
    if not pointers:
        edit_table(root / EPISODE_TABLE, ["/"])
    with FileServer(root, fault=lambda request: 403 if request.path.endswith("/") else None) as server:
        source = LeRobot(server.url, delta_timestamps=seconds(OFFSETS))
        assert_same(source, naive_samples(clean.episodes, OFFSETS))


@pytest.fixture
def hub(clean, tmp_path):
    """A Hub with one tagged data set and a rate limit: the environment to reach it, and the files sent."""

    files = {
        str(path.relative_to(clean.root)): path.read_bytes()
        for path in clean.root.rglob("*.*")
        if path.is_file()
    }
    sent, limits = [], [429]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, body = unquote(self.path.partition("?")[0]), None
            revision, _, name = path.removeprefix("/datasets/lab/robot/resolve/").partition("/")
            if path.startswith(f"/api/datasets/lab/robot/tree/{COMMIT}") and limits:
                self.send_response(limits.pop())
                self.send_header("Content-Length", "0")
                return self.end_headers()
            if path == "/api/datasets/lab/robot/refs":
                tag = {"name": "v3.0", "ref": "refs/tags/v3.0", "targetCommit": COMMIT}
                body = json.dumps({"branches": [], "converts": [], "tags": [tag]}).encode()
            elif path.startswith(f"/api/datasets/lab/robot/tree/{COMMIT}"):
                entries = [
                    {"type": "file", "path": key, "size": len(files[key]), "oid": "0"} for key in files
                ]
                body = json.dumps(entries).encode()
            elif revision in ("v3.0", COMMIT) and name in files:
                body = files[name]
                sent.extend([name] * (self.command == "GET"))
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_CACHE": str(tmp_path / "hub/cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "NO_PROXY": "127.0.0.1",
    }
    yield environment, sent
    server.shutdown()
    server.server_close()


# huggingface_hub reads its settings when it is imported, so this runs in a process of its own.
FROM_THE_HUB = """
import sys
import huggingface_hub
import flash_data as fd
from tests.episodes.support import assert_same

expected = list(fd.episodes.LeRobot(sys.argv[1], episodes=[3]))
assert_same(fd.episodes.LeRobot("lab/robot", episodes=[3], revision="v3.0"), expected)
for wrong in ({"root": "lab/other"}, {"root": "lab/robot", "revision": "v9"}):
    try:
        fd.episodes.LeRobot(**wrong)
    except fd.DataError as error:
        print(error)
huggingface_hub.constants.HF_HUB_OFFLINE = True
assert_same(fd.episodes.LeRobot("lab/robot", episodes=[3], revision="v3.0"), expected)
"""


def test_a_hub_id_downloads_only_what_is_needed_and_then_works_offline(clean, hub, pytestconfig):
    environment, sent = hub
    command = [sys.executable, "-c", FROM_THE_HUB, str(clean.root)]
    done = subprocess.run(
        command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("cannot be had from the Hugging Face Hub") == 2
    assert sorted(name for name in sent if not name.startswith("meta/")) == [
        "data/chunk-000/file-001.parquet",
        f"videos/{CAMERA}/chunk-000/file-001.mp4",
    ]


def test_an_id_that_was_recorded_here_needs_no_hub(clean, tmp_path, monkeypatch):
    shutil.copytree(clean.root, tmp_path / "me/robot")
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    assert_same(LeRobot("me/robot"), naive_samples(clean.episodes, {}))


def test_a_mistyped_relative_path_is_not_a_hub_id(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fd.DataError, match=r"data/robt: there is no meta/info\.json"):
        LeRobot("data/robt")
