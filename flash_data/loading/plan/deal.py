"""Deals shards to ranks, and each rank's to its lanes. Pure functions."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from flash_data.support.randomness import key_of, permutation

_SORTED_PER_RANK = 4


def deal(
    sizes: Sequence[int | None], wanted: Sequence[int], ranks: int, lanes: int, key: int | None
) -> list[list[list[int]]]:
    """The `wanted` shards, as a queue for each lane of each rank. Without a key they keep stored order."""
    weights = weights_of(sizes)
    order = list(wanted) if key is None else [wanted[i] for i in permutation(key, len(wanted)).tolist()]

    # Dealing the last few largest first leaves the ranks nearly level, and so little to hand over.
    head = max(0, len(order) - _SORTED_PER_RANK * ranks)
    hands = _level(order[:head] + sorted(order[head:], key=lambda shard: -weights[shard]), weights, ranks)
    if key is not None:
        hands = [hands[i] for i in permutation(key_of(key, "ranks"), ranks).tolist()]
    place = {shard: i for i, shard in enumerate(order)}
    return [_level(sorted(hand, key=place.__getitem__), weights, lanes) for hand in hands]


def weights_of(sizes: Sequence[int | None]) -> list[int]:
    """Positive sizes, with the mean for those that are not known."""
    known = [size for size in sizes if size is not None]
    usual = sum(known) // len(known) if known else 1
    return [max(1, usual if size is None else size) for size in sizes]


def _level(shards: list[int], weights: list[int], count: int) -> list[list[int]]:
    """Each shard in turn goes to whoever has least."""
    hands: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, taker) for taker in range(count)]
    for shard in shards:
        load, taker = loads[0]
        hands[taker].append(shard)
        heapq.heapreplace(loads, (load + weights[shard], taker))
    return hands
