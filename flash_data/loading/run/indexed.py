"""The steps of an indexed source: one global order, cut by rank. Ranks need not talk."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from itertools import chain

import numpy as np

from flash_data.core.reader import IndexedReader
from flash_data.loading.plan.steps import (
    SPARES,
    Job,
    PlannedStep,
    Position,
    grouped_order,
    packed,
    share,
    unpacked,
)
from flash_data.loading.run.passes import Context
from flash_data.support.randomness import hashed

_POSITIONS_AT_ONCE = 1 << 15
_MOST_GROUPED_STEPS = 64  # more would hardly tighten the batches, and would delay the first


def indexed_steps(
    reader: IndexedReader, context: Context, start: Position
) -> Generator[PlannedStep, None, None]:
    epoch, batching = context.epoch, context.batching
    total = reader.epoch_size()
    context.check_enough(total)
    if context.skips is not None:
        context.skips.start_epoch(total // batching.world_size)
    order = reader.order(epoch)
    key = epoch.key("samples")
    may_repeat = reader.may_repeat()

    def job_at(positions: np.ndarray) -> Job:
        indices = np.asarray(order(positions), np.int64)
        return Job(indices, hashed(key, positions if may_repeat else indices))

    def spares(step: int) -> Iterator[Job]:
        draws = hashed(epoch.key("spares", step, epoch.rank), np.arange(max(SPARES, context.least_batch)))
        for position in chain((draws % np.uint64(total)).tolist(), range(total)):
            yield job_at(np.array([position]))

    done, step = start.samples, start.step
    window = start.grouped
    most_steps = -(-_POSITIONS_AT_ONCE // batching.batch_size)
    while batching.step_size(total - done):
        within = np.zeros(0, np.int64) if window is None else unpacked(window[1])
        if window is not None and done >= window[0] + len(within):
            window = None
        if window is None and context.key_finder is not None:
            sizes = _window_sizes(total - done, context)
            sorted_together = job_at(np.arange(done, done + sum(sizes)))
            keys = context.key_finder.shared(sorted_together, epoch.rank, batching.world_size)
            within = grouped_order(keys, sizes, epoch.key("groups", done) if epoch.shuffle else None)
            window = [done, packed(within)]
        end = total if window is None else window[0] + len(within)
        spans: list[tuple[int, int, int]] = []
        while len(spans) < most_steps and done < end:
            size = batching.step_size(total - done)
            if not size:
                break
            first, stop = share(size, epoch.rank, batching.world_size)
            if size < batching.world_size and context.fills_last_step:
                context.log_repeats(batching.world_size - size, batching.world_size)
                first, stop = epoch.rank % size, epoch.rank % size + 1
            spans.append((done + first, done + stop, done + size))
            done += size
        positions = np.concatenate([np.arange(first, stop) for first, stop, _ in spans])
        if window is not None:  # after a change of batch size, a step may reach past its end
            inside = positions < end
            positions[inside] = window[0] + within[positions[inside] - window[0]]
        job, offset = job_at(positions), 0
        for first, stop, samples in spans:
            step += 1
            position = Position(epoch.number, step, samples, grouped=window)
            position = position if batching.step_size(total - samples) else position.finished()
            yield PlannedStep(job.part(offset, offset + stop - first), position, spares)
            offset += stop - first


def _window_sizes(remaining: int, context: Context) -> list[int]:
    """The steps whose samples are sorted together.

    The last step is never alone in its window: a rank that idles in it would not come to share its keys.
    """
    batching = context.batching
    steps = min(_MOST_GROUPED_STEPS, max(2, context.shuffle_window // batching.global_batch))
    if remaining < (steps + 2) * batching.global_batch:
        return batching.step_sizes(remaining)
    return [batching.global_batch] * steps
