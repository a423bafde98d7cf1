"""Has the workers find the keys that `group_by` sorts by."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from flash_data.loading.plan.steps import Job, KeyJob, share
from flash_data.loading.run.executors import Executor, Pending
from flash_data.loading.run.peers import Peers

_MOST_AT_ONCE = 64  # a worker holds that many loaded samples


@dataclass(frozen=True)
class KeyFinder:
    executor: Executor
    peers: Peers | None
    workers: int
    timeout: float

    def own(self, job: Job) -> np.ndarray:
        """The keys of samples that only this rank holds."""
        count = len(job.seeds)
        step = max(1, min(_MOST_AT_ONCE, -(-count // max(1, self.workers))))
        parts = [self.executor.submit(KeyJob(*job.part(at, at + step))) for at in range(0, count, step)]
        try:
            return np.array([key for part in parts for key in self._result(part)], np.float64)
        finally:
            for part in parts:
                self.executor.abandon(part)

    def shared(self, job: Job, rank: int, world_size: int) -> np.ndarray:
        """The keys of samples that all ranks hold. Those that can talk divide the work."""
        if self.peers is None:
            return self.own(job)
        keys = self.own(job.part(*share(len(job.seeds), rank, world_size)))
        return np.concatenate(self.peers.gather("the keys of group_by", keys))

    def _result(self, part: Pending) -> list[float]:
        try:
            part.exception(self.timeout)
        except TimeoutError:
            raise TimeoutError(
                f"The keys for group_by were not ready after {self.timeout:g} s. Look for a stalled read, "
                "or raise timeout= if it is only slow."
            ) from None
        return part.result().batch
