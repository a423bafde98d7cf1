"""How a number of samples becomes steps. Pure functions, shared by every shape of source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flash_data.errors import DataError
from flash_data.loading.plan.position import Position


class Job(NamedTuple):
    """What a worker needs for one batch: indices or records, and a seed for each."""

    refs: Any
    seeds: np.ndarray

    def part(self, start: int, stop: int) -> Job:
        return Job(self.refs[start:stop], self.seeds[start:stop])

    def pick(self, places: Sequence[int] | np.ndarray) -> Job:
        places = np.asarray(places, np.int64)
        if isinstance(self.refs, np.ndarray):
            return Job(self.refs[places], self.seeds[places])
        return Job(np.fromiter(self.refs, object, len(self.refs))[places].tolist(), self.seeds[places])

    def spread(self, most: int) -> Job:
        """A few samples from all over this job."""
        size = len(self.seeds)
        step = max(1, size // most)
        return Job(self.refs[::step][:most], self.seeds[::step][:most])


class KeyJob(Job):
    """Its result is each sample's key for `group_by`, and not a batch."""


def joined(jobs: Sequence[Job]) -> Job:
    refs = [job.refs for job in jobs]
    together = np.concatenate(refs) if isinstance(refs[0], np.ndarray) else [r for some in refs for r in some]
    return Job(together, np.concatenate([job.seeds for job in jobs]))


class PlannedStep(NamedTuple):
    """One rank's part of a step.

    Attributes:
        spares: Given the step's number, single samples that can stand in for skipped ones.
        neighbours: [n, 2], the seeds of the round's samples that are stored one after the other. None where
            the source is read at enough places to mix it in any case.
    """

    job: Job
    position: Position
    spares: Callable[[int], Iterator[Job]]
    ends_round: bool = False
    neighbours: np.ndarray | None = None


SPARES = 16


@dataclass(frozen=True)
class Geometry:
    batch_size: int
    world_size: int
    drop_last: bool

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    def step_size(self, remaining: int) -> int:
        """The next step's number of samples on all ranks together; 0 ends the epoch.

        The last two steps share what is left, so that no rank's batch is empty. The rule needs no memory
        and, above batch size 1, only the global batch: so it holds across a resume on other ranks.
        """
        full = self.global_batch
        if remaining < full:
            return 0 if self.drop_last else remaining
        if remaining >= 2 * full or remaining == full or self.drop_last or self.batch_size == 1:
            return full
        return (remaining + 1) // 2

    def step_sizes(self, remaining: int) -> list[int]:
        sizes = []
        while size := self.step_size(remaining):
            sizes.append(size)
            remaining -= size
        return sizes

    def count_steps(self, samples: int) -> int:
        return samples // self.global_batch if self.drop_last else -(-samples // self.global_batch)

    def idles_last(self, samples: int, rank: int) -> bool:
        """Whether nothing is left for this rank in the last step."""
        return self.batch_size == 1 and not self.drop_last and 0 < samples % self.world_size <= rank


def share(size: int, rank: int, world_size: int) -> tuple[int, int]:
    """Where a rank's part of a step of `size` samples starts and stops."""
    each, extra = divmod(size, world_size)
    start = rank * each + min(rank, extra)
    return start, start + each + (rank < extra)


def check_enough(samples: int, geometry: Geometry, train: bool, equal_steps: bool) -> None:
    """Refuse an epoch that would be empty on some rank, or uneven where that would hang."""
    ranks = geometry.world_size
    if samples == 0:
        raise DataError("the source has no samples", fix="check its path, filter and split.")
    if geometry.drop_last and samples < geometry.global_batch:
        raise DataError(
            f"drop_last=True leaves no batch: there are {samples} samples, "
            f"and a step takes {geometry.global_batch}",
            fix="lower batch_size, or set drop_last=False.",
        )
    if not train and samples < ranks:
        raise DataError(
            f"evaluation has fewer samples ({samples}) than ranks ({ranks}), so a rank would get no batch",
            fix="evaluate on fewer devices or on more samples.",
        )
    if not train and equal_steps and geometry.idles_last(samples, ranks - 1):
        raise ValueError(
            f"At batch size 1, {samples} samples cannot give {ranks} ranks the same number of steps, and "
            "this strategy would hang on uneven ones. Set eval_batch_size to 2 or more."
        )
