"""A sharded epoch on any number of ranks, from the loader's pure functions and real lanes, in one process."""

import json
from dataclasses import dataclass, field

import numpy as np

from flash_data.loading.lane import Lane, Quota
from flash_data.loading.progress import Layout, Progress, Window, lane_shares, tally
from flash_data.loading.rounds import giving_order, plan_round, serving_order, shortfall
from flash_data.loading.steps import share
from flash_data.sources.base import Chunk, Epoch

EPOCH = Epoch(seed=3, shuffle=True, train=True)


def layout(ranks, batch_size, window, drop_last=False):
    return Layout(ranks, None, False, 4, (batch_size, ranks, drop_last), batch_size, window, 1 << 60)


@dataclass
class Outcome:
    served: list = field(default_factory=list)  # arrays of sample numbers
    sizes: list = field(default_factory=list)  # for each step, each rank's batch size
    handed_over: int = 0
    state: str = ""
    round_step: int = 0


def simulate(counts, progress, stop_after=None, sizes=None):
    """Run to the epoch's end, or for `stop_after` steps. Shard i holds `counts[i]` consecutive numbers."""
    starts = np.cumsum([0, *counts]).tolist()

    def read(shard, cursor):
        for first in range(cursor or 0, counts[shard], 100):
            records = list(range(starts[shard] + first, starts[shard] + min(first + 100, counts[shard])))
            yield Chunk(records, np.ones(len(records), np.int64), first)

    geometry, outcome = progress.layout.geometry, Outcome()
    ranks = [
        [Lane(queue, Window(), progress.pieces, read, str, None, 0) for queue in hand]
        for hand in progress.queues(sizes or counts, EPOCH)
    ]
    while True:
        least = 2 * geometry.batch_size
        while least:
            progress.windows = [_fill(lanes, least, progress.layout.records) for lanes in ranks]
            least = shortfall(*tally(progress.windows), geometry)
        plan, key = plan_round(*tally(progress.windows), geometry), progress.round_key(EPOCH)
        hands = _hands(ranks, progress.windows, plan, key)
        outcome.handed_over += sum(stop - start for _, _, start, stop in plan.transfers)
        steps = plan.sizes if stop_after is None else plan.sizes[: stop_after - len(outcome.sizes)]
        sizes_now = [_batch_sizes(size, len(ranks)) for size in steps]
        outcome.sizes += sizes_now
        for hand, taken in zip(hands, np.sum([*sizes_now, [0] * len(ranks)], axis=0), strict=True):
            assert taken <= len(hand)
            outcome.served.append(hand[:taken])
        if plan.final or len(outcome.sizes) == stop_after:
            outcome.state = json.dumps(progress.dealt_state() | progress.round_state())
            outcome.round_step = len(steps)
            return outcome
        progress.round += 1


def resized(outcome, new_layout, sizes):
    return Progress.from_state(json.loads(outcome.state)).dealt_again(
        new_layout, outcome.round_step, sizes, EPOCH
    )


def _batch_sizes(size, ranks):
    return [stop - start for start, stop in (share(size, rank, ranks) for rank in range(ranks))]


def _fill(lanes, least, window):
    active = max(1, sum(lane.active for lane in lanes))
    return [lane.fill(Quota(least, -(-window // active), 1 << 60, 1 << 20)) for lane in lanes]


def _hands(ranks, windows, plan, key):
    given = []
    for rank, (lanes, own) in enumerate(zip(ranks, windows, strict=True)):
        parts = zip(lanes, lane_shares(plan.given[rank], own), own, strict=True)
        records = [record for lane, count, window in parts for record in lane.take(count, window)[0]]
        given.append(np.array(records, np.int64)[giving_order(key, plan, rank)])
    hands = [[records[:kept]] for records, kept in zip(given, plan.kept, strict=True)]
    for donor, receiver, start, stop in plan.transfers:
        hands[receiver].append(given[donor][start:stop])
    joined = [np.concatenate(parts) for parts in hands]
    return [
        hand[serving_order(key, len(hand), rank)] if len(parts) > 1 else hand
        for rank, (hand, parts) in enumerate(zip(joined, hands, strict=True))
    ]
