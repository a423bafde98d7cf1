"""What a loader holds open. It is kept apart from the loader, so that dropping that releases it."""

from __future__ import annotations

import os
from typing import Any

from flash_data.core.reader import Reader
from flash_data.loading.run.executors import Executor
from flash_data.loading.run.passes import Pass
from flash_data.loading.run.peers import Peers
from flash_data.loading.run.skips import Skips
from flash_data.support import buffers


class Resources:
    def __init__(self, reader: Reader, max_skipped: int | float | None) -> None:
        self.reader, self._max_skipped = reader, max_skipped
        self._start_empty()

    def __reduce__(self) -> tuple[Any, ...]:
        return Resources, (self.reader, self._max_skipped)

    def _start_empty(self) -> None:
        self.skips = None if self._max_skipped is None else Skips(self._max_skipped)
        self.running: Pass | None = None
        self.executor: Executor | None = None
        self.peers: Peers | None = None
        self._owner = os.getpid()

    def claim(self) -> None:
        """A forked copy starts its own workers: the original's threads did not come along."""
        if os.getpid() != self._owner:
            self._inherited = self.running, self.executor, self.peers  # kept, so that nothing finalises them
            self._start_empty()

    def end_pass(self) -> None:
        running, self.running = self.running, None
        if running is not None and os.getpid() == self._owner:
            running.close()

    def end_workers(self) -> None:
        executor, self.executor = self.executor, None
        if executor is not None:
            executor.close()

    def close(self, error: BaseException | None = None) -> None:
        if os.getpid() != self._owner:  # a forked copy must not stop the original's workers
            return
        peers, executor, self.peers, self.executor = self.peers, self.executor, None, None
        if peers is not None and error is not None:
            peers.fail(error)
        elif peers is not None:
            peers.close()
        self.end_pass()
        if executor is not None:
            executor.close(at_once=error is not None)
            self.reader.close()
            buffers.release()
        if self.skips is not None:
            self.skips.report()
