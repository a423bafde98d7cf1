"""The steps of a sharded source, a round at a time: read, compare counts, hand over, serve.

Every collective is made here, on the thread that calls `next()`, at steps that all ranks agree on.
"""

from __future__ import annotations

import functools
import logging
from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from flash_data.core.reader import ShardedReader, Spread, Traits, walk_records
from flash_data.errors import DataError
from flash_data.loading.plan.shards import (
    SHUFFLE_WINDOW,
    WINDOW_BYTES,
    Check,
    Progress,
    Round,
    ShardAssignment,
    Window,
    giving_order,
    plan_round,
    serving_order,
    shortfall,
    tally,
    weights_of,
)
from flash_data.loading.plan.steps import (
    SPARES,
    Job,
    PlannedStep,
    Position,
    grouped_order,
    joined,
    packed,
    share,
    unpacked,
)
from flash_data.loading.run.lane import FEWEST_LANES, LaneOrders, LaneReader, ShardsChanged, shards_changed
from flash_data.loading.run.lane_process import DistantLanes, LaneProcess
from flash_data.loading.run.passes import Context
from flash_data.loading.run.skips import LaneNotes
from flash_data.sources.streams.state import StreamChanged
from flash_data.support.randomness import hashed, key_of

log = logging.getLogger("flash_data")
_COMPARED_AT_FIRST = 32
_STREAM_WINDOW_BATCHES = 8
_STREAM_WINDOW_RECORDS = 256
_REBATCHED_STREAM_RECORDS = 2048
_BATCHED_WINDOW_BATCHES = 4
_USUAL_LANES = 64
_MOST_LANES_OF_ALL_RANKS = 8192  # every rank is told every lane's position
_LEAST_BYTES_A_LANE = 128 << 10


Lanes = LaneReader | DistantLanes


class ShardedEpoch:
    """
    Args:
        process: Where the lanes run, if not here.
        is_early: The epoch before is still running, and this one may never be wanted. Its steps then begin
            with None, once reading has started, and there are none if the first window has a fault.
    """

    def __init__(
        self,
        source: ShardedReader,
        context: Context,
        start: Position,
        process: LaneProcess | None = None,
        is_early: bool = False,
    ) -> None:
        self._process, self._is_early, self._notes = process, is_early, LaneNotes()
        self._traits = traits = source.traits()
        assignment = assignment_for(traits, context)
        self._replicated, self._is_stream = traits.split == "replicated", traits.split != "shards"
        self._context = replace(context, batching=assignment.batching)
        self._order = replace(context.epoch, shuffle=context.epoch.shuffle and not self._is_stream)
        self._rank = context.epoch.rank if assignment.solo_rank is None else 0
        self._reader_number = 0 if self._replicated else self._rank
        self._position = start
        self._saved = saved = None if start.shards is None else Progress.from_state(start.shards)
        self._spread = self._agreed_spread(source, assignment) if self._order.shuffle else Spread(1)

        # A begun epoch keeps the parts it was cut into, and if it can its lanes, wherever the data is now.
        assignment = replace(assignment, cut=self._spread.cut if saved is None else saved.assignment.cut)
        self._epoch = replace(context.epoch, cut=assignment.cut, faults=list(saved.faults if saved else ()))
        self._shards = source.for_epoch(self._epoch).shards()
        if saved is not None and assignment.continues(saved.assignment):
            assignment = saved.assignment
        elif self._order.shuffle:
            assignment = _spread_out(assignment, self._spread, len(self._shards))
        buffer_bytes = assignment.bytes // assignment.lanes
        self._epoch = replace(
            self._epoch, streams=assignment.lanes, buffer_bytes=buffer_bytes, by_reference=True
        )
        self._view = source.for_epoch(self._epoch)
        self._assignment, self._sizes = assignment, [shard.size for shard in self._shards]
        self._count = self._view.count() if assignment.solo_rank is None else None
        self._may_outgrow = False
        self._may_give_up = saved is not None and context.on_data_change == "new_epoch"

    def steps(self) -> Generator[PlannedStep | None, None, None]:
        skips, saved, served = self._context.skips, self._saved, self._position.round_step
        if skips is not None:
            alone = self._context.peers is None
            count = self._count and self._count // (self._assignment.batching.world_size if alone else 1)
            skips.start_epoch(count, len(self._shards))
        if saved is None:
            with suppress(_EpochGivenUp):
                yield from self._rounds(Progress(self._assignment), 0)
            return
        try:
            if saved.assignment == self._assignment:
                is_replayed = yield from self._rounds(saved, served)
                if is_replayed:
                    return
                self._may_outgrow = True
            rest = saved.dealt_again(self._assignment, served, self._sizes, self._order)
            yield from self._rounds(rest, 0)
        except _EpochGivenUp as reason:
            log.warning("Going on with the next epoch, because %s.", reason)

    def _rounds(self, progress: Progress, served: int) -> Generator[PlannedStep | None, None, bool]:
        """The steps after the first `served` of the current round. False if that round cannot be replayed."""
        dealt, saved = progress.dealt_state(), progress.windows
        reader = self._open(progress)
        try:
            reader.start_round(progress.round)
            if self._is_early:
                yield None
            while True:
                windows = self._agree(reader, progress.round)
                self._is_early = False
                if saved is not None and _outline(saved) != _outline(windows):
                    if self._context.skips is None:
                        raise _EpochGivenUp(shards_changed().cause) if self._may_give_up else shards_changed()
                    return False  # a shard that was skipped is back, or another has failed
                progress.windows, progress.faults = windows, sorted(self._epoch.faults)
                plan = plan_round(*tally(windows), self._assignment.batching)
                steps = self._serve(reader, progress, plan, {**dealt, **progress.round_state()}, served)
                progress.round += 1
                progress.orders = []
                served = 0
                saved = None
                while steps:  # popped, so that served records are freed
                    yield steps.popleft()
                    reader.tidy()
                if plan.final:
                    return True
        finally:
            reader.close()

    def _agreed_spread(self, source: ShardedReader, assignment: ShardAssignment) -> Spread:
        spread, peers = source.spread(), self._context.peers
        if peers is not None:
            spreads = peers.gather(("spread", self._order.number), spread)
            return max(spreads, key=lambda other: other.sure)
        if assignment.solo_rank is not None and not spread.sure:
            raise DataError(
                "the first shard cannot be reached, and ranks without a process group need it to cut alike",
                file=source.shards()[0].name,
                fix="check the storage, or start a process group.",
            )
        return spread

    def _open(self, progress: Progress) -> Lanes:
        assignment = self._assignment
        queues_by_rank = progress.queues(self._sizes, self._order)
        queues = queues_by_rank[self._reader_number]
        checks = defaultdict[int, list[Check]](list)
        for check in progress.open_checks():
            checks[check.shard].append(check)
        weights = [1] * len(queues)
        if assignment.stratified:
            sizes = weights_of(self._sizes)
            weights = [max(1, sum(sizes[shard] for shard in queue)) for queue in queues]
        orders = LaneOrders(
            epoch=self._epoch,
            assignment=assignment,
            queues=queues,
            starts=progress.windows[self._reader_number] if progress.windows else [Window()] * len(queues),
            weights=weights,
            pieces=progress.pieces,
            checks=dict(checks),
            batch=assignment.batching.global_batch // len(queues_by_rank),
            shuffled=self._order.shuffle,
            threads=self._spread.threads,
            timeout=self._context.timeout,
            skips=self._context.skips is not None,
            is_stream=self._is_stream,
        )
        if self._process is not None:
            return self._process.open(orders, self._notes)
        return LaneReader(self._view, orders, self._notes)

    def _spares(self, held: Job, step: int) -> Iterator[Job]:
        """Single samples: from this round, then from the start of other shards, then from all of them."""
        yield from held.singly(self._order.key("spares", step))
        if self._traits.one_reader:
            return
        spaced = range(0, len(self._shards), -(-len(self._shards) // SPARES))
        for most, shards in ((1, spaced), (None, range(len(self._shards)))):
            for shard in shards:
                with suppress(DataError), closing(walk_records(self._view, shard)) as records:
                    for record, _ in islice(records, most):
                        yield Job([record], hashed(self._order.key("spare"), np.array([shard])))

    def _agree(self, reader: Lanes, number: int) -> list[list[Window]]:
        """Every reader's windows, once there is enough in them for a round."""
        peers, skips, faults = self._context.peers, self._context.skips, self._epoch.faults
        least = 0
        while True:
            own = self._own_windows(reader, least)
            if skips is not None:
                skips.add_shards(self._notes)
            if peers is None:
                if skips is not None:
                    skips.judge()
                return [own]
            compared = []
            if self._is_stream and isinstance(reader, LaneReader):
                compared = reader.spread(own, 2 if number else _COMPARED_AT_FIRST)
            own_digests = [self._view.digest(record) for record in compared]
            reports = self._context.gather(("round", self._order.number, number), (own, own_digests, faults))
            windows, digests, all_faults = map(list, zip(*reports, strict=True))
            faults[:] = map(list, sorted({tuple(fault) for some in all_faults for fault in some}))
            if self._is_stream:
                self._check_split(windows, digests, number)
            if self._replicated:
                return [own]
            least = shortfall(*tally(windows), self._assignment.batching)
            if not least:
                return windows

    def _own_windows(self, reader: Lanes, least: int) -> list[Window]:
        """Where a change of the data may end the epoch, all ranks give it up together."""
        if not (self._may_give_up or self._is_early):
            return reader.windows(least)
        reasons = (DataError, TimeoutError) if self._is_early else (ShardsChanged, StreamChanged)
        try:
            windows, change = reader.windows(least), None
        except reasons as error:
            windows, change = [], error.cause if isinstance(error, DataError) else str(error)
        if self._is_early and any(fault for fault, *_ in self._notes):
            change = "a shard is lost"  # which must count in its own epoch, if that comes
        peers = self._context.peers
        changes = [change] if peers is None else peers.gather("changes since the checkpoint", change)
        if any(changes):
            raise _EpochGivenUp(next(filter(None, changes)))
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
        # Samples that hardly differ, as stand-in data has them, may be alike by chance.
        telling = [tuple(some) for some in digests if len(set(some)) > max(1, len(some) // 2)]
        if not self._replicated and number == 0 and len(set(telling)) < len(telling):
            raise DataError(
                "the stream should split itself by rank, but gives the same samples on several ranks",
                file=self._shards[0].name,
                fix="split it by the `rank` and `world_size` that it is given, or pass it as "
                "fd.Stream(..., sharded=False).",
            )

    def _serve(
        self, reader: Lanes, progress: Progress, plan: Round, state: dict[str, Any], served: int
    ) -> deque[PlannedStep]:
        """This rank's steps in a round, less the first `served`."""
        assert progress.windows is not None
        context = self._context
        me = self._reader_number
        key = progress.round_key(self._order)
        position, sizes = self._position, plan.sizes[served:]
        unserved = sum(tally(progress.windows)[0]) - sum(plan.sizes[:served])
        padding = self._check_count(sizes, plan.final, unserved)
        order = giving_order(key, plan, me, progress.stratifies(plan))
        records, ids = reader.take(plan.given[me])
        seeds = hashed(context.epoch.key("samples"), ids)
        given, neighbours = Job(records, seeds).pick(order), None
        if self._assignment.cut is None:
            neighbours = np.stack([seeds[:-1], seeds[1:]], 1)[np.diff(ids) == 1]
        held = self._hand_over(given, plan, key)
        spares = functools.partial(self._spares, held.spread(max(SPARES, self._context.least_batch)))
        orders = progress.orders if served else self._grouped(held, plan.sizes, key)
        if orders:
            held = held.pick(unpacked(orders[me]))
            state = {**state, "orders": orders}

        steps: deque[PlannedStep] = deque()
        for number, job in enumerate(self._cut(held, plan.sizes)[served:], served):
            before = replace(position, shards=state, round_step=number) if context.is_rebatched else None
            samples = position.samples + plan.sizes[number]
            position = Position(position.epoch, position.step + 1, samples, False, state, number + 1)
            ends_round = number + 1 == len(plan.sizes)
            steps.append(PlannedStep(job, position, spares, ends_round, neighbours, plan.final, before))
        for _ in range(padding):
            position = replace(position, step=position.step + 1)
            steps.append(PlannedStep(held.part(0, 0), position, spares))
        if plan.final and steps:
            steps[-1] = steps[-1]._replace(position=position.finished())
        self._position = position
        if not plan.final:  # last, or this thread would have to share the GIL with the readers
            reader.start_round(progress.round + 1)
        return steps

    def _grouped(self, held: Job, sizes: list[int], key: int | None) -> list[str]:
        """Each reader's order of its records. All shuffle batches alike, so that none lags in a step."""
        finder, peers = self._context.key_finder, self._context.peers
        ranks = self._assignment.batching.world_size
        if finder is None:
            return []
        key = None if key is None else key_of(key, "groups")
        if self._replicated:
            return [packed(grouped_order(finder.shared(held, self._rank, ranks), sizes, key))]
        own = [stop - start for start, stop in (share(size, self._rank, ranks) for size in sizes)]
        order = packed(grouped_order(finder.own(held), own, key))
        return [order] if peers is None else peers.gather("the orders of group_by", order)

    def _hand_over(self, given: Job, plan: Round, key: int | None) -> Job:
        me = self._reader_number
        outgoing = {to: given.part(start, stop) for donor, to, start, stop in plan.transfers if donor == me}
        donors = [transfer.donor for transfer in plan.transfers if transfer.receiver == me]
        parts = [given.part(0, plan.kept[me])]
        if outgoing or donors:
            parts += self._exchange(outgoing, donors)
        if not donors:
            return parts[0]
        held = joined(parts)
        return held.pick(serving_order(key, len(held.refs), me))

    def _exchange(self, outgoing: dict[int, Job], senders: list[int]) -> list[Job]:
        assert self._context.peers is not None
        if self._process is not None:
            outgoing = {rank: job.unsealed() for rank, job in outgoing.items()}
        return self._context.peers.exchange(outgoing, senders)

    def _cut(self, held: Job, sizes: list[int]) -> list[Job]:
        """This rank's job in each step. A replicated stream holds every rank's samples."""
        context, rank, ranks = self._context, self._rank, self._assignment.batching.world_size
        jobs, offset = [], 0
        for size in sizes:
            start, stop = share(size, rank, ranks)
            if self._replicated:
                jobs.append(held.part(offset + start, offset + stop))
                offset += size
            else:
                jobs.append(held.part(offset, offset + stop - start))
                offset += stop - start
        if sizes and sizes[-1] < ranks and context.fills_last_step:
            size = sizes[-1]
            context.log_repeats(ranks - size, ranks)
            if self._replicated:
                jobs[-1] = held.pick([offset - size + rank % size])
            elif context.peers is not None and rank < size:
                self._exchange(dict.fromkeys(range(rank + size, ranks, size), jobs[-1]), [])
            elif context.peers is not None:
                jobs[-1] = self._exchange({}, [rank % size])[0]
        return jobs

    def _check_count(self, sizes: list[int], final: bool, buffered: int) -> int:
        """Hold the data to the length it claimed. Returns how many steps must be added to reach it."""
        context, position = self._context, self._position
        if final and position.samples == 0 and (buffered or self._assignment.solo_rank is None):
            context.check_enough(buffered)
        elif final and position.samples == 0:
            log.warning(
                "Rank %d was dealt no samples: without a process group none can be handed to it.",
                context.epoch.rank,
            )
        elif final and context.equal_steps:
            context.check_enough(position.samples + sum(sizes))
        if final and context.skips is not None:
            context.skips.end_of_reading(position.samples + sum(sizes))
        if self._count is None:
            return 0
        missing = context.batching.count_steps(self._count) - position.step - len(sizes)
        # A lost shard, or one lost before the checkpoint, leaves only the number of steps to hold it to.
        is_resumed = self._saved is not None
        may_have_lost = context.skips is not None and (is_resumed or context.skips.has_lost_shards())
        is_whole = final and not may_have_lost
        found = position.samples + (buffered if final else sum(sizes))
        has_its_steps = missing == 0 if final else missing > 0
        is_right = found == self._count if is_whole else has_its_steps
        if is_right or (missing <= 0 and self._may_outgrow):
            return 0
        if missing > 0 and context.skips is not None and not is_whole:
            log.warning("Epoch %d is %d step(s) short of its length.", position.epoch, missing)
            return missing if context.epoch.train else 0
        holds = found if final else f"more than {found}"
        raise DataError(
            f"the source's length is given as {self._count}, but it holds {holds}",
            file=self._shards[0].name if self._shards else None,
            fix="correct length= or the index file, or leave the length out.",
        )


class _EpochGivenUp(Exception):
    """The data has changed since the checkpoint, and the user has asked for a fresh epoch in that case."""


def _outline(windows: list[list[Window]]) -> list[Any]:
    return [(window.place, list(window.runs), window.exhausted) for lanes in windows for window in lanes]


def assignment_for(traits: Traits, context: Context) -> ShardAssignment:
    """The assignment with one lane and whole shards; see `_spread_out`."""
    epoch, batching = context.epoch, context.batching
    readers = 1 if traits.split == "replicated" else epoch.world_size
    solo_rank = epoch.rank if readers > 1 and context.is_solo else None
    ranks = epoch.world_size if solo_rank is None else 1
    batch = batching.batch_size * (ranks if readers == 1 else 1)
    if traits.batched:
        records = batch * _BATCHED_WINDOW_BATCHES
    elif traits.split != "shards" and context.is_rebatched:
        records = min(context.shuffle_window, _REBATCHED_STREAM_RECORDS) * batch // batching.batch_size
    elif traits.split != "shards":
        records = max(batch * _STREAM_WINDOW_BATCHES, _STREAM_WINDOW_RECORDS)
    else:
        records = context.shuffle_window
    return ShardAssignment(
        num_readers=readers,
        solo_rank=solo_rank,
        shard_per_rank=traits.split == "own",
        lanes=1,
        step=(batching.batch_size, ranks, batching.drop_last),
        batch_size=epoch.batch_size,
        records=records,
        bytes=context.window_bytes,
    )


def _spread_out(assignment: ShardAssignment, spread: Spread, shards: int) -> ShardAssignment:
    """With a lane for each sample of a batch, a batch has as many classes as one from a true shuffle."""
    affordable = min(
        assignment.bytes // max(_LEAST_BYTES_A_LANE, spread.record_bytes), assignment.records // 2
    )
    lanes = min(
        spread.lanes,
        max(_USUAL_LANES, assignment.batch_size),
        max(FEWEST_LANES, assignment.batch_size, affordable),
        max(FEWEST_LANES, _MOST_LANES_OF_ALL_RANKS // assignment.num_readers),
        -(-shards // assignment.num_readers),
    )
    # A window that was raised to mix sorted data must not end at a lane's first shard.
    first_shards = max(1, assignment.records // SHUFFLE_WINDOW, assignment.bytes // WINDOW_BYTES)
    return replace(assignment, lanes=max(1, lanes), stratified=True, first_shards=first_shards)
