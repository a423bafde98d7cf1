"""A job in a process group of its own, which runs only during its turn, and what that group uses."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.environments import ROOT, Environment

_SAMPLING_SHARE = 0.01  # of one core, for reading memory figures
_EXIT_SECONDS = 2


class JobFailed(Exception):
    pass


class Turn(NamedTuple):
    value: Any
    seconds: float
    cpu: float
    other_cpu: float


class Job:
    """Runs the generator `module:function` with JSON `arguments`, one value a turn, pinned to `cpus`.

    A turn's clock starts before the group is continued and ends after it is stopped, so no worker can
    prefetch off the clock.
    """

    def __init__(
        self, job: str, arguments: dict[str, Any], environment: Environment, cpus: Sequence[int], log: Path
    ) -> None:
        self.peak_memory = 0
        self._order = {"job": job, "arguments": arguments, "cpus": list(cpus)}
        self._environment = environment
        self._log = log
        self._process: subprocess.Popen | None = None
        self._cpu = 0.0

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def turn(self, timeout: float) -> Turn:
        """Run until the next value. Raises JobFailed, having ended the job, if none comes."""
        machine_before = _machine_cpu()
        start = time.perf_counter()
        if self._process is None:
            self._start()
        else:
            with contextlib.suppress(ConnectionError):
                self._channel.sendall(b".")
            self._signal(signal.SIGCONT)
        try:
            value = self._receive(timeout)
        except JobFailed:
            self.close()
            raise
        self._signal(signal.SIGSTOP)
        seconds = time.perf_counter() - start
        machine = _machine_cpu() - machine_before
        before, self._cpu = self._cpu, sum(map(_cpu_seconds, self._tree()))
        self._sample_memory()
        return Turn(value, seconds, self._cpu - before, max(0.0, machine - (self._cpu - before)))

    def dismiss(self) -> None:
        """Tell the job to end, without waiting for it."""
        if self._process is not None:
            self._channel.close()
            self._signal(signal.SIGCONT)

    def close(self) -> None:
        """Give the job a moment to clean up its files and shared memory, then kill what is left."""
        if self._process is None:
            return
        self.dismiss()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._process = None

    def _start(self) -> None:
        self._channel, theirs = socket.socketpair()
        order = json.dumps({**self._order, "channel": theirs.fileno()})
        variables = self._environment.process_variables()
        variables.pop("OMP_NUM_THREADS", None)  # figures should not depend on the shell they were run from
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [str(self._environment.python), "-m", "benchmarks.child", order],
                cwd=ROOT,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def _receive(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        pause, received = 0.1, b""
        while not received.endswith(b"\n"):
            if select.select([self._channel], [], [], pause)[0]:
                with contextlib.suppress(ConnectionError):
                    if data := self._channel.recv(1 << 16):
                        received += data
                        continue
                time.sleep(0.05)  # it is on its way out
            if self._process.poll() is not None:
                raise JobFailed(f"its process ended with status {self._process.returncode}")
            if time.monotonic() > deadline:
                raise JobFailed(f"no answer in {timeout:g} s")
            start = time.thread_time()
            self._sample_memory()
            pause = min(2, max(0.1, (time.thread_time() - start) / _SAMPLING_SHARE))
        message = json.loads(received)
        if "error" in message:
            raise JobFailed(message["error"])
        return message["value"]

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _tree(self) -> list[psutil.Process]:
        try:
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def _sample_memory(self) -> None:
        self.peak_memory = max(self.peak_memory, sum(_memory(process.pid) for process in self._tree()))


def _memory(pid: int) -> int:
    """Bytes of anonymous and shared memory, each page divided among the processes that map it.

    Mapped files are left out: they are page cache, which a loader that calls read() uses just as much.
    """
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))


def _cpu_seconds(process: psutil.Process) -> float:
    """With the children that have ended, such as the workers of earlier epochs."""
    try:
        times = process.cpu_times()
    except psutil.NoSuchProcess:
        return 0.0
    return times.user + times.system + times.children_user + times.children_system


def _machine_cpu() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system
