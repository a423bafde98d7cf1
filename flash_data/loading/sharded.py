"""The steps of a sharded source, a round at a time: read, compare counts, hand over, serve.

Every collective is made here, on the thread that calls `next()`, at steps that all ranks agree on.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np

from flash_data.errors import DataError
from flash_data.loading.context import Context
from flash_data.loading.lane import Lane
from flash_data.loading.position import Position
from flash_data.loading.progress import Layout, Progress, Window, tally
from flash_data.loading.reader import Reader
from flash_data.loading.rounds import Round, giving_order, plan_round, serving_order, shortfall
from flash_data.loading.steps import SPARES, Job, Step, share
from flash_data.randomness import hashed
from flash_data.sources.base import ShardedSource, Traits

log = logging.getLogger("flash_data")
_STREAM_WINDOW_BATCHES = 8
_STREAM_WINDOW_RECORDS = 256
_BATCHED_WINDOW_BATCHES = 4


def layout_for(traits: Traits, context: Context, connected: bool) -> Layout:
    epoch, geometry = context.epoch, context.geometry
    hands = 1 if traits.split == "replicated" else epoch.world_size
    only = epoch.rank if hands > 1 and not connected else None
    ranks = epoch.world_size if only is None else 1
    batch = geometry.batch_size * (ranks if hands == 1 else 1)
    if traits.batched:
        records = batch * _BATCHED_WINDOW_BATCHES
    elif traits.split != "shards":
        records = max(batch * _STREAM_WINDOW_BATCHES, _STREAM_WINDOW_RECORDS)
    else:
        records = context.shuffle_window
    return Layout(
        hands=hands,
        only=only,
        pinned=traits.split == "own",
        lanes=traits.lanes if epoch.shuffle and traits.split == "shards" else 1,
        step=(geometry.batch_size, ranks, geometry.drop_last),
        batch_size=epoch.batch_size,
        records=records,
        bytes=context.window_bytes,
    )


def obstacles(saved: Layout, layout: Layout, traits: Traits) -> list[str]:
    """Why the rest of an epoch cannot be dealt from one layout to the other."""
    found = []
    if (saved.only, saved.pinned) != (layout.only, layout.pinned):
        found.append("the state was saved with another split between ranks, or by another unconnected rank")
    elif saved.hands != layout.hands and (saved.pinned or saved.only is not None):
        found.append(f"this source is split for {saved.hands} ranks, and there are now {layout.hands}")
    if traits.batched and saved.batch_size != layout.batch_size:
        found.append(f"this source made batches of {saved.batch_size}, and now of {layout.batch_size}")
    return found


class ShardedEpoch:
    def __init__(self, source: ShardedSource, context: Context, start: Position) -> None:
        traits = source._traits()
        self._layout = layout = layout_for(traits, context, context.peers is not None)
        self._view = source._for_epoch(context.epoch)
        self._shards = self._view._shards()
        self._replicated, self._is_stream = traits.split == "replicated", traits.split != "shards"
        self._context = replace(context, geometry=layout.geometry)
        self._order = replace(context.epoch, shuffle=context.epoch.shuffle and not self._is_stream)
        self._rank = context.epoch.rank if layout.only is None else 0
        self._reader_number = 0 if self._replicated else self._rank
        self._count = self._view._count() if layout.only is None else None
        self._position = start

    def steps(self) -> Generator[Step, None, None]:
        progress, served = self._starting_progress()
        dealt, saved = progress.dealt_state(), progress.windows
        reader = self._open(progress)
        try:
            reader.start_round(progress.round)
            while True:
                progress.windows = self._agree(reader, progress.round)
                if saved is not None and tally(saved) != tally(progress.windows):
                    raise DataError(
                        "the shards no longer hold what they held when the checkpoint was saved",
                        fix="restore them, or start from the checkpoint's weights without resuming.",
                    )
                plan = plan_round(*tally(progress.windows), self._layout.geometry)
                steps = self._serve(reader, progress, plan, {**dealt, **progress.round_state()}, served)
                progress.round, served, saved = progress.round + 1, 0, None
                while steps:  # popped, so that served records are freed
                    yield steps.popleft()
                if plan.final:
                    return
        finally:
            reader.close(interrupt=self._view._close)

    def _starting_progress(self) -> tuple[Progress, int]:
        """The progress to go on from, and how many steps of its round are done."""
        if self._position.shards is None:
            return Progress(self._layout), 0
        saved, steps = Progress.from_state(self._position.shards), self._position.round_step
        if saved.layout == self._layout:
            return saved, steps
        return saved.dealt_again(self._layout, steps, [shard.size for shard in self._shards], self._order), 0

    def _open(self, progress: Progress) -> Reader:
        view, shards, pinned, skips = self._view, self._shards, self._layout.pinned, self._context.skips
        hands = progress.queues([shard.size for shard in shards], self._order)
        queues = hands[self._reader_number]
        starts = progress.windows[self._reader_number] if progress.windows else [Window()] * len(queues)
        lanes = [
            Lane(
                queue,
                start,
                progress.pieces,
                lambda shard, cursor: view._chunks(0 if pinned else shard, cursor),
                lambda shard: shards[0 if pinned else shard].name,
                skips.add_shard if skips else None,
                opens_ahead=2 if len(queues) == 1 else 1,
            )
            for queue, start in zip(queues, starts, strict=True)
        ]
        batch = self._layout.geometry.global_batch // len(hands)
        return Reader(lanes, self._layout, batch, self._order.shuffle, self._context.timeout)

    def _agree(self, reader: Reader, number: int) -> list[list[Window]]:
        """Every reader's windows, once there is enough in them for a round."""
        peers, least = self._context.peers, 0
        while True:
            own = reader.windows(least)
            if peers is None:
                return [own]
            digests = [self._view._digest(record) for record in reader.ends(own)] if self._is_stream else []
            reports = peers.gather(("round", self._order.number, number), (own, digests))
            windows = [report[0] for report in reports]
            if self._is_stream:
                self._check_split(windows, [report[1] for report in reports], number)
            if self._replicated:
                return [own]
            least = shortfall(*tally(windows), self._layout.geometry)
            if not least:
                return windows

    def _check_split(self, windows: list[list[Window]], digests: list[list[str | None]], number: int) -> None:
        seen = list(zip(*tally(windows), digests, strict=True))
        alike = all(other == seen[0] for other in seen)
        if self._replicated and not alike:
            raise DataError(
                "the stream gives different samples on different ranks, so keeping a share of it on each "
                "would lose some",
                file=self._shards[0].name,
                fix="if it splits itself by rank, say so with fd.Stream(..., sharded=True); if it shuffles, "
                "give it a seed of its own that is the same on every rank.",
            )
        if not self._replicated and alike and number == 0 and any(digests[0]) and self._rank == 0:
            log.warning(
                "%s should split itself by rank, but starts with the same samples on every rank. If it does "
                "not split itself, pass it as fd.Stream(..., sharded=False).",
                self._shards[0].name,
            )

    def _serve(
        self, reader: Reader, progress: Progress, plan: Round, state: dict[str, Any], served: int
    ) -> deque[Step]:
        """This rank's steps in a round, less the first `served`."""
        assert progress.windows is not None
        context, me, key = self._context, self._reader_number, progress.round_key(self._order)
        position, sizes = self._position, plan.sizes[served:]
        padding = self._check_count(sizes, plan.final, sum(tally(progress.windows)[0]))
        records, ids = reader.take(plan.given[me], progress.windows[me])
        given = Job(records, hashed(context.epoch.key("samples"), ids)).pick(giving_order(key, plan, me))
        hand = self._hand_over(given, plan, key)
        spares = hand.spread(SPARES)

        steps: deque[Step] = deque()
        for number, job in enumerate(self._cut(hand, plan.sizes)[served:], served):
            samples = position.samples + plan.sizes[number]
            position = Position(position.epoch, position.step + 1, samples, False, state, number + 1)
            steps.append(Step(job, position, spares, number + 1 == len(plan.sizes)))
        for _ in range(padding):
            position = replace(position, step=position.step + 1)
            steps.append(Step(hand.part(0, 0), position, spares))
        if plan.final and steps:
            steps[-1] = steps[-1]._replace(position=position.finished())
        self._position = position
        if not plan.final:  # last, or this thread would have to share the GIL with the readers
            reader.start_round(progress.round + 1)
        return steps

    def _hand_over(self, given: Job, plan: Round, key: int | None) -> Job:
        me = self._reader_number
        outgoing = {to: given.part(start, stop) for donor, to, start, stop in plan.transfers if donor == me}
        donors = [transfer.donor for transfer in plan.transfers if transfer.receiver == me]
        parts = [given.part(0, plan.kept[me])]
        if outgoing or donors:
            assert self._context.peers is not None
            parts += self._context.peers.exchange(outgoing, donors)
        if not donors:
            return parts[0]
        hand = Job(
            [ref for part in parts for ref in part.refs], np.concatenate([part.seeds for part in parts])
        )
        return hand.pick(serving_order(key, len(hand.refs), me))

    def _cut(self, hand: Job, sizes: list[int]) -> list[Job]:
        """This rank's job in each step. A replicated stream's hand holds every rank's samples."""
        context, rank, ranks = self._context, self._rank, self._layout.geometry.world_size
        jobs, offset = [], 0
        for size in sizes:
            start, stop = share(size, rank, ranks)
            if self._replicated:
                jobs.append(hand.part(offset + start, offset + stop))
                offset += size
            else:
                jobs.append(hand.part(offset, offset + stop - start))
                offset += stop - start
        if sizes and sizes[-1] < ranks and context.epoch.train:
            size = sizes[-1]
            context.log_repeats(size)
            if self._replicated:
                jobs[-1] = hand.pick([offset - size + rank % size])
            elif context.peers is not None and rank < size:
                context.peers.exchange(dict.fromkeys(range(rank + size, ranks, size), jobs[-1]), [])
            elif context.peers is not None:
                jobs[-1] = context.peers.exchange({}, [rank % size])[0]
        return jobs

    def _check_count(self, sizes: list[int], final: bool, buffered: int) -> int:
        """Hold the data to the length it claimed. Returns how many steps must be added to reach it."""
        context, position = self._context, self._position
        if final and position.samples == 0 and (buffered or self._layout.only is None):
            context.check_enough(buffered)
        elif final and position.samples == 0:
            log.warning("Rank %d was dealt no samples: without a process group none can be handed to it.",
                        context.epoch.rank)  # fmt: skip
        elif final and context.equal_steps:
            context.check_enough(position.samples + sum(sizes))
        if self._count is None:
            return 0
        missing = context.geometry.count_steps(self._count) - position.step - len(sizes)
        if missing == 0 if final else missing > 0:
            return 0
        if missing > 0 and context.skips is not None:
            log.warning("Epoch %d is %d step(s) short of its length.", position.epoch, missing)
            return missing if context.epoch.train else 0
        found = position.samples + sum(sizes)
        raise DataError(
            f"the source's length is given as {self._count}, but it holds "
            f"{found if final else f'more than {found}'}",
            file=self._shards[0].name if self._shards else None,
            fix="correct length= or the index file, or leave the length out.",
        )
