"""How a window's samples become batches under `batch_by`, and those steps. Pure functions.

Each rank packs the samples that it holds, and lets its emptiest batches wait for the next window. Then all
ranks work out the same schedule from each other's proposals. A batch is named by the place of its first
sample, which is its oldest.
"""

from __future__ import annotations

import heapq
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from flash_data.support.randomness import permutation

WAITS, OFFERED = -1, -2
_FULL_BUDGET = 0.98
_WAITING_BUDGETS, _WAITING_BUCKETS = 8, 32  # so many full batches' worth may wait on a rank
_LONGEST_WAIT = 256  # in batches. A resume reads again from the oldest sample that waits
_MOST_HELD_BACK = 3
_ROUNDING = 1e-9


class Packing(NamedTuple):
    """With a `limit`, the samples' numbers are sizes. Without one, they name buckets."""

    limit: float | None
    max_samples: int
    padded: bool = False
    drop_last: bool = False

    def batches(self, numbers: np.ndarray) -> np.ndarray:
        """Each sample's batch."""
        most = self.max_samples
        if self.limit is None:
            buckets = np.unique(numbers, return_inverse=True)[1]
            labels = buckets * len(numbers) + places_among_equals(buckets) // most
        else:
            labels = (_padded if self.padded else _first_fit_decreasing)(numbers, self.limit, most)
        _, firsts, back = np.unique(labels, return_index=True, return_inverse=True)
        return firsts[back]

    def fills(self, numbers: np.ndarray, batches: np.ndarray) -> np.ndarray:
        """How full each batch is, by name. It is 0 for a place that names none."""
        by_count = np.bincount(batches, minlength=len(batches)) / self.max_samples
        if self.limit is None:
            return by_count
        room = np.full(len(batches), self.limit)
        if self.padded:  # what is too small for one more of the largest sample can never be filled
            largest = np.zeros(len(batches))
            np.maximum.at(largest, batches, numbers)
            room -= self.limit % np.where(largest > 0, largest, self.limit)
        return np.maximum(by_count, np.bincount(batches, numbers, len(batches)) / room)


def _first_fit_decreasing(sizes: np.ndarray, limit: float, most: int) -> np.ndarray:
    # Fractions that are added in another order may round to more.
    slack = limit * _ROUNDING if (sizes * 1024 % 1).any() else 0
    places = (-sizes).argsort(kind="stable")[::-1].tolist()  # among equals, the oldest is taken first
    left = sizes[places].tolist()
    labels = [0] * len(places)
    while left:
        label = places.pop()
        labels[label] = label
        room, count = limit - slack - left.pop(), 1
        while count < most and (fitting := bisect_right(left, room)):
            labels[places.pop(fitting - 1)] = label
            room -= left.pop(fitting - 1)
            count += 1
    return np.array(labels, np.int64)


def _padded(sizes: np.ndarray, limit: float, most: int) -> np.ndarray:
    order = (-sizes).argsort(kind="stable")
    descending = sizes[order].tolist()
    labels, start = np.empty(len(sizes), np.int64), 0
    while start < len(sizes):
        largest = descending[start]
        count = int(min(most, limit // largest)) if largest else most
        labels[order[start : start + count]] = start
        start += count
    return labels


def places_among_equals(values: np.ndarray) -> np.ndarray:
    """For each value, how many equal ones come before it."""
    order = values.argsort(kind="stable")
    places = np.empty(len(values), np.int64)
    places[order] = np.arange(len(values)) - values[order].searchsorted(values[order])
    return places


def propose(packing: Packing, numbers: np.ndarray, ages: np.ndarray, is_final: bool) -> np.ndarray:
    """Each sample's batch; or that it WAITS; or, if it can wait no longer, that it is OFFERED to all ranks.

    Args:
        ages: How many samples this rank has been given since each.
    """
    batches = packing.batches(numbers)
    fills = packing.fills(numbers, batches)
    full, most_waiting = (1, _WAITING_BUCKETS) if packing.limit is None else (_FULL_BUDGET, _WAITING_BUDGETS)
    emptiest = (-fills).argsort(kind="stable")[::-1]  # among equals, the latest first
    may_wait = np.zeros(len(batches), bool)
    may_wait[emptiest] = (fills[emptiest] < full) & (fills[emptiest].cumsum() <= most_waiting)
    is_due = is_final | (ages * fills.sum() > _LONGEST_WAIT * len(numbers))
    return np.where(may_wait[batches], np.where(is_due[batches], OFFERED, WAITS), batches)


class Schedule(NamedTuple):
    """For each sample that is served, its place among all ranks' samples, its step and its rank.

    Attributes:
        dropped: The places of those that `drop_last` leaves out.
        idle: The ranks that have no batch in the last step, since no batch was left to split.
    """

    places: np.ndarray
    steps: np.ndarray
    ranks: np.ndarray
    dropped: np.ndarray
    idle: int

    @property
    def count_steps(self) -> int:
        return int(self.steps.max(initial=-1)) + 1

    def with_repeats(self, world_size: int) -> Schedule:
        """Each idle rank repeats a sample."""
        added = (
            np.resize(self.places, self.idle),
            np.full(self.idle, self.count_steps - 1),
            np.arange(world_size - self.idle, world_size),
        )
        places, steps, ranks = map(np.concatenate, zip(self[:3], added, strict=True))
        order = places.argsort(kind="stable")
        return Schedule(places[order], steps[order], ranks[order], self.dropped, 0)


def schedule(
    packing: Packing,
    numbers: np.ndarray,
    holders: np.ndarray,
    proposed: np.ndarray,
    world_size: int,
    is_final: bool,
    shuffle: int | None,
) -> Schedule:
    """The arrays are those of all ranks, joined. `holders` says which rank has each sample."""
    batches = np.where(proposed < 0, WAITS, proposed + holders.searchsorted(holders))
    offered = np.flatnonzero(proposed == OFFERED)
    batches[offered] = offered[packing.batches(numbers[offered])]
    is_dropped = np.zeros(len(batches), bool)
    if packing.drop_last:
        is_dropped = (batches != WAITS) & (_lengths(batches)[batches] != packing.max_samples)
        batches[is_dropped] = WAITS
    elif is_final:
        _split(batches, -int(np.count_nonzero(_lengths(batches))) % world_size)
    names = np.flatnonzero(_lengths(batches))
    if not is_final or packing.drop_last:
        # A step is held back, so that the last window has a sample for every rank.
        steps = max(0, len(names) // world_size - (not is_final))
        names = names[_going_now(holders[names], steps * world_size)]
    if shuffle is not None:
        names = names[permutation(shuffle, len(names))]
    ranks = _takers(holders[names], world_size)
    rank_of, step_of = np.zeros((2, len(batches)), np.int64)
    rank_of[names], step_of[names] = ranks, places_among_equals(ranks)
    places = np.flatnonzero(np.isin(batches, names))
    served = batches[places]
    idle = -len(names) % world_size
    return Schedule(places, step_of[served], rank_of[served], np.flatnonzero(is_dropped), idle)


def _lengths(batches: np.ndarray) -> np.ndarray:
    return np.bincount(batches[batches != WAITS], minlength=len(batches))


def _split(batches: np.ndarray, times: int) -> None:
    """Halves the longest batch so many times, while it has two samples."""
    lengths = _lengths(batches)
    longest = sorted((-int(lengths[name]), int(name)) for name in (-lengths).argsort(kind="stable")[:times])
    for _ in range(times):
        members = np.flatnonzero(batches == heapq.heappop(longest)[1])
        if len(members) < 2:
            return
        for half in np.array_split(members, 2):
            batches[half] = half[0]
            heapq.heappush(longest, (-len(half), int(half[0])))


def _going_now(holders: np.ndarray, count: int) -> np.ndarray:
    """So many of the batches. The ranks that have most keep their latest few, so that few have to move."""
    places = places_among_equals(holders)
    is_late = places >= np.bincount(holders)[holders] - _MOST_HELD_BACK
    return np.sort(np.lexsort((places, is_late))[:count])


def _takers(holders: np.ndarray, world_size: int) -> np.ndarray:
    """The rank of each batch: its holder, unless that has more than its share."""
    each, extra = divmod(len(holders), world_size)
    shares = each + (np.arange(world_size) < extra)
    moves = places_among_equals(holders) >= shares[holders]
    ranks = holders.copy()
    ranks[moves] = np.arange(world_size).repeat(shares - np.bincount(holders[~moves], minlength=world_size))
    return ranks
