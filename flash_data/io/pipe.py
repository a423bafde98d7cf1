"""The output of a `pipe:` command."""

from __future__ import annotations

import contextlib
import io
import os
import select
import signal
import subprocess
from typing import Any, cast

from flash_data.errors import DataError
from flash_data.io.transfer import Interrupted
from flash_data.io.urls import redact

SILENCE_SECONDS = 300.0
# Leads the command's process group, and kills it when our end of its input closes: even after a SIGKILL.
_GUARD = "read -r _; kill -s KILL 0"


class Pipe(io.RawIOBase):
    """Runs a shell command. Neither it nor its children outlive this object, or this process."""

    def __init__(self, url: str, timeout: float = SILENCE_SECONDS) -> None:
        self._name, self._timeout = redact(url), timeout
        self._process = os.getpid()
        self._interrupted = False
        self._children: list[subprocess.Popen[bytes]] = []
        if not hasattr(os, "killpg"):
            raise NotImplementedError(
                "A pipe: command needs a POSIX shell. On Windows, give a path or a URL."
            )
        import fcntl

        guard = subprocess.Popen(_GUARD, shell=True, stdin=subprocess.PIPE, process_group=0)
        self._children.append(guard)
        self._command = subprocess.Popen(
            url.removeprefix("pipe:"),
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            bufsize=0,
            process_group=guard.pid,
        )
        self._children.append(self._command)
        self._output = cast(io.FileIO, self._command.stdout)
        with contextlib.suppress(OSError, AttributeError):  # Linux can let the command run further ahead
            fcntl.fcntl(self._output, fcntl.F_SETPIPE_SZ, 1 << 20)
        self._ready = select.poll()
        self._ready.register(self._output, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        status = None
        if self._ready.poll(self._timeout * 1000):
            if count := self._output.readinto(buffer):
                return count
            with contextlib.suppress(subprocess.TimeoutExpired):  # its message would quote the command
                status = self._command.wait(self._timeout)
        if self._interrupted:
            raise Interrupted
        if status is None:
            raise DataError(
                f"the command neither wrote nor ended for {self._timeout:g} s",
                file=self._name,
                fix='check the command, or raise "timeout" in storage_options',
            )
        if status:
            raise DataError(
                f"the command ended with exit status {status}",
                file=self._name,
                fix="see its own messages on standard error, or run it by hand",
            )
        return 0

    def interrupt(self) -> None:
        self._interrupted = True
        if os.getpid() == self._process and self._children and self._children[0].returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._children[0].pid, signal.SIGKILL)

    def close(self) -> None:
        if not self.closed and os.getpid() == self._process:
            self.interrupt()
            for child in self._children:
                with child:  # closes its pipes and waits
                    child.kill()
        super().close()
