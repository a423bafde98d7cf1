"""Real servers on loopback."""

import contextlib
import logging
import os
import re
import sys
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict


class FileServer(ThreadingHTTPServer):
    """Serves a folder at `url`, with ranges, ETags and listings. Use it in a `with` block.

    `fault(request)` may return a status, (status, headers), ("redirect", url), or ("drop", n) or ("stall", n)
    to stop after n bytes of the body; ("stall", None) sends not even headers. `requests` lists what came,
    and `sent` the length of each file's body, in full even if the client hung up.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, folder, *, delay=0.0, ranges=True, fault=None):
        super().__init__(("127.0.0.1", 0), lambda *args: _Handler(*args, directory=str(folder)))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.delay, self.ranges, self.fault = delay, ranges, fault
        self.requests, self.sent, self.connections = [], [], 0
        self.stopping = threading.Event()

    def __enter__(self):
        self._thread = threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self._thread.join()
        self.server_close()

    def process_request(self, request, client_address):
        self.connections += 1
        super().process_request(request, client_address)

    def opened(self, suffix=".tar"):
        """The paths of the files that were asked for."""
        return {seen.path.partition("?")[0] for seen in self.requests if suffix in seen.path}

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients hang up when they have enough
            super().handle_error(request, client_address)


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        seen = Seen(self.command, self.path, dict(self.headers))
        self.server.requests.append(seen)
        time.sleep(self.server.delay)
        fault = self.server.fault and self.server.fault(seen)
        kind, value = fault if isinstance(fault, tuple) else (None, None)
        path = self.translate_path(self.path)
        if isinstance(fault, int):
            self._answer(fault)
        elif isinstance(kind, int):
            self._answer(kind, **value)
        elif kind == "redirect":
            self._answer(302, Location=value)
        elif fault == ("stall", None):
            self.server.stopping.wait()
        elif os.path.isfile(path):
            self._send_file(path, kind, value)
        else:
            getattr(super(), f"do_{self.command}")()

    def _answer(self, status, length=0, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def _send_file(self, path, fault, after):
        with open(path, "rb") as file:
            stat = os.fstat(file.fileno())
            start, end, tag = 0, stat.st_size, f'"{stat.st_mtime_ns:x}-{stat.st_size:x}"'
            asked = self.server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            if asked:
                start, end = int(asked[1]), min(int(asked[2] or end) + 1, end)
                if start >= end:
                    return self._answer(416, Content_Range=f"bytes */{stat.st_size}")
                self._answer(
                    206, end - start, ETag=tag, Content_Range=f"bytes {start}-{end - 1}/{stat.st_size}"
                )
            else:
                self._answer(200, end, ETag=tag)
            count = min(after, end - start) if fault else end - start
            if self.command == "GET" and count:
                self.server.sent.append(count)
                self.connection.sendfile(file, start, count)
        if fault == "stall" and count < end - start:  # after a whole answer it would stall the next one
            self.server.stopping.wait()
        self.close_connection |= bool(fault) and count < end - start


class S3(NamedTuple):
    """`options` are the `storage_options` that reach this server; `client` is boto3's; `sent` as above."""

    endpoint: str
    options: dict
    client: object
    sent: list

    def upload(self, paths, url):
        """Copy files into the folder s3://bucket/prefix, making the bucket if need be."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self.client.create_bucket(Bucket=bucket)
        for path in paths:
            self.client.upload_file(str(path), bucket, f"{prefix}/{os.path.basename(path)}".lstrip("/"))


@contextlib.contextmanager
def s3_server():
    """moto's S3. Meanwhile AWS_ENDPOINT_URL points at it, so that plain s3:// URLs work, in children too."""
    from unittest import mock

    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    sent, answer = [], server._server.app

    def counted(request, respond):
        def note(status, headers, *more):
            if request["REQUEST_METHOD"] == "GET":
                sent.append(int({name.lower(): value for name, value in headers}.get("content-length", 0)))
            return respond(status, headers, *more)

        return answer(request, note)

    server._server.app = counted
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    try:
        with mock.patch.dict(os.environ, environment):
            options = {"endpoint_url": endpoint, "key": "testing", "secret": "testing"}
            yield S3(endpoint, options, boto3.client("s3", endpoint_url=endpoint), sent)
    finally:
        server.stop()
