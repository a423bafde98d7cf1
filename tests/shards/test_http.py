"""Connections, rate limits and proxies, against servers on loopback."""

import email.utils
import threading
import time

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import flash_data as fd
from flash_data.io import remote, transfer
from flash_data.io.transports import as_refusal, asked_wait
from tests.support.servers import FileServer
from tests.support.shards import write_shards


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, which then take no time."""
    asked = []

    class Quick(threading.Event):
        def wait(self, timeout=None):
            return asked.append(timeout)

    retried = transfer.retried
    monkeypatch.setattr(transfer, "retried", lambda *arguments: retried(*arguments[:3], Quick()))
    return asked


def test_ranged_reads_reuse_their_connection_and_redirect(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(200)))
    with (
        FileServer(tmp_path) as store,
        FileServer(tmp_path, fault=lambda _: ("redirect", f"{store.url}/a")) as hub,
    ):
        pieces = [transfer.Download(f"{hub.url}/x", None, at, at + 20).read_all() for at in range(0, 200, 20)]
        assert b"".join(pieces) == bytes(range(200))
        assert (len(hub.requests), len(store.requests), hub.connections, store.connections) == (1, 10, 1, 1)
        assert store.requests[0].headers["User-Agent"] == "flash-data"
        expired = iter([403])
        store.fault = lambda _: next(expired, None)
        assert transfer.Download(f"{hub.url}/x", None, 0, 2).read_all() == b"\0\1" and len(hub.requests) == 2


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": 240},
        lambda: {"Retry-After": email.utils.formatdate(time.time() + 240, usegmt=True)},
        lambda: {"RateLimit": '"resolvers";r=0;t=240'},
        lambda: {"X-RateLimit-Reset": int(time.time()) + 240},
    ],
)
def test_a_rate_limit_is_waited_out(tmp_path, waits, headers):
    (tmp_path / "a").write_bytes(b"data")
    with FileServer(tmp_path, fault=lambda _: (429, headers()) if sum(waits) < 230 else None) as server:
        assert remote.read_bytes(f"{server.url}/a") == b"data"
    assert waits == [pytest.approx(240, abs=5)]


def test_a_rate_limit_that_never_ends_loses_no_shard(tmp_path, waits):
    write_shards(tmp_path, [20] * 3)
    with FileServer(tmp_path, fault=lambda seen: 429 if "000002" in seen.path else None) as server:
        source = fd.WebDataset(f"{server.url}/shard-{{000000..000002}}.tar")
        for limited in (source, fd.Mix([source, source], [1, 2])):
            with pytest.raises(fd.DataError, match="rate limit"):
                list(fd.Loader(limited, 4, on_error="skip"))
    assert len(waits) > 2 * transfer.RETRIES


def test_the_environments_proxy_is_used(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(b"data")
    with FileServer(tmp_path) as server, FileServer(tmp_path, fault=lambda _: 407) as proxy:
        for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:pw@"))
        with pytest.raises(fd.DataError, match="407"):
            remote.read_bytes(f"{server.url}/a")
        assert proxy.requests[0].path == f"{server.url}/a"
        assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic bWU6cHc="
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert remote.read_bytes(f"{server.url}/a") == b"data" and len(proxy.requests) == 1


def test_ranged_reads_do_not_list_the_folder_again():
    class Hub(MemoryFileSystem):
        protocol, store, forgotten = "hub", {}, []

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("hub://"))

        def invalidate_cache(self, path=None):
            self.forgotten.append(path)

    fsspec.register_implementation("hub", Hub, clobber=True)
    Hub().pipe_file("/set/a", bytes(range(200)))
    assert [transfer.Download("hub://set/a", None, n, n + 1).read_all()[0] for n in range(200)] == list(
        range(200)
    )
    assert len(Hub.forgotten) == 1


def test_a_bucket_is_listed_beyond_its_first_page(s3):
    s3.client.create_bucket(Bucket="paged")
    from moto.s3.models import s3_backends

    for number in range(1005):  # S3 lists 1,000 keys at a time
        s3_backends["123456789012"]["aws"].put_object("paged", f"data/{number:04}.tar", b"")
    assert [len(fd.WebDataset(url).shards()) for url in ("s3://paged/data", "s3://paged/data/*.tar")] == [
        1005
    ] * 2


def test_faults_as_gcsfs_raises_them():
    class HttpError(Exception):
        def __init__(self, code):
            self.code = code

    assert as_refusal(OSError("Forbidden: bucket/a.tar\nno access")).status == 403
    assert as_refusal(HttpError(401)).status == 401
    assert as_refusal(HttpError(429)) is None and asked_wait(HttpError(429)) == 0
