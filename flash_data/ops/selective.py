"""Ops that can leave some samples of a batch alone, and those that choose among them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from flash_data.core.batch import Batch
from flash_data.core.op import Op, Place
from flash_data.support.randomness import forked, uniforms


class SelectiveOp(Op):
    """Subclasses define `apply_to`."""

    place: Place = "native"
    defers = True

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        return self.apply_to(batch, seeds, None)

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        """As `apply`, for the samples where `chosen` is True, or with None for all."""
        raise NotImplementedError


@dataclass
class InTurn(SelectiveOp):
    """All of its parts. Subclasses say which samples each one gets."""

    parts: Sequence[SelectiveOp]

    def turns(self, seeds: np.ndarray) -> Iterator[tuple[int, np.ndarray | None]]:
        """The number of each part to run, and its samples."""
        return ((number, None) for number in range(len(self.parts)))

    def needs_settled(self, batch: Batch) -> bool:
        return bool(self.parts) and self.parts[0].needs_settled(batch)

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        for number, own in self.turns(seeds):
            part, own = self.parts[number], chosen if own is None else own if chosen is None else own & chosen
            batch = batch.settled() if part.needs_settled(batch) else batch
            batch = part.apply_to(batch, forked(seeds, number), own)
        return batch


@dataclass
class Sometimes(InTurn):
    """All of its parts, or none."""

    probability: float

    def turns(self, seeds: np.ndarray) -> Iterator[tuple[int, np.ndarray | None]]:
        chosen = uniforms(seeds, 1)[:, 0] < self.probability
        return ((number, chosen) for number in range(len(self.parts)))


@dataclass
class OneOf(InTurn):
    weights: Sequence[float]

    def turns(self, seeds: np.ndarray) -> Iterator[tuple[int, np.ndarray | None]]:
        ends = np.cumsum(self.weights)
        choices = ends.searchsorted(uniforms(seeds, 1)[:, 0] * ends[-1], side="right")
        return ((number, choices == number) for number in range(len(self.parts)))


class AnyOrder(InTurn):
    """All of its parts, in an order of each sample's own."""

    def turns(self, seeds: np.ndarray) -> Iterator[tuple[int, np.ndarray | None]]:
        for choices in uniforms(seeds, len(self.parts)).argsort(1).T:
            yield from ((number, choices == number) for number in range(len(self.parts)))
