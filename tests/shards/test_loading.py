"""Shards through the Loader."""

import itertools
import os
import re
import socket
import ssl
import subprocess
import sys

import pytest

import flash_data as fd
from flash_data.io import remote, transports
from tests.support.ranks import run_ranks
from tests.support.servers import FileServer
from tests.support.shards import uncounted, write_shards


def flat(batches):
    return [label for batch in batches for label in batch["cls"].tolist()]


def test_resuming_seeks_and_saves_no_credentials(tmp_path):
    write_shards(tmp_path, [150, 150], lambda n: {"cls": n, "bin": bytes(30_000)})
    with FileServer(tmp_path) as server:

        def loader(secret):
            url = server.url.replace("//", f"//me:{secret}@") + f"/shard-{{000000..000001}}.tar?sig={secret}"
            return fd.Loader(fd.WebDataset(url), 8, shuffle=False, shuffle_window=16, num_workers=0)

        first = loader("hunter2")
        batches = iter(first)
        before = flat(itertools.islice(batches, 34))
        state = first.state_dict()
        first.close()
        second = loader("renewed")
        server.requests.clear()
        second.load_state_dict(state)
        assert before + flat(second) == list(range(300))
    assert "hunter2" not in repr(state)
    renewed = [seen for seen in server.requests if ".tar" in seen.path and "renewed" in seen.path]
    (request,) = [seen for seen in renewed if seen.headers.get("Range") != "bytes=0-1023"]  # the class names
    assert "000001" in request.path and int(re.search(r"\d+", request.headers["Range"])[0]) > 1_000_000


def test_two_ranks_share_a_faulty_server_and_a_cache(tmp_path):
    write_shards(tmp_path / "data", [31, 25, 22, 17, 8])
    faults = itertools.cycle([503, ("drop", 9000), None, None, None])
    with FileServer(tmp_path / "data", fault=lambda seen: next(faults)) as server:
        url = f"{server.url}/shard-{{000000..000004}}.tar"

        def rank():
            loader = fd.Loader(fd.WebDataset(url, shard_cache=tmp_path / "cache"), 4)
            return [[batch["cls"].tolist() for batch in loader] for _ in range(2)]

        results = run_ranks(rank, 2)
    for ours, theirs in zip(*results, strict=True):
        assert len(ours) == len(theirs) and sorted(itertools.chain(*ours, *theirs)) == list(range(103))
    assert len(list((tmp_path / "cache").glob("*.shard"))) == 5


def test_skipping_keeps_what_is_sound(tmp_path):
    paths = write_shards(tmp_path, [6, 6, 6], lambda n: {"cls": "cat" if n == 2 else n})
    os.truncate(paths[1], 4 * 1024)  # the fourth sample may have had more members
    with pytest.raises(fd.DataError, match=r"shard-00000[01]\.tar"):
        list(fd.Loader(fd.WebDataset(paths), 4))
    loader = fd.Loader(fd.WebDataset(paths), 4, train=False, on_error="skip")
    assert flat(loader) == [0, 1, 3, 4, 5, 6, 7, 8, *range(12, 18)]


def test_the_promises_hold(tmp_path):
    fd.testing.check_source(uncounted(write_shards(tmp_path, [7, 0, 12], compression="gz")))


def test_https_checks_the_certificate(tmp_path, monkeypatch):
    from werkzeug.serving import make_ssl_devcert

    certificate, key = make_ssl_devcert(str(tmp_path / "server"), host="localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    write_shards(tmp_path, [30])
    faults = iter([("drop", 5000), ("stall", 5000)])
    server = FileServer(tmp_path, fault=lambda seen: next(faults, None))
    server.socket = context.wrap_socket(server.socket, server_side=True)
    url = f"https://localhost:{server.server_port}/shard-000000.tar"
    with server:
        with pytest.raises(fd.DataError, match=r"^(?!.*gave up).*CERTIFICATE_VERIFY_FAILED"):
            remote.read_bytes(url)
        monkeypatch.setattr(transports, "tls_context", lambda: ssl.create_default_context(cafile=certificate))
        assert [s["cls"] for s in fd.WebDataset(url, storage_options={"timeout": 0.3})] == list(range(30))


@pytest.mark.slow
def test_the_object_store_example_learns(tmp_path, pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    root = pytestconfig.rootpath
    (tmp_path / "run.yaml").write_text(
        (root / "configs/object_store.yaml").read_text().replace("5055", str(port))
    )
    command = [sys.executable, root / "examples/object_store.py", "fit", "--config", "run.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=220)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"Validation accuracy: ([\d.]+)", done.stdout)[1]) > 0.6
    assert len(list(tmp_path.glob("data/shard-cache/*.shard"))) == 6
