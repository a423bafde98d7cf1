"""What a loader holds open. It is kept apart from the loader, so that dropping that releases it."""

from __future__ import annotations

import os
from typing import Any

from flash_data.core.reader import Reader
from flash_data.loading.run.ahead import NextEpoch
from flash_data.loading.run.lane_process import LaneProcess
from flash_data.loading.run.passes import Pass
from flash_data.loading.run.processes import Executor
from flash_data.loading.run.ranks import Peers
from flash_data.loading.run.skips import Skips
from flash_data.support import buffers


class Resources:
    """
    Attributes:
        lanes_saw: What the reading process was forked with.
        workers_saw: The same for worker processes. None if that could not be told.
    """

    def __init__(self, reader: Reader, max_skipped: int | float | None) -> None:
        self.reader, self._max_skipped = reader, max_skipped
        self._start_empty()

    def __reduce__(self) -> tuple[Any, ...]:
        return Resources, (self.reader, self._max_skipped)

    def _start_empty(self) -> None:
        self.skips = self.new_skips()
        self.running: Pass | None = None
        self.next_epoch: NextEpoch | None = None
        self.executor: Executor | None = None
        self.lanes: LaneProcess | None = None
        self.peers: Peers | None = None
        self.lanes_saw: Any = None
        self.workers_saw: Any = None
        self._owner = os.getpid()

    def new_skips(self) -> Skips | None:
        return None if self._max_skipped is None else Skips(self._max_skipped)

    def end_pass(self) -> None:
        if os.getpid() != self._owner:  # a forked copy, to which the original's threads did not come along
            self._inherited = dict(vars(self))  # kept, so that nothing finalises them
            self._start_empty()
        running, self.running = self.running, None
        if running is not None:
            running.close()

    def end_next_epoch(self) -> None:
        next_epoch, self.next_epoch = self.next_epoch, None
        if next_epoch is not None:
            next_epoch.running.close()

    def end_workers(self, at_once: bool = False) -> None:
        at_once |= self.next_epoch is not None  # nobody wants what they are making
        self.end_next_epoch()
        executor, self.executor = self.executor, None
        if executor is not None:
            executor.close(at_once)

    def end_lanes(self, at_once: bool = False) -> None:
        """Their workers go too, which hold the file that the two share."""
        self.end_workers(at_once)
        lanes, self.lanes = self.lanes, None
        if lanes is not None:
            lanes.close(at_once)

    def close(self, error: BaseException | None = None) -> None:
        if os.getpid() != self._owner:  # a forked copy must not stop the original's workers
            return
        peers, self.peers = self.peers, None
        if peers is not None and error is not None:
            peers.fail(error)
        elif peers is not None:
            peers.close()
        has_run = self.executor is not None
        self.end_pass()
        self.end_lanes(at_once=error is not None)
        if has_run:
            self.reader.close()
            buffers.release()
        if self.skips is not None:
            self.skips.report()
