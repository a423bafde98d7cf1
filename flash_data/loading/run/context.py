"""What the planners of an epoch's steps need to know."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from flash_data.core.reader import Epoch
from flash_data.loading.plan.steps import Geometry, check_enough
from flash_data.loading.run.grouping import KeyFinder
from flash_data.loading.run.peers import Peers
from flash_data.loading.run.skips import Skips

log = logging.getLogger("flash_data")


@dataclass(frozen=True)
class Context:
    """
    Attributes:
        peers: The other ranks; None on one rank, and where ranks were given without a process group.
        skips: None where errors are raised.
        equal_steps: Evaluation would hang on uneven steps.
        key_finder: None without `group_by`.
    """

    epoch: Epoch
    geometry: Geometry
    peers: Peers | None
    skips: Skips | None
    shuffle_window: int
    window_bytes: int
    timeout: float
    equal_steps: bool
    on_data_change: str = "raise"
    key_finder: KeyFinder | None = None

    @property
    def least_batch(self) -> int:
        """A training batch that skipping has left smaller is filled up."""
        return self.geometry.batch_size if self.geometry.drop_last else 1

    def check_enough(self, samples: int) -> None:
        check_enough(samples, self.geometry, self.epoch.train, self.equal_steps)

    def log_repeats(self, size: int) -> None:
        """Say so if the last training step, of `size` samples, must be filled up."""
        missing = self.geometry.world_size - size
        if self.epoch.train and missing > 0 and self.epoch.rank == 0:
            log.warning(
                "Epoch %d repeats %d sample(s), to give each of %d ranks a last batch.",
                *(self.epoch.number, missing, self.geometry.world_size),
            )
