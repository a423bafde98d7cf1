"""The saved position under `batch_by`: where to read again from, and which samples after that are served.

Samples are known by their ids, which hold on any ranks and under any deal of the shards.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flash_data.loading.plan.steps import Position, packed, unpacked


class Served(NamedTuple):
    """It is the same for all steps of a window.

    Attributes:
        start: The fields of the plain Position from which the window's oldest sample comes.
        reads: How many plain steps from there it takes to have the whole window.
        layout: What must be the same for those to give the same window.
        earlier: Sets of ids that were done before this window. Each has the `samples` of the plain Position
            after which none of them comes, or None if that is not known.
        ids: The set of those that this window serves or drops.
        steps: For each of them its step in the window, counted from 1. It is 0 for one that is dropped.
    """

    start: dict[str, Any]
    reads: int
    layout: list[Any]
    earlier: list[list[Any]]
    ids: str
    steps: str

    def done_after(self, steps: int) -> str:
        return packed_ids(unpacked_ids(self.ids)[unpacked(self.steps) <= steps])


def packed_ids(ids: np.ndarray) -> str:
    return packed(np.diff(np.sort(ids), prepend=0), width=8)


def unpacked_ids(text: str) -> np.ndarray:
    return unpacked(text, width=8).cumsum()


def plain_start(position: Position) -> Position:
    """Where the plain steps go on that `batch_by` draws its samples from."""
    return position if position.served is None else Position(**position.served["start"])


def start_of(positions: Sequence[Position]) -> dict[str, Any]:
    """The first position, with what the later ones know of filters and faults, on which their ids rest."""
    rounds = list({id(each.shards): each.shards for each in positions if each.shards}.values())
    if len(rounds) < 2:
        return dict(vars(positions[0]))
    first, *later = rounds
    checks = [check for each in later for lanes in each["windows"] for window in lanes for check in window[4]]
    shards = {**first, "faults": later[-1]["faults"], "later_checks": checks}
    return {**vars(positions[0]), "shards": shards}
