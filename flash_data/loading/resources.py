"""What a loader holds open. It is kept apart from the loader, so that dropping that releases it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from flash_data.loading.executors import Executor
from flash_data.loading.passes import Pass
from flash_data.loading.peers import Peers
from flash_data.loading.skips import Skips
from flash_data.sources.base import Source


@dataclass
class Resources:
    source: Source
    skips: Skips | None
    running: Pass | None = None
    executor: Executor | None = None
    peers: Peers | None = None
    _owner: int = field(default_factory=os.getpid)

    def end_pass(self) -> None:
        running, self.running = self.running, None
        if running is not None and os.getpid() == self._owner:
            running.close()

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
            self.source._close()
        if self.skips is not None:
            self.skips.report()
