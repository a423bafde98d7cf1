"""Two hosts in network namespaces, with no shared folder, train from one object store under torchrun.

It needs root and iproute2. The store and both hosts live in namespaces of their own, joined by a bridge that
leads nowhere else.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.numbers import UNEVEN
from tests.support.shards import write_shards

STORE, FIRST, SECOND = (f"flash-data-{os.getpid()}-{name}" for name in ("store", "first", "second"))
ADDRESSES = {STORE: "203.0.113.1", FIRST: "203.0.113.2", SECOND: "203.0.113.3"}
EXAMPLE = Path(__file__).parents[2] / "examples" / "plain_torch.py"
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
    "AWS_ENDPOINT_URL": f"http://{ADDRESSES[STORE]}:9000",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "cluster",
}
UPLOAD = """
import boto3, os, socket, sys, time, urllib.parse
store = urllib.parse.urlsplit(os.environ["AWS_ENDPOINT_URL"])
while socket.socket().connect_ex((store.hostname, store.port)):
    time.sleep(0.2)
client = boto3.client("s3")
client.create_bucket(Bucket="data")
for path in sys.argv[1:]:
    client.upload_file(path, "data", os.path.basename(path))
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, timeout=30)


@contextlib.contextmanager
def network():
    with contextlib.ExitStack() as undo:
        for host in ADDRESSES:
            ip("netns", "add", host)
            undo.callback(ip, "netns", "delete", host)
            ip("-n", host, "link", "set", "lo", "up")
        ip("-n", STORE, "link", "add", "cluster", "type", "bridge")
        for number, host in enumerate((FIRST, SECOND)):
            ip(
                "-n",
                STORE,
                "link",
                "add",
                f"port{number}",
                "type",
                "veth",
                "peer",
                "name",
                "cluster",
                "netns",
                host,
            )
            ip("-n", STORE, "link", "set", f"port{number}", "master", "cluster", "up")
        for host, address in ADDRESSES.items():
            ip("-n", host, "address", "add", f"{address}/24", "dev", "cluster")
            ip("-n", host, "link", "set", "cluster", "up")
        yield


@contextlib.contextmanager
def started(host, *command, **options):
    """Runs Python on a host. Its temporary folders are its own: each is an empty tmpfs that it alone sees."""
    private = 'mount -t tmpfs none "$0" && mount -t tmpfs none /dev/shm && cd "$0" && TMPDIR="$0" exec "$@"'
    with tempfile.TemporaryDirectory() as folder:
        words = ["ip", "netns", "exec", host, "sh", "-c", private, folder, sys.executable, *command]
        with subprocess.Popen(words, env=ENVIRONMENT, text=True, **options) as process:
            try:
                yield process
            finally:
                process.terminate()


def fill_store():
    with tempfile.TemporaryDirectory() as folder:
        paths = write_shards(folder, UNEVEN)
        with started(STORE, "-c", UPLOAD, *paths) as upload:
            assert upload.wait(120) == 0, "the shards were not uploaded"


def main():
    if os.geteuid() != 0 or not shutil.which("ip"):
        print("skipped: network namespaces need root and iproute2")
        return
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with network(), started(STORE, "-m", "moto.server", "-H", ADDRESSES[STORE], "-p", "9000", **quiet):
        fill_store()
        with contextlib.ExitStack() as stack:
            hosts = []
            for number, host in enumerate((FIRST, SECOND)):
                torchrun = (
                    f"-m torch.distributed.run --nnodes 2 --node-rank {number} --nproc-per-node 1".split()
                )
                meeting = ["--master-addr", ADDRESSES[FIRST], "--master-port", "29500"]
                script = [str(EXAMPLE), "s3://data/shard-{000000..000004}.tar", "--show-keys"]
                hosts.append(
                    stack.enter_context(started(host, *torchrun, *meeting, *script, stdout=subprocess.PIPE))
                )
            outputs = [host.communicate(timeout=300)[0] for host in hosts]
            assert [host.returncode for host in hosts] == [0, 0]
    steps = [[json.loads(line) for line in output.splitlines()] for output in outputs]
    assert len(steps[0]) == len(steps[1]) == 14, "the hosts took different steps"
    for epoch in range(2):
        keys = [int(key) for host in steps for step in host if step["epoch"] == epoch for key in step["keys"]]
        assert sorted(keys) == list(range(103)), f"epoch {epoch} lost or repeated samples"
    print("2 hosts, 2 epochs: 7 steps each and every sample once")


if __name__ == "__main__":
    main()
