"""Which samples a step is for, and in which epochs."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from flash_data.core.batch import Batch
from flash_data.core.placement import native
from flash_data.core.plan import Explained, Op, Place
from flash_data.support import randomness
from flash_data.support.randomness import forked, is_loading


def uniforms(seeds: np.ndarray, draws: int) -> np.ndarray:
    """`randomness.uniforms` in one call, since every random op needs it for every batch."""
    if native is None:
        return randomness.uniforms(seeds, draws)
    drawn = np.empty((len(seeds), draws))
    native.uniforms(np.ascontiguousarray(seeds, np.uint64), drawn)
    return drawn


class SelectiveOp(Op):
    """Subclasses define `apply_to`."""

    place: Place = "native"
    defers = True

    def apply(self, batch: Batch, seeds: np.ndarray) -> Batch:
        return self.apply_to(batch, seeds, None)

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        """As `apply`, for the samples where `chosen` is True, or with None for all."""
        raise NotImplementedError

    def equivalent(self) -> Sequence[SelectiveOp]:
        """The ops that give one picture the same size and fit, where it is made of others."""
        return ()


@dataclass
class InTurn(SelectiveOp):
    """All of its parts. Subclasses say which samples each one gets."""

    parts: Sequence[SelectiveOp]

    def turns(self, seeds: np.ndarray) -> Iterator[tuple[int, np.ndarray | None]]:
        """The number of each part to run, and its samples."""
        return ((number, None) for number in range(len(self.parts)))

    def equivalent(self) -> Sequence[SelectiveOp]:
        return self.parts if type(self).turns is InTurn.turns else ()

    def explain(self) -> Explained:
        if type(self) is not InTurn:
            return super().explain()
        return [entry for part in self.parts for entry in part.explain()]

    def needs_settled(self, batch: Batch) -> bool:
        return bool(self.parts) and self.parts[0].needs_settled(batch)

    def apply_to(self, batch: Batch, seeds: np.ndarray, chosen: np.ndarray | None) -> Batch:
        for number, own in self.turns(seeds):
            part = self.parts[number]
            if chosen is not None:
                own = chosen if own is None else own & chosen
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


class During:
    """Runs a step only from epoch `start` up to, but not including, epoch `stop`. Epochs count from 0.

    It may stand in a recipe, or be the `mix` or the `augment`. The epoch is the loader's, so a resumed run
    switches where the unbroken one would. Outside a loader the step always runs.

    Args:
        step: Whatever may stand in its place, also a list.
        start: The first epoch with the step.
        stop: The first epoch without it again, or None.

    Raises:
        ValueError: The epochs are negative or in the wrong order.
    """

    is_active: bool | None = None  # set on the copies that `at_epoch` makes

    def __init__(self, step: Any, start: int = 0, stop: int | None = None) -> None:
        if start < 0 or (stop is not None and stop < start):
            raise ValueError(f"During needs 0 <= start <= stop, not start={start!r} and stop={stop!r}.")
        self.step, self.start, self.stop = step, start, stop

    def __call__(self, *inputs: Any) -> Any:
        if self.is_active is None and is_loading():
            raise TypeError(
                "During was called by code that hides it from the loader, so it does not know the epoch. Put "
                "it in a recipe's list or a library's Compose, or pass it as mix= or augment=."
            )
        steps = self.step if isinstance(self.step, list | tuple) else [self.step]
        return call_in_turn([] if self.is_active is False else steps, inputs)

    def __repr__(self) -> str:
        return f"During({self.step!r}, start={self.start}, stop={self.stop})"


def call_in_turn(steps: Sequence[Any], inputs: tuple[Any, ...]) -> Any:
    """As torchvision's Compose calls its steps."""
    outputs = inputs if len(inputs) > 1 else inputs[0]
    for step in steps:
        outputs = step(*outputs) if len(inputs) > 1 else step(outputs)
    return outputs


def parts_of(step: Any) -> Sequence[Any] | None:
    """What a list, a Compose or their like holds. None for any other step."""
    if isinstance(step, list | tuple | torch.nn.Sequential | torch.nn.ModuleList):
        return list(step)
    inner = getattr(step, "transforms", None)
    return list(inner) if isinstance(inner, list | tuple | torch.nn.ModuleList) else None


def steps_of(transform: Any) -> Iterator[Any]:
    """The steps inside containers and Durings, at any depth and in order."""
    parts = [transform.step] if type(transform) is During else parts_of(transform)
    if parts is None:
        yield transform
    for part in parts or ():
        yield from steps_of(part)


def schedules_in(transform: Any) -> Iterator[During]:
    """Every During, at any depth."""
    if type(transform) is During:
        yield transform
        yield from schedules_in(transform.step)
    for part in parts_of(transform) or ():
        yield from schedules_in(part)


def at_epoch(transform: Any, epoch: int | None) -> Any:
    """The transform, with copies of its Durings that know if they are active. Without an epoch, all are."""
    if not any(schedules_in(transform)):
        return transform
    shared = {id(step): step for step in steps_of(transform)}  # only the containers are copied
    transform = copy.deepcopy(transform, shared)
    for during in schedules_in(transform):
        stop = np.inf if during.stop is None else during.stop
        during.is_active = epoch is None or during.start <= epoch < stop
    return transform
