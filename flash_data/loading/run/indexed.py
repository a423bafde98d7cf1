"""The steps of an indexed source: one global order, cut by rank. Ranks need not talk."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from itertools import chain

import numpy as np

from flash_data.loading.plan.position import Position
from flash_data.loading.plan.steps import SPARES, Job, PlannedStep, share
from flash_data.loading.run.context import Context
from flash_data.sources.reader import IndexedReader
from flash_data.support.randomness import hashed

_POSITIONS_AT_ONCE = 1 << 15


def indexed_steps(
    reader: IndexedReader, context: Context, start: Position
) -> Generator[PlannedStep, None, None]:
    epoch, geometry = context.epoch, context.geometry
    total = reader.epoch_size()
    context.check_enough(total)
    if context.skips is not None:
        context.skips.start_epoch(total // geometry.world_size)
    order, key, may_repeat = reader.order(epoch), epoch.key("samples"), reader.may_repeat()

    def job_at(positions: np.ndarray) -> Job:
        indices = np.asarray(order(positions), np.int64)
        return Job(indices, hashed(key, positions if may_repeat else indices))

    def spares() -> Iterator[Job]:
        for position in chain(np.arange(SPARES) * total // SPARES, range(total)):
            yield job_at(np.array([position]))

    done, step = start.samples, start.step
    while geometry.step_size(total - done):
        spans: list[tuple[int, int, int]] = []
        while len(spans) * geometry.batch_size < _POSITIONS_AT_ONCE:
            size = geometry.step_size(total - done)
            if not size:
                break
            context.log_repeats(size)
            first, stop = share(size, epoch.rank, geometry.world_size)
            if first == stop and epoch.train:
                first, stop = epoch.rank % size, epoch.rank % size + 1
            spans.append((done + first, done + stop, done + size))
            done += size
        job = job_at(np.concatenate([np.arange(first, stop) for first, stop, _ in spans]))
        offset = 0
        for first, stop, samples in spans:
            step += 1
            position = Position(epoch.number, step, samples, ended=not geometry.step_size(total - samples))
            yield PlannedStep(job.part(offset, offset + stop - first), position, spares)
            offset += stop - first
