"""One round of a sharded epoch, planned from counts alone. Pure functions, the same on every rank.

A reader (normally a rank) has a window of records buffered. It gives the front of that window to the
round, shuffles it, keeps what its own steps need, and hands the rest to readers that have run dry.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flash_data.loading.plan.steps import Geometry
from flash_data.support.randomness import hashed, key_of, permutation


class Transfer(NamedTuple):
    """Places `start` to `stop` of the donor's shuffled records go to the receiver."""

    donor: int
    receiver: int
    start: int
    stop: int


@dataclass(frozen=True)
class Round:
    """
    Attributes:
        sizes: The samples in each step, on all readers together.
        given: How many records each reader takes from the front of its window.
        kept: How many of those it keeps.
    """

    sizes: list[int]
    given: list[int]
    kept: list[int]
    transfers: list[Transfer]
    final: bool


def shortfall(counts: Sequence[int], exhausted: Sequence[bool], geometry: Geometry) -> int:
    """The records that each reader with more must hold before a round can be planned; 0 if it can now.

    A step may only go out when a full one is known to follow, or the last steps could not be spread.
    """
    if all(exhausted) or sum(counts) >= 2 * geometry.global_batch:
        return 0
    dry = sum(count for count, done in zip(counts, exhausted, strict=True) if done)
    return -(-(2 * geometry.global_batch - dry) // (len(counts) - sum(exhausted)))


def plan_round(counts: Sequence[int], exhausted: Sequence[bool], geometry: Geometry) -> Round:
    held, dry = np.array(counts, np.int64), np.array(exhausted, bool)
    readers, total, final = len(held), int(held.sum()), bool(dry.all())
    if final:
        sizes = geometry.step_sizes(total)
    else:
        own_steps = int(held[~dry].min()) * readers // geometry.global_batch
        sizes = [geometry.global_batch] * max(1, min(own_steps, total // geometry.global_batch - 1))
    needed = quotas(sizes, readers)
    kept = np.minimum(held, needed)
    spare, missing = held - kept, needed - kept

    # A dry reader will soon need its own spare records, so it gives last.
    donated = apportion(min(int(missing.sum()), int(spare[~dry].sum())), spare * ~dry)
    donated += apportion(int(missing.sum() - donated.sum()), spare * dry)
    return Round(sizes, (kept + donated).tolist(), kept.tolist(), _pair(kept, donated, missing), final)


def quotas(sizes: Sequence[int], readers: int) -> np.ndarray:
    """Each reader's number of samples in these steps."""
    each, extra = np.divmod(np.array(sizes, np.int64), readers)
    one_more = len(sizes) - np.cumsum(np.bincount(extra, minlength=readers))
    return each.sum() + one_more


def apportion(total: int, weights: np.ndarray) -> np.ndarray:
    """Whole shares of `total` in proportion to `weights`, and none above its weight."""
    if total == 0:
        return np.zeros(len(weights), np.int64)
    return np.diff(np.cumsum(weights) * total // weights.sum(), prepend=0)


def giving_order(key: int | None, plan: Round, reader: int, stratified: bool) -> np.ndarray:
    """How a reader shuffles the records it gives to the round.

    Neighbours in storage are often alike. If `stratified`, the records are cut into as many runs as a batch
    has samples, and each batch gets one record of each run, picked at random.
    """
    size = plan.given[reader]
    if key is None:
        return np.arange(size)
    key = key_of(key, "give", reader)
    if not stratified or not size:
        return permutation(key, size)
    batches = -(-size * len(plan.given) // plan.sizes[0])
    runs = -(-size // batches)
    picks = hashed(key, np.arange(runs * batches)).reshape(runs, batches).argsort(1)
    places = (picks + np.arange(runs)[:, None] * batches).T
    places = np.take_along_axis(places, hashed(key ^ 1, places).argsort(1), 1).ravel()
    return places[places < size]


def serving_order(key: int | None, size: int, reader: int) -> np.ndarray:
    """How a receiver mixes its own records with those handed to it."""
    return np.arange(size) if key is None else permutation(key_of(key, "serve", reader), size)


def served(
    key: int | None, plan: Round, steps: int, stratified: bool, orders: Sequence[np.ndarray] = ()
) -> list[np.ndarray]:
    """For each reader, which of the records it gave have been served after the round's first `steps`.

    Under `group_by`, `orders` has the order in which each reader serves its hand.
    """
    readers = len(plan.given)
    starts = np.cumsum([0, *plan.given])
    given = [starts[reader] + giving_order(key, plan, reader, stratified) for reader in range(readers)]
    hands = [[given[reader][: plan.kept[reader]]] for reader in range(readers)]
    for donor, receiver, start, stop in plan.transfers:
        hands[receiver].append(given[donor][start:stop])
    done = np.zeros(starts[-1], bool)
    for reader, count in enumerate(quotas(plan.sizes[:steps], readers).tolist()):
        hand = np.concatenate(hands[reader])
        if len(hands[reader]) > 1:
            hand = hand[serving_order(key, len(hand), reader)]
        done[hand[orders[reader][:count]] if orders else hand[:count]] = True
    return np.split(done, starts[1:-1])


def _pair(kept: np.ndarray, donated: np.ndarray, missing: np.ndarray) -> list[Transfer]:
    transfers = []
    donors = iter(np.flatnonzero(donated).tolist())
    donor = start = end = 0
    for receiver in np.flatnonzero(missing).tolist():
        wanted = int(missing[receiver])
        while wanted:
            if start == end:
                donor = next(donors)
                start, end = int(kept[donor]), int(kept[donor] + donated[donor])
            stop = min(end, start + wanted)
            transfers.append(Transfer(donor, receiver, start, stop))
            wanted, start = wanted - (stop - start), stop
    return transfers
