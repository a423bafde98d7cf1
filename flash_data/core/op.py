"""Op: one step of the work on a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.info import Place as Place


class Op:
    """One step of a Task's work, on a whole Batch at once. Subclass it and define `apply`.

    Attributes:
        place: "native" for work that leaves Python's lock free most of the time, so that threads suit it.
            With "python", `executor="auto"` picks processes.
        is_random: It draws from its seeds, so it belongs to training and comes after any cache.
        defers: It only adds to the batch's Placement and reads no pixel, so nothing has to be decoded or
            moved for it.
        keeps_place: It defers, and adds no geometry either, so a recipe's colours may stay pending too.
    """

    place: Place = "python"
    is_random: bool = True
    defers: bool = False
    keeps_place: bool = False

    def needs_settled(self, batch: Batch) -> bool:
        """Whether what is pending must be applied to the batch's columns before this op can run."""
        return not self.defers or (
            batch.pending is not None and batch.pending.is_closed and not self.keeps_place
        )

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        """Do the work. It runs on several threads at once, and must not write to the batch's columns.

        Args:
            batch: Settled, unless the op `defers`.
            seeds: A uint64 for each sample. Draw from these alone, so that any workers give the same batches.
                In a deterministic step, such as `prepare`, there may be none.

        Returns:
            The changed batch.

        Raises:
            DataError: A sample is unusable. The loader then tries each alone, to find out which.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply(batch, seeds).")

    def explain(self) -> list[tuple[str, Place]]:
        """Its entries in `Task.explain`."""
        return [(type(self).__name__, self.place)]


class Reseeded(Op):
    """An op that draws from seeds of its own, so that its draws are not those of its neighbours."""

    def __init__(self, op: Op, derive: Callable[[np.ndarray], np.ndarray]) -> None:
        self.op, self._derive = op, derive
        self.place, self.is_random, self.defers = op.place, op.is_random, op.defers

    def needs_settled(self, batch: Batch) -> bool:
        return self.op.needs_settled(batch)

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        return self.op.apply(batch, self._derive(seeds) if self.is_random else seeds)

    def explain(self) -> list[tuple[str, Place]]:
        return self.op.explain()


def run_ops(ops: Iterable[Op], batch: Batch, seeds: np.ndarray | None) -> Batch:
    """Apply the ops in turn. Geometry may be left pending. Without seeds, none of them may be random."""
    seeds = np.zeros(0, np.uint64) if seeds is None else seeds
    for op in ops:
        batch = op.apply(batch.settled() if op.needs_settled(batch) else batch, seeds)
    return batch
