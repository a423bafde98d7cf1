"""Runs tests/portable.py with the calls taken away that Windows or macOS lack, in its workers too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems run tests/portable.py itself")

LIKE_MACOS = """
import ctypes, os, torch  # its Linux build needs them while it is imported
del os.fork, os.register_at_fork, os.sched_getaffinity, os.sched_getscheduler
vars(os).pop("memfd_create", None)  # conda's Pythons have none
ctypes.CDLL.memfd_create = None
"""
LIKE_WINDOWS = f"""{LIKE_MACOS}
import mmap, select, signal, socket, sys
del os.pread, os.preadv, os.pwrite, os.pwritev, os.killpg, os.getuid, os.geteuid, os.lockf, os.O_CLOEXEC
del mmap.MAP_PRIVATE, mmap.MAP_SHARED, mmap.PROT_READ, mmap.MADV_RANDOM, mmap.MADV_WILLNEED
del select.poll, signal.SIGUSR1, signal.SIGUSR2, socket.send_fds, socket.recv_fds
sys.modules["fcntl"] = sys.modules["flash_data.codecs._guard"] = None
"""


def run(system, tmp_path, *arguments):
    (tmp_path / "sitecustomize.py").write_text(system)
    (tmp_path / "temporary").mkdir()
    variables = {
        "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}",
        "TMPDIR": str(tmp_path / "temporary"),
        "USER": "a",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=220
    )


def test_reading_needs_no_posix_call(tmp_path):
    done = run(
        LIKE_WINDOWS,
        tmp_path,
        "-m",
        "tests.portable",
        "shards",
        "files",
        "episodes",
        "workers",
        "workers_between_epochs",
    )
    assert done.stdout.count(": ok") == 5, done.stderr


@pytest.mark.slow
def test_everything_works_with_spawn(tmp_path):
    done = run(LIKE_MACOS, tmp_path, "-m", "tests.portable", "workers_of_other_sources", "caches", "training")
    assert done.stdout.count(": ok") == 3, done.stderr
    assert not list(tmp_path.glob("temporary/flash_data*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("fd.as_source([1]).map(lambda n: n)", 'or pass executor="thread"'),
        ("'pipe:true'", "needs a POSIX shell"),
    ],
)
def test_what_cannot_work_says_why(tmp_path, source, advice):
    done = run(
        LIKE_WINDOWS, tmp_path, "-c", f"import flash_data as fd; list(fd.Loader({source}, num_workers=1))"
    )
    assert advice in done.stderr
